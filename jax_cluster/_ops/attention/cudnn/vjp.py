"""Joins the passes into one function. Its gradient runs on cuDNN, and its other derivatives by the definition.

`Launch` gives them `vmap` and sharding, since JAX's own rules for cuDNN refuse most axes and shardings.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jax_cluster._ops.attention import reference
from jax_cluster._ops.attention.cudnn import limits, passes
from jax_cluster._ops.attention.cudnn.passes import BackwardOperands, Gradients, Results
from jax_cluster._ops.attention.operands import Operands, Options
from jax_cluster._ops.attention.vjp import OPERAND_AXES, attention_on_xla, name_for_checkpoints
from jax_cluster._runtime.dispatch import CUDNN, XLA, AttentionImplementation, choose
from jax_cluster._runtime.guard import guarded
from jax_cluster._runtime.launch import Launch
from jax_cluster._runtime.transforms.linear import linear_map
from jax_cluster._runtime.transforms.sharding import sharded_like, varying_alike
from jax_cluster._runtime.transforms.signature import per_example

_RESULT_AXES = {"output": "batch query head value_dim", "residual": "batch head query"}
_COTANGENT_AXES = {f"d_{name}": axes for name, axes in _RESULT_AXES.items()}
_Pair = tuple[jax.Array, jax.Array]
_Arrays = Sequence[jax.Array]
_Names = tuple[str, ...]  # Of the operands that have tangents.


def attention(operands: Operands, options: Options, implementation: AttentionImplementation) -> _Pair:
    return _attention(varying_alike(operands), options, implementation)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _attention(operands: Operands, options: Options, implementation: AttentionImplementation) -> _Pair:
    operands = guarded(operands, "dot_product_attention", implementation)
    return name_for_checkpoints(*_forward_launch(implementation)(operands, options))


@functools.partial(_attention.defjvp, symbolic_zeros=True)
def _attention_jvp(
    options: Options,
    implementation: AttentionImplementation,
    primals: tuple[Operands],
    tangents: tuple[Operands],
) -> tuple[_Pair, _Pair]:
    results = name_for_checkpoints(*_attention(primals[0], options, implementation))
    varied = {name: x for name, x in tangents[0].given().items() if not isinstance(x, SymbolicZero)}
    names, (leaves, tree) = tuple(varied), jax.tree.flatten((*results, primals[0]))

    def push_forward(fixed: _Arrays, tangents: _Arrays) -> _Arrays:
        function, inputs = _definition_in(names, jax.tree.unflatten(tree, fixed)[2], options)
        return jax.jvp(function, inputs, tuple(tangents))[1]

    def pull_back(fixed: _Arrays, cotangents: _Arrays) -> _Arrays:
        (output, residual, operands), (d_output, d_residual) = jax.tree.unflatten(tree, fixed), cotangents
        d_output = jnp.zeros_like(output) if d_output is None else d_output
        x = BackwardOperands(operands, output, residual, d_output, d_residual)
        return _gradients(x, names, options, implementation)

    d_output, d_residual = linear_map(push_forward, pull_back, leaves, list(varied.values()), results=2)
    return results, (d_output, d_residual)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def _gradients(
    x: BackwardOperands, names: _Names, options: Options, implementation: AttentionImplementation
) -> _Arrays:
    if cause := limits.backward_obstacle(x.primal):  # Warns or raises.
        choose("dot_product_attention's gradient", implementation, [CUDNN.unless(lambda: cause), XLA])
    # cuDNN writes the bias's gradient in the queries' dtype, even where XLA has a float32 array for it.
    bias = x.primal.bias if "bias" in names else None
    if cause or (bias is not None and bias.dtype != x.primal.query.dtype):
        return _gradients_on_xla(x, names, options)
    parts = _backward_launch(implementation, "bias" in names)(x, options)
    if parts.sinks is not None:
        parts = parts._replace(sinks=parts.sinks.sum(axis=0, keepdims=True))
    return tuple(sharded_like(getattr(parts, name), getattr(x.primal, name)) for name in names)


@_gradients.defjvp
def _gradients_jvp(
    names: _Names,
    options: Options,
    implementation: AttentionImplementation,
    primals: tuple[BackwardOperands],
    tangents: tuple[BackwardOperands],
) -> tuple[_Arrays, _Arrays]:
    return jax.jvp(lambda x: _gradients_on_xla(x, names, options), primals, tangents)


def _gradients_on_xla(x: BackwardOperands, names: _Names, options: Options) -> _Arrays:
    function, inputs = _definition_in(names, x.primal, options)
    d_residual = jnp.zeros_like(x.residual) if x.d_residual is None else x.d_residual
    return jax.vjp(function, *inputs)[1]((x.d_output, d_residual))


def _definition_in(
    names: _Names, x: Operands, options: Options
) -> tuple[Callable[..., _Pair], tuple[jax.Array, ...]]:
    """The definition as a function of the named operands, and their values."""

    def function(*inputs: jax.Array) -> _Pair:
        return attention_on_xla(x._replace(**dict(zip(names, inputs, strict=True))), options)

    return function, tuple(getattr(x, name) for name in names)


def _forward_definition(x: Operands, options: Options) -> Results:
    return Results(*reference.attention(x, options))


def _backward_definition(x: BackwardOperands, options: Options, wants_bias: bool) -> Gradients:
    p = x.primal
    sinks = None if p.sinks is None else per_example(p.sinks, len(x.output))
    _, pull_back = jax.vjp(
        lambda inputs: reference.attention(p._replace(**inputs._asdict()), options),
        Gradients(p.query, p.key, p.value, p.bias, sinks),
    )
    (parts,) = pull_back((x.d_output, jnp.zeros_like(x.residual) if x.d_residual is None else x.d_residual))
    return parts if wants_bias else parts._replace(bias=None)


# `vmap` may enlarge the batch after the back end is chosen.
def _cudnn_forward(x: Operands, options: Options) -> Results:
    return (_forward_definition if limits.exceeds_grid(x) else passes.forward)(x, options)


def _cudnn_backward(x: BackwardOperands, options: Options, wants_bias: bool) -> Gradients:
    return (_backward_definition if limits.exceeds_grid(x.primal) else passes.backward)(
        x, options, wants_bias
    )


# `jax.export` refuses cuDNN's calls unless it is told to allow them, so only a call that asks for cuDNN has them.
@functools.cache
def _forward_launch(implementation: AttentionImplementation) -> Launch:
    return Launch(
        kernel=_cudnn_forward,
        definition=_forward_definition,
        operand_axes=OPERAND_AXES,
        result_axes=_RESULT_AXES,
        per_example=("query",),
        exports_kernel=implementation == "cudnn",
    )


@functools.cache
def _backward_launch(implementation: AttentionImplementation, wants_bias: bool) -> Launch:
    return Launch(
        kernel=functools.partial(_cudnn_backward, wants_bias=wants_bias),
        definition=functools.partial(_backward_definition, wants_bias=wants_bias),
        operand_axes={"primal": OPERAND_AXES, **_RESULT_AXES, **_COTANGENT_AXES},
        result_axes=OPERAND_AXES,
        per_example=("query", "key", "value", *BackwardOperands._fields[1:], *["bias"] * wants_bias),
        exports_kernel=implementation == "cudnn",
    )
