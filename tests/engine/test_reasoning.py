"""Stop strings hold in the answer alone, however the reply is cut, and a budget closes the reasoning."""

import random
from functools import partial

import pytest

from llmsrv.chat.chat import Chat
from llmsrv.chat.conversation import Conversation, Tool, assemble
from llmsrv.chat.template import CHATML, ChatTemplate
from llmsrv.engine.reasoning import ReasoningFollower, ReasoningRules
from llmsrv.engine.text_stream import StopFinder

HEADED = (
    "{{ tools | tojson }}{% for m in messages %}{% for c in m.tool_calls or [] %}<|start|>assistant "
    "to=functions.{{ c.function.name }}<|channel|>commentary json<|message|>{{ c.function.arguments | tojson }}"
    "<|call|>{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


def prepare(source, layout="auto", **more):
    chat = Chat(ChatTemplate(source, bos_token="", eos_token=""), {}, reasoning_format=layout)
    return chat.prepare(Conversation([{"role": "user", "content": "Go."}], **more))


@pytest.fixture(scope="module")
def fresh():
    return prepare(CHATML)


def parsed(prepared, text, stops=()):
    parser = prepared.parser(stops)
    return assemble(parser.feed(text) + parser.finish())


def check_stops(prepared, reply, stops, rng):
    follower, place = ReasoningFollower(ReasoningRules(partial(prepared.parser, stops)), None), 0
    while place < len(reply) and follower.stop_word is None:
        follower.add(reply[place : (place := place + rng.randint(1, 6))], last=place >= len(reply))
    whole, cut, plain = parsed(prepared, reply), parsed(prepared, reply[:place], stops), StopFinder(stops)
    wanted = whole.reasoning, plain.add(whole.content, last=True), plain.stop_word
    assert (cut.reasoning, cut.content, follower.stop_word) == wanted, reply


def test_stops_cut_the_answer_as_if_there_were_no_reasoning(fresh):
    rng = random.Random(0)
    words = ["a", "b", " ", "\n", "\n\n", "think", "<", "END"]
    for _ in range(1500):
        thought, answer = ("".join(rng.choices(words, k=rng.randint(0, 8))) for _ in range(2))
        reply = rng.choice([f"<think>{thought}</think>\n\n", f"\n<think>\n{thought}\n</think>", ""]) + answer + "."
        check_stops(fresh, reply, tuple(rng.sample([*words, "k>", "a b", "\nb"], 2)), rng)


@pytest.mark.parametrize("stop", ["assistant", "final", "<|", "Hm", "water"])
def test_a_header_between_reasoning_and_answer_holds_no_stop(stop):
    reply = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>High water."
    prepared = prepare(HEADED)
    assert parsed(prepared, reply)[:2] == ("High water.", "Hm.")
    check_stops(prepared, reply, (stop,), random.Random(0))


@pytest.mark.parametrize("stops", [("\n",), ("Brest", "tool"), ("Wait.!",)])
def test_a_call_holds_no_stop(stops):
    prepared = prepare(CHATML, tools=(Tool("tide", "", {"properties": {"port": {}}}),))
    call = '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call>'
    answer = parsed(prepared, f"Wait.\n{call}", stops)
    assert (answer.content, [each.arguments for each in answer.calls]) == ("Wait.", ['{"port":"Brest"}'])
    assert parsed(prepared, f"Wait END{call}", ("END",)) == ("Wait ", "", [])


def test_reasoning_that_stays_in_the_content_holds_no_stop():
    reply = "<think>a\nb</think>\n\nc\nd"
    assert parsed(prepare(CHATML, "none"), reply, ("\n", "think")).content == reply[:-2]


def test_a_header_that_the_limit_cuts_is_no_answer():
    prepared = prepare(HEADED)
    tokens = ["<|channel|>", "analysis", "<|message|>", "Hm.", "<|end|>", "<|start|>", "assistant", "<|channel|>"]
    tokens += ["comment", "ary", " to", "=", "functions", ".f", " ", "<|constrain|>", "json"]
    assert {parsed(prepared, "".join(tokens[:count])).content for count in range(len(tokens) + 1)} == {""}
    assert parsed(prepared, "<|channel|>final High water").content.endswith("High water")


def write(prepared, wanted, most_tokens=None, *, within_character=lambda made: False, **rules):
    """Each character is a token."""
    message = tuple(map(ord, rules.pop("message", "")))
    rules = ReasoningRules(prepared.parser, message=message, closer=tuple(b"</think>"), **rules)
    follower, text, wanted = ReasoningFollower(rules, most_tokens), "", list(wanted)
    while wanted and len(text) != most_tokens:
        text += wanted.pop(0) if follower.forced is None else chr(follower.forced)
        follower.add(text[-1])
        follower.look_ahead(within_character=within_character(len(text)))
    return text


def test_a_budget_counts_only_the_reasoning(fresh):
    assert write(fresh, "<think>abcdef", budget=2, message="!") == "<think>ab!</think>cdef"
    assert write(fresh, "<think>abc", budget=0) == "<think></think>abc"
    assert write(fresh, "abcdef", budget=2) == "abcdef"
    assert write(fresh, "<think>a</think>bcdefghijklmn", budget=12) == "<think>a</think>bcdefghijklmn"


def test_a_budget_waits_briefly_for_the_end_of_a_character(fresh):
    assert write(fresh, "<think>abcdef", budget=1, within_character=lambda made: made == 8) == "<think>ab</think>cdef"
    assert write(fresh, "<think>abcdef", budget=1, within_character=lambda made: True) == "<think>abcd</think>ef"


@pytest.mark.parametrize(("message", "kept"), [("Enough.", True), ("Enough. " * 10, False)])
def test_a_budget_above_the_limit_leaves_a_quarter_for_the_answer(fresh, message, kept):
    answer = parsed(fresh, write(fresh, "<think>" + "a" * 99, 40, budget=1000, message=message))
    assert answer.content == "a" * 10 and answer.reasoning.endswith("Enough.") == kept


def test_a_message_that_closes_the_reasoning_is_not_followed_by_the_closer(fresh):
    assert write(fresh, "<think>abc", budget=1, message="!</think>") == "<think>a!</think>bc"
