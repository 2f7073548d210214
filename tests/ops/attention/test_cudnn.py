"""The cuDNN back end: on a model of cuDNN, on the real one, and on machines that are pretended."""

import dataclasses
import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cluster import FallbackWarning, dot_product_attention
from jax_cluster._ops.attention.cudnn import passes, vjp
from jax_cluster._runtime import dispatch, hardware, jax_internals
from tests.ops.attention import cases, cudnn_model, oracle
from tests.ops.attention.cases import Case
from tests.runtime.transforms.helpers import (
    assert_alike,
    each_mesh,
    make_mesh,
    normal,
    run_sharded,
    with_gradients,
)
from tests.support.accuracy import assert_accurate, assert_residual

BF16 = jnp.bfloat16
attend = functools.partial(dot_product_attention, implementation="cudnn")
xla = functools.partial(dot_product_attention, implementation="xla")


@pytest.fixture(autouse=True)
def fresh_launches():
    """What JAX has traced for one pretended machine must not be reused on another."""
    yield
    vjp._forward_launch.cache_clear()
    vjp._backward_launch.cache_clear()


@pytest.fixture
def pretend(monkeypatch):
    def machine(capability=(8, 0), version=(9, 20, 0)):
        device = dataclasses.replace(hardware.H100, name="another GPU", compute_capability=capability)
        monkeypatch.setattr(hardware, "device_info", lambda: device)
        monkeypatch.setattr(jax_internals, "cudnn_version", lambda: version)

    monkeypatch.setattr(dispatch, "_warned", set())
    with jax.default_device(jax.devices("cpu")[0]):
        yield machine


@pytest.fixture
def model(pretend, monkeypatch):
    pretend((9, 0))
    monkeypatch.setattr(jax_internals, "cudnn_forward", cudnn_model.forward)
    monkeypatch.setattr(jax_internals, "cudnn_backward", cudnn_model.backward)
    monkeypatch.setattr(jax_internals, "interpreting_kernels", lambda: True)  # So that a CPU runs it.


@pytest.fixture(params=["model", pytest.param("real", marks=pytest.mark.gpu)])
def cudnn(request):
    if request.param == "model":
        request.getfixturevalue("model")


