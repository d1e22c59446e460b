"""Details of requests and replies that clients written for llama-server or OpenAI rely on."""

import json

import pytest

from tests.server.running import CHAT, force, user


def streamed_text(server, **more):
    *chunks, _ = server.events(CHAT, messages=user("Go."), **more)
    return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)


def test_a_chat_stream_joins_characters_that_span_tokens(tiny):
    assert streamed_text(tiny, grammar=force("one 茶 🦉 two")) == "one 茶 🦉 two"


def test_a_chat_stream_sends_no_part_of_a_stop_string_that_spans_tokens(tiny):
    assert streamed_text(tiny, grammar=force("north east south west"), stop=["st sou"]) == "north ea"


def test_every_chunk_has_a_choice_unless_usage_is_asked_for(tiny):
    *chunks, done = tiny.events(CHAT, messages=user("Hi"), max_tokens=4, ignore_eos=True)
    assert done == "[DONE]" and {len(chunk["choices"]) for chunk in chunks} == {1}


def test_a_large_body_with_curls_default_content_type_is_json(tiny):
    body, headers = json.dumps({"content": " the" * 4000}), {"Content-Type": "application/x-www-form-urlencoded"}
    assert len(tiny.post("/tokenize", content=body, headers=headers).json()["tokens"]) == 4000


def test_a_schema_is_enforced_through_its_references_or_refused(tiny):
    def ask(schema):
        wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        return {"messages": user("Hi"), "temperature": 0, "response_format": wanted}

    schema = {
        "type": "object",
        "properties": {"side": {"$ref": "#/$defs/side"}},
        "required": ["side"],
        "additionalProperties": False,
        "$defs": {"side": {"enum": ["left", "right"]}},
    }
    content = tiny.call(CHAT, **ask(schema))["choices"][0]["message"]["content"]
    assert json.loads(content) in ({"side": "left"}, {"side": "right"})
    assert "pattern" in tiny.refusal(CHAT, **ask({"type": "string", "pattern": "^[0-9$"}))


def test_the_sdk_gets_logprobs_for_each_choice_up_to_max_completion_tokens(openai_sdk):
    ask = {"model": "any", "messages": user("Hi"), "n": 2, "logprobs": True, "top_logprobs": 2}
    reply = openai_sdk.chat.completions.create(**ask, max_completion_tokens=3, extra_body={"ignore_eos": True})
    alternatives = {each.index: [len(step.top_logprobs) for step in each.logprobs.content] for each in reply.choices}
    assert alternatives == {0: [2, 2, 2], 1: [2, 2, 2]}


@pytest.mark.parametrize("prompt", [[-5], [5, -1]])
def test_a_negative_token_id_is_refused(tiny, prompt):
    assert f"{prompt[-1]} is not a token" in tiny.refusal("/completion", prompt=prompt, n_predict=1)
