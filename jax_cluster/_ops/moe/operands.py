"""What `moe_mlp` is reduced to. Tokens have two axes, so that a batch and its positions may both be sharded."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_cluster._ops.matmul.elementwise import Elementwise

# From the gate and the up branch to the hidden activations.
Combine = Callable[[jax.Array, jax.Array], jax.Array]


WEIGHTS = ("w_gate", "w_up", "w_down")


class Layer(NamedTuple):
    """Everything that has a gradient, but for `WEIGHTS` that are `Quantized`."""

    x: jax.Array  # [batch, sequence, token, D]
    weights: jax.Array  # [batch, sequence, token, k]
    w_gate: jax.Array  # [batch, E, D, F]. These three may be transposed.
    w_up: jax.Array
    w_down: jax.Array  # [batch, E, F, D]
    bias_gate: jax.Array | None = None  # [batch, E, F]
    bias_up: jax.Array | None = None
    bias_down: jax.Array | None = None  # [batch, E, D]


class Operands(NamedTuple):
    layer: Layer
    experts: jax.Array  # Like `weights`. Counted from `first_expert`, and -1 for one that this call lacks.
    # [1, E] and [1, F]. They count from 0, and so tell each device of a mesh which part of the weights it has.
    expert_numbers: jax.Array
    hidden_numbers: jax.Array

    @classmethod
    def of(cls, layer: Layer, experts: jax.Array, transpose_w: bool) -> "Operands":
        sizes = layer.w_gate.shape[1], layer.w_gate.shape[2 if transpose_w else 3]
        return cls(layer, experts, *(jnp.arange(size, dtype=jnp.int32)[None] for size in sizes))


class Results(NamedTuple):
    out: jax.Array  # Like `x`.
    # The pre-activations, with their rows in the experts' order: [batch, sequence, token, k, F].
    gate: jax.Array | None = None
    up: jax.Array | None = None


class BackwardOperands(NamedTuple):
    primal: Operands
    gate: jax.Array | None  # Without these two, the backward pass computes them again.
    up: jax.Array | None
    d_out: jax.Array


def batch_of(x: Operands | BackwardOperands) -> int:
    return max(map(len, jax.tree.leaves(x)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    out_dtype: np.dtype
    transpose_w: bool
    on_kernel: bool
    activation: Elementwise | None = None  # For the kernel.
    saves: bool = False  # Whether the pre-activations are results too.
    is_partial: bool = False  # The output is one device's part of a sum, and is not rounded yet.
    # For the backward pass. Functions that are equal as an `Elementwise` may still have different derivatives.
    combine: Combine | None = None
