"""What passes between the interface, the definition and the kernel."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_cluster._cache import pools
from jax_cluster._cache.operands import cache_axes
from jax_cluster._ops.attention.mods import Mod
from jax_cluster._runtime.transforms.signature import AxesTable, CacheAxis
from jax_cluster._runtime.types import PyTree


class Operands(NamedTuple):
    """All but the pools lead with a batch axis whose size divides the query's.

    With `query_starts`, each example is a packed batch of S sequences, for which `lengths` and `page_table` have a
    second axis. Only `vmap` makes more than one such example.
    """

    query: jax.Array  # [B, T, N, H]
    k: jax.Array  # [layers, pages, page_size, K, H], or with heads first
    v: jax.Array | None  # None in a latent cache.
    lengths: jax.Array  # [b]
    page_table: jax.Array | None  # [b, max_pages]; None if page b is sequence b
    layer: jax.Array | None  # [b]
    k_scale: jax.Array | None  # [b, layers or 1, K or 1]
    v_scale: jax.Array | None
    scale: jax.Array | None  # [b]
    query_lengths: jax.Array | None  # [b]
    draft_mask: jax.Array | None  # [b, T, T]
    window: jax.Array | None  # [b]
    sinks: jax.Array | None  # [b, N]
    out_scale: jax.Array | None  # [b]
    query_starts: jax.Array | None = None  # [b, S + 1]
    score_operands: PyTree = None  # Tuples of arrays. See `functions.py`.
    mask_operands: PyTree = None
    # Only in a step.
    key: jax.Array | None = None  # [B, T, K, H]
    value: jax.Array | None = None
    cos: jax.Array | None = None  # [b, max_positions, R / 2]
    sin: jax.Array | None = None
    positions: jax.Array | None = None  # [b, T]
    # [B, T, N + 2K, H], if `query`, `key` and `value` are its parts. XQA reads it instead, and XLA never cuts them out.
    joined: jax.Array | None = None


class Results(NamedTuple):
    output: jax.Array  # [B, T, N, H or value_dim]
    residual: jax.Array  # [B, T, N]
    # Only from a step.
    k: jax.Array | None = None
    v: jax.Array | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    layout: str
    out_dtype: jnp.dtype
    soft_cap: float | None = None
    num_splits: int | None = None
    rope_style: str = "neox"
    value_dim: int | None = None  # Of a latent cache.
    score_mod: Mod | None = None
    mask_mod: Mod | None = None


def operation_of(x: Operands) -> str:
    return "decode_attention" if x.key is None else "decode_step"


def has_functions(x: Operands) -> bool:
    return x.score_operands is not None or x.mask_operands is not None


def output_shape(x: Operands, options: Options) -> tuple[int, ...]:
    return *x.query.shape[:3], options.value_dim or x.query.shape[3]


def is_empty(x: Operands, options: Options) -> bool:
    capacity = pools.capacity_of(x.k, options.layout, x.page_table)
    return not (x.query.size and x.k.size and x.lengths.size and capacity)


def axes(operands: Operands, options: Options) -> AxesTable:
    """Of the operands and of the results."""
    table = cache_axes(operands.page_table, options.layout) | {
        "query": "batch token head dim",
        "lengths": "batch",
        "scale": "batch",
        "query_lengths": "batch",
        "draft_mask": "batch token seen",
        "window": "batch",
        "sinks": "batch head",
        "out_scale": "batch",
        "cos": "batch position pair",
        "sin": "batch position pair",
        "positions": "batch token",
        **dict.fromkeys(["score_operands", "mask_operands"], "batch sequence head token position"),
        "joined": "batch token joined dim",
        "output": "batch token head dim",
        "residual": "batch token head",
    }
    if operands.query_starts is None:
        return table
    return table | {
        "query_starts": "batch bound",
        "lengths": "batch sequence",
        "page_table": ("batch", "sequence", CacheAxis.PAGE_LIST),
    }
