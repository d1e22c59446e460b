"""A keyword of llmsrv's own holds a string to a Lark grammar.

llguidance cannot follow a grammar through the escapes of a JSON string, so the finished value is checked.
"""

from llmsrv.grammar.schema.references import Schema
from llmsrv.grammar.schema.walk import nodes_of

LARK_KEYWORD = "x-lark"


def take_grammars(root: Schema) -> list[str]:
    """Takes the keyword out of a schema, and returns its grammars."""
    return [node.pop(LARK_KEYWORD) for node in nodes_of(root) if isinstance(node.get(LARK_KEYWORD), str)]
