"""The spectra of Gaussian skies: drawing from them, and fitting them to the observed part of a map.

Arrays are ``[channel, pixel]`` and NESTED. A field of spin 2 takes two channels in a row, which are
Q and U in a map, and E and B in a spectrum.

`sphere.spectra.Window` cannot serve: its estimates can be negative, and end at l = 2 nside.
So this fit inverts no mask. It measures the map's power in narrow bands, measures draws in the very same
way, and corrects the spectra until the two agree. So the mask, the grid's aliasing and the mixing
of E with B act alike on both sides.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy
from numpy.random import Generator

from skyscat.arrays import Array, Arrays
from skyscat.sphere import harmonics, healpix
from skyscat.sphere.smoothing import blurred
from skyscat.work.threads import blockwise, by_blocks

Seed = int | Sequence[int] | np.random.SeedSequence | np.random.Generator | None

_TAPER = 2.5  # the deviation, in pixels, of the Gaussian that softens a mask's edges
_RINGS = 6  # of missing pixels that are filled: beyond them the tapered weight is under 1e-8
_SWEEPS = 4  # of smoothing that filling
_BAND_SHARE = 0.3  # a band's width over its l, which a power law's curvature allows
_WIDEST_BAND = 1 / 16  # in units of nside: narrow enough to follow a beam, or a sharp cut in l
_NARROWEST_BAND = 4  # over the root of the sky fraction: twice the coupling, or the fit turns jagged
_COARSEST_OBSERVED = 150  # pixels, on the coarsest grid whose bands are measured
_STEEPEST = 4.0  # the fall of C_l with l, where it is extrapolated
_CORNER_RESPONSE = 2.8  # of the Laplacian in power, averaged over what the checkerboard sees
_FAINTEST = 1e-3  # of the noise: the least signal in a band, since no gain could raise it from zero
_ROUNDING = 1e-12  # of a covariance's largest eigenvalue: smaller ones count as zero


def matrix_power(covariances: Array, exponent: float) -> Array:
    """Raise symmetric matrices to a power, leaving out their zero and negative eigenvalues."""
    values, vectors = np.linalg.eigh(covariances)
    kept = values > _ROUNDING * abs(values).max(axis=-1, keepdims=True)
    powers = np.where(kept, np.where(kept, values, 1) ** exponent, 0)
    return np.asarray((vectors * powers[..., None, :]) @ vectors.mT)


def gains_between(found: Array, wanted: Array) -> Array:
    """Give the matrices A for which ``A found A.T`` is `wanted`."""
    return np.asarray(matrix_power(wanted, 0.5) @ matrix_power(found, -0.5))


def _interpolated(x: Array, nodes: Array, matrices: Array) -> Array:
    """Give ``[x, channel, channel]``: linear between the nodes, and constant beyond them."""
    shares = np.array([np.interp(x, nodes, row) for row in np.eye(len(nodes))])
    return np.tensordot(shares, matrices, (0, 0))


def _log_multipoles(count: int) -> Array:
    """Give the logarithm of the wavenumber, l + 1/2, of the first multipoles."""
    return np.log(np.arange(count) + 0.5)


@dataclass(frozen=True)
class Spectra:
    """The auto and cross spectra of isotropic Gaussian skies on a grid.

    Attributes
    ----------
    power
        ``[l, channel, channel]``: C_l for l < 3 nside, with the noise in it.
    noise
        ``[channel, channel]``: the C_l of the part that is white from pixel to pixel. It stands for
        all that the grid holds beyond its band limit.
    spins
        0 or 2, for each channel.

    """

    power: Array
    noise: Array
    spins: tuple[int, ...]

    @property
    def nside(self) -> int:
        """The resolution of the draws."""
        return len(self.power) // 3

    def scaled(self, multipoles: Array, gains: Array) -> "Spectra":
        """Mix the channels by matrices that are given at some multipoles, and interpolated in log l."""
        smooth = _interpolated(_log_multipoles(len(self.power)), np.log(multipoles + 0.5), gains)
        return dataclasses.replace(self, power=smooth @ self.power @ smooth.mT)

    def with_noise(self, noise: Array) -> "Spectra":
        """Set the noise, as far as it fits under the finest power and favours no direction on the sky."""
        noise = noise - matrix_power(noise - self.power[-1], 1)
        isotropic = np.zeros_like(noise)
        for a in harmonics.fields_of(self.spins):
            for b in harmonics.fields_of(self.spins):
                if self.spins[a.start] == self.spins[b.start]:
                    isotropic[a, b] = noise[a, b].diagonal().mean() * np.eye(a.stop - a.start)
        return dataclasses.replace(self, noise=matrix_power(isotropic, 1))

    def draw(
        self, random: Generator, rings: Arrays | None = None, fixed: bool = False, unit: Array | None = None
    ) -> Array:
        """Draw ``[channel, pixel]`` of mean zero, in single precision. Only any `rings` hold a sky.

        If the amplitudes of the harmonics are `fixed`, only their phases are random. `unit` may give the
        standard normals ``[channel, 2 n]`` behind the n harmonics, and is overwritten.
        """
        channels, nside, lmax = len(self.spins), self.nside, len(self.power) - 1
        l = harmonics.degrees(lmax)
        unit = (_normals(random, channels, 2 * len(l)) if unit is None else unit).view(np.complex64)
        unit[:, : lmax + 1] = unit[:, : lmax + 1].real * math.sqrt(2)  # m = 0 is real
        unit *= 1 / abs(unit).clip(_ROUNDING) if fixed else math.sqrt(0.5)

        # Where the power of large scales lies below the noise, the noise's own is taken out.
        largest = nside // 2
        is_below = np.linalg.eigvalsh(self.power[2 : largest + 1] - self.noise).min(initial=0) < 0
        keeps_noise = np.arange(lmax + 1) > (largest if is_below else -1)
        signal = self.power - self.noise * keeps_noise[:, None, None]
        roots = matrix_power(signal, 0.5).astype(np.float32)
        alm = functools.reduce(np.add, (roots[..., c].T.take(l, axis=1) * unit[c] for c in range(channels)))
        if not self.noise.any():
            return harmonics.synthesis_of_each(alm, self.spins, nside, lmax, rings)
        deviations = (matrix_power(self.noise, 0.5) / healpix.resolution(nside)).astype(np.float32)
        noise = np.einsum("ab,bp->ap", deviations, _normals(random, channels, healpix.count(nside)))
        if is_below:
            alm[:, l <= largest] -= harmonics.quadrature_of_each(noise, self.spins, largest)
        noise += harmonics.synthesis_of_each(alm, self.spins, nside, lmax, rings)
        return np.asarray(noise)


def _normals(random: Generator, rows: int, length: int) -> Array:
    """Draw an even `length` of standard normals by Box and Muller's method.

    That is over twice NumPy's speed, which saves 7% of a null test at nside 128.
    """
    bits = random.integers(2**64, size=(rows, length // 2), dtype=np.uint64).view(np.uint32)

    def transform(block: Array) -> None:
        radius = np.sqrt(-2 * np.log((block[:, ::2].astype(np.float32) + 0.5) * 2**-32))  # up to 6.8
        angle = block[:, 1::2].astype(np.float32) * (2 * math.pi * 2**-32)
        normals = block.view(np.float32)
        normals[:, ::2], normals[:, 1::2] = radius * np.cos(angle), radius * np.sin(angle)

    by_blocks(transform, bits)
    return bits.view(np.float32)


def _summed_down(values: Array) -> Array:
    """Add up the four children of each coarser pixel."""
    return np.asarray(values.reshape(*values.shape[:-1], -1, 4) @ np.ones(4, values.dtype))


class _Taper:
    """Prepares one channel for a harmonic transform, such that its mask's edges leak little power.

    The nearest missing pixels are filled smoothly, and the weights are tapered across the edges.
    """

    def __init__(self, weights: Array) -> None:
        nside = healpix.nside_of(len(weights))
        known = np.append(weights > 0, False)  # the last stands for a neighbour that does not exist
        self.fillings: list[tuple[Array, Array, Array]] = []
        pixels = np.flatnonzero(known).astype(np.int32)
        # The four neighbours that share a side with a pixel always exist.
        sides = blockwise(lambda some: healpix.neighbours(nside, some).T[::2].astype(np.int32), pixels)
        taper = np.sqrt(weights / weights.max())
        if taper.min() < 1:
            soft_edges = blurred(known[:-1], _TAPER).clip(0)
            soft_weights = soft_edges if (taper == known[:-1]).all() else blurred(taper, _TAPER).clip(0)
            taper = soft_weights * soft_edges * soft_edges**2
            inner = blockwise(lambda some: known.take(some).all(axis=0), sides)
            filled = self._plan_filling(nside, known, pixels[~inner])
            beside = healpix.neighbours(nside, filled).T[::2].astype(np.int32)
            inner = np.asarray(known[beside].all(axis=0))
            pixels, sides = np.r_[pixels, filled[inner].astype(np.int32)], np.c_[sides, beside[:, inner]]
        self.pixels, self.sides, taper = pixels, sides, taper.take(pixels)
        self.weights = taper / math.sqrt(np.sum(taper**2) / len(weights))
        self.sky_fraction = len(weights) / float(np.sum(np.square(self.weights**2)))

    def _plan_filling(self, nside: int, known: Array, front: Array) -> Array:
        """List each ring of missing pixels beyond a `front` with its neighbours, and mark it as `known`."""
        for _ in range(_RINGS):
            around = healpix.neighbours(nside, front).ravel()
            front = np.unique(around[(around >= 0) & ~known[around]])
            neighbours = healpix.neighbours(nside, front)
            self.fillings.append((front, neighbours, known[neighbours].sum(axis=1, dtype=np.float32)))
            known[front] = True
        pixels, neighbours, _ = map(np.concatenate, zip(*self.fillings, strict=True))
        self.fillings += [(pixels, neighbours, known[neighbours].sum(axis=1, dtype=np.float32))] * _SWEEPS
        return np.asarray(pixels)

    def __call__(self, values: Array, *, laplacian: bool) -> Array:
        """Fill and taper values that are zero where missing, less their local or their overall mean."""
        filled, tapered = np.append(values, np.float32(0)), np.zeros_like(values)
        for pixels, neighbours, counts in self.fillings:
            filled[pixels] = filled[neighbours] @ np.ones(8, np.float32) / counts
        mean = None if laplacian else np.average(filled[self.pixels], weights=self.weights)

        def taper(pixels: Array, sides: Array, weights: Array) -> None:
            level = sum(map(filled.take, sides)) / 4 if mean is None else mean
            tapered.put(pixels, (filled.take(pixels) - level) * weights)

        by_blocks(taper, self.pixels, self.sides, self.weights)
        return tapered


def _checkerboard() -> Array:
    """Give a filter of unit norm for 16 NESTED pixels, which sees little below the band limit."""
    third_difference = np.array([1, -3, 3, -1], np.float32) / math.sqrt(20)
    pixel = np.arange(16)
    column = (pixel & 1) | (pixel >> 1 & 2)
    row = (pixel >> 1 & 1) | (pixel >> 2 & 2)
    return np.asarray(third_difference[row] * third_difference[column])


class _Octave:
    """Measures the bands of about an octave of l, on the coarsest grid that holds them.

    So the taper is about as wide as the waves that it serves. Taking a Laplacian first keeps larger
    scales from leaking in, however steep the spectrum.
    """

    def __init__(self, weights: Array, spins: tuple[int, ...], multipoles: range, widest: float) -> None:
        self.weights, self.spins = weights, spins
        self.nside, self.lmax = healpix.nside_of(weights.shape[1]), multipoles[-1]
        self.lowest = multipoles[0]
        first = _Taper(weights[0])
        self.tapers = [first if np.array_equal(row, weights[0]) else _Taper(row) for row in weights]
        coupling = _NARROWEST_BAND / math.sqrt(min(taper.sky_fraction for taper in self.tapers))
        width = max(coupling, min(_BAND_SHARE * self.lowest, widest))
        bands = np.array_split(multipoles, max(1, round(len(multipoles) / width)))
        l = np.arange(self.lmax + 1)
        modes = np.array([np.isin(l, band) * (2 * l + 1) for band in bands])
        self.multipoles = modes @ l / modes.sum(axis=1)
        laplacian = 1 - scipy.special.j0(l * healpix.resolution(self.nside))
        self.shares = modes / (modes @ laplacian**2)[:, None]

    def tapered(self, sums: Array, *, laplacian: bool = True) -> Array:
        """Apply each channel's taper to its values, which are given times their weights."""
        values = np.divide(sums, self.weights, out=np.zeros_like(sums), where=self.weights > 0)
        pairs = zip(self.tapers, values, strict=True)
        return np.stack([taper(row, laplacian=laplacian) for taper, row in pairs])

    def bands(self, tapered: Array) -> Array:
        """Give ``[band, channel, channel]``: roughly the C_l."""
        return np.tensordot(self.shares, self._spectra(tapered, self.lmax), 1)

    def below(self, sums: Array) -> Array:
        """Give ``[channel, channel]``: the variance of all larger scales than the bands'."""
        spectra = self._spectra(self.tapered(sums, laplacian=False), self.lowest)
        return np.tensordot(2 * np.arange(self.lowest + 1) + 1, spectra, 1) / (4 * np.pi)

    def beyond(self, tapered: Array) -> Array:
        """Give ``[channel, channel]``: roughly the C_l of white noise, from beyond the band limit."""
        finest = (tapered.reshape(len(tapered), -1, 16) @ _checkerboard()).astype(float)
        return finest @ finest.T / finest.shape[1] * healpix.resolution(self.nside) ** 2 / _CORNER_RESPONSE

    def _spectra(self, tapered: Array, lmax: int) -> Array:
        return harmonics.cross_spectra(harmonics.quadrature_of_each(tapered, self.spins, lmax), lmax)


