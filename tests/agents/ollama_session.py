"""Uses the server of test_clients.py through Ollama's own client, and checks each answer."""

import math
import sys
import time
from datetime import UTC, datetime, timedelta

import ollama
from pydantic import BaseModel

client = ollama.Client(sys.argv[1])
BRIEF = ollama.Options(num_predict=4, num_ctx=2048)


class Verdict(BaseModel):
    is_high: bool


def tide(port: str, day: int | str | None = None):
    """Gives the next high water.

    Args:
        port: The port's name.
        day: The day of the month, or its name.
    """
    return f"NOON in {port}"


def user(text, **more):
    return [{"role": "user", "content": text, **more}]


def loaded():
    return {each.model: each for each in client.ps().models}


def refusal(call):
    try:
        call()
    except ollama.ResponseError as error:
        return error
    raise AssertionError("it was not refused")


def check_listing():
    listed = {each.model: each for each in client.list().models}
    assert listed["actor:latest"].details.family == "llama" and listed["coder:latest"].size > 0
    assert client.show("embedder").capabilities == ["embedding"]
    assert "insert" in client.show("coder:latest").capabilities and "coder:latest" not in loaded()
    missing = refusal(lambda: list(client.chat("llama3", user("Hi"), stream=True)))
    assert missing.status_code == 404 and "embedder" in missing.error
    assert refusal(lambda: client.pull("llama3")).status_code == 501


def check_chats():
    parts = [each.message for each in client.chat("actor:latest", user("Hi"), stream=True, think=True)]
    assert "".join(each.thinking or "" for each in parts).strip() == "Easy."
    assert "".join(each.content for each in parts) == "High water."
    asking = client.chat("actor", user("TIDES"), tools=[tide]).message
    (call,) = asking.tool_calls
    result = {"role": "tool", "tool_name": call.function.name, "content": tide(**call.function.arguments)}
    assert result["content"] == "NOON in Brest"
    assert client.chat("actor", [*user("TIDES"), asking, result], tools=[tide]).message.content == "At noon."
    Verdict.model_validate_json(
        client.chat("chat", user("Is it high?"), format=Verdict.model_json_schema()).message.content
    )
    blind, seeing = (client.chat("seeing", user("one", images=each), options=BRIEF) for each in ([], ["cat.jpg"]))
    assert seeing.prompt_eval_count >= blind.prompt_eval_count + 12
    assert "vision" in client.show("seeing").capabilities


def check_embeddings():
    first, second = client.embed("embedder", ["High water", "word " * 999]).embeddings
    assert len(first) == len(second) == 384 and math.isclose(math.hypot(*first), 1, rel_tol=1e-5)
    assert len(client.embeddings("embedder", "High water").embedding) == 384
    assert refusal(lambda: client.embed("embedder", "word " * 999, truncate=False)).status_code == 400


def check_keep_alive():
    filled = client.generate("coder", "one", suffix="two", options=BRIEF, logprobs=True, keep_alive="2h")
    assert len(filled.logprobs) == filled.eval_count and filled.total_duration > filled.load_duration > 0
    coder = loaded()["coder:latest"]
    assert timedelta(hours=1) < coder.expires_at - datetime.now(UTC) <= timedelta(hours=2) and coder.size > 0
    assert client.generate("coder", keep_alive=0).done_reason == "unload"
    while "coder:latest" in loaded():
        time.sleep(0.05)
    assert client.chat("coder", keep_alive=-1).done_reason == "load"
    assert loaded()["coder:latest"].expires_at.year > 2300


check_listing()
check_chats()
check_embeddings()
check_keep_alive()
print("All is as expected.")
