"""Reads and writes of one pool, `[layers, pages, ...]`, in plain JAX."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jax_cluster._runtime.promotion import standard_promotion

_LAYER, _PAGE = 0, 1

# `[B, T]` indices by the pool's axis. Without the page axis, page b is sequence b.
_Index = dict[int, jax.Array]


def with_layers(pool: jax.Array) -> jax.Array:
    return pool if pool.ndim == 5 else pool[None]


def page_size_of(pool: jax.Array, layout: str) -> int:
    return pool.shape[-2 if layout == "HND" else -3]


def kv_heads_of(pool: jax.Array, layout: str) -> int:
    return pool.shape[-3 if layout == "HND" else -2]


def capacity_of(pool: jax.Array, layout: str, table: jax.Array | None) -> int:
    return page_size_of(pool, layout) * (1 if table is None else table.shape[-1])


def read(
    pool: jax.Array, layout: str, batch: int, table: jax.Array | None, layer: jax.Array | None
) -> jax.Array:
    """The stored values, `[B, K, capacity, H]`. Those of a slot that does not exist are arbitrary."""
    if pool.shape[0] == 1:  # Simpler for XLA, which then need not copy a contiguous cache.
        pages = pool[0][:, None] if table is None else jnp.take(pool[0], table, axis=0, mode="clip")
    else:
        index = {_LAYER: jnp.broadcast_to(_layers(pool, layer)[0], (batch, 1))}
        pages = _gather(pool, index if table is None else index | {_PAGE: table})
    return lax.collapse(jnp.moveaxis(pages, 2 if layout == "HND" else 3, 1), 2, 4)


def existing_slots(
    pool: jax.Array, layout: str, table: jax.Array | None, layer: jax.Array | None
) -> jax.Array:
    """Boolean `[B or 1, capacity]`."""
    _, exists = _layers(pool, layer)
    if table is not None:
        exists &= (table >= 0) & (table < pool.shape[_PAGE])
    return lax.collapse(jnp.broadcast_to(exists[..., None], (*exists.shape, page_size_of(pool, layout))), 1)


def head_scales(pool: jax.Array, layer: jax.Array | None, scale: jax.Array | None) -> jax.Array | float:
    """What makes the values that `read` gives real: `[B or 1, K or 1, 1, 1]`."""
    return 1.0 if scale is None else _scale_of_layer(scale, _layers(pool, layer)[0]).swapaxes(1, 2)


def read_slots(
    pool: jax.Array,
    layout: str,
    slots: jax.Array,
    table: jax.Array | None,
    layer: jax.Array | None,
    scale: jax.Array | None,
) -> jax.Array:
    """The real values, `[B, T, K, H]`, with zeros for a slot that does not exist."""
    dtype = jnp.float32 if pool.dtype.itemsize == 1 else pool.dtype
    if not (slots.size and pool.size and capacity_of(pool, layout, table)):
        return jnp.zeros((*slots.shape, kv_heads_of(pool, layout), pool.shape[-1]), dtype)
    layers, valid = _layers(pool, layer)
    index, exists = _locate(pool, layout, slots, table)
    real = _gather(pool, index | {_LAYER: layers})
    if scale is not None:
        real = real.astype(jnp.float32) * _scale_of_layer(scale, layers)
    return jnp.where((exists & valid)[..., None, None], real.astype(dtype), 0)


def write(
    pool: jax.Array,
    layout: str,
    new: jax.Array,
    slots: jax.Array,
    table: jax.Array | None,
    layer: jax.Array | None,
    scale: jax.Array | None,
) -> jax.Array:
    """Stores the real values `new`, `[B, T, K, H]`."""
    if not (new.size and pool.size and capacity_of(pool, layout, table)):
        return pool
    layers, valid = _layers(pool, layer)
    index, exists = _locate(pool, layout, slots, table)
    if scale is not None:
        new = saturated(new.astype(jnp.float32) / _scale_of_layer(scale, layers), pool.dtype)
    elif new.dtype != pool.dtype:
        new = saturated(new.astype(jnp.float32), pool.dtype)
    return _scatter(pool, index | {_LAYER: layers}, new, exists & valid)


@functools.partial(jax.jit, static_argnums=1, inline=True)
@standard_promotion()
def move(
    pool: jax.Array, layout: str, sources: jax.Array, destinations: jax.Array, table: jax.Array | None
) -> jax.Array:
    """This pool may lack the layers axis."""
    if not (sources.size and pool.size and capacity_of(pool, layout, table)):
        return pool
    layered = with_layers(pool)
    source, source_exists = _locate(layered, layout, sources, table)
    destination, exists = _locate(layered, layout, destinations, table)
    return _scatter(layered, destination, _gather(layered, source), source_exists & exists).reshape(
        pool.shape
    )


def saturated(x: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Rounds float32 to `dtype`. A plain cast to float8_e4m3fn would overflow to NaN."""
    if dtype == jnp.int8:
        return jnp.round(jnp.nan_to_num(x)).clip(-128, 127).astype(dtype)
    largest = float(jnp.finfo(dtype).max)
    return x.clip(-largest, largest).astype(dtype)


