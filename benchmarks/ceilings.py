"""Measures how near decode comes to the memory's speed, and prefill to the cores' int8 peak. x86-64 only."""

import argparse
import ctypes
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np

from llmsrv.system.limits import usable_cores
from tests.server.running import serve, together

_LINE = 64
_LINES_A_CORE = 1 << 23
_LEADS = (0, 96)


def compiled(folder: str) -> ctypes.CDLL:
    source, library = Path(__file__).with_suffix(".cpp"), f"{folder}/ceilings.so"
    subprocess.run(["c++", "-O2", "-march=native", "-shared", "-fPIC", source, "-o", library], check=True)
    kernels = ctypes.CDLL(library)
    kernels.read_lines.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t
    kernels.multiply_bytes.argtypes, kernels.multiply_bytes.restype = (ctypes.c_int64,), ctypes.c_int64
    return kernels


def on_all_cores(work: Callable[[int], int]) -> float:
    """Runs `work` on every core at once, and returns the sum of its results for each second taken."""
    started = time.perf_counter()
    return sum(together(work, range(usable_cores()))) / (time.perf_counter() - started)


def read_rate(kernels: ctypes.CDLL, memory: np.ndarray, lead: int) -> float:
    def read(core: int) -> int:
        for _ in range(6):
            kernels.read_lines(memory[core].ctypes.data + -memory.ctypes.data % _LINE, _LINES_A_CORE - 1, lead)
        return 6 * memory[core].nbytes

    return on_all_cores(read)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file whose embeddings are tied, so that a token reads all of it")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    tensors = gguf.GGUFReader(options.model).tensors
    weight_bytes = sum(tensor.n_bytes for tensor in tensors)
    products = sum(tensor.n_elements for tensor in tensors if tensor.name.startswith("blk."))
    memory, rng, rounds = np.ones((usable_cores(), _LINES_A_CORE * _LINE), np.uint8), random.Random(0), []
    with tempfile.TemporaryDirectory() as folder, serve(options.model, "-t", -1, "--draft-max", 0) as server:
        kernels = compiled(folder)
        for _ in range(options.rounds):
            most_bytes = max(read_rate(kernels, memory, lead) for lead in _LEADS)
            decode = server.complete([1], 48, n_probs=0)["timings"]["predicted_per_second"] * weight_bytes
            most_products = on_all_cores(lambda _: kernels.multiply_bytes(100_000_000))
            prefill = (
                server.complete(rng.choices(range(300, 20000), k=512), 0)["timings"]["prompt_per_second"] * products
            )
            rounds.append(
                (most_bytes / 1e9, 100 * decode / most_bytes, most_products / 1e9, 100 * prefill / most_products)
            )
    for name, values in zip(("GB/s", "decode, %", "GMAC/s", "prefill, %"), zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.median(values):.0f} ({min(values):.0f} to {max(values):.0f})")


if __name__ == "__main__":
    main()
