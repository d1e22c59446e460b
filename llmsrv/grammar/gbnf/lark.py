"""Writes rules as Lark, a line for each node, so that nothing nests."""

from collections import deque
from itertools import groupby
from typing import NamedTuple

from llmsrv.grammar.gbnf.nodes import EMPTY, Characters, Choice, Lexeme, Node, Reference, Repeat, Rules, Tokens
from llmsrv.system.errors import RequestError

MOST_SYMBOLS = 20_000


class Lark(NamedTuple):
    text: str
    symbols: int  # that the parser sees, which is those outside terminals


def write_lark(rules: Rules) -> Lark:
    """Writes the rules with a terminal for each Lexeme, and one for each character outside a Lexeme."""
    names: dict[tuple[Node, bool], str] = {}
    unwritten: deque[tuple[Node, bool]] = deque()

    def symbol(node: Node, in_terminal: bool) -> str:
        if isinstance(node, Lexeme):
            return symbol(node.parts, False) if node.parts else symbol(node.pattern, node.pattern is not EMPTY)
        if isinstance(node, Reference):
            node = rules[node.name]
        elif isinstance(node, Characters):
            return f"/{_regex(node)}/"
        elif isinstance(node, Tokens):
            return f"<[{'^' if node.negated else ''}{','.join(map(str, node.ids))}]>"
        if (key := (node, in_terminal)) not in names:
            names[key] = f"{'T' if in_terminal else 'r'}{len(names)}"
            unwritten.append(key)
        return names[key]

    def definition(node: Node, in_terminal: bool) -> str:
        if isinstance(node, Repeat):
            return f"{symbol(node.item, in_terminal)}{_operator(node)}"
        if isinstance(node, Choice):
            return " | ".join(symbol(option, in_terminal) for option in node.children)
        if not node.children:
            return "" if node is EMPTY else symbol(node, in_terminal)
        parts: list[str] = []
        for joined, run in groupby(node.children, lambda child: in_terminal and isinstance(child, Characters)):
            symbols = [symbol(child, in_terminal) for child in run]
            parts += ["/" + "".join(each[1:-1] for each in symbols) + "/"] if joined else symbols
        return " ".join(parts)

    lines = [f"start: {symbol(Reference('root'), False)}"]
    symbols = 0
    while unwritten:
        node, in_terminal = key = unwritten.popleft()
        symbols += 0 if in_terminal else len(node.children) or 1
        if symbols > MOST_SYMBOLS:
            raise RequestError(f"the grammar is too complex: its recursive rules may have {MOST_SYMBOLS} parts at most")
        lines.append(f"{names[key]}: {definition(*key)}")
    return Lark("\n".join(lines), symbols)


def _operator(node: Repeat) -> str:
    short = {(0, 1): "?", (0, None): "*", (1, None): "+"}
    return short.get((node.least, node.most)) or f"{{{node.least},{node.most or ''}}}"


def _regex(node: Characters) -> str:
    def spell(code: int) -> str:
        return chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:x}}}"

    spans = [spell(low) if low == high else f"{spell(low)}-{spell(high)}" for low, high in node.ranges]
    return spans[0] if len(spans) == 1 and "-" not in spans[0] else f"[{''.join(spans)}]"
