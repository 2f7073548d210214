"""The loss on one device, a chunk of tokens at a time. Given cotangents, it makes the gradients in the same sweep."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_cluster._ops.loss import backward, forward, logits, reference
from jax_cluster._ops.loss.forward import Head, Softmax
from jax_cluster._ops.loss.logits import Keeps, Statistics
from jax_cluster._ops.loss.operands import (
    FirstChunk,
    Operands,
    Options,
    Parameters,
    Results,
    Tokens,
    chunk_length,
)
from jax_cluster._runtime.arguments import cdiv
from jax_cluster._runtime.launch import ONE_DEVICE, Devices
from jax_cluster._runtime.promotion import standard_promotion
from jax_cluster._runtime.transforms.sharding import varying_alike
from jax_cluster._runtime.types import PyTree

_TMA_UNIT = 8  # TMA steps only over rows that are a multiple of so many 16-bit numbers.
_TILED_UNIT = 64  # And it tiles a transposed operand only if its rows are a multiple of this.
_LONGER_WITHOUT_GRADIENTS = 4  # Times. Such a chunk keeps only a few numbers for each tile.
_PARTS = 8  # In which the loss alone pads a weight that TMA cannot read.


@standard_promotion()
def cross_entropy(x: Operands, options: Options, devices: Devices = ONE_DEVICE) -> Results:
    batch = max(map(len, jax.tree.leaves(x)))

    def example(index: int | jax.Array) -> Results:
        own = jax.tree.map(
            lambda y: lax.dynamic_index_in_dim(y, index // (batch // len(y)), keepdims=False), x
        )
        return _of_example(own, options, devices)

    return jax.tree.map(lambda y: y[None], example(0)) if batch == 1 else lax.map(example, jnp.arange(batch))


def _of_example(x: Operands, options: Options, devices: Devices) -> Results:
    (tokens, w, bias), shape = x.parameters, x.labels.shape
    head = Head(w, bias, x.vocabulary_numbers.size, options, devices)
    counts = x.labels >= 0
    # An ignored token's label stays negative, as do those before this device's part.
    labels = jnp.maximum(x.labels, -1) - x.vocabulary_numbers[0]
    inputs = jax.tree.map(lambda y: lax.collapse(y, 0, 2), _Inputs(tokens, labels, counts, x.cotangents))
    gradients = saved = None
    if options.saves:
        losses, saved = _saving_first_chunk(head, inputs)
    elif x.cotangents is None:
        losses = _losses(forward.over_devices(_statistics(head, inputs), devices), options)
    else:
        losses, gradients = _with_gradients(head, inputs, x.first_chunk)
        gradients = gradients._replace(x=None if gradients.x is None else gradients.x.reshape(tokens.shape))
    return Results(Tokens._make(jnp.where(counts, y.reshape(shape), 0) for y in losses), gradients, saved)


def can_save(w: jax.Array, options: Options) -> bool:
    return _keeps_exponentials(w, options) and w.shape[-1] % _TMA_UNIT == 0


def _keeps_exponentials(w: jax.Array, options: Options) -> bool:
    """float16 lacks the range for them, and smoothing would change them all."""
    return w.dtype == jnp.bfloat16 and not options.label_smoothing


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Inputs:
    """What each token has."""

    x: jax.Array
    labels: jax.Array
    counts: jax.Array
    cotangents: Tokens | None

    def chunk(self, start: int | jax.Array, length: int) -> "_Inputs":
        """Tokens that do not count come as zeros."""
        rows = start + jnp.arange(length, dtype=jnp.int32)
        own = jax.tree.map(lambda y: y.at[rows].get(mode="clip"), self)
        counts = own.counts & (rows < len(self.x))
        x, cotangents = jax.tree.map(lambda y: jnp.where(counts, y.T, 0).T, (own.x, own.cotangents))
        return _Inputs(x, own.labels, counts, cotangents)

    def scan[Carry](
        self, head: Head, body: Callable[[Carry, "_Inputs", jax.Array], tuple[Carry, PyTree]], carry: Carry
    ) -> tuple[Carry, PyTree]:
        """Calls `body(carry, chunk, index)`, and joins its results."""
        tokens = len(self.x)
        columns = cdiv(head.options.vocabulary, head.devices.count)
        length = chunk_length(
            tokens, columns if self.cotangents else cdiv(columns, _LONGER_WITHOUT_GRADIENTS)
        )

        def step(carry: Carry, index: jax.Array) -> tuple[Carry, PyTree]:
            return body(carry, self.chunk(index * length, length), index)

        carry, *_ = varying_alike((carry, self, head.w, head.bias))
        carry, results = lax.scan(step, carry, jnp.arange(cdiv(tokens, length), dtype=jnp.int32))
        return carry, jax.tree.map(lambda y: lax.collapse(y, 0, 2)[:tokens], results)


def _losses(statistics: Statistics, options: Options) -> Tokens:
    row_max, row_sum, label_logit, logit_sum = statistics
    return reference.token_losses(row_max, jnp.log(row_sum), label_logit, logit_sum, options)


def _statistics(head: Head, inputs: _Inputs) -> Statistics:
    """Over this device's columns."""

    def of_columns(part: Head, first: int | jax.Array = 0, start: int | jax.Array = 0) -> Statistics:
        def of_chunk(_: None, chunk: _Inputs, index: jax.Array) -> tuple[None, Statistics]:
            return None, part.launch(chunk.x, chunk.labels - first, Keeps.NOTHING, start=start).statistics

        return inputs.scan(part, of_chunk, None)[1]

    width = cdiv(head.columns, _PARTS * _TILED_UNIT) * _TILED_UNIT
    if head.options.transpose_w or head.columns % _TMA_UNIT == 0 or head.columns <= width:
        return of_columns(head)

    def of_part(start: jax.Array) -> Statistics:
        first = jnp.minimum(start, head.columns - width)  # The last part overlaps the one before.
        return of_columns(head.part(first, width), first, start - first)

    return logits.merged(lax.map(of_part, jnp.arange(0, head.columns, width, jnp.int32)), is_shifted=False)


