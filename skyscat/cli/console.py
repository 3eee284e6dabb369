"""Printing, from rank 0 only."""

import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from skyscat.errors import Remark
from skyscat.work.mpi import launched_rank
from skyscat.work.progress import Progress, Stage, bars

_LOG_SECONDS = 10  # between the lines of progress in a log


def with_flags(message: str) -> str:
    """Respell the parameters that the library names, such as `nside=` or `nest=False`, as flags."""

    def flag(match: re.Match[str]) -> str:
        name, value = match[1].replace("_", "-"), match[2].strip("\"'")
        if (name, value) == ("nest", "False"):
            return "--ring"
        return f"--{name}" if value in ("", "True") else f"--{name} {value}"

    return re.sub(r"`(\w+)=([^`]*)`", flag, message)


def say(text: object) -> None:
    """Print a result."""
    if launched_rank() == 0:
        print(text)


def say_table(rows: Sequence[Sequence[str]], align: Callable[[str, int], str] = str.rjust) -> None:
    """Print rows of text in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say("  ".join(map(align, row, widths)).rstrip())


def say_written(*paths: Path | None) -> None:
    """Name the outputs that were asked for."""
    for path in filter(None, paths):
        say(f"wrote {path}")


def note(text: object) -> None:
    """Print a remark, to standard error."""
    if launched_rank() == 0:
        print(_as_note(text), file=sys.stderr)


def _as_note(text: object) -> str:
    return f"skyscat: {with_flags(str(text))}"


@contextmanager
def remarks_as_notes() -> Iterator[list[str]]:
    """Print each of the library's remarks once, as a plain line.

    Yields the list of those lines. A rank above 0 only adds to it, and `mpi.finish` prints them.
    """
    lines: list[str] = []
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any) -> None:
        if not issubclass(category, Remark):
            usual(message, category, *place)
        elif _as_note(message) not in lines:
            lines.append(_as_note(message))
            note(message)

    with warnings.catch_warnings(action="always", category=Remark):
        warnings.showwarning = show  # type: ignore[assignment]
        yield lines


def stages() -> AbstractContextManager[Stage]:
    """Yield a function that starts a named step and gives the hook for its progress.

    A terminal gets a live bar. A log, such as that of a batch job, gets a line now and then.
    """
    is_watched = sys.stderr.isatty() and launched_rank() == 0
    return bars() if is_watched else nullcontext(_logged)


def _logged(name: str) -> Progress:
    last = time.monotonic()

    def report(done: int, total: int) -> None:
        nonlocal last
        if time.monotonic() > last + _LOG_SECONDS and done < total:
            last = time.monotonic()
            note(f"{name} [{'#' * (20 * done // total):-<20}] {done}/{total}")

    return report
