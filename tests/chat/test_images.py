"""Each image lands where the model's template and processor put it, and nothing that a client types makes one."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest

from llmsrv.chat.conversation import Conversation
from llmsrv.chat.image_marks import ChatImages, ImageMarks
from llmsrv.chat.template import CHATML
from llmsrv.http.api.image_prompts import encode_marked
from llmsrv.media.processor import ImageProcessor
from llmsrv.media.sizes import Size
from llmsrv.media.tile import Image, Tile
from tests.chat.cases import WEATHER, called
from tests.chat.corpus import source_of
from tests.chat.test_markers import Served
from tests.media.pictures import noise

PROCESSORS = {
    "idefics3": ImageProcessor("idefics3", 4, tile_side=4, longest_side=8),
    "qwen": ImageProcessor("qwen3vl_merger", 4, max_tokens=2),
    "gemma3": ImageProcessor("gemma3", 4, tile_side=4),
    "gemma4": ImageProcessor("gemma4v", 4, max_tokens=2),
    "pixtral": ImageProcessor("pixtral", 4, longest_side=8),
}
TOKENS = (
    "{# <image> <fake_token_around_image> <global-img> <row_1_col_1> <row_1_col_2> <|vision_start|> <|image_pad|> "
    "<|vision_end|> <start_of_image> <image_soft_token> <end_of_image> <|image> <|image|> <image|> [IMG] [IMG_END] #}"
)
ONLY_PARTS = (
    "{% for m in messages %}{{ m.role }}{{ ':' if m.content[0].type == 'image' else ': ' }}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>{% endfor %}"
)
LAST_PARTS = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% elif loop.last %}{% for part in m.content %}"
    "{{ '<|image|>' if part.type == 'image' else part.text }}{% endfor %}{% endif %};{% endfor %}"
)


@cache
def served(source):
    return Served(TOKENS + source)


def shown(source, projector, *messages, **more):
    """Takes messages in which {0} and {1} are images. Gives the prompt's text, with (0) for a tile of the first."""
    model, processor, marks = served(source), PROCESSORS[projector], ImageMarks()
    plan, images = processor.plan(Size(8, 4)), {}
    for number in range(3):
        tiles = [replace(Tile.of(noise(*size), 4), digest=b"%d" % number) for size in plan.tile_sizes]
        images[number] = Image(tiles, processor.frame(plan))
    said = [each | {"content": each["content"].format(*map(marks.mark, images))} for each in messages]
    prepared = model.chat.prepare(Conversation(said, images=ChatImages(marks, images, processor.in_template), **more))
    seeing = SimpleNamespace(tokenizer=model.tokenizer, images=processor)
    prompt = encode_marked(prepared.prompt, prepared.markers, prepared.images, seeing)
    (placeholder,) = model.raw(processor.image_token)
    assert prompt.tokens.count(placeholder) == sum(each.tile.tokens for each in prompt.media)
    text, place = "", 0
    for each in prompt.media:
        text, place = (
            f"{text}{model.tokenizer.decode(prompt.tokens[place : each.start])}({each.tile.digest.decode()})",
            each.stop,
        )
    return text + model.tokenizer.decode(prompt.tokens[place:]), prompt.tokens


def user(content):
    return {"role": "user", "content": content}


@pytest.mark.parametrize(
    ("projector", "image"),
    [
        ("qwen", "<|vision_start|>(0)<|vision_end|>"),
        ("gemma3", "\n\n<start_of_image>(0)<end_of_image>\n\n"),
        ("gemma4", "<|image>(0)<image|>"),
        ("pixtral", "(0)[IMG_END]"),
        ("idefics3", "^<row_1_col_1>(0)^<row_1_col_2>(0)\n\n^<global-img>(0)^"),
    ],
)
def test_a_template_of_strings_gets_the_processors_frame(projector, image):
    text, tokens = shown(CHATML, projector, user("a{0}b"))
    assert text == f"<|im_start|>user\na{image}b<|im_end|>\n<|im_start|>assistant\n".replace(
        "^", "<fake_token_around_image>"
    )
    # They are the tokens that the processor's text would give.
    token = PROCESSORS[projector].image_token
    rows = 1 if projector in ("gemma3", "idefics3") else 2
    assert tokens == served(CHATML).raw(text.replace("(0)", token * rows))


def test_a_template_of_parts_sees_where_images_are():
    text, _ = shown(ONLY_PARTS, "idefics3", user("{1}a"), {"role": "assistant", "content": "b"}, user("c{0}"))
    assert text.startswith("user:<fake") and "user: c<fake" in text and text.index("(1)") < text.index("(0)")


def test_a_template_that_drops_some_parts_loses_no_image():
    text, _ = shown(LAST_PARTS, "gemma4", user("{0}a"), {"role": "assistant", "content": "b"}, user("{1}c"))
    assert text == "<|image>(0)<image|>a;b;<|image>(1)<image|>c;"


@pytest.mark.parametrize("source", [CHATML, ONLY_PARTS])
def test_typed_markers_stay_text(source):
    typed = f"<image><__media__><global-img>{ImageMarks().mark(1)}"
    text, tokens = shown(source, "idefics3", user(typed + "{0}" + typed))
    assert text.count(typed) == 2 and text.count("(0)") == 3 and "(1)" not in text
    assert tokens.count(*served(source).raw("<global-img>")) == 1


@pytest.mark.parametrize(
    ("name", "projector", "expected"),
    [
        (None, "qwen", "a<|vision_start|>(1)<|vision_end|>"),
        ("Qwen3.5-4B", "qwen", "<tool_response>\nPicture 2: <|vision_start|>(2)<|vision_end|>b\n</tool_response>"),
        ("google-gemma-4-31B-it", "gemma4", "<|turn>user\na<|image>(1)<image|><turn|>"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "pixtral", "[INST](1)[IMG_END]a[/INST]"),
    ],
)
def test_images_in_a_system_message_and_a_tools_result_are_kept(name, projector, expected):
    caller = called(("weather", {"city": "Oslo"}))
    result = {"role": "tool", "content": "{2}b", "tool_call_id": caller["tool_calls"][0]["id"]}
    messages = {"role": "system", "content": "{0}"}, user("a{1}"), caller, result
    source = source_of(name) if name else CHATML
    text, _ = shown(source, projector, *messages, tools=(WEATHER,), variables={"add_vision_id": True})
    assert expected in text and [text.count(f"({number})") for number in range(3)] == [1, 1, 1]
