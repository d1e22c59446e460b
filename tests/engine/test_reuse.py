"""Models with windows or recurrent layers compute as little again as others do, and get the same bits."""

from dataclasses import replace

import pytest

from llmsrv.engine.prompt import Prompt
from llmsrv.engine.request import Request
from llmsrv.kv.states import CHECKPOINT_TOKENS
from llmsrv.kv.store.disk_tier import DiskTier
from llmsrv.kv.store.slot_folder import SlotFolder
from tests.engine.rig import GRAPHS, VOCABULARY_SIZE, Rig, ask, bits, fingerprint_of, prompt_of

pytestmark = pytest.mark.parametrize("model", [name for name in GRAPHS if name != "plain"])

PROMPT = prompt_of(600, 0)
MORE = prompt_of(30, 1)


def computed_again(rig, known, new):
    """How many of the known tokens a request has to compute."""
    request = ask(known + new, 5)
    result = rig.run(request)
    assert bits(result) == bits(rig.solo(request))
    return len(known) - result.cached_tokens


def first_turn(model, **settings):
    rig = Rig(64, model=model, step_tokens=64, **settings)
    return rig, PROMPT + rig.run(ask(PROMPT, 100, slot=0)).tokens[:-1]


@pytest.mark.parametrize("tight", [False, True])
def test_the_second_turn_computes_only_its_own_tokens(model, tight):
    rig, history = first_turn(model, tight=tight)
    assert computed_again(rig, history, MORE) == 0


def test_a_template_may_rewrite_the_end_of_the_prompt(model):
    assert computed_again(first_turn(model)[0], PROMPT[:-3], MORE) <= 5


def test_an_edit_anywhere_costs_one_interval_at_most_and_then_less_than_a_page(model):
    rig, _ = first_turn(model)
    assert computed_again(rig, PROMPT[:500], MORE) < CHECKPOINT_TOKENS
    assert computed_again(rig, PROMPT[:500], MORE[1:]) < 16


def test_requests_that_come_together_compute_their_prefix_once(model):
    rig = Rig(128, 8, model=model, step_tokens=64)
    jobs = [rig.submit(ask(PROMPT[:400] + prompt_of(20, own), 3)) for own in range(1, 7)]
    rig.drain()
    assert [job.result.cached_tokens >= 400 for job in jobs] == [False] + [True] * 5


@pytest.mark.parametrize("dropped, most", [(0, 0), (102, 5), (100 + 256, 256)])
def test_a_restored_slot_goes_on_from_its_end_or_near_its_prompts(model, tmp_path, dropped, most):
    rig, history = first_turn(model)
    folder = SlotFolder(tmp_path, fingerprint_of(model=model))
    rig.save(folder, "slot", history)
    fresh, saved = Rig(64, model=model), folder.load("slot", 1024, VOCABULARY_SIZE)
    assert fresh.run(Request(Prompt(saved.tokens), 0), saved.kv).cached_tokens == len(history)
    assert not fresh.engine.stats.steps
    assert computed_again(fresh, history[: len(history) - dropped], MORE) <= most


@pytest.mark.parametrize("length, new, again", [(690, MORE, 690 - 512), (511, PROMPT[511:512], 255)])
def test_the_disk_tier_goes_on_from_its_last_block(model, tmp_path, length, new, again):
    def tier():
        return DiskTier(tmp_path, 64 << 20, fingerprint_of(model=model), GRAPHS[model].window)

    rig, history = first_turn(model, disk=tier())
    rig.engine.disk.flushed().result()
    assert computed_again(Rig(64, model=model, disk=tier()), history[:length], new) <= again


def test_a_long_sequence_needs_only_the_smallest_pools(model):
    rig, request = Rig(64, model=model, step_tokens=16, tight=True), ask(PROMPT, 300)
    assert bits(rig.run(request)) == bits(rig.solo(request))
    assert all(each.pool.size <= 5 for each in rig.engine.cache.side_pools)


@pytest.mark.parametrize("draft", ["lookup", "model"])
def test_guesses_are_taken_back(model, draft):
    rig, request = Rig(32, model=model, draft=draft), ask([1, 2, 3] * 9, 200, heat=0.4)
    request = replace(request, sampling=replace(request.sampling, logit_bias=((1, 4.0), (2, 4.0))))  # so it repeats
    result = rig.run(request)
    assert bits(result) == bits(rig.solo(request))
    assert 0 < result.accepted_tokens < result.drafted_tokens


def test_erase_leaves_no_window_or_state_behind(model):
    rig, _ = first_turn(model)
    rig.engine.erase(rig.slots[0])
    assert [each.pool.taken for each in rig.engine.cache.side_pools] in ([0], [0, 0])
