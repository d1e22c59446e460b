"""The slots page's card of workers, in Chromium."""

import select
import socket
import socketserver
import subprocess
import threading
from contextlib import contextmanager, suppress

import pytest
from playwright.sync_api import expect

from tests.cluster.network import WORKERS, client_of
from tests.server.running import COMMAND, environment
from tests.ui.browser import check_accessibility, chromium

pytestmark = pytest.mark.cluster


@contextmanager
def on_loopback(path):
    """A URL for a socket file, which a browser cannot open."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.socket(socket.AF_UNIX) as front, suppress(OSError):
                front.connect(str(path))
                other = {front: self.request, self.request: front}
                while data := (source := select.select(other, [], [])[0][0]).recv(65536):
                    other[source].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{relay.server_address[1]}"
        finally:
            relay.shutdown()


def test_the_card_and_top_follow_the_loss_of_a_worker(machines, model):
    _, doomed = (machines.worker(address) for address in WORKERS[:2])
    front = machines.front(model, WORKERS[:2], "-ts", "1,1")
    with client_of(front), on_loopback(front.socket_path) as url, chromium() as browser:
        page, errors = browser.new_page(), []
        page.on("pageerror", errors.append)
        page.goto(f"{url}/#/slots")
        rows, summary = page.locator("#worker-list li"), page.locator("#workers-summary")
        expect(summary).to_have_text("2 of 2 hold layers")
        expect(rows).to_contain_text([f"{WORKERS[0]}ReadyLayers 0\u20132", f"{WORKERS[1]}ReadyLayers 3\u20135"])

        doomed.process.kill()
        expect(rows).to_contain_text(["ReadyLayers 0\u20135", "AbsentNo layers · lost 1 time"])
        expect(summary).to_have_text("1 of 2 hold layers")
        shown = subprocess.check_output([*COMMAND, "top", front.socket_path, "-i", "0.1"], text=True, env=environment())
        assert f"{WORKERS[0]} ready, layers 0 to 5" in shown and f"{WORKERS[1]} absent" in shown
        check_accessibility(page)
        assert errors == []
