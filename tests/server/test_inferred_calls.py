"""A served model's inferred format, whose markers are control tokens, an end token and several tokens."""

import json

import pytest

from tests.chat.made_templates import JSON, each_call, template
from tests.parrot import write_parrot
from tests.server.running import CHAT, serve, user

TEMPLATE = template(
    each_call("<|run|>tool {{ name }}<|with|>" + JSON), thought="<|mull|>{{ m.reasoning_content }}<|end|>"
)
MARKERS = "<|mull|>", "<|end|>", "<|run|>", "<|with|>"
PIECES = "<|mull|>", "Hm.", "<|end|>", "<|run|>", "tool ", "tide", "<|with|>", '{"port": "Brest",', ' "day": 2}'
PARAMETERS = {"type": "object", "properties": {"day": {"type": "integer"}, "port": {"type": "string"}}}


@pytest.mark.slow
def test_the_banner_names_the_format_and_a_call_arrives(tmp_path):
    model = write_parrot(tmp_path / "a.gguf", *PIECES, control=MARKERS, template=TEMPLATE)
    tools = [{"type": "function", "function": {"name": "tide", "parameters": PARAMETERS}}]
    with serve(model, "--temp", 0) as server:
        assert "tool calls in the named-json format" in server.log
        message = server.call(CHAT, messages=user("Go."), tools=tools, max_tokens=20)["choices"][0]["message"]
    (call,) = message["tool_calls"]
    assert message["reasoning_content"] == "Hm." and not message["content"]
    assert json.loads(call["function"]["arguments"]) == {"port": "Brest", "day": 2}
