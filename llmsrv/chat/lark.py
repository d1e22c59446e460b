"""Writes grammars in llguidance's Lark.

llguidance's lexer is greedy and never backs up, and a lazy lexeme wins as soon as it matches. So text that may follow
free text is part of a lazy lexeme, and alternatives never split the same text into lexemes differently.
"""

import json
from collections.abc import Callable, Iterable, Mapping

from llguidance import LLMatcher

from llmsrv.chat.conversation import Schema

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
        self._count = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules, ""])

    def reserve(self) -> str:
        """A name for a rule that refers to itself."""
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, body: str) -> str:
        self._rules.append(f"{name}: {body}")
        return name

    def rule(self, body: str, *, lazy: bool = False) -> str:
        if (name := self._names.get((body, lazy))) is None:
            name = self._names[body, lazy] = self.reserve()
            self.define(f"{name}[lazy]" if lazy else name, body)
        return name

    def terminal(self, body: str) -> str:
        return self.define(self.reserve().upper(), body)

    def marker(self, text: str) -> str:
        return f"<[{self.special_tokens[text]}]>" if text in self.special_tokens else literal(text)

    def through(self, marker: str, pattern: str = TEXT) -> str:
        """Text that matches the pattern, and then the marker."""
        if marker in self.special_tokens:
            return f"{pattern} {self.marker(marker)}"
        return self.rule(f"{pattern} {literal(marker)}", lazy=True)

    def json(self, schema: Schema) -> str:
        # A schema's own x-guidance could switch its constraints off.
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': _JSON_LAYOUT})}")

    def check(self, write: Callable[["Lark"], str]) -> None:
        """Compiles what `write` writes, apart from this grammar."""
        trial = Lark(self.special_tokens)
        try:
            failed, messages = LLMatcher.validate_grammar_with_warnings(trial.source(write(trial)))
        except (RecursionError, UnicodeError) as error:
            raise UnenforceableError("it is nested too deeply, or is not valid Unicode") from error
        if failed:
            raise UnenforceableError(messages[0].strip().partition("\n")[0][:200])
