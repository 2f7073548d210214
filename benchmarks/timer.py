"""The one timer of the benchmarks. Processes may compile side by side: each has the GPU alone while it times."""

import argparse
import collections
import contextlib
import functools
import itertools
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.synchronize import Barrier
from typing import Any

import filelock
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_cluster._runtime import timing

Contender = tuple[Callable[..., Any], Sequence[Any]]
Job = Callable[[], Callable[[], None]]  # Makes its arrays and compiles, and returns what does the timing.
_LOCK = filelock.FileLock(os.path.join(tempfile.gettempdir(), "jax_cluster_benchmark.lock"))


@contextlib.contextmanager
def exclusive_gpu() -> Iterator[None]:
    """Keeps other benchmark processes from timing. Reentrant."""
    with _LOCK:
        yield


def parser(description: str, tables: Iterable[str]) -> argparse.ArgumentParser:
    """With the flags that the benchmarks of several tables share."""
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("tables", nargs="*", choices=list(tables), help="by default, all")
    flags.add_argument("--rounds", type=int, default=5)
    flags.add_argument("--processes", type=int, default=4, help="that compile side by side")
    return flags


def run_tables[Row](
    flags: argparse.Namespace,
    tables: dict[str, tuple[str, list[Row]]],
    prepare: Callable[[str, Row, int], Callable[[], None]],
) -> None:
    """Runs `prepare(title, row, rounds)` as a job, for each row of the tables that the `flags` name."""
    chosen = [tables[name] for name in flags.tables or tables]
    jobs = [functools.partial(prepare, title, row, flags.rounds) for title, rows in chosen for row in rows]
    in_waves(jobs, flags.processes)


def in_waves(jobs: Sequence[Job], processes: int) -> None:
    """Gives each job a process, since XLA gives no memory back. None times until its whole wave has compiled,
    which uses the GPU too."""
    context = multiprocessing.get_context("spawn")
    for wave in itertools.batched(jobs, processes):
        ready = context.Barrier(len(wave))
        workers = [context.Process(target=_run_job, args=(job, ready)) for job in wave]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        if any(worker.exitcode for worker in workers):
            raise RuntimeError("a benchmark's process failed: see its message above")


def _run_job(job: Job, ready: Barrier) -> None:
    try:
        measure = job()
    finally:
        ready.wait()
    with exclusive_gpu():
        measure()
        sys.stdout.flush()
        os._exit(0)  # Only now, so that the next job finds this one's memory free.


def compiled(function: Callable[..., Any], *args: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """A contender, compiled now so that it need not hold the GPU to compile."""
    return jax.jit(function).lower(*args).compile(), args


def microseconds(contenders: timing.Contenders, rounds: int = 5, calls: int = 5) -> dict[str, float]:
    """For each `name: (compiled function, args)`, how long a call keeps the GPU busy. Contenders take turns."""
    with exclusive_gpu():
        return timing.microseconds(contenders, rounds, calls)


def kernel_microseconds(contenders: timing.Contenders, calls: int = 3) -> dict[str, dict[str, float]]:
    """Where each contender's time goes, by the name of the kernel."""
    with exclusive_gpu():
        turns = timing.traced_turns(contenders, 1, calls)
    times: dict[str, dict[str, float]] = {name: collections.defaultdict(float) for name in turns}
    for name, (events,) in turns.items():
        for event in events:
            times[name][event.name] += (event.end_ns - event.start_ns) / calls / 1e3
    return {name: dict(by_kernel) for name, by_kernel in times.items()}


def normal(seed: int, shape: tuple[int, ...], dtype: DTypeLike = jnp.bfloat16) -> jax.Array:
    """Random data, since power draw and so the clock depend on it. Repeating a prime length is quick."""
    values = np.random.default_rng(seed).standard_normal(1048573, np.float32).astype(dtype)
    return jax.device_put(np.resize(values, shape))
