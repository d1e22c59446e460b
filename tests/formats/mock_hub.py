"""The few routes of the Hugging Face Hub that llmsrv and llama-server use, on loopback."""

import hashlib
import io
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # name -> {file name: path}, or a list of files that each hold their own name
        self.gated = set()
        self.claimed_size = None
        self.sizes_in_info = True
        self.ranges = "honoured"  # or "ignored", or "refused"
        self.digests = {}  # the SHA-256 that the listing gives, by file name
        self.breaks_at = None  # a download is cut off at this byte, and cannot be resumed
        self.storage = None  # another MockHub, to which files are redirected
        self.requests = 0
        self.tokens = set()  # None is a request without one
        self.fetched = []  # the files that were asked for whole
        self.ranges_asked = []  # (file name, bytes)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def open(self, repo, name):
        files = self.repos[repo]
        return files[name].open("rb") if isinstance(files, dict) else io.BytesIO(name.encode())

    def size(self, repo, name):
        with self.open(repo, name) as file:
            return file.seek(0, io.SEEK_END)


def _digest(text):
    return hashlib.sha1(text.encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        hub.tokens.add(self.headers.get("Authorization", "").removeprefix("Bearer ") or None)
        api, repo, rest = re.fullmatch(r"(/api/models)?/([^/]+/[^/]+)(.*)", path).groups()
        if repo not in hub.repos:
            return self._json({}, 404, {"X-Error-Code": "RepoNotFound"})
        sizes = {name: hub.claimed_size or hub.size(repo, name) for name in sorted(hub.repos[repo])}
        commit = _digest(repr(sizes))
        if api and rest == "/refs":
            return self._json({"branches": [{"name": "main", "targetCommit": commit}]})
        if api and rest.startswith("/tree/"):
            return self._json([{"type": "file", "path": n, "size": s, "oid": _digest(n)} for n, s in sizes.items()])
        if api:
            siblings = [
                {"rfilename": name, "size": size if hub.sizes_in_info else None} for name, size in sizes.items()
            ]
            for entry in siblings:
                if digest := hub.digests.get(entry["rfilename"]):
                    entry["lfs"] = {"size": entry["size"], "sha256": digest, "pointerSize": 130}
            return self._json({"id": repo, "sha": commit, "siblings": siblings})
        if repo in hub.gated:
            return self._json({}, 401, {"X-Error-Code": "GatedRepo"})
        name = rest.split("/", 3)[3]
        if name not in sizes:
            return self._json({}, 404, {"X-Error-Code": "EntryNotFound"})
        headers = {"ETag": f'"{hub.digests.get(name) or _digest(name)}"', "X-Repo-Commit": commit}
        if hub.storage:
            linked = {"Location": hub.storage.url + self.path, "X-Linked-Size": sizes[name]}
            return self._reply(302, io.BytesIO(), 0, headers | linked)
        return self._file(repo, name, headers)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        """Keeps the tests' output clean."""

    def _file(self, repo, name, headers):
        hub, size = self.server, self.server.size(repo, name)
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if asked:
            first, last = int(asked[1]), min(int(asked[2]), size - 1)
            hub.ranges_asked.append((name, last + 1 - first))
        elif self.command == "GET":
            hub.fetched.append(name)
        if asked and hub.ranges == "refused":
            return self._json({}, 416)
        with hub.open(repo, name) as whole:
            breaks = hub.breaks_at and (not asked or first >= hub.breaks_at)
            file = io.BytesIO(whole.read(hub.breaks_at)) if breaks else whole
            if not asked or hub.ranges == "ignored":
                return self._reply(200, file, size, headers)
            file.seek(first)
            return self._reply(206, file, last + 1 - first, headers | {"Content-Range": f"bytes {first}-{last}/{size}"})

    def _json(self, value, status=200, headers=None):
        body = json.dumps(value).encode()
        self._reply(status, io.BytesIO(body), len(body), headers or {})

    def _reply(self, status, file, size, headers):
        self.send_response(status)
        for key, value in {"Content-Length": size, **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        with suppress(ConnectionError):  # a client may want only the start
            while self.command == "GET" and (chunk := file.read(min(size, 1 << 16))):
                self.wfile.write(chunk)
                size -= len(chunk)
