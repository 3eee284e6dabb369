"""What a file's keywords and column names, and the words after its name, say about the map in it."""

import functools
import os
import re
from typing import NamedTuple

import numpy as np

from skyscat.arrays import PathLike
from skyscat.errors import InputError
from skyscat.io.stored import Choice, Header, Stored, find
from skyscat.sphere import healpix
from skyscat.sphere.healpix import frame_named
from skyscat.sphere.resampling import DEEPEST

# Surveys put HPX, HP or HEALPIX before the usual words. Names are matched without their punctuation.
_GRID_KEYWORD = re.compile(
    r"(?P<prefix>HEALPIX|HPIX|HPX|HP|PIXEL|PIX|INDEXING|REFINEMENT|IS)?"
    r"(?P<word>NSIDE|ORDERING|ORDER|SCHEME|NESTED|NEST|RING|LEVEL|DEPTH|RESOLUTION|ZOOM)"
)
_PIXEL_NUMBERS = re.compile(
    r"(?P<before>NEST|NESTED|RING)?((HEALPIX|HPIX|HPX|HP)(PIX|PIXEL)?|I?PIX|I?PIXEL|CELL(?=ID))S?"
    r"(IDS?|IDX|INDS?|INDEX|INDICES|NO|NUM|NUMBERS?)?"
    r"(?P<after>NEST|NESTED|RING)?(NSIDE|N)?(?P<nside>\d+)?(?P<last>NEST|NESTED|RING)?"
)
_ALWAYS_PIXELS = {"PIX", "PIXEL", "IPIX", "HPXPIX", "HPXPIXEL", "HPX", "HEALPIX", "HPIX"}  # even as floats
_PERHAPS_PIXELS = {"INDEX", "INDICES", "IDX", "INDS", "CELL", "CELLS", "NCELLS"}  # on a HEALPix grid
_CELL_AXES = ("cell", "value", "values")  # easygems' names, whose numbers may be floats
_SCHEMES = ("NESTED", "NEST", "RING", "NUNIQ", "ZUNIQ", "RANGE")
_TRUTHS = {"TRUE": True, "T": True, "1": True, "FALSE": False, "F": False, "0": False}
_ORDERING_WORDS = {"nest": True, "nested": True, "ring": False}
_FRAME_WORDS = ("galactic", "icrs", "equatorial", "celestial", "ecliptic")  # after a file's name
_FRAME_KEYWORDS = ("COORDSYS", "FRAME", "HPX_FRAME", "COORD", "SKYCOORD")
ON_SKY = r"(RA|DEC|.LON|.LAT|..LN|..LT)(-.*)?"
_WCS_KEYWORD = re.compile(
    r"C(TYPE|UNIT|RVAL|RPIX|DELT|ROTA)\d|(PC|CD|PV)\d+_?\d+|L(ON|AT)POLE|RADEC?SYS|EQUINOX|EPOCH"
)
_STOKES = re.compile(
    r"((?P<prefix>.+)_(?=[QU]_STOKES$)|STOKES[_ -]?|POLARI[SZ]ATION[_ -])?(?P<letter>[IQUT]|TEMPERATURE)"
    r"([_ -]STOKES|[_ -]POLARI[SZ]ATION)?"
    r"(?P<ending>_INP|_ML|_MEAN)?",  # Planck's inpainted, maximum-likelihood and mean maps
    re.IGNORECASE,
)


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name.upper())


@functools.lru_cache(maxsize=1024)
def _grid_word(keyword: str) -> tuple[str, bool] | None:
    """Give the usual word in a keyword, and whether it has a prefix."""
    match = _GRID_KEYWORD.fullmatch(_bare(keyword))
    return match and (match["word"], bool(match["prefix"]))


def _grid_keywords(header: Header) -> dict[str, str]:
    """Give what a header says of "NSIDE", "LEVEL" and "SCHEME". The standard keywords outrank the rest."""
    declared = any(
        str(header.get(key)).upper() == "HEALPIX" for key in ("PIXTYPE", "GRID_NAME", "GRID_MAPPING_NAME")
    )
    found = {"PIXTYPE": "HEALPIX"} if declared else {}
    for keyword in sorted(filter(_grid_word, header), key=lambda key: key in ("NSIDE", "ORDERING")):
        word, prefixed = _grid_word(keyword) or ("", False)
        text = str(header[keyword]).strip().upper().removesuffix(".0")
        if word == "NSIDE":
            found["NSIDE"] = text
        elif word in ("NESTED", "NEST", "RING"):
            if text in _TRUTHS and (word != "RING" or prefixed or text.isalpha()):
                found["SCHEME"] = "RING" if _TRUTHS[text] == (word == "RING") else "NESTED"
        elif text in _SCHEMES:
            found["SCHEME"] = text
        elif (
            text.isdecimal() and word not in ("ORDERING", "SCHEME") and (declared or keyword.startswith("H"))
        ):
            found["LEVEL"] = text
    return found


