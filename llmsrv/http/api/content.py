"""Turns any part of a message into text for the model.

A client sends its history again with every request, so one part that was refused would end its session. A part of a
type that is not known here is therefore shown field by field.

A part whose place in the request is given as `where` may hold an image, which then becomes an attachment.
"""

import base64
import re
from typing import Any
from urllib.parse import unquote_to_bytes

import msgspec

from llmsrv.http.api.attachments import Attachment, attach

Part = dict[str, Any]
Parts = str | list[Part | str]

_LONGEST_FILE = 8 << 20  # as it is encoded
_MEDIA = {"image": "An image", "screenshot": "An image", "audio": "A recording", "video": "A video"}
_IMAGE_ENDINGS = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp")
_FILES = frozenset({"file", "input_file", "document", "container_upload"})
_BOOKKEEPING = frozenset({
    "type", "id", "call_id", "tool_use_id", "caller", "created_by", "cache_control", "prompt_cache_breakpoint",
    "citations", "annotations", "logprobs", "signature", "fingerprint", "internal_chat_message_metadata_passthrough",
})  # fmt: skip
_BYTES_FIELDS = frozenset({"data", "blob", "b64_json", "file_data"})
_SOURCE_FIELDS = ("url", "image_url", "data", "image", "b64_json", "base64")
_DATA_URL = re.compile(r"data:([\w.+-]{1,60}/[\w.+-]{1,120})?((?:;[\w=.+-]{1,60}){0,4}),")
_BASE64_START = re.compile(r"[\w+/=-]{64}", re.ASCII)
_CIPHER_START = re.compile(r"[\w+/=.:-]*", re.ASCII)


def placeholder(media_type: str, name: str = "") -> str:
    """Stands for a picture, a sound or a file that the model cannot take in, and tells the model so."""
    what = next((words for kind, words in _MEDIA.items() if kind in media_type), "A file")
    named = f"{what} named {name}" if name else what
    return f"[{named} was attached here, but you cannot see it: it is not in a form that you can read.]"


def json_text(value: object) -> str:
    return msgspec.json.encode(value).decode()


def text_of(content: object, where: str = "") -> str:
    """Gives the text of a string, of a part, or of a list of parts. A tool's bare JSON stays JSON."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        return _part_text(content, where)
    return "\n".join(_part_text(part, where and f"{where}[{place}]") for place, part in enumerate(content))


def image_parts(images: list[Part | str] | None, where: str) -> list[tuple[str, Part]]:
    """Gives a part, with its place, for each of the `images` that Ollama's clients put beside a message's content."""
    return [
        (
            f"{where}.images[{place}]",
            {"image": each, "type": "image"} if isinstance(each, str) else each | {"type": "image"},
        )
        for place, each in enumerate(images or ())
    ]


def message_text(content: object, images: list[Part | str] | None, where: str) -> str:
    """Gives the text of a message's content, after that of its `images`."""
    texts = [text_of(part, place) for place, part in image_parts(images, where)]
    return "\n".join(filter(None, [*texts, text_of(content, f"{where}.content")]))


def fields_text(value: object, where: str = "") -> str:
    """Writes JSON as lines of `name: value`, with placeholders for media and without ids or ciphers."""
    lines: list[str] = []
    _write(value, "", where, lines)
    return "\n".join(lines)


def medium_text(media_type: str, url: str, where: str, *, detail: object = None, name: str = "") -> str:
    """Gives an attachment's mark if the model sees images, and otherwise a placeholder."""
    medium = next((kind for kind in _MEDIA if kind in media_type), "")
    unseen = placeholder(media_type, name)
    if not where or not medium:
        return unseen
    return attach(Attachment(where, "image" if medium == "screenshot" else medium, url, detail, unseen))


def image_source(part: Part) -> tuple[str, object]:
    """Finds an image part's URL or base64, wherever its dialect keeps that, and its `detail`."""
    inner = next((part[name] for name in ("image_url", "source", "image") if isinstance(part.get(name), dict)), part)
    url = next(filter(None, (_string(inner, name) for name in _SOURCE_FIELDS)), "")
    return url, inner.get("detail") or part.get("detail")


