"""The real kernels on a CPU, with race detection. `test_code_loads.py` covers the PTX that the interpreter skips."""

import numpy as np
import pytest

from jax_cluster import matmul
from tests.ops.matmul.cases import BF16, E4M3, F16, F32, config
from tests.ops.quantize.cases import (
    COLUMNS,
    E2M1,
    E8M0,
    GPTQ,
    GROUPS,
    INT4,
    INT8,
    MXFP4,
    ROW_BLOCKS,
    SQUARES,
    UINT4,
    WHOLE_ROWS,
    Case,
    Format,
    RecipeCase,
    real_values,
)
from tests.support.interpreter import interpreted
from tests.support.marks import with_slow

pytestmark = pytest.mark.usefixtures("two_multiprocessors", "repeating_a_store_is_no_race")

CASES = [
    Case(MXFP4, n=288, k=512, transposed=True, operation="gated", gradients=True, config=config(24, 128)),
    Case(GPTQ, n=288, k=200, rows=F16, bias=True, config=config(8, 256)),
    Case(Format(INT4, 32), m=200, n=72, k=448, transposed=True, config=config(256, 128)),
    Case(SQUARES, m=200, n=136, operation="ragged", rows=ROW_BLOCKS, bias=True, config=config(128, 128)),
    RecipeCase("float8_blocks", n=144, k=144),
]
SLOW_CASES = [
    Case(SQUARES, m=40, n=264, k=600, operation="ragged", transposed=True, rows=ROW_BLOCKS),
    Case(SQUARES, m=200, rows=ROW_BLOCKS, operation="gated", bias=True, out=F32, config=config(192, 64)),
    Case(WHOLE_ROWS, m=150, rows=WHOLE_ROWS, operation="gated", config=config(128, 64)),
    Case(
        Format(UINT4, 128, 1, F16, UINT4), k=640, transposed=True, operation="gated", config=config(16, 128)
    ),
    Case(GROUPS, k=1280, transposed=True, config=config(24, 64, split_k=2)),
    Case(Format(UINT4, None, 1, E8M0, UINT4), n=72, k=130, transposed=True, gradients=True),
    Case(Format(E2M1, 16, 1, E8M0), k=600, config=config(16, 256)),
    Case(COLUMNS, n=400, out=F32, gradients=True, config=config(24, 192)),
    Case(Format(INT8, 48, 5, BF16, F32), batch=(2,), config=config(16, 64, cluster_n=2)),
    Case(SQUARES, n=400, transposed=True, gradients=True, config=config(16, 192)),
    Case(GROUPS, operation="moe", n=96, k=160, gradients=True),
    Case(ROW_BLOCKS, rows=ROW_BLOCKS, m=100, n=264, config=config(40, 256)),
    Case(WHOLE_ROWS, rows=WHOLE_ROWS, operation="gated", transposed=True),
    Case(SQUARES, rows=E4M3, operation="gated", config=config(24, 128, split_k=2)),
    RecipeCase("float8_rows", (128,), k=192, gated=True, layout="nt"),
    RecipeCase("float8_blocks", tokens=(2, 70), gated=True, dtype=F16),
]


@pytest.mark.parametrize("case", with_slow(CASES + SLOW_CASES, *SLOW_CASES), ids=str)
def test_accurate(case):
    case.check(interpreted)


def test_a_float32_scale_does_not_shrink_the_weights():
    """Its first bfloat16 term alone is about 2**-8.5 too small on average, which the accuracy rule lets pass."""
    w = Format(INT4, 32).draw(np.random.default_rng(0), (64, 64), depth_is_last=True)
    product = interpreted(lambda *x: matmul(*x, transpose_b=True, implementation="kernel"))
    ours, exact = np.float64(product(np.eye(64, dtype=BF16), w)), real_values(w).T
    assert abs(np.abs(ours).sum() / np.abs(exact).sum() - 1) < 2**-11
