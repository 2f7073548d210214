"""The definition against `jax.nn` and NumPy, and the checks of the arguments."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cluster import dot_product_attention, merge_attention
from tests.ops.attention import cases, oracle
from tests.support.accuracy import assert_accurate

xla = functools.partial(dot_product_attention, implementation="xla")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


Q, K, V = normal(2, 12, 4, 8), normal(2, 10, 2, 8), 2 - normal(2, 10, 2, 8) ** 2


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 0.7},
        {"local_window_size": 3},
        {"local_window_size": (4, 1), "is_causal": True},
        {"bias": normal(4, 1, 10), "mask": (normal(12, 10) > 0) | (np.arange(10) == 3)},
        {"query_seq_lengths": np.int32([12, 5]), "key_value_seq_lengths": np.int32([3, 9])},
    ],
    ids=lambda options: "-".join(options),
)
def test_agrees_with_jax_nn(options):
    def output_and_gradients(attend):
        output, pull_back = jax.vjp(functools.partial(attend, **options), Q, K, V)
        return output, *pull_back(Q)

    for got, want in zip(*map(output_and_gradients, (xla, jax.nn.dot_product_attention)), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("seed", range(16))
def test_agrees_with_numpy_on_any_combination(seed):
    case = dataclasses.replace(cases.random_case(seed), dtype="float32", H=8, value_dim=16)
    floats, arrays, static, (d_output, d_residual) = cases.draw(case)
    want = oracle.attention(**floats, **arrays, **static, d_output=d_output, d_residual=d_residual)
    for name, got in jax.jit(cases.function(case, "xla"))(floats, arrays, (d_output, d_residual)).items():
        size = np.abs(np.nan_to_num(want[name], neginf=0)).max()
        np.testing.assert_allclose(got, want[name], atol=1e-4 * max(size, 1), err_msg=f"{name} of {case}")


@pytest.mark.parametrize("name", ["ragged_float16", "causal_h64_ragged"])
def test_meets_the_accuracy_rule_in_16_bits(name):
    cases.check(cases.COMMON[name], "xla")


def test_a_bias_gradient_meets_the_accuracy_rule():
    cases.check(cases.Case(T=64, H=64, bias="NTS", query_lengths=(40, 64)), "xla")


@pytest.mark.parametrize("name", ["query", "key", "bias"])
def test_plain_breaks_the_rule_with_its_sums_in_another_order(name):
    """Where a few rows see a few keys, chance can leave `plain` almost no error, so no factor would do."""
    floats, _, _, (d_output, _) = cases.draw(cases.Case(B=200, T=1, S=2, H=64, N=1, K=1, bias="BNTS"))
    exact, plain, reordered = (
        oracle.attention(**floats, d_output=d_output, **how)[name]
        for how in ({}, {"rounding": jnp.bfloat16}, {"rounding": jnp.bfloat16, "reordered": True})
    )
    with pytest.raises(AssertionError, match="wrong"):
        assert_accurate(
            reordered.astype(jnp.bfloat16), exact, plain, rows=-2 if name == "bias" else -3, factor=10
        )


def test_another_order_breaks_the_rule_for_a_single_sink():
    """Its gradient is its weight times each row's sum of P * dP. Each head here stands for a call with one head."""
    floats, _, _, (d_output, _) = cases.draw(cases.Case(B=1, T=30, H=64, N=200, K=200, sinks=True))
    exact, plain, reordered = (
        oracle.attention(**floats, d_output=d_output, **how)["sinks"].reshape(-1, 1, 1)
        for how in ({}, {"rounding": jnp.bfloat16}, {"rounding": jnp.bfloat16, "reordered": True})
    )
    with pytest.raises(AssertionError, match="wrong"):
        assert_accurate(np.float32(reordered), exact, plain, factor=10)


