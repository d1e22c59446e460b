"""The fields and replies of the generating routes."""

import numpy as np
import pytest

from tests.server.running import CHAT, bits, force, serve, together, tokens, user
from tests.tiny import FIRST_BYTE, write_gguf

THINKING = (
    "{% for m in messages %}{{ m.content }}{% endfor %}{% if enable_thinking %}<think>{% else %}</think>{% endif %}"
)


def byte_ids(text):
    return [FIRST_BYTE + byte for byte in text.encode()]


def test_load_changes_no_bit(tiny):
    def ask(seed):
        return bits(tiny.complete(tokens(20 + 30 * seed, seed), 12, temperature=1, seed=seed, cache_prompt=False))

    assert together(ask, range(12)) == [ask(seed) for seed in range(12)]


def test_every_token_of_a_split_character_is_streamed(tiny):
    *chunks, last = tiny.events("/completion", prompt="one", grammar=force("🦉"), n_probs=1)
    assert [chunk["content"] for chunk in chunks[:4]] == ["", "", "", "🦉"]
    assert [token for chunk in chunks[:4] for token in chunk["tokens"]] == byte_ids("🦉")
    assert (last["stop"], last["content"], last["stop_type"]) == (True, "", "eos")


@pytest.mark.parametrize("stop", ["en b", ["nothing", "en b"]])
def test_stop_strings(tiny, stop):
    result = tiny.call("/completion", prompt="one", grammar=force("green blue"), stop=stop)
    assert (result["content"], result["stop_type"], result["stopping_word"]) == ("gre", "word", "en b")


@pytest.mark.parametrize(
    ("prompt", "lengths"),
    [
        ("xyz", [3]),
        ([5, 6], [2]),
        ([5, "xy", 6], [4]),
        (["xyz"], [3]),
        (["x", "yz"], [1, 2]),
        ([[5], "yz", [5, "x"]], [1, 2, 2]),
    ],
)
def test_shapes_of_prompt(tiny, prompt, lengths):
    reply = tiny.complete(prompt, 1)
    results = reply if len(lengths) > 1 else [reply]
    assert [(each["index"], each["tokens_evaluated"]) for each in results] == list(enumerate(lengths))


def test_nothing_to_generate(tiny):
    assert tiny.complete(tokens(40, 90), 0)["tokens_predicted"] == 0
    assert tiny.complete([*tokens(40, 90), 5], 1)["timings"]["cache_n"] == 40
    assert tiny.complete("", 5)["stop_type"] == "none"


def test_choices_share_one_prefill_and_outnumber_the_slots(tiny):
    before = tiny.metric("llamacpp:prompt_tokens_total")
    ask = {"prompt": tokens(801, 91), "n": 9, "max_tokens": 5, "seed": 1, "temperature": 2, "ignore_eos": True}
    reply = tiny.call("/v1/completions", **ask, cache_prompt=False)
    assert tiny.metric("llamacpp:prompt_tokens_total") - before == 801 + 8
    assert [choice["index"] for choice in reply["choices"]] == list(range(9))
    assert len({choice["text"] for choice in reply["choices"]}) > 5
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (801, 45)
    assert tiny.call("/v1/completions", **ask | {"n": 1})["choices"] == reply["choices"][:1]


def test_streamed_choices_end_with_one_total(tiny):
    ask = {"messages": user("Hello"), "n": 3, "max_tokens": 4, "ignore_eos": True, "seed": 2}
    *chunks, total, done = tiny.events(CHAT, **ask, stream_options={"include_usage": True})
    assert (total["choices"], total["usage"]["completion_tokens"], done) == ([], 12, "[DONE]")
    for whole in tiny.call(CHAT, **ask)["choices"]:
        own = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == whole["index"]]
        assert own[0]["delta"]["role"] == "assistant" and own[-1]["finish_reason"] == "length"
        assert "".join(each["delta"].get("content") or "" for each in own) == whole["message"]["content"]


def test_echo_scores_the_prompt_as_generation_does(tiny):
    first = tiny.complete(tokens(70, 92), 6)
    ask = {"prompt": tokens(70, 92) + first["tokens"], "echo": True, "logprobs": 2}
    (choice,) = tiny.call("/v1/completions", **ask, max_tokens=0)["choices"]
    scores = choice["logprobs"]["token_logprobs"]
    assert len(scores) == len(choice["logprobs"]["text_offset"]) == 76 and scores[0] is None
    assert scores[-6:] == [step["logprob"] for step in first["completion_probabilities"]]
    *chunks, _ = tiny.events("/v1/completions", **ask, max_tokens=2, ignore_eos=True)
    streamed = [score for chunk in chunks for score in chunk["choices"][0]["logprobs"]["token_logprobs"]]
    assert streamed[:76] == scores and len(streamed) == 78


