"""The parts of a loss that compare a field's scattering covariances, or its spectra, with some maps'."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skyscat import healpix
from skyscat.arrays import Array
from skyscat.covariance.channels import ChannelCoefficients
from skyscat.covariance.scatcov import ScatCov
from skyscat.simulate.gaussian import GaussianSkies
from skyscat.synthesis.distance import Compression, Distance, Measured
from skyscat.synthesis.maps import Maps, as_channels, measured
from skyscat.synthesis.optimiser import Loss, linear
from skyscat.synthesis.spaces import Space, Sphere

_SPECTRUM_UP_TO = 2.6  # radians per pixel, or l = 2.5 nside: beyond it the grid aliases much of the power
_CORRELATION = 3.0  # its weight in the loss, which holds it to about 0.01
_LEAST_WAVES = 30  # in a band of the spectrum; the coarsest S2 looks after the others
_FAINTEST = 1e-4  # of the strongest octave's variance: what a beam has damped further counts less


def scattering_term(
    target: Measured, space: Space, scat: ScatCov, compression: Compression, weight: float = 1.0
) -> Loss:
    """Compare a field's coefficients with a target's, and the correlations of its channels."""
    distance = Distance(target, compression)
    correlations = _correlations(target)

    def loss(field: Tensor) -> Tensor:
        if not isinstance(space, Sphere):  # the means leave out the borders, so match a rolled copy too
            axes = list(range(1, field.ndim))
            field = torch.stack([field, field.roll([side // 3 for side in space.shape], axes)])
        c = measured(scat, space, field)
        total = weight * distance(c).log1p()  # or a poor start would drown the other terms
        if compression in ("iso", 0):  # left free, the orientations would drift apart, and draw the meridians
            total = total + weight * distance.anisotropy(c)
        for found, wanted in zip(_correlations(c), correlations, strict=True):
            known = np.flatnonzero(np.isfinite(wanted))
            total = (
                total
                + _CORRELATION
                * (found[..., known] - torch.from_numpy(wanted[known])).square().sum(dim=-1).mean()
            )
        return total

    return loss


def _correlations(c: Measured) -> list[Any]:
    """Give ``[..., j]`` for each pair of channels. The distance alone would neglect the coarse scales."""
    if not isinstance(c, ChannelCoefficients):
        return []
    crosses = [c[a, b] for a, b in c.channel_pairs if a != b]
    powers = [cross.own_power for cross in crosses if cross.own_power is not None]
    return [(x.S2 / own.prod(axis=-3) ** 0.5).mean(axis=-1) for x, own in zip(crosses, powers, strict=True)]


def spectrum_term(maps: Maps) -> Loss:
    """Compare a sky's spectra with those of some maps, at each multipole."""
    space = maps.space.up_to(_SPECTRUM_UP_TO)
    assert isinstance(space, Sphere)
    spectra = torch.from_numpy(_spectra(maps, space))
    octaves = torch.from_numpy(space.counts.astype(float) ** 2)  # turns C_l into the variance in an octave
    floor = (
        _FAINTEST * (spectra.diagonal(dim1=1, dim2=2).T * octaves)[:, 1:].amax(dim=1, keepdim=True) / octaves
    )
    counted = (space.counts >= _LEAST_WAVES) & (space.band_wavenumbers > 0)
    weights = torch.from_numpy(counted * np.sqrt(space.counts / space.size))
    components = range(len(space.spins))

    def band_means(products: Array) -> Array:
        return np.bincount(space.bands, products) / space.counts

    def spread(slopes: Array) -> Array:
        return (slopes / space.counts).astype(np.float32)[space.bands]

    def described(product: Callable[[int, int], Tensor]) -> Tensor:
        """Give the logarithm of each power, and the correlation of each pair."""
        power = [product(a, a) + floor[a] for a in components]
        pairs = itertools.combinations(components, 2)
        correlations = [product(a, b) / (power[a] * power[b]).sqrt() for a, b in pairs]
        return torch.stack([*map(torch.log, power), *correlations])

    wanted = described(lambda a, b: spectra[:, a, b])

    def loss(field: Tensor) -> Tensor:
        waves = linear(field, space.analysed, space.synthesised).unbind()
        found = described(lambda a, b: linear(waves[a] * waves[b], band_means, spread))
        return ((found - wanted) ** 2 @ weights).sum()

    return loss


def _spectra(maps: Maps, space: Sphere) -> Array:
    """Give the mean spectra of skies, or of the full skies that their observed parts stand for."""
    if maps.whole:
        return np.asarray(np.mean([space.spectra(field) for field in maps.values], axis=0))
    pairs = zip(maps.values, maps.weights, strict=True)
    fits = [GaussianSkies(as_channels(space, values, weights), seed=0) for values, weights in pairs]
    spectra = np.mean([fit.spectra.power * np.outer(fit.deviations, fit.deviations) for fit in fits], axis=0)
    return np.asarray(spectra[: space.lmax + 1] / healpix.resolution(space.nside) ** 2)
