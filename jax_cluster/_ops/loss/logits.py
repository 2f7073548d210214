"""One launch of the kernel that makes a chunk's logits: its operands, its results and its definition.

It sums up the logits in parts of the vocabulary, and for the gradients keeps a matrix `[V, tokens]`.
"""

import dataclasses
import enum
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_cluster._ops.loss import reference
from jax_cluster._ops.matmul.config import MatmulConfig
from jax_cluster._runtime.tuning.tunable import KeyParts

# The maximum of no logits. Unlike -inf it can be subtracted from -inf.
LOWEST = float(np.finfo(np.float32).min)
LOG2_E = math.log2(math.e)


class Keeps(enum.StrEnum):
    NOTHING = enum.auto()
    LOGITS = enum.auto()  # In float32.
    EXPONENTIALS = enum.auto()  # `exp(logit - shift)`, times the cap's derivative, in bfloat16.


class Statistics(NamedTuple):
    """Of each token's logits."""

    row_max: jax.Array
    row_sum: jax.Array  # Of `exp(logit - shift)`, where the shift is `row_max` unless one is given.
    label_logit: jax.Array  # 0 if the label is elsewhere.
    logit_sum: jax.Array | None = None


class Results(NamedTuple):
    statistics: Statistics  # [tokens]
    kept: jax.Array | None = None


class Operands(NamedTuple):
    x: jax.Array  # [tokens, D]
    w: jax.Array  # [D, V], or transposed
    bias: jax.Array | None  # [V]
    labels: jax.Array  # [tokens]. Each is negative, or within the span.
    span: jax.Array  # int32 [2]. Only these columns count, and the others are like logits of -inf.
    shift: jax.Array | None = None  # [tokens]
    # If the span is empty, nothing is computed: this is then what is kept, and the statistics may be anything.
    kept_before: jax.Array | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    transpose_w: bool
    soft_cap: float | None
    sums_logits: bool
    keeps: Keeps
    config: MatmulConfig | None = None


def exp(x: jax.Array) -> jax.Array:
    """With the kernel's rounding of the exponent, so that a ratio to one of its terms is exact."""
    return jnp.exp2(x * LOG2_E)


def merged(parts: Statistics, is_shifted: bool) -> Statistics:
    """Over the first axis."""
    row_max = parts.row_max.max(0)
    row_sum = parts.row_sum if is_shifted else parts.row_sum * exp(parts.row_max - row_max)
    return Statistics(row_max, *jax.tree.map(lambda x: x.sum(0), (row_sum, *parts[2:])))


def cap_derivative(logits: jax.Array, cap: float) -> jax.Array:
    """From the capped logits. It is 0 where they are -inf."""
    ratio = logits * (1 / cap)
    return jnp.maximum(1 - ratio * ratio, 0.0)


def definition(x: Operands, options: Options) -> Results:
    logits = reference.logits(x.x, x.w, x.bias, options.transpose_w, options.soft_cap).T
    column = jnp.arange(len(logits))[:, None]
    counts = (x.span[0] <= column) & (column < x.span[1])
    logits = jnp.where(counts, logits, -jnp.inf)
    row_max = logits.max(0, initial=LOWEST)
    exponentials = exp(logits - (row_max if x.shift is None else x.shift))
    logit_sum = logits.sum(0, where=counts) if options.sums_logits else None
    statistics = Statistics(row_max, exponentials.sum(0), logits.sum(0, where=column == x.labels), logit_sum)
    if options.keeps != Keeps.EXPONENTIALS:
        return Results(statistics, logits if options.keeps == Keeps.LOGITS else None)
    if options.soft_cap is not None:
        exponentials *= cap_derivative(logits, options.soft_cap)
    assert x.kept_before is not None
    return Results(statistics, jnp.where(counts.any(), exponentials.astype(jnp.bfloat16), x.kept_before))


def tuning_keys(x: Operands, options: Options) -> list[KeyParts]:
    flags = {"transpose_w": options.transpose_w, "sums_logits": options.sums_logits}
    return [
        {"x": x.x, "w": x.w, "bias": x.bias, "soft_cap": bool(options.soft_cap), "keeps": options.keeps}
        | flags
    ]
