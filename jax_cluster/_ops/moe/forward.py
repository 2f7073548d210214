"""The layer's forward pass on one device."""

import dataclasses

import jax
import numpy as np
from jax import lax

from jax_cluster._ops.matmul.operands import FLOAT32, preactivation_dtype
from jax_cluster._ops.moe.operands import Layer, Operands, Options, Results, batch_of
from jax_cluster._ops.moe.reference import row_dtype
from jax_cluster._ops.moe.routing import on_this_device
from jax_cluster._ops.ragged_dot import operands as ragged
from jax_cluster._ops.ragged_dot.launch import multiply
from jax_cluster._ops.ragged_dot.operands import Factors


def moe_forward(x: Operands, options: Options) -> Results:
    assert options.activation
    layer, routing = on_this_device(x, batch_of(x))
    dtype = layer.x.dtype
    kept = preactivation_dtype(options.activation, dtype) if options.saves else None
    gated = dataclasses.replace(
        _product(dtype, options), activation=options.activation, preactivation_dtype=kept
    )

    factors = Factors(_tokens(layer), layer.w_gate, b2=layer.w_up, bias=layer.bias_gate, bias2=layer.bias_up)
    hidden, *saved = multiply(factors, routing.groups, gated, routing.token_of_row)
    down = Factors(hidden, layer.w_down, bias=layer.bias_down)
    outputs = multiply(down, routing.groups, _product(row_dtype(dtype, options), options)).out
    out = routing.sum_to_tokens(outputs, layer.weights, FLOAT32)
    out = out if options.is_partial else out.astype(options.out_dtype)
    return Results(out, *(_like_choices(z, layer) for z in saved if z is not None))


def preactivations(x: Operands, options: Options) -> list[jax.Array]:
    """Those that `moe_forward` saves, from products that a mesh may divide in any way."""
    assert options.activation
    layer, routing = on_this_device(x, batch_of(x))
    plain = _product(preactivation_dtype(options.activation, layer.x.dtype), options)
    branches = (
        multiply(Factors(_tokens(layer), w, bias=bias), routing.groups, plain, routing.token_of_row).out
        for w, bias in ((layer.w_gate, layer.bias_gate), (layer.w_up, layer.bias_up))
    )
    return [_like_choices(z, layer) for z in branches]


def _product(out_dtype: np.dtype, options: Options) -> ragged.Options:
    return ragged.Options(
        name="moe_mlp_forward",
        out_dtype=out_dtype,
        transpose_b=options.transpose_w,
        on_kernel=options.on_kernel,
    )


def _tokens(layer: Layer) -> jax.Array:
    return lax.collapse(layer.x, 1, 3)[:, None]


def _like_choices(rows: jax.Array, layer: Layer) -> jax.Array:
    return rows.reshape(*layer.weights.shape, rows.shape[-1])
