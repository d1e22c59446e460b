"""Templates get the variables that they expect, and messages in the form that they read."""

from datetime import date

import pytest

from llmsrv.chat import template
from llmsrv.chat.chat import Chat
from llmsrv.chat.conversation import Conversation
from llmsrv.cli.parse import parse_settings
from llmsrv.system.errors import RequestError
from tests.chat.cases import USER, compiled
from tests.chat.corpus import chat_for, whole_corpus

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
SYSTEM = {"role": "system", "content": "Be brief."}
ANSWER = {"role": "assistant", "content": "It rains.", "reasoning_content": "Look outside."}
AGAIN = {"role": "user", "content": "And tomorrow?"}


def prompt_by(source, *messages, options=None, **variables):
    chat = Chat(compiled(source), {}, **options or {})
    return chat.prepare(Conversation(list(messages or [USER]), variables=variables)).prompt


@pytest.mark.slow
@whole_corpus
def test_a_published_template_serves_a_plain_chat(name):
    choices = [{}, {"enable_thinking": False}, {"reasoning_effort": "medium"}, {"reasoning_effort": "xhigh"}]
    for messages in ([USER], [SYSTEM, USER], [SYSTEM, USER, ANSWER, AGAIN]):
        for variables in choices:
            prompt = chat_for(name).prepare(Conversation(messages, variables=variables)).prompt
            assert all(prompt.count(message["content"]) == 1 for message in messages), prompt


def test_the_date_is_todays_unless_one_is_given():
    days = [date.today()]
    prompt = prompt_by("{{ date_string }}|{{ datetime }}|{{ current_date }}")
    days.append(date.today())
    assert prompt in [f"{day:%d %b %Y|%b %d %Y|%Y-%m-%d}" for day in days]
    assert prompt_by("{{ date_string }}", options={"variables": {"date_string": "Yule"}}) == "Yule"


@pytest.mark.parametrize("start", ["{% for tool in tools %}{% endfor %}", "{{ '' + functions }}"])
def test_a_template_that_always_reads_its_tools(start):
    assert prompt_by(start + TURNS) == "[user]Weather in Oslo?"


@pytest.mark.parametrize(
    "content", ["m.content[0].text", "m.content if m.role == 'system' else m.content | map(attribute='text') | join"]
)
def test_content_as_typed_parts(content):
    source = TURNS.replace("m.content", f"'' + ({content})")
    assert prompt_by(source, SYSTEM, USER, ANSWER) == "[system]Be brief.[user]Weather in Oslo?[assistant]It rains."
    assert Chat(compiled(source), {}).capabilities["supports_typed_content"]


def test_a_template_may_change_only_its_own_lists():
    assert prompt_by("{% set ids = [] %}{% set _ = ids.append('<a>') %}{{ ids.pop(0) }}") == "<a>"
    with pytest.raises(RequestError, match="unsafe"):
        prompt_by("{{ messages.pop() }}")


def test_thinking_is_turned_off_under_each_name():
    source = "{{ thinking }},{{ thinking_mode }},{{ thinking_budget }}"
    assert (prompt_by(source), prompt_by(source, enable_thinking=False)) == (",,", "False,disabled,0")


@pytest.mark.parametrize("name", ["reasoning_effort", "thinking_effort"])
@pytest.mark.parametrize("asked, given", [("low", "low"), ("minimal", "low"), ("medium", "high"), ("max", "high")])
def test_an_effort_that_is_refused_becomes_the_nearest(name, asked, given):
    source = "{{ X if X | default('low') in ['low', 'high'] else raise_exception('No') }}".replace("X", name)
    assert prompt_by(source, reasoning_effort=asked) == given


@pytest.mark.parametrize(
    "name",
    ["GLM-4.7-Flash", "LFM2.5-8B-A1B", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "deepseek-ai-DeepSeek-V4", "tencent-Hy3",
     "upstage-Solar-Open-100B"],
)  # fmt: skip
def test_reasoning_is_preserved_unless_that_is_turned_off(name):
    def keeps(chat, **variables):
        return "Look outside." in chat.prepare(Conversation([USER, ANSWER, AGAIN], variables=variables)).prompt

    on, off = chat_for(name), chat_for(name, preserve_reasoning=False)
    assert keeps(on) and keeps(off, preserve_reasoning=True) and off.capabilities["supports_preserve_reasoning"]
    assert not keeps(off) and not keeps(on, preserve_reasoning=False)


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking", "content[0].thinking"])
def test_reasoning_is_where_the_template_looks_for_it(key):
    source = "{% for m in messages %}{{ m.KEY if m.content and preserve_thinking }}{% endfor %}".replace("KEY", key)
    assert prompt_by(source, USER, ANSWER, AGAIN) == "Look outside."
    assert not prompt_by(source, USER, ANSWER, AGAIN, options={"preserve_reasoning": False})


def test_the_flag_that_preserves_reasoning():
    cases = [([], {}), (["--no-reasoning-preserve"], {}), ([], {"LLAMA_ARG_REASONING_PRESERVE": "0"})]
    assert [parse_settings(*case).model.reasoning_preserve for case in cases] == [True, False, False]


def test_an_endless_template_is_not_probed_further(monkeypatch):
    monkeypatch.setattr(template, "MOST_SECONDS", 0.1)
    endless = compiled("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}")
    renders, render = [], endless.render_marked
    monkeypatch.setattr(endless, "render_marked", lambda *given, **more: renders.append(1) or render(*given, **more))
    Chat(endless, {})
    assert len(renders) <= 2
