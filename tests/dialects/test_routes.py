"""What agents send and get over HTTP, from one server whose model answers each cue word with a given call."""

import json

import openai
import pytest
from openai.types.responses import Response

from llmsrv.chat.template import CHATML
from tests.actor import write_actor
from tests.server.running import CHAT, serve, user

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
LINES = '+a "b" \\ é\n' * 30
GRAMMAR = {"syntax": "lark", "definition": 'start: ("+" /.+/ "\\n")+'}
TIDE = {"type": "function", "name": "tide", "parameters": {"properties": {"port": {"type": "string"}}}}
SEA = {"type": "namespace", "name": "mcp__sea", "description": "The sea.", "tools": [TIDE]}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", **GRAMMAR}}
SEARCH = {"type": "tool_search", "execution": "client"}
TOOLS = [SEA, PATCH, SEARCH, {"type": "local_shell"}, {"type": "shell"}, {"type": "apply_patch"}]
CALLS = {
    "TIDE": ("mcp__sea__tide", {"port": "Brest"}),
    "PATCH": ("patch", {"input": LINES}),
    "SEARCH": ("tool_search", {"query": "tides"}),
    "LOCAL": ("local_shell", {"command": ["ls"]}),
    "SHELL": ("shell", {"commands": ["pwd"]}),
    "DELETE": ("apply_patch", {"type": "delete_file", "path": "a", "diff": ""}),
}


