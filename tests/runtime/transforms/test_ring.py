"""Ring attention on CPU devices, against NumPy on the whole sequence."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax._src import core
from jax.sharding import AxisType

from jax_cluster import dot_product_attention, merge_attention, ring_attention
from tests.ops.attention import cases, oracle
from tests.ops.attention.cases import Case
from tests.ops.attention.functions import FunctionCase
from tests.runtime.transforms.helpers import make_mesh, normal
from tests.support.accuracy import assert_residual
from tests.support.marks import with_slow

DEVICES = 4
CASES = {
    "full": Case(T=64, S=96, H=64, bias="NS"),
    "causal": Case(T=128, H=64, causal=True, segments="packed", d_residual=True),
    "everything": Case(
        T=64,
        S=96,
        H=64,
        window=(30, 9),
        offset=(20, -5),
        query_lengths=(64, 21),
        key_lengths=(50, 96),
        mask="BTS",
        bias="TS",
        scale=0.2,
        soft_cap=5.0,
        sinks=True,
        traced=True,
        d_residual=True,
    ),
    "query_bias": Case(T=64, H=64, bias="T", sinks=True, d_residual=True),
    "one_key_a_part": Case(T=64, S=8, H=64, bias="TS"),
    "left_padding": Case(B=1, T=256, N=2, H=64, key_lengths=(230,), far_bias=("left padding", cases.LOWEST)),
}
TOKEN_AXIS = dict.fromkeys(["query", "key", "value", "segment_ids", "kv_segment_ids"], 1) | {
    "bias": 2,
    "mask": 2,
    "block_mask": 2,
}


def order(length, layout):
    """The sequence's positions as the devices hold them."""
    parts = np.arange(length).reshape(2 * DEVICES, -1)
    zigzag = [i for device in range(DEVICES) for i in (device, 2 * DEVICES - 1 - device)]
    return (parts[zigzag] if layout == "zigzag" else parts).ravel()


def on_ring(layout, over_devices, **static):
    """`dot_product_attention` on whole sequences, by way of `ring_attention`."""

    def attend(**arrays):
        sharded = {n: axis for n, axis in TOKEN_AXIS.items() if n in arrays and arrays[n].shape[axis] > 1}
        laid_out = {
            n: jnp.take(arrays[n], order(arrays[n].shape[a], layout), axis=a) for n, a in sharded.items()
        }
        ring = functools.partial(
            ring_attention, axis_name="ring", layout=layout, return_residual=True, **static
        )
        results = over_devices(lambda local: ring(**local), arrays | laid_out, sharded)
        return tuple(x[:, np.argsort(order(x.shape[1], layout))] for x in results)

    return attend


def with_shard_map(fn, arrays, sharded):
    specs = {name: P(*[None] * sharded[name], "ring") if name in sharded else P() for name in arrays}
    return jax.shard_map(
        fn, mesh=make_mesh("auto", ring=DEVICES), in_specs=(specs,), out_specs=P(None, "ring")
    )(arrays)


def with_vmap(fn, arrays, sharded):
    """The same ring on one device."""
    split = {
        n: arrays[n].reshape(*arrays[n].shape[:a], DEVICES, -1, *arrays[n].shape[a + 1 :])
        for n, a in sharded.items()
    }
    results = jax.vmap(fn, ({name: sharded.get(name) for name in arrays},), 1, axis_name="ring")(
        arrays | split
    )
    return [jax.lax.collapse(x, 1, 3) for x in results]


def check(case, layout, implementation, over_devices=with_shard_map):
    @jax.jit
    def run(floats, arrays, cotangents):
        attend = on_ring(layout, over_devices, **cases.draw(case)[2], implementation=implementation)
        (output, residual), pull_back = jax.vjp(lambda floats: attend(**floats, **arrays), floats)
        d_residual = cotangents[1] if case.d_residual else jnp.zeros_like(residual)
        return {"output": output, "residual": residual} | pull_back((cotangents[0], d_residual))[0]

    ours, exact, plain = [], [], []
    for seed in range(8):
        floats, arrays, static, cotangents = cases.draw(case, seed)
        ours.append(run(floats, arrays, cotangents))
        arguments = floats | arrays | static | {"d_output": cotangents[0], "d_residual": cotangents[1]}
        for draws, results in zip(
            (exact, plain), oracle.exact_and_plain(jnp.bfloat16, **arguments), strict=True
        ):
            draws.append(results)
    for name in ours[0]:
        got, want, baseline = (
            np.stack([results[name] for results in draws]) for draws in (ours, exact, plain)
        )
        if name == "residual":
            assert_residual(got, want)
        else:
            cases.assert_result(name, got, want, baseline, case)


@pytest.mark.parametrize(
    ("name", "layout"),
    [*((name, "zigzag") for name in CASES), *((name, "contiguous") for name in list(CASES)[:3])],
)
def test_the_kernels_path(name, layout, kernel_path_on_cpu):
    check(CASES[name], layout, None)


@pytest.mark.parametrize("name", ["everything", "left_padding"])
@pytest.mark.slow
def test_the_xla_path(name):
    check(CASES[name], "zigzag", "xla")


FUNCTION_CASES = {
    "captured vectors": FunctionCase(
        Case(B=1, T=64, N=2, K=1, H=16, offset=3), "gates", "prefix", dropout=0.25
    ),
    "blocks": FunctionCase(Case(B=1, T=512, N=2, K=1, H=16), "alibi", "sinks", (64, 64)),
    "one key a part": FunctionCase(Case(B=2, T=64, S=8, N=2, K=1, H=16), "gates", block_size=(1, 3)),
}


