"""The definition of decoding in plain JAX, which is also the fallback. It gathers every sequence's whole capacity."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cluster._cache import append, pools
from jax_cluster._cache.operands import repeated
from jax_cluster._ops.decode import packed
from jax_cluster._ops.decode.new_tokens import NewTokens, appended
from jax_cluster._ops.decode.operands import Operands, Options, Results, output_shape
from jax_cluster._runtime.arguments import is_symbolic

# Weights are at most 1. Moved to the top of float16's range, a long tail of small ones does not vanish.
_FLOAT16_WEIGHT_UNIT = 2.0**-15
# A sum over the head dimension costs each row its own warp shuffles. With more rows they outlast a copy of the keys.
_MAX_SUMMED_ROWS = 8


def decode(operands: Operands, options: Options) -> Results:
    x = appended(operands, options, append.definition)
    attend = lambda x: _attend(repeated(x, keep_shared=False), options)
    results = Results(*(attend(x) if x.query_starts is None else packed.in_chunks(x, attend)))
    return results if operands.key is None else results._replace(k=x.k, v=x.v)


def without_keys(x: Operands, options: Options) -> Results:
    """The results of a call in which some axis is empty."""
    output = jnp.zeros(output_shape(x, options), options.out_dtype)
    return Results(output, packed.residual_without_keys(x), x.k, x.v)


def _attend(x: Operands, options: Options) -> tuple[jax.Array, jax.Array]:
    """Arrays are `[B, K, T * G, ...]` here, with G query heads to a key head."""
    batch, tokens, heads, dim = x.query.shape
    new, dtype = NewTokens(x), _product_dtype(x.query.dtype, x.k.dtype)
    read = lambda pool: pools.read(pool, options.layout, batch, x.page_table, x.layer)
    k = read(x.k)
    v, v_scale = (k[..., : options.value_dim], x.k_scale) if x.v is None else (read(x.v), x.v_scale)
    kv_heads, capacity = k.shape[1:3]
    group = heads // kv_heads

    def by_key_head(y: jax.Array) -> jax.Array:
        """From `[B, T, N, ...]`, to which all but the last axis broadcast."""
        y = jnp.broadcast_to(y, (batch, tokens, heads, y.shape[-1]))
        return lax.collapse(y.reshape(batch, tokens, kv_heads, group, y.shape[-1]).swapaxes(1, 2), 2, 4)

    def by_token(y: jax.Array) -> jax.Array:
        return lax.collapse(y.reshape(batch, kv_heads, tokens, group, y.shape[-1]).swapaxes(1, 2), 2, 4)

    exists = pools.existing_slots(x.k, options.layout, x.page_table, x.layer)
    visible = new.see(jnp.arange(capacity, dtype=jnp.int32)[None]) & exists[:, None]
    logits = _scores(by_key_head(x.query).astype(dtype), k.astype(dtype))
    scale = dim**-0.5 if x.scale is None else x.scale[:, None, None, None]
    logits *= scale * pools.head_scales(x.k, x.layer, x.k_scale)
    if options.soft_cap is not None:
        logits = options.soft_cap * jnp.tanh(logits / options.soft_cap)
    if options.score_mod or options.mask_mod:
        logits = _through_functions(logits, x, options, lambda y: by_key_head(y[:, 0].swapaxes(1, 2)))
    logits = jnp.where(by_key_head(visible[:, :, None]), logits, -jnp.inf)

    sinks = -jnp.inf if x.sinks is None else by_key_head(x.sinks.astype(jnp.float32)[:, None, :, None])
    row_max = jnp.maximum(logits.max(-1, keepdims=True), sinks)
    row_max = jnp.where(row_max == -jnp.inf, 0, row_max)
    weights = jnp.exp(logits - row_max)
    row_sum = weights.sum(-1, keepdims=True) + jnp.exp(sinks - row_max)

    # A weight of zero would not cancel a NaN. Widened afterwards, an 8-bit cache is copied as 8 bits.
    v = jnp.where(visible.any(1)[:, None, :, None], v, 0).astype(dtype)
    unit = _FLOAT16_WEIGHT_UNIT if dtype == jnp.float16 else 1
    output = _product("bkrs,bksh->bkrh", (weights / unit).astype(dtype), v) * unit
    output *= pools.head_scales(x.k, x.layer, v_scale)
    output = by_token(jnp.where(row_sum == 0, 0, output / jnp.where(row_sum == 0, 1, row_sum)))
    output = jnp.where(new.present[:, :, None, None], output, 0)
    if x.out_scale is not None:
        output /= x.out_scale[:, None, None, None]
    if options.out_dtype == jnp.float8_e4m3fn:
        output = pools.saturated(output, options.out_dtype)
    return output.astype(options.out_dtype), by_token(row_max + jnp.log(row_sum))[..., 0]


def _through_functions(
    logits: jax.Array, x: Operands, options: Options, like_logits: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    if options.score_mod:
        logits = options.score_mod(logits, *map(like_logits, x.score_operands))
    if options.mask_mod:
        logits = jnp.where(options.mask_mod(*map(like_logits, x.mask_operands)), logits, -jnp.inf)
    return logits


def _product_dtype(query: np.dtype, cache: np.dtype) -> np.dtype:
    """The narrowest that holds both exactly."""
    return query if cache.itemsize == 1 else jnp.promote_types(query, cache)


def _scores(query: jax.Array, keys: jax.Array) -> jax.Array:
    """`[B, K, rows, capacity]`."""
    product, rows = functools.partial(_product, "bkrh,bksh->bkrs"), query.shape[2]
    if is_symbolic(rows) or not 0 < rows <= _MAX_SUMMED_ROWS:
        return product(query, keys)
    return lax.platform_dependent(query, keys, cuda=_summed_scores, default=product)


def _summed_scores(query: jax.Array, keys: jax.Array) -> jax.Array:
    """XLA fuses the gather into one reduction with a result for each row. For a product it would copy the keys."""
    query, keys = query.astype(jnp.float32), keys.astype(jnp.float32)
    terms = [query[:, :, row, None] * keys for row in range(query.shape[2])]
    add = lambda a, b: [x + y for x, y in zip(a, b, strict=True)]
    return jnp.stack(lax.reduce(terms, [np.float32(0)] * len(terms), add, (3,)), axis=2)


def _product(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """Summed in float32. On a CPU, XLA lacks some layouts of narrow products."""
    einsum = functools.partial(jnp.einsum, subscripts, preferred_element_type=jnp.float32)
    if a.dtype == jnp.float32:
        return einsum(a, b, precision="highest")
    widened = lambda a, b: einsum(a.astype(jnp.float32), b.astype(jnp.float32), precision="highest")
    return lax.platform_dependent(a, b, cpu=widened, default=functools.partial(einsum, precision="default"))
