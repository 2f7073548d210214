"""The kernels' tiles and stages, and which calls they cannot take."""

import dataclasses
import functools

import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_cluster._ops.attention.config import AttentionConfig
from jax_cluster._ops.attention.kernel.pairs import Pairs
from jax_cluster._ops.attention.kernel.tiles import round_up
from jax_cluster._ops.attention.operands import Operands, Options, per_logit_options
from jax_cluster._pipeline.registers import PANEL, ROWS
from jax_cluster._pipeline.roles import Registers
from jax_cluster._pipeline.staging import Staging
from jax_cluster._runtime.hardware import target_device
from jax_cluster.primitives.cluster import resident_clusters

_LARGEST_HEAD = 256
_LONGEST = 1 << 29  # Sums of three positions must fit in an int32.
_BARRIER_BYTES = 1024
_STEPS_OF_LONG_WORK = 16
_STEPS_OF_GLOBAL_MERGE = 2  # What a merge through global memory takes beyond one within a cluster.
_NARROW_SPEEDS = {128: 1.0, 192: 1.25, 256: 1.2}  # Of each query tile, for heads up to 64.
# For each number of consumer warpgroups: the registers of the producer's threads, and of the consumers'.
REGISTERS = {1: None, 2: Registers(24, 240), 3: Registers(32, 160), 4: Registers(24, 112)}


@dataclasses.dataclass(frozen=True)
class Plan:
    """Everything that shapes the forward kernel. The widths are head dimensions in whole panels."""

    key_width: int
    value_width: int
    query_tile: int
    key_tile: int
    stages: int
    query_stages: int
    key_splits: int
    merges_globally: bool  # The blocks that split the keys are no cluster.
    pairs: Pairs
    staging_panels: int = 2  # Of each consumer. Merging splits takes both.

    @property
    def consumers(self) -> int:
        return self.query_tile // ROWS

    @property
    def shared_memory(self) -> int:
        queries = self.query_stages * self.query_tile * self.key_width
        keys_and_values = self.stages * self.key_tile * (self.key_width + self.value_width)
        return (
            2 * (queries + keys_and_values)
            + self.consumers * self.staging_panels * Staging.BYTES // 2
            + _BARRIER_BYTES
        )

    @property
    def name(self) -> str:
        cluster = "multicast" if self.pairs.axis else f"splits{self.key_splits}"
        sharing = f"parts{self.key_splits}" if self.merges_globally else cluster
        return f"{self.query_tile}x{self.key_tile}_stages{self.stages}_{sharing}"


