"""What the forward pass keeps of each query's softmax, and all that follows from it without another look at the keys.

The row's maximum and its sum stay apart. A float32 log-sum-exp would lose the sum beside a large maximum, and the
weights rebuilt from it would not add up to 1.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Statistics(NamedTuple):
    """`[B, N, T]` each. They leave out the sink. The methods' `unit` is that of `ScoreForm`.

    Kernels make them of 64 rows in registers too.
    """

    row_max: jax.Array  # A finite score that no other exceeds by much. It has no derivative.
    row_sum: jax.Array  # Of `exp((score - row_max) * unit)`; 0 where the query sees no key.

    @property
    def has_keys(self) -> jax.Array:
        return self.row_sum != 0

    def merge(self, other: "Statistics", unit: float) -> tuple["Statistics", jax.Array, jax.Array]:
        """The statistics of two disjoint sets of keys together, and each set's share of the weight."""
        row_max = jnp.maximum(self.row_max, other.row_max)
        mine, theirs = (x.row_sum * x.shrink_to(row_max, unit) for x in (self, other))
        merged = Statistics(row_max, mine + theirs)
        divisor = jnp.where(merged.has_keys, merged.row_sum, 1)
        return merged, mine / divisor, theirs / divisor

    def shrink_to(self, row_max: jax.Array, unit: float) -> jax.Array:
        """The factor that makes weights relative to a larger maximum."""
        return jnp.exp((self.row_max - row_max) * unit)

    def denominator(self, unit: float, sinks: jax.Array | None) -> jax.Array:
        """`row_sum` with the sink's weight. Infinite where that overflows, and where there is no key."""
        with_sink = self.row_sum if sinks is None else self.row_sum + jnp.exp(sinks - self.row_max * unit)
        return jnp.where(self.has_keys, with_sink, jnp.inf)

    def normaliser(self, unit: float, sinks: jax.Array | None) -> jax.Array:
        """The factor that turns weights into probabilities."""
        return 1 / self.denominator(unit, sinks)

    def sink_log_odds(self, unit: float, sinks: jax.Array) -> jax.Array:
        """The logarithm of the sink's weight over that of all keys."""
        without_keys = jnp.where(sinks == -jnp.inf, -jnp.inf, jnp.inf)
        return jnp.where(self.has_keys, (sinks - self.row_max * unit) - self._log_sum, without_keys)

    def residual(self, unit: float, sinks: jax.Array | None, *, in_kernel: bool = False) -> jax.Array:
        """The log-sum-exp of the logits and the sink."""
        of_keys = jnp.where(self.has_keys, self.row_max * unit + self._log_sum, -jnp.inf)
        if sinks is None:
            return of_keys.astype(jnp.float32)
        odds = self.sink_log_odds(unit, sinks)
        larger, smaller_odds = jnp.where(odds > 0, sinks, of_keys), jnp.where(odds > 0, -odds, odds)
        log1p = (lambda x: jnp.log(1 + x)) if in_kernel else jnp.log1p  # Mosaic has none.
        return (larger + log1p(jnp.exp(smaller_odds))).astype(jnp.float32)

    @property
    def _log_sum(self) -> jax.Array:
        return jnp.log(jnp.where(self.has_keys, self.row_sum, 1))


def lowest_max(dtype: jax.typing.DTypeLike = jnp.float32) -> float:
    """The `row_max` of a query with no key: below every visible score, yet `-inf` minus it is no NaN."""
    return float(jnp.finfo(dtype).min)
