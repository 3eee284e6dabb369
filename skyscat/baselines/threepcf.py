"""The three-point correlation function of images."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

import numpy as np
from ducc0 import fft

from skyscat import memory
from skyscat.arrays import Array
from skyscat.baselines.descriptor import Baseline, Group, check_increasing
from skyscat.baselines.filtering import Bank, Workspace, bank_of, convolve, spectra_of, work_of, workspace
from skyscat.baselines.fourier import Plan, fast_size, new_line, padded, plan, read, transform
from skyscat.baselines.statistics import Coordinates, Panel, Settings, Statistics, Terms
from skyscat.baselines.support import Shape
from skyscat.errors import InputError, check_choice, check_count
from skyscat.kernels.lanes import LANES, load, total, zeros
from skyscat.kernels.runtime import jobs, kernel, run

MOST_MULTIPOLE = 64
MOST_BINS = 64
_ROUNDING = 1e-5  # of the commonest kind of triangle: a rarer kind is lost in the transforms' error


class ThreePoint(Statistics):
    """The multipoles of the three-point correlation function of standardised images.

    `flatten` gives the complex entries with b1 <= b2; the others are their conjugates.

    Attributes
    ----------
    zeta
        ``[m, b1, b2]``: over the triangles with sides r1 and r2 in those bins, the mean of
        ``d(x) d(x + r1) d(x + r2) exp(-i m (theta1 - theta2))``. Angles run from the last axis
        towards the first. NaN where a mask leaves no triangle.
    coverage
        ``[b1, b2]``: the weight of the triangles, as a share of those of a whole periodic image.

    """

    kind = "3pcf"
    AXES: ClassVar = {"zeta": ("m", "b1", "b2"), "coverage": ("b1", "b2")}

    @property
    def labels(self) -> Coordinates:
        """Multipoles and bins; the bins' limits in pixels."""
        edges = np.array(self.settings["edges"])
        first, second = np.triu_indices(len(edges) - 1)
        return {
            "m": ("m", np.arange(self.settings["max_multipole"] + 1)),
            **{axis: (axis, np.arange(len(edges) - 1)) for axis in ("b1", "b2")},
            "inner": ("b1", edges[:-1]),
            "outer": ("b1", edges[1:]),
            "bin1": ("pair", first),
            "bin2": ("pair", second),
        }

    @property
    def lengths(self) -> tuple[str, Array]:
        """The outer limit of each bin, in pixels."""
        return "b1", self.outer

    def _coefficients(self) -> Terms:
        return {"zeta": (self.zeta[..., self.bin1, self.bin2], ("m", "pair"))}

    def _features(self) -> Terms:
        zeta, axes = self._coefficients()["zeta"]
        return {"zeta": (zeta.real if self.settings["features"] == "real" else abs(zeta), axes)}

    def panels(self) -> list[Panel]:
        """Draw the real part of the lowest multipoles, against the second side."""
        x, lines = (self.inner + self.outer) / 2, [f"r1 from {r:.3g}" for r in self.inner]
        return [
            Panel(f"Re zeta, m = {m}", "r2 (pixels)", x, self.zeta[..., m, :, :].real, lines, False)
            for m in self.m[:6]
        ]


class ThreePCF(Baseline[ThreePoint]):
    """The three-point correlation function of images, in multipoles of the angle between two sides.

    Parameters
    ----------
    edges
        Bin b holds the sides with ``edges[b] <= r < edges[b + 1]``, in pixels. Default: 1, 2, 4...
        up to half the image's shorter side.
    max_multipole
        The highest m.
    periodic
        Whether the image wraps round. If so, each offset counts once, by its shortest way.
    features
        What `transform` gives of each coefficient: its "real" part or its "modulus".

    Examples
    --------
    >>> image = np.random.default_rng(0).normal(size=(32, 32))
    >>> skyscat.ThreePCF([1, 2, 4], max_multipole=3)(image).zeta.shape
    (4, 2, 2)

    """

    result = ThreePoint

    def __init__(
        self,
        edges: Sequence[float] | None = None,
        max_multipole: int = 9,
        *,
        periodic: bool = False,
        features: str = "real",
    ) -> None:
        self.edges = edges
        self.max_multipole = max_multipole
        self.periodic = periodic
        self.features = features

    def _resolve(self, shape: Shape) -> Settings:
        check_choice("features", self.features, ("real", "modulus"))
        edges = 2 ** np.arange(min(shape).bit_length() - 1) if self.edges is None else self.edges
        return {
            "edges": check_increasing("edges", edges, 0, 2**31, MOST_BINS + 1),
            "max_multipole": check_count("max_multipole", self.max_multipole, 0, MOST_MULTIPOLE),
            "features": self.features,
        }

    def _measure(self, group: Group, settings: Settings) -> dict[str, Array]:
        support, edges = group.support, tuple(settings["edges"])
        box, reach = support.shape, tuple(min(math.ceil(edges[-1]) - 1, n - 1) for n in support.shape)
        if not support.periodic:
            box = tuple(fast_size(n + r) for n, r in zip(box, reach, strict=True))
        memory.require(
            48 * math.prod(box) * len(edges), f"an image of shape {support.shape}", "use fewer bins"
        )

        def sums(image: Array, multipoles: int | None = None) -> Array:
            banks = ring_filters(box, reach, edges, settings["max_multipole"] + 1)
            return triangle_sums(image, box, itertools.islice(banks, multipoles))

        def count() -> tuple[Array, Array]:
            """Give the weight of the triangles, NaN where there are none, and their coverage."""
            weights = support.dense_weights()
            total = sums(weights / weights.max(), 1)[0].real
            share = weights.sum() / weights.max() / math.prod(box)
            found = (total > _ROUNDING * total.max()) & (total > (_ROUNDING * share) ** 2)
            total = total * found * weights.max() ** 3
            return np.where(found, total, np.nan), total * math.prod(box) / weights.size

        ones = np.ones((len(edges) - 1,) * 2)
        triangles, coverage = (ones, ones) if support.whole else support.once((edges, "triangles"), count)
        peak = 1 if support.weights is None else support.weights.max()
        images = group.values if support.weights is None else group.values * (support.weights / peak)
        zeta = np.array([sums(image) for image in images]) * (peak**3 / triangles)
        return {"zeta": zeta, "coverage": np.tile(coverage, (len(zeta), 1, 1))}


