"""What a release has stored must open in every later one. Never write these files again; add new ones."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from llmsrv.graph import CacheKind
from llmsrv.graph.fingerprint import Fingerprint
from llmsrv.kv.store.disk_tier import DiskTier
from llmsrv.kv.store.slot_folder import SlotFolder
from llmsrv.kv.stored_kv import SideRecord
from llmsrv.kv.tenants import Root, salt_digest
from tests.server.running import serve, tokens
from tests.tiny import write_gguf

GOLDEN = Path(__file__).parent / "golden"
MARK = Fingerprint(b"m" * 16, b"n" * 16, 2)
TOKENS = list(range(1000, 1260))
KV = (np.arange(520) % 251).astype(np.uint8).reshape(260, 2)
MARK_2 = Fingerprint(b"m" * 16, b"n" * 16, 2, window_bytes=3, state_bytes=5)
EXTRAS = [
    SideRecord(CacheKind.WINDOW, 240, np.arange(48, dtype=np.uint8).reshape(16, 3)),
    SideRecord(CacheKind.STATE, 256, np.arange(50, 55, dtype=np.uint8).reshape(1, 5)),
]
MARK_4 = replace(MARK_2, sight=b"s" * 16)
PIXELS = np.arange(72, dtype=np.uint8).reshape(4, 6, 3)


def listed(records):
    return [(kind, position, data.tolist()) for kind, position, data in records]


def test_every_byte_of_a_version_1_slot_file():
    saved = SlotFolder(GOLDEN, MARK).load("plain-v1.slot", 512, 2000)
    assert saved.tokens == TOKENS
    assert (np.concatenate([saved.kv.block(0), saved.kv.block(1)]) == KV).all()


def test_a_version_1_slot_file_still_belongs_to_its_model(tmp_path):
    with serve(write_gguf(tmp_path / "tiny.gguf"), "--slot-save-path", GOLDEN) as server:
        assert server.slot(0, "restore", "tiny-v1.slot").json()["n_restored"] == 8
        resumed = server.complete([*tokens(8, 0), 5], 4)
        assert resumed["timings"]["cache_n"] == 8
        assert resumed["tokens"] == server.complete([*tokens(8, 0), 5], 4, cache_prompt=False)["tokens"]


def test_a_version_1_disk_cache(tmp_path):
    found = DiskTier(shutil.copytree(GOLDEN / "cache-v1", tmp_path / "cache"), 1 << 20, MARK).find(TOKENS)
    assert found.length == 256 and (found.block(0) == KV[:256]).all()


def test_every_byte_of_a_version_2_slot_file():
    saved = SlotFolder(GOLDEN, MARK_2).load("extras-v2.slot", 512, 2000)
    assert saved.tokens == TOKENS
    assert (np.concatenate([saved.kv.block(0), saved.kv.block(1)]) == KV).all()
    assert listed(saved.kv.records(260)) == listed(EXTRAS)


def test_a_version_2_disk_cache(tmp_path):
    found = DiskTier(shutil.copytree(GOLDEN / "cache-v2", tmp_path / "cache"), 1 << 20, MARK_2, 16).find(TOKENS)
    assert found.length == 256 and (found.block(0) == KV[:256]).all()
    assert listed(found.records(256)) == listed(EXTRAS)


def test_every_byte_of_a_version_3_slot_file():
    saved = SlotFolder(GOLDEN, MARK_2).load("salted-v3.slot", 512, 2000)
    assert (saved.tokens, saved.salt) == (TOKENS, salt_digest("pepper"))
    assert (np.concatenate([saved.kv.block(0), saved.kv.block(1)]) == KV).all()
    assert listed(saved.kv.records(260)) == listed(EXTRAS)


def test_every_byte_of_a_version_4_slot_file():
    saved = SlotFolder(GOLDEN, MARK_4).load("images-v4.slot", 512, 2000)
    assert (saved.tokens, saved.salt, saved.kv.length) == (TOKENS, b"", 260)
    assert (np.concatenate([saved.kv.block(0), saved.kv.block(1)]) == KV).all()
    assert listed(saved.kv.records(260)) == listed(EXTRAS)
    assert [(each.start, each.stop, each.tile.rows, each.tile.columns) for each in saved.media] == [(7, 14, 2, 3)]
    assert np.array_equal(saved.media[0].tile.pixels().result(), PIXELS)


def test_a_tenants_disk_cache(tmp_path):
    tier = DiskTier(shutil.copytree(GOLDEN / "cache-tenant", tmp_path / "cache"), 1 << 20, MARK)
    found = tier.find(TOKENS, Root("ann", salt_digest("pepper")))
    assert found.length == 256 and (found.block(0) == KV[:256]).all()
    assert not any(tier.find(TOKENS, root).length for root in (Root(), Root("ann"), Root("", salt_digest("pepper"))))
