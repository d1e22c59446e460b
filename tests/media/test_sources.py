"""Paths and URLs are read only where the operator allows it. Every server and folder here is the test's own."""

import asyncio
import os
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from llmsrv.cli.values import hosts_with_ports
from llmsrv.media import limits
from llmsrv.media.limits import ImageError
from llmsrv.media.sources import Sources, kind_of


@pytest.fixture
def folder(tmp_path):
    (allowed := tmp_path / "media").mkdir()
    (allowed / "inner").mkdir()
    (tmp_path / "media-private").mkdir()
    (allowed / "inner" / "a cat.png").write_bytes(b"cat")
    (tmp_path / "media-private" / "secret.png").write_bytes(b"secret")
    (allowed / "near.png").symlink_to("inner/a cat.png")
    (allowed / "far.png").symlink_to(tmp_path / "media-private" / "secret.png")
    (allowed / "out").symlink_to(tmp_path / "media-private")
    (allowed / "loop").symlink_to("loop")
    os.mkfifo(allowed / "pipe")
    return allowed


@pytest.mark.parametrize("name", ["inner/a cat.png", "inner/a%20cat.png", "near.png", "{}/near.png"])
def test_a_file_in_the_folder_is_read(folder, name):
    url = f"file://{name.format(folder)}"
    assert Sources(folder).read(url) == b"cat"
    with pytest.raises(ImageError, match=r"reads no path.*--media-path"):
        Sources().read(url)


@pytest.mark.parametrize(
    "name",
    [
        *("../media-private/secret.png", "%2e%2e/media-private/secret.png", "{}-private/secret.png"),
        *("far.png", "out/secret.png", "loop", "pipe", "inner", "", "absent.png", "near.png%00", "a" * 5000),
    ],
    ids=lambda name: name[:30],
)
def test_nothing_else_is_read(folder, name):
    with pytest.raises(ImageError, match="no readable file under --media-path"):
        Sources(folder).read(f"file://{name.format(folder)}")


def test_a_large_file_is_not_read(folder):
    os.truncate(folder / "near.png", limits.MOST_FILE_BYTES + 1)
    with pytest.raises(ImageError, match="48 MiB"):
        Sources(folder).read("file://near.png")


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        verb, _, rest = self.path[1:].partition("?")
        self.send_response({"to": 302, "round": 302, "gone": 404}.get(verb, 200))
        self.send_header("Location", rest or self.path)
        if verb == "huge":
            self.send_header("Content-Length", str(1 << 40))
        if verb == "packed":
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(self.server.file)
            while verb == "endless":
                self.wfile.write(bytes(1 << 16))
            if verb == "silent":
                self.rfile.read(1)

    def log_message(self, *_):
        pass


def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.asked, server.file, server.host = [], b"cat", f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


listed, unlisted = (pytest.fixture(site, scope="module", name=name) for name in ("listed", "unlisted"))


@pytest.fixture(scope="module")
def sources(listed):
    return Sources(hosts=hosts_with_ports(f"http://{listed.host}/,localhost"))


def fetch(sources, url, seconds=60):
    return asyncio.run(sources.fetch(url, lambda size: None, seconds))


def test_a_listed_host_is_fetched_from(sources, listed):
    assert fetch(sources, f"http://{listed.host}/cat") == fetch(sources, f"http://{listed.host}/to?/cat") == b"cat"


def test_no_other_host_or_port_is_asked(sources, listed, unlisted):
    with pytest.raises(ImageError, match=r"fetches none.*--media-hosts"):
        fetch(Sources(), f"http://{unlisted.host}/cat")
    for url in (
        f"http://{unlisted.host}/cat",
        f"http://localhost:{unlisted.server_port}/cat",
        f"http://{listed.host}@{unlisted.host}/cat",
        f"http://{listed.host}/to?http://{unlisted.host}/cat",
        f"http://{listed.host}/to?//{unlisted.host}/cat",
        f"http://{listed.host}/to?file://cat",
    ):
        with pytest.raises(ImageError, match="--media-hosts does not list"):
            fetch(sources, url)
    assert not unlisted.asked


def test_a_wildcard_stands_for_subdomains_only():
    import httpx2

    allows = Sources(hosts=["*.example.test"])._fetcher._allows  # which opens no connection
    hosts = [
        "a.example.test",
        "a.b.EXAMPLE.test.",
        "example.test",
        "aexample.test",
        "a.example.test.b",
        "a.example.test:1",
    ]
    assert [allows(httpx2.URL(f"https://{host}/")) for host in hosts] == [True, True, False, False, False, False]


@pytest.mark.parametrize(
    ("path", "words"),
    [("gone", "status 404"), ("round", "over 5 times"), ("huge", "MiB"), ("endless", "MiB"), ("silent", "in time")],
)
def test_a_fetch_has_limits(sources, listed, path, words, monkeypatch):
    monkeypatch.setattr(limits, "MOST_FILE_BYTES", 1 << 20)
    with pytest.raises(ImageError, match=words):
        fetch(sources, f"http://{listed.host}/{path}", 0.1 if path == "silent" else 60)


def test_a_compressed_reply_is_named_as_the_cause(sources, listed):
    with pytest.raises(ImageError, match="Content-Encoding: gzip"):
        fetch(sources, f"http://{listed.host}/packed")


def test_other_schemes_are_refused():
    assert [kind_of(url) for url in ("HTTPS://a", "file://a", "data:,a", "iVBOR")] == ["web", "file", *["inline"] * 2]
    with pytest.raises(ImageError, match="blob: URL"):
        kind_of("blob:a")
