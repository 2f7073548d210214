"""How the backward kernels that stream queries subtract each query's `lse` and `delta` from a column of products.

Broadcasting both from shared memory takes a twelfth of its bandwidth, which is what bounds these kernels. So one
more slice of each product subtracts them on the tensor cores instead, from bfloat16 terms. That can be done only
where the scores are the products, and dropout does not stand between dP and `delta`.

Either way `delta` comes after the product, so that the difference is exactly 0 where one key has all the weight.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.attention.kernel.backward_inputs import VECTOR, Inputs
from jax_cluster._pipeline.formats import Box, Plain, Slots, TileFormat
from jax_cluster._pipeline.registers import PER_COLUMN, dot_rows, down
from jax_cluster._pipeline.streams import Stream
from jax_cluster.primitives.scalar import Index
from jax_cluster.primitives.smem import Ref

TERMS = 8  # For each query: four of its `lse`, and four of its `delta`.
_LARGEST = float(jnp.finfo(jnp.bfloat16).max)

Panels = Sequence[Ref]


def terms_of(x: jax.Array) -> list[jax.Array]:
    """bfloat16 terms that add up to `-x`. They are finite, since other queries multiply them by zero."""
    rest, terms = jnp.where(x == x, jnp.clip(-x, -_LARGEST, _LARGEST), _LARGEST), []
    for _ in range(TERMS // 2):
        terms.append(rest.astype(jnp.bfloat16))
        rest -= terms[-1].astype(jnp.float32)
    return terms


class Broadcast:
    """`delta` and `lse` in float32, which each thread loads for its own columns."""

    @staticmethod
    def stream(inputs: Inputs) -> Stream:
        tile = Plain((VECTOR.lse + 1, inputs.mask.tiling.column_tile), inputs.vectors.dtype)
        return Stream(inputs.vectors, tile, is_read_by_threads=True)

    def __init__(self, slots: Slots) -> None:
        self._slots = slots.for_tma

    def open(self) -> None:
        """One consumer calls this before it opens the pipeline."""

    def start_products(self, products: Ref, keys: Panels, queries: Panels, slot: Index) -> None:
        """Starts `K Qᵀ`, less the `lse` unless `lse_left` has it."""
        dot_rows(products, keys, queries)

    def lse_left(self, slot: Index) -> jax.Array | None:
        return self._read(slot, VECTOR.lse)

    def start_delta(self, d_weights: Ref, slot: Index) -> int:
        """Starts taking `delta` from dP, unless `less_delta` does. Returns the number of wgmma groups."""
        return 0

    def less_delta(self, d_weights: jax.Array, slot: Index) -> jax.Array:
        """`dP - delta`, from the accumulator after `start_delta`."""
        return d_weights - self._read(slot, VECTOR.delta)

    def _read(self, slot: Index, vector: int) -> jax.Array:
        return down(plgpu.load(self._slots.at[slot, vector], layout=PER_COLUMN))


@dataclasses.dataclass(frozen=True)
class _Terms(TileFormat):
    """All slots as one operand of wgmma, `[slot * term, query]`. The threads' view serves to clear it."""

    queries: int

    @property
    def boxes(self) -> list[Box]:
        return [Box((), (0, 0), (TERMS, self.queries))]

    def slots(self, stages: int) -> Slots:
        shape = stages * TERMS, self.queries
        transforms = plgpu.TilingTransform((TERMS, 16)), plgpu.SwizzleTransform(32)
        return Slots(plgpu.SMEM(shape, jnp.bfloat16, transforms=transforms), plgpu.SMEM(shape, jnp.bfloat16))

    def place_of(self, box: Box, slots: Slots, slot: Index) -> Ref:
        return slots.for_tma.at[pl.ds(slot * TERMS, TERMS)]


class InProducts:
    """The methods of `Broadcast`. Two slots of terms are one operand, as there is no room for two; ones select."""

    @staticmethod
    def stream(inputs: Inputs) -> Stream:
        return Stream(inputs.terms, _Terms(inputs.mask.tiling.column_tile))

    def __init__(self, slots: Slots) -> None:
        self._terms, self._untiled_terms = slots.for_tma, slots.for_compute

    def open(self) -> None:
        # The first step multiplies the second slot by zero too.
        self._untiled_terms[...] = jnp.zeros(self._terms.shape, self._terms.dtype)
        plgpu.commit_smem()

    def start_products(self, products: Ref, keys: Panels, queries: Panels, slot: Index) -> None:
        self._add(products, 2 * slot)
        dot_rows(products, keys, queries)

    def lse_left(self, slot: Index) -> jax.Array | None:
        return None

    def start_delta(self, d_weights: Ref, slot: Index) -> int:
        self._add(d_weights, 2 * slot + 1)
        return 1

    def less_delta(self, d_weights: jax.Array, slot: Index) -> jax.Array:
        return d_weights

    def _add(self, accumulator: Ref, quarter: Index) -> None:
        term = plgpu.broadcasted_iota(jnp.int32, (2 * TERMS,), 0, layout=PER_COLUMN)
        ones = jnp.where(term >> 2 == quarter, 1.0, 0.0).astype(jnp.bfloat16)
        plgpu.wgmma(accumulator, down(ones), self._terms)


def kind_for(inputs: Inputs) -> type[Broadcast] | type[InProducts]:
    return Broadcast if inputs.terms is None else InProducts
