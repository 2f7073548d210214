"""Launches the kernels on one device's operands."""

import dataclasses
import functools

import jax

from jax_cluster._ops.matmul.config import MatmulConfig
from jax_cluster._ops.matmul.kernel import block, schedule
from jax_cluster._ops.matmul.kernel.call import TUNED_CONFIGS, approximates, for_tma
from jax_cluster._ops.matmul.kernel.plan import Plan
from jax_cluster._ops.matmul.kernel.problem import Problem, padded_length
from jax_cluster._ops.matmul.kernel.quantized_operands import for_streams
from jax_cluster._ops.matmul.kernel.steps import epilogue_steps
from jax_cluster._ops.matmul.operands import FLOAT32
from jax_cluster._ops.ragged_dot import reference
from jax_cluster._ops.ragged_dot.arguments import size_obstacle
from jax_cluster._ops.ragged_dot.groups import Groups
from jax_cluster._ops.ragged_dot.kernel import contraction, rows
from jax_cluster._ops.ragged_dot.kernel.cotangents import with_float32_factor
from jax_cluster._ops.ragged_dot.kernel.plan import candidates, plan_with
from jax_cluster._ops.ragged_dot.kernel.schedule import span_table
from jax_cluster._ops.ragged_dot.operands import (
    ROW_FACTORS,
    Factors,
    Operands,
    Options,
    Results,
    result_shape,
)
from jax_cluster._pipeline.roles import Tree, launch
from jax_cluster._runtime import hardware
from jax_cluster._runtime.dispatch import refuse_after_vmap
from jax_cluster._runtime.transforms.signature import per_example


def run(x: Operands, options: Options) -> Results:
    if _is_empty(x):
        return reference.definition(x, options)
    if _has_float32_factor(x):
        return with_float32_factor(run, x, options)
    batch, matrices, m, n = result_shape(x, options)
    widths = x.factors.a.shape[3], n
    refuse_after_vmap("ragged_dot", size_obstacle(batch, x.groups.number, x.row_numbers.size, widths))
    plan = _plan(x, options)
    factors, groups = (
        _for_streams(x, options, plan),
        Groups._make(per_example(y, batch) for y in x.own_groups),
    )
    shapes = [
        jax.ShapeDtypeStruct((batch, matrices, m, 1, padded_length(n, dtype.itemsize)), dtype)
        for dtype in plan.problem.result_dtypes
    ]
    table: Tree
    scratch: Tree
    if options.transpose_a:
        form, kernel = "contraction", functools.partial(contraction.kernel, plan)
        table, scratch = (
            contraction.Tables.of(groups, x.row_numbers.size),
            contraction.Scratch.of(plan, factors),
        )
    else:
        form, kernel = "rows", functools.partial(rows.kernel, plan, epilogue_steps(factors, options))
        sources = None if x.sources is None else per_example(x.sources, batch, keep_shared=True)
        table, scratch = rows.Tables(span_table(groups, m, plan), sources), block.scratch_types(plan, factors)
    (results,) = launch(
        kernel,
        name=f"{options.name}_{form}_{plan.name}",
        consumers=plan.consumers,
        blocks=plan.workers,
        cluster=schedule.cluster(plan),
        results=[shapes],
        scratch=[scratch],
        approximate_math=approximates(options),
    )(factors, table)
    return Results(*(out[..., 0, :n] for out in results))


def tuning_candidates(x: Operands, options: Options) -> tuple[MatmulConfig, ...]:
    """The cost model's runners-up."""
    if _is_empty(x) or _has_float32_factor(x):
        return ()
    return tuple(candidates(_problem(x, options), x.groups.number, hardware.target_device())[1:TUNED_CONFIGS])


def _is_empty(x: Operands) -> bool:
    return not all(array.size for array in jax.tree.leaves(x))


def _has_float32_factor(x: Operands) -> bool:
    return FLOAT32 in (x.factors.a.dtype, x.factors.b.dtype)


def _problem(x: Operands, options: Options) -> Problem:
    # Padding for TMA makes a vector even of a bias with one column.
    biases = sum(bias is not None for bias in (x.factors.bias, x.factors.bias2))
    whole = dataclasses.replace(
        Problem.of(x.factors, options, begins_at_any_row=True), batch=x.batch, column_vectors=biases
    )
    return whole if x.sources is None else dataclasses.replace(whole, m=x.row_numbers.size, gathers=True)


def _plan(x: Operands, options: Options) -> Plan:
    whole, groups, device = _problem(x, options), x.groups.number, hardware.target_device()
    plan = plan_with(whole, groups, options.config or candidates(whole, groups, device)[0], device)
    if plan.obstacle:
        raise ValueError(f"config={options.config} does not fit: {plan.obstacle}")
    return plan


def _for_streams(x: Operands, options: Options, plan: Plan) -> Factors:
    def prepared(name: str, array: jax.Array) -> jax.Array:
        if x.factors.batch_shape[0] < x.batch:  # The streams count examples by the factors alone.
            array = per_example(array, x.batch, keep_shared=True)
        has_row_classes = name in ROW_FACTORS and not options.transpose_a
        return for_tma(array)[:, :, :, None] if has_row_classes else for_tma(array)

    return for_streams(x.factors, plan.problem, prepared)