def test_rounding_the_output_alone_breaks_the_rule_on_keys_with_a_common_part():
    """Real keys have one. It multiplies the error of dO . O, and a row with a large cotangent decides its block."""
    rng = np.random.default_rng(0)
    query, key, value, d_output = rng.standard_normal((4, 100, 64, 1, 64))
    key += 8 * rng.standard_normal(64)
    d_output[:, :-1] /= 100
    arrays = {"query": query / 8, "key": key, "value": value, "d_output": d_output}
    arrays = {name: x.astype(jnp.bfloat16) for name, x in arrays.items()}
    exact, plain = oracle.exact_and_plain(jnp.bfloat16, **arrays)
    output = exact["output"].astype(jnp.bfloat16)
    gradient = oracle.attention(**arrays, reordered=True, returned=output)["query"].astype(jnp.bfloat16)
    with pytest.raises(AssertionError, match="wrong"):
        assert_accurate(gradient, exact["query"], plain["query"], rows=1, factor=4)

    _, plain = oracle.exact_and_plain(jnp.bfloat16, output, **arrays)
    assert_accurate(gradient, exact["query"], plain["query"], rows=1)
    with pytest.raises(AssertionError, match="wrong"):
        assert_accurate(gradient * 1.03, exact["query"], plain["query"], rows=1)


