"""Takes a JSON Schema out of the objects that APIs wrap it in.

JSON Schema ignores keys that it does not know, so a wrapper is itself a valid schema, and one that admits anything.
"""

from llmsrv.grammar.schema.references import Schema
from llmsrv.system.errors import RequestError

_CONSTRAINING = (
    "type", "enum", "const", "$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "not", "if",
    "properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames", "required",
    "minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas",
    "items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "minItems", "maxItems", "uniqueItems",
    "pattern", "minLength", "maxLength", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
)  # fmt: skip
_WRAPPER_TYPES = ("json_schema", "json_object", "text", "function")  # none is a type of JSON Schema's

# Where response formats keep what they wrap, and then the tools of OpenAI, Anthropic and MCP.
_WRAPPING_KEYS = (
    "response_format", "format", "json_schema", "schema", "function", "parameters", "input_schema", "inputSchema",
)  # fmt: skip
_LABELS = ("name", "description")


def constrains(schema: Schema) -> bool:
    """Tells whether it has a keyword at its top that can rule a value out."""
    return any(keyword in schema for keyword in _CONSTRAINING) or isinstance(schema.get("format"), str)


def unwrap_schema(given: Schema | bool) -> Schema | bool:
    """Gives the schema in a response format, or the arguments' schema in a tool. A real schema is returned as it is.

    Raises RequestError for a wrapper that holds no schema, or several.
    """
    while isinstance(given, dict) and _is_wrapper(given):
        given = _content(given)
    return given


def _is_wrapper(given: Schema) -> bool:
    if given.get("type") in _WRAPPER_TYPES:
        return True
    if constrains(given) or any(isinstance(given.get(label), dict) for label in _LABELS):
        return False  # a wrapper's labels are text
    return any(key in given for key in (*_WRAPPING_KEYS, "name", "strict", "tools", "functions"))


def _content(wrapper: Schema) -> Schema | bool:
    keys = [key for key in _WRAPPING_KEYS if wrapper.get(key) is not None]
    if wrapper.get("type") == "json_object" and all(wrapper[key] == {} for key in keys):
        return {"type": "object"}
    if not keys and ("tools" in wrapper or "functions" in wrapper):
        raise RequestError("a list of tools is not a JSON Schema; give one tool, or the schema of its arguments")
    if not keys:
        raise RequestError(
            "this response format or tool has no `schema` or `parameters`; add one, or give the JSON Schema alone"
        )
    if len(keys) > 1:
        raise RequestError(f"both `{keys[0]}` and `{keys[1]}` could hold the JSON Schema; give the schema alone")
    if not isinstance(content := wrapper[keys[0]], dict | bool):
        raise RequestError(f"`{keys[0]}` wraps something that is not a JSON Schema; give the schema as an object")
    return content
