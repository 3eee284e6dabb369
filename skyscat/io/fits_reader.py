"""Opening FITS files."""

import functools
import gzip
import io
import math
import mmap
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.io.healsparse_maps import healsparse_table
from skyscat.io.stored import Choice, Contents, Header, Index, Stored, Variable, choose

if TYPE_CHECKING:
    from astropy.io.fits import BinTableHDU, Column, ImageHDU


@contextmanager
def open_fits(stream: io.BufferedReader, hdu: Choice) -> Iterator[Contents]:
    """Open an HDU, by default the first with data. An empty primary HDU lends it its keywords."""
    with _by_astropy(stream, hdu) if hdu is not None else _first_hdu(stream) as stored:
        sparse = stored.text("PIXTYPE") == "HEALSPARSE" and stored.text("EXTNAME") in ("COV", "SPARSE")
        yield Contents.of(healsparse_table(stream.name) if sparse else stored)


@contextmanager
def _first_hdu(stream: io.BufferedReader) -> Iterator[Stored]:
    if plain := _plain_hdu(stream):
        yield plain
        return
    with _by_astropy(stream, None) as stored:
        yield stored


# Most maps are unscaled numbers under simple cards. astropy takes longer to open such a file than a small
# map takes to transform, and a fifth of a whole command to import, so those files are mapped directly.

_BLOCK = 2880
_CARD = 80
_KEY_AND_VALUE = re.compile(
    r"""(?:HIERARCH\ (?P<long>[\w .-]+?)\ *=|(?P<key>[A-Z0-9_-]+)\ *=\ )\ *
    (?:'(?P<text>[^']*)'|(?P<truth>[TF])|(?P<whole>[+-]?\d+)|(?P<real>[+-]?(?:\d+\.?\d*|\.\d+)(?:[Ee][+-]?\d+)?))
    \ *(?:/.*)?""",
    re.VERBOSE,
)
_REMARKS = ("COMMENT ", "HISTORY ", " " * 8)
_NEEDS_DECODING = re.compile(r"BSCALE|BZERO|BLANK|GROUPS|ZIMAGE|ZTABLE|(TSCAL|TZERO|TNULL|TDIM)\d+")
_IMAGE_TYPES = {8: "u1", 16: ">i2", 32: ">i4", 64: ">i8", -32: ">f4", -64: ">f8"}
_COLUMN_TYPES = {"B": "u1", "I": ">i2", "J": ">i4", "K": ">i8", "E": ">f4", "D": ">f8"}


def _plain_hdu(stream: io.BufferedReader) -> Stored | None:
    """Map the first HDU with data, or give None unless it is whole and needs no decoding."""
    if not stream.peek().startswith(b"SIMPLE  ="):
        return None
    try:
        content = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError:  # some network file systems cannot be mapped
        return None
    header, start = _plain_header(content, 0)
    if header.get("NAXIS") == 0:
        extension, start = _plain_header(content, start)
        header = extension and header | extension
    layout = _plain_layout(header)
    if layout is None or not 0 < layout.itemsize * header[f"NAXIS{header['NAXIS']}"] <= len(content) - start:
        return None
    rows = np.frombuffer(content, layout, header[f"NAXIS{header['NAXIS']}"], start)
    if not layout.names:
        return Stored(header, {"": Variable(rows.shape, rows.dtype, rows.__getitem__, header.get("BUNIT"))})
    columns = {
        name: Variable(
            rows[name].shape, rows[name].dtype, rows[name].__getitem__, header.get(f"TUNIT{number}")
        )
        for number, name in enumerate(layout.names, 1)
    }
    return Stored(header, columns)


