"""Times decoding beside its peers: `python -m benchmarks.decode [table ...]`."""

import concurrent.futures
import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.cudnn.fused_attention_stablehlo import MaskType, paged_attention

from benchmarks import results, timer
from jax_cluster import KVCache, decode_attention, decode_step

Contender = tuple[Callable[..., Any], tuple[Any, ...]]

FA3_SPLITS = (1, 2, 4, 16, 32)
IN_GRAPH = {"xla_gpu_graph_min_graph_size": 1}  # XLA puts a model into a CUDA graph, but not a single call.


@dataclasses.dataclass(frozen=True)
class Shape:
    lengths: tuple[int, ...]
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    page_size: int | None = 16  # None for a contiguous cache.
    layout: str = "NHD"
    dtype: Any = jnp.bfloat16
    tokens: int = 1
    capacity: int | None = None

    @property
    def bytes(self) -> int:
        return 2 * sum(self.lengths) * self.kv_heads * self.dim * jnp.dtype(self.dtype).itemsize

    @property
    def batch_label(self) -> str:
        counts = {length: self.lengths.count(length) for length in self.lengths}
        return " with ".join(f"{count} × {length}" for length, count in counts.items())


def uniform(batch: int, length: int, **rest: Any) -> Shape:
    return Shape((length,) * batch, **rest)


CORE = [
    uniform(1, 1024),
    uniform(8, 512),
    uniform(1, 32768),
    uniform(1, 131072),
    uniform(8, 4096),
    uniform(32, 4096),
    uniform(64, 8192),
    uniform(256, 1024),
    Shape((65536,) + (1024,) * 63),
]
SERVED = [uniform(8, 512), uniform(32, 4096)]
VARIED = {  # Each has about 512 MiB of cache.
    "N/K/H 32/32/128": uniform(8, 4096, kv_heads=32),
    "N/K/H 64/8/64": uniform(64, 4096, heads=64, dim=64),
    "N/K/H 28/4/128": uniform(64, 4096, heads=28, kv_heads=4),
    "N/K/H 8/1/128": uniform(256, 4096, heads=8, kv_heads=1),
    "N/K/H 8/4/256": uniform(32, 4096, heads=8, kv_heads=4, dim=256),
    "N/K/H 32/8/96": uniform(32, 5456, dim=96),
    "N/K/H 9/3/64": uniform(64, 10912, heads=9, kv_heads=3, dim=64),
    "pages of 8": uniform(32, 4096, page_size=8),
    "pages of 128": uniform(32, 4096, page_size=128),
    "contiguous": uniform(32, 4096, page_size=None),
    "HND": uniform(32, 4096, layout="HND"),
    "room for 131072 tokens": uniform(32, 4096, capacity=131072),
}


@functools.cache
def _noise(seed: int, dtype: Any) -> jax.Array:
    values = np.random.default_rng(seed).standard_normal(1048573, np.float32)
    return jax.device_put((values * (30 if dtype == jnp.int8 else 1)).astype(dtype))


@functools.partial(jax.jit, static_argnums=1)
def _repeated(values: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return values[jnp.arange(np.prod(shape)).reshape(shape) % len(values)]


def arguments(shape: Shape) -> tuple[jax.Array, KVCache, jax.Array, jax.Array | None]:
    """Random data in shuffled pages."""
    lengths, capacity = np.array(shape.lengths, np.int32), shape.capacity or max(shape.lengths)
    pages, page_size, table = len(lengths), shape.page_size or capacity, None
    if shape.page_size:
        used = np.arange(0, capacity, page_size) < lengths[:, None]
        pages, table = int(used.sum()), np.zeros(used.shape, np.int32)
        table[used] = np.random.default_rng(0).permutation(pages)
    page = (shape.kv_heads, page_size) if shape.layout == "HND" else (page_size, shape.kv_heads)
    k, v = (_repeated(_noise(seed, shape.dtype), (pages, *page, shape.dim)) for seed in (1, 2))
    scales = [np.float32(1 / 30 if shape.dtype == jnp.int8 else 1) for _ in "kv" if k.dtype.itemsize == 1]
    query = timer.normal(3, (len(lengths), shape.tokens, shape.heads, shape.dim))
    return jax.device_put((query, KVCache(k, v, *scales, layout=shape.layout), lengths, table))


def peer(name: str, function: Callable[..., Any], *args: Any) -> dict[str, Contender]:
    """Empty if this machine's libraries refuse it."""
    try:
        return {name: timer.compiled(function, *args)}
    except (RuntimeError, ValueError, NotImplementedError) as error:
        print(f"skipping {name}: {str(error)[:200]}", flush=True)
        return {}


def ours(*args: Any, **options: Any) -> Contender:
    return timer.compiled(functools.partial(decode_attention, implementation="kernel", **options), *args)


def our_step(shape: Shape, compiler_options: dict[str, Any] | None = None) -> Contender:
    query, cache, lengths, table = arguments(shape)
    key, value = (timer.normal(seed, (*query.shape[:2], shape.kv_heads, shape.dim)) for seed in (4, 5))
    angles = np.outer(np.arange(max(shape.lengths)), 1e4 ** -np.linspace(0, 1, shape.dim // 2))
    rope = jax.device_put((np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)))
    step = jax.jit(
        functools.partial(decode_step, implementation="kernel"),
        donate_argnums=3,
        compiler_options=compiler_options,
    )

    def call() -> jax.Array:
        nonlocal cache
        output, cache = step(query, key, value, cache, lengths, table, rope=rope)
        return output

    call()
    return call, ()


def read_ceiling(cache: KVCache) -> Contender:
    """XLA's row sums of the same bytes."""
    return timer.compiled(
        lambda *pools: sum(x.reshape(-1, 8192).sum(1, jnp.float32) for x in pools),
        *jax.tree.leaves((cache.k, cache.v)),
    )


def paged_peers(
    query: jax.Array, cache: KVCache, lengths: jax.Array, table: jax.Array
) -> dict[str, Contender]:
    def cudnn(query: Any, k: Any, v: Any, ones: Any, lengths: Any, table: Any) -> jax.Array:
        scale = query.shape[-1] ** -0.5
        return paged_attention(
            query, k, v, ones, lengths, table, table, scale=scale, mask_type=MaskType.PADDING
        )

    peers: dict[str, Contender] = {}
    if table.size == len(cache.k):  # cuDNN refuses a table with unused entries.
        ones, nested = np.ones(len(query), np.int32), np.asarray(table)[:, None, :, None]
        peers |= peer("cuDNN paged", cudnn, *jax.device_put((query, cache.k, cache.v, ones, lengths, nested)))
    try:
        from flash_attn3_jax import flash_mha_with_kvcache
    except ImportError:
        return peers

    def fa3(query: Any, k: Any, v: Any, lengths: Any, table: Any, *, splits: int) -> jax.Array:
        return flash_mha_with_kvcache(query, k, v, cache_seqlens=lengths, page_table=table, num_splits=splits)

    for splits in FA3_SPLITS:
        if splits * len(query) <= 2048:
            peers |= peer(
                f"FA3/{splits}",
                functools.partial(fa3, splits=splits),
                query,
                cache.k,
                cache.v,
                lengths,
                table,
            )
    return peers


def core_row(shape: Shape) -> dict[str, Contender]:
    query, cache, lengths, table = arguments(shape)
    assert table is not None
    row = {"ours": ours(query, cache, lengths, table), **paged_peers(query, cache, lengths, table)}
    if len(set(shape.lengths)) == 1:
        k, v = (x.reshape(len(query), -1, shape.kv_heads, shape.dim) for x in (cache.k, cache.v))
        contiguous = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
        row |= peer("cuDNN contiguous", contiguous, query, k, v)
    return row | {"read ceiling": read_ceiling(cache)}


def fallback_row(shape: Shape) -> dict[str, Contender]:
    """What other GPUs run, beside what their users would write."""

    def gathered(implementation: Any, query: Any, cache: KVCache, lengths: Any, table: Any) -> jax.Array:
        k, v = (pool[table].reshape(len(query), -1, *pool.shape[2:]) for pool in (cache.k, cache.v))
        return jax.nn.dot_product_attention(
            query, k, v, key_value_seq_lengths=lengths, implementation=implementation
        )

    args = arguments(shape)
    return {
        "ours": timer.compiled(functools.partial(decode_attention, implementation="xla"), *args),
        **peer("gather, XLA", functools.partial(gathered, "xla"), *args),
        **peer("gather, cuDNN", functools.partial(gathered, "cudnn"), *args),
    }


def varied_row(shape: Shape) -> dict[str, Contender]:
    args = arguments(shape)
    return {"ours": ours(*args), "read ceiling": read_ceiling(args[1])}


def quantized_row(shape: Shape) -> dict[str, Contender]:
    dtypes = {"ours": jnp.bfloat16, "ours float8": jnp.float8_e4m3fn, "ours int8": jnp.int8}
    return {name: ours(*arguments(dataclasses.replace(shape, dtype=dtype))) for name, dtype in dtypes.items()}


def drafts_row(shape: Shape) -> dict[str, Contender]:
    query, *rest = arguments(shape)
    drafts = {tokens: timer.normal(3, (len(query), tokens, *query.shape[2:])) for tokens in (4, 16)}
    tree = np.eye(4, dtype=bool) | (np.arange(4) == 0)
    return {
        "ours": ours(query, *rest),
        "ours 4 drafts": ours(drafts[4], *rest),
        "ours tree of 4": ours(drafts[4], *rest, draft_mask=tree),
        "ours 16 drafts": ours(drafts[16], *rest),
    }


def step_row(shape: Shape) -> dict[str, Contender]:
    args, attend = arguments(shape), functools.partial(decode_attention, implementation="kernel")
    return {
        "ours": ours(*args),
        "ours step": our_step(shape),
        "ours in a graph": (jax.jit(attend, compiler_options=IN_GRAPH).lower(*args).compile(), args),
        "ours step in a graph": our_step(shape, IN_GRAPH),
    }


def append_row(shape: Shape) -> dict[str, Contender]:
    """Writes whole prompts."""
    slots = jnp.broadcast_to(jnp.arange(shape.lengths[0]), (len(shape.lengths), shape.lengths[0]))
    key, value = (timer.normal(seed, (*slots.shape, shape.kv_heads, shape.dim)) for seed in (4, 5))

    def scatter(cache: KVCache, key: Any, value: Any, slots: Any, table: Any) -> KVCache:
        index = jnp.take_along_axis(table, slots // shape.page_size, axis=1), slots % shape.page_size
        return KVCache(cache.k.at[index].set(key), cache.v.at[index].set(value))

    def contender(function: Callable[..., KVCache]) -> Contender:
        _, cache, _, table = arguments(shape)
        write = jax.jit(function, donate_argnums=0)

        def call() -> KVCache:
            nonlocal cache
            cache = write(cache, key, value, slots, table)
            return cache

        call()
        return call, ()

    return {"ours": contender(KVCache.append), "XLA scatter": contender(scatter)}


TABLES = {
    "core": ("Decode, beside the peers", core_row, {shape.batch_label: shape for shape in CORE}),
    "varied": ("Decode, other heads and layouts, 512 MiB of cache", varied_row, VARIED),
    "quantized": (
        "Decode, 8-bit caches",
        quantized_row,
        {f"{shape.batch_label}, 8 bits": shape for shape in (uniform(32, 4096), uniform(64, 8192))},
    ),
    "append": ("Appending a prompt", append_row, {"1 × 8192, append": uniform(1, 8192)}),
    "step": (
        "Decode, a step that rotates and appends",
        step_row,
        {f"{x.batch_label}, step": x for x in SERVED},
    ),
    "drafts": ("Decode, draft tokens", drafts_row, {f"{x.batch_label}, drafts": x for x in SERVED}),
    "fallback": (
        "Decode without the kernel, beside gathering the pages for jax.nn",
        fallback_row,
        {f"{x.batch_label}, fallback": x for x in (*SERVED, uniform(1, 32768))},
    ),
}


def best_of_each_family(microseconds: dict[str, float]) -> dict[str, float]:
    """FA3 counts at its best splits: "FA3/1" and "FA3/2" become "FA3"."""
    best: dict[str, float] = {}
    for name, time in microseconds.items():
        family = name.partition("/")[0]
        best[family] = min(time, best.get(family, time))
    return best


def run(
    title: str, row: Callable[[Shape], dict[str, Contender]], shapes: dict[str, Shape], rounds: int
) -> None:
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        rows = dict(zip(shapes, pool.map(row, shapes.values()), strict=True))
    contenders = {f"{label}|{name}": contender for label in rows for name, contender in rows[label].items()}
    measured = timer.microseconds(contenders, rounds=rounds)
    for label, shape in shapes.items():
        times = best_of_each_family({name: measured[f"{label}|{name}"] for name in rows[label]})
        results.record("decode", title, label, times, bytes=shape.bytes)


if __name__ == "__main__":
    for table_name in sys.argv[1:] or TABLES:
        run(*TABLES[table_name], rounds=3)
