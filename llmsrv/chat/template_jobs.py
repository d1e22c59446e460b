"""Does `ChatTemplate`'s work in a helper process: compiles templates, keeps the latest few, and renders them."""

import pickle
from functools import lru_cache
from typing import Any

from jinja2 import Template, TemplateSyntaxError

from llmsrv.chat.environment import compile_template
from llmsrv.chat.marking import Marking, count_markers, unmarked

# These two bound what the server has to take in.
_MOST_LENGTH = 64 << 20
_MOST_MARKERS = 1 << 21
_PIECE_LENGTH = 1 << 14  # the server holds the GIL while it decodes a piece, and a marker's brackets are slow to decode
_LONGEST_ERROR = 500
_MOST_KEPT = 8


def check(source: str, finder: bytes) -> str:
    """Says why a template does not compile, or nothing if it does. `finder` is a pickled `FindMarkers`."""
    try:
        _compiled(source, finder)
    except TemplateSyntaxError as error:
        return f"line {error.lineno}: {_one_line(error)}"
    except Exception as error:  # deep nesting fails in Python's compiler, not in Jinja's
        return _one_line(error)
    return ""


def render(source: str, finder: bytes, variables: dict[str, Any]) -> tuple[list[str], str]:
    """Gives the marked prompt in pieces, and what went wrong, if anything."""
    try:
        text = _compiled(source, finder).render(variables)
    except Exception as error:  # a template is a program run on the request's data, and can fail in any way
        return [], _one_line(error)
    if len(text) > _MOST_LENGTH:
        return [], f"it wrote more than {_MOST_LENGTH:,} characters"
    if count_markers(text) > _MOST_MARKERS:
        return [], f"it wrote more than {_MOST_MARKERS:,} markers"
    return [text[start : start + _PIECE_LENGTH] for start in range(0, len(text), _PIECE_LENGTH)], ""


@lru_cache(_MOST_KEPT)
def _compiled(source: str, finder: bytes) -> Template:
    return compile_template(source, Marking(pickle.loads(finder)))


def _one_line(error: Exception) -> str:
    return " ".join(unmarked(str(error))[:_LONGEST_ERROR].split()) or type(error).__name__
