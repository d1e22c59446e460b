"""The log says where a long prompt parted from the cached ones, and quotes none of it."""

import re

from tests.server.running import CHAT, tokens

RULES = "Name the harbour that you mean. " * 12


def logged(server, route, **body):
    before = len(server.log)
    reply = server.call(route, **body, max_tokens=1, cache_salt="misses")
    return re.findall(r"parts from the nearest cached one (.*), so", server.log[before:]), reply["timings"]


def chat(server, *texts):
    roles = ["system", *["user", "assistant"] * len(texts)]
    return logged(
        server, CHAT, messages=[{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    )


def test_the_token_and_the_message_are_named(tiny):
    assert chat(tiny, RULES, "a", "Secret one.", RULES)[0] == []
    assert chat(tiny, RULES, "a", "Secret one.", RULES, "b", RULES)[0] == []  # it only goes on
    for texts, place in [
        ((RULES, "a", "Secret two.", RULES), "in message 3 (assistant)"),
        (("Secret. " + RULES, "a"), "in message 1 (system)"),
    ]:
        lines, timings = chat(tiny, *texts)
        assert lines == [f"at token {timings['cache_n']} of {timings['cache_n'] + timings['prompt_n']}, {place}"]
    assert chat(tiny, RULES, "a", "Secret three.", "Short.")[0] == []
    assert "Secret" not in tiny.log


def test_a_completion_has_only_the_token(tiny):
    logged(tiny, "/completion", prompt=tokens(400, 1))
    assert logged(tiny, "/completion", prompt=tokens(40, 1) + tokens(300, 2))[0] == ["at token 40 of 340"]
