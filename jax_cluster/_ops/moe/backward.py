"""The layer's backward pass on one device.

As in SonicMoE (Guo et al., 2025), the router's gradient comes from the hidden activations. The experts' outputs are
then never needed, and the router's weights are applied to rows of F numbers, not of D.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cluster._ops.matmul.operands import FLOAT32
from jax_cluster._ops.moe.forward import moe_forward
from jax_cluster._ops.moe.operands import BackwardOperands, Layer, Operands, Options, batch_of
from jax_cluster._ops.moe.routing import Routing, on_first_device, on_this_device
from jax_cluster._ops.quantize.array import Quantized
from jax_cluster._ops.ragged_dot import operands as ragged
from jax_cluster._ops.ragged_dot.groups import Groups
from jax_cluster._ops.ragged_dot.launch import multiply
from jax_cluster._ops.ragged_dot.operands import Factors
from jax_cluster._ops.ragged_dot.vjp import sum_groups
from jax_cluster._runtime.transforms.signature import per_example


def moe_backward(x: BackwardOperands, options: Options) -> Layer:
    combine, batch = options.combine, batch_of(x)
    assert combine
    if x.gate is None:
        x = _with_preactivations(x, options)
    layer, routing = on_this_device(x.primal, batch)
    # Or XLA could gather the rows long before they are needed.
    tokens, d_out = lax.optimization_barrier((layer.x, per_example(x.d_out, batch)))
    dtype, is_float16 = tokens.dtype, tokens.dtype == jnp.float16
    # A cotangent that may lie outside float16's range stays in float32, for the products to scale.
    d_dtype = FLOAT32 if is_float16 and d_out.dtype != dtype else dtype
    gradient = _Gradients(routing.groups, dtype, options)

    weights = routing.choices_to_rows(layer.weights).astype(FLOAT32)[..., None]
    assert x.gate is not None and x.up is not None
    gate, up = (lax.collapse(per_example(z, batch), 1, 4)[:, None].astype(FLOAT32) for z in (x.gate, x.up))
    hidden, pull_back = jax.vjp(lambda gate, up: combine(gate, up).astype(FLOAT32), gate, up)

    # These two lack the router's weights.
    d_outputs = routing.tokens_to_rows(d_out.astype(d_dtype))
    d_hidden = gradient.of_rows(Factors(d_outputs, layer.w_down), FLOAT32 if is_float16 else dtype)
    d_gate, d_up = (d.astype(d_dtype) for d in pull_back(d_hidden * weights))
    d_rows = gradient.of_rows(Factors(d_gate, layer.w_gate, d_up, layer.w_up), d_dtype)
    d_weights = routing.rows_to_choices((d_hidden * hidden).sum(-1))
    if layer.bias_down is not None:
        d_weights += _through_bias(layer.bias_down, d_out, x.primal, routing)

    # A small weight would take the activations below float16's range, where a loss scale cannot help.
    if is_float16:
        d_outputs, weights = (d_outputs * weights).astype(d_dtype), jnp.ones_like(weights)
    rows = routing.tokens_to_rows(tokens)
    gradients = (
        routing.sum_to_tokens(d_rows, None, FLOAT32),
        d_weights,
        gradient.of_weights(layer.w_gate, rows, d_gate),
        gradient.of_weights(layer.w_up, rows, d_up),
        gradient.of_weights(layer.w_down, (hidden * weights).astype(dtype), d_outputs),
        gradient.of_bias(layer.bias_gate, d_gate),
        gradient.of_bias(layer.bias_up, d_up),
        on_first_device(gradient.of_bias(layer.bias_down, d_outputs, weights[..., 0]), x.primal),
    )
    return Layer._make(
        None if d is None or like is None else d.astype(like.dtype)
        for d, like in zip(gradients, layer, strict=True)
    )


def _with_preactivations(x: BackwardOperands, options: Options) -> BackwardOperands:
    # Or XLA would share the forward pass's product, and keep its results until now.
    primal, d_out = lax.optimization_barrier((x.primal, x.d_out))
    _, gate, up = moe_forward(primal, options)
    return BackwardOperands(primal, gate, up, d_out)


class _Gradients:
    """Those of a grouped product of the forward pass, from its cotangent."""

    def __init__(self, groups: Groups, dtype: np.dtype, options: Options) -> None:
        self._groups, self._transposed = groups, options.transpose_w
        self._options = ragged.Options(
            name="moe_mlp_backward", out_dtype=dtype, on_kernel=options.on_kernel, widens_to=dtype
        )

    def of_rows(self, x: Factors, dtype: np.dtype) -> jax.Array:
        """`x` has a cotangent and a weight for each product that took these rows."""
        if x.a2 is not None and x.b2 is not None and x.a.dtype == FLOAT32:  # Each is scaled by itself.
            return self.of_rows(Factors(x.a, x.b), dtype) + self.of_rows(Factors(x.a2, x.b2), dtype)
        options = dataclasses.replace(self._options, out_dtype=dtype, transpose_b=not self._transposed)
        return multiply(x, self._groups, options).out

    def of_weights(self, w: jax.Array, rows: jax.Array, cotangent: jax.Array) -> jax.Array | None:
        if isinstance(w, Quantized):
            return None
        factors = Factors(cotangent, rows) if self._transposed else Factors(rows, cotangent)
        return multiply(factors, self._groups, dataclasses.replace(self._options, transpose_a=True)).out

    def of_bias(
        self, bias: jax.Array | None, cotangent: jax.Array, weights: jax.Array | None = None
    ) -> jax.Array | None:
        return None if bias is None else sum_groups(cotangent, weights, self._groups, self._options)


def _through_bias(bias_down: jax.Array, d_out: jax.Array, x: Operands, routing: Routing) -> jax.Array:
    """What `bias_down` adds to the gradient of the router's weights."""
    experts = per_example(x.experts, len(d_out)) - x.expert_numbers[0, 0]
    of_choices = jax.vmap(lambda bias, experts: bias.at[experts].get(mode="clip"))
    biases = of_choices(per_example(bias_down, len(d_out)), experts)
    return jnp.where(routing.is_here, (biases.astype(FLOAT32) * d_out[..., None, :]).sum(-1), 0)
