"""Whom the front admits, on real sockets. Nothing here starts Ray."""

import json
import os
import socket
import ssl
import stat
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from llmsrv.cluster import certificates, joining, tls
from llmsrv.cluster.admission import Admission, RayKeys
from llmsrv.cluster.calls import StageOptions
from llmsrv.cluster.certificates import Authority, token_authority
from llmsrv.cluster.control_socket import ControlSocket, ControlSocketError, Greeting, JoinAnswer, JoinRequest
from llmsrv.cluster.identity import own_identity
from llmsrv.cluster.node_sources import ClosedError
from tests.server.running import wait_for

HOST, TOKEN = "127.0.0.1", "a-token-for-the-tests"


@pytest.fixture(scope="module", autouse=True)
def versions():
    """The same on both ends, whether or not Ray is installed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("llmsrv.cluster.identity.version", lambda name: "1")
        own_identity.cache_clear()
        yield
    own_identity.cache_clear()


def admission_on(listener, keys):
    ray = SimpleNamespace(current=lambda: SimpleNamespace(address="ray:1", ended=False), close=lambda: None)
    return Admission(listener, ray, keys, [HOST], TOKEN, 10, StageOptions())


@pytest.fixture(scope="module")
def front():
    listener, keys = socket.create_server((HOST, 0)), RayKeys()
    with closing(admission_on(listener, keys)):
        yield SimpleNamespace(address=listener.getsockname(), keys=keys)


def join(address, token=TOKEN):
    with socket.create_connection(address) as connection:
        return joining._ask_to_join(ControlSocket(connection), "front:1", token, HOST, StageOptions())


@contextmanager
def other_end(serve):
    """Gives the address of a program that serves one connection, and the future of what it returns."""

    def accept():
        with listener.accept()[0] as connection:
            return serve(connection)

    with socket.create_server((HOST, 0)) as listener, ThreadPoolExecutor(1) as thread:
        yield listener.getsockname(), thread.submit(accept)


def test_the_token_gets_a_worker_rays_secrets(front):
    answer = join(front.address)
    assert (answer.ray_address, answer.ray_token) == ("ray:1", front.keys.token)
    assert answer.ray_credentials.authority == front.keys.head_order(HOST).credentials.authority
    assert answer.ray_token not in repr(answer) and "PRIVATE" not in repr(answer)


def test_closing_ends_every_connection_and_thread_and_frees_the_port():
    before, listener = set(threading.enumerate()), socket.create_server((HOST, 0))
    address, admission = listener.getsockname(), admission_on(listener, RayKeys())
    with (
        socket.create_connection(address) as joined,
        socket.create_connection(address) as silent,
        ThreadPoolExecutor(1) as thread,
    ):
        worker, stranger, waiting = ControlSocket(joined), ControlSocket(silent), thread.submit(admission.node, 0)
        joining._ask_to_join(worker, "front:1", TOKEN, HOST, StageOptions())
        stranger.expect(Greeting)
        admission.close()
        assert isinstance(waiting.exception(), ClosedError)
        for control in (worker, stranger):
            with pytest.raises(ControlSocketError, match="closed"):
                control.expect(dict)
    assert set(threading.enumerate()) <= before
    socket.create_server(address).close()


def test_another_release_is_named_at_both_ends(front, monkeypatch, caplog):
    monkeypatch.setattr(joining, "own_identity", lambda: own_identity() | {"llmsrv": "0.0.1"})
    with pytest.raises(Exception, match=r"the worker has llmsrv 0\.0\.1; install the same"):
        join(front.address)
    assert "the worker has llmsrv 0.0.1" in caplog.text


def test_a_wrong_token_is_named_at_both_ends(front, caplog):
    with pytest.raises(Exception, match=r"its token is not the front's; .* --rpc-token-file"):
        join(front.address, "not-the-token-of-the-front")
    wait_for(lambda: f"refused a worker at {HOST}: its token is not the front's" in caplog.text, 10)


def test_a_stranger_that_accepts_any_front_is_told_nothing(front):
    settings = tls.context(stranger := Authority().issue(), stranger.authority, is_server=False)
    settings.verify_mode = ssl.CERT_NONE
    with socket.create_connection(front.address) as connection:
        control = ControlSocket(connection)
        control.expect(Greeting)
        control.start_tls(settings)
        with pytest.raises(ControlSocketError, match="closed"):
            control.send(JoinRequest(own_identity(), "stranger", HOST, {}))
            control.expect(JoinAnswer)


def test_a_worker_that_does_not_encrypt_is_told_to_upgrade(front, caplog):
    with socket.create_connection(front.address) as connection, connection.makefile("rw") as file:
        assert isinstance(json.loads(file.readline())["llmsrv_front"], str)
        print(json.dumps({"challenge": "1", "proof": "2", "identity": {}, "options": {}}), file=file, flush=True)
        answer = json.loads(file.readline())
    assert "too old to encrypt; install" in answer["refusal"] and answer["refusal"] in caplog.text
    assert not answer["ray_token"] and not answer["ray_credentials"]


@pytest.mark.parametrize(
    ("greeting", "why"),
    [
        (b"", r"rpc-server .* `llmsrv -m MODEL --rpc"),
        (b'{"llmsrv_front":"%s"}\n' % (32 * b"a"), "too old to encrypt; install"),
        (b'{"llmsrv_front":"","tls":true}\n', "did not greet as llmsrv's front does"),
    ],
)
def test_a_worker_sends_nothing_to_another_program_and_says_what_to_run(greeting, why):
    def serve(connection):
        connection.sendall(greeting)
        connection.shutdown(socket.SHUT_WR)
        return connection.recv(1)

    with other_end(serve) as (address, received), pytest.raises(Exception, match=why):
        join(address)
    assert received.result() == b""


def test_a_front_without_the_token_is_shown_no_certificate():
    def serve(connection):
        ControlSocket(connection).send(Greeting(32 * "a", tls=True))
        own = Authority().issue()
        with pytest.raises(ssl.SSLError) as failure:
            tls.TlsStream(connection, tls.context(own, own.authority, is_server=True), 30)
        return failure.value.reason

    with other_end(serve) as (address, reason), pytest.raises(Exception, match="check --join"):
        join(address)
    assert reason.result() == "TLSV1_ALERT_UNKNOWN_CA"  # and not this end's own failure to verify one


def test_bytes_from_before_tls_are_not_taken_for_the_fronts():
    salt = bytes.fromhex(32 * "a")

    def serve(connection):
        connection.sendall(b'{"llmsrv_front":"%s","tls":true}\n{"ray_address":"slipped in"}\n' % salt.hex().encode())
        control, own = ControlSocket(connection), token_authority(TOKEN, salt).issue()
        control.start_tls(tls.context(own, own.authority, is_server=True))
        control.expect(JoinRequest)
        control.send(JoinAnswer(None, "the front's"))

    token_authority(TOKEN, salt)  # once, and not on both threads
    with other_end(serve) as (address, _):
        assert join(address).ray_address == "the front's"


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_a_key_file_is_private_and_goes(monkeypatch, platform):
    if platform == "linux" and sys.platform != "linux":
        pytest.skip("only Linux has files in memory")
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as in conda's Python
    monkeypatch.setattr(certificates, "sys", SimpleNamespace(platform=platform))
    with certificates.private_file("a key") as name:
        path = Path(name)
        assert path.read_text() == "a key\n" and stat.S_IMODE(path.stat().st_mode) == 0o600
        if platform == "linux":
            assert str(path.readlink()).startswith("/memfd:") and not os.get_inheritable(int(path.name))
    assert not path.exists()