_CACHED_BYTES = 2**29


def _banks(box: Shape, reach: Shape, edges: tuple[float, ...], multipoles: int) -> Iterator[Bank]:
    dy, dx = np.ix_(*(np.fft.ifftshift(np.arange(n) - n // 2) for n in box))
    bins = np.searchsorted(edges, np.sqrt(dy**2 + dx**2), side="right") - 1
    bins[(abs(dy) > reach[0]) | (abs(dx) > reach[1])] = -1
    rings = np.equal.outer(np.arange(len(edges) - 1), bins)
    counts = rings.sum(axis=(1, 2), keepdims=True)
    if not counts.all():
        b = int(counts.argmin())
        raise InputError(f"no two pixels of the image are from {edges[b]:g} to {edges[b + 1]:g} apart")
    angles = np.arctan2(dy, dx)
    for m in range(multipoles):
        kernels = rings / counts.astype(np.float32) * np.exp(-1j * m * angles).astype(np.complex64)
        fft.c2c(kernels, axes=(1, 2), forward=False, out=kernels)
        yield bank_of(np.fft.fftshift(kernels, axes=(1, 2)))


@functools.lru_cache(maxsize=2)
def _kept_banks(box: Shape, reach: Shape, edges: tuple[float, ...], multipoles: int) -> list[Bank]:
    return list(_banks(box, reach, edges, multipoles))


def ring_filters(box: Shape, reach: Shape, edges: tuple[float, ...], multipoles: int) -> Iterable[Bank]:
    """Give, for each m, the filters that average a field times exp(-i m theta) over rings of offsets.

    Offsets go up to `reach` along each axis. Filters too large to keep are made one m at a time.
    """
    small = 8 * math.prod(box) * len(edges) * multipoles <= _CACHED_BYTES
    return (_kept_banks if small else _banks)(box, reach, edges, multipoles)


def triangle_sums(image: Array, box: Shape, banks: Iterable[Bank]) -> Array:
    """Give ``[m, b1, b2]``: the mean over the `box` of the image times c[m, b1] conj c[m, b2]."""
    height, width = box
    field = np.zeros((height, padded(width)), np.float32)
    field[: image.shape[0], : image.shape[1]] = image
    spectrum = spectra_of(field[None], box, box)[0]
    strips = np.ascontiguousarray(field.reshape(height, -1, LANES).swapaxes(0, 1))
    results, rings = [], None
    for bank in banks:
        bins = len(bank.bands)
        if rings is None:
            rings = _new_rings(bins, len(strips), height)
        sums = np.empty((len(strips), bins, bins), complex)
        run(_convolve_rings, spectrum, bank, plan(height), plan(width), rings, work=work_of(bins, box))
        run(_triple_products, strips, rings, plan(height), sums, work=work_of(bins, box))
        results.append(sums.sum(axis=0))
    return np.array(results) / (height * width)


@kernel
def _new_rings(bins: int, strips: int, height: int) -> Array:
    count = bins * strips * height
    return new_line(count)[:count].reshape(bins, strips, height, 2, LANES)


@kernel
def _convolve_rings(
    counter: Array, spectrum: Array, bank: Bank, along_y: Plan, along_x: Plan, rings: Array
) -> None:
    """Set each of `rings` to the strips that `convolve` leaves."""
    work = workspace(along_y, along_x)
    for b in jobs(counter, len(rings)):
        convolve(spectrum, bank, b, along_y, along_x, Workspace(rings[b], work.line, work.tile, work.spare))


@kernel
def _triple_products(counter: Array, field: Array, rings: Array, along_y: Plan, sums: Array) -> None:
    """Finish the convolutions of a strip, and sum the field times each product of two over it."""
    spare = new_line(field.shape[1])
    for i in jobs(counter, len(field)):
        for b1 in range(len(rings)):
            first = rings[b1, i]
            transform(first, along_y, spare)
            for b2 in range(b1 + 1):
                second = rings[b2, i]
                real = imag = zeros(field, 1)
                for y in range(len(first)):
                    (ar, ai), (br, bi), apex = read(first, y), read(second, y), load(field, (i, y), 1)
                    real, imag = real + apex * (ar * br + ai * bi), imag + apex * (ai * br - ar * bi)
                sums[i, b1, b2] = complex(total(real), total(imag) if b1 != b2 else 0)
                sums[i, b2, b1] = sums[i, b1, b2].conjugate()
