"""Inputs with a known answer, each standing for a kind of fault that other decode kernels have had."""

import concurrent.futures
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cluster import KVCache, decode_attention, decode_step
from tests.ops.decode import oracle
from tests.ops.decode.cases import BF16, F16, F32, FP8, Case, assert_output, check_attention, inputs
from tests.support.accuracy import assert_accurate, assert_residual


def attend(implementation, *args, **options):
    function = functools.partial(decode_attention, implementation=implementation, **options)
    return jax.tree.map(oracle.wide, jax.jit(function)(*args))


def constant(values, *, heads=4, query=0.0, key=0.0, tokens=1):
    """One sequence, in pages of 64, whose token j has the value values[j] in every dim of its one key head."""
    length = len(values)
    v = np.full((-(-length // 64) * 64, 1, 128), np.nan, BF16)
    v[:length] = np.asarray(values)[:, None, None]
    v = v.reshape(-1, 64, 1, 128)
    cache = KVCache(np.full_like(v, key), v)
    return np.full((1, tokens, heads, 128), query, BF16), cache, np.array([length]), np.arange(len(v))[None]


@pytest.mark.usefixtures("each_kernel")
def test_offsets_beyond_32_bits():
    @jax.jit
    def late_pages():
        is_late = (jnp.arange(32800) >= 32768).astype(BF16)
        pool = jnp.broadcast_to(is_late[:, None, None, None], (32800, 64, 8, 128))
        return KVCache(jnp.zeros_like(pool), pool)

    query, table = np.ones((1, 32, 128), BF16), np.arange(32768, 32800)[None]
    cache = late_pages()
    np.testing.assert_array_equal(attend("kernel", query, cache, np.array([2048]), table), 1)
    step = jax.jit(functools.partial(decode_step, implementation="kernel"), donate_argnums=3)
    key, value = np.zeros((1, 8, 128), BF16), np.full((1, 8, 128), 2049 - 1, BF16)
    output, cache = step(query, key, value, cache, np.array([2048]), table)
    np.testing.assert_array_equal(oracle.wide(output), 2)
    assert cache.v[32799, 63, 7, 127] == 2048


def test_garbage_past_the_length_and_in_unused_entries(implementation):
    check_attention(Case(lengths=(1, 63, 65), page_size=64, capacity=640), implementation)


def test_empty_sequences(implementation):
    capacity = 131072 if implementation == "kernel" else 4096
    check_attention(Case(lengths=(5, 0, 0, 4096), page_size=64, capacity=capacity), implementation)


@pytest.mark.parametrize("num_splits", [None, 1, 2, 32])
def test_a_sink_counts_once(implementation, num_splits):
    sinks = np.full(4, math.log(8192), F32)
    np.testing.assert_array_equal(
        attend(implementation, *constant(np.ones(8192)), sinks=sinks, num_splits=num_splits), 0.5
    )


@pytest.mark.parametrize("size", [64, 2.0**50])
def test_no_finite_number_stands_for_minus_infinity(implementation, size):
    np.testing.assert_array_equal(attend(implementation, *constant(np.ones(1000), query=size, key=-size)), 1)


@pytest.mark.parametrize("scale, soft_cap", [(None, None), (0.13, None), (0.13, 1e11)])
def test_the_largest_logit_less_itself_is_zero(implementation, scale, soft_cap):
    """Fused with the scaling, the subtraction would leave a rounding error, whose exponential overflows."""
    x = np.full((1, 1, 1, 64), 133120, BF16)
    output = attend(implementation, x, KVCache(x, x), np.array([1]), scale=scale, logits_soft_cap=soft_cap)
    np.testing.assert_array_equal(output, 133120)


@pytest.mark.parametrize("capacity", [None, 20_000])
def test_huge_logits(implementation, capacity):
    query, cache, lengths, table, _ = inputs(Case(lengths=(2000, 1, 70), tokens=2, capacity=capacity))
    arguments = query * BF16(300), KVCache(cache.k * BF16(300), cache.v), lengths, table
    output, residual = decode_attention(*arguments, return_residual=True, implementation=implementation)
    exact, plain, exact_residual = oracle.attention(*arguments)
    assert_output(output, exact, plain)
    assert_residual(residual, exact_residual)


@pytest.mark.parametrize("num_splits", [None, 32])
def test_sinks_of_any_size(implementation, num_splits):
    """The first sequence has no key, and the second 3000 whose logits are 0."""
    largest = np.finfo(F32).max
    sinks = np.array([-np.inf, -largest, -1e30, -1.2345e10, 1.2345e10, 1e30, largest], F32)
    query, cache, lengths, table = constant(np.ones(3000), heads=len(sinks))
    arguments = query.repeat(2, 0), cache, np.array([0, *lengths]), table.repeat(2, 0)
    output, residual = attend(
        implementation, *arguments, sinks=sinks, num_splits=num_splits, return_residual=True
    )
    np.testing.assert_array_equal(output[0], 0)
    np.testing.assert_array_equal(residual[0, 0], sinks)
    np.testing.assert_array_equal(output[1, 0, :, 0], sinks < 0)
    np.testing.assert_allclose(residual[1, 0], np.maximum(sinks, math.log(3000)), rtol=1e-6)


@pytest.mark.usefixtures("each_kernel")
def test_a_batch_beyond_the_grid_limits():
    query, pool = jnp.zeros((65537, 1, 64), BF16), jnp.ones((65537, 1, 1, 64), BF16)
    lengths = np.ones(65537, np.int32)
    np.testing.assert_array_equal(attend("kernel", query, KVCache(pool, pool), lengths), 1)
    step = jax.jit(functools.partial(decode_step, implementation="kernel", num_splits=1))
    np.testing.assert_array_equal(
        oracle.wide(step(query, query, query + 2, KVCache(pool, pool), lengths)[0]), 2
    )


@pytest.mark.parametrize("heads, kv_heads", [(28, 4), (40, 8), (9, 3), (64, 1)])
def test_each_query_head_reads_its_key_head(implementation, heads, kv_heads):
    v = np.broadcast_to(np.arange(kv_heads)[:, None], (2, 100, kv_heads, 128)).astype(BF16)
    output = attend(implementation, np.zeros((2, heads, 128), BF16), KVCache(v, v), np.array([100, 37]))
    expected = np.arange(heads)[:, None] // (heads // kv_heads)
    np.testing.assert_array_equal(output, np.broadcast_to(expected, output.shape))


@pytest.mark.parametrize("window", [127, (127, 0)])
def test_the_window_includes_its_far_end(implementation, window):
    values = np.zeros(1000)
    values[871], values[872] = 128, 256
    np.testing.assert_array_equal(attend(implementation, *constant(values), local_window_size=window), 2)


def test_a_draft_mask_replaces_the_causal_rule(implementation):
    output = attend(implementation, *constant(np.arange(4), tokens=4), draft_mask=np.ones((4, 4), bool))
    np.testing.assert_array_equal(output, 1.5)


@pytest.mark.parametrize("pool", ["k", "v"])
def test_a_visible_nan_reaches_the_output(implementation, pool):
    query, cache, lengths, table = constant(np.ones(5000))
    getattr(cache, pool)[40, 3] = np.nan
    assert np.isnan(attend(implementation, query, cache, lengths, table)).all()


def test_sequences_share_pages(implementation):
    query, cache, _, table, _ = inputs(Case(lengths=(300, 300, 300)))
    table[1:, :10] = table[0, :10]
    arguments = query, cache, np.array([300, 170, 100]), table
    output = decode_attention(*arguments, implementation=implementation)
    assert_output(output, *oracle.attention(*arguments)[:2])


def test_a_step_sees_what_another_row_of_the_batch_appends(implementation):
    """A prompt in two chunks, as two rows with the same pages."""
    zeros, value = np.zeros((2, 8, 1, 128), BF16), np.zeros((2, 8, 1, 128), BF16)
    value[0] = 4
    cache, table = KVCache.zeros(2, 8, 1, 128, BF16), np.array([[1, 0], [1, 0]])
    output, _ = decode_step(zeros, zeros, value, cache, [8, 16], table, implementation=implementation)
    np.testing.assert_array_equal(oracle.wide(output[1, -1]), 2)


@pytest.mark.parametrize("layer", [-1, 3, 2**31 - 1, -(2**31)])
def test_a_traced_layer_outside_the_cache_hides_and_drops_everything(implementation, layer):
    query, cache, lengths, table, _ = inputs(Case(layers=3, scaled=True, heads=2))
    step = jax.jit(functools.partial(decode_step, implementation=implementation))
    output, after = step(query, query, query, cache, lengths, table, layer=np.int32(layer))
    np.testing.assert_array_equal(oracle.wide(output), 0)
    np.testing.assert_array_equal(oracle.wide(after.k), oracle.wide(cache.k))


@pytest.mark.parametrize("size", [1e7, 1e-9])
def test_queries_outside_the_range_of_float16_with_a_float8_cache(implementation, size):
    query, cache, lengths, table, _ = inputs(Case(cache_dtype=FP8))
    arguments = query * BF16(size), KVCache(cache.k, cache.v, 1 / size, 0.03), lengths, table
    assert_output(
        decode_attention(*arguments, implementation=implementation), *oracle.attention(*arguments)[:2]
    )


def test_a_long_tail_of_tiny_weights_still_counts(implementation):
    """Each is below the smallest float16."""
    k, v = np.zeros((1, 4096, 1, 128), FP8), np.ones((1, 4096, 1, 128), FP8)
    k[0, :16, 0, 0], v[0, :16] = 18, 0
    query = np.ones((1, 1, 8, 128), BF16)
    output = attend(implementation, query, KVCache(k, v), np.array([4096]), scale=1.0, num_splits=1)
    np.testing.assert_allclose(output, 255 * math.exp(-18), rtol=2**-7)


@pytest.mark.parametrize("out_dtype", [F16, F32])
def test_other_output_dtypes(implementation, out_dtype):
    *arguments, _ = inputs(Case(capacity=20_000))
    output = decode_attention(*arguments, out_dtype=out_dtype, implementation=implementation)
    assert output.dtype == out_dtype
    assert_output(output, *oracle.attention(*arguments)[:2])


def test_plain_code_must_be_rounded_to_judge_one_row():
    """Why `assert_output` rounds `plain`. Here its rival differs only in dividing by the weights' sum last."""
    rng, rounded = np.random.default_rng(0), lambda x: x.astype(BF16).astype(F32)
    logits, v = rng.standard_normal((20_000, 1, 2), F32), rounded(rng.standard_normal((20_000, 2, 64), F32))
    weights = lambda x: np.exp(x - x.max(-1, keepdims=True))
    w, plain_w = weights(logits), weights(rounded(logits))
    exact, plain = w / w.sum(-1, keepdims=True) @ v, rounded(plain_w / plain_w.sum(-1, keepdims=True)) @ v
    reordered = (rounded(plain_w) @ v / plain_w.sum(-1, keepdims=True)).astype(BF16)
    with pytest.raises(AssertionError, match="wrong"):
        assert_accurate(reordered, exact, plain, factor=8)
    assert_output(reordered, exact, plain)


@pytest.mark.parametrize("value, expected", [(3, 12), (-1000, -448), (1000, 448)])
def test_float8_output_is_scaled_and_saturates(implementation, value, expected):
    arguments = constant(np.full(9000, value))
    output = decode_attention(
        *arguments, out_dtype=FP8, out_scale=jnp.float32(0.25), implementation=implementation
    )
    assert output.dtype == FP8
    np.testing.assert_array_equal(oracle.wide(output), expected)


@pytest.mark.usefixtures("each_kernel")
def test_fixed_splits_make_a_result_independent_of_the_batch():
    query, cache, lengths, table, _ = inputs(Case(lengths=(3000,) + (500,) * 60))
    together = attend("kernel", query, cache, lengths, table, num_splits=4)
    np.testing.assert_array_equal(
        attend("kernel", query[:1], cache, lengths[:1], table[:1], num_splits=4), together[:1]
    )


@pytest.mark.usefixtures("each_kernel")
def test_no_state_passes_between_calls_graphs_or_threads():
    graphs = {"xla_gpu_graph_min_graph_size": 1}
    attention = jax.jit(functools.partial(decode_attention, implementation="kernel"), compiler_options=graphs)
    cases = Case(lengths=(32768,)), Case(lengths=(100,) * 64, capacity=8192), Case()
    calls = [jax.device_put(inputs(case)[:4]) for case in cases]
    first = [np.asarray(attention(*call)).tobytes() for call in calls]

    def repeats(start):
        return all(
            np.asarray(attention(*calls[i % 3])).tobytes() == first[i % 3] for i in range(start, start + 500)
        )

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert all(pool.map(repeats, [0, 1]))


@pytest.mark.usefixtures("each_kernel")
def test_a_second_gpu_gives_the_same_bits():
    if jax.local_device_count() < 2:
        pytest.skip("needs two GPUs")
    arguments = inputs(Case(capacity=20_000))[:4]
    first, second = (
        attend("kernel", *jax.device_put(arguments, device)) for device in jax.local_devices()[:2]
    )
    np.testing.assert_array_equal(first, second)
