"""Ollama's dialect, on the wire. tests/agents/test_clients.py has its real client."""

import json
import math

import numpy as np
import pytest

from llmsrv.http.api.ollama.durations import keep_alive_seconds
from llmsrv.system.errors import RequestError
from tests.actor import write_actor
from tests.chat.cases import published_source
from tests.server.running import CHAT, serve, user

ASK, GENERATE, EMBED = "/api/chat", "/api/generate", "/api/embed"
BRIEF = {"temperature": 0, "num_predict": 4}
PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": None}
TIDE = {"type": "function", "function": {"name": "tide", "parameters": PORT}}
CALL = "<tool_call>\n<function=tide>\n<parameter=port>\n{}\n</parameter>\n</function>\n</tool_call>"
CUT_CALL = CALL.partition("{}")[0] + "Bre"
SCRIPT = {
    "": ["Easy.\n</think>\n\n", "High\u2028", " water\x85"],
    "TIDES": ["Two ports.\n</think>\n\n", CALL.format("Brest"), "\n" + CALL.format("Cork")],
    "NOON": ["Done.\n</think>\n\n", "At noon."],
    "SHORT": ["Near.\n</think>\n\n", CUT_CALL, "ST."],
    "LONG": ["Far.\n</think>\n\n", CUT_CALL + "e" * 300, "SST."],
}


