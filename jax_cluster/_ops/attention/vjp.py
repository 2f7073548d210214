"""Joins the forward and backward kernels into one differentiable function."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero, custom_vjp_primal_tree_values

from jax_cluster._ops.attention import gradients, reference
from jax_cluster._ops.attention.config import AttentionConfig
from jax_cluster._ops.attention.gradients import BackwardOperands, KeySums, RowOperands, Wanted
from jax_cluster._ops.attention.operands import Operands, Options, tuning_keys
from jax_cluster._ops.attention.score_steps import score_form
from jax_cluster._ops.attention.statistics import Statistics
from jax_cluster._runtime.arguments import symbolic_obstacle
from jax_cluster._runtime.launch import Launch
from jax_cluster._runtime.transforms.sharding import sharded_like
from jax_cluster._runtime.transforms.signature import AxesTable
from jax_cluster._runtime.tuning.tunable import Tunable

CHECKPOINT_NAMES = ("jax_cluster.attention_output", "jax_cluster.attention_residual")

Cotangents = tuple[jax.Array | SymbolicZero, jax.Array | SymbolicZero]


class Results(NamedTuple):
    output: jax.Array
    residual: jax.Array
    statistics: Statistics


class Saved(NamedTuple):
    """What a forward rule keeps."""

    operands: Operands
    output: jax.Array
    statistics: Statistics
    wanted: Wanted


def name_for_checkpoints[Rest](output: jax.Array, residuals: Rest) -> tuple[jax.Array, Rest]:
    return checkpoint_name(output, CHECKPOINT_NAMES[0]), checkpoint_name(residuals, CHECKPOINT_NAMES[1])


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def attention(operands: Operands, options: Options) -> tuple[jax.Array, jax.Array]:
    return name_for_checkpoints(*FORWARD(operands, options)[:2])


def attention_on_xla(operands: Operands, options: Options) -> tuple[jax.Array, jax.Array]:
    return name_for_checkpoints(*FORWARD.on_xla(operands, options)[:2])


def _forward_rule(primals: Operands, options: Options) -> tuple[tuple[jax.Array, jax.Array], Saved]:
    return save(primals, FORWARD(custom_vjp_primal_tree_values(primals), options))


def save(primals: Operands, results: Results) -> tuple[tuple[jax.Array, jax.Array], Saved]:
    """What a forward rule returns."""
    output, (residual, statistics) = name_for_checkpoints(results.output, results[1:])
    is_wanted = lambda x: isinstance(x, CustomVJPPrimal) and x.perturbed
    keys = {
        i: x.value.shape[3] for i, x in enumerate(primals.score_operands) if is_wanted(x) and _is_float(x)
    }
    by_keys, by_rows = tuple(i for i in keys if keys[i] != 1), tuple(i for i in keys if keys[i] == 1)
    wanted = Wanted(is_wanted(primals.bias), is_wanted(primals.scale), by_keys, by_rows)
    return (output, residual), Saved(custom_vjp_primal_tree_values(primals), output, statistics, wanted)


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.value.dtype, jnp.floating)


def restore(saved: Saved, cotangents: Cotangents) -> BackwardOperands:
    d_output, d_residual = (None if isinstance(x, SymbolicZero) else x for x in cotangents)
    d_output = jnp.zeros_like(saved.output) if d_output is None else d_output
    return BackwardOperands(saved.operands, saved.output, saved.statistics, d_output, d_residual)


def wanted_of_keys(saved: Saved) -> Wanted:
    """A bias that is the same for all keys has its gradient from the rows alone."""
    bias = saved.operands.bias
    return dataclasses.replace(
        saved.wanted, bias=saved.wanted.bias and bias is not None and bias.shape[3] != 1
    )


def key_sums(x: BackwardOperands, options: Options, wanted: Wanted) -> KeySums:
    return _backward_launch(wanted)(x, options)


def all_gradients(x: BackwardOperands, sums: KeySums, options: Options, wanted: Wanted) -> Operands:
    """From the sums over all of the keys."""
    row_bias = x.primal.bias if wanted.bias and sums.bias is None else None
    by_keys, by_rows = wanted.by_keys, wanted.by_rows
    row_operands = tuple(x.primal.score_operands[i] for i in by_rows)
    rows = RowOperands(
        x.statistics, sums.delta, x.d_residual, sums.scale_sums, x.primal.sinks, row_bias, row_operands
    )
    of_rows = _ROW_GRADIENTS.on_xla(rows, score_form(x.primal, options).unit)
    d_bias = sums.bias if row_bias is None else of_rows.bias
    found = dict(zip(by_keys + by_rows, sums.score_operands + of_rows.score_operands, strict=True))
    return jax.tree.map(lambda _: None, x.primal)._replace(
        query=sums.query,
        key=sums.key,
        value=sums.value,
        bias=d_bias,
        scale=of_rows.scale,
        sinks=of_rows.sinks,
        score_operands=tuple(map(found.get, range(len(x.primal.score_operands)))),
    )


def _backward_rule(options: Options, saved: Saved, cotangents: Cotangents) -> tuple[Operands]:
    x = restore(saved, cotangents)
    sums = key_sums(x, options, wanted_of_keys(saved))
    return (sharded_like(all_gradients(x, sums, options, saved.wanted), x.primal),)


attention.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)


def obstacle(operands: Operands, options: Options) -> str | None:
    """Why the kernels cannot take this call, if they cannot."""
    from jax_cluster._ops.attention.kernel import plan

    return symbolic_obstacle(operands.query, operands.value) or plan.obstacle(operands, options)


def _tuning_candidates(operands: Operands, options: Options) -> list[AttentionConfig]:
    from jax_cluster._ops.attention.kernel import tuning

    return tuning.candidates(operands, options)


def _without_statistics(results: Results) -> tuple[jax.Array, jax.Array]:
    """How far `row_max` lags behind the maximum depends on the tiles."""
    return results.output, results.residual


def _forward_kernel(operands: Operands, options: Options) -> Results:
    from jax_cluster._ops.attention.kernel import chunks, forward

    # A remembered config has not been through the interface's checks.
    if cause := obstacle(operands, options):
        raise ValueError(cause)
    output, statistics = chunks.in_chunks(lambda x: forward.forward(x, options), operands, operands)
    residual = statistics.residual(score_form(operands, options).unit, reference.sinks_of(operands))
    return Results(output, residual, statistics)


def _forward_definition(operands: Operands, options: Options) -> Results:
    output, statistics = reference.over_keys(operands, options)
    return Results(*reference.with_sinks(output, statistics, operands, options), statistics)


def _backward_kernel(x: BackwardOperands, options: Options, wanted: Wanted) -> KeySums:
    from jax_cluster._ops.attention.kernel import backward, chunks

    return chunks.in_chunks(lambda part: backward.backward(part, options, wanted), x, x.primal)


OPERAND_AXES = {
    "query": "batch query head dim",
    "key": "batch key head dim",
    "value": "batch key head value_dim",
    "bias": "batch head query key",
    "mask": "batch head query key",
    "scale": "batch",
    "query_lengths": "batch",
    "key_lengths": "batch",
    "band": "batch ends",
    "query_segments": "batch query",
    "key_segments": "batch key",
    "sinks": "batch head",
    **dict.fromkeys(["score_operands", "mask_operands", "dropout_words"], "batch head query key"),
    "blocks": "batch head query_block key_block",
}
_OUTPUT, _ROWS = "batch query head value_dim", "batch head query"
_RESULT_AXES: dict[str, str | AxesTable] = {
    "output": _OUTPUT,
    "residual": _ROWS,
    "statistics": dict.fromkeys(Statistics._fields, _ROWS),
}
_BACKWARD_AXES: AxesTable = {
    **OPERAND_AXES,
    **_RESULT_AXES,
    "primal": OPERAND_AXES,
    "d_output": _OUTPUT,
    "d_residual": _ROWS,
    "delta": _ROWS,
    "scale_sums": "batch head sums query",
}

FORWARD = Launch(
    kernel=_forward_kernel,
    definition=_forward_definition,
    operand_axes=OPERAND_AXES,
    result_axes=_RESULT_AXES,
    per_example=("query",),
    tunable=Tunable("attention", AttentionConfig, _tuning_candidates, tuning_keys, _without_statistics),
)
_ROW_GRADIENTS = Launch(  # It runs only on XLA, and is a launch for the sake of its sharding.
    kernel=gradients.row_gradients,
    definition=gradients.row_gradients,
    operand_axes=_BACKWARD_AXES,
    result_axes=OPERAND_AXES,
)


@functools.cache
def _backward_launch(wanted: Wanted) -> Launch:
    per_example = ("query", "key", "value", "output", *Statistics._fields, "d_output", "d_residual")
    return Launch(
        kernel=functools.partial(_backward_kernel, wanted=wanted),
        definition=functools.partial(gradients.key_sums, wanted=wanted),
        operand_axes=_BACKWARD_AXES,
        result_axes=_BACKWARD_AXES,
        per_example=(
            *per_example,
            *["bias"] * wanted.bias,
            *["score_operands"] * bool(wanted.by_keys or wanted.by_rows),
        ),
    )
