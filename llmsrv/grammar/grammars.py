"""Compiles GBNF, JSON Schema and Lark to constraints on one vocabulary."""

import json
import re
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from llmsrv.grammar.constraint import Constraint, next_mask
from llmsrv.grammar.gbnf import gbnf_to_lark
from llmsrv.grammar.schema.fit import fit_schema
from llmsrv.grammar.schema.grammar_text import LONGEST_PATTERN, schema_text
from llmsrv.grammar.schema.references import Schema
from llmsrv.grammar.trials import OutOfTimeError, Trials
from llmsrv.grammar.vocabulary import Vocabulary
from llmsrv.grammar.watch import WholeText
from llmsrv.system.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLTokenizer

__all__ = ["Constraint", "Grammars", "lark_problem"]

LONGEST_GBNF = 2**18
LONGEST_LARK = 2**20
MOST_LARK_PARTS = 50_000

_STEP_COMPARISONS = 500_000_000  # for one token, past which its request fails
_LIGHT_SECONDS = 0.02  # to compile

# llguidance recurses along chains of rules and references. The limits above keep it well within this much stack,
# which is address space until it is touched.
_STACK_BYTES = 2**29
_stack_size_lock = threading.Lock()

_LARK_PART = re.compile(r'%json\s*|"(?:[^"\\\n]|\\.)*+"?|(?://|#).*|/(?:[^/\\]|\\.)*+/?|<[^<>\s]*+>|[(\[:]')


class Grammars:
    """Compiles one vocabulary's grammars, on any thread but the engine's. One that it refuses raises RequestError."""

    def __init__(self, tokenizer: Vocabulary) -> None:
        self._vocabulary = tokenizer
        self._lock = threading.Lock()
        self._trie: LLTokenizer | None = None

    def index_vocabulary(self) -> "LLTokenizer":
        """Builds the vocabulary's trie, once. That holds the GIL throughout, so a server does it before it serves."""
        from llmsrv.grammar.compiler import build_trie  # a model that writes no text need not pay for the import

        vocabulary = self._vocabulary
        with self._lock:
            self._trie = self._trie or build_trie(vocabulary.pieces, vocabulary.control_ids | vocabulary.end_ids)
            return self._trie

    def gbnf(self, text: str) -> Constraint:
        _check_length("a grammar", text, LONGEST_GBNF)
        lark, symbols = gbnf_to_lark(text, self._vocabulary.pieces, self._vocabulary.end_ids)
        # The parser compares each new item with the others at its place, of which a larger grammar can have more.
        return self._compile("the grammar", _affordable(lark), _STEP_COMPARISONS // symbols)

    def json_schema(self, schema: Mapping[str, object] | bool) -> Constraint:
        """Holds a text to as much of the schema as a grammar can. The constraint's `watch` is for the rest."""
        trials = Trials()
        latest: dict[str, Constraint] = {}

        def problem(candidate: Schema) -> str:
            latest.clear()
            try:
                lark = _json_grammar(candidate)
            except RequestError as error:
                return str(error)
            if found := trials.compile(lark):
                return found
            started = time.monotonic()
            try:
                latest[lark] = self._compile("it", lark)  # a pattern can be too complex for a real vocabulary alone
            except RequestError as error:
                return str(error)
            finally:
                trials.charge(time.monotonic() - started)
            return ""

        try:
            held, needs_check = fit_schema(schema, problem, trials)
        except OutOfTimeError:
            raise
        except RequestError as error:
            raise RequestError(f"the JSON Schema cannot be enforced: {error}") from None
        lark = _json_grammar(held)
        constraint = latest.get(lark) or self._compile("the JSON Schema", lark)
        return replace(constraint, watch=partial(WholeText, json.dumps(schema))) if needs_check else constraint

    def lark(self, text: str) -> Constraint:
        """Compiles llguidance's dialect, with its greedy lexer. Each `%json` must be one that a grammar holds whole."""
        return self._compile("the grammar", _affordable(_with_checked_schemas(text)))

    def _compile(self, subject: str, lark: str, most_step_items: int = _STEP_COMPARISONS) -> Constraint:
        from llmsrv.grammar.compiler import STEP_ITEMS, new_matcher, problem_of

        trie = self.index_vocabulary()

        def build() -> Constraint:
            started = time.thread_time()
            matcher = new_matcher(trie, lark, min(STEP_ITEMS, most_step_items))
            mask = next_mask(matcher, self._vocabulary.end_ids, len(self._vocabulary.pieces))
            if problem := problem_of(matcher):
                raise RequestError(f"{subject} cannot be enforced: {problem}")
            is_heavy = time.thread_time() - started > _LIGHT_SECONDS
            return Constraint(matcher, mask, is_heavy, partial(self._compile, subject, lark, most_step_items))

        return _on_deep_stack(build)


def lark_problem(text: str, trials: Trials) -> str:
    """Says why `Grammars.lark` would refuse a grammar that names no tokens, or nothing if it would not."""
    try:
        lark = _with_checked_schemas(text)
    except RequestError as error:
        return str(error)
    return trials.compile(lark)


def _json_grammar(schema: Schema) -> str:
    return f"start: %json {schema_text(schema, embedded=False)}"


def _affordable(lark: str) -> str:
    if problem := Trials().cost(lark):
        raise RequestError(f"the grammar cannot be enforced: {problem}")
    return lark


def _with_checked_schemas(lark: str) -> str:
    _check_length("a grammar, with its schemas,", lark, LONGEST_LARK)
    written: list[str] = []
    copied = at = parts = 0
    while found := _LARK_PART.search(lark, at):
        at = found.end()
        if found[0] in "([:":
            parts += 1
        if parts > MOST_LARK_PARTS:
            raise RequestError(f"a grammar may have at most {MOST_LARK_PARTS} rules and groups")
        # Roomy, as spelling a schema's pattern in Lark lengthens it.
        if re.match("/[^/]", found[0]) and len(found[0]) > 4 * LONGEST_PATTERN:
            raise RequestError(f"a `pattern` may be at most {LONGEST_PATTERN} characters long")
        if found[0].startswith("%json"):
            try:
                schema, end = json.JSONDecoder().raw_decode(lark, at)
            except (ValueError, RecursionError):
                raise RequestError("a JSON Schema in the grammar is not valid JSON, or nests too deeply") from None
            written += [lark[copied:at], schema_text(schema, embedded=True)]
            copied = at = end
    return "".join([*written, lark[copied:]])


def _check_length(subject: str, text: str, longest: int) -> None:
    if len(text) > longest:
        raise RequestError(f"{subject} may be at most {longest} characters long")


def _on_deep_stack(build: Callable[[], Constraint]) -> Constraint:
    future: Future[Constraint] = Future()

    def run() -> None:
        try:
            future.set_result(build())
        except BaseException as error:  # a panic in Rust is no Exception
            future.set_exception(error)

    with _stack_size_lock:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=run, name="grammar", daemon=True).start()
        finally:
            threading.stack_size(usual)
    return future.result()
