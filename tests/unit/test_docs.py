"""The links between the pages of the documentation."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
DOCS = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *DOCS, *sorted(ROOT.glob("notebooks/*.ipynb"))]


def prose_of(page):
    """Return the page's Markdown without its code blocks."""
    text = page.read_text()
    if page.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    return re.sub(r"^ *```.*?^ *```$", "", text, flags=re.MULTILINE | re.DOTALL)


def relative_links(page):
    without_code = re.sub(r"`[^`]*`", "", prose_of(page))
    targets = re.findall(r"\]\(([^)\s]+)[^)]*\)", without_code)
    return [target for target in targets if not re.match(r"\w+:", target)]


def anchors_of(page):
    """Return the anchors that GitHub gives to the page's headings. It numbers those that repeat."""
    anchors, seen = set(), Counter()
    for heading in re.findall(r"^#+ (.+)$", prose_of(page), flags=re.MULTILINE):
        anchor = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        anchors.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
        seen[anchor] += 1
    return anchors


def file_of(page, link):
    path = link.partition("#")[0]
    return (page.parent / path).resolve() if path else page


def resolves(page, link):
    file, anchor = file_of(page, link), link.partition("#")[2]
    if not anchor:
        return file.exists()
    return file.is_file() and anchor in anchors_of(file)


def broken_links(page):
    return [link for link in relative_links(page) if not resolves(page, link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_and_anchor_resolves(page):
    assert broken_links(page) == []


def test_the_readme_links_to_every_page():
    linked = {file_of(README, link) for link in relative_links(README)}
    assert [page for page in DOCS if page.resolve() not in linked] == []


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    (tmp_path / "other.md").write_text("# Try it: `--check`\n\n```sh\n# a comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Top\n\n[a](other.md#try-it---check) [b](#top) [c](https://example.org) `[d](code.md)`\n"
        "[`e`](gone.md) [f](other.md#a-comment) ![g](gone.png) [h](#bottom)\n"
    )
    assert broken_links(page) == ["gone.md", "other.md#a-comment", "gone.png", "#bottom"]
