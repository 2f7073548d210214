"""An `attention_fn` for the attention layers of `flax.nnx` and `flax.linen`."""

import contextlib
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_cluster._ops.attention import arguments, reference, vjp
from jax_cluster._ops.attention.api import dot_product_attention
from jax_cluster._ops.attention.operands import Operands, Options
from jax_cluster._ops.attention.per_logit import SharedKey
from jax_cluster._ops.attention.score_steps import optional_steps
from jax_cluster._runtime.dispatch import CUDNN, PALLAS, XLA, AttentionImplementation, choose, warn_once

_OPTIONS = set(inspect.signature(dot_product_attention).parameters) - {
    "query",
    "key",
    "value",
    "return_residual",
    "dropout_rate",
    "dropout_key",
}
_PER_LOGIT = "score_mod", "mask_mod", "block_mask", "block_size"


def flax_attention_fn(**options: Any) -> Callable[..., jax.Array]:
    """An `attention_fn` that runs `dot_product_attention` with these options.

    The layer's own mask, bias and `is_causal` apply as well. Under `decode=True`, causal rules and windows
    follow the position that the layer's mask gives. `sow_weights`, custom einsums and a `DotAlgorithm` go to
    Flax's own function, with a `FallbackWarning`. So does dropout, where the kernels cannot run the call.
    """
    if unknown := sorted(options.keys() - _OPTIONS):
        raise TypeError(
            f"flax_attention_fn has no option {', '.join(unknown)}; it takes {', '.join(sorted(_OPTIONS))}"
        )

    # linen passes only the keywords that it finds by name in the signature.
    def attention_fn(
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        bias: jax.Array | None = None,
        mask: jax.Array | None = None,
        broadcast_dropout: bool = True,
        dropout_rng: jax.Array | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: DTypeLike | None = None,
        precision: lax.PrecisionLike = None,
        module: object = None,
        is_causal: bool = False,
        qk_attn_weights_einsum: Callable[..., jax.Array] | None = None,
        attn_weights_value_einsum: Callable[..., jax.Array] | None = None,
        force_fp32_for_softmax: bool = False,
        einsum_dot_general: Callable[..., jax.Array] | None = None,
        promote_dtype: Callable[..., Sequence[jax.Array]] = _promote_dtype,
    ) -> jax.Array:
        batch_shape = query.shape[:-3]
        promoted = promote_dtype((query, key, value), dtype=dtype)
        tokens = [x.reshape(math.prod(batch_shape), *x.shape[-3:]) for x in promoted]
        einsums = {
            "einsum_dot_general": einsum_dot_general,
            "qk_attn_weights_einsum": qk_attn_weights_einsum,
            "attn_weights_value_einsum": attn_weights_value_einsum,
        }
        merged = _merge(
            options, _flatten(bias, batch_shape), _flatten(mask, batch_shape), is_causal, *tokens[:2]
        )
        has_dropout = not deterministic and dropout_rate > 0
        lacking = {
            "dropout for this call": has_dropout and (dropout_rate >= 1 or _flax_drops(tokens, merged)),
            "sow_weights": module is not None,
            "custom einsums": any(einsum is not None for einsum in einsums.values()),
            "a DotAlgorithm": isinstance(precision, lax.DotAlgorithm),
        }
        if not (cause := " and ".join(name for name, used in lacking.items() if used)):
            if has_dropout:
                shared = None if dropout_rng is None else SharedKey(dropout_rng)
                merged["dropout_key"] = shared if broadcast_dropout else dropout_rng
                merged["dropout_rate"] = dropout_rate
            with _matmul_precision(precision):
                output = dot_product_attention(*tokens, **merged)
            if force_fp32_for_softmax:  # Our softmax always is. Flax's then also gives a float32 output.
                output = output.astype(jnp.promote_types(output.dtype, jnp.float32))
            return output.reshape(*batch_shape, *output.shape[1:])
        return _through_flax(
            tokens,
            merged,
            batch_shape,
            cause,
            broadcast_dropout=broadcast_dropout,
            dropout_rng=dropout_rng,
            dropout_rate=dropout_rate,
            deterministic=deterministic,
            precision=precision,
            module=module,
            force_fp32_for_softmax=force_fp32_for_softmax or None,  # nnx's function lacks it.
            **einsums,
        )

    return attention_fn


def _promote_dtype(arrays: Sequence[jax.Array], dtype: DTypeLike | None) -> list[jax.Array]:
    if dtype is None:
        dtype = jnp.result_type(*arrays)
        dtype = dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.float32
    return [jnp.asarray(x, dtype) for x in arrays]


def _flatten(logits: ArrayLike | None, batch_shape: tuple[int, ...]) -> jax.Array | None:
    """A mask or bias with one batch axis, where Flax has any number."""
    if logits is None:
        return None
    logits = jnp.asarray(logits)
    last = ((1, 1, 1) + logits.shape)[-3:]  # noqa: RUF005
    if logits.size == math.prod(last):
        return logits.reshape(1, *last)
    return jnp.broadcast_to(logits, (*batch_shape, *last)).reshape(math.prod(batch_shape), *last)


