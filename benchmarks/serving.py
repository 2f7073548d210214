"""Times prompts, drafts, mixed batches and latent caches: `python -m benchmarks.serving [table ...]`."""

import dataclasses
import importlib.util
import os
from collections.abc import Callable
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Several processes share the GPU.

import jax
import numpy as np

from benchmarks import decode, results, timer
from jax_cluster import KVCache, decode_attention

LATENT_DIM, VALUE_DIM = 576, 512


@dataclasses.dataclass(frozen=True)
class Sequences:
    count: int
    tokens: int  # New ones.
    length: int


@dataclasses.dataclass(frozen=True)
class Row:
    batch: tuple[Sequences, ...]
    heads: int = 32
    kv_heads: int = 8
    page_size: int = 16
    is_latent: bool = False

    def __str__(self) -> str:
        batch = " with ".join(f"{x.count} × {x.tokens} at {x.length}" for x in self.batch)
        cache = "latent" if self.is_latent else f"K{self.kv_heads}"
        return f"{batch}, N{self.heads} {cache}, pages of {self.page_size}"

    @property
    def shape(self) -> decode.Shape:
        lengths = tuple(x.length for x in self.batch for _ in range(x.count))
        return decode.Shape(
            lengths, self.heads, self.kv_heads, LATENT_DIM if self.is_latent else 128, self.page_size
        )

    @property
    def facts(self) -> dict[str, int]:
        pairs = sum(x.count * x.tokens * (2 * x.length - x.tokens + 1) // 2 for x in self.batch)
        flops = 2 * pairs * self.heads * (self.shape.dim + (VALUE_DIM if self.is_latent else self.shape.dim))
        return {"flops": flops, "bytes": self.shape.bytes // (2 if self.is_latent else 1)}


def latent(heads: int) -> Row:
    return Row((Sequences(64, 1, 4096),), heads, kv_heads=1, page_size=64, is_latent=True)


TABLES = {
    "prompts": (
        "Prompts on a paged cache",
        [
            Row((Sequences(1, 2048, 16384),)),
            Row((Sequences(1, 2048, 16384),), page_size=128),
            Row((Sequences(8, 256, 4096),)),
        ],
    ),
    "drafts": ("Many drafts", [Row((Sequences(16, 8, 8192),), 64, 4), Row((Sequences(32, 32, 4096),))]),
    "mixed": (
        "Mixed batches",
        [
            Row((Sequences(1, 512, 8192), Sequences(63, 1, 4096))),
            Row((Sequences(1, 2048, 2048), Sequences(63, 1, 1024))),
        ],
    ),
    "latent": ("Latent caches", [latent(16), latent(128)]),
}


def fa3(query: jax.Array, cache: KVCache, lengths: jax.Array, table: jax.Array, *, splits: int) -> jax.Array:
    from flash_attn3_jax import flash_mha_with_kvcache

    return flash_mha_with_kvcache(
        query, cache.k, cache.v, cache_seqlens=lengths, page_table=table, is_causal=True, num_splits=splits
    )


def contenders(row: Row) -> dict[str, timer.Contender]:
    """Ours packs the batch. The others make a call for each kind of sequence."""
    _, cache, lengths, table = decode.arguments(row.shape)
    if row.is_latent:
        cache = KVCache(cache.k, None, value_dim=VALUE_DIM)
    starts = np.cumsum([0, *(x.tokens for x in row.batch for _ in range(x.count))], dtype=np.int32)
    query = timer.normal(3, (starts[-1], row.heads, row.shape.dim))
    calls, first = [], 0
    for x in row.batch:
        own, rows = np.s_[first : first + x.count], query[starts[first] : starts[first + x.count]]
        calls.append((rows.reshape(x.count, x.tokens, *query.shape[1:]), lengths[own], table[own]))
        first += x.count

    def in_calls(attend: Callable[..., jax.Array], **options: Any) -> timer.Contender:
        each = lambda cache, calls: [attend(query, cache, *rest, **options) for query, *rest in calls]
        return timer.compiled(each, cache, calls)

    packed = lambda *x: decode_attention(*x[:-1], query_starts=x[-1], implementation="kernel")
    found = {
        "ours": timer.compiled(packed, query, cache, lengths, table, jax.device_put(starts)),
        "ours not packed": in_calls(decode_attention, implementation="kernel"),
        "read ceiling": decode.read_ceiling(cache),
    }
    if row.is_latent:
        with timer.exclusive_gpu():  # XLA times its candidates while it compiles.
            found["XLA"] = in_calls(decode_attention, implementation="xla")
    elif importlib.util.find_spec("flash_attn3_jax"):
        # Its splits are for the sequences with few tokens, and a prompt beside them keeps one.
        is_prompt = lambda query: len(row.batch) > 1 and query.shape[1] > 1
        attend = lambda query, *rest, splits: fa3(query, *rest, splits=1 if is_prompt(query) else splits)
        found |= {f"FA3/{splits}": in_calls(attend, splits=splits) for splits in decode.FA3_SPLITS}
    return found


def prepare(title: str, row: Row, rounds: int) -> Callable[[], None]:
    found = contenders(row)
    return lambda: results.record(
        "serving", title, str(row), decode.best_of_each_family(timer.microseconds(found, rounds)), **row.facts
    )


def main() -> None:
    timer.run_tables(timer.parser(__doc__, TABLES).parse_args(), TABLES, prepare)


if __name__ == "__main__":
    main()
