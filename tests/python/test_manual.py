"""The manual's Python, run page by page."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def code(page, language="python"):
    return "".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize(
    "page", [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if code(page)], ids=lambda p: p.name
)
def test_the_manuals_code_runs(page):
    exec(code(page), {})
