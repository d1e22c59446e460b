"""Jinja's sandbox, set up as transformers sets it up, and made to mark the markers that a template writes.

Only helper processes import this. They have the limits on time and memory, which the sandbox lacks.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from functools import partial, reduce, wraps
from pprint import pformat
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, nodes, pass_context, pass_eval_context
from jinja2.ext import Extension, loopcontrols
from jinja2.filters import do_mark_safe
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from llmsrv.chat.marking import Marking, Own, TemplateList, printed, with_brackets_restored

# No template can spell these names of filters.
_CONCAT = "joined with markers"
_SUM = "added with markers"
_LIST = "made by the template"


def compile_template(source: str, marking: Marking) -> Template:
    environment = _MarkingEnvironment(marking)
    tree = _OwnText(environment).visit(environment.parse(source))
    return environment.from_string(tree.set_lineno(1).set_environment(environment))


class _MarkingEnvironment(ImmutableSandboxedEnvironment):
    """The environment of one template. It follows which strings the template made from its own text alone."""

    intercepted_binops = frozenset({"%"})

    def __init__(self, marking: Marking) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, loopcontrols],
            optimized=False,  # a value that is worked out ahead of time becomes a plain `str`
            finalize=pass_context(lambda context, value: _as_text(value)),
        )
        self.marking = marking
        functions: dict[str, Callable[[str], str]] = {
            "raise_exception": _raise_exception,
            "strftime_now": _strftime_now,
        }
        self.globals.update(functions)
        self.filters.update(tojson=_to_json, string=_as_text, pprint=_pretty, safe=_safe)
        self.filters = {name: _marking_filter(name, function, marking) for name, function in self.filters.items()}
        self.filters[_CONCAT] = lambda parts: self.concat(map(printed, parts))
        self.filters[_LIST] = TemplateList
        self.filters[_SUM] = pass_context(lambda context, terms: self._sum(context, terms))

    def concat(self, pieces: Iterable[str]) -> str:
        return self.marking.join(pieces)

    def is_safe_attribute(self, owner: Any, attribute: str, value: Any) -> bool:
        # Kimi K2's template keeps a queue of ids.
        if type(owner) is TemplateList and attribute in ("append", "pop"):
            return True
        return super().is_safe_attribute(owner, attribute, value)

    def getattr(self, owner: Any, attribute: str) -> Any:
        # Gemma 4's template reads a namespace in a quadratic loop, and the general checks would be most of its time.
        if type(owner) is Namespace and not attribute.startswith("_"):
            try:
                return getattr(owner, attribute)
            except AttributeError:
                pass
        return super().getattr(owner, attribute)

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        method = getattr(function, "__wrapped__", function)
        subject = getattr(method, "__self__", None)
        if isinstance(subject, str) and method.__name__ == "join":
            arguments = tuple(map(_listed, arguments))
        result = super().call(context, function, *arguments, **keywords)
        return self.marking.derived(result, subject, (*arguments, *_passed(keywords)))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        return self.marking.derived(super().call_binop(context, operator, left, right), left, [right])

    def _sum(self, context: Context, terms: list[Any]) -> Any:
        if {str, Own}.issuperset(map(type, terms)):
            return self.concat(terms)
        return reduce(partial(self.call_binop, context, "+"), terms)


class _OwnText(NodeTransformer):
    """Rewrites a template so that its literals stay `Own`, and so that the environment joins its strings."""

    def __init__(self, environment: _MarkingEnvironment) -> None:
        self._environment = environment
        self._names: dict[str, str] = {}

    def generic_visit(self, node: nodes.Node, *arguments: Any, **keywords: Any) -> nodes.Node:
        match node:
            case nodes.Const(value=str(text)):
                return self._literal(text)
            case nodes.TemplateData(data=text):
                return nodes.MarkSafeIfAutoescape(self._literal(text))
            case nodes.List(items=[]):
                return self._filtered([], _LIST)
            case nodes.Concat():
                return self._filtered(node.nodes, _CONCAT)
            case nodes.Add():
                # In `content + '<|' + role + '|>'`, the marker shows only if the terms are added all at once.
                return self._filtered(_terms(node), _SUM)
        return super().generic_visit(node)

    def _literal(self, text: str) -> nodes.Expr:
        """Makes a literal an attribute of the environment, since Jinja would compile it to a plain `str`."""
        if text not in self._names:
            self._names[text] = f"literal_{len(self._names)}"
            setattr(self._environment, self._names[text], self._environment.marking.literal(text))
        return nodes.EnvironmentAttribute(self._names[text])

    def _filtered(self, parts: list[nodes.Expr], name: str) -> nodes.Filter:
        return nodes.Filter(nodes.List([self.visit(part) for part in parts]), name, [], [], None, None)


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's words for training; here it only passes them through."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _terms(node: nodes.Expr) -> list[nodes.Expr]:
    return [*_terms(node.left), node.right] if isinstance(node, nodes.Add) else [node]


def _marking_filter(name: str, function: Callable[..., Any], marking: Marking) -> Callable[..., Any]:
    skipped = 1 if hasattr(function, "jinja_pass_arg") else 0  # Jinja passes these a context before their subject

    @wraps(function)
    def apply(*arguments: Any, **keywords: Any) -> Any:
        subject, *rest = arguments[skipped:]
        if name == "join":
            subject = _listed(subject)
        result = function(*arguments[:skipped], subject, *rest, **keywords)
        return marking.derived(result, subject, (*rest, *_passed(keywords)))

    return apply


def _listed(items: Any) -> Any:
    """Runs a generator first, so that it can be seen whether its items are the template's own."""
    return list(items) if isinstance(items, Iterator) else items


def _passed(keywords: Mapping[str, Any]) -> list[Any]:
    """Gives the values that the template passed by name, without the variables in scope that Jinja adds."""
    return [value for name, value in keywords.items() if name not in ("_loop_vars", "_block_vars")]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else printed(value)


@pass_eval_context
def _safe(context: nodes.EvalContext, value: Any) -> str:
    """Does nothing unless the template escapes HTML. Jinja's own filter would have `+` escape a tool's JSON as HTML."""
    return do_mark_safe(value) if context.autoescape else _as_text(value)


def _pretty(value: Any) -> str:
    return with_brackets_restored(pformat(value))


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Writes JSON as transformers does. Jinja's own filter escapes HTML and sorts keys, unlike what models saw."""
    value = _listed(value)
    text = json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    return with_brackets_restored(text) if ensure_ascii else text


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(layout: str) -> str:
    return datetime.now().strftime(layout)
