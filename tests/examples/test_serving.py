"""Continuous batching: the scheduler with no model, sampling against NumPy, and the loop on a tiny model."""

import contextlib
import re
import types

import checkpoint
import jax
import numpy as np
import pytest
import serving
from engine import Engine
from sampling import Sampling, draws_of, sample
from scheduler import Limits, RefusedError, Request, Scheduler

from tests.examples import test_gpu
from tests.examples.models import OURS, PLAIN, TINY, tiny_weights


def next_token(text):
    return hash(tuple(text)) % 5


class Simulation:
    """Runs batches on a cache of token numbers. Each slot holds all the text that its key would depend on."""

    def __init__(self, limits, stop_tokens=frozenset()):
        self.scheduler, self.limits = Scheduler(limits, 5, stop_tokens), limits
        self.slots, self.shapes = {}, set()

    def submit(self, prompt, max_tokens):
        return self.scheduler.submit(Request(prompt, max_tokens))

    def step(self):
        """Returns how many tokens each row has run."""
        batch, size = self.scheduler.plan(), self.limits.page_size
        counts, running = np.diff(batch.query_starts), self.scheduler.running
        self.shapes.add(tuple((x.shape, x.dtype) for x in jax.tree.leaves(batch)))
        assert running and counts[: len(running)].all() and batch.query_starts[-1] <= len(batch.tokens)
        assert not counts[len(running) :].any() and not batch.lengths[len(running) :].any()
        held = set(batch.page_table.flat) - {-1}
        assert held <= set(range(self.limits.pages))
        assert len(held) + self.scheduler.pool.free_pages == self.limits.pages

        place = lambda row, slot: (batch.page_table[row, slot // size], slot % size)
        for row, job in enumerate(running):
            new = batch.tokens[batch.query_starts[row] : batch.query_starts[row + 1]]
            for slot, token in enumerate(new, batch.lengths[row] - len(new)):
                assert token == job.tokens[slot] and place(row, slot)[0] in held
                assert place(row, slot) not in self.slots, "a slot in use is written again"
                self.slots[place(row, slot)] = job.tokens[: slot + 1]
        sampled = []
        for row, job in enumerate(running):
            seen = [self.slots[place(row, slot)] for slot in range(batch.lengths[row])]
            assert seen == [job.tokens[: slot + 1] for slot in range(len(seen))]
            sampled.append(next_token(seen[-1]))
        self.scheduler.advance(batch, sampled)
        held = {page for job in self.scheduler.running for page in job.pages}
        self.slots = {place: text for place, text in self.slots.items() if place[0] in held}
        return counts[: len(running)].tolist()

    def finish(self):
        steps = []
        while not self.scheduler.is_idle:
            steps.append(self.step())
        assert self.scheduler.pool.free_pages == self.limits.pages
        return steps


@pytest.mark.parametrize("seed", range(4))
def test_random_workloads_get_their_own_answers_in_order(seed):
    rng = np.random.default_rng(seed)
    shared = waited = refused = 0
    for _ in range(15):
        step_tokens, rows, pages, page_size = rng.integers([1, 1, 4, 1], [12, 6, 20, 5]).tolist()
        simulation = Simulation(Limits(step_tokens, rows, 20, pages, page_size), frozenset([0]))
        stems, jobs = rng.integers(2, size=(2, 14)).tolist(), []
        for _ in range(20):
            # Spliced, so that the same page of tokens also follows other beginnings.
            stem = stems[rng.integers(2)][:4] + stems[rng.integers(2)][4:]
            prompt = stem[: rng.integers(1, 15)] + [3] * rng.integers(3)
            max_tokens = int(rng.integers(1, 8))
            if len(prompt) + max_tokens > min(20, pages * page_size + 1):
                refused += 1
                with pytest.raises(RefusedError):
                    simulation.submit(prompt, max_tokens)
            else:
                jobs.append(simulation.submit(prompt, max_tokens))
            while rng.random() < 0.6 and not simulation.scheduler.is_idle:
                simulation.step()
                waiting = list(simulation.scheduler.waiting)
                assert waiting == jobs[len(jobs) - len(waiting) :]
                waited += len(waiting)
        simulation.finish()
        assert len(simulation.shapes) <= 1
        for job in jobs:
            text = list(job.request.prompt)
            for _ in range(job.request.max_tokens):
                text.append(next_token(text))
                if text[-1] == 0:
                    break
            assert job.is_finished and job.tokens == text
            shared += job.shared_tokens
    assert shared and waited and refused


def test_a_long_prompt_goes_in_chunks_beside_an_answer():
    simulation = Simulation(Limits(step_tokens=8))
    simulation.submit([1, 2], 5)
    assert simulation.step() == [2]
    simulation.submit([3] * 17, 2)
    assert simulation.finish() == [[1, 7], [1, 7], [1, 3], [1, 1]]


def test_a_prefix_is_stored_once_even_within_a_step():
    simulation = Simulation(Limits(pages=16, page_size=4))
    prefix = [1, 2, 3, 4] * 2
    first = simulation.submit([*prefix, 0], 2)
    others = [simulation.submit(prompt, 4) for prompt in ([*prefix, 1], prefix, [0, *prefix[1:], 0])]
    # The third runs its last page again, for its logits. The fourth's second page follows other tokens.
    assert simulation.step() == [9, 1, 4, 9]
    assert others[0].pages[:2] == first.pages[:2] and simulation.scheduler.pool.free_pages == 16 - 9
    simulation.step()
    assert first.is_finished and simulation.scheduler.pool.free_pages == 16 - 8
    simulation.finish()
    simulation.submit([*prefix, 0], 1)
    assert simulation.finish() == [[9]]


def test_a_page_is_not_shared_after_another_beginning():
    simulation = Simulation(Limits(page_size=2))
    for prompt in ([1, 1, 2, 2, 0], [3, 3, 4, 4, 0], [1, 1, 4, 4, 0]):
        simulation.submit(prompt, 1)
    assert simulation.finish() == [[5, 5, 3]]


def test_a_full_pool_makes_requests_wait_their_turn():
    simulation = Simulation(Limits(pages=4, page_size=4))
    for prompt in ([1] * 9, [2] * 5, [3]):  # The last would fit beside the first.
        simulation.submit(prompt, 2)
    assert simulation.finish() == [[9], [1], [5, 1], [1, 1]]


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (Request([], 1), "the prompt is empty"),
        (Request([1, 5], 1), "token 5, outside the vocabulary of 0 to 4"),
        (Request([-1], 1), "token -1, outside"),
        (Request([1.5], 1), "token 1.5, outside"),
        (Request([1], 0), "max_tokens must be a positive integer; got 0"),
        (Request([1], 1, 0.7), "sampling must be a Sampling"),
        (Request([1] * 30, 3), "30 tokens and an answer of up to 3 exceed the maximum length of 32"),
        (Request([1] * 15, 3), "need 5 pages of 4, and the whole pool has 4"),
    ],
)
def test_a_refusal_gives_its_reason_and_harms_no_other(bad, reason):
    simulation = Simulation(Limits(max_length=32, pages=4, page_size=4))
    simulation.submit(np.ones(15, np.int32), 2)  # It fills the pool exactly.
    with pytest.raises(RefusedError, match=reason):
        simulation.scheduler.submit(bad)
    assert simulation.finish() == [[15], [1]]


