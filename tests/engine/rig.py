"""The real engine and CPU backend on a tiny model, driven by hand with no threads."""

from collections import ChainMap, Counter
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import takewhile

from llmsrv.backend import RunnerOptions
from llmsrv.backend.testing.adapters import ADAPTERS, with_adapters
from llmsrv.engine.draft.lookup import LookupDrafter
from llmsrv.engine.draft.model import DraftModel
from llmsrv.engine.prompt import Prompt
from llmsrv.engine.request import Finished, Request
from llmsrv.engine.settings import EngineSettings
from llmsrv.engine.step_loop import Engine
from llmsrv.engine.ticket import Ticket
from llmsrv.graph import KvFormat
from llmsrv.graph.fingerprint import fingerprint
from llmsrv.kv.adapters import Applied
from llmsrv.kv.block_table import pages_for
from llmsrv.kv.cache import OtherPools
from llmsrv.kv.slots import Contents, packed
from llmsrv.kv.tenants import ANYONE, PLAIN_ROOT, Root
from llmsrv.sampling.settings import Sampling
from llmsrv_cpu import CpuBackend
from tests.engine.heads import HEADS, head_drafter
from tests.engine.pictures import IMAGE_GRAPHS, MOST_TOKENS, compiled_tower
from tests.engine.pretend_runners import FlakyRunner, PretendCluster, PretendDevice
from tests.synthetic import hybrid, transformer

VOCABULARY_SIZE = 100
GRAPH = transformer(kind="Q8_0", vocabulary=VOCABULARY_SIZE)
GRAPHS = {
    "plain": GRAPH,
    "windowed": hybrid("window full", kind="Q8_0"),
    "only windows": hybrid("window borrower", kind="Q8_0"),
    "recurrent": hybrid("recurrent full experts", kind="Q8_0"),
    "both": hybrid("recurrent window", kind="Q8_0"),
}
MODELS = ChainMap(GRAPHS, IMAGE_GRAPHS)
ADAPTER_DIGESTS = [bytes([number]) * 16 for number in range(ADAPTERS)]


class Letters:
    pieces = tuple(bytes([33 + token % 90]) for token in range(VOCABULARY_SIZE))
    control_ids = end_ids = frozenset({0})


@dataclass
class Job:
    request: Request
    sequence: object = None
    events: list = field(default_factory=list)

    @property
    def result(self):
        return self.events[-1] if self.events and isinstance(self.events[-1], Finished | Exception) else None


def ask(prompt, count, seed=0, heat=1.5, salt=b"", media=(), scales=(), **more):
    sampling = Sampling(temperature=heat, seed=seed)
    adapters = tuple(Applied(ADAPTER_DIGESTS[at], at, scale) for at, scale in enumerate(scales) if scale)
    return Request(
        Prompt(list(prompt), Root("", salt, adapters), media), count, sampling, ignore_eos=True, logprobs=2, **more
    )


def prompt_of(length, seed):
    return [1 + (seed * 31 + at * at * 7 + at) % (VOCABULARY_SIZE - 1) for at in range(length)]


def under(tenant, request):
    return replace(request, prompt=replace(request.prompt, root=request.prompt.root._replace(tenant=tenant.space)))


def bits(finished):
    assert isinstance(finished, Finished), finished
    return finished.tokens, finished.logprobs, finished.text, finished.reason, finished.dropped_tokens


@cache
def _adapted(model):
    return with_adapters(MODELS[model])


@cache
def fingerprint_of(kv_type="f16", model="plain"):
    return fingerprint(
        MODELS[model], KvFormat(kv_type, kv_type), CpuBackend().compile(GRAPH, RunnerOptions(1)).numerics
    )


class Recycling:
    """Hands out the same runner again, to engines that run one after another and never close it."""

    def __init__(self):
        self._runners = {}

    def compile(self, graph, options):
        if (key := (id(graph), options)) not in self._runners:
            self._runners[key] = graph, CpuBackend().compile(graph, options)
        return self._runners[key][1]


_FOR_SOLO_RUNS = Recycling()


