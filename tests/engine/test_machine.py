"""Any order of events on a tiny pool: no page leaks, and every request gets the bits of its solo run."""

import math
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import precondition, rule, run_state_machine_as_test

from llmsrv.engine.prompt import Prompt
from llmsrv.engine.queue import SlotTask
from llmsrv.engine.reasoning import ReasoningRules
from llmsrv.engine.request import Request
from llmsrv.kv.index import common_length
from llmsrv.kv.store.file_format import BLOCK_TOKENS
from llmsrv.kv.tenants import Root
from tests.engine.checked_machine import SLOTS, TENANTS, CheckedMachine, seen
from tests.engine.heads import HEADS
from tests.engine.pictures import at_hand, picture
from tests.engine.rig import MODELS, VOCABULARY_SIZE, Letters, ask, prompt_of

SEEDS = 3  # so few that solo runs recur
CLOSER = 7
slots = st.integers(0, SLOTS - 1)
names = st.sampled_from("ab")
heats = st.sampled_from([0, 1.5])
tenants = st.sampled_from(TENANTS)
scales = st.sampled_from([(), (1,), (0.5,), (0, 1), (1, -0.5, 2)])  # of the adapters


class Reasoner:
    """A parser to which a reply is reasoning up to the text of CLOSER."""

    is_reasoning, stop_word = True, None

    def feed(self, text):
        self.is_reasoning &= Letters.pieces[CLOSER].decode() not in text

    def finish(self):
        pass