CASES = {
    "full": Case(H=64),
    "causal_float16": Case(T=333, N=6, K=3, H=64, causal=True, dtype="float16"),
    "window_past_the_keys": Case(T=300, S=150, H=64, causal=True, window=(70, 0), scale=-0.1),
    "lengths": Case(B=4, T=600, N=2, H=64, query_lengths=(600, 0, 129, 7), key_lengths=(256, 63, 265, 0)),
    "mask_with_empty_rows": Case(T=201, S=259, H=64, mask="TS", window=(20, 30), offset=-50),
    "packed_with_a_key_bias": Case(T=300, H=64, causal=True, segments="packed", bias="NS"),
    "bias_and_lengths": Case(T=256, H=64, bias="NTS", key_lengths=(100, 256), query_lengths=(256, 30)),
    "sinks_and_residual": Case(H=64, sinks=True, d_residual=True, query_lengths=(256, 100)),
    "one_query": Case(T=1, S=200, H=64, causal=True, offset=(199, 50)),
    "h192_value128": Case(B=1, T=200, N=2, H=192, value_dim=128, causal=True),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_options(cudnn, case):
    cases.check(case, "cudnn")


@pytest.mark.parametrize("seed", range(3))
def test_any_combination(model, seed):
    case = dataclasses.replace(
        cases.random_case(seed), H=32, value_dim=32, soft_cap=None, deterministic=False
    )
    cases.check(dataclasses.replace(case, scale=None) if case.traced else case, "cudnn")


def results(floats, d_output, implementation="cudnn", **options):
    return _results(floats, d_output, implementation, hardware.device_info(), **options)


@functools.partial(jax.jit, static_argnames=["implementation", "machine", "scale"])
def _results(floats, d_output, implementation, machine, **options):
    """`machine` keeps the model's programs apart from the real ones."""
    (output, residual), pull_back = jax.vjp(
        lambda x: dot_product_attention(**x, **options, return_residual=True, implementation=implementation),
        floats,
    )
    return {"output": output, "residual": residual} | pull_back((d_output, jnp.zeros_like(residual)))[0]


def draw(B, T, S=None, **more):
    shapes = {"query": (B, T, 2, 64), "key": (B, S or T, 2, 64), "value": (B, S or T, 2, 64)}
    floats = {name: normal(seed, *shape) for seed, (name, shape) in enumerate(shapes.items())}
    return floats | more, normal(3, B, T, 2, 64)


def assert_meets_the_rule(got, floats, d_output, rows=1, **options):
    exact, plain = (
        oracle.attention(**floats, **options, d_output=d_output, rounding=r) for r in (None, BF16)
    )
    for name, ours in jax.device_get(got).items():
        if name == "residual":
            assert_residual(ours, exact[name])
        else:
            assert_accurate(ours, exact[name], plain[name], rows=-2 if name == "bias" else rows, what=name)


def test_large_logits(cudnn):
    floats, d_output = draw(2, 200)
    for name in ("query", "key"):
        floats[name][1] *= BF16(300)
    got = results(floats, d_output)
    # Most rows have one weight of 1, so that whole blocks of the other two gradients are exactly 0.
    assert_meets_the_rule({name: got[name] for name in ("output", "residual", "value")}, floats, d_output)
    assert_meets_the_rule({name: got[name] for name in ("query", "key")}, floats, d_output, rows=None)
    # The rule's plain logits are coarse.
    assert_alike(got["value"], results(floats, d_output, "xla")["value"])


@pytest.mark.parametrize(
    "options",
    [
        {"spread": 1e9, "causal": True},
        {"spread": 1e9, "mask": "TS"},
        {"spread": 1e4, "dtype": "float16"},
        {"spread": 3000, "dtype": "float16", "mask": "TS", "causal": True},
    ],
    ids="-".join,
)
def test_the_forward_pass_of_huge_logits(cudnn, options):
    """The scale is no power of two, so that fusing it into the subtraction of the maximum would overflow."""
    cases.check(Case(B=1, N=2, **options), "cudnn", gradients=False)


def test_huge_logits_on_blackwell(model, pretend):
    pretend((10, 0))
    cases.check(Case(B=1, N=2, spread=1e9), "cudnn", gradients=False)


@pytest.mark.parametrize(("value", "T"), [(133120, 1), (133120, 200), (-4, 200)])
def test_equal_logits_of_any_size(cudnn, value, T):
    floats = {"query": np.full((2, T, 2, 64), abs(value), BF16)}
    floats["key"] = floats["value"] = np.full((2, T, 2, 64), value, BF16)
    got = results(floats, np.ones((2, T, 2, 64), BF16))
    np.testing.assert_array_equal(got["output"], floats["value"])
    np.testing.assert_allclose(np.float32(got["value"]), 1, rtol=2**-7)
    assert all(np.isfinite(np.float32(x)).all() for x in got.values())


@pytest.mark.parametrize(
    ("low", "dtype", "learned"),
    [
        (-1e9, BF16, True),
        (-np.inf, BF16, True),
        (np.finfo(np.float32).min, np.float32, False),
        (-1e9, np.float32, True),
    ],
)
def test_left_padding_as_a_bias(cudnn, low, dtype, learned):
    shown = np.tri(200, dtype=bool) & (np.arange(200) >= np.array([150, 0])[:, None, None, None])
    bias = {"bias": np.where(shown, 0, low).astype(dtype)}
    (floats, d_output), fixed = draw(2, 200, **bias if learned else {}), {} if learned else bias
    got, want = (results(floats, d_output, implementation, **fixed) for implementation in ("cudnn", "xla"))
    assert_residual(got.pop("residual"), want.pop("residual"))
    assert_alike(got, want, roundings=3)


def test_a_float32_bias_is_not_rounded(cudnn):
    floats, d_output = draw(2, 200, bias=300 + normal(4, 2, 1, 200, 200, dtype=np.float32))
    got = results(floats, d_output)
    floats["bias"] = floats["bias"] - 300
    assert_meets_the_rule(got | {"residual": got["residual"] - 300}, floats, d_output)


@pytest.mark.parametrize(("fill", "first"), [(1, 0), (np.nan, 0), (3e38, 0), (np.nan, 256)])
def test_padding_has_no_effect(cudnn, fill, first):
    """From token 256 it is past the tile in which a sequence ends, and is trusted not to be read."""
    queries, keys = np.int32([40, 0, 999, 300]), np.int32([300, 9, 70, -1])
    lengths, (floats, d_output) = {"query_seq_lengths": queries, "key_value_seq_lengths": keys}, draw(4, 300)

    def filled(x, lengths):
        past = np.arange(300) >= np.maximum(lengths, first)[:, None]
        return np.where(past[..., None, None], BF16(fill), x)

    dirty = {name: filled(x, queries if name == "query" else keys) for name, x in floats.items()}
    assert_meets_the_rule(results(dirty, filled(d_output, queries), **lengths), floats, d_output, **lengths)


@pytest.mark.parametrize("fill", [1, np.nan])
def test_padding_of_values_too_large_to_copy(cudnn, monkeypatch, fill):
    monkeypatch.setattr(passes, "_QUICK_COPY_BYTES", 0)
    (q, k, v), lengths = draw(2, 72)[0].values(), {"key_value_seq_lengths": np.int32([72, 9])}
    want = xla(q, k, v, **lengths)
    k[1, 9:] = v[1, 9:] = fill
    assert_alike(attend(q, k, v, **lengths), want, roundings=3)


@pytest.mark.parametrize(
    "options",
    [
        {"mask": np.arange(64)[:, None] < np.array([64, 0])[:, None, None, None]},
        {"key_value_seq_lengths": np.int32([64, 0])},
    ],
    ids="-".join,
)
def test_rows_with_no_key_ignore_their_cotangents(cudnn, options):
    floats, d_output = draw(2, 64)
    got = results(floats, d_output * np.array([1, np.nan], BF16)[:, None, None, None], **options)
    assert_meets_the_rule(got, floats, d_output, **options)


def test_a_low_sink_on_rows_with_no_key(cudnn):
    (q, k, v), lengths = draw(2, 64)[0].values(), np.int32([0, 0])
    residual_of = lambda sinks: attend(
        q, k, v, sinks=sinks, key_value_seq_lengths=lengths, return_residual=True
    )[1]
    residual, pull_back = jax.vjp(jax.jit(residual_of), np.float32([-1e30, 2]))
    np.testing.assert_array_equal(residual, np.broadcast_to(np.float32([-1e30, 2]), residual.shape))
    np.testing.assert_array_equal(pull_back(jnp.ones_like(residual))[0], [128, 128])


def test_a_scale_of_zero(model):
    floats, d_output = draw(1, 64)
    assert_meets_the_rule(results(floats, d_output, scale=0.0), floats, d_output, scale=0.0)


def test_vmap_with_shared_keys_and_bias(cudnn):
    q, k, bias = normal(0, 2, 64, 3, 2, 64), normal(1, 2, 64, 2, 64), normal(2, 1, 1, 64, 64)

    def run(attend):
        one = lambda q, k, bias: attend(q, k, k, bias, key_value_seq_lengths=np.int32([64, 20]))
        return jax.jit(with_gradients(jax.vmap(one, in_axes=(2, None, None))))(q, k, bias)

    assert_alike(run(attend), run(xla), roundings=4)


def test_vmap_past_the_grid(model):
    ones = jnp.ones((2, 40000, 2, 1, 8), BF16)
    output, _, _, d_value = jax.jit(with_gradients(jax.vmap(attend)))(ones, ones, ones)
    assert (output == 1).all() and (d_value == 1).all()


TOKENS = normal(0, 2, 32, 4, 16), normal(1, 2, 32, 2, 16), normal(2, 2, 32, 2, 16)


@each_mesh
def test_sharded_inputs(model, kind):
    specs = jax.P("data", None, "model"), jax.P("data"), jax.P("data"), jax.P()
    run_sharded(with_gradients(attend), kind, (*TOKENS, normal(3, 32, 32)), specs)


def test_shard_map(model):
    fn = functools.partial(attend, is_causal=True)
    mapped = jax.shard_map(
        fn, mesh=make_mesh("auto", data=2), in_specs=jax.P("data"), out_specs=jax.P("data")
    )
    assert_alike(*(jax.jit(with_gradients(f))(*TOKENS) for f in (mapped, fn)))


def tangent(f):
    return lambda q, k: jax.jvp(f, (q, k), (jnp.cos(q), jnp.cos(k)))[1]


def gradient(f):
    return lambda q, k: jax.grad(lambda q: jnp.sin(f(q, k).astype(jnp.float32)).sum())(q)


DERIVATIVES = {
    "jvp": tangent,
    "jvp_of_jvp": lambda f: tangent(tangent(f)),
    "jvp_of_grad": lambda f: tangent(gradient(f)),
    "grad_of_jvp": lambda f: gradient(tangent(f)),
    "grad_of_grad": lambda f: gradient(gradient(jax.checkpoint(jax.jit(f)))),
    "jacfwd": lambda f: lambda q, k: jax.jacfwd(lambda x: f(q * x[0], k * x[1]))(jnp.ones(2, BF16)),
    "jvp_in_shard_map": lambda f: jax.shard_map(
        tangent(f), mesh=make_mesh("auto", data=2), in_specs=jax.P("data"), out_specs=jax.P("data")
    ),
}


@pytest.mark.filterwarnings("ignore::jax_cluster.FallbackWarning")
@pytest.mark.parametrize("derive", DERIVATIVES.values(), ids=DERIVATIVES)
def test_another_gpu_has_every_derivative(model, pretend, derive):
    pretend()

    def run(attend):
        f = lambda q, k: attend(q, k, k, is_causal=True, key_value_seq_lengths=np.full(len(q), 20, np.int32))
        return jax.jit(derive(f))(*TOKENS[:2])

    assert_alike(run(dot_product_attention), run(xla), roundings=8)


def test_strict_promotion(model):
    options = {"is_causal": True, "key_value_seq_lengths": np.int32([32, 9]), "sinks": np.ones(4, np.float32)}
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        got = jax.jit(with_gradients(functools.partial(attend, **options)))(*TOKENS)
    assert_alike(got, jax.jit(with_gradients(functools.partial(xla, **options)))(*TOKENS), roundings=4)


def lowered(fn, *arrays):
    return jax.jit(fn).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()


def cudnn_calls(fn, *arrays):
    """The targets that a GPU may call, through JAX's own lowering. The backward pass has two branches."""
    return re.findall(r"__cudnn\$fmha(\w+)", lowered(fn, *arrays))


@pytest.mark.parametrize(
    "options",
    [{"is_causal": True}, {"key_value_seq_lengths": np.int32([3, 9])}, {"mask": np.tri(32, dtype=bool)}],
    ids="-".join,
)
def test_the_host_does_not_wait_in_common_forward_passes_on_hopper(pretend, options):
    pretend((9, 0))
    text = lowered(functools.partial(attend, **options), *TOKENS)
    assert "__cudnn" in text and not re.search(r"stablehlo\.(while|case|if)", text)


@pytest.mark.parametrize(("saved", "forward_passes"), [((), 2), (("output", "residual"), 1)])
def test_checkpoint_names(pretend, saved, forward_passes):
    pretend()
    policy = jax.checkpoint_policies.save_only_these_names(*(f"jax_cluster.attention_{x}" for x in saved))
    calls = cudnn_calls(with_gradients(jax.checkpoint(attend, policy=policy)), *TOKENS)
    assert calls == ["Softmax"] * forward_passes + ["SoftmaxBackward"] * 2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True},
        {"is_causal": True, "local_window_size": 7},
        {"local_window_size": (7, 0), "key_value_seq_lengths": np.int32([3, 9])},
        {"mask": np.tri(32, dtype=bool)},
        {"bias": normal(0, 4, 32, 32, dtype=np.float32)},
    ],
    ids="-".join,
)
def test_another_gpu_makes_the_calls_of_jax_nn(pretend, options):
    pretend()
    kind = "ScaleBiasSoftmax" if options.keys() & {"mask", "bias"} else "Softmax"
    with pytest.warns(
        FallbackWarning, match="dot_product_attention runs on cuDNN: .* not a Hopper"
    ) as caught:
        for _ in range(2):
            fn = with_gradients(functools.partial(dot_product_attention, **options))
            assert cudnn_calls(fn, *TOKENS) == [kind] + [f"{kind}Backward"] * 2
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore::jax_cluster.FallbackWarning")
def test_export_keeps_cudnn_only_if_it_was_asked_for(pretend):
    pretend()
    export = lambda fn, **how: jax.export.export(jax.jit(with_gradients(fn)), platforms=["cuda"], **how)(
        *TOKENS
    )
    assert "__cudnn" not in export(dot_product_attention).mlir_module()
    targets = ["__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward", "LayoutConstraint"]
    checks = [jax.export.DisabledSafetyCheck.custom_call(target) for target in targets]
    assert all(target in export(attend, disabled_checks=checks).mlir_module() for target in targets)


