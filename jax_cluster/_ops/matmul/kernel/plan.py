"""Everything static about one launch: tile counts, registers and shared memory."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_cluster._ops.matmul.blocks import WHOLE
from jax_cluster._ops.matmul.config import MatmulConfig
from jax_cluster._ops.matmul.kernel.problem import Problem
from jax_cluster._ops.matmul.kernel.rates import has_fast_memory
from jax_cluster._ops.matmul.kernel.scales import GridTile
from jax_cluster._ops.matmul.operands import FLOAT32
from jax_cluster._pipeline.formats import VECTOR_BOX
from jax_cluster._pipeline.registers import PANEL, ROWS
from jax_cluster._pipeline.roles import Registers
from jax_cluster._pipeline.staging import Piece, PieceStaging
from jax_cluster._runtime.arguments import cdiv
from jax_cluster._runtime.hardware import DeviceInfo
from jax_cluster.primitives.cluster import SMS_PER_GPC, resident_clusters
from jax_cluster.primitives.smem import SWIZZLE_BYTES

UPRIGHT_HEIGHTS = (2 * ROWS, 3 * ROWS)
_ALIGNMENT = 1024  # Of every buffer in shared memory.
_BARRIER_BYTES = 1024
_BAND_COLUMNS = 2048  # A wave of tiles this wide is about square, so it reads the fewest bytes.
_USEFUL_STAGES = 8
_USEFUL_RING_BYTES = 160 << 10
_MOST_STEPS_FOR_ALIGNMENT = 1.03
_STEPS_TO_HIDE_TWO_LOADS = 10
_LARGEST_WIDENED_STAGE = 52 << 10  # Four fit.
_SCALING_REGISTERS = 12
_POWER_REGISTERS = 16
_WIDENING_REGISTERS = 48  # For the weights that are being multiplied, and for the next.

# By the number of consumer warpgroups: each role's registers, and how many of a consumer's may hold data.
_REGISTERS = {1: (None, 200), 2: (Registers(40, 232), 196), 3: (Registers(32, 160), 128)}


class Plan:
    """A config applied to a problem. `obstacle` says why it cannot run, if so."""

    def __init__(self, problem: Problem, config: MatmulConfig, device: DeviceInfo) -> None:
        self.problem = problem = problem.without_epilogue() if config.split_k > 1 else problem
        self.config, self.device = config, device
        self.tile_m, self.tile_n = config.tile_m, config.tile_n
        self.tile_k = SWIZZLE_BYTES // problem.itemsize if problem.codes is None else self._widened_depth()
        # The consumers divide the tile's rows, and not its columns.
        self.is_upright = (
            problem.gains_upright
            and config.tile_m in UPRIGHT_HEIGHTS
            and config.tile_n * problem.branches == 2 * PANEL
            and config.cluster_k == 1
        )
        self.consumers = 2 if config.tile_n == 256 else config.tile_n // PANEL
        self.panels = config.tile_n // PANEL // self.consumers  # Of each consumer.
        if self.is_upright:
            self.consumers, self.panels = config.tile_m // ROWS, config.tile_n // PANEL
        self.sharers = config.cluster_m * config.cluster_n  # Blocks that multicast to each other.
        self.cluster_size = self.sharers * config.cluster_k
        self.registers, self._data_registers = _REGISTERS[self.consumers]
        # A transposed `a` can be one wide operand only if TMA can tile it, which it cannot with ragged edges.
        self.a_in_panels = problem.transpose_a and bool(problem.m % PANEL or problem.k % 8)
        self.a_is_tiled = problem.transpose_a and not self.a_in_panels

        self.row_classes = self._row_classes()
        a_row = problem.m if problem.transpose_a else problem.k
        self.a_alignment = problem.alignment(a_row) * self.row_classes
        self.steps_per_term = self._steps(self.row_classes)
        self.steps = self.steps_per_term * problem.terms  # Of the pipeline, for one tile.
        self.tiles_per_class = self._tiles_per_class(self.row_classes)
        # From here on a tile is the work of a whole cluster.
        self.tile_rows = self.row_classes * self.tiles_per_class
        self.tile_columns = cdiv(problem.n, self.tile_n * config.cluster_n)
        self.tiles = problem.batch * config.split_k * self.tile_rows * self.tile_columns
        self.waves = cdiv(self.tiles, resident_clusters(device, self.cluster_size))
        # The sums of `cluster_k` overwrite the ring, so there a block has one tile.
        self.workers = self.tiles if config.cluster_k > 1 else cdiv(self.tiles, self.waves)
        self.band = self._band()
        # Of a tile, by each consumer.
        self.stored_rows = 8 * cdiv(self.tile_m // 8, self.consumers if self.is_upright else config.cluster_k)
        # TMA is slow to fill in zeros, so a tile at an edge moves inwards, as far as a 16-byte boundary allows.
        self.last_row = max(0, 8 * cdiv(problem.m // self.row_classes, 8) - self.tile_m)
        self.last_column = max(0, 8 * cdiv(problem.n, 8) - self.tile_n)

    @property
    def overlaps(self) -> bool:
        """Whether some tile moves inwards, and so stores elements that its neighbour stores too."""
        row = (self.tiles_per_class * self.config.cluster_m - 1) * self.tile_m
        column = (self.tile_columns * self.config.cluster_n - 1) * self.tile_n
        return (row > self.last_row or column > self.last_column) and not self.problem.disjoint_tiles

    @property
    def alternates(self) -> bool:
        """Whether every other tile walks K backwards, starting on what L2 has just seen.

        Tiles that store the same element must sum it in the same order.
        """
        return not self.overlaps and not self.problem.grids

    def _widened_depth(self) -> int:
        """Memory bounds thin tiles, and reads long rows of codes fastest."""
        problem = self.problem
        longest = min(SWIZZLE_BYTES / problem.b_itemsize, max(PANEL, problem.k))
        return next(
            depth
            for depth in (4 * PANEL, 2 * PANEL, PANEL)
            if depth == PANEL or (depth <= longest and self._factor_bytes(depth) <= _LARGEST_WIDENED_STAGE)
        )

    def _factor_bytes(self, depth: int) -> int:
        problem = self.problem
        return int(
            depth * (self.tile_m * problem.itemsize + self.tile_n * problem.branches * problem.b_itemsize)
        )

    @functools.cached_property
    def grid_tiles(self) -> list[tuple[str, GridTile]]:
        """In the order of their streams, which follow the factors'."""
        return [
            (name, GridTile(grid, self.tile_m if name == "a" else self.tile_n, self.tile_k))
            for name, grid in self.problem.grids
        ]

    @property
    def scaled_depth(self) -> int | None:
        """If widened codes are multiplied as they are, over so much of K at a time. Their scale then takes the sums."""
        grids = {grid.field: grid for _, grid in self.problem.grids}
        if self.problem.codes is None:
            return None
        if grids["scales"].block.depth % PANEL:
            return self.tile_k if self.has_step_powers else None
        if "zero_points" in grids and grids["zero_points"].dtype == FLOAT32:
            return None
        if grids["scales"].block.depth == WHOLE and self.problem.terms == 1:
            return WHOLE
        depth = math.gcd(grids["scales"].block.depth, self.tile_k)
        # There are then at most half as many sums as codes.
        return depth if 2 * self.tile_m <= depth else None

    @property
    def has_step_powers(self) -> bool:
        return any(grid.joins_bias for _, grid in self.problem.grids) and 4 * self.tile_m <= self.tile_k

    def _band(self) -> int:
        """The width, in tiles, of the bands through which the tiles are taken."""
        problem, columns = self.problem, self.tile_n * self.problem.branches
        fits_l2 = 2 * (problem.input_bytes + problem.output_bytes) <= self.device.l2_bytes
        if self.cluster_size == 1 and (self.waves == 1 or fits_l2):
            # Consecutive blocks share a GPC, to which L2 sends a line once if several of them ask together.
            widths = [width for width in (2, 4, 8, 16) if width < self.tile_columns] + [self.tile_columns]
            return min(widths, key=lambda width: (self.distinct_rows(width, self.tile_m, columns), -width))
        bands = cdiv(self.tile_columns * columns * self.config.cluster_n, _BAND_COLUMNS)
        return cdiv(self.tile_columns, bands)

    def distinct_rows(self, band: int, of_a: float, of_b: float) -> float:
        """Per block, of the rows that the blocks of one GPC load in a step. Only for blocks without clusters."""
        down = min(self.tile_rows, max(1, SMS_PER_GPC / band))
        return of_a / min(self.tile_columns, SMS_PER_GPC / down) + of_b / down

    def _row_classes(self) -> int:
        """The most that cost no further tile, and hardly any further step."""
        return next(
            classes
            for classes in self.problem.row_classes
            if classes * self._tiles_per_class(classes) == self._tiles_per_class(1)
            and self._steps(classes) <= _MOST_STEPS_FOR_ALIGNMENT * self._steps(1)
        )

    def _steps(self, classes: int) -> int:
        earliest_start = (classes - 1) * self.problem.alignment(self.problem.k) // self.problem.itemsize
        return cdiv(
            self.problem.k + earliest_start, self.tile_k * self.config.split_k * self.config.cluster_k
        )

    def _tiles_per_class(self, classes: int) -> int:
        return cdiv(self.problem.m // classes, self.tile_m * self.config.cluster_m)

    @property
    def row_spans(self) -> list[tuple[int, int]]:
        """The first row and the number of rows of each wgmma that a tile's height takes."""
        # One wgmma must fit the registers given at launch, which are fewer with three consumers.
        widest = PANEL if self.a_in_panels else 192 if self.consumers == 3 else 256
        unit = PANEL if self.problem.transpose_a else 8
        size = unit * cdiv(self.tile_m, unit * cdiv(self.tile_m, widest))
        return [(start, min(size, self.tile_m - start)) for start in range(0, self.tile_m, size)]

    @property
    def heights(self) -> list[int]:
        """To which a tile with few rows can be cut, ascending. If there are several, a tile is one of `row_spans`."""
        return [self.tile_m]

    @property
    def mean_cut(self) -> float:
        """The share of a whole tile's time that a tile takes on average."""
        return 1

    def cut_to(self, height: int, rows: jax.Array) -> jax.Array:
        """Whether `height` is the least that has room for `rows`, or for a whole tile of them."""
        lower = max((other for other in self.heights if other < height), default=0)
        return (rows > lower) & (jnp.minimum(rows, self.tile_m) <= height)

    @property
    def accumulator_registers(self) -> int:
        problem, products = self.problem, self.panels * self.problem.branches
        if self.is_upright:
            return 2 * ROWS
        has_partial_sums = problem.promotes or self.scaled_depth not in (None, WHOLE)
        sums = (products + has_partial_sums) * self.tile_m // 2
        if problem.codes is not None:
            return sums + _WIDENING_REGISTERS + _POWER_REGISTERS * self.has_step_powers
        return sums + _SCALING_REGISTERS * (bool(problem.grids) and problem.branches > 1)

    @property
    def spare_registers(self) -> int:
        problem = self.problem
        if problem.promotes or problem.grids:
            return 0
        # Each further array costs some addresses, and three consumers leave none to spare for them.
        arrays = problem.row_vectors + problem.column_vectors + len(problem.result_dtypes) - 1
        addresses = 12 * arrays + 4 * (self.consumers == 3)
        return max(0, self._data_registers - self.accumulator_registers - addresses)

    @property
    def holding_registers(self) -> int:
        """Those in which a finished tile may wait while the next is multiplied."""
        return 0 if self.workers == self.tiles else self.spare_registers

    @property
    def stage_bytes(self) -> int:
        return self._factor_bytes(self.tile_k) + sum(tile.bytes for _, tile in self.grid_tiles)

    @functools.cached_property
    def stages(self) -> int:
        """As many as are useful and fit beside the least staging."""
        room = self.device.shared_memory_per_block - self._epilogue_bytes(*self._stagings[-1])
        # Few blocks need deep rings to keep the memory busy. With a block on every SM that only slows it down.
        depth = _USEFUL_STAGES * (2 if 2 * self.workers * self.cluster_size <= self.device.sm_count else 1)
        if depth == _USEFUL_STAGES and self._needs_short_ring:
            depth = min(depth, max(4, _USEFUL_RING_BYTES // self.stage_bytes))
        useful = min(depth, self.steps * self.waves)
        return self.config.stages or max(2, min(useful, room // self.stage_bytes))

    @property
    def _needs_short_ring(self) -> bool:
        """Memory bounds thin tiles, and on an H100 one row of tiles twice as tall, unless L2 holds the operands."""
        problem = self.problem
        is_one_row = problem.batch == self.tile_rows == 1 and not problem.grids
        streams_once = is_one_row and problem.input_bytes > self.device.l2_bytes
        return self.tile_m <= (2 * PANEL if streams_once and not has_fast_memory(self.device) else PANEL)

    @property
    def lags(self) -> bool:
        """Leaving a step's wgmmas in flight hides the wait for them, but a short ring cannot spare the slot."""
        return self.stages > 3 or self.consumers == 1

    @property
    def _stagings(self) -> list[tuple[int, int]]:
        """The choices of (rows stored together, buffers for them), from the best to the smallest."""
        rows = self.stored_rows
        return [(min(64, rows), 4), (min(64, rows), 2), (ROWS, 1) if self.is_upright else (min(32, rows), 2)]

    @functools.cached_property
    def _staging(self) -> tuple[int, int]:
        room = self.device.shared_memory_per_block - self._ring_bytes
        return next((s for s in self._stagings if self._epilogue_bytes(*s) <= room), self._stagings[-1])

    @functools.cached_property
    def pieces(self) -> tuple[Piece, ...]:
        """The parts of a consumer's sums that are finished and stored together."""
        rows, _ = self._staging
        return tuple(
            Piece(panel, start, min(rows, self.stored_rows - start))
            for start in range(0, self.stored_rows, rows)
            for panel in range(self.panels)
        )

    @functools.cached_property
    def staging(self) -> dict[np.dtype, PieceStaging]:
        """A consumer's buffers for the pieces of each dtype."""
        rows, most = self._staging
        buffers = self._buffers(rows, most).items()
        return {dtype: PieceStaging(n, rows, dtype, not self.is_upright) for dtype, n in buffers}

    @property
    def row_vector_length(self) -> int:
        """In shared memory, where it is made of whole copies."""
        return cdiv(self.stored_rows, VECTOR_BOX) * VECTOR_BOX

    def _buffers(self, piece_rows: int, most: int) -> dict[np.dtype, int]:
        pieces, dtypes = self.panels * cdiv(self.stored_rows, piece_rows), self.problem.result_dtypes
        counts = {dtype: min(most, pieces * dtypes.count(dtype)) for dtype in dtypes}
        if (residual := self.problem.residual_dtype) is not None:
            # The output leaves through its buffers. Up to half of it can wait in registers instead.
            each = self.problem.residuals
            in_registers = min(
                pieces // 2, self.spare_registers * 8 // (each * piece_rows * residual.itemsize)
            )
            long_enough = self.steps >= _STEPS_TO_HIDE_TWO_LOADS
            counts[residual] = each * (pieces - (in_registers if most == 2 and long_enough else 0))
        return counts

    def _epilogue_bytes(self, piece_rows: int, most: int) -> int:
        staging = sum(dtype.itemsize * count for dtype, count in self._buffers(piece_rows, most).items())
        row_vector = cdiv(self.consumers * self.row_vector_length * 4, _ALIGNMENT)
        vectors = (
            self.problem.column_vectors + self.problem.row_vectors * row_vector + len(self.problem.grids)
        )
        return self.consumers * staging * piece_rows * PANEL + vectors * _ALIGNMENT + _BARRIER_BYTES

    @property
    def _ring_bytes(self) -> int:
        sums = self.tile_m * self.tile_n * self.problem.branches * 4 if self.config.cluster_k > 1 else 0
        return max(self.stages * self.stage_bytes, sums)

    @property
    def shared_memory_bytes(self) -> int:
        return self._ring_bytes + self._epilogue_bytes(*self._staging)

    @property
    def obstacle(self) -> str | None:
        device = self.device
        if self.problem.transpose_a and self.tile_m % PANEL:
            return f"with a transposed left operand tile_m must be a multiple of {PANEL}"
        if self.problem.grids and (len(self.row_spans) > 1 or self.config.cluster_m > 1):
            return "with a quantised factor, cluster_m must be 1, and tile_m at most 256, or 192 if tile_n is 192"
        if self.accumulator_registers > self._data_registers:
            return (
                f"its accumulators need {self.accumulator_registers} registers a thread, and the limit is "
                f"{self._data_registers}; use a smaller tile"
            )
        if self.shared_memory_bytes > device.shared_memory_per_block:
            return (
                f"it needs {self.shared_memory_bytes} bytes of shared memory, and the {device.name} has "
                f"{device.shared_memory_per_block}; use fewer stages or a smaller tile"
            )
        if self.cluster_size > device.max_cluster_size:
            return f"its cluster has {self.cluster_size} blocks, and the limit is {device.max_cluster_size}"
        return None

    @property
    def name(self) -> str:
        config = self.config
        name = f"{self.tile_m}x{self.tile_n}_stages{self.stages}"
        if self.cluster_size > 1:
            name += f"_cluster{config.cluster_m}x{config.cluster_n}x{config.cluster_k}"
        return name + (f"_split{config.split_k}" if config.split_k > 1 else "")
