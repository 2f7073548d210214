"""The definition of attention, which is also the XLA path."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_cluster._ops.attention.mods import Mod
from jax_cluster._ops.attention.operands import MASK_BLOCK, Operands, Options
from jax_cluster._ops.attention.score_steps import Modify, Scores, score_form, score_steps
from jax_cluster._ops.attention.statistics import Statistics, lowest_max
from jax_cluster._runtime.promotion import standard_promotion
from jax_cluster._runtime.transforms.signature import per_example


def attention(operands: Operands, options: Options) -> tuple[jax.Array, jax.Array]:
    """The output [B, T, N, Hv] and the log-sum-exp [B, N, T]."""
    return with_sinks(*over_keys(operands, options), operands, options)


def over_keys(operands: Operands, options: Options) -> tuple[jax.Array, Statistics]:
    """Attention without the sinks. The output is not yet rounded."""
    x = for_each_example(operands)
    output, statistics = _softmax_average(
        scores(x, options), values(x), kept(x, options), score_form(x, options).unit
    )
    output = output if options.dropout is None else output * options.dropout.factor
    # Such rows are 0 already. This keeps a NaN in their cotangents from the gradients.
    has_keys = statistics.has_keys
    statistics = statistics._replace(row_sum=jnp.where(has_keys, statistics.row_sum, 0))
    return jnp.where(per_token(has_keys), output, 0), statistics


def with_sinks(
    output: jax.Array, statistics: Statistics, operands: Operands, options: Options
) -> tuple[jax.Array, jax.Array]:
    """The results of `attention`, from those of `over_keys`."""
    unit, sinks = score_form(operands, options).unit, sinks_of(operands)
    if sinks is not None:
        keys_share = per_token(jax.nn.sigmoid(-statistics.sink_log_odds(unit, sinks)))
        output = jnp.where(per_token(statistics.has_keys), output * keys_share, 0)
    return output.astype(operands.query.dtype), statistics.residual(unit, sinks)


def for_each_example(operands: Operands) -> Operands:
    """Every array has an entry for each example, or one for all."""
    return jax.tree.map(lambda x: per_example(x, operands.query.shape[0], keep_shared=True), operands)


def sinks_of(operands: Operands) -> jax.Array | None:
    """Broadcastable to [B, N, T]."""
    if operands.sinks is None:
        return None
    return per_example(operands.sinks, operands.query.shape[0], keep_shared=True)[:, :, None]


def per_token(per_query: jax.Array) -> jax.Array:
    """[B, N, T] as [B, T, N, 1]."""
    return per_query.transpose(0, 2, 1)[..., None]


def scores(x: Operands, options: Options) -> jax.Array:
    """[B, N, T, S]: the logits over their `ScoreForm.unit`, and `-inf` where a key is hidden."""
    (B, T, N, H), (_, S, K, _) = x.query.shape, x.key.shape
    wide = jnp.promote_types(x.query.dtype, jnp.float32)
    query = zero_past(x.query, x.query_lengths).reshape(B, T, K, N // K, H)
    key = jnp.broadcast_to(zero_past(x.key, x.key_lengths), (B, S, K, H))
    products = jnp.einsum("btkgh,bskh->bkgts", query, key, preferred_element_type=wide).reshape(B, N, T, S)
    visible = visibility(x, options)
    modify = (
        functools.partial(modified, options.score_mod, x.score_operands, visible)
        if options.score_mod
        else None
    )
    mod = None if modify is None else Modify(modify)
    steps = score_steps(options, None if x.scale is None else x.scale[:, None, None, None], x.bias, mod)
    return jnp.where(visible, Scores(steps, products).array, -jnp.inf)


def modified(mod: Mod, operands: Sequence[jax.Array], visible: jax.Array, logits: jax.Array) -> jax.Array:
    """Where a key is hidden, the function may be NaN or have no derivative. Nothing flows through there."""
    arguments = logits.astype(jnp.float32), *operands
    counts = visible & (mod(*lax.stop_gradient(arguments)) != -jnp.inf)
    guarded = (
        jnp.where(counts, y, lax.stop_gradient(y)) if jnp.issubdtype(y.dtype, jnp.floating) else y
        for y in arguments
    )
    return jnp.where(counts, mod(*guarded), -jnp.inf).astype(logits.dtype)


def kept(x: Operands, options: Options) -> jax.Array | None:
    """Which weights dropout keeps, if there is any."""
    return None if options.dropout is None else options.dropout.keeps(*x.dropout_words)


def dropped(weights: jax.Array, kept: jax.Array | None) -> jax.Array:
    return weights if kept is None else jnp.where(kept, weights, 0)


def values(x: Operands) -> jax.Array:
    return jnp.broadcast_to(zero_past(x.value, x.key_lengths), (x.query.shape[0], *x.value.shape[1:]))


def exponentials(scores: jax.Array, row_max: jax.Array, unit: float) -> jax.Array:
    """`exp((scores - row_max) * unit)`, and exactly 1 at the maximum.

    XLA may fuse the product that made a score into this subtraction. The product's rounding error then remains,
    and that of a large score would overflow the exponential.
    """
    gaps = scores - row_max[..., None]
    return jnp.exp((gaps - lax.stop_gradient(jnp.where(scores == row_max[..., None], gaps, 0))) * unit)


def weighted_sum(weights: jax.Array, value: jax.Array) -> jax.Array:
    """[B, T, N, Hv], in at least float32, from weights [B, N, T, S]."""
    (B, N, T, S), (_, _, K, value_dim) = weights.shape, value.shape
    wide = jnp.promote_types(value.dtype, jnp.float32)
    grouped = weights.reshape(B, K, N // K, T, S)
    output = jnp.einsum("bkgts,bskh->btkgh", grouped, value, preferred_element_type=wide)
    return output.reshape(B, T, N, value_dim)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _softmax_average(
    scores: jax.Array, value: jax.Array, kept: jax.Array | None, unit: float
) -> tuple[jax.Array, Statistics]:
    row_max = scores.max(axis=-1, initial=lowest_max(scores.dtype))
    weights = exponentials(scores, row_max, unit)
    statistics = Statistics(row_max, weights.sum(axis=-1))
    divisor = jnp.where(statistics.has_keys, statistics.row_sum, 1)
    return weighted_sum(dropped(weights, kept).astype(value.dtype), value) / per_token(divisor), statistics


@_softmax_average.defjvp
@standard_promotion()
def _softmax_average_jvp(
    unit: float, primals: tuple[jax.Array, jax.Array, jax.Array | None], tangents: tuple[jax.Array, ...]
) -> tuple[tuple[jax.Array, Statistics], tuple[jax.Array, Statistics]]:
    """JAX's own rule would round the weights' cotangent and not the sum's, and the two would no longer cancel."""
    (scores, value, kept), (d_scores, d_value, _) = primals, tangents
    output, statistics = _softmax_average(scores, value, kept, unit)
    divisor = jnp.where(statistics.has_keys, statistics.row_sum, 1)
    probabilities = exponentials(scores, statistics.row_max, unit) / divisor[..., None]
    d_logits = d_scores * unit
    d_log_sum = (probabilities * d_logits).sum(axis=-1)
    probabilities = dropped(probabilities, kept)
    d_output = weighted_sum(probabilities * (d_logits - d_log_sum[..., None]), value)
    d_output += weighted_sum(probabilities.astype(value.dtype), d_value)
    d_statistics = Statistics(jnp.zeros_like(statistics.row_max), statistics.row_sum * d_log_sum)
    return (output, statistics), (d_output, d_statistics)