def _plain_header(content: mmap.mmap, start: int) -> tuple[Header, int]:
    """Give the keywords at `start`, or none if a card is not simple, and where their data start."""
    header: Header = {}
    for position in range(start, len(content), _CARD):
        card = content[position : position + _CARD].decode("latin-1")
        if card.rstrip() == "END":
            return header, (position // _BLOCK + 1) * _BLOCK
        if card.startswith(_REMARKS):
            continue
        if (entry := _plain_card(card)) is None:
            break
        if entry[1] != "":
            header[entry[0]] = entry[1]
    return {}, len(content)


@functools.lru_cache(maxsize=1024)  # the files of one survey share most of their cards
def _plain_card(card: str) -> tuple[str, str | float] | None:
    match = _KEY_AND_VALUE.fullmatch(card)
    if not match or not card.isascii() or _NEEDS_DECODING.fullmatch(match["key"] or ""):
        return None
    key = (match["key"] or match["long"]).strip().upper()
    if match["text"] is not None:
        return key, match["text"].rstrip()
    if match["truth"]:
        return key, match["truth"] == "T"
    return key, int(match["whole"]) if match["whole"] else float(match["real"])


def _plain_layout(header: Header) -> np.dtype[Any] | None:
    """Give the type of one row of a table, or of one step along the slowest axis of an image."""
    kind = header.get("XTENSION", "IMAGE")
    if kind == "IMAGE" and header.get("NAXIS") and header.get("BITPIX") in _IMAGE_TYPES:
        shape = tuple(header[f"NAXIS{axis}"] for axis in range(header["NAXIS"] - 1, 0, -1))
        return np.dtype((_IMAGE_TYPES[header["BITPIX"]], shape))
    if kind != "BINTABLE":
        return None
    columns = {}
    for number in range(1, header["TFIELDS"] + 1):
        name = header.get(f"TTYPE{number}")
        form = re.fullmatch(r"(\d*)([BIJKED])", str(header.get(f"TFORM{number}")))
        if not form or not isinstance(name, str):
            return None
        columns[name] = (name, _COLUMN_TYPES[form[2]], (int(form[1] or 1),))
    layout = np.dtype(list(columns.values()))
    return layout if layout.itemsize == header["NAXIS1"] else None


@contextmanager
def _by_astropy(stream: io.BufferedReader, hdu: Choice) -> Iterator[Stored]:
    from astropy.io import fits
    from astropy.utils.exceptions import AstropyWarning

    unpacked = Unpacked(fileobj=stream) if stream.peek().startswith(b"\x1f\x8b") else None
    with (
        warnings.catch_warnings(action="ignore", category=AstropyWarning),
        fits.open(unpacked or stream) as file,
    ):
        if hdu is None:
            found = next((candidate for candidate in file if candidate.size), None)
        else:
            names = [candidate.name or str(position) for position, candidate in enumerate(file)]
            names = [name if name not in names[:i] else str(i) for i, name in enumerate(names)]
            found = file[names.index(choose(names, hdu, "HDU"))]
        if found is None or not found.size:
            raise InputError("has no data, or is cut short" if hdu is None else f"HDU {hdu} has no data")
        header = ({} if file[0].size else _keywords(file[0])) | _keywords(found)
        yield Stored(
            header, {"": _image(found, header, bool(unpacked))} if found.is_image else _columns(found)
        )
        if unpacked and "data" in vars(found):  # the values were read
            unpacked.verify()


def _keywords(hdu: "BinTableHDU | ImageHDU") -> Header:
    from astropy.io.fits import VerifyError

    try:
        cards = list(hdu.header.items())
    except VerifyError:  # mending takes longer than reading a small map, so it is not done first
        hdu.verify("silentfix+ignore")
        cards = list(hdu.header.items())
    return {key.upper(): value for key, value in cards if value not in (None, "")}


def _null(stored: object, scale: float | None, zero: float | None) -> float | None:
    return stored * (scale or 1) + (zero or 0) if isinstance(stored, int) else None


def _image(hdu: "ImageHDU", header: Header, gzipped: bool) -> Variable:
    def raw(index: Index) -> Array:
        one_plane = not gzipped and hdu.shape[0] > 1 and isinstance(index[0], int)
        return (hdu.section if one_plane else hdu.data)[index]

    # astropy leaves BLANK in unsigned images, and does not heed a BLANK of zero.
    null = _null(*map(hdu.header.get, ("BLANK", "BSCALE", "BZERO"))) if header["BITPIX"] > 0 else None
    return Variable(hdu.shape, np.dtype(_IMAGE_TYPES[header["BITPIX"]]), raw, header.get("BUNIT"), null)


def _columns(hdu: "BinTableHDU") -> dict[str, Variable]:
    for position, column in enumerate(hdu.columns):
        column.name = column.name or f"COLUMN{position}"  # FITS allows no name, and astropy needs one
    return {column.name: _column(hdu, column) for column in hdu.columns}


def _column(hdu: "BinTableHDU", column: "Column") -> Variable:
    width = column.format.repeat if column.format.endswith("X") else math.prod(column.dtype.shape)
    dimensions = [int(length) for length in reversed(re.findall(r"\d+", column.dim or ""))]
    shape = (hdu.header["NAXIS2"], *(dimensions if math.prod(dimensions) == width else [width]))

    def raw(index: Index) -> Array:
        values = hdu.data[column.name]
        if values.dtype.hasobject:
            raise InputError("has rows of varying length")
        return values.reshape(shape)[index]

    return Variable(
        shape, column.dtype.base, raw, column.unit, _null(column.null, column.bscale, column.bzero)
    )


class Unpacked(gzip.GzipFile):
    """A gzip stream that seeks only when it is next read.

    astropy seeks past an HDU's data as soon as it has read the header. On a plain gzip stream that
    unpacks a whole map just to learn its nside, and again to read it.
    """

    _wanted = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Note where the next read starts."""
        self._wanted = offset if whence == io.SEEK_SET else super().seek(self._wanted + offset)
        return self._wanted

    def tell(self) -> int:
        """Give where the next read starts."""
        return self._wanted

    def read(self, size: int | None = -1) -> bytes:
        """Read from the position last sought."""
        super().seek(self._wanted)
        content = super().read(size)
        self._wanted += len(content)
        return content

    def verify(self) -> None:
        """Go on to the end, where gzip keeps its checksum, and raise if that is wrong."""
        super().seek(0, io.SEEK_END)
