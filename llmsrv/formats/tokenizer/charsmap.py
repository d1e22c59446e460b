"""Checks SentencePiece's precompiled character map, since the tokenizers library panics on a text that meets damage.

A map is the size of a double-array trie, the trie in 32-bit units, and the replacement texts, each ended by a zero.
"""

from pathlib import Path

import numpy as np

from llmsrv.formats.files import BadFileError

_BLOCK_BYTES = 4 * 256  # the children of a node lie within one block
_HAS_VALUE, _WIDE_OFFSET, _IS_VALUE = 1 << 8, 1 << 9, 1 << 31


def check_charsmap(path: Path, charsmap: bytes) -> None:
    if not _is_sound(charsmap):
        raise BadFileError(path, "its tokenizer's precompiled character map is damaged")


def _is_sound(charsmap: bytes) -> bool:
    size = int.from_bytes(charsmap[:4], "little")
    texts = charsmap[4 + size :]
    if not size or size % _BLOCK_BYTES or not texts.endswith(b"\0") or texts.decode(errors="ignore").encode() != texts:
        return False
    units = np.frombuffer(charsmap, "<u4", size // 4, 4).astype(np.int64)
    nodes = np.flatnonzero(units & _IS_VALUE == 0)
    children = nodes ^ (units[nodes] >> 10 << np.where(units[nodes] & _WIDE_OFFSET, 8, 0))
    if units[0] & _IS_VALUE or (children >= len(units)).any():
        return False
    starts = units[children[units[nodes] & _HAS_VALUE != 0]] & ~_IS_VALUE
    if (starts >= len(texts)).any():
        return False
    return not (np.frombuffer(texts, np.uint8)[starts] >> 6 == 0b10).any()  # none may start inside a character
