"""Everything static about one launch: tile counts, registers and shared memory."""

import dataclasses
import functools
import math

import numpy as np
from jax.experimental.pallas import cdiv

from jax_cluster._hardware import DeviceInfo
from jax_cluster._ops.matmul.config import MatmulConfig
from jax_cluster._ops.matmul.operands import FLOAT32, Operands, Options, dimensions
from jax_cluster.primitives.cluster import resident_clusters
from jax_cluster.primitives.smem import SWIZZLE_BYTES

KNOBS: dict = {}

PANEL = 64  # Columns of the output per wgmma.
_ALIGNMENT = 1024  # Of every buffer in shared memory.
_TMA_STRIDE_BYTES = 16
_BARRIER_BYTES = 1024
_BAND_COLUMNS = 2048  # A wave of tiles this wide is about square, so it reads the fewest bytes.
_MOST_USEFUL_STAGES = 8
_STEPS_TO_HIDE_TWO_LOADS = 10

# By the number of consumer warpgroups: a thread's registers, and how many of them may hold data.
_REGISTERS = {1: (None, 200), 2: (232, 196), 3: (160, 128)}
PRODUCER_REGISTERS = {1: None, 2: 40, 3: 32}


def padded_length(length: int, itemsize: int) -> int:
    """Rows that TMA cannot step over are padded. Long ones may then as well fill their cache lines."""
    size = length * itemsize
    if size % _TMA_STRIDE_BYTES == 0:
        return length
    unit = SWIZZLE_BYTES if size > 8 * SWIZZLE_BYTES else _TMA_STRIDE_BYTES
    return (size + -size % unit) // itemsize


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """What the choice of a config depends on."""

    m: int
    n: int
    k: int
    batch: int = 1
    itemsize: int = 2
    transpose_a: bool = False
    transpose_b: bool = False
    terms: int = 1  # Products that are summed.
    branches: int = 1  # Products that the activation combines.
    promotes: bool = False  # Each step's float8 sum is added to a float32 total.
    activation: bool = False
    result_dtypes: tuple[np.dtype, ...]
    residual_dtype: np.dtype | None = None
    row_vector: bool = False
    column_vectors: int = 0

    @classmethod
    def of(cls, operands: Operands, options: Options) -> "Problem":
        m, n, k = dimensions(operands, options)
        branches = 2 if operands.gated else 1
        kept = () if options.preactivation_dtype is None else (options.preactivation_dtype,) * branches
        is_vector = lambda x: x is not None and x.shape[-1] > 1
        return cls(
            m=m,
            n=n,
            k=k,
            batch=math.prod(operands.batch_shape),
            itemsize=operands.a.dtype.itemsize,
            transpose_a=options.transpose_a,
            transpose_b=options.transpose_b,
            terms=1 if operands.a2 is None else 2,
            branches=branches,
            promotes=operands.a.dtype.itemsize == 1 and not options.fast_accumulation,
            activation=options.activation is not None,
            result_dtypes=(options.out_dtype, *kept),
            residual_dtype=None if operands.residual is None else operands.residual.dtype,
            row_vector=is_vector(operands.scale_a),
            column_vectors=sum(map(is_vector, (operands.scale_b, operands.bias, operands.bias2))),
        )

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k * self.terms * self.branches

    def alignment(self, length: int) -> int:
        """In bytes, up to a cache line, of every row of an operand whose rows have this length."""
        return math.gcd(padded_length(length, self.itemsize) * self.itemsize, SWIZZLE_BYTES)

    @property
    def row_classes(self) -> list[int]:
        """The numbers of interleaved classes into which the rows of `a` can be dealt, the most useful first.

        TMA is slow on rows that start within a cache line, and with a ragged K most do. But rows that are a class
        apart are off by the same amount, so a tile can take the rows of one class and start K that much early.
        """
        if self.transpose_a or self.row_vector or self.k * self.itemsize % _TMA_STRIDE_BYTES:
            return [1]
        return [n for n in (8, 4, 2, 1) if self.m % n == 0 and n * self.alignment(self.k) <= SWIZZLE_BYTES]

    def without_epilogue(self) -> "Problem":
        """The first of two kernels, which leaves float32 sums."""
        return dataclasses.replace(
            self,
            activation=False,
            result_dtypes=(FLOAT32,) * self.branches,
            residual_dtype=None,
            row_vector=False,
            column_vectors=0,
        )


