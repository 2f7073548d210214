"""Speculative decoding, with drafts looked up in the text so far."""

import numpy as np
from fixed_batch import Prompts, Server, Steps, lengths_of, padded

_LONGEST_MATCH = 3


def speculate(server: Server, prompts: Prompts, draft_tokens: int) -> Steps:
    """Greedy decoding's tokens in fewer steps: each step checks a draft and keeps as much as was right."""
    pages, page_table = server.allocate(lengths_of(prompts) + server.max_tokens)
    logits, cache = server.prefill(prompts, pages, page_table)
    answers = np.asarray(logits.argmax(axis=-1))[:, None].tolist()
    yield [list(answer) for answer in answers]

    while not all(map(server.is_finished, answers)):
        texts = [[*prompt, *answer] for prompt, answer in zip(prompts, answers, strict=True)]
        # The last token is not cached yet, so it leads the draft. A finished sequence asks for nothing.
        queries = [
            [text[-1], *look_up(text, min(draft_tokens, server.max_tokens - len(answer) - 1))]
            if not server.is_finished(answer)
            else []
            for text, answer in zip(texts, answers, strict=True)
        ]
        # Rejected tokens need no clean-up: they lie past the next step's length, or it overwrites them.
        query_lengths = lengths_of(queries)
        lengths = lengths_of(texts) - 1 + query_lengths
        logits, cache = server.decode(
            padded(queries, 1 + draft_tokens), cache, lengths, page_table, query_lengths
        )
        choices = np.asarray(logits.argmax(axis=-1)).tolist()
        gained = [_accepted(*row, server.stop_tokens) for row in zip(queries, choices, strict=True)]
        answers = [answer + new for answer, new in zip(answers, gained, strict=True)]
        yield gained


def look_up(text: list[int], count: int) -> list[int]:
    """Up to `count` tokens that followed the end of `text` when it last occurred. Longer matches win."""
    for size in range(_LONGEST_MATCH, 0, -1):
        for end in range(len(text) - 1, size - 1, -1):
            if text[end - size : end] == text[-size:]:
                return text[end : end + count]
    return []


def _accepted(query: list[int], choices: list[int], stop_tokens: frozenset[int]) -> list[int]:
    """The model's choices up to and including the first that departs from the draft."""
    for i, (choice, drafted) in enumerate(zip(choices, query[1:], strict=False)):
        if choice != drafted or choice in stop_tokens:
            return choices[: i + 1]
    return choices[: len(query)]
