"""The definition of the loss in plain JAX. It is also the fallback."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jax_cluster._ops.loss.operands import Options, Parameters, Tokens, chunk_length
from jax_cluster._ops.matmul import reference as dense
from jax_cluster._runtime.arguments import cdiv, is_symbolic
from jax_cluster._runtime.promotion import standard_promotion


def logits(
    x: jax.Array, w: jax.Array, bias: jax.Array | None, transpose_w: bool, cap: float | None
) -> jax.Array:
    sums = dense.product(x, w, transpose_b=transpose_w)
    sums = sums if bias is None else sums + bias.astype(sums.dtype)
    return sums if cap is None else cap * jnp.tanh(sums / cap)


def token_losses(
    row_max: jax.Array,
    log_sum: jax.Array,
    label_logit: jax.Array,
    logit_sum: jax.Array | None,
    options: Options,
) -> Tokens:
    """The maximum is taken from the logits first, since beside a large one float32 would lose the log-sum."""
    loss, lse = (row_max - label_logit) + log_sum, row_max + log_sum
    if logit_sum is not None:
        loss += options.label_smoothing * (label_logit - logit_sum / options.vocabulary)
    return Tokens(loss + options.z_loss * lse * lse if options.z_loss else loss, lse)


@standard_promotion()
def definition(parameters: Parameters, labels: jax.Array, options: Options) -> Tokens:
    """Of `[sequence, token]` labels. The backward pass computes each chunk's logits again."""
    x, w, bias = parameters
    sequences, length = labels.shape
    if is_symbolic(*labels.shape, options.vocabulary) or labels.size <= chunk_length(
        labels.size, options.vocabulary
    ):
        return _of_chunk(x, w, bias, labels, options)

    # A chunk takes every n-th token along an axis, and so stays sharded as that axis is.
    count = cdiv(labels.size, chunk_length(labels.size, options.vocabulary))
    counts = cdiv(count, min(count, length)), min(count, length)
    steps = cdiv(sequences, counts[0]), cdiv(length, counts[1])
    padding = (0, steps[0] * counts[0] - sequences), (0, steps[1] * counts[1] - length)

    def chunked(array: jax.Array) -> jax.Array:
        array = jnp.pad(array, [*padding, *[(0, 0)] * (array.ndim - 2)], constant_values=-1)
        array = array.reshape(steps[0], counts[0], steps[1], counts[1], *array.shape[2:])
        return lax.collapse(jnp.moveaxis(array, (1, 3), (0, 1)), 0, 2)

    def joined(chunks: jax.Array) -> jax.Array:
        array = jnp.moveaxis(chunks.reshape(*counts, *steps), (0, 1), (1, 3))
        return array.reshape(steps[0] * counts[0], -1)[:sequences, :length]

    # Widened outside the loop, the weight's gradient adds up in float32.
    wide = jax.tree.map(lambda y: y.astype(dense.accumulator_dtype(y.dtype)), (w, bias))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def of_chunk(chunk: tuple[jax.Array, jax.Array]) -> Tokens:
        return _of_chunk(chunk[0], _with_gradient_of(wide[0], w), wide[1], chunk[1], options)

    return jax.tree.map(joined, lax.map(of_chunk, (chunked(x), chunked(labels))))


@jax.custom_jvp
def _with_gradient_of(wide: jax.Array, narrow: jax.Array) -> jax.Array:
    """`wide.astype(narrow.dtype)`, which is `narrow`, so that `wide` itself need never be made."""
    return narrow


@_with_gradient_of.defjvp
def _(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return _with_gradient_of(*primals), tangents[0].astype(primals[1].dtype)


def _of_chunk(
    x: jax.Array, w: jax.Array, bias: jax.Array | None, labels: jax.Array, options: Options
) -> Tokens:
    counts = labels >= 0
    z = logits(jnp.where(counts[..., None], x, 0), w, bias, options.transpose_w, options.soft_cap)
    row_max = lax.stop_gradient(z.max(-1))
    log_sum = jnp.log(jnp.exp(z - row_max[..., None]).sum(-1))
    # A mask, because a mesh can divide it and its gradient fuses with the softmax's.
    label_logit = z.sum(-1, where=labels[..., None] == jnp.arange(options.vocabulary))
    tokens = token_losses(
        row_max, log_sum, label_logit, z.sum(-1) if options.label_smoothing else None, options
    )
    return Tokens._make(jnp.where(counts, y, 0) for y in tokens)
