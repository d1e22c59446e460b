"""Shows each kind of tool in the Responses API to the model as a function, and gives its calls their own shape."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct, field

from llmsrv.chat.conversation import Tool
from llmsrv.chat.history import paragraphs
from llmsrv.http.api.content import Part
from llmsrv.http.api.fields import Schema
from llmsrv.http.api.openai.built_in_tools import BUILT_IN
from llmsrv.http.api.openai.custom_tools import InputFormat, InputReader, custom_tool
from llmsrv.http.api.toolbox import Choice, Toolbox, check_distinct, warn_of_hosted_tool
from llmsrv.http.body import as_shape
from llmsrv.http.responses import Json
from llmsrv.system.errors import RequestError
from llmsrv.system.fast_json import orjson

_DEFAULT_NAMESPACE = "functions"
_NOT_IN_A_NAME = re.compile(r"[^\w.-]")

Name = Annotated[str, Meta(max_length=256)]


class _Definition(Struct):
    type: str
    name: Name = ""
    description: str = ""
    parameters: Schema | None = None
    format: Any = None
    tools: Any = None
    defer_loading: bool = False
    execution: str = "server"
    environment: Any = None


class Reference(Struct, omit_defaults=True):
    """Names a tool, a namespace, or in `tool_choice` the tools that are allowed."""

    type: str
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[Part] = field(default_factory=list)


class Target(NamedTuple):
    """A tool as the client knows it."""

    kind: str
    name: str
    namespace: str = ""

    @property
    def key(self) -> "Target":
        return self._replace(namespace="") if self.namespace == _DEFAULT_NAMESPACE else self

    @property
    def flat_name(self) -> str:
        namespace = self.key.namespace.rstrip("_")
        return _NOT_IN_A_NAME.sub("_", f"{namespace}__{self.name.lstrip('_')}" if namespace else self.name)


class _Offer(NamedTuple):
    target: Target
    definition: _Definition
    namespace_description: str
    where: str


class ResponseTools:
    """One request's tools, each under a name that no other has."""

    def __init__(self, given: list[Part]) -> None:
        self.toolbox = Toolbox()
        self._names: dict[Target, str] = {}
        self._targets: dict[str, Target] = {}
        self._groups: dict[tuple[str, str], list[str]] = {}  # by a reference's type and name
        self._clashes: Counter[str] = Counter()
        each_ones = [list(_offers(tool, f"tools[{place}]")) for place, tool in enumerate(given)]
        self.usable = [tool for tool, offers in zip(given, each_ones, strict=True) if offers]
        offers = [offer for offers in each_ones for offer in offers]
        for offer in sorted(offers, key=lambda each: bool(each.target.key.namespace) or each.target.kind in BUILT_IN):
            self._claim_name(offer.target)  # plain functions first, so that they keep their own
        check_distinct(self.name_of(offer.target) for offer in offers)
        # OpenAI's own search does not run here, so tools are deferred only if the client can search for them.
        can_search = any(offer.target.kind == "tool_search" for offer in offers)
        deferred = [offer for offer in offers if can_search and _is_deferred(offer)]
        self._declare(deferred)
        listed = [offer for offer in offers if not (can_search and _is_deferred(offer))]
        self.toolbox.list_first(self._declare(listed, findable=_findable(deferred)))

    def declare(self, given: list[Part], where: str) -> list[str]:
        """Makes known the tools that an item defines, and returns their names."""
        return self._declare([each for at, tool in enumerate(given) for each in _offers(tool, f"{where}[{at}]")])

    def name_of(self, target: Target) -> str:
        """Gives the name under which the model knows a tool, even one that is no longer offered."""
        return self._names.get(target.key) or target.flat_name

    def target_of(self, name: str) -> Target:
        return self._targets[name]

    def find(self, reference: Reference) -> list[str]:
        name = reference.type if reference.type in BUILT_IN else reference.name
        if exact := self._names.get(Target(reference.type, name, reference.namespace or "").key):
            return [exact]
        return [] if reference.namespace else self._groups.get((reference.type, name), [])

    def choice(self, given: Literal["auto", "none", "required"] | Reference) -> Choice:
        if isinstance(given, str):
            return Choice(given, None, self.toolbox.allowed)
        is_list = given.type == "allowed_tools"
        parts = [as_shape(each, Reference, "tool_choice.tools") for each in given.tools] if is_list else [given]
        references = {(each.type, each.name, each.namespace): each for each in parts}.values()
        names = self.toolbox.callable.intersection(name for each in references for name in self.find(each))
        mode = (given.mode or "auto") if is_list else "required"
        if not names and mode == "required":
            asked = "only tools that are" if is_list else f"`{(given.name or given.type)[:100]}`, which is"
            raise RequestError(f"`tool_choice` names {asked} not among the `tools` that the model is shown; change it")
        return Choice(mode, min(names), None) if len(names) == 1 and not is_list else Choice(mode, None, names)

    def _claim_name(self, target: Target) -> str:
        if (name := self._names.get(target.key)) is None:
            name = flat = target.flat_name
            while name in self._targets:
                self._clashes[flat] += 1
                name = f"{flat}_{1 + self._clashes[flat]}"
            self._names[target.key] = name
            for group in ((target.kind, target.name), ("namespace", target.namespace)):
                self._groups.setdefault(group, []).append(name)
        self._targets[name] = target
        return name

    def _declare(self, offers: list[_Offer], findable: str = "") -> list[str]:
        names, introduced = [], set()
        for target, definition, about_namespace, where in offers:
            names.append(name := self._claim_name(target))
            description, parameters = definition.description, definition.parameters
            if built_in := BUILT_IN.get(target.kind):
                description, parameters = description or built_in.description, parameters or built_in.parameters
            if target.kind == "tool_search":
                description = paragraphs(description, findable)
            if about_namespace and target.namespace not in introduced:
                introduced.add(target.namespace)
                description = paragraphs(description, f"About all the tools of {target.namespace}: {about_namespace}")
            if target.kind == "custom":
                shape = as_shape(definition.format, InputFormat, f"{where}.format") if definition.format else None
                self.toolbox.declare(custom_tool(name, description, shape))
            else:
                self.toolbox.declare(Tool(name, description, parameters or {}))
        return names


