"""A client's mistake is a 4xx that names it."""

import json
import socket

import pytest

from llmsrv.http.api.native import Completion
from llmsrv.http.api.openai.chat import ChatCompletion
from llmsrv.http.json_input import MOST_DEPTH
from llmsrv.http.uploads import MOST_BODY_BYTES
from tests.server.running import CHAT, tokens, user

TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        ({"temperature": "hot"}, "`temperature`"),
        ({"top_p": 2}, "`top_p`"),
        ({"n_predict": 1.5}, "`n_predict`"),
        ({"prompt": None}, "`prompt`"),
        ({"prompt": []}, "`prompt`"),
        ({"prompt": [1, [2]]}, "`prompt`"),
        ({"prompt": [99999]}, "99999 is not a token"),
        ({"prompt": ["a"] * 2049}, "at most 2048"),
        ({"n": 129}, "`n`"),
        ({"stop": ["a"] * 65}, "`stop`"),
        ({"stop": "a" * 1025}, "`stop`"),
        ({"id_slot": 4}, "no slot 4"),
        ({"samplers": ["top_z"]}, "top_z"),
        ({"logit_bias": [[5, True]]}, "`logit_bias`"),
        ({"logit_bias": {"99999": 1}}, "`logit_bias`"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": "#" * 300_000}, "at most"),
        ({"grammar": 'root ::= "a"', "json_schema": {}}, "send one"),
        ({"grammar": 'root ::= "a"', "grammar_lazy": True}, "`grammar_lazy`"),
        ({"image_data": [{"data": "AA=="}]}, "only text"),
        ({"lora": [{"id": 0, "scale": 1}]}, "`lora`"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_completion(tiny, wrong, named, stream):
    assert named in tiny.refusal("/completion", **{"prompt": "one", "n_predict": 1, "stream": stream} | wrong)


@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        ({"messages": []}, "`messages`"),
        ({"messages": [{"content": "Hi"}]}, "`role`"),
        ({"messages": [{"role": "user"}]}, "`messages[0]`"),
        ({"messages": user([7])}, "`messages[0].content[0]`"),
        ({"top_logprobs": 2}, "`logprobs`"),
        ({"response_format": {"type": "yaml"}}, "`response_format.type`"),
        ({"response_format": {"type": "json_schema"}}, "`schema`"),
        ({"tool_choice": "required"}, "`tools`"),
        ({"tools": [TOOL], "grammar": 'root ::= "a"'}, "`grammar`"),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, "enable_thinking"),
        ({"thinking_budget_tokens": -2}, "`thinking_budget_tokens`"),
        ({"response_format": {"type": "json_object"}, "json_schema": {}}, "send one"),
        ({"functions": [{"name": "f"}]}, "`tools`"),
        ({"modalities": ["audio"]}, "`modalities[0]`"),
    ],
)
def test_chat(tiny, wrong, named):
    assert named in tiny.refusal(CHAT, **{"messages": user("Hi"), "max_tokens": 1} | wrong)


@pytest.mark.parametrize(("route", "shape"), [("/completion", Completion), (CHAT, ChatCompletion)])
def test_null_means_absent(tiny, route, shape):
    ask = {"prompt": "one", "messages": user("Hi"), "max_tokens": 4, "seed": 1, "top_k": 30.0}
    plain, with_nulls = tiny.call(route, **ask), tiny.call(route, **dict.fromkeys(shape.__struct_fields__) | ask)
    assert (plain.get("content"), plain.get("choices")) == (with_nulls.get("content"), with_nulls.get("choices"))


@pytest.mark.parametrize("kind", [None, "text/plain", "application/x-www-form-urlencoded", "multipart/form-data"])
def test_any_content_type(tiny, kind):
    reply = tiny.post(
        "/tokenize", content=b'\xef\xbb\xbf{"content": "Hello"}', headers={"Content-Type": kind} if kind else {}
    )
    assert len(reply.json()["tokens"]) == 1


@pytest.mark.parametrize("body", [b"{", b"[]", b"\xff", b'{"content": NaN}'])
def test_a_body_that_is_no_json_object(tiny, body):
    assert "JSON" in tiny.post("/tokenize", content=body).json()["error"]["message"]


def test_nesting_is_limited_but_brackets_in_text_are_not(tiny):
    def nested(depth):
        return tiny.post("/tokenize", content=b'{"a": "\\\\", "x": %b}' % (b"[" * (depth - 1) + b"]" * (depth - 1)))

    assert nested(MOST_DEPTH).status_code == 200
    assert all("nests" in nested(depth).text for depth in (MOST_DEPTH + 1, 100_000))
    assert len(tiny.call("/tokenize", content='"[' * 500)["tokens"]) >= 500


def test_too_long_a_prompt_gives_both_counts(tiny):
    error = tiny.post("/completion", json={"prompt": tokens(2048, 0), "stream": True}).json()["error"]
    assert (error["type"], error["n_prompt_tokens"], error["n_ctx"]) == ("exceed_context_size_error", 2048, 2048)
    assert "at least" in tiny.refusal(CHAT, messages=user("x " * 1_000_000))


def test_too_large_a_body(tiny):
    assert tiny.post("/tokenize", content=json.dumps({"content": "x" * MOST_BODY_BYTES})).status_code == 413
    with socket.create_connection((tiny.base_url.host, tiny.base_url.port), 60) as never_sent:
        never_sent.sendall(b"POST /tokenize HTTP/1.1\r\nHost: a\r\nContent-Length: 99999999999\r\n\r\n")
        assert never_sent.recv(64).startswith(b"HTTP/1.1 413")


def test_unknown_routes_and_features_that_are_off(tiny):
    assert (
        tiny.get("/completion").json()["error"]["type"]
        == tiny.get("/v1/nothing").json()["error"]["type"]
        == "not_found_error"
    )
    assert "--slot-save-path" in tiny.refusal("/slots/0?action=erase", 501)
    assert "rerank" in tiny.refusal("/v1/rerank", 501, query="a", documents=["b"])
