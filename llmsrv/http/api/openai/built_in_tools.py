"""The built-in tools of the Responses API that a client runs. Only OpenAI's models know them, so each is described."""

from typing import NamedTuple

from llmsrv.http.api.fields import Schema
from llmsrv.http.responses import Json

_TEXT: Schema = {"type": "string"}
_TEXTS: Schema = {"type": "array", "items": _TEXT, "minItems": 1}
_TIMEOUT: Schema = {"type": "integer", "minimum": 0, "description": "The longest time to wait, in milliseconds."}


class BuiltIn(NamedTuple):
    description: str
    parameters: Schema
    field: str  # of a call's item, which holds its arguments
    usual: Json  # what that field has beside them, or in place of those that a call was cut short of
    beside: Json  # what else the item has


def _object(*required: str, **properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(required)}


BUILT_IN = {
    "local_shell": BuiltIn(
        "Runs a program on the user's computer, and returns its output.",
        _object(
            "command",
            command=_TEXTS | {"description": 'The program and its arguments, such as ["bash", "-lc", "ls | head"].'},
            working_directory=_TEXT,
            timeout_ms=_TIMEOUT,
            env={"type": "object", "additionalProperties": _TEXT},
        ),
        "action",
        {"type": "exec", "command": [], "env": {}},
        {},
    ),
    "shell": BuiltIn(
        "Runs shell commands on the user's computer, and returns the output of each.",
        _object(
            "commands",
            commands=_TEXTS | {"description": "Whole command lines, which run in this order."},
            timeout_ms=_TIMEOUT,
            max_output_length={"type": "integer", "minimum": 0},
        ),
        "action",
        {"commands": [], "timeout_ms": None, "max_output_length": None},
        {"environment": None},
    ),
    "apply_patch": BuiltIn(
        "Creates, changes or deletes one file.",
        _object(
            "type",
            "path",
            "diff",
            type={"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
            path=_TEXT,
            diff=_TEXT
            | {
                "description": "To create a file, each of its lines after a +. To update one, hunks that each start "
                "with a line @@, and then have kept lines after a space, removed lines after a -, and added lines "
                "after a +. To delete one, nothing."
            },
        ),
        "operation",
        {"type": "update_file", "path": "", "diff": ""},
        {},
    ),
    "tool_search": BuiltIn(
        "Finds more tools, which you can then call.",
        _object("query", query=_TEXT | {"description": "What the tools should do."}),
        "arguments",
        {},
        {"execution": "client"},
    ),
}
