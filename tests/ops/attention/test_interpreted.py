"""The real kernels on a CPU, with race detection. A chip of two SMs makes each block run several jobs."""

import dataclasses

import jax
import numpy as np
import pytest

from jax_cluster import AttentionConfig
from jax_cluster._ops.attention.kernel import chunks, plan
from jax_cluster._runtime import hardware
from tests.ops.attention import cases
from tests.ops.attention.cases import Case
from tests.ops.attention.interpreter import interpreted
from tests.support.marks import with_slow

CASES = {
    "causal_ragged_grouped": Case(B=1, T=200, N=4, K=1, causal=True),
    "causal_h64": Case(B=1, T=512, N=2, K=2, H=64, causal=True, dtype="float16"),
    "three_consumers_packed": Case(
        B=1, T=300, N=1, K=1, H=64, causal=True, segments="packed", config=AttentionConfig(query_tile=192)
    ),
    "narrow_window": Case(B=1, T=450, N=2, K=1, window=(70, 30)),
    "wide_heads": Case(B=1, T=200, N=2, K=1, H=192, value_dim=136, causal=True, bias="NS", soft_cap=5.0),
    "wide_keys": Case(B=1, T=200, N=2, K=2, H=192, value_dim=128, causal=True, key_lengths=(150,)),
    "lengths_and_sinks": Case(
        T=140, S=200, N=1, K=1, key_lengths=(0, 131), query_lengths=(100, 70), sinks=True, d_residual=True
    ),
    "deterministic_mask_and_bias": Case(T=140, S=200, N=1, K=1, mask="TS", bias="TS", deterministic=True),
    "traced_band": Case(
        T=70, S=300, N=1, K=1, H=40, value_dim=104, window=(20, 30), offset=(-9, 200), traced=True
    ),
    "large_logits": Case(B=1, T=130, N=1, K=1, H=24, spread=30),
    "left_padding_traced_scale": Case(
        B=1, T=200, N=1, K=1, H=64, far_bias=("left padding", cases.LOWEST), scale=0.1, traced=True
    ),
    "broadcast_mask_negative_scale": Case(
        B=1, T=40, S=150, N=2, K=1, H=8, mask="NS", bias="T", scale=-0.3, sinks=True
    ),
}


@pytest.fixture(autouse=True)
def small_chip(monkeypatch):
    monkeypatch.setattr(hardware, "H100", dataclasses.replace(hardware.H100, sm_count=2))
    monkeypatch.setattr(hardware, "device_info", lambda: hardware.H100)
    yield
    jax.clear_caches()  # Traced kernels hold the number of SMs.


def with_nan_in_padding(function):
    """Interpreted, with NaN in the queries past their length and in their outputs' cotangents."""

    def run(floats, arrays, cotangents):
        query, d_output = floats["query"].copy(), cotangents[0].copy()
        for example, length in enumerate(arrays.get("query_seq_lengths", ())):
            query[example, length:] = d_output[example, length:] = np.nan
        return interpreted(function)(floats | {"query": query}, arrays, (d_output, cotangents[1]))

    return run


@pytest.mark.parametrize(
    "name",
    with_slow(
        CASES, "causal_h64", "traced_band", "left_padding_traced_scale", "broadcast_mask_negative_scale"
    ),
)
def test_kernels(name):
    cases.check(CASES[name], run=with_nan_in_padding)


@pytest.mark.parametrize("key_lengths", [(1300,), (50,), (0,)])
def test_keys_split_among_blocks_that_are_no_cluster(key_lengths, monkeypatch):
    monkeypatch.setattr(plan, "_key_splits", lambda jobs, steps: (3, True))
    case = Case(B=1, T=70, S=1400, N=1, K=1, H=40, key_lengths=key_lengths, sinks=True)
    cases.check(case, run=interpreted, gradients=False)


def test_chunks_of_the_batch(monkeypatch):
    monkeypatch.setattr(chunks, "_SMALL_BYTES", 2 * 128 * 128 * 8)
    cases.check(
        Case(B=3, T=16, N=1, K=1, H=16, bias="BTS", key_lengths=(16, 12, 9), sinks=True), run=interpreted
    )