class _Bands:
    """Measures the power of masked maps in narrow bands of l, below them, and beyond the band limit."""

    def __init__(self, weights: Array, spins: tuple[int, ...]) -> None:
        self.nside, self.spins = healpix.nside_of(weights.shape[1]), spins
        self.octaves: list[_Octave] = []
        stop, last = 3 * self.nside, False
        while not last:
            coarser = _summed_down(weights)
            last = np.count_nonzero(coarser, axis=1).min() < _COARSEST_OBSERVED
            start = healpix.nside_of(weights.shape[1]) // (2 if last else 1)
            self.octaves.append(_Octave(weights, spins, range(start, stop), _WIDEST_BAND * self.nside))
            weights, stop = coarser, start
        self.multipoles = np.concatenate([[stop / 2], *(octave.multipoles for octave in self.octaves[::-1])])

    def __call__(self, values: Array) -> Array:
        """Give ``[band + 1, channel, channel]``: the bands from the lowest, and then the white noise."""
        sums = values * self.octaves[0].weights
        tapered = self.octaves[0].tapered(sums)
        found = [self.octaves[0].bands(tapered), self.octaves[0].beyond(tapered)[None]]
        for octave in self.octaves[1:]:
            sums = _summed_down(sums)
            found.insert(0, octave.bands(octave.tapered(sums)))
        return np.concatenate([self.octaves[-1].below(sums)[None], *found])


