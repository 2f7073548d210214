"""Times attention with a `score_mod`, a `mask_mod` or dropout: `python -m benchmarks.functions [table ...]`."""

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

LONG = Shape(2, 8192, 16, 128)
DROPOUT = {"dropout_rate": 0.1, "dropout_key": np.uint32([0, 1])}
PASSES = {"forward": attention.forward, "forward and backward": attention.forward_and_backward}


@dataclasses.dataclass(frozen=True)
class Row:
    label: str
    shape: Shape
    options: dict[str, Any]


# Python's operators alone, so that PyTorch can run them too.
def alibi(score: Any, b: Any, n: Any, q: Any, k: Any) -> Any:
    return score - abs(q - k) * (n + 1) / 256


def causal(b: Any, n: Any, q: Any, k: Any) -> Any:
    return k <= q


def prefix(b: Any, n: Any, q: Any, k: Any) -> Any:
    return (k <= q) | (k < 2048)


def sinks_and_window(b: Any, n: Any, q: Any, k: Any) -> Any:
    return (k <= q) & ((k < 128) | (q - k < 1024))


def neighbours(b: Any, n: Any, q: Any, k: Any) -> Any:
    return (abs(q // 64 - k // 64) <= 6) & (abs(q % 64 - k % 64) <= 6)


TABLES = {
    "variants": (
        "Attention with functions",
        [
            Row("ALiBi", LONG, {"score_mod": alibi}),
            Row("a prefix of 2048", LONG, {"mask_mod": prefix}),
            Row("128 first keys and a window of 1024", LONG, {"mask_mod": sinks_and_window}),
            Row("neighbours within 6 on an image 64 wide", LONG, {"mask_mod": neighbours}),
        ],
    ),
    "causal": ("The causal rule as a function", [Row("causal", attention.LLAMA, {"mask_mod": causal})]),
    "dropout": (
        "Attention with dropout",
        [
            Row("dropout 0.1", x, DROPOUT)
            for x in (Shape(32, 512, 12, 64), Shape(4, 4096, 16, 128, causal=True))
        ],
    ),
}


def flex(row: Row, arrays: list[jax.Array], has_backward: bool) -> timer.Contender:
    """Its block mask is made outside the timing."""
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask_mod = row.options.get("mask_mod")
    blocks = mask_mod and create_block_mask(mask_mod, None, None, row.shape.T, row.shape.T)
    attend = functools.partial(
        torch.compile(flex_attention, dynamic=False),
        score_mod=row.options.get("score_mod"),
        block_mask=blocks,
    )
    return attention.on_torch(attend, [x.swapaxes(1, 2) for x in arrays], has_backward)


def cudnn_with_dropout(shape: Shape) -> Callable[..., jax.Array]:
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    mask = MaskType.CAUSAL if shape.causal else MaskType.NO_MASK
    return functools.partial(dot_product_attention, scale=shape.H**-0.5, mask_type=mask, dropout_rate=0.1)


def contenders(row: Row, suffix: str) -> dict[str, timer.Contender]:
    arrays, is_causal_rule = attention.operands(row.shape), row.options.get("mask_mod") is causal
    attends = {
        "ours": functools.partial(
            attention.ours, is_causal=row.shape.causal and not is_causal_rule, **row.options
        ),
        "ours without the option": functools.partial(attention.ours, is_causal=row.shape.causal),
    }
    if "dropout_rate" in row.options:
        attends["cuDNN"] = cudnn_with_dropout(row.shape)
    found = {name: timer.compiled(PASSES[suffix](attend), *arrays) for name, attend in attends.items()}
    if row.shape == LONG and importlib.util.find_spec("torch"):
        found["FlexAttention"] = flex(row, arrays, suffix != "forward")
    return found


def prepare(title: str, row: Row, rounds: int) -> Callable[[], None]:
    found = {suffix: contenders(row, suffix) for suffix in PASSES}

    def measure() -> None:
        for suffix, own in found.items():
            results.record(
                "functions", title, f"{row.shape}: {row.label}, {suffix}", timer.microseconds(own, rounds)
            )

    return measure


def main() -> None:
    timer.run_tables(timer.parser(__doc__, TABLES).parse_args(), TABLES, prepare)


if __name__ == "__main__":
    main()
