"""The beam and the noise that training gives its maps, and those that a model tolerates beyond them.

A range of instruments is cut into boxes, and each map is copied once into every box.
"""

import functools
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from skyscat.arrays import Array, PathLike
from skyscat.errors import InputError, about, check_choice
from skyscat.maps.fields import Channel, Field, Grid
from skyscat.maps.skymap import SkyMap
from skyscat.pipeline.inputs import as_field
from skyscat.pipeline.observing import Treatment
from skyscat.scattering.pooling import pooled_moments
from skyscat.sphere import healpix
from skyscat.sphere.resampling import Pixels, averaged
from skyscat.work.ranks import World
from skyscat.work.threads import by_blocks

Range: TypeAlias = float | tuple[float, float] | None
Noise: TypeAlias = "Range | SkyMap | PathLike | ArrayLike"

# What a model tolerates unless it is exact.
EXTRA_BEAM = 1.0  # FWHM in pixels: a pixel window is 0.7, and a bilinear interpolation 1
EXTRA_NOISE = 0.03  # of a map's deviation
HELD_NOISE = math.sqrt(1.1**2 - 1)  # of the noise that a map holds: added to it, this makes 10% more

WIDEST_BEAM = 3.5  # pixels, beyond the training's: a finer map should have been averaged down
MOST_NOISE = 0.25  # of a map's deviation, beyond the training's
TRIAL_BEAM, TRIAL_NOISE = 2.0, 0.1  # likewise, in the trial that a comparison puts each descriptor to

_MOST_BEAM_BOXES, _MOST_NOISE_BOXES = 4, 4  # more gain under a point of accuracy
_FWHM = math.sqrt(8 * math.log(2))  # in deviations of a Gaussian
_SAMPLE = 2**13  # pixels, from which a median is known to about 1%
_NORMAL_MAD = 0.6745  # a Gaussian's median absolute value, in deviations
_NEIGHBOURS = np.array([4, 1] * 4, np.float32) / 25  # the isotropic nine-point stencil, of unit second moment
_MOST_VARIANCE = 0.4  # square pixels along an axis in one pass of that stencil: at 0.8 it is unstable
_FINEST = 2.1  # radians a pixel: the wavenumber of the finest wavelet
_NEGLIGIBLE = 1e-3  # of that stencil's square, which then damps the finest wavelet by under 1%


class Setting(NamedTuple):
    """One instrument: the FWHM of its beam in pixels, and the rms of its noise in the map's unit."""

    beam: float
    noise: float


@dataclass(frozen=True, eq=False)
class Instrument:
    """What is known of the instrument.

    Attributes
    ----------
    beam, noise
        The least and the greatest `Setting`.
    depth
        The deviation of the noise in each pixel, over its rms; or None if it is even.
    exact
        Whether nothing else is tolerated.
    depth_pixels
        The pixels that `depth` has, if it is a partial sky.

    """

    beam: tuple[float, float] = (0.0, 0.0)
    noise: tuple[float, float] = (0.0, 0.0)
    depth: Array | None = None
    exact: bool = True
    depth_pixels: Array | None = None

    @classmethod
    def of(cls, beam: Range, noise: Noise, exact: bool, grid: Grid, nest: bool | None) -> "Instrument":
        """Check a model's parameters. `nest` is the ordering of a map of noise that states none."""
        check_choice("exact", exact, (True, False))
        low, high = _ends("beam", beam)
        pixels = low / pixel_size(grid), high / pixel_size(grid)
        if not is_depth_map(noise):
            return cls(pixels, _ends("noise", noise), None, exact)
        with about("the map of noise"):
            deviations, listed = _deviations(noise, grid, nest)
        rms = math.sqrt(np.nanmean(deviations**2))
        return cls(pixels, (rms, rms), deviations / rms, exact, listed)

    @functools.cached_property
    def boxes(self) -> tuple[int, int]:
        """How many parts the range of the beam is cut into, and that of the noise."""
        beams = min(math.ceil(self.beam[1] - self.beam[0] - 0.01), _MOST_BEAM_BOXES)
        low, high = np.sqrt(self.noise)
        noises = math.ceil(_MOST_NOISE_BOXES * (1 - low / high)) if high else 1
        return max(beams, 1), max(noises, 1)

    @property
    def copies(self) -> int:
        """The number of boxes."""
        return math.prod(self.boxes)

    @property
    def ranged(self) -> bool:
        """Whether the beam or the noise varies between the copies."""
        return self.beam[0] < self.beam[1] or self.noise[0] < self.noise[1]

    def settings(self, random: np.random.Generator) -> list[Setting]:
        """Draw one in each box. Noise is even in its square root, since the first of it changes most."""
        beams, noises = self.boxes
        found = []
        for beam in np.interp(np.arange(beams) + random.random(beams), (0, beams), self.beam):
            roots = np.interp(np.arange(noises) + random.random(noises), (0, noises), np.sqrt(self.noise))
            found += [Setting(beam, noise) for noise in (roots**2).clip(*self.noise)]
        return found

    def wide_setting(self, place: Array, deviation: float) -> Setting:
        """Give the one at a `place` in the unit square, which spans far more than the training."""
        beams = max(self.beam[0] - WIDEST_BEAM, 0), self.beam[1] + WIDEST_BEAM
        noises = self.noise[0] / 2, math.hypot(1.5 * self.noise[1], MOST_NOISE * deviation)
        return Setting(np.interp(place[0], (0, 1), beams), np.interp(place[1], (0, 1), np.sqrt(noises)) ** 2)

    def copied(self, field: Field, settings: list[Setting], random: np.random.Generator) -> Iterator[Field]:
        """Yield a field as each instrument sees it."""
        for beam, same in itertools.groupby(settings, lambda setting: setting.beam):
            smooth = smoothed(field, beam, roughly=not self.beam[1])
            for setting in same:
                level = setting.noise * self._depth_on(smooth.grid)
                yield with_noise(smooth, [level] * len(field.channels), random) if setting.noise else smooth

    def _depth_on(self, grid: Grid) -> Array | float:
        if self.depth is None:
            return 1.0
        if grid.pixels is None:
            return Pixels(self.depth, self.depth_pixels, grid.nside or 0).whole(np.nan)
        return healpix.looked_up(self.depth, self.depth_pixels, grid.pixels, np.nan)


