"""Whatever a client keeps in its history is read, and the model is shown any text in it."""

import base64
import json
import typing
from contextlib import suppress

import anthropic.types.beta
import msgspec
import openai.types.responses
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmsrv.http.api.anthropic.history import ClientTool, Turn, read_tools, read_turns
from llmsrv.http.api.attribution import without_attribution
from llmsrv.http.api.content import text_of
from llmsrv.http.api.openai.chat_messages import ChatMessage, read_messages
from llmsrv.http.api.openai.response_items import ItemReader
from llmsrv.http.api.openai.response_tools import ResponseTools
from llmsrv.system.errors import RequestError

BYTES = base64.b64encode(bytes(range(256))).decode()
PICTURE = f"data:image/png;base64,{BYTES}"
NOTE = base64.b64encode(b"high water").decode()


def from_items(*items):
    reader = ItemReader(ResponseTools([]))
    for item in items:
        reader.read(item, "input")
    return reader.messages()


def from_turns(*turns, toolbox=None):
    sent = [{"role": role, "content": content} for role, content in turns]
    return read_turns(msgspec.convert(sent, list[Turn]), toolbox or read_tools([]))


def outline(messages):
    return [
        (each["role"], each["content"], *(call["function"]["name"] for call in each.get("tool_calls", ())))
        for each in messages
    ]


@pytest.mark.parametrize(
    "part",
    [
        {"type": "refusal", "refusal": "high water"},
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "high water"}},
        {"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "high water"}]}},
        {"type": "search_result", "source": "a", "title": "b", "content": [{"type": "text", "text": "high water"}]},
        {"type": "input_file", "filename": "a.txt", "file_data": f"data:text/plain;base64,{NOTE}"},
        {"type": "file", "file": {"file_data": NOTE}},
        {"type": "file", "file": {"file_data": "data:,high%20water"}},
        {"type": "resource", "resource": {"uri": "a", "text": "high water", "blob": BYTES}},
        {"type": "web_search_result", "title": "high water", "encrypted_content": BYTES},
        {"type": "encrypted_content", "encrypted_content": "high water"},
        {"type": "not_invented_yet", "a": [{"b": "high water", "c": PICTURE}]},
        {"type": ["odd"], "text": {"value": "high water"}},
        {"tide": "high water"},
    ],
)
def test_text_in_any_part_is_shown(part):
    assert "high water" in text_of([part]) and BYTES[:40] not in text_of([part])


@pytest.mark.parametrize(
    ("part", "what"),
    [
        ({"type": "image_url", "image_url": {"url": PICTURE}}, "An image"),
        ({"type": "input_image", "file_id": "a"}, "An image"),
        ({"type": "image", "source": {"type": "base64", "data": BYTES}}, "An image"),
        ({"type": "file", "file": {"file_data": PICTURE}}, "An image"),
        ({"type": "input_audio", "input_audio": {"data": BYTES}}, "A recording"),
        ({"type": "video_url", "video_url": {"url": "a"}}, "A video"),
        ({"type": "input_file", "filename": "a.bin", "file_data": BYTES}, "A file named a.bin"),
        ({"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": NOTE}}, "A file"),
    ],
)
def test_a_medium_becomes_a_placeholder(part, what):
    assert (
        text_of([part]) == f"[{what} was attached here, but you cannot see it: it is not in a form that you can read.]"
    )


def examples(shape, depth=0):
    """Makes values of one of an SDK's types: one for each member of a union, with every field filled."""
    origin, parts = typing.get_origin(shape), typing.get_args(shape)
    if origin is typing.Literal:
        return [parts[0]]
    if origin is typing.Union:
        return [each for part in parts if part is not type(None) for each in examples(part, depth)]
    if getattr(origin, "__name__", "") in ("Required", "Annotated"):
        return examples(parts[0], depth)
    if origin is dict:
        return [{}]
    if origin:
        return [examples(parts[0], depth + 1) if depth < 4 else []]
    if isinstance(shape, type) and issubclass(shape, dict):
        fields = {name: examples(part, depth + 1) for name, part in typing.get_type_hints(shape).items()}
        return [{name: values[0] for name, values in fields.items() if values}]
    return {str: ["a"], bool: [False], int: [1], float: [1.0], object: [{}]}.get(shape, [])


