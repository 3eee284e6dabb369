"""The parts of a loss that compare a field's scattering covariances, or its spectra, with some maps'."""

import itertools
import math

import numpy as np
import torch
from torch import Tensor

from skyscat.arrays import Array
from skyscat.scattering.scatcov import ScatCov
from skyscat.sphere import healpix
from skyscat.sphere.spectra import Window, band_means
from skyscat.synthesis.bases import Basis, Harmonics
from skyscat.synthesis.distance import ISOTROPIC, Compression, Distance, Measured
from skyscat.synthesis.maps import Maps, measured
from skyscat.synthesis.optimiser import Loss, linear

_CORRELATION = 3.0  # its weight in the loss, which holds it to about 0.01
_SPECTRUM_UP_TO = 2.6  # radians per pixel, or l = 2.5 nside: beyond it the grid aliases much of the power
_LOWEST = 15  # multipole of a whole sky that is matched; the coarsest S2 looks after those below
_FAINTEST = 1e-4  # of the strongest octave's variance: what a beam has damped further counts less
_LEAKING = 8.0  # see `_leaking`: under a 20 degree cut, this leaves the spectrum from l = 20 as it is
_EMPHASIS = {64: 1, 256: 4}  # of a masked spectrum at each nside: a fine grid would neglect its leakage
_BANDS_PER_OCTAVE = 4  # in which a mask's coupling is undone
_LARGE_WAVES = (0.75, 1.75)  # in units of `_leaking`: the multipoles over which their removal fades out


