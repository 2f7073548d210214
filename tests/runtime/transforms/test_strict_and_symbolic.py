"""The products, decoding and im2col under JAX's strict settings, and with sizes that `jax.export` leaves open."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cluster import (
    FallbackWarning,
    KVCache,
    decode_attention,
    decode_step,
    dot_general,
    gated_matmul,
    im2col,
    linear_cross_entropy,
    matmul,
    moe_mlp,
    quantize,
    ragged_dot,
    ragged_dot_general,
)
from jax_cluster._runtime import dispatch, extension, hardware
from tests.runtime.transforms.helpers import kernel_calls, normal
from tests.support.compiled import lower_for_h100

BF16, F16, F32, FP8 = jnp.bfloat16, jnp.float16, jnp.float32, jnp.float8_e4m3fn


def differentiated(function):
    def run(*arrays, **how):
        output, pull_back = jax.vjp(functools.partial(function, **how), *arrays)
        return output, pull_back(output)

    return run


@differentiated
def product(a, b, scale_a, scale_b, bias, residual, **how):
    terms = {"scale_a": scale_a, "scale_b": scale_b, "bias": bias, "residual": residual}
    return matmul(a, b, **terms, activation="gelu", **how)


@differentiated
def vectors(a, b, **how):
    return matmul(a, b, residual=a[0], scale_b=2, activation=jax.nn.softplus, out_dtype=F32, **how)


def float8_product(a, b, scale, **how):
    scaled = lambda scale: matmul(a, b, scale_b=scale, bias=np.int8(1), **how)
    return differentiated(scaled)(scale)


@differentiated
def gated(x, gate, up, bias, **how):
    return gated_matmul(x, gate, up, bias_up=bias, activation=lambda z: z > 0, **how)


@differentiated
def general(lhs, rhs, **how):
    return dot_general(lhs, rhs, (([2], 1), (0, 0)), preferred_element_type=F32, **how)


def grouped(lhs, rhs, bias, sizes, **how):
    def both_forms(lhs, rhs, bias):
        out = ragged_dot(lhs, rhs, sizes, None, F32, np.int8(-1), bias=bias, **how)
        numbers = jax.lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
        return out, ragged_dot_general(lhs, lhs, sizes, numbers, **how)

    return differentiated(both_forms)(lhs, rhs, bias)


def experts(x, w, weights, bias, ids, **how):
    def layer(x, w, weights, bias):
        options = {"bias_down": bias, "first_expert": 3, "activation": "relu", "out_dtype": F32}
        return moe_mlp(x, w, w, w.mT, ids, weights, **options, **how)

    return differentiated(layer)(x, w, weights, bias)


def low_precision(x, w, **how):
    frozen = quantize(w, jnp.uint4, block=(16, 1), zero_points=True, scale_dtype=F16)
    layers = lambda x, w: (matmul(x, frozen, **how), matmul(x, w, recipe="float8_blocks", **how))
    return differentiated(layers)(x, w)


def losses(x, w, bias, weights, labels, **how):
    def both_ways(x, w, bias, weights):
        loss = functools.partial(
            linear_cross_entropy, x, w, labels, bias=bias, weights=weights, z_loss=0.1, **how
        )
        return loss(), *loss(label_smoothing=0.1, logits_soft_cap=5, reduction="none", return_residual=True)

    return differentiated(both_ways)(x, w, bias, weights)


@differentiated
def patches(x, **how):
    return im2col(x, 3, padding="SAME", **how), im2col(x, 2, strides=2, padding=1, **how)


def step(query, key, pool, scale, lengths, table, mask, sinks, cos, **how):
    options = {"layer": 1, "scale": 0.1, "local_window_size": 9, "logits_soft_cap": 20, "sinks": sinks}
    options |= {"query_lengths": lengths, "draft_mask": mask, "out_dtype": FP8, "out_scale": 0.5}
    cache, rope = KVCache(pool, pool, scale, F16(0.5)), (cos, cos.astype(F16))
    return decode_step(
        query, key, key, cache, lengths, table, rope=rope, return_residual=True, **options, **how
    )


def packed_latent_step(query, key, pool, starts, lengths, table, sinks, cos, **how):
    options = {"query_starts": jnp.append(starts, np.uint8(9)), "sinks": sinks, "local_window_size": 9}
    cache = KVCache(pool, None, F16(0.5), value_dim=32)
    output, cache = decode_step(query, key, None, cache, lengths, table, rope=(cos, cos), **options, **how)
    return output, cache.read(table, table)


def contiguous(query, pool, lengths, **how):
    return decode_attention(query, KVCache(pool, pool, layout="HND"), lengths, **how)


def stores(key, pool, scale, slots, table, **how):
    append = lambda key: KVCache(pool, pool, scale).append(key, key, slots, table)
    cache, pull_back = jax.vjp(append, key)
    contiguous = KVCache.zeros(key.shape[0], 16, 2, 64, BF16).append(key, key, slots)
    return cache.move(slots, slots[:, ::-1], table), pull_back(cache), contiguous


# Each array's dtype and shape. Letters are the sizes that may be symbolic.
CALLS = {
    "matmul": (
        product,
        [(F16, "b, m, k"), (F16, "k, n"), (BF16, "m, 1"), (F32, "n"), (BF16, "n"), (F32, "n")],
    ),
    "vectors": (vectors, [(BF16, "k"), (BF16, "b, k, n")]),
    "float8": (float8_product, [(FP8, "m, k"), (jnp.float8_e5m2, "k, n"), (BF16, "")]),
    "gated_matmul": (gated, [(BF16, "b, m, k"), (BF16, "k, n"), (BF16, "k, n"), (F32, "n")]),
    "dot_general": (general, [(BF16, "b, m, k"), (BF16, "b, k, n")]),
    "ragged_dot": (grouped, [(F16, "m, k"), (F16, "3, k, n"), (BF16, "3, n"), (np.uint8, "3")]),
    "moe_mlp": (
        experts,
        [(F16, "b, t, k"), (F16, "m, k, n"), (BF16, "b, t, 2"), (F32, "m, k"), (np.int16, "b, t, 2")],
    ),
    "linear_cross_entropy": (
        losses,
        [(BF16, "b, t, k"), (BF16, "k, n"), (F16, "n"), (BF16, "b, t"), (np.uint8, "b, t")],
    ),
    "low precision": (low_precision, [(BF16, "b, t, 32"), (BF16, "32, n")]),
    "im2col": (patches, [(BF16, "b, m, n, k")]),
    "decode_step": (
        step,
        [
            *[(BF16, "b, t, 4, 64"), (BF16, "b, t, 2, 64"), (jnp.int8, "2, n, 8, 2, 64"), (BF16, "2, 2")],
            *[(np.uint8, "b"), (np.int16, "b, m"), (bool, "t, t"), (BF16, "4"), (F32, "k, 16")],
        ],
    ),
    "packed and latent": (
        packed_latent_step,
        [
            *[
                (BF16, "k, 4, 64"),
                (BF16, "k, 1, 64"),
                (jnp.int8, "n, 8, 1, 64"),
                (np.uint8, "b"),
                (np.int16, "b"),
            ],
            *[(np.int16, "b, m"), (BF16, "4"), (F32, "t, 16")],
        ],
    ),
    "decode_attention": (contiguous, [(F16, "b, 4, 64"), (F16, "b, 2, n, 64"), (np.int32, "b")]),
    "append and move": (
        stores,
        [(BF16, "b, t, 2, 64"), (BF16, "n, 8, 2, 64"), (F32, "2"), (np.int32, "b, t"), (np.int32, "b, m")],
    ),
}
SIZES = {"b": 2, "t": 3, "m": 5, "k": 16, "n": 24}
each_call = pytest.mark.parametrize("name", CALLS)


def arrays_of(name):
    def array(seed, dtype, sizes):
        shape = [SIZES.get(size) or int(size) for size in sizes.split(", ") if size]
        if dtype in (
            np.uint8,
            np.int16,
            np.int32,
        ):  # Distinct, so that no two tokens are written to one place.
            return np.arange(3, 3 + np.prod(shape), dtype=dtype).reshape(shape)
        values = normal(seed, *shape, dtype=F32)
        return values > 0 if dtype is bool else np.asarray(values).astype(dtype)

    return [array(seed, *described) for seed, described in enumerate(CALLS[name][1])]


def call(name, implementation):
    """A new function each time, so that JAX traces it."""
    return lambda *arrays: CALLS[name][0](*arrays, implementation=implementation)


@functools.cache
def usual_results(name):
    return jax.jit(call(name, "xla"))(*arrays_of(name))


def assert_usual(results, name):
    for ours, usual in zip(*map(jax.tree.leaves, (results, usual_results(name))), strict=True):
        assert ours.dtype == usual.dtype
        np.testing.assert_array_equal(np.asarray(ours, F32), np.asarray(usual, F32), strict=True)


@pytest.fixture(autouse=True)
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@contextlib.contextmanager
def strict(x64=False):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.enable_x64(x64):
        yield


@each_call
def test_strict_settings_and_x64_change_no_result(name):
    with strict():
        jax.eval_shape(call(name, "xla"), *arrays_of(name))
    with strict(x64=True):
        results = jax.jit(call(name, "xla"))(*arrays_of(name))
    assert_usual(results, name)


@each_call
def test_strict_settings_and_x64_reach_the_kernels(name, monkeypatch):
    monkeypatch.setattr(dispatch, "_machine_obstacle", lambda: None)
    monkeypatch.setattr(extension, "obstacle", lambda: None)
    arrays = arrays_of(name)
    with strict():
        jax.eval_shape(jax.vmap(call(name, "kernel")), *(x[None] for x in arrays))
    with strict(x64=True):
        assert kernel_calls(lower_for_h100(call(name, "kernel"), *arrays))


@pytest.mark.parametrize("implementation", ["xla", "kernel"])
def test_strict_settings_still_hold_for_the_callers_own_promotions(implementation):
    x = jnp.ones((8, 8), BF16)
    trace = lambda b, **options: jax.eval_shape(
        lambda: matmul(x, b, **options, implementation=implementation)
    )
    with strict():
        with pytest.raises(TypeError, match="no common dtype"):
            trace(x.astype(F16))
        with pytest.raises(ValueError, match="strict"):
            trace(x, activation=lambda z: z * jnp.bfloat16(2))


def exported(name, implementation):
    scope = jax.export.SymbolicScope()
    types = [
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(sizes, scope=scope), dtype)
        for dtype, sizes in CALLS[name][1]
    ]
    leaves = lambda *arrays: jax.tree.leaves(call(name, implementation)(*arrays))
    return jax.export.export(jax.jit(leaves), platforms=["cpu", "cuda"])(*types)


@each_call
def test_symbolic_sizes_on_xla(name):
    assert_usual(exported(name, "xla").call(*arrays_of(name)), name)


@each_call
def test_symbolic_sizes_fall_back(name, monkeypatch):
    monkeypatch.setattr(hardware, "device_info", lambda: hardware.H100)
    monkeypatch.setattr(extension, "obstacle", lambda: None)
    monkeypatch.setattr(dispatch, "_warned", set())
    if name == "append and move":  # These choose silently.
        assert "jax_cluster_decode" not in exported(name, None).mlir_module()
        return
    with pytest.warns(FallbackWarning, match="a size is symbolic"):
        exported(name, None)
    with pytest.raises(ValueError, match=r'implementation="kernel": a size is symbolic'):
        exported(name, "kernel")
