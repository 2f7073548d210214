"""Small kernels made of the pipeline's parts, interpreted. A miscounted barrier would hang or race."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._pipeline.formats import Panels, Plain
from jax_cluster._pipeline.pipeline import Pipeline
from jax_cluster._pipeline.registers import MATRIX, PER_COLUMN, ROWS, down
from jax_cluster._pipeline.roles import WARPGROUP, launch, run_roles
from jax_cluster._pipeline.schedules import RoundRobin, WorkTable
from jax_cluster._pipeline.staging import Staging
from jax_cluster._pipeline.streams import ClearedStream, Stream, window
from tests.ops.attention.interpreter import interpreted
from tests.support.compiled import kernel_reports

BF16, F32 = jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float32)
B, T, H = 2, 100, 72  # Neither fills its tiles.
TILE = Panels(ROWS, 128, BF16)


class Work(NamedTuple):
    batch_index: jax.Array
    row: jax.Array


def integers(*shape, dtype=BF16):
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(dtype)


def tokens(x, **options):
    return Stream(x, TILE, axes=(1, 3), batch_shape=(B,), **options)


def add_vector(stream, vector, table=None, *, stages=2, starts_free=False, looks_ahead=False):
    """`[B, T, 1, H]` tiles plus a vector, both through one pipeline. Each block of a cluster has its own head."""
    heads = 2 if stream.multicast else 1

    def kernel(streams, table, out, scratch, staging):
        pipeline = Pipeline(streams, scratch, starts_free=starts_free)
        schedule = table or RoundRobin(lambda i: Work(i >> 1, (i & 1) * ROWS), total=2 * B, blocks=1)

        def produce():
            @pl.loop(0, schedule.count)
            def _(step):
                work = schedule[step]
                pipeline.fill(step, (work.batch_index, work.row, 0, 0), (work.batch_index, 0))

            (pipeline.close if looks_ahead else pipeline.drain_after)(schedule.count)

        def consume(warpgroup):
            if not starts_free:
                pipeline.open()
            if looks_ahead:
                pipeline.wait(0)

            @pl.loop(0, schedule.count)
            def _(step):
                pipeline.wait(step + looks_ahead)
                (tiles, vectors), slot, work = pipeline.slots, pipeline.slot(step), schedule[step]
                tile = jnp.concatenate([plgpu.load(x, layout=MATRIX) for x in tiles.panels(slot)], axis=1)
                value = tile.astype(F32) + down(plgpu.load(vectors.for_tma.at[slot], layout=PER_COLUMN))
                head = lax.axis_index("pair") if stream.multicast else 0
                Staging(staging, warpgroup).store(value, out, work.batch_index, work.row, head)
                pipeline.release(step)

        run_roles(lax.axis_index(WARPGROUP), [produce], consume, registers=None)

    streams = [
        stream,
        Stream(vector, Plain((128,), F32), axes=(1,), batch_shape=(B,), is_read_by_threads=True),
    ]
    return launch(
        kernel,
        name="add_vector",
        consumers=1,
        blocks=table.blocks if table else 1,
        cluster={"pair": 2} if stream.multicast else None,
        results=jax.ShapeDtypeStruct((B, T, heads, H), BF16),
        scratch=[Pipeline.scratch(streams, stages=stages, consumers=1), Staging.scratch(1, BF16)],
        approximate_math=False,
    )(streams, table)


X, VECTOR = integers(B, T, 1, H), integers(1, H, dtype=F32)


def check(function, *arguments, tiles=X):
    out = np.float32(interpreted(function)(*arguments))
    np.testing.assert_array_equal(out, np.broadcast_to(np.float32(tiles) + VECTOR, out.shape))


@pytest.mark.parametrize(
    ("multicast", "options"),
    [
        (None, {"stages": 1}),
        ("pair", {"stages": 3, "starts_free": True}),
        ("pair", {"looks_ahead": True}),
    ],
)
def test_two_streams_share_a_pipeline(multicast, options):
    check(lambda x, vector: add_vector(tokens(x, multicast=multicast), vector, **options), X, VECTOR)


def test_a_table_deals_uneven_work_on_cleared_tiles():
    fields = np.array([[[1, 64], [0, 0], [1, 0]], [[0, 64], [-1, -1], [-1, -1]]])
    lengths = np.int32([70, 100])
    is_live = (np.arange(T) < lengths[:, None])[:, :, None, None]

    def run(x, lengths, vector):
        stream = ClearedStream(**vars(tokens(x)), lengths=lengths)
        return add_vector(stream, vector, WorkTable.of(Work, fields, np.array([3, 1])))

    check(run, np.where(is_live, X, BF16.type(np.nan)), lengths, VECTOR, tiles=X * is_live)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Paged(Stream):
    """A new kind of operand: `[page, row, head, column]`, with a copy for each page and panel."""

    table: jax.Array

    def source(self, corner, number):
        (batch_index, row, head, column), box = corner, self.format.boxes[number]
        page = self.table[batch_index, (row + box.start[0]) // self.array.shape[1]]
        return window(self.array, (page, 0, head, column), (1, 3), box._replace(start=(0, box.start[1])))


def paged(pages, table, vector):
    return add_vector(Paged(pages, dataclasses.replace(TILE, box_rows=16), table=table), vector, stages=1)


PAGES, TABLE = integers(16, 16, 1, H), np.random.default_rng(0).permutation(16).reshape(B, 8).astype(np.int32)


def test_a_new_stream_only_says_where_its_boxes_lie():
    check(paged, PAGES, TABLE, VECTOR, tiles=PAGES[TABLE].reshape(B, -1, 1, H)[:, :T])


def test_each_box_is_one_copy_and_one_prefetch():
    (report,) = kernel_reports(paged, PAGES, TABLE, VECTOR)
    assert report.sass.count("UTMALDG") == report.sass.count("UTMAPF") > 0
    assert report.sass.count("UTMALDG") % (4 * 2 + 1) == 0
