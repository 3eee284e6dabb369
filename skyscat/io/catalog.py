"""Catalogues: CSV files that list labelled maps."""

import csv
import glob
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from skyscat.arrays import PathLike
from skyscat.errors import InputError, about, listed
from skyscat.io.keywords import qualified
from skyscat.maps.skymap import Spin2

_COLUMNS = ("path", "group", "mask")  # beside those of the label
_OF_A_CHANNEL = re.compile(r"(?P<kind>path|mask)[_:]\s*(?P<channel>.+)", re.IGNORECASE)
_HALF = re.compile(r"((?P<pair>.+)\.)?(?P<letter>[QU])", re.IGNORECASE)
_DELIMITERS = ",;\t|"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f]")
_SPACE = re.compile("[\u00a0\u2007\u202f]")  # the no-break spaces
_SURPLUS = "more cells than the header (quote a cell that holds a separator)"
_MOST_OF_A_KIND = 10  # faults that a message lists before it counts the rest

Files = Path | dict[str, Path | Spin2]  # one file, or one for each channel: two for Q and U


class Catalog(NamedTuple):
    """The columns of a catalogue.

    Each of the `paths` and `masks` is a file, or a dict of them by channel, with a `Spin2` of two files for
    Q and U. The `labels` and `groups` are text. A mask or a group is None where the row has none.
    """

    paths: list[Files]
    labels: list[str]
    groups: list[str | None]
    masks: list[Files | None]

    def __repr__(self) -> str:
        return f"<Catalog of {len(self.paths)} maps, labelled {listed(list(dict.fromkeys(self.labels)), 8)}>"

    def files(self) -> list[Path]:
        """List every map and mask."""
        return [file for entry in (*self.paths, *self.masks) for file in _files(entry)]


def _files(entry: object) -> list[Path]:
    if isinstance(entry, dict):
        return [file for part in entry.values() for file in _files(part)]
    if isinstance(entry, Spin2):
        return _files(entry.q) + _files(entry.u)
    return [entry] if isinstance(entry, Path) else []


def read_catalog(
    path: PathLike, *, label: str | Sequence[str] = "label", check: bool = False, skip_missing: bool = False
) -> Catalog:
    """Read a UTF-8 catalogue with the columns ``path``, ``label`` and perhaps ``group``, ``mask``.

    Cells are separated by commas, semicolons, tabs or bars. Lines above the header, other columns,
    blank rows and the spaces around a cell are ignored.

    In place of ``path``, columns such as ``path_dust`` and ``path_hi`` give a file for each channel, and
    ``mask_dust`` that channel's mask. ``path_Q`` and ``path_U`` make the spin-2 channel "P", and
    ``path_g.Q`` and ``path_g.U`` one named "g".

    Parameters
    ----------
    path
        The catalogue. The paths in it are relative to its folder.
    label
        The column that has the labels. The cells of several are joined by spaces.
    check
        Also refuse what would spoil a training: a file that is missing or listed twice, and a
        class with one member.
    skip_missing
        With `check`, let missing files pass.

    Returns
    -------
    Catalog
        Its ``paths``, ``labels``, ``groups`` and ``masks``.

    Raises
    ------
    InputError
        With all the faults that were found.

    Examples
    --------
    >>> np.savetxt("maps.csv", ["path,label", "a.fits,0.70", "b.fits,2.0"], fmt="%s")
    >>> skyscat.read_catalog("maps.csv").labels
    ['0.70', '2.0']

    """
    labels = [title.lower() for title in ([label] if isinstance(label, str) else label)]
    with about(path):
        catalog, numbers = Catalog([], [], [], []), []
        faults: dict[str, list[str]] = defaultdict(list)
        for number, row, _, surplus in _rows(_lines(path), labels):
            if fault := _SURPLUS if surplus else _fault(row, labels):
                faults[fault].append(f"line {number}")
                continue
            numbers.append(number)
            catalog.paths.append(_entry(path, row, "path"))
            catalog.labels.append(_label(" ".join(row[title] for title in labels)))
            catalog.groups.append(_label(row.get("group", "")) or None)
            catalog.masks.append(_entry(path, row, "mask") or None)
        if check:
            faults |= _training_faults(catalog, numbers, skip_missing)
        found = [f"{kind}: {listed(places, _MOST_OF_A_KIND)}" for kind, places in faults.items() if places]
        if found:
            raise InputError("; ".join(found))
        if not numbers:
            raise InputError("lists no maps")
        return catalog


def other_columns(path: PathLike) -> list[dict[str, str]]:
    """Give each row's cells by name, but for its files and its group."""
    return [row.others for row in _rows(_lines(path), [])]


def _lines(path: PathLike) -> list[str]:
    try:
        return _SPACE.sub(" ", Path(path).read_text(encoding="utf-8-sig")).split("\n")
    except UnicodeDecodeError as error:
        raise InputError(f"not CSV in UTF-8; save it as such ({error})") from error


def _fault(row: dict[str, str], labels: list[str]) -> str | None:
    if empty := [name for name in row if not row[name] and (name.startswith("path") or name in labels)]:
        return f"no {empty[0]}"
    if any(map(_CONTROL.search, row.values())):
        return "a control character"
    if row.get("mask") and any(cell for name, cell in row.items() if name.startswith("mask_")):
        return "both a shared mask and a channel's own"
    return None


