"""The slots page, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.server.running import serve, tokens, wait_for

pytestmark = pytest.mark.slow

NAME = "<b>50% of #1?.bin"


def test_save_erase_restore_and_delete(profile, visit, server):
    profile.allowed.append("400")  # the browser itself logs each refused fetch
    server.complete(tokens(100, 4), 11, id_slot=3)
    tab = visit(f"{server.url}/#/slots")
    row = tab.page.locator("#slot-rows tr").nth(3)
    expect(row.locator(".fill")).to_have_text("110")

    tab.button("Save slot 3").click()
    name = tab.dialog.get_by_label("File name")
    name.fill("a/b")
    name.press("Enter")
    expect(tab.dialog).to_contain_text("must be a plain name")
    expect(name).to_have_value("a/b")
    name.fill(NAME)
    name.press("Enter")
    expect(tab.page.locator("#saved-files")).to_contain_text(f"{NAME}110 tokens")

    tab.button("Erase slot 3").click()
    tab.confirm("Erase")
    expect(row).to_contain_text("Empty")

    tab.button("Restore slot 3").click()
    tab.confirm("Restore")
    expect(tab.toasts).to_contain_text("Restored 110 tokens")
    expect(row.locator(".fill")).to_have_text("110")
    assert server.get("/slots").json()[3]["n_tokens"] == 110

    tab.button(f"Delete {NAME}").click()
    tab.confirm("Delete")
    expect(tab.page.locator("#saved-note")).to_contain_text("None yet")
    assert server.get("/slots/files").json() == {"files": []}


def test_256_slots_with_a_live_map_charts_and_defragmentation(visit, model, tmp_path):
    flags = ["-np", 256, "-c", 4096, "--context-shift", "--defrag-thold", -1, "--slot-save-path", tmp_path]
    with serve(model, *flags) as wide:
        for slot in (0, 1):
            wide.complete(tokens(320, slot), 1, id_slot=slot)
        wide.slot(0, "erase")
        tab = visit(f"{wide.url}/#/slots")
        page, rows = tab.page, tab.page.locator("#slot-rows tr")
        expect(rows).to_have_count(256)
        expect(page.locator("#pool-summary")).to_contain_text("50% fragmented")
        page.locator("#map").hover(position={"x": 3, "y": 3})
        expect(page.locator("#map-caption")).to_have_text("Page 0: free.")
        tab.button("Defragment").click()
        expect(tab.toasts).to_contain_text("Moved 20 pages")
        expect(page.locator("#pool-summary")).to_contain_text(" 0% fragmented")
        page.locator("#map").hover(position={"x": 4, "y": 4})
        expect(page.locator("#map-caption")).to_have_text("Page 0: idle, from slot 1.")

        page.evaluate("""() => {
            window.touched = new Set();
            const note = ({target}) => touched.add(target.closest("tr")?.rowIndex);
            const all = {subtree: true, childList: true, attributes: true};
            new MutationObserver((changes) => changes.forEach(note)).observe(document.querySelector("#slot-rows"), all);
        }""")
        with wide.endless_stream(id_slot=255):
            expect(rows.last).to_contain_text("Decode")
            expect(rows.last.locator(".figure").last).to_have_text(re.compile(r"\d"))
            expect(page.locator(".chart.decode .line")).to_have_attribute("d", re.compile("L"))
            expect(page.locator("#map")).to_have_attribute("aria-label", re.compile(r"[1-9]\d* private"))
        assert page.evaluate("[...touched]") == [256], "rows that did not change were drawn again"
        page.close()


def test_an_action_that_waits_says_so_and_cancel_withdraws_it(visit, server):
    server.complete(tokens(20, 1), 1, id_slot=2)
    server.slot(2, "save", "slot-2.bin")
    before = server.get("/slots/files").json()
    tab = visit(f"{server.url}/#/slots")
    with server.endless_stream(id_slot=2):
        expect(tab.page.locator("#slot-rows tr").nth(2)).not_to_contain_text("Idle")
        for action in ("Save", "Restore", "Erase"):
            tab.button(f"{action} slot 2").click()
            expect(tab.dialog).to_contain_text("replaces" if action != "Erase" else "forgets")
            tab.confirm(action)
            wait_for(server.queued)
            expect(tab.dialog.get_by_text("Waiting for the request in slot 2")).to_be_visible()
            expect(tab.dialog.locator("input:read-write, select:enabled")).to_have_count(0)
            tab.confirm("Cancel")
            wait_for(lambda: not server.queued())
    wait_for(lambda: not server.busy())
    assert server.get("/slots").json()[2]["n_tokens"] not in (0, 20)
    assert server.get("/slots/files").json() == before
    expect(tab.toasts).to_be_empty()
    server.delete("/slots/files/slot-2.bin")


def test_a_chat_marks_its_slot_and_is_saved_and_restored_from_its_own_page(tab, server, slot_folder):
    page, save = tab.page, tab.button("Save this chat's slot")
    tab.exchange("Tides", "Ebb")
    page.get_by_role("link", name="Slots and cache").click()
    mark = page.locator("#slot-rows").get_by_role("link", name="Tides")
    slot = int(page.locator("#slot-rows tr", has=page.get_by_role("link", name="Tides")).locator("th").inner_text())
    mark.click()

    with page.expect_response("**/slots/files"):
        save.click()
    expect(tab.dialog.get_by_label("File name")).to_have_value("Tides.bin")
    server.slot(slot, "save", "Tides.bin")
    tab.confirm("Save")
    expect(tab.dialog.get_by_text("This replaces the saved file")).to_be_visible()
    expect(tab.toasts).to_be_empty()
    tab.confirm("Save")
    expect(tab.dialog).to_have_count(0)
    expect(tab.toasts).to_contain_text("Saved")

    save.click()
    expect(tab.dialog).to_contain_text("This replaces")
    server.complete(tokens(9, 2), 1, id_slot=slot)
    tab.confirm("Save")
    expect(tab.dialog).to_contain_text("holds another conversation by now")
    tab.confirm("Cancel")
    save.click()
    expect(tab.toasts).to_contain_text("No slot holds this chat")

    (slot_folder / "cut.bin").write_bytes((slot_folder / "Tides.bin").read_bytes()[:40])
    tab.button("Restore this chat's slot").click()
    expect(tab.dialog.get_by_role("combobox")).to_have_value("Tides.bin")
    tab.confirm("Restore")
    expect(tab.dialog).to_have_count(0)
    page.get_by_role("link", name="Slots and cache").click()
    expect(mark).to_be_visible()
    tab.button("Restore slot 0").click()
    expect(tab.dialog.get_by_role("combobox")).to_have_value("Tides.bin")
    expect(tab.dialog.locator("option:disabled")).to_have_text("cut.bin (cannot be restored)")
    for name in ("cut.bin", "Tides.bin"):
        (slot_folder / name).unlink()


def test_the_figures_are_true_or_say_that_they_are_old(profile, tab, server):
    profile.allowed.append("502")
    page, overview = tab.page, server.get("/slots/overview").json()
    long = {"name": "long.txt", "mimeType": "text/plain", "buffer": b"one two " * 150_000}
    page.locator("#attach-file").set_input_files(long)
    expect(page.locator("#attached")).to_contain_text("long.txt")
    tab.send("Read")
    expect(tab.notice).to_contain_text("has at least")

    server.complete(tokens(100, 8), 1, cache_prompt=False)
    totals = server.get("/slots/overview").json()["totals"]
    assert totals["prefill_tokens"] - overview["totals"]["prefill_tokens"] == 100
    assert totals["prefill_seconds"] > overview["totals"]["prefill_seconds"]

    def look(seconds, **totals):
        """A prompt whose every step takes ten seconds, beside a request that waits for pages."""
        overview["seconds"] = seconds
        overview["totals"] |= totals
        for slot, state in zip(overview["slots"], ("reading", "waiting"), strict=False):
            slot["state"] = state

    look(100, generated_tokens=0, preemptions=1_234_567, prefill_tokens=0, prefill_seconds=0)
    page.route("**/slots/overview", lambda route: route.fulfill(json=overview))
    page.get_by_role("link", name="Slots and cache").click()
    expect(page.locator("#slots-summary")).to_contain_text("1 of 12 busy")
    expect(page.locator(".chart.waiting strong")).to_have_text("1")
    look(101, prefill_tokens=500, prefill_seconds=10)
    expect(page.locator(".chart.prefill strong")).to_have_text("50.0")
    look(105, generated_tokens=9000)
    expect(page.locator(".chart.decode")).to_contain_text("9,000 tokens")
    expect(page.locator(".chart.prefill strong")).to_have_text("50.0")

    page.set_viewport_size({"width": 320, "height": 700})
    cut = "all => all.filter((each) => each.scrollWidth > each.clientWidth).map((each) => each.textContent)"
    assert page.locator(".chart p").evaluate_all(cut) == []

    page.route("**/slots/overview", lambda route: route.fulfill(status=502, body="Bad Gateway"))
    expect(page.get_by_text(re.compile("Not live: these figures are from .* 502"))).to_be_in_viewport()
    page.unroute("**/slots/overview")
    expect(page.locator("#slots-problem")).to_be_hidden()
