"""Jinja's sandbox keeps a template away from Python. This adds limits on its time and on the size of its values.

Every value that a template builds is measured, and steps that could multiply a size are refused before they run.
"""

import re
import sys
import time
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial, reduce, wraps
from typing import Any

from jinja2 import Template, nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from llmsrv.chat.marking import Marking, Own, count_markers, printed

MOST_SECONDS = 5.0  # of the rendering thread's processor time, so that load does not fail a request
MOST_LENGTH = 64 << 20  # characters of a value when printed, and of the prompt
MOST_SOURCE = 1 << 20
MOST_BUILT = 1 << 30  # bytes of all the values that one rendering builds
_MOST_ITEMS = 1 << 20
_MOST_MARKERS = 1 << 21
_MOST_BITS = 1 << 14
_MOST_WIDTH = 1000
_ITEM_COST = 16  # an item of a list counts as this many characters, besides its own
_STEPS_PER_READING = 16

# Filters' names that no template can spell.
_CHECK = "within limits"
_CONCAT = "joined within limits"
_SUM = "added within limits"

_CONTAINERS = (list, tuple, dict, KeysView, ValuesView, ItemsView)
# No chat template needs these, and their cost is hard to foresee.
_UNSAFE_FILTERS = ("pprint", "urlize", "wordwrap", "striptags")
_UNSAFE_METHODS = frozenset({"encode", "to_bytes", "translate", "fromkeys"})
_PADDING = frozenset({"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice", "round", "tojson"})
_PER_CHARACTER = frozenset({
    "list", "sort", "unique", "map", "select", "reject", "selectattr", "rejectattr", "groupby", "batch", "slice",
    "min", "max",
})  # fmt: skip
_WIDE_FIELD = re.compile(r"%(\([^()]*\))?[-+ #0-9.]{0,32}(\*|\d{4})|\{[^{}:]*:[^{}]{0,32}(\{|\d{4})")


@dataclass
class _Budget:
    deadline: float
    steps: int = 0
    built: int = 0
    # By id. Holding the value keeps its id from being reused.
    sizes: dict[int, tuple[int, object]] = field(default_factory=dict)


_budget: ContextVar[_Budget] = ContextVar("budget")


@contextmanager
def _budgeted() -> Iterator[None]:
    token = _budget.set(_Budget(time.thread_time() + MOST_SECONDS))
    try:
        yield
    finally:
        _budget.reset(token)


def _require(small_enough: bool) -> None:
    if not small_enough:
        raise SecurityError("it built a value that is too large")


