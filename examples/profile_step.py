"""Records a `jax.profiler` trace of a small layer, forward and backward, and of one decode step.

    python examples/profile_step.py /tmp/trace

Open the folder with XProf or TensorBoard, or its `perfetto_trace.json.gz` at ui.perfetto.dev.
"""

import argparse
import collections
import pathlib

import jax
import jax.numpy as jnp

import jax_cluster

BATCH, TOKENS, HEADS, HEAD_DIM = 2, 512, 4, 128


def loss(weights: jax.Array, x: jax.Array) -> jax.Array:
    with jax.named_scope("projection"):
        heads = jax_cluster.matmul(x, weights).reshape(BATCH, TOKENS, HEADS, HEAD_DIM)
    with jax.named_scope("self_attention"):
        attended = jax_cluster.dot_product_attention(heads, heads, heads, is_causal=True)
    return jnp.mean(attended.astype(jnp.float32) ** 2)


@jax.jit
def step(weights: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    heads = x.reshape(BATCH, TOKENS, HEADS, HEAD_DIM)
    with jax.named_scope("next_token"):
        cache = jax_cluster.KVCache(heads, heads)
        decoded = jax_cluster.decode_attention(heads[:, -1], cache, jnp.full(BATCH, TOKENS))
    return jax.grad(loss)(weights, x), decoded


def record(folder: pathlib.Path) -> dict[tuple[str, str], float]:
    """The microseconds of each of the library's kernels in the trace, by its name and its caller's scopes."""
    width = HEADS * HEAD_DIM
    weights = jax.random.normal(jax.random.key(0), (width, width), jnp.bfloat16) / width**0.5
    x = jax.random.normal(jax.random.key(1), (BATCH, TOKENS, width), jnp.bfloat16)
    # Inside a CUDA graph, kernels keep their names but lose their scopes.
    compiled = step.lower(weights, x).compile({"xla_gpu_enable_command_buffer": ""})
    jax.block_until_ready(compiled(weights, x))
    with jax.profiler.trace(folder, create_perfetto_trace=True):
        jax.block_until_ready(compiled(weights, x))

    newest = max(folder.rglob("*.xplane.pb"), key=lambda path: path.stat().st_mtime)
    times: dict[tuple[str, str], float] = collections.defaultdict(float)
    for plane in jax.profiler.ProfileData.from_file(str(newest)).planes:
        for line in plane.lines:
            for event in line.events:
                if line.name.startswith("Stream") and event.name.startswith("jax_cluster_"):
                    times[event.name, dict(event.stats).get("name", "")] += event.duration_ns / 1e3
    return times


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=pathlib.Path, help="where to write the trace")
    kernels = record(parser.parse_args().folder)
    for (name, scopes), microseconds in kernels.items():
        print(f"{microseconds:8.1f} us  {name}\n{'':13}{scopes}")
    if not kernels:
        print("The trace holds none of jax_cluster's kernels, which need a Hopper GPU.")
