"""What no grammar holds is checked in every dialect."""

import json

import pydantic
import pytest

from tests.server.running import CHAT, serve, user

LIST = {"type": "array", "minItems": 2, "maxItems": 2, "uniqueItems": True}
SET, NEVER = (
    {"type": "object", "properties": {"a": LIST | {"items": {"enum": values}}}, "required": ["a"]}
    for values in ([1, 2, 3, 4, 5, 6], [1])
)


def bodies(schema):
    function = {"name": "f", "parameters": schema}
    chat, wanted = {"messages": user("Go."), "max_tokens": 300}, {"type": "json_schema", "schema": schema}
    return [
        ("/completion", {"prompt": "a", "json_schema": schema}),
        ("/v1/completions", {"prompt": "a", "json_schema": schema}),
        (CHAT, chat | {"response_format": wanted}),
        ("/v1/responses", {"input": "Go.", "text": {"format": wanted | {"name": "x"}}}),
        ("/v1/messages", chat | {"output_config": {"format": wanted}}),
        (CHAT, chat | {"tools": [{"function": function}], "tool_choice": "required"}),
        ("/v1/responses", {"input": "Go.", "tools": [function | {"type": "function"}], "tool_choice": "required"}),
        ("/v1/messages", chat | {"tools": [{"name": "f", "input_schema": schema}], "tool_choice": {"type": "any"}}),
    ]


@pytest.mark.parametrize(("route", "body"), bodies(NEVER))
def test_a_value_that_fails_ends_in_the_dialects_error(tiny, route, body):
    assert "`uniqueItems` at $.a" in tiny.refusal(route, **body)
    events = list(tiny.events(route, **body))
    assert "`uniqueItems` at $.a" in json.dumps(events[-1])
    assert not any(word in json.dumps(events) for word in ('"tool_calls"', '"function_call"', '"tool_use"'))


def test_each_choice_gets_a_valid_call_whether_streamed_or_not(tiny):
    body = bodies(SET)[5][1] | {"n": 6, "seed": 1, "temperature": 5, "min_p": 0, "logprobs": True, "top_logprobs": 0}
    whole, streamed = tiny.call(CHAT, **body), [""] * 6
    arguments = [choice["message"]["tool_calls"][0]["function"]["arguments"] for choice in whole["choices"]]
    assert all(len(set(json.loads(each)["a"])) == 2 for each in arguments)
    for choice, text in zip(whole["choices"], arguments, strict=True):  # and not those of a draw that failed
        spelled = "".join(entry["token"] for entry in choice["logprobs"]["tool_calls"])
        assert spelled.count("arguments") == 1 and text in spelled.replace(" ", "")
    *chunks, last, _ = tiny.events(CHAT, **body, stream_options={"include_usage": True})
    for (choice,) in (chunk["choices"] for chunk in chunks):
        for call in choice["delta"].get("tool_calls", ()):
            streamed[choice["index"]] += call["function"]["arguments"]
    assert streamed == arguments and last["usage"]["completion_tokens"] == whole["usage"]["completion_tokens"]


@pytest.mark.slow
def test_a_real_model_fills_a_pydantic_model(openai_sdk):
    class Basket(pydantic.BaseModel):
        fruits: set[str] = pydantic.Field(min_length=2, max_length=3)

    asked = {"model": "any", "messages": user("Name three different fruits, as JSON."), "max_tokens": 80}
    assert len(openai_sdk.chat.completions.parse(**asked, response_format=Basket).choices[0].message.parsed.fruits) > 1


@pytest.mark.slow
def test_the_servers_own_schema_is_checked(tiny_model):
    with serve(tiny_model, "-j", json.dumps(NEVER)) as server:
        assert "`uniqueItems`" in server.refusal("/completion", prompt="a")
        assert "`uniqueItems`" in server.refusal(CHAT, messages=user("Go."))
