"""Checks a finished value against its JSON Schema. A schema can make this endless, so a helper process runs it."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from functools import cache, lru_cache, partial
from itertools import groupby
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from llguidance import LLMatcher
from referencing import Registry

from llmsrv.grammar.compiler import byte_trie, new_matcher
from llmsrv.grammar.schema.lark_strings import LARK_KEYWORD
from llmsrv.grammar.schema.patterns import for_python
from llmsrv.grammar.schema.plain_form import plain_form
from llmsrv.grammar.schema.references import Schema
from llmsrv.grammar.schema.string_formats import REAL_DAY
from llmsrv.grammar.schema.walk import nodes_of
from llmsrv.system.errors import RequestError

_Errors = Iterator[ValidationError]
_OF_ANOTHER_BRANCH = frozenset({"type", "const", "enum", "required", "additionalProperties", None})
_ENCLOSING = frozenset({"propertyNames", "then", "else", "dependentSchemas"})


def bad_pattern(pattern: str) -> str:
    """Says why a pattern is not valid, or nothing if it is."""
    try:
        _compiled(pattern)
    except (regex.error, ValueError, OverflowError, KeyError) as error:
        return str(error)[:200]
    return ""


def fault_in(schema: str, text: str, may_be_cut: bool) -> str:
    """Names a keyword that the JSON value at the start of the text breaks, and where, or nothing if it is valid."""
    try:
        value, _ = json.JSONDecoder(object_pairs_hook=partial(_without_repeats, schema)).raw_decode(text.lstrip())
    except KeyError:
        return "has a property twice"
    except (ValueError, RecursionError):
        return "" if may_be_cut else "cannot be read as JSON"
    try:
        error = next(_validator(schema).iter_errors(value), None)
    except RecursionError:
        return "cannot be checked, since a `$ref` leads back to itself"
    except (RequestError, regex.error, re.error) as problem:
        return f"cannot be checked ({problem})"
    return "" if error is None else _described(_most_telling(error))


def _without_repeats(schema: str, members: list[tuple[str, Any]]) -> dict[str, Any]:
    """Makes an object. Raises KeyError if a property that the schema lists comes twice."""
    if len(value := dict(members)) < len(members):
        repeated = {name for name, count in Counter(name for name, _ in members).items() if count > 1}
        if any(repeated & node.get("properties", {}).keys() for node in nodes_of(plain_form(json.loads(schema)))):
            raise KeyError
    return value


def _most_telling(error: ValidationError) -> ValidationError:
    """Finds, in a union, the fault in the branch that the value was meant for."""
    for _, errors in groupby(error.context or (), lambda each: each.relative_schema_path[0]):
        found = [_most_telling(each) for each in errors]
        if not any(each.validator in _OF_ANOTHER_BRANCH or each.context for each in found):
            return found[0]
    return error


def _described(error: ValidationError) -> str:
    keywords, steps = [], iter(error.absolute_schema_path)
    for step in steps:
        if step in _ENCLOSING:
            keywords.append(f"`{step}`")
        if step in ("properties", "patternProperties", "dependentSchemas"):
            next(steps, None)  # a name, which is no keyword
    keywords.append(f"`{error.validator or 'false'}`")
    return f"breaks {' > '.join(keywords[-3:])} at {json.dumps(error.json_path[:100], ensure_ascii=False)[1:-1]}"


@lru_cache(1024)
def _compiled(pattern: str) -> regex.Pattern[str]:
    return regex.compile(for_python(pattern))


@cache
def _format_matcher(name: str) -> LLMatcher:
    schema = {"type": "string", "format": name} | ({"pattern": REAL_DAY} if name in ("date", "date-time") else {})
    return new_matcher(byte_trie(), f"start: %json {json.dumps(schema)}")


def _format(_: Any, name: str, value: Any, schema: Schema) -> _Errors:
    """Checks a format with its grammar, so that it means the same in both places."""
    if isinstance(value, str):
        written = list(json.dumps(value).encode())
        if _format_matcher(name).deep_copy().try_consume_tokens(written) < len(written):
            yield ValidationError(name)


@lru_cache(8)
def _lark_matcher(grammar: str) -> LLMatcher:
    return new_matcher(byte_trie(), grammar)


def _lark(_: Any, grammar: str, value: Any, schema: Schema) -> _Errors:
    if isinstance(value, str):
        matcher, written = _lark_matcher(grammar).deep_copy(), list(value.encode(errors="replace"))
        if not (matcher.consume_tokens(written) and matcher.is_accepting()):
            yield ValidationError(LARK_KEYWORD)


def _pattern(_: Any, pattern: str, value: Any, schema: Schema) -> _Errors:
    if isinstance(value, str) and not _compiled(pattern).search(value):
        yield ValidationError(pattern)


def _pattern_properties(validator: Any, parts: Schema, value: Any, schema: Schema) -> _Errors:
    for name in value if isinstance(value, dict) else ():
        for pattern, part in parts.items():
            if _compiled(pattern).search(name):
                yield from validator.descend(value[name], part, path=name, schema_path=pattern)


def _additional_properties(validator: Any, part: Any, value: Any, schema: Schema) -> _Errors:
    listed, patterns = schema.get("properties", {}), schema.get("patternProperties", {})
    for name in value if isinstance(value, dict) else ():
        if name in listed or any(_compiled(pattern).search(name) for pattern in patterns):
            continue
        if part is False:
            yield ValidationError(name, path=[name])
        else:
            yield from validator.descend(value[name], part, path=name)


def _multiple_of(validator: Any, step: float, value: Any, schema: Schema) -> _Errors:
    """Divides in decimal, since 0.07 is no multiple of 0.01 in binary."""
    if validator.is_type(value, "number") and (
        abs(value) == float("inf") or Fraction(str(value)) % Fraction(str(step))
    ):
        yield ValidationError(str(step))


def _unique_items(_: Any, unique: bool, value: Any, schema: Schema) -> _Errors:
    """Hashes the items, where the library would compare each pair of objects."""
    if unique and isinstance(value, list) and len(set(map(_hashable, value))) < len(value):
        yield ValidationError("repeated")


def _hashable(value: Any) -> object:
    if isinstance(value, dict):
        return frozenset((name, _hashable(part)) for name, part in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return (bool, value) if isinstance(value, bool) else value


_Validator = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    {
        "format": _format,
        "pattern": _pattern,
        LARK_KEYWORD: _lark,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "multipleOf": _multiple_of,
        "uniqueItems": _unique_items,
    },
)


@lru_cache(8)
def _validator(schema: str) -> Any:
    # With a registry of its own, the library fetches nothing.
    return _Validator(plain_form(json.loads(schema)), registry=Registry())
