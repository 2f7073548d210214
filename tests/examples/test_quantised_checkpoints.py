"""The manual's conversions, against arrays that are packed and read one entry at a time by each format's definition."""

import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cluster

pytestmark = pytest.mark.usefixtures("exact_float32")

PAGE = pathlib.Path(__file__).parents[2] / "docs/quantised-checkpoints.md"
K, N = 80, 24
dequantized = jax.jit(jax_cluster.Quantized.dequantize)


@pytest.fixture(scope="module")
def manual():
    """The page's functions. `tests/test_docs.py` runs its examples."""
    names = {}
    exec("\n".join(re.findall(r"(?m)^(?:import|from|def) .*\n(?:(?:    .*)?\n)*", PAGE.read_text())), names)
    return names


def words(codes, order=range(8)):
    """Packs each row. Bits 4i to 4i + 3 of a word hold entry `order[i]` of its eight."""
    packed = [
        [sum(int(row[start + j]) << 4 * i for i, j in enumerate(order)) for start in range(0, len(row), 8)]
        for row in codes
    ]
    return np.array(packed, np.uint32).view(np.int32)


def integer_weight(group_of):
    """Codes, zero points, scales, and the real values that they stand for."""
    rng, groups = np.random.default_rng(0), max(group_of) + 1
    codes, zeros = rng.integers(16, size=(K, N)), rng.integers(16, size=(groups, N))
    zeros[0, :2] = 0, 15
    scales = rng.uniform(0.01, 1, (groups, N)).astype(np.float16)
    real = [(codes[k] - zeros[g]) * scales[g].astype(np.float64) for k, g in enumerate(group_of)]
    return codes, zeros, scales, np.array(real)


@pytest.mark.parametrize(("checkpoint_format", "offset"), [("gptq", 1), ("gptq_v2", 0)])
@pytest.mark.parametrize(("group_size", "act_order"), [(32, False), (32, True), (-1, False)])
def test_gptq(manual, checkpoint_format, offset, group_size, act_order):
    rank = np.random.default_rng(1).permutation(K) if act_order else np.arange(K)
    g_idx = (rank // (K if group_size == -1 else group_size)).astype(np.int32)  # The third group is partial.
    codes, zeros, scales, real = integer_weight(g_idx)
    weight, order = manual["from_gptq"](
        words(codes.T).T, words((zeros - offset) & 15), scales, g_idx, group_size, checkpoint_format
    )
    np.testing.assert_array_equal(jax_cluster.matmul(np.eye(K, dtype=np.float32)[:, order], weight), real)
    assert act_order or order.tolist() == list(range(K))


def test_gptq_refuses_another_group_size(manual):
    g_idx = np.arange(K) // 32
    codes, zeros, scales, _ = integer_weight(g_idx)
    with pytest.raises(ValueError, match="groups of 30"):
        manual["from_gptq"](words(codes.T).T, words(zeros), scales, g_idx, 30)


def test_awq(manual):
    codes, zeros, scales, real = integer_weight(np.arange(K) // 16)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    weight = manual["from_awq"](words(codes, order), words(zeros, order), scales)
    np.testing.assert_array_equal(dequantized(weight), real)


def small_float(code, exponent_bits, fraction_bits):
    """A sign, an exponent and a fraction, with subnormals and no infinity."""
    rest, fraction = divmod(code, 2**fraction_bits)
    sign, exponent = divmod(rest, 2**exponent_bits)
    bias = 2 ** (exponent_bits - 1) - 1
    return (-1) ** sign * ((exponent > 0) + fraction / 2**fraction_bits) * 2.0 ** (max(exponent, 1) - bias)


def test_deepseek(manual):
    rng = np.random.default_rng(0)
    shape = 192, 300  # Each axis ends in a partial block, and yet its number of scales divides it.
    octets = rng.choice([x for x in range(256) if x & 127 != 127], shape).astype(np.uint8)  # Not NaN.
    scales = rng.uniform(0.01, 1, (2, 3)).astype(np.float32)
    real = [
        small_float(int(x), 4, 3) * float(scales[n // 128, k // 128]) for (n, k), x in np.ndenumerate(octets)
    ]
    for stored in (octets, octets.view(jnp.float8_e4m3fn)):
        weight = manual["from_deepseek"](stored, scales, [128, 128])
        np.testing.assert_array_equal(dequantized(weight), np.float32(real).reshape(shape))


def mxfp4(rng, experts, outputs, inputs):
    """Blocks, scales, and the real values that they stand for."""
    blocks = rng.integers(256, size=(experts, outputs, inputs // 32, 16), dtype=np.uint8)
    scales = rng.integers(123, 129, blocks.shape[:-1], dtype=np.uint8)
    real = np.empty((experts, outputs, inputs))
    for e, n, k in np.ndindex(real.shape):
        code = int(blocks[e, n, k // 32, k % 32 // 2]) >> 4 * (k % 2) & 15
        real[e, n, k] = small_float(code, 2, 1) * 2.0 ** (int(scales[e, n, k // 32]) - 127)
    return blocks, scales, real


def test_gpt_oss(manual):
    rng, (E, D, F, T) = np.random.default_rng(0), (3, 64, 96, 5)
    (*first, w1), (*second, w2) = mxfp4(rng, E, 2 * F, D), mxfp4(rng, E, D, F)
    b1, b2, x = (rng.normal(0, 0.3, shape).astype(np.float32) for shape in [(E, 2 * F), (E, D), (T, D)])
    layer = manual["from_gpt_oss"](*first, b1, *second, b2)
    for name, real in [("w_gate", w1[:, ::2]), ("w_up", w1[:, 1::2]), ("w_down", w2)]:
        np.testing.assert_array_equal(dequantized(layer[name]), real)

    experts, shares = rng.integers(E, size=(T, 2)), rng.uniform(size=(T, 2)).astype(np.float32)
    expected = np.zeros((T, D))
    for (t, j), e in np.ndenumerate(experts):
        gate, up = (w1[e] @ x[t] + b1[e]).reshape(F, 2).T
        assert gate.max() > 7 and up.max() > 7 and up.min() < -7
        gate, up = gate.clip(max=7), up.clip(-7, 7)
        expected[t] += shares[t, j] * (w2[e] @ (gate / (1 + np.exp(-1.702 * gate)) * (up + 1)) + b2[e])
    output = jax.jit(lambda x: jax_cluster.moe_mlp(x, experts=experts, weights=shares, **layer))(x)
    np.testing.assert_allclose(output, expected, atol=1e-5 * np.abs(expected).max())