def check_functions(name, implementation, over_devices=with_shard_map):
    """The captured arrays reach each device whole."""
    case = FUNCTION_CASES[name]

    def operation(block_mask, return_residual, **options):
        arrays = {name: options.pop(name) for name in ("query", "key", "value")}
        arrays |= {} if block_mask is None else {"block_mask": block_mask}
        return on_ring("zigzag", over_devices, **options)(**arrays)

    arguments = case.arguments()
    case.assert_right(arguments, jax.jit(case.function(implementation, operation))(*arguments))


@pytest.mark.parametrize("name", with_slow(FUNCTION_CASES, "one key a part"))
def test_functions_and_dropout_count_in_the_whole_sequence(name, kernel_path_on_cpu):
    check_functions(name, None)


@pytest.mark.slow
def test_functions_on_xla():
    check_functions("captured vectors", "xla")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["captured vectors", "blocks"])
def test_functions_on_one_gpu(name):
    with core.extend_axis_env_nd([("ring", DEVICES)]):
        check_functions(name, "kernel", with_vmap)


@pytest.mark.parametrize("implementation", ["xla", pytest.param("kernel", marks=pytest.mark.gpu)])
def test_a_bias_for_each_query_counts_once(implementation):
    x = normal(0, 1, 256, 2, 64)

    def residuals(bias):
        options = {"layout": "zigzag", "return_residual": True, "implementation": implementation}
        return ring_attention(x, x, x, bias=bias, axis_name="ring", **options)[1].sum()

    gradient = jax.shard_map(
        jax.grad(residuals),
        mesh=jax.make_mesh((1,), ("ring",), (AxisType.Auto,)),
        in_specs=P(),
        out_specs=P(),
        check_vma=False,
    )
    np.testing.assert_allclose(jax.jit(gradient)(jnp.zeros((1, 1, 256, 1))), 2, rtol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layout", "case"),
    [
        ("contiguous", Case(B=1, T=1024, N=2, K=1, causal=True, key_lengths=(900,), sinks=True)),
        ("zigzag", Case(B=1, T=1024, N=2, K=1, causal=True, scale=0.1, traced=True, sinks=True)),
        ("zigzag", CASES["left_padding"]),
        ("zigzag", CASES["one_key_a_part"]),
    ],
)
def test_every_step_on_one_gpu(layout, case):
    with core.extend_axis_env_nd([("ring", DEVICES)]):  # `vmap` does not name its axis in a backward rule.
        check(case, layout, "kernel", with_vmap)


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        (8, {"layout": "striped"}, "layout must be"),
        (12, {"layout": "zigzag"}, "even number of tokens a device; got 3"),
        (8, {"axis_name": "nowhere"}, "enclosing shard_map; got 'nowhere'"),
    ],
)
def test_bad_arguments_name_their_cause(tokens, options, message):
    ring = lambda arrays: ring_attention(**arrays, **{"axis_name": "ring"} | options)
    arrays = dict.fromkeys(["query", "key", "value"], normal(0, 1, tokens, 1, 8))
    with pytest.raises(ValueError, match=message):
        with_shard_map(ring, arrays, dict.fromkeys(arrays, 1))


def test_an_unknown_option_is_named():
    with pytest.raises(TypeError, match=r"ring_attention has no option 'causal'; .*is_causal"):
        ring_attention(*[normal(0, 1, 8, 1, 8)] * 3, axis_name="ring", causal=True)


def test_merging_equals_attention_over_all_keys():
    q, k, v, sinks = (
        normal(i, *shape, dtype=np.float32) for i, shape in enumerate([*[(2, 12, 2, 8)] * 3, (2,)])
    )
    attend = functools.partial(
        dot_product_attention, is_causal=True, return_residual=True, implementation="xla"
    )

    def in_parts(q, k, v, sinks):
        first = attend(q, k[:, :5], v[:, :5], sinks=sinks)
        return merge_attention(*zip(first, attend(q, k[:, 5:], v[:, 5:], query_offset=-5), strict=True))

    def results_and_gradients(fn):
        results, pull_back = jax.vjp(fn, q, k, v, sinks)
        return *results, *pull_back(results)

    with jax.default_matmul_precision("highest"):
        whole = results_and_gradients(lambda q, k, v, sinks: attend(q, k, v, sinks=sinks))
        for got, want in zip(results_and_gradients(in_parts), whole, strict=True):
            np.testing.assert_allclose(got, want, atol=1e-5, rtol=1e-5)


def test_merging_empty_parts():
    outputs, residuals = [jnp.full((3, 2, 8), jnp.nan)] * 2, [jnp.full((3, 2), -jnp.inf)] * 2
    (output, residual), pull_back = jax.vjp(merge_attention, outputs, residuals)
    assert not output.any() and np.isneginf(residual).all()
    assert not any(
        x.any() for x in jax.tree.leaves(pull_back((jnp.ones_like(output), jnp.ones_like(residual))))
    )


def test_merging_mismatched_parts():
    with pytest.raises(ValueError, match="must be as many"):
        merge_attention([jnp.ones((3, 8))], [])
    with pytest.raises(ValueError, match=r"without its last axis; got \[\(3, 8\)\] and \[\(8,\)\]"):
        merge_attention([jnp.ones((3, 8))], [jnp.ones(8)])
