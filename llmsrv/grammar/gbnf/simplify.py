"""Rewrites rules, keeping their language, so that as much as possible is regular and nothing is a dead end."""

from collections import deque

from llmsrv.grammar.gbnf.nodes import (
    EMPTY,
    NOTHING,
    Budget,
    Choice,
    Node,
    Reference,
    Repeat,
    Rules,
    Series,
    choice,
    rebuilt,
    references,
    repeat,
    series,
)
from llmsrv.system.errors import RequestError

# A rule beyond these stays a rule, since inlining can double the size at every level.
_LARGEST_INLINED = 20_000
_DEEPEST_INLINED = 48


def simplify(rules: Rules, budget: Budget) -> Rules:
    rules = {name: _without_end_recursion(name, body, budget) for name, body in rules.items()}
    productive = _productive(rules, budget)
    if "root" not in productive:
        raise RequestError("the grammar matches no text: `root` never ends; give each recursive rule a way out")
    known: Rules = {name: NOTHING for name in rules if name not in productive}
    for name in _dependencies_first(rules):
        body = rules[name] = _substituted(rules[name], known, budget)
        if body.regular and body.size <= _LARGEST_INLINED and body.depth <= _DEEPEST_INLINED:
            known[name] = body
    return {name: rules[name] for name in _dependencies_first(rules)}


def _without_end_recursion(name: str, body: Node, budget: Budget) -> Node:
    """Rewrites `r ::= r x r | p r | r s | b` as `u (x u)*`, where `u` is `p* b s*`.

    Right recursion slows the parser, and the ambiguity of `r x r` makes it cubic.
    """
    leading, rest = _part_at_end(name, body, -1, budget)
    infix, prefix = _part_at_end(name, leading, 0, budget)
    suffix, base = _part_at_end(name, rest, 0, budget)
    body = series([repeat(prefix, 0, None), base, repeat(suffix, 0, None)])
    if infix is not NOTHING:
        body = repeat(body, 1, None) if infix is EMPTY else series([body, repeat(series([infix, body]), 0, None)])
    budget.spend(body.size)
    return body


def _part_at_end(name: str, node: Node, side: int, budget: Budget) -> tuple[Node, Node]:
    """Splits a node into the ways to match that have the rule itself at that side, with it left off, and the rest."""
    if node.regular:
        return NOTHING, node
    budget.spend(1 + len(node.children))
    if isinstance(node, Reference) and node.name == name:
        return EMPTY, NOTHING
    if isinstance(node, Series):
        loop, rest = _part_at_end(name, node.children[side], side, budget)
        if loop is not NOTHING:
            before, after = (node.children[:-1], ()) if side else ((), node.children[1:])
            return series([*before, loop, *after]), series([*before, rest, *after])
    elif isinstance(node, Choice) or (isinstance(node, Repeat) and not node.loops):
        loops, rests = zip(*[_part_at_end(name, option, side, budget) for option in node.children], strict=True)
        if any(loop is not NOTHING for loop in loops):
            return choice(loops), choice([*rests, EMPTY if isinstance(node, Repeat) else NOTHING])
    return NOTHING, node


def _productive(rules: Rules, budget: Budget) -> set[str]:
    """Finds the rules that match some finite text."""
    found: set[str] = set()

    def ends(node: Node) -> bool:
        budget.spend(1)
        if node.regular:
            return node is not NOTHING
        if isinstance(node, Reference):
            return node.name in found
        if isinstance(node, Repeat) and node.least == 0:
            return True
        return (any if isinstance(node, Choice) else all)(map(ends, node.children))

    waiting, count = _dependencies_first(rules), -1
    while count < len(found):
        count = len(found)
        for name in waiting:
            if name not in found and ends(rules[name]):
                found.add(name)
    return found


def _dependencies_first(rules: Rules) -> list[str]:
    """Lists the rules that root reaches, each after those that it uses, cycles aside."""
    order, seen = [], {"root"}
    path = deque([("root", references(rules["root"]))])
    while path:
        name = next((name for name in path[-1][1] if name not in seen), None)
        if name is None:
            order.append(path.pop()[0])
        else:
            seen.add(name)
            path.append((name, references(rules[name])))
    return order


def _substituted(node: Node, known: Rules, budget: Budget) -> Node:
    if node.regular:
        return node
    if isinstance(node, Reference):
        node = known.get(node.name, node)
        budget.spend(1 + len(node.children))
        return node
    return rebuilt(node, lambda child: _substituted(child, known, budget))
