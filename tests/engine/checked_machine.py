"""A state machine on a rig, with what must hold after each event and at the end. test_machine.py has the events."""

import shutil
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant

from llmsrv.engine.request import Finished
from llmsrv.engine.snapshot import take_page_map
from llmsrv.kv.store import file_format
from llmsrv.kv.store.disk_tier import DiskTier
from llmsrv.kv.store.slot_folder import SlotFolder
from llmsrv.kv.tenants import ANYONE, Tenant
from llmsrv.system.errors import ServerError
from tests.engine.rig import ADAPTER_DIGESTS, MODELS, Rig, bits, fingerprint_of

SLOTS = 4
TENANTS = ANYONE, Tenant("ann", "apart")
seen = Counter()
solo_runs = {}


class CheckedMachine(RuleBasedStateMachine):
    rig, jobs = None, ()
    models = ("plain", "axes", "both ways")
    stages = (1,)
    host_shares = (None,)
    drafts = ("model", "mtp", "assistant", "lookup", None)
    more_events = ()

    @initialize(
        size=st.sampled_from([(4, 64), (6, 64), (7, 50), (12, 96), (20, 320), (24, 288)]),
        step_tokens=st.sampled_from([2, 13, 64, 512]),
        threshold=st.sampled_from([-1, 0, 0.3]),
        kv_type=st.sampled_from(["f16", "q8_0", "q4_0", "q5_1"]),
        disk=st.booleans(),
        tight=st.booleans(),
        data=st.data(),
    )
    def start(self, size, step_tokens, threshold, kv_type, disk, tight, data):
        model, draft = (data.draw(st.sampled_from(each)) for each in (self.models, self.drafts))
        stages, host_share = (data.draw(st.sampled_from(each)) for each in (self.stages, self.host_shares))
        tuning = {"step_tokens": step_tokens, "defrag_threshold": threshold, "stages": stages, "host_share": host_share}
        self.build(model, draft, size, kv_type, disk, tight, **tuning)

    def build(self, model, draft, size, kv_type="f16", disk=False, tight=False, **tuning):
        self.path = Path(tempfile.mkdtemp())
        mark = fingerprint_of(kv_type, model)
        capacity = 2 * file_format.file_bytes(256, 256, mark.cell_bytes + mark.window_bytes) + 3 * mark.state_bytes
        self.disk = DiskTier(self.path / "tier", capacity, mark, MODELS[model].window) if disk else None
        pages, self.context_length = size
        tuning |= {"context_shift": True, "sees": True, "adapts": True, "embedding_tokens": 25 if tight else 1000}
        self.rig = Rig(pages, SLOTS, self.context_length, self.disk, kv_type, draft, model=model, tight=tight, **tuning)
        self.rig.engine.budget.pacer.allowance = lambda streams: 24  # by the clock, it would not replay
        self.folder = SlotFolder(self.path, mark, ADAPTER_DIGESTS)
        self.jobs, self.saved, self.failures = [], {}, 0

    @invariant()
    def no_page_is_lost(self):
        if self.rig:
            self.rig.audit()

    @invariant()
    def the_page_map_names_each_pages_users(self):
        if self.rig:
            running = [each for each in self.rig.engine.scheduler.running if not each.root.tenant]
            for run in take_page_map(self.rig.engine, ANYONE).runs:
                users = [each.slot.number for each in running if run.first in each.block_table.page_numbers]
                assert run.state == "idle" or list(run.slots) == sorted(users)

    def teardown(self):
        if self.rig:
            try:
                self.check_the_end()
            finally:
                self.folder.close()
                if self.disk:
                    self.disk.flushed().result()
                shutil.rmtree(self.path)

    def check_the_end(self):
        self.rig.drain()
        engine = self.rig.engine
        assert engine.cache.available == engine.settings.pages and engine.slots.idle == SLOTS
        if model := self.rig.draft_model:
            assert model.cache.available == engine.settings.pages
            assert all(each.available == each.pool.size for each in model.cache.side_pools)
        for job in self.jobs:
            if isinstance(job.result, ServerError) and self.failures >= 4:
                continue
            assert isinstance(job.result, Finished)
            assert bits(job.result) == self.solo_bits(job.request)
            assert 0 <= job.result.cached_tokens <= len(job.request.prompt)
            seen["finished"] += 1
        for name in (
            "preemptions",
            "shifts",
            "pages_moved",
            "failed_steps",
            "loaded_tokens",
            "cached_tokens",
            "accepted_tokens",
            "encoded_tiles",
            *self.more_events,
        ):
            seen[name] += getattr(engine.stats, name)
        self.check_that_erasing_every_slot_forgets_everything()

    def solo_bits(self, request):
        """Runs a request alone, unless one that differs only in what must not matter has run so before."""
        root, rig = request.prompt.root._replace(tenant="", salt=b""), self.rig
        sampling = request.sampling if request.sampling.temperature else None
        plain = replace(request, prompt=None, sampling=sampling, slot=None, priority=0, reuse_cache=True)
        joins = tuple(each.continues_image for each in request.prompt.media)
        key = rig.model, rig.kv_type, self.context_length, tuple(request.prompt.keys), joins, root, repr(plain)
        if key not in solo_runs:
            solo_runs[key] = bits(rig.solo(request))
        return solo_runs[key]

    def check_that_erasing_every_slot_forgets_everything(self):
        engine = self.rig.engine
        for slot in [slot for tenant in TENANTS[::-1] for slot in engine.slots.of(tenant.space)]:
            engine.erase(slot)
        self.rig.audit()
        assert engine.cache.pool.taken == 0 and not (self.disk and self.disk.size)
        assert not engine.encoder.cache.size and not engine.encoder.encodings
        assert not (self.rig.draft_model and self.rig.draft_model.cache.pool.taken)