def test_echo_offsets_point_into_the_text(tiny):
    ask = {"prompt": "Hello the", "echo": True, "logprobs": 0, "grammar": force(" world"), "max_tokens": 6}
    (choice,) = tiny.call("/v1/completions", **ask)["choices"]
    assert choice["text"] == "Hello the world"
    assert choice["logprobs"]["text_offset"][:3] == [0, 5, 9]


def test_chat_logprobs(tiny):
    def steps(**more):
        reply = tiny.call(CHAT, messages=user("Hi"), max_tokens=2, grammar=force("xyz"), logprobs=True, **more)
        return [len(step["top_logprobs"]) for step in reply["choices"][0]["logprobs"]["content"]]

    assert (steps(), steps(top_logprobs=0), steps(top_logprobs=3)) == ([20, 20], [0, 0], [3, 3])


def test_probabilities_after_sampling(tiny):
    (step,) = tiny.complete("one", 1, temperature=1, top_k=2, top_p=1, min_p=0, post_sampling_probs=True)[
        "completion_probabilities"
    ]
    assert len(step["top_probs"]) == 2 and np.isclose(sum(top["prob"] for top in step["top_probs"]), 1)


@pytest.mark.parametrize("bias", [[[FIRST_BYTE + 113, 100]], [["q", 100]], {str(FIRST_BYTE + 113): 100}, {"q": 100}])
def test_shapes_of_logit_bias(tiny, bias):
    assert tiny.complete("one", 3, logit_bias=bias)["content"] == "qqq"


def test_a_banned_token_is_not_drawn(tiny):
    (usual,) = tiny.complete("one", 1)["tokens"]
    result = tiny.complete("one", 1, logit_bias=[[usual, False]])
    assert result["tokens"] != [usual] and result["generation_settings"]["logit_bias"] == [[usual, False]]


def test_samplers_run_in_the_order_given(tiny):
    ask = {"temperature": 1e6, "top_p": 0.5, "top_k": 0, "min_p": 0, "n_probs": 300, "post_sampling_probs": True}

    def survivors(order):
        return len(tiny.complete("one", 1, **ask, samplers=order)["completion_probabilities"][0]["top_probs"])

    assert survivors(["top_p", "temperature"]) < 50 < survivors("tp")


def test_progress_and_timings(tiny):
    ask = {"prompt": tokens(1200, 93), "n_predict": 3, "ignore_eos": True, "return_progress": True}
    *chunks, last = tiny.events("/completion", **ask, timings_per_token=True)
    assert [chunk["prompt_progress"]["processed"] for chunk in chunks[:3]] == [512, 1024, 1200]
    assert [chunk["timings"]["predicted_n"] for chunk in chunks[3:]] == [1, 2, 3]
    assert last["timings"]["cache_n"] + last["timings"]["prompt_n"] == 1200
    events = tiny.events(CHAT, messages=user("Hi"), max_tokens=1, return_progress=True)
    assert any("prompt_progress" in event for event in events)


def test_response_fields(tiny):
    assert tiny.complete("one", 2, response_fields=["stop", "timings/predicted_n", "no/such"]) == {
        "stop": True,
        "timings/predicted_n": 2,
    }


def test_a_full_window_ends_the_reply(tiny):
    result = tiny.complete(tokens(2040, 94), -1)
    assert (result["tokens_predicted"], result["stop_type"], result["truncated"]) == (8, "limit", True)


def test_reasoning_is_split_off_in_every_dialect(tiny_model):
    with serve(tiny_model, "--chat-template", THINKING) as server:
        ask = {"messages": user("Hi"), "grammar": force("hm</think>so")}
        assert server.call(CHAT, **ask)["choices"][0]["message"]["content"] == "hm</think>so"
        ask["chat_template_kwargs"] = {"enable_thinking": True}
        message = server.call(CHAT, **ask)["choices"][0]["message"]
        assert (message["reasoning_content"], message["content"]) == ("hm", "so")
        assert server.call(CHAT, **ask, reasoning_format="none")["choices"][0]["message"]["content"].endswith(
            "</think>so"
        )
        thinking, text = server.call("/v1/messages", **ask)["content"]
        assert (thinking["thinking"], text["text"]) == ("hm", "so")
        thought, answer = server.call("/v1/responses", **ask, input="Hi")["output"]
        assert (thought["content"][0]["text"], answer["content"][0]["text"]) == ("hm", "so")
        off = server.call("/apply-template", messages=user("Hi"), reasoning_effort="none")
        assert off["prompt"] == "Hi</think>"


