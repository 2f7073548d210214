"""Launches the kernel on one chunk."""

import functools

import jax
import jax.numpy as jnp

from jax_cluster._ops.loss import logits
from jax_cluster._ops.loss.kernel import tiles
from jax_cluster._ops.loss.logits import Keeps, Operands, Options, Results, Statistics
from jax_cluster._ops.matmul import operands as dense
from jax_cluster._ops.matmul.config import MatmulConfig
from jax_cluster._ops.matmul.kernel import block, schedule
from jax_cluster._ops.matmul.kernel.call import for_tma
from jax_cluster._ops.matmul.kernel.plan import Plan
from jax_cluster._ops.matmul.kernel.problem import Problem
from jax_cluster._pipeline.registers import PANEL
from jax_cluster._pipeline.roles import launch
from jax_cluster._runtime import hardware

_KEPT_DTYPES = {
    Keeps.NOTHING: (),
    Keeps.LOGITS: (dense.FLOAT32,),
    Keeps.EXPONENTIALS: (jnp.dtype(jnp.bfloat16),),
}
_TILES = (256, 1), (256, 2), (192, 2)  # A tile's columns of the vocabulary, and the blocks that share them.


class _Plan(Plan):
    """The weight is the product's left factor, so that each thread has many logits of a few tokens."""

    def _row_classes(self) -> int:
        return 1

    @property
    def _stagings(self) -> list[tuple[int, int]]:
        """A piece of 32 columns hides wholly under a step's wgmmas. Where pieces are stored, that saves too little."""
        return super()._stagings if self.problem.result_dtypes else [(32, 2)]


def run(x: Operands, options: Options) -> Results:
    plan = _plan(x, options, options.config or candidates(x, options)[0])
    if plan.obstacle:
        raise ValueError(f"config={plan.config} does not fit: {plan.obstacle}")
    columns, tokens = plan.problem.m, plan.problem.n
    w = for_tma(x.w)[None, None]
    factors = dense.Operands(w[:, :, :, None] if options.transpose_w else w, for_tma(x.x)[None, None])

    def in_whole_tiles(vector: jax.Array | None, length: int) -> jax.Array | None:
        return None if vector is None else jnp.pad(vector, (0, length - len(vector)))

    length, parts = (
        plan.tile_columns * plan.config.cluster_n * plan.tile_n,
        plan.tile_rows * plan.config.cluster_m,
    )
    inputs = tiles.Inputs(
        labels=in_whole_tiles(x.labels, length),
        shift=in_whole_tiles(x.shift, length),
        bias=in_whole_tiles(x.bias, parts * plan.tile_m),
        span=x.span,
    )
    blanks = [jax.lax.empty((columns, tokens), dtype) for dtype in plan.problem.result_dtypes]
    kept = [
        jax.new_ref(y.reshape(1, 1, columns, 1, tokens))
        for y in (blanks if x.kept_before is None else [x.kept_before])
    ]
    part = jax.ShapeDtypeStruct((parts, length), jnp.float32)
    (by_part,) = launch(
        functools.partial(tiles.kernel, plan, options),
        name=f"linear_cross_entropy_{options.keeps}_{plan.name}",
        consumers=plan.consumers,
        blocks=plan.workers,
        cluster=schedule.cluster(plan),
        results=[Statistics._make([part, part, part, part if options.sums_logits else None])],
        scratch=[block.scratch_types(plan, factors)],
        approximate_math=True,
    )(factors, inputs, kept)
    statistics = jax.tree.map(lambda y: y[:tokens], logits.merged(by_part, is_shifted=x.shift is not None))
    return Results(statistics, *(jax.freeze(ref).reshape(columns, tokens) for ref in kept))


def candidates(x: Operands, options: Options) -> list[MatmulConfig]:
    """The default first."""
    if len(x.x) <= PANEL:  # One consumer has fewer registers to spare, and memory is the bound anyway.
        return [MatmulConfig(tile_m=height, tile_n=PANEL) for height in (128, 192)]
    return [MatmulConfig(tile_m=height, tile_n=2 * PANEL, cluster_n=sharers) for height, sharers in _TILES]


def _plan(x: Operands, options: Options, config: MatmulConfig) -> Plan:
    if config.tile_n > 2 * PANEL or config.cluster_k * config.split_k > 1:
        raise ValueError(
            f"config={config} does not fit: the loss takes a tile_n up to {2 * PANEL}, and all of K at once"
        )
    problem = Problem(
        m=x.w.shape[0 if options.transpose_w else 1],
        n=len(x.x),
        k=x.x.shape[1],
        transpose_a=not options.transpose_w,
        transpose_b=True,
        result_dtypes=_KEPT_DTYPES[options.keeps],
        disjoint_tiles=True,
    )
    return _Plan(problem, config, hardware.target_device())
