"""Kernels in a profiler's trace, in JAX's persistent compilation cache, and after `jax.export`."""

import os
import pathlib
import re
import runpy
import subprocess
import sys

import jax
import numpy as np
import pytest

import jax_cluster
from tests.runtime.transforms.helpers import normal
from tests.support.compiled import h100_devices

ROOT = pathlib.Path(__file__).parents[3]
EXAMPLE = runpy.run_path(str(ROOT / "examples/profile_step.py"))
X = normal(0, 2, 128, 2, 64)


def all_three(x):
    x = jax_cluster.matmul(x, x[0, :32].reshape(64, 64) / 8, implementation="kernel")
    x = jax_cluster.dot_product_attention(x, x, x, implementation="kernel")
    return jax_cluster.decode_attention(x[:, 0], jax_cluster.KVCache(x, x), [128, 9], implementation="kernel")


def test_the_example_records_a_trace_on_a_cpu(tmp_path):
    with jax.default_device(jax.devices("cpu")[0]):
        assert EXAMPLE["record"](tmp_path) == {}
    assert list(tmp_path.rglob("perfetto_trace.json.gz"))


@pytest.mark.gpu
def test_names_say_operation_pass_and_config_under_the_callers_scopes(tmp_path):
    kernels = list(EXAMPLE["record"](tmp_path))
    for name, scope in [
        (r"matmul_forward_\d+x\d+", "projection"),
        (r"matmul_backward_\d+x\d+", "projection"),
        (r"attention_forward_\d+x\d+", "self_attention"),
        (r"attention_backward_\d+x\d+", "self_attention"),
        (r"decode_attend_bfloat16_h128", "next_token"),
    ]:
        assert any(re.match("jax_cluster_" + name, got) and scope in scopes for got, scopes in kernels), (
            kernels
        )


_CACHED_RUN = """
import jax
from tests.runtime.transforms.test_profiler_and_caches import X, all_three
jax.monitoring.register_event_listener(lambda event, **_: print(event.rpartition("/")[2]))
print(jax.jit(all_three)(X).tobytes().hex())
"""


@pytest.mark.gpu
def test_a_second_process_hits_the_persistent_cache(tmp_path):
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", _CACHED_RUN], cwd=ROOT, env=os.environ | settings, text=True
        ).split()
        for _ in range(2)
    )
    assert "cache_misses" in first and "cache_hits" in second and "cache_misses" not in second
    assert first[-1] == second[-1]


def exported():
    checks = map(
        jax.export.DisabledSafetyCheck.custom_call, ["mosaic_gpu_v2", "jax_cluster_decode_attention"]
    )
    export = jax.export.export(jax.jit(all_three), platforms=["cuda"], disabled_checks=list(checks))
    return export(X).serialize()


@pytest.mark.gpu
def test_an_exported_program_runs():
    np.testing.assert_array_equal(jax.export.deserialize(exported()).call(X), jax.jit(all_three)(X))


_ONLY_IMPORTS = """
import sys
import jax, jax_cluster
from tests.support.compiled import compile_for_h100
program = jax.export.deserialize(bytearray(sys.stdin.buffer.read()))
compile_for_h100(program.call, *program.in_avals)
"""


def test_importing_is_enough_to_load_an_exported_program():
    """Mosaic finds its runtime through variables that it sets on import, and that a child would inherit."""
    h100_devices()
    fresh = {name: value for name, value in os.environ.items() if not name.startswith("MOSAIC_GPU_")}
    subprocess.run([sys.executable, "-c", _ONLY_IMPORTS], input=exported(), cwd=ROOT, env=fresh, check=True)
