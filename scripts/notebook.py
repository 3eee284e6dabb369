"""Make docs/tutorial.ipynb from docs/tutorial.md, without outputs.

python scripts/notebook.py
"""

from pathlib import Path

import jupytext
import nbformat

PAGE = Path(__file__).parents[1] / "docs" / "tutorial.md"
NOTEBOOK = PAGE.with_suffix(".ipynb")
KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}
# The page's examples run from the repository's root, and Jupyter starts in the notebook's folder.
SETUP = """%matplotlib inline
import os

if not os.path.isdir("data"):
    os.chdir("..")  # to the root of the repository"""


def notebook_text() -> str:
    """Give the notebook. Its cells are numbered, and not named at random, so that it is always the same."""
    notebook = jupytext.read(PAGE)
    notebook.metadata = {"kernelspec": KERNEL}
    notebook.cells.insert(1, nbformat.v4.new_code_cell(SETUP))
    for number, cell in enumerate(notebook.cells):
        cell.id = f"cell-{number}"
    return nbformat.writes(notebook) + "\n"


if __name__ == "__main__":
    NOTEBOOK.write_text(notebook_text(), encoding="utf-8")
