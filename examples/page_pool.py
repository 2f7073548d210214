"""Which pages of the cache are in use, and which of them hold a prefix that another prompt can share."""

from collections.abc import Sequence
from typing import NamedTuple

# The page before, or None, and the page's own tokens. Keys and values depend on all earlier tokens, and the page
# before stands for those. It cannot be freed first, because whoever holds a page holds the ones before it.
_Contents = tuple[int | None, tuple[int, ...]]


class Reservation(NamedTuple):
    pages: list[int]
    shared_tokens: int  # The pages of these first tokens were written by another sequence, and are only read.


class PagePool:
    def __init__(self, pages: int, page_size: int) -> None:
        self._page_size = page_size
        self._free = list(reversed(range(pages)))
        self._holders = [0] * pages
        self._page_with: dict[_Contents, int] = {}
        self._contents_of: dict[int, _Contents] = {}

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def reserve(self, prompt: Sequence[int], count: int) -> Reservation | None:
        """`count` pages for a sequence that starts with `prompt`, or None if too few are free.

        The prompt's full pages are on offer at once, so the caller must write it before it reserves again,
        or in the same step.
        """
        shared = self._find_prefix(prompt[:-1])  # The last token must run, since its logits are not cached.
        if count - len(shared) > len(self._free):
            return None
        pages = shared + [self._free.pop() for _ in range(count - len(shared))]
        for page in pages:
            self._holders[page] += 1
        for index in range(len(shared), len(prompt) // self._page_size):
            contents = self._contents(prompt, pages, index)
            if contents not in self._page_with:
                self._page_with[contents], self._contents_of[pages[index]] = pages[index], contents
        return Reservation(pages, len(shared) * self._page_size)

    def release(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free.append(page)
                if page in self._contents_of:
                    del self._page_with[self._contents_of.pop(page)]

    def _find_prefix(self, tokens: Sequence[int]) -> list[int]:
        pages: list[int] = []
        for index in range(len(tokens) // self._page_size):
            if (page := self._page_with.get(self._contents(tokens, pages, index))) is None:
                break
            pages.append(page)
        return pages

    def _contents(self, tokens: Sequence[int], pages: Sequence[int], index: int) -> _Contents:
        start = index * self._page_size
        return pages[index - 1] if index else None, tuple(tokens[start : start + self._page_size])
