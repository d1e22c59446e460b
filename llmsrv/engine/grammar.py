"""Compiles GBNF, JSON Schema and Lark to constraints on one vocabulary."""

import json
import re
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING

from llmsrv.engine.constraint import Constraint, next_mask
from llmsrv.engine.gbnf import gbnf_to_lark
from llmsrv.engine.request import Vocabulary
from llmsrv.engine.schema import LONGEST_PATTERN, schema_text
from llmsrv.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLTokenizer

__all__ = ["Constraint", "Grammars"]

LONGEST_GBNF = 2**18
LONGEST_LARK = 2**20
MOST_LARK_PARTS = 50_000

# Work for one token, past which its request fails: the other streams wait for it.
_STEP_ITEMS = 500_000
_STEP_COMPARISONS = 500_000_000

# llguidance recurses along chains of rules and references. The limits above keep it well within this much stack,
# which is address space until it is touched.
_STACK_BYTES = 2**29
_stack_size_lock = threading.Lock()

# Forcing would admit only one tokenization of a fixed text, and a ban on one of its tokens would be a dead end.
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'
_LARK_PART = re.compile(r'%json\s*|"(?:[^"\\\n]|\\.)*+"?|(?://|#).*|/(?:[^/\\]|\\.)*+/?|<[^<>\s]*+>|[(\[:]')


class Grammars:
    """Any thread but the engine's may call it. A grammar that cannot be enforced raises RequestError."""

    def __init__(self, tokenizer: Vocabulary) -> None:
        self._vocabulary = tokenizer
        self._lock = threading.Lock()
        self._trie: LLTokenizer | None = None

    def gbnf(self, text: str) -> Constraint:
        _check_length("a grammar", text, LONGEST_GBNF)
        lark, symbols = gbnf_to_lark(text, self._vocabulary.pieces, self._vocabulary.end_ids)
        # The parser compares each new item with the others at its place, of which a larger grammar can have more.
        return self._compile("the grammar", lark, min(_STEP_ITEMS, _STEP_COMPARISONS // symbols))

    def json_schema(self, schema: Mapping[str, object] | bool) -> Constraint:
        return self._compile("the JSON Schema", f"start: %json {schema_text(schema, embedded=False)}")

    def lark(self, text: str) -> Constraint:
        """llguidance's dialect, with its greedy lexer. Each `%json` is checked and bounded as by `json_schema`."""
        _check_length("a grammar, with its schemas,", text, LONGEST_LARK)
        return self._compile("the grammar", _with_checked_schemas(text))

    def _compile(self, subject: str, lark: str, step_items: int = _STEP_ITEMS) -> Constraint:
        # Importing it takes 50 ms, which start-up need not pay.
        from llguidance import LLMatcher, LLParserLimits

        with self._lock:
            trie = self._trie = self._trie or _build_trie(self._vocabulary)
        limits = LLParserLimits(max_items_in_row=20_000, step_max_items=step_items, verbose_errors=False)

        def build() -> Constraint:
            try:
                matcher = LLMatcher(trie, lark + _NO_FORCING, log_level=0, limits=limits)
            except ValueError as error:
                raise RequestError(f"{subject} cannot be enforced: {_summary(str(error))}") from None
            mask = next_mask(matcher, self._vocabulary.end_ids, len(self._vocabulary.pieces))
            # A warning says that some part was ignored.
            if problem := matcher.get_error() or next(iter(matcher.get_grammar_warnings()), ""):
                raise RequestError(f"{subject} cannot be enforced: {_summary(problem)}")
            return Constraint(matcher, mask)

        return _on_deep_stack(build)


class _TrieSource:
    """A vocabulary as llguidance reads one.

    Its end token is an extra one that no model has, so that the real ones can be named in a grammar like any other.
    """

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.eos_token_id = len(vocabulary.pieces)
        special = {*vocabulary.control_ids, *vocabulary.end_ids, self.eos_token_id}
        self.special_token_ids = sorted(special)
        # A first byte 0xFF is llguidance's mark of a special token, and is in no UTF-8 text.
        pieces = [b"" if piece.startswith(b"\xff") else piece for piece in (*vocabulary.pieces, b"")]
        self.tokens = [
            piece or b"<unnamed %d>" % token if token in special else piece for token, piece in enumerate(pieces)
        ]
        self._byte_ids = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """Any tokenization will do, as nothing is forced."""
        return [self._byte_ids[byte] for byte in text if byte in self._byte_ids]


def _build_trie(vocabulary: Vocabulary) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    return LLTokenizer(TokenizerWrapper(_TrieSource(vocabulary)))


def _with_checked_schemas(lark: str) -> str:
    written: list[str] = []
    copied = at = parts = 0
    while found := _LARK_PART.search(lark, at):
        at = found.end()
        parts += found[0] in "([:"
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


def _summary(problem: str) -> str:
    """One line, without the listing of the grammar that llguidance appends."""
    problem = re.split(r"\n *\d+ \| ", problem, maxsplit=1)[0]
    problem = re.sub(r"^at \d+\(\d+\): failed to compile JSON schema: ", "", problem)
    if problem.startswith("NoExtension"):
        return "it admits no text that this model can write"
    if problem.startswith("oneOf"):
        return "the branches of a `oneOf` may overlap; use `anyOf`"
    if found := re.match(r"Unimplemented keys: \[(.{1,200})\]", problem):
        return f"there is no support for {found[1].replace(chr(34), '`')}; leave that out and check it in the reply"
    if found := re.match(r"Unknown format: (.{0,80})", problem):
        return f"there is no support for the format `{found[1]}`; leave it out, or use `pattern`"
    if "Default retriever" in problem:
        return "a `$ref` leads outside it, and nothing is fetched; put the target under `$defs`"
    if re.search("^panic|^lexer precomputation|[Tt]oo (many|large|big)", problem[:200]):
        return "it is too complex; use fewer alternatives and smaller counts"
    line = " ".join(problem.removesuffix("<non-verbose/>").split())
    return line if len(line) <= 300 else f"{line[:150]} ... {line[-150:]}"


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
