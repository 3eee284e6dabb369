"""The delta-variance of images, with the Mexican hat of Ossenkopf, Krips and Stutzki (2008)."""

import functools
import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from ducc0 import fft

from skyscat.arrays import Array, Arrays, Shape
from skyscat.baselines.descriptor import FlatBaseline, check_increasing
from skyscat.baselines.fourier import threads_for
from skyscat.baselines.members import Group
from skyscat.baselines.statistics import Coordinates, Settings, Statistics, along
from skyscat.baselines.support import Support
from skyscat.errors import InputError
from skyscat.results.panels import Panel
from skyscat.work import memory

RATIO = 1.5  # of the annulus's diameter to the core's
_GAIN = RATIO**2 / (RATIO**2 - 1)  # annulus = core + gain (wide Gaussian - core)
_LEAST_LAG = 2  # pixels: a smaller core is not resolved
# Pixels bend the slope of a power law below 3 pixels, and the few longest waves above a twelfth of the side.
_FIT_FROM_PIXELS, _FIT_TO_SIDES = 3, 1 / 12
_REACH = 5  # deviations of the wide Gaussian that are kept from wrapping round
_LEAST_WEIGHT = 1e-9  # under a core or an annulus: less is the rounding of the transforms


class DeltaSpectrum(Statistics):
    """The delta-variance of images.

    Attributes
    ----------
    variance
        ``[lag]``: the variance of the image after filtering by a core less an annulus.
    slope
        Of the logarithm of the variance against that of the lag, over ``settings["fit_range"]``.
    beta
        ``slope + 2``: the index of a power spectrum proportional to ``k**-beta``.

    """

    kind = "delta-variance"
    AXES: ClassVar = {"variance": ("lag",), "slope": (), "beta": ()}
    COEFFICIENTS = ("variance",)
    QUADRATIC = ("variance",)
    SCALE_AXIS = "lag"

    @property
    def coordinates(self) -> Coordinates:
        """The lags, in pixels."""
        return along("lag", lag=np.array(self.settings["lags"]))

    @property
    def lengths(self) -> Array:
        """The lags, in pixels."""
        return self.lag

    def panels(self) -> list[Panel]:
        """Draw the variance against the lag."""
        title = "Δ-variance" + ("" if self.batch_shape else f", slope {self.slope:.2f}")
        return [Panel(title, "lag (pixels)", self.lag, self.variance[..., None, :])]


class DeltaVariance(FlatBaseline[DeltaSpectrum]):
    """The delta-variance of images, and its slope.

    A whole periodic image is done through its power spectrum. Otherwise the core and the annulus
    average the pixels that are present, and each pixel counts by how much of both is. The features
    are log2 of the delta-variance over the image's variance.

    Parameters
    ----------
    lags
        The diameters of the core, in pixels: from 2 to the image's shorter side. Default: three to
        an octave, up to half of that side.
    periodic
        Whether the image wraps round.
    fit_range
        The least and the greatest lag of the fitted slope. Default: all `lags` if they are given,
        and otherwise from 3 pixels to a twelfth of the shorter side, or to 4.
    amplitude
        Add log2 of the deviation to the features. It depends on the field's unit.

    Examples
    --------
    >>> image = np.random.default_rng(0).normal(size=(32, 32))
    >>> round(abs(skyscat.DeltaVariance(periodic=True)(image).beta))
    0

    """

    result = DeltaSpectrum

    def __init__(
        self,
        lags: Sequence[float] | None = None,
        *,
        periodic: bool = False,
        fit_range: Sequence[float] | None = None,
        amplitude: bool = False,
    ) -> None:
        self.lags = lags
        self.periodic = periodic
        self.amplitude = amplitude
        self.fit_range = fit_range

    def _resolve(self, shape: Shape) -> Settings:
        side = min(shape)
        if self.lags is None:
            if side < 16:  # which leaves two octaves of lags
                raise InputError(
                    f"an image of shape {shape} is too small for a slope: each side needs 16 pixels"
                )
            lags = [2 ** (i / 3) for i in range(3, math.floor(3 * math.log2(side / 2)) + 1)]
            span = [_FIT_FROM_PIXELS, max(_FIT_TO_SIDES * side, 4)]  # a lag of 4 is the second from 3
        else:
            lags = check_increasing("lags", self.lags, _LEAST_LAG, side)
            span = [lags[0], lags[-1]]
        if self.fit_range is not None:
            span = check_increasing("fit_range", self.fit_range, 0, math.inf, 2)
        if len(fitted := [lag for lag in lags if span[0] <= lag <= span[1]]) < 2:
            raise InputError(f"a slope needs two lags from {span[0]:g} to {span[1]:g}; widen fit_range")
        size = 80 * math.prod(_box(shape, lags[-1], self.periodic))
        memory.require(size, f"an image of shape {shape}", "use shorter lags")
        return {"lags": lags, "fit_range": [fitted[0], fitted[-1]]}

    def _measure(self, group: Group, settings: Settings) -> Arrays:
        lags, (low, high) = np.array(settings["lags"]), settings["fit_range"]
        if group.support.whole:
            variance = _periodic(group.values, lags)
        else:
            variance = _weighted(group.values, group.support, lags)
        fitted = (low <= lags) & (lags <= high)
        x = np.log(lags[fitted]) - np.log(lags[fitted]).mean()
        slope = (np.log(variance[:, fitted].clip(1e-300)) * x).sum(axis=1) / (x @ x)
        return {"variance": variance * group.deviation[:, None] ** 2, "slope": slope, "beta": slope + 2}


