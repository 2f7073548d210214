"""The steps from a query's product with a key to its logit, each with its derivative beside it.

They are elementwise, and run on whole arrays in the definition and on tiles in the kernels. Masks come after them.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_cluster._ops.attention.operands import Operands, Options

Scalar = float | jax.Array


class Logits(NamedTuple):
    """`array * factor`. The product is put off, since it can often be merged with a later one."""

    array: jax.Array
    factor: Scalar = 1.0
    bound: float = math.inf  # Of `abs(array)`.

    def value(self) -> jax.Array:
        return self.array if isinstance(self.factor, float) and self.factor == 1 else self.array * self.factor


class ScoreStep(abc.ABC):
    @abc.abstractmethod
    def forward(self, logits: Logits) -> Logits: ...

    @abc.abstractmethod
    def derivative(self, before: Logits, after: Logits) -> jax.Array | None:
        """Of `after.value()` by `before.value()`, for the kernels. None stands for 1."""


@dataclasses.dataclass(frozen=True)
class Scale(ScoreStep):
    scale: Scalar

    def forward(self, logits: Logits) -> Logits:
        return Logits(logits.array, self.scale)

    def derivative(self, before: Logits, after: Logits) -> None:
        """The kernels multiply dQ and dK by the scale once, after their sums. So this step comes first."""


@dataclasses.dataclass(frozen=True)
class SoftCap(ScoreStep):
    cap: float

    def forward(self, logits: Logits) -> Logits:
        return Logits(jnp.tanh(logits.array * (logits.factor * (1 / self.cap))), self.cap, bound=1.0)

    def derivative(self, before: Logits, after: Logits) -> jax.Array:
        return 1 - after.array * after.array


@dataclasses.dataclass(frozen=True)
class Modify(ScoreStep):
    """A `score_mod`. Where a key is hidden, it and its slopes may be anything."""

    function: Callable[[jax.Array], jax.Array]
    # Its derivative by the logit, or with a number by that operand. None stands for 1.
    slope: Callable[[jax.Array, int | None], jax.Array | None] = lambda logits, operand: None
    ends_in_sum: bool = False

    def forward(self, logits: Logits) -> Logits:
        modified = self.function(logits.value())
        return Logits(modified if self.ends_in_sum else modified + 0.0)  # See `Scores` for why it must.

    def derivative(self, before: Logits, after: Logits) -> jax.Array | None:
        return self.slope(before.value(), None)


@dataclasses.dataclass(frozen=True)
class Bias(ScoreStep):
    bias: jax.Array

    def forward(self, logits: Logits) -> Logits:
        return Logits(logits.value() + self.bias.astype(logits.array.dtype))

    def derivative(self, before: Logits, after: Logits) -> None:
        """The kernels take the logits' gradient for the bias's. So this step comes last."""


def optional_steps(options: Options) -> dict[str, ScoreStep]:
    """The steps between the scale and the bias, in order, each under the argument that asks for it."""
    steps: dict[str, ScoreStep] = {}
    if options.soft_cap is not None:
        steps["logits_soft_cap"] = SoftCap(options.soft_cap)
    return steps


def score_steps(
    options: Options, traced_scale: jax.Array | None, bias: jax.Array | None, mod: Modify | None = None
) -> list[ScoreStep]:
    """A call's steps, in order. The arrays broadcast against the products."""
    scale = options.scale if traced_scale is None else traced_scale
    assert scale is not None
    steps: list[ScoreStep] = [Scale(scale), *optional_steps(options).values()]
    if mod is not None:
        steps.append(mod)
    if bias is not None:
        steps.append(Bias(bias))
    return steps


class Scores:
    """The steps, applied to some products. A score is a logit over `ScoreForm.unit`."""

    def __init__(self, steps: Sequence[ScoreStep], products: jax.Array) -> None:
        self._steps, self._stages = steps, [Logits(products)]
        for step in steps:
            self._stages.append(step.forward(self._stages[-1]))
        self.logits = self._stages[-1]
        # The softmax merges a positive constant into its exponent, but it could not a sign, a zero or a tracer.
        if not (isinstance(self.logits.factor, float) and 1e-10 < self.logits.factor < 1e10):
            # Without the sum, ptxas would fuse the product into the subtraction of the row's maximum, and skip
            # the rounding that the maximum has had.
            self.logits = Logits(self.logits.value() + 0.0)
        self.array = self.logits.array

    def times_derivative(self, x: jax.Array) -> jax.Array:
        """`x` times the logits' derivative by the scaled products: the same object, if that is 1."""
        for step, before, after in zip(self._steps, self._stages, self._stages[1:], strict=False):
            if (derivative := step.derivative(before, after)) is not None:
                x = _unless_zero(x, derivative) if isinstance(step, Modify) else x * derivative
        return x

    def times_slope(self, x: jax.Array, operand: int) -> jax.Array:
        """`x` times the logits' derivative by an operand of the `score_mod`."""
        ((step, before),) = (
            y for y in zip(self._steps, self._stages, strict=False) if isinstance(y[0], Modify)
        )
        assert isinstance(step, Modify)
        slope = step.slope(before.value(), operand)
        return x if slope is None else _unless_zero(x, slope)


def _unless_zero(x: jax.Array, factor: jax.Array) -> jax.Array:
    return jnp.where(x != 0, x * factor, 0.0)


class ScoreForm(NamedTuple):
    """What is known of a call's scores at trace time."""

    unit: float  # The logits over the scores.
    bound: float  # Of their absolute values.
    are_products: bool  # No step has touched them.


def score_form(operands: Operands, options: Options) -> ScoreForm:
    return form_of_steps(options, operands.scale is not None, operands.bias is not None)


@functools.lru_cache
def form_of_steps(options: Options, has_traced_scale: bool, has_bias: bool) -> ScoreForm:
    found = []

    def run(x: jax.Array) -> None:
        mod = Modify(lambda logits: logits) if options.score_mod else None
        steps = score_steps(options, x if has_traced_scale else None, x if has_bias else None, mod)
        logits = Scores(steps, x).logits
        found.append(ScoreForm(float(logits.factor), logits.bound, logits.array is x))

    jax.eval_shape(run, jax.ShapeDtypeStruct((), jnp.float32))
    return found[0]
