"""Joins the forward and backward kernels into one differentiable function."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from jax_cluster._launch import Launch
from jax_cluster._ops.attention import backward, forward, reference
from jax_cluster._ops.attention.operands import Operands, Options

CHECKPOINT_NAMES = ("jax_cluster.attention_output", "jax_cluster.attention_residual")


class _Results(NamedTuple):
    output: Any
    residual: Any


class _BackwardOperands(NamedTuple):
    primal: Operands
    output: Any
    residual: Any
    d_output: Any
    d_residual: Any


class _Gradients(NamedTuple):
    query: Any
    key: Any
    value: Any
    bias: Any
    scale: Any
    sinks: Any


def name_for_checkpoints(output: jax.Array, residual: jax.Array) -> tuple[jax.Array, jax.Array]:
    return checkpoint_name(output, CHECKPOINT_NAMES[0]), checkpoint_name(residual, CHECKPOINT_NAMES[1])


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def attention(operands: Operands, options: Options) -> tuple[jax.Array, jax.Array]:
    return name_for_checkpoints(*_FORWARD(operands, options))


def _forward_rule(primals: Operands, options: Options) -> tuple[tuple[jax.Array, jax.Array], Any]:
    operands = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
    results = name_for_checkpoints(*_FORWARD(operands, options))
    wants_bias = primals.bias is not None and primals.bias.perturbed
    return results, (
        operands,
        results,
        () if wants_bias else None,
    )  # A flag must live in the tree's structure.


def _backward_rule(options: Options, saved: Any, cotangents: tuple[Any, Any]) -> tuple[Operands]:
    operands, (output, residual), wants_bias = saved
    d_output, d_residual = (None if isinstance(x, SymbolicZero) else x for x in cotangents)
    d_output = jnp.zeros_like(output) if d_output is None else d_output
    launch = _BACKWARD if wants_bias is None else _BACKWARD_WITH_BIAS
    gradients = launch(_BackwardOperands(operands, output, residual, d_output, d_residual), options)
    scale, sinks = (
        None if x is None else x.sum(axis=0, keepdims=True) for x in (gradients.scale, gradients.sinks)
    )
    return (Operands(**gradients._replace(scale=scale, sinks=sinks)._asdict()),)


attention.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)


def _backward_kernel(x: _BackwardOperands, options: Options, wants_bias: bool) -> _Gradients:
    return _Gradients(*backward.backward(*x, options, wants_bias))


def _backward_definition(x: _BackwardOperands, options: Options, wants_bias: bool) -> _Gradients:
    def per_example(a: jax.Array | None) -> jax.Array | None:
        return None if a is None else jnp.repeat(a, len(x.output) // len(a), axis=0)

    p = x.primal
    inputs = _Gradients(p.query, p.key, p.value, p.bias, per_example(p.scale), per_example(p.sinks))
    _, pull_back = jax.vjp(lambda y: reference.attention(p._replace(**y._asdict()), options), inputs)
    (gradients,) = pull_back(
        (x.d_output, jnp.zeros_like(x.residual) if x.d_residual is None else x.d_residual)
    )
    return gradients if wants_bias else gradients._replace(bias=None)


_AXES = Operands(
    query="batch query head dim",
    key="batch key head dim",
    value="batch key head value_dim",
    bias="batch head query key",
    mask="batch head query key",
    scale="batch",
    query_lengths="batch",
    key_lengths="batch",
    band="batch ends",
    query_segments="batch query",
    key_segments="batch key",
    sinks="batch head",
)
_RESULT_AXES = _Results(output="batch query head value_dim", residual="batch head query")

_FORWARD = Launch(
    kernel=lambda operands, options: _Results(*forward.forward(operands, options)),
    definition=lambda operands, options: _Results(*reference.attention(operands, options)),
    operand_axes=_AXES,
    result_axes=_RESULT_AXES,
    per_example=("query",),
)
_BACKWARD, _BACKWARD_WITH_BIAS = (
    Launch(
        kernel=functools.partial(_backward_kernel, wants_bias=wants_bias),
        definition=functools.partial(_backward_definition, wants_bias=wants_bias),
        operand_axes=_BackwardOperands(_AXES, *_RESULT_AXES, *_RESULT_AXES),
        result_axes=_Gradients(*(getattr(_AXES, name) for name in _Gradients._fields)),
        per_example=("query", "key", "value", *_BackwardOperands._fields[1:], *["bias"] * wants_bias),
    )
    for wants_bias in (False, True)
)
