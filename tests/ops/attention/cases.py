"""Attention calls as data, and the check of one against the accuracy rule. Every level of test uses them."""

import dataclasses
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jax_cluster
from jax_cluster._ops.attention.kernel import backward
from tests.ops.attention import oracle
from tests.support.accuracy import assert_accurate, assert_residual


@dataclasses.dataclass(frozen=True)
class Case:
    B: int = 2
    T: int = 256
    S: int | None = None  # T by default.
    N: int = 4
    K: int = 2
    H: int = 128
    value_dim: int | None = None  # H by default.
    dtype: str = "bfloat16"
    causal: bool = False
    window: tuple[int, int] | None = None
    offset: int | tuple[int, ...] | None = None
    query_lengths: tuple[int, ...] | None = None
    key_lengths: tuple[int, ...] | None = None  # Keys and values past them are NaN.
    segments: str | None = None  # "packed" or "shuffled"
    mask: str | None = None  # The axes that are not broadcast, such as "TS".
    bias: str | None = None  # Likewise.
    # A float32 bias of this size on the first 50 "rows"; or as "left padding" of 150 keys and the causal rule.
    far_bias: tuple[str, float] | None = None
    spread: float = 1  # Of the queries and the keys.
    scale: float | None = None
    soft_cap: float | None = None
    sinks: bool = False
    traced: bool = False  # Passes the scale, the window and the offset as arrays.
    d_residual: bool = False  # The residual has a cotangent too.
    deterministic: bool = False
    config: object = None
    adds_query: bool = True  # dQ is added up as for long sequences. Otherwise the kernels choose.

    def __repr__(self):
        changed = (f for f in dataclasses.fields(self) if getattr(self, f.name) != f.default)
        return f"Case({', '.join(f'{f.name}={getattr(self, f.name)!r}' for f in changed)})"


