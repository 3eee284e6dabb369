"""HEALPix maps that know their ordering, frame and unit: `SkyMap`, and `Spin2` for Q and U."""

import abc
import dataclasses
import functools
from typing import TYPE_CHECKING, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from skyscat.arrays import Array, PathLike, same
from skyscat.errors import InputError, check_choice
from skyscat.io import keywords
from skyscat.io.fits_writer import map_table, write_hdus
from skyscat.io.xarray_reader import is_labelled, stored_array
from skyscat.maps.combining import paired, signed
from skyscat.maps.fields import Field
from skyscat.maps.fill import Fill, Missing, without_fill
from skyscat.maps.grid import Grid, Origin
from skyscat.maps.missing import with_nan
from skyscat.maps.units import unit_of
from skyscat.sphere import healpix, resampling
from skyscat.sphere.healpix import check_frame

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class _Sky(abc.ABC):
    """What is done to a `SkyMap` and a `Spin2` alike, by way of a `Field`."""

    @abc.abstractmethod
    def to_field(self) -> Field:
        """Give the sky as it stands, as a field of one channel."""

    def degraded(self, nside: int, *, missing: Missing = None, keep_zeros: bool = False) -> Self:
        """Average down to `nside`. A pixel is missing if more than half of its area is.

        Fill is settled first, by a descriptor's rule and with its `missing` and `keep_zeros`. A map from
        `read_mask` has none. Q and U are carried to the axes of their new pixel. A mask that later hides
        any pixel of this map hides all of the new one that holds it.

        Raises
        ------
        InputError
            If `nside` is finer than the map.

        """
        field = self.to_field()
        if healpix.check_nside(nside, sparse=True) == field.grid.nside:
            return self
        coarse = _settled(field, Fill.of(missing, keep_zeros)).degraded(nside, weighted=False)
        return cast(Self, _sky_of(coarse))

    def rotated(self, frame: str, *, missing: Missing = None, keep_zeros: bool = False) -> Self:
        """Turn the map into another frame, and the axes of Q and U with it.

        Values are interpolated, with a correction that keeps the power of small scales. A new pixel
        is missing if any pixel that it would draw on is. A partial map stays partial. Fill is
        settled first, as for `degraded`.

        Raises
        ------
        InputError
            If the map's own frame is not stated, or if it is a lone Q or U, which turn as a `Spin2`.

        """
        field, target = self.to_field(), check_frame(frame)
        if target == field.grid.frame:
            return self
        if field.grid.frame is None or target is None:
            raise InputError("a rotation needs both frames; state the map's own with `frame=`")
        turned = _settled(field, Fill.of(missing, keep_zeros)).rotated(target)
        return cast(Self, _sky_of(turned))