def test_second_derivatives_agree_with_jax_nn():
    def curvature(attend):
        gradient = jax.grad(lambda *x: (attend(*x, is_causal=True) ** 2).sum(), argnums=(0, 1, 2))
        return jax.jit(lambda *x: jax.jvp(gradient, x, x)[1])(Q, K, V)

    for got, want in zip(curvature(xla), curvature(jax.nn.dot_product_attention), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("implementation", ["xla", "kernel"])
def test_strict_promotion(implementation):
    case = cases.Case(
        T=70,
        H=64,
        causal=True,
        window=(9, 9),
        offset=(1, 2),
        query_lengths=(3, 70),
        key_lengths=(60, 1),
        segments="packed",
        mask="TS",
        bias="T",
        scale=0.1,
        soft_cap=5.0,
        sinks=True,
        traced=True,
        d_residual=True,
    )
    floats, arrays, _, cotangents = cases.draw(case)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        traced = jax.jit(cases.function(case, implementation)).trace(floats, arrays, cotangents)
        output, residual = (traced.out_info[name] for name in ("output", "residual"))
        merged = jax.eval_shape(merge_attention, [output] * 2, [residual] * 2)
    assert traced.out_info["bias"].shape == floats["bias"].shape and merged[0].shape == output.shape


@pytest.mark.parametrize("implementation", ["xla", None])
@pytest.mark.parametrize("sizes", ["b, 12, 10", "b, t, s"])
def test_export_with_symbolic_sizes(sizes, implementation):
    def step(q, k, v, bias, lengths):
        options = {"is_causal": True, "key_value_seq_lengths": lengths, "sinks": normal(4)}
        attend = functools.partial(dot_product_attention, **options, implementation=implementation)
        output, pull_back = jax.vjp(attend, q, k, v, bias)
        return output, *pull_back(output)

    arguments = Q, K, V, normal(2, 1, 12, 10), np.int32([3, 9])
    b, t, s = jax.export.symbolic_shape(sizes)
    shapes = [(b, t, 4, 8), (b, s, 2, 8), (b, s, 2, 8), (b, 1, t, s), (b,)]
    types = [jax.ShapeDtypeStruct(shape, x.dtype) for shape, x in zip(shapes, arguments, strict=True)]
    exported = jax.export.export(jax.jit(step))(*types)
    for got, want in zip(exported.call(*arguments), jax.jit(step)(*arguments), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


def test_takes_unbatched_arrays():
    output, residual = xla(
        Q[0], K[0], V[0], return_residual=True, segment_ids=[0] * 12, kv_segment_ids=[0] * 10
    )
    want_output, want_residual = xla(Q, K, V, return_residual=True)
    np.testing.assert_allclose(output, want_output[0], atol=1e-6)
    np.testing.assert_allclose(residual, want_residual[0], atol=1e-6)


@pytest.mark.parametrize("x64", [False, True])
def test_huge_integers_saturate(x64):
    with jax.enable_x64(x64):
        everything, traced = xla(Q, K, V), jax.jit(xla, static_argnames="is_causal")
        biggest = np.int32(2**31 - 1)
        for output in (
            xla(Q, K, V, local_window_size=10**30, key_value_seq_lengths=np.array([2**32, 2**40])),
            xla(
                Q, K, V, query_seq_lengths=np.uint32([2**31, 2**32 - 1]), key_value_seq_lengths=np.uint8(200)
            ),
            traced(Q, K, V, local_window_size=biggest, query_offset=np.int32([5, -5])),
            traced(Q, K, V, is_causal=True, query_offset=biggest),
        ):
            np.testing.assert_allclose(output, everything, atol=1e-6)
        assert not traced(Q, K, V, local_window_size=(biggest, 0), query_offset=-biggest).any()


def test_wide_segment_ids_stay_distinct():
    ids = np.arange(10) % 2
    want = xla(K, K, V, segment_ids=ids.astype(np.int8))
    np.testing.assert_array_equal(xla(K, K, V, segment_ids=ids.astype(np.int64) << 32), want)


@pytest.mark.parametrize("implementation", ["xla", "kernel"])
@pytest.mark.parametrize(("B", "T", "S", "N"), [(0, 4, 4, 2), (2, 0, 4, 2), (2, 4, 0, 2), (2, 4, 4, 0)])
def test_zero_sizes(implementation, B, T, S, N):
    q, kv = jnp.ones((B, T, N, 64), jnp.bfloat16), jnp.ones((B, S, N, 64), jnp.bfloat16)
    attend = functools.partial(dot_product_attention, implementation=implementation, return_residual=True)
    output, residual = attend(q, kv, kv)
    assert output.shape == q.shape and not output.any()
    assert residual.shape == (B, T, N) and np.isneginf(residual).all()
    assert not jax.grad(lambda q: attend(q, kv, kv)[0].sum())(q).any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": Q[0, 0]}, ValueError, r"query must be \[batch, tokens, heads, dim\].*got \(4, 8\)"),
        ({"query": Q.astype(np.int32)}, TypeError, "query must be a floating-point array; got dtype int32"),
        ({"query": None}, TypeError, "query must be a floating-point array; got NoneType"),
        ({"query": Q.astype(np.float16)}, TypeError, "one dtype; got float16, float32"),
        ({"query": Q[:, :, :3]}, ValueError, "multiple of that of key heads; got 3 and 2"),
        ({"key": K[..., :4]}, ValueError, r"key must be \[2, S, K, 8\]"),
        ({"value": V[:, :9]}, ValueError, r"value must be \[2, 10, 2, Hv\]"),
        ({"bias": normal(3, 12, 10)}, ValueError, r"bias must broadcast to .*\(2, 4, 12, 10\)"),
        ({"mask": normal(12, 10)}, TypeError, "mask must be a boolean array"),
        ({"scale": normal(2)}, ValueError, "scale must be a real scalar"),
        ({"query_seq_lengths": [1, 2, 3]}, ValueError, r"query_seq_lengths must .*\(2,\); got \(3,\)"),
        ({"key_value_seq_lengths": [1.5, 2]}, TypeError, "key_value_seq_lengths must hold integers"),
        ({"local_window_size": (1, 2, 3)}, ValueError, "local_window_size must be an integer or a pair"),
        ({"local_window_size": 1.5}, TypeError, "local_window_size must hold integers"),
        ({"segment_ids": np.zeros((2, 12), int)}, ValueError, "needs kv_segment_ids"),
        ({"kv_segment_ids": np.zeros((2, 10), int)}, ValueError, "needs segment_ids"),
        ({"logits_soft_cap": 0}, ValueError, "logits_soft_cap must be positive"),
        ({"sinks": normal(2)}, ValueError, r"sinks must have shape \[N\] = \(4,\)"),
        ({"config": {}}, TypeError, "config must be an AttentionConfig"),
        ({"implementation": "triton"}, ValueError, "implementation must be None.*cudnn.*'triton'"),
        ({"implementation": "kernel"}, ValueError, 'implementation="kernel".*float32'),
    ],
)
def test_bad_arguments_name_their_cause(change, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: dot_product_attention(**{"query": Q, "key": K, "value": V} | change))
