"""Attention calls as data, and the check of one against the accuracy rule. Every level of test uses them."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jax_cluster
from tests.attention import oracle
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
    scale: float | None = None
    soft_cap: float | None = None
    sinks: bool = False
    traced: bool = False  # Passes the scale, the window and the offset as arrays.
    d_residual: bool = False  # The residual has a cotangent too.
    deterministic: bool = False
    config: object = None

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
    floats["value"] = normal(B, S, case.K, value_dim)
    arrays, static = {}, {"is_causal": case.causal, "logits_soft_cap": case.soft_cap}
    if case.bias is not None:
        floats["bias"] = normal(*logit_shape(case.bias))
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
        return results | pull_back(cotangents)[0]

    return run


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
        exact.append(oracle.attention(**arguments))
        plain.append(oracle.attention(**arguments, rounding=jnp.dtype(case.dtype)))
    failures = []
    for name in ours[0]:
        got, want, baseline = (
            np.stack([results[name] for results in draws]) for draws in (ours, exact, plain)
        )
        try:
            if name == "residual":
                assert_residual(got, want)
            else:
                assert_accurate(got, want, baseline, factor=3 if case.soft_cap else 2, what=name)
        except AssertionError as error:
            failures.append(str(error))
    assert not failures, "\n".join([repr(case), *failures])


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
    )


COMMON = {
    "full": Case(T=512),
    "causal": Case(T=512, causal=True),
    "full_h64": Case(T=384, S=640, H=64),
    "causal_h64_ragged": Case(T=333, N=9, K=3, H=64, causal=True),
    "ragged_float16": Case(T=200, S=77, K=4, dtype="float16"),
    "more_tiles_than_blocks": Case(B=5, T=700, N=12, K=6, causal=True),
    "whole_groups": Case(B=11, T=260, N=16, K=8, H=64, causal=True),
}
OPTIONS = {
    "h256": Case(T=300, H=256, causal=True),
    "h192_value128": Case(T=300, H=192, value_dim=128, causal=True),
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
    "few_queries_many_keys": Case(B=1, T=100, S=5000, N=2, K=2, sinks=True),
    "few_queries_ragged_parts": Case(
        T=150, S=9000, N=2, K=1, H=72, key_lengths=(8900, 130), query_lengths=(150, 3), bias="BS"
    ),
}
