import pytest

from llmsrv.kv.store import file_format
from llmsrv.kv.store.disk_tier import DiskTier
from llmsrv.system.errors import StartupError
from tests.engine.rig import Rig, ask, bits, fingerprint_of, prompt_of

ENTRY = file_format.file_bytes(256, 256, fingerprint_of().cell_bytes)


def restarted(path, entries=100, kv_type="f16"):
    return Rig(pages=40, disk=DiskTier(path, entries * ENTRY, fingerprint_of(kv_type)), kv_type=kv_type)


def run(rig, seed, length=600, **more):
    result = rig.run(ask(prompt_of(length, seed), 4, **more))
    rig.engine.disk.flushed().result()
    return result


def test_prompts_come_back_after_eviction_and_after_a_restart(tmp_path):
    rig = restarted(tmp_path / "new")
    cold, _ = run(rig, 1), run(rig, 2, 630)
    for warm in (run(rig, 1), run(restarted(tmp_path / "new"), 1)):
        assert warm.cached_tokens == 512 and bits(warm) == bits(cold)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o700, 0o600}


def test_nothing_is_read_without_cache_prompt_or_with_other_numerics(tmp_path):
    run(restarted(tmp_path), 1)
    assert run(restarted(tmp_path), 1, reuse_cache=False).cached_tokens == 0
    assert run(restarted(tmp_path, kv_type="q8_0"), 1).cached_tokens == 0


@pytest.mark.parametrize("damage", ["flip", "cut", "delete", "swap"])
def test_a_damaged_entry_is_a_miss_and_is_written_again(tmp_path, damage):
    cold = run(restarted(tmp_path), 1)
    one, other = tmp_path.iterdir()
    first, second = (one, other) if other.stem.endswith(one.stem[:32]) else (other, one)
    rig, data = restarted(tmp_path), second.read_bytes()
    second.unlink()
    if damage != "delete":
        flipped = data[:5000] + bytes([data[5000] ^ 1]) + data[5001:]
        second.write_bytes({"flip": flipped, "cut": data[:-1], "swap": first.read_bytes()}[damage])
    warm = run(rig, 1)
    assert warm.cached_tokens == 256 and bits(warm) == bits(cold)
    assert second.read_bytes() == data


def test_the_cap_evicts_the_least_recently_used_and_spares_other_files(tmp_path):
    (tmp_path / "notes.kv").write_text("not ours")
    rig = restarted(tmp_path, entries=5)
    for seed in (1, 2, 1, 3):
        run(rig, seed)
    assert len(list(tmp_path.iterdir())) == 6 and rig.engine.disk.size == 5 * ENTRY
    found = restarted(tmp_path, entries=5).engine.disk.find
    assert [found(prompt_of(600, seed)).length for seed in (1, 2, 3)] == [512, 256, 512]
    restarted(tmp_path, entries=1).engine.disk.flushed().result()
    assert len(list(tmp_path.iterdir())) == 2


def test_erase_deletes_what_no_other_slot_holds(tmp_path):
    rig = restarted(tmp_path)
    run(rig, 1, slot=0), run(rig, 1, 300, slot=1)
    for slot, left in ((0, 1), (1, 0)):
        rig.engine.erase(rig.slots[slot])
        rig.engine.disk.flushed().result()
        assert len(list(tmp_path.iterdir())) == left


def test_a_folder_that_vanishes_costs_only_the_cache(tmp_path, caplog):
    rig = restarted(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    assert bits(run(rig, 1)) == bits(rig.solo(ask(prompt_of(600, 1), 4)))
    assert caplog.text.count("cannot write to the disk cache") == 1


def test_an_unusable_folder_or_cap_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match="--cache-disk-path"):
        restarted(tmp_path / "file")
    with pytest.raises(StartupError, match="--cache-disk-size"):
        restarted(tmp_path, entries=0)
