"""Clients that hang up, stall or crowd. These also hold what llmsrv assumes of the pinned Hypercorn."""

import json
import socket
from contextlib import ExitStack

import h2.connection
import h2.events
import psutil
import pytest

from tests.server.running import COMMAND, serve, wait_for

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
FILES = 256


@pytest.fixture(scope="module")
def server(tiny_model):
    limited = ["sh", "-c", f'ulimit -n {FILES} && exec "$@"', "sh", *COMMAND]
    with serve(tiny_model, "--context-shift", "--request-memory", 128, command=limited) as running:
        yield running


def connect(server):
    return socket.create_connection((server.base_url.host, server.base_url.port), 30)


def test_a_socket_that_its_client_closed_is_closed(server):
    process = psutil.Process(server.process.pid)
    before = process.num_fds()
    for _ in range(50):
        with connect(server) as connection:
            connection.sendall(HEALTH)
            assert connection.recv(4096).startswith(b"HTTP/1.1 200")
    wait_for(lambda: process.num_fds() <= before, 30)  # an idle connection lasts for 75


def test_idle_connections_make_way_and_a_stream_does_not(server):
    with server.endless_stream() as events, ExitStack() as stack:
        idle = [stack.enter_context(connect(server)) for _ in range(FILES + 50)]
        with connect(server) as newest:
            newest.sendall(HEALTH)
            assert newest.recv(4096).startswith(b"HTTP/1.1 200")
        assert idle[0].recv(1) == b"" and server.busy() == 1 and next(events)["tokens"]


def test_paused_uploads_share_a_budget_and_the_costliest_is_refused(server):
    head = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 20000000\r\n\r\n"
    with connect(server) as first, connect(server) as second:
        for connection in (first, second):
            connection.sendall(head + b" " * 19_999_998)
        assert server.call("/tokenize", content="a", padding=" " * 1_000_000)["tokens"]
        for connection in (first, second):
            connection.sendall(b"{}")
        assert first.recv(4096).startswith(b"HTTP/1.1 503") and second.recv(4096).startswith(b"HTTP/1.1 200")


def test_an_http2_stream_that_is_not_read_is_reset_and_its_connection_lives_on(tiny_model):
    def ask(number, method, path):
        fields = {":method": method, ":path": path, ":scheme": "http", ":authority": "localhost"}
        client.send_headers(number, list(fields.items()), end_stream=method == "GET")

    def read_until(kind, number):
        connection.sendall(client.data_to_send())
        while True:
            data = connection.recv(65536)
            assert data
            for event in client.receive_data(data):
                if isinstance(event, kind) and event.stream_id == number:
                    return event

    with serve(tiny_model, "--context-shift", "--timeout", 1) as server, connect(server) as connection:
        client = h2.connection.H2Connection()
        client.initiate_connection()
        ask(1, "POST", "/completion")
        body = {"prompt": "one", "n_probs": 100, "stream": True, "ignore_eos": True}
        client.send_data(1, json.dumps(body).encode(), end_stream=True)
        read_until(h2.events.StreamReset, 1)  # no window is ever given back
        wait_for(lambda: not server.busy())
        ask(3, "GET", "/health")
        assert (b":status", b"200") in read_until(h2.events.ResponseReceived, 3).headers
