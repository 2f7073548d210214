"""From a tile's products to its scores."""

import dataclasses
from collections.abc import Callable

import jax

from jax_cluster._cache import pools
from jax_cluster._ops.attention.kernel.softmax import Softmax
from jax_cluster._ops.attention.operands import Options as ScoreOptions
from jax_cluster._ops.attention.score_steps import Scores, form_of_steps, score_steps
from jax_cluster._ops.decode.operands import Operands, Options
from jax_cluster._pipeline.streams import broadcast_index
from jax_cluster._runtime.transforms.signature import per_example
from jax_cluster.primitives.scalar import Index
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
    traced_scale: HeadFactors | None

    @classmethod
    def of(cls, x: Operands, options: Options, sequences: int) -> "Scoring":
        default, traced = x.query.shape[3] ** -0.5, None
        if x.scale is not None or x.k_scale is not None:
            traced = HeadFactors.of(x, sequences, x.k_scale, default if x.scale is None else x.scale)
        return cls(
            ScoreOptions(scale=None if traced else default, band=None, soft_cap=options.soft_cap), traced
        )

    @property
    def softmax(self) -> Softmax:
        return Softmax(form_of_steps(self.options, self.traced_scale is not None, False))

    def steps(self, sequence: Index, head: Index) -> Callable[[jax.Array], jax.Array]:
        scale = None if self.traced_scale is None else self.traced_scale.at(sequence, head)
        return lambda products: Scores(score_steps(self.options, scale, None), products).array
