"""Which weights dropout keeps.

Each query and each key of each head has a random odd word, and a weight is dropped if their product is small. So one
multiplication decides, in either orientation of a tile. Along any row or column the products are independent and
uniform, since multiplying by an odd number only permutes the odd words (Dietzfelbinger et al., 1997).
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_WORDS = 1 << 32


@dataclasses.dataclass(frozen=True)
class Dropout:
    threshold: int  # Even. So many of all int32 words lie below `threshold - 2**31`.

    @classmethod
    def of(cls, rate: float) -> "Dropout":
        return cls(min(2 * round(rate * _WORDS / 2), _WORDS - 2))

    @property
    def factor(self) -> float:
        """On the weights that are kept."""
        return _WORDS / (_WORDS - self.threshold)

    def keeps(self, query_words: jax.Array, key_words: jax.Array) -> jax.Array:
        return query_words * key_words >= self.threshold - _WORDS // 2


def words(key: jax.Array, indices: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Those of the queries and of the keys, from b, n, q and k as arrays that broadcast."""
    (b, n, *positions), seeds = (
        (x.astype(jnp.uint32) for x in indices),
        jax.random.bits(key, (2, 3), jnp.uint32),
    )

    def of(position: jax.Array, seed: jax.Array) -> jax.Array:
        of_head = _mixed(_mixed(b + seed[0]) + n)
        return lax.bitcast_convert_type(
            _mixed(_mixed(position + seed[1]) + (of_head ^ seed[2])) | 1, jnp.int32
        )

    return of(positions[0], seeds[0]), of(positions[1], seeds[1])


def _mixed(x: jax.Array) -> jax.Array:
    """The finaliser of MurmurHash3 (Appleby, 2011)."""
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        x = (x ^ (x >> shift)) * np.uint32(factor)
    return x ^ (x >> 16)
