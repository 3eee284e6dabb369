"""Catalogues: CSV files that list labelled maps."""

import csv
import io
from pathlib import Path
from typing import NamedTuple

from skyscat._typing import PathLike
from skyscat.errors import InputError, about

_COLUMNS = ("path", "label", "group", "mask")


class Catalog(NamedTuple):
    """The columns of a catalogue. A group or a mask is None where the row has none."""

    paths: list[Path]
    labels: list[str]
    groups: list[str | None]
    masks: list[Path | None]


def read_catalog(path: PathLike) -> Catalog:
    """Read a UTF-8 catalogue with the columns ``path``, ``label`` and perhaps ``group``, ``mask``.

    Paths are relative to the catalogue. Cells are separated by commas, semicolons or tabs; other
    columns, blank rows and the spaces around a cell are ignored.

    Raises
    ------
    InputError
        If a column or a value is missing.

    """
    with about(path):
        try:
            text = Path(path).read_text(encoding="utf-8-sig").lstrip("\n")
            delimiter = max(",;\t", key=text.partition("\n")[0].count)
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            rows = [(reader.line_num, [c.strip() for c in row]) for row in reader if "".join(row).strip()]
        except (UnicodeDecodeError, csv.Error) as error:
            raise InputError(f"not CSV in UTF-8; save it as such ({error})") from error
        names = [name.lower() for name in rows[0][1]] if rows else []
        if not {"path", "label"} <= set(names):
            raise InputError(f"the first row must name the columns path and label, not {names}")
        if repeated := [name for name in _COLUMNS if names.count(name) > 1]:
            raise InputError(f"there are two columns named {repeated[0]}")
        if len(rows) < 2:
            raise InputError("lists no maps")
        catalog = Catalog([], [], [], [])
        for line, cells in rows[1:]:
            with about(f"line {line}"):
                row = dict(zip(names, cells, strict=False))
                if any(cells[len(names) :]):
                    raise InputError("has more cells than the first row; quote a cell that holds a separator")
                if empty := [name for name in ("path", "label") if not row.get(name)]:
                    raise InputError(f"has no {empty[0]}")
                catalog.paths.append(_located(path, row["path"]))
                catalog.labels.append(row["label"])
                catalog.groups.append(row.get("group") or None)
                catalog.masks.append(_located(path, row["mask"]) if row.get("mask") else None)
        return catalog


def _located(catalog: PathLike, cell: str) -> Path:
    return Path(catalog).parent / Path(cell.replace("\\", "/")).expanduser()
