"""Keeps a Unigram model from spelling its markers out of ordinary text.

The model lists its markers among its pieces, with the best score of all. So it would choose `<s>` for that text, and
for any other that the normalizer turns into it. They cannot be taken out, since the list also gives them their ids.
"""

import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from llmsrv.formats.files import BadFileError

_UNKNOWN = "\ufdd2"  # a noncharacter, which no vocabulary has


def guarded_pieces(
    path: Path, pieces: Sequence[tuple[str, float]], marker_ids: Collection[int]
) -> tuple[list[tuple[str, float]], list[dict[str, Any]]]:
    """Gives the pieces with new scores, and the steps that must end the normalizer.

    A marker scores worse than its characters do one by one. If one of those has no piece, it is replaced by a character
    that is just as unknown, but is not in a marker.
    """
    if not all(math.isfinite(score) for _, score in pieces):
        raise BadFileError(path, "its tokenizer has a score that is not a number")
    ordinary = {text: score for index, (text, score) in enumerate(pieces) if index not in marker_ids}
    worst = min([-1.0, *ordinary.values()])
    scored = list(pieces)
    missing: set[str] = set()
    for index in marker_ids:
        text = pieces[index][0]
        scored[index] = text, worst * (len(text) + 1)
        missing.update(character for character in text if character not in ordinary)
    missing.discard(" ")  # which becomes SentencePiece's own space
    if not missing:
        return scored, []
    listed = "".join(rf"\x{{{ord(character):x}}}" for character in sorted(missing))
    return scored, [{"type": "Replace", "pattern": {"Regex": f"[{listed}]"}, "content": _UNKNOWN}]