def forward_plan(operands: Operands, options: Options) -> Plan:
    (B, T, N, H), (_, _, K, value_dim) = operands.query.shape, operands.value.shape
    config, limit = options.config or AttentionConfig(), target_device().shared_memory_per_block
    widths = round_up(H, PANEL), round_up(value_dim, PANEL)
    query_tile = config.query_tile or _query_tile(operands, options, max(widths))
    key_tile = config.key_tile or _key_tile(operands, options, widths, query_tile)
    steps = _longest_span(operands, options) // key_tile
    key_splits, merges_globally = config.key_splits or 1, False
    if not (config.key_splits or config.multicast):
        key_splits, merges_globally = _key_splits(B * N * pl.cdiv(T, query_tile), steps)

    pairs, multicast = Pairs.for_group(N // K), config.multicast
    if multicast is None:  # It pays only in long work items of the shape that loads most for its work.
        wants_same_tiles = pairs is Pairs.HEADS or _rows_pair_up(operands, options, query_tile)
        is_heaviest = (*widths, query_tile) == (128, 128, 128)
        multicast = wants_same_tiles and is_heaviest and key_splits == 1 and steps >= _STEPS_OF_LONG_WORK

    shape = functools.partial(Plan, *widths, query_tile, key_tile)
    plans = [
        shape(stages, query_stages, key_splits, merges_globally, pairs if multicast else Pairs.NONE)
        for query_stages in (2, 1)
        for stages in ([config.stages] if config.stages else [4, 3, 2])
    ]
    if key_splits == 1:
        plans.append(dataclasses.replace(plans[-1], staging_panels=1))
    return next((plan for plan in plans if plan.shared_memory <= limit), plans[-1])


def _spare_registers(query_tile: int, key_tile: int, value_width: int) -> int:
    """What the output, the scores and the previous step's weights leave of a consumer's registers."""
    _, registers = REGISTERS[query_tile // ROWS] or (0, 255)
    return registers - value_width // 2 - key_tile * 3 // 4


def _rows_pair_up(operands: Operands, options: Options, query_tile: int) -> bool:
    """Whether the query tiles are even in number, and all see the same keys."""
    T, S = operands.query.shape[1], operands.key.shape[1]
    hides_by_row = (
        operands.mask,
        operands.query_segments,
        operands.query_lengths,
        operands.blocks,
        options.mask_mod,
    )
    sees_all = options.band == (-T, S) and all(x is None for x in hides_by_row)
    return sees_all and pl.cdiv(T, query_tile) % 2 == 0


def _query_tile(operands: Operands, options: Options, width: int) -> int:
    """Narrow heads are bound by the softmax, so more consumers pay, if the options leave them the registers."""
    (B, T, N, _), S = operands.query.shape, operands.key.shape[1]
    low, high = options.band or (-T, S)
    if T <= ROWS:
        return ROWS
    if (
        width > PANEL
        or operands.bias is not None
        or operands.query_segments is not None
        or per_logit_options(operands, options)
    ):
        return 2 * ROWS

    def time(tile: int) -> float:
        """Under a window, a taller tile visits more keys that its queries do not see."""
        waves = pl.cdiv(B * N * pl.cdiv(T, tile), target_device().sm_count)
        return waves * tile * min(S, round_up(max(high - low, 0) + tile, 2 * ROWS)) / _NARROW_SPEEDS[tile]

    return min(_NARROW_SPEEDS, key=time)


def _key_tile(operands: Operands, options: Options, widths: tuple[int, int], query_tile: int) -> int:
    (B, T, N, _), bias = operands.query.shape, operands.bias
    has_large_bias = bias is not None and 1 not in bias.shape[2:] and bias.dtype.itemsize != 2
    lacks_registers = query_tile == 256 or has_large_bias or _loads_many_columns(operands, options)
    # Wider keys leave no room for more stages, or for merging splits.
    is_unsplit = options.config is None and B * N * pl.cdiv(T, query_tile) >= target_device().sm_count
    lacks_room = widths[0] > (192 if is_unsplit else 128) or widths[1] > 128
    return 64 if lacks_registers or lacks_room or operands.key.shape[1] <= 64 else 128


def _loads_many_columns(operands: Operands, options: Options) -> bool:
    """Whether a step holds a matrix of the `score_mod`, or more than one array that varies along the keys."""
    positions = options.score_mod.are_positions if options.score_mod else ()
    pairs = zip(operands.score_operands, positions, strict=True)
    loaded = [x for x, is_position in pairs if x.shape[3] != 1 and not is_position]
    count = len(loaded) + (operands.bias is not None) + (options.dropout is not None)
    return count > 1 or any(x.shape[2] != 1 for x in loaded)


def _longest_span(operands: Operands, options: Options) -> int:
    T, S = operands.query.shape[1], operands.key.shape[1]
    low, high = options.band or (-T, S)
    return max(0, min(S, high - low + 2 * ROWS, T + high))


def _key_splits(items: int, steps: int) -> tuple[int, bool]:
    """As many as fit on the chip at once and have enough steps to pay for the merge, and whether it is global.

    Clusters merge faster, but they have eight blocks at most, and large ones leave SMs idle.
    """
    device = target_device()
    fitting = [size for size in range(2, 9) if items <= resident_clusters(device, size)]
    clustered = max((size for size in fitting if steps >= 4 * size), default=1)
    apart = max(1, min(device.sm_count // items, steps // 4))
    if pl.cdiv(steps, apart) + _STEPS_OF_GLOBAL_MERGE < pl.cdiv(steps, clustered):
        return apart, True
    return clustered, False


def obstacle(operands: Operands, options: Options) -> str | None:
    """Why the kernels cannot take this call, or None if they can."""
    query, value = operands.query, operands.value
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"the inputs are {query.dtype}, not bfloat16 or float16"
    if options.score_mod and options.score_mod.obstacle:
        return options.score_mod.obstacle
    for name, size in (("query", query.shape[3]), ("value", value.shape[3])):
        if size % 8 or size > _LARGEST_HEAD:
            return f"the head dimension of {name} is {size}, not a multiple of 8 up to {_LARGEST_HEAD}"
    if max(query.shape[1], value.shape[1]) > _LONGEST:
        return f"a sequence is longer than {_LONGEST} tokens"
    plan, limit = forward_plan(operands, options), target_device().shared_memory_per_block
    B, T, N, _ = query.shape
    if plan.key_splits > 1 and B * N * pl.cdiv(T, plan.query_tile) > target_device().max_grid[1]:
        return f"{options.config} needs more clusters than a grid holds; so many queries need no key_splits"
    if plan.shared_memory > limit:
        return f"{options.config} needs {plan.shared_memory} bytes of shared memory, and a block has {limit}"
    if _spare_registers(plan.query_tile, plan.key_tile, plan.value_width) < 24:
        return f"{options.config} needs more registers than a thread has; choose smaller tiles"
    return None
