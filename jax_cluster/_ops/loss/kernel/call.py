"""Launches the kernel on one chunk."""

import functools

import jax
import jax.numpy as jnp

from jax_cluster._ops.loss import logits
from jax_cluster._ops.loss.kernel import tiles
from jax_cluster._ops.loss.logits import Keeps, Operands, Options, Results, Statistics
from jax_cluster._ops.matmul import operands as dense
from jax_cluster._ops.matmul.config import MatmulConfig
from jax_cluster._ops.matmul.kernel import block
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
_TILES = (192, 128), (128, 128), (128, 192)  # Columns of the vocabulary, and tokens.


class _Plan(Plan):
    """The weight is the product's left factor, so that each thread has many logits of a few tokens."""

    def _row_classes(self) -> int:
        return 1


def run(x: Operands, options: Options) -> Results:
    plan = _plan(x, options, options.config or candidates(x, options)[0])
    if plan.obstacle:
        raise ValueError(f"config={plan.config} does not fit: {plan.obstacle}")
    columns, tokens = plan.problem.m, plan.problem.n
    w = for_tma(x.w)[None, None]
    factors = dense.Operands(w[:, :, :, None] if options.transpose_w else w, for_tma(x.x)[None, None])

    def in_whole_tiles(vector: jax.Array | None, length: int) -> jax.Array | None:
        return None if vector is None else jnp.pad(vector, (0, length - len(vector)))

    length = plan.tile_columns * plan.tile_n
    inputs = tiles.Inputs(
        labels=in_whole_tiles(x.labels, length),
        shift=in_whole_tiles(x.shift, length),
        bias=in_whole_tiles(x.bias, plan.tile_rows * plan.tile_m),
        span=x.span,
    )
    blanks = [jax.lax.empty((columns, tokens), dtype) for dtype in plan.problem.result_dtypes]
    kept = [
        jax.new_ref(y.reshape(1, 1, columns, 1, tokens))
        for y in (blanks if x.kept_before is None else [x.kept_before])
    ]
    part = jax.ShapeDtypeStruct((plan.tile_rows, length), jnp.float32)
    (parts,) = launch(
        functools.partial(tiles.kernel, plan, options),
        name=f"linear_cross_entropy_{options.keeps}_{plan.name}",
        consumers=plan.consumers,
        blocks=plan.workers,
        results=[Statistics(*[part] * (3 + options.sums_logits))],
        scratch=[block.scratch_types(plan, factors)],
        approximate_math=True,
    )(factors, inputs, kept)
    statistics = jax.tree.map(lambda y: y[:tokens], logits.merged(parts, is_shifted=x.shift is not None))
    return Results(statistics, *(jax.freeze(ref).reshape(columns, tokens) for ref in kept))


def candidates(x: Operands, options: Options) -> list[MatmulConfig]:
    """The default first."""
    few_tokens = len(x.x) <= PANEL
    configs = (MatmulConfig(tile_m=height, tile_n=PANEL if few_tokens else width) for height, width in _TILES)
    return [config for config in dict.fromkeys(configs) if not _plan(x, options, config).obstacle]


def _plan(x: Operands, options: Options, config: MatmulConfig) -> Plan:
    if config != MatmulConfig(tile_m=config.tile_m, tile_n=min(config.tile_n, 3 * PANEL)):
        raise ValueError(
            f"config={config} does not fit: the loss takes only tile_m, and a tile_n up to {3 * PANEL}"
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
