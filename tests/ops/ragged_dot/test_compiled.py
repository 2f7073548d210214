"""Default configs, compiled for an H100: nothing spills or serialises, and nothing is copied."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

from jax_cluster import moe_mlp, ragged_dot
from tests.ops.matmul.test_compiled import of
from tests.support.compiled import compile_for_h100, kernel_reports
from tests.support.marks import with_slow


def both_passes(function, integers=1):
    def run(*arrays):
        out, pull_back = jax.vjp(lambda *x: function(*x, *arrays[-integers:]), *arrays[:-integers])
        return pull_back(out)

    return run


def layer(x, w_gate, w_up, w_down, weights, experts):
    return moe_mlp(x, w_gate, w_up, w_down, experts, weights, implementation="kernel")


def shapes(m, n, k, groups):
    return of(m, k), of(groups, k, n), of(groups, dtype=jnp.int32)


product = functools.partial(ragged_dot, implementation="kernel")
LAYER = (
    of(8192, 2048),
    *[of(128, 2048, 768)] * 2,
    of(128, 768, 2048),
    of(8192, 8),
    of(8192, 8, dtype=jnp.int32),
)
PROGRAMS = {
    "large groups": (both_passes(product), *shapes(32768, 5760, 2880, 32)),
    "generation": (lambda bias, *x: product(*x, bias=bias), of(128, 1536), *shapes(512, 1536, 2048, 128)),
    "the layer": (both_passes(layer), *LAYER),
}


@pytest.mark.parametrize("name", with_slow(PROGRAMS, "the layer"))
def test_machine_code(name):
    for report in kernel_reports(*PROGRAMS[name]):
        assert report.name.startswith(("jax_cluster_ragged_dot_", "jax_cluster_moe_mlp_"))
        assert not report.serialized and not report.spilled_bytes, report
        assert report.steps()
        for step in report.steps():
            assert step.groups_running_at_release <= step.groups_started
            assert "R2UR" not in step.sass, "the descriptors have left the uniform registers"
        assert ("ATOMG.E.INC" in report.sass) == ("contraction" in report.name), (
            "the producer waits for its queue"
        )


def test_gathered_rows_have_landed_when_their_slot_is_full():
    """The interpreter copies them at once. Only a step's own gather may still run when it publishes the one before."""
    arrays = of(16, 256), *[of(2, 256, 64)] * 2, of(2, 64, 256), of(16, 1), of(16, 1, dtype=jnp.int32)
    (ptx,) = (report.ptx for report in kernel_reports(layer, *arrays) if "cp.async.cg" in report.ptx)
    order = " ".join(re.findall(r"cp\.async\.(commit_group|wait_group \d+)", ptx))
    assert set(re.findall(r"\d+", order)) == {"0", "1"} and "commit_group commit_group" not in order


def test_the_kernels_copy_no_operand():
    def gradients(d_out, lhs, rhs, sizes):
        return jax.vjp(lambda *x: product(*x, sizes, transpose_rhs=True), lhs, rhs)[1](d_out)

    compiled = compile_for_h100(gradients, of(1001, 72), of(1001, 72), *shapes(1001, 72, 72, 16)[1:])
    assert compiled.memory_analysis().temp_size_in_bytes < 8192


def test_the_fallback_does_not_expand_its_operand():
    lhs, rhs, _ = arrays = shapes(65536, 1536, 2048, 128)
    compiled = compile_for_h100(both_passes(functools.partial(ragged_dot, implementation="xla")), *arrays)
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * (lhs.size + rhs.size)