def abstract(B=1, H=64, value_dim=None, dtype=BF16):
    return [jax.ShapeDtypeStruct((B, 32, 2, size), dtype) for size in (H, H, value_dim or H)]


@pytest.mark.parametrize(
    ("machine", "shapes", "options", "cause"),
    [
        ({"capability": (7, 5)}, {}, {}, "needs an Ampere or later GPU"),
        ({"version": None}, {}, {}, "cuDNN is not installed"),
        ({"version": (9, 10, 1)}, {}, {}, "cuDNN 9.10.1 has no attention"),
        ({"capability": (10, 3), "version": (9, 10, 2)}, {}, {}, "cuDNN 9.10.2 has no attention"),
        ({}, {"dtype": np.float32}, {}, "not float32"),
        ({}, {"H": 20}, {}, "multiples of 8"),
        ({"capability": (8, 9)}, {"H": 256}, {}, "up to 128"),
        ({}, {"value_dim": 32}, {}, "a head dimension of their own"),
        ({}, {"B": 65536}, {}, "at most 65535 examples"),
        ({}, {}, {"logits_soft_cap": 30.0}, "lacks logits_soft_cap"),
        ({}, {}, {"deterministic_gradients": True}, "lacks deterministic_gradients"),
        ({"version": (9, 8, 0)}, {}, {"local_window_size": (3, 0), "bias": np.ones(32)}, "a window together"),
    ],
)
def test_what_cudnn_lacks_runs_on_xla(pretend, machine, shapes, options, cause):
    pretend(**machine)
    arrays = abstract(**shapes)
    with pytest.warns(FallbackWarning, match="runs on XLA") as caught:
        assert not cudnn_calls(with_gradients(functools.partial(dot_product_attention, **options)), *arrays)
    assert len(caught) == 2 and cause in str(caught[1].message)
    with pytest.raises(ValueError, match=f'implementation="cudnn".*{cause}'):
        jax.eval_shape(functools.partial(attend, **options), *arrays)


