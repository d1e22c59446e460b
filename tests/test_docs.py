"""Every relative link in the docs leads to a file, and every anchor to a heading."""

import re
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


@cache
def parsed(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def anchors(page):
    """Names each heading as GitHub does, which numbers those that repeat."""
    tokens, seen = parsed(page), Counter()
    for at, token in enumerate(tokens):
        if token.type == "heading_open":
            text = "".join(child.content for child in tokens[at + 1].children)
            name = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            yield f"{name}-{seen[name]}" if seen[name] else name
            seen[name] += 1


def broken_links(page):
    for child in (child for token in parsed(page) for child in token.children or ()):
        link = child.attrs.get("href") or child.attrs.get("src")
        if not link or (parts := urlsplit(link)).scheme:
            continue
        target = (page.parent / unquote(parts.path)).resolve() if parts.path else page
        anchor = unquote(parts.fragment) if target.suffix == ".md" else ""
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    (tmp_path / "other.md").write_text("# Save, `restore` and erase\n\n## Limits\n\n## Limits\n")
    (page := tmp_path / "page.md").write_text(
        "# Top\n\n[a](#top) [b](other.md#save-restore-and-erase) [c](other.md#limits-1) <https://example.com/x>\n\n"
        "| [d](other.md#top) |\n|---|\n| ![e](gone.png) `[f](code.md)` |\n"
    )
    assert list(broken_links(page)) == ["other.md#top", "gone.png"]