def _part_text(part: object, where: str) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict) or not part.keys() & {"type", "text"}:
        return json_text(part)
    if (text := _own_text(part, where)) is not None:
        return text
    return "\n".join(filter(None, (f"[{part.get('type', 'text')}]", fields_text(part, where))))


def _own_text(part: Part, where: str) -> str | None:
    """Gives the text of a part whose type says where that is, and otherwise None."""
    kind = part.get("type", "text")
    if not isinstance(kind, str):
        return None
    if kind.endswith("text") and isinstance(part.get("text"), str):
        return str(part["text"])
    if kind == "refusal" and isinstance(part.get("refusal"), str):
        return str(part["refusal"])
    if kind.endswith("text") and not any(part[name] for name in part.keys() - _BOOKKEEPING):
        return ""
    if kind in _FILES:
        return _file_text(part, where)
    if any(medium in kind for medium in _MEDIA):
        words = (_string(part, name) for name in ("text", "caption", "transcript"))
        url, detail = image_source(part)
        return "\n".join([medium_text(kind, url, where, detail=detail), *filter(None, words)])
    return None


def _write(value: object, name: str, where: str, lines: list[str]) -> None:
    if isinstance(value, list):
        for place, each in enumerate(value):
            _write(each, "" if place else name, where, lines)
    elif not isinstance(value, dict):
        if text := _scalar_text(value, name, where):
            lines.append(f"{name}: {text}" if name else text)
    elif "type" in value and (own := _own_text(value, where)) is not None:
        lines.append(own)
    else:
        if name and value.keys() == {"type"}:  # such as an outcome
            _write(value["type"], name, where, lines)
        for key, each in value.items():
            if key == "blob" and isinstance(each, str) and _string(value, "mimeType").startswith("image/"):  # MCP's
                lines.append(medium_text("image", each, where))
            elif key not in _BOOKKEEPING:
                _write(each, key, where, lines)


def _scalar_text(value: object, name: str, where: str) -> str:
    if not isinstance(value, str):
        return "" if value is None else json_text(value)
    # What Codex's agents tell each other is in such a field, and only OpenAI's server encrypts it.
    if name.startswith("encrypted_") and _CIPHER_START.fullmatch(value[:256]):
        return ""
    if found := _DATA_URL.match(value):
        return _decoded(value, "") or medium_text(found[1] or "", value, where)
    return placeholder("") if name in _BYTES_FIELDS and _BASE64_START.match(value) else value


def _file_text(part: Part, where: str) -> str:
    """Reads OpenAI's file or Anthropic's document, which has text unless it is binary or is kept elsewhere."""
    inner = part.get("file") or part.get("source")
    source = inner if isinstance(inner, dict) else part
    name = _string(part, "title") or _string(source, "filename")
    if source.get("type") in ("text", "content"):
        text = text_of(source.get("data") or source.get("content"), where and f"{where}.source.content")
    else:
        data, media_type = _string(source, "file_data") or _string(source, "data"), _string(source, "media_type")
        text = _string(source, "text") or _decoded(data, media_type)
        if not text:
            found = _DATA_URL.match(data)
            url = _string(source, "url") or _string(source, "file_url")
            name = name or url[:200]
            name, text = "", medium_text(_file_type(found, media_type, name), data or url, where, name=name)
    return "\n".join(filter(None, (name, _string(part, "context"), text)))


def _file_type(data_url: re.Match[str] | None, media_type: str, name: str) -> str:
    if name.lower().endswith(_IMAGE_ENDINGS):  # whatever type it was sent with
        return "image"
    return (data_url and data_url[1]) or media_type


def _decoded(data: str, media_type: str) -> str:
    """Gives the text in base64 or in a data URL, or nothing if it holds none."""
    found = _DATA_URL.match(data)
    media_type = (found and found[1]) or media_type
    if len(data) > _LONGEST_FILE or any(kind in media_type for kind in (*_MEDIA, "pdf")):
        return ""
    payload = data[found.end() :] if found else data
    try:
        text = (unquote_to_bytes(payload) if found and "base64" not in found[2] else base64.b64decode(payload)).decode()
    except ValueError:
        return ""
    return "" if "\0" in text or text.startswith("%PDF") else text


def _string(part: Part, name: str) -> str:
    value = part.get(name)
    return value if isinstance(value, str) else ""