def is_healpix(stored: Stored) -> bool:
    """Tell whether the header describes a HEALPix map."""
    return bool({"ORDERING", "PIXTYPE"} & stored.header.keys() or _grid_keywords(stored.header))


def check_pixelisation(stored: Stored) -> None:
    """Refuse a header that describes another pixelisation, or another way to list pixels."""
    known = {"PIXTYPE": ["HEALPIX"], "INDXSCHM": ["IMPLICIT", "EXPLICIT"], "MOCDIM": ["SPACE"]}
    if "LEVEL" in stored.header:  # xdggs's way to describe any grid
        known["GRID_NAME"] = ["HEALPIX"]
    for keyword, words in known.items():
        if stored.text(keyword) not in ("", *words):
            raise InputError(f"{keyword} is {stored.text(keyword)}, and only {' or '.join(words)} is read")


def is_projected(stored: Stored) -> bool:
    """Tell an image with celestial axes, even one that kept the keywords of the map it was cut from."""
    mapped = stored.text("GRID_MAPPING_NAME") not in ("", "HEALPIX")
    return len(stored.shape) > 1 and (mapped or bool(axes_of_type(stored, ON_SKY)))


def axes_of_type(stored: Stored, pattern: str, count: int = 4) -> list[int]:
    """Give FITS's numbers, which count from the last axis, for those of `count` axes whose CTYPE fits."""
    return [n for n in range(1, count + 1) if re.fullmatch(pattern, stored.text(f"CTYPE{n}"))]


def wcs_cards(stored: Stored) -> tuple[tuple[str, str | float], ...]:
    """Give the keywords that place an image on the sky, without an instrument's distortions."""
    return tuple(sorted(card for card in stored.header.items() if _WCS_KEYWORD.fullmatch(card[0])))


def is_harmonic(stored: Stored) -> bool:
    """Tell a table of C_l or a_lm. Its length is no guide: 3 nside multipoles can be 12 n^2."""
    if not stored.columns or "ORDERING" in stored.header:
        return False
    names = {name.upper() for name in stored.columns}
    by_header = "MAX-LPOL" in stored.header or "POWER SPECTRUM" in stored.text("EXTNAME")
    by_columns = bool(names & {"ELL", "GRADIENT"}) or {"INDEX", "REAL", "IMAG"} <= names
    return by_header or by_columns or stored.text("CREATOR") == "HEALPY"  # as only write_cl signs


def cell_scheme(stored: Stored) -> str | None:
    """Give "NUNIQ", "ZUNIQ" or "RANGE" for cells of mixed sizes, and None for pixels of one nside."""
    scheme = _grid_keywords(stored.header).get("SCHEME")
    if scheme in ("NUNIQ", "ZUNIQ", "RANGE") and (stored.columns or stored.coordinates):
        return scheme
    return "NUNIQ" if "UNIQ" in map(str.upper, (*stored.columns, *stored.coordinates)) else None


@functools.lru_cache(maxsize=1024)
def numbers_pixels(name: str, dtype: np.dtype[np.generic]) -> bool:
    """Tell pixel numbers by their name: PIXEL, HPXPIXEL, hpx_inds, cell_ids, HPIX_4096, PIX_RING..."""
    whole = dtype.kind in "iu"
    return name.upper() in _ALWAYS_PIXELS or (whole and bool(_PIXEL_NUMBERS.fullmatch(_bare(name))))


def may_number_pixels(name: str, dtype: np.dtype[np.generic]) -> bool:
    """Tell those too whose name, such as INDEX, means pixel numbers only on a HEALPix grid."""
    return numbers_pixels(name, dtype) or (name.upper() in _PERHAPS_PIXELS and dtype.kind in "iu")


def is_index_array(stored: Stored) -> bool:
    """Tell whether an array that was chosen by name holds pixel numbers itself."""
    if not stored.key or stored.columns:
        return False
    dtype = stored[""].dtype
    named = dtype.kind in "iu" and may_number_pixels(stored.key.rpartition("/")[2], dtype)
    return named or stored.text("STANDARD_NAME") == "HEALPIX_INDEX"


