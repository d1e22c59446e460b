"""Starts, pings and ends the actors for the front. It is Ray's driver, and runs as a program of its own."""

import json
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from llmsrv.cluster.child_pipe import Pipe, Reply, Request, Start, Started
from llmsrv.cluster.node import run_as_child, start_node

# Each call's number and the reference to its answer, for one actor. None ends them.
Answers = SimpleQueue[tuple[int, Any] | None]


# Ray sends this class's code to the node, so the first ping is answered whichever llmsrv is installed there.
@ray.remote(num_cpus=0)
class LlmsrvWorker:
    def __init__(self) -> None:
        from llmsrv.cluster.stage import Stage

        self._stage = Stage()

    def listen(self, certificate: str) -> bytes:
        return self._stage.listen(ray.util.get_node_ip_address(), certificate)

    def ping(self, seconds: str) -> bytes:
        return self._stage.ping(seconds)


class _Driver:
    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self._sending = threading.Lock()
        self._actors: dict[int, tuple[Any, Answers]] = {}

    def serve(self) -> None:
        while True:
            verb, actor, number, argument = self._pipe.receive(Request)
            if actor is None:
                threading.Thread(target=self._list_nodes, args=(number,), daemon=True).start()
            elif verb == "spawn":
                self._spawn(actor, argument)
            elif verb == "kill":
                threading.Thread(target=self._kill, args=self._actors.pop(actor), daemon=True).start()
            elif actor in self._actors:
                handle, answers = self._actors[actor]
                answers.put((number, getattr(handle, verb).remote(argument)))

    def _spawn(self, actor: int, node: str) -> None:
        where = NodeAffinitySchedulingStrategy(node, soft=False)
        answers: Answers = SimpleQueue()
        self._actors[actor] = LlmsrvWorker.options(scheduling_strategy=where).remote(), answers  # type: ignore[attr-defined]
        threading.Thread(target=self._answer, args=(answers,), daemon=True).start()

    def _kill(self, handle: Any, answers: Answers) -> None:
        answers.put(None)
        with suppress(Exception):
            ray.kill(handle)

    def _list_nodes(self, number: int) -> None:
        keys = "NodeID", "NodeManagerAddress", "NodeManagerHostname"
        nodes = [[node[key] for key in keys] for node in ray.nodes() if node["Alive"]]
        self._send(Reply(number, None, json.dumps(nodes).encode()))

    def _answer(self, answers: Answers) -> None:
        """Passes one actor's answers on, in the order of the calls."""
        for number, reference in iter(answers.get, None):
            try:
                self._send(Reply(number, None, ray.get(reference)))
            except Exception as error:
                self._send(Reply(number, _cause(error), b""))

    def _send(self, reply: Reply) -> None:
        with self._sending, suppress(OSError):
            self._pipe.send(reply)


def _cause(error: Exception) -> str:
    last_line = ["", *str(error).strip().splitlines()][-1].strip()
    if "ModuleNotFoundError" in last_line:
        return f"its Python lacks llmsrv or a part of it ({last_line}); install it where Ray is"
    if isinstance(error, ray.exceptions.RayActorError) and not error.actor_init_failed:
        return "its process ended"
    return last_line[:300]


def _serve(pipe: Pipe, order: Start) -> None:
    address = order.cluster_address
    if address is None:
        _, address = start_node(order)
    ray.init(address, log_to_driver=False, configure_logging=False)
    context = ray.get_runtime_context()
    pipe.send(Started(None, context.get_node_id(), context.gcs_address))
    _Driver(pipe).serve()


if __name__ == "__main__":
    run_as_child(_serve)