class Rig:
    def __init__(
        self,
        pages=16,
        slots=4,
        context_length=None,
        disk=None,
        kv_type="f16",
        draft=None,
        draft_pages=0,
        model="plain",
        tight=False,
        stages=1,
        drafters=(),
        looks_up=True,
        sees=False,
        embedding_tokens=1000,
        adapts=False,
        host_share=None,
        backend=None,
        common_tokens=0,
        **settings,
    ):
        """`draft` is "lookup" for draft tokens from the sequence, or "model" for the model as its own draft model too.

        It may also be one of HEADS, whose tokens are rare from `common_tokens` on.
        If `tight`, the pools for windows and states are as small as they can be. With a `host_share` of each
        step's time, the runner draws tokens, and at 1 the engine runs ahead whenever it can.
        """
        graph = MODELS[model]

        def compiled(graph, pages, step_tokens, kv_format):
            step_tokens = max(step_tokens, MOST_TOKENS) if graph.needs_whole_images else step_tokens
            least = min(pages, pages_for(graph.window + step_tokens) + 2)
            sizes = (least if tight else pages) * bool(graph.window), (3 if tight else 24) * bool(graph.recurrent)
            runner = (backend or CpuBackend()).compile(graph, RunnerOptions(pages, kv_format, 1, None, *sizes))
            return FlakyRunner(runner), OtherPools(graph.window, *sizes, step_tokens)

        self.kv_type, self.model, self.reads = kv_type, model, []
        self.runner, others = compiled(
            _adapted(model) if adapts else graph, pages, settings.get("step_tokens", 512), KvFormat(kv_type, kv_type)
        )
        self.runner = PretendCluster(self.runner.runner, stages) if stages > 1 else self.runner
        if host_share is None:
            self.runner.draws_tokens = False
        elif not backend:
            self.runner = PretendDevice(self.runner.runner, VOCABULARY_SIZE)
        settings |= {
            "most_draft_tokens": 16 if draft or drafters else 0,
            "other_pools": others,
            "can_shift": graph.can_shift,
            "has_rope_axes": graph.has_rope_axes,
            "whole_tiles": graph.needs_whole_images,
            "saves_slots": True,
        }
        self.settings = EngineSettings(pages, context_length or pages * 16, slots, **settings)
        self.draft_model, draft_pages = None, draft_pages or pages
        if draft == "model":
            self.draft_runner, others = compiled(graph, draft_pages, 512, KvFormat())
            self.draft_model = DraftModel(self.draft_runner, draft_pages, draft_pages * 16, VOCABULARY_SIZE, others)
        elif draft in HEADS:
            how = draft_pages, KvFormat(kv_type, kv_type), FlakyRunner, common_tokens
            self.draft_model, self.draft_runner = head_drafter(graph, draft, *how, backend)
        drafters = drafters or filter(None, (LookupDrafter() if looks_up else None, self.draft_model))
        self.tower = compiled_tower(FlakyRunner, embedding_tokens, backend) if sees else None
        self.tower_runner = self.tower and self.tower.runner
        self.engine = Engine(
            self.runner,
            Letters,
            self.settings,
            disk,
            deliver=_deliver,
            background=self.reads.append,
            drafters=drafters,
            tower=self.tower,
        )
        self.engine.budget.pacer.tower_seconds = lambda beside_streams: 0  # the smallest steps, whatever the clock
        if overlap := self.engine.overlap:
            overlap.host_seconds, overlap.device_seconds = host_share, 1 - host_share
            overlap.observe = lambda *seconds: None
        # By the real clock, the same test would guess differently each time.
        observe = self.engine.speculator.observe
        self.engine.speculator.observe = lambda streams, draft_tokens, _: observe(streams, draft_tokens, 1e6)

    @property
    def slots(self):
        return self.engine.slots.of()

    def held(self, number, tenant=ANYONE):
        return self.prompt_in(number, tenant).tokens

    def prompt_in(self, number, tenant=ANYONE):
        contents = self.engine.slots.of(tenant.space)[number].contents
        return Prompt(list(contents.tokens()), Root(adapters=contents.root.adapters), contents.media)

    def submit_batch(self, requests, tenant=ANYONE):
        ticket = Ticket.of(requests, tenant)
        return [self.submit(request, ticket=ticket) for request in requests]

    def submit(self, request, stored=None, tenant=ANYONE, ticket=None):
        ticket = ticket or Ticket.of([request], tenant)
        job = Job(request := under(ticket.tenant, request))
        self.engine.check(request)
        job.sequence = self.engine.prepare(request, job.events.append, ticket)
        job.sequence.stored = stored
        self.engine.scheduler.enqueue(job.sequence)
        return job

    def finish_one_read(self):
        self.reads.pop(0)()()

    def drain(self):
        for _ in range(40_000):
            if self.reads:
                self.finish_one_read()
            elif not self.engine.step() and not self.reads:
                return self.audit()
        raise AssertionError("the engine does not come to rest")

    def run(self, request, stored=None, tenant=ANYONE):
        job = self.submit(request, stored, tenant)
        self.drain()
        return job.result

    def save(self, folder, name, tokens, root=PLAIN_ROOT, media=()):
        transfers, contents = (
            self.engine.transfers,
            Contents(root, packed(Prompt(tokens, root, media).keys), media=media),
        )
        length, parts = transfers.plan_export(contents)
        blocks = (transfers.export_block(contents, length, index) for index in range(-(-length // 256)))
        records = (transfers.export_record(contents, length, part) for part in parts)
        blocks = takewhile(lambda block: block is not None, blocks)
        return folder.save(name, tokens, blocks, filter(None, records), media=media, adapters=root.adapters)

    def solo(self, request):
        """What a fresh engine with room to spare gives for this request alone."""
        context_length, shifts = self.settings.context_length, self.settings.context_shift
        fresh = Rig(
            context_length // 16 + 8,
            1,
            context_length,
            kv_type=self.kv_type,
            model=self.model,
            context_shift=shifts,
            defrag_threshold=-1,
            sees=bool(request.prompt.media),
            adapts=bool(request.prompt.root.adapters),
            backend=_FOR_SOLO_RUNS,
        )
        fresh.engine.budget.pacer.tower_seconds = lambda beside_streams: 1e6
        return fresh.run(replace(request, slot=None))

    def audit(self):
        """Every page is free, idle and findable, or counted once for each running sequence that has it."""
        cache, scheduler = self.engine.cache, self.engine.scheduler
        tables = [sequence.block_table for sequence in scheduler.running]
        users = Counter(page for table in tables for page in table.pages)
        taken = [page for page in cache.pool.pages if page]
        assert len(taken) == cache.pool.taken <= len(cache.pool.pages) <= cache.pool.size
        assert users.keys() <= set(taken)
        assert all(cache.pool.pages[page.number] is page and page.users == users[page] for page in taken)
        idle = [page for page in taken if not page.users]
        assert len(idle) == cache.idle_pages and all(page in cache.index for page in idle)
        for table in tables:
            assert table.page_numbers == [page.number for page in table.pages]
            assert [page in cache.index for page in table.pages] == [
                at < table.indexed for at in range(len(table.pages))
            ]
        if cache.windows:
            _audit_attached(
                cache, cache.windows, [window_page for table in tables for window_page in table.window.values()]
            )
            for table in tables:
                assert all(
                    table.window_page_numbers[at] == window_page.number for at, window_page in table.window.items()
                )
                assert min(table.window, default=table.held) >= cache.windows.first_seen(table.held)
        if cache.states:
            _audit_attached(cache, cache.states, [each for table in tables for each in _states_of(table)])
        assert self.engine.slots.idle == self.settings.slots - len(scheduler.running) - len(scheduler.waiting)


def _states_of(table):
    return filter(None, (table.state, *table.copies.values()))


def _audit_attached(cache, pool, in_use):
    taken, users = [item for item in pool.pool.pages if item], Counter(in_use)
    attached = {item for page in cache.pool.pages if page for item in pool.on(page).values()}
    assert all(item.users == users[item] for item in taken) and pool.evict_last <= attached
    assert set(taken) == attached | users.keys() and pool.available == pool.pool.size - len(users)


def _deliver(deliveries):
    for listener, event in deliveries:
        listener(event)
