"""Quantised products and the recipes: on XLA, on the kernels' path with their definitions, and on a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cluster import Quantized, dot_general, matmul, quantize
from tests.ops.matmul.cases import BF16, E4M3, F16, F32, assert_same, config
from tests.ops.quantize import cases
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
from tests.support.accuracy import assert_accurate

CASES = [
    Case(GROUPS, k=200, bias=True, gradients=True),
    Case(GPTQ, rows=F16, out=F32, operation="gated", transposed=True, gradients=True),
    Case(MXFP4, operation="ragged", transposed=True, bias=True, gradients=True),
    Case(COLUMNS, operation="moe", rows=F16, n=48, k=64, bias=True, gradients=True),
    Case(SQUARES, rows=ROW_BLOCKS, k=200, batch=(2,), bias=True, gradients=True),
    Case(SQUARES, rows=ROW_BLOCKS, operation="ragged", bias=True, gradients=True),
    RecipeCase("float8_rows", layout="tt", extras=True),
    RecipeCase("float8_blocks", tokens=(2, 70), gated=True, dtype=F16, extras=True),
]
LARGE = {"m": 300, "n": 1600, "k": 1216}
ON_A_GPU = [
    *(
        Case(x, 16, 4160, 2304, transposed=flag)
        for x in (GROUPS, MXFP4, COLUMNS, SQUARES)
        for flag in (False, True)
    ),
    *(
        Case(x, **LARGE, transposed=flag, gradients=True)
        for x in (GPTQ, MXFP4, COLUMNS)
        for flag in (False, True)
    ),
    Case(
        Format(UINT4, None, 1, E8M0, UINT4), n=642, k=531, transposed=True, gradients=True
    ),  # Padded scales.
    Case(GROUPS, **LARGE, config=config(256, 128, cluster_n=2)),
    Case(GROUPS, n=264, k=4160, transposed=True, config=config(24, 64, cluster_k=3)),
    Case(Format(INT4, 16, 1, BF16, INT4), **LARGE, rows=F16, config=config(64, 192)),
    Case(MXFP4, **LARGE, operation="moe", transposed=True, gradients=True),
    Case(SQUARES, **LARGE, rows=ROW_BLOCKS, transposed=True, operation="gated"),
    Case(SQUARES, **LARGE, rows=ROW_BLOCKS, transposed=True, operation="ragged"),
    Case(ROW_BLOCKS, **LARGE, rows=ROW_BLOCKS, transposed=True, config=config(128, 256, cluster_n=2)),
    Case(WHOLE_ROWS, **LARGE, rows=WHOLE_ROWS, operation="gated"),
    *(  # Upright tiles.
        Case(x, **LARGE, rows=rows, operation=operation, bias=True, out=out, config=tile)
        for x, rows, operation, out, tile in [
            (SQUARES, ROW_BLOCKS, "matmul", None, config(192, 128)),
            (SQUARES, ROW_BLOCKS, "matmul", F32, config(128, 128, cluster_n=2)),
            (SQUARES, ROW_BLOCKS, "gated", F16, config(192, 64, split_k=2)),
            (SQUARES, ROW_BLOCKS, "ragged", None, config(192, 128)),
            (WHOLE_ROWS, WHOLE_ROWS, "gated", None, config(128, 64, cluster_m=2)),
        ]
    ),
    *(  # Scales that multiply the sums.
        Case(x, 40, 1600, 1216, "gated", transposed=True, rows=rows, config=config(tile_m, 128))
        for x, rows, tile_m in [(GPTQ, F16, 24), (Format(UINT4, 128, 1, F32, UINT4), BF16, 40)]
    ),
    *(RecipeCase(x, (2, 600), 1416, 1100, "nt", gated=True) for x in ("float8_rows", "float8_blocks")),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_accurate(case, implementation):
    case.check(implementation=implementation)


@pytest.mark.slow
def test_plain_code_needs_the_larger_factor_for_one_tokens_router_weights(monkeypatch):
    case = Case(Format(INT8, 128, 1, E8M0, F32), 1, 498, 224, "moe", bias=True, gradients=True)
    with jax.default_device(jax.devices("cpu")[0]):
        case.check(implementation="xla")
        monkeypatch.setattr(cases, "_factor", lambda *_: 2)
        with pytest.raises(AssertionError, match=r"^shares"):
            case.check(implementation="xla")


@pytest.mark.gpu
@pytest.mark.parametrize("case", ON_A_GPU, ids=str)
def test_many_tiles(case):
    case.check()


@pytest.mark.parametrize(
    ("dtype", "scale_dtype", "rows", "transposed"),
    [(INT4, F32, BF16, True), (UINT4, F16, F16, False), (E2M1, E8M0, BF16, False), (INT8, BF16, BF16, True)],
)
def test_every_code_is_exact(dtype, scale_dtype, rows, transposed, implementation):
    codes = (np.arange(64 * 256).reshape(64, 256) * 37 % 257 % (1 << jax.dtypes.itemsize_bits(dtype))).astype(
        np.uint8
    )
    scales = np.resize([0.25, 1, 4], (2, 256)).astype(scale_dtype)
    zero_points = np.resize([0, 15, 8], (2, 256)).astype(UINT4) if dtype == UINT4 else None
    w = Quantized(codes.view(dtype), scales, zero_points)
    stored = jax.tree.map(np.transpose, w) if transposed else w
    product = jax.jit(lambda *x: matmul(*x, transpose_b=transposed, implementation=implementation))
    assert_same(product(np.eye(64, dtype=rows), stored), real_values(w).astype(rows))


@pytest.mark.parametrize("rows", [16, 256])
def test_powers_of_two_of_any_size_scale_float4_exactly(rows, implementation):
    """A thin tile takes each step's largest scale out of the others."""
    rng, k = np.random.default_rng(0), 512
    exponents = np.arange(-110, 110)[:, None] + rng.integers(-12, 12, (220, k // 32))
    codes = rng.integers(0, 16, (220, k), np.uint8).view(E2M1)
    scales = (2.0**exponents).astype(E8M0)
    scales[7, 3] = np.nan
    w, picked = Quantized(codes, scales), rng.permutation(k)[:rows]
    product = jax.jit(lambda *x: matmul(*x, transpose_b=True, implementation=implementation))
    expected = real_values(w).T[picked]
    expected[:, 7] = np.nan
    np.testing.assert_array_equal(np.float64(product(np.eye(k, dtype=BF16)[picked], w)), expected)


def _with_an_outlier_and_zeros():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(130, 200)), 0.01 * rng.normal(size=(200, 260))
    a[3], b[128:, 128:256], b[5, 7] = 0, 0, 1e4
    return a.astype(BF16), b.astype(BF16)


@pytest.mark.parametrize("dtype", [INT4, E4M3])
def test_an_outlier_harms_only_its_block(dtype, implementation):
    a, b = _with_an_outlier_and_zeros()
    product = jax.jit(
        lambda b: matmul(a, quantize(b, dtype, block=(128, 128)), implementation=implementation)
    )
    ours, calm = product(b), product(np.where(b > 1, 0, b).astype(BF16))
    assert np.isfinite(np.float32(ours)).all()
    assert_same(ours[:, 128:], calm[:, 128:])
    np.testing.assert_allclose(np.float32(ours[:, 7]), 1e4 * np.float32(a[:, 5]), rtol=0.02, atol=1)


@pytest.mark.parametrize("recipe", ["float8_rows", "float8_blocks"])
def test_a_recipe_keeps_zeros_and_confines_nan(recipe, implementation):
    a, b = _with_an_outlier_and_zeros()
    spoiled = a.copy()
    spoiled[4, 150], spoiled[6, 0] = np.nan, np.inf
    product = jax.jit(lambda a: matmul(a, b, recipe=recipe, implementation=implementation))
    ours, clean = np.float32(product(spoiled)), np.float32(product(a))
    assert np.isfinite(clean).all() and not clean[3].any() and np.isnan(ours[[4, 6]]).all()
    assert_same(*(np.delete(x, [4, 6], 0) for x in (ours, clean)))


def test_a_scale_that_is_nan_spoils_its_column_alone(implementation):
    scales = np.full((2, 32), 127, np.uint8)
    scales[1, 3] = 255
    w = Quantized(np.ones((64, 32), E2M1), scales.view(E8M0))
    ours = np.float32(matmul(np.ones((2, 64), BF16), w, implementation=implementation))
    np.testing.assert_array_equal(ours, np.where(np.arange(32) == 3, np.nan, 64)[None].repeat(2, 0))


def test_dot_general_takes_a_recipe(implementation):
    case = RecipeCase("float8_blocks", tokens=(2, 70))
    x, _, d_out = arguments = case.arguments()

    def by_heads(x):
        numbers = (((2,), (0,)), ((), ()))
        out = dot_general(
            x["a"], x["b"].reshape(-1, 2, 68), numbers, recipe=case.recipe, implementation=implementation
        )
        return out.reshape(d_out.shape)

    out, pull_back = jax.vjp(jax.jit(by_heads), x)
    case.assert_right(arguments, {"out": out} | pull_back(d_out)[0])


def test_vmap_over_weights_and_over_rows(implementation):
    case = Case(GPTQ, batch=(3,))
    _, x, _ = case.arguments()
    product = lambda rows, w: matmul(rows, w, implementation=implementation)
    rows, exact = np.stack([x["x"], -x["x"]]), real_values(x["x"]) @ real_values(x["w"])
    ours = jax.jit(jax.vmap(jax.vmap(product, (None, 0)), (0, None)))(rows, x["w"])
    plain = jnp.matmul(x["x"], x["w"].dequantize(BF16))
    assert_accurate(ours, np.stack([exact, -exact]), np.stack([plain, -plain]))
