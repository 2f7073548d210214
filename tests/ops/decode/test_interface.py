"""Arguments, errors, the choice between kernel and XLA, and JAX's transforms."""

import dataclasses
import functools
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cluster import KVCache, decode_attention, decode_step
from jax_cluster._ops.decode import launch
from jax_cluster._runtime import dispatch, extension
from jax_cluster._runtime.hardware import H100
from tests.ops.decode import oracle
from tests.ops.decode.cases import (
    BF16,
    F16,
    F32,
    FP8,
    Case,
    assert_output,
    inputs,
    normal,
    rope_tables,
)

POOL = np.zeros((4, 16, 2, 64), BF16)
CALL = {
    "query": np.zeros((2, 3, 4, 64), BF16),
    "key": np.zeros((2, 3, 2, 64), BF16),
    "value": np.zeros((2, 3, 2, 64), BF16),
    "cache": KVCache(POOL, POOL),
    "lengths": [5, 6],
    "page_table": [[0, 1], [2, 3]],
}
LAYERED = KVCache(POOL[None], POOL[None])
LATENT = KVCache(POOL, None, value_dim=48)
PACKED = {name: CALL[name][0] for name in ("query", "key", "value")} | {"query_starts": [0, 1, 3]}


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"query": np.zeros((4, 64), BF16)}, ValueError, r"query must have shape .*\(4, 64\)"),
        ({"query": np.zeros((2, 3, 5, 64), BF16)}, ValueError, "multiple of the cache's 2 heads"),
        ({"query": np.zeros((2, 3, 4, 32), BF16)}, ValueError, "head dimension, 64"),
        ({"query": np.zeros((2, 3, 4, 64), np.int32)}, TypeError, "query must be a floating"),
        ({"key": np.zeros((2, 2, 64), BF16)}, ValueError, r"key must have shape \[2, 3, 2, 64\]"),
        ({"cache": (POOL, POOL)}, TypeError, "cache must be a KVCache"),
        ({"cache": KVCache(POOL, POOL[:2])}, ValueError, "cache.k and cache.v must both be"),
        ({"cache": KVCache(POOL, POOL.astype(F16))}, TypeError, "one dtype"),
        ({"cache": KVCache(*[POOL.astype(np.uint8)] * 2)}, TypeError, "got uint8"),
        ({"cache": KVCache(POOL, POOL, np.ones(3))}, ValueError, r"k_scale .* got \(3,\)"),
        ({"cache": dataclasses.replace(LAYERED, v_scale=np.ones(2)), "layer": 0}, ValueError, "v_scale"),
        ({"cache": LAYERED}, ValueError, "layer must be given"),
        ({"cache": LAYERED, "layer": 1}, ValueError, "layer must be from 0 to 0; got 1"),
        ({"layer": 0}, ValueError, "no layers axis"),
        ({"lengths": [1, 2, 3]}, ValueError, r"lengths must have shape \[2\]"),
        ({"lengths": [1.0, 2.0]}, TypeError, "lengths must hold integers"),
        ({"page_table": [0, 1]}, ValueError, r"page_table must have shape \[2, max_pages\]"),
        ({"page_table": None, "cache": KVCache(POOL[:1], POOL[:1])}, ValueError, "need 2 pages"),
        ({"query_lengths": [[1, 2]]}, ValueError, "query_lengths"),
        ({"scale": [1, 2]}, ValueError, "scale must be a scalar"),
        ({"draft_mask": np.ones((3, 3))}, TypeError, "draft_mask must be a boolean"),
        ({"draft_mask": np.ones((2, 2), bool)}, ValueError, r"draft_mask must have shape \[3, 3\]"),
        ({"local_window_size": (4, 1)}, ValueError, r"w or \(w, 0\)"),
        ({"local_window_size": (None, 0)}, TypeError, r"None itself for no window; got \(None, 0\)"),
        ({"local_window_size": -1}, ValueError, "at least 0"),
        ({"logits_soft_cap": 0}, ValueError, "logits_soft_cap must be positive"),
        ({"sinks": np.ones(2)}, ValueError, r"sinks must have shape \[4\]"),
        ({"out_dtype": jnp.int8}, TypeError, "out_dtype must be one of"),
        ({"out_scale": 2.0}, ValueError, "out_scale needs"),
        ({"num_splits": 0}, ValueError, "num_splits must be at least 1"),
        ({"num_splits": 1.5}, TypeError, "num_splits"),
        ({"rope": np.ones((9, 4))}, TypeError, "rope must be a pair"),
        ({"rope": rope_tables(9, 66)}, ValueError, "R at most H = 64"),
        ({"positions": [1, 2]}, ValueError, r"positions must have shape \[2, 3\]"),
        (
            {"query_starts": [0, 1, 2]},
            ValueError,
            r"with query_starts, query must have shape \[tokens, N, H\]",
        ),
        (PACKED | {"query_lengths": [1, 1]}, ValueError, "query_starts and query_lengths cannot"),
        (PACKED | {"draft_mask": [[True]]}, ValueError, "query_starts and draft_mask cannot"),
        (PACKED | {"query_starts": []}, ValueError, "query_starts must have .* at least one entry"),
        (PACKED | {"query_starts": [0.0, 1.0, 2.0]}, TypeError, "query_starts must hold integers"),
        (PACKED | {"query_starts": [0, 3]}, ValueError, r"lengths must have shape \[1\]"),
        ({"value": None}, TypeError, "only a latent cache takes None"),
        ({"cache": LATENT}, ValueError, "value must be None"),
        ({"cache": LATENT, "value": None, "rope": rope_tables(9, 18)}, ValueError, "H - value_dim = 16"),
        ({"cache": KVCache(POOL, None)}, TypeError, "got None, which needs value_dim"),
        ({"cache": KVCache(POOL, POOL, value_dim=8)}, ValueError, "v and v_scale must be None"),
        ({"cache": KVCache(POOL, None, value_dim=65)}, ValueError, "value_dim must be at most the keys' 64"),
        ({"rope_style": "llama"}, ValueError, "rope_style"),
        ({"implementation": "cudnn"}, ValueError, "implementation must be"),
    ],
)
def test_wrong_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        decode_step(**CALL | change)


