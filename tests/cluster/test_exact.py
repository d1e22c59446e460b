"""A cluster of real Ray nodes gives what one process gives."""

import shutil
import signal
from functools import partial

import pytest

from tests.cluster.network import WORKERS, client_of, workers_of
from tests.media.pictures import data_url, noise, saved
from tests.models.family_cases import CONFIGS
from tests.models.family_files import write_file
from tests.models.tower_files import write_folder
from tests.server.running import bits, serve, together, tokens, wait_for
from tests.tiny import smol_folder, write_gguf

pytestmark = pytest.mark.cluster


def crowd(server, count=120):
    def ask(seed):
        return bits(server.complete(tokens(20 + 31 * seed, seed % 3), count, temperature=1.2, seed=seed))

    return together(ask, range(8))


def test_three_stages_give_the_same_bits_and_share_files_with_one_machine(machines, model, tmp_path):
    def flags(name):
        stored = "--slot-save-path", tmp_path, "--cache-disk-path", tmp_path / name
        changed = "--override-kv", "llama.rope.freq_base=float:500", "--embeddings", "--pooling", "mean"
        return "-c", 640, "-np", 8, "-dt", 0, "--context-shift", *changed, *stored

    def results(server):
        shifted = server.complete(tokens(600, 7), 100, n_keep=10)
        assert shifted["truncated"]
        return crowd(server), bits(shifted), server.call("/v1/embeddings", input=tokens(50, 4))["data"]

    chat, long = tokens(300, 5), tokens(530, 6)
    with serve(model, *flags("alone")) as alone:
        expected, reply, long_reply = results(alone), bits(alone.complete(chat, 9, id_slot=0)), alone.complete(long, 4)
        alone.complete(chat, 9, id_slot=0)
        alone.slot(0, "save", "from-one").raise_for_status()

    # One has a copy under another name, one has another model, and one sees the front's own file.
    copy, other = shutil.copy(model, tmp_path / "copy"), write_gguf(tmp_path / "other.gguf", layers=6, seed=1)
    workers = [machines.worker(*each) for each in zip(WORKERS, ["-m", "-m", "-t"], [copy, other, 1], strict=True)]
    front = machines.front(model, WORKERS, "-ts", "1,2,3", *flags("split"))
    with client_of(front) as server:
        found = workers_of(server)
        workers[1].says("other.gguf' differs from the front's model")
        assert [(each["first_layer"], each["n_layers"]) for each in found] == [(0, 1), (1, 2), (3, 3)]
        assert [each["received_bytes"] > 0 for each in found] == [False, True, False]
        assert found[1]["received_bytes"] < model.stat().st_size / 3 and workers[1].says("received .*100%")

        assert server.slot(1, "restore", "from-one").json()["n_computed"] == 0
        assert bits(server.complete(chat, 9, id_slot=1)) == reply
        server.slot(1, "save", "from-three").raise_for_status()
        assert bits(server.complete(long, 4)) == bits(long_reply)
        assert results(server) == expected
        loaded = server.metric("llmsrv:kv_tokens_loaded_total")
        assert bits(server.complete(long, 4)) == bits(long_reply)
        assert server.metric("llmsrv:kv_tokens_loaded_total") >= loaded + 256
        for name in ("kv_pages_moved", "context_shifts", "preemptions"):
            assert server.metric(f"llmsrv:{name}_total") > 0
        assert server.metric("llmsrv:failed_steps_total") == 0
        assert server.metric(f'llmsrv:worker_busy_seconds_total{{worker="{WORKERS[2]}"}}') > 0

    with serve(model, *flags("again")) as alone:
        assert alone.slot(0, "restore", "from-three").json()["n_computed"] == 0
        again = alone.complete(chat, 9, id_slot=0)
        assert bits(again) == reply and again["timings"]["prompt_n"] == 1

    # With no chance to say goodbye, the front still leaves nothing behind on any machine.
    front.family()
    front.process.send_signal(signal.SIGKILL)
    wait_for(lambda: not front.family() and all(each.family() == [each.process] for each in workers))

    with client_of(machines.front(model, WORKERS, "-ts", "1,2,3", *flags("split"))) as server:
        assert [each["received_bytes"] for each in workers_of(server)] == [0, 0, 0]
        assert crowd(server) == expected[0]


@pytest.mark.parametrize("name", ["real weights", "qwen35moe", "images"])
def test_two_stages_give_the_same_bits(machines, tmp_path, name):
    def look(server, seed):
        prompt = {
            "prompt_string": "one <__media__> two",
            "multimodal_data": [data_url(saved(noise(56, 40, seed=seed)))],
        }
        return bits(server.complete(prompt, 8))

    def results(server):
        return together(partial(look, server), range(4)) if name == "images" else crowd(server, 8)

    if name == "images":
        model = write_folder(tmp_path / "model", "qwen3vl")
    else:
        model = write_file(tmp_path / "model.gguf", name, "Q8_0") if name in CONFIGS else smol_folder()
    with serve(model, "-c", 4096) as alone:
        expected = results(alone)
    machines.worker(WORKERS[0], "--mem", 1000)
    with client_of(machines.front(model, ["local", WORKERS[0]], "-c", 4096, "--mem", 1000)) as server:
        assert all(each["n_layers"] and each["memory_bytes"] == 1000 << 20 for each in workers_of(server))
        assert results(server) == expected
