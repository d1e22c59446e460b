"""Chats in the browser's storage, in Chromium."""

import json
import re
import zipfile
from io import BytesIO
from pathlib import Path

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

GOLDEN_1, GOLDEN = (Path(__file__).with_name(f"golden-export-{each}.json").read_text("utf-8") for each in (1, 2))
LLAMA = Path(__file__).with_name("llama-server-export.jsonl").read_text("utf-8").rstrip()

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
    expect(tab.toasts).to_contain_text("The file has another title or text for “first”; this browser's was kept.")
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


def test_a_newer_export_finishes_a_cut_reply_and_brings_its_title(tab):
    load(tab, GOLDEN_1.encode())
    tab.chats.click()
    newer = json.loads(GOLDEN_1)
    (chat,) = newer["chats"]
    chat |= {"title": "Renamed", "updated": chat["updated"] + 1}
    chat["messages"][-1] |= {"content": "不客气, and more", "ending": "eos"}
    for file, outcome in ((json.dumps(newer), "Imported 1 chat."), (GOLDEN_1, "another title or text for “Renamed”")):
        load(tab, file.encode())
        expect(tab.toasts).to_contain_text(outcome)
        expect(tab.texts.last).to_have_text("不客气, and more")
        expect(tab.chats).to_have_text(["Renamed"])


def test_an_import_keeps_a_chats_slot_and_the_dropped_turns_of_both_copies(tab):
    load(tab, GOLDEN.replace('"settings"', '"unknown"').encode())
    tab.chats.click()
    expect(tab.replies).to_have_count(2)
    tab.exchange("More", "Here")
    newer = json.loads(tab.export())
    newer["chats"][0] |= {"title": "Renamed", "changed": 1767225680000, "drops": {"a": 0}}
    load(tab, json.dumps(newer).encode())
    expect(tab.chats).to_have_text(["Renamed"])
    expect(tab.page.locator(".divider")).to_contain_text("the turn above")
    assert json.loads(tab.export())["chats"][0]["drops"] == {"a": 0, "d": 1}
    tab.page.get_by_role("link", name="Slots and cache").click()
    expect(tab.page.locator("#slot-rows").get_by_role("link")).to_have_text(["Renamed"])


def test_the_dropped_turns_of_version_1_go_to_the_branch_that_was_shown(tab):
    load(tab, GOLDEN_1.replace('"dropped": 0', '"dropped": 1').encode())
    tab.chats.click()
    expect(tab.page.locator(".divider")).to_contain_text("the turn above")
    assert json.loads(tab.export())["chats"][0]["drops"] == {"d": 1}


def test_llama_servers_exports_are_read(tab):
    session, *lines = map(json.loads, LLAMA.splitlines())
    plain = [{"conv": session | {"id": "older", "name": "Older"}, "messages": [each["message"] for each in lines]}]
    with zipfile.ZipFile(archive := BytesIO(), "w", zipfile.ZIP_DEFLATED) as writing:
        for name in ("one", "two"):
            writing.writestr(f"{name}.jsonl", LLAMA.replace(session["id"], name).replace("Tides", name))
    for content, cause in (
        (archive.getvalue()[:-30], "damaged, cut short"),
        (LLAMA[:-20].encode(), "line 8 is not JSON"),
    ):
        load(tab, content)
        expect(tab.toasts).to_contain_text(cause)
    for count, content in ((1, json.dumps(plain).encode()), (3, archive.getvalue()), (4, LLAMA.encode())):
        load(tab, content)
        expect(tab.chats).to_have_count(count)
    expect(tab.toasts).to_contain_text("cannot hold such attachments: “waves.wav”")
    tab.chats.filter(has_text="Tides").click()
    expect(tab.texts).to_have_text([re.compile("Tool calls:.*almanac", re.DOTALL), re.compile("12:04"), "At noon."])
    expect(tab.page.locator(".user .file")).to_contain_text(["port.txt"])
    expect(tab.page.locator(".thought")).to_contain_text("The table says so.")
    tab.button("Adjust this chat").click()
    expect(tab.page.get_by_label("System prompt")).to_have_value("You are a pilot.")
    tab.page.keyboard.press("Escape")
    tab.button("Previous version").click()
    expect(tab.texts).to_have_text(["I cannot say."])