def is_depth_map(noise: Noise) -> bool:
    """Tell a map of noise from a level or a range."""
    return isinstance(noise, SkyMap | str | os.PathLike) or np.size(noise) > 2  # type: ignore[arg-type]


def pixel_size(grid: Grid) -> float:
    """Give the size of a pixel in the unit of a beam: arcminutes, or off the sphere pixels."""
    return math.degrees(healpix.resolution(grid.nside)) * 60 if grid.nside else 1.0


def _ends(name: str, value: object) -> tuple[float, float]:
    ends = np.ravel(0 if value is None else value).tolist()  # type: ignore[call-overload]
    numbers = len(ends) in (1, 2) and all(isinstance(end, Real) for end in ends)
    if not numbers or not 0 <= ends[0] <= ends[-1] < math.inf:
        raise InputError(f"{name} must be zero or more, or a range from low to high, not {value!r}")
    return float(ends[0]), float(ends[-1])


def _deviations(noise: Noise, grid: Grid, nest: bool | None) -> tuple[Array, Array | None]:
    """Bring a map of the noise in each of its own pixels to a grid's resolution, and give its pixels too.

    A missing pixel is not observed.
    """
    field = as_field(noise, grid.geometry, nest=nest, keep_zeros=True).nested().hidden()  # type: ignore[arg-type]
    values = field.scalar.components[0].astype(float)
    if (values < 0).any() or not (values > 0).any():
        raise InputError("must hold the deviation in each pixel, none negative and not all zero")
    if None not in (grid.frame, field.grid.frame) and field.grid.frame != grid.frame:
        raise InputError(
            f"is in the {field.grid.frame} frame and the maps in {grid.frame}; turn it with rotated()"
        )
    own, pixels = field.grid.nside, field.grid.pixels
    if field.batch_shape or (field.grid.shape != grid.shape and (own or 0) <= (grid.nside or 0)):
        shape = (*field.batch_shape, *field.grid.shape)
        raise InputError(f"has the shape {shape}, where the model's fields have {grid.shape}")
    if not (own and grid.nside) or own == grid.nside:
        return values, pixels
    variances, parents = averaged(values**2, pixels, own, grid.nside)
    return np.sqrt(variances) * grid.nside / own, parents


def with_noise(field: Field, levels: Sequence[Array | float], random: np.random.Generator) -> Field:
    """Add white noise, of one of the `levels` to each channel."""
    level_of = dict(zip(field.spins, levels, strict=True))
    return field.mapped(
        lambda c: [v + level_of[c.name] * random.standard_normal(v.shape) for v in c.components]
    )


def smoothed(field: Field, beam: float, *, roughly: bool = True) -> Field:
    """Smooth a field that is NaN where it is masked, by a Gaussian whose FWHM is `beam` pixels.

    `roughly` lets a sky be smoothed among neighbours, which takes no harmonic transform.
    """
    if not beam:
        return field
    deviation = float(beam / _FWHM)
    if not field.grid.nside:
        return field.mapped(lambda channel: [_filtered(values, deviation) for values in channel.components])
    # Among neighbours Q and U are not turned, which only a partial sky, spared the whole one, is worth.
    if not roughly or (any(field.spins.values()) and field.grid.pixels is None):
        return Treatment(beam=beam * pixel_size(field.grid)).observed(field)
    return field.mapped(lambda c: [_diffused(values, field.grid, deviation**2) for values in c.components])


