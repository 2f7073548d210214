"""What every product, forward or backward, is reduced to."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_cluster._ops.matmul.config import MatmulConfig
from jax_cluster._ops.matmul.elementwise import Elementwise
from jax_cluster._ops.quantize.array import Quantized, described, partial_blocks
from jax_cluster._runtime.tuning.tunable import KeyParts

HALF_DTYPES = (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16))
FLOAT8_DTYPES = (jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.float8_e5m2))
FLOAT32 = jnp.dtype(jnp.float32)
Recipe = Literal["float8_rows", "float8_blocks"] | None


class Operands(NamedTuple):
    """Each has two leading axes, batch and group, that broadcast.

    With `b2` alone the product is gated: `activation(a @ b + bias, a @ b2 + bias2)`.
    With `a2` too it is a sum of two terms, `a @ b + a2 @ b2`. In the kernel, refs stand for the arrays.

    The factors `b` and `b2` may be `Quantized` instead, and so may `a` and `a2` if all are float8.
    """

    a: jax.Array  # [.., M, K], or transposed
    b: jax.Array  # [.., K, N], or transposed
    a2: jax.Array | None = None
    b2: jax.Array | None = None
    scale_a: jax.Array | None = None  # [.., M or 1]
    scale_b: jax.Array | None = None  # [.., N or 1]
    bias: jax.Array | None = None  # [.., N]
    bias2: jax.Array | None = None
    residual: jax.Array | None = None  # [.., M, N]
    scale_b2: jax.Array | None = None  # Like `scale_b`, which is then for the first branch alone.
    # With these two, `a @ b` is the cotangent of `activation(gate, up)`, and the results are theirs.
    gate: jax.Array | None = None  # [.., M, N]
    up: jax.Array | None = None

    @property
    def gated(self) -> bool:
        return self.b2 is not None and self.a2 is None

    @property
    def batch_shape(self) -> tuple[int, int]:
        batch, group = zip(*(x.shape[:2] for x in jax.tree.leaves(self)), strict=True)
        whole = lambda sizes: 0 if 0 in sizes else functools.reduce(jax.core.max_dim, sizes)
        return whole(batch), whole(group)

    @property
    def is_quantized(self) -> bool:
        return any(isinstance(x, Quantized) for x in self)

    def for_epilogue(self, axes: str) -> dict[str, jax.Array]:
        """By name, the operands other than factors that have these `AXES`. A vector of one number has none."""
        return {
            name: x
            for name, x in self._asdict().items()
            if x is not None and axes == ("" if x.shape[2:] == (1,) else AXES[name])
        }


# Each operand's axes after the batch and the group, unless it is transposed. From them follow its broadcasting,
# its sharding, and how the kernel loads it.
AXES = {
    "a": "row contracted",
    "b": "contracted column",
    "a2": "row contracted",
    "b2": "contracted column",
    "scale_a": "row",
    "scale_b": "column",
    "bias": "column",
    "bias2": "column",
    "residual": "row column",
    "scale_b2": "column",
    "gate": "row column",
    "up": "row column",
}


class Results(NamedTuple):
    """Each is [batch, group, M, N]."""

    out: jax.Array
    # The activation's arguments, if they are kept. With `Operands.up`, the first is its cotangent.
    second: jax.Array | None = None
    third: jax.Array | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    name: str  # The operation and its pass, for the kernel's name.
    out_dtype: np.dtype
    transpose_a: bool = False
    transpose_b: bool = False
    activation: Elementwise | None = None
    preactivation_dtype: np.dtype | None = None  # If set, the activation's arguments are results too.
    fast_accumulation: bool = False
    sums_group: bool = False  # The group is contracted too. Only for `a.T @ b`, with the same group in both.
    config: MatmulConfig | None = None
    recipe: Recipe = None  # For `vjp.product`, which quantises before it launches.
    on_kernel: bool = True


def dimensions(operands: Operands, options: Options) -> tuple[int, int, int]:
    """M, N and K."""
    m, k = operands.a.shape[-2:][:: -1 if options.transpose_a else 1]
    return m, operands.b.shape[-2 if options.transpose_b else -1], k


def preactivation_dtype(activation: Elementwise, out_dtype: np.dtype) -> np.dtype:
    """float32, unless rounding is known not to carry the activation's argument across a kink."""
    return out_dtype if activation.tolerates_rounding and out_dtype == jnp.bfloat16 else FLOAT32


def float16_unit(largest: jax.Array) -> jax.Array:
    """float32 values may lie far outside float16's range. This power of two brings the largest near its top."""
    return jnp.ldexp(jnp.float32(1), jnp.maximum(jnp.frexp(largest)[1] - 15, -126))


def whole_blocks(operands: NamedTuple, axes: Mapping[str, object]) -> dict[str, int]:
    """For `Launch.units`. An axis whose last block of scales is partial cannot be divided evenly."""
    found = (
        partial_blocks(x, str(axes[name]))
        for name, x in operands._asdict().items()
        if isinstance(x, Quantized)
    )
    return {axis: size for sizes in found for axis, size in sizes.items()}


def tuning_keys(operands: Operands, options: Options) -> list[KeyParts]:
    """Activations differ in how long they keep a consumer from its next tile, so each has its own key."""
    key = {
        "a": described(operands.a),
        "b": described(operands.b),
        "a2": described(operands.a2),
        "b2": described(operands.b2),
        "scale_a": operands.scale_a,
        "scale_b": operands.scale_b,
        "bias": operands.bias,
        "bias2": operands.bias2,
        "residual": operands.residual,
        "gate": operands.gate,
        "name": options.name,
        "out_dtype": options.out_dtype,
        "transpose_a": options.transpose_a,
        "transpose_b": options.transpose_b,
        "preactivation_dtype": options.preactivation_dtype,
        "fast_accumulation": options.fast_accumulation,
        "sums_group": options.sums_group,
    }
    if options.activation is None:
        return [key]
    return [key | {"activation": options.activation.name or "function"}, key | {"activation": True}]
