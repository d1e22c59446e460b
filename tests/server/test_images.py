"""Images over HTTP, in every dialect, with the real SDKs."""

import base64
import json
import threading
from contextlib import contextmanager, suppress

import anthropic
import openai
import psutil
import pytest
from PIL import Image

from llmsrv.formats.hub import repositories
from llmsrv.http.api.content import placeholder
from llmsrv.http.uploads import MOST_BODY_BYTES
from llmsrv.media.limits import MOST_IMAGES
from tests.media.pictures import data_url, declaring, noise, saved, sign
from tests.media.test_decoding import turned
from tests.media.test_sources import site
from tests.models.tower_files import write_folder
from tests.server.running import CHAT, serve, user

RESPONSES, MESSAGES, MARKER = "/v1/responses", "/v1/messages", "<__media__>"
CAT, DOG = saved(noise(32, 24, seed=1)), saved(noise(32, 24, seed=2))  # 12 tokens each
BROKEN = CAT[:200]
GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 4}
REPLY = {"role": "assistant", "content": "one"}

listed = pytest.fixture(site, scope="module", name="listed")


@pytest.fixture(scope="module")
def server(tmp_path_factory, listed):
    model, folder = (
        write_folder(tmp_path_factory.mktemp("model") / "seeing", "qwen3vl"),
        tmp_path_factory.mktemp("media"),
    )
    (folder / "cat.png").write_bytes(CAT)
    listed.file = CAT
    flags = "--media-path", folder, "--media-hosts", listed.host, "--chat-template", "chatml"
    with serve(model, *flags, "--embeddings", "--pooling", "mean") as running:
        yield running


@contextmanager
def sdks(server):
    with (
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="any", max_retries=0) as first,
        anthropic.Anthropic(base_url=server.url, api_key="any", max_retries=0) as second,
    ):
        yield first, second


def text(words):
    return {"type": "text", "text": words}


def part(file, **more):
    return {"type": "image_url", "image_url": {"url": file if isinstance(file, str) else data_url(file), **more}}


def block(file):
    source = {"type": "base64", "media_type": "image/jpeg", "data": base64.b64encode(file).decode()}
    return {"type": "image", "source": source}


def prompt_of(server, messages):
    return server.call("/apply-template", messages=messages)["prompt"]


def scores(server, content, **more):
    reply = server.call(CHAT, messages=user(content), logprobs=True, **GREEDY | more)
    return [choice["logprobs"] for choice in reply["choices"]]


def test_the_server_says_what_it_sees(server, tiny):
    for each, sees in ((server, True), (tiny, False)):
        props = each.get("/props").json()
        assert props["modalities"] == {"vision": sees, "video": False, "audio": False}
        assert props["media_marker"] == MARKER
        assert ("multimodal" in each.get("/v1/models").json()["models"][0]["capabilities"]) == sees


def test_every_dialect_gives_the_same_prompt_and_counts_its_image(server):
    messages, turns = user([text("one"), part(CAT), text("two")]), user([text("one"), block(CAT), text("two")])
    image = {"type": "input_image", "image_url": data_url(CAT), "detail": "auto"}
    items = user([{"type": "input_text", "text": "one"}, image, {"type": "input_text", "text": "two"}])
    prompt = prompt_of(server, messages)
    assert f"one{MARKER}two" in prompt
    words = server.call("/tokenize", content=prompt.replace(MARKER, "<|vision_start|><|vision_end|>"), add_special=True)
    size = len(words["tokens"]) + 12
    with sdks(server) as (first, second):
        chat = first.chat.completions.create(model="", messages=messages, extra_body=GREEDY)
        response = first.responses.create(model="", input=items, extra_body=GREEDY)
        message = second.messages.create(model="", messages=turns, max_tokens=4, extra_body=GREEDY)
        assert first.responses.input_tokens.count(model="", input=items).input_tokens == size
        assert second.messages.count_tokens(model="", messages=turns).input_tokens == size
        later = first.responses.create(model="", input="one", previous_response_id=response.id, extra_body=GREEDY)
    assert server.call(f"{CHAT}/input_tokens", messages=messages)["input_tokens"] == size
    assert chat.usage.prompt_tokens == response.usage.input_tokens == size
    # Only the same tokens and the same image find all of it in the cache.
    assert response.usage.input_tokens_details.cached_tokens == message.usage.cache_read_input_tokens == size - 1
    assert later.usage.input_tokens_details.cached_tokens >= size
    before, after = prompt.split(MARKER)
    for given in (
        {"prompt_string": prompt, "multimodal_data": [base64.b64encode(CAT).decode()]},
        {"content": [text(before), part(CAT), text(after)]},
    ):
        plain = server.call("/v1/completions", prompt=given, **GREEDY)
        assert plain["usage"]["prompt_tokens_details"]["cached_tokens"] == size - 1
        assert plain["choices"][0]["text"] == chat.choices[0].message.content


