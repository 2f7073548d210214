"""Runs a call outside `jit` as one compiled program. Step by step, its checks and reshapes outlast a small kernel."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_cluster._runtime.types import PyTree

_Static = tuple[tuple[str, object, str], ...]  # With each value's `repr`, since 1, 1.0 and True are equal.


def compiled_when_eager[**P, R](*numbers: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`numbers` names the parameters in which Python numbers, and tuples of them, shape the program.

    A call is compiled only if all its other arguments are JAX arrays, flags, names, dtypes or configs. A function
    may close over something that changes, and a number that stands for an array may be another in each call.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        positional = inspect.getfullargspec(function).args

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            given = dict(zip(positional, args, strict=False)) | kwargs
            static = {name: x for name, x in given.items() if _is_constant(x, name in numbers)}
            arrays = {name: x for name, x in given.items() if name not in static}
            if (
                len(given) < len(args) + len(kwargs)
                or not arrays
                or not all(map(_is_concrete, arrays.values()))
            ):
                return function(*args, **kwargs)
            return _compiled(function)(tuple((name, x, repr(x)) for name, x in static.items()), arrays)

        return call

    return decorate


@functools.cache
def _compiled(function: Callable[..., Any]) -> Any:
    def run(static: _Static, arrays: dict[str, PyTree]) -> Any:
        return function(**{name: x for name, x, _ in static}, **arrays)

    run.__name__ = function.__name__
    return jax.jit(run, static_argnums=0, inline=True)


def _is_constant(x: object, takes_numbers: bool) -> bool:
    if takes_numbers and isinstance(x, tuple):
        return all(_is_constant(y, takes_numbers) for y in x)
    if dataclasses.is_dataclass(x) and type(x).__name__.endswith("Config"):
        return type(x).__hash__ is not None
    kinds = (bool, str, type, np.dtype, jax.lax.Precision, *((int, float) if takes_numbers else ()))
    return x is None or isinstance(x, kinds)


def _is_concrete(tree: PyTree) -> bool:
    leaves = jax.tree.leaves(tree)
    return bool(leaves) and all(
        isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) for x in leaves
    )
