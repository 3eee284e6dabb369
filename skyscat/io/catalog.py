"""Catalogues: CSV files that list labelled maps."""

import csv
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from skyscat.arrays import PathLike
from skyscat.errors import InputError, about, listed
from skyscat.io.keywords import qualified

_COLUMNS = ("path", "label", "group", "mask")
_DELIMITERS = ",;\t|"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f]")
_SURPLUS = "more cells than the header (quote a cell that holds a separator)"
_MOST_OF_A_KIND = 10


class Catalog(NamedTuple):
    """The columns of a catalogue. A group or a mask is None where the row has none."""

    paths: list[Path]
    labels: list[str]
    groups: list[str | None]
    masks: list[Path | None]


def read_catalog(path: PathLike, *, check: bool = False, skip_missing: bool = False) -> Catalog:
    """Read a UTF-8 catalogue with the columns ``path``, ``label`` and perhaps ``group``, ``mask``.

    Paths are relative to the catalogue. Cells are separated by commas, semicolons, tabs or bars.
    Lines above the header, other columns, blank rows and the spaces around a cell are ignored.

    Parameters
    ----------
    check
        Also refuse what would spoil a training: a file that is missing or listed twice, and a
        class with one member.
    skip_missing
        With `check`, let missing files pass.

    Raises
    ------
    InputError
        With all the faults that were found.

    """
    with about(path):
        try:
            lines = Path(path).read_text(encoding="utf-8-sig").split("\n")
        except UnicodeDecodeError as error:
            raise InputError(f"not CSV in UTF-8; save it as such ({error})") from error
        catalog, numbers = Catalog([], [], [], []), []
        faults: dict[str, list[str]] = defaultdict(list)
        for number, row, surplus in _rows(lines):
            if surplus:
                faults[_SURPLUS].append(f"line {number}")
            elif empty := [name for name in ("path", "label") if not row.get(name)]:
                faults[f"no {empty[0]}"].append(f"line {number}")
            elif any(_CONTROL.search(row.get(name, "")) for name in _COLUMNS):
                faults["a control character"].append(f"line {number}")
            else:
                numbers.append(number)
                catalog.paths.append(_located(path, row["path"]))
                catalog.labels.append(_label(row["label"]))
                catalog.groups.append(_label(row.get("group", "")) or None)
                catalog.masks.append(_located(path, row["mask"]) if row.get("mask") else None)
        if check:
            faults |= _training_faults(catalog, numbers, skip_missing)
        if found := [
            f"{kind}: {listed(places, _MOST_OF_A_KIND)}" for kind, places in faults.items() if places
        ]:
            raise InputError("; ".join(found))
        if not numbers:
            raise InputError("lists no maps")
        return catalog


def _names(cells: list[str]) -> list[str]:
    return [cell.lstrip("#").strip().lower() for cell in cells]  # NumPy's savetxt puts # before a header


def _header(lines: list[str]) -> tuple[int, str, list[str]]:
    """Find the first line that names the columns: its number, its delimiter and the names."""
    for number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS if "path" in line.lower() else ():
            names = _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
            if {"path", "label"} <= set(names):
                if repeated := [name for name in _COLUMNS if names.count(name) > 1]:
                    raise InputError(f"there are two columns named {repeated[0]}")
                return number, delimiter, names
    first = next(filter(str.strip, lines), "")
    raise InputError(f"no row names the columns path and label; the first is {first[:80]!r}")


def _rows(lines: list[str]) -> Iterator[tuple[int, dict[str, str], bool]]:
    """Yield each row's line number, its cells by name, and whether it has cells beyond the header."""
    above, done = 0, 0
    try:
        above, delimiter, names = _header(lines)
        # A last, empty row shows whether a quote was left open and took in the rest of the file.
        body = [line + "\n" for line in (*lines[above:], "")]
        reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
        for cells in reader:
            number, done = above + done + 1, reader.line_num
            row = dict(zip(names, map(str.strip, cells), strict=False))
            if any("\n" in row.get(name, "") for name in _COLUMNS) or (done == len(body) and cells):
                raise InputError(f"line {number}: a quote is not closed, or a cell holds a line break")
            if "".join(cells).strip() and _names(cells) != names:
                yield number, row, bool("".join(cells[len(names) :]).strip())
    except csv.Error as error:
        raise InputError(f"line {above + done + 1}: not CSV ({error})") from error


def _training_faults(catalog: Catalog, numbers: list[int], skip_missing: bool) -> dict[str, list[str]]:
    lines: dict[str, list[int]] = defaultdict(list)
    missing, repeated = [], []
    for number, path, mask in zip(numbers, catalog.paths, catalog.masks, strict=True):
        if earlier := lines[os.path.realpath(path)]:
            repeated.append(f"{path} (lines {earlier[0]} and {number})")
        earlier.append(number)
        files = [path] if mask is None else [path, qualified(mask).path]
        missing += [f"{file} (line {number})" for file in files if not os.path.isfile(file)]
    return {
        "missing files": [] if skip_missing else missing,
        "duplicate paths": repeated,
        "classes with one member": [repr(label) for label, n in Counter(catalog.labels).items() if n == 1],
    }


def _label(cell: str) -> str:
    return unicodedata.normalize("NFC", cell)  # an accent is one character or two, by the system


def _located(catalog: PathLike, cell: str) -> Path:
    return Path(catalog).parent / os.path.expanduser(cell.replace("\\", "/"))
