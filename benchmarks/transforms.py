"""What `vmap` over the batch costs beside the batched call: `python -m benchmarks.transforms`."""

import functools

import jax
import jax.numpy as jnp

import jax_cluster
from benchmarks import results, timer


def decode(query: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array) -> jax.Array:
    return jax_cluster.decode_attention(query, jax_cluster.KVCache(k, v), lengths, implementation="kernel")


def decode_one(*args: jax.Array) -> jax.Array:
    return decode(*(x[None] for x in args))[0]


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


if __name__ == "__main__":
    main()
