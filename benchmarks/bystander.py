"""One stream and /health beside each abuse, on a tiny model with 1 GB of memory and 2,048 open files.

The bystander runs in a process of its own, and unless an abuse says otherwise it has the abuser's key, so that tenants
do not shield it. The exit status is 1 if its bits changed, it failed or waited too long, or the server passed its cap.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import xxhash

from benchmarks.abuses import ABUSES, KEY, OTHER_KEY, WARM_UPS, WINDOW
from llmsrv.system.limits import allow_many_files
from tests.server.running import COMMAND, Server, serve, wait_for
from tests.tiny import write_gguf

CAP_BYTES = 10**9
MOST_WAIT_SECONDS = 0.25
_FILES = 2048


class Watched(NamedTuple):
    tokens: list[int]  # a digest of each, with its log-probabilities
    stream_wait: float
    health_wait: float


def _tokens(server: Server) -> Iterator[int]:
    for event in server.events("/completion", prompt="Hello", seed=1, n_probs=2, ignore_eos=True):
        yield xxhash.xxh64_intdigest(repr([event["tokens"], event.get("completion_probabilities")]).encode())


def _longest_wait(events: Iterator[object], done: Callable[[], bool]) -> float:
    longest, last = 0.0, time.perf_counter()
    for _ in events:
        now = time.perf_counter()
        longest, last = max(longest, now - last), now
        if done():
            return longest
    raise RuntimeError("the stream ended")


def watch(url: str, folder: Path) -> Watched:
    """Streams and polls /health, from making the file `watching` until there is one named `done`."""

    def polls() -> Iterator[object]:
        while True:
            yield server.get("/health").raise_for_status()
            time.sleep(0.01)

    with Server(base_url=url, headers={"X-Api-Key": KEY}, timeout=120, trust_env=False) as server:
        stream, done = _tokens(server), (folder / "done").exists
        tokens = [next(stream)]
        with ThreadPoolExecutor(1) as pool:
            health = pool.submit(_longest_wait, polls(), done)
            (folder / "watching").touch()
            stream_wait = _longest_wait(map(tokens.append, stream), done)
            return Watched(tokens, stream_wait, health.result())


@contextmanager
def capped_command() -> Iterator[list[str]]:
    """Gives a command that runs the server in a cgroup of its own, if this user may make one."""
    limit, group = f"ulimit -n {_FILES}", None
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers in ("memory", "") and not group:
            folder = Path("/sys/fs/cgroup", controllers, path.lstrip("/"), f"llmsrv-{os.getpid()}")
            with suppress(OSError):
                folder.mkdir()
                cap = folder / ("memory.limit_in_bytes" if controllers else "memory.max")
                group = folder if cap.exists() and cap.write_text(str(CAP_BYTES)) else folder.rmdir()
    if group:
        limit += f" && echo $$ > {group}/cgroup.procs"
    else:
        print("No cgroup can be made here, so the cap is only checked against the server's peak.")
    try:
        yield ["sh", "-c", f'{limit} && exec "$@"', "sh", *COMMAND]
    finally:
        if group:
            wait_for(lambda: not (group / "cgroup.procs").read_text())
            group.rmdir()


def _peak_bytes(server: Server) -> int:
    return 1024 * int(Path(f"/proc/{server.process.pid}/status").read_text().split("VmHWM:")[1].split()[0])


def run(name: str, model: Path, command: list[str], pool: ProcessPoolExecutor) -> tuple[Watched, int, str]:
    with tempfile.TemporaryDirectory() as folder:
        flags = "-c", 2 * WINDOW, "--context-shift", "--metrics", "--api-key", f"{KEY},{OTHER_KEY}"
        flags += "--embeddings", "--pooling", "none", "--slot-save-path", folder
        with serve(model, *flags, command=command, headers={"X-Api-Key": KEY}) as server:
            WARM_UPS.get(name, bool)(server)
            watching = pool.submit(watch, server.url, Path(folder))
            wait_for(lambda: Path(folder, "watching").exists() or watching.done())
            try:
                outcome = ABUSES[name](server)
                time.sleep(1)  # letting go may take time too
            finally:
                Path(folder, "done").touch()
            return watching.result(), _peak_bytes(server), outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("abuses", nargs="*", metavar="ABUSE", help=f"of {', '.join(ABUSES)} (all)")
    names = parser.parse_args().abuses or list(ABUSES)
    allow_many_files()
    streams, passed = [], True
    with (
        tempfile.TemporaryDirectory() as folder,
        capped_command() as command,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        shape = {"layers": 1, "width": 32, "heads": 1, "context": WINDOW, "padding_rows": 32_000}
        model = write_gguf(Path(folder, "tiny.gguf"), **shape)
        print(f"{'abuse':<24}{'stream ms':>10}{'health ms':>10}{'peak MB':>9}  what the abuser got")
        for name in names:
            (tokens, *waits), peak, outcome = run(name, model, command, pool)
            print(
                f"{name:<24}{1000 * waits[0]:>10.0f}{1000 * waits[1]:>10.0f}{peak // 10**6:>9}  {outcome}", flush=True
            )
            streams.append(tokens)
            passed &= max(waits) <= MOST_WAIT_SECONDS and peak <= CAP_BYTES
        with serve(model, "-c", 2 * WINDOW, "--context-shift") as server:
            alone = list(islice(_tokens(server), max(map(len, streams))))
    changed = [name for name, tokens in zip(names, streams, strict=True) if tokens != alone[: len(tokens)]]
    print(f"{sum(map(len, streams))} tokens; those that differ from a solo run's: {', '.join(changed) or 'none'}")
    sys.exit(0 if passed and not changed else 1)


if __name__ == "__main__":
    main()