def _locate(
    pool: jax.Array, layout: str, slots: jax.Array, table: jax.Array | None
) -> tuple[_Index, jax.Array]:
    """Where each slot is, and whether it exists."""
    size = page_size_of(pool, layout)
    index = {3 if layout == "HND" else 2: slots % size}
    exists = (slots >= 0) & (slots // size < capacity_of(pool, layout, table) // size)
    if table is not None:
        index[_PAGE] = jnp.take_along_axis(table, slots // size, axis=1, mode="clip")
        exists &= (index[_PAGE] >= 0) & (index[_PAGE] < pool.shape[_PAGE])
    return index, exists


def _gather(pool: jax.Array, index: _Index) -> jax.Array:
    """`[B, T]`, then the pool's other axes. Indices clamp."""
    indices, numbers = _indexing(pool, index)
    sizes = [1 if axis in (_PAGE, *index) else size for axis, size in enumerate(pool.shape)]
    return lax.gather(pool, indices, lax.GatherDimensionNumbers(*numbers), sizes, mode="clip")


def _scatter(pool: jax.Array, index: _Index, new: jax.Array, wanted: jax.Array) -> jax.Array:
    indices, numbers = _indexing(pool, index)
    indices = jnp.where(wanted[..., None], indices, -1)
    return lax.scatter(pool, indices, new, lax.ScatterDimensionNumbers(*numbers), mode="drop")


def _indexing(pool: jax.Array, index: _Index) -> tuple[jax.Array, tuple[tuple[int, ...], ...]]:
    """Unlike an index array of page numbers, a batching dimension lets a cache stay sharded by sequence."""
    axes = tuple(sorted(index))
    batching = ((), ()) if _PAGE in index else ((_PAGE,), (0,))
    window = tuple(range(2, 2 + pool.ndim - len({_PAGE, *axes})))
    indices = jnp.stack(jnp.broadcast_arrays(*(index[axis] for axis in axes)), axis=-1)
    return indices, (window, axes, axes, *batching)


def _layers(pool: jax.Array, layer: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """An index that is in range, and whether it is the one asked for. Both are `[B or 1, 1]`."""
    asked = jnp.zeros((1, 1), jnp.int32) if layer is None else layer[:, None]
    layers = asked.clip(0, pool.shape[0] - 1)
    return layers, layers == asked


def _scale_of_layer(scale: jax.Array, layers: jax.Array) -> jax.Array:
    """From `[B or 1, layers or 1, K or 1]` to `[B or 1, 1, K or 1, 1]`."""
    if scale.shape[1] > 1:
        scale = jnp.take_along_axis(scale, layers[:, :, None], axis=1, mode="clip")
    return scale[..., None]
