"""What low precision costs a real model: its perplexity in each weight format, and its losses with each recipe.

    python -m benchmarks.quality [perplexity] [training]

The text is Python's language reference, from `pydoc_data.topics`. It runs on any device.
`benchmarks.quality_report` puts the results in the manual.
"""

import argparse
import hashlib
import json
import pathlib
import platform
import pydoc_data.topics
import sys
from collections.abc import Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np

import jax_cluster
from benchmarks import quality_report

sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "examples"))
import checkpoint
import llama
import operations
import weight_formats
from command_line import positive
from train import train

MEASUREMENTS = ["perplexity", "training"]
# float32 shows how far bfloat16's own rounding moves each figure.
UNQUANTISED = ["bfloat16", "float32"]


def text() -> str:
    """Some topics contain others, so only the first copy of a paragraph is kept."""
    topics = pydoc_data.topics.topics
    return "\n\n".join(dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n")))


def windows(tokens: np.ndarray, count: int, length: int) -> np.ndarray:
    """`[count, length + 1]` tokens from random places. No token is predicted twice."""
    available = (len(tokens) - 1) // length
    if count > available:
        raise ValueError(f"the text has {available} windows of {length} tokens, and {count} are needed")
    starts = length * np.random.default_rng(0).permutation(available)[:count]
    return tokens[starts[:, None] + np.arange(length + 1)]


def perplexity(model: str, sequences: np.ndarray) -> dict[str, Any]:
    """For each format, the mean loss of each sequence and the size of the weights."""
    rows = {}
    for name in [*UNQUANTISED, *weight_formats.BY_NAME]:
        dtype = name if name in UNQUANTISED else "bfloat16"
        config, weights, _ = checkpoint.load(model, dtype, quantize=weight_formats.BY_NAME.get(name))
        loss = jax.jit(llama.Llama(config, operations.Cluster()).loss)
        losses = [round(float(loss(weights, tokens[None])), 5) for tokens in sequences]
        bits = sum(x.size * jax.dtypes.itemsize_bits(x.dtype) for x in jax.tree.leaves(weights))
        rows[name] = {"bytes": bits // 8, "losses": losses}
        print(f"{name}: perplexity {np.exp(np.mean(losses)):.3f}", flush=True)
    return rows


def training(model: str, batches: np.ndarray, rate: float) -> dict[str, Any]:
    """For each recipe, the loss of each batch before the model has learnt from it."""
    rows = {}
    for name in [*UNQUANTISED, *get_args(operations.Recipe)]:
        dtype, recipe = (name, None) if name in UNQUANTISED else ("bfloat16", name)
        config, weights, _ = checkpoint.load(model, jnp.float32)
        # A CPU trains unrolled layers several times faster than scanned ones.
        weights["layers"] = [jax.tree.map(lambda x: x[i], weights["layers"]) for i in range(config.layers)]
        steps = train(llama.Llama(config, operations.Cluster(recipe=recipe)), weights, batches, dtype, rate)
        losses = []
        for loss in steps:
            losses.append(round(loss, 5))
            print(f"{name}: step {len(losses):3}  loss {loss:.4f}", flush=True)
        rows[name] = {"losses": losses}
    return rows | {quality_report.UNTRAINED: {"losses": untrained_losses(model, batches)}}


def untrained_losses(model: str, batches: np.ndarray) -> list[float]:
    """Batches differ so much that a curve alone does not show what was learnt."""
    config, weights, _ = checkpoint.load(model, jnp.bfloat16)
    loss = jax.jit(llama.Llama(config, operations.Cluster()).loss)
    return [round(float(loss(weights, tokens)), 5) for tokens in batches]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    if unknown := set(options.measurements) - set(MEASUREMENTS):
        parser.error(f"choose from {' and '.join(MEASUREMENTS)}; got {', '.join(sorted(unknown))}")
    try:
        tokens = np.array(checkpoint.Tokenizer(checkpoint.locate(options.model)).encode(text()), np.int32)
        sequences = windows(tokens, options.windows, options.window_length)
        batches = windows(tokens, options.steps * options.batch, options.length)
    except ValueError as error:
        parser.error(str(error))
    batches = batches.reshape(options.steps, options.batch, -1)
    environment = {
        "model": options.model,
        "device": jax_cluster.device_info().name,
        "jax": jax.__version__,
        "python": platform.python_version(),
        "text_sha256": hashlib.sha256(text().encode()).hexdigest(),
        "text_tokens": len(tokens),
    }
    for name in options.measurements or MEASUREMENTS:
        if name == "perplexity":
            section = {"length": options.window_length, "rows": perplexity(options.model, sequences)}
        else:
            section = {"batch": options.batch, "length": options.length, "rate": options.learning_rate}
            section["rows"] = training(options.model, batches, options.learning_rate)
        results = json.loads(options.output.read_text()) if options.output.exists() else {}
        results[name] = {"environment": environment} | section
        options.output.parent.mkdir(parents=True, exist_ok=True)
        options.output.write_text(json.dumps(results, indent=1) + "\n")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measurements", nargs="*", help="perplexity or training; by default both")
    parser.add_argument("--model", default=checkpoint.DEFAULT_MODEL, help="a Hugging Face name or a folder")
    parser.add_argument(
        "--output", type=pathlib.Path, default=quality_report.RESULTS, help="a JSON file to update"
    )
    add = parser.add_argument_group("perplexity").add_argument
    add("--windows", type=positive, default=16, help="sequences to score")
    add("--window-length", type=positive, default=512, help="tokens in each")
    add = parser.add_argument_group("training").add_argument
    add("--steps", type=positive, default=40, help="of the optimiser")
    add("--batch", type=positive, default=2, help="sequences in a step")
    add("--length", type=positive, default=128, help="tokens in a sequence")
    add("--learning-rate", type=float, default=1e-4, help="of AdamW")
    return parser


if __name__ == "__main__":
    main()
