"""Measures how much faster a slot is restored from its file than computed."""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable

from tests.server.running import serve

TOKENS = 4096


def timed(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    prompt, ratios = random.Random(0).choices(range(300, 20000), k=TOKENS), []
    with tempfile.TemporaryDirectory() as folder, serve(options.model, "-t", -1, "--slot-save-path", folder) as server:
        for _ in range(options.rounds):
            server.slot(0, "erase").raise_for_status()
            computing = timed(lambda: server.complete(prompt, 0, id_slot=0))
            saving = timed(lambda: server.slot(0, "save", "slot").raise_for_status())
            server.slot(0, "erase").raise_for_status()
            restoring = timed(lambda: server.slot(0, "restore", "slot").raise_for_status())
            assert server.complete([*prompt, 300], 1)["timings"]["cache_n"] == TOKENS
            ratios.append(computing / restoring)
            print(f"compute {computing:.2f} s, save {1000 * saving:.0f} ms, restore {1000 * restoring:.0f} ms")
    print(f"restoring is {statistics.median(ratios):.0f} times as fast ({min(ratios):.0f} to {max(ratios):.0f})")


if __name__ == "__main__":
    main()
