"""Calls llguidance's compiler, in the same way for a trial as for a model."""

import re
from collections.abc import Collection, Sequence
from functools import cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

# Work for one token, past which its request fails.
STEP_ITEMS = 500_000
_ROW_ITEMS = 20_000

# Forcing would admit only one tokenization of a fixed text, and a ban on one of its tokens would be a dead end.
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'


class _TrieSource:
    """A vocabulary as llguidance reads one.

    Its end token is an extra one that no model has, so that the real ones can be named in a grammar like any other.
    """

    bos_token_id = None

    def __init__(self, pieces: Sequence[bytes], special_ids: Collection[int]) -> None:
        self.eos_token_id = len(pieces)
        special = {*special_ids, self.eos_token_id}
        self.special_token_ids = sorted(special)
        # A first byte 0xFF is llguidance's mark of a special token, and is in no UTF-8 text.
        pieces = [b"" if piece.startswith(b"\xff") else piece for piece in (*pieces, b"")]
        self.tokens = [
            piece or b"<unnamed %d>" % token if token in special else piece for token, piece in enumerate(pieces)
        ]
        self._byte_ids = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """Tokenizes byte by byte, which will do since nothing is forced."""
        return [self._byte_ids[byte] for byte in text if byte in self._byte_ids]


def build_trie(pieces: Sequence[bytes], special_ids: Collection[int]) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_TrieSource(pieces, special_ids)))


@cache
def byte_trie() -> LLTokenizer:
    """Returns the least vocabulary that can write any text."""
    return build_trie([bytes([byte]) for byte in range(256)], ())


def new_matcher(trie: LLTokenizer, lark: str, step_items: int = STEP_ITEMS) -> LLMatcher:
    return LLMatcher(trie, lark + _NO_FORCING, log_level=0, limits=_limits(step_items))


def problem_of(matcher: LLMatcher) -> str:
    """Says what is wrong with a new matcher, if anything. A warning means that some part was ignored."""
    return _summary(matcher.get_error() or next(iter(matcher.get_grammar_warnings()), ""))


def compile_problem(lark: str) -> str:
    """Compiles a grammar that names no tokens, and says what is wrong with it, if anything."""
    matcher = new_matcher(byte_trie(), lark)
    matcher.compute_bitmask()
    return problem_of(matcher)


def compile_only(lark: str) -> str:
    """Compiles any grammar, only for its cost to show: without the model's tokens, a problem would mean nothing."""
    LLMatcher.validate_grammar(lark + _NO_FORCING, limits=_limits(STEP_ITEMS))
    return ""


def _limits(step_items: int) -> LLParserLimits:
    return LLParserLimits(max_items_in_row=_ROW_ITEMS, step_max_items=step_items, verbose_errors=False)


def _summary(problem: str) -> str:
    """Gives one line, without the listing of the grammar that llguidance appends."""
    problem = re.split(r"\n *\d+ \| ", problem, maxsplit=1)[0]
    problem = re.sub(r"^at \d+\(\d+\): failed to compile JSON schema: ", "", problem)
    if problem.startswith("NoExtension"):
        return "it admits no text that this model can write"
    if re.search("^panic|^lexer precomputation|[Tt]oo (many|large|big)", problem[:200]):
        return "it is too complex; use fewer alternatives and smaller counts"
    line = " ".join(problem.removesuffix("<non-verbose/>").split())
    if "Unsatisfiable schema" in line:
        line = f"it admits no value: {line.replace('Unsatisfiable schema: ', '')}"
    return line if len(line) <= 300 else f"{line[:150]} ... {line[-150:]}"
