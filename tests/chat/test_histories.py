"""Any order of turns is accepted, nothing in it is lost, and a session's prompts grow at their end."""

import copy
import itertools
import os
import random
import re

import pytest

from llmsrv.chat.chat import Chat
from llmsrv.chat.conversation import Conversation
from llmsrv.chat.named_templates import named_template
from llmsrv.chat.pairing import NO_RESULT
from tests.chat.cases import WEATHER, compiled
from tests.chat.corpus import chat_for, prompt_of, whole_corpus

SEEDS = int(os.environ.get("LLMSRV_TEST_SEEDS", "3"))
TEXT = re.compile(r"Text\d+Z")
# It writes calls as Hermes does, and shows each turn as it gets it.
EXACT = (
    "{{ tools or '' }}{% for m in messages %}[{{ m.role }} {{ m.tool_call_id }}]{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant ]{% endif %}"
)


def said(role, text):
    return {"role": role, "content": text}


def calling(*ids, text="", name="weather"):
    calls = [{"id": each, "function": {"name": name, "arguments": f'{{"city": "in {each}"}}'}} for each in ids]
    return said("assistant", text) | {"tool_calls": calls}


def result(call_id, text):
    return said("tool", text) | {"tool_call_id": call_id}


class Writer:
    """Writes messages in any order. Each text is different."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self._numbers = itertools.count()

    def text(self, empty=0.15):
        return "" if self.random.random() < empty else f"Text{next(self._numbers)}Z"

    def call_id(self):
        return self.random.choice(["", "a", "b", "call_0123456789"])

    def reply(self):
        calls = [
            {"id": self.call_id(), "function": {"name": name, "arguments": f'{{"city": "{self.text(0)}"}}'}}
            for name in self.random.choices(["weather", "retired"], k=self.random.choice([0, 0, 1, 1, 2, 3]))
        ]
        return said("assistant", self.text(0.5 if calls else 0.15)) | {"tool_calls": calls}

    def follower(self):
        role = self.random.choice(["system", "user", "user", "tool", "tool", "tool"])
        return result(self.call_id(), self.text()) if role == "tool" else said(role, self.text())

    def history(self):
        count = self.random.randint(1, 8)
        return [self.reply() if self.random.random() < 0.4 else self.follower() for _ in range(count)]


def odd_histories():
    system, user, answer = said("system", "Text1Z"), said("user", "Text2Z"), said("assistant", "Text3Z")
    again, one, two = said("user", "Text4Z"), result("a", "Text5Z"), result("b", "Text6Z")
    preamble = calling("a", "b", text="Text7Z")
    yield from ([user], [system, user], [system], [answer], [one], [system, one], [system, answer, user])
    yield from ([system, preamble, one, two], [user, preamble], [user, preamble, again], [user, preamble, two, one])
    yield from ([user, preamble, one, two, answer, again], [user, preamble, one, system, two, again])
    yield from ([user, answer, answer | {"content": "Text8Z"}], [user, answer, one], [user, answer, system])
    reasoned = preamble | {"reasoning_content": "Hm."}
    yield from ([user, reasoned, one, two], [user, reasoned, one, two, answer | {"reasoning_content": "So."}, again])
    yield [said(role, "") for role in ("system", "user", "assistant", "tool", "user")]


def assert_nothing_is_lost(chat):
    for number, messages in enumerate([*odd_histories(), *(Writer(seed).history() for seed in range(SEEDS))]):
        before = copy.deepcopy(messages)
        for tools in ((), (WEATHER,)):
            prompt = prompt_of(chat, Conversation(messages, tools))
            expected = {*TEXT.findall(str(messages)), *(tool.description for tool in tools)}
            assert [text for text in expected if text not in prompt] == [], (number, messages, prompt[-1500:])
            assert not re.search("text[0-9a-f]{16}", prompt)
        assert messages == before


@pytest.mark.slow
@whole_corpus
def test_a_published_template_loses_nothing(name):
    assert_nothing_is_lost(chat_for(name))


@pytest.mark.parametrize("source", [EXACT, *map(named_template, ("gemma", "llama2", "mistral-v7"))], ids=range(4))
def test_a_simple_template_loses_nothing(source):
    assert_nothing_is_lost(Chat(compiled(source), {}))


def session(seed):
    """Yields the histories of a session's requests. Each adds a reply and whatever followed it."""
    writer = Writer(seed)
    messages = [*writer.history(), said("user", writer.text(0))]
    for _ in range(3):
        yield messages
        messages = [*messages, writer.reply(), *(writer.follower() for _ in range(writer.random.randint(1, 3)))]


