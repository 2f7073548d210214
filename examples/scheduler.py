"""Decides on the host which tokens of which requests run in each step. First come, first served."""

import collections
import dataclasses
from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple

import numpy as np
from page_pool import PagePool
from sampling import Draws, Sampling, draws_of


class RefusedError(ValueError):
    """The request is malformed or can never fit. No other request is affected."""


@dataclasses.dataclass(frozen=True)
class Limits:
    """They fix every shape of the step."""

    step_tokens: int = 64  # The most new tokens in a step, over all requests.
    rows: int = 8  # The most requests that run at once.
    max_length: int = 1024  # The most tokens in a prompt and its answer.
    pages: int = 256
    page_size: int = 16

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if not isinstance(value, Integral) or value < 1:
                raise ValueError(f"{name} must be a positive integer; got {value!r}")

    def pages_for(self, length: int) -> int:
        """An answer's last token is never run, so it takes no slot."""
        return -(-(length - 1) // self.page_size)

    @property
    def table_width(self) -> int:
        return min(max(self.pages_for(self.max_length), 1), self.pages)


@dataclasses.dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling = dataclasses.field(default_factory=Sampling)


@dataclasses.dataclass(eq=False)
class Job:
    """The progress of a request."""

    request: Request
    tokens: list[int]  # The prompt, and then the answer so far.
    pages: list[int] = dataclasses.field(default_factory=list)
    cached_tokens: int = 0
    shared_tokens: int = 0  # How much of the prompt it found in the cache.
    is_finished: bool = False

    @property
    def answer(self) -> list[int]:
        return self.tokens[len(self.request.prompt) :]


class Batch(NamedTuple):
    """The arguments of a step. An idle row has no tokens and length 0."""

    tokens: np.ndarray  # [step_tokens]
    query_starts: np.ndarray  # [rows + 1]
    lengths: np.ndarray  # [rows], with the new tokens
    page_table: np.ndarray  # [rows, table_width]
    draws: Draws


class Scheduler:
    """Call `plan`, run its batch, and give the sampled tokens to `advance`. `submit` may come at any time."""

    def __init__(self, limits: Limits, vocabulary: int, stop_tokens: frozenset[int] = frozenset()) -> None:
        self.limits, self._vocabulary, self._stop_tokens = limits, vocabulary, stop_tokens
        self.pool = PagePool(limits.pages, limits.page_size)
        self.waiting: collections.deque[Job] = collections.deque()
        self.running: list[Job] = []

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.running)

    def submit(self, request: Request) -> Job:
        if reason := self._malformation(request) or self._excess(request):
            raise RefusedError(reason)
        prompt = tuple(map(int, request.prompt))  # A copy, in case the caller reuses its list.
        self.waiting.append(Job(dataclasses.replace(request, prompt=prompt), list(prompt)))
        return self.waiting[-1]

    def plan(self) -> Batch:
        """The oldest requests go first. Only the newest can be in its prompt, so no answer ever skips a step."""
        # A request enters only if the step has room after all that the others have left to run. So every page
        # that it shares is written by the end of this step's append, which comes before its attention.
        while sum(len(job.tokens) - job.cached_tokens for job in self.running) < self.limits.step_tokens:
            if not self._admit_next():
                break
        limits = self.limits
        tokens: list[int] = []
        query_starts, lengths = np.zeros(limits.rows + 1, np.int32), np.zeros(limits.rows, np.int32)
        page_table = np.full((limits.rows, limits.table_width), -1, np.int32)
        for row, job in enumerate(self.running):
            chunk = job.tokens[job.cached_tokens : job.cached_tokens + limits.step_tokens - len(tokens)]
            tokens += chunk
            query_starts[row + 1 :] = len(tokens)
            lengths[row] = job.cached_tokens + len(chunk)
            page_table[row, : len(job.pages)] = job.pages
        draws = draws_of(
            [job.request.sampling for job in self.running],
            [len(job.answer) for job in self.running],
            limits.rows,
        )
        padded = np.array(tokens + [0] * (limits.step_tokens - len(tokens)), np.int32)
        return Batch(padded, query_starts, lengths, page_table, draws)

    def advance(self, batch: Batch, sampled: Sequence[int]) -> list[Job]:
        """Takes a token for each row of the last plan, and returns the jobs whose answers have gained one."""
        gained = []
        for job, length, token in zip(self.running, batch.lengths.tolist(), sampled, strict=False):
            job.cached_tokens = length
            if length < len(job.tokens):  # More of the prompt is to come.
                continue
            job.tokens.append(token)
            gained.append(job)
            if token in self._stop_tokens or len(job.answer) == job.request.max_tokens:
                self.pool.release(job.pages)
                job.pages, job.is_finished = [], True
        self.running = [job for job in self.running if not job.is_finished]
        return gained

    def _admit_next(self) -> bool:
        if not self.waiting or len(self.running) == self.limits.rows:
            return False
        job = self.waiting[0]
        # With all its pages from the start, a running request never waits for another, so none can deadlock.
        count = self.limits.pages_for(len(job.tokens) + job.request.max_tokens)
        if (reservation := self.pool.reserve(job.tokens, count)) is None:
            return False
        job.pages, job.shared_tokens = reservation
        job.cached_tokens = job.shared_tokens
        self.running.append(self.waiting.popleft())
        return True

    def _malformation(self, request: Request) -> str | None:
        if len(request.prompt) == 0:
            return "the prompt is empty"
        for token in request.prompt:
            if not (isinstance(token, Integral) and 0 <= token < self._vocabulary):
                return f"the prompt has the token {token!r}, outside the vocabulary of 0 to {self._vocabulary - 1}"
        if not isinstance(request.max_tokens, Integral) or request.max_tokens < 1:
            return f"max_tokens must be a positive integer; got {request.max_tokens!r}"
        if not isinstance(request.sampling, Sampling):
            return f"sampling must be a Sampling; got {request.sampling!r}"
        return None

    def _excess(self, request: Request) -> str | None:
        limits, length = self.limits, len(request.prompt) + int(request.max_tokens)
        parts = f"a prompt of {len(request.prompt)} tokens and an answer of up to {request.max_tokens}"
        if length > limits.max_length:
            return f"{parts} exceed the maximum length of {limits.max_length}"
        if (count := limits.pages_for(length)) > limits.pages:
            return f"{parts} need {count} pages of {limits.page_size}, and the whole pool has {limits.pages}"
        return None
