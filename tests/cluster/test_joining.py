"""Who may join a cluster, and what it listens on and talks to."""

import re
import stat
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from llmsrv import __version__
from tests.cluster.network import FRONT, TOKEN, WORKERS, as_version, client_of, states_of
from tests.server.running import COMMAND, bits, serve, tokens, wait_for

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def expected(model):
    with serve(model) as alone:
        return bits(alone.complete(tokens(40, 1), 8))


def test_wrong_workers_are_refused_with_both_ends_alive(machines, model, expected, tmp_path):
    front, token_file = machines.front(model, WORKERS[:1], token=None), tmp_path / "token"
    own_token = Path(front.says(r"FILE is a copy of (\S+)")[1])
    assert f"llmsrv worker --join {FRONT}:8079 --rpc-token-file FILE" in front.log
    assert stat.S_IMODE(own_token.stat().st_mode) == 0o600
    token_file.write_text("not-the-token-of-the-front")
    token = own_token.read_text().strip()
    refusals = {
        machines.worker(WORKERS[0], "--rpc-token-file", token_file, token=None): "its token is not the front's",
        machines.worker(WORKERS[0], token=token, command=as_version("0.0.1")): (
            f"the front has llmsrv {__version__}, and the worker has llmsrv 0.0.1"
        ),
        machines.worker(WORKERS[1], token=token): f"--rpc names neither {WORKERS[1]}",
    }
    for worker, message in refusals.items():
        worker.says(f"refused this worker: {re.escape(message)}")
        front.says(f"refused a worker at \\S+ {re.escape(message)}")
        assert worker.family() == [worker.process]
    with httpx.Client(transport=httpx.HTTPTransport(uds=str(front.socket_path)), trust_env=False) as early:
        assert early.get("http://localhost/health").json()["error"]["message"].endswith(f"waiting for {WORKERS[0]}")
    unwritable = machines.worker(WORKERS[0], "--cache-path", token_file / "cache", token=token)
    unwritable.says("give another --cache-path")

    token_file.write_text(token)
    with client_of(front) as server:
        assert bits(server.complete(tokens(40, 1), 8)) == expected
        assert all(worker.alive and token not in worker.log for worker in refusals) and token not in front.log

        # Ray's own ports want the token too.
        sockets = subprocess.check_output([*machines.inside(FRONT), "ss", "-Hltnp"], text=True)
        port = re.search(r":(\d+) .*gcs_server", sockets)[1]
        script = f"import ray._raylet as r; r.GcsClient('{FRONT}:{port}').get_all_node_info(5); print('entered')"
        for given, outcome in ((token, "(?m)^entered"), (TOKEN, "(?i)authenticat")):
            env = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": given, "RAY_py_gcs_connect_timeout_s": "2"}
            assert machines.start(WORKERS[1], sys.executable, "-c", script, **env).says(outcome)
        assert states_of(server) == ["ready"]


def test_on_one_machine_nothing_listens_or_calls_beyond_loopback(machines, model, expected, tmp_path):
    def traced(name):
        return ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect", "-o", tmp_path / name, *COMMAND]

    front = machines.front(model, ["local", "localhost"], "-ts", "1,1", token=None, command=traced("front"))
    front.says("--join 127.0.0.1:8079")
    worker = machines.worker(FRONT, token=None, command=traced("worker"), join="localhost")
    with client_of(front) as server:
        assert bits(server.complete(tokens(40, 1), 8)) == expected
        sockets = subprocess.check_output([*machines.inside(FRONT), "ss", "-Hltun"], text=True).splitlines()
        assert len(sockets) > 3 and all("127.0.0.1" in line.split()[4] for line in sockets), sockets
    for program in (front, worker):
        program.process.children()[0].terminate()  # strace passes no signal on
        program.process.wait(15)
    calls = "".join((tmp_path / name).read_text() for name in ("front", "worker"))
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', calls))
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def test_an_existing_cluster(machines, model, expected):
    def ray_start(address, *flags):
        home = machines.home(address)
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray looks for a cloud
        words = "start", "--block", "--node-ip-address", address, "--num-cpus", 0, "--object-store-memory", 80 << 20
        env = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": TOKEN, "RAY_USAGE_STATS_ENABLED": "0", "HOME": str(home)}
        env |= {"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0", "PYTHONUNBUFFERED": "1"}
        node = machines.start(address, Path(sys.executable).with_name("ray"), *words, *flags, **env)
        node.says("Ray runtime started")
        return node

    ray_start(FRONT, "--head", "--port", 6379, "--include-dashboard=false")
    node = ray_start(WORKERS[0], "--address", f"{FRONT}:6379")
    flags = "--ray-address", f"{FRONT}:6379", "-ts", "1,1"
    refused = machines.front(model, WORKERS[:1] * 2, *flags, token="not-the-token-of-the-cluster")
    refused.says("with its token in --rpc-token")
    front = machines.front(model, [WORKERS[0], "local"], *flags)
    with client_of(front) as server:
        assert bits(server.complete(tokens(40, 1), 8)) == expected
        node.actor().kill()
        assert bits(server.complete(tokens(40, 1), 8)) == expected
    front.stop()
    wait_for(lambda: not node.named("ray::LlmsrvWorker"))
    assert node.alive
