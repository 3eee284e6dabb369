"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

import skyscat
from skyscat.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


@pages
def test_examples(page, tmp_path, monkeypatch):
    """Blocks marked ``python`` or ``sh`` run in order. Those marked ``py`` need the reader's own files."""
    (tmp_path / "data").symlink_to(ROOT / "data")
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S):
        if language == "python":
            exec(compile(block, page.name, "exec"), names)
        elif language == "sh":
            for line in block.splitlines():
                assert main(shlex.split(line)[1:]) == 0, line


@pages
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page_and_the_reference_every_name():
    readme, reference = ((ROOT / name).read_text("utf-8") for name in ("README.md", "docs/api.md"))
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()})" not in readme] == []
    assert [name for name in skyscat.__all__ if f"`{name}" not in reference] == []
