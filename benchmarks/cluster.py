"""Races two one-thread stages against one one-thread process, on this machine. It needs root, for its namespaces."""

import argparse
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from llmsrv.cluster.admission import RayKeys
from llmsrv.cluster.children import ray_environment
from tests.cluster.network import FRONT, WORKERS, Network, Program, client_of, workers_of
from tests.server.running import COMMAND, Server, serve, together, tokens

SAMPLING = {"temperature": 1.5, "seed": 1, "ignore_eos": True}


def decode(server: Server, turn: int) -> float:
    times = [
        time.perf_counter() for _ in server.events("/completion", prompt=tokens(16, turn), n_predict=64, **SAMPLING)
    ]
    return 63 / (times[-1] - times[0])


def crowd(server: Server, turn: int) -> float:
    started = time.perf_counter()
    prompts = [tokens(16, 16 * turn + stream + 100) for stream in range(16)]
    together(lambda prompt: server.call("/completion", prompt=prompt, n_predict=48, **SAMPLING), prompts)
    return 16 * 48 / (time.perf_counter() - started)


def race(network: Network, model: Path, rounds: int) -> None:
    flags = "-c", 4096, "-np", 16, "--draft-max", 0, "--no-cache-prompt"
    for address in WORKERS[:2]:
        network.worker(address)
    with (
        serve(model, *flags) as alone,
        serve(model, *flags, "-t", 2) as threaded,  # shows what a second core is worth on this machine
        client_of(network.front(model, WORKERS[:2], *flags)) as split,
    ):
        print("layers:", [each["n_layers"] for each in workers_of(split)])
        for work in (decode, crowd):
            turns = [[work(server, turn) for server in (split, alone, threaded)] for turn in range(rounds + 1)][1:]
            stages, one_thread, two_threads = zip(*turns, strict=True)
            print(f"{work.__name__}: one thread {median(one_thread):.1f} tok/s")
            for name, speeds in (("two stages", stages), ("two threads", two_threads)):
                ratios = sorted(a / b for a, b in zip(speeds, one_thread, strict=True))
                print(
                    f"  {name} {median(speeds):.1f}, ratio {median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
                )


def compare_calls(network: Network, rounds: int) -> None:
    """Prints the time of one call to an actor through Ray, and on llmsrv's own socket."""

    def start(address: str, *flags: object) -> Program:
        variables = ray_environment(keys.head_order(address), files)
        env = {name: value for name, value in variables.items() if name.startswith("RAY_")}
        words = sys.executable, "-u", "-m", "benchmarks.cluster_calls", address, *flags
        program: Program = network.start(address, *words, PYTHONPATH=str(Path(__file__).parents[1]), **env)
        return program

    keys = RayKeys()
    with ExitStack() as files:
        head = start(FRONT, "--rounds", rounds)
        start(WORKERS[0], "--head", head.says(r"the head is at (\S+)")[1])
        head.says("(?m)^done", 600)
        network.stop_all()
    print(*(line for line in head.log.splitlines() if line.startswith("call: ")), sep="\n")


def round_trip(network: Network, model: Path, rounds: int) -> None:
    """Prints the time of a step over two stages that neither spends in its backend."""

    def overhead(prompt: list[int], steps: int) -> float:
        busy = sum(each["busy_seconds"] for each in workers_of(server))
        started = time.perf_counter()
        server.call("/completion", prompt=prompt, n_predict=steps, **SAMPLING)
        seconds = time.perf_counter() - started
        return 1000 * (seconds + busy - sum(each["busy_seconds"] for each in workers_of(server))) / steps

    for address in WORKERS[:2]:
        network.worker(address)
    flags = "-c", 4096, "-b", 512, "--draft-max", 0, "--no-cache-prompt"
    with client_of(network.front(model, WORKERS[:2], *flags)) as server:
        for name, length, steps in (("decode", 1, 128), ("prefill of 256 tokens, with its HTTP request", 256, 1)):
            times = sorted([overhead(tokens(length, turn), steps) for turn in range(rounds + 1)][1:])
            print(f"{name}: {median(times):.2f} ms a step ({times[0]:.2f} to {times[-1]:.2f})")


def soak(network: Network, model: Path, seconds: int, batch: int) -> None:
    for address in WORKERS:
        network.worker(address)
    flags = "--host", "127.0.0.1", "--parallel", 8, "-b", batch, "-dt", 0.15, "-c", 4096
    front = network.front(model, WORKERS, *flags)
    front.says(r"ready +http")
    load = "bench", "http://127.0.0.1:8080", "--concurrency", "8", "--duration", str(seconds)
    subprocess.run([*network.inside(FRONT), *COMMAND, *load], check=True)
    complaints = [line for line in front.log.splitlines() if line.split()[1:2] != ["I"]]
    print(f"{len(complaints)} warnings or errors in the front's log", *complaints, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--soak", type=int, metavar="SECONDS", help="run `llmsrv bench` over three workers instead")
    parser.add_argument(
        "--round-trip",
        action="store_true",
        help="time a call through Ray against llmsrv's own socket, and a step outside the backends, instead",
    )
    parser.add_argument("-b", type=int, default=512, help="the soak's batch size")
    options = parser.parse_args()
    with Network() as network:
        if options.soak:
            soak(network, options.model.absolute(), options.soak, options.b)
        elif options.round_trip:
            compare_calls(network, options.rounds)
            round_trip(network, options.model.absolute(), options.rounds)
        else:
            race(network, options.model.absolute(), options.rounds)


if __name__ == "__main__":
    main()
