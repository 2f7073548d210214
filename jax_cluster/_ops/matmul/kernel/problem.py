"""What the choice of a config depends on."""

import dataclasses
import math

import jax
import numpy as np

from jax_cluster._ops.matmul.kernel.scales import Grid
from jax_cluster._ops.matmul.operands import FLOAT32, Operands, Options, dimensions
from jax_cluster._ops.quantize.array import Quantized

LINE_BYTES = 128  # Of the caches.
_TMA_STRIDE_BYTES = 16


def bytes_of(dtype: np.dtype) -> float:
    return jax.dtypes.itemsize_bits(dtype) / 8


def padded_length(length: int, itemsize: float) -> int:
    """Rows that TMA cannot step over are padded. Long ones may then as well fill their cache lines."""
    size = length * itemsize
    if size % _TMA_STRIDE_BYTES == 0:
        return length
    unit = LINE_BYTES if size > 8 * LINE_BYTES else _TMA_STRIDE_BYTES
    return int((size + -size % unit) // itemsize)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    m: int
    n: int
    k: int
    batch: int = 1
    itemsize: int = 2
    transpose_a: bool = False
    transpose_b: bool = False
    gathers: bool = False  # The rows of `a` are loaded by index.
    disjoint_tiles: bool = False  # No element may be computed twice, as when the results are added up.
    terms: int = 1  # Products that are summed.
    branches: int = 1  # Products that the activation combines.
    promotes: bool = False  # Each step's float8 sum is added to a float32 total.
    codes: np.dtype | None = None  # The dtype of `b`, if the consumers widen it.
    grids: tuple[
        tuple[str, Grid], ...
    ] = ()  # The quantised factors' numbers for each block, by the factor's name.
    result_dtypes: tuple[np.dtype, ...]
    residual_dtype: np.dtype | None = None  # Of the epilogue's operands that have the output's shape, if any.
    residuals: int = 1  # How many there are then. Each result leaves through the buffers of one.
    row_vectors: int = 0
    column_vectors: int = 0

    @classmethod
    def of(cls, operands: Operands, options: Options, begins_at_any_row: bool = False) -> "Problem":
        m, n, k = dimensions(operands, options)
        branches = 2 if operands.gated else 1
        kept = () if options.preactivation_dtype is None else (options.preactivation_dtype,) * branches
        matrices = operands.for_epilogue("row column").values()
        if operands.up is not None:
            kept = (options.out_dtype,)
        assert len(matrices) <= 1 or [x.dtype for x in matrices] == [options.out_dtype, *kept]
        a, b, grids = operands.a, operands.b, list[tuple[str, Grid]]()
        if isinstance(a, Quantized):
            grids += [("a", grid) for grid in Grid.of_left(a, begins_at_any_row)]
        if isinstance(b, Quantized):
            of_b = Grid.of_right(b, options.transpose_b, a.dtype)
            grids += [(name, grid) for name in ("b", "b2")[:branches] for grid in of_b]
        is_float8 = a.dtype.itemsize == 1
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
            disjoint_tiles=bool(grids),  # So that they begin where blocks do.
            promotes=is_float8 and (bool(grids) or not options.fast_accumulation),
            codes=b.dtype if grids and not is_float8 else None,
            grids=tuple(grids),
            result_dtypes=(options.out_dtype, *kept),
            residual_dtype=next((x.dtype for x in matrices), None),
            residuals=max(len(matrices), 1),
            row_vectors=len(operands.for_epilogue("row")),
            column_vectors=len(operands.for_epilogue("column")),
        )

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k * self.terms * self.branches

    @property
    def b_itemsize(self) -> float:
        return self.itemsize if self.codes is None else bytes_of(self.codes)

    @property
    def input_bytes(self) -> int:
        per_depth = self.m * self.itemsize + self.n * self.branches * self.b_itemsize
        return int(self.batch * self.terms * per_depth * self.k)

    @property
    def output_bytes(self) -> int:
        return self.batch * self.m * self.n * sum(dtype.itemsize for dtype in self.result_dtypes)

    @property
    def gains_upright(self) -> bool:
        """Whether wgmma should take `a` on its left, in a float8 product whose steps are added up one by one.

        Each thread then has two rows, and so two of `a`'s scales in place of dozens. And both branches are one wgmma.
        """
        of_b = [grid for name, grid in self.grids if name != "a"]
        has_cause = len(of_b) < len(self.grids) or self.branches > 1
        return self.promotes and has_cause and not self.gathers and all(x.block.outer > 1 for x in of_b)

    def alignment(self, length: int) -> int:
        """In bytes, up to a cache line, of every row of an operand whose rows have this length."""
        return math.gcd(padded_length(length, self.itemsize) * self.itemsize, LINE_BYTES)

    @property
    def row_classes(self) -> list[int]:
        """The numbers of interleaved classes into which the rows of `a` can be dealt, the most useful first.

        TMA is slow on rows that start within a cache line, and with a ragged K most do. But rows that are a class
        apart are off by the same amount, so a tile can take the rows of one class and start K that much early.
        """
        if self.transpose_a or self.row_vectors or self.grids or self.k * self.itemsize % _TMA_STRIDE_BYTES:
            return [1]
        return [n for n in (8, 4, 2, 1) if self.m % n == 0 and n * self.alignment(self.k) <= LINE_BYTES]

    def without_epilogue(self) -> "Problem":
        """The first of two kernels, which leaves float32 sums."""
        return dataclasses.replace(
            self,
            result_dtypes=(FLOAT32,) * self.branches,
            residual_dtype=None,
            row_vectors=0,
            column_vectors=0,
        )
