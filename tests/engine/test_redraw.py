"""Checked values and late masks, on the real engine with a tiny model."""

import asyncio
import json
import threading
from dataclasses import replace

import pytest
import xxhash

from llmsrv.engine import grammar_follower
from llmsrv.engine.prompt import Prompt
from llmsrv.engine.request import Finished, Request, Token
from llmsrv.engine.service import checked_choice
from llmsrv.engine.service.reply import Reply
from llmsrv.engine.ticket import Ticket
from llmsrv.grammar.grammars import Grammars
from llmsrv.grammar.watch import Redraw, Value
from llmsrv.sampling.sampler import draw_key
from llmsrv.sampling.settings import Sampling
from llmsrv.system.errors import RequestError
from tests.engine.rig import Letters, Rig, ask, bits, prompt_of

GRAMMARS = Grammars(Letters)
PAIR = {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 2, "maxItems": 2}
DIGITS = GRAMMARS.gbnf('root ::= [a-z]{3} ("[" [1-3] "," [1-3] "]" [a-z]{3}){2}')


class Brackets:
    """Takes each pair of brackets for a call."""

    def __init__(self):
        self.held_from, self.text = None, ""

    def feed(self, text, index):
        self.text += text
        if text == "[":
            self.held_from = index
        if text != "]":
            return []
        start, self.held_from = self.held_from, None
        return [Value("a pair", '{"uniqueItems": true}', self.text[self.text.rindex("[") :], start)]

    def finish(self, *, is_cut):
        return []


def run(request, rig=None):
    """What a client gets, and the requests that the engine was given."""
    rig, started, updates = rig or Rig(), [], []

    def start(request, listener):
        started.append(request)
        sequence = rig.engine.prepare(request, listener, Ticket())
        rig.engine.scheduler.enqueue(sequence)
        return sequence

    async def step():
        while True:
            while rig.reads:
                rig.finish_one_read()
            is_busy = rig.engine.step()
            await asyncio.sleep(0 if is_busy else 0.001)

    async def read():
        reply, stepping = Reply([request], start, rig.engine.cancel, 1), asyncio.create_task(step())
        try:
            while not reply.done:
                updates.append((await reply.next())[1])
        except RequestError as error:
            updates.append(error)
        reply.close()
        stepping.cancel()

    asyncio.run(read())
    return updates, started


def asking(seed, heat=3.0, **more):
    return Request(Prompt(prompt_of(20, seed or 0)), sampling=Sampling(heat, seed=seed, min_p=0), logprobs=1, **more)


def test_the_first_attempt_adds_nothing_to_a_draws_key():
    key = b"".join(number.to_bytes(8, "little") for number in (1, 2, 3, 4))
    assert draw_key(1, 2, 3, 4) == xxhash.xxh3_64_intdigest(key)
    assert len({draw_key(1, 2, 3, 4, attempt) for attempt in range(4)}) == 4


def test_a_generation_goes_on_from_kept_tokens_as_if_it_had_drawn_them():
    sampling = Sampling(2, seed=1, repeat_penalty=1.5, dry_multiplier=1)
    request = Request(Prompt(prompt_of(20, 1)), 15, sampling, constraint=DIGITS)
    whole = Rig().run(request)
    rest = Rig().run(replace(request, redraw=Redraw(tuple(whole.tokens[:6]))))
    assert bits(rest) == bits(whole)


def test_a_failed_call_is_drawn_again_and_what_was_sent_stands():
    redrawn = 0
    for seed in range(10):
        request = asking(seed, constraint=DIGITS, watch=Brackets, stream=True)
        (*tokens, finished), started = run(request)
        plain = Rig().run(replace(request, watch=None))
        if isinstance(finished, RequestError):
            continue
        redrawn += len(started) > 1
        text = finished.text
        assert text[4] != text[6] and text[12] != text[14] and text[:3] == plain.text[:3]
        assert len(started) > 1 or text == plain.text
        assert ("".join(token.text for token in tokens), [token.id for token in tokens]) == (text, finished.tokens)
        assert (finished.prompt_tokens, finished.cached_tokens) == (20, 0)
        busy = Rig(draft="model", step_tokens=8)
        busy.submit(ask(prompt_of(30, 5), 40))
        (whole,), _ = run(replace(request, stream=False), busy)
        assert (whole.tokens, whole.logprobs) == (finished.tokens, [token.logprobs for token in tokens])
        scored = Rig().run(Request(Prompt(request.prompt.tokens + whole.tokens), 0, logprobs=1, prompt_logprobs=True))
        assert scored.prompt_logprobs[19:] == whole.logprobs
    assert redrawn >= 3


def test_a_greedy_request_leaves_its_path_only_within_the_value_and_always_alike():
    sampling = Sampling(0, logit_bias=((ord("1") - 33, 0.5),))
    for seed in range(30):
        request = Request(Prompt(prompt_of(20, seed)), sampling=sampling, constraint=DIGITS, watch=Brackets)
        (finished,), started = run(request)
        if len(started) > 1 and isinstance(finished, Finished):
            break
    assert started[1].sampling.temperature > 0 and started[-1].sampling == sampling
    assert run(request)[0][0].tokens == finished.tokens


def test_a_value_that_keeps_failing_ends_in_an_error_that_names_the_keyword():
    constraint = GRAMMARS.json_schema(PAIR | {"items": {"const": 1}, "uniqueItems": True})
    (error,), started = run(asking(1, constraint=constraint))
    assert "`uniqueItems`" in str(error) and [each.redraw.attempt for each in started] == [0, 1, 2, 3]
    (*tokens, error), started = run(asking(1, constraint=constraint, stream=True))
    assert all(isinstance(token, Token) for token in tokens) and json.loads("".join(each.text for each in tokens))
    assert "`uniqueItems`" in str(error) and len(started) == 1
    (cut,), started = run(asking(1, constraint=constraint, max_tokens=4))
    assert (cut.reason, len(started)) == ("limit", 1)


def test_a_check_without_end_is_stopped(monkeypatch):
    monkeypatch.setattr(checked_choice, "CHECK_SECONDS", 0.2)
    nested = {str(n): {"oneOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)} | {"40": {}}
    constraint = GRAMMARS.json_schema({"const": 1, "not": {"$ref": "#/$defs/0"}, "$defs": nested})
    (error,), _ = run(asking(1, constraint=constraint))
    assert "cannot be checked in" in str(error)


@pytest.mark.parametrize(
    "settings", [{}, {"draft": "model"}, {"stages": 2}, {"context_length": 32, "context_shift": True}]
)
@pytest.mark.parametrize("limit", [12, 19, None])
def test_a_late_mask_holds_up_no_other_sequence_and_changes_nothing(monkeypatch, settings, limit):
    request = asking(1, constraint=replace(DIGITS), max_tokens=limit)
    rig, go = Rig(**settings), threading.Event()
    alone = rig.solo(request)
    monkeypatch.setattr(grammar_follower, "STEP_SECONDS", 0)
    request.constraint.thread.submit(go.wait)
    try:
        slow, other = rig.submit(request), rig.submit(ask(prompt_of(5, 2), 20))
        with monkeypatch.context() as patch:
            patch.setattr(grammar_follower, "_IDLE_SECONDS", 0)  # no mask can come meanwhile
            for _ in range(100):
                rig.engine.step()
                while rig.reads:
                    rig.finish_one_read()
        assert isinstance(other.result, Finished) and slow.result is None
    finally:
        go.set()
    rig.drain()
    assert bits(slow.result) == bits(alone)