def _box(shape: Shape, lag: float, periodic: bool) -> Shape:
    # Lags share a box within an octave, and so share a forward transform.
    gap = math.ceil(_REACH * RATIO / math.sqrt(8) * 2 ** math.ceil(math.log2(lag)))
    return shape if periodic else tuple(fft.good_size(n + gap, True) for n in shape)


@functools.lru_cache(maxsize=512)
def _gaussians(size: int, lag: float) -> Array:
    """Give ``[2, k]``: along an axis, the spectra of the core and of the wide Gaussian, on pixels."""
    offsets = np.arange(-4 * size, 4 * size)
    profiles = np.exp(-((2 * offsets / [[lag], [RATIO * lag]]) ** 2)).reshape(2, -1, size).sum(axis=1)
    return np.asarray(np.fft.fft(profiles / profiles.sum(axis=1, keepdims=True)).real)


def _spectra(images: Array, box: Shape) -> Array:
    full = np.zeros((len(images), *box))
    full[:, : images.shape[1], : images.shape[2]] = images
    return np.asarray(fft.r2c(full, axes=(1, 2), inorm=2, nthreads=threads_for(full)))


def _periodic(images: Array, lags: Array) -> Array:
    """Sum the power spectrum times the filter's square, which is three separable terms."""
    _, height, width = images.shape
    power = abs(_spectra(images, (height, width))) ** 2
    power[..., 1 : (width + 1) // 2] *= 2
    rows, columns = (np.array([_gaussians(n, lag) for lag in lags]) for n in (height, width))
    rows, columns = (g[:, [0, 0, 1]] * g[:, [0, 1, 1]] for g in (rows, columns[..., : width // 2 + 1]))
    terms = (rows.reshape(-1, height) @ power).reshape(len(images), *columns.shape) * columns
    return np.asarray(_GAIN**2 * (terms.sum(axis=-1) * [1, -2, 1]).sum(axis=-1).clip(0))


def _core_and_annulus(spectra: Array, box: Shape, shape: Shape, lag: float) -> tuple[Array, Array]:
    """Filter images, through only the columns that a Gaussian passes and the rows that are wanted."""
    smoothed = []
    for rows, columns in zip(_gaussians(box[0], lag), _gaussians(box[1], lag), strict=True):
        count = np.count_nonzero(columns[: spectra.shape[2]] > 1e-14)
        band = spectra[..., :count] * np.outer(rows, columns[:count])
        fft.c2c(band, axes=(1,), forward=False, out=band, nthreads=threads_for(band))
        half = np.zeros((len(spectra), shape[0], spectra.shape[2]), complex)
        half[..., :count] = band[:, : shape[0]]
        images = fft.c2r(half, axes=(2,), lastsize=box[1], forward=False, nthreads=threads_for(half))
        smoothed.append(images[..., : shape[1]])
    core, wide = smoothed
    return core, core + _GAIN * (wide - core)


def _weighted(images: Array, support: Support, lags: Array) -> Array:
    """Give the variance of the filtered images, weighted by what the core and the annulus hold."""
    weights = support.filter_weights()
    variance = np.empty((len(images), len(lags)))
    stack = np.concatenate([weights[None], images * weights])
    spectra_in = functools.lru_cache(maxsize=1)(functools.partial(_spectra, stack))
    for i, lag in enumerate(lags):
        box = _box(support.shape, lag, support.periodic)
        core, annulus = _core_and_annulus(spectra_in(box), box, support.shape, lag)
        usable = (core[0] > _LEAST_WEIGHT) & (annulus[0] > _LEAST_WEIGHT)
        share = support.dense_weights() * core[0] * annulus[0] * usable
        with np.errstate(invalid="ignore"):
            share /= share.sum()
        filtered = core[1:] / core[0].clip(_LEAST_WEIGHT) - annulus[1:] / annulus[0].clip(_LEAST_WEIGHT)
        filtered -= (filtered * share).sum(axis=(1, 2), keepdims=True)
        variance[:, i] = (filtered**2 * share).sum(axis=(1, 2))
    return variance
