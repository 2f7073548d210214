"""`autotune`."""

import concurrent.futures
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from jax_cluster._runtime import timing
from jax_cluster._runtime.launch import Launch
from jax_cluster._runtime.tuning import store, tunable
from jax_cluster._runtime.types import PyTree

_NOISE = 0.02  # A winner must beat the default by more than this share, in a second race.
_CLOCK_NOISE = 0.1  # The same, where there is no trace and the times include the host's.
_LARGEST_DIFFERENCE = 2**-6  # Of the largest element. Configs sum in different orders.
_DEFAULT = "default"


class Tuned(NamedTuple):
    """The outcome for one distinct kernel call."""

    call: str
    config: tunable.Config  # None where the default is the fastest.
    microseconds: float
    default_microseconds: float


class _Observed(NamedTuple):
    launch: Launch
    options: tunable.TunedOptions
    shapes: PyTree
    # The integer and boolean operands' values, on which the amount of work depends.
    known: list[np.ndarray | None]


def autotune(fn: Callable[..., PyTree], *args: PyTree) -> list[Tuned]:
    """Times the candidate configs of the kernel calls in `fn(*args)`, and remembers the winners.

    It runs `fn` once, under `jit` and without donating, to find its products and attention calls that have no
    `config` of their own. It then clears JAX's in-memory caches, so that later calls are compiled with the
    winners. Where no kernel runs, as on a CPU, there is nothing to tune.

    Returns:
      For each distinct call, a named tuple of `call`, `config` (None where the default is the fastest),
      `microseconds` and `default_microseconds`.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function; got {fn!r}")
    for leaf in jax.tree.leaves(args):
        try:
            jax.typeof(leaf)
        except TypeError:
            raise TypeError(
                f"autotune runs fn under jit, so args must be arrays or pytrees of them; got {leaf!r}. "
                "Bind other arguments to fn with functools.partial"
            ) from None
        if isinstance(leaf, jax.core.Tracer):
            raise TypeError(
                "autotune runs and times kernels, so it must be called outside jit, with real arrays"
            )
        if isinstance(leaf, jax.Array) and len(leaf.sharding.device_set) > 1:
            raise ValueError("autotune times one device: give it the function and the arrays of one shard")
    try:
        return [_tune(call, observed) for call, observed in _observe(fn, args).items()]
    finally:
        jax.clear_caches()


def _observe(fn: Callable[..., PyTree], args: tuple[PyTree, ...]) -> dict[str, _Observed]:
    """Callbacks, unlike tracing, report the launches that really run: after `vmap`, with real lengths."""
    calls: dict[str, _Observed] = {}

    def observer(launch: Launch, options: tunable.TunedOptions, operands: PyTree) -> None:
        if launch.tunable is None or options.config is not None:
            return
        call, has_work = launch.tunable.describe(operands, options), launch.tunable.has_work
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
        known = [None if jnp.issubdtype(x.dtype, jnp.floating) else x for x in jax.tree.leaves(operands)]

        def note(known: list[jax.Array | None]) -> None:
            values = jax.tree.map(np.array, known)
            if has_work(jax.tree.unflatten(jax.tree.structure(shapes), values)):
                calls.setdefault(call, _Observed(launch, options, shapes, values))

        jax.debug.callback(note, known)

    jax.clear_caches()
    token = tunable.observer.set(observer)
    try:
        jax.block_until_ready(jax.jit(lambda *args: fn(*args))(*args))
        jax.effects_barrier()
    finally:
        tunable.observer.reset(token)
        jax.clear_caches()
    return calls


def _tune(call: str, observed: _Observed) -> Tuned:
    launch, options = observed.launch, observed.options
    assert launch.tunable
    operands = _sample(observed)
    configs = {_DEFAULT: None} | {
        repr(config): config for config in launch.tunable.candidates(operands, options)
    }
    untuned = dataclasses.replace(launch, tunable=None)

    with (
        tqdm(total=len(configs), desc=call.partition(": ")[2][:80], unit="config", leave=False) as progress,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        compiling = {}
        for name, config in configs.items():
            run = functools.partial(untuned, options=dataclasses.replace(options, config=config))
            compiling[name] = pool.submit(jax.jit(run).lower(operands).compile)
            compiling[name].add_done_callback(lambda _: progress.update())
        programs = {name: future.result() for name, future in compiling.items()}

    comparable = launch.tunable.comparable
    expected = comparable(programs[_DEFAULT](operands))
    for name in [name for name in programs if name != _DEFAULT]:
        if not _agree(comparable(programs[name](operands)), expected):
            warnings.warn(
                f"jax_cluster.autotune drops {name}: its result for {call} is not the default's", stacklevel=4
            )
            del programs[name]

    def race(names: Iterable[str], rounds: int) -> tuple[dict[str, float], bool]:
        contenders = {name: (programs[name], [operands]) for name in names}
        times, why_clock = timing.microseconds_by_trace_or_clock(contenders, rounds)
        if why_clock:
            store.complain(
                "jax_cluster.autotune times by the clock, which tells only large gains, "
                f"because it cannot use the profiler: {why_clock}"
            )
        return times, why_clock is not None

    times, by_clock = race(programs, rounds=3)
    best = min(times, key=times.__getitem__)
    if best != _DEFAULT:  # The least of many noisy times flatters its owner.
        times, by_clock = race((_DEFAULT, best), rounds=7)
        noise = _CLOCK_NOISE if by_clock else _NOISE
        best = best if times[best] < (1 - noise) * times[_DEFAULT] else _DEFAULT
    config = configs[best]
    if config or not by_clock:  # That the clock sees no gain is no reason to drop an earlier winner.
        store.remember(call, config and dataclasses.asdict(config))
    return Tuned(call, config, times[best], times[_DEFAULT])


def _sample(observed: _Observed) -> PyTree:
    """The call's operands, with random floats: the real ones may be all zeros, which run faster."""
    shapes, tree = jax.tree.flatten(observed.shapes)

    def array(seed: int, shape: jax.ShapeDtypeStruct, known: np.ndarray | None) -> jax.Array:
        if known is not None:
            return jnp.asarray(known)
        return (jax.random.normal(jax.random.key(seed), shape.shape, jnp.float32) / 2).astype(shape.dtype)

    return jax.tree.unflatten(tree, map(array, range(len(shapes)), shapes, observed.known))


@jax.jit
def _agree(results: PyTree, expected: PyTree) -> jax.Array:
    def close(x: jax.Array, y: jax.Array) -> jax.Array:
        x, y = x.astype(jnp.float32), y.astype(jnp.float32)
        allowed = _LARGEST_DIFFERENCE * jnp.abs(y).max(where=jnp.isfinite(y), initial=0)
        return jnp.isclose(x, y, rtol=0, atol=allowed, equal_nan=True).all()

    return jnp.stack(jax.tree.leaves(jax.tree.map(close, results, expected))).all()
