"""`KVCache.append` on a kernel or on XLA.

XLA's scatter is the definition. It moves one element per thread, so on a Hopper a kernel takes the calls
that it can. The two store the same values, so the choice is silent unless the installation is at fault.
"""

import functools
from typing import NamedTuple

import jax

from jax_cluster._cache import handlers, pools
from jax_cluster._cache.operands import cache_axes, layered, repeated
from jax_cluster._runtime.arguments import symbolic_obstacle
from jax_cluster._runtime.dispatch import CUDA, warn_of_unfit_software
from jax_cluster._runtime.launch import Launch
from jax_cluster._runtime.promotion import standard_promotion
from jax_cluster._runtime.transforms.signature import AxesTable


class Write(NamedTuple):
    """All but the pools lead with a batch axis whose size divides the key's."""

    key: jax.Array  # [B, T, K, H]
    value: jax.Array | None  # This and `v` are None for a latent cache.
    k: jax.Array  # [layers, pages, page_size, K, H], or with heads first
    v: jax.Array | None
    slots: jax.Array  # [b, T]
    page_table: jax.Array | None  # [b, max_pages]; None if page b is sequence b
    layer: jax.Array | None  # [b]
    k_scale: jax.Array | None  # [b, layers or 1, K or 1]
    v_scale: jax.Array | None


class Pools(NamedTuple):
    k: jax.Array
    v: jax.Array | None


def append(x: Write, layout: str) -> Pools:
    warn_of_unfit_software("KVCache.append", CUDA)
    return _run(x, layout, _suits_kernel(x, layout))


def append_within_launch(x: Write, layout: str) -> Pools:
    """For another launch's kernel, which has one device's shards of pools with a layers axis."""
    return (_kernel if _suits_kernel(x, layout) else definition)(x, layout)


def _suits_kernel(x: Write, layout: str) -> bool:
    return (
        not CUDA.unavailable()
        and not symbolic_obstacle(x)
        and x.value is not None
        and bool(x.key.size and x.k.size and pools.capacity_of(x.k, layout, x.page_table))
        and x.key.dtype == x.value.dtype
        and not handlers.cache_obstacle(x.key, x.k, x.page_table, layout)
        and not handlers.count_obstacle(x.key, x.k, layout, appends=True)
    )


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _run(x: Write, layout: str, on_kernel: bool) -> Pools:
    written = (_on_kernel if on_kernel else _LAUNCH.on_xla)(layered(x), layout)
    return jax.tree.map(lambda pool: pool.reshape(x.k.shape), written)


def definition(x: Write, layout: str) -> Pools:
    x = repeated(x, keep_shared=False)
    k = pools.write(x.k, layout, x.key, x.slots, x.page_table, x.layer, x.k_scale)
    if x.v is None or x.value is None:
        return Pools(k, None)
    return Pools(k, pools.write(x.v, layout, x.value, x.slots, x.page_table, x.layer, x.v_scale))


def _kernel(x: Write, layout: str) -> Pools:
    if handlers.count_obstacle(x.key, x.k, layout, appends=True):  # `vmap` has enlarged the call.
        return definition(x, layout)
    return Pools(
        *handlers.call_handler(
            "jax_cluster_decode_write", repeated(x, keep_shared=True), layout, [], updates_pools=True
        )
    )


def _axes(x: Write, layout: str) -> AxesTable:
    return cache_axes(x.page_table, layout) | {"slots": "batch token"}


_LAUNCH = Launch(
    kernel=_kernel,
    definition=definition,
    operand_axes=_axes,
    result_axes=_axes,
    per_example=("key", "value", "k", "v"),
)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _on_kernel(x: Write, layout: str) -> Pools:
    return _LAUNCH(x, layout)


@_on_kernel.defjvp
@standard_promotion()
def _differentiate_the_definition(
    layout: str, primals: tuple[Write], tangents: tuple[Write]
) -> tuple[Pools, Pools]:
    return jax.jvp(lambda x: definition(x, layout), primals, tangents)
