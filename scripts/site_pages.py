"""MkDocs hooks: the pages that are made from the README, the changelog and the code.

`make docs` builds the site. Its menu is the README's tables of pages, so that they are listed once.
"""

import inspect
import re
from pathlib import Path

import typer
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

import skyscat
from skyscat.cli import app
from skyscat.learn.classifier import Prediction
from skyscat.results.result import Result
from skyscat.work import Runner

ROOT = Path(__file__).parents[1]
REFERENCES = {"Python reference": "python-reference.md", "Command reference": "command-reference.md"}
COPIED = ("LICENSE", "CITATION.cff")


def python_reference() -> str:
    simulators = [getattr(skyscat.simulate, name) for name in skyscat.simulate.__all__]
    public = [getattr(skyscat, name) for name in skyscat.__all__ if name != "simulate"]
    documented = [item for item in (*public, Result, Prediction, Runner, *simulators) if callable(item)]
    entries = [f"::: {item.__module__}.{item.__name__}" for item in documented]
    return "\n\n".join(["# Python reference", *entries])


def command_reference() -> str:
    lines = ["# Command reference"]
    for name, command in typer.main.get_command(app).commands.items():
        context = typer.Context(command, info_name=f"skyscat {name}", terminal_width=100)
        lines += [f"## skyscat {name}", f"```text\n{inspect.cleandoc(command.get_help(context))}\n```"]
    return "\n\n".join(lines)


def from_root(name: str) -> str:
    """Give a page of the project's root, with its links as seen from the manual."""
    text = (ROOT / name).read_text(encoding="utf-8")
    return text.replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md")


def on_config(config: MkDocsConfig) -> None:
    manual = from_root("README.md").partition("## Manual")[2]
    config.nav = [{"skyscat": "index.md"}]
    for heading, table in re.findall(r"^\| (\w[^|]*?) \|[^\n]*\n\|---[^\n]*\n((?:\|.*\n)+)", manual, re.M):
        pages = re.findall(r"\[([^]]+)\]\(([\w/-]+\.md)\)", table)
        config.nav.append({heading.capitalize(): [{title: page} for title, page in pages]})
    config.nav.append({"From the code": [{title: page} for title, page in REFERENCES.items()]})
    config.nav.append({"Changelog": "changelog.md"})


def on_files(files: Files, config: MkDocsConfig) -> None:
    pages = {
        "index.md": from_root("README.md"),
        "changelog.md": from_root("CHANGELOG.md"),
        "python-reference.md": python_reference(),
        "command-reference.md": command_reference(),
    }
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))
    for name in COPIED:
        files.append(File.generated(config, name, abs_src_path=str(ROOT / name)))
