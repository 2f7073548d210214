"""A model, its cache and a scheduler, around one compiled step for any mix of prompts and answers."""

import functools
import time

import jax
import llama
from jax import Array
from sampling import sample
from scheduler import Batch, Job, Limits, Scheduler

import jax_cluster


@functools.partial(jax.jit, static_argnames="model", donate_argnames="cache")
def _step(
    model: llama.Llama, weights: llama.Weights, cache: jax_cluster.KVCache, batch: Batch
) -> tuple[Array, jax_cluster.KVCache]:
    logits, cache = model.decode_packed(
        weights, batch.tokens, cache, batch.lengths, batch.page_table, batch.query_starts
    )
    return sample(logits, batch.draws), cache


class Engine:
    """Submit requests to `scheduler`, and call `step` until it is idle. The weights' layers must be stacked."""

    def __init__(
        self,
        model: llama.Llama,
        weights: llama.Weights,
        limits: Limits,
        stop_tokens: frozenset[int] = frozenset(),
    ) -> None:
        """Compiles the step and warms it up."""
        config, dtype = model.config, weights["embedding"].dtype
        self.scheduler = Scheduler(limits, config.vocabulary, stop_tokens)
        self.steps, self.busy_seconds = 0, 0.0
        self._weights = weights
        cache = jax_cluster.KVCache.zeros(
            limits.pages, limits.page_size, config.kv_heads, config.head_dim, dtype, layers=config.layers
        )
        idle = self.scheduler.plan()
        # Called with other shapes, a compiled function raises where a jitted one would compile again.
        self._step = _step.lower(model, weights, cache, idle).compile()
        _, self.cache = jax.block_until_ready(self._step(weights, cache, idle))

    def step(self) -> list[Job]:
        """Returns the jobs whose answers have gained a token."""
        start = time.perf_counter()
        batch = self.scheduler.plan()
        sampled, self.cache = self._step(self._weights, self.cache, batch)
        gained = self.scheduler.advance(batch, sampled.tolist())
        self.steps += 1
        self.busy_seconds += time.perf_counter() - start
        return gained
