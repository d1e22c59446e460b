import copy
from concurrent.futures import ThreadPoolExecutor

import pytest

from llmsrv.chat.chat import Chat
from llmsrv.chat.conversation import Conversation, Tool
from llmsrv.system.errors import RequestError, StartupError
from tests.chat.cases import (
    CONTROLS,
    FILE,
    OSLO,
    SIGNATURES,
    TOOLS,
    USER,
    WEATHER,
    accepts,
    called,
    compiled,
    prepare,
    thought,
    understood,
    written,
)

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
PREFILL = {"role": "assistant", "content": "It is "}


def prepared_by(source, *messages, options=None, **fields):
    return Chat(compiled(source), {}, **options or {}).prepare(Conversation(list(messages), **fields))


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"messages": []}, "empty"),
        ({"allowed_tools": frozenset({"launch"}), "tool_choice": "required"}, "allows none"),
        ({"variables": {"preserve_reasoning": "no"}}, "true or false"),
        ({"messages": [USER, PREFILL], "schema": {}}, "cannot be continued"),
        ({"messages": [USER, PREFILL], "tool_choice": "required"}, "cannot be continued"),
        ({"named_tool": "launch"}, "launch"),
        ({"tools": (), "tool_choice": "required"}, "no `tools`"),
        ({"tools": (WEATHER, WEATHER)}, "2 tools named"),
        ({"tools": (Tool("a b", "", {}),)}, "no spaces"),
        ({"variables": {"tools": []}}, "cannot set tools"),
        ({"schema": {"const": "\ud800"}}, "cannot be enforced"),
    ],
)
def test_refusals(fields, message):
    with pytest.raises(RequestError, match=message):
        prepare("hermes", **fields)


def test_plain_chat_is_the_template_and_nothing_more():
    prepared = prepared_by(TURNS, USER)
    assert (prepared.prompt, prepared.grammar, prepared.repeated) == ("[user]Weather in Oslo?", None, "")


def test_variables_of_the_request_beat_those_of_the_server():
    options = {"variables": {"a": 1, "b": 2}, "thinking": False}
    prepared = prepared_by("{{ a }}{{ b }}{{ enable_thinking }}", USER, options=options, variables={"b": 3})
    assert prepared.prompt == "13False"
    with pytest.raises(StartupError, match="cannot set messages"):
        Chat(compiled(TURNS), {}, variables={"messages": []})


def test_a_template_that_always_fails_fails_requests_only():
    chat = Chat(compiled("{{ raise_exception('Never') }}"), {})
    assert chat.format_name == "generic" and not chat.capabilities["supports_tools"]
    with pytest.raises(RequestError, match="Never"):
        chat.prepare(Conversation([USER]))


def test_generic_tools_and_history():
    results = [{"role": "tool", "tool_call_id": f"call_{n}", "content": text} for n, text in enumerate(["A", "```"])]
    messages = [USER, called(("weather", OSLO), ("weather_now", {})), *results]
    before = copy.deepcopy(messages)
    system, _, rest = prepared_by(TURNS, *messages, tools=TOOLS).prompt.partition("[user]")
    assert system.startswith("[system]") and "Today's weather" in system and '"enum": ["Oslo", "Lima"]' in system
    assert rest == (
        f"Weather in Oslo?[assistant]{written('generic', ('weather', OSLO), ('weather_now', {}))}"
        "[user]The tool weather returned:\n```\nA\n```\nThe tool weather_now returned:\n````\n```\n````"
    )
    assert messages == before


def test_history_may_hold_a_call_that_was_cut_short():
    message = called(("write", {}))
    message["tool_calls"][0]["function"]["arguments"] = '{"text": "a'
    assert '{"raw": "{\\"text\\": \\"a"}' in prepared_by(TURNS, USER, message, USER).prompt


@pytest.mark.parametrize(
    "source, repeated", [(TURNS, "It is "), (TURNS.replace("m.content", "m.content|trim"), "It is")]
)
def test_continuing(source, repeated):
    prepared = prepared_by(source, USER, PREFILL)
    assert prepared.repeated == repeated and prepared.prompt.endswith(f"[assistant]{repeated}")
    assert understood(prepared, " <think>x") == (" <think>x", "", [])


def test_a_prompt_that_opens_reasoning():
    source = TURNS + "{{ '<think>\\n' }}"
    prepared = prepared_by(source, USER, schema={"type": "integer"})
    assert understood(prepared, "Hm.</think>\n\n7") == ("7", "Hm.", [])
    assert accepts(prepared, "Hm.</think>\n\n7") and not accepts(prepared, "7")
    closed = prepared_by(source, USER, options={"thinking": False})
    assert closed.prompt.endswith("<think>\n\n</think>\n\n") and understood(closed, "7") == ("7", "", [])


def test_control_tokens_that_the_parser_needs():
    harmony = prepare("gpt-oss")
    assert CONTROLS["<|end|>"] in harmony.not_end_ids <= harmony.visible_ids
    for syntax in SIGNATURES:
        text = thought(syntax, "Hm.") + written(syntax, ("write", FILE))
        assert {token for marker, token in CONTROLS.items() if marker in text} <= prepare(syntax).visible_ids
    assert CONTROLS["<|end|>"] not in prepare("generic").not_end_ids


def test_a_developer_message_is_a_system_message():
    assert prepared_by(TURNS, {"role": "developer", "content": "Be brief."}, USER).prompt.startswith(
        "[system]Be brief."
    )


@pytest.mark.parametrize("syntax", ["hermes", "gemma4"])
def test_a_long_chain_of_references(syntax):
    links = {str(n): {"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(1000)}
    schema = {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": links | {"1000": {"type": "null"}}}
    prepared = prepare(syntax, tools=(Tool("f", "", schema),))
    assert accepts(prepared, written(syntax, ("f", {"a": [[]]})))


def test_tools_too_large_for_one_grammar_are_outlined_and_checked():
    def shape(n):
        deep = {"type": "array", "items": {"type": "array", "items": {"const": str(n) * 200_000}}}
        return {"properties": {"a": {"type": "integer"}, "b": deep}, "required": ["a"]}

    prepared = prepare("hermes", tools=tuple(Tool(f"f{n}", "", shape(n)) for n in range(6)))
    assert accepts(prepared, written("hermes", ("f0", {"a": 1}))) and prepared.watch
    assert not accepts(prepared, written("hermes", ("f0", {})))


def test_threads_share_one_chat():
    def prepare_for(n):
        tool = Tool(f"f{n}", "", {"properties": {"a": {"const": n}}})
        prepared = prepare("qwen-xml", messages=[USER | {"content": str(n)}], tools=(tool,), named_tool=tool.name)
        return prepared.prompt, prepared.grammar

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(prepare_for, range(24))) == list(map(prepare_for, range(24)))
