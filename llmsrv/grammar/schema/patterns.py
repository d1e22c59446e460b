"""Rewrites a schema's ECMA-262 patterns: for the `regex` package exactly, and for a grammar as a superset."""

import re

ESCAPE = r"\\[pPux]\{[^{}]{1,80}\}|\\k<\w{1,80}>|\\c[A-Za-z]|\\."
# `[^]]` is a class with a bracket in it, as Python and Rust have it. Alone, `[^]` is ECMA-262's "any character".
CLASS = r"\[\^?+(?:\](?=[^\[\]]*+\]))?+(?:\[:\w+:\]|\\.|[^\]\\])*+\]"
_PART = re.compile(rf"{ESCAPE}|{CLASS}|\(\?<?[=!]|.", re.DOTALL)
_CLASS_PART = re.compile(rf"-?\\[dDwW]-?|{ESCAPE}", re.DOTALL)
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
_ANY = r"[\s\S]"
_ASCII_RANGES = {
    r"\d": "0-9",
    r"\D": r"\x00-/:-\U0010ffff",
    r"\w": "0-9A-Z_a-z",
    r"\W": r"\x00-/:-@\[-\^`{-\U0010ffff",
}
_PYTHON_PARTS = {
    **{escape: f"[{ranges}]" for escape, ranges in _ASCII_RANGES.items()},
    r"\b": r"(?a:\b)",
    r"\B": r"(?a:\B)",
    r"\z": r"\Z",
    "[^]": _ANY,
    "[]": "(?!)",
}


def for_python(pattern: str) -> str:
    r"""Spells out where Python differs: `\d`, `\w` and `\b` are ASCII, and `$` does not match before a line break."""
    flags = found[1] if (found := re.match(r"\(\?([a-z]+)\)", pattern)) else ""
    spellings = dict(_PYTHON_PARTS)
    if "m" not in flags:
        spellings["$"] = r"\Z"

    def spelled(part: str) -> str:
        if part in spellings:
            return spellings[part]
        if part.startswith("["):
            return _CLASS_PART.sub(lambda each: _in_class(each[0]), part)
        return _escape(part)

    return "".join(map(spelled, _PART.findall(pattern)))


def _in_class(part: str) -> str:
    if (bare := part.strip("-")) in _ASCII_RANGES:
        return part.replace("-", r"\-").replace(bare, _ASCII_RANGES[bare])
    return _escape(part)


def _escape(part: str) -> str:
    if found := re.fullmatch(r"\\[ux]\{([0-9a-fA-F]{1,6})\}", part):
        return rf"\U{found[1]:0>8}"
    if found := re.fullmatch(r"\\k<(\w+)>", part):
        return f"(?P={found[1]})"
    if found := re.fullmatch(r"\\c([A-Za-z])", part):
        return rf"\x{ord(found[1]) % 32:02x}"
    return part


def loosened(pattern: str, *, inner_anchors: bool) -> str:
    """Leaves out look-around and word boundaries, and lets a backreference be any text."""
    parts = _PART.findall(pattern)
    kept = []
    depth = 0  # within a look-around
    for place, part in enumerate(parts):
        if depth or part in _LOOK_AROUND:
            if part.startswith("("):
                depth += 1
            elif part == ")":
                depth -= 1
        elif re.fullmatch(r"\\[1-9]|\\k<\w+>", part):
            kept.append(f"(?:{_ANY}*)")
        elif part in ("^", "$"):
            if inner_anchors or place in (0, len(parts) - 1):
                kept.append(part)
        elif part not in (r"\b", r"\B"):
            kept.append(_ANY if part == "[^]" else part)
    return "".join(kept)
