"""Measures the time and the memory that it takes to build a GGUF file's tokenizer, in a fresh process. Linux only.

Loading a model maps its weights without reading them, so this is most of what a load costs.
"""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.memory import peak_bytes, resident_bytes
from llmsrv.formats.gguf_file import read_gguf
from llmsrv.formats.tokenizer.from_gguf import tokenizer_from_gguf


def measure(model: Path) -> tuple[float, float, float]:
    """Returns the seconds, and the megabytes by which resident memory has grown at the end and at the peak."""
    before, began = resident_bytes(), time.perf_counter()
    tokenizer = tokenizer_from_gguf(read_gguf(model).metadata)
    seconds, kept = time.perf_counter() - began, resident_bytes()
    del tokenizer  # only now, so that it counts as kept
    return seconds, (kept - before) / 1e6, (peak_bytes() - before) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file, which need hold only a vocabulary")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        seconds, kept, peak = zip(*pool.map(measure, [options.model] * options.rounds), strict=True)
    print(
        f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f}); "
        f"{statistics.median(kept):.0f} MB kept, {statistics.median(peak):.0f} MB at the peak"
    )


if __name__ == "__main__":
    main()
