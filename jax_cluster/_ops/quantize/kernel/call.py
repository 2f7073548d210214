"""The kernel of `float8.definition`. A block reads a tile of 128 × 128 once, and writes it both ways round."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.matmul.kernel.call import for_tma
from jax_cluster._ops.matmul.kernel.problem import padded_length
from jax_cluster._ops.quantize import float8
from jax_cluster._ops.quantize.array import FLOAT8
from jax_cluster._ops.quantize.float8 import BLOCK, Operands, Options, Results
from jax_cluster._pipeline import roles
from jax_cluster._pipeline.formats import Panels, Slots, aliased
from jax_cluster._pipeline.registers import MATRIX, PER_COLUMN, PER_ROW, ROWS, across, down, read, write
from jax_cluster._pipeline.streams import Stream, barrier_for, window
from jax_cluster._runtime.transforms.signature import per_example
from jax_cluster.primitives.scalar import Index, unsigned_divmod
from jax_cluster.primitives.smem import Ref

_HALVES = range(BLOCK // ROWS)
_CODES = Panels(BLOCK, BLOCK, FLOAT8, block_rows=ROWS)


class _Side(NamedTuple):
    """The arrays of the matrix, or of its transpose. The scales are padded to whole tiles."""

    values: Ref
    scales: Ref  # None where they are given.


class _Scratch(NamedTuple):
    tile: Ref
    arrived: Ref
    codes: Ref  # A slot for each side.
    maxima: Ref


def run(x: Operands, options: Options) -> Results:
    if not x.x.size:
        return float8.definition(x, options)
    batch, group, *shape = x.x.shape
    tiles = [pl.cdiv(length, BLOCK) for length in shape]

    def side(order: int) -> _Side:
        (rows, columns), (tile_rows, tile_columns) = shape[::order], tiles[::order]
        values = jax.ShapeDtypeStruct((batch, group, rows, padded_length(columns, 1)), FLOAT8)
        scales = jax.ShapeDtypeStruct((batch, group, tile_columns, tile_rows * BLOCK), jnp.float32)
        return _Side(values, scales if given[order < 0] is None else None)

    in_whole_tiles = lambda y: jnp.pad(per_example(y, batch), [(0, 0)] * 3 + [(0, -y.shape[3] % BLOCK)])
    given = jax.tree.map(in_whole_tiles, [x.scales, x.transposed_scales])
    stream = Stream(for_tma(x.x), Panels(BLOCK, BLOCK, x.x.dtype), batch_shape=(batch, group))
    scratch = _Scratch(
        aliased(stream.format.slots(1)),
        barrier_for([stream]),
        aliased(_CODES.slots(sum(options.wanted))),
        plgpu.SMEM((ROWS,), jnp.float32),
    )
    (sides,) = roles.launch(
        functools.partial(_kernel, options, tiles),
        name="quantize_float8",
        consumers=0,
        blocks=batch * group * tiles[0] * tiles[1],
        results=[
            [side(order) if wanted else None for order, wanted in zip((1, -1), options.wanted, strict=True)]
        ],
        scratch=[scratch],
        approximate_math=False,
    )(stream, given)

    def unpadded(own: _Side | None, rows: int, columns: int) -> tuple[jax.Array | None, jax.Array | None]:
        if own is None:
            return None, None
        step = BLOCK if options.is_square else 1
        return own.values[..., :columns], None if own.scales is None else own.scales[..., :rows:step]

    return Results(*unpadded(sides[0], *shape), *unpadded(sides[1], *shape[::-1]))


def _kernel(
    options: Options,
    tiles: list[int],
    stream: Stream,
    given: list[Ref | None],
    sides: list[_Side | None],
    scratch: _Scratch,
) -> None:
    rest, column = unsigned_divmod(lax.axis_index(roles.BLOCK), tiles[1])
    rest, row = unsigned_divmod(rest, tiles[0])
    matrix, tile, codes = (
        unsigned_divmod(rest, stream.batch_shape[1]),
        Slots(*scratch.tile),
        Slots(*scratch.codes),
    )
    stream.load((*matrix, row * BLOCK, column * BLOCK), tile, 0, scratch.arrived)
    plgpu.barrier_wait(scratch.arrived)

    def rows(half: int) -> jax.Array:
        panels = [plgpu.load(tile.piece(0, half, panel), layout=MATRIX) for panel in _HALVES]
        return jnp.concatenate(panels, axis=1).astype(jnp.float32)

    def columns(half: int) -> jax.Array:
        return plgpu.load(tile.panel(0, half).transpose((1, 0)), layout=MATRIX).astype(jnp.float32)

    shared_scale = float8.scale_for(_largest_of_tile(rows, scratch.maxima)) if options.is_square else None
    ways = zip(sides, given, (rows, columns), ((row, column), (column, row)), strict=True)
    for slot, (side, known, load, (own_row, own_column)) in enumerate(way for way in ways if way[0]):
        assert side
        for half in _HALVES:
            values, span = load(half), pl.ds(own_row * BLOCK + half * ROWS, ROWS)
            if known is not None:
                scales = read(known.at[*matrix, 0, span], PER_ROW)
            else:
                scales = float8.scale_for(_largest(values)) if shared_scale is None else shared_scale
                write(side.scales.at[*matrix, own_column, span], scales)
            write(codes.panel(slot, 0, half), (values * across(1 / scales, BLOCK)).astype(FLOAT8))
        _store(codes, slot, side.values, (*matrix, own_row * BLOCK, own_column * BLOCK))
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _largest(values: jax.Array) -> jax.Array:
    return jnp.abs(values).max(axis=1)


def _largest_of_tile(rows: Callable[[int], jax.Array], maxima: Ref) -> jax.Array:
    """For each of 64 rows. The warps exchange theirs through shared memory."""
    write(maxima, functools.reduce(jnp.maximum, (_largest(rows(half)) for half in _HALVES)))
    plgpu.commit_smem()
    return down(read(maxima, PER_COLUMN)).max(axis=1)


def _store(codes: Slots, slot: int, destination: Ref, corner: tuple[Index, ...]) -> None:
    plgpu.commit_smem()
    for box in _CODES.boxes:
        plgpu.copy_smem_to_gmem(_CODES.place_of(box, codes, slot), window(destination, corner, (-2, -1), box))
