"""Keys, prefixes and a server that comes and goes, in Chromium."""

import pytest
from playwright.sync_api import expect

from tests.server.running import serve

pytestmark = pytest.mark.slow


def test_the_key_prompt_below_a_prefix(profile, visit, model):
    profile.allowed.append("401")  # the browser itself logs each refused fetch
    with serve(model, "--api-key", "sésame/=", "--api-prefix", "/a/b") as locked:
        tab = visit(locked.url)
        key = tab.dialog.get_by_label("API key", exact=True)
        tab.confirm("Cancel")
        tab.send("Keep me")
        expect(tab.page.locator("#composer-problem")).to_contain_text("Not sent")
        tab.button("Enter the key").click()
        key.fill("guess")
        key.press("Enter")
        expect(tab.dialog).to_contain_text("refused this key")
        expect(key).to_have_value("guess")
        key.fill(" sésame/= ")
        key.press("Enter")
        tab.ready().reload()
        expect(tab.input).to_have_value("Keep me")
        tab.exchange("Hello", "welcome")
        tab.page.get_by_role("link", name="Slots and cache").click()
        expect(tab.page.locator("#saved-note")).to_contain_text("--slot-save-path")
        expect(tab.page.locator("#slot-rows tr").first).to_contain_text("Idle")
        tab.button("Settings").click()
        tab.confirm("Forget")
        expect(key).to_be_visible()
        expect(tab.page.locator("#slots-problem")).to_contain_text("needs an API key")
        tab.page.close()


def test_a_lost_connection_keeps_the_reply_and_the_draft_and_comes_back(profile, visit, model):
    profile.allowed += ["ERR_CONNECTION", "503", "WebSocket connection"]
    with serve(model, "--context-shift") as first:
        tab = visit(first.url).ready()
        tab.never_end()
        tab.send("Count")
        expect(tab.texts).to_contain_text("one")
        first.process.kill()
    expect(tab.banner).to_contain_text("does not answer")
    expect(tab.notice).to_contain_text("connection to the server was lost")
    expect(tab.replies).to_contain_text("Waiting for the server")
    tab.send("Keep me")
    expect(tab.page.locator("#composer-problem")).to_contain_text("Not sent")
    with serve(model, "--port", first.base_url.port, "--no-slots"):
        tab.ready()
        expect(tab.replies).to_contain_text("Unfinished")
        expect(tab.notice).to_be_empty()
        expect(tab.input).to_have_value("Keep me")
        tab.page.get_by_role("link", name="New chat").click()
        expect(tab.replies).to_have_count(0)
        tab.exchange("Again", "back")
        tab.page.get_by_role("link", name="Slots and cache").click()
        expect(tab.page.locator("#slots-problem")).to_contain_text("--slots")
        tab.page.close()


def test_while_the_model_loads_it_says_so_and_keeps_the_draft(profile, visit, server):
    profile.allowed.append("503")
    loading = {"error": {"code": 503, "message": "Loading model", "type": "unavailable_error"}}
    profile.route("**/props", lambda route: route.fulfill(status=503, json=loading))
    tab = visit(server.url)
    expect(tab.banner).to_contain_text("model is loading")
    tab.send("Keep me")
    expect(tab.page.locator("#composer-problem")).to_contain_text("still loading")
    profile.unroute("**/props")
    expect(tab.ready().input).to_have_value("Keep me")
    expect(tab.banner).to_be_empty()
