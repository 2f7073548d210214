"""Compiled for an H100: the kernels' machine code, how many products there are, and the memory."""

import functools

import jax
import jax.numpy as jnp

from jax_cluster import linear_cross_entropy
from tests.ops.matmul.test_compiled import of
from tests.runtime.transforms.helpers import kernel_calls
from tests.support.compiled import compile_for_h100, kernel_reports

loss = functools.partial(linear_cross_entropy, implementation="kernel")
both_gradients = functools.partial(jax.value_and_grad, argnums=(0, 1))


def arguments(tokens, vocabulary=151936, width=1024):
    return of(tokens, width), of(width, vocabulary), of(tokens, dtype=jnp.int32)


def temporaries(compiled):
    return compiled.memory_analysis().temp_size_in_bytes


def test_machine_code_and_memory():
    program = jax.jit(both_gradients(loss)), *arguments(163840)
    reports = kernel_reports(*program)
    assert len(reports) == 3
    for report in reports:
        assert not report.serialized and not report.spilled_bytes, report
        assert report.steps()
        assert all(step.groups_running_at_release <= step.groups_started for step in report.steps())

    assert temporaries(compile_for_h100(*program)) < 2 << 30  # The logits would take 46 GiB.


def test_the_loss_alone_is_one_product_and_never_holds_a_copy_of_an_odd_weight():
    _, w, _ = arrays = arguments(4096, 50257, 2048)
    compiled = compile_for_h100(loss, *arrays)
    assert len(kernel_calls(compiled)) == 1
    assert temporaries(compiled) < 2 * w.size / 3


def test_the_fallback_holds_one_chunks_logits():
    fallback = both_gradients(functools.partial(linear_cross_entropy, implementation="xla"))
    compiled = compile_for_h100(fallback, *arguments(163840))
    assert temporaries(compiled) < 163840 * 151936 * 2 / 5