def _size(value: Any) -> int:
    """About its length when printed. A list that holds another twice counts it twice, but measures it once."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, int):
        return value.bit_length() // 3
    if not isinstance(value, _CONTAINERS):
        return 0
    budget = _budget.get()
    if id(value) not in budget.sizes:
        _require(len(value) <= _MOST_ITEMS)
        items = [*value, *value.values()] if isinstance(value, dict) else value
        budget.sizes[id(value)] = _ITEM_COST * len(items) + sum(map(_size, items)), value
        budget.built += _ITEM_COST * (len(items) + 16)
    return budget.sizes[id(value)][0]


def _checked(value: Any) -> Any:
    budget = _budget.get()
    budget.steps += 1
    if isinstance(value, str):
        budget.built += sys.getsizeof(value)
        budget.steps += _STEPS_PER_READING * (len(value) > _MOST_WIDTH)
        _require(len(value) <= MOST_LENGTH)
    elif isinstance(value, int):
        _require(value.bit_length() <= _MOST_BITS)
    elif value is not None:
        budget.steps += _STEPS_PER_READING
        _require(_size(value) <= MOST_LENGTH)
    if budget.steps >= _STEPS_PER_READING:
        budget.steps = 0
        _require(budget.built <= MOST_BUILT)
        if time.thread_time() > budget.deadline:
            raise SecurityError(f"it ran for more than {MOST_SECONDS:g} seconds")
    return value


def _foresee(name: str, subject: Any, given: tuple[Any, ...]) -> None:
    """Refuses the methods and filters that could fill memory in one step, before a check of their result could."""
    if name in _PADDING:
        _require(all(abs(number) <= _MOST_WIDTH for number in given if isinstance(number, int)))
    if name in _PER_CHARACTER and isinstance(subject, str):
        _require(len(subject) <= _MOST_ITEMS)
    elif name in ("format", "format_map"):
        text = str(subject)
        _require((text.count("{") + text.count("%")) * (_MOST_WIDTH + max(map(_size, given), default=0)) <= MOST_LENGTH)
        _require(not _WIDE_FIELD.search(text))
    elif name == "replace" and len(given) > 1:
        _require(str(subject).count(str(given[0])) * _size(given[1]) <= MOST_LENGTH)
    elif name in ("indent", "expandtabs"):
        widths = [width if isinstance(width, int) else _size(width) for width in given]
        _require(sum(map(str(subject).count, "\n\r\t")) * max(widths, default=8) <= MOST_LENGTH)
    elif name == "join":
        _require(_size(subject) + len(subject) * max(map(_size, given), default=0) <= MOST_LENGTH)
    elif name == "sum" and any(isinstance(start, list | tuple) for start in given):
        _require(len(subject) <= _MOST_WIDTH)  # adding lists takes quadratic time


def _listed(items: Any) -> Any:
    """A generator is run first, so that it can be measured."""
    return _checked(list(items)) if isinstance(items, Iterator) else items


def _limited_filter(name: str, function: Callable[..., Any], marking: Marking) -> Callable[..., Any]:
    skipped = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes these a context before their subject

    @wraps(function)
    def limited(*arguments: Any, **keywords: Any) -> Any:
        subject, *rest = arguments[skipped:]
        if name in ("join", "sum"):
            subject = _listed(subject)
        given = (*rest, *_passed(keywords))
        _foresee(name, subject, given)
        result = _checked(function(*arguments[:skipped], subject, *rest, **keywords))
        return marking.derived(result, subject, given)

    return limited


def measured(pieces: Iterable[str]) -> list[str]:
    """Collects the pieces of a string, and refuses them as soon as they are too many or too long."""
    kept: list[str] = []
    length = 0
    for piece in pieces:
        length += len(piece)
        _require(length <= MOST_LENGTH and len(kept) <= MOST_LENGTH // 8)
        kept.append(piece)
    return kept


class _Namespace(Namespace):
    """The one mutable container. It cannot be measured, so it does not print what it holds."""

    def __repr__(self) -> str:
        return "<Namespace>"


class _Checkpoints(NodeTransformer):
    """Jinja has no hook for a loop's step, `~`, a slice or a literal, so these get a filter that checks the limits."""

    def generic_visit(self, node: nodes.Node, *arguments: Any, **keywords: Any) -> nodes.Node:
        super().generic_visit(node)
        match node:
            case nodes.For():
                node.body.insert(0, nodes.ExprStmt(_filtered(nodes.Const(None))))
                node.test = node.test and _filtered(node.test)
            case nodes.Concat():
                return _filtered(nodes.List(node.nodes), _CONCAT)
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load") | nodes.Getitem(arg=nodes.Slice()):
                return _filtered(node)
            case nodes.AssignBlock(filter=None):
                node.filter = _filtered(None)
        return node


class _Literals(NodeTransformer):
    """Makes each literal an attribute of the environment, since Jinja would compile it to a plain `str`."""

    def __init__(self, environment: "Sandbox") -> None:
        self._environment = environment
        self._names: dict[str, str] = {}

    def generic_visit(self, node: nodes.Node, *arguments: Any, **keywords: Any) -> nodes.Node:
        match node:
            case nodes.Const(value=str(text)) | nodes.TemplateData(data=text):
                if text not in self._names:
                    self._names[text] = f"literal_{len(self._names)}"
                    setattr(self._environment, self._names[text], self._environment.marking.literal(text))
                literal = nodes.EnvironmentAttribute(self._names[text])
                return literal if isinstance(node, nodes.Const) else nodes.MarkSafeIfAutoescape(literal)
            case nodes.Add():
                # In `content + '<|' + role + '|>'`, the marker shows only if the terms are added all at once.
                return _filtered(nodes.List([self.visit(term) for term in _terms(node)]), _SUM)
        return super().generic_visit(node)


