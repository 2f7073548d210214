"""What a launch tells the autotuner, and how it picks up a winner."""

import contextvars
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_cluster._runtime import hardware
from jax_cluster._runtime.tuning import store
from jax_cluster._runtime.types import PyTree

# While set, each tunable launch that is lowered calls it with (launch, options, operands).
observer: contextvars.ContextVar[Callable[..., None] | None] = contextvars.ContextVar(
    "observer", default=None
)

Config = Any  # An operation's frozen dataclass of tile sizes and the like.
TunedOptions = Any  # An operation's frozen dataclass of options, with a `config` field.

# What goes into a key, under the word that it has in the cache file. Users have stored these words, so none may
# change. None and False are left out, so that a new option changes no old key.
KeyParts = Mapping[str, jax.Array | np.dtype | str | float | tuple[int, ...] | None]


@dataclasses.dataclass(frozen=True)
class Tunable[Operands, Options]:
    """The launch's options have a `config` field, and its kernel raises `ValueError` if that does not fit."""

    operation: str
    config_type: type
    candidates: Callable[[Operands, Options], Sequence[Config]]
    # The call's key, and then any under which earlier releases stored it.
    keys: Callable[[Operands, Options], Sequence[KeyParts]]
    # The part of the results on which all configs must agree.
    comparable: Callable[[PyTree], PyTree] = lambda results: results
    # Whether a call that ran is worth timing, from its operands with None for each floating-point array.
    has_work: Callable[[Operands], bool] = lambda known: True

    def describe(self, operands: Operands, options: Options) -> str:
        """The call's key in the cache file."""
        return self._spelled(self.keys(operands, options)[0])

    def with_winner[Results](
        self, kernel: Callable[[Operands, TunedOptions], Results], operands: Operands, options: TunedOptions
    ) -> Results:
        """The kernel's results with the remembered config, if the call gives none and that one fits."""
        if options.config is not None:
            return kernel(operands, options)
        call, *former = map(self._spelled, self.keys(operands, options))
        if (fields := store.winner(call, *former)) is not None:
            try:
                return kernel(operands, dataclasses.replace(options, config=self.config_type(**fields)))
            except (TypeError, ValueError) as error:
                store.complain(
                    f"jax_cluster ignores the autotuned config of {call} in {store.path()}: {error}"
                )
        return kernel(operands, options)

    def _spelled(self, parts: KeyParts) -> str:
        words = [
            f"{word}={value.dtype}{list(value.shape)}" if isinstance(value, jax.Array) else f"{word}={value}"
            for word, value in parts.items()
            if value is not None and value is not False
        ]
        return f"{hardware.target_device().name}: {self.operation}({', '.join(sorted(words))})"
