"""The kernels against the accuracy rule, forward and backward."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cluster import AttentionConfig
from tests.ops.attention import cases
from tests.ops.attention.cases import Case

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", cases.COMMON)
def test_common(name):
    cases.check(cases.COMMON[name])


@pytest.mark.parametrize("name", cases.OPTIONS)
def test_option(name):
    cases.check(cases.OPTIONS[name])


@pytest.mark.parametrize("seed", range(16))
def test_random_combination(seed):
    cases.check(cases.random_case(seed))


CONFIGS = {
    "three_consumers": Case(T=700, H=64, causal=True, config=AttentionConfig(query_tile=192, stages=3)),
    "four_consumers": Case(T=700, H=64, key_lengths=(650, 70), config=AttentionConfig(query_tile=256)),
    "wide_key_tile": Case(T=130, S=700, H=64, mask="TS", config=AttentionConfig(query_tile=64, key_tile=192)),
    "multicast_heads": Case(B=3, T=1200, N=12, causal=True, config=AttentionConfig(multicast=True)),
    "multicast_rows": Case(T=600, S=2100, K=4, key_lengths=(2000, 9), config=AttentionConfig(multicast=True)),
    "two_splits": Case(T=300, S=900, H=256, config=AttentionConfig(key_splits=2)),
    "more_splits_than_tiles": Case(
        T=600, causal=True, sinks=True, key_lengths=(0, 500), config=AttentionConfig(key_splits=3)
    ),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_config(name):
    cases.check(CONFIGS[name], gradients=False)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_logits_that_keep_outgrowing_their_level(dtype):
    cases.check(Case(B=1, T=200, S=2100, N=2, K=1, scale=0.7, dtype=dtype))


@pytest.mark.parametrize("H", [64, 256])
def test_a_shared_bias_has_a_deterministic_gradient(H):
    case = Case(B=4, T=400, N=6, K=3, H=H, bias="TS", deterministic=True)
    floats, arrays, _, cotangents = cases.draw(case)
    floats["bias"] = np.float32(floats["bias"])
    run, arguments = jax.jit(cases.function(case)), jax.device_put((floats, arrays, cotangents))
    first = run(*arguments)
    assert np.abs(first["bias"]).min() > 0
    for _ in range(20):
        assert all(jax.tree.leaves(jax.tree.map(np.array_equal, first, run(*arguments))))


@pytest.mark.parametrize("deterministic", [False, True])
def test_garbage_in_padding_queries_has_no_effect(deterministic):
    case = Case(T=300, query_lengths=(70, 257), deterministic=deterministic)
    floats, arrays, _, (d_output, _) = cases.draw(case)
    run = jax.jit(cases.function(case))
    clean = run(floats, arrays, (d_output, None))
    for b, length in enumerate(case.query_lengths):
        floats["query"][b, length:] = d_output[b, length:] = np.nan
    dirty = run(floats, arrays, (d_output, None))
    for name in ("output", "residual", "key", "value", *["query"] * deterministic):
        np.testing.assert_array_equal(np.float32(dirty[name]), np.float32(clean[name]), err_msg=name)
    assert np.isfinite(np.float32(dirty["query"])).all()


def test_a_mask_array_over_two_sections_of_heads():
    """The backward pass has 836 work items here, and its first section lacks a head."""
    cases.check(Case(B=11, T=512, N=19, K=19, mask="TS"))


def test_chunks_of_the_batch_change_no_bit():
    """601 such examples take 3 chunks, of which the last overlaps, and 100 take one."""
    case = Case(B=601, T=16, N=8, K=8, H=32, bias="BNTS", key_lengths=(16,) * 600 + (9,))
    floats, arrays, _, cotangents = cases.draw(case)
    run, last = jax.jit(cases.function(case)), lambda tree: jax.tree.map(lambda x: x[-100:], tree)
    whole = run(floats, arrays, cotangents)
    for name, want in run(*last((floats, arrays, cotangents))).items():
        np.testing.assert_array_equal(np.float32(whole[name][-100:]), np.float32(want), err_msg=name)


def test_nan_stays_in_its_own_sequence():
    """A block's buffers pass from job to job, so 400 jobs put many sequences behind a poisoned one."""
    case = Case(B=200, T=100, N=2, K=2)
    floats, arrays, _, cotangents = cases.draw(case)
    for array in (*floats.values(), cotangents[0]):
        array[::7] = np.nan
    for name, result in jax.jit(cases.function(case))(floats, arrays, cotangents).items():
        is_nan = np.isnan(np.float32(result)).reshape(case.B, -1)
        np.testing.assert_array_equal(is_nan.any(axis=1), np.arange(case.B) % 7 == 0, err_msg=name)


def test_offsets_past_32_bits():
    """One test, since each half takes up to 30 GB."""
    check_repeated_past_32_bits(Case(B=7, T=128, S=64, N=8, K=1))
    check_repeated_past_32_bits(Case(B=7, T=16, S=128, N=8, K=8))


def check_repeated_past_32_bits(few):
    """Seven examples repeat until an operand has more than 2**31 elements. No power of two is a period of that."""

    def first_or_nan_unless_all_repeat_it(floats, arrays, cotangents):
        repeats = 2**31 // max(x.size for x in floats.values()) + 2
        floats, cotangents = jax.tree.map(lambda x: jnp.tile(x, (repeats, 1, 1, 1)), (floats, cotangents))
        results = cases.function(few)(floats, arrays, cotangents)
        runs = {name: x.reshape(repeats, few.B, *x.shape[1:]) for name, x in results.items()}
        return {name: jnp.where((x == x[0]).all(), x[0], jnp.nan) for name, x in runs.items()}

    cases.check(few, run=lambda _: jax.jit(first_or_nan_unless_all_repeat_it))
