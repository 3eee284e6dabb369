"""How a mask couples the bands of an angular spectrum, and how that is undone (the MASTER method)."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from skyscat.arrays import Array
from skyscat.baselines.support import Support
from skyscat.sphere import harmonics, healpix

_LEAST_MODES = 1  # that a band must have on the sky that is left
_MEAN_MODES = 64  # the lowest modes of the sky that is left, which subtracting its mean affects
_TAPER = 3  # the full width of the beam that softens a mask's edges, in pixels


@dataclass(frozen=True, eq=False)
class Window:
    """Weights of unit mean square, and how they couple bands that cover all multipoles.

    `bands` gives the place among those of each band that was asked for, or -1 for too little sky.
    """

    weights: Array | None
    fraction: float
    limits: list[int]
    bands: Array

    @property
    def lmax(self) -> int:
        """The highest multipole that is fitted."""
        return self.limits[-1] - 1

    def coefficients(self, values: Array) -> Array:
        """Give ``[1, n]`` for a scalar ``[1, pixel]``, or E and B for Q and U, under the weights."""
        if self.weights is not None:
            mean = np.average(values[0], weights=self.weights) if len(values) == 1 else 0
            values = (values - mean) * self.weights
        return np.atleast_2d(harmonics.analysis(values.squeeze(), self.lmax))

    def decoupled(self, seen: Array) -> Array:
        """Give ``[a, b, band]`` for the spectra ``[a, b, l]`` between the `coefficients` of two fields."""
        bands = np.apply_along_axis(band_means, -1, seen, self.limits)
        if self.weights is not None and bands.shape[:2] == (2, 2):
            # EE + BB and EB - BE are coupled among themselves, and so are EE - BB and EB + BE.
            turned = bands[::-1, ::-1] * np.array([[1, -1], [-1, 1]])[..., None]
            kept, mixed = self._of_two_spins
            even, odd = _solved(kept + mixed, bands + turned), _solved(kept - mixed, bands - turned)
            bands = (even + odd) / 2
        elif self.weights is not None:
            bands = _solved(self._of_scalars if bands.shape[:2] == (1, 1) else self._of_one_spin, bands)
        return np.where(self.bands >= 0, bands[..., self.bands], np.nan)

    @functools.cached_property
    def _of_scalars(self) -> Array:
        return _coupling(self, 0)[0]

    @functools.cached_property
    def _of_one_spin(self) -> Array:
        return _coupling(self, 1)[0]

    @functools.cached_property
    def _of_two_spins(self) -> Array:
        return _coupling(self, 2)


def _solved(coupling: Array, bands: Array) -> Array:
    """Undo a coupling. A band that it never fills, such as the dipole of E, stays empty."""
    filled = coupling.any(axis=0)
    solution = np.zeros_like(bands)
    solution[..., filled] = np.linalg.solve(coupling[filled][:, filled], bands[..., filled, None])[..., 0]
    return solution


def band_means(spectrum: Array, edges: Sequence[int]) -> Array:
    """Average C_l over the modes of each band."""
    sums = np.add.reduceat((spectrum * (2 * np.arange(len(spectrum)) + 1))[: edges[-1]], edges[:-1])
    return np.asarray(sums / np.diff(np.square(edges)))


def window_of(support: Support, edges: list[int]) -> Window:
    """Give the window of a mask, which its support keeps."""
    nside = healpix.nside_of(support.shape[0])
    return support.once(("window", *edges), lambda: _window(support.weights, nside, edges))


def _window(weights: Array | None, nside: int, edges: list[int]) -> Window:
    lmax, fraction = 5 * nside // 2, 1.0
    if weights is not None:
        if not weights.all():
            near = harmonics.smoothed((weights > 0).astype(float), _TAPER * healpix.resolution(nside))
            weights = weights * near.clip(1e-3, 1) ** 4
        weights = weights / weights.max()
        weights /= math.sqrt(np.mean(weights**2))
        fraction = 1 / np.mean(weights**4)
    # Every multipole leaks into the bands, so those below and above them are solved for too.
    octaves = [2**i for i in range(1, lmax.bit_length())]
    outside = [l for l in octaves if not edges[0] <= l <= edges[-1]]
    limits = [1]  # the mean is subtracted
    for limit in sorted({*outside, *edges, 2 * nside + 1} - {1}):
        if (limit**2 - limits[-1] ** 2) * fraction >= (0 if weights is None else _LEAST_MODES):
            limits.append(limit)
    limits.append(lmax + 1)
    spans = list(itertools.pairwise(limits))
    bands = np.array([spans.index(span) if span in spans else -1 for span in itertools.pairwise(edges)])
    return Window(weights, fraction, limits, bands)


def _coupling(window: Window, spins: int) -> Array:
    """Give ``[kept or mixed, seen, true]`` for two fields, of which `spins` have spin 2.

    Bands have a constant l (l + 1) C_l, and the last goes on to 3 nside. Weighting a field multiplies
    its correlation function by that of the weights, which also mixes E with B. Subtracting a scalar's
    weighted mean then adds the mean's variance, less its covariance with each field.
    """
    weights, limits, lmax = window.weights, window.limits, window.lmax
    assert weights is not None
    nside = healpix.nside_of(len(weights))
    l = np.arange(6 * nside)  # enough nodes to integrate the product exactly
    alm, area = harmonics.analysis(weights, lmax), 4 * np.pi * weights.mean()
    power = harmonics.cross_spectra(alm[None], lmax)[:, 0, 0]
    mask = harmonics.correlation(np.pad(power, (0, len(l) - lmax - 1)))
    columns = []
    for b, (low, high) in enumerate(zip(limits[:-1], [*limits[1:-1], 3 * nside], strict=True)):
        model = ((low <= l) & (l < high)) / (l + 0.5) ** 2
        size = band_means(model, limits)[b]
        if spins:
            model[:2] = 0
            seen = harmonics.polarised_coupling(model, mask, 2 * (spins - 1), lmax)
        else:
            seen = harmonics.spectrum(harmonics.correlation(model) * mask, lmax)[None]
        if spins < 2 and low**2 * window.fraction < _MEAN_MODES:
            with_mean = model[harmonics.degrees(lmax)] * alm / area
            if spins:
                with_mean = np.outer([1, 0], with_mean)  # E alone
            shared = weights * harmonics.synthesis(with_mean, nside, lmax)
            both = np.vstack([alm, harmonics.quadrature(shared, lmax)])
            covariance = harmonics.cross_spectra(both, lmax)[:, 0, 1]
            seen[0] += -covariance if spins else shared.mean() / weights.mean() * power - 2 * covariance
        columns.append([band_means(row, limits) / size for row in seen])
    return np.moveaxis(np.array(columns), 0, -1)
