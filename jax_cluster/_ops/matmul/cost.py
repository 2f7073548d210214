"""The cost model that ranks the configs of a problem."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from jax.experimental.pallas import cdiv

from jax_cluster._hardware import DeviceInfo
from jax_cluster._ops.matmul.config import MatmulConfig
from jax_cluster._ops.matmul.plan import PANEL, Plan, Problem
from jax_cluster.primitives.smem import SWIZZLE_BYTES


@dataclasses.dataclass(frozen=True)
class Rates:
    """Fitted to timings of random shapes and configs. Times are in cycles, unless named otherwise."""

    cycles_per_us: float = 1850
    throttling: float = 0.0934
    launch_us: float = 1.64
    cluster_launch_us: float = 0.56
    wgmma: float = 8.21
    lone_consumer: float = 0.0363
    pairing: float = 0.0119
    request: float = 0.278
    request_when_busy: float = 2.4
    straddling: float = 0.551
    multicast_request: float = 0.785
    latency: float = 1010
    tile: float = 242
    held_output: float = 0.00693
    exposed_output: float = 0.0426
    last_output: float = 0.0665
    memory_bytes: float = 2.88e6
    written_byte: float = 0.834
    exchange_us: float = 0.998
    exchanged_byte: float = 0.0354
    split_slowdown: float = 0.31
    second_kernel_us: float = 0.568
    partial_bytes: float = 5.08e6
    promotion: float = 0.231
    sharpness: float = 9.37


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
        unit = PANEL if problem.transpose_a else 8 * cluster_n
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
    for rows in {problem.m, problem.m // problem.row_classes}:
        counts = {cdiv(rows, height * cluster_m) for height in range(max(unit, 16), 257, unit)}
        heights |= {unit * cdiv(rows, count * cluster_m * unit) for count in counts}
    return sorted(heights)


def microseconds(plan: Plan, rates: Rates = RATES) -> float:
    problem, config, device = plan.problem, plan.config, plan.device
    longest = lambda *times: sum(time**rates.sharpness for time in times) ** (1 / rates.sharpness)
    columns = plan.tile_n * problem.branches
    busy = min(1, plan.tiles * plan.cluster_size / plan.waves / device.sm_count)

    tensor = columns * (plan.tile_m + rates.wgmma) / 32
    tensor *= 1 + rates.lone_consumer * (plan.consumers == 1) + rates.promotion * problem.promotes
    tensor *= (1 + rates.throttling * busy * problem.flops / (problem.flops + 2e10)) * (
        1 + rates.pairing * (plan.pair > 1)
    )

    def lines(length: int) -> float:
        return 1 + rates.straddling * (1 - math.gcd(length * problem.itemsize, 128) / 128)

    a_lines = 1 if plan.row_classes > 1 else lines(problem.m if problem.transpose_a else problem.k)
    b_lines = lines(problem.k if problem.transpose_b else problem.n)
    requests = plan.tile_m * a_lines * rates.multicast_request ** math.log2(config.cluster_n)
    requests += columns * b_lines * rates.multicast_request ** math.log2(config.cluster_m)
    loads = requests * (
        rates.request + busy * (rates.request_when_busy + rates.split_slowdown * (config.cluster_k > 1))
    )
    step = longest(
        tensor, loads, rates.latency / (min(plan.stages, 8) - 1) if plan.items > plan.stages else 0
    )

    out_bytes = sum(dtype.itemsize for dtype in problem.result_dtypes)
    tile_bytes = plan.stored_rows * plan.tile_n * out_bytes
    held = min(tile_bytes, max(0, plan.spare_registers) * 4 * 128 * plan.consumers)
    between = rates.tile + held * rates.held_output + (tile_bytes - held) * rates.exposed_output
    compute = (plan.waves * plan.items * step + (plan.waves - 1) * between) / rates.cycles_per_us

    outputs = problem.batch * config.split_k * problem.m * problem.n * out_bytes
    inputs = (
        problem.batch
        * problem.terms
        * (problem.m + problem.n * problem.branches)
        * problem.k
        * problem.itemsize
    )
    traffic = inputs + rates.written_byte * outputs * (plan.waves - 1) / plan.waves
    memory = traffic / rates.memory_bytes * min(1, 0.3 + 0.7 * traffic / device.l2_bytes)
    time = rates.launch_us + rates.cluster_launch_us * (plan.cluster_size > 1) + longest(compute, memory)
    time += tile_bytes * rates.last_output / rates.cycles_per_us
    if config.cluster_k > 1:
        exchanged = plan.tile_m * columns * 4
        time += plan.waves * (rates.exchange_us + exchanged * rates.exchanged_byte / rates.cycles_per_us)
        time += (plan.waves - 1) * rates.launch_us
    if config.split_k > 1:
        time += rates.second_kernel_us + outputs / rates.partial_bytes
    return time
