"""The example's decode step, compiled for an H100."""

import jax
import jax.numpy as jnp
import llama
import numpy as np
import operations

import jax_cluster
from tests.support.compiled import compile_for_h100


def test_scanned_decode_step_copies_neither_cache_nor_weights():
    config = llama.LLAMA3_8B
    weights = jax.eval_shape(lambda: llama.random_weights(config, jnp.bfloat16))
    cache = jax.eval_shape(lambda: jax_cluster.KVCache.zeros(4096, 16, 8, 128, jnp.bfloat16, layers=32))
    tokens, lengths, page_table = (np.zeros(shape, np.int32) for shape in ((8, 1), (8,), (8, 512)))
    decode = llama.Llama(config, operations.Cluster("kernel")).decode
    compiled = compile_for_h100(decode, weights, tokens, cache, lengths, page_table, donate_argnums=2)
    smallest_matrix_bytes = 2 * config.width**2
    assert compiled.memory_analysis().temp_size_in_bytes < smallest_matrix_bytes
