"""Serves prompts that arrive one after another, with continuous batching over a paged cache."""

import argparse
import collections
import dataclasses
import statistics
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import checkpoint
import command_line
from command_line import positive
from engine import Engine
from fixed_batch import Prompts, Server, Steps, float8_scales, greedy, lengths_of, padded
from sampling import Sampling
from scheduler import Job, Limits, RefusedError, Request

# `fixed_batch`'s names can be imported from here too.
__all__ = ["Prompts", "Server", "Steps", "float8_scales", "greedy", "lengths_of", "padded"]
__all__ += ["Arrival", "Refusal", "Reply", "main", "serve"]

_GUIDE = (
    "You are the guide in a science museum, and the visitors are children. Answer in one short sentence. "
)
_PROMPTS = [_GUIDE + text for text in ("Why is the sky blue?", "What is a star?", "Why does ice float?")]
_LONGEST_INTERVAL = 3600


class Arrival(NamedTuple):
    name: str
    seconds: float  # After the loop's start.
    request: Request


class Reply(NamedTuple):
    name: str
    job: Job
    first_token_seconds: float  # After the arrival, so it includes any wait.


class Refusal(NamedTuple):
    name: str
    reason: str


def serve(engine: Engine, arrivals: Iterable[Arrival]) -> Iterator[Reply | Refusal]:
    """The outcome of each request, as soon as it is known. The engine must have no other requests."""
    future = collections.deque(sorted(arrivals, key=lambda arrival: arrival.seconds))
    arrival_of: dict[Job, Arrival] = {}
    first_token_seconds: dict[Job, float] = {}
    start = time.perf_counter()
    now = lambda: time.perf_counter() - start
    while future or arrival_of:
        if not arrival_of:
            time.sleep(max(future[0].seconds - now(), 0))
        while future and future[0].seconds <= now():
            arrival = future.popleft()
            try:
                arrival_of[engine.scheduler.submit(arrival.request)] = arrival
            except RefusedError as error:
                yield Refusal(arrival.name, str(error))
        gained, step_end = engine.step() if arrival_of else [], now()
        for job in gained:
            first_token_seconds.setdefault(job, step_end - arrival_of[job].seconds)
            if job.is_finished:
                yield Reply(arrival_of.pop(job).name, job, first_token_seconds.pop(job))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.implementation == "jax.nn":
        parser.error("--implementation jax.nn has no paged cache, which continuous batching needs")
    if not 0 <= options.interval <= _LONGEST_INTERVAL:
        parser.error(f"--interval must be from 0 to {_LONGEST_INTERVAL} seconds; got {options.interval}")
    try:
        sampling = Sampling(options.temperature, options.top_k, options.top_p, options.seed)
    except ValueError as error:
        parser.error(str(error))
    limits = Limits(options.step_tokens, options.rows, options.max_length, options.pages, options.page_size)
    model, weights, tokenizer = command_line.load_model(parser, options, options.dtype)

    encode = tokenizer.encode if options.raw else tokenizer.encode_chat
    arrivals = []
    for index, text in enumerate(options.prompts):
        own_sampling = dataclasses.replace(sampling, seed=(sampling.seed + index) % 2**32)
        try:
            request = Request(encode(text), options.max_tokens, own_sampling)
            arrivals.append(Arrival(text, index * options.interval, request))
        except checkpoint.CheckpointError as error:
            _print_refusal(Refusal(text, str(error)))

    start = time.perf_counter()
    engine = Engine(model, weights, limits, tokenizer.stop_tokens)
    print(f"[warm-up: {time.perf_counter() - start:.1f} s]", file=sys.stderr)
    replies = []
    for outcome in serve(engine, arrivals):
        if isinstance(outcome, Refusal):
            _print_refusal(outcome)
        else:
            replies.append(outcome)
            print(f"> {outcome.name}\n{tokenizer.decode(outcome.job.answer)}\n", flush=True)
    if replies:
        _print_totals(engine, replies)
    if refused := len(options.prompts) - len(replies):
        parser.exit(1, f"{parser.prog}: refused {refused} of {len(options.prompts)} requests\n")


def _print_refusal(refusal: Refusal) -> None:
    shown = refusal.name if len(refusal.name) <= 60 else f"{refusal.name[:28]}...{refusal.name[-28:]}"
    print(f"[refused {shown!r}: {refusal.reason}]", file=sys.stderr)


def _print_totals(engine: Engine, replies: Sequence[Reply]) -> None:
    jobs, waits = [reply.job for reply in replies], [1000 * reply.first_token_seconds for reply in replies]
    prompted, shared = sum(len(job.request.prompt) for job in jobs), sum(job.shared_tokens for job in jobs)
    generated = sum(len(job.answer) for job in jobs)
    print(
        f"[prompt tokens: {prompted}, of them shared: {shared}, new tokens: {generated}, steps: {engine.steps}]\n"
        f"[{generated / engine.busy_seconds:.1f} tokens a second; "
        f"time to the first token: median {statistics.median(waits):.0f} ms, longest {max(waits):.0f} ms]",
        file=sys.stderr,
    )


def _parser() -> argparse.ArgumentParser:
    parser = command_line.parser(__doc__)
    command_line.add_generation_options(parser, _PROMPTS)
    parser.add_argument("--interval", type=float, default=0.05, help="seconds from one arrival to the next")
    add = parser.add_argument_group("sampling").add_argument
    add("--temperature", type=float, default=Sampling.temperature, help="0 takes the likeliest token")
    add("--top-k", type=int, default=Sampling.top_k, help="keep this many tokens; 0 keeps all")
    add("--top-p", type=float, default=Sampling.top_p, help="keep the fewest tokens with this probability")
    add("--seed", type=int, default=Sampling.seed, help="of the first request; each later one adds 1")
    add = parser.add_argument_group("limits").add_argument
    add("--step-tokens", type=positive, default=Limits.step_tokens, help="new tokens in a step")
    add("--rows", type=positive, default=Limits.rows, help="requests that run at once")
    add("--max-length", type=positive, default=Limits.max_length, help="tokens in a prompt and its answer")
    add("--pages", type=positive, default=Limits.pages, help="in the pool")
    return parser


if __name__ == "__main__":
    main()
