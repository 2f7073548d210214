"""Each way to generate, on a tiny random model in float32, against one that keeps no cache."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import serving
from beam_search import beam_search
from speculative import look_up, speculate

from tests.examples.models import OURS, PLAIN, TINY, answers, tiny_weights

pytestmark = pytest.mark.usefixtures("exact_float32")

MAX_TOKENS = 20
# One token, a page exactly, and pages and a part.
PROMPTS = [np.random.default_rng(n).integers(TINY.vocabulary, size=n).tolist() for n in (1, 8, 19)]
_logits = jax.jit(PLAIN.logits)


def server(model=OURS, stop_tokens=(), **options):
    return serving.Server(model, tiny_weights(), MAX_TOKENS, frozenset(stop_tokens), page_size=8, **options)


def log_probabilities(text):
    logits = np.asarray(_logits(tiny_weights(), serving.padded([text], 40)), np.float64)[0, len(text) - 1]
    return logits - np.log(np.exp(logits).sum())


@functools.cache
def search_without_cache(beams, stop_tokens=()):
    def search(prompt):
        best = [(0.0, [])]
        for _ in range(MAX_TOKENS):
            candidates = []
            for score, answer in best:
                if answer and answer[-1] in stop_tokens:
                    candidates.append((score, answer))
                else:
                    gains = log_probabilities(prompt + answer)
                    candidates += [(score + gain, [*answer, token]) for token, gain in enumerate(gains)]
            best = sorted(candidates, reverse=True)[:beams]
        return best[0][1]

    return [search(prompt) for prompt in PROMPTS]


@pytest.mark.parametrize("model", [OURS, PLAIN], ids=["ours", "jax.nn"])
def test_greedy(model):
    assert answers(serving.greedy(server(model), PROMPTS)) == search_without_cache(1)


def test_sequences_stop_on_their_own():
    greedy = search_without_cache(1)
    for stop in range(TINY.vocabulary):
        expected = [answer[: answer.index(stop) + 1] if stop in answer else answer for answer in greedy]
        assert answers(serving.greedy(server(stop_tokens=[stop]), PROMPTS)) == expected
        assert answers(speculate(server(stop_tokens=[stop]), PROMPTS, 4)) == expected


@pytest.mark.parametrize("draft_tokens", [1, 4])
def test_speculation_gives_greedy_tokens_in_fewer_steps(draft_tokens):
    steps = list(speculate(server(), PROMPTS, draft_tokens))
    assert answers(steps) == search_without_cache(1)
    assert max(len(gained) for step in steps for gained in step) > 1


def test_look_up():
    assert look_up([1, 2, 3, 4, 9, 2, 5, 1, 2], 2) == [3, 4]
    assert look_up([2, 3, 2, 5, 2], 4) == [5, 2]
    assert look_up([1, 2, 3], 4) == look_up([1, 1], 0) == []


def test_beam_search():
    assert answers(beam_search(server(), PROMPTS, 3)) == search_without_cache(3) != search_without_cache(1)


def test_beam_search_keeps_finished_beams():
    for stop in {answer[6] for answer in search_without_cache(3)}:
        assert answers(beam_search(server(stop_tokens=[stop]), PROMPTS, 3)) == search_without_cache(
            3, (stop,)
        )


def test_beams_share_the_prompt(monkeypatch):
    tables = []
    decode = serving.Server.decode

    def recording(self, tokens, cache, lengths, page_table):
        tables.append(page_table)
        return decode(self, tokens, cache, lengths, page_table)

    monkeypatch.setattr(serving.Server, "decode", recording)
    list(beam_search(server(), PROMPTS, 3))
    assert [len(set(column)) for column in tables[0][-3:, :3].T] == [1, 1, 3]


def test_float8_cache_is_close_even_where_values_are_out_of_its_range():
    layers = tiny_weights()["layers"]
    is_value = np.arange(layers["qkv"].shape[-1]) >= (TINY.heads + TINY.kv_heads) * TINY.head_dim
    layers = layers | {"qkv": layers["qkv"] * np.where(is_value, 4096, 1), "out": layers["out"] / 4096}
    float8 = dataclasses.replace(server(float8_cache=True), weights=tiny_weights() | {"layers": layers})
    lengths = serving.lengths_of(PROMPTS)
    pages, page_table = float8.allocate(lengths + MAX_TOKENS)
    _, cache = float8.prefill(PROMPTS, pages, page_table)
    logits, cache = float8.decode(np.full((3, 1), 5, np.int32), cache, lengths + 1, page_table)

    assert cache.k.dtype == cache.v.dtype == jnp.float8_e4m3fn
    exact = np.array([log_probabilities([*prompt, 5]) for prompt in PROMPTS])
    error = np.asarray(jax.nn.log_softmax(logits[:, 0])) - exact
    assert np.sqrt(np.mean(error**2)) < float(jnp.finfo(jnp.float8_e4m3fn).eps) * exact.std()


def test_decoding_consumes_the_cache():
    lengths = serving.lengths_of(PROMPTS)
    pages, page_table = server().allocate(lengths + MAX_TOKENS)
    _, cache = server().prefill(PROMPTS, pages, page_table)
    server().decode(np.zeros((3, 1), np.int32), cache, lengths + 1, page_table)
    assert cache.k.is_deleted() and cache.v.is_deleted()
