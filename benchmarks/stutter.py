"""The gaps between a stream's tokens while a long prompt is read, against its usual gap."""

import argparse
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from tests.server.running import Server, serve

TOKENS = 4096
_CALM_TOKENS = 100


def gaps_around_a_prompt(server: Server, streams: int, rng: random.Random) -> tuple[list[float], list[float], float]:
    """One stream's gaps before and during the prompt, and the seconds that the prompt took."""
    prompts = [rng.choices(range(300, 20000), k=16) for _ in range(streams)]
    events = server.events("/completion", prompt=prompts, temperature=1.5, ignore_eos=True)
    arrivals = (time.perf_counter() for event in events if event["index"] == 0)
    calm = [next(arrivals) for _ in range(_CALM_TOKENS)]
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(server.complete, rng.choices(range(300, 20000), k=TOKENS), 0)
        busy = [next(arrivals) for _ in iter(reading.done, True)]
    events.close()
    before, during = ([later - earlier for earlier, later in pairwise(times)] for times in (calm, busy))
    return before, during, reading.result()["timings"]["prompt_ms"] / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--streams", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    rng, ratios = random.Random(0), []
    with serve(options.model, "-t", -1, "-c", 16384) as server:
        for _ in range(options.rounds):
            before, during, seconds = gaps_around_a_prompt(server, options.streams, rng)
            usual, worst = statistics.median(before), statistics.quantiles(during, n=100, method="inclusive")[-1]
            ratios.append(worst / usual)
            print(f"usual gap {1000 * usual:.1f} ms, p99 {1000 * worst:.1f} ms; the prompt took {seconds:.1f} s")
    print(f"p99 is {statistics.median(ratios):.2f} times the usual gap ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
