"""A HEALPix map that knows its ordering, frame and unit."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from skyscat import healpix
from skyscat.arrays import Array, PathLike
from skyscat.errors import InputError, check_choice
from skyscat.healpix import check_frame
from skyscat.missing import unit_of, with_nan

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Origin(NamedTuple):
    """A map's file, its column, those passed over, whether its frame was given, and its ordering."""

    path: str
    column: str = ""
    passed_over: tuple[str, ...] = ()
    frame_given: bool = False
    nest: bool = True


class SkyMap:
    """One HEALPix map.

    Parameters
    ----------
    values
        ``[pixel]``. NaN, infinity, UNSEEN and a masked array's mask all mean missing.
    nest
        Whether `values` are NESTED or RING.
    frame
        "galactic", "icrs" or "ecliptic", or None if unknown.
    unit
        The unit of the values, as text. Default: that of an astropy quantity.
    origin
        Set by `read_map`.

    Attributes
    ----------
    values
        Always NESTED, with NaN where missing.

    """

    def __init__(
        self,
        values: Any,
        *,
        nest: bool,
        frame: str | None = None,
        unit: str | None = None,
        origin: Origin | None = None,
    ) -> None:
        check_choice("nest", nest, (True, False))
        array = with_nan(values)
        if array.ndim != 1:
            raise InputError(f"a HEALPix map has one axis, not the shape {array.shape}")
        healpix.nside_of(len(array))
        self.values: Array = array if nest else healpix.reorder(array, to_nest=True)
        self.frame, self.origin = check_frame(frame), origin
        self.unit = unit_of(values) if unit is None else str(unit)

    @property
    def nside(self) -> int:
        """The resolution."""
        return healpix.nside_of(len(self.values))

    def ring(self) -> Array:
        """Give the values in RING order, as healpy expects them."""
        return healpix.reorder(self.values, to_nest=False)

    def with_values(self, values: Array) -> "SkyMap":
        """Make a map of other NESTED values, in the same frame and unit."""
        return SkyMap(values, nest=True, frame=self.frame, unit=self.unit, origin=self.origin)

    def degraded(self, nside: int) -> "SkyMap":
        """Average down to `nside`. A pixel is missing if more than half of its area is.

        Raises
        ------
        InputError
            If `nside` is finer than the map.

        """
        if healpix.check_nside(nside) > self.nside:
            raise InputError(f"nside {self.nside} is too coarse to be brought to nside {nside}")
        if nside == self.nside:
            return self
        children = self.values.reshape(healpix.count(nside), -1)
        present = ~np.isnan(children)
        count = present.sum(axis=1)
        total = children.sum(axis=1, dtype=np.float64, where=present)
        return self.with_values(total / np.where(2 * count >= children.shape[1], count, np.nan))

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write NESTED HEALPix FITS."""
        from skyscat.io.maps import write_map

        write_map(path, self, overwrite=overwrite)

    def plot(self, path: PathLike | None = None, *, title: str = "", overwrite: bool = False) -> "Figure":
        """Draw the map in the Mollweide projection, and save the figure if given a path."""
        from skyscat.report.figures import deliver
        from skyscat.report.sky import draw_map

        return deliver(lambda figure: draw_map(figure, self, title), path, overwrite=overwrite)

    def __repr__(self) -> str:
        seen = 1 - np.isnan(self.values).mean()
        return f"<SkyMap nside={self.nside} frame={self.frame} unit={self.unit} {seen:.0%} of the sky>"