def _entry(catalog: PathLike, row: dict[str, str], kind: str) -> Files:
    """Give a row's "path" or "mask": one file, or those of its channels."""
    if row.get(kind):
        return _located(catalog, row[kind])
    cells = {name.removeprefix(f"{kind}_"): cell for name, cell in row.items() if name.startswith(f"{kind}_")}
    files = {channel: _located(catalog, cell) for channel, cell in cells.items() if cell}
    if kind == "mask":
        return {**files}
    channels = {channel: [files[name] for name in names] for channel, names in _channels(list(files)).items()}
    return {channel: Spin2(*own) if len(own) == 2 else own[0] for channel, own in channels.items()}


def _channels(names: list[str]) -> dict[str, list[str]]:
    """Group the names after ``path_`` into channels, with Q before U."""
    channels: dict[str, list[str]] = defaultdict(list)
    for name in names:
        half = _HALF.fullmatch(name)
        channels[half["pair"] or "P" if half else name].append(name)
    for channel, parts in channels.items():
        parts.sort(key=str.upper)
        letters = "".join(name[-1].upper() if _HALF.fullmatch(name) else "-" for name in parts)
        if letters not in ("-", "QU"):
            raise InputError(f"the channel {channel} needs one column, or one for Q and one for U")
    return channels


def _names(cells: list[str], labels: list[str]) -> list[str]:
    """Give the names of the columns that are read, and "" for the others."""
    bare = [cell.lstrip("#").strip() for cell in cells]  # NumPy's savetxt puts # before a header
    names = [cell.lower() if cell.lower() in (*_COLUMNS, *labels) else "" for cell in bare]
    if "path" in names:
        return names
    matches = map(_OF_A_CHANNEL.fullmatch, bare)
    return [
        f"{m['kind'].lower()}_{m['channel']}" if m else name for name, m in zip(names, matches, strict=True)
    ]


def _header(lines: list[str], labels: list[str]) -> tuple[int, str, list[str]]:
    """Find the first line that names the columns: its number, its delimiter and its cells."""
    for number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS if "path" in line.lower() else ():
            titles = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            names = _names(titles, labels)
            if set(labels) <= set(names) and any(name.startswith("path") for name in names):
                _check_columns(names)
                return number, delimiter, titles
    first = next(filter(str.strip, lines), "")
    raise InputError(
        f"no row names the columns {' and '.join(['path', *labels])}; the first is {first[:80]!r}"
    )


def _check_columns(names: list[str]) -> None:
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"there are two columns named {repeated[0]}")
    channels = _channels([name.removeprefix("path_") for name in names if name.startswith("path_")])
    for name in names:
        if name.startswith("mask_") and name.removeprefix("mask_") not in channels:
            raise InputError(f"the column {name} belongs to none of the channels {listed(list(channels))}")


class _Row(NamedTuple):
    """A row's line number, the cells that are read and the others, and whether any lie beyond the header."""

    number: int
    cells: dict[str, str]
    others: dict[str, str]
    has_surplus: bool


def _rows(lines: list[str], labels: list[str]) -> Iterator[_Row]:
    above, done = 0, 0
    try:
        above, delimiter, titles = _header(lines, labels)
        names = _names(titles, labels)
        unread = ["" if name else title.strip() for name, title in zip(names, titles, strict=True)]
        # A last, empty row shows whether a quote was left open and took in the rest of the file.
        body = [line + "\n" for line in (*lines[above:], "")]
        reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
        for cells in reader:
            number, done = above + done + 1, reader.line_num
            row = _by_name(names, cells)
            if any("\n" in cell for cell in row.values()) or (done == len(body) and cells):
                raise InputError(f"line {number}: a quote is not closed, or a cell holds a line break")
            if "".join(cells).strip() and _names(cells, labels) != names:
                yield _Row(number, row, _by_name(unread, cells), bool("".join(cells[len(names) :]).strip()))
    except csv.Error as error:
        raise InputError(f"line {above + done + 1}: not CSV ({error})") from error


def _by_name(names: list[str], cells: list[str]) -> dict[str, str]:
    return {name: cell.strip() for name, cell in zip_longest(names, cells, fillvalue="") if name}


def _training_faults(catalog: Catalog, numbers: list[int], skip_missing: bool) -> dict[str, list[str]]:
    lines: dict[tuple[str, ...], list[int]] = defaultdict(list)
    missing, repeated = [], []
    for number, path, mask in zip(numbers, catalog.paths, catalog.masks, strict=True):
        maps = _files(path)  # rows may share one channel's file, such as a template, but not all
        if earlier := lines[tuple(map(os.path.realpath, maps))]:
            repeated.append(f"{maps[0]} (lines {earlier[0]} and {number})")
        earlier.append(number)
        files = [qualified(file).path for file in (*maps, *_files(mask))]
        missing += [f"{file} (line {number})" for file in files if not os.path.exists(file)]
    return {
        "missing files": [] if skip_missing else missing,
        "duplicate paths": repeated,
        "classes with one member": [repr(label) for label, n in Counter(catalog.labels).items() if n == 1],
    }


def _label(cell: str) -> str:
    return unicodedata.normalize("NFC", cell)  # an accent is one character or two, by the system


def _located(catalog: PathLike, cell: str) -> Path:
    file = Path(catalog).parent / os.path.expanduser(cell.replace("\\", "/"))
    if " " in cell and not file.exists():  # its own name may have a no-break space
        alike = file.parent.glob(glob.escape(file.name).replace(" ", _SPACE.pattern[:-1] + " ]"))
        return min(alike, default=file)
    return file
