"""Launches the kernel on one device's operands."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jax_cluster._ops.matmul import limits, reference
from jax_cluster._ops.matmul.config import MatmulConfig
from jax_cluster._ops.matmul.kernel import block, cost, schedule
from jax_cluster._ops.matmul.kernel.plan import Plan
from jax_cluster._ops.matmul.kernel.problem import Problem, bytes_of, padded_length
from jax_cluster._ops.matmul.kernel.quantized_operands import (
    for_streams,
    has_whole_scales_in_two_terms,
    with_whole_scales_apart,
)
from jax_cluster._ops.matmul.kernel.steps import epilogue_steps
from jax_cluster._ops.matmul.operands import AXES, FLOAT32, Operands, Options, Results, dimensions
from jax_cluster._pipeline.roles import launch
from jax_cluster._runtime import hardware
from jax_cluster._runtime.arguments import INT32_MAX
from jax_cluster._runtime.in_place import unsliced

TUNED_CONFIGS = 12


def run(operands: Operands, options: Options) -> Results:
    operands = _with_summed_group_as_depth(operands, options)
    m, n, k = dimensions(operands, options)
    shape = (*operands.batch_shape, m, n)
    if 0 in (*shape, k):
        return reference.definition(operands, options)
    if has_whole_scales_in_two_terms(operands):
        assert operands.a2 is not None and operands.b2 is not None
        first = run(Operands(operands.a, operands.b), dataclasses.replace(options, out_dtype=FLOAT32))
        return run(Operands(operands.a2, operands.b2, residual=first.out), options)
    operands = _with_batch_as_rows(with_whole_scales_apart(operands), options)
    plan = plan_for(Problem.of(operands, options), options)
    if plan.config.split_k == 1:
        results = Results(*_run(plan, operands, options))
    else:
        partial_sums = _run(plan, Operands(*operands[:4]), Options(out_dtype=FLOAT32, name=options.name))
        results = reference.epilogue(
            [_add_splits(x, plan.config.split_k) for x in partial_sums], operands, options
        )
    return jax.tree.map(lambda x: x.reshape(shape), results)


def add_to(total: jax.Array, adds: jax.Array, operands: Operands, options: Options) -> jax.Array:
    """Adds one product to a float32 `total` in place, or replaces it if the int32 `[1]` `adds` is 0.

    It takes only scalars for the epilogue, and a total that TMA can write as it is.
    """
    if options.config and options.config not in addition_candidates(operands, options):
        raise ValueError(f"config={options.config} does not fit: it is not one that can add to a total")
    problem, device = _addition(operands, options), hardware.target_device()
    plan = Plan(problem, options.config or next(filter(_is_unsplit, cost.ranked(problem, device))), device)
    a, b = for_tma(operands.a), for_tma(operands.b)
    operands = operands._replace(a=a if options.transpose_a else a[:, :, :, None], b=b)
    steps, in_place = epilogue_steps(operands, options), jax.new_ref(total[:, :, :, None])
    launch(
        lambda operands, results, adds, scratch: block.kernel(plan, steps, operands, results, scratch, adds),
        name=f"{options.name}_adding_{plan.name}",
        consumers=plan.consumers,
        blocks=plan.workers,
        cluster=schedule.cluster(plan),
        results=(),
        scratch=[block.scratch_types(plan, operands)],
        approximate_math=False,
    )(operands, [in_place], adds)
    return unsliced(jax.freeze(in_place))[:, :, :, 0]


def addition_candidates(operands: Operands, options: Options) -> list[MatmulConfig]:
    return list(filter(_is_unsplit, cost.candidates(_addition(operands, options), hardware.target_device())))


def _is_unsplit(config: MatmulConfig) -> bool:
    return config.split_k == config.cluster_k == 1


def _addition(operands: Operands, options: Options) -> Problem:
    return dataclasses.replace(Problem.of(operands, options), disjoint_tiles=True)


def plan_for(problem: Problem, options: Options) -> Plan:
    """The one place where a config is chosen."""
    device = hardware.target_device()
    for config in [options.config] if options.config else cost.ranked(problem, device):
        plan = Plan(problem, config, device)
        if plan.obstacle:
            raise ValueError(f"config={plan.config} does not fit: {plan.obstacle}")
        if not _overflows(plan):
            return plan
    # `vmap` and gradients make launches that `limits.obstacle` has not seen, after the choice of the kernel.
    raise ValueError(
        f"{options.name} has too many tiles for the kernel's 32-bit counters, with a batch of {problem.batch}, "
        f'M = {problem.m}, N = {problem.n} and K = {problem.k}; divide the call, or pass implementation="xla"'
    )


def _overflows(plan: Plan) -> bool:
    """Whether the numbers of the tiles, of the blocks or of a block's steps would wrap."""
    steps = 2 * plan.waves * plan.steps  # `opaque_zero` takes 30 bits.
    counts = plan.tiles + plan.workers, plan.workers * plan.cluster_size, steps
    return max(counts) > INT32_MAX


