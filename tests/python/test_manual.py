"""The manual's Python, and its links."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
STANDING_ALONE = [
    "README.md",
    "docs/choosing.md",
    "docs/kv.md",
    "docs/codes.md",
    "docs/export.md",
    "docs/kernels.md",
    "docs/packing.md",
    "docs/storage.md",
    "docs/transformers.md",
]
RUNNING_ON = ["docs/dedup.md", "docs/memory.md"]  # A block uses the names of those before it.
PAGES = ["README.md", "CONTRIBUTING.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]

whole_tree = pytest.mark.skipif(not (ROOT / "Cargo.toml").exists(), reason="a bundle lacks most files that are linked")


def blocks(page, language="python"):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert found
    return found


@pytest.mark.parametrize("page", STANDING_ALONE + RUNNING_ON)
def test_the_manuals_code_runs(page):
    for block in blocks(page) if page in STANDING_ALONE else ["".join(blocks(page))]:
        exec(block, {})


def test_no_page_with_python_is_left_out():
    pages = [f"docs/{page.name}" for page in ROOT.glob("docs/*.md") if "```python" in page.read_text()]
    assert set(pages) <= set(STANDING_ALONE + RUNNING_ON)


def prose(file):
    return re.sub(r"^```.*?^```", "", file.read_text(), flags=re.DOTALL | re.MULTILINE)


def links(page):
    """The file and the anchor of each relative link."""
    file = ROOT / page
    found = re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(file))
    return [((file.parent / (path or file.name)).resolve(), anchor) for path, anchor in found]


def anchors(file):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", prose(file), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@whole_tree
@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert [file for file, _ in links(page) if not file.exists()] == []
    assert [(file, anchor) for file, anchor in links(page) if anchor and anchor not in anchors(file)] == []


@whole_tree
@pytest.mark.parametrize("folder", ["examples", "crates/longshore/examples", "docs"])
def test_every_example_and_page_is_linked(folder):
    files = {file.resolve() for file in (ROOT / folder).iterdir() if file.is_file()}
    assert files
    assert files - {file for page in PAGES for file, _ in links(page)} == set()
