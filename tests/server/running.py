"""A real llmsrv process on a real socket."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx

CHAT = "/v1/chat/completions"
COMMAND = [sys.executable, "-m", "llmsrv"]


def environment(**more):
    return {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")} | more


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


class Server(httpx.Client):
    process: subprocess.Popen
    log_path: Path

    @property
    def url(self):
        return str(self.base_url).rstrip("/")

    @property
    def log(self):
        return self.log_path.read_text()

    def call(self, route, /, **body):
        reply = self.post(route, json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def refusal(self, route, status=400, /, **body):
        reply = self.post(route, json=body)
        assert reply.status_code == status == reply.json()["error"]["code"], reply.text
        return reply.json()["error"]["message"]

    def complete(self, prompt, count, **more):
        """Greedy, with everything that must be exact."""
        body = {"n_predict": count, "temperature": 0, "ignore_eos": True, "n_probs": 3, "return_tokens": True}
        return self.call("/completion", prompt=prompt, **body | more)

    def events(self, route, /, **body):
        with self.stream("POST", route, json=body | {"stream": True}) as reply:
            assert reply.status_code == 200, reply.read()
            for line in reply.iter_lines():
                if line.startswith("data: "):
                    yield "[DONE]" if line == "data: [DONE]" else json.loads(line[6:])

    @contextmanager
    def endless_stream(self, **more):
        """Holds a slot until the block ends. The server needs --context-shift."""
        events = self.events("/completion", prompt="one", ignore_eos=True, **more)
        next(events)
        try:
            yield events
        finally:
            events.close()

    def slot(self, number, action, filename=None):
        return self.post(f"/slots/{number}", params={"action": action}, json={"filename": filename})

    def metric(self, name):
        return float(re.search(rf"^{re.escape(name)} (\S+)$", self.get("/metrics").text, re.MULTILINE)[1])

    def queued(self):
        return self.get("/slots/overview").json()["n_queued"]

    def busy(self):
        return sum(slot["is_processing"] for slot in self.get("/slots").json())


@contextmanager
def serve(model, *flags, env=None, command=COMMAND, start_seconds=60, **client_options):
    words = [*command, "-m", model, "--port", 0, "-t", 1, *flags]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(list(map(str, words)), stdout=log, stderr=log, env=environment(**env or {}))
        try:
            path = Path(log.name)
            ready = wait_for(
                lambda: re.search(r'ready +([^\s"]+)["\n]', path.read_text()) or process.poll() is not None,
                start_seconds,
            )
            assert process.poll() is None, path.read_text()
            url = "http://localhost" if ready[1].startswith("unix:") else ready[1]
            limits = httpx.Limits(max_connections=None)
            with Server(base_url=url, timeout=120, limits=limits, trust_env=False, **client_options) as server:
                server.process, server.log_path = process, path
                yield server
            assert "Traceback" not in server.log, server.log[-4000:]
        finally:
            process.send_signal(signal.SIGTERM)
            try:
                process.wait(30)
            finally:
                process.kill()


def together(function, items):
    items = list(items)
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def user(text):
    return [{"role": "user", "content": text}]


def force(text):
    """A grammar that admits only this text."""
    return f"root ::= {json.dumps(text, ensure_ascii=False)}"


def tokens(count, seed):
    """For the tiny model."""
    return [3 + (seed * 37 + at * at * 5 + at) % 300 for at in range(count)]


def bits(result):
    assert result["tokens"]
    return result["tokens"], result["completion_probabilities"]
