"""The epilogue of the loss: the steps from a piece of a tile's products, `[64 tokens, columns]`, to its softmax."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.loss.logits import LOG2_E, LOWEST, Keeps, Options, Statistics, cap_derivative, exp
from jax_cluster._pipeline.registers import (
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    ROWS,
    STRIP,
    across,
    down,
    split_columns,
    zeros,
)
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
    label_logit += _picked(logits, running.labels - first)
    if logit_sum is not None:
        logits = _masked(logits, first, columns, 0.0)
        logit_sum += logits.sum(axis=1)
    logits = _masked(logits, first, columns, -math.inf)

    new_max = jnp.maximum(row_max, logits.max(axis=1))
    if running.shift is None:
        row_sum *= exp(row_max - new_max)
    exponentials = exp(logits - across(new_max if running.shift is None else running.shift, width))
    statistics = Statistics(new_max, row_sum + exponentials.sum(axis=1), label_logit, logit_sum)

    if options.keeps == Keeps.EXPONENTIALS and options.soft_cap is not None:
        exponentials *= cap_derivative(logits, options.soft_cap)
    kept = {Keeps.LOGITS: logits, Keeps.EXPONENTIALS: exponentials}.get(options.keeps)
    return running._replace(statistics=statistics), kept


def _picked(logits: jax.Array, place: jax.Array) -> jax.Array:
    """Each token's logit in column `place`, or 0 if there is none.

    A branch could skip this for most pieces, but blocks that take it at random fall out of step. L2 then has to
    serve each of them by itself, which bounds the whole kernel.
    """
    wanted, picked = across(place >> 3, STRIP), zeros(STRIP)
    for index, strip in enumerate(split_columns(logits, STRIP)):
        picked = jnp.where(wanted == index, strip, picked)
    column = plgpu.broadcasted_iota(jnp.int32, picked.shape, 1, layout=MATRIX)
    return jnp.where(column == across(place & 7, STRIP), picked, 0.0).sum(axis=1)


def _masked(logits: jax.Array, first: jax.Array, columns: Columns, filler: float) -> jax.Array:
    def at_an_edge() -> jax.Array:
        column = plgpu.broadcasted_iota(jnp.int32, logits.shape, 1, layout=MATRIX)
        return jnp.where((column >= columns.start - first) & (column < columns.stop - first), logits, filler)

    return lax.cond(
        (first < columns.start) | (first + logits.shape[1] > columns.stop), at_an_edge, lambda: logits
    )


def _capped(logits: jax.Array, cap: float) -> jax.Array:
    """The GPU's own tanh has 11 good bits, which a cap of 30 would turn into an error of 0.01."""
    square = jnp.square(logits * (1 / cap))
    series = logits * (1 + square * (square * (2 / 15) - 1 / 3))
    closed = cap - 2 * cap / (jnp.exp2(logits * (2 * LOG2_E / cap)) + 1)
    return jnp.where(square < _SMALL_ARGUMENT**2, series, closed)
