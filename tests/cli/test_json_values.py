"""Schemas and chat templates are found inside the JSON documents that hold them."""

import json
import re

import pytest

from llmsrv.cli.parse import parse_settings
from llmsrv.grammar.schema.wrappers import unwrap_schema
from llmsrv.http.api.fields import GenerationFields, ResponseFormat
from llmsrv.system.errors import RequestError, StartupError

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
NAMED = {"name": "tide", "description": "High water.", "strict": True, "schema": SCHEMA}
FUNCTION = {"name": "tide", "description": "High water.", "parameters": SCHEMA}
JINJA = '{% for m in messages %}{{ m["content"] }}é\n{% endfor %}'


@pytest.fixture
def read(tmp_path):
    """Gives the setting from a document, which must be the same in a file and on the command line."""

    def setting(flag, field, document):
        text = document if isinstance(document, str) else json.dumps(document, indent=1)
        (tmp_path / "file.json").write_text(text)
        from_file = getattr(parse_settings([f"{flag}-file", str(tmp_path / "file.json")], {}).model, field)
        assert from_file == getattr(parse_settings([flag, text], {}).model, field)
        return from_file

    return setting


@pytest.mark.parametrize(
    "wrapper",
    [
        NAMED,
        {"schema": SCHEMA},
        {"type": "json_schema", "json_schema": NAMED},
        {"type": "json_schema", "json_schema": SCHEMA},
        {"type": "json_schema", **NAMED},
        {"type": "json_object", "schema": SCHEMA},
        {"format": {"type": "json_schema", **NAMED}},
        {"model": "m", "messages": [], "response_format": {"type": "json_schema", "json_schema": NAMED}},
        FUNCTION,
        {"type": "function", "function": FUNCTION},
        {"type": "function", **FUNCTION},
        {"name": "tide", "input_schema": SCHEMA},
        {"name": "tide", "title": "Tide", "inputSchema": SCHEMA},
    ],
)
def test_a_wrapped_schema_is_the_one_enforced(read, wrapper):
    assert read("--json-schema", "json_schema", wrapper) == SCHEMA
    assert GenerationFields(json_schema=wrapper).schema == SCHEMA
    assert GenerationFields(response_format=ResponseFormat("json_schema", schema=wrapper)).schema == SCHEMA


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"title": "Anything", "description": "Any value."},
        {"format": "date"},
        {"properties": {"name": {"type": "string"}, "schema": SCHEMA}},
        {"type": ["array", "null"], "name": "tide", "schema": SCHEMA},
        {"enum": [NAMED], "parameters": SCHEMA},
        {"$ref": "#/schema", "schema": SCHEMA},
    ],
)
def test_a_real_schema_stays_as_it_is(read, schema):
    assert read("--json-schema", "json_schema", schema) == schema
    assert unwrap_schema(schema) is schema


def test_wrappers_of_any_object_and_any_value(read):
    assert read("--json-schema", "json_schema", {"type": "json_object"}) == {"type": "object"}
    assert read("--json-schema", "json_schema", {"name": "all", "schema": True}) == {}


@pytest.mark.parametrize(
    ("wrapper", "said"),
    [
        ({"type": "json_schema", "json_schema": {"name": "tide"}}, "no `schema`"),
        ({"type": "function", "function": {"name": "now", "description": "The time."}}, "no `schema` or `parameters`"),
        ({"name": "tide", "schema": json.dumps(SCHEMA)}, "as an object"),
        ({"name": "tide", "schema": False}, "admits no reply"),
        (NAMED | FUNCTION, "both `schema` and `parameters`"),
        ({"tools": [FUNCTION]}, "list of tools"),
    ],
)
def test_a_wrapper_without_one_schema_is_refused(read, wrapper, said):
    with pytest.raises(StartupError, match=said):
        read("--json-schema", "json_schema", wrapper)
    with pytest.raises(RequestError, match=said):
        _ = GenerationFields(json_schema=wrapper).schema


@pytest.mark.parametrize(
    "document",
    [{"port": "Brest"}, SCHEMA["properties"], {"name": {"type": "string"}, "schema": SCHEMA}, {"$defs": {"a": SCHEMA}}],
)
def test_a_flag_that_would_constrain_nothing_is_refused(read, document):
    with pytest.raises(StartupError, match="would admit any JSON"):
        read("--json-schema", "json_schema", document)


def named(*names):
    return [{"name": name, "template": JINJA if name in ("default", "only") else "{{ 1 }}"} for name in names]


@pytest.mark.parametrize(
    "document",
    [
        JINJA,
        {"chat_template": JINJA},
        {"bos_token": "<s>", "model_max_length": 10**30, "chat_template": JINJA},
        {"chat_template": named("tool_use", "default", "rag")},
        {"chat_template": named("only")},
        {"chat_template": {"rag": "{{ 1 }}", "default": JINJA}},
    ],
)
def test_a_template_is_found(read, document):
    assert read("--chat-template", "chat_template", document) == JINJA


@pytest.mark.parametrize("text", ["chatml", '{"role": {{ messages | tojson }} }', '{# "chat_template": v2 #}' + JINJA])
def test_a_name_or_jinja_that_resembles_json_stays_as_it_is(read, text):
    assert read("--chat-template", "chat_template", text) == text


@pytest.mark.parametrize(
    ("document", "said"),
    [
        ({"bos_token": "<s>"}, "no template under the key chat_template; give a Jinja file"),
        ({"chat_template": None}, "no template"),
        ({"chat_template": " "}, "no template"),
        ({"chat_template": []}, "no template"),
        ({"template": JINJA}, "no template"),
        ([JINJA], "no template"),
        (json.dumps(JINJA), "no template"),
        ({"chat_template": named("rag", "tool_use")}, "['rag', 'tool_use'], and none is named 'default'"),
        ({"chat_template": JINJA + "\ud83d"}, "half of a Unicode character"),
        (json.dumps({"chat_template": JINJA})[:-1] + ",}", "not valid JSON"),
        (f'"chat_template": {json.dumps(JINJA)},', "not valid JSON"),
    ],
)
def test_other_json_is_refused(read, document, said):
    with pytest.raises(StartupError, match=re.escape(said)):
        read("--chat-template", "chat_template", document)


def test_a_refusal_names_the_template_beside_the_file(read, tmp_path):
    (tmp_path / "chat_template.jinja").write_text(JINJA)
    with pytest.raises(StartupError, match=r"give '.*chat_template\.jinja'"):
        read("--chat-template", "chat_template", {"bos_token": "<s>"})