def zero_past(tokens: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """A weight of zero does not cancel a NaN, so padding is cleared as well as masked."""
    if lengths is None:
        return tokens
    return jnp.where((jnp.arange(tokens.shape[1]) < lengths[:, None])[:, :, None, None], tokens, 0)


def visibility(x: Operands, options: Options) -> jax.Array:
    """Which query sees which key, broadcastable to [B, N, T, S]."""
    query, key = jnp.arange(x.query.shape[1])[:, None], jnp.arange(x.key.shape[1])[None, :]
    low, high = (jnp.reshape(jnp.asarray(end), (-1, 1, 1, 1)) for end in x.band_ends(options))
    visible = (key - query >= low) & (key - query <= high)
    if x.query_lengths is not None:
        visible = visible & (query < x.query_lengths[:, None, None, None])
    if x.key_lengths is not None:
        visible = visible & (key < x.key_lengths[:, None, None, None])
    if x.query_segments is not None and x.key_segments is not None:
        visible = visible & (x.query_segments[:, None, :, None] == x.key_segments[:, None, None, :])
    if x.mask is not None:
        visible = visible & (x.mask)
    if options.mask_mod is not None:
        visible = visible & options.mask_mod(*x.mask_operands)
    if x.blocks is not None:
        visible = visible & x.blocks[:, :, query // MASK_BLOCK, key // MASK_BLOCK]
    return visible
