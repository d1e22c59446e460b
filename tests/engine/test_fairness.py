"""Slots, pages and steps are shared out by tenant and by request, and no bit changes for it."""

from dataclasses import replace

import pytest

from llmsrv.engine.prompt import Prompt
from llmsrv.engine.queue import SlotTask
from llmsrv.engine.request import Request
from llmsrv.kv.tenants import Tenant
from tests.engine.rig import Rig, ask, bits, prompt_of

ANN, BEN = Tenant("ann", "apart"), Tenant("ben", "apart")


def batch(rig, size, seed=0, tenant=ANN, count=60, length=5, **more):
    return rig.submit_batch([ask(prompt_of(length, seed + at), count, at, **more) for at in range(size)], tenant)


def steps(rig, count):
    for _ in range(count):
        rig.engine.step()
        rig.audit()


def holding(jobs):
    return sum(job.sequence.slot is not None for job in jobs)


def assert_exact(rig, jobs):
    rig.drain()
    assert [bits(job.result) for job in jobs] == [bits(rig.solo(job.request)) for job in jobs]


def test_requests_get_equal_shares_of_the_slots():
    rig = Rig(64, 6)
    first = batch(rig, 6)
    steps(rig, 3)
    second, third = batch(rig, 6, 10), batch(rig, 6, 20)
    steps(rig, 1)
    assert [holding(jobs) for jobs in (first, second, third)] == [2, 2, 2]
    assert_exact(rig, first + second + third)


def test_tenants_get_equal_shares_however_many_requests_each_sends():
    rig = Rig(64, 6)
    many = [job for seed in range(9) for job in batch(rig, 1, seed)]
    steps(rig, 3)
    one = batch(rig, 5, 20, BEN)
    steps(rig, 1)
    assert (holding(many), holding(one)) == (3, 3)
    assert_exact(rig, many + one)


def test_equal_requests_wait_their_turn_but_a_short_one_goes_ahead_and_costs_no_one_their_place():
    rig = Rig(64, 2)
    flood = [job for seed in range(5) for job in batch(rig, 1, seed)]
    steps(rig, 5)
    assert [holding([job]) for job in flood] == [1, 1, 0, 0, 0]
    (short,) = batch(rig, 1, 9, count=1)
    steps(rig, 2)
    assert short.result and [holding([job]) for job in flood] == [1, 1, 0, 0, 0]
    assert_exact(rig, [*flood, short])


def test_short_requests_cannot_keep_a_long_one_from_the_only_slot():
    rig = Rig(64, 1)
    jobs = [job for count in (2, 40, 2, 2) for job in batch(rig, 1, count, count=count)]
    rig.drain()
    assert (starts := [job.sequence.started_at for job in jobs]) == sorted(starts)


def test_with_one_slot_tenants_take_turns():
    rig = Rig(64, 1)
    jobs = [job for tenant in (ANN, ANN, ANN, BEN, BEN) for job in batch(rig, 1, tenant=tenant, count=20)]
    rig.drain()
    assert sorted(range(5), key=lambda at: jobs[at].sequence.started_at) == [0, 3, 1, 4, 2]


def test_priority_orders_one_tenants_requests_and_no_others():
    rig = Rig(64, 4)
    usual, theirs = batch(rig, 2), batch(rig, 2, 5, BEN)
    steps(rig, 3)
    late, urgent = batch(rig, 2, 10, priority=1), batch(rig, 4, 15, priority=-(2**63))
    steps(rig, 1)
    assert [holding(jobs) for jobs in (urgent, usual, late, theirs)] == [2, 0, 0, 2]
    assert_exact(rig, usual + theirs + late + urgent)


def test_a_batch_that_fills_the_pool_gives_up_pages_too():
    rig = Rig(24, 8, context_length=256)
    hog = batch(rig, 4, length=70, count=100)
    steps(rig, 8)
    (chat,) = batch(rig, 1, 9, BEN, count=20, length=90)
    steps(rig, 30)
    assert chat.result and not any(job.result for job in hog)
    assert_exact(rig, [*hog, chat])


def test_a_request_whose_client_is_behind_waits_and_gives_up_its_slot():
    rig = Rig(64, 1)
    (stalled,) = batch(rig, 1, stream=True)
    steps(rig, 5)
    stalled.sequence.ticket.paused, made = True, stalled.sequence.made
    other = batch(rig, 1, 5)
    rig.drain()
    assert other[0].result and stalled.sequence.made == made
    stalled.sequence.ticket.paused = False
    rig.engine.scheduler.reconsider()
    rig.drain()
    assert stalled.result.tokens == rig.solo(stalled.request).tokens


def test_costly_streams_take_turns_and_a_cheap_one_is_in_every_step():
    rig = Rig(64, 17)
    costly, (cheap,) = batch(rig, 16), batch(rig, 1, 20)
    steps(rig, 2)
    rig.engine.budget.observe = lambda seconds: None
    made = [job.sequence.made for job in (*costly, cheap)]
    for _ in range(8):
        for job in costly:
            job.sequence.token_seconds = rig.engine.budget.host_seconds / 4
        cheap.sequence.token_seconds = rig.engine.budget.host_seconds / 50
        steps(rig, 1)
    assert [job.sequence.made - before for job, before in zip((*costly, cheap), made, strict=True)] == [2] * 16 + [8]


def test_a_tenants_long_prompt_does_not_hold_up_anothers():
    rig = Rig(128, 4, step_tokens=16)
    first, second = batch(rig, 1, length=300, count=1), batch(rig, 1, 1, BEN, length=400, count=1)
    steps(rig, 20)
    assert first[0].sequence.computed > second[0].sequence.computed >= 72


def test_slow_samplers_are_built_off_the_engine_thread_one_choice_at_a_time():
    rig, request = Rig(64), ask(prompt_of(600, 1), 3)
    request = replace(request, sampling=replace(request.sampling, dry_multiplier=1))
    jobs = rig.submit_batch([replace(request, choice=choice) for choice in range(3)])
    steps(rig, 3)
    assert len(rig.reads) == 1 and not any(job.sequence.begun for job in jobs)
    assert_exact(rig, jobs)


@pytest.mark.parametrize("pin", [ask(prompt_of(20, 1), 2, slot=0), Request(Prompt(prompt_of(20, 1)), 0, slot=0)])
def test_a_slot_that_was_named_is_taken_last_even_by_a_prompt_that_continues_it(pin):
    rig = Rig(64, 3)
    rig.run(pin)
    assert [rig.run(ask(prompt_of(20, 1) + prompt_of(4, seed), 2)).slot for seed in range(5)] == [1, 2, 1, 2, 1]
    crowd = [rig.submit(ask(prompt_of(9, seed), 2)) for seed in range(3)]
    rig.drain()
    assert crowd[-1].result.slot == 0


def test_work_on_a_slot_sees_what_the_request_before_it_left():
    rig, seen = Rig(64, 1), []
    first = rig.submit(ask(prompt_of(9, 1), 5, slot=0))
    rig.submit(ask(prompt_of(9, 2), 5))
    rig.engine.scheduler.enqueue(SlotTask(0, lambda slot: seen.append(slot.contents.id)))
    rig.drain()
    assert seen == [first.result.conversation]