def test_bad_settings_are_named():
    for kind, name, values in [
        (Sampling, "temperature", [-1, np.nan, np.inf, 1e39, "1"]),
        (Sampling, "top_k", [-1, 1.5, 2**31]),
        (Sampling, "top_p", [0, 1.01, np.nan]),
        (Sampling, "seed", [-1, 2**32, None]),
        (Limits, "step_tokens", [0, 1.5]),
    ]:
        for value in values:
            with pytest.raises(ValueError, match=f"{name} must"):
                kind(**{name: value})


LOGITS = np.array([0.3, 2.0, -1.0, 1.1, -np.inf, 1.6, -0.4, 0.8], np.float32)
DRAWS = 4000
_sample = jax.jit(sample)


def drawn(settings, token_indices):
    draws = draws_of(settings, token_indices, DRAWS)
    return np.asarray(_sample(np.tile(LOGITS, (DRAWS, 1)), draws))


def distribution(sampling):
    order = np.argsort(-LOGITS)[: sampling.top_k or None]
    weights = np.exp((LOGITS[order].astype(np.float64) - LOGITS.max()) / max(sampling.temperature, 1e-300))
    count = np.searchsorted(np.cumsum(weights) / weights.sum(), sampling.top_p) + 1
    return np.bincount(order[:count], weights[:count] / weights[:count].sum(), len(LOGITS))


