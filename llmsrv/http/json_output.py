"""Writes JSON in which a list may be an iterator, so that a large reply never exists as Python objects."""

from collections.abc import Iterator
from itertools import zip_longest

from llmsrv.system.fast_json import orjson

_HOLE = b"\0"  # is in no JSON text


def dumps(body: object) -> bytes:
    return orjson.dumps(body, default=_written_out, option=orjson.OPT_SERIALIZE_NUMPY)


def chunks(body: object, size: int) -> Iterator[bytes]:
    """Writes a little at a time: each chunk but the last has at least `size` bytes."""
    gathered, length = [], 0
    for piece in _pieces(body):
        gathered.append(piece)
        if (length := length + len(piece)) >= size:
            yield b"".join(gathered)
            gathered, length = [], 0
    yield b"".join(gathered)


def _written_out(items: Iterator[object]) -> orjson.Fragment:
    return orjson.Fragment(b"[%b]" % b",".join([dumps(item) for item in _checked(items)]))


def _pieces(body: object) -> Iterator[bytes]:
    lazy: list[Iterator[object]] = []

    def set_aside(items: object) -> orjson.Fragment:
        lazy.append(_checked(items))
        return orjson.Fragment(_HOLE)

    data = orjson.dumps(body, default=set_aside, option=orjson.OPT_SERIALIZE_NUMPY)
    for part, items in zip_longest(data.split(_HOLE) if lazy else [data], lazy):
        yield part
        if items is not None:
            separator = b"["
            for item in items:
                yield separator
                yield from _pieces(item)
                separator = b","
            yield b"[]" if separator == b"[" else b"]"


def _checked(items: object) -> Iterator[object]:
    if not isinstance(items, Iterator):
        raise TypeError(f"{type(items).__name__} has no JSON form")
    return items
