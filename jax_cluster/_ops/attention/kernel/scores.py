"""Brings the operands of the score steps, and of dropout, to a tile of products."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_cluster._ops.attention import reference
from jax_cluster._ops.attention.kernel import fields
from jax_cluster._ops.attention.kernel.fields import Field
from jax_cluster._ops.attention.kernel.tiling import Place, Tiling
from jax_cluster._ops.attention.mods import Mod
from jax_cluster._ops.attention.operands import Operands, Options
from jax_cluster._ops.attention.score_steps import Modify, Scalar, Scores, score_steps
from jax_cluster._ops.matmul.elementwise import Constant
from jax_cluster._pipeline.streams import broadcast_index
from jax_cluster.primitives.scalar import Index
from jax_cluster.primitives.smem import Ref


class Loaded(NamedTuple):
    """One tile of each array."""

    bias: jax.Array | None
    mod_operands: Sequence[jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scoring:
    """Holds arrays outside a kernel, and refs to them inside it."""

    tiling: Tiling = dataclasses.field(metadata={"static": True})
    options: Options = dataclasses.field(metadata={"static": True})
    traced_scale: Ref | None
    bias: Field | None = None
    mod_operands: Sequence[Field] = ()
    dropout_words: Sequence[Field] = ()

    @classmethod
    def of(cls, operands: Operands, options: Options, tiling: Tiling) -> "Scoring":
        return cls(
            tiling,
            options,
            operands.scale,
            None if operands.bias is None else Field.of(operands.bias, tiling),
            Field.of_mod(options.score_mod, operands.score_operands, tiling),
            [Field.of(x, tiling) for x in operands.dropout_words],
        )

    def load(self, place: Place) -> Loaded:
        """Apart from `scores`, so that the loads can run under the product."""
        bias = None if self.bias is None else self.bias.load(place)
        return Loaded(bias, [x.load_argument(place) for x in self.mod_operands])

    def scores(self, products: jax.Array, loaded: Loaded, place: Place) -> Scores:
        """Both passes get the same bits, so the row's maximum cancels exactly, however large it is."""
        mod = self.options.score_mod
        step = None if mod is None else _step_of(mod, loaded.mod_operands)
        return Scores(
            score_steps(self.options, self._traced_scale(place.batch_index), loaded.bias, step), products
        )

    def scale(self, batch_index: Index) -> Scalar:
        scale = self.options.scale if self.traced_scale is None else self._traced_scale(batch_index)
        assert scale is not None
        return scale

    def kept(self, place: Place) -> jax.Array | None:
        """Which weights dropout keeps, if there is any."""
        dropout = self.options.dropout
        return None if dropout is None else dropout.keeps(*(x.load(place) for x in self.dropout_words))

    @staticmethod
    def dropped(weights: jax.Array, kept: jax.Array | None) -> jax.Array:
        """Without the barrier, LLVM would round first, and then take each pair apart to drop one."""
        return weights if kept is None else lax.optimization_barrier(reference.dropped(weights, kept))

    def made_up(self, x: jax.Array) -> jax.Array:
        """`x`, which is linear in the kept weights, with dropout's factor."""
        return x if self.options.dropout is None else x * self.options.dropout.factor

    def through_dropout(self, d_weights: jax.Array, kept: jax.Array | None) -> jax.Array:
        """dP, from the cotangent of the weights that reach the values."""
        return d_weights if kept is None else jnp.where(kept, self.made_up(d_weights), 0.0)

    def only_scale(self) -> "Scoring":
        return Scoring(self.tiling, self.options, self.traced_scale)

    def _traced_scale(self, batch_index: Index) -> jax.Array | None:
        if self.traced_scale is None:
            return None
        return self.traced_scale[broadcast_index(self.traced_scale, batch_index, self.tiling.batch)]


def _step_of(mod: Mod, operands: Sequence[jax.Array]) -> Modify:
    def slope(logits: jax.Array, operand: int | None) -> jax.Array | None:
        program = mod.slopes[0 if operand is None else 1 + operand]
        if program and isinstance(program.result, Constant) and program.result.value == 1:
            return None
        return fields.run(program, [logits, *operands]).astype(jnp.float32)

    return Modify(lambda logits: fields.run(mod.program, [logits, *operands]), slope, mod.ends_in_sum)
