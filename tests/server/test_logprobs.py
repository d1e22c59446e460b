"""Log-probabilities spell exactly the text that is returned, on random tokens that split characters and stops."""

import random

import pytest

from tests.server.running import CHAT, user


def spelled(entries):
    return b"".join(bytes(entry["bytes"]) for entry in entries).decode(errors="replace")


def drawn(server, route, seed, **body):
    """Adds a stop string from the middle of the text that the seed gives."""
    body |= {"seed": seed, "temperature": 2, "max_tokens": 40}
    reply = server.call(route, **body)
    text = reply["content"] if "content" in reply else reply["choices"][0]["message"]["content"]
    start = random.Random(seed).randrange(len(text) or 1)
    return body | {"stop": [text[start : start + seed % 4], text[:2] + "never"]}


@pytest.mark.parametrize("seed", range(8))
def test_completions(tiny, seed):
    body = drawn(tiny, "/completion", seed, prompt="Hello", n_probs=1)
    whole = tiny.call("/completion", **body)
    entries = whole["completion_probabilities"]
    assert spelled(entries) == whole["content"]
    events = tiny.events("/completion", **body)
    assert [entry for event in events for entry in event.get("completion_probabilities", ())] == entries
    listed = tiny.call("/v1/completions", **body)["choices"][0]["logprobs"]
    assert listed["token_logprobs"] == [entry["logprob"] for entry in entries]
    *chunks, _ = tiny.events("/v1/completions", **body)
    assert {key: [x for chunk in chunks for x in chunk["choices"][0]["logprobs"][key]] for key in listed} == listed


@pytest.mark.parametrize("seed", range(8))
def test_chats(tiny, seed):
    body = drawn(tiny, CHAT, seed, messages=user("Hello"), logprobs=True, top_logprobs=1)
    (whole,) = tiny.call(CHAT, **body)["choices"]
    entries = whole["logprobs"]["content"]
    assert spelled(entries) == whole["message"]["content"] and all(entry["bytes"] for entry in entries)
    *chunks, _ = tiny.events(CHAT, **body)
    scored = [chunk["choices"][0]["logprobs"] for chunk in chunks]
    assert [entry for each in scored if each for entry in each["content"]] == entries
