"""The backward pass in `jnp`: the definition of what its kernels return, and the small gradients made from that.

With P the probabilities, dP = dO Vᵀ and `delta = rowsum(O * dO) - d_residual`, the logits' gradient is
dS = P * (dP - delta).
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_cluster._ops.attention import reference
from jax_cluster._ops.attention.operands import Operands, Options
from jax_cluster._ops.attention.score_steps import score_form
from jax_cluster._ops.attention.statistics import Statistics
from jax_cluster._runtime.types import PyTree

SCALE_SUMS = 3  # For each query. See `KeySums`.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Wanted:
    """The gradients that cost time, and so are made only on demand."""

    bias: bool = False
    scale: bool = False
    by_keys: tuple[
        int, ...
    ] = ()  # The score operands whose gradients are sums over queries, like the bias's.
    by_rows: tuple[int, ...] = ()  # Those that are the same for all keys. Theirs are made like the scale's.


class BackwardOperands(NamedTuple):
    """The output and statistics may be those of attention over more keys than `primal` has."""

    primal: Operands
    output: jax.Array
    statistics: Statistics
    d_output: jax.Array
    d_residual: jax.Array | None


class KeySums(NamedTuple):
    """The part of the backward pass that needs the keys. All but `delta` add up over disjoint sets of keys."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    bias: jax.Array | None
    # [B, N, 3, T]: with G the logits' derivative by the scale, each row's sums of dS * G, P * G and dS. Three
    # more follow for each operand in `Wanted.by_rows`.
    scale_sums: jax.Array | None
    delta: jax.Array  # [B, N, T]; 0 where a query sees no key.
    score_operands: tuple[jax.Array, ...] = ()  # Those in `Wanted.by_keys`.


class RowOperands(NamedTuple):
    statistics: Statistics
    delta: jax.Array
    d_residual: jax.Array | None
    scale_sums: jax.Array | None
    sinks: jax.Array | None
    bias: jax.Array | None  # If it is the same for all keys, and its gradient is wanted.
    score_operands: tuple[jax.Array, ...]  # Those in `Wanted.by_rows`.


class RowGradients(NamedTuple):
    scale: jax.Array | None
    sinks: jax.Array | None
    bias: jax.Array | None
    score_operands: tuple[jax.Array, ...]


def delta(x: BackwardOperands) -> jax.Array:
    dots = jnp.sum(x.output.astype(jnp.float32) * x.d_output.astype(jnp.float32), axis=-1).transpose(0, 2, 1)
    return jnp.where(x.statistics.has_keys, dots if x.d_residual is None else dots - x.d_residual, 0)


def key_sums(x: BackwardOperands, options: Options, wanted: Wanted) -> KeySums:
    primal, unit = x.primal, score_form(x.primal, options).unit
    d_output = jnp.where(reference.per_token(x.statistics.has_keys), x.d_output, 0).astype(jnp.float32)

    def scores_of(operands: dict[int, jax.Array], **changes: PyTree) -> jax.Array:
        changes["score_operands"] = tuple(operands.get(i, y) for i, y in enumerate(primal.score_operands))
        return reference.scores(reference.for_each_example(primal._replace(**changes)), options)

    def weigh(probabilities: jax.Array, value: jax.Array) -> jax.Array:
        values = reference.values(reference.for_each_example(primal._replace(value=value)))
        kept = reference.kept(reference.for_each_example(primal), options)
        output = reference.weighted_sum(reference.dropped(probabilities, kept), values)
        return output if options.dropout is None else output * options.dropout.factor

    inputs = {"query": primal.query, "key": primal.key, "bias": primal.bias}
    by_keys = {i: primal.score_operands[i] for i in wanted.by_keys}
    scores, pull_back_scores = jax.vjp(lambda inputs, own: scores_of(own, **inputs), inputs, by_keys)
    probabilities = reference.exponentials(scores, x.statistics.row_max, unit)
    probabilities *= x.statistics.normaliser(unit, reference.sinks_of(primal))[..., None]
    d_probabilities, d_value = jax.vjp(weigh, probabilities, primal.value)[1](d_output)
    d_logits = probabilities * (d_probabilities - delta(x)[..., None])
    d, d_by_keys = pull_back_scores(d_logits * unit)
    slope = lambda function, at: jax.jvp(function, (at,), (jnp.ones_like(at),))[1] * unit
    slopes = [slope(lambda y: scores_of({}, scale=y), primal.scale)] if wanted.scale else []
    slopes += [slope(lambda y: scores_of({i: y}), primal.score_operands[i]) for i in wanted.by_rows]
    sums = [term.sum(axis=-1) for y in slopes for term in (d_logits * y, probabilities * y, d_logits)]
    return KeySums(
        d["query"],
        d["key"],
        d_value,
        d["bias"] if wanted.bias else None,
        jnp.stack(sums, axis=2) if sums else None,
        delta(x),
        tuple(d_by_keys.values()),
    )


def row_gradients(x: RowOperands, unit: float) -> RowGradients:
    """From sums over all of the keys."""
    has_keys, d_residual = x.statistics.has_keys, 0.0 if x.d_residual is None else x.d_residual
    d_logits_sum, d_scale, d_sinks, d_bias = jnp.where(has_keys, d_residual, 0), None, None, None
    if x.sinks is not None:
        probability = jax.nn.sigmoid(x.statistics.sink_log_odds(unit, x.sinks[:, :, None]))
        d_sink = jnp.where(probability == 0, 0, probability * jnp.where(has_keys, -x.delta, d_residual))
        d_logits_sum -= jnp.where(has_keys, d_sink, 0)
        d_sinks = d_sink.sum(axis=(0, 2))[None]
    by_row = []
    for first in range(0, 0 if x.scale_sums is None else x.scale_sums.shape[2], SCALE_SUMS):
        assert x.scale_sums is not None
        # `delta` comes from the rounded output, and its error is common to a row, so it would not average out
        # here. It shows as the difference between what a row of dS must add up to and what it did.
        uncorrected, mean, found_sum = jnp.unstack(x.scale_sums[:, :, first : first + SCALE_SUMS], axis=2)
        by_row.append(jnp.where(has_keys, uncorrected + (d_logits_sum - found_sum) * mean, 0))
    if len(by_row) > len(x.score_operands):
        d_scale = by_row.pop(0).sum()[None]
    if x.bias is not None:
        d_bias = _summed_like(d_logits_sum, x.bias)
    return RowGradients(d_scale, d_sinks, d_bias, tuple(map(_summed_like, by_row, x.score_operands)))


def _summed_like(by_row: jax.Array, like: jax.Array) -> jax.Array:
    shared = tuple(axis for axis in range(3) if like.shape[axis] == 1)
    return by_row.sum(axis=shared, keepdims=True)[..., None].astype(like.dtype)
