"""The samplers that run only if `samplers` lists them: adaptive-p and infill."""

import math
import statistics
from dataclasses import replace

import numpy as np
import pytest

from llmsrv.sampling.sampler import Sampler, sampler_order
from tests.sampling.test_sampling import OFF, chances_of, left_by, random_logits, sampler_for, scores_of

ADAPTIVE = {"samplers": ("adaptive_p", "top_k"), "top_k": 8, "adaptive_target": 0.3}
PIECES = [b"<end>", b"for", b"form", b"if", b"while", b"x", b"y", b"z"]


def test_both_have_a_name_and_a_letter():
    assert sampler_order("kia") == sampler_order(["top_k", "infill", "adaptive-p"]) == ("top_k", "infill", "adaptive_p")


def test_adaptive_p_follows_its_definition_from_the_best_logits_or_from_all():
    listed, whole = (sampler_for(50, **ADAPTIVE, adaptive_decay=0.5) for _ in range(2))
    weighted, weight = 0.3 / 0.5, 1 / 0.5
    for seed in range(30):
        logits = random_logits(seed, 50)
        before = left_by(logits, top_k=8)
        aim = min(max(0.6 - weighted / weight, 0), 1)
        distances = {token: abs(chance - aim) / 0.3 for token, chance in before.items()}
        odds = {token: math.exp(5 - 10 * each * each / (1 + each)) for token, each in distances.items()}
        pick = listed.pick(scores_of(logits, listed.top_k()))
        assert chances_of(pick) == pytest.approx({token: each / sum(odds.values()) for token, each in odds.items()})
        assert whole.pick(scores_of(logits))[:2] == pick[:2]
        weighted, weight = before[pick.token] + weighted / 2, 1 + weight / 2


def test_adaptive_p_holds_the_drawn_tokens_near_its_target():
    chances = np.array([0.6, 0.25, 0.1, 0.05])
    for target in (0.2, 0.45):
        sampler = sampler_for(4, **ADAPTIVE | {"adaptive_target": target})
        drawn = [chances[sampler.token(scores_of(np.log(chances)))] for _ in range(300)]
        assert statistics.mean(drawn) == pytest.approx(target, abs=0.04)


def test_adaptive_p_is_off_without_a_target_or_when_greedy():
    logits = random_logits(0, 50)
    assert left_by(logits, **ADAPTIVE | {"adaptive_target": -1}) == left_by(logits, top_k=8)
    greedy = left_by(logits, samplers=("temperature", "adaptive_p"), temperature=0, adaptive_target=0.1)
    assert list(greedy) == [np.argmax(logits)]


@pytest.mark.parametrize(
    ("chances", "left"),
    [
        ([0.1, 0.9, 0, 0, 0, 0, 0, 0], [1]),
        ([0.2, 0.8, 0, 0, 0, 0, 0, 0], [0]),  # an end is likely enough
        ([1e-9, 0.15, 0.16, 0.19, 0.18, 0.17, 0.15, 0], [2]),  # "for" and "form" count as one
        ([1e-9, 0.42, 0, 0.38, 0.1, 0.1, 0, 0], [1, 3]),
        ([1e-9, 0.7, 0, 0.25, 0.05, 0, 0, 0], [1]),
        ([1e-9, 0.19, 0, 0.18, 0.17, 0.16, 0.15, 0.15], [0]),  # nothing is sure, and top_k dropped the end
        ([0, 0.19, 0, 0.18, 0.17, 0.16, 0.15, 0.15], [1]),  # the same, with the end banned
    ],
)
def test_infill_keeps_what_is_sure_or_else_ends(chances, left):
    sampler = Sampler(replace(OFF, samplers=("top_k", "infill"), top_k=6), [0], PIECES, end_ids={0})
    logits = [math.log(chance) if chance else -math.inf for chance in chances]
    found = chances_of(sampler.pick(scores_of(logits, sampler.top_k())))
    assert sorted(token for token, chance in found.items() if chance > 0.11) == left
