"""The training recipes' operands: a matrix in float8 with scales along its rows, and its transpose likewise.

The float8 tensor cores read only along rows, and each operand of a product is contracted over both of its axes: over
one in the product, and over the other in a gradient.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_cluster._ops.quantize.array import FLOAT8, spread
from jax_cluster._ops.quantize.reference import by_block, code_range
from jax_cluster._runtime.transforms.signature import per_example

BLOCK = 128
LARGEST = code_range(FLOAT8)[1]
_LEAST_SCALE = float(np.finfo(np.float32).tiny)


class Operands(NamedTuple):
    """Each has two leading axes, as in matmul. The scales are given if they are for whole rows."""

    x: jax.Array  # [.., R, C]
    scales: jax.Array | None = None  # [.., 1, R]
    transposed_scales: jax.Array | None = None  # [.., 1, C]


class Results(NamedTuple):
    """The scales are transposed, which is how the products read them fastest."""

    values: jax.Array | None = None  # [.., R, C]
    scales: jax.Array | None = None  # [.., C / 128, R]
    transposed_values: jax.Array | None = None  # [.., C, R]
    transposed_scales: jax.Array | None = None  # [.., R / 128, C]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    wanted: tuple[bool, bool]  # The matrix, and its transpose.
    is_square: bool  # Whether 128 rows share a scale, so that there are fewer.


def scale_for(largest: jax.Array) -> jax.Array:
    """NaN stays NaN. With infinity, which float8 lacks, the block's codes become 0 and NaN."""
    scale = largest * (1 / LARGEST)
    return jnp.where(scale < _LEAST_SCALE, _LEAST_SCALE, scale)


def definition(x: Operands, options: Options) -> Results:
    def along_rows(matrix: jax.Array, scales: jax.Array | None) -> tuple[jax.Array, jax.Array | None]:
        if scales is not None:
            return (matrix * (1 / scales.mT)).astype(FLOAT8), None
        height = BLOCK if options.is_square else 1
        own = scale_for(by_block(jnp.max, jnp.abs(matrix), (1, 1, height, BLOCK)))
        return (matrix * spread(1 / own, (1, 1, height, BLOCK), matrix.shape)).astype(FLOAT8), own.mT

    x = jax.tree.map(lambda y: per_example(y, x.x.shape[0]), x)
    wide = x.x.astype(jnp.float32)
    first, second = (
        along_rows(matrix, scales) if is_wanted else (None, None)
        for matrix, scales, is_wanted in zip((wide, wide.mT), x[1:], options.wanted, strict=True)
    )
    return Results(*first, *second)