def _terms(node: nodes.Expr) -> list[nodes.Expr]:
    return [*_terms(node.left), node.right] if isinstance(node, nodes.Add) else [node]


def _filtered(node: nodes.Node | None, name: str = _CHECK) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})
    marking: Marking

    def load(self, source: str, marking: Marking) -> Template:
        """Compiles the environment's one template, with its own markers marked. Add any filters first."""
        if len(source) > MOST_SOURCE:
            raise SecurityError(f"it is longer than {MOST_SOURCE} characters")
        self.marking = marking
        del self.globals["lipsum"]
        self.globals["namespace"] = _Namespace
        self.filters = {
            name: _limited_filter(name, function, marking)
            for name, function in self.filters.items()
            if name not in _UNSAFE_FILTERS
        }
        # A filter that takes the context is never run ahead of time by Jinja's optimizer.
        self.filters[_CHECK] = pass_context(lambda context, value: _checked(value))
        self.filters[_CONCAT] = pass_context(lambda context, parts: _checked(self.concat(map(printed, parts))))
        self.filters[_SUM] = pass_context(lambda context, terms: self._sum(context, terms))
        self.finalize = pass_context(
            lambda context, value: value if isinstance(value, str) else _checked(printed(value))
        )
        tree = _Literals(self).visit(_Checkpoints().visit(self.parse(source)))
        with _budgeted():  # the other filters may be
            return self.from_string(tree.set_lineno(1).set_environment(self))

    def concat(self, pieces: Iterable[str]) -> str:
        return self.marking.join(measured(pieces))

    def _sum(self, context: Context, terms: list[Any]) -> Any:
        if {str, Own}.issuperset(map(type, terms)):
            return _checked(self.concat(terms))
        return reduce(partial(self.call_binop, context, "+"), terms)

    def getattr(self, owner: Any, attribute: str) -> Any:
        # Gemma 4's template reads a namespace in a quadratic loop, and the general checks would be most of its time.
        if type(owner) is _Namespace and attribute[:1] != "_":
            try:
                return getattr(owner, attribute)
            except AttributeError:
                pass
        return super().getattr(owner, attribute)

    def is_safe_attribute(self, owner: Any, attribute: str, value: Any) -> bool:
        unsafe = attribute in _UNSAFE_METHODS and callable(value)
        return not unsafe and super().is_safe_attribute(owner, attribute, value)

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        method = getattr(function, "__wrapped__", function)
        if isinstance(subject := getattr(method, "__self__", None), str):
            if method.__name__ == "join" and arguments:
                arguments = (_listed(arguments[0]), *arguments[1:])
                _foresee("join", arguments[0], (subject,))
            else:
                _foresee(method.__name__, subject, (*arguments, *_passed(keywords)))
        elif len(arguments) > 1 or _passed(keywords):
            # A macro gets its spare arguments as a tuple and a dict.
            _require(sum(map(_size, (*arguments, *_passed(keywords)))) <= MOST_LENGTH)
        result = _checked(super().call(context, function, *arguments, **keywords))
        return self.marking.derived(result, subject, (*arguments, *_passed(keywords)) if keywords else arguments)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "*":
            for repeated, times in ((left, right), (right, left)):
                if isinstance(repeated, str | list | tuple) and isinstance(times, int):
                    _require(_size(repeated) * times <= MOST_LENGTH)
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            _require(left.bit_length() * right <= _MOST_BITS)
        elif operator == "%" and isinstance(left, str):
            _foresee("format", left, (right,))
        return self.marking.derived(_checked(super().call_binop(context, operator, left, right)), left, [right])


def _passed(keywords: Mapping[str, Any]) -> list[Any]:
    """The values that the template passed, with `old` before `new`. Jinja adds the variables in scope."""
    return [keywords[name] for name in sorted(keywords, reverse=True) if name not in ("_loop_vars", "_block_vars")]


def render_within_limits(template: Template, variables: dict[str, Any]) -> str:
    with _budgeted():
        text = template.render(variables)
    _require(count_markers(text) <= _MOST_MARKERS)
    return text
