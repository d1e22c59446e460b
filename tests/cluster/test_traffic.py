"""What someone who records a cluster's network gets."""

import re
import subprocess
import sys

import pytest

from tests.cluster.capture import Capture, encodings_of
from tests.cluster.network import FRONT, TOKEN, WORKERS, client_of, workers_of
from tests.server.running import tokens

pytestmark = pytest.mark.cluster

CONTROL_PORT = 9
CONTROL = f"""
import socket
with socket.create_server(("{FRONT}", {CONTROL_PORT})), socket.create_connection(("{FRONT}", {CONTROL_PORT})) as plain:
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    plain.send(b"sent in the clear, ")
    plain.send(b"in two packets")
"""


def samples_of(path):
    """Gives pieces of the numbers that fill a file's second half."""
    data = path.read_bytes()
    pieces = [data[at : at + 32] for at in range(len(data) // 2, len(data), len(data) // 200)]
    varied = [piece for piece in pieces if len(set(piece)) > 20]
    assert varied
    return varied


def is_tls(stream):
    """Says whether it is a hello and then only encrypted records of TLS 1.3, of which the last may be cut off."""
    at, kinds = 0, b""
    while at + 5 <= len(stream) and stream[at + 1] == 3:
        kinds += stream[at : at + 1]
        at += 5 + int.from_bytes(stream[at + 3 : at + 5])
    return at + 5 > len(stream) and bool(re.fullmatch(rb"\x16\x14?\x17*", kinds))


def test_a_capture_holds_no_token_no_prompt_no_weights_and_no_kv(machines, model, tmp_path):
    addresses, prompt = [FRONT, *WORKERS[:2]], tokens(200, 3)
    capture = Capture(machines, addresses)
    subprocess.run([*machines.inside(FRONT), sys.executable, "-c", CONTROL], check=True)
    (nothing := tmp_path / "no-copy").mkdir()
    for address in WORKERS[:2]:
        machines.worker(address, "-m", nothing)
    front = machines.front(model, [*WORKERS[:2], "local"], "-ts", "1,1,1", "--slot-save-path", tmp_path)
    with client_of(front) as server:
        assert all(each["received_bytes"] for each in workers_of(server)[:2])
        server.complete(prompt, 8, id_slot=0)
        server.slot(0, "save", "saved").raise_for_status()
        server.slot(0, "erase").raise_for_status()
        assert server.slot(1, "restore", "saved").json()["n_computed"] == 0
        (directory,) = front.named("gcs/gcs_server")
        ray_token = directory.environ()["RAY_AUTH_TOKEN"]
        listeners = "".join(
            subprocess.check_output([*machines.inside(each), "ss", "-Hltunp"], text=True) for each in addresses
        )
        traffic = capture.stop()

    secrets = encodings_of(prompt) | {
        "the token": [TOKEN.encode()],
        "Ray's token": [ray_token.encode()],
        "a key": [b"PRIVATE KEY"],
        "weights": samples_of(model),
        "KV": samples_of(tmp_path / "saved"),
        "the control": [b"sent in the clear, in two packets"],
    }
    assert traffic.found(secrets) == ["the control"]

    streams = {ends: stream for ends, stream in traffic.streams.items() if CONTROL_PORT not in (ends[1], ends[3])}
    assert sum(map(len, streams.values())) > model.stat().st_size / 2
    greeting = rb'\A\{"llmsrv_front":"[0-9a-f]{32}","tls":true\}\n'
    plain = {ends: stream[:80] for ends, stream in streams.items() if not is_tls(re.sub(greeting, b"", stream))}
    assert not plain and not traffic.datagrams
    # A port that nothing called must be one of Ray's gRPC servers too, and not an agent's HTTP.
    owners = set(re.findall(r'users:\(\("([^"]+)"', listeners))
    assert owners == {"gcs_server", "raylet", "ray::LlmsrvWork", front.process.name()}
