"""A model is loaded, closed and loaded again in one process."""

import asyncio
import json
import statistics
import subprocess
import sys
import weakref
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

from llmsrv.kv.tenants import ANYONE
from llmsrv.runtime.load import load
from llmsrv.runtime.spec import ModelSpec
from llmsrv.system.errors import StartupError, UnavailableError
from llmsrv.system.heap import use_one_heap
from tests.server.running import tokens
from tests.tiny import write_gguf


def spec_in(folder):
    path, places = folder / "tiny.gguf", {"slot_save_path": folder, "cache_disk_path": folder / "cache"}
    return ModelSpec(path, draft_model=path, threads=2, ctx_size=1024, parallel=2, context_shift=True, **places)


@pytest.fixture
def spec(tmp_path):
    write_gguf(tmp_path / "tiny.gguf", context=1024, width=256, layers=4)
    return spec_in(tmp_path)


def asking(model, count, **more):
    request = model.defaults.with_tokens(tokens(300, 1))
    return replace(request, max_tokens=count, sampling=replace(request.sampling, seed=1), **more)


async def use_everything(model):
    (plain,) = await model.submit([asking(model, 8, slot=0, ignore_eos=True)]).finished()
    await model.submit([asking(model, 4, constraint=model.grammars.gbnf("root ::= [a-z]+"))]).finished()
    await model.slot_actions.save(0, "slot", ANYONE)
    await model.slot_actions.restore(1, "slot", ANYONE)
    await model.slot_actions.listing(ANYONE)
    return plain.tokens


async def cycle(spec, times):
    """Returns the reply, and the threads, files, mappings of the model and memory after each close."""
    process, rounds = psutil.Process(), []
    for _ in range(times):
        model = await load(spec)
        reply = await use_everything(model)
        await model.close()
        tokenizer = weakref.ref(model.tokenizer)
        del model
        assert tokenizer() is None
        mapped = sum(1 for each in process.memory_maps() if each.path == str(spec.path))
        rounds.append((reply, process.num_threads(), process.num_fds(), mapped, process.memory_info().rss))
    return rounds


@pytest.mark.skipif(sys.platform != "linux", reason="psutil lists mappings only there")
@pytest.mark.parametrize("times", [10, pytest.param(50, marks=pytest.mark.slow)])
def test_closing_gives_back_threads_files_and_memory(spec, times):
    words = [sys.executable, "-m", "tests.runtime.test_loaded_model", spec.path.parent, str(times)]
    output = subprocess.run(words, capture_output=True, text=True, timeout=600, cwd=Path(__file__).parents[2])
    assert output.returncode == 0, output.stderr
    replies, threads, files, mapped, memory = zip(*json.loads(output.stdout), strict=True)
    print(f"threads {set(threads)}, files {set(files)}, memory from {memory[0] >> 20} to {max(memory) >> 20} MiB")
    assert replies == (replies[0],) * times and not any(mapped)
    assert max(threads) == threads[0] and max(files) == files[0]
    # The allocator may take one more block at any load, whereas a leak shows at each.
    assert max(memory) <= 1.1 * memory[0] and statistics.median(b - a for a, b in pairwise(memory)) < 1 << 20


def test_closing_ends_open_requests_and_slot_actions_and_refuses_new_ones(spec):
    async def run():
        model = await load(spec)
        streams = [model.submit([asking(model, None, stream=True, ignore_eos=True, slot=0)]) for _ in range(2)]
        await streams[0].next()
        saving = asyncio.create_task(model.slot_actions.save(0, "slot", ANYONE))
        await asyncio.sleep(0)
        assert model.snapshot().busy_slots == 1
        await model.close()
        await model.close()
        for waiting in (*(each.finished() for each in streams), saving, model.page_map()):
            with pytest.raises(UnavailableError, match="unloaded"):
                await waiting
        with pytest.raises(UnavailableError, match="unloaded"):
            model.submit([asking(model, 1)])

    asyncio.run(run())


def test_a_load_that_fails_late_keeps_no_thread(spec):
    async def run():
        counts = []
        for _ in range(3):
            with pytest.raises(StartupError, match="--cache-disk-size") as refusal:
                await load(replace(spec, cache_disk_size=0))
            counts.append((psutil.Process().num_threads(), refusal))
        return [count for count, _ in counts]

    counts = asyncio.run(run())
    assert max(counts) == counts[0]


if __name__ == "__main__":  # in a process of its own, where no other test's memory or threads are counted
    use_one_heap()  # as the server does, or each thread's heap moves the count by megabytes
    print(json.dumps(asyncio.run(cycle(spec_in(Path(sys.argv[1])), int(sys.argv[2])))))
