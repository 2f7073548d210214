"""Which back end runs a call, and why. The one place that warns."""

import contextlib
import contextvars
import dataclasses
import itertools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import jax

from jax_cluster._runtime import extension, hardware, jax_internals, pallas

Implementation = Literal["kernel", "xla"] | None
AttentionImplementation = Implementation | Literal["cudnn"]

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_JAX = os.path.dirname(jax.__file__) + os.sep
XLA_ASKED_FOR = 'implementation="xla" was asked for'
# Pallas has no stable interface yet, so each minor release is admitted once the tests pass on it.
_OLDEST_JAX, _NEWEST_JAX = (0, 11, 2), (0, 12)


class FallbackWarning(UserWarning):
    """A call on a GPU runs on cuDNN or plain XLA instead of a kernel. The message names the cause."""


Obstacle = Callable[[], str | None]  # Gives a cause, or None where there is none.


@dataclasses.dataclass(frozen=True)
class Backend:
    """One way to run an operation. An operation lists its own, the fastest first and `XLA` last."""

    name: str  # The `implementation` that asks for it.
    title: str  # In messages.
    device_obstacle: Obstacle = lambda: None
    software_obstacle: Obstacle = lambda: None
    call_obstacle: Obstacle = lambda: None

    def unless(self, call_obstacle: Obstacle) -> "Backend":
        """This back end for one call. `call_obstacle` is asked only where the software is fit."""
        return dataclasses.replace(self, call_obstacle=call_obstacle)

    def unavailable(self) -> str | None:
        """Why it cannot run the call on the default device."""
        return self.device_obstacle() or self.software_obstacle() or self.call_obstacle()


@dataclasses.dataclass(frozen=True)
class Decision:
    operation: str
    backend: str
    cause: str | None  # Why the kernel does not run the call; None if it does.


# The lambdas look the functions up on each call, so that tests can stand in for a machine.
PALLAS = Backend(
    "kernel", "the kernel", lambda: _machine_obstacle(), lambda: _jax_obstacle() or pallas.obstacle()
)
CUDA = dataclasses.replace(PALLAS, software_obstacle=lambda: _jax_obstacle() or extension.obstacle())
CUDNN = Backend("cudnn", "cuDNN", lambda: _ampere_obstacle(), lambda: _jax_obstacle() or _cudnn_obstacle())
XLA = Backend("xla", "XLA")

_warned: set[str] = set()
_decisions: contextvars.ContextVar[list[Decision] | None] = contextvars.ContextVar("decisions", default=None)


def choose(operation: str, implementation: str | None, backends: Sequence[Backend]) -> str:
    """The name of the back end that runs this call: the one asked for, or with None the first that can."""
    if implementation is None:
        chosen, cause = _first_that_can(operation, backends)
    else:
        chosen = _asked_for(operation, implementation, backends)
        cause = None if chosen is backends[0] else f'implementation="{implementation}" was asked for'
    if (decisions := _decisions.get()) is not None:
        decisions.append(Decision(operation, chosen.name, cause))
    return chosen.name


def _first_that_can(operation: str, backends: Sequence[Backend]) -> tuple[Backend, str | None]:
    causes = list(itertools.takewhile(bool, (backend.unavailable() for backend in backends)))
    chosen = backends[len(causes)]
    if hardware.device_info().compute_capability:
        for cause in causes:
            concerns_all = chosen is XLA and cause in (_machine_obstacle(), _jax_obstacle())
            warn_once(
                f"jax_cluster{'' if concerns_all else '.' + operation} runs on {chosen.title}: {cause}."
            )
    return chosen, next(iter(causes), None)


def _asked_for(operation: str, implementation: str, backends: Sequence[Backend]) -> Backend:
    chosen = next((backend for backend in backends if backend.name == implementation), None)
    if chosen is None:
        *others, last = (f'"{backend.name}"' for backend in backends)
        raise ValueError(
            f"implementation must be None, {', '.join(others)} or {last}; got {implementation!r}"
        )
    # With no GPU at all the call may yet be compiled for one, so `guard` objects only when it is lowered.
    has_gpu = hardware.device_info().compute_capability is not None
    if cause := chosen.unavailable() if has_gpu else chosen.software_obstacle() or chosen.call_obstacle():
        raise ValueError(
            f'{operation} cannot run with implementation="{implementation}": {cause}. '
            "With implementation=None such a call falls back."
        )
    return chosen


def warn_of_unfit_software(operation: str, kernel: Backend) -> None:
    """For an operation that otherwise chooses in silence: this cause is one that the user can mend."""
    if not kernel.device_obstacle() and kernel.software_obstacle():
        _first_that_can(operation, [kernel, XLA])


def refuse_after_vmap(operation: str, obstacle: str | None) -> None:
    """`vmap` enlarges a launch after `choose` has seen one example, when it is too late to fall back."""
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
    device = hardware.device_info()
    if "wgmma" not in device.features:
        return f"the device ({device.name}) is not a Hopper GPU"
    return None


def _jax_obstacle() -> str | None:
    return _version_obstacle() or jax_internals.obstacle()


def _ampere_obstacle() -> str | None:
    device = hardware.device_info()
    if "bfloat16" not in device.features:
        return f"cuDNN's attention needs an Ampere or later GPU, which the device ({device.name}) is not"
    return None


def _cudnn_obstacle() -> str | None:
    if (version := jax_internals.cudnn_version()) is None:
        return "cuDNN is not installed"
    too_old = hardware.device_info().compute_capability == (10, 3) and version < (9, 11)
    if too_old or version in ((9, 10, 0), (9, 10, 1)):  # NVIDIA withdrew attention from these two.
        return f"cuDNN {'.'.join(map(str, version))} has no attention for this device; upgrade it"
    return None


def _version_obstacle() -> str | None:
    if jax.__version_info__ >= _OLDEST_JAX and jax.__version_info__[:2] <= _NEWEST_JAX:
        return None
    oldest, newest = (".".join(map(str, version)) for version in (_OLDEST_JAX, _NEWEST_JAX))
    return f"the kernels support jax {oldest} to {newest}.x, and this is {jax.__version__}"


def warn_once(message: str, category: type[Warning] = FallbackWarning) -> None:
    if message not in _warned:
        warnings.warn(message, category, skip_file_prefixes=(_PACKAGE, _JAX), stacklevel=2)
        _warned.add(message)  # After the warning, so that one turned into an error is raised every time.