@pytest.mark.parametrize(
    "settings",
    [
        *[(0,), (1e-40,), (2e-38,), (0.5,), (2,), (1e38, 3)],
        *[(1, 1), (1, 3), (1, 100)],
        *[(1, 0, 1e-60), (1, 0, 0.7), (3, 0, 0.7), (1, 3, 0.7)],
    ],
    ids=str,
)
def test_sampling_follows_its_definition(settings):
    sampling = Sampling(*settings)
    expected = distribution(sampling)
    found = np.bincount(drawn([sampling] * DRAWS, range(DRAWS)), minlength=len(LOGITS)) / DRAWS
    assert (np.abs(found - expected) <= 4 * np.sqrt(expected * (1 - expected) / DRAWS)).all()


def test_a_draw_depends_on_its_seed_and_index_and_not_on_its_row():
    settings = [Sampling(temperature=seed % 2, seed=seed) for seed in range(2**32 - 200, 2**32)]
    tokens = drawn(settings, [7] * 200)[:200]
    assert (tokens[::2] == LOGITS.argmax()).all() and len(set(tokens[1::2])) > 3
    assert (drawn(settings[:99:-1], [7] * 100)[:100] == tokens[:99:-1]).all()
    assert (drawn(settings, [8] * 200)[:200] != tokens).any()


# The tests below share one compiled step.
LIMITS = Limits(step_tokens=12, rows=3, max_length=64, pages=7, page_size=8)
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in vars(LIMITS).items()]
STEM = np.random.default_rng(0).integers(TINY.vocabulary, size=30).tolist()
PROMPTS = [STEM[:19], [*STEM[:16], 3, 1], STEM[:16], [7], STEM[::-1], STEM, STEM[5:13]]
_logits = jax.jit(PLAIN.logits)


def alone(prompt, max_tokens):
    """Greedy decoding on plain JAX, with no cache."""
    text = list(prompt)
    for _ in range(max_tokens):
        logits = np.asarray(_logits(tiny_weights(), serving.padded([text], 40)))
        text.append(int(logits[0, len(text) - 1].argmax()))
    return text[len(prompt) :]


@contextlib.contextmanager
def compilations():
    events = []
    listener = lambda event, seconds, **_: events.append(event) if "/compile/" in event else None
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


@pytest.fixture
def engine(exact_float32, monkeypatch):
    """On the loop's clock each step takes a second."""
    engine, slept = Engine(OURS, tiny_weights(), LIMITS), []
    clock = types.SimpleNamespace(perf_counter=lambda: engine.steps + sum(slept), sleep=slept.append)
    monkeypatch.setattr(serving, "time", clock)
    return engine


def served(engine, requests, interval):
    """The outcomes, in the order of the requests."""
    arrivals = [serving.Arrival(str(i), i * interval, request) for i, request in enumerate(requests)]
    return sorted(serving.serve(engine, arrivals), key=lambda outcome: int(outcome.name))


@pytest.mark.parametrize("interval", [0, 2])
def test_each_request_gets_its_greedy_tokens_and_nothing_compiles(engine, interval):
    requests = [Request(prompt, 9 - i % 3) for i, prompt in enumerate(PROMPTS)]
    first_cache = engine.cache
    with compilations() as events:
        refusal, *replies = served(engine, [Request(STEM, 30), *requests], interval)
        assert not events
        jax.jit(lambda x: x + 1)(0)
        assert events
    assert [reply.job.answer for reply in replies] == [alone(r.prompt, r.max_tokens) for r in requests]
    assert "need 8 pages" in refusal.reason
    assert replies[1].job.shared_tokens == 16
    assert engine.scheduler.pool.free_pages == LIMITS.pages
    assert first_cache.k.is_deleted() and first_cache.v.is_deleted()


def test_the_time_to_the_first_token_counts_from_the_arrival(engine):
    requests = {0: Request(STEM, 4), 1: Request(STEM[::-1], 2), 100: Request([1], 2)}
    arrivals = [serving.Arrival("", seconds, request) for seconds, request in requests.items()]
    # The second waits for the first's pages, until second 6. Each takes three steps for its prompt.
    assert [reply.first_token_seconds for reply in serving.serve(engine, arrivals[::-1])] == [3, 8, 1]
    assert engine.steps == 12


