"""Compiles GBNF, JSON Schema and Lark to constraints on one vocabulary."""

import json
import threading
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Protocol

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper, grammar_from

from llmsrv.engine.constraint import Constraint, next_mask
from llmsrv.engine.request import Vocabulary
from llmsrv.errors import RequestError

__all__ = ["Constraint", "GrammarTokenizer", "Grammars"]


class GrammarTokenizer(Vocabulary, Protocol):
    def encode(self, text: str, *, add_special: bool, parse_special: bool) -> list[int]: ...


class Grammars:
    """Any thread but the engine's may call it. A grammar that cannot be enforced raises RequestError."""

    def __init__(self, tokenizer: GrammarTokenizer) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._trie: LLTokenizer | None = None

    def gbnf(self, text: str) -> Constraint:
        return self.lark(grammar_from("gbnf", text))

    def json_schema(self, schema: Mapping[str, object] | bool) -> Constraint:
        return self.lark(f"start: %json {json.dumps({} if schema is True else schema)}")

    def lark(self, text: str) -> Constraint:
        with self._lock:
            self._trie = self._trie or LLTokenizer(TokenizerWrapper(_Source(self._tokenizer)))
        matcher = LLMatcher(self._trie, text, log_level=0)
        if matcher.is_error():
            raise RequestError(f"the grammar is not valid: {matcher.get_error()}")
        return Constraint(matcher, next_mask(matcher, len(self._tokenizer.pieces)))


class _Source(SimpleNamespace):
    def __init__(self, tokenizer: GrammarTokenizer) -> None:
        self.tokens, self.special_token_ids = list(tokenizer.pieces), list(tokenizer.control_ids)
        self.eos_token_id, self.bos_token_id = min(tokenizer.end_ids), None
        self._encode = tokenizer.encode

    def __call__(self, text: str) -> list[int]:
        return self._encode("" + text, add_special=False, parse_special=False)
