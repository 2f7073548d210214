"""The cost model that ranks the configs of a problem."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

from jax.experimental.pallas import cdiv

from jax_cluster._hardware import DeviceInfo
from jax_cluster._ops.matmul.config import MatmulConfig
from jax_cluster._ops.matmul.plan import PANEL, Plan, Problem
from jax_cluster.primitives.cluster import SMS_PER_GPC
from jax_cluster.primitives.ptx import WARPGROUP_THREADS
from jax_cluster.primitives.smem import SWIZZLE_BYTES

_SECTOR_BYTES = 32
_FLOPS_THAT_THROTTLE = 2e10


@dataclasses.dataclass(frozen=True)
class Rates:
    """Fitted to timings of many configs on random shapes. Times are in cycles, unless named otherwise."""

    cycles_per_us: float = 1770
    launch_us: float = 1.6
    cluster_launch_us: float = 0.365
    sharpness: float = 16  # Of the maximum over times that overlap.

    wgmma_rows: float = 5.09  # A wgmma's fixed cost, as further rows.
    lone_consumer: float = 0.034
    promotion: float = 0.173
    throttling: float = 0.0953  # Of the clock, when the whole chip works for long.
    multicast: float = 0.00457

    aligned_row: float = 1.04  # For TMA to fetch 128 bytes.
    straddling_row: float = 2.08  # More, if they lie across two cache lines.
    split_sector_row: float = 2.12  # And more again if they start within a 32-byte sector.
    missing_row: float = 8.14
    delivered_row: float = 0.224
    distinct_row: float = 4.63  # Per SM, to bring from L2 a row that no SM nearby wants too.
    distinct_straddling: float = 0.0773
    distinct_split_sector: float = 0.811
    chance_sharing: float = 0.555
    latency: float = 2030

    tile: float = 315
    held_byte: float = 0.0172
    exposed_byte: float = 0.0399
    last_byte: float = 0.0644
    first_byte: float = 0.0133
    stored_byte: float = 0.06
    memory_bytes_per_us: float = 3e6
    written_byte: float = 0.9
    ragged_written_byte: float = 0.3

    exchange_us: float = 0.378
    exchanged_byte: float = 0.0625
    second_kernel_us: float = 1.72
    partial_bytes_per_us: float = 7.46e6


RATES = Rates()


@functools.lru_cache(maxsize=1024)
def candidates(problem: Problem, device: DeviceInfo) -> tuple[MatmulConfig, ...]:
    """The configs that can run `problem` on `device` and are worth trying, the fastest by the model first."""
    plans = (Plan(problem, config, device) for config in _configs(problem, device))
    return tuple(
        plan.config for plan in sorted((plan for plan in plans if not plan.obstacle), key=microseconds)
    )


def _configs(problem: Problem, device: DeviceInfo) -> Iterator[MatmulConfig]:
    steps = cdiv(problem.k * problem.itemsize, SWIZZLE_BYTES)
    for tile_n, (cluster_m, cluster_n) in itertools.product(
        (64, 128, 192, 256), ((1, 1), (1, 2), (2, 1), (2, 2), (4, 1), (1, 4))
    ):
        unit = PANEL if problem.transpose_a else 8
        for tile_m in _tile_heights(problem, unit, cluster_m):
            blocks = problem.batch * cdiv(problem.m, tile_m) * cdiv(problem.n, tile_n)
            most = max(1, min(2 * device.sm_count // blocks, steps // 2))
            splits = [(parts, 1) for parts in (1, 2, 3, 4, 8) if parts * cluster_m * cluster_n <= 8]
            splits += [(1, parts) for parts in (*range(2, 9), 10, 12, 16, 24, 32, 64, 128)]
            for cluster_k, split_k in splits:
                if cluster_k * split_k <= most:
                    yield MatmulConfig(
                        tile_m=tile_m,
                        tile_n=tile_n,
                        cluster_m=cluster_m,
                        cluster_n=cluster_n,
                        cluster_k=cluster_k,
                        split_k=split_k,
                    )


def _tile_heights(problem: Problem, unit: int, cluster_m: int) -> list[int]:
    """For each number of tiles, the least height with which they cover all rows, or the rows of one class."""
    heights = set()
    for rows in (problem.m // classes for classes in problem.row_classes):
        counts = {cdiv(rows, height * cluster_m) for height in range(max(unit, 16), 385, unit)}
        heights |= {unit * cdiv(rows, count * cluster_m * unit) for count in counts}
    return sorted(heights)


def microseconds(plan: Plan, rates: Rates = RATES) -> float:
    problem, config = plan.problem, plan.config
    tile_bytes = plan.stored_rows * plan.tile_n * _result_bytes(problem)
    held = min(tile_bytes, plan.holding_registers * 4 * WARPGROUP_THREADS * plan.consumers)
    between_tiles = rates.tile + held * rates.held_byte + (tile_bytes - held) * rates.exposed_byte
    waiting = rates.latency / (plan.stages - 1) if plan.items > plan.stages else 0
    step = _overlapped(
        rates, _tensor_cycles(plan, rates), _tma_cycles(plan, rates), _l2_cycles(plan, rates), waiting
    )
    main_loops = plan.waves * plan.items * step + (plan.waves - 1) * between_tiles
    ends = plan.stage_bytes * rates.first_byte + tile_bytes * rates.last_byte

    stores = (plan.waves - 1) * tile_bytes * rates.stored_byte * _busy(plan)
    time = _overlapped(
        rates, _overlapped(rates, main_loops, stores) / rates.cycles_per_us, _memory_us(plan, rates)
    )
    time += ends / rates.cycles_per_us + rates.launch_us + rates.cluster_launch_us * (plan.cluster_size > 1)
    if config.cluster_k > 1:
        exchange = (
            plan.tile_m * plan.tile_n * problem.branches * 4 * rates.exchanged_byte / rates.cycles_per_us
        )
        time += plan.waves * (rates.exchange_us + exchange) + (plan.waves - 1) * rates.launch_us
    if config.split_k > 1:
        time += rates.second_kernel_us + _output_bytes(plan) / rates.partial_bytes_per_us
    return time


def _overlapped(rates: Rates, *times: float) -> float:
    """A soft maximum: what runs side by side still gets in each other's way."""
    return sum(time**rates.sharpness for time in times) ** (1 / rates.sharpness)


