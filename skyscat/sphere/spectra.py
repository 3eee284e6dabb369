"""The spectra of masked skies: how a mask couples bands of l, and how that is undone (the MASTER method)."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from skyscat.arrays import Array, like, linear, namespace
from skyscat.sphere import harmonics, healpix
from skyscat.sphere.smoothing import smoothed

_LEAST_MODES = 1  # that a band must have on the sky that is left
_MEAN_MODES = 64  # the lowest modes of the sky that is left, which subtracting its mean affects
_TAPER_FWHM = 3  # pixels, of the beam that softens a mask's edges
_TAPER_POWER = 4  # of that beam's share on observed pixels, which leaves 1/16 of the weight at an edge
_LEAST_SHARE = 1e-3  # keeps that share positive, where the beam rings


def band_means(spectrum: Array, edges: Sequence[int]) -> Array:
    """Average C_l ``[..., l]`` over the modes of each band."""
    modes = 2 * np.arange(edges[0], edges[-1]) + 1
    sums = linear(
        spectrum[..., edges[0] : edges[-1]] * like(modes, spectrum),
        lambda terms: np.add.reduceat(terms, np.subtract(edges[:-1], edges[0]), axis=-1),
        lambda slopes: slopes.repeat(np.diff(edges), axis=-1),
    )
    return sums / like(np.diff(np.square(edges)), sums)


def tapered(weights: Array) -> Array:
    """Soften the edges of a mask, and scale it to unit mean square."""
    if not weights.all():
        fwhm = _TAPER_FWHM * healpix.resolution(healpix.nside_of(len(weights)))
        share = smoothed((weights > 0).astype(float), fwhm)
        weights = weights * share.clip(_LEAST_SHARE, 1) ** _TAPER_POWER
    weights = weights / weights.max()
    return weights / math.sqrt(np.mean(weights**2))


class Window:
    """A mask, and how it couples the bands of a spectrum. Its methods take arrays or tensors.

    Parameters
    ----------
    weights
        ``[pixel]``, NESTED, as `tapered` gives them; or None for the whole sky.
    nside
        The resolution.
    edges
        Band b holds ``edges[b] <= l < edges[b + 1]``, up to ``l = 2 nside``.

    Attributes
    ----------
    fraction
        The effective share of the sky.
    lmax
        The highest multipole that is fitted.
    limits
        The edges of the bands that are solved for. They cover all multipoles, since all of them leak.
    bands
        The place among those of each band that was asked for, or -1 if it has too little sky.

    """

    def __init__(self, weights: Array | None, nside: int, edges: Sequence[int]) -> None:
        self.weights = weights
        self.fraction = 1.0 if weights is None else float(1 / np.mean(np.square(weights**2)))
        self._total = 0.0 if weights is None else weights.sum()
        self.nside = nside
        # A sky no larger than a base pixel needs no fit: sums move its bands by under 1% of their scatter.
        is_small = weights is not None and 12 * np.count_nonzero(weights) <= len(weights)
        self.lmax = 5 * nside // 2  # beyond it the pixels hardly tell the harmonics apart
        analysis = harmonics.quadrature if is_small else harmonics.analysis
        self._analysis = functools.partial(analysis, lmax=self.lmax)
        self._transposed = functools.partial(
            harmonics.transposed, nside=nside, lmax=self.lmax, of_fit=not is_small
        )

        octaves = [2**i for i in range(1, self.lmax.bit_length())]
        outside = [l for l in octaves if not edges[0] <= l <= edges[-1]]
        self.limits = [1]  # the mean is subtracted
        for limit in sorted({*outside, *edges, 2 * nside + 1} - {1}):
            if (limit**2 - self.limits[-1] ** 2) * self.fraction >= _LEAST_MODES:
                self.limits.append(limit)
        self.limits.append(self.lmax + 1)
        places = {span: place for place, span in enumerate(itertools.pairwise(self.limits))}
        self.bands = np.array([places.get(span, -1) for span in itertools.pairwise(edges)])
        self._couplings: dict[int, Array] = {}

    def coefficients(self, values: Array) -> Array:
        """Give ``[1, n]`` for a scalar ``[1, pixel]``, or E and B for Q and U, under the weights."""
        xp = namespace(values)
        if self.weights is not None:
            weights = like(self.weights, values)
            mean = xp.einsum("p,p", values[0], weights) / self._total if len(values) == 1 else 0
            values = (values - mean) * weights
        return xp.atleast_2d(linear(values.squeeze(), self._analysis, self._transposed))

    def decoupled(self, seen: Array) -> Array:
        """Give ``[a, b, band]`` for the spectra ``[a, b, l]`` between the `coefficients` of two fields."""
        bands = band_means(seen, self.limits)
        if self.weights is not None:
            bands = self._solved(bands)
        return namespace(bands).where(like(self.bands >= 0, bands), bands[..., self.bands], np.nan)

    def _solved(self, bands: Array) -> Array:
        polarised = bands.shape[:2].count(2)
        if polarised not in self._couplings:
            self._couplings[polarised] = self._coupling(polarised)
        if polarised < 2:
            return _undone(self._couplings[polarised][0], bands)
        # EE + BB and EB - BE are coupled among themselves, and so are EE - BB and EB + BE.
        kept, mixed = self._couplings[polarised]
        turned = namespace(bands).flip(bands, (0, 1)) * like(np.array([[1, -1], [-1, 1]]), bands)[..., None]
        return (_undone(kept + mixed, bands + turned) + _undone(kept - mixed, bands - turned)) / 2

    def _coupling(self, polarised: int) -> Array:
        """Give ``[kept or mixed, seen, true]`` for two fields, of which so many are `polarised`.

        Bands have a constant l (l + 1) C_l, and the last goes on to 3 nside. Weighting a field multiplies
        its correlation function by that of the weights, which also mixes E with B. Subtracting a scalar's
        weighted mean then adds the mean's variance, less its covariance with each field.
        """
        weights, limits, nside, lmax = self.weights, self.limits, self.nside, self.lmax
        assert weights is not None
        l = np.arange(6 * nside)  # enough nodes to integrate the product exactly
        alm, area = self._analysis(weights), 4 * np.pi * weights.mean()
        power = harmonics.cross_spectra(alm[None], lmax)[:, 0, 0]
        mask = harmonics.correlation(np.pad(power, (0, len(l) - lmax - 1)))
        columns, multipoles = [], harmonics.degrees(lmax)
        for band, (low, high) in enumerate(itertools.pairwise([*limits[:-1], 3 * nside])):
            model = ((low <= l) & (l < high)) / (l + 0.5) ** 2
            size = band_means(model, limits)[band]
            if polarised:
                model[:2] = 0
                seen = harmonics.polarised_coupling(model, mask, 2 * (polarised - 1), lmax)
            else:
                seen = harmonics.spectrum(harmonics.correlation(model) * mask, lmax)[None]
            if polarised < 2 and low**2 * self.fraction < _MEAN_MODES:
                top = min(high, lmax)
                kept = multipoles <= top
                with_mean = model[multipoles[kept]] * alm[kept] / area
                if polarised:
                    with_mean = np.outer([1, 0], with_mean)  # E alone
                shared = weights * harmonics.synthesis(with_mean, nside, top)
                both = np.vstack([alm, harmonics.quadrature(shared, lmax)])
                covariance = harmonics.cross_spectra(both, lmax)[:, 0, 1]
                variance = shared.mean() / weights.mean() * power
                seen[0] += -covariance if polarised else variance - 2 * covariance
            columns.append(band_means(seen, limits) / size)
        return np.stack(columns, axis=-1)


def _undone(coupling: Array, bands: Array) -> Array:
    """Undo a coupling. A band that it never fills, such as the dipole of E, stays empty."""
    xp, filled = namespace(bands), np.flatnonzero(coupling.any(axis=0))
    matrix, solution = like(coupling[filled][:, filled], bands), xp.zeros_like(bands)
    solution[..., filled] = xp.linalg.solve(matrix, bands[..., filled][..., None])[..., 0]
    return solution