def test_wrong_arguments_to_the_cache_are_named():
    with pytest.raises(ValueError, match="layout must be"):
        KVCache(POOL, POOL, layout="nhd")
    with pytest.raises(ValueError, match="page_size must be at least 0"):
        KVCache.zeros(1, -1, 1, 64, BF16)
    with pytest.raises(ValueError, match=r"key must have shape \[2, 1, 2, 64\]"):
        CALL["cache"].append(CALL["key"], CALL["value"], [[0], [1]])
    with pytest.raises(ValueError, match="destination_slots"):
        CALL["cache"].move([[0, 1]], [[0]])


@pytest.mark.parametrize("operation", ["decode_attention", "decode_step", "append", "move"])
def test_a_forgotten_page_table_warns(operation, monkeypatch):
    monkeypatch.setattr(dispatch, "_warned", set())
    rng, lengths = np.random.default_rng(0), np.array([200, 7, 16, 90])
    x, cache = normal(rng, (4, 1, 2, 64), BF16), KVCache(*(normal(rng, (64, 16, 2, 64), BF16) for _ in "kv"))
    call = {
        "decode_attention": lambda *table: decode_attention(x, cache, lengths, *table, implementation="xla"),
        "decode_step": lambda *table: decode_step(x, x, x, cache, lengths, *table, implementation="xla"),
        "append": lambda *table: cache.append(x, x, lengths[:, None], *table),
        "move": lambda *table: cache.move(lengths[:, None], lengths[:, None] - 1, *table),
    }[operation]
    with warnings.catch_warnings(action="error"):
        expected = call(np.arange(4)[:, None])
        decode_attention(x, KVCache(cache.k[:4], cache.v[:4]), lengths, implementation="xla")
    with pytest.warns(UserWarning, match="No page_table was given for 4 sequences in a cache of 64 pages"):
        results = call()
    jax.tree.map(
        lambda x, y: np.testing.assert_array_equal(oracle.wide(x), oracle.wide(y)), results, expected
    )


