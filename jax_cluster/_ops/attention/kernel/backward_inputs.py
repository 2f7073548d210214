"""What the backward kernels share: their inputs, and the way from products back to the forward pass's weights."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.attention.kernel.mask import Mask
from jax_cluster._ops.attention.kernel.schedule import Schedule
from jax_cluster._ops.attention.kernel.scores import Loaded, Scoring
from jax_cluster._ops.attention.kernel.softmax import Softmax
from jax_cluster._ops.attention.kernel.tiles import strip_sum
from jax_cluster._ops.attention.kernel.tiling import Place, Spans
from jax_cluster._pipeline.registers import PER_COLUMN, PER_ROW, ROWS, STRIP, across, down, split_columns
from jax_cluster._pipeline.streams import Stream, broadcast_index
from jax_cluster.primitives import ptx
from jax_cluster.primitives.scalar import Index
from jax_cluster.primitives.smem import Ref


class Vectors[Each](NamedTuple):
    """What the backward kernels know of each query.

    A weight is `exp2(((score - row_max) - log_sum) * exponent_per_score - lse)`. Where the row's maximum is
    modest, `lse` says it all and the other two are 0. Where it is large, float32 could not hold their sum, and
    `lse` is 0. Only calls that have such a row pay for the two subtractions.
    """

    delta: Each
    lse: Each  # With the sink; +inf where the query has no weights.
    row_max: Each
    log_sum: Each


VECTOR = Vectors(*range(4))  # Where each lies in `Inputs.vectors`.


class Weights(NamedTuple):
    """A tile of P. `dP - delta` times `plain` is the logits' gradient, and times `with_derivative` the products'."""

    plain: jax.Array
    with_derivative: jax.Array  # Of the score steps. The same object as `plain`, if that is 1.
    with_slope: Callable[[int], jax.Array]  # By that operand of the `score_mod`.


class Inputs(NamedTuple):
    query: Stream
    key: Stream
    value: Stream
    d_output: Stream
    vectors: Ref  # [B, N, 4, T in whole blocks of rows]
    terms: Ref | None  # [B, N, 8, T]: `lse` and `delta` again, for `per_query.InProducts`.
    has_large_rows: Ref | None  # int32 [64] of which any may be set, and after `opened` a scalar.
    mask: Mask
    scoring: Scoring
    softmax: Softmax
    schedule: Schedule

    def opened(self) -> "Inputs":
        """Once, at the start of a kernel."""
        if self.has_large_rows is None:
            return self
        parts = plgpu.load(self.has_large_rows, layout=PER_COLUMN, optimized=False)
        return self._replace(has_large_rows=ptx.any_in_warp(down(parts) != 0))

    def weights(
        self, products: jax.Array, loaded: Loaded, lse: jax.Array | None, place: Place, spans: Spans
    ) -> Weights:
        """`lse` is None if it has been subtracted from the products."""
        scores = self.scoring.scores(products, loaded, place)
        if self.has_large_rows is None:
            masked = self.mask.apply(scores.array, place, spans)
        else:  # One branch serves both exceptions.
            adjust = lambda x: self.mask.hide(self._normalise_large_rows(x, place), place)
            is_ordinary = self.mask.is_clear(place, spans) & ~self.has_large_rows
            masked = lax.cond(is_ordinary, lambda x: x, adjust, scores.array)
        weights = self.softmax.weights(masked, lse)
        return Weights(
            weights, scores.times_derivative(weights), functools.partial(scores.times_slope, weights)
        )

    def per_row(self, vector: Index, place: Place) -> jax.Array:
        """One of the `Vectors`, where queries are rows."""
        rows = self.vectors.at[place.batch_index, place.head, vector, pl.ds(place.row, ROWS)]
        return plgpu.load(rows, layout=PER_ROW, optimized=False)

    def add_to_operands(
        self,
        d_bias: Ref | None,
        d_operands: Mapping[int, Ref],
        weights: Weights,
        difference: jax.Array,
        place: Place,
    ) -> None:
        """To the gradients that are wanted, of the bias and of the `score_mod`'s operands."""
        if d_bias is not None:
            self._add_to_bias(d_bias, weights.plain * difference, place)
        for operand, sums in d_operands.items():
            self._add_to_bias(sums, weights.with_slope(operand) * difference, place)

    def _add_to_bias(self, d_bias: Ref, d_logits: jax.Array, place: Place) -> None:
        """`d_bias` is `[b, n, key, query]`, or `[B, N, key, 8]` for the threads' sums over all queries."""
        tiling = self.mask.tiling
        batch_index = broadcast_index(d_bias, place.batch_index, tiling.batch)
        head = broadcast_index(d_bias, place.head, tiling.heads, axis=1)
        keys = d_bias.at[batch_index, head, pl.ds(place.row, ROWS)]
        if d_bias.shape[3] == STRIP:
            ptx.add_to_global(keys, strip_sum(d_logits))
        else:
            queries = pl.ds(place.column_tile * tiling.column_tile, tiling.column_tile)
            ptx.add_to_global(keys.at[:, queries], d_logits)

    def _normalise_large_rows(self, scores: jax.Array, place: Place) -> jax.Array:
        """Loops keep the loads apart. Together they would take so many registers that the common path spills."""

        def subtract(offset: int, vector: Index, part: jax.Array) -> jax.Array:
            if not self.mask.tiling.keys_are_rows:
                return part - across(self.per_row(vector, place), ROWS)
            start = jnp.minimum(place.column_tile * scores.shape[1] + offset, self.vectors.shape[3] - ROWS)
            columns = self.vectors.at[place.batch_index, place.head, vector, pl.ds(start, ROWS)]
            return part - down(plgpu.load(columns, layout=PER_COLUMN, optimized=False))

        assert self.has_large_rows is not None
        stop = lax.optimization_barrier(jnp.where(self.has_large_rows, VECTOR.log_sum + 1, VECTOR.row_max))
        parts = [
            lax.fori_loop(VECTOR.row_max, stop, functools.partial(subtract, i * ROWS), part)
            for i, part in enumerate(split_columns(scores, ROWS))
        ]
        return jnp.concatenate(parts, axis=1)
