"""The direct connection to an actor. Nothing here starts Ray."""

import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from llmsrv.cluster import actor_socket, tls
from llmsrv.cluster.certificates import Authority
from llmsrv.cluster.codec import MessageError
from tests.server.running import wait_for

HOST = "127.0.0.1"


@pytest.fixture
def actor():
    """It sends each call back."""
    made = SimpleNamespace(front=Authority().issue(), calls=[], ended=threading.Event())

    def answer(call):
        made.calls.append(call.tobytes())
        return call.tobytes()

    made.port, made.certificate = actor_socket.listen(HOST, made.front.authority, answer, made.ended.set)
    made.connect = lambda: actor_socket.connect(HOST, made.port, made.front, made.certificate, 5)
    return made


def test_only_the_front_is_answered_and_its_leaving_is_noticed(actor):
    with pytest.raises(actor_socket.BROKEN):
        stranger = actor_socket.connect(HOST, actor.port, Authority().issue(), actor.certificate, 5)
        stranger.send(b"a stranger's")
        stranger.receive()
    nameless = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    nameless.check_hostname, nameless.verify_mode = False, ssl.CERT_NONE
    with (
        nameless.wrap_socket(socket.create_connection((HOST, actor.port))) as without_certificate,
        pytest.raises(ssl.SSLError, match="certificate required"),
    ):
        without_certificate.recv(1)
    with socket.create_connection((HOST, actor.port)) as other_program:
        other_program.sendall(b"GET / HTTP/1.1\r\n\r\n")

    front = actor.connect()
    front.send(b"step")
    assert front.receive().tobytes() == b"step"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((HOST, actor.port))
    assert not actor.ended.is_set()
    front.shut()
    assert actor.ended.wait(5)
    assert actor.calls == [b"step"]


def test_the_front_calls_no_other_than_its_actor(actor):
    with pytest.raises(ssl.SSLCertVerificationError):
        actor_socket.connect(HOST, actor.port, actor.front, Authority().issue().authority, 5)
    actor.connect().shut()


def test_one_thread_sends_while_another_receives(actor):
    rng, front = np.random.default_rng(1), actor.connect()
    edges = [0, 1, 16376, 16384, tls.PIECE_BYTES - 8, tls.PIECE_BYTES - 7, tls.PIECE_BYTES]
    messages = [rng.bytes(size) for size in [*edges, *rng.integers(0, 40_000, 100), 9 << 20, 9 << 20, 3]]
    with ThreadPoolExecutor(1) as reader:
        answers = reader.submit(lambda: [front.receive().tobytes() for _ in messages])
        for message in messages:
            front.send(message)
        assert answers.result() == messages
    front.shut()


def test_a_message_past_the_limit_is_refused_by_its_length(actor, monkeypatch):
    front = actor.connect()
    front.send(bytes(101))
    wait_for(lambda: actor.calls)
    monkeypatch.setattr(actor_socket, "MOST_MESSAGE_BYTES", 100)
    with pytest.raises(MessageError, match="101 bytes is larger"):
        front.receive()
    front.send(bytes(101))
    assert actor.ended.wait(5) and len(actor.calls) == 1
