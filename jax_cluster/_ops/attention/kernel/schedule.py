"""Deals a kernel's work items, one for each batch entry, head and tile of rows, to its persistent blocks.

Long work items go first, so that the blocks finish together. That holds only within a section: a run of heads whose
streamed operands fit in L2.
"""

import dataclasses
import heapq
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from jax_cluster._ops.attention.kernel.mask import Mask
from jax_cluster._ops.attention.kernel.tiling import Integers, Spans
from jax_cluster._ops.attention.operands import Operands
from jax_cluster._pipeline.schedules import WorkTable
from jax_cluster._runtime.arguments import INT32_MAX
from jax_cluster._runtime.hardware import target_device

_MOST_ITEMS_TO_BALANCE = 1 << 16  # More would slow tracing, and are balanced by their number.
_MOST_PAIRS_TO_COMPARE = 1 << 23
_WORK_OVERHEAD = 0.5  # In steps.
_WAVES_IN_SECTION = 4  # At least, or dealing back and forth would not even out.


class Work(NamedTuple):
    """One tile of rows of one head, and the column tiles that it visits."""

    batch_index: jax.Array
    head: jax.Array
    row: jax.Array
    spans: Spans
    reverse: jax.Array  # Visit the column tiles from last to first.

    @property
    def steps(self) -> jax.Array:
        return self.spans.stop - self.spans.start


def _work(*fields: jax.Array) -> Work:
    batch_index, head, row, *spans, reverse = fields
    return Work(batch_index, head, row, Spans(*spans), reverse)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Schedule(WorkTable[Work]):
    heads: int = dataclasses.field(metadata={"static": True})