def pieces(name, arguments):
    text = f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    return [text[at : at + 151] for at in range(0, len(text), 151)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    script = {"": ["High", " water"]} | {cue: pieces(*call) for cue, call in CALLS.items()}
    model = write_actor(tmp_path_factory.mktemp("actor") / "a.gguf", script, template=CHATML, context=8192)
    with serve(model, "--api-key", "kim,lee", "--temp", 0, headers={"X-Api-Key": "kim"}) as running:
        yield running


@pytest.fixture(scope="module")
def sdk(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="kim", max_retries=0) as client:
        yield client


def count(server, **body):
    return server.call(f"{RESPONSES}/input_tokens", **body)["input_tokens"]


@pytest.mark.parametrize(
    ("cue", "expected"),
    [
        ("TIDE", {"type": "function_call", "namespace": "mcp__sea", "name": "tide", "arguments": '{"port":"Brest"}'}),
        ("PATCH", {"type": "custom_tool_call", "name": "patch", "input": LINES}),
        ("SEARCH", {"type": "tool_search_call", "execution": "client", "arguments": {"query": "tides"}}),
        ("LOCAL", {"type": "local_shell_call", "action": {"type": "exec", "command": ["ls"], "env": {}}}),
        (
            "SHELL",
            {"type": "shell_call", "action": {"commands": ["pwd"], "timeout_ms": None, "max_output_length": None}},
        ),
        ("DELETE", {"type": "apply_patch_call", "operation": {"type": "delete_file", "path": "a"}}),
    ],
)
def test_a_call_has_the_shape_of_its_tool_and_is_replayed(server, cue, expected):
    whole, events = (
        server.call(RESPONSES, input=cue, tools=TOOLS),
        list(server.events(RESPONSES, input=cue, tools=TOOLS)),
    )
    Response.model_validate(whole)
    (call,), (streamed,) = whole["output"], [each["item"] for each in events if each["type"].endswith("item.done")]
    assert expected.items() <= call.items() and expected.items() <= streamed.items()
    if "name" in expected:
        assert "".join(each.get("delta", "") for each in events) == expected.get("input", expected.get("arguments"))
    result = {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": "Done."}
    usage = server.call(RESPONSES, input=[*user(cue), call, result], tools=TOOLS, max_output_tokens=1)["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] >= whole["usage"]["input_tokens"]


def test_a_tool_that_a_search_found_is_called_and_the_prefix_holds(server):
    first = server.call(RESPONSES, input="Go.", tools=[SEARCH])
    found = [{"type": "tool_search_output", "call_id": "a", "tools": [SEA]}, *user("TIDE")]
    second = server.call(RESPONSES, input=found, tools=[SEARCH], previous_response_id=first["id"])
    assert second["output"][0]["namespace"] == "mcp__sea"
    assert second["usage"]["input_tokens_details"]["cached_tokens"] >= first["usage"]["input_tokens"]


def test_an_input_that_breaks_its_grammar_is_never_sent(server):
    def patch(syntax, definition):
        return [PATCH | {"format": {"type": "grammar", "syntax": syntax, "definition": definition}}]

    assert "`x-lark` at $.input" in server.refusal(RESPONSES, input="PATCH", tools=patch("lark", 'start: "+"'))
    assert "`patch`" in server.refusal(RESPONSES, input="PATCH", tools=patch("lark", "start: nothing"))
    forced = server.call(RESPONSES, input="Go.", tools=patch("regex", "ebb|flood"), tool_choice="required")
    assert forced["output"][0]["input"] in ("ebb", "flood")


def test_a_custom_tool_in_chat_completions(server):
    tools = [{"type": "custom", "custom": {"name": "patch", "format": {"type": "grammar", "grammar": GRAMMAR}}}]
    ask = {"messages": user("PATCH"), "tools": tools, "tool_choice": {"type": "custom", "custom": {"name": "patch"}}}
    (call,) = server.call(CHAT, **ask)["choices"][0]["message"]["tool_calls"]
    assert (call["type"], call["custom"]) == ("custom", {"name": "patch", "input": LINES})
    deltas = [each["choices"][0]["delta"] for each in list(server.events(CHAT, **ask))[:-1]]
    assert "".join(call["custom"]["input"] for each in deltas for call in each.get("tool_calls", ())) == LINES


def test_a_stored_response_is_continued_fetched_and_deleted(server, sdk):
    first = sdk.responses.create(model="any", input="One.", instructions="Only this once.")
    with sdk.responses.stream(model="any", input="Two.", previous_response_id=first.id) as stream:
        second = stream.get_final_response()
    chat = [*user("One."), {"role": "assistant", "content": "High water"}, *user("Two.")]
    referring = [chat[0], {"type": "item_reference", "id": first.output[0].id}, chat[2]]
    assert second.usage.input_tokens == count(server, input=chat) == count(server, input=referring)
    assert sdk.responses.retrieve(first.id) == first
    sdk.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        sdk.responses.retrieve(first.id)
    longer = [*chat, chat[1], *user("Three.")]
    assert count(server, input="Three.", previous_response_id=second.id) == count(server, input=longer)
    unstored = sdk.responses.create(model="any", input="One.", store=False)
    assert "not stored" in server.refusal(RESPONSES, input="Two.", previous_response_id=unstored.id)


def test_no_tenant_reaches_anothers_response(server):
    own, other = server.call(RESPONSES, input="One."), {"X-Api-Key": "lee"}
    path = f"{RESPONSES}/{own['id']}"
    assert server.get(path, headers=other).status_code == server.delete(path, headers=other).status_code == 404
    assert (
        server.post(RESPONSES, json={"input": "a", "previous_response_id": own["id"]}, headers=other).status_code == 400
    )
    known, unknown = (
        server.post(f"{RESPONSES}/input_tokens", json={"input": [{"id": name}, *user("a")]}, headers=other).json()
        for name in (own["output"][0]["id"], "msg_0")
    )
    assert known == unknown and server.get(path).json() == own


def test_tokens_are_counted_as_they_would_be_read(server):
    read = server.call(CHAT, messages=user("Go."))["usage"]["prompt_tokens"]
    expected = {"object": "response.input_tokens", "input_tokens": read}
    assert server.call(f"{CHAT}/input_tokens", messages=user("Go.")) == expected
    assert server.call("/responses/input_tokens", input="Go.") == expected
    assert count(server, input="7" * 9000) > 9000


def test_progress_and_timings_in_a_response_stream(server):
    events = list(server.events(RESPONSES, input="Go on.", return_progress=True, timings_per_token=True))
    *_, last = (each for each in events if "prompt_progress" in each)
    read = events[-1]["response"]["usage"]["input_tokens"]
    assert (last["type"], last["prompt_progress"]["processed"]) == ("response.in_progress", read)
    assert [each["timings"]["predicted_n"] for each in events if "delta" in each] == [1, 2] and events[-1]["timings"]


def test_the_billing_line_reaches_no_prompt(server):
    def counts(system):
        return (
            server.call(f"{MESSAGES}/count_tokens", system=system, messages=user("Go."))["input_tokens"],
            server.call(f"{CHAT}/input_tokens", messages=[{"role": "system", "content": system}, *user("Go.")]),
            count(server, instructions=system, input="Go."),
        )

    assert counts("x-anthropic-billing-header: cc_version=2.1.9.e51; cch=a5145;\nBe brief.") == counts("Be brief.")


def test_half_an_emoji_in_text_and_in_arguments(server):
    call = {"id": "a", "function": {"name": "f", "arguments": json.dumps({"cut": "b\ud83e"})}}
    chat = [*user("a\udd89"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "c\ud83e"}]
    prompt = server.post("/apply-template", content=json.dumps({"messages": chat})).json()["prompt"]
    assert all(f"{letter}\ufffd" in prompt for letter in "abc")


def test_too_long_a_prompt_is_worded_as_each_client_expects(server):
    error = server.post(MESSAGES, json={"messages": user("7" * 9000), "stream": True}).json()["error"]
    assert error["message"].startswith(f"prompt is too long: {error['n_prompt_tokens']} tokens > 8191 maximum")
    assert "exceeds the available context size" in error["message"]
    ask = {"input": "7" * 9000, "stream": True}
    plain, codex = (server.post(RESPONSES, json=ask, headers=each) for each in ({}, {"Originator": "codex_exec"}))
    assert (plain.json()["error"]["code"], codex.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert plain.status_code == codex.status_code == 400


def test_many_large_pictures_do_not_end_a_chat(server):
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "A" * (1 << 20)}}
    assert server.call(MESSAGES, messages=user([picture] * 14))["content"][0]["text"] == "High water"
