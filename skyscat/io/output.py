"""Writing files whole or not at all."""

import csv
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from skyscat.arrays import PathLike
from skyscat.errors import InputError, about
from skyscat.io.drafts import draft_beside

FITS_ENDINGS = (".fits", ".fit", ".fits.gz")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


class _Draft(NamedTuple):
    file: Path
    target: PathLike
    overwrite: bool


_pending: ContextVar[tuple[ExitStack, list[_Draft]] | None] = ContextVar("pending", default=None)


def check_new(path: PathLike, *, overwrite: bool) -> None:
    """Refuse a path that cannot be written, or that exists and may not be replaced."""
    with about(path):
        target = Path(os.path.realpath(path))
        if target.is_dir():
            raise InputError("is a folder, not a file name")
        if target.exists() and not target.is_file():
            raise InputError("is a device or a pipe, not a file")
        if target.exists() and not overwrite:
            raise InputError("exists already; pass `overwrite=True` to replace it")
        if not target.parent.is_dir():
            raise InputError("its folder does not exist")
        if not os.access(target.parent, os.W_OK | os.X_OK):
            raise InputError("its folder is not writable")


def check_disk(path: PathLike) -> None:
    """Write a trial beside `path`: permissions do not tell of a full disk or an exhausted quota."""
    with about(path), tempfile.TemporaryFile(dir=Path(os.path.realpath(path)).parent, buffering=0) as trial:
        trial.write(b"\0")


@contextmanager
def all_or_none() -> Iterator[None]:
    """Hold back the files that `new_file` writes inside, until all of them are complete."""
    if _pending.get():
        yield
        return
    drafts: list[_Draft] = []
    with ExitStack() as cleanup:
        cleanup.callback(_pending.reset, _pending.set((cleanup, drafts)))
        yield
        for draft in drafts:  # again, since another job may have taken the name meanwhile
            check_new(draft.target, overwrite=draft.overwrite)
        for draft in drafts:
            with about(draft.target):
                draft.file.replace(os.path.realpath(draft.target))


@contextmanager
def new_file(path: PathLike, *, overwrite: bool) -> Iterator[Path]:
    """Yield a draft of the same name, which becomes `path` if nothing is raised."""
    check_new(path, overwrite=overwrite)
    target = Path(os.path.realpath(path))
    with all_or_none(), about(path):
        pending = _pending.get()
        assert pending is not None
        cleanup, drafts = pending
        draft = cleanup.enter_context(draft_beside(path))
        yield draft
        with draft.open("r+b") as file:  # or a crash could leave the new name without its content
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        drafts.append(_Draft(draft, path, overwrite))


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running a cell as a formula. Plain numbers are left as they are."""
    risky = cell.startswith(("\t", "\r")) or cell.lstrip().startswith(("=", "+", "-", "@"))
    are_numbers = all(map(_NUMBER.fullmatch, cell.split(" ")))
    return "'" + cell if risky and not are_numbers else cell


def write_csv(path: PathLike, rows: Iterable[Iterable[object]], *, overwrite: bool) -> None:
    """Write rows as UTF-8 CSV, in which text stays text."""
    with (
        new_file(path, overwrite=overwrite) as draft,
        draft.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        csv.writer(file).writerows([as_text(c) if isinstance(c, str) else c for c in row] for row in rows)
