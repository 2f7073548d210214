"""The cost model that ranks the configs of a problem."""

import functools
import heapq
import itertools
import math
from collections.abc import Iterator

from jax_cluster._ops.matmul.config import TALLEST_TILE, TILE_WIDTHS, MatmulConfig
from jax_cluster._ops.matmul.kernel.plan import UPRIGHT_HEIGHTS, Plan
from jax_cluster._ops.matmul.kernel.problem import LINE_BYTES, Problem
from jax_cluster._ops.matmul.kernel.rates import REFERENCE_RATES, Rates, rates_for
from jax_cluster._pipeline.registers import PANEL
from jax_cluster._runtime.arguments import cdiv
from jax_cluster._runtime.hardware import DeviceInfo
from jax_cluster.primitives.cluster import resident_clusters
from jax_cluster.primitives.ptx import WARPGROUP_THREADS

_SECTOR_BYTES = 32
# Multicast pays where rows are misaligned or tiles are small. On large aligned products L2 already serves
# neighbouring SMs together, and keeping the blocks in step only costs time.
_MULTICASTS = ((1, 1), (1, 2), (2, 1), (2, 2), (4, 1), (1, 4))
_SPLITS = (  # As (cluster_k, split_k).
    *((parts, 1) for parts in (1, 2, 3, 4, 8)),
    *((1, parts) for parts in (*range(2, 9), 10, 12, 16, 24, 32, 64, 128)),
)
CERTAIN_GAIN = 0.06  # About the error of the model between two configs.
_FEW_USES = 128  # Of an operand's element, on average.

# For quantised products: estimates from timings on an H200, and no part of the fit.
_WIDENED_WEIGHTS = {1: 15, 2: 20, 3: 21}  # That an SM widens in a cycle, by its number of consumers.
_WIDENING = {"int4": 1, "uint4": 1, "float4_e2m1fn": 1.2}  # Its cost, by format. For 8 bits it is 1.25.
_SAVED_BY_SCALING_SUMS, _SAVED_BY_POWERS = 0.25, 0.1
_UPRIGHT_PAIRS = 0.035  # What upright tiles gain when two share the tile of `a`.
_NOT_UPRIGHT = 1.25  # The slowdown where a problem `gains_upright`.


@functools.lru_cache(maxsize=256)
def candidates(problem: Problem, device: DeviceInfo) -> tuple[MatmulConfig, ...]:
    """The configs that can run `problem` on `device` and are worth trying, the default first."""
    return tuple(ranked(problem, device))


def ranked(problem: Problem, device: DeviceInfo) -> Iterator[MatmulConfig]:
    """`candidates`, one at a time.

    The cards have the same SMs. So unless memory is the bound, the reference's favourite stays the first if this
    card's model expects little more of its own: a small predicted gain is often a loss.
    """
    rates = _rates(problem, device)
    by_time = _by_time(problem, device, rates)
    is_bound_by_memory = problem.m * problem.n <= _FEW_USES * (problem.m + problem.n)
    if rates is REFERENCE_RATES or is_bound_by_memory or not (own := next(by_time, None)):
        yield from by_time
        return
    known = next(_by_time(problem, device, REFERENCE_RATES))
    own_us, known_us = (microseconds(Plan(problem, x, device), rates) for x in (own, known))
    first = own if own_us < (1 - CERTAIN_GAIN) * known_us else known
    yield first
    yield from (config for config in itertools.chain([own], by_time) if config != first)


def _by_time(problem: Problem, device: DeviceInfo, rates: Rates) -> Iterator[MatmulConfig]:
    """A config is modelled only once its bound is below the next best time."""
    queue = [
        (_least_microseconds(problem, x, device, rates), False, i, x)
        for i, x in enumerate(_configs(problem, device))
    ]
    heapq.heapify(queue)
    while queue:
        _, is_modelled, number, config = heapq.heappop(queue)
        if is_modelled:
            yield config
        elif not (plan := Plan(problem, config, device)).obstacle:
            heapq.heappush(queue, (microseconds(plan, rates), True, number, config))


def _rates(problem: Problem, device: DeviceInfo) -> Rates:
    return REFERENCE_RATES if problem.grids else rates_for(device)


