"""How a block of rows leaves the registers: as output, or as a partial result for the merge kernel.

The rows after a sequence's last token are another's, so each row is stored by itself, or not at all.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_cluster._cache import pools
from jax_cluster._ops.attention.statistics import Statistics
from jax_cluster._ops.decode.kernel.paged.plan import Plan
from jax_cluster._ops.decode.kernel.paged.schedule import Item, Work
from jax_cluster._ops.decode.kernel.paged.scores import HeadFactors
from jax_cluster._ops.decode.operands import Operands, Options, output_shape
from jax_cluster._ops.decode.packed import residual_without_keys
from jax_cluster._pipeline.registers import PER_ROW, ROWS, STRIP, across, read, row_numbers, write
from jax_cluster._pipeline.streams import broadcast_index
from jax_cluster._runtime.in_place import unsliced
from jax_cluster.primitives import ptx
from jax_cluster.primitives.scalar import Index
from jax_cluster.primitives.smem import Ref


class Partials(NamedTuple):
    """The rows of the first work items, one item after another. The sums are not normalised."""

    sums: Ref  # [row, column]
    statistics: Statistics  # [row]

    @classmethod
    def types(cls, plan: Plan, items: int) -> "Partials":
        count = items * plan.rows.count
        per_row: Ref = jax.ShapeDtypeStruct((count,), jnp.float32)
        return cls(jax.ShapeDtypeStruct((count, plan.value_width), jnp.float32), Statistics(per_row, per_row))


class Tile(NamedTuple):
    """Which rows of the output some rows in registers are: see `Item`."""

    sequence: jax.Array
    head: jax.Array
    token: jax.Array
    tokens: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Output:
    plan: Plan = dataclasses.field(metadata={"static": True})
    heads: int = dataclasses.field(metadata={"static": True})
    sequences: int = dataclasses.field(metadata={"static": True})
    unit: float = dataclasses.field(metadata={"static": True})  # Of the scores.
    values: Ref  # [token and head, column]
    residual: Ref  # [token and head]
    factor: HeadFactors | None
    sinks: Ref | None  # [example, tile of heads, row]

    @classmethod
    def of(cls, x: Operands, options: Options, plan: Plan, sequences: int, unit: float) -> "Output":
        shape = output_shape(x, options)
        values, residual = lax.empty(shape, options.out_dtype), lax.empty(shape[:3], jnp.float32)
        if x.query_lengths is not None:  # Some rows may be in no work item.
            values, residual = jnp.zeros_like(values), residual_without_keys(x)
        scale, factor, sinks = x.k_scale if plan.is_latent else x.v_scale, None, None
        if scale is not None or x.out_scale is not None:
            factor = HeadFactors.of(x, sequences, scale, 1.0 if x.out_scale is None else 1 / x.out_scale)
        if x.sinks is not None:
            by_tile = x.sinks.astype(jnp.float32).reshape(len(x.sinks), -1, plan.rows.heads)
            sinks = by_tile[..., plan.rows.in_block()[1]]
        values_ref, residual_ref = (jax.new_ref(lax.collapse(y, 0, 3)) for y in (values, residual))
        return cls(plan, shape[2], sequences, unit, values_ref, residual_ref, factor, sinks)

    def arrays(self) -> tuple[jax.Array, jax.Array]:
        """Outside the kernels, once they have run."""
        return unsliced((jax.freeze(self.values), jax.freeze(self.residual)))

    def store(
        self, item: Item | Tile, block: Index, column: Index, sums: jax.Array, statistics: Statistics
    ) -> None:
        """Of some columns of a block of rows, from `column` on. The first also stores the residual."""
        token, head = self.plan.rows.in_registers(block)
        rows = jnp.where(token < item.tokens, (item.token + token) * self.heads + (item.head + head), -1)
        sinks = None
        if self.sinks is not None:
            example = broadcast_index(self.sinks, item.sequence, self.sequences)
            tile = broadcast_index(self.sinks, item.head, self.heads, axis=1)
            sinks = read(self.sinks.at[example, tile], PER_ROW)
        factor = statistics.normaliser(self.unit, sinks)
        if self.factor is not None:
            factor *= self.factor.at(item.sequence, item.head)
        # Without, another row's NaN would be in the sums.
        has_keys = across(statistics.row_sum, sums.shape[1]) != 0
        values = jnp.where(has_keys, sums * across(factor, sums.shape[1]), 0.0)
        if self.values.dtype == jnp.float8_e4m3fn:
            values = pools.saturated(values, self.values.dtype)
        ptx.store_rows(self.values, across(rows, STRIP), column, values.astype(self.values.dtype))

        @pl.when(column == 0)
        def _() -> None:
            ptx.store_entries(
                self.residual,
                *(across(y, STRIP) for y in (rows, statistics.residual(self.unit, sinks, in_kernel=True))),
            )


def finish(
    output: Output,
    partials: Partials | None,
    work: Work,
    block: Index,
    column: int,
    sums: jax.Array,
    statistics: Statistics,
) -> None:
    item, rows = work.read(), output.plan.rows

    def store_whole() -> None:
        output.store(item, block, column, sums, statistics)

    def store_part() -> None:
        assert partials is not None
        first = work.number * rows.count + block * ROWS
        wanted = jnp.where(rows.in_registers(block)[0] < item.tokens, first + row_numbers(), -1)
        ptx.store_rows(partials.sums, across(wanted, STRIP), column, sums)
        if column == 0:
            for ref, value in zip(partials.statistics, statistics, strict=True):
                write(ref.at[pl.ds(first, ROWS)], value)

    if partials is None:
        store_whole()
    else:
        lax.cond(item.parts > 1, store_part, store_whole)
