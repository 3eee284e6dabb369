"""The regions of a jackknife, and how its resamples leave them out.

Neighbouring regions are correlated: a wavelet reaches across their edge, and on a lognormal sky
large modes set the power of both. Leaving them out one at a time misses that part of the variance.
So each resample of the default fades out a wide patch, under a Gaussian *taper*, and the patches
overlap (Künsch 1989). A user's own number of regions gives the plain jackknife.
"""

import math
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import check_count
from skyscat.maps.grid import Grid
from skyscat.scattering import summary
from skyscat.scattering.geometry.base import Geometry
from skyscat.scattering.geometry.sphere import Sphere
from skyscat.sphere.healpix import check_nside

LEAST_SIDE = 8  # pixels across a patch; narrower ones understate errors by over 25%

# Patches' worth of weight that the default asks for. With 12 the error is itself known to 20%.
# On the sphere the next choice has four times as many, so half of that is taken as enough.
ENOUGH_PATCHES = 12
TAPER = 0.39  # its deviation, in patches: wider ones overstate the errors of mildly lognormal skies

_OUTLINE_NSIDE = 512  # at which a whole sky's weights are fine enough to choose the regions
_SAMPLE = 2**16  # pixels that stand for a footprint
_MOST_RESAMPLES = 256  # beyond which there is one for each patch, not for each region, to bound memory


class Jackknife(NamedTuple):
    """How a field is cut up. A patch is one region or, if `tapered`, about two regions wide."""

    patch_divisions: int
    tapered: bool

    @property
    def divisions(self) -> int:
        """The number of regions along a side of the grid, or of a base pixel."""
        return self.patch_divisions * (2 if self.tapered else 1)

    @property
    def label(self) -> int:
        """What a result keeps as its `patches`."""
        return self.patch_divisions if self.tapered else -self.patch_divisions

    def resolves(self, geometry: Geometry, scale: int) -> bool:
        """Tell whether the patches are wide enough to estimate a scale's error."""
        return geometry.side(scale) >= LEAST_SIDE * self.patch_divisions

    def resamples(self, geometry: Geometry, sums: Array, areas: Array) -> tuple[Array, Array]:
        """Leave each patch out of `sums` ``[..., region, element]``, whose weights are `areas`.

        Returns
        -------
        sums
            ``[..., resample, element]``.
        factors
            What to multiply each resample's departure by, so that the squares add up to the variance,
            with a last axis like that of `areas` ``[..., region, scale]``. It is NaN where one region
            has all the weight. For n equal regions and no taper, it is the usual ``sqrt(1 - 1 / n)``.

        """
        whole = sums.sum(axis=-2, keepdims=True)
        shares = areas / areas.sum(axis=-2, keepdims=True)
        several = np.count_nonzero(areas, axis=-2, keepdims=True) > 1
        if not self.tapered:
            return whole - sums, np.where(several, np.sqrt(1 - shares), np.nan)
        occupied = np.flatnonzero(areas.swapaxes(-1, -2).reshape(-1, areas.shape[-2]).sum(axis=0))
        tapers = self._tapers(geometry, occupied)
        factors = _tapered_factors(tapers, shares[..., occupied, :].swapaxes(-1, -2)).swapaxes(-1, -2)
        return whole - tapers @ sums[..., occupied, :], np.where(several, factors, np.nan)

    def _tapers(self, geometry: Geometry, occupied: Array) -> Array:
        """Give ``[resample, region]``: how much of each `occupied` region a resample leaves out."""
        regions = geometry.region_centres(self.divisions)
        many = len(regions) > _MOST_RESAMPLES
        centres = geometry.region_centres(self.patch_divisions) if many else regions
        distances = np.linalg.norm(centres[:, None] - regions[occupied], axis=-1) * self.patch_divisions
        return np.asarray(np.exp(-0.5 * (distances / TAPER) ** 2))


def _tapered_factors(tapers: Array, shares: Array) -> Array:
    """Give ``[..., resample]``: the factors that are right for independent regions of these `shares`."""
    left_out = shares @ tapers.T
    contrasts = (tapers - left_out[..., None]) * np.sqrt(shares[..., None, :])
    overlaps = contrasts.swapaxes(-1, -2) @ contrasts
    expected = np.trace(overlaps, axis1=-1, axis2=-2)
    freedom = expected**2 / (overlaps**2).sum(axis=(-1, -2))
    # Fewer patches leave the error itself less certain, so it is widened until two errors hold as often.
    widening = np.maximum(_two_sigmas(freedom) / _two_sigmas(np.array(ENOUGH_PATCHES)), 1)
    return np.asarray((1 - left_out) * (widening / np.sqrt(expected))[..., None])


def _two_sigmas(freedom: Array) -> Array:
    """Give the value of Student's t that is as rare as two sigma, by Fisher's expansion."""
    return np.asarray(2 + 2.5 / freedom + 3.06 / freedom**2)


def choose_jackknife(grid: Grid, geometry: Geometry, wanted: bool | int, weight: Array) -> Jackknife:
    """Check the number of divisions that make the regions, or choose the largest patches that are enough.

    `weight` is ``[pixel]`` and zero where the field is missing. The `geometry` is the finest
    scale's, so it may have twice the resolution of the `grid`.
    """
    sphere = isinstance(geometry, Sphere)
    most = max(geometry.side(0) // LEAST_SIDE, 1)
    if wanted is not True:
        count = check_count("jackknife", wanted, 1 if sphere else 2, most)
        return Jackknife(check_nside(count, sparse=True) if sphere else count, tapered=False)
    pixels, shares = _sample(grid, geometry, weight)
    enough = ENOUGH_PATCHES / (2 if sphere else 1)

    count = 1 if sphere else 2
    # Beyond 16 a side, counts grow by a sixteenth at a time, which keeps the search short.
    while (following := 2 * count if sphere else count + 1 + count // 16) <= most:
        in_patches = np.bincount(geometry.regions(0, pixels, count), shares)
        if in_patches @ in_patches * enough < 1.01:  # equal patches may round to just over 1
            break
        count = following
    return Jackknife(count, tapered=geometry.side(0) >= 2 * count)


def _sample(grid: Grid, geometry: Geometry, weight: Array) -> tuple[Array, Array]:
    """Give some pixels of the finest scale that stand for the footprint, and their shares of its weight."""
    listed, run = geometry.input_pixels(), 1
    if grid.nside and grid.nest and listed is None:
        run = max(grid.nside // _OUTLINE_NSIDE, 1) ** 2
    weight = summary.outline(grid, weight, run, lambda runs: runs.mean(axis=-1))
    total = math.prod(geometry.shape(0)) if listed is None else len(listed)
    stride = np.count_nonzero(weight) // _SAMPLE | 1
    seen = np.flatnonzero(weight[::stride]) * stride
    places = seen * (total // len(weight))
    return places if listed is None else listed[places], weight[seen] / weight[seen].sum()
