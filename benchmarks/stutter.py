"""Compares the gaps between a stream's tokens during the prefill of a long prompt with its usual gap.

A host may pause a busy virtual machine whole. A sleeping thread of this process notices that, and the result is given
with and without the gaps that held such a pause.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from tests.server.running import Server, serve

TOKENS = 4096
_CALM_TOKENS = 100
_TICK_SECONDS, _PAUSE_SECONDS = 0.01, 0.06


def pauses_until(done: Callable[[], bool]) -> list[float]:
    """Watches for pauses of the whole machine until `done`, and returns the time at the middle of each."""
    ticks = []
    while not done():
        ticks.append(time.perf_counter())
        time.sleep(_TICK_SECONDS)
    return [(start + end) / 2 for start, end in pairwise(ticks) if end - start > _PAUSE_SECONDS]


def p99(gaps: list[float]) -> float:
    return statistics.quantiles(gaps, n=100, method="inclusive")[-1]


def measure(server: Server, streams: int, rng: random.Random) -> tuple[float, float]:
    prompts = [rng.choices(range(300, 20000), k=16) for _ in range(streams)]
    events = server.events("/completion", prompt=prompts, temperature=1.5, ignore_eos=True)
    arrivals = (time.perf_counter() for event in events if event["index"] == 0)
    calm = [next(arrivals) for _ in range(_CALM_TOKENS)]
    with ThreadPoolExecutor(2) as pool:
        prefill = pool.submit(server.complete, rng.choices(range(300, 20000), k=TOKENS), 0)
        pausing = pool.submit(pauses_until, prefill.done)
        busy = [next(arrivals) for _ in iter(prefill.done, True)]
    events.close()
    usual, pauses = statistics.median(end - start for start, end in pairwise(calm)), pausing.result()
    gaps = [end - start for start, end in pairwise(busy)]
    unpaused = [end - start for start, end in pairwise(busy) if not any(start < pause < end for pause in pauses)]
    print(
        f"usual gap {1000 * usual:.1f} ms, p99 {1000 * p99(gaps):.1f} ms, or {1000 * p99(unpaused):.1f} ms outside "
        f"{len(pauses)} pauses; the prompt took {prefill.result()['timings']['prompt_ms'] / 1000:.1f} s"
    )
    return p99(gaps) / usual, p99(unpaused) / usual


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--streams", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    rng = random.Random(0)
    # Speculation sends tokens in bursts, which would make the usual gap next to nothing.
    with serve(options.model, "-t", -1, "-c", 16384, "--draft-max", 0) as server:
        rounds = [measure(server, options.streams, rng) for _ in range(options.rounds)]
    for name, ratios in zip(("all gaps", "outside pauses"), zip(*rounds, strict=True), strict=True):
        print(f"{name}: p99 is {statistics.median(ratios):.1f} usual gaps ({min(ratios):.1f} to {max(ratios):.1f})")


if __name__ == "__main__":
    main()