@pytest.mark.parametrize(
    "case, cause",
    [
        (Case(dtype=F32), "the query is float32"),
        (Case(cache_dtype=F32), "the cache is float32"),
        (Case(dtype=F16, cache_dtype=BF16), "a float16 query"),
        (Case(dim=72), "the head dimension is 72, not a multiple of 16"),
        (Case(dim=512, cache_dtype=FP8), "a float8_e4m3fn cache needs .* bytes of shared memory"),
        (Case(dim=576, value_dim=520), "a value has 520 numbers"),
        (Case(dim=80, cache_dtype=F16), "the cache is float16, not bfloat16 like the query"),
        (Case(dim=80, page_size=12), "the page size is 12"),
        (Case(page_size=4), "the page size is 4"),
    ],
    ids=str,
)
def test_what_the_kernel_lacks_is_named(case, cause):
    *arguments, options = inputs(case)
    with pytest.raises(ValueError, match=cause):
        decode_attention(*arguments, **options, implementation="kernel")


@pytest.mark.parametrize(
    "case, kernel",
    [
        (Case(dim=80), launch._PAGED),
        (Case(dim=80, value_dim=64), launch._PAGED),
        (Case(tokens=15), launch._XQA),
        (Case(tokens=32), launch._PAGED),
        (Case(tokens=32, cache_dtype=F16), launch._XQA),
    ],
    ids=["another head size", "latent", "few rows", "many rows", "many rows of another dtype"],
)
def test_which_kernel_takes_a_call_by_default(case, kernel, monkeypatch):
    assert chosen_kernel(monkeypatch, *inputs(case)[:4]) is kernel


@pytest.mark.parametrize(
    "change, kernel",
    [
        ({}, launch._XQA),
        ({"batch": 2}, launch._PAGED),
        ({"tokens": 17}, launch._PAGED),
        ({"bandwidth": 4.8e12}, launch._PAGED),
        ({"dtype": FP8}, launch._PAGED),
        ({"num_splits": 2}, launch._PAGED),
        ({"extension": "it is not installed"}, launch._PAGED),
    ],
    ids=lambda x: str(x) if isinstance(x, dict) else "",
)
def test_xqa_takes_64_rows_where_it_keeps_up_with_memory(change, kernel, monkeypatch):
    batch, bandwidth = change.get("batch", 32), change.get("bandwidth", H100.memory_bandwidth)
    card = dataclasses.replace(H100, memory_bandwidth=bandwidth)
    monkeypatch.setattr(launch, "target_device", lambda: card)
    cache = jax.eval_shape(lambda: KVCache.zeros(8192, 16, 8, 128, change.get("dtype", BF16)))
    indices = shaped(batch, dtype=jnp.int32), shaped(batch, 256, dtype=jnp.int32)
    arguments = shaped(batch, change.get("tokens", 16), 32, 128), cache, *indices
    options = {"num_splits": change.get("num_splits"), "extension_obstacle": change.get("extension")}
    assert chosen_kernel(monkeypatch, *arguments, **options) is kernel


def chosen_kernel(monkeypatch, *arguments, extension_obstacle=None, **options):
    class Chosen(Exception):
        pass

    def run(options, implementation, chosen, operands):
        raise Chosen(chosen)

    monkeypatch.setattr(dispatch, "_machine_obstacle", lambda: None)
    monkeypatch.setattr(extension, "obstacle", lambda: extension_obstacle)
    monkeypatch.setattr(launch, "_run", run)
    with pytest.raises(Chosen) as raised:
        jax.eval_shape(functools.partial(decode_attention, **options), *arguments)
    return raised.value.args[0]


def shaped(*shape, dtype=BF16):
    return jax.ShapeDtypeStruct(shape, dtype)


def trace_step(batch=1, heads=8, pool=(64, 1024, 1, 64), width=4, rope=None, examples=None, **options):
    def step(query, key, pool, table, rope):
        return decode_step(query, key, key, KVCache(pool, pool), 1, table, rope=rope, **options)

    arrays = shaped(batch, heads, 64), shaped(batch, pool[-2], 64), shaped(*pool)
    step = step if examples is None else jax.vmap(step, (0, None, None, None, None))
    query = arrays[0] if examples is None else shaped(examples, *arrays[0].shape)
    jax.eval_shape(step, query, *arrays[1:], shaped(batch, width, dtype=np.int32), rope)


