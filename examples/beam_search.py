"""Beam search in which beams share every full page of their common past."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from fixed_batch import Prompts, Server, Steps, lengths_of
from jax import Array

import jax_cluster


def beam_search(server: Server, prompts: Prompts, beams: int) -> Steps:
    """The answer with the highest total log-probability that `beams` beams find, in one last step."""
    rows = np.arange(len(prompts) * beams)
    lengths = lengths_of(prompts).repeat(beams)
    pages, own_pages = _allocate(server, lengths, beams)
    page_table = own_pages[::beams].repeat(beams, axis=0)
    logits, cache = server.prefill(prompts, pages, page_table[::beams])
    logits = logits.repeat(beams, axis=0)
    scores = np.where(rows % beams == 0, 0, -np.inf).astype(np.float32)  # At first all beams are one.
    answers: list[list[int]] = [[] for _ in rows]

    while True:
        finished = np.array([server.is_finished(answer) for answer in answers])
        scores, parents, tokens = jax.device_get(_best_continuations(logits, scores, finished, beams))
        answers = [
            answers[parent] + ([] if finished[parent] else [token])
            for parent, token in zip(parents, tokens.tolist(), strict=True)
        ]
        # Scores only fall, so nothing can overtake a finished beam that leads.
        if all(map(server.is_finished, answers[::beams])):
            yield answers[::beams]
            return

        # A beam takes over its parent's table, but for the page it is about to write, which it copies.
        column, filled = np.divmod(lengths, server.page_size)
        page_table = page_table[parents]
        cache = _copy_pages(cache, page_table[rows, column], own_pages[rows, column], filled)
        page_table[rows, column] = own_pages[rows, column]
        lengths = lengths + 1
        logits, cache = server.decode(tokens[:, None], cache, lengths, page_table)


def _allocate(server: Server, lengths: np.ndarray, beams: int) -> tuple[int, np.ndarray]:
    """The pages that each beam may write. Only the first beam of a prompt has the prompt's full pages."""
    skipped = np.where(np.arange(len(lengths)) % beams == 0, 0, lengths // server.page_size)
    pages, table = server.allocate(lengths + server.max_tokens - skipped * server.page_size)
    return pages, np.stack([np.roll(row, shift) for row, shift in zip(table, skipped, strict=True)])


@functools.partial(jax.jit, static_argnames="beams")
def _best_continuations(
    logits: Array, scores: Array, finished: Array, beams: int
) -> tuple[Array, Array, Array]:
    """For each prompt, best first: the new beams' scores, the rows they continue, and their tokens."""
    vocabulary = logits.shape[-1]
    gains = jax.nn.log_softmax(logits.reshape(-1, vocabulary))
    stay = jnp.where(jnp.arange(vocabulary) == 0, 0, -jnp.inf)  # A finished beam goes on once, for free.
    totals = scores[:, None] + jnp.where(finished[:, None], stay, gains)
    scores, best = jax.lax.top_k(totals.reshape(-1, beams * vocabulary), beams)
    parents = best // vocabulary + beams * jnp.arange(len(best))[:, None]
    return scores.ravel(), parents.ravel(), (best % vocabulary).ravel()


@functools.partial(jax.jit, donate_argnames="cache")
def _copy_pages(
    cache: jax_cluster.KVCache, sources: Array, destinations: Array, filled: Array
) -> jax_cluster.KVCache:
    """Copies the first `filled` tokens of each source page, as a move within a two-page sequence."""
    page_size = cache.k.shape[-3]
    slots = jnp.broadcast_to(jnp.arange(page_size), (len(sources), page_size))
    targets = jnp.where(slots < filled[:, None], page_size + slots, -1)
    return cache.move(slots, targets, jnp.stack([sources, destinations], axis=1))
