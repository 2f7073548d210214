"""A chunk's softmax, over the whole vocabulary: its statistics, and what its gradient is made from."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_cluster._ops.loss import logits, reference
from jax_cluster._ops.loss.launch import LOGITS
from jax_cluster._ops.loss.logits import Keeps, Statistics
from jax_cluster._ops.loss.operands import Options
from jax_cluster._runtime.launch import Devices

_SAMPLED_COLUMNS = 256
_FURTHEST_SHIFT = 50.0  # e to this power, times the largest vocabulary, is far within bfloat16's range.


@dataclasses.dataclass(frozen=True)
class Head:
    """This device's part of the last layer."""

    w: jax.Array  # Its `columns` may be followed by zeros.
    bias: jax.Array | None
    columns: int
    options: Options
    devices: Devices  # Those that have the other parts.

    @property
    def axis(self) -> int:
        """That of the vocabulary in `w`."""
        return 0 if self.options.transpose_w else 1

    def launch(
        self,
        x: jax.Array,
        labels: jax.Array,
        keeps: Keeps,
        *,
        start: int | jax.Array = 0,
        shift: jax.Array | None = None,
        kept_before: jax.Array | None = None,
    ) -> logits.Results:
        """On the columns from `start` on. Labels count from this part's first column."""
        labels = jnp.where((start <= labels) & (labels < self.columns), labels, -1)
        span = jnp.stack([jnp.int32(start), jnp.int32(self.columns)])
        options = logits.Options(
            transpose_w=self.options.transpose_w,
            soft_cap=self.options.soft_cap,
            sums_logits=bool(self.options.label_smoothing),
            keeps=keeps,
        )
        return LOGITS(logits.Operands(x, self.w, self.bias, labels, span, shift, kept_before), options)

    def part(self, first: int | jax.Array, columns: int) -> "Head":
        bias = None if self.bias is None else lax.dynamic_slice_in_dim(self.bias, first, columns)
        w = lax.dynamic_slice_in_dim(self.w, first, columns, self.axis)
        return dataclasses.replace(self, w=w, bias=bias, columns=columns)


class Softmax(NamedTuple):
    statistics: Statistics  # Over all devices, with the `row_max` as their shift.
    kept: jax.Array
    shift: jax.Array | None = None  # That of kept exponentials.


def over_devices(own: Statistics, devices: Devices) -> Statistics:
    row_max = devices.max(own.row_max)
    return Statistics(row_max, *devices.sum((own.row_sum * logits.exp(own.row_max - row_max), *own[2:])))


def with_logits(head: Head, x: jax.Array, labels: jax.Array) -> Softmax:
    statistics, kept = head.launch(x, labels, Keeps.LOGITS)
    assert kept is not None
    return Softmax(over_devices(statistics, head.devices), kept)


def with_exponentials(
    head: Head,
    x: jax.Array,
    labels: jax.Array,
    earlier: Softmax | None = None,
    is_known: bool | jax.Array = False,
) -> Softmax:
    """These are the softmax but for a factor a token, so no pass over them has to follow.

    bfloat16 has float32's range, so the shift need only be near the maximum, and a few columns give one. Where that
    guess is too far off, a second launch repeats the chunk. Otherwise that launch has nothing to do.

    An `earlier` softmax lends its buffer. Where `is_known`, it is this chunk's own, and neither launch does anything.
    """
    options, devices = head.options, head.devices
    sample = head.part(0, min(head.columns, _SAMPLED_COLUMNS))
    guess = reference.logits(x, sample.w, sample.bias, options.transpose_w, options.soft_cap).max(1)
    shift = devices.max(jnp.maximum(guess, logits.LOWEST))
    kept: jax.Array | None = (
        earlier.kept if earlier else lax.empty((head.w.shape[head.axis], len(x)), jnp.bfloat16)
    )
    start = jnp.where(is_known, head.columns, 0)
    first, kept = head.launch(x, labels, Keeps.EXPONENTIALS, start=start, shift=shift, kept_before=kept)

    row_max = devices.max(first.row_max)
    is_far = jnp.abs(row_max - shift) > _FURTHEST_SHIFT
    shift, repeats = jnp.where(is_far, row_max, shift), is_far.any() & jnp.logical_not(is_known)
    start = jnp.where(repeats, 0, head.columns)
    second, kept = head.launch(x, labels, Keeps.EXPONENTIALS, start=start, shift=shift, kept_before=kept)

    row_sum, label_logit = devices.sum((jnp.where(repeats, second.row_sum, first.row_sum), first.label_logit))
    assert kept is not None
    statistics = Statistics(row_max, row_sum / logits.exp(row_max - shift), label_logit)
    if earlier:
        choose = functools.partial(jnp.where, is_known)
        statistics, shift = jax.tree.map(choose, (earlier.statistics, earlier.shift), (statistics, shift))
    return Softmax(statistics, kept, shift)