class Machine(CheckedMachine):
    """Has the events that any engine may meet."""

    def enough(self, count, prompt, past_the_shift=6):
        """Cuts a reply where little new can happen: just past its first shift, or past a block's or a page's end."""
        room = self.context_length - len(prompt)
        if count > room:
            return min(count, room + past_the_shift)
        return count if len(prompt) < BLOCK_TOKENS <= len(prompt) + count else min(count, 20)

    @rule(
        stem=st.integers(0, 1),
        share=st.sampled_from([0.05, 0.3, 0.55, 0.9, 0.95]),
        tail=st.lists(st.integers(1, 3), max_size=3),
        count=st.sampled_from([0, 1, 7, 20, 70]),
        slot=st.none() | slots,
        keep=st.sampled_from([0, 5, 16, 33, -1, 10**9]),
        discard=st.sampled_from([0, 1, 16, 21, 10**9]),
        reuse=st.booleans(),
        heat=heats,
    )
    def submit(self, stem, share, tail, count, slot, keep, discard, reuse, heat):
        prompt = (prompt_of(int(share * self.context_length), stem) + tail)[: self.context_length - 1]
        count = self.enough(count, prompt, 6 if discard == 1 else count)
        request = ask(
            prompt, count, len(self.jobs) % SEEDS, heat, slot=slot, keep=keep, discard=discard, reuse_cache=reuse
        )
        if tail:
            request = replace(request, reasoning=ReasoningRules(Reasoner, 3 * tail[0], tuple(tail), (CLOSER,)))
        self.jobs.append(self.rig.submit(request))

    @rule(
        shared=st.sampled_from([0, 16, 35]),
        keep=st.sampled_from([0, 20]),
        steps=st.sampled_from([0, 25, 60]),
        heat=heats,
    )
    def outgrow_the_pool(self, shared, keep, steps, heat):
        for own in range(3):
            prompt = prompt_of(shared, 0) + prompt_of(4, 2 + own)
            self.jobs.append(self.rig.submit(ask(prompt, min(self.context_length, 130), own, heat, keep=keep)))
        self.step(steps)

    @rule(
        tenant=tenants,
        salt=st.sampled_from([b"", b"s" * 16]),
        priority=st.integers(-1, 1),
        choices=st.sampled_from([1, 3, 5]),
        share=st.sampled_from([0.05, 0.55, 0.9]),
        count=st.sampled_from([1, 30]),
    )
    def submit_a_batch(self, tenant, salt, priority, choices, share, count):
        prompt = prompt_of(int(share * self.context_length), 0)
        first = ask(prompt, self.enough(count, prompt), len(self.jobs) % SEEDS, salt=salt, priority=priority)
        self.jobs += self.rig.submit_batch([replace(first, choice=choice) for choice in range(choices)], tenant)

    @rule(
        start=st.sampled_from([0, 5, 16]),
        share=st.sampled_from([0.55, 0.9]),
        count=st.sampled_from([1, 40]),
        keep=st.sampled_from([0, 20]),
        steps=st.sampled_from([0, 1, 30]),
    )
    def submit_equal_tokens_with_other_keys(self, start, share, count, keep, steps):
        prompt = prompt_of(int(share * self.context_length), 0)
        count = self.enough(count, prompt)
        for media in ((picture(1, start, 10),), (picture(2, start, 10),), ()):
            self.jobs.append(self.rig.submit(ask(prompt, count, len(self.jobs) % SEEDS, keep=keep, media=media)))
            self.step(steps)
        seen["media"] += 1

    @rule(
        mixes=st.lists(scales, min_size=2, max_size=4),
        share=st.sampled_from([0.05, 0.55, 0.9]),
        count=st.sampled_from([1, 40]),
        steps=st.sampled_from([0, 1, 30]),
    )
    def submit_equal_tokens_with_other_adapters(self, mixes, share, count, steps):
        prompt = prompt_of(int(share * self.context_length), 0)
        count = self.enough(count, prompt)
        for mix in mixes:
            self.jobs.append(self.rig.submit(ask(prompt, count, len(self.jobs) % SEEDS, scales=mix)))
            self.step(steps)
        seen["adapters"] += len(set(mixes)) > 1

    @rule(
        seeds=st.lists(st.integers(1, 3), min_size=1, max_size=3),
        start=st.sampled_from([0, 3]),
        apart=st.sampled_from([0, 2]),
        tail=st.sampled_from([0, 1, 6]),
        is_one_image=st.booleans(),
        count=st.sampled_from([1, 40, 70]),
        keep=st.sampled_from([0, 7, 20]),
        discard=st.sampled_from([0, 1]),
        slot=st.none() | slots,
        tenant=tenants,
    )
    def ask_about_images(self, seeds, start, apart, tail, is_one_image, count, keep, discard, slot, tenant):
        media = []
        for seed in seeds:
            at = media[-1].stop + apart if media else start
            media.append(picture(seed, at, 5 * seed, continues_image=is_one_image and bool(media)))
        media = tuple(each for each in media if each.stop + tail < self.context_length)
        prompt = prompt_of(media[-1].stop + tail, 0)
        count = self.enough(count, prompt, 6 if discard == 1 else count)
        request = ask(prompt, count, len(self.jobs) % SEEDS, media=media, keep=keep, discard=discard, slot=slot)
        self.jobs.append(self.rig.submit(request, tenant=tenant))

    @precondition(lambda self: self.jobs)
    @rule(which=st.integers(0, 7), steps=st.sampled_from([1, 9]))
    def fall_behind(self, which, steps):
        ticket = self.jobs[which % len(self.jobs)].sequence.ticket
        for ticket.paused in (True, False):
            self.rig.engine.scheduler.reconsider()
            self.step(steps)

    @rule(slot=slots, count=st.sampled_from([3, 40]))
    def continue_a_conversation(self, slot, count):
        held = self.rig.prompt_in(slot)
        prompt = [*held.tokens, 5, 6][: self.context_length - 1]
        self.jobs.append(self.rig.submit(replace(ask([], count), prompt=Prompt(prompt, held.root, held.media))))

    @rule(count=st.sampled_from([1, 2, 9, 40]))
    def step(self, count):
        for _ in range(count):
            self.rig.engine.step()
            self.rig.audit()

    @precondition(lambda self: self.rig and self.rig.reads)
    @rule()
    def finish_a_read(self):
        self.rig.finish_one_read()

    @rule()
    def come_to_rest(self):
        self.rig.drain()

    @rule(which=st.integers(0, 7))
    def cancel(self, which):
        unfinished = [job for job in self.jobs if job.result is None]
        if unfinished:
            self.rig.engine.cancel((job := unfinished[which % len(unfinished)]).sequence)
            self.jobs.remove(job)
            seen["cancelled"] += 1

    @rule()
    def fail_a_step(self):
        self.failures += 1
        self.rig.runner.fails = lambda batch: True
        self.rig.engine.step()
        self.rig.runner.fails = lambda batch: False

    @rule()
    def defragment(self):
        self.rig.engine.defragmenter.is_active = True

    @rule(slot=slots, tenant=tenants)
    def erase(self, slot, tenant):
        engine = self.rig.engine

        def run(found):
            tokens, root = found.contents.keys, found.contents.root
            assert engine.erase(found) == len(tokens)
            kept = [held.keys for each in engine.slots.of(found.space) for held in each.held() if held.root == root]
            most = max((common_length(tokens, each) for each in kept), default=0)
            left = engine.cache.index.match(tokens, len(tokens), root)
            if left.length > most:  # a page of another slot's earlier conversation may begin alike
                users = left.pages[-1].slots
                assert left.length // 16 == most // 16 and users and not users & 1 << found.number
            seen["erased"] += bool(tokens)

        engine.scheduler.enqueue(SlotTask(slot, run, tenant.space))

    @rule(slot=slots, name=names)
    def save(self, slot, name):
        held = self.saved[name] = self.rig.prompt_in(slot)
        self.rig.save(self.folder, name, held.tokens, held.root, held.media)

    @rule(slot=slots, name=names)
    def restore(self, slot, name):
        if self.saved.get(name):
            saved = self.folder.load(name, self.context_length, VOCABULARY_SIZE)
            prompt = Prompt(saved.tokens, Root(adapters=saved.adapters), tuple(map(at_hand, saved.media)))
            assert (prompt.keys, prompt.root) == (self.saved[name].keys, self.saved[name].root)
            seen["restored tiles"] += len(saved.media)
            self.rig.engine.scheduler.enqueue(SlotTask(slot, self.rig.engine.erase))
            self.jobs.append(self.rig.submit(Request(prompt, 0, slot=slot), saved.kv))
            more = [*saved.tokens, 7][: self.context_length - 1]
            self.jobs.append(self.rig.submit(replace(ask([], 4, slot=slot), prompt=replace(prompt, tokens=more))))

    @rule(slot=slots, name=names, about_an_image=st.booleans(), mix=scales)
    def talk_save_and_restore(self, slot, name, about_an_image, mix):
        """Chance seldom finds this order."""
        self.continue_a_conversation(slot, 3)
        if about_an_image:
            self.jobs.append(
                self.rig.submit(ask(prompt_of(30, 1), 3, slot=slot, media=(picture(2, 9, 10),), scales=mix))
            )
        self.come_to_rest()
        self.save(slot, name)
        self.restore(slot, name)


