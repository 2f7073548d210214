"""Kernel or XLA, and why. The one place that warns."""

import contextlib
import contextvars
import dataclasses
import os
import warnings
from collections.abc import Iterator
from typing import Literal

import jax

from jax_cluster import _hardware

Implementation = Literal["kernel", "xla"] | None

XLA_ASKED_FOR = 'implementation="xla" was asked for'
# Pallas has no stable interface yet, so each minor release is admitted once the tests pass on it.
_OLDEST_JAX, _NEWEST_JAX = (0, 11, 2), (0, 12)


class FallbackWarning(UserWarning):
    """A call on a GPU runs on plain XLA instead of a kernel. The message names the cause."""


@dataclasses.dataclass(frozen=True)
class Decision:
    operation: str
    cause: str | None  # Why XLA runs the call; None if the kernel does.


_warned: set[str] = set()
_decisions: contextvars.ContextVar[list[Decision] | None] = contextvars.ContextVar("decisions", default=None)


def use_kernel(operation: str, implementation: Implementation, obstacle: str | None = None) -> bool:
    """Whether the kernel runs this call. `obstacle` names what in the call it cannot take, if anything."""
    if implementation is None:
        cause = _machine_obstacle() or obstacle
        if cause and _hardware.device_info().compute_capability:
            warn_once(f"jax_cluster{'.' + operation if cause is obstacle else ''} runs on XLA: {cause}.")
    elif implementation == "xla":
        cause = XLA_ASKED_FOR
    elif implementation == "kernel":
        # With no GPU at all the call may yet be compiled for one, so `_guard` objects only when it is lowered.
        has_gpu = _hardware.device_info().compute_capability is not None
        if cause := (_machine_obstacle() if has_gpu else _version_obstacle()) or obstacle:
            raise ValueError(
                f'{operation} cannot run with implementation="kernel": {cause}. '
                "With implementation=None such a call runs on XLA."
            )
    else:
        raise ValueError(f'implementation must be None, "kernel" or "xla"; got {implementation!r}')
    if (decisions := _decisions.get()) is not None:
        decisions.append(Decision(operation, cause))
    return cause is None


def refuse_after_vmap(operation: str, obstacle: str | None) -> None:
    """`vmap` enlarges a launch after `use_kernel` has seen one example, when it is too late to fall back."""
    if obstacle:
        raise ValueError(
            f"under vmap, {operation} is too large for its kernel: {obstacle}. Map fewer at a time."
        )


@contextlib.contextmanager
def recorded_decisions() -> Iterator[list[Decision]]:
    """Collects the decisions of the calls that are traced meanwhile."""
    decisions: list[Decision] = []
    token = _decisions.set(decisions)
    try:
        yield decisions
    finally:
        _decisions.reset(token)


def _machine_obstacle() -> str | None:
    device = _hardware.device_info()
    if "wgmma" not in device.features:
        return f"the device ({device.name}) is not a Hopper GPU"
    return _version_obstacle()


def _version_obstacle() -> str | None:
    if jax.__version_info__ >= _OLDEST_JAX and jax.__version_info__[:2] <= _NEWEST_JAX:
        return None
    oldest, newest = (".".join(map(str, version)) for version in (_OLDEST_JAX, _NEWEST_JAX))
    return f"the kernels support jax {oldest} to {newest}.x, and this is {jax.__version__}"


def warn_once(message: str) -> None:
    if message not in _warned:
        warnings.warn(message, FallbackWarning, skip_file_prefixes=(os.path.dirname(__file__),), stacklevel=2)
        _warned.add(message)  # After the warning, so that one turned into an error is raised every time.
