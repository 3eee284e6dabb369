"""The grid of a small part of the sky, whose waves are those of a plane."""
# ruff: noqa: D102  (the methods are those of `Basis`)

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from ducc0 import nufft

from skyscat.arrays import Array
from skyscat.scattering.geometry.footprint import WHOLE_NSIDE, PixelList
from skyscat.sphere import healpix
from skyscat.synthesis.bases import Sky
from skyscat.work import memory

_WIDEST = math.radians(50)  # from the centre, where the projection stretches lengths by a tenth
_ROOM = 1.25  # the plane's period over the patch's width, so that opposite edges do not meet
_FINEST = 3.0  # radians per pixel, as for the harmonics up to 3 nside
_ACCURACY = 1e-5  # of the Fourier transforms, about the best in single precision
_BYTES_PER_WAVE = 200  # the optimiser's history


def is_patch(nside: int, pixels: Array) -> bool:
    """Tell whether some pixels lie close enough for one plane, on a sphere that would cost much more."""
    directions = healpix.vectors(nside, pixels[:: len(pixels) // healpix.BLOCK + 1])
    total = directions.sum(axis=0)
    reach = (directions @ total).min(initial=np.inf)
    return bool(nside > WHOLE_NSIDE and reach > math.cos(_WIDEST) * np.linalg.norm(total) > 0)


@functools.lru_cache(maxsize=8)
class _Plane:
    """A periodic rectangle around a patch, on Lambert's equal-area projection. Lengths are in pixels."""

    def __init__(self, patch: "Patch") -> None:
        directions = healpix.vectors(patch.nside, patch.pixels)
        _, longest, centre = np.linalg.eigh(directions.T @ directions)[1].T
        centre = centre * np.sign(centre @ directions[0])
        axes = np.array([longest, np.cross(centre, longest)])
        stretch = np.sqrt(2 / (1 + directions @ centre)) / healpix.resolution(patch.nside)
        places = directions @ axes.T * stretch[:, None]
        self.sides = _ROOM * (np.ptp(places, axis=0) + 2 * np.pi)  # even a line has waves across it
        memory.require(_BYTES_PER_WAVE * self.sides.prod(), "spanning the footprint", "fit its parts apart")
        steps = 2 * np.pi / self.sides
        down, along = (step * np.arange(-(n := patch.limit // step), n + 1) for step in steps)
        vectors = (down[:, None] + 1j * along).astype(np.complex64)
        self.kept = abs(vectors) <= patch.limit
        self.wavenumbers = abs(vectors[self.kept])
        # These turn Q + iU to the plane's axes, and its modes to those of E + iB.
        self.to_axes = np.complex64(healpix.spin_phase(healpix.tangents(directions), axes[0] + 1j * axes[1]))
        self.to_modes = np.exp(-2j * np.angle(vectors[self.kept]))
        grid = {"coord": np.float32(places * steps), "grid_shape": vectors.shape}
        # More threads would add up the pixels in another order each time, and a seed would not repeat.
        self.transform = nufft.plan(nu2u=True, epsilon=_ACCURACY, nthreads=1, **grid)

    def hartley(self, modes: Array, turn: complex) -> Array:
        """Mix each mode with its opposite, so that a real field's are real. The other `turn` undoes it."""
        return ((1 + turn) * modes + (1 - turn) * modes[::-1]) / (2 * math.sqrt(self.sides.prod()))


@dataclass(frozen=True)
class Patch(Sky):
    """The pixels that hold those of a `footprint`, after a `coarsening`, and waves that reach past them."""

    footprint: PixelList = dataclasses.field(kw_only=True)
    coarsening: int = 1

    @property
    def nside(self) -> int:
        return self.footprint.nside // self.coarsening

    @functools.cached_property
    def pixels(self) -> Array:
        return self.footprint.parents(self.nside)

    def at(self, nside: int) -> Self:
        """Give the grid of the same footprint at another resolution."""
        shape = (len(self.footprint.parents(nside)),)
        return dataclasses.replace(self, shape=shape, coarsening=self.footprint.nside // nside)

    def halved(self) -> Self:
        return self.at(max(self.nside // 2, 1))

    def resized(self, field: Array) -> Array:
        other = self.at(self.footprint.nside)
        while other.size > field.shape[-1]:
            other = other.halved()
        fine, coarse = (self, other) if self.nside > other.nside else (other, self)
        counts = np.unique_counts(fine.pixels // (fine.nside // coarse.nside) ** 2).counts
        if fine is self:
            return field.repeat(counts, axis=-1)
        return np.asarray(np.add.reduceat(field, counts.cumsum() - counts, axis=-1) / counts, field.dtype)

    @functools.cached_property
    def _plane(self) -> _Plane:
        return _Plane(dataclasses.replace(self, spins=(), names=(), limit=min(self.limit, _FINEST)))

    @property
    def wavenumbers(self) -> Array:
        return np.asarray(self._plane.wavenumbers)

    def analysed(self, field: Array) -> Array:
        plane, waves = self._plane, []
        for rows in (field[channel] for channel in self.channels):
            values = (rows[0] + 1j * rows[1]) * plane.to_axes if len(rows) > 1 else rows[0]
            modes = plane.transform.nu2u(forward=True, points=np.complex64(values))[plane.kept]
            both = plane.hartley(modes * plane.to_modes if len(rows) > 1 else modes, 1j)
            waves += [both.real, both.imag][: len(rows)]
        return np.array(waves)

    def synthesised(self, waves: Array) -> Array:
        plane, field, modes = self._plane, [], np.zeros(self._plane.kept.shape, np.complex64)
        for rows in (waves[channel] for channel in self.channels):
            both = plane.hartley(rows[0] + 1j * rows[1] if len(rows) > 1 else rows[0], -1j)
            modes[plane.kept] = both * plane.to_modes.conj() if len(rows) > 1 else both
            values = plane.transform.u2nu(forward=False, grid=modes)
            values = values * plane.to_axes.conj() if len(rows) > 1 else values
            field += [values.real, values.imag][: len(rows)]
        return np.array(field)

    def fitted(self, field: Array) -> Array:
        """Fit the largest waves first. They continue the field past its edge, where a step would ring."""
        waves = np.zeros((len(field), len(self.wavenumbers)), np.float32)
        for width in [*2 ** np.arange(np.log2(self._plane.sides.max() / 8), -1, -1.0), 0, 0]:
            left = field - self.synthesised(waves)
            waves += self.analysed(left) * np.exp(-0.5 * (self.wavenumbers * width) ** 2)
        return waves

    def spectra(self, field: Array) -> Array:
        waves = self.fitted(field)
        return np.asarray(self.band_means(waves[:, None] * waves).T * self._plane.sides.prod() / self.size)

    def blurred(self, field: Array, width: float) -> Array:
        ones = super(Patch, dataclasses.replace(self, spins=(0,))).blurred(np.ones((1, self.size)), width)
        return np.asarray(super().blurred(field, width) / ones)
