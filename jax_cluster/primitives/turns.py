"""Ping-pong scheduling of the warpgroups that share the tensor cores (Shah et al., FlashAttention-3)."""

import jax
from jax.experimental import pallas as pl

from jax_cluster.primitives import ptx
from jax_cluster.primitives.scalar import unsigned_divmod

_FIRST_BARRIER = 8  # Mosaic uses the ids from 0 to the number of warpgroups.


class Turns:
    """Lets `count` warpgroups issue their wgmmas in rotation. It affects speed only, and orders no memory.

    Each must `take` and `give` equally often, and `close` at the end.
    """

    def __init__(self, warpgroup: jax.Array, count: int) -> None:
        self._warpgroup = warpgroup
        self._successor = unsigned_divmod(warpgroup + 1, count)[1]
        self._alone = count == 1
        pl.when(warpgroup == count - 1)(self.give)

    def take(self) -> None:
        if not self._alone:
            ptx.named_barrier_sync(_FIRST_BARRIER + self._warpgroup, warpgroups=2)

    def give(self) -> None:
        if not self._alone:
            ptx.named_barrier_arrive(_FIRST_BARRIER + self._successor, warpgroups=2)

    def close(self) -> None:
        pl.when(self._warpgroup == 0)(self.take)
