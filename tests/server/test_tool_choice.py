"""A served model that wants to call a tool, under `tool_choice: "none"`."""

import pytest

from tests.parrot import write_parrot
from tests.server.running import CHAT, force, serve, user

CALL = "<tool_call>", '\n{"name": "tide", "arguments": {}}\n', "</tool_call>"
ASK = {
    "messages": user("When is high water?"),
    "tools": [{"type": "function", "function": {"name": "tide"}}],
    "temperature": 0,
    "max_tokens": 8,
}


@pytest.mark.slow
def test_no_call_comes_and_the_prompt_is_reused(tmp_path):
    with serve(write_parrot(tmp_path / "parrot.gguf", *CALL, control=CALL[::2]), "-np", 1) as server:
        assert server.call(CHAT, **ASK)["choices"][0]["finish_reason"] == "tool_calls"
        reply = server.call(CHAT, **ASK, tool_choice="none")
        assert reply["choices"][0]["message"] == {"role": "assistant", "content": ""}
        assert reply["timings"]["cache_n"] > 4 * reply["timings"]["prompt_n"]
        held = server.call(CHAT, **ASK, tool_choice="none", grammar=force("Noon"))
        assert held["choices"][0]["message"]["content"] == "Noon"
