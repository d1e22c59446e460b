"""llama-server's less common flags and fields, through a server."""

import json

import httpx
import pytest

from tests.parrot import FIRST_PIECE, write_parrot
from tests.server.running import CHAT, serve, together, tokens, user

SAID = "<think>", "Hm.", "</think>", " Call", "<mark>", " maybe"
BEGUN = [*user("Go."), {"role": "assistant", "content": "Well"}]
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-other"}


@pytest.fixture(scope="module")
def socket_file(tmp_path_factory):
    return tmp_path_factory.mktemp("hosts") / "a.sock"


@pytest.fixture(scope="module")
def server(tmp_path_factory, socket_file):
    model = write_parrot(tmp_path_factory.mktemp("model") / "parrot.gguf", *SAID, control=["<mark>"])
    flags = (
        f"--host 127.0.0.1,{socket_file} --temp 0 -np 2 --log-jsonl --skip-chat-parsing --no-prefill-assistant "
        "--cors-origins localhost --cors-methods post --cors-headers Authorization --no-cors-credentials "
        '--kv-unified-per-slot 100 --override-kv llama.context_length=int:300 --ui-config {"theme":"dark"}'
    )
    with serve(model, *flags.split()) as server:
        yield server


def test_it_answers_on_every_host(server, socket_file):
    with httpx.Client(transport=httpx.HTTPTransport(uds=str(socket_file))) as other:
        assert other.get("http://localhost/props").json() == server.get("/props").json()


def test_the_log_is_json_and_says_that_the_page_reads_no_config(server):
    assert any("--ui-config" in json.loads(line)["message"] for line in server.log.splitlines())
    assert server.get("/props").json()["ui_settings"] == {"theme": "dark"}


def test_a_slot_has_its_own_limit(server):
    meta = server.get("/v1/models").json()["data"][0]["meta"]
    assert (meta["n_ctx"], meta["n_ctx_train"], meta["ftype"]) == (100, 300, "F32")
    assert "(100 tokens)" in server.refusal("/completion", prompt=tokens(100, 0))


@pytest.mark.parametrize("origin", ["http://localhost", "https://127.0.0.1:3000", "http://[::1]:80"])
def test_pages_of_this_machine_get_the_cors_that_was_asked_for(server, origin):
    granted = server.options(CHAT, headers={"Origin": origin} | PREFLIGHT).headers
    names = "Origin", "Methods", "Headers", "Credentials"
    assert [granted.get(f"Access-Control-Allow-{name}") for name in names] == [origin, "POST", "Authorization", None]


@pytest.mark.parametrize("origin", ["http://localhost.example", "http://localhost:80@a.example", "null"])
def test_pages_that_only_look_local_are_refused(server, origin):
    reply = server.post("/tokenize", json={}, headers={"Origin": origin})
    assert reply.status_code == 403 and "Access-Control-Allow-Origin" not in reply.headers


def test_an_unparsed_reply_is_all_content(server):
    (choice,) = server.call(CHAT, messages=user("Go."), logprobs=True)["choices"]
    assert choice["message"] == {"role": "assistant", "content": "<think>Hm.</think> Call maybe"}
    assert "".join(entry["token"] for entry in choice["logprobs"]["content"]) == choice["message"]["content"]


def test_a_request_beats_the_flag_on_whether_to_continue(server, tiny):
    def ending(target, **more):
        return target.call("/apply-template", messages=BEGUN, **more)["prompt"].rpartition("Well")[2]

    assert ending(server) == ending(tiny, continue_final_message=False) == "<|im_end|>\n<|im_start|>assistant\n"
    assert ending(tiny) == ending(server, continue_final_message=True, add_generation_prompt=False) == ""
    assert "both" in tiny.refusal(CHAT, messages=BEGUN, continue_final_message=True, add_generation_prompt=True)
    assert "the assistant's" in tiny.refusal(CHAT, messages=user("Go."), continue_final_message=True)


