"""The manual's Python."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
STANDING_ALONE = [
    "README.md",
    "docs/kv.md",
    "docs/codes.md",
    "docs/export.md",
    "docs/kernels.md",
    "docs/packing.md",
    "docs/storage.md",
    "docs/transformers.md",
]
RUNNING_ON = ["docs/dedup.md", "docs/memory.md"]  # A block uses the names of those before it.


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
