"""`autotune` and its cache file. On a CPU the launches end in their definitions, and the clock is scripted."""

import json
import pathlib
import pwd
import re
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cluster
from jax_cluster._ops.matmul.kernel import call as matmul_call
from jax_cluster._ops.ragged_dot.kernel import call as ragged_call
from jax_cluster._runtime import dispatch, hardware, timing
from jax_cluster._runtime.tuning import search, store

VERSION_1 = pathlib.Path(__file__).with_name("autotune_version_1.json")
A, B = np.ones((128, 256), jnp.bfloat16), np.ones((256, 128), jnp.bfloat16)
Q = np.ones((1, 256, 2, 64), jnp.bfloat16)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    file = tmp_path / "folder" / "autotune.json"
    monkeypatch.setenv(store.LOCATION_VARIABLE, str(file))
    monkeypatch.setattr(store, "_unsaved", {})
    monkeypatch.setattr(store, "_complaints", set())
    jax.clear_caches()
    yield file
    jax.clear_caches()


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(dispatch, "_machine_obstacle", lambda: None)
    monkeypatch.setattr(hardware, "target_device", lambda: hardware.H100)
    monkeypatch.setattr(matmul_call, "TUNED_CONFIGS", 2)
    monkeypatch.setattr(ragged_call, "TUNED_CONFIGS", 2)
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def clock(on_cpu, monkeypatch):
    """The default takes 100 us. A candidate takes the next of these times, or the last."""
    times = [50.0]

    def microseconds(contenders, rounds):
        time = times.pop(0) if len(times) > 1 else times[0]
        return {name: 100.0 if name == "default" else time for name in contenders}

    monkeypatch.setattr(timing, "microseconds", microseconds)
    return times


def traced(fn, *args, **options):
    """The kernels that a call would run, as text."""
    jax.clear_caches()
    return str(jax.make_jaxpr(lambda *args: fn(*args, **options))(*args))


def write(file, content):
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(content)


def test_a_winner_is_remembered_and_used(clock, cache):
    default = traced(jax_cluster.matmul, A, B)
    (tuned,) = jax_cluster.autotune(
        lambda a, b: jax_cluster.matmul(a, b) + jax_cluster.matmul(2 * a, b), A, B
    )
    assert (tuned.microseconds, tuned.default_microseconds) == (50, 100)
    assert jax_cluster.MatmulConfig(**json.loads(cache.read_text())["winners"][tuned.call]) == tuned.config
    assert (
        traced(jax_cluster.matmul, A, B) == traced(jax_cluster.matmul, A, B, config=tuned.config) != default
    )
    cache.unlink()
    assert traced(jax_cluster.matmul, A, B) == default


def test_the_loss_is_tuned_in_all_three_products(clock):
    gradients = jax.grad(lambda x, w: jax_cluster.linear_cross_entropy(x, w, np.arange(128)), (0, 1))
    tuned = {x.call.partition(": ")[2].partition("(")[0]: x for x in jax_cluster.autotune(gradients, A, B)}
    assert tuned.keys() == {"linear_cross_entropy", "matmul", "add_product"}
    assert tuned["linear_cross_entropy"].call.endswith(
        "(keeps=exponentials, w=bfloat16[256, 128], x=bfloat16[128, 256])"
    )
    program = traced(gradients, A, B)
    for kernel, name in ("exponentials", "linear_cross_entropy"), ("adding", "add_product"):
        config = tuned[name].config
        assert re.search(
            rf"{kernel}_{config.tile_m}x{config.tile_n}_stages\d+{'_cluster' * (config.cluster_n > 1)}",
            program,
        )


def test_grouped_products_are_tuned_in_both_forms(clock):
    def gradient(rhs, sizes):
        return jax.grad(lambda rhs: jnp.square(jax_cluster.ragged_dot(A, rhs, sizes)).sum())(rhs)

    arrays = np.stack([B, B]), np.int32([100, 28])
    tuned = [x for x in jax_cluster.autotune(gradient, *arrays) if "transpose_b" not in x.call]
    assert {x.call for x in tuned} == {
        "NVIDIA H100 80GB HBM3: ragged_dot(a=bfloat16[1, 1, 128, 256], " + rest
        for rest in [
            "b=bfloat16[1, 2, 256, 128], groups=(1, 2), name=ragged_dot_forward, out_dtype=bfloat16)",
            "b=bfloat16[1, 1, 128, 128], groups=(1, 2), name=ragged_dot_backward, out_dtype=bfloat16, "
            "transpose_a=True)",
        ]
    }
    program = traced(gradient, *arrays)
    for x in tuned:
        form = "contraction" if "transpose_a" in x.call else "rows"
        assert f"{form}_{x.config.tile_m}x{x.config.tile_n}" in program


