"""Slots, the pool and the disk tier, over HTTP."""

import os
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.server.running import COMMAND, bits, serve, together, tokens, wait_for


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("slots")


@pytest.fixture(scope="module")
def server(tiny_model, folder):
    flags = "-c", 1024, "-np", 3, "--queue-limit", 1, "--context-shift", "--metrics", "--slot-save-path", folder
    with serve(tiny_model, *flags) as running:
        yield running


@pytest.fixture(autouse=True)
def empty_slots(server):
    for number in range(3):
        server.slot(number, "erase").raise_for_status()


def held(server):
    return [slot["n_tokens"] for slot in server.get("/slots").json()]


def test_a_saved_slot_survives_an_erase_and_a_restart(server, tiny_model, folder):
    prompt = tokens(600, 1)
    first = server.complete(prompt, 5, id_slot=0)
    saved = server.slot(0, "save", "chat.bin").json()
    assert (saved["n_saved"], saved["n_written"]) == (604, (folder / "chat.bin").stat().st_size)
    assert server.slot(0, "erase").json()["n_erased"] == 604
    assert server.get("/kv").json()["pages"]["idle"] == 0
    for flags, computed in ((), 0), (("-ctk", "q8_0", "-ctv", "q4_0"), 604):
        with serve(tiny_model, "-np", 2, "--slot-save-path", folder, *flags) as later:
            restored = later.slot(1, "restore", "chat.bin").json()
            assert (restored["n_restored"], restored["n_computed"]) == (604, computed)
            again = later.complete(prompt, 5)
            assert again["timings"]["cache_n"] == 599 and (computed or bits(again) == bits(first))


def test_a_refused_restore_leaves_the_slot_alone(server, folder):
    server.complete(tokens(300, 2), 1, id_slot=0)
    server.slot(0, "save", "whole")
    whole = (folder / "whole").read_bytes()
    expected = server.complete(tokens(50, 3), 4, id_slot=0)
    for at in range(0, len(whole), len(whole) // 20):
        for damaged in whole[:at], whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]:
            (folder / "bad").write_bytes(damaged)
            assert server.slot(0, "restore", "bad").status_code == 400
    for name in ("missing", "../whole", "", None):
        assert server.slot(0, "restore", name).status_code == 400
    assert server.slot(3, "erase").status_code == server.slot(-1, "erase").status_code == 400
    assert held(server) == [53, 0, 0]
    again = server.complete(tokens(50, 3), 4, id_slot=0)
    assert again["timings"]["cache_n"] == 49 and bits(again) == bits(expected)


def test_restoring_an_empty_slot_erases(server):
    assert server.slot(1, "save", "empty").json()["n_saved"] == 0
    server.complete(tokens(40, 4), 1, id_slot=0)
    assert server.slot(0, "restore", "empty").json()["n_restored"] == 0
    assert server.complete(tokens(40, 4), 1)["timings"]["cache_n"] == 0


def test_an_erase_that_waits_spares_a_conversation_other_than_the_one_it_names(server):
    named = server.complete(tokens(40, 4), 1, id_slot=0)["id_conversation"]
    with ThreadPoolExecutor() as pool, server.endless_stream(id_slot=0):
        refused = pool.submit(server.refusal, "/slots/0?action=erase", 409, id_conversation=named)
        wait_for(server.queued)
    assert "nothing was erased" in refused.result() and held(server)[0]
    now = server.get("/slots").json()[0]["id_conversation"]
    assert server.call("/slots/0?action=erase", id_conversation=now)["n_erased"]
    assert server.post("/slots/0?action=erase").json()["n_erased"] == 0


def test_a_hang_up_withdraws_an_erase_that_waits(server):
    with server.endless_stream(id_slot=0):
        with socket.create_connection((server.base_url.host, server.base_url.port)) as client:
            client.sendall(b"POST /slots/0?action=erase HTTP/1.1\r\nHost: localhost\r\nContent-Length: 0\r\n\r\n")
            wait_for(server.queued)
        wait_for(lambda: not server.queued())
    assert server.slot(0, "erase").json()["n_erased"]


def test_files_are_listed_and_deleted(server):
    server.complete(tokens(9, 5), 1, id_slot=0)
    server.slot(0, "save", "<b> 茶.bin")

    def listed():
        return {each["filename"]: each["n_tokens"] for each in server.get("/slots/files").json()["files"]}

    assert listed()["<b> 茶.bin"] == 9
    assert server.delete("/slots/files/<b> 茶.bin").status_code == 200 and "<b> 茶.bin" not in listed()
    assert server.delete("/slots/files/..%2Fx").status_code == 400


def test_a_pool_too_small_for_all_changes_nothing(server):
    def ask(seed):
        return bits(server.complete(tokens(200, seed), 500, cache_prompt=False))

    before = server.metric("llmsrv:preemptions_total")
    assert together(ask, range(3)) == [ask(seed) for seed in range(3)]
    assert server.metric("llmsrv:preemptions_total") > before