def test_the_model_reads_each_image_wherever_it_came_from(server, listed):
    cat = scores(server, [part(CAT)])
    assert cat != scores(server, [part(DOG)])
    assert scores(server, [part(CAT)], n=2) == cat * 2
    for same in (
        part("file://cat.png"),
        part(f"http://{listed.host}/to?/cat"),
        part(saved(noise(32, 24, seed=1), "BMP")),
        {"type": "image_url", "image_url": data_url(CAT, "")},
        {"type": "image", "data": base64.b64encode(CAT).decode(), "mimeType": "image/png"},
        {"type": "file", "file": {"filename": "cat.PNG", "file_data": data_url(CAT, "application/octet-stream")}},
    ):
        assert scores(server, [same]) == cat


def test_images_beside_a_messages_content_are_read(server):
    beside = [{"role": "user", "content": "one", "images": [base64.b64encode(CAT).decode(), part(DOG)]}]
    within = user([part(CAT), part(DOG), text("one")])
    assert prompt_of(server, beside) == prompt_of(server, within)
    size = server.call(f"{CHAT}/input_tokens", messages=within)["input_tokens"]
    assert server.call(f"{MESSAGES}/count_tokens", messages=beside)["input_tokens"] == size
    assert server.call(f"{RESPONSES}/input_tokens", input=beside)["input_tokens"] == size
    assert "`messages[0].images[0]` is a PNG" in server.refusal(CHAT, messages=[beside[0] | {"images": [part(BROKEN)]}])


@pytest.mark.parametrize("name", ["multimodal_data", "image_data", "images"])
def test_images_at_the_top_of_a_request_are_refused_with_their_place(server, name):
    for route, body in (("/completion", {"prompt": MARKER}), (CHAT, {"messages": user("one")})):
        refusal = server.refusal(route, **body, **{name: [data_url(CAT)]})
        assert refusal.startswith(f"`{name}`") and "`prompt_string`" in refusal


def test_several_prompts_each_get_their_own_images(server):
    prompts = [{"prompt_string": f"one{MARKER}", "multimodal_data": [data_url(file)]} for file in (CAT, DOG)]
    both = server.complete([prompts[0], "one", prompts[1]], 2)
    cat, dog = (server.complete(prompt, 2)["completion_probabilities"] for prompt in prompts)
    assert both[0]["completion_probabilities"] == cat != dog == both[2]["completion_probabilities"]


def tool_results(file):
    """Gives, for each counting route, a history in which a tool has returned a file."""
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    chat = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "a", "content": [part(file)]}]
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
    result = user([{"type": "tool_result", "tool_use_id": "a", "content": [block(file)]}])
    called = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
    yield f"{CHAT}/input_tokens", {"messages": user("one") + chat}
    yield f"{MESSAGES}/count_tokens", {"messages": [*user("one"), use, *result]}
    for kind, output in (
        ("function_call_output", [{"type": "input_image", "image_url": data_url(file)}]),
        ("computer_call_output", {"type": "computer_screenshot", "image_url": data_url(file)}),
    ):
        answer = {"type": kind, "call_id": "a", "output": output}
        yield f"{RESPONSES}/input_tokens", {"input": [*user("one"), called, answer]}


