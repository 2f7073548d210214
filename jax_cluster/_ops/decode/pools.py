"""Reads and writes of one pool, with or without a layers axis, in plain JAX.

JAX wraps negative indices, so everything invalid is sent to the page one past the last.
"""

import functools

import jax
import jax.numpy as jnp


def with_layers(pool: jax.Array) -> jax.Array:
    return pool if pool.ndim == 5 else pool[None]


def page_size_of(pool: jax.Array, layout: str) -> int:
    return pool.shape[-2 if layout == "HND" else -3]


def capacity_of(pool: jax.Array, layout: str, table: jax.Array | None) -> int:
    return page_size_of(pool, layout) * (1 if table is None else table.shape[1])


def read(
    pool: jax.Array,
    layout: str,
    batch: int,
    table: jax.Array | None,
    layer: jax.Array | None,
    scale: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """The real values `[B, capacity, K, H]` in float32, and whether each slot `[B, capacity]` exists."""
    pool = with_layers(pool)
    layers, valid = _layers(pool, layer)
    entries = jnp.arange(batch)[:, None] if table is None else table
    valid = valid & (entries >= 0) & (entries < pool.shape[1])
    pages = pool.at[layers, entries].get(mode="clip")
    pages = pages.swapaxes(2, 3) if layout == "HND" else pages
    values = pages.reshape(batch, -1, *pages.shape[3:]).astype(jnp.float32)
    if scale is not None:
        values *= _scale_of_layer(scale, layers)
    return values, jnp.repeat(valid, pages.shape[2], axis=1)


@functools.partial(jax.jit, static_argnums=1, inline=True)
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
    shape, pool = pool.shape, with_layers(pool)
    layers, valid = _layers(pool, layer)
    pages, tokens = _locate(pool, layout, jnp.where(valid, slots, -1), table)
    if scale is not None:
        new = saturated(new.astype(jnp.float32) / _scale_of_layer(scale, layers), pool.dtype)
    elif new.dtype != pool.dtype:
        new = saturated(new.astype(jnp.float32), pool.dtype)
    at = pool.at[layers, pages, :, tokens] if layout == "HND" else pool.at[layers, pages, tokens]
    return at.set(new, mode="drop").reshape(shape)


@functools.partial(jax.jit, static_argnums=1, inline=True)
def move(
    pool: jax.Array, layout: str, sources: jax.Array, destinations: jax.Array, table: jax.Array | None
) -> jax.Array:
    if not (sources.size and pool.size and capacity_of(pool, layout, table)):
        return pool

    def index(pages: jax.Array, tokens: jax.Array) -> tuple[jax.Array | slice, ...]:
        return (slice(None), pages, slice(None), tokens) if layout == "HND" else (slice(None), pages, tokens)

    shape, pool = pool.shape, with_layers(pool)
    source = _locate(pool, layout, sources, table)
    destination = _locate(pool, layout, jnp.where(source[0] < pool.shape[1], destinations, -1), table)
    moved = pool.at[index(*source)].get(mode="clip")
    return pool.at[index(*destination)].set(moved, mode="drop").reshape(shape)


def saturated(x: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Rounds float32 to `dtype`. A plain cast to float8_e4m3fn would overflow to NaN."""
    if dtype == jnp.int8:
        return jnp.round(jnp.nan_to_num(x)).clip(-128, 127).astype(dtype)
    largest = float(jnp.finfo(dtype).max)
    return x.clip(-largest, largest).astype(dtype)


def _locate(
    pool: jax.Array, layout: str, slots: jax.Array, table: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The page of each slot, and its place there."""
    size, count = page_size_of(pool, layout), pool.shape[1]
    if table is None:
        pages = jnp.arange(len(slots), dtype=jnp.int32)[:, None]
    else:
        pages = jnp.take_along_axis(table, slots // size, axis=1, mode="clip")
    valid = (slots >= 0) & (slots // size < capacity_of(pool, layout, table) // size)
    return jnp.where(valid & (pages >= 0) & (pages < count), pages, count), slots % size


def _layers(pool: jax.Array, layer: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """An index that is in range, and whether it is the one asked for. Both are `[B or 1, 1]`."""
    asked = jnp.zeros((1, 1), jnp.int32) if layer is None else layer[:, None]
    layers = asked.clip(0, len(pool) - 1)
    return layers, layers == asked


def _scale_of_layer(scale: jax.Array, layers: jax.Array) -> jax.Array:
    """From `[B or 1, layers or 1, K or 1]` to `[B or 1, 1, K or 1, 1]`."""
    if scale.shape[1] > 1:
        scale = jnp.take_along_axis(scale, layers[:, :, None], axis=1, mode="clip")
    return scale[..., None]