def _busy(plan: Plan) -> float:
    """The share of the SMs that work, on average."""
    return min(1, plan.tiles * plan.cluster_size / plan.waves / plan.device.sm_count)


def _tensor_cycles(plan: Plan, rates: Rates) -> float:
    """Of one step. A wgmma over a slot takes two cycles for each row."""
    problem = plan.problem
    rows = plan.tile_m + rates.wgmma_rows * len(plan.row_spans)
    cycles = 2 * rows * (plan.tile_n // PANEL) * problem.branches
    cycles *= 1 + rates.lone_consumer * (plan.consumers == 1) + rates.promotion * problem.promotes
    heat = _busy(plan) * problem.flops / (problem.flops + _FLOPS_THAT_THROTTLE)
    return cycles * (1 + rates.throttling * heat + rates.multicast * (plan.pair > 1))


def _alignments(plan: Plan) -> tuple[int, int]:
    """Of the rows of `a` and of `b`, in bytes."""
    problem = plan.problem
    return plan.a_alignment, problem.alignment(problem.k if problem.transpose_b else problem.n)


def _misaligned(alignment: int, straddling: float, split_sector: float) -> float:
    """The mean extra cost of a row."""
    return straddling * (1 - alignment / SWIZZLE_BYTES) + split_sector * max(0, 1 - alignment / _SECTOR_BYTES)


def _tma_cycles(plan: Plan, rates: Rates) -> float:
    """For one SM to issue its share of a step's loads. Rows past an edge are the slowest."""
    problem, config = plan.problem, plan.config
    cycles = (plan.tile_m + plan.tile_n * problem.branches) * rates.delivered_row
    sides = (
        (plan.tile_m, problem.m // plan.row_classes, config.cluster_n, 1),
        (plan.tile_n, problem.n, config.cluster_m, problem.branches),
    )
    for (rows, available, sharers, count), alignment in zip(sides, _alignments(plan), strict=True):
        present = min(rows, available)
        per_row = rates.aligned_row + _misaligned(alignment, rates.straddling_row, rates.split_sector_row)
        cycles += count * (present * per_row + (rows - present) * rates.missing_row) / sharers
    return cycles


def _l2_cycles(plan: Plan, rates: Rates) -> float:
    """For L2 to serve a step. Requests for the same line from one group of SMs are served once."""
    config = plan.config
    along_n, along_m = config.cluster_n, config.cluster_m
    if plan.cluster_size == 1:
        across = min(plan.band, SMS_PER_GPC)
        along_n, along_m = across, min(SMS_PER_GPC / across, plan.tile_rows) if plan.row_classes == 1 else 1
    else:
        along_n, along_m = (
            n * (1 + rates.chance_sharing * 8 / (1 + count))
            for n, count in ((along_n, plan.tile_rows), (along_m, plan.tile_columns))
        )
    of_a, of_b = (
        1 + _misaligned(x, rates.distinct_straddling, rates.distinct_split_sector) for x in _alignments(plan)
    )
    rows = plan.tile_m * of_a / along_n + plan.tile_n * plan.problem.branches * of_b / along_m
    return rows * rates.distinct_row * _busy(plan)


def _result_bytes(problem: Problem) -> int:
    return sum(dtype.itemsize for dtype in problem.result_dtypes)


def _output_bytes(plan: Plan) -> int:
    problem = plan.problem
    return problem.batch * plan.config.split_k * problem.m * problem.n * _result_bytes(problem)


def _memory_us(plan: Plan, rates: Rates) -> float:
    """For the bytes that must move during the main loops. A small problem finds most of them in L2."""
    problem = plan.problem
    rows = problem.batch * problem.terms * (problem.m + problem.n * problem.branches)
    per_written = rates.written_byte + rates.ragged_written_byte * bool(problem.n % PANEL)
    traffic = rows * problem.k * problem.itemsize + per_written * _output_bytes(plan) * (1 - 1 / plan.waves)
    return traffic / rates.memory_bytes_per_us * min(1, 0.3 + 0.7 * traffic / plan.device.l2_bytes)
