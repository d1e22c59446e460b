"""A grammar as trees of nodes. Nodes compare by identity, and may be shared."""

from collections.abc import Callable, Iterable, Iterator

from llmsrv.system.errors import RequestError

# The lexer's time for one token is cubic in this, and its own limits are checked too late.
MOST_OPTIONAL_IN_A_ROW = 500


class OverBudgetError(Exception):
    pass


class Budget:
    """Bounds work in steps and not in seconds, so that a grammar is treated the same under any load."""

    def __init__(self, steps: int) -> None:
        self._left = steps

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise OverBudgetError


class Node:
    def __init__(self, children: tuple["Node", ...] = (), *, regular: bool = True) -> None:
        self.children = children
        self.regular: bool = regular and all(child.regular for child in children)  # a regex could stand for it
        self.size: int = 1 + sum(child.size for child in children)  # with shared nodes counted each time
        self.depth: int = 1 + max((child.depth for child in children), default=0)
        self.skippable = 0  # if it plainly matches the empty text, how many optional parts it has


class Characters(Node):
    """One character from sorted, disjoint, inclusive ranges of code points."""

    def __init__(self, ranges: list[tuple[int, int]]) -> None:
        super().__init__()
        self.ranges = ranges


class Tokens(Node):
    """One token, whatever its text: one of `ids`, or if `negated` any other."""

    def __init__(self, ids: list[int], negated: bool) -> None:
        super().__init__(regular=False)
        self.ids, self.negated = ids, negated


class Reference(Node):
    def __init__(self, name: str) -> None:
        super().__init__(regular=False)
        self.name = name


class Series(Node):
    def __init__(self, children: tuple[Node, ...] = ()) -> None:
        super().__init__(children)
        run = 0
        for child in children:
            run = run + child.skippable if child.skippable else 0
            if run > MOST_OPTIONAL_IN_A_ROW:
                raise RequestError(
                    f"a grammar may have at most {MOST_OPTIONAL_IN_A_ROW} optional parts in a row; use `*`"
                )
        self.skippable = run if all(child.skippable for child in children) else 0


class Choice(Node):
    def __init__(self, children: tuple[Node, ...] = ()) -> None:
        super().__init__(children)
        self.skippable = max((child.skippable for child in children), default=0)


class Repeat(Node):
    def __init__(self, item: Node, least: int, most: int | None) -> None:
        super().__init__((item,))
        self.item, self.least, self.most = item, least, most
        self.skippable = item.skippable or (1 if least == 0 else 0)

    @property
    def loops(self) -> bool:
        return self.most != 1


class Lexeme(Node):
    """A regular part that is matched in one piece, unless it has had to be replaced by `parts`."""

    def __init__(self, pattern: Node) -> None:
        super().__init__(regular=False)
        self.pattern = pattern
        self.parts: Node | None = None


Rules = dict[str, Node]

# The constructors below keep these two out of the inside of other nodes.
EMPTY = Series()
NOTHING = Choice()


def series(items: Iterable[Node]) -> Node:
    flat: list[Node] = []
    for part in (part for item in items for part in (item.children if isinstance(item, Series) else (item,))):
        # `x? x? x?` is ambiguous, and `x{0,3}` is not.
        if isinstance(part, Repeat) and flat and isinstance(last := flat[-1], Repeat) and last.item is part.item:
            most = None if last.most is None or part.most is None else last.most + part.most
            flat[-1] = Repeat(part.item, last.least + part.least, most)
        else:
            flat.append(part)
    if NOTHING in flat:
        return NOTHING
    return Series(tuple(flat)) if len(flat) > 1 else flat[0] if flat else EMPTY


def choice(options: Iterable[Node]) -> Node:
    flat = dict.fromkeys(part for each in options for part in (each.children if isinstance(each, Choice) else (each,)))
    solid = tuple(option for option in flat if option is not EMPTY)
    node = Choice(solid) if len(solid) > 1 else solid[0] if solid else NOTHING
    return repeat(node, 0, 1) if EMPTY in flat else node


def repeat(item: Node, least: int, most: int | None) -> Node:
    if item is NOTHING and least:
        return NOTHING
    if item is NOTHING or item is EMPTY or most == 0:
        return EMPTY
    return item if least == most == 1 else Repeat(item, least, most)


def rebuilt(node: Node, change: Callable[[Node], Node]) -> Node:
    """Builds the same kind of node over changed children."""
    if isinstance(node, Repeat):
        return repeat(change(node.item), node.least, node.most)
    if isinstance(node, Series | Choice):
        return (series if isinstance(node, Series) else choice)([change(child) for child in node.children])
    return node


def references(node: Node) -> Iterator[str]:
    pending = [node]
    while pending:
        if isinstance(node := pending.pop(), Reference):
            yield node.name
        elif not node.regular:
            pending += node.children