def test_a_shift_says_what_it_dropped(server):
    result = server.complete(tokens(1020, 6), 10, n_keep=10, n_discard=100)
    assert (result["tokens_predicted"], result["tokens_dropped"], result["truncated"]) == (10, 100, True)
    assert server.complete(tokens(1020, 6), 10, n_keep=10**9, n_discard=10**9)["tokens_predicted"] == 10


def test_a_full_queue_is_a_quick_503_and_a_hang_up_frees_the_slot(tiny_model):
    with (
        serve(tiny_model, "-np", 1, "--queue-limit", 1, "--context-shift", "--metrics") as one,
        ThreadPoolExecutor() as pool,
    ):
        with one.endless_stream():
            waiting = pool.submit(one.complete, "two", 1)
            wait_for(lambda: one.metric("llamacpp:requests_deferred") == 1)
            refused = one.post("/completion", json={"prompt": "one"})
            assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
            assert one.get("/slots", params={"fail_on_no_slot": 1}).status_code == 503
        assert waiting.result()["tokens_predicted"] == 1
        with pytest.raises(httpx.ReadTimeout):
            one.post("/completion", json={"prompt": "one", "ignore_eos": True}, timeout=0.3)
        wait_for(lambda: one.busy() == 0)


def test_defragmenting_on_request_moves_pages_and_no_bit(tiny_model, tmp_path):
    with serve(tiny_model, "-c", 1024, "-dt", -1, "--slot-save-path", tmp_path) as lazy:
        results = [lazy.complete(tokens(200, seed), 3, id_slot=seed) for seed in range(2)]
        lazy.slot(0, "erase")
        assert lazy.get("/kv").json()["fragmentation"] == 0.5
        assert lazy.call("/kv/defrag")["n_moved"] == 13 and lazy.get("/kv").json()["fragmentation"] == 0
        again = lazy.complete(tokens(200, 1), 3)
        assert again["timings"]["cache_n"] == 199 and bits(again) == bits(results[1])


def test_the_disk_tier_outlives_the_server(tiny_model, tmp_path):
    results = []
    for _ in range(2):
        with serve(tiny_model, "--cache-disk-path", tmp_path / "cache") as each:
            results.append(each.complete(tokens(600, 7), 3))
            each.complete(tokens(600, 8), 3, cache_prompt=False, n=2)
    assert len(list((tmp_path / "cache").iterdir())) == 2
    assert [result["timings"]["cache_n"] for result in results] == [0, 512]
    assert bits(results[0]) == bits(results[1])


def test_a_full_disk_keeps_the_old_file(tiny_model, tmp_path):
    mount = f'mount -t tmpfs -o size=256k none {tmp_path} && exec "$@"'
    confined = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*confined, "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a small disk here")
    with serve(tiny_model, "--slot-save-path", tmp_path, command=confined + COMMAND) as cramped:
        cramped.complete(tokens(100, 8), 1, id_slot=0)
        assert cramped.slot(0, "save", "a").status_code == 200
        cramped.complete(tokens(1500, 9), 1, id_slot=0)
        assert "No space left" in cramped.slot(0, "save", "a").json()["error"]["message"]
        assert cramped.slot(1, "restore", "a").json()["n_restored"] == 100
        assert os.listdir(f"/proc/{cramped.process.pid}/root{tmp_path}") == ["a"]  # noqa: PTH208


@pytest.mark.slow
@pytest.mark.skipif("LLMSRV_PEER_SERVER" not in os.environ, reason="set LLMSRV_PEER_SERVER to a llama-server")
def test_a_file_that_llama_server_wrote_restores(server, tiny_model, folder, tmp_path):
    address = tmp_path / "peer.sock"
    words = [
        os.environ["LLMSRV_PEER_SERVER"],
        "-m",
        tiny_model,
        "--host",
        address,
        "-np",
        "1",
        "--slot-save-path",
        folder,
    ]
    with (
        subprocess.Popen(words, stderr=subprocess.DEVNULL) as process,
        httpx.Client(transport=httpx.HTTPTransport(uds=str(address)), base_url="http://peer", timeout=60) as peer,
    ):
        try:
            wait_for(lambda: address.exists() and peer.get("/health").is_success)
            peer.post("/completion", json={"prompt": tokens(80, 10), "n_predict": 1, "logit_bias": [[100, 99]]})
            saved = peer.post("/slots/0?action=save", json={"filename": "theirs"}).json()["n_saved"]
        finally:
            process.kill()
    restored = server.slot(0, "restore", "theirs").json()
    assert restored["n_restored"] == saved == 80
    assert server.complete([*tokens(80, 10), 5], 1)["timings"]["cache_n"] == 80
