"""Requests that are legal, or refused at a stated limit, and cost the server as much as they can.

Each abuse is a function that does its worst for a few seconds, and says what the server answered.
"""

import json
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import h2.connection
import httpx
from websockets.frames import Frame, Opcode

from tests.server.running import CHAT, Server, together, user, wait_for

WINDOW = 1 << 17
KEY, OTHER_KEY = "own", "other"
_DEEP = 120_000
_SECONDS = 4
_ENDLESS = {"ignore_eos": True, "temperature": 1.5}

Abuse = Callable[[Server], str]
ABUSES: dict[str, Abuse] = {}
WARM_UPS: dict[str, Callable[[Server], object]] = {}


def abuse(function: Abuse) -> Abuse:
    ABUSES[function.__name__.replace("_", "-")] = function
    return function


def _send(server: Server, route: str, body: Any, clients: int = 1, seconds: float = 60) -> str:
    """Sends one body from several clients at once, reads for at most `seconds`, and counts the statuses."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()

    def one(_: int) -> str:
        deadline = time.monotonic() + seconds
        try:
            with server.stream("POST", route, content=data, timeout=seconds) as reply:
                for _ in reply.iter_raw():
                    if time.monotonic() > deadline:
                        break
                return str(reply.status_code)
        except httpx.TimeoutException:
            return "given up"
        except httpx.TransportError:
            return "cut off"

    return ", ".join(f"{count} x {what}" for what, count in Counter(together(one, range(clients))).items())


def _connect(server: Server, stack: ExitStack, *, deaf: bool = False) -> socket.socket:
    connection = stack.enter_context(socket.socket())
    if deaf:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(10)
    connection.connect((server.base_url.host, server.base_url.port or 0))
    return connection


def _head(route: str, length: int, key: str = KEY) -> bytes:
    return f"POST {route} HTTP/1.1\r\nHost: localhost\r\nX-Api-Key: {key}\r\nContent-Length: {length}\r\n\r\n".encode()


@contextmanager
def unread(server: Server, route: str, body: Any, clients: int, key: str = KEY) -> Iterator[None]:
    """Keeps requests open, and reads none of their replies."""
    data = json.dumps(body).encode()
    with ExitStack() as stack:
        for _ in range(clients):
            _connect(server, stack, deaf=True).sendall(_head(route, len(data), key) + data)
        yield


def _deep_prompt() -> list[int]:
    return [50] * _DEEP  # the worst case for DRY: every place continues a run


def _read_deep_prompt(server: Server) -> None:
    server.call("/completion", prompt=_deep_prompt(), n_predict=0)


@abuse
def logprobs(server: Server) -> str:
    body = {"messages": user("Go."), "n": 128, "logprobs": True, "top_logprobs": 1024} | _ENDLESS
    sure = _send(server, CHAT, body | {"max_tokens": 60})
    return f"{sure}; {_send(server, CHAT, body, 4)}; {_send(server, CHAT, body | {'max_tokens': 11})}"


@abuse
def streamed_logprobs(server: Server) -> str:
    body = {"prompt": "one", "n": 128, "n_probs": 1024, "stream": True} | _ENDLESS
    return _send(server, "/completion", body, 4, _SECONDS)


@abuse
def repeated_logprobs(server: Server) -> str:
    body = {"input": "Go.", "top_logprobs": 1024, "stream": True, "max_output_tokens": 1400} | _ENDLESS
    return _send(server, "/v1/responses", body, 1, 4 * _SECONDS)


@abuse
def held_logprobs(server: Server) -> str:
    """Has a stream hold its tokens back as the start of a stop string, and then send them all at once."""
    held = {"logit_bias": [["~", 100]], "stop": "~" * 1000 + "!", "n_probs": 1024, "max_tokens": 400, "stream": True}
    bodies = {"/completion": {"prompt": "one"}, CHAT: {"messages": user("Go."), "reasoning_control": True}}
    return "; ".join(_send(server, route, body | held) for route, body in bodies.items())


@abuse
def chat_stops(server: Server) -> str:
    stops = [f"{'~' * 1000}{number}" for number in range(64)]
    body = {"messages": user("Go."), "n": 64, "logit_bias": [["~", 100]], "stop": stops, "stream": True} | _ENDLESS
    return _send(server, CHAT, body, 1, _SECONDS)


@abuse
def prompt_logprobs(server: Server) -> str:
    body = {"prompt": [50] * 1400, "echo": True, "logprobs": 1024, "max_tokens": 1}
    return f"{_send(server, '/v1/completions', body)}; {_send(server, '/v1/completions', body | {'stream': True})}"


@abuse
def unread_streams(server: Server) -> str:
    with unread(server, "/completion", {"prompt": "one", "n": 64, "n_probs": 1024, "stream": True} | _ENDLESS, 50):
        time.sleep(3 * _SECONDS)
    return "50 never read"


@abuse
def unread_http2_streams(server: Server) -> str:
    client = h2.connection.H2Connection()
    client.initiate_connection()
    body = json.dumps({"prompt": "one", "n_probs": 1024, "stream": True} | _ENDLESS).encode()
    headers = {":method": "POST", ":path": "/completion", ":scheme": "http", ":authority": "localhost"}
    for number in range(1, 100, 2):
        client.send_headers(number, [*headers.items(), ("x-api-key", KEY)])
        client.send_data(number, body, end_stream=True)
    with ExitStack() as stack:
        _connect(server, stack).sendall(client.data_to_send())
        time.sleep(2 * _SECONDS)
    return "50 never read"


def _pause_after(server: Server, start: bytes, data: bytes, clients: int, *, answered: bool = False) -> str:
    def one(connection: socket.socket) -> None:
        with suppress(OSError):
            connection.sendall(start)
            if answered:
                connection.recv(4096)
            connection.sendall(data)

    with ExitStack() as stack:
        together(one, [_connect(server, stack) for _ in range(clients)])
        return f"then a chat of 1 MB: {_send(server, CHAT, {'messages': user('Hi'), 'n_predict': 1, 'a': 'a' * 10**6})}"


@abuse
def paused_uploads(server: Server) -> str:
    return _pause_after(server, _head("/completion", 32_000_000), b" " * 31_000_000, 150)


@abuse
def paused_messages(server: Server) -> str:
    start = (
        f"GET /ui/socket HTTP/1.1\r\nHost: localhost\r\nX-Api-Key: {KEY}\r\nUpgrade: websocket\r\n"
        "Connection: Upgrade\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
    )
    frame = Frame(Opcode.TEXT, b" " * 8_000_000).serialize(mask=True)
    return _pause_after(server, start.encode(), frame[:-1], 150, answered=True)


@abuse
def tokenize(server: Server) -> str:
    texts = "1 " * 15_000_000, "a" * 1_000_000, " assistant" * 500_000
    return "; ".join(_send(server, "/tokenize", {"content": text, "with_pieces": True}, 2) for text in texts)


@abuse
def detokenize(server: Server) -> str:
    bodies = (b'{"tokens": [%b5]}' % (b"300," * count) for count in (7_500_000, 1_048_000))
    return "; ".join(_send(server, "/detokenize", body, 2) for body in bodies)


@abuse
def ignored_fields(server: Server) -> str:
    wide = '"' + "a" * 7_900_000 + '\U0001f600"'
    fields = (
        "[" + "[]," * 10_000_000 + "0]",
        "[" + "[]," * 520_000 + "0]",
        "[" + "1000," * 1_040_000 + "0]",
        json.dumps(dict.fromkeys(map(str, range(260_000)), 1000)),
        json.dumps("a" * 31_000_000),
        f"[{wide},{wide},{wide},{wide}]",
    )
    bodies = (f'{{"prompt": "one", "n_predict": 1, "unknown": {field}}}'.encode() for field in fields)
    return "; ".join(_send(server, "/completion", body, 2) for body in bodies)


@abuse
def biases(server: Server) -> str:
    texts = {"prompt": "one", "logit_bias": [["xy" * 100, 1]] * 100_000}
    ids = {"prompt": "one", "n": 128, "n_predict": 8, "logit_bias": [[at % 32000, 0.5] for at in range(1 << 17)]}
    return f"{_send(server, '/completion', texts)}; {_send(server, '/completion', ids)}"


@abuse
def dry(server: Server) -> str:
    body = {"prompt": _deep_prompt(), "n": 64, "dry_multiplier": 1, "repeat_penalty": 1.1, "repeat_last_n": -1}
    return _send(server, "/completion", body | _ENDLESS | {"n_predict": 12, "logit_bias": [[50, 10**6]]})


@abuse
def deep_choices(server: Server) -> str:
    body = {"prompt": _deep_prompt(), "n": 128, "n_predict": 8} | _ENDLESS
    whole = _send(server, "/completion", body)
    with unread(server, "/completion", body | {"n_predict": -1}, 1):
        wait_for(lambda: server.busy() > 60)
        together(lambda _: server.get("/kv").raise_for_status(), range(20))
    wait_for(lambda: server.busy() == 1)
    return f"{whole}; then the page map, a hang-up, and an erase: {server.slot(40, 'erase').status_code}"


WARM_UPS["dry"] = WARM_UPS["deep-choices"] = _read_deep_prompt


@abuse
def stop_strings(server: Server) -> str:
    stops = ["a" * 1000 + str(number) for number in range(64)]
    body = {"prompt": "one", "n": 128, "stop": stops, "logit_bias": [["a", 100]], "n_predict": 1500}
    return _send(server, "/completion", body | _ENDLESS, 1, 2 * _SECONDS)


@abuse
def ambiguous_grammars(server: Server) -> str:
    grammars = 'root ::= x "!"\nx ::= x x x | [a-z ] | ""', 'root ::= [a-z ]* "a" [a-z ]{30} "!"'
    bodies = ({"prompt": "one", "n": 128, "grammar": each, "logit_bias": [["!", False]]} for each in grammars)
    return "; ".join(_send(server, "/completion", body | _ENDLESS, 4, 2 * _SECONDS) for body in bodies)


@abuse
def costly_schemas(server: Server) -> str:
    wide = {"properties": {f"p{at}": {"type": "string", "pattern": f"^.*a.{{{at}}}$"} for at in range(500)}}
    tools = [{"type": "function", "function": {"name": f"f{at}", "parameters": wide}} for at in range(20)]
    compiled = _send(server, CHAT, {"messages": user("Go."), "tools": tools, "max_tokens": 4}, 4)
    never = {"type": "string", "minLength": 60, "maxLength": 60, "not": {"type": "string"}}
    return f"{compiled}; {_send(server, '/completion', {'prompt': 'one', 'n': 128, 'json_schema': never}, 4)}"


@abuse
def large_chats(server: Server) -> str:
    many = _send(server, CHAT, {"messages": [*user("a" * 400), {"role": "assistant", "content": "b"}] * 32_000}, 4)
    long = _send(server, CHAT, {"messages": user("a b " * 7_500_000)}, 4)
    wide = [{"role": "assistant", "content": "a b " * 1_900_000 + "\U0001f600"}, *user("Go.")]
    return f"{many}; {long}; {_send(server, CHAT, {'messages': wide}, 4)}"


@abuse
def embeddings(server: Server) -> str:
    return _send(server, "/embedding", {"input": [[50 + at % 200] * 180 for at in range(2048)]})


@abuse
def connections(server: Server) -> str:
    with ExitStack() as stack:
        for _ in range(3000):
            _connect(server, stack)
        for _ in range(1000):
            with ExitStack() as brief:
                _connect(server, brief).sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        return f"3000 idle and 1000 brief, then a chat: {_send(server, CHAT, {'messages': user('Hi'), 'n_predict': 1})}"


@abuse
def slot_actions(server: Server) -> str:
    with unread(server, "/completion", {"prompt": "one", "id_slot": 63} | _ENDLESS, 1):
        wait_for(lambda: server.busy() == 2)
        with unread(server, "/slots/63?action=save", {"filename": "a"}, 1500):
            wait_for(lambda: server.metric("llamacpp:requests_deferred") > 1000)
            return f"{server.metric('llamacpp:requests_deferred'):.0f} of 1500 wait"


def _steps_of_new_chats(server: Server, body: Any, clients: int, key: str) -> str:
    """Counts the steps from before a one-token chat is sent until after its reply, which is more than it waited."""
    steps = []
    with unread(server, "/completion", body | _ENDLESS, clients, key):
        wait_for(lambda: server.busy() == 64 and server.metric("llamacpp:requests_deferred"))
        time.sleep(1)
        for number in range(20):
            before = server.metric("llamacpp:n_decode_total")
            server.call(CHAT, messages=user(f"Hello {number}"), max_tokens=1)
            steps.append(server.metric("llamacpp:n_decode_total") - before)
    return f"a new one-token chat took at most {max(steps):.0f} steps"


@abuse
def one_batch(server: Server) -> str:
    return _steps_of_new_chats(server, {"prompt": [f"{at} one" for at in range(16)], "n": 128}, 1, KEY)


@abuse
def batches(server: Server) -> str:
    return _steps_of_new_chats(server, {"prompt": "one", "n": 128}, 100, KEY)


@abuse
def flood(server: Server) -> str:
    return _steps_of_new_chats(server, {"prompt": "one"}, 1000, KEY)


@abuse
def flood_from_another_key(server: Server) -> str:
    return _steps_of_new_chats(server, {"prompt": "one", "n": 128}, 2000, OTHER_KEY)
