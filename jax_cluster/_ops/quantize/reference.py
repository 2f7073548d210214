"""The definition of quantising, in plain JAX."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jax_cluster._ops.quantize.array import INTEGER_CODES, spread
from jax_cluster._runtime.arguments import cdiv
from jax_cluster._runtime.types import Shape

_FLOAT32 = np.finfo(np.float32)


def code_range(dtype: np.dtype) -> tuple[float, float]:
    info = jnp.iinfo(dtype) if dtype in INTEGER_CODES else jnp.finfo(dtype)
    return float(info.min), float(info.max)


def by_block(reduce: Callable[..., jax.Array], x: jax.Array, block: Shape) -> jax.Array:
    """`jnp.max` or `jnp.min` of each block and 0."""
    counts = [cdiv(length, size) for length, size in zip(x.shape, block, strict=True)]
    x = jnp.pad(x, [(0, -length % size) for length, size in zip(x.shape, block, strict=True)])
    blocks = x.reshape([n for pair in zip(counts, block, strict=True) for n in pair])
    return reduce(blocks, tuple(range(1, 2 * x.ndim, 2)), initial=0)


def quantized(
    x: jax.Array, dtype: np.dtype, block: Shape, has_zero_points: bool, scale_dtype: np.dtype
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """The values, the scales and the zero points. The values are found with the scales as they are stored."""
    x, (lowest, highest), zero_points = x.astype(jnp.float32), code_range(dtype), None
    if has_zero_points:  # The range includes 0, which so has a code.
        low, high, steps = by_block(jnp.min, x, block), by_block(jnp.max, x, block), highest - lowest
        scales = _stored(high / steps - low / steps, scale_dtype)
        zero_points = _codes(lowest - low / scales.astype(jnp.float32), dtype)
    else:
        scales = _stored(by_block(jnp.max, jnp.abs(x), block) / highest, scale_dtype)
    ratios = x / spread(scales.astype(jnp.float32), block, x.shape)
    if zero_points is not None:
        ratios += spread(zero_points.astype(jnp.float32), block, x.shape)
    return _codes(ratios, dtype), scales, zero_points


def _codes(x: jax.Array, dtype: np.dtype) -> jax.Array:
    x = jnp.where(jnp.isnan(x), 0, x).clip(*code_range(dtype))
    return (jnp.round(x) if dtype in INTEGER_CODES else x).astype(dtype)


def _stored(scales: jax.Array, dtype: np.dtype) -> jax.Array:
    """Positive, or NaN for a block that is not finite. One of 8 bits is rounded up, or much would saturate."""
    info = jnp.finfo(dtype)
    if info.bits == 8:
        spare_bits = (1 << _FLOAT32.nmant - info.nmant) - 1
        rounded = ((scales.view(jnp.int32) + spare_bits) & ~spare_bits).view(jnp.float32)
        scales = jnp.where(jnp.isfinite(scales), jnp.minimum(rounded, _FLOAT32.max), scales)
    least = max(float(info.smallest_subnormal), float(_FLOAT32.tiny))
    in_range = scales.clip(least, min(float(info.max), float(_FLOAT32.max)))
    # Or XLA could leave out the rounding, where a scale is widened again.
    return jax.lax.optimization_barrier(jnp.where(jnp.isfinite(scales), in_range, jnp.nan).astype(dtype))
