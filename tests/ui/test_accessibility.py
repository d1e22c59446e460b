"""axe-core on each page and dialog, in Chromium."""

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

REPLY = (
    "<think>Hm.</think>## Title\n\n[a link](https://example.com) `code`\n\n> quoted\n\n| a |\n|---|\n| 1 |\n\n"
    "```python\ndef f():  # note\n    return 'a' * 2\n```\n\n$$x^2$$"
)


def check(page):
    violations = Axe().run(page).response["violations"]
    serious = [each for each in violations if each["impact"] in ("serious", "critical")]
    assert [(each["id"], node["html"], node["failureSummary"]) for each in serious for node in each["nodes"]] == []
    overflowing = "all => all.filter((each) => each.scrollWidth > each.clientWidth).map((each) => each.id)"
    assert page.locator("html, #scroller, #slots-page, .rows, dialog").evaluate_all(overflowing) == []


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 360)])
def test_no_serious_finding_and_no_sideways_scroll(tab, server, scheme, width):
    def from_sidebar(control):
        if width < 800:
            tab.button("Open the menu").click()
        control.click()

    page = tab.page
    page.emulate_media(color_scheme=scheme, reduced_motion="reduce")
    page.set_viewport_size({"width": width, "height": 1400})
    tab.choose("Attach text files", f"{'long' * 30}.txt", b"text")
    tab.exchange("Show me", REPLY)
    tab.button("Colour tokens by probability").click()
    tab.exchange("And colours", "Hello")
    tab.set(top_p=7)
    tab.send("Refuse this")
    expect(tab.notice).to_contain_text("refused")
    check(page)

    from_sidebar(tab.button("Settings"))
    check(page)
    tab.button("Close the settings").click()
    if width < 800:
        check(page)
        page.keyboard.press("Escape")
        expect(tab.button("Open the menu")).to_be_focused()

    from_sidebar(page.get_by_role("link", name="Slots and cache"))
    with server.endless_stream(id_slot=0):
        expect(page.locator("#slot-rows tr").first).to_contain_text("Writing")
        check(page)
    tab.button("Erase slot 0").click()
    check(page)