@pytest.mark.parametrize(
    "sizes, cause",
    [
        ({"width": 2**20 + 1}, "a sequence has room for"),
        ({"pool": (2**10, 2**20 + 1, 8, 1, 64), "layer": 0}, r"layers \* pages is"),
        ({"pool": (2**20 + 1, 1, 8, 2**10, 64), "heads": 2**10, "layer": 0}, r"layers \* key heads is"),
        ({"batch": 2**20 + 1, "heads": 2**10}, r"batch \* new tokens \* heads is"),
        ({"heads": 65537}, "65537 heads"),
        ({"rope": (shaped(2**26, 32),) * 2}, "a rope table has 2147483648 entries"),
        ({"batch": 2048, "width": 2**18, "num_splits": 2**19 + 1}, "makes 1073743872 blocks"),
        ({"batch": 2048, "width": 2**18, "num_splits": 2**20}, "makes 2147483648 blocks"),
    ],
)
def test_the_handlers_limits_hold_at_trace_time(sizes, cause, xqa_kernel):
    with pytest.raises(ValueError, match=f'implementation="kernel".*{cause}'):
        trace_step(**sizes, implementation="kernel")
    trace_step(**sizes, implementation="xla")


def test_the_limits_let_symbolic_sizes_reach_xla():
    pool = jax.export.symbolic_shape("pages, 16, 1, 64")
    trace_step(pool=pool, num_splits=2, implementation="xla")


def test_the_kernel_takes_calls_at_its_limits_but_no_vmap_past_them(monkeypatch, xqa_kernel):
    monkeypatch.setattr(extension, "obstacle", lambda: None)
    trace_step(batch=2048, width=2**18, num_splits=2**19, implementation="kernel")
    trace_step(batch=2**14, heads=2**16, implementation="kernel")
    with pytest.raises(ValueError, match=r"under vmap, decode_step .* heads is 2147483648"):
        trace_step(batch=2**14, heads=2**16, examples=2, implementation="kernel")


@pytest.mark.parametrize(
    "examples, heads, on_kernel", [(1, 65536, True), (1, 65537, False), (2**14 + 1, 65536, False)]
)
def test_an_append_past_the_limits_is_a_scatter(examples, heads, on_kernel, monkeypatch):
    monkeypatch.setattr(dispatch, "_machine_obstacle", lambda: None)
    monkeypatch.setattr(extension, "obstacle", lambda: None)
    append = jax.vmap(lambda x: KVCache(x, x).append(x, x, [[0]]))
    traced = jax.make_jaxpr(append)(shaped(examples, 1, 1, heads, 64))
    assert ("jax_cluster_decode_write" in str(traced)) == on_kernel


def test_a_missing_extension_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax_cluster._ext", None)
    monkeypatch.setattr(extension, "_register_handlers", extension._register_handlers.__wrapped__)
    with pytest.raises(ValueError, match="the CUDA extension is not installed"):
        decode_step(**CALL, implementation="kernel")


@pytest.mark.parametrize("implementation", ["xla", "kernel"])
@pytest.mark.parametrize("transform", [jax.grad, jax.jacfwd])
def test_asking_for_a_gradient_points_to_attention(transform, implementation):
    def loss(scale):
        return decode_step(**CALL, scale=scale, implementation=implementation)[0].sum().astype(F32)

    with pytest.raises(TypeError, match="dot_product_attention"):
        jax.eval_shape(transform(loss), 1.0)


@pytest.mark.parametrize(
    "batch, tokens, pages, width", [(0, 1, 4, 2), (2, 0, 4, 2), (2, 1, 0, 2), (2, 1, 4, 0)]
)
def test_empty_axes(implementation, batch, tokens, pages, width):
    query, cache = np.ones((batch, tokens, 2, 64), BF16), KVCache.zeros(pages, 16, 2, 64, BF16)
    lengths, table = np.ones(batch, int), np.zeros((batch, width), int)
    (output, residual), after = decode_step(
        query, query, query, cache, lengths, table, return_residual=True, implementation=implementation
    )
    np.testing.assert_array_equal(oracle.wide(output), np.zeros(query.shape), strict=True)
    np.testing.assert_array_equal(residual, np.full(query.shape[:3], -np.inf, F32), strict=True)
    slots = np.zeros((batch, tokens), int)
    assert after.append(query, query, slots, table).move(slots, slots, table).k.shape == cache.k.shape


