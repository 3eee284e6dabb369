"""The grids on which fields are made, each with its basis of waves: spherical harmonics, or plane waves.

A field is ``[component, *shape]``, NESTED on the sphere. A scalar has one component. A field of
spin 2 has two in a row, which are Q and U in pixels, and E and B in waves.
"""
# ruff: noqa: D102  (the methods of its kinds are those of `Basis`)

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import scipy.fft
import scipy.sparse.linalg
import torch

from skyscat.arrays import Array, Shape
from skyscat.maps.grid import Grid
from skyscat.simulate.spectra import matrix_power
from skyscat.sphere import harmonics, healpix, smoothing
from skyscat.sphere.resampling import aligned_to_parents

_BANDS_PER_OCTAVE = 8  # of Fourier modes: enough modes to average, over a range where power changes little
_LARGEST = slice(1, 6)  # the bands that stand for the largest scales: one alone has too few waves
_LEAST_SHARE = 0.01  # of a Gaussian on observed pixels: dividing by less would blow up its ringing
_REFINEMENTS = 2  # each leaves an eighth of the error
_SOLVER_TOLERANCE = 1e-4  # what is left of a filling is far below the step between pixels


@dataclass(frozen=True)
class Basis(abc.ABC):
    """A grid, the spin of each component and the name of each channel, and waves up to a `limit`.

    Wavenumbers are in radians per pixel. Waves are real, and white noise of unit variance gives
    them unit variance. They are grouped in bands of about one wavenumber. Only an image or a series
    can be `periodic`.
    """

    shape: Shape
    spins: tuple[int, ...]
    names: tuple[str, ...] = ("",)
    limit: float = math.inf
    periodic: bool = False

    @property
    def dimensions(self) -> int:
        """1 or 2."""
        return len(self.shape)

    @property
    @abc.abstractmethod
    def wavenumbers(self) -> Array:
        """``[wave]``."""

    @functools.cached_property
    def bands(self) -> Array:
        """``[wave]``: the band of each. Band 0 holds the mean."""
        cycles = self.wavenumbers / self.wavenumbers[self.wavenumbers > 0].min()
        return np.unique(np.round(_BANDS_PER_OCTAVE * np.log2(1 + cycles)), return_inverse=True)[1]

    @property
    @abc.abstractmethod
    def sides(self) -> Array:
        """``[side, pixel]``: the neighbours, or itself at a border. The halves lie opposite each other."""

    @abc.abstractmethod
    def analysed(self, field: Array) -> Array:
        """Give the waves ``[component, wave]`` of a field, in single precision."""

    @abc.abstractmethod
    def synthesised(self, waves: Array) -> Array:
        """Add up waves to a field. This is the transpose of `analysed`."""

    def blurred(self, field: Array, width: float) -> Array:
        """Convolve a field with a Gaussian whose deviation is `width` pixels."""
        return self.synthesised(self.analysed(field) * np.exp(-0.5 * (self.wavenumbers * width) ** 2))

    @abc.abstractmethod
    def halved(self) -> Self:
        """Give the grid of half the resolution."""

    @property
    def size(self) -> int:
        """The number of pixels."""
        return math.prod(self.shape)

    @property
    def grid(self) -> Grid:
        """The same grid, as descriptors take it."""
        return Grid(f"{self.dimensions}d", self.shape)

    @property
    def scalars(self) -> list[int]:
        """The components of spin 0."""
        return [index for index, spin in enumerate(self.spins) if not spin]

    @property
    def has_mean(self) -> Array:
        """``[component]``: whether a constant is a smooth field. On the sphere, one of Q or U is not."""
        return np.equal(self.spins, 0) | (self.grid.nside is None)

    @property
    def channels(self) -> list[slice]:
        """The components of each channel."""
        return harmonics.fields_of(self.spins)

    @property
    def polarisations(self) -> list[slice]:
        """The components of each channel of spin 2."""
        return [channel for channel in self.channels if self.spins[channel.start]]

    @functools.cached_property
    def counts(self) -> Array:
        """``[band]``: how many waves each has."""
        return np.bincount(self.bands)

    @functools.cached_property
    def band_wavenumbers(self) -> Array:
        """``[band]``: the mean of each."""
        return self.band_means(self.wavenumbers)

    def up_to(self, limit: float) -> Self:
        """Give the same grid with fewer waves, whose transforms may cost less."""
        return dataclasses.replace(self, limit=limit)

    def on(self, grid: Grid, field: Array) -> Array:
        """Give an array or a tensor ``[..., *shape]`` on the pixels that a target's grid holds."""
        own = self.grid.pixels
        if own is None:
            return field if grid.pixels is None else field[..., grid.pixels]
        if self.size == len(grid.held):
            return field
        wider = np.full((*field.shape[:-1], len(grid.held)), np.nan)
        wider[..., own if grid.pixels is None else grid.pixels.searchsorted(own)] = field
        return wider

    def shared(self, products: Array) -> Array:
        """Give each Q and U the mean of their two `products`, which does not depend on the frame."""
        shared = products.copy()
        for channel in self.polarisations:
            shared[channel] = products[channel].mean(axis=0)
        return shared

    def ratio(self, coarse: "Basis") -> float:
        """Give the width of a coarser grid's pixels, in this one's."""
        return float((math.prod(self.grid.shape) / math.prod(coarse.grid.shape)) ** (1 / self.dimensions))

    def resized(self, field: Array) -> Array:
        """Bring a field of another resolution to this grid, by averaging or by repeating pixels."""
        leading = field.shape[: -len(self.shape)]
        rows = torch.from_numpy(np.ascontiguousarray(field)).reshape(1, -1, *field.shape[len(leading) :])
        resized = torch.nn.functional.interpolate(rows, self.shape, mode="area")
        return resized.numpy().reshape(*leading, *self.shape)

    def fitted(self, field: Array) -> Array:
        """Do as `analysed`, but correct the sums over pixels, which are 5% off at a sphere's poles."""
        waves = self.analysed(field)
        for _ in range(_REFINEMENTS):
            waves += self.analysed(field - self.synthesised(waves))
        return waves

    def averaged(self, field: Array, coarse: "Basis") -> Array:
        """Average a field down to a coarser grid."""
        return coarse.resized(self._carried(field, coarse, back=False))

    def repeated(self, field: Array, coarse: "Basis") -> Array:
        """Give each pixel the value of the coarser one that holds it."""
        return self._carried(self.resized(field), coarse, back=True)

    def spread(self, field: Array, coarse: "Basis", width: float) -> Array:
        """Do as `repeated`, and blur the steps by a `width` in coarse pixels."""
        return self.blurred(self.repeated(field, coarse), width * self.ratio(coarse))

    def _carried(self, field: Array, coarse: "Basis", *, back: bool) -> Array:
        """Refer each Q and U on a sky to the axes of its coarser pixel, or `back` to its own."""
        field = field.copy()
        for channel in self.polarisations if coarse.grid.nside else ():
            phases = _phases(self, coarse.grid.sphere_nside)
            q, u = field[channel]
            spin = (q + 1j * u) * (phases.conj() if back else phases)
            field[channel] = spin.real, spin.imag
        return field

    def gaussian(self, spectra: Array, random: np.random.Generator) -> Array:
        """Draw a field with spectra ``[band, component, component]``, level beyond the last band."""
        white = random.standard_normal((len(self.spins), *self.shape))
        roots = matrix_power(spectra, 0.5)
        roots[0] = 0
        floor = np.diag(roots[-1].diagonal())
        waves = np.einsum("wab,bw->aw", (roots - floor)[self.bands], self.analysed(white))
        return np.asarray(self.synthesised(waves) + np.tensordot(floor, white, 1))

    def spectra(self, field: Array) -> Array:
        """Give ``[band, component, component]``: the mean products of a field's waves."""
        waves = self.analysed(field)
        return self.band_means(waves[:, None] * waves).T

    def band_means(self, values: Array) -> Array:
        """Average ``[..., wave]`` to ``[..., band]``."""
        sums = np.apply_along_axis(lambda row: np.bincount(self.bands, row), -1, values)
        return np.asarray(sums / self.counts)

    def local_mean(self, values: Array, seen: Array | bool, width: float) -> Array:
        """Average the values that are `seen` around each pixel, by a Gaussian. Q and U count as scalars."""
        spins = (0,) * len(values)
        scalars = self if self.spins == spins else dataclasses.replace(self, spins=spins)
        share = 1 if np.all(seen) else scalars.blurred(np.asarray(seen), width).clip(_LEAST_SHARE)
        return np.asarray(scalars.blurred(values * seen, width) / share)

    def inpainted(self, field: Array, seen: Array, spectra: Array | None = None) -> Array:
        """Make each pixel that is not `seen` the mean of its neighbours, as on a soap film.

        That is the best guess for power that falls as 1 / k^2. If `spectra` have less at the largest
        scales, like 1 / (k^2 + m^2), the film sinks back to zero within 1 / m pixels of the edge.
        """
        sinking = np.zeros(len(field))
        if spectra is not None:
            power = spectra.diagonal(axis1=1, axis2=2)
            middle = power[np.searchsorted(self.band_wavenumbers[:-1], 1)]  # at k = 1, well above m
            largest = power[_LARGEST].mean(axis=0)
            sinking = (middle / largest - self.band_wavenumbers[_LARGEST].mean() ** 2).clip(0)
        rows = np.where(seen, field, 0).reshape(len(field), -1).astype(float)
        for row, known, sink in zip(rows, seen.reshape(rows.shape), sinking, strict=True):
            holes = np.flatnonzero(~known)
            around = self.sides[:, holes].T
            starts = np.arange(len(holes) + 1) * len(self.sides)
            shares = np.full(around.size, 1 / len(self.sides))
            means = scipy.sparse.csr_array((shares, around.ravel(), starts), (len(holes), self.size))
            laplacian = (1 + sink / len(self.sides)) * scipy.sparse.eye_array(len(holes)) - means[:, holes]
            row[holes] = scipy.sparse.linalg.cg(laplacian, means @ row, rtol=_SOLVER_TOLERANCE)[0]
        return rows.reshape(field.shape)


