"""A format's boxes fill its slot with its tile: each element once, and in its place."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

from jax_cluster._pipeline.formats import Panels, Plain, Tiled
from jax_cluster._pipeline.staging import Piece, PieceStaging

BF16, F32, E4M3 = map(jnp.dtype, (jnp.bfloat16, jnp.float32, jnp.float8_e4m3fn))


def filled_slot(format, tile):
    slot = np.zeros(format.slots(1).for_tma.shape[1:], int)
    for box in format.boxes:
        assert max(box.shape) <= 256, "TMA's limit"
        index = tuple(slice(i.start, i.start + i.size) if isinstance(i, pl.Slice) else i for i in box.in_slot)
        slot[index] += tile[tuple(slice(i, i + n) for i, n in zip(box.start, box.shape, strict=True))]
    return slot


def numbered(*shape):
    return np.arange(1, np.prod(shape) + 1).reshape(shape)


@pytest.mark.parametrize(
    ("format", "blocks", "panels"),
    [
        (Panels(128, 192, BF16), 1, 3),
        (Panels(192, 128, BF16, block_rows=64), 3, 2),
        (Panels(296, 128, E4M3, box_rows=152), 1, 1),
        (Panels(128, 128, BF16, block_rows=64, box_rows=16), 2, 2),
    ],
)
def test_panels(format, blocks, panels):
    tile = numbered(format.rows, format.columns)
    expected = tile.reshape(blocks, format.rows // blocks, panels, -1).swapaxes(1, 2)
    np.testing.assert_array_equal(filled_slot(format, tile), expected)


def test_a_pair_has_the_same_boxes_twice():
    tile = numbered(64, 128)
    single, pair = (filled_slot(Panels(64, 128, BF16, is_pair=flag), tile) for flag in (False, True))
    np.testing.assert_array_equal(pair, np.stack([single, single], axis=2))


@pytest.mark.parametrize(
    ("format", "shape"),
    [
        (Tiled(64, 256, BF16), (64, 256)),
        (Plain((64,), F32), (64,)),
        (Plain((384,), F32), (384,)),
        (Plain((3, 128), F32), (3, 128)),
    ],
)
def test_formats_that_keep_the_tile_s_shape(format, shape):
    np.testing.assert_array_equal(filled_slot(format, numbered(*shape)), numbered(*shape))


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_staged_pieces(dtype):
    tile = numbered(40, 128)
    slot = filled_slot(PieceStaging(2, 32, dtype, True, loaded=(Piece(1, 0, 32), Piece(0, 32, 8))), tile)
    first, second = slot if dtype == BF16 else (np.hstack(halves) for halves in slot)
    np.testing.assert_array_equal(first, tile[:32, 64:])
    np.testing.assert_array_equal(second, np.pad(tile[32:, :64], [(0, 24), (0, 0)]))
