"""The angular power spectrum of masked HEALPix maps."""

import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from skyscat import harmonics, healpix, memory
from skyscat.arrays import Array
from skyscat.baselines.descriptor import Baseline, Group, check_increasing
from skyscat.baselines.statistics import Coordinates, Panel, Settings, Statistics, Terms
from skyscat.baselines.support import Shape
from skyscat.errors import InputError

_LEAST_NSIDE = 2
_LEAST_MODES = 1  # that a band must have on the sky that is left
_MEAN_MODES = 64  # the lowest modes of the sky that is left, which subtracting its mean affects
_TAPER = 3  # the full width of the beam that softens a mask's edges, in pixels
_FLOOR = 0.01  # of the power before decoupling: it keeps the logarithm of a noisy band finite


class AngularSpectrum(Statistics):
    """The angular power spectrum of maps, in bands.

    Attributes
    ----------
    power
        ``[l]``: the mean of C_l over a band's modes, with the mask's coupling undone. It is unbiased,
        so it can be negative. NaN where too little sky is left.
    coupled_power
        ``[l]``: that of the masked map, over the mean squared weight.
    sky_fraction
        The effective share of the sky.

    """

    kind = "angular-power-spectrum"
    AXES: ClassVar = {"power": ("l",), "coupled_power": ("l",), "sky_fraction": ()}
    COEFFICIENTS = ("power",)
    POWERS = ("power",)

    @property
    def labels(self) -> Coordinates:
        """The middle, the first and the last multipole of each band."""
        edges = np.array(self.settings["edges"])
        low, high = edges[:-1], edges[1:] - 1
        return {"l": ("l", (low + high) / 2), "l_first": ("l", low), "l_last": ("l", high)}

    @property
    def lengths(self) -> tuple[str, Array]:
        """The wavelength of each band, in degrees."""
        return "l", 360 / self.l

    def _features(self) -> Terms:
        power = np.maximum(self.power, _FLOOR * self.coupled_power)
        return {"power": (np.log2(power / self.arrays["deviation"][..., None] ** 2), ("l",))}

    def panels(self) -> list[Panel]:
        """Draw the power against the multipole."""
        return [Panel("angular power spectrum", "multipole", self.l, self.power[..., None, :])]


class AngularPowerSpectrum(Baseline[AngularSpectrum]):
    """The angular power spectrum of HEALPix maps. Its features are log2 of C_l over the variance.

    A mask's edges are softened, and its coupling of the bands is undone by solving a linear
    system (the MASTER method). Neither a beam nor the pixel window is divided out. Maps and
    masks are given as to `ScatCov`.

    Parameters
    ----------
    edges
        Band b holds ``edges[b] <= l < edges[b + 1]``, up to ``l = 2 nside``. Default: about two
        bands to an octave, from l = 2.
    nest
        The ordering of maps and masks that are given as bare arrays.

    Examples
    --------
    >>> noise = np.random.default_rng(0).normal(size=12288)
    >>> spectrum = skyscat.AngularPowerSpectrum([2, 64], nest=True)(noise)
    >>> (spectrum.power * 12288 / (4 * np.pi)).round(1)
    array([1.])

    """

    geometry = "healpix"
    result = AngularSpectrum
    periodic = True

    def __init__(self, edges: Sequence[int] | None = None, *, nest: bool | None = None) -> None:
        self.edges = edges
        self.nest = nest

    def _resolve(self, shape: Shape) -> Settings:
        nside = healpix.nside_of(shape[0])
        if nside < _LEAST_NSIDE:
            raise InputError(f"a map of nside {nside} is too small for a spectrum")
        memory.require(120 * shape[0], f"a map of nside {nside}", "use a lower nside")
        if self.edges is None:
            return {
                "edges": [
                    2,
                    *(f << i for i in range(1, nside.bit_length() - 1) for f in (2, 3)),
                    2 * nside + 1,
                ]
            }
        edges = check_increasing("edges", self.edges, 1, 2 * nside + 1)
        if not all(edge.is_integer() for edge in edges):
            raise InputError("edges must be whole multipoles")
        return {"edges": [int(edge) for edge in edges]}

    def _measure(self, group: Group, settings: Settings) -> dict[str, Array]:
        support, edges = group.support, settings["edges"]
        nside = healpix.nside_of(support.shape[0])
        window = support.once(("window", *edges), lambda: _window(support.weights, nside, edges))
        lmax = window.limits[-1] - 1
        power, coupled = np.full((2, len(group.values), len(edges) - 1), np.nan)
        for i, values in enumerate(group.values):
            if window.weights is not None:
                values = (values - np.average(values, weights=window.weights)) * window.weights
            spectrum = _spectrum(harmonics.analysis(values, lmax), lmax) * group.deviation[i] ** 2
            coupled[i] = _band_means(spectrum, edges)
            bands = np.linalg.solve(window.coupling, _band_means(spectrum, window.limits))
            power[i] = np.where(window.bands >= 0, bands[window.bands], np.nan)
        return {
            "power": power,
            "coupled_power": coupled,
            "sky_fraction": np.full(len(power), window.fraction),
        }