def test_a_tool_may_return_an_image_or_a_damaged_one(server):
    (small,), (large,), (damaged,) = (
        {server.call(route, **body)["input_tokens"] for route, body in tool_results(file)}
        for file in (CAT, saved(noise(32, 48)), BROKEN)
    )
    assert large == small + 12 and damaged != small


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (part(BROKEN), "PNG file that is damaged"),
        (part(b"\0\0\0\x18ftypheic"), "HEIC"),
        (part(declaring(100_000, 100_000)), "100000 x 100000 pixels"),
        (part("data:image/png;base64,?"), "base64"),
        (part("file://../cat.png"), "--media-path"),
        (part(CAT, detail="fine"), "`detail`"),
        ({"type": "input_image", "file_id": "a"}, "stores no files"),
        ({"type": "input_audio", "input_audio": {"data": "AAAA"}}, "is audio"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_in_the_newest_turn_and_a_placeholder_before(server, wrong, words):
    turn = user([text("one"), wrong, part(CAT)])
    for prefill in ([], [REPLY]):
        refusal = server.refusal(CHAT, messages=[*user("two"), REPLY, *turn, *prefill])
        assert refusal.startswith("`messages[2].content[1]` ") and words in refusal
    assert f"one\n{placeholder(wrong['type'])}{MARKER}" in prompt_of(server, [*turn, REPLY, *user("two")])


def test_the_log_says_once_why_an_image_became_a_placeholder(server):
    history = [*user([*[text("one")] * 7, part("private:words"), part(b"II*\0")]), REPLY, *user("two")]
    assert prompt_of(server, history) == prompt_of(server, history)
    log = server.log
    assert log.count("`messages[0].content[7]` is a URL") == log.count("`messages[0].content[8]` is a TIFF") == 1
    assert "private" not in log


def test_each_dialect_names_a_damaged_image(server):
    with sdks(server) as (first, second):
        with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content\[1\]. is a PNG"):
            second.messages.create(model="", messages=user([text("one"), block(BROKEN)]), max_tokens=1)
        with pytest.raises(openai.BadRequestError, match=r"input\[0\].content\[0\]. is a PNG"):
            first.responses.create(model="", input=user([{"type": "input_image", "image_url": data_url(BROKEN)}]))
    prompt = {"prompt_string": MARKER * 2, "multimodal_data": [data_url(CAT), data_url(BROKEN)]}
    assert "`prompt.multimodal_data[1]` is a PNG" in server.refusal("/completion", prompt=prompt)
    assert "2 images" in server.refusal("/completion", prompt=prompt | {"prompt_string": MARKER})
    assert "embeds only text" in server.refusal("/embedding", content=prompt)


def test_a_typed_marker_is_text(server):
    assert scores(server, [text(MARKER), part(CAT)]) != scores(server, [part(CAT), text(MARKER)])
    counts = [server.call(f"{CHAT}/input_tokens", messages=user([text(each), part(CAT)])) for each in (MARKER, "")]
    assert counts[0]["input_tokens"] - counts[1]["input_tokens"] == len(MARKER)


def test_totals_are_checked_before_anything_is_decoded(server):
    """None of these files could be decoded."""
    for count, side, words in ((MOST_IMAGES + 1, 8, "512 images"), (17, 8000, "pixels in"), (400, 80, "(at least ")):
        assert words in server.refusal(CHAT, messages=user([part(declaring(side, side))] * count))


def test_an_overflow_of_images_has_its_true_count(server):
    context_length = server.get("/props").json()["default_generation_settings"]["n_ctx"]
    turns = user([block(CAT)] * (context_length // 12 + 1))
    size = server.call(f"{MESSAGES}/count_tokens", messages=turns)["input_tokens"]
    assert f"too long: {size} tokens > " in server.post(MESSAGES, json={"messages": turns, "max_tokens": 1}).text


@contextmanager
def peak_memory(process):
    """Gives a list that ends up with samples of what a process and its helpers hold together."""
    samples, done, parent = [], threading.Event(), psutil.Process(process.pid)

    def watch():
        while not done.wait(0.02):
            with suppress(psutil.NoSuchProcess):
                samples.append(sum(each.memory_info().rss for each in (parent, *parent.children())))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "mode"), [("JPEG", "RGB"), ("PNG", "RGBA")])
def test_a_photo_of_50_megapixels_needs_little_memory(server, kind, mode):
    photo = saved(Image.new(mode, (8660, 5774), "#c86414c0"), kind, exif=turned(6), compress_level=1)
    photo = photo.ljust(MOST_BODY_BYTES * 4 // 5, b"\0")  # a real one's size, and more than a body of text may have
    body = json.dumps({"messages": user([text("é"), part(photo)])} | GREEDY)
    with peak_memory(server.process) as small:
        while not small:
            scores(server, [part(CAT)])
    with peak_memory(server.process) as large:
        assert server.post(CHAT, content=body).status_code == 200
    print(f"{(max(large) - max(small)) / 1e6:.0f} MB more")
    assert max(large) - max(small) < 400e6


@pytest.mark.slow
def test_smolvlm_reads_a_word_through_both_sdks():
    folder = repositories.download("HuggingFaceTB/SmolVLM-256M-Instruct")
    file, question = saved(sign("TIGER")), text("What word is written in the image?")
    with serve(folder, "-t", 2, "--temp", 0, "--image-max-tokens", 64) as server, sdks(server) as (first, second):
        chat = first.chat.completions.create(model="", messages=user([part(file), question]), max_tokens=12)
        message = second.messages.create(model="", messages=user([block(file), question]), max_tokens=12)
    assert "tiger" in chat.choices[0].message.content.lower() and "tiger" in message.content[0].text.lower()
    assert message.usage.cache_read_input_tokens == chat.usage.prompt_tokens - 1 > 64


def test_ollamas_images_stand_before_the_text(server):
    cat, asked = base64.b64encode(CAT).decode(), {"stream": False, "options": {"temperature": 0, "num_predict": 4}}
    theirs = server.call(CHAT, messages=user([part(CAT), text("one")]), temperature=0, max_tokens=4)
    chat = server.call("/api/chat", messages=[{"role": "user", "content": "one", "images": [cat]}], **asked)
    generated = server.call("/api/generate", prompt="one", images=[cat], **asked)
    assert chat["message"]["content"] == generated["response"] == theirs["choices"][0]["message"]["content"]
    assert chat["prompt_eval_count"] == theirs["usage"]["prompt_tokens"] == len(generated["context"]) - 4 + 12
    later = server.call("/api/generate", prompt="one", images=[cat], context=generated["context"], **asked)
    assert later["prompt_eval_count"] > len(generated["context"]) + 12
    raw = server.call("/api/generate", prompt="one[img-0]two", images=[cat], raw=True, **asked)
    marked = {"prompt_string": f"one{MARKER}two", "multimodal_data": [cat]}
    assert raw["response"] == server.call("/completion", prompt=marked, temperature=0, n_predict=4)["content"]
    assert "`images[0]`" in server.post("/api/generate", json={"prompt": "one", "images": ["AAAA"]}).json()["error"]
