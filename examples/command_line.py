"""The options that the scripts share."""

import argparse
import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Sequence
from typing import get_args

import checkpoint
import llama
import operations
import weight_formats
from jax.typing import DTypeLike

import jax_cluster


def parser(
    description: str | None, parents: Sequence[argparse.ArgumentParser] = ()
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, parents=parents, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--model", default=checkpoint.DEFAULT_MODEL, help="a Hugging Face name or a folder")
    parser.add_argument("--random-weights", action="store_true", help="use only the model's shape")
    parser.add_argument(
        "--implementation",
        choices=operations.BY_NAME,
        default="auto",
        help="auto runs the kernels where it can; jax.nn is the same model on plain JAX",
    )
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        default="bfloat16" if jax_cluster.device_info().compute_capability else "float32",
        help="the kernels take the 16-bit types; a CPU is fastest in float32",
    )
    parser.set_defaults(quantize=None, recipe=None)  # For the scripts that lack these options.
    return parser


def add_generation_options(parser: argparse.ArgumentParser, default_prompts: list[str]) -> None:
    parser.add_argument("prompts", nargs="*", default=default_prompts, help="a user's messages")
    parser.add_argument("--raw", action="store_true", help="continue the prompts, with no chat template")
    parser.add_argument("--max-tokens", type=positive, default=128, help="for each answer")
    parser.add_argument(
        "--page-size", type=int, choices=[8, 16, 32, 64, 128, 256], default=16, help="in tokens"
    )
    parser.add_argument(
        "--quantize", choices=weight_formats.BY_NAME, help="round the layers' matrices as they load"
    )


def add_recipe_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--recipe",
        choices=get_args(operations.Recipe),
        help="run the layers' dense products and their gradients in float8",
    )


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1; got {text}")
    return int(text)


@contextlib.contextmanager
def exit_on_bad_checkpoint(parser: argparse.ArgumentParser) -> Iterator[None]:
    try:
        yield
    except checkpoint.CheckpointError as error:
        parser.exit(1, f"{parser.prog}: {error}\n")


def load_model(
    parser: argparse.ArgumentParser, options: argparse.Namespace, dtype: DTypeLike
) -> tuple[llama.Llama, llama.Weights, checkpoint.Tokenizer | checkpoint.ByteTokenizer]:
    if options.implementation == "kernel" and "wgmma" not in (device := jax_cluster.device_info()).features:
        parser.error(f"--implementation kernel needs a Hopper GPU, and the device is {device.name}")
    chosen = operations.BY_NAME[options.implementation]
    if isinstance(chosen, operations.Cluster):
        chosen = dataclasses.replace(chosen, recipe=options.recipe)
    elif options.quantize or options.recipe:
        parser.error(
            f"--implementation jax.nn has no --{'quantize' if options.quantize else 'recipe'}; use xla"
        )
    weight_format = weight_formats.BY_NAME[options.quantize] if options.quantize else None
    with exit_on_bad_checkpoint(parser):
        config, weights, tokenizer = checkpoint.load(
            options.model, dtype, random_weights=options.random_weights, quantize=weight_format
        )
    if options.recipe and config.experts:
        print(
            f"[--recipe covers attention's projections; the experts stay in {options.dtype}]", file=sys.stderr
        )
    return llama.Llama(config, chosen), weights, tokenizer
