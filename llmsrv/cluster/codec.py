"""Packs typed plain data for the cluster's own sockets. The reader names the type, so no message can run code.

A message is the length of its fields, the fields as msgpack, and then the raw bytes of its arrays.
"""

import math
import os
import struct
from functools import cache, partial
from pathlib import Path
from typing import Any, get_args, get_origin

import msgspec
import numpy as np

from llmsrv.graph import Bytes

MOST_FIELD_BYTES = 256 << 20

_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64  # of each array in its message, since kernels read them where they lie


class MessageError(ValueError):
    """A message is too large, or is not of the expected type."""


def pack(value: object) -> bytes:
    """Copies the value, so the caller may go on to change it."""
    arrays: list[Any] = []
    end = 0

    def plain(part: object) -> object:
        nonlocal end
        if isinstance(part, np.ndarray):
            start = _aligned(end)
            arrays.extend((bytes(start - end), np.ascontiguousarray(part)))
            end = start + part.nbytes
            return part.dtype.str, part.shape, start
        if isinstance(part, np.generic):
            return part.item()
        if isinstance(part, range):
            return "range", part.start, part.stop, part.step
        if isinstance(part, Path):
            return os.fsencode(part)
        raise TypeError(f"a {type(part).__name__} is not plain data")

    fields = msgspec.msgpack.encode(value, enc_hook=plain)
    _check_length(len(fields))
    used = _LENGTH.size + len(fields)
    return b"".join([_LENGTH.pack(len(fields)), fields, bytes(_aligned(used) - used), *arrays])


def unpack(message: bytes | Bytes, kind: Any, *, strict: bool = True) -> Any:
    """Gives a value of this type, whose arrays are views of the message, or raises MessageError."""
    view = memoryview(message)  # type: ignore[arg-type, unused-ignore]
    try:
        (length,) = _LENGTH.unpack_from(view)
        _check_length(length)
        end = _LENGTH.size + length
        restore = partial(_restore, view[_aligned(end) :])
        return msgspec.msgpack.decode(view[_LENGTH.size : end], type=kind, dec_hook=restore, strict=strict)
    except (struct.error, msgspec.DecodeError, UnicodeError, OverflowError, RecursionError) as error:
        raise MessageError(f"a message was unreadable ({error})") from error


def _restore(arrays: memoryview, kind: Any, plain: Any) -> object:
    """Makes the types that msgpack lacks. msgspec reports a ValueError or a TypeError from here with its place."""
    if kind is Path:
        return Path(os.fsdecode(plain))
    if kind is range:
        name, start, stop, step = plain
        if name != "range":
            raise ValueError("expected a range")
        return range(start, stop, step)
    element = _element_type(kind)
    name, shape, start = plain
    if name != element.str:
        raise ValueError(f"an array is not {element.name}")
    if not all(type(number) is int and number >= 0 for number in (*shape, start)) or start % _ALIGNMENT:
        raise ValueError("an array has no valid shape or place")
    return np.frombuffer(arrays, element, math.prod(shape), start).reshape(shape)


@cache
def _element_type(kind: Any) -> np.dtype[Any]:
    if get_origin(kind) is not np.ndarray:
        raise NotImplementedError(f"{kind} is not plain data")
    element: np.dtype[Any] = np.dtype(get_args(get_args(kind)[1])[0])
    return element


def _check_length(length: int) -> None:
    if length > MOST_FIELD_BYTES:
        raise MessageError(f"a message has {length} bytes beside its arrays, and the most is {MOST_FIELD_BYTES}")


def _aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT
