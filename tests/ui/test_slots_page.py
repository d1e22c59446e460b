"""The slots page, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.server.running import serve, tokens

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
