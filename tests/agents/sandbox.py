"""Runs an agent and its server in a network namespace with only loopback, with a new home and a clean environment."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.actor import write_actor
from tests.chat.cases import published_source
from tests.cluster.network import Program
from tests.server.running import COMMAND, serve

CONTEXT = 131072
TEMPLATE = "Qwen3.5-4B"


class Sandbox:
    def __init__(self, folder, inside):
        self._inside = inside
        self.home, self.work = folder / "home", folder / "work"
        self.home.mkdir()
        self.work.mkdir()

    @contextmanager
    def server(self, script, context=CONTEXT):
        model = write_actor(self.home / "actor.gguf", script, template=published_source(TEMPLATE), context=context)
        with self.serve(model, "-c", context, "-np", 2, "-t", 2, "--sse-ping-interval", 1) as server:
            yield server

    def serve(self, model, *flags):
        return serve(model, *flags, command=[*self._inside, *COMMAND])

    def write(self, name, text):
        (path := self.home / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def run(self, *words, status=0, **variables):
        """Runs a program in the work folder to its end, and gives its output."""
        env = {"PATH": os.defpath + ":/usr/sbin:/sbin", "HOME": str(self.home), "LANG": "C.UTF-8"} | variables
        there = ["sh", "-c", 'cd "$0" && exec "$@" </dev/null', self.work]
        program = Program([*self._inside, *there, *words], self.home / "output.log", env)
        try:
            ended = program.process.wait(600)
        finally:
            program.stop()
        assert ended == status, program.log
        return program.log


@contextmanager
def sandbox_in(folder: Path):
    if sys.platform != "linux" or os.geteuid():
        pytest.skip("only root on Linux can make the network namespace that keeps an agent in")
    name = f"llmsrv-{os.getpid()}-agents"
    subprocess.run(["ip", "netns", "add", name], check=True)
    try:
        subprocess.run(["ip", "-n", name, "link", "set", "lo", "up"], check=True)
        yield Sandbox(folder, ["ip", "netns", "exec", name])
    finally:
        subprocess.run(["ip", "netns", "delete", name], check=True)


def prompts_of(server):
    """Gives the length of each prompt that the server has answered, and how much of it came from the cache."""
    return [
        (int(read), int(cached)) for read, cached in re.findall(r"prefill of (\d+) tokens \((\d+) cached", server.log)
    ]