class Plan:
    """A config applied to a problem. `obstacle` says why it cannot run, if so."""

    def __init__(self, problem: Problem, config: MatmulConfig, device: DeviceInfo) -> None:
        self.problem = problem = problem.without_epilogue() if config.split_k > 1 else problem
        self.config, self.device = config, device
        self.tile_m, self.tile_n = config.tile_m, config.tile_n
        self.tile_k = SWIZZLE_BYTES // problem.itemsize
        self.consumers = 2 if config.tile_n == 256 else config.tile_n // PANEL
        self.panels = config.tile_n // PANEL // self.consumers  # Of each consumer.
        self.pair = config.cluster_m * config.cluster_n
        self.cluster_size = self.pair * config.cluster_k
        self.consumer_registers, self._data_registers = _REGISTERS[self.consumers]
        # A transposed `a` can be one wide operand only if TMA can tile it, which it cannot with ragged edges.
        self.a_in_panels = problem.transpose_a and bool(problem.m % PANEL or problem.k % 8)
        self.a_is_tiled = problem.transpose_a and not self.a_in_panels

        self.row_classes = self._row_classes()
        self.a_alignment = (
            problem.alignment(problem.m if problem.transpose_a else problem.k) * self.row_classes
        )
        self.steps = self._steps(self.row_classes)
        self.items = self.steps * problem.terms  # Slots of the ring that one tile passes through.
        self.tiles_per_class = self._tiles_per_class(self.row_classes)
        # From here on a tile is the work of a whole cluster.
        self.tile_rows = self.row_classes * self.tiles_per_class
        self.tile_columns = cdiv(problem.n, self.tile_n * config.cluster_n)
        self.tiles = problem.batch * config.split_k * self.tile_rows * self.tile_columns
        self.waves = cdiv(self.tiles, resident_clusters(device, self.cluster_size))
        # The sums of `cluster_k` overwrite the ring, so there a block has one tile.
        self.workers = self.tiles if config.cluster_k > 1 else cdiv(self.tiles, self.waves)
        bands = cdiv(
            self.tile_columns * self.tile_n * config.cluster_n,
            KNOBS.get("band", _BAND_COLUMNS) // problem.branches,
        )
        self.band = KNOBS.get("bandtiles") or cdiv(self.tile_columns, bands)
        # TMA is slow to fill in zeros, so tiles at the edges move inwards and store some elements a second time.
        self.last_row = max(0, 8 * cdiv(problem.m // self.row_classes, 8) - self.tile_m)
        self.last_column = max(0, 8 * cdiv(problem.n, 8) - self.tile_n)
        self.overlaps = (self.tiles_per_class * config.cluster_m - 1) * self.tile_m > self.last_row or (
            self.tile_columns * config.cluster_n - 1
        ) * self.tile_n > self.last_column
        self.stored_rows = 8 * cdiv(self.tile_m // 8, config.cluster_k)  # Of a tile, by each block.

    def _row_classes(self) -> int:
        """The most that cost no further tile, and hardly any further step."""
        return next(
            classes
            for classes in self.problem.row_classes
            if classes * self._tiles_per_class(classes) == self._tiles_per_class(1)
            and self._steps(classes) <= 1.03 * self._steps(1)
            and classes <= KNOBS.get("classes", 8)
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
    def accumulator_registers(self) -> int:
        return (self.panels * self.problem.branches + self.problem.promotes) * self.tile_m // 2

    @property
    def spare_registers(self) -> int:
        problem = self.problem
        if problem.promotes:
            return 0
        addresses = 8 * (problem.row_vector + problem.column_vectors + len(problem.result_dtypes) - 1)
        return max(
            0, self._data_registers - self.accumulator_registers - addresses - 4 * (self.consumers == 3)
        )

    @property
    def holding_registers(self) -> int:
        """Those in which a finished tile may wait while the next is multiplied."""
        return 0 if self.workers == self.tiles else self.spare_registers

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.tile_n * self.problem.branches) * SWIZZLE_BYTES

    @functools.cached_property
    def stages(self) -> int:
        """As many as are useful and fit beside the least staging."""
        room = self.device.shared_memory_per_block - self._epilogue_bytes(*self._stagings[-1])
        useful = min(_MOST_USEFUL_STAGES, self.items * self.waves)
        return self.config.stages or max(2, min(useful, room // self.stage_bytes))

    @property
    def _stagings(self) -> list[tuple[int, int]]:
        """The choices of (rows stored together, buffers for them), from the best to the smallest."""
        rows = self.stored_rows
        return [(min(64, rows), 4), (min(64, rows), 2), (min(32, rows), 2)]

    @functools.cached_property
    def _staging(self) -> tuple[int, int]:
        room = self.device.shared_memory_per_block - self._ring_bytes
        return next((s for s in self._stagings if self._epilogue_bytes(*s) <= room), self._stagings[-1])

    @property
    def piece_rows(self) -> int:
        return self._staging[0]

    @property
    def staging_buffers(self) -> dict[np.dtype, int]:
        """How many pieces of each dtype a consumer can have in shared memory."""
        return self._buffers(*self._staging)

    def _buffers(self, piece_rows: int, most: int) -> dict[np.dtype, int]:
        pieces, dtypes = self.panels * cdiv(self.stored_rows, piece_rows), self.problem.result_dtypes
        counts = {dtype: min(most, pieces * dtypes.count(dtype)) for dtype in dtypes}
        if (residual := self.problem.residual_dtype) is not None:
            # The output leaves through its buffers. Up to half of it can wait in registers instead.
            in_registers = min(pieces // 2, self.spare_registers * 8 // (piece_rows * residual.itemsize))
            long_enough = self.items >= _STEPS_TO_HIDE_TWO_LOADS and not KNOBS.get("whole")
            counts[residual] = pieces - (in_registers if most == 2 and long_enough else 0)
        return counts

    def _epilogue_bytes(self, piece_rows: int, most: int) -> int:
        staging = sum(dtype.itemsize * count for dtype, count in self._buffers(piece_rows, most).items())
        vectors = self.problem.column_vectors
        if self.problem.row_vector:
            vectors += cdiv(self.consumers * cdiv(self.stored_rows, 128) * 128 * 4, _ALIGNMENT)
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
