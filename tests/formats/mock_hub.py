"""The few routes of the Hugging Face Hub that a download uses, on loopback."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # name -> file names; each file holds its own name
        self.gated = set()
        self.claimed_size = None
        self.requests = 0
        self.fetched = []

    def stop(self):
        self.shutdown()
        self.server_close()


def _digest(text):
    return hashlib.sha1(text.encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        api, repo, rest = re.fullmatch(r"(/api/models)?/([^/]+/[^/]+)(.*)", path).groups()
        if repo not in hub.repos:
            return self._reply(404, "{}", {"X-Error-Code": "RepoNotFound"})
        sizes = {name: hub.claimed_size or len(name) for name in hub.repos[repo]}
        commit = _digest(repr(sizes))
        if api and rest.startswith("/tree/"):
            tree = [{"type": "file", "path": name, "size": size, "oid": _digest(name)} for name, size in sizes.items()]
            return self._reply(200, json.dumps(tree))
        if api:
            siblings = [{"rfilename": name, "size": size} for name, size in sizes.items()]
            return self._reply(200, json.dumps({"id": repo, "sha": commit, "siblings": siblings}))
        if repo in hub.gated:
            return self._reply(401, "{}", {"X-Error-Code": "GatedRepo"})
        name = rest.split("/", 3)[3]
        if self.command == "GET":
            hub.fetched.append(name)
        return self._reply(200, name, {"ETag": f'"{_digest(name)}"', "X-Repo-Commit": commit})

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        """Keeps the tests' output clean."""

    def _reply(self, status, body, headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())