@pytest.mark.parametrize(("echo", "first"), [(None, "Well"), (False, None)])
def test_a_stream_can_leave_out_the_message_that_it_continues(tiny, echo, first):
    chunks = list(tiny.events(CHAT, messages=BEGUN, echo=echo, max_tokens=1))
    assert chunks[0]["choices"][0]["delta"]["content"] == first


@pytest.mark.parametrize("trigger", [{"type": 1, "value": "<mark>"}, {"type": 0, "token": FIRST_PIECE + 4}])
def test_a_lazy_grammar_holds_from_its_trigger(server, trigger):
    lazy = {"grammar": 'root ::= "<mark>" "42"', "grammar_lazy": True, "grammar_triggers": [trigger]}
    reply = server.call("/completion", prompt="Go.", preserved_tokens=["<mark>"], **lazy)
    assert (reply["content"], reply["stop_type"]) == ("<think>Hm.</think> Call<mark>42", "eos")


@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        ({"grammar": 'root ::= "a"', "grammar_triggers": [{"type": 2, "value": "a+"}]}, "is a pattern"),
        ({"grammar": 'root ::= "a"', "grammar_triggers": [{"type": 0, "token": 9999}]}, "needs a `token`"),
        ({"json_schema": {}}, "own `grammar`"),
        ({"reasoning_budget_end_tags": ["</think>"]}, "on a chat"),
        ({"adaptive_target": 0.5}, "lists adaptive_p"),
        ({"prompt": {"prompt_string": "a", "multimodal_data": ["AA=="]}}, "only text"),
    ],
)
def test_what_cannot_work_is_refused(tiny, wrong, named):
    assert named in tiny.refusal("/completion", **{"prompt": "one", "grammar_lazy": True} | wrong)


def test_the_optional_samplers_give_the_same_text_under_load(tiny):
    def text(samplers):
        settings = {"temperature": 1, "seed": 3, "samplers": samplers, "adaptive_target": 0.4, "top_k": 3}
        return tiny.complete(tokens(6, 1) * 8, 40, **settings)["tokens"]

    alone = [text("kta"), text("kia")]
    assert together(text, ["kta", "kia"] * 3) == alone * 3 and alone[0] != alone[1]


@pytest.mark.parametrize(("route", "body"), [(CHAT, {"messages": user("Go.")}), ("/v1/completions", {"prompt": "Go."})])
def test_verbose_adds_the_native_result(tiny, route, body):
    assert "__verbose" not in tiny.call(route, **body, max_tokens=1)
    *_, last, _ = tiny.events(route, **body, max_tokens=1, verbose=True)
    whole = tiny.call(route, **body, max_tokens=1, verbose=True)
    assert "Go." in last["__verbose"]["prompt"] == whole["__verbose"]["prompt"]


def test_a_prompt_may_be_an_object(tiny):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": " two"}]
    rows = tiny.call("/v1/embeddings", input=["one two", {"prompt_string": "one two"}, {"content": parts}])["data"]
    assert rows[0]["embedding"] == rows[1]["embedding"] == rows[2]["embedding"]


@pytest.mark.parametrize("route", ["/completion", "/v1/completions", "/v1/embeddings", "/embedding"])
@pytest.mark.parametrize("bad", [[], [99999], [5] * 2048, "é" * 600_000, {}], ids=lambda bad: str(bad)[:9])
def test_an_error_in_a_batch_names_its_item(tiny, route, bad):
    field = "input" if "embed" in route else "prompt"
    assert tiny.refusal(route, **{field: ["one", "two", bad, "three"]}).startswith(f"{field} 2")


def test_a_slot_and_the_metrics_count_cached_tokens(tiny):
    before = tiny.metric("llamacpp:prompt_tokens_cached_total")
    timings = [tiny.complete(tokens(length, 77), 2, id_slot=1)["timings"] for length in (40, 50)]
    slot = tiny.get("/slots").json()[1]
    assert (slot["n_prompt_tokens_cache"], slot["n_prompt_tokens_processed"]) == (
        timings[1]["cache_n"],
        timings[1]["prompt_n"],
    )
    assert tiny.metric("llamacpp:prompt_tokens_cached_total") - before == sum(each["cache_n"] for each in timings) >= 40
