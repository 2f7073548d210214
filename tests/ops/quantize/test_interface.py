"""`Quantized` and `quantize`, and the errors and fallbacks of the products that take them."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cluster import Quantized, dot_general, gated_matmul, matmul, moe_mlp, quantize, ragged_dot
from jax_cluster._ops.quantize.reference import code_range
from tests.ops.matmul.cases import BF16, E4M3, F16, F32, config
from tests.ops.quantize.cases import E2M1, E8M0, INT4, INT8, UINT4, Case, Format, real_values

X = np.random.default_rng(0).normal(size=(2, 200, 6)).astype(np.float32)
X[0, 128:, 1], X[1, :, 2] = 0, X[1, :, 2] + 5
ROWS, CODES, SCALES = np.ones((4, 64), BF16), np.ones((64, 32), INT8), np.ones((2, 32), F32)
W, W8 = Quantized(CODES, SCALES), Quantized(CODES.astype(E4M3), SCALES)
stacked = lambda w: jax.tree.map(lambda x: x[None], w)


@pytest.mark.parametrize(
    ("dtype", "zero_points", "scale_dtype"),
    [
        (INT8, False, F32),
        (INT4, False, BF16),
        (UINT4, True, F16),
        (INT8, True, F32),
        (E4M3, False, F32),
        (E2M1, False, E8M0),
    ],
)
def test_each_value_gets_its_nearest_code(dtype, zero_points, scale_dtype):
    q = quantize(X, dtype, block=(128, 1), zero_points=zero_points, scale_dtype=scale_dtype)
    assert (q.shape, q.dtype, q.scales.shape, q.scales.dtype) == (X.shape, dtype, (2, 2, 6), scale_dtype)
    codes = np.arange(1 << jax.dtypes.itemsize_bits(dtype), dtype=np.uint8).view(dtype)
    every = [
        real_values(Quantized(np.full(X.shape, x), q.scales, q.zero_points, block=q.block)) for x in codes
    ]
    np.testing.assert_allclose(abs(real_values(q) - X), np.nanmin(abs(every - X), 0), rtol=0, atol=1e-6)
    np.testing.assert_array_equal(q.dequantize(F32), real_values(q).astype(F32))
    assert not real_values(q)[0, 128:, 1].any()

    block, (lowest, highest) = X[:, :128], code_range(jnp.dtype(dtype))
    span = block.max(1).clip(0) - block.min(1).clip(None, 0)
    wanted = span / (highest - lowest) if zero_points else abs(block).max(1) / highest
    wanted = 2 ** np.ceil(np.log2(wanted)) if scale_dtype == E8M0 else wanted
    np.testing.assert_allclose(
        real_values(q.scales)[:, 0], wanted, rtol=2**-8 if scale_dtype != F32 else 1e-6
    )


def test_extreme_blocks():
    x = np.float32([[1, np.nan], [1, np.inf], [3e38, -3e38], [1e-30, 0], [1, -1]])
    real = np.asarray(quantize(x, UINT4, block=(None,), zero_points=True).dequantize())
    assert np.isnan(real[:2]).all()
    np.testing.assert_allclose(real[2:], x[2:], rtol=0.07)
    saturated = quantize(np.float32([1e9, -1e9, 1e-12]), INT8, block=(1,), scale_dtype=F16).dequantize()
    np.testing.assert_array_equal(saturated, [127 * 65504, -128 * 65504, 0])


def test_it_is_a_pytree_whose_layers_can_be_scanned():
    q = quantize(X, INT4, block=(128, None))
    assert pickle.loads(pickle.dumps(q)).block == (128, None)
    np.testing.assert_array_equal(jax.lax.map(Quantized.dequantize, q), q.dequantize())
    specs = Quantized(jax.P("x"), jax.P(), block=q.block)
    assert jax.tree.structure(specs) == jax.tree.structure(q)


def test_one_scale_may_serve_several_matrices(implementation):
    w = Quantized(np.ones((4, 64, 32), INT4), np.float32([2, 3]).reshape(2, 1, 1))
    np.testing.assert_array_equal(
        matmul(ROWS, w, implementation=implementation)[:, 0, 0], [128, 128, 192, 192]
    )


def test_empty_operands(implementation):
    empty = quantize(np.zeros((0, 32), F32), INT4, block=(128, 1))
    assert matmul(ROWS[:0], W, implementation=implementation).shape == (0, 32)
    for w, recipe in ((empty, None), (np.zeros((0, 32), BF16), "float8_blocks")):
        out = matmul(ROWS[:, :0], w, recipe=recipe, implementation=implementation)
        np.testing.assert_array_equal(out, np.zeros((4, 32)))


ERRORS = {
    "must be one of int8, int4, uint4": lambda: Quantized(CODES.astype(np.uint8), SCALES),
    "scales of a Quantized must be floating": lambda: Quantized(CODES, SCALES.astype(np.int32)),
    "must have the rank of its values": lambda: Quantized(CODES, SCALES[0]),
    "must divide axis 0 evenly": lambda: Quantized(CODES[:63], SCALES),
    "needs 4 scales along axis 0": lambda: Quantized(CODES, SCALES, block=(16, 1)),
    "must have the shape of its scales": lambda: Quantized(CODES, SCALES, SCALES[:1]),
    "block must be a tuple": lambda: quantize(X, INT8, block=128),
    "a size in block must be at least 1": lambda: quantize(X, INT8, block=(0,)),
    "has more axes than x": lambda: quantize(X[0, 0], INT8, block=(1, 1)),
    "dtype must be one of": lambda: quantize(X, jnp.float8_e5m2, block=()),
    "needs zero_points=True": lambda: quantize(X, UINT4, block=()),
    "zero_points needs an integer dtype": lambda: quantize(X, E4M3, block=(), zero_points=True),
    "scale_dtype must be": lambda: quantize(X, INT8, block=(), scale_dtype=INT8),
    "the scales of b must divide axis 1": lambda: matmul(ROWS, jax.tree.map(lambda x: x[:, : len(x) + 1], W)),
    "b is quantised, and so must have at least two axes": lambda: matmul(
        ROWS, Quantized(CODES[0], SCALES[0])
    ),
    "beside a Quantized, a must be floating": lambda: matmul(ROWS.astype(INT8), W),
    "rhs cannot be a Quantized": lambda: dot_general(ROWS, W, (((1,), (0,)), ((), ()))),
    "x cannot be a Quantized": lambda: moe_mlp(W, *[stacked(W)] * 3, [[0]], np.ones((1, 1))),
    "recipe must be None": lambda: matmul(ROWS, ROWS.T, recipe="float8"),
    "and w_gate is a Quantized": lambda: gated_matmul(ROWS, W, W, recipe="float8_rows"),
    "b is quantised, and so has no gradient": lambda: jax.grad(lambda w: matmul(ROWS, w).sum())(W8),
    "rhs is quantised, and so has no gradient": lambda: jax.grad(
        lambda scales: ragged_dot(ROWS, stacked(Quantized(CODES, scales)), [4]).sum()
    )(SCALES),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_name_their_cause(message):
    with pytest.raises((TypeError, ValueError), match=message):
        ERRORS[message]()


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (Case(Format(INT4, 24)), "blocks of b are no multiple of 16"),
        (Case(Format(INT4, 8), operation="moe"), "blocks of w_gate are no multiple of 16"),
        (Case(Format(INT8, 128), rows=Format(INT8, None)), "a is int8 and b is int8"),
        (Case(Format(E4M3, 32), rows=E4M3, operation="ragged"), "blocks of rhs are 32 long"),
        (Case(Format(E4M3, 128, zero_dtype=F32), rows=E4M3), "b has zero points"),
    ],
    ids=str,
)
def test_formats_that_the_kernel_lacks_run_on_xla(case, cause):
    with pytest.raises(ValueError, match=cause):
        case.check()
    case.check(implementation="xla")


def test_a_config_that_does_not_fit():
    with pytest.raises(ValueError, match="with a quantised factor, cluster_m must be 1"):
        jax.eval_shape(lambda: matmul(ROWS, W, config=config(cluster_m=2), implementation="kernel"))
