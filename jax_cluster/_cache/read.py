"""`KVCache.read`. It is a gather, and runs on XLA."""

import functools
from typing import NamedTuple

import jax

from jax_cluster._cache import pools
from jax_cluster._cache.operands import cache_axes, layered, repeated
from jax_cluster._runtime.launch import Launch
from jax_cluster._runtime.transforms.signature import AxesTable


class Read(NamedTuple):
    """As in `Write`."""

    slots: jax.Array
    k: jax.Array
    v: jax.Array | None
    page_table: jax.Array | None
    layer: jax.Array | None
    k_scale: jax.Array | None
    v_scale: jax.Array | None


class Tokens(NamedTuple):
    key: jax.Array
    value: jax.Array | None


@functools.partial(jax.jit, static_argnums=1, inline=True)
def read(x: Read, layout: str) -> Tokens:
    return _LAUNCH.on_xla(layered(x), layout)


def _definition(x: Read, layout: str) -> Tokens:
    x = repeated(x, keep_shared=False)
    real = lambda pool, scale: pools.read_slots(pool, layout, x.slots, x.page_table, x.layer, scale)
    return Tokens(real(x.k, x.k_scale), None if x.v is None else real(x.v, x.v_scale))


def _axes(x: Read, layout: str) -> AxesTable:
    return cache_axes(x.page_table, layout) | {"slots": "batch token"}


_LAUNCH = Launch(kernel=_definition, definition=_definition, operand_axes=_axes, result_axes=_axes)
