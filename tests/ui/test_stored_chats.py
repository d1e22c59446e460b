"""Chats in the browser's storage, in Chromium."""

import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.server.running import wait_for

pytestmark = pytest.mark.slow

GOLDEN_1, GOLDEN = (Path(__file__).with_name(f"golden-export-{each}.json").read_text("utf-8") for each in (1, 2))

STORE_AS_VERSION_1 = """({ messages, ...record }) => new Promise((resolve) => {
  const request = indexedDB.open("llmsrv", 1);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("chats", { keyPath: "id" }).put(record);
    const stored = request.result.createObjectStore("messages", { keyPath: ["chat", "id"] });
    for (const message of messages) stored.put({ ...message, chat: record.id });
  };
  request.onsuccess = () => resolve(request.result.close());
})"""


def load(tab, content):
    tab.choose("Import chats", "chats.json", content)


def delete_chat(tab):
    tab.button("Delete this chat").click()
    tab.confirm("Delete")


def test_what_version_1_stored_or_exported_opens_whole(profile, visit, server):
    profile.allowed.append("404")  # the browser's own request for an icon
    migrated = json.loads(GOLDEN_1) | {"version": 2}
    tab = visit(f"{server.url}/ui/icon.svg")
    tab.page.evaluate(STORE_AS_VERSION_1, migrated["chats"][0])
    tab.page.goto(server.url)
    tab.ready().chats.click()
    expect(tab.texts).to_have_text(["It holds 16 tokens.", "不客气"])
    assert json.loads(tab.export()) == migrated
    delete_chat(tab)
    expect(tab.chats).to_have_count(0)
    load(tab, GOLDEN_1.encode())
    expect(tab.chats).to_have_count(1)
    assert json.loads(tab.export()) == migrated


def test_an_export_is_read_shown_and_written_back_unchanged(tab):
    load(tab, GOLDEN.encode())
    tab.chats.click()
    expect(tab.page.get_by_role("img", name="page.png")).to_have_js_property("naturalWidth", 6)
    expect(tab.texts).to_have_text(["It holds 16 tokens.", "不客气"])
    assert json.loads(tab.export("Export this chat")) == json.loads(GOLDEN)
    delete_chat(tab)
    expect(tab.chats).to_have_count(0)
    load(tab, ("\ufeff" + GOLDEN.replace("\n", "\r\n")).encode())
    expect(tab.chats).to_have_count(1)
    assert json.loads(tab.export()) == json.loads(GOLDEN)
    for encoding in ("utf-16-le", "utf-16-be"):
        tab.button("Dismiss").click()
        load(tab, f"\ufeff{GOLDEN}".encode(encoding))
        expect(tab.toasts).to_have_text("Imported 0 chats. 1 chat had nothing new.")


def test_an_export_comes_back_and_an_import_overwrites_nothing(tab):
    tab.exchange("first", "one")
    exported = tab.export()
    delete_chat(tab)
    expect(tab.chats).to_have_count(0)
    load(tab, exported)
    tab.chats.click()
    expect(tab.texts).to_have_text(["one"])
    tab.exchange("second", "two")
    load(tab, exported.replace(b'"one"', b'"changed"'))
    expect(tab.toasts).to_contain_text("nothing new")
    tab.reload()
    expect(tab.texts).to_have_text(["one", "two"])


def test_a_bad_import_names_its_fault_and_changes_nothing(tab):
    for content, cause in (
        (GOLDEN[:200], "is not JSON"),
        ("null", "is not an export"),
        (GOLDEN.replace('"version": 2', '"version": 3'), "newer llmsrv"),
        (GOLDEN.replace("data:image/png;base64,", "/ui/icon.svg?"), "message 1 of chat 1 has a wrong “files”"),
        (GOLDEN.replace('"parent": "c"', '"parent": "e"'), "message 4 of chat 1 answers no earlier message"),
        (GOLDEN.replace('"Small",\n', "7,\n"), "message 2 of chat 1 has a wrong “content”"),
    ):
        load(tab, content.encode())
        expect(tab.toasts).to_contain_text(cause)
        tab.button("Dismiss").click()
    tab.reload()
    expect(tab.page.locator("#chats")).to_have_text("Your chats will be listed here.")
    load(tab, b"null")
    expect(tab.toasts).to_contain_text("Nothing was imported")
    load(tab, GOLDEN.encode())
    expect(tab.toasts).to_have_text(re.compile(r"^Imported[^:]*$"))


def test_search_finds_titles_messages_and_files(tab):
    load(tab, GOLDEN.encode())
    tab.exchange("other", "c++ (really)")
    tab.button("Rename this chat").click()
    tab.dialog.get_by_label("Name").fill("Languages")
    tab.confirm("Rename")
    for query, title in (("GRÖ", "Größe"), ("C++ (", "Languages"), ("notes.txt large", "Größe"), ("lang", "Languages")):
        tab.page.get_by_role("searchbox").fill(query)
        expect(tab.chats).to_have_count(1)
        expect(tab.chats).to_contain_text([title])
    tab.page.get_by_role("searchbox").fill("absent")
    expect(tab.page.locator("#chats")).to_have_text("No chat has these words.")


def test_two_tabs_in_one_chat_keep_what_each_wrote(tab, visit):
    tab.exchange("shared", "one")
    other = visit(tab.page.url).ready()
    expect(other.texts).to_have_text(["one"])
    tab.never_end()
    tab.send("from the first")
    expect(other.questions).to_have_text(["shared", "from the first"])
    other.force("two")
    other.button("Regenerate").first.click()
    expect(other.texts).to_have_text(["two"])
    other.finished()
    expect(tab.texts.last).to_contain_text("time")
    tab.button("Stop").click()
    tab.finished()
    (chat,) = json.loads(other.export())["chats"]
    assert [each.get("ending") for each in chat["messages"]] == [None, "eos", None, "stopped", "eos"]

    tab.input.fill("half a thought")
    delete_chat(other)
    expect(tab.toasts).to_contain_text("deleted in another tab")
    expect(tab.replies).to_have_count(0)
    expect(tab.input).to_have_value("half a thought")


def test_a_reply_goes_on_behind_another_page_and_outlasts_a_reload(tab):
    tab.never_end()
    tab.send("Count")
    expect(tab.texts).to_contain_text("one")
    tab.page.get_by_role("link", name="New chat").click()
    expect(tab.replies).to_have_count(0)
    tab.chats.click()
    expect(tab.button("Stop")).to_be_visible()
    tab.page.evaluate("Date.now = () => 0")  # no more saves along the way
    before = len(tab.texts.inner_text())
    seen = wait_for(lambda: (length := len(tab.texts.inner_text())) > before + 20 and length)
    tab.reload()
    expect(tab.replies).to_contain_text("Unfinished")
    assert len(tab.texts.inner_text()) >= seen


def test_with_storage_blocked_it_says_so_and_still_chats(profile, visit, server):
    profile.add_init_script("indexedDB.open = () => { throw new DOMException('no', 'SecurityError'); }")
    tab = visit(server.url).ready()
    tab.exchange("first", "one")
    tab.exchange("second", "two")
    expect(tab.toasts).to_contain_text("refuses to store chats")
    assert len(json.loads(tab.export("Export this chat"))["chats"][0]["messages"]) == 4
