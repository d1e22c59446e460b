"""A server on loopback that sends whatever bytes a test gives it."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
DONE = b"data: [DONE]\n\n"


def event(**fields):
    return b"data: " + json.dumps(fields).encode() + b"\n\n"


TOKEN = event(choices=[{"delta": {"content": "é"}}])
FINISH = event(choices=[{"delta": {}, "finish_reason": "length"}])
USAGE = event(choices=[], usage={"prompt_tokens": 11, "completion_tokens": 5})


def chunked(*pieces, end=True):
    return HEAD + b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces) + b"0\r\n\r\n" * end


def plain(body, status=200):
    return b"HTTP/1.1 %d X\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (
        status,
        len(body),
        body,
    )


WHOLE = chunked(TOKEN, TOKEN, FINISH, USAGE, DONE)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        page = self.server.pages.get(self.path)
        with suppress(OSError):
            self.wfile.write(plain(page) if page else plain(b"{}", 404))
        self.server.asked.append(self.path)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.bodies.append(json.loads(body))
        self.server.taken.append(len(self.raw_requestline) + len(str(self.headers).replace("\n", "\r\n")) + len(body))
        reply = self.server.reply
        with suppress(OSError):
            self.wfile.write(reply(self.server) if callable(reply) else reply)


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def mock(reply=WHOLE, pages=None, tls=None, port=0):
    """`reply` is bytes, or a function of the server that returns them."""
    with _Server(("127.0.0.1", port), _Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.reply, server.pages, server.bodies, server.asked, server.taken = reply, pages or {}, [], [], []
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        server.closing = threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
