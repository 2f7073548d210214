"""From a tile's products to its scores."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jax_cluster._cache import pools
from jax_cluster._ops.attention.kernel import fields
from jax_cluster._ops.attention.kernel.softmax import Softmax
from jax_cluster._ops.attention.kernel.tile_rules import hidden_unless
from jax_cluster._ops.attention.operands import Options as ScoreOptions
from jax_cluster._ops.attention.score_steps import Modify, Scores, form_of_steps, score_steps
from jax_cluster._ops.decode.kernel.paged.fields import Field, RowIndices
from jax_cluster._ops.decode.kernel.paged.plan import Plan
from jax_cluster._ops.decode.kernel.paged.rows import QueryRows
from jax_cluster._ops.decode.kernel.paged.schedule import Work
from jax_cluster._ops.decode.operands import Operands, Options
from jax_cluster._pipeline.streams import broadcast_index
from jax_cluster._runtime.transforms.signature import per_example
from jax_cluster.primitives.scalar import Index, unsigned_divmod
from jax_cluster.primitives.smem import Ref


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HeadFactors:
    """A number for each sequence and query head, of which equal runs share one."""

    values: Ref
    sequences: int = dataclasses.field(metadata={"static": True})
    heads: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls, x: Operands, sequences: int, cache_scale: jax.Array | None, factor: jax.Array | float
    ) -> "HeadFactors":
        """The product of one of the cache's scales and a `factor`, which may have one number for each example."""
        each = lambda y: None if y is None else per_example(y, len(x.query), keep_shared=True)
        factor = (
            factor
            if isinstance(factor, float)
            else per_example(factor, len(x.query), keep_shared=True)[:, None, None, None]
        )
        product = pools.head_scales(x.k, each(x.layer), each(cache_scale)) * factor
        assert not isinstance(product, float)
        return cls(product[:, :, 0, 0], sequences, x.query.shape[2])

    def at(self, sequence: Index, head: Index) -> jax.Array:
        values = self.values
        return values[
            broadcast_index(values, sequence, self.sequences), broadcast_index(values, head, self.heads, 1)
        ]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scoring:
    options: ScoreOptions = dataclasses.field(metadata={"static": True})
    rows: QueryRows = dataclasses.field(metadata={"static": True})
    example: tuple[int, int] = dataclasses.field(metadata={"static": True})  # Its sequences and its tokens.
    traced_scale: HeadFactors | None
    score_operands: Sequence[Field]
    mask_operands: Sequence[Field]

    @classmethod
    def of(cls, x: Operands, options: Options, plan: Plan, sequences: int) -> "Scoring":
        default, traced = x.query.shape[3] ** -0.5, None
        if x.scale is not None or x.k_scale is not None:
            traced = HeadFactors.of(x, sequences, x.k_scale, default if x.scale is None else x.scale)
        steps = ScoreOptions(
            scale=None if traced else default,
            band=None,
            soft_cap=options.soft_cap,
            score_mod=options.score_mod,
            mask_mod=options.mask_mod,
        )
        operands = (
            [Field.of(y, x, plan.key_tile) for y in ys or ()] for ys in (x.score_operands, x.mask_operands)
        )
        return cls(steps, plan.rows, (sequences // len(x.query), x.query.shape[1]), traced, *operands)

    @property
    def softmax(self) -> Softmax:
        return Softmax(form_of_steps(self.options, self.traced_scale is not None, False))

    def steps(self, work: Work, block: Index, tile: Index) -> Callable[[jax.Array], jax.Array]:
        """For a block of rows and a tile of keys. A `mask_mod` is the last, since it may hide a key in any tile."""
        scale = None if self.traced_scale is None else self.traced_scale.at(work.sequence, work.head)
        score_mod, mask_mod = self.options.score_mod, self.options.mask_mod
        load = lambda operands: [x.load(self._row_indices(work, block), tile) for x in operands]
        loaded = load(self.score_operands)
        modify = None if score_mod is None else Modify(lambda x: fields.run(score_mod.program, [x, *loaded]))
        rules = [] if mask_mod is None else [fields.run(mask_mod.program, load(self.mask_operands))]

        def scores_of(products: jax.Array) -> jax.Array:
            scores = Scores(score_steps(self.options, scale, None, modify), products).array
            return hidden_unless(rules, scores) if rules else scores

        return scores_of

    def _row_indices(self, work: Work, block: Index) -> RowIndices:
        """Rows that are left over stand for others."""
        (sequences, tokens), (token, head) = self.example, self.rows.in_registers(block)
        example, sequence = unsigned_divmod(work.sequence, sequences)
        token = jnp.minimum(token + (work.read().token - example * tokens), tokens - 1)
        return RowIndices(example, sequence, jnp.minimum(head, self.rows.heads - 1) + work.head, token)