def tuning_candidates(operands: Operands, options: Options) -> tuple[MatmulConfig, ...]:
    """The cost model's runners-up."""
    if not all(x.size for x in jax.tree.leaves(operands)):
        return ()
    folded = jax.eval_shape(
        lambda x: _with_batch_as_rows(
            with_whole_scales_apart(_with_summed_group_as_depth(x, options)), options
        ),
        operands,
    )
    problem, device = Problem.of(folded, options), hardware.target_device()
    runners_up = cost.candidates(problem, device)[1:TUNED_CONFIGS]
    return tuple(config for config in runners_up if not _overflows(Plan(problem, config, device)))


def _with_summed_group_as_depth(operands: Operands, options: Options) -> Operands:
    if not options.sums_group:
        return operands
    a, b = (x.reshape(len(x), 1, x.shape[1] * x.shape[2], x.shape[3]) for x in operands[:2])
    return operands._replace(a=a, b=b)


def _add_splits(partial_sums: jax.Array, splits: int) -> jax.Array:
    """A chain of additions, which has a fixed order and fuses with the epilogue into one pass."""
    parts = partial_sums.reshape(len(partial_sums), -1, splits, *partial_sums.shape[2:])
    return functools.reduce(jnp.add, (parts[:, :, split] for split in range(splits)))


def _with_batch_as_rows(operands: Operands, options: Options) -> Operands:
    """Examples that share the right operand are one taller product, with fewer ragged tiles."""
    rows = dimensions(operands, options)[0]
    for axis in (1, 0):
        size = operands.batch_shape[axis]
        per_row = {
            name: x
            for name, x in operands._asdict().items()
            if x is not None and AXES[name].startswith("row") and x.shape[axis:] != (1,) * (3 - axis)
        }
        shared = [x for name, x in operands._asdict().items() if x is not None and name not in per_row]
        if (
            options.transpose_a
            or rows * size > limits.LONGEST_AXIS
            or any(x.shape[axis] > 1 for x in jax.tree.leaves(shared))
            or any((x.shape[axis], x.shape[2]) != (size, rows) for x in jax.tree.leaves(per_row))
        ):
            break
        rows *= size
        folded = jax.tree.map(lambda x: x.reshape(len(x) if axis else 1, 1, rows, *x.shape[3:]), per_row)
        operands = operands._replace(**folded)
    return operands


def approximates(options: Options) -> bool:
    """Whether the epilogue may use the GPU's approximate instructions."""
    is_tolerant = options.activation is not None and options.activation.tolerates_approximation
    return is_tolerant and options.out_dtype != FLOAT32


def for_tma(x: jax.Array) -> jax.Array:
    padding = padded_length(x.shape[-1], bytes_of(x.dtype)) - x.shape[-1]
    filler = 1 if x.dtype == jnp.float8_e8m0fnu else 0  # There 0 would become NaN.
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, padding)], constant_values=filler) if padding else x


def _run(plan: Plan, operands: Operands, options: Options) -> list[jax.Array]:
    """The kernel's results, as [batch, group * split_k, M, N]."""
    problem, config, (batch, group) = plan.problem, plan.config, operands.batch_shape
    matrices = (batch, group * config.split_k)
    by_class = (problem.m // plan.row_classes, plan.row_classes)

    scalars, has_rows = operands.for_epilogue(""), [*operands.for_epilogue("row column")]
    has_rows += [] if problem.transpose_a else ["a", "a2"]

    def prepared(name: str, x: jax.Array) -> jax.Array:
        if name in scalars:
            return x
        x = for_tma(x)
        return x.reshape(*x.shape[:2], *by_class, -1) if name in has_rows else x

    operands = for_streams(operands, problem, prepared)
    out_types = [
        jax.ShapeDtypeStruct((*matrices, *by_class, padded_length(problem.n, dtype.itemsize)), dtype)
        for dtype in problem.result_dtypes
    ]
    (results,) = launch(
        functools.partial(block.kernel, plan, epilogue_steps(operands, options)),
        name=f"{options.name}_{plan.name}",
        consumers=plan.consumers,
        blocks=plan.workers,
        cluster=schedule.cluster(plan),
        results=[out_types],
        scratch=[block.scratch_types(plan, operands)],
        approximate_math=approximates(options),
    )(operands)
    return [x.reshape(*matrices, problem.m, -1)[..., : problem.n] for x in results]
