"""The epilogue of the loss: the steps from a piece of a tile's products, `[64 tokens, columns]`, to its softmax."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.loss.logits import LOG2_E, LOWEST, Keeps, Options, Statistics, cap_derivative, exp
from jax_cluster._pipeline.registers import MATRIX, PER_COLUMN, PER_ROW, ROWS, STRIP, across, down
from jax_cluster.primitives import ptx
from jax_cluster.primitives.smem import Ref

_SMALL_ARGUMENT = 1 / 8  # Of tanh, whose series is then exact to float32 in three terms.


class Running(NamedTuple):
    """What a consumer knows of its tokens while it goes through a tile."""

    statistics: Statistics
    labels: jax.Array
    shift: jax.Array | None

    @classmethod
    def start(cls, labels: jax.Array, shift: jax.Array | None, options: Options) -> "Running":
        values = [LOWEST, 0.0, 0.0, *[0.0] * options.sums_logits]
        return cls(Statistics(*(per_token(value, jnp.float32) for value in values)), labels, shift)


class Columns(NamedTuple):
    """What the kernel knows of the vocabulary."""

    bias: Ref | None
    start: jax.Array  # Of those that count.
    stop: jax.Array


def per_token(value: float, dtype: jax.typing.DTypeLike) -> jax.Array:
    return plgpu.layout_cast(jnp.full((ROWS,), value, dtype), PER_ROW)


def take_in(
    running: Running, products: jax.Array, first: jax.Array, columns: Columns, options: Options
) -> tuple[Running, jax.Array | None]:
    """For the piece that begins at column `first`. Also returns what is kept of it."""
    (row_max, row_sum, label_logit, logit_sum), width = running.statistics, products.shape[1]
    logits = products
    if columns.bias is not None:
        bias = plgpu.load(columns.bias.at[pl.ds(first, width)], layout=PER_COLUMN, optimized=False)
        logits += down(bias.astype(jnp.float32))
    if options.soft_cap is not None:
        logits = _capped(logits, options.soft_cap)
    logits, label_logit, logit_sum = _pick_and_mask(
        logits, first, running.labels, columns, label_logit, logit_sum
    )

    new_max = jnp.maximum(row_max, logits.max(axis=1))
    if running.shift is None:
        row_sum *= exp(row_max - new_max)
    exponentials = exp(logits - across(new_max if running.shift is None else running.shift, width))
    statistics = Statistics(new_max, row_sum + exponentials.sum(axis=1), label_logit, logit_sum)

    if options.keeps == Keeps.EXPONENTIALS and options.soft_cap is not None:
        exponentials *= cap_derivative(logits, options.soft_cap)
    kept = {Keeps.LOGITS: logits, Keeps.EXPONENTIALS: exponentials}.get(options.keeps)
    return running._replace(statistics=statistics), kept


_Picked = tuple[jax.Array, jax.Array, jax.Array | None]


def _pick_and_mask(
    logits: jax.Array,
    first: jax.Array,
    labels: jax.Array,
    columns: Columns,
    label_logit: jax.Array,
    logit_sum: jax.Array | None,
) -> _Picked:
    """Few pieces have a label or an edge of the vocabulary, so only those pay for comparisons."""
    width = logits.shape[1]
    place = labels - first

    def ordinary() -> _Picked:
        return logits, label_logit, None if logit_sum is None else logit_sum + logits.sum(axis=1)

    def special() -> _Picked:
        column = plgpu.broadcasted_iota(jnp.int32, logits.shape, 1, layout=MATRIX)
        counts = (column >= columns.start - first) & (column < columns.stop - first)
        picked = jnp.where(column == across(place, width), logits, 0.0).sum(axis=1)
        summed = None if logit_sum is None else logit_sum + jnp.where(counts, logits, 0.0).sum(axis=1)
        return jnp.where(counts, logits, -math.inf), label_logit + picked, summed

    has_label = ptx.any_in_warp((across(place, STRIP) >= 0) & (across(place, STRIP) < width))
    return lax.cond(has_label | (first < columns.start) | (first + width > columns.stop), special, ordinary)


def _capped(logits: jax.Array, cap: float) -> jax.Array:
    """The GPU's own tanh has 11 good bits, which a cap of 30 would turn into an error of 0.01."""
    square = jnp.square(logits * (1 / cap))
    series = logits * (1 + square * (square * (2 / 15) - 1 / 3))
    closed = cap - 2 * cap / (jnp.exp2(logits * (2 * LOG2_E / cap)) + 1)
    return jnp.where(square < _SMALL_ARGUMENT**2, series, closed)
