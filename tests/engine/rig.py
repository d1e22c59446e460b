"""The real engine and CPU backend on a tiny model, driven by hand with no threads."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache

from llmsrv.engine.core import Engine, EngineSettings
from llmsrv.engine.draft_model import DraftModel
from llmsrv.engine.request import Finished, Request, Sampling
from llmsrv.graph import KvFormat, RunnerOptions
from llmsrv.graph.fingerprint import fingerprint
from llmsrv_cpu import CpuBackend
from tests.synthetic import transformer

VOCABULARY_SIZE = 100
GRAPH = transformer(kind="Q8_0", vocabulary=VOCABULARY_SIZE)


class Letters:
    pieces = tuple(bytes([33 + token % 90]) for token in range(VOCABULARY_SIZE))
    control_ids = end_ids = frozenset({0})


class FlakyRunner:
    """When told to, it wrecks the whole pool in the middle of a step."""

    def __init__(self, runner):
        self.runner = runner
        self.fails = lambda batch: False
        self.batches = []

    def __getattr__(self, name):
        return getattr(self.runner, name)

    def start(self, batch):
        self.batches.append([span.length for span in batch.spans])
        step = self.runner.start(batch)
        if self.fails(batch):
            self.runner.release_pages(0)
            raise RuntimeError("device lost")
        return step


@dataclass
class Job:
    request: Request
    sequence: object = None
    events: list = field(default_factory=list)

    @property
    def result(self):
        return self.events[-1] if self.events and isinstance(self.events[-1], Finished | Exception) else None


def ask(prompt, count, seed=0, heat=1.5, **more):
    sampling = Sampling(temperature=heat, seed=seed)
    return Request(list(prompt), count, sampling, ignore_eos=True, logprobs=2, **more)


def prompt_of(length, seed):
    return [1 + (seed * 31 + at * at * 7 + at) % (VOCABULARY_SIZE - 1) for at in range(length)]


def bits(finished):
    assert isinstance(finished, Finished), finished
    return finished.tokens, finished.logprobs, finished.text, finished.reason, finished.dropped_tokens


@cache
def fingerprint_of(kv_type="f16"):
    return fingerprint(GRAPH, KvFormat(kv_type, kv_type), CpuBackend().compile(GRAPH, RunnerOptions(1)).numerics)


class Rig:
    def __init__(self, pages=16, slots=4, window=None, disk=None, kv_type="f16", draft=None, draft_pages=0, **settings):
        """`draft` is "lookup" for guesses from the sequence, or "twin" for the model as its own draft model too."""
        self.settings = EngineSettings(pages, window or pages * 16, slots, most_guesses=16 if draft else 0, **settings)
        self.kv_type = kv_type
        self.runner = FlakyRunner(CpuBackend().compile(GRAPH, RunnerOptions(pages, KvFormat(kv_type, kv_type), 1)))
        self.reads = []
        model, draft_pages = None, draft_pages or pages
        if draft == "twin":
            self.draft_runner = FlakyRunner(CpuBackend().compile(GRAPH, RunnerOptions(draft_pages, threads=1)))
            model = DraftModel(self.draft_runner, draft_pages, draft_pages * 16, VOCABULARY_SIZE)
        self.engine = Engine(
            self.runner, Letters, self.settings, disk, deliver=_deliver, background=self.reads.append, draft_model=model
        )
        # By the real clock, the same test would guess differently each time.
        observe = self.engine.speculator.observe
        self.engine.speculator.observe = lambda streams, guesses, _: observe(streams, guesses, 1e6)

    def submit(self, request, stored=None):
        job = Job(request)
        job.sequence = self.engine.prepare(request, job.events.append)
        job.sequence.stored = stored
        self.engine.scheduler.enqueue(job.sequence)
        return job

    def finish_one_read(self):
        self.reads.pop(0)()()

    def drain(self):
        for _ in range(20_000):
            if self.reads:
                self.finish_one_read()
            elif not self.engine.step() and not self.reads:
                return self.audit()
        raise AssertionError("the engine does not come to rest")

    def run(self, request, stored=None):
        job = self.submit(request, stored)
        self.drain()
        return job.result

    def solo(self, request):
        """What a fresh engine with room to spare gives for this request alone."""
        window, shifts = self.settings.window, self.settings.context_shift
        fresh = Rig(window // 16 + 8, 1, window, kv_type=self.kv_type, context_shift=shifts, defrag_threshold=-1)
        return fresh.run(replace(request, slot=None))

    def audit(self):
        """Every page is free, idle and findable, or counted once for each running sequence that has it."""
        cache, scheduler = self.engine.cache, self.engine.scheduler
        leases = [sequence.lease for sequence in scheduler.running]
        users = Counter(page for lease in leases for page in lease.pages)
        taken = [page for page in cache.pool.pages if page]
        assert len(taken) == cache.pool.taken <= len(cache.pool.pages) <= cache.pool.size
        assert users.keys() <= set(taken)
        assert all(cache.pool.pages[page.number] is page and page.users == users[page] for page in taken)
        idle = [page for page in taken if not page.users]
        assert len(idle) == cache.idle_pages and all(page in cache.index for page in idle)
        for lease in leases:
            assert lease.table == [page.number for page in lease.pages]
            assert [page in cache.index for page in lease.pages] == [
                at < lease.indexed for at in range(len(lease.pages))
            ]
        assert self.engine.slots.idle == self.settings.slots - len(scheduler.running) - len(scheduler.seated)


def _deliver(deliveries):
    for listener, event in deliveries:
        listener(event)
