"""Fine-tunes a Llama-type model on a text file and prints the loss of each step."""

import functools
import pathlib
from collections.abc import Iterable, Iterator, Sequence

import command_line
import jax
import jax.numpy as jnp
import llama
import numpy as np
import optax
from command_line import positive
from jax import Array
from jax.typing import DTypeLike


def train(
    model: llama.Llama, weights: llama.Weights, batches: Iterable[np.ndarray], dtype: DTypeLike, rate: float
) -> Iterator[float]:
    """Takes a step of AdamW on each batch and yields its loss. Donates `weights`.

    The model computes in `dtype`. The weights stay in float32, where small updates do not round away.
    """
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate))

    @functools.partial(jax.jit, donate_argnames=("weights", "state"))
    def step(
        weights: llama.Weights, state: optax.OptState, tokens: Array
    ) -> tuple[llama.Weights, optax.OptState, Array]:
        loss, gradients = jax.value_and_grad(model.loss)(_cast(weights, dtype), tokens)
        updates, state = optimizer.update(_cast(gradients, jnp.float32), state, weights)
        return optax.apply_updates(weights, updates), state, loss

    state = jax.jit(optimizer.init)(weights)
    for tokens in batches:
        weights, state, loss = step(weights, state, tokens)
        yield float(loss)


def _cast(weights: llama.Weights, dtype: DTypeLike) -> llama.Weights:
    return jax.tree.map(lambda x: x.astype(dtype), weights)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = command_line.parser(__doc__)
    parser.add_argument("--text", type=pathlib.Path, default=__file__, help="a UTF-8 file to learn")
    parser.add_argument("--steps", type=positive, default=20, help="of the optimiser")
    parser.add_argument("--batch", type=positive, default=2, help="sequences in a step")
    parser.add_argument("--length", type=positive, default=128, help="tokens in a sequence")
    parser.add_argument("--learning-rate", type=float, default=2e-4, help="of AdamW")
    command_line.add_recipe_option(parser)
    options = parser.parse_args(arguments)
    try:
        text = options.text.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {options.text}: {error}")
    model, weights, tokenizer = command_line.load_model(parser, options, jnp.float32)
    with command_line.exit_on_bad_checkpoint(parser):
        tokens = np.array(tokenizer.encode(text), np.int32)
    if len(tokens) <= options.length:
        parser.error(
            f"{options.text} has {len(tokens)} tokens; it needs more than --length, {options.length}"
        )

    starts = np.random.default_rng(0).integers(
        len(tokens) - options.length, size=(options.steps, options.batch)
    )
    batches = (tokens[batch[:, None] + np.arange(options.length + 1)] for batch in starts)
    for step, loss in enumerate(
        train(model, weights, batches, options.dtype, options.learning_rate), start=1
    ):
        print(f"step {step:3}  loss {loss:.4f}", flush=True)


if __name__ == "__main__":
    main()