class _Window(NamedTuple):
    """Weights of unit mean square, and how they couple bands that cover all multipoles.

    `bands` gives the place among those of each band that was asked for, or -1 for too little sky.
    """

    weights: Array | None
    fraction: float
    limits: list[int]
    bands: Array
    coupling: Array


def _spectrum(alm: Array, lmax: int, other: Array | None = None) -> Array:
    squares = (alm * (alm if other is None else other).conj()).real
    squares[lmax + 1 :] *= 2  # for the negative m
    return np.bincount(harmonics.degrees(lmax), squares) / (2 * np.arange(lmax + 1) + 1)


def _band_means(spectrum: Array, edges: Sequence[int]) -> Array:
    sums = np.add.reduceat((spectrum * (2 * np.arange(len(spectrum)) + 1))[: edges[-1]], edges[:-1])
    return np.asarray(sums / np.diff(np.square(edges)))


def _window(weights: Array | None, nside: int, edges: list[int]) -> _Window:
    lmax, fraction = 5 * nside // 2, 1.0
    if weights is not None:
        if not weights.all():
            near = harmonics.smoothed((weights > 0).astype(float), _TAPER * healpix.resolution(nside))
            weights = weights * near.clip(1e-3, 1) ** 4
        weights = weights / weights.max()
        weights /= math.sqrt(np.mean(weights**2))
        fraction = 1 / np.mean(weights**4)
    # Every multipole leaks into the bands, so those below and above them are solved for too.
    outside = [l for i in range(1, lmax.bit_length()) if not edges[0] <= (l := 2**i) <= edges[-1]]
    limits = [1]  # the mean is subtracted
    for limit in sorted({*outside, *edges, 2 * nside + 1} - {1}):
        if (limit**2 - limits[-1] ** 2) * fraction >= (0 if weights is None else _LEAST_MODES):
            limits.append(limit)
    limits.append(lmax + 1)
    spans = list(zip(limits, limits[1:], strict=False))
    bands = np.array(
        [spans.index(span) if span in spans else -1 for span in zip(edges, edges[1:], strict=False)]
    )
    coupling = np.eye(len(spans)) if weights is None else _coupling(weights, limits, fraction)
    return _Window(weights, fraction, limits, bands, coupling)


def _coupling(weights: Array, limits: list[int], fraction: float) -> Array:
    """Give ``[seen, true]`` for bands of constant l (l + 1) C_l, the last of which goes on to 3 nside.

    Weighting a field multiplies its correlation function by that of the weights. Subtracting its
    weighted mean then adds the mean's variance, less twice its covariance with the field.
    """
    nside, lmax = healpix.nside_of(len(weights)), limits[-1] - 1
    l = np.arange(6 * nside)  # enough nodes to integrate the product exactly
    alm, area = harmonics.analysis(weights, lmax), 4 * np.pi * weights.mean()
    power = _spectrum(alm, lmax)
    mask = harmonics.correlation(np.pad(power, (0, len(l) - lmax - 1)))
    columns = []
    for b, (low, high) in enumerate(zip(limits[:-1], [*limits[1:-1], 3 * nside], strict=True)):
        model = ((low <= l) & (l < high)) / (l + 0.5) ** 2
        seen = harmonics.spectrum(harmonics.correlation(model) * mask, lmax)
        if low**2 * fraction < _MEAN_MODES:
            shared = weights * harmonics.synthesis(model[harmonics.degrees(lmax)] * alm / area, nside, lmax)
            seen += shared.mean() / weights.mean() * power
            seen -= 2 * _spectrum(harmonics.analysis(shared, lmax), lmax, alm)
        columns.append(_band_means(seen, limits) / _band_means(model, limits)[b])
    return np.array(columns).T
