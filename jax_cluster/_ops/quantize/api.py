"""`quantize`."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_cluster._ops.matmul.arguments import check_flags
from jax_cluster._ops.quantize import reference
from jax_cluster._ops.quantize.array import (
    INTEGER_CODES,
    Block,
    Quantized,
    block_sizes,
    check_code_dtype,
    on_any_mesh,
)
from jax_cluster._runtime.arguments import as_array
from jax_cluster._runtime.promotion import standard_promotion


def quantize(
    x: ArrayLike,
    dtype: DTypeLike,
    *,
    block: Sequence[int | None],
    zero_points: bool = False,
    scale_dtype: DTypeLike = jnp.float32,
) -> Quantized:
    """Takes each block's largest size to that of `dtype`, rounds to nearest, and saturates.

    A block of zeros stays zeros, and one that is not finite becomes NaN.

    Args:
      x: A floating-point array.
      dtype: int8, int4, uint4, float8_e4m3fn or float4_e2m1fn.
      block: A block's sizes along the last axes. None is a whole axis, and along earlier axes the size is 1.
      zero_points: Takes each block's range, with 0, to that of an integer `dtype`. uint4 needs this.
      scale_dtype: A floating-point type of 8 bits or more. A scale of 8 bits is rounded up.
    """
    check_flags(zero_points=zero_points)
    x, block = as_array("x", x, jnp.floating, "a floating-point array"), block_sizes(block)
    dtype, scale_dtype = _dtype("dtype", dtype), _dtype("scale_dtype", scale_dtype)
    check_code_dtype("dtype", dtype)
    if not jnp.issubdtype(scale_dtype, jnp.floating) or jnp.finfo(scale_dtype).bits < 8:
        raise TypeError(f"scale_dtype must be a floating-point type of 8 bits or more; got {scale_dtype}")
    if len(block) > x.ndim:
        raise ValueError(f"block={block} has more axes than x, of shape {x.shape}")
    if zero_points and dtype not in INTEGER_CODES:
        raise ValueError(f"zero_points needs an integer dtype; got {dtype}")
    if dtype == jnp.uint4 and not zero_points:
        raise ValueError("uint4 has no negative values, so it needs zero_points=True")
    return _quantize(x, dtype, block, bool(zero_points), scale_dtype)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
@standard_promotion()
def _quantize(
    x: jax.Array, dtype: np.dtype, block: Block, zero_points: bool, scale_dtype: np.dtype
) -> Quantized:
    given = zip((1,) * (x.ndim - len(block)) + block, x.shape, strict=True)
    sizes = tuple(jax.core.max_dim(jax.core.min_dim(size or n, n), 1) for size, n in given)
    arrays = on_any_mesh(lambda x: reference.quantized(x, dtype, sizes, zero_points, scale_dtype), x, x)
    return Quantized(*arrays, block=block)


def _dtype(name: str, value: DTypeLike) -> np.dtype:
    try:
        return jax.dtypes.canonicalize_dtype(value)
    except TypeError:
        raise TypeError(f"{name} must be a dtype; got {value!r}") from None
