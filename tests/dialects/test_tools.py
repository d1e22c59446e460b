"""The tools of the Responses API: their names, their loading, the choice among them, and their grammars."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmsrv.grammar.schema.validation import fault_in
from llmsrv.http.api.openai.custom_tools import InputFormat, InputReader, custom_tool
from llmsrv.http.api.openai.response_items import ItemReader
from llmsrv.http.api.openai.response_tools import Reference, ResponseTools, Target
from llmsrv.system.errors import RequestError

SEARCH = {"type": "tool_search", "execution": "client"}
ANSWER = {"role": "assistant", "content": "Yes."}


def function(name, **more):
    return {"type": "function", "name": name, **more}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"All about {name}.", "tools": list(tools)}


def after(tools, *items):
    """Gives whether each tool is in the prompt's list, and the texts of the messages."""
    reader = ItemReader(tools)
    for item in items:
        reader.read(item, "input")
    return {tool.name: tool.is_listed for tool in tools.toolbox.tools}, [each["content"] for each in reader.messages()]


def test_names_never_collide():
    tools = ResponseTools(
        [
            {"type": "shell"},
            namespace("a", function("b__c")),
            namespace("a__b", function("c")),
            namespace("a b", function("c")),
            namespace("functions", function("d")),
            *map(function, ("a__b__c", "a__b__c_2", "shell")),
            {"type": "custom", "name": "shell"},
        ]
    )
    assert {tool.name: tools.target_of(tool.name) for tool in tools.toolbox.tools} == {
        "shell_3": Target("shell", "shell"),
        "a__b__c_3": Target("function", "b__c", "a"),
        "a__b__c_4": Target("function", "c", "a__b"),
        "a_b__c": Target("function", "c", "a b"),
        "d": Target("function", "d", "functions"),
        "a__b__c": Target("function", "a__b__c"),
        "a__b__c_2": Target("function", "a__b__c_2"),
        "shell": Target("function", "shell"),
        "shell_2": Target("custom", "shell"),
    }


@pytest.mark.parametrize(
    ("tools", "named"),
    [
        ([function("a"), function("a")], "two tools named `a`"),
        ([{"type": "function"}], r"`tools\[0\]` has no `name`"),
        ([namespace("a", function("b", parameters=1))], r"`tools\[0\].tools\[0\].parameters`"),
        ([namespace("a", namespace("b"))], "belongs in no other"),
        ([namespace("a", *(function(f"f{number}") for number in range(513)))], "over 512"),
        ([{"type": "custom", "name": "a", "format": {"type": "grammar"}}], "`syntax`"),
    ],
)
def test_mistakes_are_named(tools, named):
    with pytest.raises(RequestError, match=named):
        after(ResponseTools(tools))


def test_a_deferred_tool_is_defined_by_the_search_that_finds_it():
    sea = namespace("sea", function("tide", description="Gives tides.", defer_loading=True))
    tools = ResponseTools([SEARCH, sea])
    (search,) = tools.toolbox.tools
    assert "All about sea." in search.description and "Gives tides." not in search.description
    listed, (result,) = after(tools, {"type": "tool_search_output", "call_id": "a", "tools": [sea]})
    assert listed == {"tool_search": True, "sea__tide": False} and "Gives tides." in result
    assert after(ResponseTools([{"type": "tool_search"}, sea]))[0] == {"sea__tide": True}


def test_additional_tools_join_the_list_only_before_the_first_reply():
    first, second = ({"type": "additional_tools", "role": "developer", "tools": [function(name)]} for name in "ab")
    listed, texts = after(ResponseTools([]), first, ANSWER, second)
    assert listed == {"a": True, "b": False} and len(texts) == 2 and '"name":"b"' in texts[1]
    assert after(ResponseTools([]), ANSWER, second)[0] == {"b": True}


def test_an_update_changes_what_may_be_called_but_not_the_list():
    tools, changed = ResponseTools([function("a"), function("b")]), {"properties": {"new": {}}}
    update = {"replace": [{"definition": function("a", parameters=changed)}, {"definition": function("c")}]}
    listed, _ = after(tools, ANSWER, {"type": "configuration_update", "tools": update})
    assert listed == {"a": True, "b": True, "c": False} and tools.choice("auto").allowed == {"a", "c"}
    assert (tools.toolbox.tools[0].parameters, tools.toolbox.tools[0].enforced) == ({}, changed)


def test_each_form_of_tool_choice():
    sea = namespace("sea", function("tide"), function("wave"))
    tools = ResponseTools([sea, {"type": "custom", "name": "patch"}, {"type": "shell"}, {"type": "web_search"}])
    assert tools.choice(Reference("function", "tide")).named == "sea__tide"
    assert tools.choice(Reference("function", "wave", "sea")).named == "sea__wave"
    assert tools.choice(Reference("custom", "patch")).named == "patch"
    assert tools.choice(Reference("shell")).named == "shell"
    assert tools.choice(Reference("namespace", "sea")) == ("required", None, {"sea__tide", "sea__wave"})
    allowed = Reference("allowed_tools", mode="auto", tools=[{"type": "shell"}, {"type": "web_search"}])
    assert tools.choice(allowed) == ("auto", None, {"shell"})
    for absent in (Reference("web_search"), Reference("function", "tide", "sky")):
        with pytest.raises(RequestError, match="`tool_choice`"):
            tools.choice(absent)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.text('a"\\\n:u🦉é', max_size=12), st.integers(1, 7), st.booleans())
def test_an_input_is_read_however_it_is_cut(text, size, escapes):
    arguments, reader = json.dumps({"input": text}, ensure_ascii=escapes), InputReader()
    assert "".join(reader.feed(arguments[at : at + size]) for at in range(0, len(arguments), size)) == text


@pytest.mark.parametrize(
    ("syntax", "definition", "good", "bad"),
    [
        ("regex", "ebb|flood", "ebb", ["ebbs", "a flood", "ebb\n"]),
        ("regex", r"(?i)^\d+ KNOTS$", "7 knots", ["knots"]),
        ("lark", 'start: "(" start* ")"', "(()())", ["(()", "())", ""]),
    ],
)
def test_an_input_is_held_to_its_grammar(syntax, definition, good, bad):
    tool = custom_tool("a", "", InputFormat(syntax, definition, "grammar"))
    faults = [fault_in(json.dumps(tool.enforced), json.dumps({"input": text}), False) for text in (good, *bad)]
    assert definition in tool.description and faults[0] == "" and all("$.input" in each for each in faults[1:])
