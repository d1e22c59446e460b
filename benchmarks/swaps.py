"""Has 16 clients use three models in room for two, and fails on an error, a changed bit or too much memory."""

import argparse
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from tests.server.running import Server, bits, serve, together

CLIENTS = 16
_NAMES = "abc"
_PROMPTS, _REPLY_TOKENS = 8, 16
_SAMPLE_SECONDS = 0.05


@dataclass
class Result:
    outcomes: Counter[str] = field(default_factory=Counter)
    loads: float = 0
    longest_reply: float = 0  # in seconds, as is the next
    longest_health: float = 0
    ledger_bytes: float = 0
    most_booked: float = 0
    most_used: float = 0  # beyond the process with no model, and the RAM tier

    @property
    def passed(self) -> bool:
        is_within = max(self.most_booked, self.most_used) <= self.ledger_bytes
        return set(self.outcomes) == set(_NAMES) and self.loads > len(_NAMES) and is_within


def _ask(server: Server, name: str, number: int) -> Any:
    opening, own = random.Random(0).choices(range(10, 300), k=48), random.Random(number + 1)
    prompt = opening + own.choices(range(10, 300), k=own.randrange(16, 300))
    return bits(server.complete(prompt, _REPLY_TOKENS, model=name, temperature=1, seed=number))


def _private_bytes(server: Server) -> int:
    memory = psutil.Process(server.process.pid).memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))  # pages of mapped files are the system's to drop


def _gauges(server: Server) -> dict[str, float]:
    lines = (line.rpartition(" ") for line in server.get("/metrics").text.splitlines() if line.startswith("llmsrv:"))
    return {name.removeprefix("llmsrv:"): float(value) for name, _, value in lines}


def run(paths: Sequence[Path], seconds: float, threads: int = -1) -> Result:
    flags = "-c", 4096, "-np", CLIENTS, "-t", threads, "-ngl", 0, "--metrics"
    first, others = paths[0], ("-a", "a", "-m", paths[1], "-a", "b", "-m", paths[2], "-a", "c")
    alone, sizes = {}, []
    for name, path in zip(_NAMES, paths, strict=True):
        with serve(path, *flags) as server:
            alone[name] = [_ask(server, name, number) for number in range(_PROMPTS)]
    with serve(first, *flags, *others, "--models-max", 0) as server:
        for each in server.get("/models").json()["data"]:
            sizes.append(each["memory"]["CPU"])
            server.call("/models/unload", model=each["id"])
        bare_bytes = _private_bytes(server)
    room_mib = (sum(sorted(sizes)[1:]) >> 20) + 1
    with serve(first, *flags, *others, "--models-max", 0, "--models-memory", room_mib) as server:
        return _crowd(server, alone, bare_bytes, time.monotonic() + seconds)


def _crowd(server: Server, alone: dict[str, list[Any]], bare_bytes: int, end: float) -> Result:
    result, lock = Result(), threading.Lock()

    def client(seed: int) -> None:
        rng, name = random.Random(seed), _NAMES[seed % len(_NAMES)]
        while True:
            number, started = rng.randrange(_PROMPTS), time.monotonic()
            try:
                outcome = name if _ask(server, name, number) == alone[name][number] else f"{name} DIFFERS"
            except Exception as error:
                outcome = f"FAILED {error!r}"[:200]
            with lock:
                result.outcomes[outcome] += 1
                result.longest_reply = max(result.longest_reply, time.monotonic() - started)
            if time.monotonic() > end:
                return
            name = rng.choice(_NAMES)

    clients = threading.Thread(target=together, args=(client, range(CLIENTS)))
    clients.start()
    while clients.is_alive():
        before, used, started = _gauges(server), _private_bytes(server), time.monotonic()
        server.get("/health").raise_for_status()
        result.longest_health, after = max(result.longest_health, time.monotonic() - started), _gauges(server)
        parked = max(before["kv_ram_bytes"], after["kv_ram_bytes"])
        result.most_used = max(result.most_used, used - bare_bytes - parked)
        result.most_booked = max(result.most_booked, after['memory_booked_bytes{memory="CPU"}'])
        time.sleep(_SAMPLE_SECONDS)
    gauges = _gauges(server)
    result.ledger_bytes = gauges['memory_bytes{memory="CPU"}']
    result.loads = sum(value for name, value in gauges.items() if name.startswith("model_loads_total"))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs=3, type=Path, metavar="MODEL")
    parser.add_argument("--seconds", type=float, default=300)
    options = parser.parse_args()
    result = run(options.models, options.seconds)
    print(f"replies {dict(result.outcomes)}, {result.loads:.0f} loads")
    print(f"the longest reply took {result.longest_reply:.1f} s, and the longest /health {result.longest_health:.2f} s")
    booked, used, size = (each / 2**20 for each in (result.most_booked, result.most_used, result.ledger_bytes))
    print(f"of the ledger's {size:.0f} MiB, at most {booked:.0f} were booked and {used:.0f} used")
    if not result.passed:
        sys.exit(1)


if __name__ == "__main__":
    main()
