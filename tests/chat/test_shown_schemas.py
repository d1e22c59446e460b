"""The model is shown the whole of each tool's schema."""

import copy
import json
import random
import re

import pytest

from llmsrv.chat.chat import Chat
from llmsrv.chat.conversation import Conversation, Tool
from llmsrv.chat.tools.flatten import MOST_GROWTH, flattened
from tests.chat.cases import USER, compiled
from tests.chat.corpus import chat_for, prompt_of, whole_corpus
from tests.chat.test_histories import EXACT, SEEDS

# Each text and number that a schema holds has this form.
FACT = re.compile(r"Fact\d+Z|77\d+")
# It prints only the name, the type and the description of each parameter, and fails if it lacks one of these.
SIGNATURES = EXACT.replace(
    "{{ tools or '' }}",
    "{% for t in tools or [] %}{{ t.function.name }}: {{ t.function.description }}\n"
    "{% for name, p in t.function.parameters.properties.items() %}"
    "- {{ name + ' (' + p.get('type', 'any') + ') ' + p.description }}\n{% endfor %}{% endfor %}",
)


class Schemas:
    """Writes schemas in the many ways that clients factor them."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self._count = 0
        self._definitions = {}

    def number(self):
        self._count += 1
        return 77_000 + self._count

    def text(self):
        return f"Fact{self.number()}Z"

    def root(self):
        whole, other = self.members(3), self.members(1)
        root = self._random.choice(
            [lambda: whole, lambda: whole, lambda: self.reference(whole), lambda: {"allOf": [whole, other]},
             lambda: {"type": "object", "oneOf": [whole, other]}]
        )()  # fmt: skip
        return root | {"$defs": self._definitions}

    def members(self, depth):
        names = [self.text(), *self._random.sample(["type", "description", "items", "properties", self.text()], 2)]
        return {"type": "object", "properties": {name: self.any(depth - 1) for name in names}, "required": names[:2]}

    def reference(self, target):
        name = f"D{len(self._definitions)}"
        self._definitions[name] = target
        if "properties" in target and self._random.random() < 0.5:
            target["properties"][self.text()] = {"type": "array", "items": {"$ref": f"#/$defs/{name}"}}
        return {"$ref": f"#/$defs/{name}"}

    def any(self, depth):
        leaves = [
            lambda: {"type": "string", "enum": [self.text(), self.text()], "default": self.text()},
            lambda: {"type": ["string", "null"], "pattern": self.text(), "maxLength": self.number()},
            lambda: {"type": "integer", "enum": [self.number()], "default": self.number()},
            lambda: {"type": "number", "minimum": self.number(), "exclusiveMaximum": self.number()},
            lambda: {"type": ["integer", "string"], "examples": [self.text()], "default": None},
            lambda: {"const": self.text(), "title": self.text(), "x-unit": self.text()},
            lambda: {"type": self._random.choice(["boolean", "null", "array", "object"])},
            dict,
        ]
        inner = depth - 1
        branches = [
            lambda: self.members(depth),
            lambda: self.reference(self.members(depth)),
            lambda: self.reference(self.any(inner)),
            lambda: {"type": "array", "items": self.any(inner), "minItems": self.number()},
            lambda: {"type": "array", "items": self.members(depth)},
            lambda: {"type": "array", "items": [self.any(inner), True]},
            lambda: {"type": "object", "additionalProperties": self.any(inner)},
            lambda: {"anyOf": [self.any(inner), {"type": "null"}], "default": None},
            lambda: {self._random.choice(["anyOf", "oneOf", "allOf"]): [self.any(inner), self.any(inner)]},
        ]
        node = self._random.choice(leaves + branches if depth > 0 else leaves)()
        return node | {"description": self.text()} if self._random.random() < 0.5 else node


def shown(chat, parameters):
    return prompt_of(chat, Conversation([USER], (Tool("f", "Does it.", parameters),)))


def used_facts(schema):
    """Gives the facts of a schema, and of those definitions that it leads to."""
    text = json.dumps({key: value for key, value in schema.items() if key != "$defs"})
    for name in reversed(schema["$defs"]):
        if f'"#/$defs/{name}"' in text:
            text += json.dumps(schema["$defs"][name])
    return FACT.findall(text)


def assert_schemas_are_whole(chat):
    for seed in range(SEEDS):
        schema = Schemas(seed).root()
        before = copy.deepcopy(schema)
        prompt = shown(chat, schema)
        assert [fact for fact in used_facts(schema) if fact not in prompt] == [], (seed, json.dumps(schema), prompt)
        assert schema == before
    odd = {"a": True, "b": False, "c": {"type": "string", "description": None}, "d": {"$ref": "#"}}
    for schema in ({}, {"type": "object"}, {"properties": None}, {"properties": odd, "required": ["a", "Fact1Z"]}):
        assert FACT.findall(shown(chat, schema)) >= FACT.findall(str(schema))


@pytest.mark.slow
@whole_corpus
def test_a_published_template_shows_every_fact(name):
    assert_schemas_are_whole(chat_for(name))


def test_a_template_of_signatures_shows_every_fact():
    chat = Chat(compiled(SIGNATURES), {})
    assert chat.format_name != "generic"
    assert_schemas_are_whole(chat)


@pytest.mark.slow
@whole_corpus
def test_a_simple_schema_needs_no_note(name):
    parts = {"file_path": {"type": "string", "description": "Where"}, "lines": {"type": "integer", "description": "N"}}
    assert not re.search(r"(Schema|arguments): \{", shown(chat_for(name), {"type": "object", "properties": parts}))


def test_a_template_that_prints_json_gets_the_schema_unchanged():
    schema = Schemas(0).root()
    assert str(schema) in shown(Chat(compiled(EXACT), {}), schema)


def test_what_a_template_leaves_out_goes_into_a_description():
    schema = {
        "properties": {
            "unit": {"anyOf": [{"$ref": "#/$defs/Unit"}, {"type": "null"}], "description": "Of it.", "title": "Unit"},
            "tree": {"$ref": "#/$defs/Tree"},
        },
        "additionalProperties": False,
        "$defs": {"Unit": {"enum": ["m", "ft"]}, "Tree": {"type": "array", "items": {"$ref": "#/$defs/Tree"}}},
    }
    tree = '{"type": "array", "items": {"$ref": "#/$defs/Tree"}}'
    assert shown(Chat(compiled(SIGNATURES), {}), schema).splitlines()[:3] == [
        f'f: Does it. Also in the schema of its arguments: {{"$defs": {{"Tree": {tree}}}}}',
        '- unit (string) Of it. Schema: {"enum": ["m", "ft"], "nullable": true}',
        '- tree (array) Schema: {"items": {"$ref": "#/$defs/Tree"}}',
    ]


def test_gemma_shows_parameters_that_are_named_as_keywords():
    schema = {"properties": {"description": {"type": "string", "description": "Why"}}, "required": ["description"]}
    prompt = shown(chat_for("google-gemma-4-31B-it"), schema)
    assert 'properties:{description:{description:<|"|>Why<|"|>' in prompt and 'required:[<|"|>description<|' in prompt


@pytest.mark.parametrize("count", [12, 1000])
def test_references_that_double_at_each_step_stay_small(count):
    pair = [{"properties": dict.fromkeys("ab", {"$ref": f"#/$defs/{n + 1}"})} for n in range(count)]  # noqa: RUF024
    schema = {"$ref": "#/$defs/0", "$defs": {str(n): each for n, each in enumerate([*pair, {"const": "Fact1Z"}])}}
    flat = json.dumps(flattened(schema))
    assert "Fact1Z" in flat and len(flat) < (MOST_GROWTH + 2) * len(json.dumps(schema))
