"""The manual stays short, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL, *sorted(ROOT.glob("models/**/*.md"))]


def prose(page):
    """The page without its listings, in which `#` starts a comment."""
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """The anchors that GitHub gives to the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    links = re.findall(r'(?:\]\(|src=")([^)"]+)', re.sub(r"`[^`]*`", "", prose(page)))
    return [link for link in links if "://" not in link and not resolves(page, link)]


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_relative_links_and_anchors_resolve(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "## The `auto` backend\n```sh\n# comment\n```\n"
        '[a](#the-auto-backend) [b](page.md#comment) [`c`](gone.md) <img src="gone.png"> `f[0](x)`'
    )
    assert broken_links(page) == ["page.md#comment", "gone.md", "gone.png"]


def test_the_manual_has_at_most_20_pages_and_the_readme_lists_each():
    readme = prose(ROOT / "README.md")
    assert len(MANUAL) <= 20
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in readme] == []