def schedule(
    mask: Mask,
    *,
    heads: int,
    blocks: int,
    bytes_per_head: int,
    in_step: bool = False,
    owners: tuple[int, int] | None = None,
    by_head: bool = False,
) -> Schedule:
    """Every work item of the mask's tiling, once.

    Args:
      mask: Gives the work items' rows and spans.
      heads: How many heads there are work items for. If fewer than the mask's, each work item covers a group.
      blocks: The most blocks to use.
      bytes_per_head: What the work items of one head stream through L2.
      in_step: Keep a head's work items at the same column at the same time, where the mask allows.
      owners: Cuts batch and heads into so many runs. Work items with the same runs and rows get the same block.
      by_head: Take all examples of a head together, and not all heads of an example.
    """
    tiling = mask.tiling
    xp: ModuleType = np if mask.is_static else jnp
    spans = _spans_of_groups(mask.spans(), heads)
    tiles, by_head = len(tiling.first_rows), by_head and owners is None
    shape = (heads, tiling.batch, tiles) if by_head else (tiling.batch, heads, tiles)
    total = int(np.prod(shape))
    blocks = min(blocks, total)
    section = max(1, target_device().l2_bytes // 3 // max(bytes_per_head, 1))
    costs = spans.stop - spans.start

    # If a head does not fit in L2, its work items must stay close. Under a causal mask they do when each block takes a
    # long work item from the last column down, and then a short one up: all are at the same column at the same time.
    alternates = in_step and (not mask.is_static or (section == 1 and costs.max() > 1.5 * costs.mean()))
    if owners is not None:
        order, counts = _by_owner(shape, owners, blocks)
    elif (
        alternates
        and mask.is_static
        and _pairs_cost_the_same(costs[0, 0])
        and _fills_waves(total // 2, blocks)
    ):
        order, counts = _in_pairs(shape, blocks)
    elif not mask.is_static or total > _MOST_ITEMS_TO_BALANCE or (alternates and total >= 4 * blocks):
        each = xp.broadcast_to(costs.swapaxes(0, 1) if by_head else costs, shape).reshape(-1, tiles)
        shortest = pl.cdiv(_WAVES_IN_SECTION * (2 if in_step else 1) * blocks, tiles)
        if in_step and mask.bits is not None:
            # Its bits stream through L2 too. Sections of half the length still balance, if they are equal.
            shortest = pl.cdiv(len(each), max(1, round(total / (_WAVES_IN_SECTION * blocks))))
        order, counts = _snake(xp, each, max(section, shortest), blocks)
    else:
        order, counts, alternates = *_longest_first(costs[0, 0], total, section, blocks), False

    outer, inner, tile = order // (shape[1] * tiles), order // tiles % shape[1], order % tiles
    batch, head = (inner, outer) if by_head else (outer, inner)
    table = xp.stack(spans, axis=-1)
    work_spans = table[batch % table.shape[0], head % table.shape[1], tile]
    row = tile * tiling.row_tile + int(tiling.first_rows[0])
    reverse = np.broadcast_to(np.arange(order.shape[1]) % 2 == 0 if alternates else in_step, order.shape)
    items = xp.concatenate([xp.stack([batch, head, row], axis=-1), work_spans, reverse[..., None]], axis=-1)
    return Schedule(**vars(WorkTable.of(_work, items, counts)), heads=heads)


def _spans_of_groups(spans: Spans, groups: int) -> Spans:
    b, n, tiles = spans.start.shape
    if n in (1, groups):
        return spans
    start, stop, clear_start, clear_stop = (x.reshape(b, groups, -1, tiles) for x in spans)
    return Spans(start.min(axis=2), stop.max(axis=2), clear_start.max(axis=2), clear_stop.min(axis=2))


def _table(lists: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    lists = [items for items in lists if items]
    width = max(map(len, lists))
    return np.array([items + [0] * (width - len(items)) for items in lists]), np.array(list(map(len, lists)))


def _longest_first(costs: np.ndarray, total: int, section: int, blocks: int) -> tuple[np.ndarray, np.ndarray]:
    """Each work item goes to the block that will be free first. The last section is a whole one."""
    head, tile = np.divmod(np.arange(total), len(costs))
    order = np.lexsort((-costs[tile], (head - head[-1] - 1) // section))
    lists: list[list[int]] = [[] for _ in range(blocks)]
    loads = [(0.0, block) for block in range(blocks)]
    for work, cost in zip(order.tolist(), costs[tile[order]].tolist(), strict=True):
        load, block = loads[0]
        lists[block].append(work)
        heapq.heapreplace(loads, (load + cost + _WORK_OVERHEAD, block))
    return _table(lists)


def _fills_waves(items: int, blocks: int) -> bool:
    return items >= 0.9 * pl.cdiv(items, blocks) * blocks


def _pairs_cost_the_same(costs: np.ndarray) -> bool:
    return len(costs) % 2 == 0 and costs[0] > costs[-1] and np.ptp(costs + costs[::-1]) <= 1


def _in_pairs(shape: tuple[int, int, int], blocks: int) -> tuple[np.ndarray, np.ndarray]:
    """Tile j, then the j-th tile from the end."""
    tiles = shape[2]
    first = np.arange(np.prod(shape)).reshape(-1, tiles)[:, : tiles // 2].ravel()
    pairs = np.stack([first, first + tiles - 1 - 2 * (first % tiles)], axis=1)
    return _table([pairs[block::blocks].ravel().tolist() for block in range(blocks)])


def _by_owner(
    shape: tuple[int, int, int], owners: tuple[int, int], blocks: int
) -> tuple[np.ndarray, np.ndarray]:
    batch, head, tile = np.indices(shape).reshape(3, -1)
    owner = (batch * owners[0] // shape[0] * owners[1] + head * owners[1] // shape[1]) * shape[2] + tile
    return _table([np.flatnonzero(owner % blocks == block).tolist() for block in range(blocks)])


def _snake(xp: ModuleType, costs: Integers, section: int, blocks: int) -> tuple[Integers, np.ndarray]:
    """For `[head, tile]` costs known only at run time. Work items are dealt back and forth, sorted by cost.

    The costs fall and rise in turn from section to section, and fall in the last, which is a whole one.
    """
    (heads, tiles), total = costs.shape, costs.size
    section = min(heads, section)
    wave, block = np.arange(pl.cdiv(total, blocks))[None], np.arange(blocks)[:, None]
    rank = wave * blocks + np.where(wave % 2 == 0, block, blocks - 1 - block)
    missing = -heads % section
    keys = xp.pad(costs, ((missing, 0), (0, 0))).reshape(-1, section * tiles)
    keys *= np.where(np.arange(len(keys))[::-1] % 2 == 0, -1, 1)[:, None]
    is_missing = np.arange(keys.size).reshape(keys.shape) < missing * tiles
    ascending = _ascending(xp, xp.where(is_missing, -INT32_MAX, keys))
    part, place = np.divmod(np.minimum(rank, total - 1) + missing * tiles, section * tiles)
    return (part * section - missing) * tiles + ascending[part, place], (rank < total).sum(axis=1)


def _ascending(xp: ModuleType, keys: Integers) -> Integers:
    """A stable `argsort` of each row. XLA sorts a thousand numbers in 10 µs, and compares all their pairs in 2."""
    if xp is np or keys.size * keys.shape[1] > _MOST_PAIRS_TO_COMPARE:
        return xp.argsort(keys, axis=1, stable=True)
    index = jnp.arange(keys.shape[1])[None]
    own, other = keys[..., None], keys[:, None]
    places = ((other < own) | ((other == own) & (index[:, None] < index[..., None]))).sum(axis=2)
    return jnp.where(places[:, None] == index[..., None], index[:, None], 0).sum(axis=2)


def goes_by_head(operands: Operands) -> bool:
    """Whether the examples share a matrix for each head. Taken head by head, they find it in L2."""
    matrices = jax.tree.leaves((operands.bias, operands.mask, operands.score_operands))
    return any(len(x) == 1 and 1 not in x.shape[1:] for x in matrices)
