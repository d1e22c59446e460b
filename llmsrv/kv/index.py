"""Finds computed pages by their tokens: a tree in which each page hangs from the page before it."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from llmsrv.graph import PAGE_TOKENS
from llmsrv.kv.pool import Page

Tokens = tuple[int, ...]


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    """How many leading tokens two sequences of one type share."""
    low, high = 0, min(len(a), len(b))
    while low < high:  # halving keeps the comparisons in C
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low


@dataclass(slots=True, eq=False)
class _Node:
    tokens: Tokens  # fewer than a page only in a leaf
    page: Page
    parent: "_Node | None"
    children: list["_Node"] = field(default_factory=list)  # sorted by tokens; none begins another

    def place_of(self, tokens: Tokens) -> int:
        return bisect_left(self.children, tokens, key=attrgetter("tokens"))

    def closest(self, tokens: Tokens) -> tuple["_Node | None", int]:
        """The child that shares most with these tokens, and how many. In sorted order it is a neighbour."""
        place = self.place_of(tokens)
        best, shared = None, 0
        for child in reversed(self.children[max(0, place - 1) : place + 1]):
            if child.tokens == tokens:
                return child, len(tokens)
            if (length := common_length(child.tokens, tokens)) > shared:
                best, shared = child, length
        return best, shared


@dataclass(frozen=True, slots=True)
class Match:
    pages: list[Page]  # the last may match only in part
    length: int


class PrefixIndex:
    def __init__(self) -> None:
        self._root = _Node((), Page(-1), None)
        self._nodes: dict[Page, _Node] = {}

    def __contains__(self, page: Page) -> bool:
        return page in self._nodes

    def match(self, tokens: Sequence[int], limit: int) -> Match:
        """The longest computed prefix of tokens[:limit]."""
        node, pages, length = self._root, [], 0
        while length % PAGE_TOKENS == 0 and length < limit:
            child, shared = node.closest(tuple(tokens[length : min(limit, length + PAGE_TOKENS)]))
            if child is None:
                break
            node = child
            pages.append(child.page)
            length += shared
        return Match(pages, length)

    def insert(self, after: Page | None, tokens: Tokens, page: Page) -> tuple[Page, list[Page]]:
        """Returns the page that now stands for these tokens, which may be an older one, and any page it replaces."""
        parent = self._nodes[after] if after else self._root
        closest, shared = parent.closest(tokens)
        if closest and shared == len(tokens):
            return closest.page, []
        replaced = self.remove(closest.page) if closest and shared == len(closest.tokens) else []
        node = self._nodes[page] = _Node(tokens, page, parent)
        parent.children.insert(parent.place_of(tokens), node)
        return page, replaced

    def remove(self, page: Page) -> list[Page]:
        """Takes out a page and all that follow from it, and returns them."""
        node = self._nodes[page]
        assert node.parent
        del node.parent.children[node.parent.place_of(node.tokens)]
        removed = [node]
        for each in removed:
            removed += each.children
            each.children = []  # a long chain would otherwise wait for the garbage collector
            del self._nodes[each.page]
        return [each.page for each in removed]
