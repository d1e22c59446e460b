"""Measures the time until a server is ready, its peak memory, and its CPU use when idle. Linux only."""

import argparse
import random
import statistics
import time
from pathlib import Path

import psutil

from benchmarks.memory import peak_bytes
from tests.server.running import serve

_IDLE_SECONDS = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    starts = []
    for _ in range(options.rounds + 1):  # the first warms the page cache
        began = time.perf_counter()
        with serve(options.model, "-t", -1) as server:
            server.get("/health").raise_for_status()
            starts.append(time.perf_counter() - began)
    print(f"ready in {statistics.median(starts[1:]):.2f} s ({min(starts[1:]):.2f} to {max(starts[1:]):.2f})")

    with serve(options.model, "-t", -1) as server:
        server.complete(random.Random(0).choices(range(300, 20000), k=512), 32)
        peak, size = peak_bytes(server.process.pid), options.model.stat().st_size
        print(f"peak memory {peak / 1e6:.0f} MB after 544 tokens; the file is {size / 1e6:.0f} MB")
        process = psutil.Process(server.process.pid)
        time.sleep(1)
        before = sum(process.cpu_times()[:2])
        time.sleep(_IDLE_SECONDS)
        print(f"{sum(process.cpu_times()[:2]) - before:.2f} s of CPU in {_IDLE_SECONDS} s idle")


if __name__ == "__main__":
    main()
