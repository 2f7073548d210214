"""The checks of `linear_cross_entropy`'s arguments."""

import math
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_cluster._ops.loss.operands import Parameters, chunk_length
from jax_cluster._ops.matmul import limits
from jax_cluster._ops.matmul.arguments import promoted
from jax_cluster._ops.matmul.operands import HALF_DTYPES
from jax_cluster._runtime.arguments import as_array, check_shape, symbolic_obstacle, wide_floats
from jax_cluster._runtime.dispatch import Implementation

Reduction = Literal["none", "sum", "mean"]


def parameters(
    x: ArrayLike, w: ArrayLike, bias: ArrayLike | None, transpose_w: bool, implementation: Implementation
) -> Parameters:
    """As the caller shaped them."""
    x, w = promoted("linear_cross_entropy", implementation, x=wide_floats("x", x), w=wide_floats("w", w))
    if not x.ndim:
        raise ValueError("x must have shape [..., D]; got a scalar")
    check_shape("w", w, ("V", x.shape[-1]) if transpose_w else (x.shape[-1], "V"))
    vocabulary = w.shape[0 if transpose_w else 1]
    if vocabulary == 0:
        raise ValueError(f"w must have a vocabulary of at least one; got shape {w.shape}")
    return Parameters(
        x, w, None if bias is None else check_shape("bias", wide_floats("bias", bias), (vocabulary,))
    )


def real_weights(weights: ArrayLike) -> jax.Array:
    is_mask = getattr(weights, "dtype", None) == np.dtype(bool)
    array = as_array(
        "weights", weights, bool if is_mask else jnp.number, "an array of real numbers or booleans"
    )
    if jnp.iscomplexobj(array):
        raise TypeError(f"weights must be real; got dtype {array.dtype}")
    return array


def coefficient(name: str, value: float, most: float = math.inf) -> float:
    if isinstance(value, jax.core.Tracer | str | None) or np.ndim(value) or jnp.iscomplexobj(value):
        raise TypeError(f"{name} must be a real number that is known at trace time; got {value!r}")
    if not (0 <= float(value) <= most and math.isfinite(value)):
        wanted = "finite and not negative" if most == math.inf else f"from 0 to {most}"
        raise ValueError(f"{name} must be {wanted}; got {value}")
    return float(value)


def check_reduction(reduction: object) -> None:
    if not isinstance(reduction, str) or reduction not in get_args(Reduction):
        raise ValueError(f'reduction must be "none", "sum" or "mean"; got {reduction!r}')


def obstacle(x: jax.Array, vocabulary: int) -> str | None:
    if x.dtype not in HALF_DTYPES:
        return f"x and w are {x.dtype}, and the kernel takes bfloat16 and float16"
    if cause := symbolic_obstacle(x, jax.ShapeDtypeStruct((vocabulary,), x.dtype)):
        return cause
    tokens = math.prod(x.shape[:-1])
    if tokens > limits.LONGEST_AXIS:
        return f"there are {tokens} tokens, more than {limits.LONGEST_AXIS}"
    return limits.obstacle((), chunk_length(tokens, vocabulary), vocabulary, x.shape[-1], None)
