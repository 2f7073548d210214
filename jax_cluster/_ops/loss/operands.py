"""What `linear_cross_entropy` is reduced to. Tokens have two axes, so that both may be sharded."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jax_cluster._runtime.arguments import cdiv

_CHUNK_BYTES = 5 << 28  # For a chunk's exponentials.
_LEAST_CHUNK = 2048  # With fewer tokens, adding to the weight's gradient would be bound by memory.
_TOKEN_UNIT = 64  # The products over a chunk are fastest on multiples of this.


class Parameters(NamedTuple):
    """Everything that has a gradient from the kernels, or those gradients."""

    x: jax.Array  # [batch, sequence, token, D]
    w: jax.Array  # [batch, D, V], or transposed
    bias: jax.Array | None = None  # [batch, V]


class Tokens(NamedTuple):
    """A float32 number for each token, or its cotangent. Both are 0 where the label is negative."""

    loss: jax.Array
    lse: jax.Array


class FirstChunk(NamedTuple):
    """The softmax of the first chunk of tokens, which a forward pass may leave for the backward pass."""

    exponentials: jax.Array  # [batch, V, token]
    shift: jax.Array  # This and the rest are [batch, token].
    row_max: jax.Array
    row_sum: jax.Array
    label_logit: jax.Array


class Operands(NamedTuple):
    parameters: Parameters
    labels: jax.Array  # [batch, sequence, token]
    vocabulary_numbers: jax.Array  # [1, V]. They count from 0, and so tell each device which part it has.
    cotangents: Tokens | None = None
    first_chunk: FirstChunk | None = None


class Results(NamedTuple):
    tokens: Tokens
    gradients: Parameters | None = None  # Those that are `wanted`. The weight's and the bias's are float32.
    first_chunk: FirstChunk | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    vocabulary: int  # Over all devices.
    transpose_w: bool
    label_smoothing: float
    z_loss: float
    soft_cap: float | None
    wanted: frozenset[str] = frozenset()  # Fields of `Parameters`.
    d_x_dtype: np.dtype | None = None
    saves: bool = False  # Whether the `FirstChunk` is a result too. Only where no mesh divides the call.


def chunk_length(tokens: int, vocabulary: int) -> int:
    """Equal chunks, as few as fit. Their limit is a power of two, whose tiles nearly fill whole waves."""
    most = max(_LEAST_CHUNK, 1 << (_CHUNK_BYTES // (2 * vocabulary)).bit_length() >> 1)
    chunks = max(1, cdiv(tokens, most))
    return cdiv(tokens, chunks * _TOKEN_UNIT) * _TOKEN_UNIT
