"""Reads a client's JSON within limits, and in pieces, since a parser holds the interpreter for as long as it runs."""

import re
import time
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from llmsrv.system.errors import RequestError
from llmsrv.system.fast_json import orjson

MOST_DEPTH = 100
MOST_VALUES = 1 << 20
MOST_COMPOUNDS = 1 << 19  # of those values: strings, keys, lists and objects
MOST_KEYS = 1 << 18
MOST_WIDE_STRING_BYTES = 8 << 20  # one wide character makes Python store a whole string at four bytes a character

_PIECE_BYTES = 1 << 20
_MOST_RUNS = 512  # between quotes, that are told apart in a piece
_PAUSE_SECONDS = 0.005
_NUMBER_BYTES, _COMPOUND_BYTES = 48, 96  # in memory, beside a string's text
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))
_ANY, _RAW = msgspec.json.Decoder(), msgspec.json.Decoder(msgspec.Raw)
_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ITEMS = msgspec.json.Decoder(list[msgspec.Raw])
_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_HALF_A_PAIR = re.compile(rb"%b(?!%b)|%b(?<!%b.{6})" % (_HIGH, _LOW, _LOW, _HIGH))
_WHOLE_ESCAPES = re.compile(rb"(?:[^\\]++|%b%b|\\.(?=.{10}))*+" % (_HIGH, _LOW), re.DOTALL)
_MENDED_BYTES = 1 << 16  # at a time

T = TypeVar("T")
Data = bytes | bytearray


class _NotJsonError(RequestError):
    """A body could not be parsed."""


class _Counts(NamedTuple):
    values: int
    compounds: int
    wide_bytes: int


class _WideBytes:
    """Counts the bytes of strings that are not all ASCII, so that one such character does not make images costly."""

    def __init__(self) -> None:
        self._total = 0
        self._run, self._is_wide = 0, False  # of the text since the last quote

    @property
    def total(self) -> int:
        return self._total + (self._run if self._is_wide else 0)

    def add(self, piece: bytes) -> None:
        """Takes the next piece, without its escaped quotes. One of very many strings counts the rest as one."""
        if not (self._is_wide or _is_wide(piece)):
            last = piece.rfind(b'"')
            self._run = self._run + len(piece) if last < 0 else len(piece) - last
            return
        for place, text in enumerate(piece.split(b'"', _MOST_RUNS)):
            if place:
                self._total, self._run, self._is_wide = self.total, 0, False
            self._run += len(text)
            self._is_wide = self._is_wide or _is_wide(text)


def memory_for(data: Data) -> int:
    """Estimates what the parsed JSON will take, and refuses it if it passes a limit."""
    if len(data) < _PIECE_BYTES >> 7 and data.count(b"[") + data.count(b"{") <= MOST_DEPTH:
        return 8 * len(data)
    counts = _count(data)
    text = len(data) + 3 * counts.wide_bytes
    return text + counts.values * _NUMBER_BYTES + counts.compounds * _COMPOUND_BYTES


def load(data: Data) -> Any:
    """Parses JSON that `memory_for` has passed. Half of a surrogate pair becomes U+FFFD, in `data` too if it can."""
    try:
        return _load_strictly(data)
    except _NotJsonError:
        mended = data if isinstance(data, bytearray) else bytearray(data)
        if not _replace_half_pairs(mended):
            raise
    return _load_strictly(mended)


def _replace_half_pairs(data: bytearray) -> bool:
    """Replaces what is left of an emoji that a client has cut in two, and says whether there was any."""
    start = replaced = 0
    while start < len(data):
        whole = _WHOLE_ESCAPES.match(data, start, start + _MENDED_BYTES)
        end = whole.end() if whole and start + _MENDED_BYTES < len(data) else len(data)
        if b"\xff" in (piece := data[start:end]):  # which is in no UTF-8, so it can hide an escaped backslash below
            return False
        mended, count = _HALF_A_PAIR.subn(rb"\\ufffd", piece.replace(b"\\\\", b"\xff"))
        data[start:end] = mended.replace(b"\xff", b"\\\\")
        start, replaced = end, replaced + count
    return replaced > 0


def _load_strictly(data: Data) -> Any:
    view = memoryview(data)[3 if data.startswith(b"\xef\xbb\xbf") else 0 :]
    try:
        if len(view) <= _PIECE_BYTES:
            return orjson.loads(view or b"{}")
        return _load(memoryview(_decode(_RAW, view)))
    except (orjson.JSONDecodeError, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _NotJsonError(f"the body is not valid JSON: {error}") from None


def _load(view: memoryview) -> Any:
    if len(view) <= _PIECE_BYTES:
        return orjson.loads(view)
    if view[0] == ord("{"):
        return {name: _load(memoryview(value)) for name, value in _decode(_MEMBERS, view).items()}
    pieces = (bytes(view[at : at + _PIECE_BYTES + 1]) for at in range(0, len(view), _PIECE_BYTES))
    if view[0] == ord("[") and any(b'"' in piece for piece in pieces):
        return [_load(memoryview(item)) for item in _decode(_ITEMS, view)]
    if view[0] == ord('"') and len(view) > MOST_WIDE_STRING_BYTES and any(map(_is_wide, pieces)):
        most = MOST_WIDE_STRING_BYTES >> 20
        raise RequestError(f"the body has a string of over {most} MiB that is not all ASCII; send less")
    return _decode(_ANY, view)  # which, unlike orjson, makes no copy first


def _decode(decoder: msgspec.json.Decoder[T], view: memoryview) -> T:
    """Decodes a large piece, then pauses, since the event loop needs the GIL several times to answer a request."""
    value = decoder.decode(view)
    time.sleep(_PAUSE_SECONDS)
    return value


def _is_wide(piece: Data) -> bool:
    return not piece.isascii() or b"\\u" in piece


def _count(data: Data) -> _Counts:
    values, brackets, quotes, keys, depth, wide, escape = 1, 0, 0, 0, 0, _WideBytes(), b""
    for at in range(0, len(data), _PIECE_BYTES):
        piece = escape + data[at : at + _PIECE_BYTES]
        piece = piece.replace(b"\\\\", b"..").replace(b'\\"', b"..")
        wide.add(piece)
        escape = b"\\" if piece.endswith(b"\\") else b""
        marks = np.frombuffer(piece.translate(None, _NOT_STRUCTURE), np.uint8)
        is_quote = marks == ord('"')
        outside = marks[~((np.logical_xor.accumulate(is_quote) ^ bool(quotes % 2)) | is_quote)]
        opens, closes = ((outside == ord(square)) | (outside == ord(curly)) for square, curly in ("[{", "]}"))
        depths = depth + (opens.view(np.int8) - closes.view(np.int8)).cumsum(dtype=np.int32)
        if depths.max(initial=0) > MOST_DEPTH:
            raise RequestError(f"the body nests deeper than {MOST_DEPTH} levels; flatten it")
        depth = int(depths[-1]) if len(depths) else depth
        values += len(outside) - int(np.count_nonzero(closes))  # each follows a comma, a colon or an opening bracket
        brackets += int(np.count_nonzero(opens))
        quotes += int(np.count_nonzero(is_quote))
        keys += int(np.count_nonzero(outside == ord(":")))
        for count, most, what in (
            (keys, MOST_KEYS, "keys"),
            (brackets + quotes // 2, MOST_COMPOUNDS, "strings, lists and objects"),
            (values, MOST_VALUES, "values"),
        ):
            if count > most:
                raise RequestError(f"the body has over {most} JSON {what}; send it in parts")
    return _Counts(values, brackets + quotes // 2, wide.total)
