import errno
import os
import random
import signal
import struct
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from llmsrv.graph.fingerprint import Fingerprint
from llmsrv.kv.store.slot_folder import SlotFolder
from llmsrv.kv.tenants import Tenant
from llmsrv.system.errors import RequestError, ServerError
from tests.engine.rig import fingerprint_of

MARK = Fingerprint(b"m" * 16, b"n" * 16, 2)


def content(seed, tokens=260, cell_bytes=2):
    rng = np.random.default_rng(seed)
    data = rng.integers(0, 256, (tokens, cell_bytes), np.uint8)
    return rng.integers(0, 1000, tokens).tolist(), [data[at : at + 256] for at in range(0, tokens, 256)]


def read(folder, name="a"):
    saved = folder.load(name, 10_000, 1000)
    return saved.tokens, [saved.kv.block(index).tobytes() for index in range(-(-saved.kv.length // 256))]


def as_read(tokens, blocks):
    return tokens, [block.tobytes() for block in blocks]


@pytest.fixture
def folder(tmp_path):
    folder = SlotFolder(tmp_path, MARK)
    folder.save("a", *content(0))
    return folder


@pytest.mark.parametrize("tokens", [0, 1, 256, 600])
def test_round_trip(folder, tmp_path, tokens):
    assert folder.save("a", *content(1, tokens)) == (tmp_path / "a").stat().st_size
    assert read(folder) == as_read(*content(1, tokens))
    assert (tmp_path / "a").stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
def test_every_cut_and_every_flipped_bit_is_refused(folder, tmp_path):
    whole = (tmp_path / "a").read_bytes()
    cuts = (whole[:size] for size in range(len(whole)))
    flips = (
        whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :] for at in range(len(whole)) for bit in range(8)
    )
    with (tmp_path / "bad").open("wb", buffering=0) as file:
        for damaged in (*cuts, *flips, whole + b"\0"):
            os.pwrite(file.fileno(), damaged, 0)
            with pytest.raises(RequestError):
                folder.load("bad", 10_000, 1000)


def test_each_cause_has_its_own_message(folder, tmp_path):
    whole = (tmp_path / "a").read_bytes()

    def flipped(at):
        return whole[:at] + bytes([whole[at] ^ 2]) + whole[at + 1 :]

    for data, message in [
        (b"", "is empty"),
        (b"GGUF" + whole, "not a slot file"),
        (whole[:-1], "cut short"),
        (whole + b"xy", "2 stray bytes"),
        (whole[:8] + b"\5" + whole[9:], "format version 5"),
        (flipped(30), "header checksum"),
        (flipped(200), "token checksum"),
        (flipped(len(whole) - 10), "KV checksum"),
    ]:
        (tmp_path / "bad").write_bytes(data)
        with pytest.raises(RequestError, match=f"'bad' .*{message}"):
            read(folder, "bad")
    other = SlotFolder(tmp_path, replace(MARK, model=b"x" * 16))
    for load, message in [
        (lambda: read(folder, "missing"), "no saved slot"),
        (lambda: read(other), "other weights"),
        (lambda: folder.load("a", 260, 1000), "raise -c"),
        (lambda: folder.load("a", 261, 10), "tokens that this model lacks"),
    ]:
        with pytest.raises(RequestError, match=message):
            load()


def test_other_numerics_give_the_tokens_alone(folder, tmp_path):
    saved = SlotFolder(tmp_path, replace(MARK, numerics=b"x" * 16)).load("a", 1000, 1000)
    assert (saved.tokens, saved.kv) == (content(0)[0], None)


@pytest.mark.parametrize(
    ("words", "tokens"),
    [((2, 3, 7, 8, 9), [7, 8, 9]), ((3, 7, -1, 1, 3, 7, 8, 9, 0), [7, 8, 9]), ((2, 0), []), ((3, 4, -1, 1, 0, 0), [])],
)
def test_llama_servers_files_give_their_tokens(folder, tmp_path, words, tokens):
    (tmp_path / "theirs").write_bytes(b"qsgg" + struct.pack(f"<{len(words) + 2}i", *words, 1, 0))
    saved = folder.load("theirs", 100, 100)
    assert (saved.tokens, saved.kv) == (tokens, None)


@pytest.mark.parametrize(
    "name", ["", ".", "..", "../a", "/a", "b/a", "b\\a", "a\0", "a\n", "é" * 128, ".llmsrv-unfinished-x"]
)
def test_names_that_are_not_plain_are_refused(folder, name):
    for act in (lambda: folder.save(name, [], []), lambda: read(folder, name), lambda: folder.delete(name)):
        with pytest.raises(RequestError, match="plain name"):
            act()


def test_other_things_in_the_folder_are_left_alone(folder, tmp_path):
    (tmp_path / "notes").write_text("keep me")
    (tmp_path / "link").symlink_to(tmp_path / "a")
    (tmp_path / "inner").mkdir()
    os.mkfifo(tmp_path / "pipe")
    for name in ("notes", "link", "inner", "pipe"):
        for act in (lambda name: folder.save(name, [], []), lambda name: read(folder, name), folder.delete):
            with pytest.raises(RequestError):
                act(name)
    assert [(each.name, each.tokens) for each in folder.listing()] == [("a", 260)]
    assert (tmp_path / "notes").read_text() == "keep me"


def test_a_failing_sync_keeps_the_old_file(folder, tmp_path, monkeypatch):
    def no_room(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", no_room)
    with pytest.raises(ServerError, match="No space left"):
        folder.save("a", *content(1))
    assert read(folder) == as_read(*content(0)) and len(list(tmp_path.iterdir())) == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.slow
def test_a_save_killed_at_any_moment_leaves_one_whole_file(tmp_path):
    mark, rng = replace(MARK, cell_bytes=2000), random.Random(0)
    versions = [content(seed, 600 + 100 * seed, 2000) for seed in range(2)]
    expected = [as_read(*version) for version in versions]
    folder = SlotFolder(tmp_path, mark)
    started = time.monotonic()
    folder.save("a", *versions[0])
    span, interrupted = 0.005 + 3 * min(time.monotonic() - started, 0.02), 0
    for _ in range(100):
        ready, tell = os.pipe()
        if (child := os.fork()) == 0:
            try:
                os.write(tell, b"!")
                for version in versions[::-1] * 1000:
                    folder.save("a", *version)
            finally:
                os._exit(1)
        os.read(ready, 1)
        time.sleep(rng.uniform(0, span))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        os.close(ready), os.close(tell)
        interrupted += len(list(tmp_path.iterdir())) > 1
        assert read(SlotFolder(tmp_path, mark)) in expected
        assert list(tmp_path.iterdir()) == [Path(tmp_path / "a")]
    assert interrupted > 0


def test_a_named_tenants_files_stay_its_own_until_tenants_are_joined(tmp_path):
    folder = SlotFolder(tmp_path, fingerprint_of())
    folder.save("old", [1], [])
    folder.save("new", [2], [], tenant=Tenant("ann", "first"))

    def names(*tenant):
        return [each.name for each in folder.listing(Tenant(*tenant)) if not each.read_only]

    assert names("ann", "first") == names("ben", "shared") == ["new", "old"]
    assert (names("ann", "apart"), names("ben", "apart")) == (["new"], [])
    assert folder.load("new", 16, 100, Tenant("ben", "shared")).tokens == [2]
