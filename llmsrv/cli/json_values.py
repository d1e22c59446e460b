"""Reads the flags whose value may come inside a larger JSON document: schemas and chat templates.

As in values.py, each reader raises ValueError with what is wrong.
"""

import json
import re
from pathlib import Path
from typing import Any

from llmsrv.cli.values import file_text, filled_file, json_object
from llmsrv.formats.files import quote
from llmsrv.grammar.schema.wrappers import constrains, unwrap_schema
from llmsrv.system.errors import RequestError

_ANNOTATIONS = frozenset({"$schema", "$id", "$comment", "title", "description", "examples", "default"})
_TEMPLATE_KEY = re.compile(r"""\bchat_template["']?\s*:""")
_JINJA_STARTS = ("{%", "{{", "{#")
_GIVE_A_TEMPLATE = "give a Jinja file, or a tokenizer_config.json or chat_template.json that has one"


def schema(text: str) -> dict[str, Any]:
    try:
        found = unwrap_schema(json_object(text))
    except RequestError as error:
        raise ValueError(str(error)) from error
    if found is False:
        raise ValueError("the JSON Schema `false` admits no reply; give another")
    if found is True:
        return {}
    if not constrains(found) and (others := [key for key in found if key not in _ANNOTATIONS]):
        raise ValueError(
            f"this has {quote(others[0])}, but no keyword such as `type` or `properties`, so it would admit any JSON; "
            "give a JSON Schema, or {} for any JSON"
        )
    return found


def schema_file(name: str) -> dict[str, Any]:
    return schema(file_text(name))


def template(text: str, what: str = "this", beside: Path | None = None) -> str:
    """Gives Jinja or a template's name as it is, and otherwise the template in a JSON document."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        if _TEMPLATE_KEY.search(text) and not text.lstrip().startswith(_JINJA_STARTS):
            raise ValueError(f"{what} has a chat_template, but is not valid JSON ({error}); correct it") from error
        return text
    found = document.get("chat_template") if isinstance(document, dict) else None
    if isinstance(found, list | dict):
        found = _default_of(found, what)
    if not isinstance(found, str) or not found.strip():
        hint = f"give {str(beside)!r}" if beside else _GIVE_A_TEMPLATE
        raise ValueError(f"{what} is JSON with no template under the key chat_template; {hint}")
    if re.search("[\ud800-\udfff]", found):
        raise ValueError(f"the chat_template in {what} escapes half of a Unicode character; correct it")
    return found


def template_file(name: str) -> str:
    """Reads a template's file. A refusal names any file beside it in which transformers now saves the template."""
    text, path = filled_file(name), Path(name)
    others = (path.with_name(other) for other in ("chat_template.jinja", "chat_template.json") if other != path.name)
    return template(text, repr(name), next((other for other in others if other.is_file()), None))


def _default_of(named: list[Any] | dict[str, Any], what: str) -> Any:
    if isinstance(named, list):
        named = {str(entry.get("name")): entry.get("template") for entry in named if isinstance(entry, dict)}
    if "default" in named:
        return named["default"]
    if len(named) > 1:
        raise ValueError(
            f"{what} has the templates {quote(list(named))}, and none is named 'default'; rename the one that you want"
        )
    return next(iter(named.values()), None)
