"""The direct connection to an actor. Nothing here starts Ray."""

import socket
import threading

import pytest

from llmsrv_ray import conduit

HOST, KEY = "127.0.0.1", b"made for this connection"


def test_only_the_holder_of_the_key_is_answered_and_its_leaving_is_noticed():
    calls, ended = [], threading.Event()
    port = conduit.listen(HOST, KEY, lambda call: calls.append(call) or call.upper(), ended.set)
    with pytest.raises(conduit.BROKEN):
        conduit.connect(HOST, port, b"another key", 5)
    with socket.create_connection((HOST, port)) as other_program:
        other_program.sendall(b"GET / HTTP/1.1\r\n\r\n")

    with conduit.connect(HOST, port, KEY, 5) as front:
        front.send_bytes(b"step")
        assert front.recv_bytes() == b"STEP"
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((HOST, port))
        assert not ended.is_set()
    assert ended.wait(5)
    assert calls == [b"step"]
