"""The examples' programs, compiled for one H100 or for eight."""

import dataclasses
import re

import expert_parallel
import jax
import jax.numpy as jnp
import llama
import numpy as np
import operations
import pytest
import weight_formats
from jax import P

import jax_cluster
from tests.runtime.transforms.helpers import abstract, kernel_calls, make_mesh
from tests.support.compiled import compile_for_h100, h100_devices

WITH_EXPERTS = dataclasses.replace(llama.LLAMA3_8B, mlp_width=768, experts=llama.Experts(32, 4))


@pytest.mark.parametrize("config", [llama.LLAMA3_8B, WITH_EXPERTS], ids=["dense", "experts"])
def test_scanned_decode_step_copies_neither_cache_nor_weights(config):
    weights = jax.eval_shape(lambda: llama.random_weights(config, jnp.bfloat16))
    cache = jax.eval_shape(lambda: jax_cluster.KVCache.zeros(4096, 16, 8, 128, jnp.bfloat16, layers=32))
    tokens, lengths, page_table = (np.zeros(shape, np.int32) for shape in ((8, 1), (8,), (8, 512)))
    decode = llama.Llama(config, operations.Cluster("kernel")).decode
    compiled = compile_for_h100(decode, weights, tokens, cache, lengths, page_table, donate_argnums=2)
    smallest_matrix_bytes = 2 * config.width**2
    assert compiled.memory_analysis().temp_size_in_bytes < smallest_matrix_bytes


@pytest.mark.slow
@pytest.mark.parametrize("name", weight_formats.BY_NAME)
@pytest.mark.parametrize("config", [llama.LLAMA3_8B, WITH_EXPERTS], ids=["dense", "experts"])
def test_decode_step_copies_no_quantised_matrix(config, name):
    config, weight_format = dataclasses.replace(config, layers=3), weight_formats.BY_NAME[name]
    weights = jax.eval_shape(lambda: llama.random_weights(config, jnp.bfloat16))
    is_listed = isinstance(weight_format.stack("out", [jnp.ones((8, 8))]), list)
    quantize = lambda w: list(map(weight_format.quantize, w)) if is_listed else weight_format.quantize(w)
    for matrix in weight_formats.MATRICES:
        weights["layers"][matrix] = jax.eval_shape(quantize, weights["layers"][matrix])
    cache = jax.eval_shape(lambda: jax_cluster.KVCache.zeros(4096, 16, 8, 128, jnp.bfloat16, layers=32))
    tokens, lengths, page_table = (np.zeros(shape, np.int32) for shape in ((8, 1), (8,), (8, 512)))
    decode = llama.Llama(config, operations.Cluster("kernel")).decode
    compiled = compile_for_h100(decode, weights, tokens, cache, lengths, page_table, donate_argnums=2)
    smallest_matrix_bytes = config.width**2 * jax.dtypes.itemsize_bits(weight_format.dtype) // 8
    assert compiled.memory_analysis().temp_size_in_bytes < smallest_matrix_bytes


def test_expert_parallelism_sends_tokens_and_no_weights():
    B, T, D, F, E, k = 8, 64, 256, 384, 16, 3
    mesh = make_mesh("auto", h100_devices(8), **{expert_parallel.AXIS: 8})
    arrays = [jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in [(B, T, D), (E, D, F), (E, D, F), (E, F, D)]]
    arrays += [jax.ShapeDtypeStruct((B, T, k), dtype) for dtype in (jnp.int32, jnp.float32)]

    def loss(*arrays):
        return jnp.sum(expert_parallel.ExpertParallel("kernel").experts(*arrays).astype(jnp.float32) ** 2)

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = jax.jit(jax.grad(loss, argnums=(0, 1, 2, 3, 5))).trace(
            *abstract(mesh, arrays, [P(expert_parallel.AXIS)] * 6)
        )
    compiled = traced.lower().compile()
    assert kernel_calls(compiled)
    pattern = r"= (.*) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
    sent = re.findall(pattern, compiled.as_text())
    assert {kind for _, kind in sent} == {"all-gather", "reduce-scatter"}
    shapes = [shape for types, _ in sent for shape in re.findall(r"\[([\d,]+)\]", types)]
    sizes = {np.prod(list(map(int, shape.split(",")))) for shape in shapes}
    assert sizes and sizes <= {sequences * T * width for sequences in (1, B) for width in (D, k)}
    assert all(s.spec == P(expert_parallel.AXIS) for s in compiled.output_shardings)
