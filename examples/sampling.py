"""Temperature, top-k and top-p, with other settings in each row of one compiled step."""

import dataclasses
from collections.abc import Sequence
from numbers import Integral, Real
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_FLOAT32 = np.finfo(np.float32)


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The first three apply in this order. The default takes the likeliest token."""

    temperature: float = 0.0
    top_k: int = 0  # Keeps this many of the likeliest tokens, or with 0 all.
    top_p: float = 1.0  # Of those, keeps the fewest that have this share of their probability.
    seed: int = 0

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature <= float(_FLOAT32.max)):
            raise ValueError(
                f"temperature must be at least 0, and finite in float32; got {self.temperature!r}"
            )
        if not (isinstance(self.top_k, Integral) and 0 <= self.top_k < 2**31):
            raise ValueError(f"top_k must be an integer from 0 (no limit) to 2**31 - 1; got {self.top_k!r}")
        if not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise ValueError(f"top_p must be above 0 and at most 1; got {self.top_p!r}")
        if not (isinstance(self.seed, Integral) and 0 <= self.seed < 2**32):
            raise ValueError(f"seed must be an integer from 0 to 2**32 - 1; got {self.seed!r}")


class Draws(NamedTuple):
    """Each row's settings, and the index in its answer of the token to draw. All are `[rows]`."""

    temperature: np.ndarray
    top_k: np.ndarray
    top_p: np.ndarray
    seed: np.ndarray
    token_index: np.ndarray


def draws_of(settings: Sequence[Sampling], token_indices: Sequence[int], rows: int) -> Draws:
    """Padded to `rows` with greedy ones."""
    idle = rows - len(settings)
    settings = [*settings, *[Sampling()] * idle]
    return Draws(
        np.array([row.temperature for row in settings], np.float32),
        np.array([row.top_k for row in settings], np.int32),
        np.array([row.top_p for row in settings], np.float32),
        np.array([row.seed for row in settings], np.uint32),
        np.array([*token_indices, *[0] * idle], np.uint32),
    )


def sample(logits: Array, draws: Draws) -> Array:
    """A token for each row of float32 `[rows, V]` logits."""
    likeliest = logits.argmax(axis=-1)
    is_random = draws.temperature >= _FLOAT32.tiny  # A device may flush a smaller divisor to 0.
    # A step that is all greedy skips the sort.
    drawn = jax.lax.cond(is_random.any(), lambda: jax.vmap(_draw)(logits, draws), lambda: likeliest)
    return jnp.where(is_random, drawn, likeliest)


def _draw(logits: Array, row: Draws) -> Array:
    # Unlike JAX's other generators, this one gives the same numbers in any row of a vmap.
    key = jax.random.fold_in(jax.random.key(row.seed, impl="threefry2x32"), row.token_index)
    descending = jnp.sort(logits, descending=True, stable=False)
    tempered = lambda x: (x - descending[0]) / jnp.maximum(row.temperature, _FLOAT32.tiny)
    in_top_k = (jnp.arange(len(logits)) < row.top_k) | (row.top_k == 0)
    probabilities = jax.nn.softmax(tempered(descending), where=in_top_k)
    # The sum may round to 1 before the last token.
    in_top_p = (jnp.cumsum(probabilities) - probabilities < row.top_p) | (row.top_p == 1)
    least = jnp.min(descending, where=in_top_k & in_top_p, initial=descending[0])
    # The noise goes by token and not by rank, so two near-equal logits that swap ranks do not swap their luck.
    return jax.random.categorical(key, jnp.where(logits >= least, tempered(logits), -jnp.inf))
