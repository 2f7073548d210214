"""Decoding as the documentation words it, one token at a time in NumPy. It shares no code with the package."""

import copy
import dataclasses

import jax.numpy as jnp
import numpy as np


def wide(x):
    return np.asarray(x).astype(np.float64)


def token_major(pool, cache, layer):
    """A view `[pages, page_size, K, H]` of one layer."""
    pool = pool if layer is None else pool[layer]
    return pool.swapaxes(1, 2) if cache.layout == "HND" else pool


def scale_of(scale, layer):
    """Broadcasts to `[K, H]`."""
    scale = np.asarray(1 if scale is None else scale, np.float32)
    return (scale[layer] if scale.ndim == 2 else scale)[..., None]


@dataclasses.dataclass
class Sequence:
    slots: np.ndarray  # Those that exist, below the length.
    pages: np.ndarray  # Of each of them.
    new_slots: np.ndarray
    new_positions: np.ndarray
    visible: np.ndarray  # [new token, slot]
    positions: np.ndarray  # Of the slots.


def sequences(cache, lengths, page_table, tokens, layer, query_lengths=None, draft_mask=None, window=None):
    has_layer = layer is None or 0 <= layer < len(cache.k)
    pages, page_size = token_major(cache.k, cache, None if layer is None else 0).shape[:2]
    for b, length in enumerate(map(int, lengths)):
        n = tokens if query_lengths is None else min(max(int(query_lengths[b]), 0), tokens)
        first = max(length, 0) - n
        entries = np.array([b]) if page_table is None else np.asarray(page_table[b])
        slots = np.arange(max(min(length, len(entries) * page_size), 0) if has_layer else 0)
        slots = slots[(entries[slots // page_size] >= 0) & (entries[slots // page_size] < pages)]
        mask = np.tri(tokens, dtype=bool) if draft_mask is None else draft_mask
        mask = (mask[b] if mask.ndim == 3 else mask)[:n, :n]
        new_positions = first + np.maximum(mask.sum(1), 1) - 1
        visible, positions = np.ones((n, len(slots)), bool), slots.copy()
        is_new = slots >= first
        visible[:, is_new], positions[is_new] = (
            mask[:, slots[is_new] - first],
            new_positions[slots[is_new] - first],
        )
        if window is not None:
            visible &= (positions >= new_positions[:, None] - int(window)) & (window >= 0)
        yield Sequence(
            slots, entries[slots // page_size], first + np.arange(n), new_positions, visible, positions
        )


def attention(
    query,
    cache,
    lengths,
    page_table=None,
    *,
    layer=None,
    scale=None,
    query_lengths=None,
    draft_mask=None,
    local_window_size=None,
    logits_soft_cap=None,
    sinks=None,
    score_mod=None,
    mask_mod=None,
):
    """The exact output, the plain one (logits and probabilities rounded to the query's dtype), the residual."""
    _, tokens, heads, dim = query.shape
    value_dim = cache.value_dim
    if value_dim:
        cache = dataclasses.replace(cache, v=cache.k, v_scale=cache.k_scale, value_dim=None)
    outputs = np.zeros((2, *query.shape))
    sinks = np.full(heads, -np.inf) if sinks is None else wide(sinks)
    residual = np.broadcast_to(sinks, query.shape[:3]).copy()
    described = sequences(
        cache, lengths, page_table, tokens, layer, query_lengths, draft_mask, local_window_size
    )
    for b, sequence in enumerate(described):
        seen = sequence.visible.any(0)
        if not seen.any():
            continue

        def real(pool, pool_scale):
            pool = token_major(pool, cache, layer)
            stored = pool[sequence.pages[seen], sequence.slots[seen] % pool.shape[1]]
            return (wide(stored) * scale_of(pool_scale, layer)).swapaxes(0, 1)  # [K, S, H]

        k, v = real(cache.k, cache.k_scale), real(cache.v, cache.v_scale)
        n = len(sequence.new_slots)
        q = wide(query[b, :n]).swapaxes(0, 1).reshape(len(k), -1, dim)
        logits = (q @ k.swapaxes(1, 2)).reshape(heads, n, -1) * (dim**-0.5 if scale is None else float(scale))
        indices = (
            b,
            np.arange(heads)[:, None, None],
            sequence.new_positions[:, None],
            sequence.positions[seen],
        )
        for which, rounded in ((1, lambda x: wide(x.astype(query.dtype))), (0, wide)):
            x = rounded(logits)
            x = x if logits_soft_cap is None else logits_soft_cap * np.tanh(x / logits_soft_cap)
            x = x if score_mod is None else score_mod(x, *indices)
            x = np.where(sequence.visible[:, seen] & (mask_mod is None or mask_mod(*indices)), x, -np.inf)
            log_sum = np.logaddexp(np.logaddexp.reduce(x, axis=2), sinks[:, None])
            p = rounded(np.exp(x - np.where(np.isneginf(log_sum), 0, log_sum)[..., None]))
            outputs[which, b, :n] = (
                (p.reshape(len(k), -1, p.shape[2]) @ v).reshape(heads, n, dim).swapaxes(0, 1)
            )
            residual[b, :n] = log_sum.T
    return *outputs[..., :value_dim], residual


def stored(x, scale, dtype):
    x = np.asarray(x).astype(np.float32) / scale
    if dtype == np.int8:
        return np.rint(x).clip(-128, 127).astype(dtype)
    return x.clip(float(jnp.finfo(dtype).min), float(jnp.finfo(dtype).max)).astype(dtype)


def rotated(heads, position, rope, style, start=0):
    """`heads` is `[heads, H]`."""
    cos, sin = (wide(table[min(max(position, 0), len(table) - 1)]) for table in rope)
    pair = np.arange(len(cos))
    first, second = (pair, pair + len(cos)) if style == "neox" else (2 * pair, 2 * pair + 1)
    first, second = first + start, second + start
    x, y = wide(heads), wide(heads)
    y[:, first], y[:, second] = x[:, first] * cos - x[:, second] * sin, x[:, second] * cos + x[:, first] * sin
    return y.astype(heads.dtype)


def rotate_and_append(
    query, key, value, cache, lengths, page_table, *, rope=None, rope_style="neox", positions=None, **options
):
    """The first half of a step: returns the rotated query and the new cache."""
    query, cache = copy.deepcopy((query, cache))
    layer, counts, mask = (options.get(name) for name in ("layer", "query_lengths", "draft_mask"))
    for b, sequence in enumerate(sequences(cache, lengths, page_table, query.shape[1], layer, counts, mask)):
        for t, (slot, position) in enumerate(zip(sequence.new_slots, sequence.new_positions, strict=True)):
            new_key, position = key[b, t], position if positions is None else positions[b, t]
            if rope is not None:
                query[b, t], new_key = (
                    rotated(x, position, rope, rope_style, cache.value_dim or 0)
                    for x in (query[b, t], new_key)
                )
            for page in sequence.pages[sequence.slots == slot]:
                values = [] if value is None else [(cache.v, cache.v_scale, value[b, t])]
                for pool, scale, x in [(cache.k, cache.k_scale, new_key), *values]:
                    pool = token_major(pool, cache, layer)
                    pool[page, slot % pool.shape[1]] = stored(x, scale_of(scale, layer), pool.dtype)
    return query, cache