def test_sampled_answers_do_not_depend_on_their_neighbours(engine):
    requests = [Request(prompt, 8, Sampling(1.5, 12, 0.95, seed)) for seed, prompt in enumerate(PROMPTS)]
    with compilations() as events:
        together, apart = ([r.job.answer for r in served(engine, requests, gap)] for gap in (0, 100))
    assert together == apart and not events
    assert all(answer != alone(prompt, 8) for answer, prompt in zip(together, PROMPTS, strict=True))
    # So hot that only the noise counts, which must be new for each token.
    (reply,) = served(engine, [Request([1], 8, Sampling(1e9))], 0)
    assert len(set(reply.job.answer)) > 3


class Tokenizer(checkpoint.ByteTokenizer):
    def encode_chat(self, text):
        if text == "unknown":
            raise checkpoint.CheckpointError("the model lacks this token")
        return self.encode(text)


@pytest.fixture
def script(exact_float32, monkeypatch):
    monkeypatch.setattr(
        checkpoint, "load", lambda *_, **__: (TINY, tiny_weights(), Tokenizer(TINY.vocabulary))
    )
    return lambda *arguments: serving.main([*FLAGS, "--implementation=xla", "--max-tokens=3", *arguments])


def test_the_script_answers_what_it_can_and_reports_the_rest(script, capsys):
    with pytest.raises(SystemExit, match="1"):
        script("--interval=0", "a shared one", "", "unknown", "x" * 62, "a shared two")
    out, err = capsys.readouterr()
    tokenizer = Tokenizer(TINY.vocabulary)
    answer = lambda text: tokenizer.decode(alone(tokenizer.encode(text), 3))
    assert out == "".join(f"> {text}\n{answer(text)}\n\n" for text in ("a shared one", "a shared two"))
    for part in ("prompt is empty", "lacks this token", "maximum length of 64", "refused 3 of 5"):
        assert part in err
    assert "prompt tokens: 24, of them shared: 8, new tokens: 6, steps: 4" in err
    assert re.search(r"[\d.]+ tokens a second; time to the first token: median \d+ ms", err)


def test_the_script_gives_each_request_its_own_seed(script, capsys):
    script("--interval=0", "--temperature=5", f"--seed={2**32 - 1}", "a", "a")
    first, second, _ = capsys.readouterr().out.split("\n\n")
    script("--temperature=5", "--seed=0", "a")
    assert capsys.readouterr().out.strip() == second != first


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--implementation=jax.nn", "jax.nn has no paged cache"),
        ("--temperature=-1", "temperature must be"),
        ("--top-k=-1", "top_k must be"),
        ("--top-p=0", "top_p must be"),
        ("--interval=nan", "--interval must be"),
    ],
)
def test_the_script_refuses_bad_options(script, capsys, flag, message):
    with pytest.raises(SystemExit, match="2"):
        script(flag)
    assert message in capsys.readouterr().err


def test_the_engine_refuses_the_model_on_jax_nn():
    with pytest.raises(ValueError, match="needs a paged cache"):
        Engine(PLAIN, tiny_weights(), LIMITS)


@pytest.mark.gpu
def test_the_loop_on_the_kernels_in_bfloat16(monkeypatch):
    # The second shares pages that the first writes in the same step, and the last has to wait for pages.
    stem, other = test_gpu.PROMPTS[3], test_gpu.PROMPTS[2]
    prompts = [stem[:70], stem[:64] + other, other[:5], stem[::-1] + stem]
    monkeypatch.setattr(test_gpu, "PROMPTS", prompts)
    server = test_gpu.server()
    engine = Engine(server.model, server.weights, Limits(step_tokens=128, rows=4, max_length=512, pages=24))
    with compilations() as events:
        replies = served(engine, [Request(prompt, test_gpu.MAX_TOKENS) for prompt in prompts], 0)
    assert not events and engine.scheduler.pool.free_pages == 24
    assert [reply.job.shared_tokens for reply in replies] == [0, 64, 0, 0]
    test_gpu.assert_nearly_greedy([reply.job.answer for reply in replies])