def scattering_term(
    target: Measured, basis: Basis, scat: ScatCov, compression: Compression, weight: float = 1.0
) -> Loss:
    """Compare a field's coefficients with a target's, and the correlations of its channels."""
    distance = Distance(target, compression)
    correlations = _correlations(target)

    def loss(field: Tensor) -> Tensor:
        if basis.periodic:  # the means leave out the borders, so match a rolled copy too
            axes = list(range(1, field.ndim))
            field = torch.stack([field, field.roll([side // 3 for side in basis.shape], axes)])
        c = measured(scat, basis, field)
        total = weight * distance(c).log1p()  # or a poor start would drown the other terms
        if compression in ISOTROPIC:  # left free, the orientations would drift apart, and draw the meridians
            total = total + weight * distance.anisotropy(c)
        for found, wanted in zip(_correlations(c), correlations, strict=True):
            known = np.flatnonzero(np.isfinite(wanted))
            errors = found[..., known] - torch.from_numpy(wanted[known])
            total = total + _CORRELATION * errors.square().sum(dim=-1).mean()
        return total

    return loss


def _correlations(c: Measured) -> list[Array]:
    """Give ``[..., j]`` for each pair of channels. The distance alone would neglect the coarse scales."""
    crosses = [part for (a, b), part in c.by_pair().items() if a != b]
    powers = [cross.own_power for cross in crosses if cross.own_power is not None]
    return [(x.S2 / own.prod(axis=-3) ** 0.5).mean(axis=-1) for x, own in zip(crosses, powers, strict=True)]


def spectrum_terms(maps: Maps) -> list[Loss]:
    """Compare a sky's spectra with those of some maps, at each multipole. Other fields get no terms.

    A mask's edge leaks power from the largest waves, and much of it if the sky is bright there. So
    the whole sky is given the maps' spectra without that leakage. Seen through their mask, it is
    given the spectra that they show through it, leakage and all.
    """
    basis = maps.basis.up_to(_SPECTRUM_UP_TO)
    if not isinstance(basis, Harmonics) or basis.lmax <= _LOWEST:
        return []
    if maps.whole:
        return [_spectrum_term(basis, _mean_spectra(basis, maps.values), _LOWEST)]
    lowest = round(2 * _leaking(maps))  # above all that `without_leakage` touches
    edges = _band_edges(lowest, basis.nside)
    windows = _windows(maps, edges, basis.nside)
    sizes = [channel.stop - channel.start for channel in basis.channels]
    tapers = np.array([[window.weights for window in own] for own in windows]).repeat(sizes, axis=1)
    terms = []
    if len(edges) > 1:
        filtered = without_leakage(maps).values
        powers = [
            np.vstack([window.powers(field[rows]) for window, rows in zip(own, basis.channels, strict=True)])
            for own, field in zip(windows, filtered, strict=True)
        ]
        spectra = _rescaled(basis, _mean_spectra(basis, filtered, tapers), np.mean(powers, axis=0), edges)
        terms.append(_spectrum_term(basis, spectra, lowest))
    if (tapers == tapers[0]).all():
        terms.append(_spectrum_term(basis, _mean_spectra(basis, maps.values, tapers), 1, tapers[0]))
    return terms


def _band_edges(lowest: int, nside: int) -> list[int]:
    """Cut the multipoles from `lowest` to 2 nside into bands. If there are none, give one edge."""
    lowest = min(lowest, 2 * nside)
    count = math.ceil(_BANDS_PER_OCTAVE * math.log2(2 * nside / lowest))
    return np.unique(np.geomspace(lowest, 2 * nside + 1, count + 1).round().astype(int)).tolist()


def _windows(maps: Maps, edges: list[int], nside: int) -> list[list[Window]]:
    """Give ``[map][channel]``. Equal masks share a window, whose coupling is costly."""
    masks = maps.weights[:, [channel.start for channel in maps.basis.channels]]
    distinct = {mask.tobytes(): mask for own in masks for mask in own}
    windows = {key: Window(mask, nside, edges) for key, mask in distinct.items()}
    return [[windows[mask.tobytes()] for mask in own] for own in masks]


def _spectrum_term(basis: Harmonics, spectra: Array, lowest: int, taper: Array | None = None) -> Loss:
    """Compare the logarithm of each power, and the correlation of each pair, from the `lowest` multipole."""
    multipoles = np.arange(basis.lmax + 1)
    used = (multipoles >= lowest) & np.isfinite(spectra).all(axis=(1, 2))
    octaves = (multipoles[:, None] + 0.5) ** 2  # turns C_l into the variance in an octave
    strongest = np.nan_to_num(spectra.diagonal(axis1=1, axis2=2) * octaves).max(axis=0)
    floor = torch.from_numpy(_FAINTEST * strongest / octaves[used])
    emphasis = 1 if taper is None else np.interp(basis.nside, [*_EMPHASIS], [*_EMPHASIS.values()])
    weights = torch.from_numpy(emphasis * np.sqrt(basis.counts[used] / basis.size))
    pairs = list(itertools.combinations(range(len(basis.spins)), 2))

    def described(spectra: Tensor) -> Tensor:
        power = (spectra.diagonal(dim1=1, dim2=2) + floor).T
        correlations = [spectra[:, a, b] / (power[a] * power[b]).sqrt() for a, b in pairs]
        return torch.stack([*power.log(), *correlations])

    def loss(field: Tensor) -> Tensor:
        found = described(_spectra(basis, field, taper)[used])
        return ((found - wanted) ** 2 @ weights).sum()

    wanted = described(torch.from_numpy(spectra[used]))
    return loss


def _spectra(basis: Harmonics, field: Tensor, taper: Array | None) -> Tensor:
    """Give ``[l, component, component]``, of a whole field or under the weights of its `Window`."""
    if taper is not None:
        weights = torch.from_numpy(taper).float()
        means = (field * weights).sum(dim=1, keepdim=True) / weights.sum(dim=1, keepdim=True)
        is_scalar = torch.tensor(basis.spins)[:, None] == 0
        field = (field - means * is_scalar) * weights

    def spread(slopes: Array) -> Array:
        return (slopes / basis.counts).astype(np.float32).take(basis.bands, axis=-1)

    waves = linear(field, basis.analysed, basis.synthesised)
    return linear(waves[:, None] * waves, basis.band_means, spread).movedim(-1, 0)


def _mean_spectra(basis: Harmonics, fields: Array, tapers: Array | None = None) -> Array:
    """Average the `_spectra` of fields ``[map, component, pixel]``, each under its own taper."""
    each = [
        _spectra(basis, torch.from_numpy(field), None if tapers is None else tapers[index]).numpy()
        for index, field in enumerate(fields)
    ]
    return np.asarray(np.mean(each, axis=0))


def _leaking(maps: Maps) -> float:
    """Give the multipole below which lies most of what the maps' mask leaks."""
    return _LEAKING / math.sqrt(maps.seen.mean())


def without_leakage(maps: Maps) -> Maps:
    """Fill the holes of skies, and remove their largest waves by a filter that rings little."""
    multipole = _leaking(maps)
    basis = maps.basis.up_to(2 * multipole * healpix.resolution(healpix.nside_of(maps.basis.size)))
    removed = np.interp(basis.bands / multipole, _LARGE_WAVES, (1, 0))
    filled = map(basis.filled, maps.values - maps.means, maps.seen)
    fields = [field - basis.synthesised(basis.fitted(field) * removed) for field in filled]
    return maps.with_values(np.array(fields))


def _rescaled(basis: Harmonics, spectra: Array, powers: Array, edges: list[int]) -> Array:
    """Scale spectra ``[l, component, component]`` to have the C_l ``[component, band]`` in some bands.

    They are NaN outside those, and in a band without power.
    """
    wanted = np.where(powers > 0, powers, np.nan) / healpix.resolution(basis.nside) ** 2
    ratios = wanted / band_means(spectra.diagonal(axis1=1, axis2=2).T, edges)
    gains = np.full(spectra.shape[:2], np.nan)
    gains[edges[0] : edges[-1]] = np.sqrt(ratios.T).repeat(np.diff(edges), axis=0)
    return np.asarray(spectra * gains[:, None] * gains[:, :, None])
