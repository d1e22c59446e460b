"""The shortcut depends on how Hypercorn is built, and losing it would show only as lost speed."""

import asyncio
import socket

import httpx
import hypercorn

from llmsrv.http.connections import Connections
from llmsrv.http.direct_write import SCOPE_KEY
from llmsrv.http.slow_clients import Paced
from llmsrv.http.uploads import SCOPE_KEY as UPLOAD
from llmsrv.http.uploads import Uploads


async def app(scope, receive, send):
    listening = asyncio.create_task(receive())
    await scope[UPLOAD].take()
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": b"one ", "more_body": True})
    for data in (b"", b"two " * 5):
        assert scope[SCOPE_KEY].is_clear()
        scope[SCOPE_KEY].write(data)
    await send({"type": "http.response.body", "body": b"three"})
    await listening


def test_it_writes_within_a_body_and_leaves_the_connection_usable():
    async def fetch_twice():
        listener, config, done = socket.create_server(("127.0.0.1", 0)), hypercorn.Config(), asyncio.Event()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = asyncio.create_task(Connections(Paced(app, 60, Uploads(0)), config).serve([listener], done.wait))
        async with httpx.AsyncClient(trust_env=False) as client:
            bodies = [(await client.get(url)).text for _ in range(2)]
        done.set()
        await server
        return bodies

    assert asyncio.run(fetch_twice()) == ["one " + "two " * 5 + "three"] * 2
