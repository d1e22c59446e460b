"""Stop strings hold in the answer alone, however the reply is cut, and a budget closes the reasoning."""

import random

import pytest

from llmsrv.chat.chat import Chat
from llmsrv.chat.conversation import Conversation, assemble
from llmsrv.chat.template import CHATML, ChatTemplate
from llmsrv.engine.reasoning import ReasoningFollower, ReasoningRules
from llmsrv.engine.text_stream import first_stop

HEADED = (
    "{{ tools | tojson }}{% for m in messages %}{% for c in m.tool_calls or [] %}<|start|>assistant "
    "to=functions.{{ c.function.name }}<|channel|>commentary json<|message|>{{ c.function.arguments | tojson }}"
    "<|call|>{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


def prepare(source):
    chat = Chat(ChatTemplate(source, bos_token="", eos_token=""), {})
    return chat.prepare(Conversation([{"role": "user", "content": "Go."}]))


@pytest.fixture(scope="module")
def fresh():
    return prepare(CHATML)


def parsed(prepared, text):
    parser = prepared.parser()
    return assemble(parser.feed(text) + parser.finish())


def check_stops(prepared, reply, stops, rng):
    follower = ReasoningFollower(ReasoningRules(prepared.reasoning_watch), stops, None)
    sent, place = "", 0
    while place < len(reply) and follower.stop_word is None:
        piece = reply[place : (place := place + rng.randint(1, 6))]
        sent += follower.add(piece, last=place >= len(reply))
    whole, cut = parsed(prepared, reply), parsed(prepared, sent)
    at, word = first_stop(whole.content, stops) or (None, None)
    assert (cut.reasoning, cut.content, follower.stop_word) == (whole.reasoning, whole.content[:at], word), reply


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


def write(prepared, wanted, most_tokens=None, *, within_character=lambda made: False, **rules):
    """Each character is a token."""
    message = tuple(map(ord, rules.pop("message", "")))
    rules = ReasoningRules(prepared.reasoning_watch, message=message, closer=tuple(b"</think>"), **rules)
    follower, text, wanted = ReasoningFollower(rules, (), most_tokens), "", list(wanted)
    while wanted and len(text) != most_tokens:
        text += follower.add(wanted.pop(0) if follower.forced is None else chr(follower.forced))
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