def index_columns(stored: Stored) -> list[str]:
    """Name the columns or coordinates that number the pixels or cells, with the one to use first.

    The first rule that finds any holds: what the file declares; a name such as UNIQ or PIXEL; one such as
    INDEX on a HEALPix grid; the first column of a table that says it lists its pixels.
    """
    if stored.index:
        return [stored.index]
    names = [*stored.columns, *reversed(stored.coordinates)]
    named = [name for name in names if numbers_pixels(name, stored[name].dtype)]
    if cell_scheme(stored):
        cells = [name for name in names if name.upper() == "UNIQ"] + named
        return cells or names[:1]
    if len(stored.columns) == 1 and not stored.coordinates:  # a map with such a name, or else a footprint
        lone = stored[names[0]]
        return named if lone.dtype.kind in "iu" and not healpix.is_count(lone.size) else []
    if named:
        return sorted(named, key=lambda name: name.upper() not in _ALWAYS_PIXELS)
    for name in names:
        is_cell_axis = name in _CELL_AXES and name in stored.coordinates and is_healpix(stored)
        counter = is_cell_axis or may_number_pixels(name, stored[name].dtype)
        if counter and (is_healpix(stored) or healpix.is_count(stored[name].size)):
            return [name]
    explicit = stored.text("INDXSCHM") == "EXPLICIT"
    partial = stored.text("OBJECT") == "PARTIAL" and "INDXSCHM" not in stored.header
    return stored.columns[:1] if explicit or partial else []


def _index_name(stored: Stored) -> re.Match[str] | None:
    return _PIXEL_NUMBERS.fullmatch(_bare(next(iter(index_columns(stored)), "")))


def stated_nside(stored: Stored) -> int | None:
    """Give the nside of the header, or of a name such as HPIX_4096. It need not be a power of two."""
    name = _index_name(stored)
    named = int(name["nside"] or 0) if name else 0
    if named > DEEPEST and named.bit_count() == 1:  # a lower number may be a level
        return healpix.check_limit(named, sparse=True)
    grid = _grid_keywords(stored.header)
    if text := grid.get("NSIDE"):
        if not text.isdecimal() or not int(text):
            raise InputError(f"NSIDE must be a positive whole number, not {text}")
        return healpix.check_limit(int(text), sparse=True)
    if "LEVEL" in grid and int(grid["LEVEL"]) <= DEEPEST:
        return healpix.check_limit(2 ** int(grid["LEVEL"]), sparse=True)
    return None


def stated_nest(stored: Stored) -> bool | None:
    """Tell whether the header, or a name such as PIX_RING, says NESTED, RING or neither."""
    name = _index_name(stored)
    scheme = name and (name["before"] or name["after"] or name["last"])
    return _ORDERING_WORDS.get((scheme or _grid_keywords(stored.header).get("SCHEME", "")).lower())


def stated_frame(stored: Stored) -> str | None:
    """Give the header's frame. The MOC standard fixes that of a coverage map."""
    named = (frame_named(stored.text(keyword)) for keyword in _FRAME_KEYWORDS)
    coverage = len(stored.columns) == 1 and cell_scheme(stored)
    return next(filter(None, named), "icrs" if coverage else None)


def stated_convention(stored: Stored, column: str) -> str:
    """Give POLCCONV, or the POLCCn with which `write_map` marks a column that differs from it."""
    own = stored.text(f"POLCC{list(stored.variables).index(column) + 1}")
    return own or stored.text("POLCCONV") or stored.text("POLCONV")


class Stokes(NamedTuple):
    """A Stokes parameter, "I", "Q", "U" or "" for none, and the name of its spin-2 field."""

    letter: str = ""
    pair: str = ""


def stokes_of(name: str) -> Stokes:
    """Tell a Stokes parameter by its name: Q, Q_STOKES, Q_POLARISATION, stokes_q..."""
    if not (match := _STOKES.fullmatch(name.rpartition("/")[2])):
        return Stokes()
    return Stokes(
        match["letter"][0].upper().replace("T", "I"), match["prefix"] or f"P{match['ending'] or ''}"
    )


def stokes_in(stored: Stored, column: str) -> Stokes:
    """Tell a column's Stokes parameter, or with "" an array's. The header speaks for the first column.

    The HDU's name comes first, since healpy calls any lone column T.
    """
    indices = index_columns(stored)
    is_first = column == next((name for name in stored.variables if name not in indices), None)
    names = (stored.text("EXTNAME"), column or stored.key, stored.text("STOKES")) if is_first else (column,)
    return next((stokes for stokes in map(stokes_of, names) if stokes.letter), Stokes())


def column_named(stored: Stored, field: Choice) -> str | None:
    """Find a column by its name, or by the letter of the Stokes parameter that it alone holds."""
    letter = str(field).strip().upper().replace("T", "I")
    if (column := find(stored.columns, field)) or letter not in ("I", "Q", "U"):
        return column
    holders = [name for name in stored.variables if stokes_in(stored, name).letter == letter]
    return holders[0] if len(holders) == 1 else None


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
        raise InputError(f"{name}: a file's name may be followed by one column, one ordering and one frame")
    return Qualified(path, next(iter(fields), None), next(iter(nests), None), next(iter(frames), None))
