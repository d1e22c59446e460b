"""Against a real llmsrv, and with servers that the command starts."""

import json
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.server.running import COMMAND, environment, serve, wait_for
from tests.tiny import write_gguf

KEY = "s3cret"
SHORT = "--prompt-tokens", 8, "--max-tokens", 12
# It notes its id, and then acts as its mode says.
PRETEND = f"""
import os, sys, time
sys.path.insert(0, {str(Path(__file__).parent)!r})
import mock
port, mode, notes = sys.argv[1:]
def note(what):
    with open(notes, "a") as file:
        print(what, mode, os.getpid(), file=file)
def reply(_):
    if mode == "hangs":
        note("asked")
        time.sleep(600)
    return os._exit(3) if mode == "dies" else mock.WHOLE
note("started")
print("last words", flush=True)
if mode == "deaf":
    time.sleep(600)
with mock.mock(reply, port=int(port)):
    time.sleep(600)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("model") / "tiny.gguf", context=2048)


@pytest.fixture(scope="module")
def server(model):
    flags = "-np", 4, "--metrics", "--api-key", KEY, "--api-prefix", "/llm", "-a", "tiny"
    with serve(model, *flags, headers={"X-Api-Key": KEY}) as running:
        yield running


class Pretenders:
    def __init__(self, folder):
        self._notes = folder / "notes"
        self._notes.touch()

    def flags(self, mode, *wrapper):
        return "--server", mode, shlex.join([*wrapper, sys.executable, "-c", PRETEND, "{port}", mode, str(self._notes)])

    def noted(self, what="started"):
        return [line.split()[1:] for line in self._notes.read_text().splitlines() if line.startswith(what)]

    def all_gone(self):
        def gone(pid):
            try:
                return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        return wait_for(lambda: all(gone(int(pid)) for _, pid in self.noted()), 10)


@pytest.fixture
def pretend(tmp_path):
    return Pretenders(tmp_path)


@pytest.mark.parametrize("api", ["chat", "completions"])
def test_its_counts_agree_with_the_servers_own(bench, server, api):
    names = "llamacpp:tokens_predicted_total", "llamacpp:prompt_tokens_total", "llmsrv:prompt_tokens_cached_total"
    before = [server.metric(name) for name in names]
    flags = "--api", api, "--concurrency", 4, "--requests", 6, "--warmup", 0, "--prompt-tokens", 8, "--max-tokens", 200
    run = bench(f"{server.url}/v1", "--api-key", KEY, *flags)
    generated, computed, cached = (server.metric(name) - was for name, was in zip(names, before, strict=True))
    figures = run.figures
    assert (run.status, run.results[0]["model"], run.results[0]["kv_source"]) == (0, "tiny", "/metrics")
    assert figures["generated_tokens"] == generated == 6 * 200
    assert (figures["prompt_tokens"], figures["cached_tokens"]) == (computed + cached, cached)
    assert KEY not in json.dumps(run.document)


@pytest.mark.slow
def test_it_reaches_a_socket_file(bench, tmp_path):
    address = tmp_path / "s.sock"
    with serve(write_gguf(tmp_path / "tiny.gguf"), "--host", address, "--api-prefix", "/llm"):
        run = bench(f"{address}/llm", "--requests", 2, *SHORT)
    assert (run.status, run.figures["generated_tokens"]) == (0, 24)


def test_only_a_shared_prefix_is_cached(bench, server):
    flags = server.url, "--api-key", KEY, "--api", "completions", "--prompt-tokens", 30, "--max-tokens", 1
    fresh, shared = bench(*flags).figures, bench(*flags, "--shared-prefix", 100).figures
    assert fresh["cached_tokens"] < 0.2 * fresh["prompt_tokens"]
    assert shared["cached_tokens"] > 0.4 * shared["prompt_tokens"]


def test_refusals_give_the_servers_reason(bench, server):
    keyless, long = bench(server.url), bench(server.url, "--api-key", KEY, "--prompt-tokens", 3000, "--requests", 1)
    assert keyless.status == 1 and "HTTP 401" in keyless.err and "--api-key" in keyless.err
    assert long.status == 1 and "exceeds the available context size" in long.out


@pytest.mark.slow
def test_it_starts_and_stops_a_real_llmsrv(bench, model):
    before = psutil.Process().children()
    command = shlex.join([*COMMAND, "-m", str(model), "-t", "1", "--port", "{port}", "--api-key", KEY])
    run = bench("--server", "ours", command, "--api-key", KEY, *SHORT)
    assert (run.status, run.figures["generated_tokens"]) == (0, 4 * 12)
    assert psutil.Process().children() == before and KEY not in json.dumps(run.document)


def test_servers_take_turns(bench, pretend):
    run = bench(*pretend.flags("a"), *pretend.flags("b"), "--rounds", 2, "--concurrency", "1,2")
    assert [mode for mode, _ in pretend.noted()] == ["a", "b", "b", "a"] and pretend.all_gone()
    rows = [(each["server"], each["concurrency"], len(each["rounds"])) for each in run.results]
    assert rows == [("a", 1, 2), ("b", 1, 2), ("a", 2, 2), ("b", 2, 2)] and "spread" in run.out


def test_a_failed_start_shows_the_end_of_the_log(bench):
    run = bench("--server", "bad", "sh -c 'seq 100; echo no such model >&2; exit 7' {port}")
    assert run.status == 1 and "bad exited with status 7 before it was ready" in run.err
    assert run.err.endswith("  100\n  no such model\n") and "  50\n" not in run.err


def test_one_that_never_listens_is_stopped(bench, pretend):
    run = bench(*pretend.flags("deaf"), "--start-timeout", 0.3)
    assert run.status == 1 and "--start-timeout" in run.err and pretend.all_gone()


def test_one_that_dies_is_reported_with_what_was_measured(bench, pretend):
    run = bench(*pretend.flags("a"), *pretend.flags("dies"), "--rounds", 2)
    assert "dies exited with status 3" in run.err and "last words" in run.err
    assert (run.status, run.document["complete"], run.figures["failed"]) == (1, False, 0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_server_and_what_it_started(pretend, number):
    words = [*COMMAND, "bench", *pretend.flags("a"), *pretend.flags("hangs", "sh", "-c", '"$@"; true', "sh")]
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment()
    ) as process:
        try:
            wait_for(lambda: pretend.noted("asked"))
        finally:
            process.send_signal(number)
        out, err = process.communicate()
    assert process.returncode == 128 + number and pretend.all_gone()
    assert "Decode tok/s" in out and "Traceback" not in err
