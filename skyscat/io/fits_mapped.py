"""Mapping the commonest FITS files into memory: unscaled numbers in the first HDU with data.

Any other file is left to astropy, which takes longer to import and to parse a header. With astropy alone,
a cold ``skyscat stats`` at nside 64 takes 1.9 s of processor time against 1.55 s, and ``skyscat train`` on
1,000 such files 26 s against 20 s.
"""

import functools
import io
import mmap
import re

import numpy as np

from skyscat.io.stored import Header, Stored, Variable

IMAGE_TYPES = {8: "u1", 16: ">i2", 32: ">i4", 64: ">i8", -32: ">f4", -64: ">f8"}  # by BITPIX
_COLUMN_TYPES = {"B": "u1", "I": ">i2", "J": ">i4", "K": ">i8", "E": ">f4", "D": ">f8"}  # by TFORM
BLOCK_BYTES = 2880
_CARD_BYTES = 80
_KEY_AND_VALUE = re.compile(
    r"""(?:HIERARCH\ (?P<long>[\w .-]+?)\ *=|(?P<key>[A-Z0-9_-]+)\ *=\ )\ *
    (?:'(?P<text>[^']*)'|(?P<truth>[TF])|(?P<whole>[+-]?\d+)|(?P<real>[+-]?(?:\d+\.?\d*|\.\d+)(?:[Ee][+-]?\d+)?))
    \ *(?:/.*)?""",
    re.VERBOSE,
)
_COMMENTARY = ("COMMENT ", "HISTORY ", " " * 8)
_NEEDS_DECODING = re.compile(r"BSCALE|BZERO|BLANK|GROUPS|ZIMAGE|ZTABLE|(TSCAL|TZERO|TNULL|TDIM)\d+")


def mapped_hdu(stream: io.BufferedReader) -> tuple[Stored | None, bool]:
    """Map the first HDU with data, or give None unless it is whole and needs no decoding.

    Also tell whether the file ends with it.
    """
    if not stream.peek().startswith(b"SIMPLE  ="):
        return None, False
    try:
        content = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError:  # some network file systems cannot be mapped
        return None, False
    header, start = _header(content, 0)
    if header.get("NAXIS") == 0:
        extension, start = _header(content, start)
        header = extension and header | extension
    row = _row_type(header)
    if row is None:
        return None, False
    count = header[f"NAXIS{header['NAXIS']}"]
    if not 0 < count * row.itemsize <= len(content) - start:
        return None, False
    rows = np.frombuffer(content, row, count, start)
    is_last = len(content) - start - rows.nbytes < BLOCK_BYTES
    if not row.names:
        return Stored(header, {"": Variable.of(rows, header.get("BUNIT"))}), is_last
    units = {name: header.get(f"TUNIT{number}") for number, name in enumerate(row.names, 1)}
    return Stored(header, {name: Variable.of(rows[name], unit) for name, unit in units.items()}), is_last


def _header(content: mmap.mmap, start: int) -> tuple[Header, int]:
    """Give the keywords at `start`, or none if a card is not simple, and where their data start."""
    header: Header = {}
    for position in range(start, len(content), _CARD_BYTES):
        card = content[position : position + _CARD_BYTES].decode("latin-1")
        if card.rstrip() == "END":
            return header, (position // BLOCK_BYTES + 1) * BLOCK_BYTES
        if card.startswith(_COMMENTARY):
            continue
        if (entry := _key_and_value(card)) is None:
            break
        key, value = entry
        if value != "":
            header[key] = value
    return {}, len(content)


@functools.lru_cache(maxsize=1024)  # the files of one survey share most of their cards
def _key_and_value(card: str) -> tuple[str, str | float] | None:
    match = _KEY_AND_VALUE.fullmatch(card)
    if not match or not card.isascii() or _NEEDS_DECODING.fullmatch(match["key"] or ""):
        return None
    key = (match["key"] or match["long"]).strip().upper()
    if match["text"] is not None:
        return key, match["text"].rstrip()
    if match["truth"]:
        return key, match["truth"] == "T"
    return key, int(match["whole"]) if match["whole"] else float(match["real"])


def _row_type(header: Header) -> np.dtype[np.void] | None:
    """Give the type of one row of a table, or of one step along the slowest axis of an image."""
    kind = header.get("XTENSION", "IMAGE")
    if kind == "IMAGE" and header.get("NAXIS") and header.get("BITPIX") in IMAGE_TYPES:
        shape = tuple(header[f"NAXIS{axis}"] for axis in range(header["NAXIS"] - 1, 0, -1))
        return np.dtype((IMAGE_TYPES[header["BITPIX"]], shape))
    if kind != "BINTABLE":
        return None
    columns = {}
    for number in range(1, header["TFIELDS"] + 1):
        name = header.get(f"TTYPE{number}")
        form = re.fullmatch(r"(?P<repeat>\d*)(?P<type>[BIJKED])", str(header.get(f"TFORM{number}")))
        if not form or not isinstance(name, str):
            return None
        columns[name] = (name, _COLUMN_TYPES[form["type"]], (int(form["repeat"] or 1),))
    row = np.dtype(list(columns.values()))
    return row if row.itemsize == header["NAXIS1"] else None
