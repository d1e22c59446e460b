"""axe-core on each page and dialog, in Chromium."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.ui.browser import check_accessibility

pytestmark = pytest.mark.slow

REPLY = (
    "<think>Hm.</think>## Title\n\n[a link](https://example.com) `code`\n\n> quoted\n\n| a |\n|---|\n| 1 |\n\n"
    "```python\ndef f():  # note\n    return 'a' * 2\n```\n\n$$x^2$$"
)


def test_a_replys_buttons_fit_a_phone(tab):
    golden = Path(__file__).with_name("golden-export-2.json").read_text("utf-8")
    tab.choose("Import chats", "chats.json", golden.replace('"stopped"', '"limit"').encode())
    tab.chats.click()
    tab.page.set_viewport_size({"width": 320, "height": 700})
    tab.button("Previous version").click()
    expect(tab.button("Continue")).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 360)])
def test_no_serious_finding_and_no_sideways_scroll(tab, server, scheme, width):
    def from_sidebar(control):
        if width < 800:
            tab.button("Open the menu").click()
        control.click()

    page = tab.page
    page.emulate_media(color_scheme=scheme, reduced_motion="reduce")
    page.set_viewport_size({"width": width, "height": 1400})
    tab.choose("Attach files", f"{'long' * 30}.txt", b"text")
    tab.exchange("Show me", REPLY)
    tab.button("Colour tokens by probability").click()
    tab.exchange("And colours", "Hello")
    tab.set(extra='{"top_p": 7}')
    tab.send("Refuse this")
    expect(tab.notice).to_contain_text("refused")
    check_accessibility(page)

    tab.set(top_p=7)
    from_sidebar(tab.button("Settings"))
    check_accessibility(page)
    tab.button("Close the settings").click()
    if width < 800:
        check_accessibility(page)
        page.keyboard.press("Escape")
        expect(tab.button("Open the menu")).to_be_focused()

    from_sidebar(page.get_by_role("link", name="Slots and cache"))
    with server.endless_stream(id_slot=0):
        expect(page.locator("#slot-rows tr").first).to_contain_text("Decode")
        check_accessibility(page)
    tab.button("Erase slot 0").click()
    check_accessibility(page)
