"""A consumer's reads of the scales and zero points in a step's slot."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_cluster._ops.matmul.kernel import factors
from jax_cluster._ops.matmul.kernel.plan import Plan
from jax_cluster._ops.matmul.kernel.scales import GridTile, Place
from jax_cluster._pipeline.pipeline import Pipeline
from jax_cluster._pipeline.registers import PANEL, across
from jax_cluster._pipeline.roles import WARPGROUP
from jax_cluster.primitives.scalar import Index, unsigned_divmod
from jax_cluster.primitives.smem import Ref


class Part(NamedTuple):
    """64 columns of one of a slot's tiles of `b`, and for widening 64 of its depth."""

    panel: int  # Among the consumer's own.
    branch: int
    chunk: int = 0


class StepPowers(NamedTuple):
    """The scales of 64 columns of float4 weights over a step, which are powers of two.

    A code's bits make a bfloat16 that is 2**126 times too small. One product mends that and scales it, but only by up
    to 2. So the step's largest scale, if that is above 1, is taken out of all, and multiplies the sums.
    """

    of_sums: jax.Array  # float32 [64]
    of_blocks: list[jax.Array]  # bfloat16 [64] each

    @classmethod
    def of(cls, scales: list[jax.Array]) -> "StepPowers":
        exponents = [lax.bitcast_convert_type(x, jnp.uint8).astype(jnp.int32) for x in scales]
        top = jnp.maximum(functools.reduce(jnp.maximum, exponents), 127)
        largest, shift = lax.bitcast_convert_type(top << 23, jnp.float32), (254 - top) * 128
        of_blocks = [
            lax.bitcast_convert_type((x * 128 + shift).astype(jnp.int16), jnp.bfloat16) for x in exponents
        ]
        return cls(largest * 0 + largest * 0.5, of_blocks)  # The exponent of NaN has become infinity.

    def of_part(self, part: Part, tile_k: int) -> jax.Array:
        """`[64, 64]`"""
        depth = tile_k // len(self.of_blocks)
        own = self.of_blocks[part.chunk * PANEL // depth :][: PANEL // depth]
        return jnp.concatenate([across(x, depth) for x in own], axis=1)


class Scales:
    """Those in the slots of one tile, whose first slot of `b` begins at `origin`."""

    def __init__(self, plan: Plan, pipeline: Pipeline, first_step: jax.Array, origin: Place) -> None:
        self._plan, self._pipeline, self._first_step, self._origin = plan, pipeline, first_step, origin
        self._first_panel = 0 if plan.is_upright else lax.axis_index(WARPGROUP) * plan.panels

    def place_of(self, part: Part) -> Place:
        return Place((self._first_panel + part.panel) * PANEL, part.chunk * PANEL)

    def of_weights(self, field: str, index: Index, part: Part) -> jax.Array | None:
        """`[64, 64]`, in the step of this index."""
        found = self._find(factors.RIGHT_FACTORS[part.branch], field, index)
        return found and found[0].for_panel(found[1], self._tile(index), self.place_of(part))

    def of_columns(self, index: Index, part: Part) -> jax.Array | None:
        """float32 `[64]`: the scales of `b`, where the part lies in one block along the depth."""
        found = self._find(factors.RIGHT_FACTORS[part.branch], "scales", index)
        return found and found[0].for_rows(found[1], self._tile(index), self.place_of(part)).astype(
            jnp.float32
        )

    def powers(self, index: Index, part: Part) -> StepPowers:
        found = self._find(factors.RIGHT_FACTORS[part.branch], "scales", index)
        assert found
        (tile, ref), column = found, self.place_of(part).outer
        places = (Place(column, depth) for depth in range(0, self._plan.tile_k, tile.grid.block.depth))
        return StepPowers.of([tile.stored_for_rows(ref, self._tile(index), x) for x in places])

    def of_rows(self, index: Index, row: Index) -> jax.Array | None:
        """float32 `[64]`: those of `a`, from this row of the tile."""
        found = self._find("a", "scales", index)
        return found and found[0].for_rows(found[1], self._tile(index)._replace(outer=0), Place(row, 0))

    def of_product(self, index: Index, part: Part) -> jax.Array:
        """What multiplies a step's transposed `[64, tile_m]` float8 sums."""
        terms = []
        if found := self._find("a", "scales", index):
            terms.append(found[0].for_columns(found[1], self._tile(index)))
        if (of_b := self.of_columns(index, part)) is not None:
            terms.append(across(of_b, self._plan.tile_m))
        return functools.reduce(jnp.multiply, terms)

    def _tile(self, index: Index) -> Place:
        if self._plan.problem.terms > 1:
            _, index = unsigned_divmod(index, self._plan.steps_per_term)
        return self._origin._replace(depth=self._origin.depth + index * self._plan.tile_k)

    def _find(self, factor: str, field: str, index: Index) -> tuple[GridTile, Ref] | None:
        slot = self._pipeline.slot(self._first_step + index)
        for (name, tile), slots in zip(self._plan.grid_tiles, self._pipeline.slots[2:], strict=True):
            if (name, tile.grid.field) == (factor, field):
                return tile, slots.for_compute.at[slot]
        return None
