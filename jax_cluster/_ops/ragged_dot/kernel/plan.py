"""The plans of the grouped products. Sizes are not known yet, so each is that of a dense product of typical groups."""

import dataclasses
import functools
import itertools
import math

from jax.experimental.pallas import cdiv

from jax_cluster._ops.matmul.config import TILE_WIDTHS, MatmulConfig
from jax_cluster._ops.matmul.kernel import cost
from jax_cluster._ops.matmul.kernel.plan import Plan
from jax_cluster._ops.matmul.kernel.problem import Problem
from jax_cluster._ops.matmul.kernel.rates import REFERENCE_RATES
from jax_cluster._pipeline import gather
from jax_cluster._pipeline.registers import STRIP
from jax_cluster._runtime.hardware import DeviceInfo
from jax_cluster.primitives.cluster import resident_clusters
from jax_cluster.primitives.ptx import GATHERED_ROWS

_HEIGHTS = (16, 32, 48, 64, 96, 128, 160, 192, 256)
_CUTS = 4  # Each height adds a loop to the kernel.
_LEAST_CUT = 32  # A narrower wgmma takes as long, to read the weights.

# From timing some 50 configs of large grouped products on an H100.
_SAVED_BY_CUTS = 0.3  # Of the time of a group's last tile.
_OUT_OF_STEP = dataclasses.replace(REFERENCE_RATES, missed_sharing=1)  # Unequal tiles let the blocks drift.
_THIRD_CONSUMER_HANDICAP = 1.03
_MULTICAST_HANDICAP = 1.1  # It never gained more than 1%, where the model promises up to 8%.


class RowsPlan(Plan):
    def __init__(self, whole: Problem, groups: int, config: MatmulConfig, device: DeviceInfo) -> None:
        filled_groups = min(groups, whole.m)
        # The mean over sizes that are distributed exponentially: 1 for small groups, and for large ones half a
        # tile more than their rows fill.
        self._tiles_per_group = -1 / math.expm1(-config.tile_m * filled_groups / whole.m)
        rows = round(self._tiles_per_group) * config.tile_m
        super().__init__(
            dataclasses.replace(whole, m=rows, batch=whole.batch * filled_groups), config, device
        )
        most_tiles = whole.batch * (cdiv(whole.m, config.tile_m) + filled_groups - 1) * self.tile_columns
        self.workers = min(most_tiles, resident_clusters(device, self.cluster_size))

    @property
    def alternates(self) -> bool:
        """A row's result would then depend on the sizes of the groups before it."""
        return False

    @property
    def heights(self) -> list[int]:
        if len(self.row_spans) > 1 or self.problem.grids:
            return super().heights
        unit = max(_LEAST_CUT, 16 * cdiv(self.tile_m, 16 * _CUTS))
        return [*range(unit, self.tile_m, unit), self.tile_m]

    @property
    def obstacle(self) -> str | None:
        is_one_box = self.cluster_size == 1 and len(self.row_spans) == 1 and self.tile_m % GATHERED_ROWS == 0
        if self.problem.gathers and not is_one_box:
            return f"gathered rows need no cluster, and one wgmma of a multiple of {GATHERED_ROWS} rows"
        return super().obstacle

    @functools.cached_property
    def stages(self) -> int:
        return max(super().stages, gather.LEAST_STAGES * self.problem.gathers)

    @property
    def mean_cut(self) -> float:
        return 1 - _SAVED_BY_CUTS * (1 - 1 / len(self.heights)) / self._tiles_per_group

    @property
    def microseconds(self) -> float:
        modelled = cost.microseconds(self, _OUT_OF_STEP) * self._tiles_per_group / self.tile_rows
        modelled *= _THIRD_CONSUMER_HANDICAP if self.consumers == 3 else 1
        return modelled * (_MULTICAST_HANDICAP if self.sharers > 1 else 1)

    def _row_classes(self) -> int:
        return 1


class ContractionPlan(Plan):
    def __init__(self, whole: Problem, groups: int, config: MatmulConfig, device: DeviceInfo) -> None:
        # The remainder stays that of the whole array, since it decides whether TMA can tile `a`.
        rows = whole.k // groups // STRIP * STRIP + (whole.k % STRIP or STRIP)
        super().__init__(dataclasses.replace(whole, k=rows, batch=whole.batch * groups), config, device)
        self.workers = min(self.tiles, device.sm_count)

    @property
    def obstacle(self) -> str | None:
        return "a ragged contraction takes no clusters" if self.cluster_size > 1 else super().obstacle

    @property
    def microseconds(self) -> float:
        return cost.microseconds(self, REFERENCE_RATES)


def plan_with(
    whole: Problem, groups: int, config: MatmulConfig, device: DeviceInfo
) -> RowsPlan | ContractionPlan:
    """`whole` is the dense product of the same rows."""
    return (ContractionPlan if whole.transpose_a else RowsPlan)(whole, groups, config, device)


def candidates(whole: Problem, groups: int, device: DeviceInfo) -> list[MatmulConfig]:
    """The configs that can run, the fastest by the cost model first."""
    plans = (
        plan_with(whole, groups, MatmulConfig(tile_m=tile_m, tile_n=tile_n, cluster_n=cluster_n), device)
        for tile_m, tile_n, cluster_n in itertools.product(_HEIGHTS, TILE_WIDTHS, (1, 2))
        if cluster_n == 1 or whole.n > tile_n
    )
    return [
        plan.config for plan in sorted((x for x in plans if not x.obstacle), key=lambda x: x.microseconds)
    ]
