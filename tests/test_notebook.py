"""The tutorial's notebook is in step with its page."""

import re
import runpy
from pathlib import Path

import nbformat

ROOT = Path(__file__).parents[1]
NOTEBOOK = ROOT / "docs" / "tutorial.ipynb"


def test_the_notebook_is_made_from_the_page():
    made = runpy.run_path(str(ROOT / "scripts" / "notebook.py"))["notebook_text"]()
    assert NOTEBOOK.read_text("utf-8") == made, "run `make notebook`"


def test_its_code_is_the_python_that_the_page_runs():
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbformat.validate(notebook)
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    code = [source for source in sources if not source.startswith("%")]  # not the set-up, nor the commands
    page = NOTEBOOK.with_suffix(".md").read_text("utf-8")
    assert code == re.findall(r"^```python\n(.*?)\n^```", page, re.M | re.S)
