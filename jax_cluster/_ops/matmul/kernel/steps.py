"""The epilogue steps: what happens to a product's float32 sums on their way to the results.

A step maps a list of arrays to a list of arrays, elementwise. The first step gets the sums, one for each branch,
and the last gives the results, which are then rounded. `reference.epilogue` says the same in plain JAX.
"""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import jax

from jax_cluster._ops.matmul.elementwise import Elementwise, cotangents
from jax_cluster._ops.matmul.operands import Operands, Options

# From the name of a field of `Operands` to its float32 values at the same places as the step's arrays. How they
# are loaded follows from the operand's `AXES`.
Read = Callable[[str], jax.Array]


class EpilogueStep(Protocol):
    def __call__(self, values: list[jax.Array], read: Read) -> list[jax.Array]: ...


def epilogue_steps(operands: Operands, options: Options) -> list[EpilogueStep]:
    given, steps = operands._asdict(), list[EpilogueStep]()
    branches = {"scale_a": None, "scale_b": None if operands.scale_b2 is None else 0, "scale_b2": 1}
    steps += [Scale(name, only=branch) for name, branch in branches.items() if given[name] is not None]
    steps += [Add(name, to=i) for i, name in enumerate(("bias", "bias2")) if given[name] is not None]
    if operands.gate is not None:
        assert options.activation and options.activation.name
        steps.append(PullBack(cotangents(options.activation.name)))
    elif options.activation is not None:
        steps.append(Activate(options.activation, keeps_arguments=options.preactivation_dtype is not None))
    if operands.residual is not None:
        steps.append(Add("residual"))
    return steps


@dataclasses.dataclass(frozen=True)
class Scale:
    operand: str
    only: int | None = None  # Which of the values, if not all.

    def __call__(self, values: list[jax.Array], read: Read) -> list[jax.Array]:
        return [x * read(self.operand) if self.only in (None, i) else x for i, x in enumerate(values)]


@dataclasses.dataclass(frozen=True)
class Add:
    operand: str
    to: int = 0  # Which of the values.

    def __call__(self, values: list[jax.Array], read: Read) -> list[jax.Array]:
        return [x + read(self.operand) if i == self.to else x for i, x in enumerate(values)]


@dataclasses.dataclass(frozen=True)
class Activate:
    """Joins the branches into one value. For a gated product `function` takes the gate and the other branch."""

    function: Elementwise
    keeps_arguments: bool  # As further results, for the backward pass.

    def __call__(self, values: list[jax.Array], read: Read) -> list[jax.Array]:
        return [self.function.in_kernel(*values), *(values if self.keeps_arguments else ())]


@dataclasses.dataclass(frozen=True)
class PullBack:
    """From the cotangent of a gated activation to those of its two arguments."""

    functions: tuple[Elementwise, ...]

    def __call__(self, values: list[jax.Array], read: Read) -> list[jax.Array]:
        arguments = *values, read("gate"), read("up")
        return [function.in_kernel(*arguments) for function in self.functions]
