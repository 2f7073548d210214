"""Checks the arguments that say where in a cache a call reads or writes, and what it writes."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_cluster._runtime.arguments import check_shape, floats, integers, is_static, is_symbolic
from jax_cluster._runtime.dispatch import warn_once


def new_heads(name: str, value: ArrayLike, shape: Sequence[int]) -> jax.Array:
    return check_shape(name, floats(name, value), shape)


def new_values(value: ArrayLike | None, shape: Sequence[int], *, is_latent: bool) -> jax.Array | None:
    if is_latent and value is not None:
        raise ValueError("value must be None, since a latent cache takes its values from its keys")
    if not is_latent and value is None:
        raise TypeError("value must be a floating-point array; only a latent cache takes None")
    return None if value is None else new_heads("value", value, shape)


def page_table(value: ArrayLike | None, batch: int, pages: int) -> jax.Array | None:
    """None only if sequences and pages match one to one."""
    if value is not None:
        return integers("page_table", value, (batch, "max_pages"))
    if pages == batch:
        return None
    if not is_symbolic(pages, batch) and pages < batch:
        raise ValueError(
            f"without a page_table page b is sequence b, so {batch} sequences need {batch} pages; "
            f"the cache has {pages}"
        )
    if batch != 0:
        warn_once(
            f"No page_table was given for {batch} sequences in a cache of {pages} pages, so page b is taken as "
            "the whole of sequence b. A paged cache needs its page_table in every call. If the first pages are "
            "meant, pass page_table=jnp.arange(B)[:, None].",
            UserWarning,
        )
    numpy = jnp if is_symbolic(batch) else np  # A constant costs no kernel.
    return jnp.asarray(numpy.arange(batch, dtype=np.int32)[:, None])


def layer(value: ArrayLike | None, layers: int | None) -> jax.Array | None:
    if layers is None:
        if value is not None:
            raise ValueError(f"layer must be None, since the cache has no layers axis; got {value}")
        return None
    if value is None:
        raise ValueError(f"layer must be given, since the cache has {layers} layers; got None")
    index = integers("layer", value, ())
    if is_static(value) and not 0 <= value < layers:
        raise ValueError(f"layer must be from 0 to {layers - 1}; got {value}")
    return index[None]
