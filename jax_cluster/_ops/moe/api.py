"""`moe_mlp`."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_cluster._ops.matmul import arguments as dense
from jax_cluster._ops.moe import arguments, reference, vjp
from jax_cluster._ops.moe.launch import FORWARD
from jax_cluster._ops.moe.operands import Layer, Operands, Options, Results
from jax_cluster._ops.quantize.array import Quantized
from jax_cluster._ops.ragged_dot.arguments import dtype_obstacle, size_obstacle
from jax_cluster._ops.ragged_dot.vjp import product
from jax_cluster._runtime.arguments import Integers
from jax_cluster._runtime.dispatch import PALLAS, XLA, Implementation, choose
from jax_cluster._runtime.eager import compiled_when_eager
from jax_cluster._runtime.guard import guarded
from jax_cluster._runtime.launch import has_explicit_axes
from jax_cluster._runtime.transforms.sharding import sharded_like


@compiled_when_eager()
def moe_mlp(
    x: ArrayLike,
    w_gate: ArrayLike | Quantized,
    w_up: ArrayLike | Quantized,
    w_down: ArrayLike | Quantized,
    experts: Integers,
    weights: ArrayLike,
    *,
    activation: dense.Activation = "silu",
    combine: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
    bias_gate: ArrayLike | None = None,
    bias_up: ArrayLike | None = None,
    bias_down: ArrayLike | None = None,
    transpose_w: bool = False,
    first_expert: Integers = 0,
    out_dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`Σ_j weights[..., j] * mlp(experts[..., j], x)`, summed in float32 in the order of j. No token is dropped.

    `mlp(e, x)` is `gated_matmul` with expert e's weights, and then the product with its `w_down`.

    Args:
      x: `[..., D]`.
      w_gate: `[E, D, F]`. The kernels take `x` and the three weights in bfloat16 or float16. Weights may be
        `Quantized`.
      w_up: `[E, D, F]`.
      w_down: `[E, F, D]`.
      experts: `[..., k]` integers, the router's choices. A token may name an expert twice. An id outside
        `[first_expert, first_expert + E)` adds nothing, whatever its weight.
      weights: `[..., k]`, the router's weights.
      activation: As in `gated_matmul`.
      combine: Likewise.
      bias_gate: `[E, F]`.
      bias_up: `[E, F]`.
      bias_down: `[E, D]`.
      transpose_w: The last two axes of all three weights are swapped.
      first_expert: The id of the first expert in the weights. It may be traced.
      out_dtype: By default that of `x` and the weights. May be float32.
      implementation: As in `matmul`.

    Returns:
      `[..., D]`.
    """
    dense.check_flags(transpose_w=transpose_w)
    given = dict(
        zip(Layer._fields, (x, weights, w_gate, w_up, w_down, bias_gate, bias_up, bias_down), strict=True)
    )
    operands = arguments.operands(given, experts, first_expert, bool(transpose_w), implementation)
    tokens, count, hidden = operands.layer.x, operands.expert_numbers.size, operands.hidden_numbers.size
    rows, dtype = math.prod(operands.experts.shape), jnp.dtype(dense.result_dtype(out_dtype, tokens.dtype))
    function, fused, obstacle = dense.gated_activation(activation, combine, (rows, hidden))
    obstacle = dtype_obstacle({"x": tokens}, dtype) or obstacle
    obstacle = obstacle or arguments.weight_obstacle(operands.layer, bool(transpose_w))
    obstacle = obstacle or size_obstacle(1, count, rows, (tokens.shape[-1], hidden))
    on_kernel = choose("moe_mlp", implementation, [PALLAS.unless(lambda: obstacle), XLA]) == "kernel"
    if 0 in (rows, count, tokens.shape[-1]):
        return jnp.zeros_like(x, dtype)

    options = Options(out_dtype=dtype, transpose_w=bool(transpose_w), on_kernel=on_kernel)
    run: Callable[[Operands, Options], Results] = functools.partial(reference.definition, product, function)
    if on_kernel:
        layer = guarded(arguments.for_kernel(operands.layer), "moe_mlp", implementation)
        run, operands = vjp.layer, operands._replace(layer=layer)
        options = dataclasses.replace(options, activation=fused)
    if has_explicit_axes(operands):
        like = Results(jax.ShapeDtypeStruct(tokens.shape, dtype))  # type: ignore[arg-type]
        results = FORWARD.on_shards(run, operands, dataclasses.replace(options, is_partial=True), like)
    else:
        results = run(operands, options)
    return sharded_like(results.out, tokens).reshape(jnp.shape(x))
