"""The manual as a whole: its links, its length, and the page that is generated."""

import re
import runpy

import pytest

from tests.harness import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """(file, anchor) of each link that stays inside the repository."""
    for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield ((page.parent / path).resolve() if path else page), anchor


def words(pages):
    return sum(len(page.read_text().split()) for page in pages)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert set(others) <= {file for file, _ in links(readme)}


def test_pages_that_the_code_names_exist():
    sources = [file for top in ("stager", "bench") for file in (ROOT / top).rglob("*.py")]
    named = {name for file in sources for name in re.findall(r"docs/\S+\.md", file.read_text())}
    assert named
    assert not [name for name in named if not (ROOT / name).exists()]


def test_the_manual_stays_short():
    assert 0 < words((DOCS / "guides").glob("*.md")) <= 5_000
    assert words(DOCS.rglob("*.md")) <= 22_400


def test_the_command_reference_is_current():
    generated = runpy.run_path(ROOT / "scripts/command_reference.py")["page"]()
    assert (DOCS / "commands.md").read_text() == generated + "\n", "run `make docs`"
