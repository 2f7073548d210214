"""Checks decoding's own arguments, and brings each to the form that `Operands` holds."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_cluster._runtime import arguments as common
from jax_cluster._runtime.arguments import FLOATS, as_array, check_shape, floats, integers, is_static

_OUTPUT_DTYPES = tuple(map(jnp.dtype, (*FLOATS, jnp.float8_e4m3fn)))


def query(value: ArrayLike, *, is_packed: bool) -> jax.Array:
    array = floats("query", value)
    if is_packed and array.ndim != 3:
        raise ValueError(f"with query_starts, query must have shape [tokens, N, H]; got shape {array.shape}")
    if array.ndim not in (3, 4):
        raise ValueError(f"query must have shape [B, T, N, H] or [B, N, H]; got shape {array.shape}")
    return array


def parted(
    joined: jax.Array, kv_heads: int, *, is_latent: bool
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """The query, the key and the value. A latent cache has no value."""
    others = kv_heads * (1 if is_latent else 2)
    if (heads := joined.shape[-2] - others) <= 0 or heads % max(kv_heads, 1):
        raise ValueError(
            f"with no key and value, query must have a multiple of the cache's {kv_heads} heads and then "
            f"{others} more; got shape {joined.shape}"
        )
    query, key, value = jnp.split(joined, [heads, heads + kv_heads], axis=-2)
    return query, key, None if is_latent else value


def query_starts(value: ArrayLike, **excluded: ArrayLike | None) -> jax.Array:
    for name, given in excluded.items():
        if given is not None:
            raise ValueError(f"query_starts and {name} cannot be given together")
    starts = integers("query_starts", value, ("B + 1",))
    if not starts.size:
        raise ValueError("query_starts must have shape [B + 1], and so at least one entry; got none")
    return starts


def window(value: ArrayLike | Sequence[ArrayLike] | None) -> jax.Array | None:
    if value is None:
        return None
    left, *rest = value if isinstance(value, tuple | list) and value else (value,)
    if left is None:
        raise TypeError(
            f"local_window_size must be w or (w, 0), with an integer w, or None itself for no window; got {value}"
        )
    # No query sees a later token, so a right side that is traced needs no look.
    right_is_wrong = any(is_static(right) and right != 0 for right in rest)
    if len(rest) > 1 or right_is_wrong or (is_static(left) and left < 0):
        raise ValueError(f"local_window_size must be w or (w, 0), with w at least 0; got {value}")
    return integers("local_window_size", left, ())[None]


def draft_mask(value: ArrayLike | None, batch: int, tokens: int) -> jax.Array | None:
    if value is None:
        return None
    mask = as_array("draft_mask", value, jnp.bool_, "a boolean array")
    if mask.shape not in ((tokens, tokens), (batch, tokens, tokens)):
        raise ValueError(
            f"draft_mask must have shape [{tokens}, {tokens}] or [{batch}, {tokens}, {tokens}]; "
            f"got shape {mask.shape}"
        )
    return mask if mask.ndim == 3 else mask[None]


def sinks(value: ArrayLike | None, heads: int) -> jax.Array | None:
    return None if value is None else check_shape("sinks", floats("sinks", value), (heads,))[None]


def soft_cap(value: float | None) -> float | None:
    if isinstance(value, bool):
        raise TypeError(f"logits_soft_cap must be a number, not {value}")
    return common.soft_cap(value)


def out_dtype(value: DTypeLike | None, query_dtype: jnp.dtype, out_scale: ArrayLike | None) -> jnp.dtype:
    dtype = jnp.dtype(query_dtype if value is None else value)
    if dtype not in _OUTPUT_DTYPES:
        raise TypeError(f"out_dtype must be one of {', '.join(map(str, _OUTPUT_DTYPES))}; got {dtype}")
    if out_scale is not None and dtype != jnp.float8_e4m3fn:
        raise ValueError(f"out_scale needs out_dtype=float8_e4m3fn; got out_dtype {dtype}")
    return dtype


def rope(
    value: Sequence[ArrayLike] | None, head_dim: int, value_dim: int | None
) -> tuple[jax.Array | None, jax.Array | None]:
    if value is None:
        return None, None
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"rope must be a pair (cos, sin) or None; got {type(value).__name__}")
    cos, sin = floats("rope's cos", value[0]), floats("rope's sin", value[1])
    limit, most = ("H", head_dim) if value_dim is None else ("H - value_dim", head_dim - value_dim)
    if cos.shape != sin.shape or cos.ndim != 2 or cos.shape[0] == 0 or 2 * cos.shape[1] > most:
        raise ValueError(
            f"rope's cos and sin must both be [max_positions, R / 2], with max_positions at least 1 and "
            f"R at most {limit} = {most}; got shapes {cos.shape} and {sin.shape}"
        )
    if cos.shape[1] == 0:
        return None, None
    dtype = cos.dtype if cos.dtype == sin.dtype else jnp.float32
    return cos.astype(dtype)[None], sin.astype(dtype)[None]
