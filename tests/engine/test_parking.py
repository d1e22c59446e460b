"""The prompt cache goes from one engine to the next through the RAM tier."""

from dataclasses import replace

import pytest

from llmsrv.engine.parking import park, take_over
from llmsrv.kv.store.disk_tier import DiskTier
from llmsrv.kv.store.ram_tier import ParkedCache, RamTier
from llmsrv.kv.tenants import Tenant, salt_digest
from tests.engine.rig import GRAPHS, Rig, ask, bits, fingerprint_of, prompt_of

ANN, BEN = Tenant("ann", "apart"), Tenant("ben", "apart")


def loaded(parked, model="plain", disk=None):
    rig = Rig(128, 2, model=model, disk=disk and DiskTier(disk, 1 << 26, fingerprint_of()))
    take_over(rig.engine, parked)
    return rig


def swapped(rig, disk=None):
    park(rig.engine)
    rig.engine.close()
    return loaded(rig.engine.transfers.parked, rig.model, disk)


def cached(rig, seed, tenant=ANN, **more):
    return rig.run(ask(prompt_of(300, seed), 2, **more), tenant=tenant).cached_tokens


@pytest.mark.parametrize("model", GRAPHS)
def test_each_turn_after_a_swap_computes_only_its_new_tokens(model):
    parked, prompt = ParkedCache(RamTier()), prompt_of(300, 1)
    rig = loaded(parked, model)
    result = rig.run(ask(prompt, 5))
    for turn in range(2):
        rig, held = swapped(rig), result.held_tokens
        prompt = prompt + result.tokens + prompt_of(20, turn)
        result = rig.run(ask(prompt, 5))
        assert result.cached_tokens == held and bits(result) == bits(Rig(128, model=model).run(ask(prompt, 5)))
        rig.audit()
    assert len(parked.conversations) == 1


def test_tenants_and_salts_stay_apart():
    rig = loaded(ParkedCache(RamTier()))
    cached(rig, 1)
    rig = swapped(rig)
    assert [cached(rig, 1, BEN), cached(rig, 1, salt=salt_digest("x")), cached(rig, 1)] == [0, 0, 299]


@pytest.mark.parametrize("on_disk", [False, True])
def test_erasing_reaches_what_a_slot_held_and_used_before_the_swap(tmp_path, on_disk):
    disk = tmp_path if on_disk else None
    rig = loaded(ParkedCache(RamTier(0) if on_disk else RamTier()), disk=disk)
    for seed, tenant, slot in ((1, ANN, 0), (2, ANN, 0), (3, ANN, 1), (1, BEN, 0)):
        cached(rig, seed, tenant, slot=slot)
    rig = swapped(rig, disk)
    assert rig.engine.erase(rig.engine.slots.of("ann")[0]) == 301
    rig, kept = swapped(rig, disk), 256 if on_disk else 299
    assert [cached(rig, 1), cached(rig, 2), cached(rig, 3), cached(rig, 1, BEN)] == [0, 0, kept, kept]


def test_models_share_the_capacity_and_the_least_recently_used_goes():
    size = 301 * fingerprint_of().cell_bytes
    tier = RamTier(2 * size)
    first, second = loaded(ParkedCache(tier)), loaded(ParkedCache(tier))
    for rig, seed in ((first, 1), (first, 2), (second, 3)):
        cached(rig, seed)
    first, second = swapped(first), swapped(second)
    assert tier.size == 2 * size and [cached(first, 1), cached(first, 2), cached(second, 3)] == [0, 299, 299]
    tier.resize(0)
    assert tier.size == 0


def test_what_other_weights_or_kernels_computed_is_dropped():
    parked, mark = ParkedCache(RamTier()), fingerprint_of()
    parked.keep_only_for(mark)
    cached(rig := loaded(parked), 1)
    park(rig.engine)
    parked.keep_only_for(mark)
    assert parked.size > 0
    parked.keep_only_for(replace(mark, numerics=b"n" * 16))
    assert parked.size == 0 and cached(loaded(parked), 1) == 0
