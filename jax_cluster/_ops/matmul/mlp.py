"""`gated_mlp`: two products in a row, whose backward pass has no elementwise kernel between them."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.typing import ArrayLike

from jax_cluster._ops.matmul import api, arguments, elementwise, limits, vjp
from jax_cluster._ops.matmul.arguments import Activation
from jax_cluster._ops.matmul.batching import with_two_batch_axes
from jax_cluster._ops.matmul.operands import Operands, Options, Recipe
from jax_cluster._ops.quantize.array import Quantized
from jax_cluster._runtime.arguments import symbolic_obstacle
from jax_cluster._runtime.dispatch import PALLAS, XLA, Implementation, choose
from jax_cluster._runtime.eager import compiled_when_eager
from jax_cluster._runtime.guard import guarded
from jax_cluster._runtime.types import PyTree


@compiled_when_eager()
def gated_mlp(
    x: ArrayLike,
    w_gate: ArrayLike | Quantized,
    w_up: ArrayLike | Quantized,
    w_down: ArrayLike | Quantized,
    *,
    activation: Activation = "silu",
    residual: ArrayLike | None = None,
    transpose_w: bool = False,
    recipe: Recipe = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`(activation(x @ w_gate) * (x @ w_up)) @ w_down + residual`: `gated_matmul`, and then `matmul`.

    In bfloat16 with a named activation, its gradient is faster than that of the two calls.

    Args:
      x: `[..., D]`.
      w_gate: `[D, F]`. The weights may be `Quantized`.
      w_up: Likewise.
      w_down: `[F, D]`, or with another number of columns.
      activation: As in `matmul`.
      residual: Broadcasts to the output.
      transpose_w: The axes of all three weights are swapped.
      recipe: As in `matmul`.
      implementation: Likewise.
    """
    arguments.check_flags(transpose_w=transpose_w)
    given = {"w_gate": w_gate, "w_up": w_up, "w_down": w_down}
    weights = [
        w if isinstance(w, Quantized) else arguments.number_array(name, w) for name, w in given.items()
    ]
    for name, w in zip(given, weights, strict=True):
        if w.ndim != 2:
            raise ValueError(f"{name} must be a matrix; got shape {w.shape}")
    w_gate, w_up, w_down = weights
    if (width := w_gate.shape[0 if transpose_w else 1]) != w_down.shape[1 if transpose_w else 0]:
        raise ValueError(f"w_down must take the {width} hidden units of w_gate; got shape {w_down.shape}")
    x = arguments.number_array("x", x)
    residual = None if residual is None else arguments.number_array("residual", residual)

    is_named = isinstance(activation, str) and activation in elementwise.NAMED
    if is_named and not recipe and _is_fused(x, weights, residual, transpose_w, implementation):
        assert isinstance(activation, str)
        return _on_kernel(x, weights, residual, activation, bool(transpose_w), implementation)
    shared: PyTree = {"recipe": recipe, "implementation": implementation}
    hidden = api.gated_matmul(x, w_gate, w_up, activation=activation, transpose_w=transpose_w, **shared)
    return api.matmul(hidden, w_down, transpose_b=transpose_w, residual=residual, **shared)


def _is_fused(
    x: jax.Array,
    weights: PyTree,
    residual: jax.Array | None,
    transpose_w: bool,
    implementation: Implementation,
) -> bool:
    """Any other call, and any that is wrong, is left to the two functions."""
    arrays = [x, *weights] + ([] if residual is None else [residual])
    if any(isinstance(y, Quantized) or y.dtype != jnp.bfloat16 for y in arrays) or symbolic_obstacle(*arrays):
        return False
    gate, up, down = (w.shape[:: -1 if transpose_w else 1] for w in weights)
    if x.ndim < 2 or x.shape[-1] != gate[0] or gate != up or not all(y.size for y in arrays):
        return False
    if residual is not None and residual.shape != (*x.shape[:-1], down[1]):
        return False
    is_too_large = any(limits.obstacle(x.shape[:-2], x.shape[-2], n, k, None) for k, n in (gate, down))
    return not is_too_large and (
        implementation == "kernel" or (implementation is None and not PALLAS.unavailable())
    )


def _on_kernel(
    x: jax.Array,
    weights: PyTree,
    residual: jax.Array | None,
    activation: str,
    transpose_w: bool,
    implementation: Implementation,
) -> jax.Array:
    choose("gated_mlp", implementation, [PALLAS, XLA])
    w_gate, w_up, w_down = weights
    first, second = (
        with_two_batch_axes(operands, x.shape[:-2])
        for operands in (Operands(x, w_gate, b2=w_up), Operands(x, w_down, residual=residual))
    )
    options = Options(
        name="gated_matmul_forward",
        out_dtype=x.dtype,
        transpose_b=transpose_w,
        activation=elementwise.named(activation, gated=True),
    )
    out = _mlp(*guarded((first, second._replace(a=None)), "gated_mlp", implementation), options)  # type: ignore[arg-type]
    return out.reshape(*x.shape[:-1], out.shape[-1])


def _of_second(options: Options) -> Options:
    return dataclasses.replace(options, name="matmul_forward", activation=None)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _mlp(first: Operands, second: Operands, options: Options) -> jax.Array:
    """`second` lacks its left factor, which is the result of `first`."""
    return vjp.launch(second._replace(a=vjp.launch(first, options).out), _of_second(options)).out


_Saved = tuple[vjp.Saved, vjp.Saved, jax.Array]


def _forward(first: PyTree, second: PyTree, options: Options) -> tuple[jax.Array, _Saved]:
    hidden, of_first = vjp.forward(first, options)
    out, of_second = vjp.forward(second._replace(a=CustomVJPPrimal(hidden, False)), _of_second(options))
    return out, (of_first, of_second, second.b.value)


def _backward(options: Options, saved: _Saved, d_out: jax.Array) -> tuple[Operands, Operands]:
    of_first, of_second, w_down = saved
    (d_second,) = vjp.backward(_of_second(options), of_second, d_out)
    if isinstance(d_out, SymbolicZero) or not of_first.preactivations:
        return Operands._make(None for _ in Operands._fields), d_second
    gate, up = of_first.preactivations
    through_activation = dataclasses.replace(
        options, name="gated_mlp_backward", transpose_b=not options.transpose_b
    )
    d_gate, d_up, _ = vjp.launch(Operands(d_out, w_down, gate=gate, up=up), through_activation)
    assert d_up is not None
    return vjp.from_preactivations(options, of_first, [d_gate, d_up]), d_second


_mlp.defvjp(_forward, _backward, symbolic_zeros=True)
