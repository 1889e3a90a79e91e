"""The manual: its links lead somewhere, nothing is left out of it, and the tutorial's spec is real."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from stepmark.suite.errors import InputError
from stepmark.suite.loading.specs import load_spec

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"
TUTORIAL_FILES = ROOT / "examples" / "tutorial"


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    parsed = tokens(page)
    titles = (parsed[at + 1].content for at, token in enumerate(parsed) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def relative_links(page):
    """The address of each link or image, with the file and the anchor that it leads to."""
    for inline in (child for token in tokens(page) for child in token.children or ()):
        address = inline.attrGet("href") or inline.attrGet("src")
        if address and not (parts := urlsplit(address)).scheme:
            yield address, (page.parent / unquote(parts.path or page.name)).resolve(), parts.fragment


def broken_links(page):
    return [
        address
        for address, path, anchor in relative_links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_anchors_resolve(page):
    assert broken_links(page) == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# It's `[here]`\n[a](#its-here) [b](page.md#its-here) [c](#code) [d\nd](gone.md) ![e](gone.png)\n"
        "```sh\n# code\n[f](not-a-link.md)\n```\n"
    )
    assert broken_links(page) == ["#code", "gone.md", "gone.png"]


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    assert set(PAGES) - {path for _, path, _ in relative_links(index)} == {ROOT / "README.md", index}


def test_the_manual_names_every_benchmark_script():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    scripts = (path.name for path in (ROOT / "benchmarks").glob("*.py"))
    assert not [name for name in scripts if not re.search(rf"(`|benchmarks/){re.escape(name)}", text)]


def test_the_tutorials_spec_is_the_one_shown_and_loads():
    path = TUTORIAL_FILES / "concrete.toml"
    assert path.read_text() in [token.content for token in tokens(TUTORIAL) if token.info == "toml"]
    assert load_spec(str(path)).target == {"mae": 1.5}


def test_the_tutorials_mistake_is_refused(tmp_path):
    spec = (TUTORIAL_FILES / "concrete.toml").read_text().replace('exclude = ["sample"]\n', "")
    (tmp_path / "concrete.toml").write_text(spec)
    (tmp_path / "concrete.csv").write_bytes((TUTORIAL_FILES / "concrete.csv").read_bytes())
    with pytest.raises(InputError, match="column 'sample': counts the rows"):
        load_spec(str(tmp_path / "concrete.toml"))
