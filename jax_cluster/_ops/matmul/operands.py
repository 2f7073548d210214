"""What every product, forward or backward, is reduced to."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_cluster._ops.matmul.config import MatmulConfig
from jax_cluster._ops.matmul.elementwise import Elementwise

HALF_DTYPES = (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16))
FLOAT8_DTYPES = (jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.float8_e5m2))
FLOAT32 = jnp.dtype(jnp.float32)


class Operands(NamedTuple):
    """Arrays (inside the kernel, refs) or None. Each has two leading axes, batch and group, that broadcast.

    With `b2` alone the product is gated: `activation(a @ b + bias, a @ b2 + bias2)`.
    With `a2` too it is a sum of two terms, `a @ b + a2 @ b2`.
    """

    a: Any  # [.., M, K], or transposed
    b: Any  # [.., K, N], or transposed
    a2: Any = None
    b2: Any = None
    scale_a: Any = None  # [.., M or 1]
    scale_b: Any = None  # [.., N or 1]
    bias: Any = None  # [.., N]
    bias2: Any = None
    residual: Any = None  # [.., M, N]

    @property
    def gated(self) -> bool:
        return self.b2 is not None and self.a2 is None

    @property
    def batch_shape(self) -> tuple[int, int]:
        batch, group = zip(*(x.shape[:2] for x in self if x is not None), strict=True)
        return min(batch) and max(batch), min(group) and max(group)


class Results(NamedTuple):
    """Each is [batch, group, M, N]."""

    out: Any
    preactivation: Any = None
    preactivation2: Any = None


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


def dimensions(operands: Operands, options: Options) -> tuple[int, int, int]:
    """M, N and K."""
    m, k = operands.a.shape[-2:][:: -1 if options.transpose_a else 1]
    return m, operands.b.shape[-2 if options.transpose_b else -1], k
