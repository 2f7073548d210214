"""`im2col` beside XLA's stacked slices, and beside a plain copy that moves as many bytes."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jax_cluster
from benchmarks import results, timer


@dataclasses.dataclass(frozen=True)
class Shape:
    """A bfloat16 input with "SAME" padding."""

    input: tuple[int, ...]
    window: int
    stride: int = 1

    @property
    def label(self) -> str:
        window = " × ".join([str(self.window)] * (len(self.input) - 2))
        return f"{list(self.input)}, window {window}" + f", stride {self.stride}" * (self.stride > 1)

    def patches(self, implementation: Any) -> Callable[[jax.Array], jax.Array]:
        options = {"strides": self.stride, "padding": "SAME", "implementation": implementation}
        return lambda x: jax_cluster.im2col(x, self.window, **options)

    @property
    def bytes(self) -> int:
        """The input read once, and the result written once."""
        result = jax.eval_shape(self.patches("xla"), jax.ShapeDtypeStruct(self.input, jnp.bfloat16))
        return 2 * (math.prod(self.input) + result.size)


CORE = Shape((32, 56, 56, 64), 3)
SHAPES = (
    CORE,
    Shape((32, 28, 28, 256), 3),
    Shape((32, 112, 112, 64), 3, stride=2),
    Shape((32, 112, 112, 16), 3),
    Shape((16, 224, 224, 8), 3),
    Shape((8, 3000, 1280), 3),
    Shape((4, 16, 32, 32, 64), 3),
)


def contenders(shape: Shape) -> dict[str, Any]:
    x = timer.normal(0, shape.input)
    row = {
        "ours": timer.compiled(shape.patches("kernel"), x),
        "stacked slices": timer.compiled(shape.patches("xla"), x),
        "copy ceiling": timer.compiled(
            jnp.invert, timer.normal(1, (shape.bytes // 8,), jnp.float32).view(jnp.int32)
        ),
    }
    if shape == CORE:
        layout = ("NHWC", "HWIO", "NHWC")
        row["conv_general_dilated_patches"] = timer.compiled(
            lambda x: lax.conv_general_dilated_patches(x, (3, 3), (1, 1), "SAME", dimension_numbers=layout), x
        )
    return row


def main() -> None:
    rows = {shape: contenders(shape) for shape in SHAPES}
    flat = {f"{shape.label}|{name}": row[name] for shape, row in rows.items() for name in row}
    measured = timer.microseconds(flat, rounds=3)
    for shape, row in rows.items():
        times = {name: measured[f"{shape.label}|{name}"] for name in row}
        results.record("im2col", "im2col", shape.label, times, bytes=shape.bytes)


if __name__ == "__main__":
    main()
