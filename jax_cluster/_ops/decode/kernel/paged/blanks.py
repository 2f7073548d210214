"""The tokens before a packed batch's first sequence and after its last. They are in no work item, and see no key."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_cluster._ops.attention.kernel.softmax import Softmax
from jax_cluster._ops.attention.statistics import Statistics
from jax_cluster._ops.decode.kernel.paged.results import Output, Tile
from jax_cluster._ops.decode.kernel.paged.sequences import Sequences
from jax_cluster._ops.decode.operands import Operands
from jax_cluster._pipeline.registers import PANEL, zeros
from jax_cluster._pipeline.roles import BLOCK
from jax_cluster.primitives.scalar import unsigned_divmod
from jax_cluster.primitives.smem import Ref


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Blanks:
    sequences: Ref  # Stacked.
    examples: int = dataclasses.field(metadata={"static": True})
    tokens: int = dataclasses.field(metadata={"static": True})  # Of one example.
    softmax: Softmax = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, x: Operands, sequences: Sequences, softmax: Softmax) -> "Blanks | None":
        examples, tokens = x.query.shape[:2]
        return None if x.query_starts is None else cls(sequences.stacked(), examples, tokens, softmax)

    def store(self, output: Output) -> None:
        """A kernel's blocks share the work."""
        rows, each = output.plan.rows, output.sequences // self.examples
        head_tiles, panels = output.heads // rows.heads, pl.cdiv(output.values.shape[1], PANEL)

        @pl.loop(0, 2 * self.examples)
        def _(gap: jax.Array) -> None:
            example, side = unsigned_divmod(gap, 2)
            nearest = Sequences.read(self.sequences, example * each + side * (each - 1))
            start = jnp.where(side == 0, example * self.tokens, nearest.start + nearest.tokens)
            stop = jnp.where(side == 0, nearest.start, (example + 1) * self.tokens)
            token_tiles, _ = unsigned_divmod(stop - start + rows.block_tokens - 1, rows.block_tokens)

            @pl.loop(lax.axis_index(BLOCK), token_tiles * head_tiles * panels, step=lax.axis_size(BLOCK))
            def store_panel(number: jax.Array) -> None:
                rest, panel = unsigned_divmod(number, panels)
                token_tile, head_tile = unsigned_divmod(rest, head_tiles)
                token, lowest = start + token_tile * rows.block_tokens, self.softmax.lowest_max()
                tile = Tile(
                    sequence=example * each,
                    head=head_tile * rows.heads,
                    token=token,
                    tokens=jnp.minimum(stop - token, rows.block_tokens),
                )
                output.store(tile, 0, panel * PANEL, zeros(PANEL), Statistics(lowest, lowest * 0.0))