@pytest.mark.parametrize("x64", [False, True])
def test_any_integer_type_and_no_token_axis(implementation, x64):
    query, cache, lengths, table, _ = inputs(Case(lengths=(100, 100, 100)))
    expected = decode_attention(
        query, cache, lengths, table, return_residual=True, implementation=implementation
    )
    with jax.enable_x64(x64):
        for other in 100, [100] * 3, lengths.astype(np.uint64), jnp.asarray(lengths, jnp.int8):
            results = decode_attention(
                query[:, 0],
                cache,
                other,
                table.astype(np.int64),
                local_window_size=2**70,
                return_residual=True,
                implementation=implementation,
            )
            for result, with_axis in zip(results, expected, strict=True):
                np.testing.assert_array_equal(np.asarray(result), np.asarray(with_axis)[:, 0], strict=True)


def test_a_step_with_x64(implementation):
    query, cache, lengths, table, options = inputs(
        Case(heads=2, tokens=3, mask="tree", window=9, sinks=F32, scaled=True)
    )
    step = functools.partial(
        decode_step, query, query, query, cache, lengths, table, implementation=implementation
    )
    expected = step(rope=rope_tables(400, 64), **options)
    with jax.enable_x64(True):
        results = step(rope=rope_tables(400, 64, np.float64), **options)
    for result, wanted in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        np.testing.assert_array_equal(oracle.wide(result), oracle.wide(wanted))


def test_generation_in_a_scan_equals_causal_attention(implementation):
    """Layers in an inner scan, tokens in an outer one, with the cache carried."""
    layers, length, rng = 3, 40, np.random.default_rng(0)
    q, k, v = (normal(rng, (length, layers, 2, heads, 64), BF16) for heads in (6, 2, 2))
    table = np.arange(6).reshape(3, 2).T

    def token(cache, new):
        def layer(cache, x):
            options = {"layer": x[0], "implementation": implementation}
            return decode_step(*x[1:], cache, jnp.full(2, new[0] + 1), table, **options)[::-1]

        return jax.lax.scan(layer, cache, (jnp.arange(layers), *new[1:]))

    generate = jax.jit(
        lambda cache: jax.lax.scan(token, cache, (jnp.arange(length), q, k, v)), donate_argnums=0
    )
    _, outputs = generate(KVCache.zeros(6, 16, 2, 64, BF16, layers=layers))
    q, k, v, outputs = (
        np.moveaxis(np.asarray(x), 0, 2).reshape(2 * layers, length, -1, 64) for x in (q, k, v, outputs)
    )
    exact, plain, _ = oracle.attention(q, KVCache(k, v), [length] * len(q))
    np.testing.assert_allclose(
        jax.nn.dot_product_attention(
            *jax.device_put([x.astype(F32) for x in (q, k, v)], jax.devices("cpu")[0]), is_causal=True
        ),
        exact,
        atol=1e-5,
    )
    assert_output(outputs, exact, plain)


def test_speculation_keeps_the_accepted_branch(implementation):
    """Of the tree 0 -> {1, 2}, 2 -> 3, accepting 0, 2, 3 is as if just those had been decoded."""
    rng, accepted = np.random.default_rng(0), [0, 2, 3]
    q, k, v = (normal(rng, (1, 4, 2, 64), BF16) for _ in "qkv")
    tree = np.array([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]], bool)
    cache = KVCache(*(normal(rng, (1, 32, 2, 64), FP8) for _ in "kv"))
    step = functools.partial(decode_step, rope=rope_tables(32, 64), implementation=implementation)
    drafted, with_tree = step(q, k, v, cache, [14], draft_mask=tree)
    chained, with_chain = step(q[:, accepted], k[:, accepted], v[:, accepted], cache, [13])
    kept = with_tree.move([[10, 12, 13]], [[10, 11, 12]])
    np.testing.assert_array_equal(oracle.wide(kept.k[:, :13]), oracle.wide(with_chain.k[:, :13]))
    np.testing.assert_allclose(oracle.wide(drafted)[:, accepted], oracle.wide(chained), rtol=2**-7, atol=1e-6)


def test_outside_jit_no_operation_copies_a_pool(caplog):
    """Every eager operation is a program of its own, whose result is a new buffer."""
    query, cache, lengths, table, _ = inputs(Case(lengths=(777,), dim=24))
    with jax.log_compiles():
        decode_attention(query, jax.device_put(cache), lengths, table, implementation="xla")
    pool_shape = ",".join(map(str, cache.k.shape))
    assert sum(pool_shape in record.getMessage() for record in caplog.records) == 1