def _saving_first_chunk(head: Head, inputs: _Inputs) -> tuple[Tokens, FirstChunk]:
    """The backward pass needs room for one chunk's exponentials anyway. Filling it now saves that chunk's product."""
    tokens = len(inputs.x)
    length = chunk_length(tokens, head.columns)
    first = inputs.chunk(0, length)
    own, exponentials, shift = forward.with_exponentials(head, first.x, first.labels)
    parts = [own]
    if length < tokens:
        parts.append(_statistics(head, jax.tree.map(lambda y: y[length:], inputs)))
    statistics = jax.tree.map(lambda *y: jnp.concatenate(y)[:tokens], *parts)
    assert shift is not None
    return _losses(statistics, head.options), FirstChunk(exponentials, shift, *own[:3])


def _with_gradients(head: Head, inputs: _Inputs, saved: FirstChunk | None) -> tuple[Tokens, Parameters]:
    options, (depth, columns) = head.options, (inputs.x.shape[1], head.columns)
    head = _readable(head)
    Totals = tuple[jax.Array | None, jax.Array | None, Softmax | None]

    def of_chunk(totals: Totals, chunk: _Inputs, index: jax.Array) -> tuple[Totals, PyTree]:
        (d_w, d_bias, earlier), d_x = totals, None
        assert chunk.cotangents
        x = jnp.pad(chunk.x, ((0, 0), (0, head.w.shape[1 - head.axis] - depth)))
        if _keeps_exponentials(head.w, options):
            is_known = (index == 0) if earlier else False
            softmax = forward.with_exponentials(head, x, chunk.labels, earlier, is_known)
            make_gradient = backward.from_exponentials
        else:
            softmax, make_gradient = forward.with_logits(head, x, chunk.labels), backward.from_logits
        losses = _losses(softmax.statistics, options)
        coefficients = backward.Coefficients.of(chunk.cotangents, losses.lse, options)
        d_logits = make_gradient(head, softmax, chunk.labels, coefficients)
        if options.d_x_dtype is not None and "x" in options.wanted:
            d_x = backward.of_x(head, d_logits, options.d_x_dtype)[:, :depth]
        if d_w is not None:
            d_w = backward.add_of_w(head, d_logits, x, d_w, adds=index > 0)
        if d_bias is not None:
            d_bias += d_logits.of_bias[:columns]
        return (d_w, d_bias, earlier and earlier._replace(kept=d_logits.matrix)), (losses, d_x)

    totals = (
        lax.empty(head.w.shape, jnp.float32) if "w" in options.wanted else None,
        jnp.zeros(columns, jnp.float32) if "bias" in options.wanted else None,
        saved and Softmax(Statistics(*saved[2:]), saved.exponentials, saved.shift),
    )
    (d_w, d_bias, _), (losses, d_x) = inputs.scan(head, of_chunk, totals)
    if d_w is not None:
        d_w = d_w[:columns, :depth] if options.transpose_w else d_w[:depth, :columns]
    return losses, Parameters(d_x, d_w, d_bias)  # type: ignore[arg-type]


def _readable(head: Head) -> Head:
    """Pads a weight that TMA cannot read, once for all products."""
    length = head.w.shape[1]
    if length % _TMA_UNIT == 0:
        return head
    padding = -length % (_TMA_UNIT if head.options.transpose_w else _TILED_UNIT)
    bias = head.bias if head.bias is None or head.options.transpose_w else jnp.pad(head.bias, (0, padding))
    return dataclasses.replace(head, w=jnp.pad(head.w, ((0, 0), (0, padding))), bias=bias)