def settled(prompt):
    """Gives a prompt up to its last text. What follows opens the reply, which a template may later write otherwise."""
    return prompt[: max((found.end() for found in TEXT.finditer(prompt)), default=0)]


def grows_at_its_end(chat, histories):
    prompts = [prompt_of(chat, Conversation(messages, (WEATHER,))) for messages in histories]
    return all(later.startswith(settled(earlier)) for earlier, later in itertools.pairwise(prompts))


def assert_prompts_grow(chat):
    regular = [said("system", "Text1Z"), said("user", "Text2Z"), calling("a", text="Hm."), result("a", "Text3Z")]
    if not grows_at_its_end(chat, [regular, [*regular, said("assistant", "Text4Z"), said("user", "Text5Z")]]):
        pytest.skip("the template rewrites earlier turns by itself")
    for seed in range(SEEDS):
        assert grows_at_its_end(chat, session(seed)), seed


@pytest.mark.slow
@whole_corpus
def test_a_published_templates_prompts_grow_at_their_end(name):
    assert_prompts_grow(chat_for(name))


@pytest.mark.parametrize("name", ["chatml", "gemma", "llama2", "mistral-v7"])
def test_a_named_templates_prompts_grow_at_their_end(name):
    assert_prompts_grow(Chat(compiled(named_template(name)), {}))


def turns(*messages, source=EXACT):
    prompt = Chat(compiled(source), {}).prepare(Conversation(list(messages), (WEATHER,))).prompt
    prompt = re.sub(r'<tool_call>.*?"in (\w*)".*?</tool_call>', r"(\1)", prompt[prompt.index("[user") :], flags=re.S)
    return prompt.split("<|end|>")[1:-1]


USER = said("user", "Go.")


@pytest.mark.parametrize(
    "messages, expected",
    [
        ([calling("a", "b"), result("b", "B"), result("a", "A")], ["[assistant ](a)(b)", "[tool a]A", "[tool b]B"]),
        ([calling("a"), USER, result("a", "A")], ["[assistant ](a)", "[tool a]A", "[user ]Go."]),
        ([calling("a"), USER], ["[assistant ](a)", f"[tool a]{NO_RESULT}", "[user ]Go."]),
        ([calling("a")], ["[assistant ](a)", f"[tool a]{NO_RESULT}"]),
        (
            [calling("a"), calling("b"), result("a", "A"), result("b", "B")],
            ["[assistant ](a)(b)", "[tool a]A", "[tool b]B"],
        ),
        ([calling("a"), said("tool", "A")], ["[assistant ](a)", "[tool a]A"]),
        ([result("a", "A")], ["[user ][The result of an earlier call of a tool:]\nA"]),
        ([said("assistant", "Hm."), result("a", "A")], ["[assistant ]Hm.", "[tool a]A"]),
    ],
)
def test_each_call_gets_one_result(messages, expected):
    assert turns(USER, *messages) == expected


def test_repeated_and_empty_ids_become_distinct():
    shown = turns(USER, calling("a", "a", ""), result("a", "1"), result("a", "2"), result("", "3"), calling("a"))
    ids, texts = zip(*re.findall(r"\[tool (\w+)\](.)", "".join(shown)), strict=True)
    assert len(set(ids)) == 4 and texts == ("1", "2", "3", "[")


def test_text_before_a_call_goes_where_the_model_wrote_it():
    dropping = EXACT.replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}")
    messages = USER, calling("a", text=r"First \1."), result("a", "A"), calling("b", text="Then."), result("b", "B")
    assert turns(*messages, source=dropping) == turns(*messages)


def test_a_new_reply_follows_one_that_is_not_continued():
    conversation = Conversation([USER, said("assistant", "One.")], continues=False)
    strict = EXACT.replace("if add_generation_prompt", "if add_generation_prompt and messages[-1].role != 'assistant'")
    prompts = [Chat(compiled(source), {}).prepare(conversation).prompt for source in (EXACT, strict)]
    assert [prompt.partition("One.<|end|>")[2] for prompt in prompts] == ["[assistant ]", "[user ]<|end|>[assistant ]"]


def test_the_last_of_two_replies_is_continued():
    replies = said("assistant", "One."), said("assistant", "Two")
    prepared = Chat(compiled(EXACT), {}).prepare(Conversation([USER, *replies]))
    assert prepared.prompt.endswith("One.<|end|>[assistant ]Two") and prepared.repeated == "Two"
