"""Compiled for an H100: the machine code, and that no weight is copied."""

import functools

import jax
import jax.numpy as jnp
import pytest

from jax_cluster import matmul, quantize, ragged_dot
from tests.ops.matmul.cases import E4M3
from tests.ops.matmul.test_compiled import of
from tests.ops.quantize.cases import E2M1, E8M0, INT4, INT8
from tests.support.compiled import compiled_with_reports
from tests.support.marks import with_slow


def quantized(shape, dtype, *block, **options):
    return jax.eval_shape(lambda x: quantize(x, dtype, block=block, **options), of(*shape))


product = functools.partial(matmul, implementation="kernel")
transposed = functools.partial(product, transpose_b=True)
PROGRAMS = {
    "many rows": lambda: (product, of(4096, 8192), quantized((8192, 4096), INT4, 128, 1)),
    "blocks": lambda: (
        transposed,
        quantized((4096, 8192), E4M3, 128),
        quantized((7168, 8192), E4M3, 128, 128),
    ),
    "one row": lambda: (transposed, of(1, 8192), quantized((28672, 8192), INT8, None)),
    "experts": lambda: (
        functools.partial(ragged_dot, transpose_rhs=True, implementation="kernel"),
        of(512, 2880),
        quantized((32, 5760, 2880), E2M1, 32, scale_dtype=E8M0),
        of(32, dtype=jnp.int32),
    ),
}


@pytest.mark.parametrize("name", with_slow(PROGRAMS, "one row", "experts"))
def test_machine_code_and_memory(name):
    function, rows, w, *rest = PROGRAMS[name]()
    compiled, (report,) = compiled_with_reports(function, rows, w, *rest)
    assert not report.serialized and not report.spilled_bytes, report
    assert {step.groups_running_at_release for step in report.steps()} == {0}
    assert compiled.memory_analysis().temp_size_in_bytes < w.values.size / 8
