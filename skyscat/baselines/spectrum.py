"""The power spectrum of images."""

import functools
import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from ducc0 import fft

from skyscat.arrays import Array, Arrays, Shape, cast, is_tensor, like, linear, namespace, stack
from skyscat.baselines.descriptor import FlatBaseline, check_increasing
from skyscat.baselines.fourier import threads_for
from skyscat.baselines.members import Group
from skyscat.baselines.statistics import Coordinates, Settings, Statistics, along
from skyscat.errors import InputError
from skyscat.results.panels import Panel
from skyscat.work import memory

_WIDTH = 0.5  # of a band's wavelength, over which an edge or a hole is taken to disturb it


class PlanarSpectrum(Statistics):
    """The power spectrum of images, averaged over directions.

    Attributes
    ----------
    power
        ``[k]``: the mean over a band of ``|fft2(image)|^2 / pixels``. White noise gives its variance.
    coverage
        ``[k]``: the weight behind each band, as a share of the image.

    """

    kind = "power-spectrum"
    AXES: ClassVar = {"power": ("k",), "coverage": ("k",)}
    COEFFICIENTS = ("power",)
    QUADRATIC = ("power",)
    SCALE_AXIS = "k"

    @property
    def coordinates(self) -> Coordinates:
        """The middle and the limits of each band, in cycles per pixel."""
        low, high = np.array(self.settings["edges"][:-1]), np.array(self.settings["edges"][1:])
        return along("k", k=(low + high) / 2, k_low=low, k_high=high)

    @property
    def lengths(self) -> Array:
        """The wavelength of each band, in pixels."""
        return 1 / self.k

    def panels(self) -> list[Panel]:
        """Draw the power against the frequency."""
        return [Panel("power spectrum", "k (cycles per pixel)", self.k, self.power[..., None, :])]


class PowerSpectrum(FlatBaseline[PlanarSpectrum]):
    """The power spectrum of images, in bands. Its features are log2 of the power over the variance.

    A whole periodic image gives its periodogram. Otherwise each band's power is averaged over the
    image away from edges and holes, as for `WST2D`. An image that is not periodic first loses its
    best-fitting plane. A torch tensor gives tensors, which can be differentiated.

    Parameters
    ----------
    edges
        Band b holds ``edges[b] <= k < edges[b + 1]``, in cycles per pixel. Default: two bands to an
        octave, from two cycles along the shorter side up to 0.5.
    periodic
        Whether the image wraps round.
    amplitude
        Add log2 of the deviation to the features. It depends on the field's unit.

    Examples
    --------
    >>> image = np.random.default_rng(0).normal(size=(32, 32))
    >>> skyscat.PowerSpectrum([0.1, 0.3, 0.5], periodic=True)(image).power.round(1)
    array([1., 1.])

    """

    result = PlanarSpectrum
    differentiable = True

    def __init__(
        self, edges: Sequence[float] | None = None, *, periodic: bool = False, amplitude: bool = False
    ) -> None:
        self.edges = edges
        self.periodic = periodic
        self.amplitude = amplitude

    def _resolve(self, shape: Shape) -> Settings:
        memory.require(160 * math.prod(shape), f"an image of shape {shape}", "cut it into parts")
        if self.edges is not None:
            return {"edges": check_increasing("edges", self.edges, 0, 1)}
        if min(shape) < 8:  # which leaves an octave above two cycles along the side
            raise InputError(
                f"an image of shape {shape} is too small for a spectrum: each side needs 8 pixels"
            )
        return {
            "edges": [2 ** (-1 - i / 2) for i in range(math.floor(2 * math.log2(min(shape) / 4)), -1, -1)]
        }

    def _measure(self, group: Group, settings: Settings) -> Arrays:
        support, edges = group.support, tuple(settings["edges"])
        widths = 2 * _WIDTH / np.add(edges[:-1], edges[1:])
        box = support.box(max(support.shape))  # sharp bands reach far, so the widest margin
        bands, counts, modes = _bands(box, edges)
        xp, labels = namespace(group.values), bands.ravel()
        units = like(math.prod(box) / modes, group.values) * group.deviation[:, None] ** 2
        images = group.values if support.periodic else _levelled(group.values, support.dense_weights())
        if not support.whole:
            images = cast(support.completed(images, box), "float64")
        spectra = _transformed(images)
        if support.whole:
            by_band = functools.partial(np.bincount, labels, minlength=len(edges))
            powers = (like(counts, s) * abs(s) ** 2 for s in spectra)
            sums = stack([linear(own.ravel(), by_band, lambda slopes: slopes[labels]) for own in powers])
            return {"power": sums[:, 1:] * units, "coverage": np.ones(len(modes))}
        sums, coverage = like(np.zeros((len(images), len(modes))), images), np.empty(len(modes))
        for b, width in enumerate(widths):
            weights, coverage[b] = support.averaging(box, box, width)
            assert weights is not None
            if coverage[b]:  # or the weights are NaN, which would spoil the other bands' gradient
                band = _restored(spectra * like(bands == b + 1, spectra), box)
                weights = like(weights[:, : box[1]].astype(float), band)
                sums[:, b] = xp.einsum("iyx,iyx,yx->i", band, band, weights)
        return {"power": xp.where(like(coverage > 0, sums), sums * units, np.nan), "coverage": coverage}


def _transformed(images: Array) -> Array:
    """Give the amplitudes of each image's waves."""
    if is_tensor(images):
        return namespace(images).fft.rfft2(images, norm="forward")
    return fft.r2c(images, axes=(1, 2), inorm=2, nthreads=threads_for(images))


def _restored(spectra: Array, box: Shape) -> Array:
    """Undo `_transformed`."""
    if is_tensor(spectra):
        return namespace(spectra).fft.irfft2(spectra, box, norm="forward")
    return fft.c2r(spectra, axes=(1, 2), lastsize=box[1], forward=False, nthreads=threads_for(spectra))


def _levelled(images: Array, weights: Array) -> Array:
    """Subtract the best plane: the bend that it would make at the edges has power in every band."""
    ramps = np.indices(weights.shape, float)
    ramps -= (ramps * weights).sum(axis=(1, 2), keepdims=True) / weights.sum()
    inverse = np.linalg.pinv(np.einsum("ayx,byx->ab", ramps * weights, ramps))
    xp = namespace(images)
    slopes = xp.einsum("iyx,ayx->ia", images, like(ramps * weights, images)) @ like(inverse, images)
    return images - xp.einsum("ia,ayx->iyx", slopes, like(ramps, images))


@functools.lru_cache(maxsize=4)
def _bands(box: Shape, edges: tuple[float, ...]) -> tuple[Array, Array, Array]:
    """Give each entry of a real transform its band, from 1, and its number of modes; and each band's."""
    k = np.hypot.outer(np.fft.fftfreq(box[0]), np.fft.rfftfreq(box[1]))
    bands = np.searchsorted(edges, k * (1 + 1e-12), side="right") % len(edges)  # ties are in the upper band
    bands[0, 0] = 0
    counts = np.ones(k.shape)
    counts[:, 1 : (box[1] + 1) // 2] = 2
    modes = np.bincount(bands.ravel(), counts.ravel(), len(edges))[1:]
    if not modes.all():
        b = int(modes.argmin())
        raise InputError(f"the image has no frequency from {edges[b]:g} to {edges[b + 1]:g} cycles per pixel")
    return bands, counts, modes
