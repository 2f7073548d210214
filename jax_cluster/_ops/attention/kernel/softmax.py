"""From scores to weights: the online softmax. A weight is `exp2((score - row_max) * exponent_per_score)`."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.attention.score_steps import ScoreForm
from jax_cluster._ops.attention.statistics import Statistics, lowest_max
from jax_cluster._pipeline.registers import PER_ROW, ROWS, STRIP, across, split_columns
from jax_cluster.primitives import ptx

_HEADROOM = 8  # Rescaling only when needed is from FlashAttention-4.
_MODEST_EXPONENT = 512.0  # Rounding a smaller exponent to float32 changes its weight by under 2**-16.


class Shifted(NamedTuple):
    """A tile of scores on its way to `Softmax.weights`."""

    scores: jax.Array
    shift: jax.Array  # [64]
    row_max: jax.Array  # [64]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Softmax:
    """A modest maximum is subtracted in the same instruction as the exponent's product, and a large one before it."""

    form: ScoreForm

    @property
    def exponent_per_score(self) -> float:
        return self.form.unit * math.log2(math.e)

    @property
    def largest_modest_score(self) -> float:
        return _MODEST_EXPONENT / self.exponent_per_score

    @property
    def is_always_modest(self) -> bool:
        return self.form.bound <= self.largest_modest_score

    def is_large(self, statistics: Statistics) -> jax.Array:
        is_large = statistics.has_keys & (jnp.abs(statistics.row_max) > self.largest_modest_score)
        return is_large & (not self.is_always_modest)

    def weights(self, scores: jax.Array, shift: jax.Array | None) -> jax.Array:
        """`shift` is what remains to be taken from the exponents. It must be modest."""
        exponents = scores * self.exponent_per_score
        return jnp.exp2(exponents if shift is None else exponents - shift)

    def ratio(self, row_max: jax.Array, new_max: jax.Array) -> jax.Array:
        """What turns weights relative to `row_max` into weights relative to `new_max`."""
        return self.weights(row_max - new_max, None)

    @staticmethod
    def lowest_max() -> jax.Array:
        return _per_row(lowest_max())

    def outgrows(self, scores: jax.Array, row_max: jax.Array, is_live: jax.Array | None = None) -> jax.Array:
        """Whether this warp must `raise_max`: a weight might exceed `2**_HEADROOM`, or a score is not modest.

        If the scores are modest and `row_max` is far from it, their weights are 0 however its shift is rounded.
        Positive floats are ordered like their bits, and an integer maximum takes three operands at once.
        With `is_live`, `[64, 8]`, only those rows count.
        """
        bits = split_columns(lax.bitcast_convert_type(scores, jnp.int32), STRIP)
        bound = lax.bitcast_convert_type(jnp.maximum(functools.reduce(jnp.maximum, bits), 0), jnp.float32)
        limit = row_max + _HEADROOM / self.exponent_per_score
        if not self.is_always_modest:
            limit = jnp.minimum(limit, self.largest_modest_score)
        exceeds = ~(bound <= across(limit, STRIP))  # A hidden score may be NaN.
        return ptx.any_in_warp(exceeds if is_live is None else exceeds & is_live)

    def raise_max(self, scores: jax.Array, row_max: jax.Array) -> Shifted:
        row_max = jnp.maximum(row_max, scores.max(axis=1))
        if self.is_always_modest:
            return self.keep_max(scores, jnp.maximum(row_max, -self.form.bound))
        return Shifted(scores - across(row_max, scores.shape[1]), _per_row(0.0), row_max)

    def keep_max(self, scores: jax.Array, row_max: jax.Array) -> Shifted:
        # The barrier keeps the product before the branch to `raise_max`, where it runs under the tensor cores' work.
        return Shifted(scores, lax.optimization_barrier(row_max * self.exponent_per_score), row_max)


def _per_row(value: float) -> jax.Array:
    return plgpu.layout_cast(jnp.full((ROWS,), value, jnp.float32), PER_ROW)
