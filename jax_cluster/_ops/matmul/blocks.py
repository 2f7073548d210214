"""The blocks of scales that the kernel can read, and the quantised factors that it cannot take."""

import math
from typing import NamedTuple

from jax_cluster._ops.matmul.operands import FLOAT8_DTYPES, HALF_DTYPES
from jax_cluster._ops.quantize.array import Factor, Quantized, described, full_block
from jax_cluster._runtime.arguments import symbolic_obstacle

WHOLE = 1 << 31  # The size of a block that has its axis to itself.
_PANEL, _LEAST_PART = 64, 16  # A consumer's columns, and a warp's.
_FLOAT8_STEP = 128


class BlockSize(NamedTuple):
    outer: int  # In rows of the left factor, or columns of the right.
    depth: int  # Along the contracted axis.

    @classmethod
    def of(cls, x: Quantized, depth_is_last: bool) -> "BlockSize":
        pairs = zip(full_block(x)[-2:], x.scales.shape[-2:], strict=True)
        return cls(*[WHOLE if count <= 1 else size for size, count in pairs][:: 1 if depth_is_last else -1])

    def for_widening(self) -> "BlockSize | None":
        """The largest that divides this one and that the kernel can read. XLA repeats the scales for it."""
        outer, depth = (size if size % _PANEL == 0 else math.gcd(size, _PANEL) for size in self)
        if depth >= _LEAST_PART:
            return BlockSize(outer if outer >= _PANEL else 1, depth)
        return BlockSize(outer, 1) if outer >= _LEAST_PART else None

    def for_float8(self, is_right_factor: bool) -> "BlockSize | None":
        """Likewise."""
        outer = self.outer if is_right_factor and self.outer % _PANEL == 0 else 1
        return None if self.depth % _FLOAT8_STEP else BlockSize(outer, self.depth)


def obstacle(names: tuple[str, str], a: Factor, b: Factor, transposed: tuple[bool, bool]) -> str | None:
    """For factors of which one or both are `Quantized`."""
    if cause := symbolic_obstacle(a, b):
        return cause
    sizes = {
        name: BlockSize.of(x, depth_is_last)
        for name, x, depth_is_last in zip(names, (a, b), (not transposed[0], transposed[1]), strict=True)
        if isinstance(x, Quantized)
    }
    if a.dtype in HALF_DTYPES:
        (size,) = sizes.values()
        if size.for_widening() is None:
            return (
                f"the blocks of {names[1]} are no multiple of {_LEAST_PART} along either axis: {described(b)}"
            )
        return None
    if a.dtype not in FLOAT8_DTYPES or b.dtype not in FLOAT8_DTYPES:
        return (
            f"{names[0]} is {a.dtype} and {names[1]} is {b.dtype}, and the kernel takes bfloat16 or float16 by a "
            "Quantized, or float8 by float8"
        )
    for name, x in zip(names, (a, b), strict=True):
        if isinstance(x, Quantized) and x.zero_points is not None:
            return f"{name} has zero points, which the float8 tensor cores cannot take"
        if name in sizes and sizes[name].for_float8(name == names[1]) is None:
            return (
                f"the blocks of {name} are {sizes[name].depth} long along the contracted axis, and float8 by float8 "
                f"needs a multiple of {_FLOAT8_STEP}"
            )
    return None


def pair_obstacle(gate: Factor, up: Factor) -> str | None:
    formats = [described(x) if isinstance(x, Quantized) else str(x.dtype) for x in (gate, up)]
    if formats[0] != formats[1]:
        return f"w_gate is {formats[0]} and w_up is {formats[1]}, and the kernel needs one dtype for both"
    return None
