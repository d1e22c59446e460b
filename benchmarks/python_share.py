"""Measures Python's part of a decode step: the engine's time outside the backend, and the event loop's. Linux only."""

import argparse
import random
import socket
import statistics
import time
from contextlib import ExitStack
from pathlib import Path

from llmsrv.system.fast_json import orjson
from tests.server.running import CHAT, Server, serve, user, wait_for

# Streams, tokens of context, and tokens of other conversations in the cache.
CASES = ((1, 0, 0), (32, 0, 0), (1, 4096, 0), (1, 0, 16384))


def open_stream(server: Server, body: dict[str, object]) -> socket.socket:
    """Starts a stream that is never read. The system buffers it, so no client takes the server's cores."""
    data = orjson.dumps(body | {"stream": True, "ignore_eos": True, "temperature": 1.5})
    connection = socket.create_connection((server.base_url.host, server.base_url.port))
    connection.sendall(
        f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
    )
    return connection


def clocks(server: Server) -> list[float]:
    """Returns the steps so far, then the seconds on the wall clock, in the backend and on the event loop's thread."""
    rows = dict(line.rsplit(" ", 1) for line in server.get("/metrics").text.splitlines() if line[0] != "#")
    loop = Path(f"/proc/{server.process.pid}/task/{server.process.pid}/schedstat").read_text().split()[0]
    steps, backend = float(rows["llamacpp:n_decode_total"]), float(rows["llmsrv:backend_seconds_total"])
    return [steps, time.perf_counter(), backend, int(loop) / 1e9]


def measure(server: Server, streams: int, context: int, seconds: float) -> tuple[float, float, float]:
    """Returns the seconds that one step takes, and how many of them are the engine's and the event loop's."""
    with ExitStack() as stack:
        first_tokens = server.metric("llmsrv:first_token_seconds_count")
        for seed in range(streams):
            stack.enter_context(
                open_stream(server, {"messages": user("Tell a story." + " Go" * context), "seed": seed})
            )
        wait_for(lambda: server.metric("llmsrv:first_token_seconds_count") == first_tokens + streams)
        before = clocks(server)
        time.sleep(seconds)
        steps, wall, backend, loop = (now - then for now, then in zip(clocks(server), before, strict=True))
    wait_for(lambda: not server.busy())
    return wall / steps, (wall - backend) / steps, loop / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2)
    options = parser.parse_args()
    rng = random.Random(0)
    with serve(options.model, "-t", -1, "-c", 32768, "--metrics") as server:
        for streams, context, idle in CASES:
            for _ in range(idle // 256):
                server.complete(rng.choices(range(300, 20000), k=256), 0)
            rounds = [measure(server, streams, context, options.seconds) for _ in range(options.rounds)]
            step, engine, loop = (1e6 * statistics.median(column) for column in zip(*rounds, strict=True))
            shares = [(engine + loop) / step for step, engine, loop in rounds]
            print(
                f"{streams} streams, context {context}, {server.metric('llmsrv:kv_pages_idle'):.0f} idle pages: "
                f"step {step:.0f} us, engine {engine:.0f} us, loop {loop:.0f} us; "
                f"{statistics.median(shares):.1%} ({min(shares):.1%} to {max(shares):.1%})",
                flush=True,
            )


if __name__ == "__main__":
    main()
