"""Where a call's new tokens stand, and the first half of a step: their rotation, and their place in the cache."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_cluster._cache import pools
from jax_cluster._cache.append import Pools, Write
from jax_cluster._ops.decode.operands import Operands, Options
from jax_cluster._ops.decode.packed import Packing
from jax_cluster._runtime.transforms.signature import per_example


class NewTokens:
    """Of a batch that is not packed. Everything is `[B, T]`, but `count` and `first` are `[B, 1]`."""

    def __init__(self, x: Operands):
        batch, tokens = x.query.shape[:2]
        lengths = per_example(x.lengths, batch)[:, None]
        self.count = jnp.full_like(lengths, tokens)
        if x.query_lengths is not None:
            self.count = per_example(x.query_lengths, batch)[:, None].clip(0, tokens)
        self._index = jnp.arange(tokens, dtype=jnp.int32)
        self._draft_mask = None if x.draft_mask is None else per_example(x.draft_mask, batch)
        self.present = self._index < self.count
        self.first = jnp.maximum(lengths, 0) - self.count
        self.slots = self.positions = self.first + self._index
        if x.draft_mask is not None:
            self.positions = self.first + (jnp.maximum(self._sees_new().sum(-1, dtype=jnp.int32), 1) - 1)
        self._lengths = lengths
        self._window = None if x.window is None else per_example(x.window, batch)[:, None, None]

    def see(self, slots: jax.Array) -> jax.Array:
        """Whether each new token sees each of some slots `[B or 1, S]`, as `[B, T, S]`."""
        is_old, is_stored = slots < self.first, slots < self._lengths
        which_new = (slots - self.first).clip(0, self.slots.shape[1] - 1)
        visible = is_old[:, None] | jnp.take_along_axis(self._sees_new(), which_new[:, None], axis=2)
        visible &= is_stored[:, None] & self.present[:, :, None]
        if self._window is not None:
            positions = self.positions_at(slots)
            visible &= (self.positions[:, :, None] - positions[:, None] <= self._window) & (self._window >= 0)
        return visible

    def positions_at(self, slots: jax.Array) -> jax.Array:
        """Those of the tokens in some slots `[B or 1, S]`. A draft's position is its depth in the tree."""
        which_new = (slots - self.first).clip(0, self.slots.shape[1] - 1)
        return jnp.where(slots < self.first, slots, jnp.take_along_axis(self.positions, which_new, axis=1))

    def _sees_new(self) -> jax.Array:
        mask = self._index[:, None] >= self._index if self._draft_mask is None else self._draft_mask
        return mask & self.present[:, None, :]


def rotated(x: Operands, options: Options) -> Operands:
    """A step with its rope applied, and so with none left to apply."""
    if x.key is None or x.cos is None or x.sin is None:
        return x
    batch = x.query.shape[0]
    if x.positions is not None:
        positions = per_example(x.positions, batch)
    elif x.query_starts is not None:
        positions = Packing(x).token_slots().reshape(x.query.shape[:2])
    else:
        positions = NewTokens(x).positions
    rows = positions.clip(0, x.cos.shape[1] - 1)[:, :, None]
    cos, sin = (
        jnp.take_along_axis(per_example(table, batch, keep_shared=True), rows, axis=1).astype(jnp.float32)
        for table in (x.cos, x.sin)
    )
    query, key = (_rotate(heads, cos[:, :, None], sin[:, :, None], options) for heads in (x.query, x.key))
    return x._replace(query=query, key=key, cos=None, sin=None, positions=None)


def _rotate(heads: jax.Array, cos: jax.Array, sin: jax.Array, options: Options) -> jax.Array:
    start, pairs, is_neox = options.value_dim or 0, cos.shape[-1], options.rope_style == "neox"
    turned = heads[..., start : start + 2 * pairs].astype(jnp.float32)
    a, b = (turned[..., :pairs], turned[..., pairs:]) if is_neox else (turned[..., ::2], turned[..., 1::2])
    halves = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis=-2 if is_neox else -1)
    parts = (
        heads[..., :start],
        halves.reshape(turned.shape).astype(heads.dtype),
        heads[..., start + 2 * pairs :],
    )
    return jnp.concatenate(parts, axis=-1)


def appended(x: Operands, options: Options, append: Callable[[Write, str], Pools]) -> Operands:
    """What is left of a call once its new tokens, if it has any, are rotated and in the cache."""
    x = rotated(x, options)
    if x.key is None:
        return x
    write = Write(x.key, x.value, x.k, x.v, x.lengths, x.page_table, x.layer, x.k_scale, x.v_scale)
    if x.query_starts is None:
        new = NewTokens(x)
        write = write._replace(slots=jnp.where(new.present, new.slots, -1))
    else:
        write = _token_by_token(write, Packing(x), options.layout)
    k, v = append(write, options.layout)
    return x._replace(k=k, v=v, key=None, value=None)


def _token_by_token(write: Write, packing: Packing, layout: str) -> Write:
    """Each token as a sequence of its own, whose only page is the one that it goes to."""
    page_size, slots = pools.page_size_of(write.k, layout), packing.token_slots()
    fits = (slots >= 0) & (slots // page_size < packing.page_table.shape[1])
    pages = packing.page_table.at[packing.token_owners()[0], slots // page_size].get(mode="clip")
    key, value = jax.tree.map(lambda x: x.reshape(-1, 1, *x.shape[2:]), (write.key, write.value))
    return write._replace(
        key=key, value=value, slots=jnp.where(fits, slots % page_size, -1)[:, None], page_table=pages[:, None]
    )
