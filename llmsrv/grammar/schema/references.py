"""Finds what a `$ref` names, by the `referencing` library. Nothing is ever fetched."""

from typing import Any

from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from llmsrv.system.errors import RequestError

Schema = dict[str, Any]

_NO_DOCUMENTS: Any = Registry().resolver()
_FAILURES = (Unresolvable, AttributeError, TypeError, ValueError)  # the library takes a schema to be well formed


def is_pointer(reference: object) -> bool:
    """Tells whether a reference is a path from the root, which is the only kind that a grammar follows."""
    return isinstance(reference, str) and reference.partition("/")[0] == "#"


def target_of(reference: Any, root: Schema) -> Any:
    """Gives the part of `root` that a path from it names, or None if the reference is no such path."""
    if not is_pointer(reference):
        return None
    try:
        return Resource.opaque(root).pointer(reference[1:], _NO_DOCUMENTS).contents
    except _FAILURES:
        return None


class Scope:
    """A place in a schema, from which any kind of reference can be followed. Each `$id` on the way starts a new one."""

    def __init__(self, resolver: Any) -> None:
        self._resolver = resolver

    @classmethod
    def of_root(cls, root: Schema) -> "Scope":
        base = root["$id"] if isinstance(root.get("$id"), str) else ""
        return cls(Registry().with_resource(base, DRAFT202012.create_resource(root)).resolver(base))

    def within(self, node: Schema) -> "Scope":
        if not isinstance(node.get("$id"), str):
            return self
        try:
            return Scope(self._resolver.in_subresource(DRAFT202012.create_resource(node)))
        except ValueError:
            raise RequestError(f"the `$id` {node['$id']!r:.80} is no address; leave it out") from None

    def follow(self, reference: str) -> tuple[Any, "Scope"]:
        """Gives a reference's target, and the scope within it."""
        try:
            found = self._resolver.lookup(reference)
        except _FAILURES:
            if reference.startswith("#"):
                raise RequestError(
                    f"the `$ref` {reference!r:.80} does not exist; add it, or correct the path"
                ) from None
            raise RequestError("a `$ref` leads outside it, and nothing is fetched; put it under `$defs`") from None
        return found.contents, Scope(found.resolver)
