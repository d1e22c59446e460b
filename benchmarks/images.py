"""Measures what an image costs two servers that take llama-server's flags. Linux only.

    python -m benchmarks.images vlm-F16.gguf mmproj-vlm-F16.gguf --ours llmsrv --peer llama-server

`first` is the time to the first token for a screenshot that the server has not seen. `gaps` is what another stream
meanwhile feels. `memory` is how much more a large photo takes than a small one, helper processes included. `refusal`
is the time to refuse a file that declares 10 gigapixels. Only the first two are asked of the peer.
"""

import argparse
import random
import shlex
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import psutil
from PIL import Image, ImageDraw

from benchmarks.memory import peak_bytes
from benchmarks.race import fresh_server, random_prompt
from benchmarks.stutter import p99
from tests.media.pictures import data_url, declaring, saved
from tests.server.running import CHAT, Server

_WORKS = ("first", "gaps", "memory", "refusal")
# Speculation sends tokens in bursts, which would make the usual gap next to nothing.
_FLAGS = ("-c", "16384", "-np", "2", "--spec-type", "none")
_CALM_TOKENS = 100
_LINE_PIXELS = 16

Start = Callable[[], AbstractContextManager[Server]]


def screenshot(size: tuple[int, int], seed: int) -> bytes:
    """Draws lines of random text from edge to edge, so that no two tiles are alike."""
    image, rng = Image.new("RGB", size, "white"), random.Random(seed)
    for top in range(0, size[1], _LINE_PIXELS):
        ImageDraw.Draw(image).text((0, top), "".join(rng.choices("etaoinshrdlu  ", k=size[0] // 3)), "black")
    return saved(image)


def photo(megapixels: float) -> bytes:
    width = round((megapixels * 1e6 * 4 / 3) ** 0.5)
    small = Image.frombytes("RGB", (400, 300), random.Random(0).randbytes(400 * 300 * 3))
    return saved(small.resize((width, width * 3 // 4), Image.Resampling.BICUBIC), "JPEG")


def _question(file: bytes) -> dict[str, Any]:
    url = data_url(file, "image/png" if file[1:4] == b"PNG" else "image/jpeg")
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
    return {"messages": [{"role": "user", "content": parts}], "max_tokens": 1}


def first_token(server: Server, file: bytes) -> tuple[float, int]:
    """Returns the seconds until a reply of one token, and the prompt's tokens."""
    body, began = _question(file), time.perf_counter()
    reply = server.call(CHAT, **body)
    return time.perf_counter() - began, reply["usage"]["prompt_tokens"]


def gaps_meanwhile(server: Server, file: bytes) -> str:
    events = server.events("/completion", prompt=random_prompt(16, 0), temperature=1.5, ignore_eos=True)
    arrivals = (time.perf_counter() for _ in events)
    calm = [next(arrivals) for _ in range(_CALM_TOKENS)]
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(first_token, server, file)
        busy = [calm[-1], next(arrivals), *(next(arrivals) for _ in iter(asked.done, True)), next(arrivals)]
    after = [next(arrivals) for _ in range(_CALM_TOKENS)]
    events.close()
    # The stream's own attention grows by thousands of tokens meanwhile, and its usual gap in proportion.
    first, last = (median(end - start for start, end in pairwise(each)) for each in (calm, after))
    gaps = [end - start for start, end in pairwise(busy)]
    ratios = [gap / (first + (last - first) * place / len(gaps)) for place, gap in enumerate(gaps)]
    return (
        f"the usual gap grew from {1000 * first:.1f} to {1000 * last:.1f} ms; of {len(gaps)} gaps, p99 is "
        f"{p99(ratios):.1f} times the usual one at its depth, and {p99(gaps) / first:.1f} times that at the start; "
        f"the image took {asked.result()[0]:.1f} s"
    )


def peak_memory(server: Server, file: bytes) -> int:
    """Adds up the peaks of the server and of each process that it starts, though they may not coincide."""
    peaks, process = {}, psutil.Process(server.process.pid)
    with ThreadPoolExecutor(1) as pool:
        asked, is_done = pool.submit(first_token, server, file), False
        while not is_done:
            is_done = asked.done()
            for each in (process, *process.children(recursive=True)):
                with suppress(OSError, IndexError):  # it has just ended
                    peaks[each.pid] = peak_bytes(each.pid)
            time.sleep(0.05)
    asked.result()
    return sum(peaks.values())


def refusal_seconds(server: Server) -> float:
    body, began = _question(declaring(100_000, 100_000)), time.perf_counter()
    server.refusal(CHAT, **body)
    return time.perf_counter() - began


def _race_to_first_token(starts: dict[str, Start], size: tuple[int, int], rounds: int) -> None:
    results: dict[str, list[tuple[float, int]]] = {name: [] for name in starts}
    for seed in range(rounds):
        for name, start in starts.items():
            with start() as server:
                results[name].append(first_token(server, screenshot(size, seed)))
    for name, found in results.items():
        print(f"first, {name}: {median(seconds for seconds, _ in found):.2f} s for a prompt of {found[0][1]} tokens")
    if "peer" in results:
        ratios = [peer / ours for (ours, _), (peer, _) in zip(results["ours"], results["peer"], strict=True)]
        print(f"first: the peer takes {median(ratios):.2f} times as long ({min(ratios):.2f} to {max(ratios):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("projector")
    parser.add_argument("--ours", metavar="COMMAND", type=shlex.split, required=True)
    parser.add_argument("--peer", metavar="COMMAND", type=shlex.split)
    parser.add_argument("--only", metavar="WORK", nargs="+", choices=_WORKS, default=_WORKS)
    parser.add_argument("--size", metavar="PIXELS", nargs=2, type=int, default=(1024, 768), help="of the screenshot")
    parser.add_argument("--megapixels", metavar="X", type=float, default=50, help="of the large photo")
    parser.add_argument("--rounds", metavar="N", type=int, default=3, help="of `first`")
    options = parser.parse_args()
    size, flags = tuple(options.size), (*_FLAGS, "--mmproj", options.projector)
    commands = {"ours": options.ours} | ({"peer": options.peer} if options.peer else {})
    starts: dict[str, Start] = {
        name: partial(fresh_server, words, options.model, flags) for name, words in commands.items()
    }
    if "first" in options.only:
        _race_to_first_token(starts, size, options.rounds)
    for name, start in starts.items() if "gaps" in options.only else ():
        with start() as server:
            print(f"gaps, {name}: {gaps_meanwhile(server, screenshot(size, 0))}", flush=True)
    for megapixels in (0.12, options.megapixels) if "memory" in options.only else ():
        with starts["ours"]() as server:
            print(
                f"memory: {peak_memory(server, photo(megapixels)) / 1e6:.0f} MB for a photo of {megapixels} megapixels"
            )
    if "refusal" in options.only:
        with starts["ours"]() as server:
            first, *later = (refusal_seconds(server) for _ in range(10))
        print(f"refusal: {1000 * first:.1f} ms the first time, and then {1000 * median(later):.1f} ms")


if __name__ == "__main__":
    main()