@pytest.fixture(scope="module")
def actor(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "actor.gguf"
    model = write_actor(path, SCRIPT, template=published_source("Qwen3.5-4B"), context=4096)
    with serve(model, "--temp", 0, "-np", 1, "--context-shift", "--sse-ping-interval", 1, "-c", 2048) as server:
        yield server


def whole(server, route, **body):
    return server.call(route, stream=False, **body)


def lines(server, route, **body):
    with server.stream("POST", route, json=body) as reply:
        assert (reply.status_code, reply.headers["Content-Type"]) == (200, "application/x-ndjson"), reply.read()
        return [json.loads(line) for line in reply.iter_lines()]


def refusal(server, route, status=400, /, **body):
    reply = server.post(route, json=body)
    assert reply.status_code == status and list(reply.json()) == ["error"], reply.text
    return reply.json()["error"]


def turns(count):
    said = [{"role": "system", "content": "Be brief."}]
    for turn in range(count):
        said += [*user(f"{turn} " * 20), {"role": "assistant", "content": "one"}]
    return said[:-1]


def test_a_chat_is_the_same_as_in_openais_dialect_streamed_or_not(tiny):
    options = {"seed": 7, "temperature": 1.5, "top_k": 30.0, "repeat_penalty": 1.2, "stop": ["never"]}
    theirs = tiny.call(CHAT, messages=user("Go."), max_tokens=12, **options)
    asked = {"model": "tiny:latest", "messages": user("Go."), "options": options | {"num_predict": 12, "num_gpu": 1}}
    ours, (*parts, last) = whole(tiny, ASK, **asked), lines(tiny, ASK, **asked)
    text = theirs["choices"][0]["message"]["content"]
    assert ours["message"] == {"role": "assistant", "content": text}
    assert "".join(part["message"]["content"] for part in parts) == text and not any(part["done"] for part in parts)
    for ending in (ours, last):
        assert (ending["model"], ending["done"], ending["done_reason"]) == ("tiny:latest", True, "length")
        assert (ending["prompt_eval_count"], ending["eval_count"]) == (theirs["usage"]["prompt_tokens"], 12)
        assert ending["total_duration"] > ending["eval_duration"] > 0


def test_thinking_calls_and_their_results(actor):
    asked = {"messages": user("TIDES"), "tools": [TIDE], "think": True}
    message, parts = whole(actor, ASK, **asked)["message"], lines(actor, ASK, **asked)
    calls = [{"index": at, "name": "tide", "arguments": {"port": port}} for at, port in enumerate(("Brest", "Cork"))]
    assert (message["thinking"].strip(), message["content"]) == ("Two ports.", "")
    assert [call["function"] for call in message["tool_calls"]] == calls
    assert [call["function"] for part in parts for call in part["message"].get("tool_calls", ())] == calls
    history = [*user("TIDES"), message, {"role": "tool", "tool_name": "tide", "content": "NOON"}]
    last = whole(actor, ASK, messages=history, tools=[TIDE])
    assert (last["message"]["content"], last["done_reason"]) == ("At noon.", "stop")
    assert "thinking" not in whole(actor, ASK, messages=user("Go."), think=False, options=BRIEF)["message"]
    assert actor.call("/api/show", model="any")["capabilities"] == ["completion", "tools", "thinking"]


def test_a_cut_call_is_text_as_in_openais_dialect_unless_it_is_long(actor):
    for cue, content in (("SHORT", CUT_CALL), ("LONG", "")):
        reply = whole(actor, ASK, messages=user(cue), tools=[TIDE], think=True, options={"num_predict": 2})
        assert (reply["message"]["content"], reply["done_reason"]) == (content, "length")
        assert "tool_calls" not in reply["message"]
    tool = {"type": "function", "function": {"name": "tide", "parameters": {"properties": PORT["properties"]}}}
    (choice,) = actor.call("/v1/chat/completions", messages=user("SHORT"), tools=[tool], max_tokens=2)["choices"]
    assert choice["message"]["content"] == CUT_CALL


def test_no_character_of_a_reply_ends_its_line(actor):
    assert "".join(part["response"] for part in lines(actor, GENERATE, prompt="Go.")) == "High\u2028 water\x85"


@pytest.mark.slow
def test_a_waiting_stream_gets_empty_parts(actor):
    with actor.endless_stream(), actor.stream("POST", ASK, json={"messages": user("Go.")}) as reply:
        part = json.loads(next(reply.iter_lines()))
    assert (part["message"]["content"], part["done"]) == ("", False)


def test_format(tiny):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    assert json.loads(whole(tiny, ASK, messages=user("Go."), format=schema)["message"]["content"]) == {"a": 1}
    assert whole(tiny, GENERATE, prompt="Go.", format="json", options=BRIEF)["response"].lstrip().startswith("{")


@pytest.mark.parametrize("raw", [False, True])
def test_log_probabilities_spell_the_reply(tiny, raw):
    asked = {"prompt": "Go.", "raw": raw, "format": {"const": "high tide"}, "logprobs": True, "top_logprobs": 2}
    asked["options"] = {"seed": 1}
    reply = whole(tiny, GENERATE, **asked)
    assert "".join(each["token"] for each in reply["logprobs"]) == reply["response"] == '"high tide"'
    assert [each for part in lines(tiny, GENERATE, **asked) for each in part.get("logprobs", ())] == reply["logprobs"]
    assert len(reply["logprobs"][0]["top_logprobs"]) == 2


def test_generate_with_the_template_without_it_and_after_a_context(tiny):
    first = whole(tiny, GENERATE, prompt="Go.", system="Be brief.", options=BRIEF)
    chat = whole(tiny, ASK, messages=[*turns(1)[:1], *user("Go.")], options=BRIEF)
    assert first["response"] == chat["message"]["content"]
    assert len(first["context"]) == chat["prompt_eval_count"] + 4
    second = whole(tiny, GENERATE, prompt="More.", context=first["context"], options=BRIEF)
    assert second["context"][: len(first["context"])] == first["context"]
    assert whole(tiny, GENERATE, prompt="More.", context=[9] * 5000, options=BRIEF)["prompt_eval_count"] == 2044
    plain = tiny.call("/completion", prompt="one two", n_predict=4, temperature=0)["content"]
    for how in ({"raw": True}, {"template": "{{ .Prompt }}"}):
        assert whole(tiny, GENERATE, prompt="one two", options=BRIEF, **how)["response"] == plain


def test_a_long_chat_loses_its_oldest_turns_in_steps(tiny):
    options = BRIEF | {"num_ctx": 1000}
    replies = [whole(tiny, ASK, messages=turns(count), options=options) for count in range(40, 44)]
    assert all(500 < each["prompt_eval_count"] <= 1000 for each in replies)
    assert len({each["messages_dropped"] for each in replies}) < len(replies)
    kept = turns(40)[:1] + turns(40)[1 + replies[0]["messages_dropped"] :]
    same = whole(tiny, ASK, messages=kept, options=options)
    assert "messages_dropped" not in same and same["prompt_eval_count"] == replies[0]["prompt_eval_count"]
    assert whole(tiny, ASK, messages=turns(80), options=BRIEF | {"num_ctx": 9999})["prompt_eval_count"] > 1000
    assert "`options.num_ctx`" in refusal(tiny, ASK, messages=turns(20), options={"num_ctx": 99}, truncate=False)
    assert "context size" in refusal(tiny, ASK, messages=turns(80), truncate=False)


def test_a_context_that_the_server_lacks_is_refused_once_it_is_needed(actor):
    assert whole(actor, ASK, messages=turns(2), options={"num_ctx": 4096})["done_reason"] == "stop"
    assert "--ctx-size" in refusal(actor, ASK, messages=turns(80), options={"num_ctx": 4096})


def test_embeddings(tiny):
    theirs = [each["embedding"] for each in tiny.call("/v1/embeddings", input=["one", "two"])["data"]]
    assert tiny.call(EMBED, input=["one", "two"])["embeddings"] == theirs
    (short,) = tiny.call(EMBED, input="one", dimensions=8)["embeddings"]
    assert len(short) == 8 and np.linalg.norm(short) == pytest.approx(1)
    older = np.array(tiny.call("/api/embeddings", prompt="one")["embedding"])
    assert np.linalg.norm(older) > 1.5 and older / np.linalg.norm(older) == pytest.approx(theirs[0], abs=1e-6)
    assert tiny.call(EMBED, input="1 " * 99, options={"num_ctx": 20})["prompt_eval_count"] == 20
    assert "input 1" in refusal(tiny, EMBED, input=["one", "1 " * 3000], truncate=False)
    assert tiny.call(EMBED, input=[])["embeddings"] == []


def test_what_apps_probe_for(tiny):
    assert tiny.head("/").is_success and tiny.head("/api/tags").is_success
    assert tuple(map(int, tiny.get("/api/version").json()["version"].split("."))) > (0, 6, 4)
    (listed,), (loaded,) = (tiny.get(route).json()["models"] for route in ("/api/tags", "/api/ps"))
    assert listed["name"] == loaded["model"] == "tiny:latest" and len(listed["digest"]) == 64
    assert listed["details"]["family"] == "llama" and listed["details"]["quantization_level"] == "F32"
    shown = tiny.call("/api/show", name="tiny:latest")
    assert shown["model_info"]["llama.context_length"] == loaded["context_length"] == 2048
    assert shown["capabilities"] == ["completion", "tools", "embedding"]
    assert tiny.call(ASK, model="tiny")["done_reason"] == tiny.call(GENERATE, keep_alive="1h")["done_reason"] == "load"


@pytest.mark.parametrize(
    ("route", "status", "body", "named"),
    [
        (ASK, 400, {"options": {"temperature": "hot"}}, "`options.temperature`"),
        (ASK, 400, {"options": {"num_ctx": "big"}}, "`options.num_ctx`"),
        (ASK, 400, {"options": {"top_p": 2}}, "`top_p`"),
        (ASK, 400, {"options": {"stop": ["a"] * 65}}, "`options.stop`"),
        (ASK, 400, {"format": "yaml"}, "`format`"),
        (ASK, 400, {"keep_alive": "soon"}, "`keep_alive`"),
        (ASK, 400, {"top_logprobs": 2}, "`logprobs`"),
        (ASK, 400, {"messages": [{"role": "narrator"}]}, "`messages[0].role`"),
        (GENERATE, 400, {"template": "{{ .System }}"}, "`template`"),
        (GENERATE, 400, {"raw": True, "system": "a"}, "`system`"),
        (GENERATE, 400, {"context": [99999]}, "`context`"),
        (GENERATE, 400, {"raw": True, "prompt": "[img-1]", "images": ["AA"]}, "[img-0]"),
        (GENERATE, 409, {"prompt": "", "keep_alive": 0}, "`keep_alive`"),
        (GENERATE, 501, {"suffix": "a"}, "fill-in-the-middle"),
        (EMBED, 400, {"input": ["a"] * 2049}, "`input`"),
        ("/api/pull", 501, {}, "-hf"),
        ("/api/create", 501, {}, "Modelfiles"),
        ("/api/push", 501, {}, "push"),
    ],
)
def test_refusals_have_ollamas_shape(tiny, route, status, body, named):
    assert named in refusal(tiny, route, status, **{"messages": user("a"), "prompt": "a"} | body)


def test_durations():
    given = [None, 0, "0", "0s", 1.5, "300", "1h30m", "1.5s", "250ms", -1, "-1m", 1e300]
    assert list(map(keep_alive_seconds, given)) == [None, 0, 0, 0, 1.5, 300, 5400, 1.5, 0.25, *[math.inf] * 3]
    for wrong in ("m", "1d", "1h 30m", "nan"):
        with pytest.raises(RequestError, match="keep_alive"):
            keep_alive_seconds(wrong)
