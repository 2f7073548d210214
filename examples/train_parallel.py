"""Trains a Llama-type model on random tokens with data, tensor and context parallelism.

On several hosts, start it once on each, with --distributed.
"""

import argparse
import dataclasses
import functools
import math
from collections.abc import Sequence

import command_line
import jax
import jax.numpy as jnp
import llama
import numpy as np
import operations
from command_line import positive
from jax import Array, P
from jax.sharding import AxisType, NamedSharding
from train import train

import jax_cluster

HEADS = P("data", "context", "tensor")  # Of [batch, tokens, heads, H].
# Megatron's division: a block's first matrices by columns, and its last by rows. The first axis is the layer.
BY_COLUMNS, BY_ROWS = P(None, None, "tensor"), P(None, "tensor")
WEIGHTS = {"qkv": BY_COLUMNS, "gate": BY_COLUMNS, "up": BY_COLUMNS, "out": BY_ROWS, "down": BY_ROWS}
# Each expert is divided as a dense MLP is. The second axis is the expert.
EXPERTS = {name: P(None, *WEIGHTS[name]) for name in ("gate", "up", "down")}


@dataclasses.dataclass(frozen=True)
class OnRing(operations.Cluster):
    """Products follow their operands' shardings by themselves. Only attention over sharded tokens needs telling."""

    def attention(self, q: Array, k: Array, v: Array) -> Array:
        ring = functools.partial(
            jax_cluster.ring_attention,
            axis_name="context",
            is_causal=True,
            implementation=self.implementation,
        )
        return jax.shard_map(ring, in_specs=HEADS, out_specs=HEADS)(q, k, v)


def shard(weights: llama.Weights, mesh: jax.sharding.Mesh) -> llama.Weights:
    specs = WEIGHTS | EXPERTS if "router" in weights["layers"] else WEIGHTS
    place = lambda path, x: jax.device_put(np.asarray(x), NamedSharding(mesh, specs.get(path[-1].key, P())))
    return jax.tree.map_with_path(place, weights)


def main(arguments: Sequence[str] | None = None) -> None:
    # jax.distributed must start before anything asks for a device, as the full parser does.
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    early.add_argument("--distributed", action="store_true", help="call jax.distributed.initialize")
    early.add_argument("--coordinator", help="its host:port, where the scheduler does not tell")
    early.add_argument("--processes", type=positive, help="their number, likewise")
    early.add_argument("--process-id", type=int, help="this one's index, likewise")
    cluster, _ = early.parse_known_args(arguments)
    if cluster.distributed:
        jax.distributed.initialize(cluster.coordinator, cluster.processes, cluster.process_id)

    parser = command_line.parser(__doc__, parents=[early])
    parser.add_argument("--tensor", type=positive, default=1, help="devices that share the heads and the MLP")
    parser.add_argument("--context", type=positive, default=1, help="devices that share a sequence")
    parser.add_argument("--steps", type=positive, default=10, help="of the optimiser")
    parser.add_argument("--batch", type=positive, default=8, help="sequences in a step, shared by the rest")
    parser.add_argument("--length", type=positive, default=256, help="tokens in a sequence")
    parser.add_argument("--learning-rate", type=float, default=2e-4, help="of AdamW")
    command_line.add_recipe_option(parser)
    options = parser.parse_args(arguments)
    model, weights, _ = command_line.load_model(parser, options, jnp.float32)
    if not isinstance(model.operations, operations.Cluster):
        parser.error("--implementation jax.nn has no ring attention; use xla")

    data = jax.device_count() // (options.tensor * options.context)
    for name, size, parts in [
        ("the number of devices", jax.device_count(), options.tensor * options.context),
        ("--batch", options.batch, data),
        ("--length", options.length, options.context),
        (
            "each of the key heads and the MLP's width",
            math.gcd(model.config.kv_heads, model.config.mlp_width),
            options.tensor,
        ),
    ]:
        if size % parts:
            parser.error(f"{name} must divide into {parts} parts on this mesh, and {size} does not")
    mesh = jax.make_mesh(
        (data, options.context, options.tensor), ("data", "context", "tensor"), (AxisType.Auto,) * 3
    )

    model = dataclasses.replace(model, operations=OnRing(model.operations.implementation, options.recipe))
    tokens = np.random.default_rng(0).integers(
        model.config.vocabulary, size=(options.batch, options.length + 1)
    )
    batches = [jax.device_put(tokens.astype(np.int32), NamedSharding(mesh, P("data")))] * options.steps
    with jax.set_mesh(mesh):
        losses = train(model, shard(weights, mesh), batches, options.dtype, options.learning_rate)
        for step, loss in enumerate(losses, start=1):
            if jax.process_index() == 0:
                print(f"step {step:3}  loss {loss:.4f}", flush=True)


if __name__ == "__main__":
    main()
