"""Starts Ray's processes on one machine. As a program, it is a worker's node.

This is the only module that uses Ray's private API, and the reason why Ray is pinned to one minor version. The public
ways to start a node, `ray.init()` and `ray start`, always start three more processes, and have no option against that:
an API server, which asks cloud providers' metadata addresses even when the dashboard and usage reports are off, and two
agents, whose HTTP ports have no TLS. So this builds the `Node` that both of them build, without those three.
"""

import logging
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil
import ray
from ray._private import services
from ray._private.node import Node
from ray._private.parameter import RayParams

from llmsrv.cluster.child_pipe import Pipe, Start, Started

_RAY_FOLDER = "r"  # Ray opens its folder to every user, so that lies inside a private one
_LEAST_STORE_BYTES = 80 << 20
_raylet: Any = ray._raylet
_AGENT_PORTS = (
    _raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME,
    _raylet.METRICS_AGENT_PORT_NAME,
    _raylet.METRICS_EXPORT_PORT_NAME,
    _raylet.RUNTIME_ENV_AGENT_PORT_NAME,
)


class _QuietNode(Node):  # type: ignore[misc]
    def start_api_server(self, **_: object) -> None:
        """Leaves the API server out."""

    def start_raylet(self, *arguments: object, **options: object) -> None:
        """Starts the raylet with an idle process in the place of each agent."""
        for name in _AGENT_PORTS:
            _raylet.persist_port(self.get_session_dir_path(), self.node_id, name, -1)  # the raylet waits for these
        command = [sys.executable, "-P", "-m", "llmsrv.cluster.idle_agent"]
        # Ray calls this for the first words of each agent's command, and otherwise only for the API server's.
        services._build_python_executable_command_memory_profileable = lambda *_: command
        super().start_raylet(*arguments, **options)


def start_node(order: Start) -> tuple[str, str]:
    """Starts a node that this process ends with, and gives its id and its cluster's address."""
    for name in ("RAY_RUNTIME_ENV_HOOK", "RAY_JOB_CONFIG_JSON_ENV_VAR"):  # another Ray's, which would need an agent
        os.environ.pop(name, None)
    parameters = RayParams(
        node_ip_address=order.own_address,
        gcs_address=order.cluster_address,
        num_cpus=0,
        num_gpus=0,
        resources={"TPU": 0},  # counting them may ask Google's metadata server
        object_store_memory=_LEAST_STORE_BYTES,
        temp_dir=str(order.folder / _RAY_FOLDER),
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
    )
    node = _QuietNode(parameters, head=order.cluster_address is None, shutdown_at_exit=False, spawn_reaper=True)
    threading.Thread(target=_leave_with, args=(node, order.folder), daemon=True).start()
    return node.node_id, node.gcs_address


def run_as_child(serve: Callable[[Pipe, Start], None]) -> NoReturn:
    """Runs `serve`, which answers the parent's first message and goes on until the pipe closes, and then exits."""
    logging.basicConfig(level=logging.WARNING)
    pipe = Pipe(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or Ray's processes would keep the pipe open
    order = pipe.receive(Start)
    try:
        serve(pipe, order)
    except Exception as error:
        with suppress(OSError):
            pipe.send(Started(" ".join(str(error).split())[:400] or type(error).__name__))
    _leave(order.folder)


def _leave_with(node: Any, folder: Path) -> None:
    while not node.dead_processes():
        time.sleep(0.5)
    _leave(folder)


def _leave(folder: Path) -> NoReturn:
    family = psutil.Process().children(recursive=True)
    for process in family:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(family, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _serve(pipe: Pipe, order: Start) -> None:
    node_id, _ = start_node(order)
    pipe.send(Started(None, node_id))
    pipe.poll(None)


if __name__ == "__main__":
    run_as_child(_serve)
