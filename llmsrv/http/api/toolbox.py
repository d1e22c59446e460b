"""Follows which tools a model may call as a conversation loads and withdraws them.

The list at the top of the prompt never changes, so the cached prefix holds. A tool that comes later is defined in the
message that brings it.
"""

import logging
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Literal, NamedTuple

from llmsrv.chat.conversation import Tool
from llmsrv.http.api.content import json_text
from llmsrv.system.errors import RequestError

log = logging.getLogger(__name__)

MOST_TOOLS = 512  # that are listed or loaded
MOST_DECLARED_TOOLS = 10_000  # with those that are deferred
_MOST_CHANGES = 1 << 16


class Choice(NamedTuple):
    """What `tool_choice` asks for, in the terms of a `Conversation`."""

    mode: Literal["auto", "none", "required"]
    named: str | None
    allowed: frozenset[str] | None


class Toolbox:
    """Holds one request's tools under the names that the model knows them by."""

    def __init__(self) -> None:
        self._declared: dict[str, Tool] = {}
        self._listed: dict[str, Tool] = {}
        self._shown: dict[str, Tool] = {}  # the latest definition that the model has read, in the list or later
        self._callable: set[str] = set()
        self._changes = 0

    def __contains__(self, name: str) -> bool:
        return name in self._declared

    @property
    def callable(self) -> frozenset[str]:
        return frozenset(self._callable)

    @property
    def allowed(self) -> frozenset[str] | None:
        """Gives the tools that may be called, or None if all of `tools` may."""
        return None if len(self._callable) == len(self._shown) else self.callable

    @property
    def tools(self) -> tuple[Tool, ...]:
        if len(self._shown) > MOST_TOOLS:
            raise RequestError(f"the request has over {MOST_TOOLS} `tools` that are not deferred; send fewer")
        return tuple(self._as_offered(tool) for tool in self._shown.values())

    def declare(self, tool: Tool) -> None:
        """Makes a tool known by its name, in place of any earlier one. The model does not see it yet."""
        self._declared[tool.name] = tool
        if len(self._declared) > MOST_DECLARED_TOOLS:
            raise RequestError(f"the request has over {MOST_DECLARED_TOOLS} `tools`; send fewer")

    def list_first(self, names: Iterable[str]) -> None:
        """Puts declared tools in the list at the top of the prompt."""
        for name in names:
            self._listed[name] = self._shown[name] = self._declared[name]
            self._callable.add(name)

    def load(self, names: Collection[str]) -> str:
        """Lets declared tools be called from here on, and returns the text that tells the model so."""
        self._count(names)
        if not self._listed:  # a template teaches how to call only along with its list
            self.list_first(names)
        lines = []
        for name in names:
            tool = self._declared[name]
            definition = {"name": name, "description": tool.description, "parameters": tool.parameters}
            is_known = self._shown.get(name) is tool or self._shown.get(name) == tool
            lines.append(f"You can now call the tool {name}{'.' if is_known else f': {json_text(definition)}'}")
            self._shown[name] = tool
            self._callable.add(name)
        return "\n".join(lines)

    def withdraw(self, names: Collection[str]) -> str:
        """Stops tools from being called from here on, and returns the text that tells the model so."""
        self._count(names)
        gone = [name for name in names if name in self._callable]
        self._callable.difference_update(gone)
        return "\n".join(f"You can no longer call the tool {name}." for name in gone)

    def _as_offered(self, tool: Tool) -> Tool:
        if (listed := self._listed.get(tool.name)) is None:
            return replace(tool, is_listed=False)
        return tool if listed is tool else replace(listed, enforced=tool.enforced or tool.parameters)

    def _count(self, names: Collection[str]) -> None:
        self._changes += sum(1 + len(name) // 256 for name in names)
        if self._changes > _MOST_CHANGES:
            raise RequestError(f"the chat loads or withdraws tools over {_MOST_CHANGES} times; start a new one")


def check_distinct(names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise RequestError(f"`tools` has two tools named `{name[:100]}`; give each its own name")
        seen.add(name)


def warn_of_hosted_tool(kind: str) -> None:
    """Notes a tool that only its maker's server can run. Agents offer these, and work without them."""
    _warn_once(kind[:40])


@lru_cache(64)
def _warn_once(kind: str) -> None:
    log.warning("a client offers tools of the type %r; llmsrv cannot run them, so the model is not shown them", kind)
