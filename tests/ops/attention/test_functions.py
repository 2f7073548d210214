"""`score_mod`, `mask_mod`, `block_mask` and dropout: on XLA, interpreted, compiled and on a GPU."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import functions as benchmark
from jax_cluster import AttentionConfig, dot_product_attention
from jax_cluster._ops.attention import arguments, mods, per_logit
from jax_cluster._ops.attention.kernel.mask import Mask
from jax_cluster._ops.attention.kernel.tiling import Tiling
from jax_cluster._ops.matmul import elementwise
from jax_cluster._runtime import hardware
from tests.ops.attention.cases import Case
from tests.ops.attention.functions import MASKS, FunctionCase, dropout_factors, random_case
from tests.ops.attention.interpreter import interpreted
from tests.ops.attention.test_compiled import tokens, training_step
from tests.ops.matmul.test_compiled import of
from tests.support.compiled import assert_pipelined, compiled_with_reports
from tests.support.marks import with_slow

small = functools.partial(Case, B=1, N=2, K=1)
CASES = {
    "everything": FunctionCase(small(T=260, S=330, offset=70), "alibi", "sinks", (64, 128), 0.25),
    "NaN where hidden": FunctionCase(small(T=200, H=64), "log", "causal"),
    "captured vectors": FunctionCase(small(B=2, T=150, N=1, soft_cap=9.0, bias="S"), "gates", "prefix"),
    "wide heads": FunctionCase(small(T=200, H=192, d_residual=True), "hiding", "neighbours", dropout=0.1),
    "read past the end": FunctionCase(small(T=1000, N=1, H=64), "tanh", "documents"),
    "never": FunctionCase(small(T=70), mask="never"),
    "other masks too": FunctionCase(
        small(T=300, segments="packed", mask="TS", key_lengths=(280,)), mask="flags"
    ),
    "three consumers": FunctionCase(
        small(T=300, H=64, causal=True, config=AttentionConfig(query_tile=192)),
        block_size=(128, 64),
        dropout=0.5,
    ),
}


@pytest.mark.parametrize("name", with_slow(CASES, "wide heads", "three consumers", "other masks too"))
def test_accurate(name, implementation):
    CASES[name].check(implementation=implementation)


@pytest.mark.parametrize("name", with_slow(CASES, *list(CASES)[1:]))
def test_interpreted(name, monkeypatch):
    monkeypatch.setattr(hardware, "H100", dataclasses.replace(hardware.H100, sm_count=2))
    CASES[name].check(interpreted)
    jax.clear_caches()  # Traced kernels hold the number of SMs.


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_random_cases(seed):
    random_case(seed).check()


def test_a_table_that_both_positions_index_becomes_an_array(implementation):
    case = FunctionCase(small(T=100), "buckets", block_size=(10, 48))
    if implementation != "kernel":
        return case.check(implementation=implementation)
    with pytest.warns(UserWarning, match="makes an array of T x S"):
        case.check(implementation=None)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        (
            {"score_mod": lambda s, b, n, q, k: s + jnp.arange(9.0)[q - k]},
            ValueError,
            r"an array, float32\[9\]",
        ),
        ({"score_mod": lambda s, b, n, q, k: jnp.arctan(s)}, ValueError, "score_mod uses atan"),
        ({"score_mod": lambda s, b, n, q, k: s > 0}, TypeError, "score_mod must return real numbers"),
        ({"score_mod": lambda s, b, n, q, k: s + jnp.ones(2)}, ValueError, "score_mod must be elementwise"),
        ({"mask_mod": lambda b, n, q, k: jnp.arctan(q - k) > 0}, ValueError, "mask_mod uses atan"),
        ({"mask_mod": lambda b, n, q, k: q - k}, TypeError, "mask_mod must return booleans"),
        ({"mask_mod": np.ones((4, 4), bool)}, TypeError, "mask_mod must be a function"),
        ({"block_mask": np.ones((3, 3), bool)}, ValueError, r"must broadcast to \(1, 1, 2, 2\)"),
        ({"block_mask": np.ones((8, 8), bool), "block_size": 32}, ValueError, "not multiples of 64"),
        ({"block_mask": np.ones((2, 2), bool), "block_size": 0}, ValueError, "block_size must be"),
        ({"dropout_rate": 1.0}, ValueError, "less than 1"),
        ({"dropout_rate": 0.1}, ValueError, "needs a dropout_key"),
        ({"dropout_rate": 0.1, "dropout_key": 3}, TypeError, "dropout_key must be one key"),
    ],
)
def test_what_the_kernel_cannot_take_is_named(options, error, cause):
    attend = functools.partial(dot_product_attention, **options, implementation="kernel")
    with pytest.raises(error, match=cause):
        jax.eval_shape(attend, *tokens(1, 256, 1, 1, 64))


@pytest.mark.parametrize("name", [*elementwise.NAMED, *elementwise._NATIVE.split(), "erfc", "log1p", "expm1"])
def test_whatever_an_activation_may_use_has_a_derivative_that_the_kernel_takes(name):
    function = getattr(jax.nn if name in elementwise.NAMED else jax.lax, name)
    is_binary = name in ["add", "sub", "mul", "div", "max", "min", "eq", "ne", "lt", "le", "gt", "ge"]
    score_mod = lambda score, *_: jnp.float32(function(*[score] * (1 + is_binary)))
    mod = mods.trace("score_mod", score_mod, [jnp.zeros((1, 1, 1, 1), jnp.int32)] * 4).mod
    assert mod.obstacle is None
    found = mod.slopes[0].evaluate([jnp.float32(0.75)], lambda x: x.dtype.type(x.value), elementwise.applied)
    np.testing.assert_allclose(found, jax.grad(score_mod)(0.75), atol=1e-6)


def test_xla_takes_a_function_that_the_kernel_lacks():
    q = np.float32(np.random.default_rng(0).normal(size=(9, 1, 8)))
    found = dot_product_attention(q, q, q, scale=1.0, score_mod=lambda score, *_: jnp.arctan(score))
    np.testing.assert_allclose(
        found[:, 0], jax.nn.softmax(np.arctan(q[:, 0] @ q[:, 0].T)) @ q[:, 0], atol=2e-3
    )


_HARD_MASKS = {
    "overflowing": lambda x, b, n, q, k: (q - k) * 2**23 > 0,
    "floats": lambda x, b, n, q, k: jnp.where(k == 300, jnp.nan, k * 1.0) < q + 0.5,
    "halves": lambda x, b, n, q, k: ((q - k) // 200 != 1) ^ (-jnp.minimum(q, k) < -500),
    "touching": lambda x, b, n, q, k: k - 63 < q + 256 * n,  # Some tiles hide only a corner.
}


@pytest.mark.parametrize(("name", "groups"), [*((name, 2) for name in MASKS | _HARD_MASKS), ("touching", 1)])
def test_no_visible_tile_is_skipped_and_no_hidden_logit_is_in_a_clear_one(name, groups):
    case, function = FunctionCase(small(T=1024)), (MASKS | _HARD_MASKS)[name]
    floats, (_, captured), _ = case.arguments()
    visible = np.broadcast_to(function(captured, *np.indices(case.shape, np.int32)), case.shape)

    @functools.partial(jax.jit, static_argnums=1)
    def listed(captured, keys_are_rows):
        call = per_logit.Call(*arguments.normalize(floats["query"], floats["key"], floats["value"]), None)
        call.add_mask_mod(functools.partial(function, captured))
        mask = Mask.of(call.operands, call.options, Tiling(*case.shape, 128, 64, keys_are_rows), groups)
        tiles, stop = mask.lists.tiles, mask.spans().stop
        return jnp.argsort(tiles) < stop[..., None], jnp.sort(tiles) % 2 == 1

    for keys_are_rows in (False, True):
        tiles = (visible.mT if keys_are_rows else visible).reshape(groups, -1, 8, 128, 16, 64)
        some, every, (is_visited, is_clear) = (
            tiles.any((1, 3, 5)),
            tiles.all((1, 3, 5)),
            listed(captured, keys_are_rows),
        )
        assert (is_visited >= some).all() and (is_clear <= every).all()
        if name in ("causal", "prefix", "documents"):
            assert (is_visited == some).all() and (is_clear == every).all()


def test_dropout_has_its_rate_and_no_correlation():
    shape, rate = (2, 3, 256, 256), 0.1
    first, second = (dropout_factors(shape, rate, jax.random.key(seed)) for seed in (0, 1))
    np.testing.assert_allclose(np.unique(first.round(3)), [0, 1 / (1 - rate)], rtol=1e-3)
    x, y = (((factors == 0) - rate) / np.sqrt(rate * (1 - rate)) for factors in (first, second))
    shifted = [np.roll(x, shift, axis) for axis in range(4) for shift in (1, 8, 64) if shift < shape[axis]]
    rectangles = x[..., ::2, ::2] * x[..., 1::2, ::2] * x[..., ::2, 1::2] * x[..., 1::2, 1::2]
    for terms in (
        x,
        x * y,
        x * x.mT * ~np.eye(256, dtype=bool),
        rectangles,
        *(x * other for other in shifted),
    ):
        assert abs(terms.mean()) < 5 * terms.size**-0.5
    for axis in (2, 3):  # Each row and each column varies as independent draws would.
        assert 0.9 < x.sum(axis).std() / 16 < 1.1


def test_dropout_depends_on_positions_and_not_on_shapes():
    whole = dropout_factors((2, 2, 40, 32), 0.5, jax.random.key(3))
    part = dropout_factors((1, 1, 10, 16), 0.5, jax.random.key(3), query_offset=23)
    np.testing.assert_array_equal(part == 0, whole[:1, :1, 23:33, :16] == 0)


@pytest.mark.parametrize("transform", with_slow(["mesh", "vmap", "checkpoint"], "vmap", "checkpoint"))
def test_transforms_change_nothing(transform, kernels_run_as_their_definitions):
    case = FunctionCase(Case(B=2, T=70, N=4, K=2, H=16), "gates", "sinks", (64, 64), 0.3)
    function, first, second = case.function("kernel"), case.arguments(0), case.arguments(1)
    if transform == "vmap":
        both = jax.jit(jax.vmap(function))(*jax.tree.map(lambda *x: np.stack(x), first, second))
        found = jax.tree.map(lambda x: x[1], both)
    elif transform == "checkpoint":
        found = jax.jit(jax.checkpoint(function))(*second)
    else:
        auto = (jax.sharding.AxisType.Auto,) * 2
        mesh = jax.make_mesh((2, 2), ("data", "model"), auto, devices=jax.devices("cpu")[:4])
        split = jax.NamedSharding(mesh, jax.P("data", None, "model"))
        floats = second[0] | jax.device_put(
            {name: second[0][name] for name in ("query", "key", "value")}, split
        )
        with jax.set_mesh(mesh):
            found = jax.jit(function)(floats, *second[1:])
    case.assert_right(second, found)


@pytest.mark.parametrize("manual", [True, False], ids=["shard_map", "explicit"])
@pytest.mark.parametrize(
    ("implementation", "curve"),
    [("kernel", jax.nn.relu), ("xla", jax.nn.relu), ("xla", jnp.arctan)],
    ids=["kernel", "xla", "no program"],
)
def test_a_function_may_close_over_sharded_arrays(
    manual, implementation, curve, kernels_run_as_their_definitions
):
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])
    rng = np.random.default_rng(0)
    q, gains = rng.normal(size=(2, 20, 2, 8)).astype(jnp.bfloat16), np.float32(rng.uniform(1, 2, (2, 20)))

    def loss(q, gains):
        own = gains if manual else jax.reshard(gains, jax.P())
        options = {"score_mod": lambda s, b, n, q, k: curve(s) * own[b, k] + 1}
        options["mask_mod"] = lambda b, n, q, k: (k <= q + 3) | (own[b, q] > 1.5)
        options["query_offset"] = -(gains[:, 0] * 2).astype(jnp.int32)
        return jnp.square(dot_product_attention(q, q, q, **options, implementation=implementation)).sum()

    gradient = jax.grad(loss, (0, 1))
    with jax.set_mesh(mesh):
        divided = jax.shard_map(gradient, out_specs=jax.P("data")) if manual else gradient
        found = jax.jit(divided)(*jax.device_put((q, gains), jax.P("data")))
        expected = jax.jit(gradient)(*jax.device_put((q, gains), jax.P()))
    for ours, whole in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.float32(ours), np.float32(whole), rtol=2**-7, atol=1e-3)


@pytest.mark.slow
def test_the_kernel_takes_the_benchmarks_rows(monkeypatch):
    monkeypatch.setattr(benchmark.attention, "operands", lambda shape: [of(*x) for x in shape.arrays])
    monkeypatch.setattr(benchmark.timer, "compiled", jax.eval_shape)
    monkeypatch.setattr(benchmark, "flex", lambda *_: None)
    monkeypatch.setattr(benchmark, "cudnn_with_dropout", lambda shape: jax.nn.dot_product_attention)
    for row in (row for _, rows in benchmark.TABLES.values() for row in rows):
        assert benchmark.contenders(row, "forward")["ours"].shape == row.shape.arrays[0]


_COMPILED = {
    "all": {
        "score_mod": lambda score, b, n, q, k: score - jnp.abs(q - k) * (n + 1) / 256,
        "mask_mod": functools.partial(MASKS["sinks"], None),
        "dropout_rate": 0.1,
        "dropout_key": np.uint32([0, 1]),
    },
    "neighbours": {
        "mask_mod": functools.partial(MASKS["neighbours"], None),
        "block_mask": np.eye(64, dtype=bool),
    },
}


@pytest.mark.parametrize("name", with_slow(_COMPILED, "neighbours"))
def test_machine_code_and_no_array_as_large_as_the_logits(name):
    compiled, reports = compiled_with_reports(training_step(**_COMPILED[name]), *tokens(1, 8192, 1, 1, 128))
    for report in (report for report in reports if "x128" in report.name):
        assert_pipelined(report.name, report)
    assert compiled.memory_analysis().temp_size_in_bytes < 8192**2 / 4