def draw(case, seed=0):
    """Random arguments: those to differentiate, the other arrays, the static ones, and the cotangents."""
    rng, dtype = np.random.default_rng(seed), jnp.dtype(case.dtype)
    B, T, N, S, value_dim = case.B, case.T, case.N, case.S or case.T, case.value_dim or case.H

    def normal(*shape, dtype=dtype):
        return rng.standard_normal(shape, np.float32).astype(dtype)

    def logit_shape(axes):
        return [size if axis in axes else 1 for axis, size in zip("BNTS", (B, N, T, S), strict=True)]

    def segment_ids(length):
        ids = np.sort(rng.integers(0, 1000, (B, 3, 1)) * length // 1000 <= np.arange(length), axis=1).sum(
            axis=1
        )
        return np.int32(ids if case.segments == "packed" else rng.permuted(ids * 7 - 9, axis=1))

    floats = {"query": normal(B, T, N, case.H), "key": normal(B, S, case.K, case.H)}
    floats = {name: (np.float32(x) * case.spread).astype(dtype) for name, x in floats.items()}
    floats["value"] = normal(B, S, case.K, value_dim)
    arrays, static = {}, {"is_causal": case.causal, "logits_soft_cap": case.soft_cap}
    if case.bias is not None:
        floats["bias"] = normal(*logit_shape(case.bias))
    if case.far_bias is not None:
        (kind, size), rows, keys = case.far_bias, np.arange(T)[:, None], np.arange(S)
        is_far = np.broadcast_to(rows < 50, (T, S)) if kind == "rows" else (keys < 150) | (keys > rows)
        floats["bias"] = np.where(is_far[None, None], np.float32(size), np.float32(floats.get("bias", 0)))
    if case.sinks:
        floats["sinks"] = normal(N, dtype=np.float32) + 3
    if case.mask is not None:  # Stripes make whole tiles hidden, and others wholly visible.
        shape = logit_shape(case.mask)
        stripe = (np.arange(shape[2])[:, None] // 128 + np.arange(shape[3]) // 128 + 1) % 3
        arrays["mask"] = (stripe > 0) & ((stripe == 2) | (rng.random(shape) < 0.7))
    if case.query_lengths is not None:
        arrays["query_seq_lengths"] = np.int32(case.query_lengths)
    if case.key_lengths is not None:
        arrays["key_value_seq_lengths"] = np.int32(case.key_lengths)
        for name, (b, length) in itertools.product(("key", "value"), enumerate(case.key_lengths)):
            floats[name][b, max(length, 0) :] = np.nan
    if case.segments:
        arrays["segment_ids"] = segment_ids(T)
        if S != T:
            arrays["kv_segment_ids"] = segment_ids(S)
    if case.scale is not None:
        (floats if case.traced else static)["scale"] = np.float32(case.scale)
    if case.window is not None:
        (arrays if case.traced else static)["local_window_size"] = tuple(map(np.int32, case.window))
    if case.offset is not None:
        (arrays if case.traced or np.ndim(case.offset) else static)["query_offset"] = np.int32(case.offset)
    cotangents = normal(B, T, N, value_dim), normal(B, T, N, dtype=np.float32) if case.d_residual else None
    return floats, arrays, static, cotangents


def function(case, implementation="kernel", gradients=True):
    """Maps `(floats, arrays, cotangents)` of `draw` to a dict of the output, the residual and the gradients."""
    options = draw(case)[2] | {"deterministic_gradients": case.deterministic, "config": case.config}

    def attend(floats, arrays):
        output, residual = jax_cluster.dot_product_attention(
            **floats, **arrays, **options, return_residual=True, implementation=implementation
        )
        return (output, residual if case.d_residual else None), {"output": output, "residual": residual}

    def run(floats, arrays, cotangents):
        if not gradients:
            return attend(floats, arrays)[1]
        _, pull_back, results = jax.vjp(lambda floats: attend(floats, arrays), floats, has_aux=True)
        with backward_kernels_of(case):
            return results | pull_back(cotangents)[0]

    return run


def backward_kernels_of(case):
    thresholds = backward._KEYS_AT_BREAK_EVEN
    return mock.patch.dict(thresholds, dict.fromkeys(thresholds, 0) if case.adds_query else {})


def check(case, implementation="kernel", run=jax.jit, gradients=True):
    """`run` is `jax.jit` or `interpreted`."""
    compiled = run(function(case, implementation, gradients))
    # The gradients of the scale and the sinks are so few numbers that one draw says little of their errors.
    few_numbers = gradients and (
        case.sinks or (case.traced and case.scale is not None) or case.bias in ("", "B", "N")
    )
    ours, exact, plain = [], [], []
    for seed in range(8 if few_numbers and run is jax.jit else 1):
        floats, arrays, static, cotangents = draw(case, seed)
        ours.append(jax.device_get(compiled(floats, arrays, cotangents)))
        arguments = floats | arrays | static | {"d_output": cotangents[0], "d_residual": cotangents[1]}
        for draws, results in zip(
            (exact, plain), oracle.exact_and_plain(jnp.dtype(case.dtype), **arguments), strict=True
        ):
            draws.append(results)
    failures = []
    for name in ours[0]:
        got, want, baseline = (
            np.stack([results[name] for results in draws]) for draws in (ours, exact, plain)
        )
        try:
            if name == "residual":
                assert_residual(got, want)
            else:
                assert_result(name, got, want, baseline, case)
        except AssertionError as error:
            failures.append(str(error))
    assert not failures, "\n".join([repr(case), *failures])


def assert_result(name, ours, exact, plain, case=None):
    """The accuracy rule for the output or a gradient. There may be more axes in front, such as one of draws."""
    rows = {"scale": None, "sinks": None, "bias": -2}.get(name, -3)
    assert_accurate(ours, exact, plain, rows=rows, factor=3 if case and case.soft_cap else 2, what=name)


def random_case(seed):
    """Any combination of the options."""
    rng = np.random.default_rng([3, seed])

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def maybe(value, chance=0.3):
        return value if rng.random() < chance else None

    def integers(low, high, count):
        return tuple(rng.integers(low, high, count).tolist())

    B, K, T = pick(1, 2, 3), pick(1, 2, 3), int(rng.integers(20, 500))
    S = pick(T, int(rng.integers(20, 700)))
    H, value_dim = pick((64, 64), (128, 128), (256, 256), (192, 128), (8 * int(rng.integers(1, 33)),) * 2)
    return Case(
        B=B,
        T=T,
        S=S,
        N=K * pick(1, 2, 3),
        K=K,
        H=H,
        value_dim=value_dim,
        dtype=pick("bfloat16", "float16"),
        causal=pick(False, True),
        window=maybe(integers(8, 300, 2)),
        offset=maybe(pick(S - T, integers(-T // 2, S // 2, B))),
        query_lengths=maybe((T - 3, *integers(0, T + 9, B - 1))),
        key_lengths=maybe((S - 5, *integers(0, S + 9, B - 1))),
        segments=maybe(pick("packed", "shuffled")),
        mask=maybe(pick("TS", "BS", "BNTS", "BTS", "NT")),
        bias=maybe(pick("NS", "TS", "NTS", "BNTS", "BS")),
        scale=maybe(pick(0.05, 0.2, -0.1)),
        soft_cap=maybe(pick(2.0, 30.0)),
        sinks=bool(maybe(True)),
        traced=pick(False, True),
        d_residual=bool(maybe(True)),
        deterministic=bool(maybe(True, 0.2)),
        adds_query=pick(False, True),
    )


COMMON = {
    "full": Case(T=512),
    "causal": Case(T=512, causal=True),
    "full_h64": Case(T=384, S=640, H=64),
    "causal_h64_ragged": Case(T=333, N=9, K=3, H=64, causal=True),
    "ragged_float16": Case(T=200, S=77, K=4, dtype="float16"),
    "more_tiles_than_blocks": Case(B=5, T=700, N=12, K=6, causal=True),
    "few_keys_a_query": Case(B=3, T=1000, N=6, causal=True, key_lengths=(1000, 300, 65), adds_query=False),
    "whole_groups": Case(B=11, T=260, N=16, K=8, H=64, causal=True),
}
OPTIONS = {
    "h256": Case(T=300, H=256, causal=True),
    "h192_value128": Case(T=300, H=192, value_dim=128, causal=True),
    "h192_value128_on_every_sm": Case(B=3, T=700, N=8, K=8, H=192, value_dim=128, causal=True),
    "h256_value64": Case(T=300, H=256, value_dim=64),
    "h72_value256": Case(T=300, H=72, value_dim=256),
    "h40_value104": Case(T=150, H=40, value_dim=104),
    "window": Case(T=700, causal=True, window=(130, 0)),
    "window_h256_lengths": Case(T=600, H=256, window=(70, 130), key_lengths=(600, 333), bias="NS"),
    "bottom_right": Case(T=100, S=450, causal=True, offset=350),
    "traced": Case(T=300, S=400, window=(70, 2**31 - 1), offset=(-50, 170), scale=-0.1, traced=True),
    "lengths": Case(B=4, T=300, query_lengths=(300, 0, 129, 7), key_lengths=(1, 63, 265, 0)),
    "packed": Case(T=700, causal=True, segments="packed"),
    "shuffled_segments": Case(T=300, S=420, H=64, segments="shuffled"),
    "mask": Case(T=390, S=515, mask="TS"),
    "key_bias": Case(T=300, bias="NS", causal=True),
    "full_bias": Case(T=201, S=259, bias="NTS"),
    "soft_cap": Case(T=300, soft_cap=2.0, causal=True),
    "sinks_and_residual": Case(sinks=True, d_residual=True, query_lengths=(256, 100)),
    "deterministic": Case(T=600, causal=True, deterministic=True),
    "deterministic_h64": Case(B=9, T=300, N=8, K=4, H=64, deterministic=True),
    "short": Case(B=40, T=16, H=32, causal=True, key_lengths=(9, 16) * 20),
    "narrow_heads": Case(T=300, H=24, causal=True),
    "query_bias": Case(T=150, H=64, bias="NT", sinks=True, d_residual=True),
    "few_queries_many_keys": Case(B=1, T=100, S=5000, N=2, K=2, sinks=True),
    "few_queries_ragged_parts": Case(
        T=150, S=9000, N=2, K=1, H=72, key_lengths=(8900, 130), query_lengths=(150, 3), bias="BS"
    ),
}
LOWEST = float(np.finfo(np.float32).min)
LARGE = {  # Both passes must make the same weights of logits of any size.
    "spread_300": Case(B=1, N=2, H=64, spread=300),
    "spread_1e9": Case(B=1, N=2, causal=True, spread=1e9),
    "spread_300_h256": Case(B=1, N=2, H=256, spread=300),
    "spread_1e5_traced": Case(B=1, N=2, spread=1e5, scale=-0.3, traced=True),
    "spread_1e5_split": Case(B=1, T=100, S=5000, N=2, spread=1e5, sinks=True),
    "spread_3000_wide_cap": Case(B=1, N=2, H=64, spread=3000, soft_cap=1e9),
    "spread_15_float16": Case(B=1, S=900, N=2, H=64, spread=15, dtype="float16"),
    "far_rows": Case(B=1, T=200, N=2, H=64, far_bias=("rows", -1e9)),
    "far_rows_above": Case(B=1, T=200, N=2, bias="TS", far_bias=("rows", 1e30), deterministic=True),
    "left_padding": Case(T=200, N=2, H=64, far_bias=("left padding", LOWEST), d_residual=True),
    "left_padding_h256_sinks": Case(T=200, N=2, H=256, far_bias=("left padding", LOWEST), sinks=True),
}
