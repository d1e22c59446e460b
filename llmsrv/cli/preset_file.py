"""Reads the INI file of --models-preset. configparser would refuse a repeated key, and knows no value's line."""

import logging
import re
from dataclasses import dataclass, field
from pathlib import Path

from llmsrv.cli import values
from llmsrv.cli.flags import GROUPS
from llmsrv.cli.model_flags import MODEL_FIELDS, SOURCE_FIELDS, Use
from llmsrv.cli.parse import read_setting
from llmsrv.system.errors import StartupError
from llmsrv.system.text_files import TextFileError, read_text

log = logging.getLogger(__name__)

FOR_ALL = "*"

_HEADER = re.compile(r"\[([^\]]*)\]\s*(?:[;#].*)?")
_SETTING = re.compile(r"([\w.-]+)(?:\s*[=:]|\s|$)\s*(.*)")
_QUOTED = re.compile(r"""(?:"([^"]*)"|'([^']*)')\s*(?:[;#].*)?""")
_COMMENT = re.compile(r"(?:^|\s)[;#]")
_SWITCHES = ("load-on-startup", "dedup-cache-models", "pin")  # which are no flags


@dataclass
class Section:
    place: str  # of its header, for messages
    uses: list[Use] = field(default_factory=list)
    switches: dict[str, bool] = field(default_factory=dict)
    paths: dict[Path, str] = field(default_factory=dict)  # each with the place that names it


def read_presets(path: Path) -> dict[str, Section]:
    """Gives the sections by name. Raises StartupError, with the line, at the first mistake."""
    try:
        text = read_text(path)
    except TextFileError as error:
        raise StartupError(f"--models-preset: {error}") from error
    sections: dict[str, Section] = {}
    name, needless = None, list[str]()
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        place = f"{path}, line {number}"
        if not line or line[0] in ";#":
            continue
        if (header := _HEADER.fullmatch(line)) and header[1].strip():
            name = header[1].strip()
            if name in sections:
                raise StartupError(f"{place}: there is already a section [{name[:80]}]; rename one, or join them")
            sections[name] = Section(place)
        elif setting := _SETTING.fullmatch(line):
            try:
                _read(setting[1], _value(setting[2]), name, sections, place, needless)
            except (StartupError, ValueError) as error:
                raise StartupError(f"{place}: {error}") from error
        else:
            raise StartupError(f"{place}: this is no [NAME], KEY = VALUE or comment; correct it, or start it with ;")
    if needless:
        log.info("these settings of %s have no effect in llmsrv: %s", path, " ".join(dict.fromkeys(needless)))
    return sections


def _value(text: str) -> str | None:
    if quoted := _QUOTED.fullmatch(text):
        return quoted[1] or quoted[2] or ""
    return _COMMENT.split(text, maxsplit=1)[0].strip() or None


def _read(
    key: str, text: str | None, name: str | None, sections: dict[str, Section], place: str, needless: list[str]
) -> None:
    plain = key.lstrip("-").replace("_", "-").lower()
    if name is None:
        if plain != "version":
            raise StartupError(f"{key[:80]!r} comes before any section; put [*] above it to set it for all models")
    elif plain in _SWITCHES:
        sections[name].switches[plain] = values.truth(text or "on")
    elif plain in ("stop-timeout", "version"):
        needless.append(plain)
    else:
        for flag, value in read_setting(key, text, needless):
            if name == FOR_ALL and flag.field in (*SOURCE_FIELDS, "alias"):
                raise StartupError(f"{key} names one model, and [*] is for all; move it to that model's section")
            if flag in GROUPS["security"]:
                raise StartupError(f"{key} is a setting of the whole server; give it on the command line")
            if flag.field in MODEL_FIELDS:
                sections[name].uses.append((flag, value))
                named = [each.path for each in value] if flag.field == "adapters" else [value]
                sections[name].paths |= {each: place for each in named if isinstance(each, Path)}
            else:
                log.warning("%s: ignoring %s, a setting of the whole server; give it on the command line", place, key)
