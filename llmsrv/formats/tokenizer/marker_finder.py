"""Finds a vocabulary's markers in text. Helper processes import this, so it does not import the tokenizer library."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator

_CHUNK = 1 << 16  # characters searched in one call, which holds the GIL
_LONGEST_SHARED = 64  # bounds the nesting of the pattern


class MarkerFinder:
    """A search for a set of markers. Threads may share it, and it can be pickled."""

    def __init__(self, spellings: Collection[str]) -> None:
        self._pattern = re.compile(_longest_of(sorted(spellings)) if spellings else "(?!)")
        self._longest = max(map(len, spellings), default=0)

    def __call__(self, text: str) -> Iterator[tuple[int, int]]:
        """Yields the start and the end of each marker, as the encoder would find them."""
        place = 0
        while match := self.search(text, place):
            yield match.span()
            place = match.end()

    def search(self, text: str, place: int) -> re.Match[str] | None:
        while place < len(text):
            match = self._pattern.search(text, place, place + _CHUNK + self._longest)
            place += _CHUNK
            if match and match.start() < place:
                return match
        return None


def _longest_of(texts: Iterable[str], depth: int = 0) -> str:
    """Writes a pattern for sorted texts as a trie, since a vocabulary may have thousands that begin alike."""
    if depth == _LONGEST_SHARED:
        return f"(?:{'|'.join(map(re.escape, sorted(texts, key=len, reverse=True)))})"
    branches = [
        re.escape(first) + _longest_of([text[1:] for text in alike], depth + 1) if first else ""
        for first, alike in itertools.groupby(texts, key=lambda text: text[:1])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(reversed(branches))})"