class MachineWithWindowsAndStates(Machine):
    models = tuple(name for name in MODELS if name not in Machine.models)


class MachineWithStepsInFlight(Machine):
    models = tuple(MODELS)
    stages = (2, 3)

    @rule()
    def lose_a_worker(self):
        self.failures += 1
        self.rig.runner.lose()


class MachineThatRunsAhead(Machine):
    models = tuple(MODELS)
    host_shares = (1, 1, 0.2)
    drafts = ("lookup", "mtp", "lookup", None, "assistant", "model")
    more_events = ("steps_ahead", "discarded_steps")

    @rule(every=st.sampled_from([0, 2, 7]))
    def draw_wrongly(self, every):
        self.rig.runner.errs_every = every

    @rule()
    def fail_a_step_as_it_is_collected(self):
        self.failures += 1
        self.rig.runner.fails_late = True


def accepted_from(head, kind):
    """Takes a machine of this kind through a fixed schedule with no other drafter, and counts the accepted tokens.

    A search may draw no head at all, or only with steps that have no room for drafts.
    """
    machine = kind()
    tuning = {"stages": kind.stages[0], "host_share": kind.host_shares[0], "looks_up": False}
    machine.build(kind.models[0], head, (12, 96), **tuning)
    budget = machine.rig.engine.budget
    budget.host_seconds, budget.observe = math.inf, lambda seconds: None  # or a slow sampler would get no drafts
    try:
        machine.outgrow_the_pool(shared=16, keep=20, steps=25, heat=1.5)
        machine.fail_a_step()
    finally:
        machine.teardown()
    return machine.rig.engine.stats.accepted_tokens


@pytest.mark.parametrize(
    ("examples", "machine"),
    [
        (12, Machine),
        *(
            pytest.param(50, machine, marks=pytest.mark.slow)
            for machine in (Machine, MachineWithWindowsAndStates, MachineWithStepsInFlight)
        ),
        pytest.param(30, MachineThatRunsAhead, marks=pytest.mark.slow),
    ],
)
def test_any_schedule_equals_the_solo_run(examples, machine, caplog):
    assert all(accepted_from(head, machine) for head in HEADS), "no draft of an MTP layer or an assistant was accepted"
    seen.clear()
    seeded = settings(
        max_examples=examples,
        stateful_step_count=50,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine, settings=seeded)
    print(dict(seen))
    assert "a step of the drafter failed" not in caplog.text  # which no reply would show
    assert len(seen) == 14 + len(machine.more_events) and min(seen.values()) > 0, "some kind of event never happened"
