"""The page's main uses in Firefox, behind nginx as docs/webui.md sets it up, and below a prefix."""

import re
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from tests.server.running import Server, serve, wait_for
from tests.ui.firefox import ENTER, ESCAPE, FirefoxTab, firefox

pytestmark = pytest.mark.slow

MANUAL = Path(__file__).parents[2] / "docs/webui.md"


@contextmanager
def nginx(upstream, folder):
    path = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    assert path, "there is no nginx; install it, for example with `apt install nginx-light`"
    location = re.search(r"```nginx\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1].replace(":8080", f":{upstream}")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    buffers = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (folder / "nginx.conf").write_text(
        "daemon off; master_process off; pid pid; events {} "
        f"http {{ access_log off; {buffers} server {{ listen 127.0.0.1:{port}; {location} }} }}"
    )
    with subprocess.Popen([path, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            yield port
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    def answers():
        with suppress(httpx.ConnectError):
            return proxied.get("/health").is_success

    flags = ["-np", 4, "-c", 8192, "--context-shift", "--api-prefix", "/llm"]
    with (
        serve(model, *flags, "--slot-save-path", tmp_path_factory.mktemp("slots")) as behind,
        nginx(behind.base_url.port, tmp_path_factory.mktemp("nginx")) as port,
        Server(base_url=f"http://127.0.0.1:{port}/llm", timeout=120, trust_env=False) as proxied,
    ):
        wait_for(answers)
        yield proxied


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    with firefox(tmp_path_factory.mktemp("firefox")) as launched:
        yield launched


@pytest.fixture
def tab(session, server):
    yield (opened := FirefoxTab(session, server.url))
    opened.call("browsingContext.close")
    assert session.errors == []


def test_a_chat_is_rendered_branched_stored_and_found(tab):
    tab.exchange("Show", "| a | b |\n|---|---|\n| $P(A|B)$ | end |\n\n```python\npass\n```")
    for _ in range(2):
        tab.sees("td math", "|")
        tab.sees("td", "end")
        tab.sees(".hl-keyword", "pass")
        tab.reload()
    tab.click("Edit", ".user button")
    tab.set(grammar='root ::= "Café"')
    tab.type("!" + ENTER)
    tab.sees(".assistant[aria-busy=false] .prose", "Café")
    tab.click("Previous version")
    tab.sees("td", "end")
    tab.click("", "#search")
    tab.type("cafe")
    tab.click("Café", "#chats a")
    tab.sees(".assistant .prose", "Café")

    tab.click("Settings")
    tab.click("", "#set-top_p")
    tab.type("0,5x")
    tab.sees(".setting .problem", "must be a number")
    tab.click("Reset sampling")


def test_a_reply_streams_outlives_a_reload_and_stops_from_another_tab(session, tab, server):
    tab.set(grammar='root ::= (" one" | " two" | " time.\\n\\n")+', extra='{"ignore_eos": true}')
    tab.send("Count")
    tab.sees(".assistant[aria-busy=true] .prose", "one")
    tab.reload()
    tab.sees("#stop")
    other = FirefoxTab(session, tab.run("() => location.href")["value"])
    other.sees("#stop")
    other.type(ESCAPE)
    other.sees(".ending", "Stopped")
    other.call("browsingContext.close")
    tab.sees(".ending", "Stopped")
    wait_for(lambda: not server.busy())


def test_a_chat_is_saved_and_restored_and_cancel_gets_through_the_proxy(tab, server):
    tab.exchange("Tides", "Ebb")
    for action, told in (("Save", "to “Tides.bin”"), ("Restore", "Restored")):
        tab.click(f"{action} this chat's slot")
        tab.click(action, "dialog button")
        tab.sees(".toast", told)
        tab.misses("dialog")
    tab.click("Slots and cache")
    tab.sees("#slot-rows a", "Tides")
    tab.sees("#map", "idle")
    with server.endless_stream(id_slot=0):
        tab.sees("#slot-rows tr:first-child", "Decode")
        tab.click("Erase slot 0")
        tab.click("Erase", "dialog button")
        tab.sees("dialog p", "Waiting for the request")
        wait_for(server.queued)
        tab.click("Cancel")
        wait_for(lambda: not server.queued())
