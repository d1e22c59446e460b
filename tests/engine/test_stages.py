"""The engine on a runner that has several stages, and can be away."""

import pytest

from llmsrv.backend.remote import Presence
from llmsrv.engine.prompt import Prompt
from llmsrv.engine.queue import SlotTask
from llmsrv.engine.request import Request
from llmsrv.kv.store.slot_folder import SlotFolder
from llmsrv.system.errors import UnavailableError
from tests.engine.rig import VOCABULARY_SIZE, Rig, ask, bits, fingerprint_of, prompt_of


def streaming(rig, count):
    jobs = [rig.submit(ask(prompt_of(5, seed), 30, seed)) for seed in range(count)]
    for _ in range(12):
        rig.engine.step()
    return jobs


def test_each_stage_gets_an_equal_share_of_the_streams():
    rig = Rig(64, 12, stages=3)
    jobs = streaming(rig, 12)
    assert rig.runner.most_in_flight == 3 and rig.runner.batches[-6:] == [[1] * 4] * 6
    rig.drain()
    assert all(bits(job.result) == bits(rig.solo(job.request)) for job in jobs)


def test_a_crowd_of_new_prompts_holds_up_no_stream():
    rig = Rig(128, 16, stages=2, step_tokens=16)
    (stream,) = streaming(rig, 1)
    for seed in range(15):
        rig.submit(ask(prompt_of(40, seed), 2, seed))
    before = len(stream.sequence.history)
    for _ in range(12):
        rig.engine.step()
    assert len(stream.sequence.history) - before >= 5


def test_requests_wait_while_the_workers_are_away_and_slots_can_be_erased():
    rig, erased = Rig(stages=2), []
    jobs = streaming(rig, 3)
    rig.runner.lose(Presence.AWAY)
    rig.engine.scheduler.enqueue(SlotTask(3, erased.append))
    assert not rig.engine.step() and erased and not any(job.result for job in jobs)
    rig.runner.presence = Presence.FRESH
    rig.drain()
    assert all(bits(job.result) == bits(rig.solo(job.request)) for job in jobs)
    assert rig.engine.stats.failed_steps == 1


def test_after_too_long_every_request_is_told_why():
    rig = Rig(stages=2)
    jobs = streaming(rig, 6)
    rig.runner.lose(Presence.OVERDUE)
    rig.runner.outage = "it does not fit"
    rig.drain()
    assert [repr(job.result) for job in jobs] == [repr(UnavailableError("it does not fit"))] * 6


def test_kv_from_an_unlike_machine_is_never_mixed_with_stored_kv(tmp_path):
    rig, folder, prompt = Rig(stages=2), SlotFolder(tmp_path, fingerprint_of()), prompt_of(40, 1)
    rig.run(Request(Prompt(prompt), 0))
    rig.save(folder, "like", prompt)
    rig.runner.keeps_numerics = False
    rig.save(folder, "unlike", prompt)
    for name, keeps_numerics, loaded in (("like", True, 40), ("like", False, 0), ("unlike", True, 0)):
        fresh, saved = Rig(stages=2), folder.load(name, 256, VOCABULARY_SIZE)
        fresh.runner.keeps_numerics = keeps_numerics
        assert fresh.run(Request(Prompt(saved.tokens), 0), saved.kv).held_tokens == 40
        assert fresh.engine.stats.loaded_tokens == loaded


@pytest.mark.parametrize("model", ["windowed", "recurrent"])
def test_a_worker_lost_in_a_restore_costs_no_window_page_and_no_state(tmp_path, model):
    rig, folder, prompt = Rig(model=model), SlotFolder(tmp_path, fingerprint_of(model=model)), prompt_of(40, 1)
    rig.run(Request(Prompt(prompt), 0))
    rig.save(folder, "saved", prompt)
    rig, saved = Rig(model=model, stages=2), folder.load("saved", 256, VOCABULARY_SIZE)
    job = rig.submit(Request(Prompt(saved.tokens), 0), saved.kv)
    rig.engine.step()
    rig.runner.lose()
    rig.finish_one_read()
    rig.audit()
    rig.drain()
    assert job.result.held_tokens == 40