@pytest.mark.parametrize("times", [[99.0], [50.0, 101.0]], ids=["within_noise", "a_fluke"])
def test_the_default_stays_unless_it_is_clearly_beaten(clock, times):
    jax_cluster.autotune(jax_cluster.matmul, A, B)
    clock[:] = times
    (tuned,) = jax_cluster.autotune(jax_cluster.matmul, A, B)
    assert tuned.config is None and store.winner(tuned.call) is None


@pytest.mark.parametrize("time, wins", [(50.0, True), (95.0, False)])
def test_without_a_trace_only_a_large_gain_by_the_clock_is_stored(on_cpu, cache, monkeypatch, time, wins):
    """A CPU's trace has no work on a GPU, just as where CUPTI is denied."""
    scripted = lambda contenders, rounds: dict.fromkeys(contenders, time) | {"default": 100.0}
    monkeypatch.setattr(timing, "clock_microseconds", scripted)
    with pytest.warns(UserWarning, match="by the clock.*no work on the GPU"):
        (tuned,) = jax_cluster.autotune(jax_cluster.matmul, A, B)
    assert (tuned.config is not None) == cache.exists() == wins


def test_a_candidate_with_another_result_is_dropped(clock, monkeypatch):
    ones = jnp.ones(4)
    assert search._agree([ones], [ones + 2**-8]) and not search._agree([ones], [ones.at[2].set(1.1)])
    assert not search._agree([ones.at[0].set(jnp.nan)], [ones])
    monkeypatch.setattr(search, "_agree", lambda *_: False)
    with pytest.warns(UserWarning, match="drops MatmulConfig"):
        assert jax_cluster.autotune(jax_cluster.matmul, A, B)[0].config is None


def test_calls_are_found_under_transforms_with_their_real_lengths(on_cpu):
    def loss(q, lengths):
        attend = lambda q, n: jax_cluster.dot_product_attention(q, q, q, key_value_seq_lengths=n)
        output = jax.lax.scan(lambda q, _: (jax.vmap(attend)(q, lengths), None), q, length=2)[0]
        fixed = jax_cluster.matmul(A, B, config=jax_cluster.MatmulConfig())
        return output.astype(jnp.float32).sum() + fixed.sum()

    ((call, observed),) = search._observe(
        jax.value_and_grad(loss), (np.stack([Q] * 3), np.int32([5, 70, 9]))
    ).items()
    assert "query=bfloat16[3, 256, 2, 64]" in call
    operands = search._sample(observed)
    assert operands.key_lengths.tolist() == [5, 70, 9]
    assert len(observed.launch.tunable.candidates(operands, observed.options)) > 2


def test_without_a_kernel_there_is_nothing_to_tune(cache):
    with jax.default_device(jax.devices("cpu")[0]):
        assert jax_cluster.autotune(jax_cluster.matmul, A, B) == []
    assert not cache.parent.exists()


def test_misuse():
    with pytest.raises(TypeError, match=r"args must be arrays .* got 'gelu'.*functools.partial"):
        jax_cluster.autotune(lambda a, b, name: jax_cluster.matmul(a, b, activation=name), A, B, "gelu")
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda a: jax_cluster.autotune(jax_cluster.matmul, a, B))(A)
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])
    with pytest.raises(ValueError, match="one shard"):
        jax_cluster.autotune(jax_cluster.matmul, jax.device_put(A, jax.NamedSharding(mesh, jax.P("x"))), B)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_file_opens_whole(on_cpu, cache, encoding):
    write(cache, VERSION_1.read_text().encode(encoding))
    product, attention = jax_cluster.matmul, jax_cluster.dot_product_attention
    for fn, args, options, config in [
        (product, (A, B), {"activation": "gelu"}, jax_cluster.MatmulConfig(tile_m=24, tile_n=64, stages=3)),
        (attention, (Q, Q, Q), {"is_causal": True}, jax_cluster.AttentionConfig(key_tile=64, stages=5)),
    ]:
        assert traced(fn, *args, **options) == traced(fn, *args, **options, config=config)
        store.remember("another call", None)
    assert json.loads(cache.read_text())["winners"] == json.loads(VERSION_1.read_text())["winners"] | {
        "another call": None
    }


def test_an_activation_s_own_entry_comes_before_the_shared_one(clock, cache):
    product = lambda name: lambda a, b, **options: jax_cluster.matmul(a, b, activation=name, **options)
    default = traced(product("gelu"), A, B)
    write(cache, VERSION_1.read_bytes())
    shared = traced(product("relu"), A, B)
    clock[:] = [200.0]
    (tuned,) = jax_cluster.autotune(product("gelu"), A, B)
    assert "activation=gelu" in tuned.call and tuned.config is None
    assert traced(product("gelu"), A, B) == default
    assert traced(product("relu"), A, B) == shared and "24x64_stages3" in shared


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b'{"version": 1, "win',
        b"\xff\x00\x81",
        b"[]",
        b'{"version": 2, "winners": {}}',
        b'{"version": 1}',
    ],
)
def test_a_damaged_or_unknown_file_is_left_alone(cache, content):
    write(cache, content)
    with pytest.warns(UserWarning, match="ignores its autotune cache"):
        assert store.winner("call") is None
    with pytest.warns(UserWarning, match="not saved"):
        store.remember("call", {"stages": 3})
    with warnings.catch_warnings(action="error"):
        assert (store.winner("call"), store.winner("other")) == ({"stages": 3}, None)
    assert cache.read_bytes() == content


