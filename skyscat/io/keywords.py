"""What a file's keywords and column names, and the words after its name, say about the map in it."""

import os
from typing import NamedTuple

from skyscat import healpix
from skyscat.arrays import PathLike
from skyscat.errors import InputError
from skyscat.healpix import frame_named
from skyscat.io.containers import Stored

_PIXEL_COLUMNS = {"PIX", "PIXEL", "IPIX", "HPXPIX", "HPXPIXEL", "HPX", "HEALPIX", "HPIX"}
_ORDERINGS = {"NESTED": True, "NEST": True, "RING": False}
_TRUTHS = {"TRUE": True, "T": True, "1": True, "FALSE": False, "F": False, "0": False}
_FRAME_KEYWORDS = ("COORDSYS", "FRAME", "COORD", "SKYCOORD")
_LONGITUDES = ("RA--", "GLON", "ELON")
_LEAST_ASPECT = 64  # of a stack of maps; an array that is squarer is an image


def is_healpix(stored: Stored) -> bool:
    """Tell whether the header describes a HEALPix map."""
    return bool({"NSIDE", "ORDERING", "PIXTYPE", "NESTED", "NEST"} & stored.header.keys())


def is_projected(stored: Stored) -> bool:
    """Tell an image with celestial axes, even one that kept the keywords of the map it was cut from."""
    return len(stored.shape) > 1 and stored.text("CTYPE1").startswith(_LONGITUDES)


def is_harmonic(stored: Stored) -> bool:
    """Tell a table of C_l or a_lm. Its length is no guide: 3 nside multipoles can be 12 n^2."""
    if not stored.columns or "ORDERING" in stored.header:
        return False
    names = {name.upper() for name in stored.columns}
    by_header = "MAX-LPOL" in stored.header or "POWER SPECTRUM" in stored.text("EXTNAME")
    by_columns = bool(names & {"ELL", "GRADIENT"}) or {"INDEX", "REAL", "IMAG"} <= names
    return by_header or by_columns or stored.text("CREATOR") == "HEALPY"  # as only write_cl signs


def is_multi_order(stored: Stored) -> bool:
    """Tell a table of cells of mixed sizes."""
    named = "UNIQ" in (name.upper() for name in stored.columns)
    return named or (bool(stored.columns) and stored.text("ORDERING") in ("NUNIQ", "RANGE"))


def index_column(stored: Stored) -> str | None:
    """Name the column that numbers the pixels or cells, if there is one."""
    names = stored.columns
    if is_multi_order(stored):
        return next((name for name in names if name.upper() == "UNIQ"), names[0])
    if len(names) < 2:
        return None
    for name in names:
        counted = name.upper() == "INDEX" and stored.types[name].kind in "iu" and is_healpix(stored)
        if counted or name.upper() in _PIXEL_COLUMNS:
            return name
    explicit = stored.text("INDXSCHM") == "EXPLICIT"
    partial = stored.text("OBJECT") == "PARTIAL" and "INDXSCHM" not in stored.header
    return names[0] if explicit or partial else None


def pixel_axis(shape: tuple[int, ...]) -> int | None:
    """Find the axis of pixels in one map or in a stack of a few."""
    if len(shape) == 1 or (len(shape) == 2 and max(shape) >= _LEAST_ASPECT * min(shape)):
        return shape.index(max(shape))
    return None


def stated_nside(stored: Stored) -> int | None:
    """Give the header's nside, which need not be a power of two."""
    if not (text := stored.text("NSIDE").removesuffix(".0")):
        return None
    if not text.isdecimal() or not int(text):
        raise InputError(f"NSIDE must be a positive whole number, not {text}")
    return healpix.check_limit(int(text))


def stated_nest(stored: Stored) -> bool | None:
    """Tell whether the header says NESTED, RING or neither."""
    flag = _TRUTHS.get(stored.text("NESTED") or stored.text("NEST"))
    return _ORDERINGS.get(stored.text("ORDERING"), flag)


def stated_frame(stored: Stored) -> str | None:
    """Give the header's frame. The MOC standard fixes that of a coverage map."""
    named = (frame_named(stored.text(keyword)) for keyword in _FRAME_KEYWORDS)
    coverage = is_multi_order(stored) and len(stored.columns) == 1
    return next(filter(None, named), "icrs" if coverage else None)


_ORDERING_WORDS = {"nest": True, "nested": True, "ring": False}
_FRAME_WORDS = ("galactic", "icrs", "equatorial", "celestial", "ecliptic")


class Qualified(NamedTuple):
    """A file, and its column, ordering and frame where they were given."""

    path: PathLike
    field: str | None = None
    nest: bool | None = None
    frame: str | None = None


def qualified(name: PathLike) -> Qualified:
    """Split a name at the colons that follow the name of an existing file."""
    path, words = os.fspath(name), []
    while not os.path.exists(path):
        path, colon, word = path.rpartition(":")
        if not colon:
            return Qualified(name)
        words.append(word)
    nests = [_ORDERING_WORDS[word.lower()] for word in words if word.lower() in _ORDERING_WORDS]
    frames = [word for word in words if word.lower() in _FRAME_WORDS]
    fields = [word for word in words if word.lower() not in (*_ORDERING_WORDS, *_FRAME_WORDS)]
    if max(len(nests), len(frames), len(fields)) > 1:
        raise InputError(f"{name}: a mask's name may be followed by one column, one ordering and one frame")
    return Qualified(path, next(iter(fields), None), next(iter(nests), None), next(iter(frames), None))
