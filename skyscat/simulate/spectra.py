"""The spectra of Gaussian skies, and drawing from them.

Arrays are ``[channel, pixel]`` and NESTED. A field of spin 2 takes two channels in a row, which are
Q and U in a map, and E and B in a spectrum.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from skyscat.arrays import Array
from skyscat.sphere import harmonics, healpix

Seed = int | Sequence[int] | np.random.SeedSequence | np.random.Generator | None

ROUNDING = 1e-12  # of a covariance's largest eigenvalue: smaller ones count as zero


def matrix_power(covariances: Array, exponent: float) -> Array:
    """Raise symmetric matrices to a power, leaving out their zero and negative eigenvalues."""
    values, vectors = np.linalg.eigh(covariances)
    kept = values > ROUNDING * abs(values).max(axis=-1, keepdims=True)
    powers = np.where(kept, np.where(kept, values, 1) ** exponent, 0)
    return np.asarray((vectors * powers[..., None, :]) @ vectors.mT)


def gains_between(found: Array, wanted: Array) -> Array:
    """Give the matrices A for which ``A found A.T`` is `wanted`."""
    return np.asarray(matrix_power(wanted, 0.5) @ matrix_power(found, -0.5))


def interpolated(x: Array, nodes: Array, matrices: Array) -> Array:
    """Give ``[x, channel, channel]``: linear between the nodes, and constant beyond them."""
    shares = np.array([np.interp(x, nodes, row) for row in np.eye(len(nodes))])
    return np.tensordot(shares, matrices, (0, 0))


def log_multipoles(count: int) -> Array:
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
        smooth = interpolated(log_multipoles(len(self.power)), np.log(multipoles + 0.5), gains)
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

    def draw(self, random: np.random.Generator, *, fixed_amplitudes: bool = False) -> Array:
        """Draw ``[channel, pixel]`` of mean zero, in single precision.

        With `fixed_amplitudes`, only the phases of the harmonics are random.
        """
        channels, nside, lmax = len(self.spins), self.nside, len(self.power) - 1
        l = harmonics.degrees(lmax)
        unit = random.standard_normal((channels, 2 * len(l)), np.float32).view(np.complex64)
        unit[:, : lmax + 1] = unit[:, : lmax + 1].real * math.sqrt(2)  # m = 0 is real
        unit *= 1 / abs(unit) if fixed_amplitudes else math.sqrt(0.5)

        # The noise's own large scales are taken out, so that the power there may lie below it.
        largest = nside // 2
        signal = self.power - self.noise * (np.arange(lmax + 1) > largest)[:, None, None]
        roots = matrix_power(signal, 0.5).astype(np.float32)
        alm = np.zeros_like(unit)
        for column in range(channels):
            alm += roots[..., column].T.take(l, axis=1) * unit[column]
        if not self.noise.any():
            return harmonics.synthesis_of_each(alm, self.spins, nside, lmax)
        deviations = (matrix_power(self.noise, 0.5) / healpix.resolution(nside)).astype(np.float32)
        white = random.standard_normal((channels, healpix.count(nside)), np.float32)
        noise = np.einsum("ab,bp->ap", deviations, white)
        alm[:, l <= largest] -= harmonics.quadrature_of_each(noise, self.spins, largest)
        noise += harmonics.synthesis_of_each(alm, self.spins, nside, lmax)
        return np.asarray(noise)
