"""Times a call to an actor on another node, through Ray and on llmsrv's own socket. Both are encrypted.

`benchmarks.cluster --round-trip` runs this in two network namespaces: as the head node, and as the actor's node.
"""

import argparse
import signal
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from llmsrv.cluster import actor_socket
from llmsrv.cluster.certificates import Authority
from llmsrv.cluster.child_pipe import Start
from llmsrv.cluster.node import start_node

_ROW_BYTES = 4 * 2048  # the hidden state of one token, in a model of about 1B parameters
_LOADS = (("decode of 1 stream", 1, 200), ("decode of 8 streams", 8, 100), ("prefill of 256 tokens", 256, 10))


@ray.remote(num_cpus=0)
class Echo:
    def echo(self, message: bytes) -> bytes:
        return message

    def listen(self, certificate: str) -> tuple[str, int, str]:
        host = ray.util.get_node_ip_address()
        return host, *actor_socket.listen(host, certificate, lambda message: message.tobytes(), lambda: None)


def milliseconds(call: Callable[[], int], size: int, count: int) -> float:
    started = time.perf_counter()
    for _ in range(count):
        assert call() == size
    return 1000 * (time.perf_counter() - started) / count


def compare(own_node: str, rounds: int) -> None:
    while not (others := [node["NodeID"] for node in ray.nodes() if node["NodeID"] != own_node]):
        time.sleep(0.2)
    where = NodeAffinitySchedulingStrategy(others[0], soft=False)
    actor, own = Echo.options(scheduling_strategy=where).remote(), Authority().issue()  # type: ignore[attr-defined]
    host, port, theirs = ray.get(actor.listen.remote(own.authority))
    socket = actor_socket.connect(host, port, own, theirs, 30)

    def through_ray(message: bytes) -> int:
        return len(ray.get(actor.echo.remote(message)))

    def on_own_socket(message: bytes) -> int:
        socket.send(message)
        return len(socket.receive())

    for name, rows, count in _LOADS:
        message = bytes(rows * _ROW_BYTES)
        calls = partial(through_ray, message), partial(on_own_socket, message)
        turns = [[milliseconds(call, len(message), count) for call in calls] for _ in range(rounds + 1)][1:]
        by_ray, by_socket = (
            f"{median(times):.2f} ms ({min(times):.2f} to {max(times):.2f})" for times in zip(*turns, strict=True)
        )
        print(f"call: {name}, {len(message) >> 10} KiB each way: Ray {by_ray}, own socket {by_socket}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address", help="this node's own")
    parser.add_argument("--head", help="the address of the head node, if this is the actor's node")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    node, head = start_node(Start(options.address, options.head, Path(tempfile.mkdtemp())))
    if options.head:
        signal.pause()
    else:
        ray.init(head, log_to_driver=False, configure_logging=False)
        print(f"the head is at {head}")
        compare(node, options.rounds)
        print("done")


if __name__ == "__main__":
    main()
