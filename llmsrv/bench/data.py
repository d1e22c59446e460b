"""Reads prompts from a ShareGPT or JSONL file, and reports a bad one by line."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta, Raw, Struct

from llmsrv.client.text import printable
from llmsrv.system.errors import StartupError
from llmsrv.system.text_files import read_text

MOST_TOKENS = 1_000_000
_MOST_FILE_BYTES = 1 << 30
_MOST_RECORD_BYTES = 16 << 20
_MOST_PROBLEMS = 5
_MACHINES = ("system", "gpt", "assistant", "chatgpt", "bing", "bard")
_SHAPES = 'Give one JSON object a line, or one array of them, each with "prompt", "messages" or "conversations"'
_Limit = Annotated[int, Meta(ge=1, le=MOST_TOKENS)]


class Sample(NamedTuple):
    messages: list[tuple[str, str]]  # roles and texts
    max_tokens: int | None = None


class _Part(Struct):
    text: str


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)


class _Turn(Struct, rename={"speaker": "from"}):
    speaker: str
    value: str


class _Record(Struct):
    prompt: str | None = None
    messages: list[_Message] | None = None
    conversations: list[_Turn] | None = None
    max_tokens: _Limit | None = None
    max_completion_tokens: _Limit | None = None


def read_samples(path: Path) -> tuple[list[Sample], int]:
    """Returns a file's samples, and how many conversations it skipped for having no human turn.

    Published ShareGPT files hold such conversations, so they are not errors.
    """
    data, name = _read(path), printable(str(path))
    samples, problems, skipped = [], [], 0
    for line, record in _array(data, name) if re.match(rb"\s*\[", data) else _lines(data):
        try:
            if sample := _sample(record):
                samples.append(sample)
            else:
                skipped += 1
        except (ValueError, RecursionError) as error:
            problems.append(f"{name}, line {line}: {_cause(error)}")
            if len(problems) == _MOST_PROBLEMS:
                problems.append("The lines after that were not checked.")
                break
    if problems:
        raise StartupError("\n".join([*problems, _SHAPES]))
    if not samples:
        raise StartupError(f"{name} has no prompts. {_SHAPES}")
    return samples, skipped


def _read(path: Path) -> bytes:
    """Gives the file's text as UTF-8, in which records can be found without being decoded."""
    try:
        return read_text(path, _MOST_FILE_BYTES).encode()
    except ValueError as error:
        raise StartupError(f"--data: {error}") from error


def _lines(data: bytes) -> Iterator[tuple[int, bytes]]:
    return ((number, line) for number, line in enumerate(io.BytesIO(data), 1) if line.strip())


def _array(data: bytes, name: str) -> Iterator[tuple[int, bytes]]:
    """Yields each element with the line that it starts on, undecoded, since ShareGPT is most of a gigabyte."""
    try:
        elements = msgspec.json.decode(data, type=list[Raw])
    except RecursionError as error:
        raise StartupError(f"{name}: {_cause(error)}. {_SHAPES}") from error
    except ValueError as error:
        at = re.search(r"\(byte (\d+)\)", str(error))
        line = 1 + data.count(b"\n", 0, int(at[1]) if at else len(data.rstrip()))
        raise StartupError(f"{name}, line {line}: {_cause(error)}\n{_SHAPES}") from error
    line, start, end = 1, 0, data.index(b"[") + 1
    for element in map(bytes, elements):
        before, start = start, data.index(element[:1], end)  # only a comma and spaces lie between
        line, end = line + data.count(b"\n", before, start), start + len(element)
        yield line, element


def _sample(text: bytes) -> Sample | None:
    if len(text) > _MOST_RECORD_BYTES:
        raise ValueError(f"this record is over {_MOST_RECORD_BYTES >> 20} MiB")
    record = msgspec.json.decode(text, type=_Record, strict=False)  # exports write 20 as 20.0 or "20"
    limit = record.max_completion_tokens or record.max_tokens
    if record.messages is not None:
        messages: list[tuple[str, str]] = [(message.role, message.text) for message in record.messages]
        while messages and messages[-1][0] != "user":  # the reply is the server's to write
            messages.pop()
        if not messages:
            raise ValueError('"messages" has none whose role is "user"')
        return Sample(messages, limit)
    if record.conversations is not None:
        turns = [(turn.speaker.strip().lower(), turn.value) for turn in record.conversations if turn.value.strip()]
        system = [turn for turn in turns[:1] if turn[0] == "system"]
        asked = next((value for speaker, value in turns if speaker in ("human", "user")), None)
        if not asked and (odd := next((speaker for speaker, _ in turns if speaker not in _MACHINES), None)):
            raise ValueError(f'no turn is from "human" or "user", and {odd[:40]!r} is not known')
        return Sample([*system, ("user", asked)], limit) if asked else None
    if record.prompt is None:
        raise ValueError('there is no "prompt", "messages" or "conversations"')
    if not record.prompt.strip():
        raise ValueError('"prompt" is empty')
    return Sample([("user", record.prompt)], limit)


def _cause(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "the JSON is nested too deeply"
    return printable(
        re.sub(r" \(byte \d+\)", "", str(error)).replace("Input data was truncated", "the JSON ends early")
    )
