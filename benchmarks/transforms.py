"""What `vmap` costs, and a call outside `jit`: `python -m benchmarks.transforms`."""

import functools
import statistics
import timeit
from collections.abc import Callable

import jax
import jax.numpy as jnp

import jax_cluster
from benchmarks import results, timer


def decode(query: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array) -> jax.Array:
    return jax_cluster.decode_attention(query, jax_cluster.KVCache(k, v), lengths, implementation="kernel")


def decode_one(*args: jax.Array) -> jax.Array:
    return decode(*(x[None] for x in args))[0]


def wall_microseconds(call: Callable[[], jax.Array]) -> float:
    run = lambda: call().block_until_ready()
    return 1e6 * statistics.median(timeit.repeat(run, number=1, repeat=200))


def outside_jit() -> None:
    """Small arrays, so that the host's time counts."""
    x, w, heads = timer.normal(0, (128, 512)), timer.normal(1, (512, 512)), timer.normal(2, (2, 128, 4, 64))
    cache, lengths, last = jax_cluster.KVCache(heads, heads), jnp.array([128, 70]), heads[:, -1:]
    plain = functools.partial(jax.nn.dot_product_attention, key=heads, value=heads)
    calls: dict[str, tuple[Callable[[], jax.Array], ...]] = {
        "matmul": (lambda: jax_cluster.matmul(x, w), lambda: x @ w),
        "attention": (
            lambda: jax_cluster.dot_product_attention(heads, heads, heads, is_causal=True),
            lambda: plain(heads, is_causal=True),
        ),
        "decode": (
            lambda: jax_cluster.decode_attention(last, cache, lengths),
            lambda: plain(last, key_value_seq_lengths=lengths),
        ),
    }
    for label, both in calls.items():
        times = dict(zip(("ours", "jnp or jax.nn"), map(wall_microseconds, both), strict=True))
        results.record("transforms", "A repeated call outside jit, by the wall clock", label, times)


def main() -> None:
    attention = functools.partial(jax_cluster.dot_product_attention, is_causal=True, implementation="kernel")
    matmul = functools.partial(jax_cluster.matmul, implementation="kernel")
    tokens = [timer.normal(seed, (4, 4096, 8, 128)) for seed in range(3)]
    calls = {
        "attention, B4 T4096 N8 H128 causal": (attention, jax.vmap(attention), tokens),
        "matmul, 4 x 1024 x 4096 x 4096, shared weights": (
            matmul,
            jax.vmap(matmul, (0, None)),
            [timer.normal(0, (4, 1024, 4096)), timer.normal(1, (4096, 4096))],
        ),
        "decode, 4 x 4096, contiguous": (
            decode,
            jax.vmap(decode_one),
            [timer.normal(3, (4, 32, 128)), *tokens[1:], jnp.full(4, 4096, jnp.int32)],
        ),
    }
    rows = {
        label: {
            name: timer.compiled(fn, *args) for name, fn in (("ours", batched), ("ours under vmap", mapped))
        }
        for label, (batched, mapped, args) in calls.items()
    }
    with timer.exclusive_gpu():
        for label, contenders in rows.items():
            results.record("transforms", "vmap", label, timer.microseconds(contenders, rounds=7))
        outside_jit()


if __name__ == "__main__":
    main()