def test_infill_layout(tmp_path, tiny):
    marks = {
        f"tokenizer.ggml.fim_{role}_token_id": FIRST_BYTE + ord(mark)
        for role, mark in zip(("pre", "suf", "mid"), "<|>", strict=True)
    }
    ask = {"input_prefix": "ab", "input_suffix": "yz", "prompt": "c", "n_predict": 1}
    with serve(write_gguf(tmp_path / "code.gguf", metadata=marks)) as server:
        assert server.call("/infill", **ask)["prompt"] == "<abc|yz>"
        assert server.call("/infill", **ask, input_extra=[{"text": "q"}])["prompt"].endswith("---\n\nq<abc|yz>")
        assert server.call("/v1/completions", prompt="b", suffix="y", max_tokens=1)["usage"]["prompt_tokens"] == 5
        assert "input_suffix" in server.refusal("/infill", input_prefix="a")
    assert "fill-in-the-middle" in tiny.refusal("/infill", 501, **ask)


def test_pooling_follows_the_rows(tiny_model, tiny):
    def embed(server, prompt):
        return np.array(server.call("/embedding", content=prompt, embd_normalize=-1)[0]["embedding"], np.float32)

    prompt = tokens(700, 95)
    with serve(tiny_model, "--embeddings") as unpooled, serve(tiny_model, "--embeddings", "--pooling", "last") as last:
        rows = embed(unpooled, prompt)
        assert "--pooling" in unpooled.refusal("/v1/embeddings", input="one")
        assert all((embed(last, prompt) == rows[-1:]).all() for _ in ("computed", "from the cache"))
    assert rows.shape == (700, 64)
    assert np.allclose(embed(tiny, prompt), rows.mean(axis=0), atol=1e-5)
    among_others = tiny.call("/embedding", input=[tokens(90, 1), prompt] * 5, embd_normalize=-1)
    assert (np.array(among_others[7]["embedding"], np.float32) == embed(tiny, prompt)).all()


def test_tokenizer_routes(tiny):
    assert tiny.call("/tokenize", content="<|im_end|>é", with_pieces=True)["tokens"] == [
        {"id": 2, "piece": "<|im_end|>"},
        *({"id": FIRST_BYTE + byte, "piece": [byte]} for byte in "é".encode()),
    ]
    assert 2 not in tiny.call("/tokenize", content="<|im_end|>", parse_special=False)["tokens"]
    assert tiny.call("/detokenize", tokens=[2, *byte_ids("é")]) == {"content": "<|im_end|>é"}


def test_descriptions(tiny):
    assert tiny.get("/v1/models").json()["data"][0]["id"] == "tiny"
    assert tiny.get("/v1/models/other").json()["id"] == "tiny"
    assert tiny.get("/v1/models/gpt").json()["error"]["type"] == "not_found_error"
    properties = tiny.get("/props").json()
    assert (properties["total_slots"], properties["eos_token"]) == (4, "<|im_end|>")
    assert properties["default_generation_settings"]["params"]["top_k"] == 40
    assert tiny.get("/lora-adapters").json() == []


def test_the_reported_settings_can_be_sent_back(tiny):
    settings = tiny.get("/props").json()["default_generation_settings"]["params"]
    assert tiny.call("/completion", **settings | {"prompt": "one", "n_predict": 1})["tokens_predicted"] == 1


@pytest.mark.parametrize("route", ["/completion", "/v1/completions", CHAT, "/v1/responses", "/v1/messages"])
def test_a_response_format_holds_on_every_route(tiny, route):
    shape = {"type": "json_schema", "json_schema": {"schema": {"const": 7654321}}}
    ask = {"prompt": "one"} if "completion" in route and route != CHAT else {"input": "one", "messages": user("one")}
    assert "'7654321'" in str(tiny.call(route, **ask, max_tokens=20, response_format=shape))


def test_only_allowed_tools_are_called(tiny):
    tools = [{"type": "function", "function": {"name": name}} for name in ("f", "g", "h")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:2]}}
    reply = tiny.call(CHAT, messages=user("Hi"), tools=tools, tool_choice=choice, n=4)
    assert {each["message"]["tool_calls"][0]["function"]["name"] for each in reply["choices"]} == {"g"}


def test_built_in_tools_are_left_out_with_a_warning(tiny):
    assert tiny.call("/v1/responses", input="Hi", max_output_tokens=1, tools=[{"type": "web_search"}])["tools"] == []
    document = {"type": "document", "source": {"type": "text", "data": "Hi"}}
    with_tool = tiny.call(
        "/v1/messages/count_tokens", messages=user([document]), tools=[{"type": "bash_1", "name": "b"}]
    )
    assert with_tool == tiny.call("/v1/messages/count_tokens", messages=user("Hi"))
    assert "'web_search'" in tiny.log and "'bash_1'" in tiny.log
