"""Nothing that one tenant or salt computed is found by another, and erasing forgets."""

import pytest

from llmsrv.kv.store.disk_tier import DiskTier
from llmsrv.kv.tenants import ANYONE, PLAIN_ROOT, Root, Tenant, salt_digest
from llmsrv.system.errors import ServerError
from tests.engine.rig import GRAPHS, Rig, ask, bits, fingerprint_of, prompt_of

ANN, BEN = Tenant("ann", "apart"), Tenant("ben", "apart")
SALT = salt_digest("a user")
ROOTS = [(ANN, b""), (BEN, b""), (ANN, SALT), (BEN, SALT), (ANYONE, b""), (ANYONE, SALT)]


def with_disk(path, model="plain", **more):
    return Rig(
        128,
        2,
        disk=DiskTier(path, 1 << 26, fingerprint_of(model=model), GRAPHS[model].window),
        model=model,
        **more,
    )


def cached(rig, seed, tenant=ANN, **more):
    result = rig.run(ask(prompt_of(300, seed), 2, **more), tenant=tenant)
    rig.engine.disk.flushed().result()
    return result.cached_tokens


def traces(rig, seed, root=Root("ann")):  # noqa: B008
    prompt = prompt_of(300, seed)
    return rig.engine.cache.index.match(prompt, 300, root).length, rig.engine.disk.find(prompt, root).length


def erase(rig, number, tenant=ANN):
    rig.engine.erase(rig.engine.slots.of(tenant.space)[number])
    rig.engine.disk.forgotten(tenant.space).result()
    rig.audit()


@pytest.mark.parametrize("model", ["plain", "both"])
def test_each_root_has_its_own_cache_in_memory_and_on_disk(tmp_path, model):
    rig = with_disk(tmp_path, model)
    assert [cached(rig, 1, tenant, salt=salt) for tenant, salt in ROOTS[:-1]] == [0] * 5
    assert all(cached(rig, 1, tenant, salt=salt) > 256 for tenant, salt in ROOTS[2:-1])
    later = with_disk(tmp_path, model)
    assert [cached(later, 1, tenant, salt=salt) for tenant, salt in ROOTS] == [256] * 5 + [0]


def test_a_prefix_that_another_tenant_is_computing_is_neither_awaited_nor_shared():
    rig, request = Rig(64, step_tokens=32, draft="model"), ask(prompt_of(200, 1), 9, heat=0)
    jobs = [rig.submit(request, tenant=tenant) for tenant in (ANN, BEN)]
    for _ in range(3):
        rig.engine.step()
    assert all(job.sequence.computed for job in jobs)
    rig.drain()
    assert [job.result.cached_tokens for job in jobs] == [0, 0] and bits(jobs[0].result) == bits(jobs[1].result)
    assert rig.draft_model.cache.index.match(request.prompt.tokens, 200, PLAIN_ROOT).length == 0


def test_the_choice_of_slot_tells_nothing_of_another_salts_prompt():
    rig = Rig()
    assert [rig.run(ask(prompt_of(20, 1), 1, salt=salt)).slot for salt in (SALT, b"", SALT)] == [0, 1, 0]


def test_two_tenants_use_one_slot_number_at_once_and_each_keeps_its_own():
    rig = Rig()
    jobs = [rig.submit(ask(prompt_of(9, seed), 5, slot=0), tenant=each) for seed, each in enumerate((ANN, BEN))]
    rig.engine.step()
    assert all(job.sequence.made for job in jobs)
    rig.drain()
    assert rig.engine.erase(rig.engine.slots.of("ben")[0]) == 13
    assert rig.held(0, ANN)[:9] == prompt_of(9, 0) and not rig.held(0, BEN)


@pytest.mark.parametrize("model", ["plain", "both"])
def test_erase_forgets_what_the_slot_held_before_and_nothing_of_other_slots_or_tenants(tmp_path, model):
    rig = with_disk(tmp_path, model)
    for seed, slot in ((1, 0), (2, 0), (3, 1), (4, 1)):
        cached(rig, seed, slot=slot)
    cached(rig, 5, slot=0, salt=SALT), cached(rig, 1, BEN, slot=0)
    erase(rig, 0)
    assert [traces(rig, seed) for seed in (1, 2, 3, 4)] == [(0, 0), (0, 0), (300, 256), (300, 256)]
    assert (traces(rig, 5, Root("ann", SALT)), traces(rig, 1, Root("ben"))) == ((0, 0), (300, 256))
    erase(rig, 1), erase(rig, 0, BEN)
    assert rig.engine.cache.pool.taken == 0 and not list(tmp_path.iterdir())


def test_what_one_slot_kept_from_an_erase_goes_with_that_slot(tmp_path):
    rig = with_disk(tmp_path)
    cached(rig, 1, slot=0), cached(rig, 1, slot=1, reuse_cache=False)
    erase(rig, 0)
    assert traces(rig, 1) == (300, 256)
    cached(rig, 2, slot=1)
    erase(rig, 1)
    assert traces(rig, 1) == (0, 0)


def test_erasing_every_slot_reaches_what_a_tenant_left_on_disk_before_a_restart(tmp_path):
    rig = with_disk(tmp_path)
    cached(rig, 1), cached(rig, 2, salt=SALT), cached(rig, 3, BEN)
    later = with_disk(tmp_path)
    erase(later, 0)
    assert len(list(tmp_path.iterdir())) == 3
    erase(later, 1)
    assert len(list(tmp_path.iterdir())) == 1 and traces(later, 3, Root("ben")) == (0, 256)


def test_erase_fails_for_as_long_as_an_entry_cannot_be_deleted(tmp_path):
    rig = with_disk(tmp_path)
    cached(rig, 1, slot=0)
    (entry,) = tmp_path.iterdir()
    entry.unlink(), entry.mkdir()  # which not even root can unlink
    for _ in range(2):
        with pytest.raises(ServerError, match=r"could not be deleted .* --cache-disk-path"):
            erase(rig, 0)
    erase(rig, 0, BEN)
    entry.rmdir(), entry.touch()
    erase(rig, 0)
    assert not entry.exists()


def test_erasing_every_slot_reaches_what_was_stored_before_there_were_tenants(tmp_path):
    def restarted():
        return Rig(40, disk=DiskTier(tmp_path, 1 << 26, fingerprint_of()))

    (alone := restarted()).run(ask(prompt_of(300, 1), 1))
    alone.engine.disk.flushed().result()
    assert list(tmp_path.iterdir())
    engine = restarted().engine
    for slot in engine.slots.of(BEN.space):
        engine.erase(slot)
    engine.disk.forgotten(BEN.space).result()
    assert not list(tmp_path.iterdir())
