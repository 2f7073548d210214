"""Times attention on real models' short, padded and unusual shapes: `python -m benchmarks.model_shapes`."""

import dataclasses
import functools
import importlib.util
import os
from collections.abc import Callable
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Several processes share the GPU.

import jax
import numpy as np

from benchmarks import attention, results, timer
from benchmarks.attention import Shape

LENGTHS = "query_seq_lengths", "key_value_seq_lengths"


@dataclasses.dataclass(frozen=True)
class Row:
    model: str
    shape: Shape
    shortest: int | None = None  # The lengths are then uniform from this to T.
    has_bias: bool = False
    has_backward: bool = True

    def __str__(self) -> str:
        options = [f"lengths from {self.shortest}"] * bool(self.shortest)
        options += ["a [1, N, T, S] bias with its gradient"] * self.has_bias
        passes = "forward and backward" if self.has_backward else "forward"
        return ", ".join([f"{self.model}: {self.shape}", *options, passes])

    def arguments(self) -> list[Any]:
        B, T, N = self.shape.B, self.shape.T, self.shape.N
        arrays = {"bias": timer.normal(4, (1, N, T, T))} if self.has_bias else {}
        if self.shortest:
            lengths = np.random.default_rng(0).integers(self.shortest, T + 1, B, np.int32)
            arrays |= dict.fromkeys(LENGTHS, jax.device_put(lengths))
        return [*attention.operands(self.shape), arrays]


TABLES = {
    "peers": (
        "Attention on models' shapes",
        [
            Row("BERT", Shape(32, 512, 12, 64), shortest=64),
            Row("T5", Shape(8, 1024, 16, 64), has_bias=True),
            Row("DeepSeek", Shape(1, 4096, 128, 192, causal=True, V=128)),
            Row("Phi-3", Shape(4, 2048, 32, 96, causal=True)),
            Row("DiT", Shape(32, 256, 16, 72)),
            Row("Windows of an image", Shape(256, 64, 16, 64)),
            Row("gpt-oss", Shape(2, 4096, 64, 64, causal=True, K=8, window=128), has_backward=False),
        ],
    )
}


def cudnn_with_two_sizes(shape: Shape) -> Callable[..., jax.Array]:
    """`jax.nn` takes only one head dimension."""
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    mask = MaskType.CAUSAL if shape.causal else MaskType.NO_MASK
    return functools.partial(dot_product_attention, scale=shape.H**-0.5, mask_type=mask)


def attends(row: Row) -> dict[str, Callable[..., jax.Array]]:
    """FlashAttention-3 takes no bias, and lengths only for tokens that are packed."""
    shape = row.shape
    found = {name: x for name, x in attention.contenders(shape).items() if name in ("ours", "cuDNN")}
    if shape.V:
        found["cuDNN"] = cudnn_with_two_sizes(shape)
    elif importlib.util.find_spec("flash_attn3_jax") and not (row.has_bias or row.shortest):
        import flash_attn3_jax

        window = (shape.window - 1, 0) if shape.window else (-1, -1)
        found["FA3"] = functools.partial(
            flash_attn3_jax.flash_mha, is_causal=shape.causal, window_size=window
        )
    return found


def prepare(title: str, row: Row, rounds: int) -> Callable[[], None]:
    build, arguments = (
        attention.forward_and_backward if row.has_backward else attention.forward,
        row.arguments(),
    )
    found = {name: timer.compiled(build(attend), *arguments) for name, attend in attends(row).items()}
    return lambda: results.record("model_shapes", title, str(row), timer.microseconds(found, rounds))


def main() -> None:
    timer.run_tables(timer.parser(__doc__, TABLES).parse_args(), TABLES, prepare)


if __name__ == "__main__":
    main()
