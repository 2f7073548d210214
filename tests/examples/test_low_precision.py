"""`--quantize` and `--recipe`."""

import dataclasses
import re

import checkpoint
import generate
import jax
import jax.numpy as jnp
import llama
import numpy as np
import operations
import pytest
import serving
import train
import train_parallel
import weight_formats

import jax_cluster
from tests.examples import test_checkpoint, test_experts
from tests.examples.models import OURS, TINY, answers

pytestmark = pytest.mark.usefixtures("exact_float32")

is_quantized = lambda x: isinstance(x, jax_cluster.Quantized)
INT4 = weight_formats.BY_NAME["int4"]


def save(folder, kind):
    if kind == "dense":
        test_checkpoint.save(folder, test_checkpoint.SETTINGS, test_checkpoint.random_tensors())
    else:
        test_checkpoint.save(folder, test_experts.SETTINGS[kind], test_experts.random_tensors(kind))
    return str(folder)


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("int8", [("int8", 200, 300), ("float32", 1, 300)]),
        ("float8", [("float8_e4m3fn", 200, 300), ("float32", 2, 3)]),
        ("int4", [("int4", 200, 300), ("float32", 2, 300)]),
        ("uint4", [("uint4", 200, 300), ("float32", 2, 300), ("uint4", 2, 300)]),
        ("mxfp4", [("float4_e2m1fn", 200, 300), ("float8_e8m0fnu", 7, 300)]),
    ],
)
def test_each_format_is_the_manuals(name, parts):
    w = jax.eval_shape(weight_formats.BY_NAME[name].quantize, jnp.zeros((200, 300)))
    assert [(x.dtype.name, *x.shape[::-1]) for x in jax.tree.leaves(w)] == parts


QUICK = [("dense", "int8"), ("mixtral", "uint4")]


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        pytest.param(kind, name, marks=() if (kind, name) in QUICK else pytest.mark.slow)
        for kind in ("dense", "mixtral")
        for name in weight_formats.BY_NAME
    ],
)
def test_a_quantised_model_is_the_plain_one_with_rounded_matrices(tmp_path, kind, name):
    folder, weight_format = save(tmp_path, kind), weight_formats.BY_NAME[name]
    config, weights, _ = checkpoint.load(folder, jnp.float32, quantize=weight_format)
    matrices = {"qkv", "out", "gate", "up", "down"}
    leaves = jax.tree.leaves_with_path(weights, is_leaf=is_quantized)
    assert all(is_quantized(w) == (len(path) > 1 and path[1].key in matrices) for path, w in leaves)

    _, rounded, _ = checkpoint.load(folder, jnp.float32)
    round_all = jax.jit(
        lambda layers: {x: weight_format.quantize(layers[x]).dequantize().mT for x in matrices}
    )
    rounded["layers"] |= round_all(rounded["layers"])
    tokens = np.arange(12).reshape(2, 6)
    ours = test_experts.logits(config, operations.Cluster("xla"), weights, tokens)
    np.testing.assert_allclose(
        ours, test_experts.logits(config, operations.Plain(), rounded, tokens), atol=1e-4
    )


@pytest.mark.parametrize("random_weights", [False, True])
def test_loading_keeps_no_unquantised_matrices_on_the_device(tmp_path, random_weights):
    alive, before = [], jax.live_arrays()

    class Watched(weight_formats.Format):
        def quantize(self, w):
            new = [x for x in jax.live_arrays() if not any(x is y for y in before) and x.dtype == w.dtype]
            alive.append([x.shape for x in new if x.ndim > 1 and 20 not in x.shape and x.shape != (2, 24)])
            assert w.ndim == 2
            return super().quantize(w)

    watched = Watched(*dataclasses.astuple(weight_formats.BY_NAME["mxfp4"]))
    checkpoint.load(save(tmp_path, "dense"), jnp.float32, random_weights=random_weights, quantize=watched)
    assert list(map(len, alive)) == [1] * 10, alive  # Besides the tables and the norms.


@pytest.mark.slow
@pytest.mark.parametrize("float8_cache", [False, True])
def test_listed_matrices_use_the_cache_as_stacked_ones_do(float8_cache):
    listed = llama.random_weights(TINY, jnp.float32, stack=INT4.stack)
    stack = lambda w: jax.tree.map(lambda *x: jnp.stack(x), *w) if isinstance(w, list) else w
    stacked = listed | {"layers": {name: stack(w) for name, w in listed["layers"].items()}}
    ours, expected = (
        answers(serving.greedy(serving.Server(OURS, w, 8, float8_cache=float8_cache), [[1, 2, 3], [4]]))
        for w in (listed, stacked)
    )
    assert isinstance(listed["layers"]["qkv"], list) and ours == expected


