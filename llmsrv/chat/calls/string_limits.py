"""Chooses the limits of a string that a grammar holds. The others are checked on the finished call.

llguidance builds its lexer while it decodes, and fails the request if one token takes too much work or all of them
take too many states. Compiling a grammar shows neither. Each counted character adds states, and to intersect two
limits it may have to visit every pair of their states.
"""

import re

from llmsrv.chat.calls.automaton import automaton_of
from llmsrv.chat.conversation import Schema
from llmsrv.grammar.schema.string_formats import FORMAT_PATTERNS

LIMITS = frozenset({"format", "pattern", "minLength", "maxLength"})

_LONGEST = {"minLength": 256, "maxLength": 4096}
_LONGEST_WITH_FORMAT = _LONGEST | {"minLength": 16}
# The lexer reads bytes, so to it any character beyond ASCII is several states, and a Unicode class is hundreds.
_MOST_UNICODE_STATES = 4
_UNICODE_CLASS = re.compile(r"\\[pP]")
_MOST_PAIRS = 600  # of a pattern's state and a length


def affordable(shape: Schema) -> Schema:
    """Leaves out of a string's shape the limits that a lexer might not be able to follow."""
    kept, longest = dict(shape), _LONGEST
    automaton = automaton_of(whole(shape["pattern"])) if shape.get("pattern") else None
    if automaton and automaton.states > _MOST_UNICODE_STATES and _UNICODE_CLASS.search(shape["pattern"]):
        automaton = None
    if automaton:
        pairs = _MOST_PAIRS if automaton.is_ascii else 0
        longest = {key: min(most, pairs // automaton.states) for key, most in longest.items()}
    elif shape.get("pattern"):
        del kept["pattern"]
    if str(shape.get("format")) in FORMAT_PATTERNS:
        if automaton:
            del kept["format"]
        else:
            longest = _LONGEST_WITH_FORMAT
    return {key: value for key, value in kept.items() if key not in longest or value <= longest[key]}


def whole(pattern: str) -> str:
    """Turns a schema's pattern, which may match anywhere, into one for the whole text."""
    if not pattern.startswith("^") and not pattern.endswith("$"):
        pattern = f"(?:{pattern})"
    pattern = pattern[1:] if pattern.startswith("^") else f"(?s:.*){pattern}"
    return pattern[:-1] if pattern.endswith("$") and not pattern.endswith("\\$") else f"{pattern}(?s:.*)"


def string_limits(shape: Schema) -> list[str]:
    """Gives the regular expressions, in Lark, that a string must all match."""
    limits = []
    if known := FORMAT_PATTERNS.get(str(shape.get("format"))):
        limits.append(f"/{known}/")
    if shape.keys() & {"minLength", "maxLength"}:
        limits.append(f"/(?s:.{{{shape.get('minLength', 0)},{shape.get('maxLength', '')}}})/")
    if pattern := shape.get("pattern"):
        from llguidance import regex_to_lark  # start-up need not pay for the import

        limits.append(f"/(?:{regex_to_lark(whole(pattern), 'dw')})/")
    return limits