def test_what_llama_servers_own_page_exported_is_read(tab):
    exported = Path(__file__).with_name("llama-server-export.json").read_text("utf-8")  # by its release b9222
    (whole,) = json.loads(exported)
    # The button of an open chat leaves out the root and the other branches, and gives the time of its start.
    branch = {"conv": whole["conv"] | {"lastModified": 1}, "messages": whole["messages"][1:2] + whole["messages"][3:]}
    load(tab, json.dumps(branch).encode())
    tab.chats.click()
    expect(tab.questions).to_have_text(["What is on my list?", "Thanks"])
    expect(tab.page.locator(".user .file")).to_contain_text(["notes.txt"])
    expect(tab.page.locator(".thought")).to_contain_text("The list has three lines.")
    assert json.loads(tab.export())["chats"][0]["updated"] == whole["messages"][-1]["timestamp"]
    load(tab, exported.encode())
    tab.button("Previous version").click()
    expect(tab.texts).to_have_text([re.compile("^The following is a list")])


def test_search_answers_during_saves_ignores_accents_and_opens_at_the_match(tab):
    file = json.loads(GOLDEN_1)
    (chat,) = file["chats"]
    filler = "More.\n\n" * 60
    chat["messages"][1]["content"] = f"{filler}A **Café** (c++) au lait\n\n{filler}"  # on the branch that is not shown
    load(tab, json.dumps(file).encode())
    expect(tab.chats).to_have_count(1)
    tab.exchange("other", "words")
    # A save in another tab is told like this, and ten replies there make several a second.
    tab.page.evaluate("const tabs = new BroadcastChannel('llmsrv.chats'); setInterval(() => tabs.postMessage('x'), 1)")
    box = tab.page.get_by_role("searchbox")
    for query, found in (("GROSSE", "Größe"), ("wörds", "other"), ("notes.txt large", "Größe"), ("absent", None)):
        box.fill(query)
        expect(tab.chats).to_have_text([re.compile(found)] if found else [])
    box.fill("cafe (C++")
    box.press("Enter")
    expect(tab.chats.locator("small")).to_contain_text("…More. A **Café")
    expect(tab.texts.locator("strong")).to_have_text("Café")
    expect(tab.texts.locator("strong")).to_be_in_viewport()
    assert tab.page.evaluate("[...CSS.highlights.get('hit')].map(String)") == ["Café", "(c++"]


def test_a_long_list_is_shown_a_part_at_a_time(tab):
    chats = [{"id": f"c{at}", "title": f"Chat {at}", "created": 0, "updated": at, "messages": []} for at in range(201)]
    load(tab, json.dumps(json.loads(GOLDEN) | {"chats": chats}).encode())
    tab.page.get_by_text("Show more (1 left)").click()
    expect(tab.page.locator("#chats :focus")).to_have_text("Chat 0")


def test_two_tabs_in_one_chat_keep_what_each_wrote(tab, visit):
    tab.exchange("shared", "one")
    other = visit(tab.page.url).ready()
    expect(other.texts).to_have_text(["one"])
    tab.never_end()
    tab.send("from the first")
    expect(other.questions).to_have_text(["shared", "from the first"])
    expect(other.texts.nth(1)).to_contain_text("time")
    tab.button("Stop").click()
    tab.finished()
    other.force("two")
    other.button("Regenerate").first.click()
    expect(other.texts).to_have_text(["two"])
    other.finished()
    expect(tab.questions).to_have_text(["shared", "from the first"])
    (chat,) = json.loads(other.export())["chats"]
    assert [each.get("ending") for each in chat["messages"]] == [None, "eos", None, "stopped", "eos"]

    tab.input.fill("half a thought")
    delete_chat(other)
    expect(tab.toasts).to_contain_text("deleted in another tab")
    expect(tab.replies).to_have_count(0)
    expect(tab.input).to_have_value("half a thought")


def test_with_storage_blocked_it_says_so_and_still_chats(profile, visit, server):
    profile.add_init_script("indexedDB.open = () => { throw new DOMException('no', 'SecurityError'); }")
    tab = visit(server.url).ready()
    tab.exchange("first", "one")
    tab.exchange("second", "two")
    expect(tab.toasts).to_contain_text("refuses to store chats")
    assert len(json.loads(tab.export("Export this chat"))["chats"][0]["messages"]) == 4
