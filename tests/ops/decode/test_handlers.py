"""The FFI handlers called directly, and the kernels under compute-sanitizer."""

import os
import pathlib
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cluster  # noqa: F401  (registers the handlers)
from tests.ops.decode.cases import BF16, F16, F32

pytestmark = pytest.mark.gpu

POOL = np.ones((1, 2, 16, 2, 64), BF16)
OPERANDS = {
    "query": np.zeros((2, 1, 4, 64), BF16),
    "k": POOL,
    "v": POOL,
    "lengths": np.array([3, 9], np.int32),
}
RESULTS = {"output": ((2, 1, 4, 64), BF16), "residual": ((2, 1, 4), F32), "scratch": ((8, 2 * 2 * 68), F32)}
TILING = {
    "heads": 2,
    "row_warps": 1,
    "token_warps": 1,
    "warp_rows": 8,
    "slots": 4,
    "blocks": 4,
    "splits": 0,
    "prefetch_tiles": 2,
}
FLAGS = {"clustered": False, "fits_l2": False, "heads_first": False, "soft_cap": np.float32(0)}


def call(target="jax_cluster_decode_attention", operands=(), results=(), attributes=()):
    operands = {name: x for name, x in (OPERANDS | dict(operands)).items() if x is not None}
    attributes = TILING | FLAGS | {"operands": " ".join(operands)} | dict(attributes)
    attributes = {
        name: np.int32(x) if type(x) is int else x for name, x in attributes.items() if x is not None
    }
    shapes = [jax.ShapeDtypeStruct(*result) for result in (RESULTS | dict(results)).values() if result]
    return jax.block_until_ready(jax.ffi.ffi_call(target, shapes)(*operands.values(), **attributes))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"operands": {"lengths": None}}, "lengths is missing"),
        ({"operands": {"lengths": np.ones(3, np.int32)}}, "lengths has the wrong size"),
        ({"operands": {"lengths": np.ones(2, F32)}}, "lengths has the wrong dtype"),
        ({"operands": {"v": POOL[:, :1]}}, "v has the wrong size"),
        ({"operands": {"v": POOL.astype(F16)}}, "v has the wrong dtype"),
        ({"operands": {"k": POOL[0]}}, "k must have 5 axes"),
        ({"operands": {"query": np.zeros((2, 1, 3, 64), BF16)}}, "must divide"),
        ({"operands": {"page_table": np.zeros((2, 0), np.int32)}}, "page_table has the wrong size"),
        ({"operands": {"k_scale": np.ones((1, 1, 3), F32)}}, "k_scale has the wrong size"),
        ({"operands": {"sinks": np.ones((1, 2), F32)}}, "sinks has the wrong size"),
        ({"operands": {"bias": np.ones(1, F32)}}, "unexpected operand bias"),
        ({"results": {"output": ((1, 1, 4, 64), BF16)}}, "the output has the wrong size"),
        ({"results": {"scratch": ((8, 16), F32)}}, "the scratch has the wrong size"),
        ({"results": {"scratch": None}}, "3 results"),
        ({"attributes": {"operands": "query k v"}}, "a name of its own"),
        ({"attributes": {"slots": None}}, "slots is missing"),
        ({"attributes": {"slots": 99}}, "slots must be"),
        ({"attributes": {"token_warps": 8}}, "at most 8"),
        ({"attributes": {"blocks": 0}}, "blocks must be"),
        ({"attributes": {"splits": 3}}, "units times splits"),
        ({"attributes": {"clustered": True}}, "a cluster needs"),
        ({"attributes": {"slots": 16, "token_warps": 4}}, "more shared memory"),
        ({"attributes": {"soft_cap": np.float32("nan")}}, "soft_cap must be"),
    ],
)
def test_a_wrong_call_is_refused_and_does_no_harm(change, message):
    with pytest.raises(Exception, match=message):
        call(**change)
    assert jnp.all(call()[0] == 1)


def test_a_step_needs_its_pools_aliased():
    new = np.zeros((2, 1, 2, 64), BF16)
    results = {"rotated": RESULTS["output"], "k": (POOL.shape, BF16), "v": (POOL.shape, BF16)}
    with pytest.raises(Exception, match="must be aliased"):
        call("jax_cluster_decode_step", {"key": new, "value": new}, results, {"interleaved": False})


GARBAGE = """
from tests.ops.decode.cases import *
from tests.cache import test_cache
from tests.ops.decode import test_edge_cases

lengths = (0, -7, -(2**31), 2**31 - 1, 98, 50)
for capacity in 96, 9600:
    case = Case(lengths=lengths, capacity=capacity, tokens=4, bad_pages=True, mask="random", layers=2, scaled=True,
                query_lengths=(4, 2**31 - 1, 1, 3, 4, -(2**31)), sinks=BF16, heads=6)
    check_step(case, "kernel", rope_tables(50, 128))
check_step(Case(lengths=lengths, capacity=97, page_size=None, window=-(2**31), cache_dtype=FP8), "kernel")
test_cache.check_append(Case(bad_pages=True, dim=96, cache_dtype=INT8))
test_edge_cases.test_a_traced_layer_outside_the_cache_hides_and_drops_everything("kernel", -(2**31))
"""


def test_memcheck_is_clean_under_garbage():
    sanitizer = shutil.which("compute-sanitizer") or pytest.skip("needs compute-sanitizer")
    # With an allocation for each buffer, an access just outside one is noticed.
    environment = os.environ | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    options = ["--error-exitcode=1", "--report-api-errors=no", "--kernel-name=kns=jax_cluster_decode"]
    command = [sanitizer, *options, sys.executable, "-c", GARBAGE]
    run = subprocess.run(
        command, cwd=pathlib.Path(__file__).parents[3], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0 and "ERROR SUMMARY: 0 errors" in run.stdout, (
        run.stdout[-3000:] + run.stderr[-3000:]
    )
