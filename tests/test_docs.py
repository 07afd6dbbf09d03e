"""Runs each page's Python blocks in order, as a reader would."""

import re
import runpy

import pytest
from helpers import ROOT, once

PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]


@once
@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), {})
    assert capsys.readouterr().out


@once
def test_the_api_page_matches_the_docstrings():
    script = runpy.run_path(ROOT / "docs" / "write_api.py")
    assert script["PAGE"].read_text() == script["page"](), "Run `python docs/write_api.py`."
