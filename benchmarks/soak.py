"""Runs many clients on too small a pool, with hang-ups and slot actions, and fails on a 5xx, a stall or a leak."""

import argparse
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from itertools import islice

import psutil

from tests.server.running import Server, serve, together

CLIENTS, SLOTS = 64, 32
_MEAN_TOKENS = 256  # of a request, prompt and reply together
_SAMPLE_SECONDS = 5
_SETTLING_SECONDS = 120
_MOST_GROWTH = 1.02
_COUNTERS = "preemptions", "context_shifts", "kv_pages_moved", "kv_tokens_loaded"


class Crowd:
    def __init__(self, server: Server, seconds: float) -> None:
        self.server, self.end = server, time.monotonic() + seconds
        self.outcomes: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._context_length = server.get("/props").json()["default_generation_settings"]["n_ctx"]
        self._vocabulary = range(10, server.get("/v1/models").json()["data"][0]["meta"]["n_vocab"])

    def client(self, seed: int) -> None:
        rng, shared = random.Random(seed), random.Random(seed % 4).choices(self._vocabulary, k=48)
        while time.monotonic() < self.end:
            try:
                outcome = self._act_on_slot(rng) if rng.random() < 0.15 else self._generate(rng, shared)
            except Exception as error:
                outcome = f"FAILED {error!r}"[:200]
            with self._lock:
                self.outcomes[outcome] += 1

    def _act_on_slot(self, rng: random.Random) -> str:
        action = rng.choice(["save", "restore", "erase"])
        reply = self.server.slot(rng.randrange(SLOTS), action, f"file-{rng.randrange(8)}")
        assert reply.is_success or "no saved slot" in reply.text, reply.text
        return action

    def _generate(self, rng: random.Random, shared: list[int]) -> str:
        shifting = rng.random() < 0.01
        length = self._context_length - 8 if shifting else rng.randrange(64, 320)
        prompt, count = shared + rng.choices(self._vocabulary, k=length - len(shared)), rng.randrange(16, 112)
        events = self.server.events("/completion", prompt=prompt, n_predict=count, ignore_eos=True)
        if not shifting and rng.random() < 0.15:
            assert all("error" not in event for event in islice(events, rng.randrange(1, count)))
            events.close()
            return "hang-up"
        *_, last = events
        assert last.get("tokens_predicted") == count, last
        return "reply"


def watch(crowd: Crowd) -> tuple[list[tuple[float, int]], int]:
    """Samples resident memory until the end, and also returns how many samples saw no step."""
    process, began, memory, stalls, steps = psutil.Process(crowd.server.process.pid), time.monotonic(), [], 0, -1.0
    while time.monotonic() + _SAMPLE_SECONDS < crowd.end:
        time.sleep(_SAMPLE_SECONDS)
        steps, before = crowd.server.metric("llamacpp:n_decode_total"), steps
        if steps == before:
            stalls += 1
        memory.append((time.monotonic() - began, process.memory_info().rss))
    return memory, stalls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--seconds", type=int, default=600)
    options = parser.parse_args()
    flags = ["-np", SLOTS, "-b", 4096, "-ub", 256, "-dt", 0.1, "--context-shift", "-c", SLOTS * _MEAN_TOKENS // 4]
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(options.model, *flags, "-t", -1, "--metrics", "--slot-save-path", folder) as server,
    ):
        server.timeout = 600
        crowd = Crowd(server, options.seconds)
        clients = threading.Thread(target=together, args=(crowd.client, range(CLIENTS)))
        clients.start()
        memory, stalls = watch(crowd)
        clients.join()
        print(dict(crowd.outcomes), {name: server.metric(f"llmsrv:{name}_total") for name in _COUNTERS})
    early = max(size for at, size in memory if at <= _SETTLING_SECONDS)
    peak = max(size for _, size in memory)
    print(f"{stalls} stalls; peak memory {early / 1e6:.0f} MB in the first two minutes, {peak / 1e6:.0f} MB in all")
    if any(name.startswith("FAILED") for name in crowd.outcomes) or stalls > 0 or peak > early * _MOST_GROWTH:
        sys.exit(1)


if __name__ == "__main__":
    main()