def _filtered(values: Array, deviation: float) -> Array:
    from scipy.ndimage import gaussian_filter

    seen = ~np.isnan(values)
    total = gaussian_filter(np.where(seen, values, 0).astype(float), deviation)
    weight = 1 if seen.all() else np.where(seen, gaussian_filter(1.0 * seen, deviation), np.nan)
    return np.asarray(total / weight)


def _diffused(values: Array, grid: Grid, variance: float) -> Array:
    """Move each pixel towards its neighbours, until a point has spread by `variance` along each axis."""
    seen = ~np.isnan(values)
    around = (
        _every_neighbour(grid.nside) if grid.pixels is None else _neighbours(grid, np.arange(len(values)))
    )

    def neighbourhood(array: Array) -> Array:
        padded = np.append(array, array.dtype.type(0))  # for the neighbour -1, which does not exist
        return np.asarray(
            sum(weight * padded.take(row) for weight, row in zip(_NEIGHBOURS, around, strict=True))
        )

    weight = neighbourhood(seen.astype(values.dtype))
    level = values.mean(where=seen, dtype=float)
    result = np.where(seen, values - values.dtype.type(level), 0)
    passes = math.ceil(variance / _MOST_VARIANCE)
    half = variance / passes / 2

    def laplacian(array: Array) -> Array:
        return np.asarray(seen * (neighbourhood(array) - weight * array) * 4)

    # A stencil damps short waves less than a narrow Gaussian does. Its square makes up for that.
    response = 2 - 2 * math.cos(_FINEST)
    shortfall = (1 - half * response - math.exp(-half * _FINEST**2)) / response**2
    for _ in range(passes):
        curvature = laplacian(result)
        result += half * curvature
        if shortfall > _NEGLIGIBLE:
            result -= shortfall * laplacian(curvature)
    return np.where(seen, result + level, np.nan)


@functools.lru_cache(maxsize=1)
def _every_neighbour(nside: int) -> Array:
    table = np.empty((8, healpix.count(nside)), np.int32 if nside < 2**13 else np.int64)
    for base in range(12):
        pixels = np.arange(base * nside**2, (base + 1) * nside**2)
        table[:, pixels[0] : pixels[-1] + 1] = healpix.neighbours(nside, pixels).T
    return table


def _neighbours(grid: Grid, places: Array) -> Array:
    """Give ``[8, place]``: where the neighbours of some of a sky's values are, or -1."""
    assert grid.nside
    if grid.pixels is None:
        return healpix.neighbours(grid.nside, places).T
    around = healpix.neighbours(grid.nside, grid.pixels[places]).T
    found = np.searchsorted(grid.pixels, around).clip(max=len(grid.pixels) - 1)
    return np.where(grid.pixels[found] == around, found, -1)


def _sample(values: Array, ranks: World) -> Array:
    """Give the flat positions, in the whole field, of some pixels that are not missing."""
    present = sum(by_blocks(lambda block: np.count_nonzero(~np.isnan(block)), values))
    step = int(ranks.sum(np.array(present))) // _SAMPLE | 1
    return step * np.flatnonzero(~np.isnan(ranks.strided(values, step)))


def white_noise_of(channel: Channel, grid: Grid) -> float:
    """Give the most white noise that a channel can hold, from how its pixels differ from their neighbours."""
    values = channel.components[0].ravel()
    places = _sample(values, grid.ranks)
    if grid.nside:
        around = _neighbours(grid, places)[::2]
        places, around = places[(around >= 0).all(axis=0)], around[:, (around >= 0).all(axis=0)]
    else:
        steps = np.cumprod((1, *grid.shape[:0:-1]))
        around = (places + np.r_[steps, -steps][:, None]) % len(values)
    own, neighbours = grid.ranks.take(values, places), grid.ranks.take(values, around)
    differences = abs(own - neighbours.mean(axis=0, dtype=float))
    differences = differences[~np.isnan(differences)]
    if not differences.size:
        return 0.0
    return float(np.median(differences) / _NORMAL_MAD / math.sqrt(1 + 1 / len(around)))


def tolerated_noise(field: Field, channel: int, deviation: float) -> float:
    """Give the further noise that a model tolerates in a channel of this `deviation`."""
    held = white_noise_of(field.channels[channel], field.grid)
    return math.hypot(EXTRA_NOISE * deviation, HELD_NOISE * held)


def deviation_of(channel: Channel, grid: Grid, *, typical: bool) -> float:
    """Give a channel's deviation or, if `typical`, the like of it that bright regions do not sway."""
    values = channel.components[0].ravel()
    if not typical:
        _, deviation, area, _ = pooled_moments(values[None], None, grid.ranks)[0]
        return float(deviation) if area else 0.0
    seen = grid.ranks.take(values, _sample(values, grid.ranks))
    if not seen.size:
        return 0.0
    return float(np.median(abs(seen - np.median(seen))) / _NORMAL_MAD or seen.std(dtype=float))