@pytest.mark.parametrize(
    "fields", [{"tile_m": 7}, {"colour": 1}, {"tile_m": 256, "tile_n": 256, "stages": 32}]
)
def test_a_config_that_does_not_fit_gives_the_default(on_cpu, cache, fields):
    default = traced(jax_cluster.matmul, A, B, activation="gelu")
    stored = json.loads(VERSION_1.read_text())
    write(cache, json.dumps(stored | {"winners": dict.fromkeys(stored["winners"], fields)}).encode())
    with pytest.warns(UserWarning, match="ignores the autotuned config"):
        assert traced(jax_cluster.matmul, A, B, activation="gelu") == default


def test_the_variable_moves_or_disables_the_file(monkeypatch, tmp_path):
    monkeypatch.setenv(store.LOCATION_VARIABLE, str(tmp_path))
    assert store.path() == tmp_path / "autotune.json"
    monkeypatch.setenv(store.LOCATION_VARIABLE, "off")
    store.remember("call", {"stages": 3})
    assert store.winner("call") == {"stages": 3} and not list(tmp_path.iterdir())
    monkeypatch.delenv(store.LOCATION_VARIABLE)
    assert store.path().parts[-2:] == ("jax_cluster", "autotune.json")


@pytest.mark.parametrize("given", [None, "~/autotune.json"])
def test_a_user_with_no_home_has_no_file(on_cpu, monkeypatch, tmp_path, given):
    for variable in ("HOME", "XDG_CACHE_HOME", store.LOCATION_VARIABLE):
        monkeypatch.delenv(variable, raising=False)
    if given:
        monkeypatch.setenv(store.LOCATION_VARIABLE, given)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert "jax_cluster_launch" in traced(jax_cluster.matmul, A, B)
    with pytest.warns(UserWarning, match="no home folder.*not saved"):
        store.remember("call", {"stages": 3})
    assert store.winner("call") == {"stages": 3} and not list(tmp_path.iterdir())


@pytest.mark.parametrize("folder_is", ["a file", "a loop", "forbidden"])
def test_a_folder_that_cannot_be_used_keeps_winners_in_the_process(cache, monkeypatch, folder_is):
    def deny(*args, **kwargs):  # File modes would not stop root.
        raise PermissionError("Permission denied")

    if folder_is == "a file":
        cache.parent.touch()
    elif folder_is == "a loop":
        cache.parent.symlink_to(cache.parent)
    else:
        monkeypatch.setattr(pathlib.Path, "mkdir", deny)
        monkeypatch.setattr(pathlib.Path, "read_bytes", deny)
    with pytest.warns(UserWarning) as caught:
        assert store.winner("call") is None
        store.remember("call", {"stages": 3})
    assert len(caught) == (1 if folder_is == "a file" else 2) and "not saved" in str(caught[-1].message)
    assert store.winner("call") == {"stages": 3}


def test_processes_lose_none_of_each_others_winners(cache):
    code = """
import runpy, sys
remember = runpy.run_path(sys.argv[1])["remember"]
for i in range(25):
    remember(f"{sys.argv[2]} {i}", None)
"""
    writers = [
        subprocess.Popen([sys.executable, "-W", "error", "-c", code, store.__file__, name]) for name in "abcd"
    ]
    assert [writer.wait() for writer in writers] == [0] * 4
    assert len(json.loads(cache.read_text())["winners"]) == 100


@pytest.mark.gpu
def test_on_the_gpu(cache, monkeypatch):
    monkeypatch.setattr(matmul_call, "TUNED_CONFIGS", 4)
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-1, 2, shape).astype(jnp.bfloat16) for shape in [(60, 200), (200, 128)])

    def layer(a, b):
        q = jax_cluster.matmul(a, b, implementation="kernel")[:, None]
        return q, jax_cluster.dot_product_attention(
            q, q.repeat(2, 0), jnp.ones_like(q).repeat(2, 0), implementation="kernel"
        )

    with warnings.catch_warnings(action="error", category=UserWarning):
        outcomes = jax_cluster.autotune(layer, a, b)
    assert json.loads(cache.read_text())["winners"].keys() == {tuned.call for tuned in outcomes}
    assert len(outcomes) == 2
    q, attended = jax.jit(layer)(a, b)
    np.testing.assert_array_equal(np.float32(q[:, 0]), np.float32(a) @ np.float32(b))
    np.testing.assert_allclose(np.float32(attended), 1, atol=2**-7)
