from datetime import datetime

import pytest

from llmsrv.chat.template import ChatTemplate
from llmsrv.system.errors import RequestError, StartupError

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Once upon "}]


def render(source, messages=CHAT, **options):
    return ChatTemplate(source, bos_token="<s>", eos_token="</s>").render(messages, **options)


def test_no_template_means_chatml():
    turn = "<|im_start|>user\nHi<|im_end|>\n"
    assert render(None, CHAT[:1]) == turn + "<|im_start|>assistant\n"
    assert render(None, CHAT[:1], add_generation_prompt=False) == turn


@pytest.mark.parametrize(
    "source, expected",
    [
        ("{{ bos_token }}{{ eos_token }}{{ tools is none }}{{ absent }}", "<s></s>True"),
        ("  {% if true %}\nx\n  {% endif %}\n", "x\n"),
        ("\ufeff  {% if true %}\r\nx\r\n  {% endif %}\r\n", "x\n"),
        ("{% for m in messages %}{{ m.role }}{% break %}{% endfor %}", "user"),
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{% set a = 1 %}{% generation %}{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}", "21"),
    ],
)
def test_dialect_of_transformers(source, expected):
    assert render(source) == expected


def test_variables_and_the_date():
    assert render("{{ thinking }} {{ bos_token }}", thinking=False, bos_token="B", self=1) == "False B"
    assert datetime.now().year - int(render("{{ strftime_now('%Y') }}")) in (0, 1)


def test_continuing_keeps_what_the_template_keeps():
    assert render(None, continue_final_message=True).endswith("<|im_start|>assistant\nOnce upon ")
    trimming = "{% for m in messages %}[{{ m.content | trim }}]{% endfor %}"
    assert render(trimming, continue_final_message=True) == "[Hi][Once upon"
    assert CHAT[-1]["content"] == "Once upon "


@pytest.mark.parametrize("text", ["", "im_end", "Hi"])
def test_continuing_text_that_occurs_elsewhere(text):
    prompt = render(None, [CHAT[0], {"role": "assistant", "content": text}], continue_final_message=True)
    assert prompt == render(None, CHAT[:1]) + text


def test_continuing_a_list_of_parts():
    message = {"role": "assistant", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}
    source = "{% for part in messages[0].content %}({{ part.text }}){% endfor %}"
    assert render(source, [message], continue_final_message=True) == "(a)(b"


@pytest.mark.parametrize("source, messages", [("fixed", CHAT), (None, []), (None, [{"role": "assistant"}])])
def test_what_cannot_be_continued(source, messages):
    with pytest.raises(RequestError, match="cannot be continued"):
        render(source, messages, continue_final_message=True)


@pytest.mark.parametrize("source", ["a\n{% if %}", "{{ x | no_such_filter }}", "{% if x %}" * 2000, "{% break %}"])
def test_template_that_does_not_compile(source):
    with pytest.raises(StartupError, match="does not compile") as caught:
        render(source)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "source, message",
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
        ("{{ messages[9].content }}", "no element 9"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
    ],
)
def test_failure_in_rendering_is_a_request_error(source, message):
    with pytest.raises(RequestError, match=message):
        render(source)
