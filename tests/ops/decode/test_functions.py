"""`score_mod` and `mask_mod` on a cache."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cluster import KVCache, decode_attention, dot_product_attention
from jax_cluster._runtime import hardware
from tests.ops.attention.interpreter import interpreted
from tests.ops.decode import cases
from tests.ops.decode.cases import F32, FP8, Case, check_attention, check_step, on_both
from tests.support.compiled import assert_pipelined, kernel_reports
from tests.support.marks import with_slow

CASES = {
    "packed": Case(
        lengths=(0, 200, 90, 7),
        tokens=30,
        query_lengths=(0, 1, 30, 3),
        packed=True,
        heads=6,
        score_mod="tables",
        mask_mod="documents",
    ),
    "one token": Case(dim=64, sinks=F32, soft_cap=5.0, score_mod="alibi", mask_mod="sinks"),
    "drafts": Case(tokens=9, mask="tree", heads=24, cache_dtype=FP8, scaled=True, score_mod="alibi"),
    "latent": Case(
        tokens=3, kv_heads=1, dim=192, value_dim=128, score_mod="NaN where hidden", mask_mod="some rows"
    ),
}


@on_both
@pytest.mark.parametrize("name", CASES)
def test_attention(name, implementation):
    check_attention(CASES[name], implementation)


@pytest.mark.parametrize("name", with_slow(CASES, *list(CASES)[1:]))
def test_interpreted(name, monkeypatch):
    monkeypatch.setattr(hardware, "H100", dataclasses.replace(hardware.H100, sm_count=3))
    check_attention(CASES[name], "kernel", run=interpreted)
    jax.clear_caches()  # Traced kernels hold the number of SMs.


@on_both
def test_ropes_positions_are_not_theirs(implementation):
    check_step(CASES["packed"], implementation, cases.rope_tables(400, 64), with_positions=True)


@pytest.mark.filterwarnings("ignore::jax_cluster.FallbackWarning")
@pytest.mark.parametrize("implementation", ["xla", pytest.param(None, marks=pytest.mark.gpu)])
def test_a_table_that_both_positions_index_becomes_an_array(implementation):
    case = dataclasses.replace(CASES["packed"], score_mod="relative")
    check_attention(case, implementation)
    with pytest.raises(ValueError, match=r"decode_attention cannot run .* reads an array, float32\[7, 61\]"):
        check_attention(case, "kernel")


@on_both
def test_vmap(implementation):
    case = CASES["packed"]
    function = cases.function_of(case, decode_attention, implementation)
    query, *rest = cases.inputs(case)
    both = jax.jit(jax.vmap(lambda query: function(query, *rest)))(np.stack([-query, query]))
    cases.assert_attention(case, jax.tree.map(lambda x: x[1], both), (query, *rest[:-1]), rest[-1])


def test_a_model_is_served_as_it_was_trained():
    q, k, v = np.float32(np.random.default_rng(0).normal(size=(3, 3, 40, 8, 16)))
    functions = cases.functions_of(Case(score_mod="tables", mask_mod="sinks"), jnp) | {
        "implementation": "xla"
    }
    with jax.default_matmul_precision("highest"):
        trained = dot_product_attention(q, k, v, is_causal=True, **functions)
    served = decode_attention(q[:, -5:], KVCache(k, v), np.full(3, 40), **functions)
    np.testing.assert_allclose(served, trained[:, -5:], atol=1e-5)


def test_a_function_of_the_score_that_the_kernel_lacks_is_named():
    with pytest.raises(ValueError, match="score_mod uses atan"):
        decode_attention(
            *cases.inputs(Case())[:4], score_mod=lambda x, *_: jnp.arctan(x), implementation="kernel"
        )


@pytest.mark.parametrize("name", with_slow(CASES, *list(CASES)[1:]))
def test_machine_code(name):
    function = cases.function_of(CASES[name], decode_attention, "kernel")
    (report,) = (x for x in kernel_reports(function, *cases.inputs(CASES[name])) if "stages" in x.name)
    assert_pipelined(report.name, report)
