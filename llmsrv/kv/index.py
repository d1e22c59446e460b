"""Finds computed pages by their keys: for each root, a tree in which each page hangs from the page before it."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from operator import attrgetter

from llmsrv.backend import PAGE_TOKENS
from llmsrv.kv.pool import Page
from llmsrv.kv.slots import Held
from llmsrv.kv.tenants import PLAIN_ROOT, Root

Keys = tuple[int, ...]

_MOST_BRANCHES = 32


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    """Counts the leading items that two sequences share."""
    low, high = 0, min(len(a), len(b))
    while low < high:  # halving keeps the comparisons in C
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low


@dataclass(slots=True, eq=False)
class _Node:
    keys: Keys  # fewer than a page only in a leaf
    page: Page
    parent: "_Node | Root"
    children: list["_Node"] = field(default_factory=list)  # sorted by keys; none begins another

    def place_of(self, keys: Keys) -> int:
        return bisect_left(self.children, keys, key=attrgetter("keys"))

    def closest(self, keys: Keys) -> tuple["_Node | None", int]:
        """Finds the child that shares most of these keys, and how many. In sorted order it is a neighbour."""
        place = self.place_of(keys)
        best, shared = None, 0
        for child in reversed(self.children[max(0, place - 1) : place + 1]):
            if child.keys == keys:
                return child, len(keys)
            if (length := common_length(child.keys, keys)) > shared:
                best, shared = child, length
        return best, shared


@dataclass(frozen=True, slots=True)
class Match:
    pages: list[Page]  # the last may match only in part
    length: int


@dataclass(slots=True)
class Hold:
    """What some slots' conversations have of one page."""

    length: int = 0  # the most of its keys that any of them has
    slots: int = 0  # a bit for each


class PrefixIndex:
    def __init__(self) -> None:
        self._tops: dict[Root, _Node] = {}  # these have no keys, and go with their last child
        self._nodes: dict[Page, _Node] = {}

    def __contains__(self, page: Page) -> bool:
        return page in self._nodes

    def match(self, keys: Sequence[int], limit: int, root: Root = PLAIN_ROOT) -> Match:
        """Finds the longest computed prefix of keys[:limit]."""
        return self._match_on(root, [], keys, limit)

    def goes_on(self, match: Match, least: int, root: Root = PLAIN_ROOT) -> bool:
        """Tells whether a cached sequence has at least so many keys past a match. It tries only a few branches."""
        node = self._nodes[match.pages[-1]] if match.pages else self._tops.get(root)
        level, start = [node] if node else [], (len(match.pages) - 1) * PAGE_TOKENS
        while level:
            if start + max(len(each.keys) for each in level) >= match.length + least:
                return True
            level = list(islice(chain.from_iterable(each.children for each in level), _MOST_BRANCHES))
            start += PAGE_TOKENS
        return False

    def holds(self, conversations: Iterable[Held]) -> dict[Page, Hold]:
        """Finds the pages of many conversations, and walks what they share only once."""
        holds: dict[Page, Hold] = {}  # each after the page before it
        last, pages = None, list[Page]()
        for each in sorted(conversations, key=attrgetter("root", "keys")):
            shared = common_length(last.keys, each.keys) if last and last.root == each.root else 0
            del pages[shared // PAGE_TOKENS :]
            known = len(pages)
            match = self._match_on(each.root, pages, each.keys, len(each.keys))
            for page in pages[known:]:
                holds.setdefault(page, Hold())
            if pages:
                end = holds[pages[-1]]
                end.length = max(end.length, match.length - (len(pages) - 1) * PAGE_TOKENS)
                end.slots |= 1 << each.slot
            del pages[match.length // PAGE_TOKENS :]
            last = each
        for page, hold in reversed(holds.items()):
            if before := self.before(page):
                holds[before].length = PAGE_TOKENS
                holds[before].slots |= hold.slots
        return holds

    def first_pages(self, tenant: str) -> Iterator[tuple[Root, Page]]:
        for root, top in list(self._tops.items()):
            if root.tenant == tenant:
                yield from [(root, child.page) for child in top.children]

    def before(self, page: Page) -> Page | None:
        parent = self._parent(self._nodes[page])
        return parent.page if parent.keys else None

    def path_to(self, page: Page) -> tuple[Root, list[Page]]:
        """Gives the root of a page, and all pages from there up to and with it."""
        pages, node = [], self._nodes[page]
        while isinstance(node.parent, _Node):
            pages.append(node.page)
            node = node.parent
        return node.parent, pages[::-1]

    def following(self, page: Page) -> list[Page]:
        return [child.page for child in self._nodes[page].children]

    def keys_of(self, page: Page) -> Keys:
        return self._nodes[page].keys

    def insert(self, after: Page | Root, keys: Keys, page: Page) -> tuple[Page, list[Page]]:
        """Returns the page that now stands for these keys, which may be an older one, and any page it replaces."""
        closest, shared = self._node_of(after).closest(keys)
        if closest and shared == len(keys):
            return closest.page, []
        replaced = self.remove(closest.page) if closest and shared == len(closest.keys) else []
        parent = self._node_of(after)
        node = self._nodes[page] = _Node(keys, page, parent)
        parent.children.insert(parent.place_of(keys), node)
        return page, replaced

    def remove(self, page: Page) -> list[Page]:
        """Takes out a page and all that follow from it, and returns them."""
        node = self._nodes[page]
        parent = self._parent(node)
        del parent.children[parent.place_of(node.keys)]
        if isinstance(parent.parent, Root) and not parent.children:
            del self._tops[parent.parent]
        removed = [node]
        for each in removed:
            removed += each.children
            each.children = []  # a long chain would otherwise wait for the garbage collector
            del self._nodes[each.page]
        return [each.page for each in removed]

    def _match_on(self, root: Root, pages: list[Page], keys: Sequence[int], limit: int) -> Match:
        """Goes on from whole pages that are known to match, and appends to them."""
        node, length = self._nodes[pages[-1]] if pages else self._tops.get(root), len(pages) * PAGE_TOKENS
        while node and length % PAGE_TOKENS == 0 and length < limit:
            node, shared = node.closest(tuple(keys[length : min(limit, length + PAGE_TOKENS)]))
            if node:
                pages.append(node.page)
                length += shared
        return Match(pages, length)

    def _node_of(self, place: Page | Root) -> _Node:
        if isinstance(place, Page):
            return self._nodes[place]
        return self._tops.get(place) or self._tops.setdefault(place, _Node((), Page(-1), place))

    @staticmethod
    def _parent(node: _Node) -> _Node:
        assert isinstance(node.parent, _Node)
        return node.parent
