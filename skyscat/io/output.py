"""Writing files whole or not at all."""

import csv
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from skyscat._typing import PathLike
from skyscat.errors import InputError, about


def check_new(path: PathLike, *, overwrite: bool) -> None:
    """Refuse a path that cannot be written, or that exists and may not be replaced."""
    target = Path(path)
    with about(path):
        if target.is_dir():
            raise InputError("is a folder, not a file name")
        if target.exists() and not overwrite:
            raise InputError("exists already; pass --overwrite (overwrite=True) to replace it")
        if not target.parent.is_dir():
            raise InputError("its folder does not exist")
        if not os.access(target.parent, os.W_OK):
            raise InputError("its folder is not writable")


@contextmanager
def new_file(path: PathLike, *, overwrite: bool) -> Iterator[Path]:
    """Yield a draft of the same name, which becomes `path` if nothing is raised."""
    check_new(path, overwrite=overwrite)
    target = Path(path).resolve()
    with about(path), tempfile.TemporaryDirectory(prefix=".skyscat-", dir=target.parent) as folder:
        draft = Path(folder, Path(path).name)
        yield draft
        draft.replace(target)


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running a cell as a formula. Plain numbers are left as they are."""
    risky = cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return "'" + cell if risky and not cell[1:].replace(".", "", 1).isdigit() else cell


def write_csv(path: PathLike, rows: Iterable[Iterable[object]], *, overwrite: bool) -> None:
    """Write rows as UTF-8 CSV, in which text stays text."""
    with new_file(path, overwrite=overwrite) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([as_text(c) if isinstance(c, str) else c for c in row] for row in rows)
