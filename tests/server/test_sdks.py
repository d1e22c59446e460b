"""The real SDKs against the real SmolLM2."""

import json
from typing import Literal

import anthropic
import numpy as np
import pydantic
import pytest

from tests.server.running import force, user

QUESTION = "What is the capital of Italy?"
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Today's weather", "parameters": CITY}


class Size(pydantic.BaseModel):
    size: Literal["S", "M", "L"]


def test_chat_streams_what_it_answers_whole(openai_sdk):
    ask = {"model": openai_sdk.models.list().data[0].id, "messages": user(QUESTION), "max_tokens": 12}
    whole = openai_sdk.chat.completions.create(**ask)
    with openai_sdk.chat.completions.stream(**ask, stream_options={"include_usage": True}) as stream:
        pieces = [event.delta for event in stream if event.type == "content.delta"]
        streamed = stream.current_completion_snapshot
    assert "Rome" in whole.choices[0].message.content == "".join(pieces)
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    assert openai_sdk.models.retrieve(whole.model).id == "SmolLM2-135M-Instruct"


def test_chat_tool_round_trip(openai_sdk, smol):
    messages, tools = user("Weather in Oslo?"), [{"type": "function", "function": WEATHER}]
    named = {"type": "function", "function": {"name": "weather"}}
    with openai_sdk.chat.completions.stream(model="any", messages=messages, tools=tools, tool_choice=named) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Lima")

    messages += [choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "Hail, 3 degrees"}]
    assert "Hail, 3 degrees" in smol.call("/apply-template", messages=messages, tools=tools)["prompt"]
    ask = {"model": "any", "messages": messages, "tools": tools, "tool_choice": "none", "max_tokens": 8}
    answer = openai_sdk.chat.completions.create(**ask).choices[0].message
    assert answer.content and not answer.tool_calls


def test_structured_output(openai_sdk):
    parsed = openai_sdk.chat.completions.parse(model="any", messages=user("Write a poem."), response_format=Size)
    assert isinstance(parsed.choices[0].message.parsed, Size)
    assert isinstance(openai_sdk.responses.parse(model="any", input="A poem.", text_format=Size).output_parsed, Size)
    ask = {"model": "any", "messages": user("Write a poem."), "max_tokens": 3}
    bare = openai_sdk.chat.completions.create(**ask, response_format={"type": "json_object"})
    assert bare.choices[0].message.content.lstrip().startswith("{")


def test_text_completions(openai_sdk):
    ask = {"model": "any", "prompt": ["The capital of France is", "One, two, three,"], "max_tokens": 1}
    assert [choice.text for choice in openai_sdk.completions.create(**ask).choices] == [" Paris", " four"]
    chunks = list(openai_sdk.completions.create(**ask, stream=True))
    assert "".join(c.text for chunk in chunks for c in chunk.choices if c.index == 1) == " four"
    assert chunks[-1].usage.completion_tokens == 2


def test_responses(openai_sdk):
    ask = {"model": "any", "input": QUESTION, "instructions": "Be brief."}
    with openai_sdk.responses.stream(**ask, max_output_tokens=40) as stream:
        events = list(stream)
        final = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "Rome" in final.output_text == "".join(e.delta for e in events if e.type == "response.output_text.delta")
    cut = openai_sdk.responses.create(**ask, max_output_tokens=2, top_logprobs=1)
    assert (cut.status, cut.incomplete_details.reason, cut.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        2,
    )
    assert len(cut.output[0].content[0].logprobs) == 2


def test_responses_tool_round_trip(openai_sdk):
    ask = {"model": "any", "tools": [{"type": "function", **WEATHER}], "parallel_tool_calls": False}
    with openai_sdk.responses.stream(**ask, input="Weather in Oslo?", tool_choice="required") as stream:
        pieces = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
        first = stream.get_final_response()
    (call,) = first.output
    assert (call.type, call.name, call.arguments) == ("function_call", "weather", "".join(pieces))
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Hail"}
    chat = [*user("Weather in Oslo?"), call.model_dump(), result]
    second = openai_sdk.responses.create(**ask, input=chat, max_output_tokens=4)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 1


def test_embeddings_put_like_with_like(openai_sdk):
    texts = ["The cat sat on the mat.", "A kitten lay on the rug.", "Interest rates rose by 2% in March."]
    cat, kitten, rates = (np.array(e.embedding) for e in openai_sdk.embeddings.create(model="any", input=texts).data)
    assert cat.shape == (576,) and np.isclose(cat @ cat, 1)
    assert cat @ kitten > cat @ rates
    (short,) = openai_sdk.embeddings.create(model="any", input=texts[0], dimensions=8, encoding_format="float").data
    assert np.allclose(short.embedding, cat[:8] / np.linalg.norm(cat[:8]))


def test_messages(anthropic_sdk):
    ask = {"model": "any", "messages": user(QUESTION), "system": [{"type": "text", "text": "Be brief."}]}
    with anthropic_sdk.messages.stream(**ask, max_tokens=40) as stream:
        text, final = "".join(stream.text_stream), stream.get_final_message()
    assert "Rome" in text and final.stop_reason == "end_turn"
    read = final.usage.input_tokens + final.usage.cache_read_input_tokens
    assert read == anthropic_sdk.messages.count_tokens(**ask).input_tokens
    stopped = anthropic_sdk.messages.create(**ask, max_tokens=40, stop_sequences=["Rome"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "Rome")
    assert stopped.content[0].text == text.partition("Rome")[0]
    assert anthropic_sdk.messages.create(**ask, max_tokens=1).stop_reason == "max_tokens"


def test_messages_tool_round_trip(anthropic_sdk):
    ask = {"model": "any", "tools": [{"name": "weather", "input_schema": CITY}], "max_tokens": 40}
    chat = user("Weather in Oslo?")
    with anthropic_sdk.messages.stream(**ask, messages=chat, tool_choice={"type": "tool", "name": "weather"}) as stream:
        first = stream.get_final_message()
    (call,) = first.content
    assert (first.stop_reason, call.name) == ("tool_use", "weather") and call.input["city"] in ("Oslo", "Lima")
    whole = anthropic_sdk.messages.create(**ask, messages=chat, tool_choice={"type": "tool", "name": "weather"})
    assert whole.content[0].input == call.input
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "Hail"}]}
    chat += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = anthropic_sdk.messages.create(**ask | {"max_tokens": 4}, messages=chat)
    assert second.usage.cache_read_input_tokens and second.usage.input_tokens > 10


def test_a_prefilled_message_is_continued_and_not_repeated(anthropic_sdk, openai_sdk):
    chat = [*user(QUESTION), {"role": "assistant", "content": "It is"}]
    ask = {"model": "any", "messages": chat, "max_tokens": 9, "extra_body": {"grammar": force(" Rome.")}}
    assert anthropic_sdk.messages.create(**ask).content[0].text == " Rome."
    assert openai_sdk.chat.completions.create(**ask).choices[0].message.content == "It is Rome."


def test_errors_have_anthropics_shape(anthropic_sdk):
    with pytest.raises(anthropic.BadRequestError) as raised:
        anthropic_sdk.messages.create(model="any", messages=user([7]), max_tokens=1)
    assert raised.value.body["type"] == "error"
    assert "`messages[0].content[0]` is wrong" in raised.value.body["error"]["message"]