def test_a_wrong_shape_is_named(tmp_path):
    settings = test_checkpoint.SETTINGS | {"head_dim": 8}
    test_checkpoint.save(tmp_path, settings, test_checkpoint.random_tensors())
    with pytest.raises(checkpoint.CheckpointError, match=r"qkv weights have shape \(24, 128\).*\(24, 64\)"):
        checkpoint.load(str(tmp_path), jnp.float32, quantize=INT4)


def test_both_scripts_give_the_same_answer_from_quantised_weights(tiny, capsys, monkeypatch):
    matmul, dtypes, printed = jax_cluster.matmul, set(), []
    monkeypatch.setattr(
        jax_cluster, "matmul", lambda x, w, **k: dtypes.add(w.dtype.name) or matmul(x, w, **k)
    )
    for script in (generate, serving):
        dtypes.clear()
        script.main([*tiny, "--dtype", "float32", "--quantize", "int4", "--max-tokens", "3", "ab"])
        printed.append(capsys.readouterr().out.strip())
        assert dtypes == {"int4", "float32"}
    assert re.fullmatch(r"> ab\n\d+ \d+ \d+", printed[0]) and printed[0] == printed[1]


@pytest.mark.parametrize("experts", [None, llama.Experts(4, 2)], ids=["dense", "experts"])
def test_a_recipe_leaves_out_the_router_and_the_head(monkeypatch, experts):
    config, recipes = dataclasses.replace(TINY, experts=experts), []

    def watch(name):
        function = getattr(jax_cluster, name)
        watched = lambda x, w, *a, **k: recipes.append((w.shape, k["recipe"])) or function(x, w, *a, **k)
        monkeypatch.setattr(jax_cluster, name, watched)

    watch("matmul")
    watch("gated_mlp")
    model = llama.Llama(config, operations.Cluster("xla", "float8_rows"))
    jax.eval_shape(lambda: model.logits(llama.random_weights(config, jnp.bfloat16), np.zeros((1, 4), int)))
    mlp = [((32, 4), None)] if experts else [((32, 48), "float8_rows")]
    assert recipes == [((32, 64), "float8_rows"), ((32, 32), "float8_rows"), *mlp, ((24, 32), None)]


@pytest.mark.parametrize(
    ("script", "arguments"),
    [
        (train, "--recipe float8_blocks"),
        pytest.param(train, "--recipe float8_rows", marks=pytest.mark.slow),
        pytest.param(train_parallel, "--recipe float8_blocks --tensor 2 --context 2", marks=pytest.mark.slow),
        pytest.param(train_parallel, "--recipe float8_rows --tensor 2 --context 2", marks=pytest.mark.slow),
    ],
)
def test_a_model_learns_with_a_recipe(tiny, capsys, monkeypatch, script, arguments):
    if script is train_parallel and jax.device_count() != 8:
        pytest.skip("needs eight devices")
    matmul, recipes = jax_cluster.matmul, set()
    monkeypatch.setattr(jax_cluster, "matmul", lambda *a, **k: recipes.add(k["recipe"]) or matmul(*a, **k))
    common = "--dtype bfloat16 --steps 12 --length 64 --learning-rate 0.03"
    script.main([*tiny, *common.split(), *arguments.split()])
    losses = list(map(float, re.findall(r"loss (\S+)", capsys.readouterr().out)))
    assert recipes == {arguments.split()[1]}
    assert len(losses) == 12 and losses[-1] < losses[0] - 1


def test_train_says_that_experts_take_no_recipe(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(train, "train", lambda *arguments: [])
    train.main(["--model", save(tmp_path, "mixtral"), "--recipe", "float8_rows", "--dtype", "bfloat16"])
    assert "the experts stay in bfloat16" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("script", "arguments", "message"),
    [
        (generate, "--quantize int8 --implementation jax.nn", "jax.nn has no --quantize"),
        (train, "--recipe float8_rows --implementation jax.nn", "jax.nn has no --recipe"),
        (train_parallel, "--recipe float8_rows --implementation jax.nn", "jax.nn has no --recipe"),
        (serving, "--quantize int3", "invalid choice"),
        (train, "--quantize int8", "unrecognized arguments"),
        (generate, "--recipe float8_rows", "unrecognized arguments"),
    ],
)
def test_refusals(tiny, capsys, script, arguments, message):
    with pytest.raises(SystemExit):
        script.main([*tiny, *arguments.split()])
    assert message in capsys.readouterr().err
