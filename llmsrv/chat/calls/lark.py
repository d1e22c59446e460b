"""Writes grammars in llguidance's Lark.

llguidance's lexer is greedy and never backs up, and a lazy lexeme wins as soon as it matches. So text that may follow
free text is part of a lazy lexeme, and alternatives never split the same text into lexemes differently.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from llmsrv.chat.calls.phrases import ANY, ANY_CHARACTER, words
from llmsrv.chat.conversation import Schema
from llmsrv.grammar.grammars import LONGEST_LARK, MOST_LARK_PARTS, lark_problem
from llmsrv.grammar.trials import Trials

TEXT = "/(?s:.*)/"
# White space is bounded, since a weak model that may write it for ever often does.
SPACE = r"/[ \n]{1,4}/?"
COLON = "/: ?/"
COMMA = "/, ?/"
ANY_WORD = f"/{ANY_CHARACTER}{{1,128}}/"
MOST_ORDERED = 64  # the bits in the parameter of a rule

_LONGEST_DEPARTURE = 12
_JSON_LAYOUT = {"whitespace_flexible": False, "key_separator": ": ?", "item_separator": ", ?"}


class UnenforceableError(Exception):
    """A schema asks for something that no grammar here can hold a model to."""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


def _spelled(text: str) -> str:
    return f" {ANY_WORD} ".join(literal(part) if part else "" for part in text.split(ANY)).strip()


class Lark:
    """Collects rules. Each method returns an expression to use in other rules."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self.special_tokens = special_tokens
        self.shared_names: dict[tuple[type, str], str] = {}  # of the rules that several tools can use
        self.has_uncounted_members = False  # some object may repeat a member, or lack a required one
        tokens = sorted(special_tokens, key=len, reverse=True)
        self._token = re.compile(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})")
        self._rules: list[str] = []
        self._names: dict[tuple[str, bool], str] = {}
        self._terminals: dict[str, str] = {}
        self._count = 0
        self._length = 0
        self._parts = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules, ""])

    def reserve(self) -> str:
        """Returns a name for a rule that refers to itself."""
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, body: str) -> str:
        self._rules.append(f"{name}: {body}")
        self._length += len(self._rules[-1]) + 1
        if self._length > LONGEST_LARK:
            raise UnenforceableError(f"its grammar would be longer than {LONGEST_LARK} characters")
        self._parts += 1 if body.startswith("%json") else sum(map(self._rules[-1].count, "([:"))
        if self._parts > MOST_LARK_PARTS - 100:  # with room for the start rule
            raise UnenforceableError(f"its grammar would have more than {MOST_LARK_PARTS} rules and groups")
        return name

    def rule(self, body: str, *, lazy: bool = False) -> str:
        if (name := self._names.get((body, lazy))) is None:
            name = self._names[body, lazy] = self.reserve()
            self.define(f"{name}[lazy]" if lazy else name, body)
        return name

    def terminal(self, body: str) -> str:
        if (name := self._terminals.get(body)) is None:
            name = self._terminals[body] = self.define(self.reserve().upper(), body)
        return name

    def has_token(self, text: str) -> bool:
        return self._token.search(text) is not None

    def marker(self, text: str) -> str:
        """Matches a fixed text, in which each control token must be that token."""
        return self.ended("", text)

    def ended(self, pattern: str, text: str) -> str:
        """Matches a terminal's expression and then a fixed text. They are one lexeme up to the first control token."""
        lead, rest = self._split(text)
        if pattern or ANY in text:
            lead = f"{pattern} {lead}".strip() and self.terminal(f"{pattern} {lead}")
        return f"{lead} {rest}".strip()

    def _split(self, text: str) -> tuple[str, str]:
        """Gives expressions for the part of a text before its first control token, and for the rest."""
        lead, *rest = self._token.split(text)
        parts: list[str] = []
        for token, after in zip(rest[::2], rest[1::2], strict=True):
            parts += f"<[{self.special_tokens[token]}]>", _spelled(after)
        return _spelled(lead), " ".join(filter(None, parts))

    def phrase(self, text: str, *, needs_last: bool = True) -> str:
        """Matches a phrase, whose last word may be left out unless it `needs_last`."""
        parts = [" ".join([*[SPACE] * -(-word.space // 4), self.marker(word.text)]) for word in words(text)]
        if parts and not needs_last:
            parts[-1] = f"({parts[-1]})?"
        return " ".join(parts)

    def choice(self, choices: Iterable[str]) -> str:
        if not (choices := list(choices)):
            raise UnenforceableError("no value fits it")
        return self.rule(" | ".join(choices))

    def after_text(self, marker: str) -> str:
        """Matches any text and then a marker that has a control token."""
        return self.ended(TEXT, marker)

    def through(self, marker: str) -> str:
        """Matches any text and then the marker. A control token that is spelled out counts too, as for a parser."""
        spelled = self.rule(f"{TEXT} {literal(marker)}", lazy=True)
        return self.rule(f"{self.after_text(marker)} | {spelled}") if self.has_token(marker) else spelled

    def at_start(self, marker: str) -> str:
        """Matches white space and a marker, where any other text may come in their place."""
        if self.has_token(marker):
            return self.ended(r"/[ \n]{0,4}/", marker)
        return self.rule(f"{SPACE} {literal(marker)}", lazy=True)

    def departure(self, starts: Collection[str], *, is_spaced: bool) -> str:
        """Matches the shortest text that begins none of `starts`, as far as their first few characters tell."""

        def departing(texts: set[str], excluded: str = "") -> str:
            firsts = sorted({text[0] for text in texts})
            choices = ["/[^" + excluded + "".join(rf"\x{{{ord(first):x}}}" for first in firsts) + "]/"]
            for first in firsts:
                rests = {text[1:] for text in texts if text[0] == first}
                if "" not in rests:
                    choices.append(f"{literal(first)} {departing(rests)}")
            return either(choices)

        return self.terminal(departing({text[:_LONGEST_DEPARTURE] for text in starts}, r"\s" if is_spaced else ""))

    def any_order(self, members: Sequence[tuple[str, bool]], others: Sequence[str], comma: str) -> str:
        """Matches members in any order: each required one once, each other named one at most once, and any `others`.

        A rule's parameter has a bit for each named member that has been written. Members past its bits count as others.
        """
        ordered = [rule for rule, _ in sorted(members, key=lambda member: not member[1])]
        needed = min(sum(required for _, required in members), MOST_ORDERED)
        counted, others = ordered[:MOST_ORDERED], [*ordered[MOST_ORDERED:], *others]
        self.has_uncounted_members |= len(ordered) > MOST_ORDERED
        if not counted:
            return f"({self.choice(others)} ({comma} {self.choice(others)})*)?" if others else '""'
        if len(counted) == 1 and not others:
            return self.rule(counted[0]) if needed else f"{self.rule(counted[0])}?"
        member, rest = self.reserve(), self.reserve()
        choices = [
            f"{rule} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, rule in enumerate(map(self.rule, counted))
        ]
        self.define(f"{member}::_", " | ".join([*choices, *([f"{self.choice(others)} {rest}::_"] if others else [])]))
        may_end = f" %if is_ones([0:{needed}])" if needed else ""
        may_go_on = "" if others else f" %if not(is_ones([0:{len(counted)}]))"
        self.define(f"{rest}::_", f'""{may_end} | {comma} {member}::_{may_go_on}')
        return self.rule(f"{member}::0" if needed else f'{member}::0 | ""')

    def text_without(self, marker: str, limits: Iterable[str]) -> str:
        """Gives a terminal for text that lacks the marker, and matches the expressions in `limits`."""
        return self.terminal(" & ".join([TEXT, *limits, f"~({TEXT} {literal(marker)} {TEXT})"]))

    def excluding(self, pattern: str, texts: Collection[str]) -> str:
        return self.terminal(f"{pattern} & ~{either(map(literal, sorted(texts)))}" if texts else pattern)

    def json(self, schema: Schema) -> str:
        # A schema's own x-guidance could switch its constraints off.
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': _JSON_LAYOUT})}")


def problem_with(write: Callable[[Lark], str], trials: Trials) -> str:
    """Compiles what `write` writes, by itself and under the engine's limits, and says what is wrong, if anything."""
    lark = Lark({})
    try:
        source = lark.source(write(lark))
    except RecursionError:
        return "it is nested too deeply"
    except UnenforceableError as error:
        return str(error)
    return lark_problem(source, trials)