def test_traced_scales_and_symbolic_shapes_are_refused(pretend):
    pretend()
    with pytest.raises(ValueError, match="lacks a traced scale"):
        jax.eval_shape(lambda scale: attend(*TOKENS, scale=scale), 1.0)
    with pytest.raises(ValueError, match="a size is symbolic"):
        jax.eval_shape(attend, *abstract(*jax.export.symbolic_shape("b")))


def test_a_cpu_is_refused(pretend):
    pretend()
    with pytest.raises(ValueError, match="placed on a cpu device, and cuDNN needs an NVIDIA GPU"):
        jax.jit(attend)(*TOKENS)


def test_wide_heads_on_blackwell_have_only_their_forward_pass_on_cudnn(model, pretend):
    pretend((12, 0))
    tokens = [normal(seed, 2, 150, 2, 256) for seed in range(3)]
    with warnings.catch_warnings(record=True, action="always") as caught:
        got = jax.jit(with_gradients(dot_product_attention))(*tokens)
    assert [str(x.message).split(":")[0][-22:] for x in caught] == [
        "ttention runs on cuDNN",
        "s gradient runs on XLA",
    ]
    assert_alike(got, jax.jit(with_gradients(xla))(*tokens), roundings=4)
    with pytest.raises(ValueError, match="no backward pass for head dimensions 256"):
        jax.eval_shape(with_gradients(attend), *tokens)
