"""Who may join a cluster, and what it listens on and talks to."""

import re
import stat
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from llmsrv import __version__
from llmsrv.cluster.certificates import Authority
from tests.cluster.capture import Capture, encodings_of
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
        worker.says(f"(refused this worker|cannot join \\S+): {re.escape(message)}")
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

        # Ray's own ports want both its token and a certificate from its authority.
        (directory,) = front.named("gcs/gcs_server")
        right = {name: value for name, value in directory.environ().items() if re.match("RAY_(AUTH|TLS|USE_TLS)", name)}
        key = Path(right["RAY_TLS_SERVER_KEY"])
        assert stat.S_IMODE(key.stat().st_mode) == 0o600 and str(key.readlink()).startswith("/memfd:")
        files = [path for path in machines.folder.rglob("*") if path.is_file()]
        assert files and not [path for path in files if b"PRIVATE KEY" in path.read_bytes()]
        assert {stat.S_IMODE(path.stat().st_mode) for path in machines.folder.glob("llmsrv-*")} == {0o700}
        stranger = Authority().issue(WORKERS[1])
        (tmp_path / "stranger").write_text(stranger.key + stranger.certificate)
        sockets = subprocess.check_output([*machines.inside(FRONT), "ss", "-Hltnp"], text=True)
        port = re.search(r":(\d+) .*gcs_server", sockets)[1]
        script = f"import ray._raylet as r; r.GcsClient('{FRONT}:{port}').get_all_node_info(5); print('entered')"
        for change in (
            {},
            {"RAY_AUTH_TOKEN": token},
            {"RAY_USE_TLS": "0"},
            dict.fromkeys(["RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY"], str(tmp_path / "stranger")),
        ):
            env = right | change | {"RAY_py_gcs_connect_timeout_s": "2"}
            client = machines.start(WORKERS[1], sys.executable, "-c", script, **env)
            outcome = client.says("(?mi)^entered|authenticat|Failed to connect to GCS")[0]
            assert (outcome == "entered") == (not change), client.log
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
    capture = Capture(machines, [FRONT, WORKERS[0]])
    front = machines.front(model, [WORKERS[0], "local"], *flags)
    with client_of(front) as server:
        assert bits(server.complete(tokens(40, 1), 8)) == expected
        node.actor().kill()
        assert bits(server.complete(tokens(40, 1), 8)) == expected
    # This Ray has no TLS, so the capture shows its calls, and nothing of ours in them but certificates.
    secrets = encodings_of(tokens(40, 1)) | {"a key": [b"PRIVATE KEY"], "a certificate": [b"BEGIN CERTIFICATE"]}
    assert capture.stop().found(secrets) == ["a certificate"]
    front.says("own links, which carry its token, are plain")
    front.stop()
    wait_for(lambda: not node.named("ray::LlmsrvWorker"))
    assert node.alive
