"""Opening FITS files."""

import functools
import gzip
import io
import math
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError, listed
from skyscat.io.fits_mapped import BLOCK_BYTES, IMAGE_TYPES, mapped_hdu
from skyscat.io.healsparse_maps import healsparse_table
from skyscat.io.keywords import column_named, stokes_of
from skyscat.io.stored import Choice, Header, Index, OpenFile, Stored, Variable, choose, find, split_brackets

if TYPE_CHECKING:
    from astropy.io.fits import BinTableHDU, Column, ImageHDU

GZIP_SIGNATURE = b"\x1f\x8b"
_ESCAPE = re.compile(r"\\(\\|x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")


@contextmanager
def open_fits(stream: io.BufferedReader, hdu: Choice) -> Iterator[OpenFile]:
    """Open a file, or the one HDU that `hdu` names. An empty primary HDU lends the others its keywords."""
    with ExitStack() as stack:
        parsed = functools.cache(lambda: stack.enter_context(_by_astropy(stream, hdu)))
        mapped, is_alone = mapped_hdu(stream) if hdu is None else (None, False)
        first = _relabelled(mapped, 1) if mapped else next(parsed()(), None)
        if first is None:
            raise InputError("has no data, or is cut short" if hdu is None else f"HDU {hdu} has no data")
        if first.text("PIXTYPE") == "HEALSPARSE" and first.text("EXTNAME") in ("COV", "SPARSE"):
            yield healsparse_table(stream.name)
        else:
            yield _Hdus(replace(first, key=""), lambda: [first] if is_alone else list(parsed()()))


def _relabelled(hdu: Stored, position: int) -> Stored:
    """Undo the writer's escapes. Name a cut sky's Stokes parameters, which HEALPix writes in turn."""

    def plain(text: str) -> str:
        return _ESCAPE.sub(lambda match: match[0].encode().decode("unicode_escape"), text)

    variables = {
        plain(hdu.header.get(f"TNAME{number}", name)): replace(own, unit=own.unit and plain(own.unit))
        for number, (name, own) in enumerate(hdu.variables.items(), 1)
    }
    in_turn = hdu.header.get("POLAR") is True and hdu.columns[:2] == ["PIXEL", "SIGNAL"] and position <= 3
    stokes = {"STOKES": "IQU"[position - 1]} if in_turn else {}
    return replace(hdu, header=stokes | hdu.header, variables=variables)


@dataclass(frozen=True)
class _Hdus:
    """The first HDU with data, and a way to list `every` one, for a name that the first does not know."""

    first: Stored
    every: Callable[[], list[Stored]]

    keys: ClassVar[list[str]] = []

    def select(self, field: Choice) -> Stored:
        """Find the HDU that has a field's name, or a column or a Stokes parameter of that name."""
        name, within = split_brackets(field)
        if field is None or not name[:1].isalpha() or column_named(self.first, name):
            return self.first.select(field)
        hdus = self.every()
        named = [hdu for hdu in hdus if find([hdu.key, hdu.text("EXTNAME")], name)]
        found = named or [hdu for hdu in hdus if column_named(hdu, name) is not None]
        if len(found) > 1:
            raise InputError(f"{name} fits several HDUs; choose one of {listed([hdu.key for hdu in found])}")
        if not found and len(hdus) > 1 and len(self.first.shape) < 3:  # a cube's planes may have names
            names = [*self.first.columns, *(f"the HDU {hdu.text('EXTNAME') or hdu.key}" for hdu in hdus)]
            raise InputError(f"there is no field {name}; the file has {listed(names)}")
        if not found:
            return self.first.select(field)
        (hdu,) = found
        if hdu.columns and not named:
            return hdu.select(field)
        # Beside the Stokes parameter for which a table is named lie its hits and errors.
        column = within or column_named(hdu, stokes_of(name).letter) or None
        return replace(hdu, key=hdu.text("EXTNAME") or hdu.key, field=column)


@contextmanager
def _by_astropy(stream: io.BufferedReader, choice: Choice) -> Iterator[Callable[[], Iterator[Stored]]]:
    """Give a function that yields the chosen HDU, or else each that has data."""
    from astropy.io import fits
    from astropy.utils.exceptions import AstropyWarning

    is_packed = not stream.peek().startswith(b"SIMPLE")
    unpacked = _LazyGzip(fileobj=stream) if stream.peek().startswith(GZIP_SIGNATURE) else None
    opened: list[BinTableHDU | ImageHDU] = []

    def hdus() -> Iterator[Stored]:
        lent: Header = {}  # a file that states its convention once means it for the HDUs that follow
        for position, hdu in enumerate(file):
            lent |= {key: hdu.header[key] for key in ("POLCCONV", "POLCONV") if hdu.header.get(key)}
            if hdu.size and chosen in (None, position):
                if not is_packed:
                    _check_length(stream, hdu)
                opened.append(hdu)
                header = ({} if file[0].size else _keywords(file[0])) | lent | _keywords(hdu)
                variables = {"": _image(hdu, header, bool(unpacked))} if hdu.is_image else _columns(hdu)
                yield _relabelled(Stored(header, variables, key=f"HDU{position}"), position)

    with (
        warnings.catch_warnings(action="ignore", category=AstropyWarning),
        fits.open(unpacked or stream) as file,
    ):
        chosen = None
        if choice is not None:
            names = [hdu.name or str(position) for position, hdu in enumerate(file)]
            names = [name if name not in names[:i] else str(i) for i, name in enumerate(names)]
            chosen = names.index(choose(names, choice, "HDU"))
        yield hdus
        if unpacked and any("data" in vars(hdu) for hdu in opened):  # values were read
            unpacked.verify()


def _check_length(stream: io.BufferedReader, hdu: "BinTableHDU | ImageHDU") -> None:
    """Refuse a file that stops short of an HDU's end. astropy would still give the first planes."""
    place = hdu.fileinfo()
    # Some writers leave out the padding of the last block. Compressed tiles state only their unpacked size.
    is_tiled = hasattr(hdu, "compression_type")
    size = place["datSpan"] - BLOCK_BYTES + 1 if is_tiled else hdu.size
    if os.fstat(stream.fileno()).st_size < place["datLoc"] + size:
        raise InputError("is cut short: it has fewer values than its header states")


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
    return Variable(hdu.shape, np.dtype(IMAGE_TYPES[header["BITPIX"]]), raw, header.get("BUNIT"), null)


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


class _LazyGzip(gzip.GzipFile):
    """A gzip stream that seeks only when it is next read.

    astropy seeks past an HDU's data as soon as it has read the header. On a plain gzip stream that
    unpacks a whole map just to learn its nside, and again to read it: ``skyscat stats`` at nside 1024
    then takes 4.8 s of processor time against 4.3 s.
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
