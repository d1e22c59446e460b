"""PDFs and images in the page, in Chromium."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow


def printed(profile, html):
    """A PDF as Chromium prints it."""
    page = profile.new_page()
    page.set_content(html)
    return page.pdf()


def test_a_pdf_attaches_as_its_text_and_large_drafts_outlast_a_reload(sent, tab, profile):
    problem = tab.page.locator("#composer-problem")
    tab.choose("Attach files", "scan.pdf", printed(profile, "<hr>"))
    expect(problem).to_contain_text("“scan.pdf” was not attached. The PDF has no text")
    pdf = printed(profile, "<p style='break-after: page'>Größe: 16 <b>tokens</b></p><p>The second page</p>")
    tab.choose("Attach files", "no-ending", pdf)
    expect(tab.button("Remove no-ending")).to_be_visible()
    for name in ("a.txt", "b.txt"):  # together they are more than a tab's own storage holds
        tab.choose("Attach files", name, b"line\n" * 700_000)
        expect(tab.button(f"Remove {name}")).to_be_visible()
    tab.reload()
    for name in ("a.txt", "b.txt"):
        tab.button(f"Remove {name}").click()
    tab.exchange("Read it", "ok")
    assert (
        sent[0]["messages"][0]["content"] == "File: no-ending\n```\nGröße: 16 tokens\n\nThe second page\n```\n\nRead it"
    )
