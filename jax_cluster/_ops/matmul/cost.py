"""The cost model that ranks the configs of a problem."""

import functools
import itertools
from collections.abc import Iterator

from jax.experimental.pallas import cdiv

from jax_cluster._hardware import DeviceInfo
from jax_cluster._ops.matmul.config import MatmulConfig
from jax_cluster._ops.matmul.plan import PANEL, Plan, Problem


@functools.lru_cache(maxsize=1024)
def candidates(problem: Problem, device: DeviceInfo) -> tuple[MatmulConfig, ...]:
    """The configs that can run `problem` on `device` and are worth trying, the fastest by the model first."""
    plans = (Plan(problem, config, device) for config in _configs(problem, device))
    return tuple(
        plan.config for plan in sorted((plan for plan in plans if not plan.obstacle), key=microseconds)
    )


def _configs(problem: Problem, device: DeviceInfo) -> Iterator[MatmulConfig]:
    steps = cdiv(problem.k * problem.itemsize, 128)
    for tile_n, (cluster_m, cluster_n) in itertools.product((64, 128, 192, 256), ((1, 1), (1, 2), (2, 1))):
        unit = PANEL if problem.transpose_a else 8 * cluster_n
        for tile_m in _tile_heights(problem.m, unit, cluster_m):
            blocks = problem.batch * cdiv(problem.m, tile_m) * cdiv(problem.n, tile_n)
            most = max(1, min(2 * device.sm_count // blocks, steps // 2))
            splits = [(parts, 1) for parts in (1, 2, 3, 4) if parts <= most]
            splits += [(1, parts) for parts in (*range(2, 9), 10, 12, 16, 24, 32, 64) if parts <= most]
            for cluster_k, split_k in splits:
                yield MatmulConfig(
                    tile_m=tile_m,
                    tile_n=tile_n,
                    cluster_m=cluster_m,
                    cluster_n=cluster_n,
                    cluster_k=cluster_k,
                    split_k=split_k,
                )


def _tile_heights(m: int, unit: int, cluster_m: int) -> list[int]:
    """For each number of tiles, the least height that covers `m` rows with them."""
    counts = {cdiv(m, height * cluster_m) for height in range(max(unit, 32), 257, unit)}
    return sorted({unit * cdiv(m, count * cluster_m * unit) for count in counts})


def microseconds(plan: Plan) -> float:
    problem, config = plan.problem, plan.config
    columns = plan.tile_n * problem.branches
    blocks = min(plan.workers * plan.cluster_size, plan.device.sm_count)
    tensor = columns * max(plan.tile_m, 24 + 0.75 * plan.tile_m) / 32 * (1.1 if plan.consumers == 1 else 1)
    ragged = lambda length: 1 if length * problem.itemsize % 128 == 0 else 1.6
    a_rows = (
        plan.tile_m
        / config.cluster_n
        * (1 if plan.row_classes > 1 else ragged(problem.m if problem.transpose_a else problem.k))
    )
    b_rows = columns / config.cluster_m * ragged(problem.k if problem.transpose_b else problem.n)
    l2 = (a_rows + b_rows) * 128 / min(64, 5500 / blocks)
    step = (tensor**4 + l2**4) ** 0.25 * (1.005 if plan.pair > 1 else 1)
    main = plan.waves * (plan.steps * problem.terms * step + 300 + 2 * plan.tile_m) / 1650
    traffic = problem.batch * (
        (problem.m + problem.n * problem.branches) * problem.k * problem.itemsize * problem.terms
    )
    time = 2 + max(main, traffic / 3e6) + plan.stored_rows * columns / 16000
    if config.cluster_k > 1:
        time += plan.waves * (1 + plan.tile_m * columns / 16000)
    if config.split_k > 1:
        time += 2.5 + problem.batch * problem.m * problem.n * problem.branches * config.split_k * 8 / 4e6
    return time