def _offers(given: object, where: str, namespace: _Definition | None = None) -> Iterator[_Offer]:
    tool = as_shape(given, _Definition, where)
    within, about = (namespace.name, namespace.description) if namespace else ("", "")
    if tool.type in ("function", "custom", "namespace") and not tool.name:
        raise RequestError(f"`{where}` has no `name`; add it")
    if tool.type == "namespace":
        if namespace or not isinstance(tool.tools, list):
            raise RequestError(f"`{where}` is a namespace, so it needs a list of `tools` and belongs in no other")
        for place, member in enumerate(tool.tools):
            yield from _offers(member, f"{where}.tools[{place}]", tool)
    elif tool.type in ("function", "custom"):
        yield _Offer(Target(tool.type, tool.name, within), tool, about, where)
    elif tool.type in BUILT_IN and not _is_hosted(tool):
        yield _Offer(Target(tool.type, tool.type), tool, "", where)
    else:
        warn_of_hosted_tool(tool.type)


def _is_hosted(tool: _Definition) -> bool:
    if tool.type == "tool_search":
        return tool.execution != "client"
    return isinstance(tool.environment, dict) and tool.environment.get("type") != "local"


def _is_deferred(offer: _Offer) -> bool:
    return offer.definition.defer_loading and offer.target.kind not in BUILT_IN


def _findable(deferred: list[_Offer]) -> str:
    """Says what a search can find: each namespace, and each tool that is in none, without its parameters."""
    about = {
        offer.target.namespace or offer.target.name: (
            offer.namespace_description if offer.target.namespace else offer.definition.description
        )
        for offer in deferred
    }
    return "\n".join(["A search can find:", *(f"- {name}: {text}" for name, text in about.items())]) if about else ""


def call_item(target: Target, arguments: str) -> Json:
    """Gives the type of a call's item, and the fields that are peculiar to it. The arguments may be unfinished."""
    if built_in := BUILT_IN.get(target.kind):
        try:
            given = orjson.loads(arguments)
        except orjson.JSONDecodeError:
            given = {}
        value = built_in.usual | given
        if target.kind == "apply_patch" and value["type"] == "delete_file":
            del value["diff"]
        return {"type": f"{target.kind}_call", built_in.field: value, **built_in.beside}
    named = {"name": target.name} | ({"namespace": target.namespace} if target.namespace else {})
    if target.kind == "custom":
        return {"type": "custom_tool_call", **named, "input": InputReader().feed(arguments)}
    return {"type": "function_call", **named, "arguments": arguments}