def _first_guess(bands: _Bands, measured: Array) -> Spectra:
    """Join the measured bands by power laws, and their correlations by straight lines.

    The largest scales are hardly resolved, so they go on with the slope of the next two octaves.
    """
    log_l, nodes = _log_multipoles(3 * bands.nside), np.log(bands.multipoles + 0.5)
    deviations = np.sqrt(measured[:-1].diagonal(axis1=1, axis2=2)).clip(_ROUNDING)
    correlations = measured[:-1] / (deviations[:, :, None] * deviations[:, None])
    logs = _interpolated(log_l, nodes[1:], np.log(deviations[1:]))
    near = (nodes > nodes[0]) & (nodes <= nodes[1] + math.log(4))
    if near.sum() > 1:
        slopes = np.polyfit(nodes[near], np.log(deviations[near]), 1)[0].clip(-_STEEPEST / 2, 0)
        logs += np.outer((log_l - nodes[1]).clip(None, 0), slopes)
    smooth = np.exp(logs)
    smooth[0] = 0
    smooth[1] *= np.equal(bands.spins, 0)
    power = _interpolated(log_l, nodes, correlations) * smooth[:, :, None] * smooth[:, None]
    return Spectra(power, np.zeros(power.shape[1:]), bands.spins)


def fit_spectra(
    values: Array,
    weights: Array,
    spins: tuple[int, ...],
    rounds: Sequence[int],
    draw: Callable[[Spectra], Array],
    noise: Iterable[Array] = (),
) -> Spectra:
    """Fit the spectra of the observed part of some maps.

    Parameters
    ----------
    values
        ``[channel, pixel]``, of mean zero and a deviation near one. No value of zero weight is read.
    weights
        ``[channel, pixel]``.
    spins
        0 or 2, for each channel.
    rounds
        The number of draws in each round of corrections. The last sets the fit's precision.
    draw
        Makes one of those, wherever there is weight.
    noise
        Draws of any noise that the spectra are to leave out.

    Returns
    -------
    Spectra
        Those of full skies, whose bands under the same weights are the maps' own.

    """
    bands = _Bands(weights.astype(np.float32), spins)
    observed = bands(np.where(weights > 0, values, 0).astype(np.float32))
    if of_each := list(map(bands, noise)):
        of_noise = np.mean(of_each, axis=0)
        observed = matrix_power(observed - of_noise, 1) + _FAINTEST * of_noise
    spectra = _first_guess(bands, observed)
    for count in rounds:
        drawn = np.mean([bands(draw(spectra)) for _ in range(count)], axis=0)
        gains = gains_between(drawn[:-1], observed[:-1])
        # The checkerboard also sees the last bands, whose correction is counted first.
        expected = spectra.noise + gains[-1] @ (drawn[-1] - spectra.noise) @ gains[-1].T
        spectra = spectra.scaled(bands.multipoles, gains).with_noise(spectra.noise + observed[-1] - expected)
    return spectra