def _merge(
    options: dict[str, Any],
    bias: jax.Array | None,
    mask: jax.Array | None,
    is_causal: bool,
    query: jax.Array,
    key: jax.Array,
) -> dict[str, Any]:
    """The adapter's options together with the layer's."""
    merged = options | {"is_causal": is_causal or options.get("is_causal", False)}
    if bias is not None:
        bias = bias if jnp.issubdtype(bias.dtype, jnp.floating) else bias.astype(jnp.float32)
        merged["bias"] = bias if options.get("bias") is None else bias + options["bias"]
    if mask is not None:
        mask = mask != 0
        merged["mask"] = mask if options.get("mask") is None else mask & options["mask"]
        # Decoding shows only as one query, with a mask over the cache that ends at the query's position.
        if query.shape[1] == 1 and mask.shape[3] == key.shape[1] and not is_causal:
            position = jnp.where(mask, jnp.arange(key.shape[1]), 0).max(axis=(1, 2, 3), initial=0)
            offset = options.get("query_offset")
            merged["query_offset"] = position if offset is None else position + offset
    return merged


def _matmul_precision(precision: lax.PrecisionLike) -> contextlib.AbstractContextManager[None]:
    """JAX's setting takes fewer spellings than its `precision` arguments do, and one value for both operands."""
    if precision is None:
        return contextlib.nullcontext()
    name = precision.name if isinstance(precision, lax.DotAlgorithmPreset) else precision
    if isinstance(name, str) and name in lax.DotAlgorithmPreset.__members__:
        return jax.default_matmul_precision("default" if name == "DEFAULT" else name)
    sides = precision if isinstance(precision, tuple | list) else [precision]
    return jax.default_matmul_precision(
        max(map(lax.Precision, sides), key=lambda side: side.value).name.lower()
    )


def _normalized(tokens: list[jax.Array], merged: dict[str, Any]) -> tuple[Operands, Options, list[str]]:
    """The call, and the names of its options that Flax's own attention lacks."""
    plain = {name: x for name, x in merged.items() if name not in (*_PER_LOGIT, "implementation")}
    x, options = arguments.normalize(tokens[0], tokens[1], tokens[2], **plain)
    per_logit = [name for name in _PER_LOGIT if merged.get(name) is not None]
    return x, options, [*([] if x.sinks is None else ["sinks"]), *optional_steps(options), *per_logit]


def _flax_drops(tokens: list[jax.Array], merged: dict[str, Any]) -> bool:
    """Whether dropout is left to Flax. Off the kernels ours gains nothing, and would change a seed's results."""
    (x, options, only_ours), implementation = _normalized(tokens, merged), merged.get("implementation")
    kernel = PALLAS.unless(lambda: vjp.obstacle(x, options) if x.query.size and x.value.size else None)
    return not (
        only_ours or implementation == "kernel" or (implementation is None and not kernel.unavailable())
    )


def _through_flax(
    tokens: list[jax.Array], merged: dict[str, Any], batch_shape: tuple[int, ...], cause: str, **keywords: Any
) -> jax.Array:
    from flax import linen, nnx

    implementation: AttentionImplementation = merged.pop("implementation", None)
    if implementation is None:
        warn_once(f"jax_cluster.flax_attention_fn runs on Flax's own attention: the kernel lacks {cause}.")
    else:
        kernel = PALLAS.unless(lambda: f"the kernel lacks {cause}")
        cudnn = CUDNN.unless(lambda: f"the cuDNN back end lacks {cause}")
        choose("flax_attention_fn", implementation, [kernel, cudnn, XLA])
    x, options, lacking = _normalized(tokens, merged)
    if lacking:
        raise ValueError(f"{cause} needs Flax's own attention, which has no {' and no '.join(lacking)}")

    (B, T, N, H), S = x.query.shape, x.key.shape[1]
    query = x.query
    if merged.get("scale") is not None:  # Flax divides by sqrt(H) itself.
        query = (query * (merged["scale"] * math.sqrt(H))).astype(query.dtype)
    key, value = (jnp.repeat(y, N // y.shape[2], axis=2) for y in (x.key, x.value))
    bias, mask = jax.tree.map(
        lambda y: jnp.broadcast_to(y, (B, N, T, S)), (x.bias, reference.visibility(x, options))
    )
    arrays = jax.tree.map(lambda y: y.reshape(*batch_shape, *y.shape[1:]), (query, key, value, bias, mask))
    flax = nnx if isinstance(keywords["module"], nnx.Module) else linen
    return flax.dot_product_attention(
        *arrays, **{name: given for name, given in keywords.items() if given is not None}
    )
