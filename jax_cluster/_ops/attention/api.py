"""`dot_product_attention`."""

from typing import Any, Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_cluster._ops.attention import arguments, mods, per_logit, vjp
from jax_cluster._ops.attention.config import AttentionConfig
from jax_cluster._ops.attention.cudnn import limits as cudnn_limits
from jax_cluster._ops.attention.cudnn import vjp as cudnn_vjp
from jax_cluster._ops.attention.operands import Operands, Options
from jax_cluster._runtime.dispatch import CUDNN, PALLAS, XLA, AttentionImplementation, choose
from jax_cluster._runtime.eager import compiled_when_eager
from jax_cluster._runtime.guard import guarded


class _Keywords(TypedDict, total=False):
    scale: ArrayLike | None
    is_causal: bool
    query_seq_lengths: ArrayLike | None
    key_value_seq_lengths: ArrayLike | None
    local_window_size: ArrayLike | tuple[ArrayLike, ArrayLike] | None
    query_offset: ArrayLike | None
    segment_ids: ArrayLike | None
    kv_segment_ids: ArrayLike | None
    logits_soft_cap: float | None
    sinks: ArrayLike | None
    score_mod: mods.Function | None
    mask_mod: mods.Function | None
    block_mask: ArrayLike | None
    block_size: int | tuple[int, int]
    dropout_rate: float
    dropout_key: jax.Array | None
    deterministic_gradients: bool
    config: AttentionConfig | None
    implementation: AttentionImplementation


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: Literal[False] = False,
    **options: Unpack[_Keywords],
) -> jax.Array: ...
@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: Literal[True],
    **options: Unpack[_Keywords],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: bool,
    **options: Unpack[_Keywords],
) -> Any: ...
@compiled_when_eager(
    "scale", "local_window_size", "query_offset", "logits_soft_cap", "block_size", "dropout_rate"
)
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    return_residual: bool = False,
    query_offset: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    kv_segment_ids: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    score_mod: mods.Function | None = None,
    mask_mod: mods.Function | None = None,
    block_mask: ArrayLike | None = None,
    block_size: int | tuple[int, int] = 128,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    deterministic_gradients: bool = False,
    config: AttentionConfig | None = None,
    implementation: AttentionImplementation = None,
) -> Any:
    """Scaled dot-product attention, with the arguments of `jax.nn.dot_product_attention` and some more.

    Unlike there, a query that sees no key gives 0, the residual is float32 and differentiable, and whatever
    stands past `key_value_seq_lengths` has no effect.

    Args:
      query: `[B, T, N, H]` or `[T, N, H]`.
      key: `[B, S, K, H]` or `[S, K, H]`. Query head n reads key head `n // (N // K)`.
      value: Like `key`, with a last axis of any size.
      bias: Added to the logits. Broadcasts to `[B, N, T, S]`.
      mask: Boolean, true where a query sees a key. Broadcasts to `[B, N, T, S]`.
      scale: Multiplies the logits; by default `1 / sqrt(H)`. May be traced.
      is_causal: A query sees no key after its own position.
      query_seq_lengths: `[B]`. Later rows of the output are 0.
      key_value_seq_lengths: `[B]`. Later keys are hidden.
      local_window_size: `(before, after)` or one number for both, inclusive. May be traced.
      return_residual: Also return the logits' log-sum-exp, float32 `[B, T, N]`, sinks included.
      query_offset: An integer or `[B]`: query i stands at position `i + query_offset`. May be traced.
      segment_ids: `[B, T]`. Tokens attend only within equal ids.
      kv_segment_ids: `[B, S]`; by default `segment_ids`.
      logits_soft_cap: c in `c * tanh(x / c)`, applied to the scaled logits before bias and masks.
      sinks: `[N]`, one more logit per head in the softmax's denominator.
      score_mod: `score_mod(score, b, n, q, k)` is the new logit, after the scale and the cap and before `bias`.
      mask_mod: `mask_mod(b, n, q, k)` is true where a query sees a key. In both, `q` includes `query_offset`.
      block_mask: Boolean, true where a block of queries sees a block of keys. May be traced.
      block_size: Those blocks' numbers of queries and of keys, or one number for both.
      dropout_rate: The share of the weights that become 0. The others grow to make up for them.
      dropout_key: Decides, with `(b, n, q, k)` and nothing else, which those are.
      deterministic_gradients: Gradients repeat bit for bit, at some cost in speed.
      config: Overrides the kernels' tiles and stages.
      implementation: "kernel", "cudnn", "xla", or None for the first of them that can run the call.

    Returns:
      The output, shaped like `query` with the last axis of `value`; or `(output, residual)`.
    """
    operands, options = arguments.normalize(
        query,
        key,
        value,
        bias=bias,
        mask=mask,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        query_offset=query_offset,
        segment_ids=segment_ids,
        kv_segment_ids=kv_segment_ids,
        logits_soft_cap=logits_soft_cap,
        sinks=sinks,
        deterministic_gradients=deterministic_gradients,
        config=config,
    )
    operands, options = per_logit.Call(operands, options, query_offset).with_options(
        "dot_product_attention",
        implementation,
        score_mod=score_mod,
        mask_mod=mask_mod,
        block_mask=block_mask,
        block_size=block_size,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
    )
    return arguments.as_returned(*_attend(operands, options, implementation), query, return_residual)


def _attend(
    operands: Operands, options: Options, implementation: AttentionImplementation
) -> tuple[jax.Array, jax.Array]:
    operation = "dot_product_attention"
    B, T, N, _ = operands.query.shape
    nothing_to_do = 0 in (operands.query.size, operands.value.size)
    kernel = PALLAS.unless(lambda: None if nothing_to_do else vjp.obstacle(operands, options))
    cudnn = CUDNN.unless(lambda: None if nothing_to_do else cudnn_limits.obstacle(operands, options))
    backend = choose(operation, implementation, [kernel, cudnn, XLA])
    if N == 0:
        output = jnp.zeros((B, T, 0, operands.value.shape[3]), operands.query.dtype)
        return output, jnp.zeros((B, 0, T), jnp.float32)
    if nothing_to_do or backend == "xla":
        return vjp.attention_on_xla(operands, options)
    if backend == "cudnn":
        return cudnn_vjp.attention(operands, options, implementation)
    return vjp.attention(guarded(operands, operation, implementation), options)
