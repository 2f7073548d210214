"""Generates text from a Llama-type model over a paged cache. Several prompts run as one batch."""

import argparse
import sys
import time
from collections.abc import Callable, Sequence

import command_line
import fixed_batch
from beam_search import beam_search
from command_line import positive
from speculative import speculate


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.implementation == "jax.nn" and (options.beams or options.draft_tokens or options.float8_cache):
        parser.error("--implementation jax.nn has no --beams, --draft-tokens or --float8-cache")
    model, weights, tokenizer = command_line.load_model(parser, options, options.dtype)
    encode = tokenizer.encode if options.raw else tokenizer.encode_chat
    with command_line.exit_on_bad_checkpoint(parser):
        prompts = [encode(text) for text in options.prompts]
    if not all(prompts):
        parser.error("a prompt is empty")

    server = fixed_batch.Server(
        model, weights, options.max_tokens, tokenizer.stop_tokens, options.page_size, options.float8_cache
    )
    if options.beams:
        steps = beam_search(server, prompts, options.beams)
    elif options.draft_tokens:
        steps = speculate(server, prompts, options.draft_tokens)
    else:
        steps = fixed_batch.greedy(server, prompts)
    stream(steps, options.prompts, tokenizer.decode)


def stream(steps: fixed_batch.Steps, prompts: Sequence[str], decode: Callable[[Sequence[int]], str]) -> None:
    """Prints the first answer as it grows, and then the others."""
    start = time.perf_counter()
    answers: list[list[int]] = [[] for _ in prompts]
    shown, count = 0, 0
    print(f"> {prompts[0]}", flush=True)
    for gained in steps:
        count += 1
        answers = [answer + new for answer, new in zip(answers, gained, strict=True)]
        text = decode(answers[0]).rstrip("\N{REPLACEMENT CHARACTER}")  # A character may span tokens.
        print(text[shown:], end="", flush=True)
        shown = max(shown, len(text))
    print(decode(answers[0])[shown:], flush=True)
    for prompt, answer in zip(prompts[1:], answers[1:], strict=True):
        print(f"\n> {prompt}\n{decode(answer)}", flush=True)
    seconds = time.perf_counter() - start
    print(
        f"[tokens: {sum(map(len, answers))}, steps: {count}, {seconds:.1f} s with compilation]",
        file=sys.stderr,
    )


def _parser() -> argparse.ArgumentParser:
    parser = command_line.parser(__doc__)
    command_line.add_generation_options(parser, ["Why is the sky blue?"])
    parser.add_argument("--float8-cache", action="store_true", help="store keys and values in 8 bits")
    search = parser.add_mutually_exclusive_group()
    search.add_argument("--beams", type=positive, help="search with this many beams")
    search.add_argument("--draft-tokens", type=positive, help="speculate this many tokens ahead")
    return parser


if __name__ == "__main__":
    main()
