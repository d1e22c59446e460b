"""Chooses which regular parts of a grammar llguidance may match in one piece.

Its lexer is many times faster than its parser, but greedy: it reads on while any expected lexeme can take the next
byte, and never goes back. So lexeme B *overruns* lexeme A, and loses a reading, if both can start at the same place,
and B can take a whole match of A and then a byte that may follow A. Lexemes start as long as possible, and one that
overruns is split until none does. A single character never overruns.

Sets of characters are integers with a bit for each first byte in UTF-8. That can only find too many overruns.
"""

from collections import deque
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from llmsrv.grammar.gbnf.nodes import (
    Budget,
    Characters,
    Choice,
    Lexeme,
    Node,
    Reference,
    Repeat,
    Rules,
    Series,
    choice,
    rebuilt,
    repeat,
    series,
)

_NO_CHARACTER = 1 << 256  # a token, or the start of the text


class _Ends(NamedTuple):
    nullable: bool
    first: int
    last: int


class _Context(NamedTuple):
    """The characters that may come just before and just after a node."""

    before: int
    after: int


def choose_lexemes(rules: Rules, budget: Budget) -> Rules:
    rules = {name: _with_longest_lexemes(body) for name, body in rules.items()}
    surroundings = _Surroundings(rules, budget)
    pending = deque(surroundings.of_lexemes())
    settled: list[_Automaton] = []
    while pending:
        lexeme, context = pending.popleft()
        if not context.after & ~_NO_CHARACTER and not pending and not settled:
            break  # the usual case of a grammar that is one lexeme, however large
        new = _Automaton(lexeme, context, budget)
        budget.spend(len(settled) // 4)
        rivals = [old for old in settled if old.context.before & context.before and old.first & new.first]
        cut = next((cut for other in (new, *rivals) if (cut := new.overrun_of(other)) is not None), None)
        if cut is None:
            cuts = {old: cut for old in rivals if (cut := old.overrun_of(new)) is not None}
            settled = [old for old in (*settled, new) if old not in cuts]
        else:
            cuts = {new: cut}
        for each, cut in cuts.items():
            each.lexeme.parts = parts = _split(each.lexeme.pattern, cut)
            pending += [(leaf, at) for leaf, at in surroundings.leaves(parts, each.context) if isinstance(leaf, Lexeme)]
    return rules


def _with_longest_lexemes(node: Node) -> Node:
    if node.regular:
        return Lexeme(node)
    if isinstance(node, Series):
        parts: list[Node] = []
        for regular, run in groupby(node.children, lambda child: child.regular):
            items = list(run)
            parts += map(_with_longest_lexemes, [series(items)] if regular else items)
        return series(parts)
    starred = isinstance(node, Repeat) and (node.least, node.most) == (0, None)
    options = node.children[0] if starred else node
    if not isinstance(options, Choice) or not any(option.regular for option in options.children):
        return rebuilt(node, _with_longest_lexemes)
    plain = choice(option for option in options.children if option.regular)
    others = choice([_with_longest_lexemes(option) for option in options.children if not option.regular])
    if not starred:
        return choice([Lexeme(plain), others])
    # (text | element)* is text* (element text*)*, in which a whole run of text is one lexeme.
    text = repeat(plain, 0, None)
    return series([Lexeme(text), repeat(series([others, Lexeme(text)]), 0, None)])


def _split(pattern: Node, cut: int) -> Node:
    if isinstance(pattern, Series):
        cut = max(cut, 1)
        return series([Lexeme(series(pattern.children[:cut])), Lexeme(series(pattern.children[cut:]))])
    return rebuilt(pattern, Lexeme)


def _first_bytes(node: Characters) -> int:
    found = 0
    for low, high in node.ranges:
        found |= (2 << chr(high).encode()[0]) - (1 << chr(low).encode()[0])
    return found


class _Surroundings:
    """Works out what each part of a grammar can begin and end with, and what can stand next to it."""

    def __init__(self, rules: Rules, budget: Budget) -> None:
        self._rules, self._budget = rules, budget
        self._pattern_ends: dict[Node, _Ends] = {}
        self._rule_ends = dict.fromkeys(rules, _Ends(False, 0, 0))
        previous = None
        while previous != self._rule_ends:
            previous = dict(self._rule_ends)
            for name, body in rules.items():
                self._rule_ends[name] = self._ends(body)

    def of_lexemes(self) -> list[tuple[Lexeme, _Context]]:
        contexts = dict.fromkeys(self._rules, _Context(0, 0)) | {"root": _Context(_NO_CHARACTER, 0)}
        previous, found = None, []
        while previous != contexts:
            previous, found = dict(contexts), list[tuple[Lexeme, _Context]]()
            for name, body in reversed(self._rules.items()):
                for leaf, context in self.leaves(body, contexts[name]):
                    if isinstance(leaf, Lexeme):
                        found.append((leaf, context))
                    elif isinstance(leaf, Reference):
                        old = contexts[leaf.name]
                        contexts[leaf.name] = _Context(old.before | context.before, old.after | context.after)
        return found

    def leaves(self, node: Node, context: _Context) -> Iterator[tuple[Node, _Context]]:
        if isinstance(node, Series):
            ends = [self._ends(child) for child in node.children]
            befores, afters = [context.before], [context.after]
            for ahead, behind in zip(ends[:-1], ends[:0:-1], strict=True):
                befores.append(ahead.last | befores[-1] if ahead.nullable else ahead.last)
                afters.append(behind.first | afters[-1] if behind.nullable else behind.first)
            for child, before, after in zip(node.children, befores, reversed(afters), strict=True):
                yield from self.leaves(child, _Context(before, after))
        elif isinstance(node, Repeat) and node.loops:
            _, first, last = self._ends(node.item)
            yield from self.leaves(node.item, _Context(context.before | last, context.after | first))
        elif node.children:
            for child in node.children:
                yield from self.leaves(child, context)
        else:
            yield node, context

    def _ends(self, node: Node) -> _Ends:
        self._budget.spend(1)
        if isinstance(node, Reference):
            return self._rule_ends[node.name]
        if isinstance(node, Lexeme):
            node = node.pattern
        if not node.regular:
            return self._combined_ends(node)
        if node not in self._pattern_ends:
            self._pattern_ends[node] = self._combined_ends(node)
        return self._pattern_ends[node]

    def _combined_ends(self, node: Node) -> _Ends:
        if isinstance(node, Repeat):
            nullable, first, last = self._ends(node.item)
            return _Ends(nullable or node.least == 0, first, last)
        if not isinstance(node, Series | Choice):
            both = _first_bytes(node) if isinstance(node, Characters) else _NO_CHARACTER
            return _Ends(False, both, both)
        nullable, first, last = isinstance(node, Series), 0, 0
        for child in map(self._ends, node.children):
            if isinstance(node, Series):
                if nullable:
                    first |= child.first
                last = child.last | last if child.nullable else child.last
                nullable &= child.nullable
            else:
                nullable, first, last = nullable or child.nullable, first | child.first, last | child.last
        return _Ends(nullable, first, last)


class _Automaton:
    """A lexeme with a state for each character in its pattern. Counted repeats are taken to be endless."""

    def __init__(self, lexeme: Lexeme, context: _Context, budget: Budget) -> None:
        self.lexeme, self.context, self._budget = lexeme, context, budget
        pattern = lexeme.pattern
        budget.spend(2 * pattern.size)
        self._bytes = [0]  # that lead into each state; state 0 is the start
        self._successors: list[set[int]] = [set()]
        self._items = [0]  # which item of the pattern, if it is a series, each state lies in
        states = {0}
        for place, item in enumerate(pattern.children if isinstance(pattern, Series) else (pattern,)):
            states = self._add(item, states)
            self._items += [place] * (len(self._bytes) - len(self._items))
        self._finals = states - {0}
        self.first = 0
        for state in self._successors[0]:
            self.first |= self._bytes[state]

    def overrun_of(self, other: "_Automaton") -> int | None:
        """Finds the item of this lexeme's pattern that can take a byte from what follows the other, if any can."""
        pending, seen = deque([(0, 0)]), set[tuple[int, int]]()
        while pending:
            mine, theirs = pending.popleft()
            self._budget.spend(1 + len(self._successors[mine]) * (1 + len(other._successors[theirs])) // 8)
            for state in sorted(self._successors[mine]):
                taken = self._bytes[state]
                if theirs in other._finals and taken & other.context.after:
                    return self._items[state]
                for their_next in other._successors[theirs]:
                    if taken & other._bytes[their_next] and (state, their_next) not in seen:
                        seen.add((state, their_next))
                        pending.append((state, their_next))
        return None

    def _add(self, node: Node, sources: set[int]) -> set[int]:
        """Adds the states of a node that comes after `sources`, and returns those in which it can end."""
        self._budget.spend(len(sources) // 4)
        if isinstance(node, Characters):
            state = len(self._bytes)
            self._budget.spend(len(node.ranges) // 2)
            self._bytes.append(_first_bytes(node))
            self._successors.append(set())
            for source in sources:
                self._successors[source].add(state)
            return {state}
        if isinstance(node, Choice):
            return set().union(*[self._add(option, sources) for option in node.children])
        if isinstance(node, Repeat):
            start = len(self._bytes)
            finals = self._add(node.item, sources)
            if node.loops:
                firsts = {state for state in self._successors[min(sources)] if state >= start}
                self._budget.spend((len(finals) * len(firsts) + len(self._successors[min(sources)])) // 8)
                for state in finals - sources:
                    self._successors[state] |= firsts
            return finals if node.least else finals | sources
        for item in node.children:
            sources = self._add(item, sources)
        return sources
