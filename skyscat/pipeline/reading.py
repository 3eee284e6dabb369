"""The functions with which users read and write HEALPix maps."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from skyscat.arrays import PathLike
from skyscat.errors import InputError, about, listed
from skyscat.io import keywords
from skyscat.io.containers import open_file
from skyscat.io.fits_writer import Cards, map_table, write_hdus
from skyscat.io.stored import Choice
from skyscat.maps.combining import signed
from skyscat.maps.fields import Field
from skyscat.maps.fill import Fill, Missing
from skyscat.maps.grid import Grid
from skyscat.maps.skymap import SkyMap, Spin2
from skyscat.pipeline.files import MapFile
from skyscat.pipeline.skies import read_sky, read_weights, sky_in
from skyscat.pipeline.stacks import Fields, channels_of
from skyscat.sphere import healpix

if TYPE_CHECKING:
    from astropy.io.fits import BinTableHDU

Named = Mapping[str, SkyMap | Spin2]


def read_map(
    path: PathLike,
    *,
    field: Choice = None,
    hdu: Choice = None,
    nside: int | None = None,
    nest: bool | None = None,
    frame: str | None = None,
    missing: Missing = None,
    keep_zeros: bool = False,
) -> SkyMap:
    """Read a HEALPix map from a FITS, HealSparse, NumPy, HDF5 or netCDF file.

    Parameters
    ----------
    path
        The file. Its content tells its format.
    field
        The name or position of a column or an array, not counting pixel numbers. A map within a stack
        follows in brackets: ``"SPECTRA[3]"``. It defaults to the first only under a HEALPix header.
    hdu
        The HDU's name or number. Default: the first with data.
    nside
        Average down to this resolution. A multi-order map needs it, and so does a RING map whose
        nside is no power of two.
    nest, frame
        The file's ordering and frame, if it does not state them. `nest` also overrules a header that
        the values show to be wrong.
    missing
        A value that means unobserved, or several. They become NaN.
    keep_zeros
        In averaging down, take no other value for fill.

    Returns
    -------
    SkyMap
        That of a partial file holds only the pixels that the file lists.

    Raises
    ------
    InputError
        If the file is not a map, if its ordering or field is unknown, or if the header
        contradicts the values, `nest` or `frame`.

    Examples
    --------
    >>> np.save("counts.npy", np.arange(768.0))
    >>> sky = skyscat.read_map("counts.npy", nest=True, nside=4)
    >>> sky.nside, sky.values[:2]
    (4, array([1.5, 5.5]))

    """
    with about(path):
        sky = _scalar(read_sky(MapFile(path, field, hdu, nest, frame), nside, Fill.of(missing, keep_zeros)))
        return sky if nside is None else sky.degraded(nside, keep_zeros=keep_zeros)


def read_maps(
    path: PathLike,
    fields: Fields = None,
    *,
    hdu: Choice = None,
    nside: int | None = None,
    nest: bool | None = None,
    frame: str | None = None,
    missing: Missing = None,
    keep_zeros: bool = False,
) -> dict[str, SkyMap | Spin2]:
    """Read several maps of one file, as the channels that `ScatCov` takes.

    Parameters
    ----------
    path, hdu, nside, nest, frame, missing, keep_zeros
        As for `read_map`.
    fields
        A list of what `read_map` takes as a field, or of whole stacks; by default all. Or a dict of each
        channel's name and its field, or the two fields of a `Spin2`: ``{"shear": ("G1", "G2")}``.

    Returns
    -------
    dict
        The maps by name. Unless `fields` is a dict, Stokes Q and U become the `Spin2` "P", and their I
        is then "T". U has HEALPix's sign: it is flipped if the header has ``POLCCONV = 'IAU'``.

    Examples
    --------
    >>> i, q, u = np.random.default_rng(0).normal(size=(3, 768))
    >>> np.savez("stokes.npz", I=i, Q=q, U=u, nest=True)
    >>> {name: type(sky).__name__ for name, sky in skyscat.read_maps("stokes.npz").items()}
    {'T': 'SkyMap', 'P': 'Spin2'}

    """
    file, fill, maps = MapFile(path, None, hdu, nest, frame), Fill.of(missing, keep_zeros), {}
    with about(path), open_file(path, hdu) as contents:
        for name, places in channels_of(contents, fields).items():
            parts = [sky_in(stack, plane, file, nside, fill) for stack, plane in places]
            sky = Spin2(*map(_scalar, parts, "QU")) if len(parts) > 1 else _scalar(parts[0])
            maps[name] = sky if nside is None else sky.degraded(nside, keep_zeros=keep_zeros)
    return maps


def _scalar(field: Field, stokes: str = "") -> SkyMap:
    """Give one map, as Stokes "Q" or "U" if it is known to be that. Otherwise its sign stays unsettled."""
    if role := stokes or field.grid.stokes:
        field = signed(field, role)
    return SkyMap.on(field.grid, field.scalar.components[0], field.scalar.unit)


def read_mask(
    path: PathLike, *, nest: bool | None = None, frame: str | None = None, nside: int | None = None
) -> SkyMap:
    """Read a mask: any file that `read_map` reads, a coverage map (MOC), or a list of pixels.

    Parameters
    ----------
    path
        It may be followed by a column, an ordering and a frame: ``mask.fits:GAL070:galactic``.
    nest, frame
        These count only if neither the file nor its name states them.
    nside
        The resolution for a file of mixed orders, a HealSparse footprint, or an nside that is no power
        of two. Default: the file's finest, up to 2048 for mixed orders. A pixel that is covered in part
        has that share as its weight.

    Returns
    -------
    SkyMap
        Weights from 0 to 1. Above nside 1024, a small footprint holds only its own pixels.

    Examples
    --------
    >>> np.save("hits.npy", np.arange(48) % 3)
    >>> skyscat.read_mask("hits.npy:nest").values[:3]
    array([0. , 0.5, 1. ])

    """
    return _scalar(read_weights(MapFile(path, nest=nest, frame=frame), nside))


def write_map(
    path: PathLike, maps: SkyMap | Spin2 | Named, *, nest: bool = True, overwrite: bool = False
) -> None:
    """Write maps as HEALPix FITS, with UNSEEN for missing pixels.

    Parameters
    ----------
    path
        It is gzipped if it ends in ``.gz``.
    maps
        A map, or maps of one nside and frame by the names of their columns. A `Spin2` alone or named "P"
        gives the columns Q_STOKES and U_STOKES, and any other name goes before those. Maps that list
        their pixels give a partial file.
    nest
        Whether the file is NESTED or RING.
    overwrite
        Whether an existing file may be replaced.

    Examples
    --------
    >>> patch = skyscat.SkyMap([1.0, 2.0], pixels=[70, 71], nside=65536, nest=True)
    >>> skyscat.write_map("patch.fits", patch)
    >>> skyscat.read_map("patch.fits").pixels
    array([70, 71])

    """
    named = maps if isinstance(maps, Mapping) else {"P" if isinstance(maps, Spin2) else "VALUE": maps}
    write_hdus(path, [_table(named, {}, nest)], overwrite=overwrite)


def write_tables(path: PathLike, tables: Sequence[tuple[Named, Cards]], *, overwrite: bool) -> None:
    """Write a NESTED HDU for each set of maps, with more keywords for its header."""
    write_hdus(path, [_table(maps, cards, nest=True) for maps, cards in tables], overwrite=overwrite)


def _table(maps: Named, cards: Cards, nest: bool) -> "BinTableHDU":
    named = [column for name, sky in maps.items() for column in _columns(name, sky)]
    columns = {name: sky for name, sky in named if isinstance(sky, SkyMap)}
    if not named or not all(isinstance(sky, SkyMap) for _, sky in named):
        raise InputError("only SkyMaps can be written, since an array has no ordering")
    if len(columns) < len(named):
        raise InputError(f"two of the columns {listed([name for name, _ in named])} have one name")
    first = next(iter(columns.values()))
    if any((sky.nside, sky.frame) != (first.nside, first.frame) for sky in columns.values()):
        raise InputError("the maps of one table must have one nside and one frame")
    letters = {name: keywords.stokes_of(name).letter for name in columns}
    columns |= {n: _scalar(columns[n].to_field(), letters[n]) for n in columns if letters[n] in ("Q", "U")}
    pixels = healpix.union([sky.pixels for sky in columns.values()])
    stated = (sky.convention for sky in columns.values() if sky.convention)
    if convention := "COSMO" if {"Q", "U"} & set(letters.values()) else next(stated, ""):
        each = [sky.convention or "COSMO" for sky in columns.values()]
        start = 1 if pixels is None else 2  # the pixel numbers come first
        others = {f"POLCC{number}": own for number, own in enumerate(each, start) if own != convention}
        cards = {"POLCCONV": convention, **others, **cards}
    values = {name: (sky.values_on(pixels), sky.unit) for name, sky in columns.items()}
    return map_table(Grid.sphere(first.nside, first.frame, pixels), values, cards, nest=nest)


def _columns(name: str, sky: SkyMap | Spin2) -> list[tuple[str, object]]:
    if not isinstance(sky, Spin2):
        return [(name, sky)]
    prefix = "" if name in ("", "P") else f"{name}_"
    return [(f"{prefix}Q_STOKES", sky.q), (f"{prefix}U_STOKES", sky.u)]