@pytest.mark.slow
def test_every_type_that_the_sdks_know_is_read():
    items = examples(openai.types.responses.ResponseInputItemParam)
    blocks = examples(anthropic.types.beta.BetaContentBlockParam)
    assert len(items) > 30 and len(blocks) > 20
    assert len(from_items(*items)) > 20
    for block in blocks:
        assert from_turns(("user", [block])) and from_turns(("assistant", [block]))


def test_calls_that_openai_ran_come_with_their_results():
    messages = from_items(
        {"type": "web_search_call", "id": "a", "status": "completed", "action": {"query": "tides"}},
        {"type": "mcp_call", "id": "b", "server_label": "sea", "name": "tide", "arguments": "{}", "output": "High"},
        {"type": "code_interpreter_call", "id": "c", "code": "6*7", "outputs": [{"type": "logs", "logs": "42"}]},
        {"type": "image_generation_call", "id": "d", "result": BYTES},
    )
    assert [each[2] for each in outline(messages[::2])] == [
        "web_search",
        "sea__tide",
        "code_interpreter",
        "image_generation",
    ]
    assert [each["content"][:9] for each in messages[1::2]] == ["completed", "High", "logs: 42", "[An image"]
    assert [each["tool_call_id"] for each in messages[1::2]] == [each["tool_calls"][0]["id"] for each in messages[::2]]
    assert "tides" in messages[0]["tool_calls"][0]["function"]["arguments"]


def test_other_items_become_notes():
    messages = from_items(
        {"type": "compaction", "encrypted_content": BYTES},
        {"type": "agent_message", "author": "kim", "content": [{"type": "input_text", "text": "Go."}]},
        {"type": "item_reference", "id": "msg_1"},
        {"type": "item_reference", "id": "rs_1"},
        {"type": "other"},
        {"type": "shell_call_output", "call_id": "a", "output": [{"stdout": "hi", "outcome": {"type": "timeout"}}]},
    )
    compacted, told, forgotten, result = (each["content"] for each in messages)
    assert "compacted" in compacted and "no longer stored" in forgotten
    assert (told, result) == ("[agent_message]\nauthor: kim\nGo.", "stdout: hi\noutcome: timeout")


def test_a_result_from_anthropics_server_splits_the_turn():
    blocks = [
        {"type": "text", "text": "Looking."},
        {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {"query": "tides"}},
        {"type": "web_search_tool_result", "tool_use_id": "a", "content": [{"type": "web_search_result", "url": "b"}]},
        {"type": "redacted_thinking", "data": BYTES},
        {"type": "text", "text": "High.", "citations": [{"cited_text": "c"}]},
    ]
    assert outline(from_turns(("assistant", blocks))) == [
        ("assistant", "Looking.", "web_search"),
        ("tool", "[web_search_result]\nurl: b"),
        ("assistant", "High."),
    ]


def test_a_summary_stands_for_all_before_it():
    def after(summary):
        blocks = [{"type": "compaction", "content": summary}, {"type": "text", "text": "So."}]
        return [each["content"] for each in from_turns(("user", "Old."), ("assistant", blocks), ("user", "New."))]

    assert after("Tides.") == ["A summary of the chat so far:\nTides.", "So.", "New."]
    assert after(None) == ["Old.", "So.", "New."]


