"""Matmul, mixtures of experts, a fused loss, flash attention and paged decode for JAX on Hopper GPUs."""

from jax_cluster import _former_modules, primitives
from jax_cluster._cache.kv_cache import KVCache
from jax_cluster._ops.attention.adapters.flax import flax_attention_fn
from jax_cluster._ops.attention.adapters.ring import ring_attention
from jax_cluster._ops.attention.api import dot_product_attention
from jax_cluster._ops.attention.config import AttentionConfig
from jax_cluster._ops.attention.merge import merge_attention
from jax_cluster._ops.decode.api import decode_attention, decode_step
from jax_cluster._ops.im2col.api import im2col
from jax_cluster._ops.loss.api import linear_cross_entropy
from jax_cluster._ops.matmul.api import dot_general, gated_matmul, matmul
from jax_cluster._ops.matmul.config import MatmulConfig
from jax_cluster._ops.matmul.einsum import einsum
from jax_cluster._ops.matmul.mlp import gated_mlp
from jax_cluster._ops.moe.api import moe_mlp
from jax_cluster._ops.quantize.api import quantize
from jax_cluster._ops.quantize.array import Quantized
from jax_cluster._ops.ragged_dot.api import ragged_dot, ragged_dot_general
from jax_cluster._runtime.dispatch import FallbackWarning
from jax_cluster._runtime.extension import include_dir
from jax_cluster._runtime.hardware import DeviceInfo, device_info
from jax_cluster._runtime.tuning.search import autotune

__version__ = "0.1.0"

_former_modules.register()

__all__ = [
    "AttentionConfig",
    "DeviceInfo",
    "FallbackWarning",
    "KVCache",
    "MatmulConfig",
    "Quantized",
    "autotune",
    "decode_attention",
    "decode_step",
    "device_info",
    "dot_general",
    "dot_product_attention",
    "einsum",
    "flax_attention_fn",
    "gated_matmul",
    "gated_mlp",
    "im2col",
    "include_dir",
    "linear_cross_entropy",
    "matmul",
    "merge_attention",
    "moe_mlp",
    "primitives",
    "quantize",
    "ragged_dot",
    "ragged_dot_general",
    "ring_attention",
]
