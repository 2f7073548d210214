"""The kernels, compiled for an H100 on a CPU: what the assembler made of them, and what they allocate."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

from jax_cluster import AttentionConfig, dot_product_attention
from tests.ops.attention import cases
from tests.ops.attention.cases import Case
from tests.support.compiled import assert_pipelined, compile_for_h100, kernel_reports, lower_for_h100

MOST_SPILLED_BYTES = (
    128  # The backward kernel for narrow heads keeps some loop-invariant addresses in memory.
)


def training_step(layers=1, **options):
    attend = functools.partial(dot_product_attention, implementation="kernel", **options)

    def model(q, k, v):
        for _ in range(layers):
            q = attend(q, k, v)
        return q

    def step(q, k, v):
        output, pull_back = jax.vjp(model, q, k, v)
        return pull_back(output)

    return step


def tokens(B, T, N, K, H, S=None):
    shapes = [(B, T, N, H), (B, S or T, K, H), (B, S or T, K, H)]
    return [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]


def by_name(reports):
    return {re.sub(r"^jax_cluster_attention_|_mosaic_gpu_kernel$", "", r.name): r for r in reports}


@pytest.mark.parametrize(
    ("shape", "options", "forward", "backward"),
    [
        ((4, 4096, 32, 32, 64), {"is_causal": True}, "192x128", ["128x128"]),
        ((2, 8192, 32, 8, 128), {"is_causal": True}, "multicast", ["64x128"]),
        ((16, 1024, 16, 16, 128), {"is_causal": True}, "128x128", ["64x128_keys", "128x64_queries"]),
        ((2, 8192, 8, 8, 256), {"is_causal": True}, "128x64", ["64x64_keys", "64x64_queries"]),
        (
            (1, 512, 8, 8, 128, 32768),
            {"deterministic_gradients": True},
            "parts4",
            ["64x128_keys", "128x64_queries"],
        ),
    ],
)
def test_default_kernels(shape, options, forward, backward):
    reports = by_name(kernel_reports(training_step(**options), *tokens(*shape)))
    (forward_name,) = (name for name in reports if name.startswith("forward_"))
    assert forward in forward_name
    small = ["prepare", "finish"] if len(backward) == 1 else ["prepare"]
    assert set(reports) == {forward_name, *(f"backward_{name}" for name in [*backward, *small])}
    for name in (forward_name, *(f"backward_{name}" for name in backward)):
        assert_pipelined(name, reports[name])
    for name, report in reports.items():
        assert report.spilled_bytes <= (
            MOST_SPILLED_BYTES if name in ("backward_64x128", "backward_128x128") else 0
        ), name


def test_the_softmax_runs_under_the_output_product():
    attend = functools.partial(dot_product_attention, implementation="kernel")
    (report,) = kernel_reports(attend, *tokens(3, 4096, 16, 16, 128))
    under_product = re.findall(r"(?s)DEPBAR\.LE gsb0, 0x1 (.*?)DEPBAR\.LE gsb0, 0x0", report.sass)
    assert len(under_product) == 2  # A job's first step, and the others.
    assert all(code.count("MUFU.EX2") >= 8 for code in under_product)


@pytest.mark.slow
def test_every_option_at_once():
    case = Case(
        T=333,
        S=470,
        H=72,
        window=(100, 30),
        offset=(5, 9),
        query_lengths=(300, 9),
        key_lengths=(400, 1),
        segments="packed",
        mask="BNTS",
        bias="NS",
        scale=0.1,
        sinks=True,
        traced=True,
        d_residual=True,
        dtype="float16",
    )
    floats, arrays, _, cotangents = cases.draw(case)
    for name, report in by_name(kernel_reports(cases.function(case), floats, arrays, cotangents)).items():
        if name not in ("backward_prepare", "backward_finish"):
            assert_pipelined(name, report)


def test_equal_layers_share_their_kernels():
    def kernels(layers):
        text = lower_for_h100(training_step(layers), *tokens(1, 256, 2, 2, 64)).as_text()
        return set(re.findall(r'kernel_hash = "(.*?)",', text))  # XLA compiles each hash once.

    assert len(kernels(32)) == 4


def test_ragged_operands_are_not_copied():
    attend = functools.partial(dot_product_attention, implementation="kernel", is_causal=True)
    memory = compile_for_h100(attend, *tokens(1, 8191, 6, 2, 72)).memory_analysis()
    assert memory.temp_size_in_bytes < 8191 * 2 * 72 * 2 // 4


@pytest.mark.parametrize("shape", [(16384, 16, 16, 16, 32), (64, 1024, 16, 16, 32)])
def test_padding_to_whole_tiles_does_not_multiply_memory(shape):
    operands = tokens(*shape)
    memory = compile_for_h100(training_step(), *operands).memory_analysis()
    assert memory.temp_size_in_bytes <= 5 * 2 * operands[0].size


def test_a_bias_for_short_sequences_is_not_padded_all_at_once():
    operands, bias = tokens(16384, 16, 16, 16, 32), jax.ShapeDtypeStruct((16384, 16, 16, 16), jnp.bfloat16)
    attend = functools.partial(dot_product_attention, implementation="kernel")
    step = lambda *x: jax.vjp(attend, *x)[1](x[0])
    assert (
        compile_for_h100(step, *operands, bias).memory_analysis().temp_size_in_bytes
        <= 5 * 2 * operands[0].size
    )


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (AttentionConfig(stages=6), "shared memory"),
        (AttentionConfig(query_tile=256, key_tile=64), "registers"),
    ],
)
def test_a_config_that_does_not_fit_names_the_cause(config, cause):
    with pytest.raises(ValueError, match=cause):
        lower_for_h100(training_step(config=config), *tokens(1, 256, 2, 2, 128))


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"query_tile": 100}, ValueError),
        ({"stages": 2.0}, ValueError),
        ({"multicast": 1}, TypeError),
        ({"multicast": True, "key_splits": 2}, ValueError),
    ],
)
def test_bad_configs(fields, error):
    with pytest.raises(error, match=next(iter(fields))):
        AttentionConfig(**fields)
