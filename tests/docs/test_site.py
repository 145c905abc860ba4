"""The manual hangs together, as plain Markdown and as a site."""

import json
import re
from pathlib import Path

import pytest

from tests.support.side_venv import run_beside

ROOT = Path(__file__).parents[2]
MANUAL = sorted((ROOT / "docs").rglob("*.md"))


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links(page):
    """Each link within the repository, as its file and its anchor."""
    targets = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in targets]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_no_link_is_broken():
    broken = [
        f"{page.relative_to(ROOT)} to {target.name}#{anchor}"
        for page in [*MANUAL, *ROOT.glob("*.md")]
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_every_page_is_in_the_contents_and_in_the_sites_menu():
    contents = ROOT / "docs/README.md"
    menu = {ROOT / "docs" / path for path in re.findall(r"[\w/-]+\.md", (ROOT / "mkdocs.yml").read_text())}
    assert {contents, *(target for target, _ in links(contents))} == menu == set(MANUAL)


@pytest.mark.full
def test_the_site_builds_with_no_warning_and_can_be_searched(tmp_path):
    run_beside("docs", "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path, cwd=ROOT)
    entries = json.loads((tmp_path / "search/search_index.json").read_text())["docs"]
    assert any("keys-file" in entry["text"] for entry in entries if entry["location"].startswith("guides/team"))
