"""Writes grammars in llguidance's Lark.

llguidance's lexer is greedy and never backs up, and a lazy lexeme wins as soon as it matches. So text that may follow
free text is part of a lazy lexeme, and alternatives never split the same text into lexemes differently.
"""

import json
from collections.abc import Callable, Collection, Iterable, Mapping

from llmsrv.chat.conversation import Schema
from llmsrv.grammar.grammars import LONGEST_LARK, lark_problem
from llmsrv.grammar.trials import Trials

TEXT = "/(?s:.*)/"
# White space is bounded, since a weak model that may write it for ever often does.
SPACE = r"/[ \n]{1,4}/?"
COLON = "/: ?/"
COMMA = "/, ?/"
_JSON_LAYOUT = {"whitespace_flexible": False, "key_separator": ": ?", "item_separator": ", ?"}


class UnenforceableError(Exception):
    """A schema asks for something that no grammar here can hold a model to."""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


class Lark:
    """Collects rules. Each method returns an expression to use in other rules."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self.special_tokens = special_tokens
        self._rules: list[str] = []
        self._names: dict[tuple[str, bool], str] = {}
        self._terminals: dict[str, str] = {}
        self._count = 0
        self._length = 0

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

    def marker(self, text: str) -> str:
        return f"<[{self.special_tokens[text]}]>" if text in self.special_tokens else literal(text)

    def choice(self, choices: Iterable[str]) -> str:
        if not (choices := list(choices)):
            raise UnenforceableError("no value fits it")
        return self.rule(" | ".join(choices))

    def through(self, marker: str) -> str:
        """Matches any text and then the marker. A control token that is spelled out counts too, as for a parser."""
        spelled = self.rule(f"{TEXT} {literal(marker)}", lazy=True)
        return f"({TEXT} {self.marker(marker)} | {spelled})" if marker in self.special_tokens else spelled

    def text_without(self, marker: str, limits: Iterable[str], *, then_marker: bool = False) -> str:
        """Matches text that lacks the marker. The result is a terminal, unless it is to end in a control token."""
        text = self.terminal(" & ".join([TEXT, *limits, f"~({TEXT} {literal(marker)} {TEXT})"]))
        if not then_marker:
            return text
        if marker in self.special_tokens:
            return f"{text} {self.marker(marker)}"
        return self.terminal(f"{text} {literal(marker)}")

    def excluding(self, pattern: str, words: Collection[str]) -> str:
        return self.terminal(f"{pattern} & ~{either(map(literal, sorted(words)))}" if words else pattern)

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