def test_a_system_message_can_be_for_one_turn():
    turns = [
        Turn("user", "A"),
        Turn("system", "Hurry.", "next_user_message"),
        Turn("assistant", "B"),
        Turn("user", "C"),
    ]
    assert [each["content"] for each in read_turns(turns[:2], read_tools([]))] == ["A", "Hurry."]
    assert [each["content"] for each in read_turns(turns, read_tools([]))] == ["A", "B", "C"]


def test_anthropics_deferred_tools_load_where_they_are_named():
    tools = [ClientTool("find"), *(ClientTool(name, description="Gives tides.", defer_loading=True) for name in "ab")]
    toolbox = read_tools(tools)
    assert [tool.name for tool in toolbox.tools] == ["find"]
    found = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "tool_reference", "tool_name": "a"}]}
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "find"}}
    first, again, gone = from_turns(("user", [found, found]), ("system", [removal]), toolbox=toolbox)
    assert "Gives tides." in first["content"] and "Gives tides." not in again["content"] and "find" in gone["content"]
    assert [(tool.name, tool.is_listed) for tool in toolbox.tools] == [("find", True), ("a", False)]
    assert toolbox.allowed == {"a"}
    hosted = read_tools([ClientTool("s", "tool_search_tool_regex_20251119"), *tools])
    assert [tool.name for tool in hosted.tools if tool.is_listed] == ["find", "a", "b"]


def test_an_assistants_chat_message_in_each_form():
    sent = [
        {"refusal": "No."},
        {"audio": {"id": "a", "transcript": "Said."}},
        {"function_call": {"name": "old", "arguments": "{}"}},
        {"tool_calls": [{"id": "a", "type": "custom", "custom": {"name": "patch", "input": "+a\n"}}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, "Yes."]},
    ]
    messages = read_messages([msgspec.convert({"role": "assistant"} | each, ChatMessage) for each in sent])
    assert [each[1:] for each in outline(messages)] == [("No.",), ("Said.",), ("", "old"), ("", "patch"), ("Yes.",)]
    assert json.loads(messages[3]["tool_calls"][0]["function"]["arguments"]) == {"input": "+a\n"}
    assert messages[4]["reasoning_content"] == "Hm."


@pytest.mark.parametrize("joint", ["", " ", "\n", "\n\n"])
@pytest.mark.parametrize("fields", ["cc_version=2.1.9.e51; cc_entrypoint=cli; cch=a5145;", "cc_version=3; new=a-b;"])
def test_claude_codes_billing_line_is_left_out(fields, joint):
    line = f"x-anthropic-billing-header: {fields}"
    for role in ("system", "user"):
        assert without_attribution([{"role": role, "content": f"{line}{joint}Be brief."}])[0]["content"] == "Be brief."
    quoted = [{"role": "system", "content": f"Explain {line}"}, {"role": "user", "content": line}]
    assert without_attribution([{"role": "system", "content": line}, *quoted]) == quoted


NAMES = "content text name call_id arguments input output tools tool source file data action role add replace reference"
TYPES = """message reasoning function_call custom_tool_call shell_call x_call x_output tool_search_output compaction
additional_tools configuration_update text document file image tool_use tool_result tool_reference tool_addition
thinking function custom namespace"""


def typed(values):
    fields = st.dictionaries(st.sampled_from(NAMES.split()), values, max_size=3)
    return st.builds(lambda kind, rest: {"type": kind} | rest, st.sampled_from(TYPES.split()), fields)


SHAPELESS = st.recursive(
    st.sampled_from([None, True, 7, "", "user", "data:,%ff", []]),
    lambda inner: st.lists(inner, max_size=2) | typed(inner),
    max_leaves=6,
)


@pytest.mark.slow
@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(typed(SHAPELESS))
def test_a_part_of_any_shape_is_read_or_named_as_wrong(part):
    assert isinstance(text_of([part]), str)
    for read in (lambda: from_items(part), lambda: from_turns(("assistant", [part]))):
        with suppress(RequestError):
            assert all(isinstance(message["content"], str) for message in read())
