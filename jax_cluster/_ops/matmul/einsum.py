"""`einsum`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_cluster._ops.matmul import arguments
from jax_cluster._ops.matmul.api import dot_general
from jax_cluster._ops.matmul.operands import Recipe
from jax_cluster._runtime.dispatch import Implementation


def einsum(
    subscripts: Any,
    /,
    *operands: Any,
    recipe: Recipe = None,
    implementation: Implementation = None,
    **kwargs: Any,
) -> jax.Array:
    """`jnp.einsum`, with each of its products on `dot_general`, which takes the `recipe` and the `implementation`."""
    for operand in (subscripts, *operands):
        arguments.refuse_quantized("an operand of einsum", operand)
    arguments.check_recipe(recipe)
    return jnp.einsum(subscripts, *operands, _dot_general=_products(recipe, implementation), **kwargs)


@functools.cache
def _products(recipe: Recipe, implementation: Implementation) -> Callable[..., jax.Array]:
    """The same object each time, or `jnp.einsum` would compile each call anew."""
    return functools.partial(dot_general, recipe=recipe, implementation=implementation)
