"""Each field of these requests is within its own limit, and the whole is refused."""

import json

import pytest

from llmsrv.http import json_input
from llmsrv.http.api.prompts import MOST_TOKENS
from tests.server.running import CHAT, serve, user


def test_choices_times_tokens_times_alternatives(tiny):
    asked = {"messages": user("Go."), "n": 128, "logprobs": True, "top_logprobs": 1024, "ignore_eos": True}
    before = tiny.metric("llamacpp:n_decode_total")
    assert "--request-memory" in tiny.refusal(CHAT, **asked, max_tokens=60)
    assert tiny.metric("llamacpp:n_decode_total") == before


def test_a_reply_that_outgrows_its_share_fails_alone_and_gives_it_back(tiny_model):
    asked = {"prompt": "one", "n": 32, "n_probs": 300, "ignore_eos": True, "stop": "never written"}
    with serve(tiny_model, "--request-memory", 128, "--context-shift") as server, server.endless_stream() as events:
        for _ in range(3):
            assert "with its reply" in server.refusal("/completion", **asked)
        assert next(events)["tokens"] and server.complete("one", 2)["tokens"]


@pytest.mark.parametrize(
    ("value", "said"),
    [
        (b"[%b0]" % (b"0," * json_input.MOST_VALUES), "JSON values"),
        (b"[%b0]" % (b"[]," * json_input.MOST_COMPOUNDS), "lists and objects"),
        (b'{%b"a":0}' % (b'"a":0,' * json_input.MOST_KEYS), "JSON keys"),
        (b'"%b\\ud83d\\ude00"' % (b"a" * json_input.MOST_WIDE_STRING_BYTES), "not all ASCII"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_field_that_would_be_ignored(tiny, value, said):
    reply = tiny.post("/tokenize", content=b'{"content": "a", "unknown": %b}' % value)
    assert reply.status_code == 400 and said in reply.text


def test_tokens_in_and_text_out(tiny):
    assert f"over {MOST_TOKENS} tokens" in tiny.refusal("/tokenize", content="1 " * MOST_TOKENS)
    longest = max(tiny.call("/tokenize", content="<|im_start|>")["tokens"])
    assert "MiB" in tiny.refusal("/detokenize", tokens=[longest] * 1_000_000)


def test_biases_count_the_tokens_of_their_texts(tiny):
    assert "`logit_bias`" in tiny.refusal("/completion", prompt="one", logit_bias=[["xy" * 100, 1]] * 2000)


def test_embeddings_name_the_model_that_made_them(tiny):
    assert tiny.call("/v1/embeddings", input="one", model="text-embedding-3-small")["model"] == "tiny"


def test_a_reply_written_in_chunks_is_whole(tiny):
    reply = tiny.post("/completion", json={"prompt": "one", "n_predict": 60, "n_probs": 300, "ignore_eos": True})
    assert [len(each["top_logprobs"]) for each in json.loads(reply.content)["completion_probabilities"]] == [300] * 60


def test_a_response_stream_repeats_its_logprobs_in_order_at_the_end(tiny):
    asked = {
        "input": "Go.",
        "max_output_tokens": 30,
        "top_logprobs": 200,
        "ignore_eos": True,
        "grammar": "root ::= [a-z]+",
    }
    events = list(tiny.events("/v1/responses", **asked))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    sent = [step for event in events if event["type"].endswith(".delta") for step in event["logprobs"]]
    assert len(sent) == 30 and events[-1]["response"]["output"][0]["content"][0]["logprobs"] == sent