class SkyMap(_Sky):
    """One HEALPix map, of the whole sky or of some of its pixels.

    Parameters
    ----------
    values
        ``[pixel]``. NaN, infinity, UNSEEN and a masked array's mask all mean missing. A `DataArray` brings
        its cell numbers, nside, frame and unit.
    nest
        Whether `values`, or the numbers in `pixels`, are NESTED or RING.
    frame
        "galactic", "icrs" or "ecliptic", or None if unknown.
    unit
        The unit of the values, as text. Default: that of an astropy quantity.
    pixels, nside
        For part of the sky: the number of each value's pixel, and the resolution.
    origin
        Set by `read_map`.

    Attributes
    ----------
    pixels
        The NESTED numbers of the pixels that are held, in order, or None for the whole sky.
    listed
        The values of those pixels, with NaN where missing.

    Examples
    --------
    >>> sky = skyscat.SkyMap(np.arange(48.0), nest=True, frame="galactic", unit="K")
    >>> sky.degraded(1).values[:3]
    array([1.5, 5.5, 9.5])
    >>> skyscat.SkyMap([3.0, 4.0], pixels=[2, 0], nside=1, nest=True).values[:3]
    array([ 4., nan,  3.])

    """

    def __init__(
        self,
        values: ArrayLike,
        *,
        nest: bool,
        frame: str | None = None,
        unit: str | None = None,
        pixels: ArrayLike | None = None,
        nside: int | None = None,
        origin: Origin | None = None,
    ) -> None:
        check_choice("nest", nest, (True, False))
        array = with_nan(values)
        if array.ndim != 1:
            raise InputError(f"a HEALPix map has one axis, not the shape {array.shape}")
        if is_labelled(values):
            stored = stored_array(values)
            if keywords.stated_nest(stored) not in (None, nest):
                raise InputError(f"the array states its ordering, and it is not `nest={nest}`")
            nside, unit = nside or keywords.stated_nside(stored), unit or stored[""].unit
            frame = frame or keywords.stated_frame(stored)
            if convention := keywords.stated_convention(stored, ""):
                origin = Origin("the array", convention=convention)
            if pixels is None and (index := keywords.index_columns(stored)):
                pixels = stored[index[0]].part().astype(np.int64)
        self.frame = check_frame(frame)
        self.unit = unit_of(values) if unit is None else str(unit)
        self.origin, self._averaged_from = origin, 0
        self.pixels: Array | None = None
        if pixels is None or (nside is None and np.array_equal(pixels, np.arange(len(array)))):
            self.nside = healpix.nside_of(len(array))
            if nside not in (None, self.nside):
                raise InputError(f"{len(array)} values are a map of nside {self.nside}, not {nside}")
            self.listed = array if nest else healpix.reorder(array, to_nest=True)
        elif nside is None:
            raise InputError("pixel numbers need `nside=` too")
        else:
            self.nside = healpix.check_nside(nside, sparse=True)
            self.pixels, self.listed = in_order(np.asarray(pixels), array, self.nside, to_nest=not nest)

    @classmethod
    def on(cls, grid: Grid, values: Array, unit: str | None = None) -> "SkyMap":
        """Make a map of NESTED values, with the pixels, the frame and the origin of a grid."""
        nside, frame, origin = grid.nside, grid.frame, grid.origin
        sky = cls(values, nest=True, frame=frame, unit=unit, pixels=grid.pixels, nside=nside, origin=origin)
        sky._averaged_from = grid.averaged_from
        return sky

    @property
    def grid(self) -> Grid:
        """Where the values lie, and where they came from."""
        grid = Grid.sphere(self.nside, self.frame, self.pixels, self.origin)
        return dataclasses.replace(grid, averaged_from=self._averaged_from)

    def to_field(self) -> Field:
        """Give the map as it stands, as a field of one channel."""
        return Field.of(self.grid, self.listed, unit=self.unit)

    @property
    def convention(self) -> str:
        """The POLCCONV of the map's file, which counts if the map is later used as a U. Otherwise ""."""
        return self.origin.convention if self.origin else ""

    @functools.cached_property
    def values(self) -> Array:
        """The whole sky, NESTED, with NaN where it is missing."""
        return resampling.Pixels(self.listed, self.pixels, self.nside).whole(np.nan)

    def ring(self) -> Array:
        """Give the values in RING order, as healpy expects them."""
        return healpix.reorder(self.values, to_nest=False)

    def values_on(self, pixels: Array | None) -> Array:
        """Give the values at some NESTED pixels, or with None at all. Those that it lacks are NaN."""
        if pixels is None:
            return self.values
        if same(pixels, self.pixels):
            return self.listed
        return healpix.looked_up(self.listed, self.pixels, np.asarray(pixels), np.nan)

    def with_values(self, values: Array) -> "SkyMap":
        """Make a map of other NESTED values, for `pixels` or all the sky.

        It has the same frame, unit and `convention`.
        """
        grid = self.grid
        if np.shape(values) != self.listed.shape:
            grid = dataclasses.replace(grid, shape=(np.size(values),), pixels=None)
        return SkyMap.on(grid, values, self.unit)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write NESTED HEALPix FITS."""
        cards = {"POLCCONV": self.convention} if self.convention else {}
        table = map_table(self.grid, {"VALUE": (self.listed, self.unit)}, cards)
        write_hdus(path, [table], overwrite=overwrite)

    def plot(self, path: PathLike | None = None, *, title: str = "", overwrite: bool = False) -> "Figure":
        """Draw the map, zoomed in if it covers little sky, and save the figure if given a path."""
        from skyscat.report.figures import deliver
        from skyscat.report.sky import draw_map

        return deliver(lambda figure: draw_map(figure, self, title), path, overwrite=overwrite)

    def __repr__(self) -> str:
        seen = np.count_nonzero(~np.isnan(self.listed)) / healpix.count(self.nside)
        return f"<SkyMap nside={self.nside} frame={self.frame} unit={self.unit} {100 * seen:.3g}% of the sky>"


def in_order(pixels: Array, values: Array, nside: int, *, to_nest: bool = False) -> tuple[Array, Array]:
    """Check the pixel numbers of a partial map, and sort them and its values. `to_nest` converts RING."""
    if pixels.shape != values.shape or not pixels.size:
        raise InputError(f"there are {values.size} values and {pixels.size} pixel numbers")
    are_whole = pixels.dtype.kind in "iu" or (pixels.dtype.kind == "f" and not (pixels % 1).any())
    if not are_whole or pixels.min() < 0 or pixels.max() >= healpix.count(nside):
        raise InputError(f"the pixel numbers of nside {nside} are whole numbers below {healpix.count(nside)}")
    pixels = healpix.ring_to_nest(nside, pixels) if to_nest else pixels.astype(np.int64, copy=False)
    if (pixels[1:] > pixels[:-1]).all():
        return pixels, values
    order = pixels.argsort()
    if not np.diff(pixels[order]).all():
        raise InputError("a pixel is listed twice")
    return pixels[order], values[order]


class Spin2(_Sky):
    """A polarisation or shear field, whose statistics are those of its E and B parts.

    Parameters
    ----------
    q, u
        Its two components in HEALPix's convention: two `SkyMap` or paths, or two arrays or tensors of one
        shape. A `u` from a file with ``POLCCONV = 'IAU'`` is brought to that convention when it is used.

    Examples
    --------
    >>> q, u = (skyscat.SkyMap(x, nest=True) for x in np.random.default_rng(0).normal(size=(2, 768)))
    >>> skyscat.Spin2(q, u).degraded(4).q.nside
    4

    """

    def __init__(self, q: SkyMap | PathLike | ArrayLike, u: SkyMap | PathLike | ArrayLike) -> None:
        self.q = q
        self.u = u

    def to_field(self) -> Field:
        """Give two `SkyMap` as a field of one channel."""
        if not (isinstance(self.q, SkyMap) and isinstance(self.u, SkyMap)):
            raise InputError("this needs Q and U as SkyMaps, such as `read_map` gives")
        return paired(signed(self.q.to_field(), "Q"), signed(self.u.to_field(), "U"))

    def __repr__(self) -> str:
        return f"Spin2({self.q!r}, {self.u!r})"


def maps_of(field: Field) -> dict[str, SkyMap | Spin2]:
    """Give each channel of one NESTED sky by its name, without its weights."""
    return {channel.name: _sky_of(Field(field.grid, (channel,))) for channel in field.channels}


def _sky_of(field: Field) -> SkyMap | Spin2:
    (channel,) = field.channels
    maps = [SkyMap.on(field.grid, values, channel.unit) for values in channel.components]
    if not channel.spin:
        return maps[0]
    q, u = maps
    if origin := field.grid.origin:  # which is that of Q
        q.origin, u.origin = origin._replace(stokes="Q"), origin._replace(column="", stokes="U")
    return Spin2(q, u)


def _settled(field: Field, fill: Fill) -> Field:
    origin = field.grid.origin
    try:
        return field if origin and origin.is_mask else without_fill(field, fill)[0]
    except InputError as error:
        raise type(error)(f"{error}. If this map is a mask, read it with `read_mask`") from error