@dataclass(frozen=True)
class Sky(Basis):
    """HEALPix pixels: all of them, unless a kind lists its `pixels`."""

    dimensions = 2

    @property
    def nside(self) -> int:
        """The resolution."""
        return healpix.nside_of(self.size, sparse=True)

    @property
    def pixels(self) -> Array | None:
        """The NESTED numbers of the pixels, or None for all."""
        return None

    @property
    def grid(self) -> Grid:
        return Grid.sphere(self.nside, pixels=self.pixels)

    @functools.cached_property
    def sides(self) -> Array:
        own = np.arange(self.size)
        places = healpix.neighbour_places(self.nside, self.pixels, own)[::2]
        return np.ascontiguousarray(np.where(places < 0, own, places))


@functools.lru_cache(maxsize=1)
def _phases(sky: Basis, coarse: int) -> Array:
    return aligned_to_parents(np.ones(sky.size, complex), sky.grid.pixels, sky.grid.sphere_nside, coarse)


@dataclass(frozen=True)
class Harmonics(Sky):
    """The whole sky, and spherical harmonics. Each multipole is a band."""

    @property
    def lmax(self) -> int:
        """The highest multipole."""
        return max(int(min(3 * self.nside - 1, self.limit / healpix.resolution(self.nside))), 2)

    @functools.cached_property
    def bands(self) -> Array:
        real_and_imaginary = harmonics.degrees(self.lmax).repeat(2).astype(np.int64)
        real_and_imaginary[1 : 2 * (self.lmax + 1) : 2] = 0  # at m = 0 these waves are always zero
        return real_and_imaginary

    @functools.cached_property
    def wavenumbers(self) -> Array:
        return (self.bands * healpix.resolution(self.nside)).astype(np.float32)

    def analysed(self, field: Array) -> Array:
        alm = harmonics.quadrature_of_each(field.astype(np.float32), self.spins, self.lmax)
        alm[:, self.lmax + 1 :] *= math.sqrt(2)  # each m > 0 stands for -m too
        return np.asarray(alm.view(np.float32) / healpix.resolution(self.nside))

    def synthesised(self, waves: Array) -> Array:
        alm = (waves * healpix.resolution(self.nside)).astype(np.float32, order="C").view(np.complex64)
        alm[:, self.lmax + 1 :] /= math.sqrt(2)
        return harmonics.synthesis_of_each(alm, self.spins, self.nside, self.lmax)

    def blurred(self, field: Array, width: float) -> Array:
        return np.vstack([smoothing.blurred(field[channel].squeeze(), width) for channel in self.channels])

    def halved(self) -> Self:
        return dataclasses.replace(self, shape=(self.size // 4,))


@dataclass(frozen=True)
class Fourier(Basis):
    """An image or a series, with all its Fourier modes whatever the limit. Unless `periodic`, cosines."""

    @functools.cached_property
    def wavenumbers(self) -> Array:
        cycles = [np.fft.fftfreq(n) if self.periodic else np.arange(n) / (2 * n) for n in self.shape]
        frequencies = np.meshgrid(*cycles, indexing="ij")
        return np.asarray(2 * np.pi * np.linalg.norm(frequencies, axis=0), np.float32).ravel()

    @functools.cached_property
    def sides(self) -> Array:
        pixels = np.arange(self.size).reshape(self.shape)
        mode: Literal["wrap", "clip"] = "wrap" if self.periodic else "clip"
        moves = [(np.arange(n) + step, axis) for step in (-1, 1) for axis, n in enumerate(self.shape)]
        return np.array([pixels.take(places, axis, mode=mode).ravel() for places, axis in moves])

    def analysed(self, field: Array) -> Array:
        return self._transformed(field, scipy.fft.dctn).reshape(len(field), -1)

    def synthesised(self, waves: Array) -> Array:
        return self._transformed(waves.reshape(-1, *self.shape), scipy.fft.idctn)

    def halved(self) -> Self:
        return dataclasses.replace(self, shape=tuple(side // 2 for side in self.shape))

    def _transformed(self, field: Array, cosine: Callable[..., Array]) -> Array:
        """Apply a `cosine` transform, or Hartley's: a real form of Fourier's, and its own inverse."""
        transform = scipy.fft.fftn if self.periodic else cosine
        modes = transform(field.astype(np.float32), axes=range(1, field.ndim), norm="ortho")
        return np.asarray(modes.real - modes.imag)
