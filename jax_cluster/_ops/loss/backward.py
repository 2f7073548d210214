"""A chunk's gradients. That of its logits is

    (on_softmax * softmax - on_label * one_hot - on_all) * the cap's derivative,

with three numbers for each token. It is held as a 16-bit matrix `[V, tokens]` times a float32 scale for each token.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_cluster._ops.loss import logits
from jax_cluster._ops.loss.forward import Head, Softmax
from jax_cluster._ops.loss.launch import ADDITION, Addition
from jax_cluster._ops.loss.operands import Options, Tokens
from jax_cluster._ops.matmul import operands as dense
from jax_cluster._ops.matmul import vjp as dense_vjp
from jax_cluster._ops.matmul.operands import FLOAT32

_NAME = "linear_cross_entropy_backward"
_NEGLIGIBLE = 2.0**-20


class Coefficients(NamedTuple):
    on_softmax: jax.Array
    on_label: jax.Array
    on_all: jax.Array

    @classmethod
    def of(cls, d: Tokens, lse: jax.Array, options: Options) -> "Coefficients":
        on_softmax = d.loss * (1 + 2 * options.z_loss * lse) if options.z_loss else d.loss
        smoothing = options.label_smoothing
        return cls(on_softmax + d.lse, d.loss * (1 - smoothing), d.loss * (smoothing / options.vocabulary))

    @property
    def size(self) -> jax.Array:
        """No entry of a token's gradient is larger."""
        return sum(map(jnp.abs, self), jnp.float32(0))


class LogitGradient(NamedTuple):
    matrix: jax.Array
    scale: jax.Array
    unit: jax.Array  # A power of two. Divided by it, the scales keep `x` within range.
    of_bias: jax.Array  # Its sum over the tokens, without the rounding of the labels' entries.


def from_exponentials(head: Head, softmax: Softmax, labels: jax.Array, c: Coefficients) -> LogitGradient:
    """Only the labels' entries have to change. It takes no `on_all`."""
    (row_max, row_sum, label_logit, _), cap = softmax.statistics, head.options.soft_cap
    assert softmax.shift is not None
    # The label's entry is relative to the softmax's coefficient, which so must not vanish.
    least = _NEGLIGIBLE * jnp.abs(c.on_label)
    scale = jnp.where(jnp.abs(c.on_softmax) < least, least, c.on_softmax)
    unit = _power_of_two_above(_largest(c.size))
    scale = scale / unit / (row_sum * logits.exp(row_max - softmax.shift))

    at_label = (c.on_softmax * (logits.exp(label_logit - row_max) / row_sum) - c.on_label) / unit
    at_label *= 1 if cap is None else logits.cap_derivative(label_logit, cap)
    entry = jax.lax.reduce_precision(
        jnp.where(scale == 0, 0, at_label / scale), exponent_bits=8, mantissa_bits=7
    )
    rows = jnp.where((labels >= 0) & (labels < head.columns), labels, len(softmax.kept))
    place = softmax.kept.at[rows, jnp.arange(len(labels))]
    matrix = place.set(entry.astype(jnp.bfloat16), mode="drop", unique_indices=True)
    is_label = jnp.arange(len(matrix))[:, None] == rows
    of_bias = jnp.where(is_label, at_label, matrix * scale).sum(1) * unit
    # No entry is larger than the label's, so the scale makes up for its rounding.
    return LogitGradient(matrix, jnp.where(entry == 0, scale, at_label / entry), unit, of_bias)


def from_logits(head: Head, softmax: Softmax, labels: jax.Array, c: Coefficients) -> LogitGradient:
    """Each token's gradient is brought near the top of float16's range, whatever its cotangent."""
    (row_max, row_sum, *_), z, cap = softmax.statistics, softmax.kept, head.options.soft_cap
    scale = dense.float16_unit(c.size)
    column = jnp.arange(len(z))[:, None]
    matrix = logits.exp(z - row_max) * (c.on_softmax / scale / row_sum) - c.on_all / scale
    matrix -= jnp.where(column == labels, c.on_label / scale, 0)
    matrix *= 1 if cap is None else logits.cap_derivative(z, cap)
    unit = dense.float16_unit(_largest(c.size))
    matrix = jnp.where(column < head.columns, matrix, 0)
    of_bias = (matrix * scale).sum(1)
    return LogitGradient(matrix.astype(head.w.dtype), jnp.where(c.size == 0, 0, scale / unit), unit, of_bias)


def of_x(head: Head, d: LogitGradient, dtype: np.dtype) -> jax.Array:
    factors = dense.Operands(_lifted(d.matrix), _lifted(head.w), scale_a=_lifted(d.scale * d.unit))
    own_dtype = FLOAT32 if head.devices.axes else dtype
    options = dense.Options(
        name=_NAME, out_dtype=own_dtype, transpose_a=True, transpose_b=not head.options.transpose_w
    )
    return head.devices.sum(dense_vjp.launch(factors, options).out[0, 0]).astype(dtype)


def add_of_w(head: Head, d: LogitGradient, x: jax.Array, total: jax.Array, adds: jax.Array) -> jax.Array:
    scaled, is_embedding = (x * d.scale[:, None]).astype(x.dtype), head.options.transpose_w
    a, b = (d.matrix, scaled) if is_embedding else (scaled, d.matrix)
    product = dense.Operands(_lifted(a), _lifted(b), scale_a=_lifted(d.unit[None]))
    options = dense.Options(
        name=_NAME, out_dtype=FLOAT32, transpose_a=not is_embedding, transpose_b=not is_embedding
    )
    return ADDITION(Addition(product, _lifted(total), jnp.int32(adds)[None]), options).out[0, 0]


def _lifted(x: jax.Array) -> jax.Array:
    """With the two leading axes of matmul's operands."""
    return x[None, None]


def _largest(sizes: jax.Array) -> jax.Array:
    return sizes.max(where=jnp.isfinite(sizes), initial=0)


def _power_of_two_above(x: jax.Array) -> jax.Array:
    return jnp.ldexp(jnp.float32(1), jnp.frexp(x)[1].clip(-126, 126))
