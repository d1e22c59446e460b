"""When a generation stops and what it reports, on scripted logits."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from llmsrv.backend import Scores
from llmsrv.engine import generation as generation_module
from llmsrv.engine.generation import Generation
from llmsrv.engine.prompt import Prompt
from llmsrv.engine.request import Request
from llmsrv.grammar.grammars import Grammars
from llmsrv.sampling.settings import Sampling
from llmsrv.system.errors import RequestError, ServerError

PIECES = [b"a", b"b", b"c", b"\n", b" ", b"ab", b"\xc3", b"\xa9", b"<tool>", b"<end>", b"<eot>"]
A, B, C, LINE, SPACE, AB, LEAD, TRAIL, TOOL, END, EOT = range(len(PIECES))
VOCABULARY = SimpleNamespace(pieces=PIECES, control_ids=frozenset({TOOL, END}), end_ids=frozenset({END, EOT}))
GRAMMARS = Grammars(VOCABULARY)


def scores_for(request, favourite):
    """The favourite has logit 5, and the rest 0."""
    logits = np.where(np.arange(len(PIECES)) == favourite, 5, 0).astype(np.float32)
    order = np.argsort(-logits, kind="stable").tolist()
    best = [token for token in order if request.allowed is None or int(request.allowed[0]) >> token & 1][
        : request.top_k
    ]
    reported = order[: request.report or 0]
    return Scores(best, logits[best].tolist(), None, reported, logits[reported].tolist(), math.log(math.exp(5) + 10))


def run(wishes, room=None, grammar=None, bans=(), sampling=None, **request):
    sampling = sampling or Sampling(temperature=0, logit_bias=tuple((token, -math.inf) for token in bans))
    constraint = GRAMMARS.gbnf(f"root ::= {grammar}") if grammar else None
    generation = Generation(Request(Prompt([A]), sampling=sampling, constraint=constraint, **request), VOCABULARY, room)
    for wish in wishes:
        generation.add(scores_for(generation.logits_request(0), wish))
        if generation.reason:
            break
    return generation


@pytest.mark.parametrize(
    ("wishes", "settings", "text", "reason", "count"),
    [
        ([A, END, B], {}, "a", "eos", 2),
        ([A, EOT, B], {}, "a", "eos", 2),
        ([A, END], {"max_tokens": 2}, "a", "eos", 2),
        ([A, B, C], {"max_tokens": 2}, "ab", "limit", 2),
        ([A, B, C], {"room": 2}, "ab", "context", 2),
        ([A, B, C], {"room": 2, "max_tokens": 2}, "ab", "limit", 2),
        ([B, END, EOT], {"ignore_eos": True}, "baa", None, 3),
        ([A, B], {"bans": [A]}, "bb", None, 2),
        ([AB, C, A], {"stop": ("bc",)}, "a", "word", 2),
        ([AB, C], {"stop": ("bc",), "max_tokens": 2}, "a", "word", 2),
        ([AB, END], {"stop": ("bc",)}, "ab", "eos", 2),
        ([AB], {"stop": ("bc",), "max_tokens": 1}, "ab", "limit", 1),
        ([LEAD, TRAIL, LEAD], {"max_tokens": 3}, "é", "limit", 3),
        ([A, TOOL, B], {}, "ab", None, 3),
        ([A, TOOL, B], {"visible_ids": frozenset({TOOL})}, "a<tool>b", None, 3),
        ([A, LINE, SPACE, B, LINE, C, A], {"min_indent": 1}, "a\n b\n", "limit", 6),
        ([END] * 9, {"grammar": '"cb"'}, "cb", "eos", 3),
        ([END] * 9, {"grammar": '"cb"', "max_tokens": 2}, "cb", "eos", 2),
        ([END] * 9, {"grammar": '"cb"', "max_tokens": 1}, "c", "limit", 1),
        ([END] * 9, {"grammar": '"c"{1,3}', "ignore_eos": True}, "ccc", "eos", 4),
        ([AB] * 9, {"grammar": '"ab"', "bans": [AB]}, "ab", "eos", 3),
        ([A] * 9, {"grammar": '"é" <tool> "c"'}, "éc", "eos", 5),
        ([A] * 9, {"grammar": '"b" <eot> "c"'}, "bc", "eos", 4),
    ],
)
def test_stop_rules(wishes, settings, text, reason, count):
    generation = run(wishes, **settings)
    assert ("".join(generation.texts), generation.reason, len(generation.tokens)) == (text, reason, count)
    assert generation.stop_word == ("bc" if reason == "word" else "")


def test_a_time_limit_ends_the_text_at_the_next_line_end(monkeypatch):
    monkeypatch.setattr(generation_module, "time", SimpleNamespace(monotonic=iter(range(99)).__next__))
    generation = run([A, LINE, B, C, LINE, A], time_limit=1.5)
    assert ("".join(generation.texts), generation.reason, generation.has_new_line) == ("a\nbc\n", "limit", True)


def test_logprobs_are_the_models_own_whatever_the_grammar():
    (entry,) = run([B], grammar='"c"', logprobs=1).logprobs
    total = math.log(math.exp(5) + 10)
    assert entry == (C, -total, [(B, 5 - total)])


def test_post_sampling_probabilities_are_of_what_is_left():
    sampling = Sampling(temperature=5, top_k=2, top_p=1, min_p=0, seed=0)
    (entry,) = run([B], sampling=sampling, logprobs=5, post_sampling_probs=True).logprobs
    expected = {B: math.e / (math.e + 1), A: 1 / (math.e + 1)}
    assert dict(entry.alternatives) == pytest.approx(expected)
    assert entry.logprob == pytest.approx(expected[entry.token])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bans": range(len(PIECES))}, "bans every token that the model may write; leave"),
        ({"grammar": '"a" "c"', "bans": [C]}, "bans every token that the grammar admits"),
        ({"grammar": '"a" "z"'}, "grammar"),
    ],
)
def test_a_dead_end_is_an_error(settings, message):
    with pytest.raises(RequestError, match=message):
        run([A] * 3, **settings)


def test_logits_that_are_no_numbers_are_an_error():
    with pytest.raises(ServerError, match="not a number"):
        run([]).add(Scores([], [], None, [], [], math.nan))