def _least_microseconds(problem: Problem, config: MatmulConfig, device: DeviceInfo, rates: Rates) -> float:
    """No more than `microseconds`: the main loops' wgmmas, or their loads, and the launches."""
    columns, parts = config.tile_n * problem.branches, config.split_k * config.cluster_k
    tiles = cdiv(problem.m, config.tile_m * config.cluster_m) * cdiv(
        problem.n, config.tile_n * config.cluster_n
    )
    resident = resident_clusters(device, config.cluster_m * config.cluster_n * config.cluster_k)
    waves = cdiv(problem.batch * config.split_k * tiles, resident)
    step = max(rates.least_step, 2 * columns // PANEL * config.tile_m) * (1 - _UPRIGHT_PAIRS)
    if problem.codes is None:
        step = max(step, (config.tile_m + columns) * rates.delivered_row)
    steps = problem.terms * problem.k * problem.itemsize / LINE_BYTES / parts
    return (
        waves * steps * step / rates.cycles_per_us
        + rates.launch_us
        + rates.second_kernel_us * (config.split_k > 1)
    )


def _configs(problem: Problem, device: DeviceInfo) -> Iterator[MatmulConfig]:
    steps = cdiv(int(problem.k * problem.b_itemsize), LINE_BYTES)
    for tile_n, (cluster_m, cluster_n) in itertools.product(TILE_WIDTHS, _MULTICASTS):
        for tile_m in _tile_heights(problem, cluster_m):
            tiles = problem.batch * cdiv(problem.m, tile_m) * cdiv(problem.n, tile_n)
            most_parts = max(1, min(2 * device.sm_count // tiles, steps // 2))
            for cluster_k, split_k in _SPLITS:
                if cluster_k * split_k <= most_parts:
                    yield MatmulConfig(
                        tile_m=tile_m,
                        tile_n=tile_n,
                        cluster_m=cluster_m,
                        cluster_n=cluster_n,
                        cluster_k=cluster_k,
                        split_k=split_k,
                    )


def _tile_heights(problem: Problem, cluster_m: int) -> list[int]:
    """For each number of tiles, the least height with which they cover all rows, or the rows of one class."""
    unit = PANEL if problem.transpose_a else 8
    heights = set()
    for rows in (problem.m // classes for classes in problem.row_classes):
        counts = {cdiv(rows, height * cluster_m) for height in range(max(unit, 16), TALLEST_TILE + 1, unit)}
        heights |= {unit * cdiv(rows, count * cluster_m * unit) for count in counts}
    return sorted(heights | set(UPRIGHT_HEIGHTS if problem.gains_upright else ()))


def microseconds(plan: Plan, rates: Rates | None = None) -> float:
    """The modelled time, which is meant for ranking."""
    problem, config = plan.problem, plan.config
    rates = rates or _rates(problem, plan.device)
    tile_bytes = plan.stored_rows * plan.tile_n * sum(dtype.itemsize for dtype in problem.result_dtypes)
    exposed = max(0, tile_bytes / plan.consumers - plan.holding_registers * 4 * WARPGROUP_THREADS)
    main_loops = plan.waves * plan.steps * _step_cycles(plan, rates) * plan.mean_cut
    main_loops += (plan.waves - 1) * (rates.tile + exposed * rates.exposed_byte)
    stores = (plan.waves - 1) * tile_bytes * rates.stored_byte * _busy(plan)

    cycles = _overlapped(rates.sharpness, main_loops, stores, _memory_us(plan, rates) * rates.cycles_per_us)
    cycles += plan.stage_bytes * rates.first_byte + tile_bytes * rates.last_byte
    fixed_us = rates.launch_us + rates.cluster_launch_us * (plan.cluster_size > 1)
    fixed_us += rates.consumer_us * plan.consumers + rates.drain_us * (plan.sharers > 1)
    if config.cluster_k > 1:  # Every wave starts new blocks.
        cycles += plan.waves * plan.tile_m * plan.tile_n * problem.branches * 4 * rates.exchanged_byte
        fixed_us = plan.waves * (fixed_us + rates.exchange_us)
    if config.split_k > 1:
        fixed_us += (
            rates.second_kernel_us + config.split_k * problem.output_bytes / rates.partial_bytes_per_us
        )
    return cycles / rates.cycles_per_us + fixed_us


def _overlapped(sharpness: float, *times: float) -> float:
    """A soft maximum: what runs side by side still gets in each other's way."""
    longest = max(times)
    return longest * sum((time / longest) ** sharpness for time in times) ** (1 / sharpness)


def _busy(plan: Plan) -> float:
    """The share of the SMs that work, on average."""
    return min(1, plan.tiles * plan.cluster_size / plan.waves / plan.device.sm_count)


def _step_cycles(plan: Plan, rates: Rates) -> float:
    latency = rates.latency + rates.memory_latency * (2 * plan.problem.input_bytes > plan.device.l2_bytes)
    waiting = latency / (plan.stages - 1) if plan.steps * plan.waves > plan.stages else 0
    if plan.problem.codes is not None:
        return _overlapped(rates.step_sharpness, _widened_step_cycles(plan, rates), waiting)
    shorter, longer = sorted((_tma_cycles(plan, rates), _l2_cycles(plan, rates)))
    loading = longer + rates.serial_loading * shorter
    cycles = _overlapped(rates.step_sharpness, _multiply_cycles(plan, rates), loading, waiting)
    return cycles * (1 + rates.starved_ring * (plan.lags and plan.stages <= 3 < plan.steps))


def _widened_step_cycles(plan: Plan, rates: Rates) -> float:
    problem = plan.problem
    multiplying = _multiply_cycles(plan, rates) * plan.tile_k / PANEL
    widening = plan.tile_n * problem.branches * plan.tile_k / _WIDENED_WEIGHTS[plan.consumers]
    saved = _SAVED_BY_POWERS if plan.has_step_powers else _SAVED_BY_SCALING_SUMS * bool(plan.scaled_depth)
    widening *= _WIDENING.get(str(problem.codes), 1.25) - saved
    # Memory delivers a part of a line more slowly, byte for byte.
    row_bytes = (plan.tile_k if problem.transpose_b else plan.tile_n) * problem.b_itemsize
    loading = plan.stage_bytes / LINE_BYTES * rates.distinct_row * _busy(plan) / (1 + (plan.tile_m > PANEL))
    # The same warps widen and multiply, so the two overlap badly.
    return _overlapped(
        rates.step_sharpness,
        math.hypot(multiplying, widening),
        loading * max(1, LINE_BYTES / row_bytes) ** 0.5,
    )


def _multiply_cycles(plan: Plan, rates: Rates) -> float:
    """A wgmma over a slot takes two cycles a row. At the power limit only work counts, and idle SMs are free."""
    columns, spans = plan.tile_n * plan.problem.branches, len(plan.row_spans)
    per_row = 2 * columns // PANEL
    unthrottled = per_row * (plan.tile_m + rates.wgmma_rows * spans)
    if plan.problem.promotes:  # The more consumers, the likelier that one multiplies while another adds.
        unthrottled *= (
            1 + rates.promotion * (1 if plan.is_upright else plan.panels) * (2 / plan.consumers) ** 2
        )
    if plan.problem.gains_upright and not plan.is_upright:
        unthrottled *= _NOT_UPRIGHT
    work = (
        per_row * plan.tile_m
        + rates.row_energy * (plan.tile_m + columns)
        + rates.column_energy * columns * spans
    )
    stalls = rates.multicast * (plan.sharers > 1) + rates.further_span * (spans > 1)
    stalls -= _UPRIGHT_PAIRS * (plan.is_upright and plan.config.cluster_n == plan.cluster_size == 2)
    stalls += rates.short_ring * (not plan.lags)
    return max(rates.least_step, unthrottled, work * _busy(plan) * rates.power) * (1 + stalls)


def _alignments(plan: Plan) -> tuple[int, int]:
    """Of the rows of `a` and of `b`, in bytes."""
    problem = plan.problem
    return plan.a_alignment, problem.alignment(problem.k if problem.transpose_b else problem.n)


def _share_off(boundary: int, alignment: int) -> float:
    """Of rows with this alignment, the share that do not start on such a boundary."""
    return max(0, 1 - alignment / boundary)


def _tma_cycles(plan: Plan, rates: Rates) -> float:
    """For one SM to issue its share of a step's loads."""
    problem, config = plan.problem, plan.config

    def fetching(rows: int, available: int, alignment: int) -> float:
        per_row = rates.fetched_row + rates.straddling_row * _share_off(LINE_BYTES, alignment)
        per_row += rates.split_sector_row * _share_off(_SECTOR_BYTES, alignment)
        return min(rows, available) * per_row + max(0, rows - available) * rates.missing_row

    of_a, of_b = _alignments(plan)
    return (
        (plan.tile_m + plan.tile_n * problem.branches) * rates.delivered_row
        + fetching(plan.tile_m, problem.m // plan.row_classes, of_a) / config.cluster_n
        + fetching(plan.tile_n, problem.n, of_b) * problem.branches / config.cluster_m
    )


def _l2_cycles(plan: Plan, rates: Rates) -> float:
    """For L2 to serve a step. Requests for the same line from one GPC are served once."""
    config, heights = plan.config, (plan.tile_m, plan.tile_n * plan.problem.branches)
    of_a, of_b = (
        rows * (1 + rates.distinct_split_sector * _share_off(_SECTOR_BYTES, alignment))
        for rows, alignment in zip(heights, _alignments(plan), strict=True)
    )
    if plan.cluster_size == 1:
        rows = plan.distinct_rows(plan.band, of_a, of_b)
        rows += (rates.missed_sharing + rates.drift * (plan.waves > 1)) * (of_a / 2 + of_b - rows)
    else:  # Clusters are dealt to the GPCs in turn, so they meet only if there are few rows or columns of tiles.
        rows = of_a / config.cluster_n / (1 + rates.chance_sharing / (1 + plan.tile_rows))
        rows += of_b / config.cluster_m / (1 + rates.chance_sharing / (1 + plan.tile_columns))
        rows *= 1 + rates.both_multicast * (min(config.cluster_m, config.cluster_n) > 1)
    return rows * rates.distinct_row * _busy(plan)


def _memory_us(plan: Plan, rates: Rates) -> float:
    """For the bytes that must move during the main loops. A small problem finds many of them in L2."""
    problem = plan.problem
    written = plan.config.split_k * problem.output_bytes * (1 - 1 / plan.waves)
    traffic = problem.input_bytes + rates.written_byte * written
    if min(plan.tile_rows, plan.tile_columns) > 1:
        traffic *= 1 + rates.reread
    if plan.tile_n == PANEL and plan.waves > 1 and not problem.transpose_b:
        traffic *= 1 + rates.narrow_tile
    bytes_per_us = rates.memory_bytes_per_us / max(1, rates.saturating_share / _busy(plan)) ** 0.5
    return traffic / bytes_per_us * min(1, 0.3 + 0.7 * traffic / plan.device.l2_bytes)
