"""Where an image lies on the sky. All that is asked of its WCS follows from the steps between its pixels."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from skyscat.arrays import Array, Shape
from skyscat.errors import InputError

if TYPE_CHECKING:
    from astropy.wcs import WCS

_MOST_STRETCH = 1.1  # of a pixel's sides, or of two images' pixels: docs/measured/statistic.md has its effect
_MOST_SHIFT = 0.1  # in pixels. It lowers the correlation of waves 3 pixels long by 1 - cos(0.21), or 2%
_REMEDY = "with the reproject package, or pass arrays from `read_field` to take the pixels as they lie"


@dataclass(frozen=True)
class Projection:
    """The WCS of an image: its keywords, and the numbers that FITS gives its two axes. `path` is its file."""

    cards: tuple[tuple[str, str | float], ...]
    axes: tuple[int, ...]
    shape: Shape
    path: str = dataclasses.field(compare=False)

    def wcs(self) -> "WCS":
        """Give the WCS of the image's two axes."""
        from astropy.wcs import WCS

        # A fault in another axis, such as a unit of velocity, must not matter.
        header = {key: value for key, value in self.cards if key[0] != "C" or int(key[-1]) in self.axes}
        with warnings.catch_warnings(action="ignore"):  # of the spellings that astropy mends
            return WCS(header).sub(self.axes)

    def places(self, rows: Array, columns: Array) -> Array:
        """Give ``[2, row, column]``: longitudes and latitudes in radians, or NaN beyond the sky's edge."""
        try:
            wcs = self.wcs()
            world = wcs.wcs_pix2world(*np.meshgrid(columns, rows), 0)
        except ValueError as error:
            cause = str(error).strip().splitlines()[-1]
            raise InputError(f"its WCS is not valid ({cause}); mend it, or use `read_field`") from error
        return np.radians([world[wcs.wcs.lng], world[wcs.wcs.lat]])

    def pixel_size(self) -> float:
        """Give the mean side of a pixel in degrees, negative if the image is a mirror's view of the sky.

        Pixels that are far from squares of one size are refused.
        """
        along, up = _steps(_sample(self))
        # The singular values of the Jacobian are the sum and the difference of these two.
        direct, mirrored = abs(along + 1j * up) / 2, abs(along - 1j * up) / 2
        sides = np.log([direct + mirrored, abs(direct - mirrored)])
        stretch = np.exp(2 * np.nanstd(sides))  # the ratio of a pixel's sides, if all pixels are alike
        if not stretch <= _MOST_STRETCH:
            cause = f"its pixels differ in width or height by a factor of {stretch:.2f} on the sky"
            raise InputError(f"{cause}; cut out less, or bring it to square pixels {_REMEDY}")
        return float(np.copysign(np.degrees(np.exp(np.nanmean(sides))), np.nanmean(direct - mirrored)))

    def turned(self, q: Array, u: Array, *, back: bool = False) -> tuple[Array, Array]:
        """Turn Q and U from each pixel's meridian, in HEALPix's convention, onto the image's axes or back."""
        handedness = np.sign(self.pixel_size())
        along, up = _steps(self.places(*(np.arange(length + 1) for length in self.shape)))
        last_axis = np.angle(along + 1j * handedness * up)
        # On an image that is not mirrored this is a reflection, and so its own inverse.
        turned = (q - 1j * handedness * u) * np.exp(2j * last_axis * (1 if back else handedness))
        return turned.real, turned.imag


@functools.lru_cache(maxsize=64)
def _sample(projection: Projection) -> Array:
    """Give the places of ``[2, 2, 2, 8, 8]`` pixels: a block of four amid each 64th of the image."""
    rows, columns = ((np.arange(8) + 0.5) * (length - 1) / 8 + [[0], [1]] for length in projection.shape)
    return projection.places(rows.ravel(), columns.ravel()).reshape(2, 2, 8, 2, 8).swapaxes(2, 3)


def _steps(places: Array) -> tuple[Array, Array]:
    """Give the steps from each place to the next column's and to the next row's, as south + i east."""
    import erfa

    here, neighbours = places[:, :-1, :-1], (places[:, :-1, 1:], places[:, 1:, :-1])
    with np.errstate(invalid="ignore"):
        along, up = (-erfa.seps(*here, *to) * np.exp(-1j * erfa.pas(*here, *to)) for to in neighbours)
    return along, up


def check_pixel_size(size: float | None, first: float | None) -> None:
    """Refuse an image whose pixels are unlike those of the `first` of a batch, or of a training set."""
    if size and first and not 1 / _MOST_STRETCH <= size / first <= _MOST_STRETCH:
        cause = "is mirrored" if size * first < 0 else f"has pixels {size / first:.3g} times as large"
        raise InputError(f"{cause} against the first image; bring them to like grids {_REMEDY}")


def check_aligned(these: Sequence[Projection | None], those: Sequence[Projection | None]) -> None:
    """Refuse images, or batches of them, whose pixels are not at the same places on the sky."""
    count = max(len(these), len(those))
    for one, other in itertools.islice(zip(itertools.cycle(these), itertools.cycle(those)), count):
        if one and other and one != other:
            import erfa

            with np.errstate(invalid="ignore"):
                shifts = np.degrees(erfa.seps(*_sample(one), *_sample(other)))
            if (shifts > _MOST_SHIFT * abs(one.pixel_size())).any():
                cause = f"{one.path} and {other.path} have their pixels at different places on the sky"
                raise InputError(f"{cause}; bring them to one grid {_REMEDY}")
