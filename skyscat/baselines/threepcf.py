"""The three-point correlation function of images."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from ducc0 import fft

from skyscat.arrays import Array, Arrays, Shape
from skyscat.baselines.descriptor import FlatBaseline, check_increasing
from skyscat.baselines.filtering import Bank, Workspace, convolve, frequencies, spectra_of, work_of, workspace
from skyscat.baselines.fourier import Plan, clear, new_line, padded, plan, read, transform, transpose, write
from skyscat.baselines.members import Group
from skyscat.baselines.statistics import Coordinates, Settings, Statistics, along
from skyscat.errors import InputError, check_choice, check_count
from skyscat.results.labels import Terms
from skyscat.results.panels import Panel
from skyscat.scattering.kernels.lanes import LANES, load, store, total, zeros
from skyscat.scattering.kernels.runtime import jobs, kernel, run
from skyscat.work import memory

MOST_MULTIPOLE = 64  # each costs a convolution for every bin
MOST_BINS = 64  # the work grows as their square
_ROUNDING = 1e-5  # of the commonest kind of triangle: a rarer kind is lost in the transforms' error
_CACHED_BYTES = 2**28  # of filters, that are kept for the next image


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
    SCALE_AXIS = "b1"

    @property
    def coordinates(self) -> Coordinates:
        """Multipoles and bins; the bins' limits in pixels."""
        edges = np.array(self.settings["edges"])
        bins = np.arange(len(edges) - 1)
        first, second = np.triu_indices(len(bins))
        return {
            **along("m", m=np.arange(self.settings["max_multipole"] + 1)),
            **along("b1", b1=bins, inner=edges[:-1], outer=edges[1:]),
            **along("b2", b2=bins),
            **along("pair", bin1=first, bin2=second),
        }

    @property
    def lengths(self) -> Array:
        """The outer limit of each bin, in pixels."""
        return self.outer

    def _coefficients(self) -> Terms:
        return {"zeta": (self.zeta[..., self.bin1, self.bin2], ("m", "pair"))}

    def _informative(self, name: str) -> Array | bool:
        """Leave out the zeros: zeta is real at m = 0, and if its two sides are alike."""
        return name != "zeta.im" or (self.m[:, None] > 0) & (self.bin1 != self.bin2)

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


class ThreePCF(FlatBaseline[ThreePoint]):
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
    amplitude
        Add log2 of the deviation to the features. It depends on the field's unit.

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
        amplitude: bool = False,
    ) -> None:
        self.edges = edges
        self.max_multipole = max_multipole
        self.periodic = periodic
        self.amplitude = amplitude
        self.features = features

    def _resolve(self, shape: Shape) -> Settings:
        check_choice("features", self.features, ("real", "modulus"))
        edges = 2 ** np.arange(min(shape).bit_length() - 1) if self.edges is None else self.edges
        return {
            "edges": check_increasing("edges", edges, 0, 2**31, MOST_BINS + 1),
            "max_multipole": check_count("max_multipole", self.max_multipole, 0, MOST_MULTIPOLE),
            "features": self.features,
        }

    def _measure(self, group: Group, settings: Settings) -> Arrays:
        support, edges = group.support, tuple(settings["edges"])
        box, reach = support.shape, tuple(min(math.ceil(edges[-1]) - 1, n - 1) for n in support.shape)
        if not support.periodic:
            box = tuple(_fast_length(n + r) for n, r in zip(box, reach, strict=True))
        memory.require(
            48 * math.prod(box) * len(edges), f"an image of shape {support.shape}", "use fewer bins"
        )

        weights, peak = support.dense_weights(), support.dense_weights().max()
        of_corners, of_apexes = support.filter_weights(), weights / peak

        def sums(image: Array | float, multipoles: int | None = None) -> Array:
            banks = ring_filters(box, reach, edges, settings["max_multipole"] + 1)
            return triangle_sums(
                image * of_corners, image * of_apexes, box, itertools.islice(banks, multipoles)
            )

        def count() -> tuple[Array, Array]:
            """Give the weight of the triangles, NaN where there are none, and their coverage."""
            total = sums(1, 1)[0].real
            share = of_apexes.sum() / math.prod(box)
            found = (total > _ROUNDING * total.max()) & (total > (_ROUNDING * share) ** 2)
            total = total * found * peak**3
            return np.where(found, total, np.nan), total * math.prod(box) / weights.size

        ones = np.ones((len(edges) - 1,) * 2)
        triangles, coverage = (ones, ones) if support.whole else support.once((edges, "triangles"), count)
        zeta = np.array([sums(image) for image in group.values]) * (peak**3 / triangles)
        return {"zeta": zeta, "coverage": coverage}


def _fast_length(least: int) -> int:
    """Give the first length from `least` that is whole vectors, and has no prime factor above 5."""
    return LANES * int(fft.good_size(padded(least) // LANES, True))


def _banks(box: Shape, reach: Shape, edges: tuple[float, ...], multipoles: int) -> Iterator[Bank]:
    """Yield the filters of each m, all in the same memory."""
    height, width = box
    dy, dx = (frequencies(n)[abs(frequencies(n)) <= most] for n, most in zip(box, reach, strict=True))
    bins = np.searchsorted(edges, np.sqrt(dy[:, None] ** 2 + dx**2), side="right") - 1
    counts = np.bincount(bins.ravel() + 1, minlength=len(edges))[1 : len(edges)]
    if not counts.all():
        b = int(counts.argmin())
        raise InputError(f"no two pixels of the image are from {edges[b]:g} to {edges[b + 1]:g} apart")
    rings = _Rings(dy, dx, bins, _within(dy, edges[1:]), _within(dx, edges[1:]), 1 / counts)
    turn = np.exp(-1j * np.arctan2(dy[:, None], dx))
    phases = np.ones_like(turn)
    span = -(width // 2), (width + 1) // 2, -(height // 2), (height + 1) // 2
    bands = np.zeros((len(counts), 2, width, height + LANES), np.float32)
    for _ in range(multipoles):
        run(_ring_spectra, rings, phases, plan(height), plan(width), bands, work=work_of(len(counts), box))
        yield Bank(bands, np.tile(span, (len(counts), 1)))
        phases *= turn


def _within(offsets: Array, radii: Sequence[float]) -> Array:
    """Give ``[radius, 2]``: the range of the sorted offsets that are shorter than each radius.

    Searching in the kernel would make Numba import SciPy, which takes longer than a whole image.
    """
    starts = np.searchsorted(offsets, np.negative(radii), side="right")
    return np.column_stack([starts, np.searchsorted(offsets, radii)])


class _Rings(NamedTuple):
    """The offsets `dy` and `dx` and their `bins` ``[dy, dx]``; a bin's `rows`, `columns` and `weight`."""

    dy: Array
    dx: Array
    bins: Array
    rows: Array
    columns: Array
    weight: Array


@kernel
def _ring_spectra(
    counter: Array, rings: _Rings, phases: Array, along_y: Plan, along_x: Plan, bands: Array
) -> None:
    """Set ``bands[b]`` to the sum over ring b of ``weight[b] phases[r] exp(2 pi i k . r / box)``.

    Only the columns that the ring crosses are transformed along y, and most rings are small.
    """
    strips, line, tile, spare = workspace(along_y, along_x)
    height, width = len(along_y.places), len(along_x.places)
    for b in jobs(counter, len(bands)):
        left, right = rings.columns[b, 0], rings.columns[b, 1]
        used = -(-(right - left) // LANES)
        for i in range(used):
            clear(strips[i])
            for y in range(rings.rows[b, 0], rings.rows[b, 1]):
                sample = strips[i, along_y.places[rings.dy[y] % height]]
                for lane, x in enumerate(range(left + i * LANES, min(left + (i + 1) * LANES, right))):
                    if rings.bins[y, x] == b:
                        sample[0, lane] = rings.weight[b] * phases[y, x].real
                        sample[1, lane] = rings.weight[b] * phases[y, x].imag
            transform(strips[i], along_y, spare)
        for first in range(0, height, LANES):
            clear(line)
            for i in range(used):
                for k in range(LANES):
                    store(spare, (k,), load(strips[i], ((first + k - height // 2) % height,), 2))
                transpose(spare, 0, tile)
                for lane, x in enumerate(range(left + i * LANES, min(left + (i + 1) * LANES, right))):
                    place = along_x.places[rings.dx[x] % width]
                    write(line, place, load(tile, (0, lane), 1), load(tile, (1, lane), 1))
            transform(line, along_x, spare)
            for kx in range(width):
                real, imag = read(line, kx - width // 2 + (width if kx < width // 2 else 0))
                store(bands, (b, 0, kx, first), real)
                store(bands, (b, 1, kx, first), imag)


@functools.lru_cache(maxsize=2)
def _kept_banks(box: Shape, reach: Shape, edges: tuple[float, ...], multipoles: int) -> list[Bank]:
    return [Bank(bank.bands.copy(), bank.spans) for bank in _banks(box, reach, edges, multipoles)]


def ring_filters(box: Shape, reach: Shape, edges: tuple[float, ...], multipoles: int) -> Iterable[Bank]:
    """Give, for each m, the filters that average a field times exp(-i m theta) over rings of offsets.

    Offsets go up to `reach` along each axis. Filters too large to keep are made one m at a time.
    """
    small = 8 * math.prod(box) * len(edges) * multipoles <= _CACHED_BYTES
    return (_kept_banks if small else _banks)(box, reach, edges, multipoles)


def triangle_sums(image: Array, at_apexes: Array, box: Shape, banks: Iterable[Bank]) -> Array:
    """Give ``[m, b1, b2]``: the `box`'s mean of `at_apexes` times the image's c[m, b1] conj c[m, b2]."""
    height, width = box
    field = np.zeros((height, padded(width)), np.float32)
    field[: image.shape[0], : image.shape[1]] = image
    spectrum = spectra_of(field[None], box, box)[0]
    field[: image.shape[0], : image.shape[1]] = at_apexes
    apexes = field[: image.shape[0], : padded(image.shape[1])]  # the rest of the box is zero
    strips = np.ascontiguousarray(apexes.reshape(len(apexes), -1, LANES).swapaxes(0, 1))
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
    spare = new_line(rings.shape[2])
    for i in jobs(counter, len(field)):
        for b1 in range(len(rings)):
            first = rings[b1, i]
            transform(first, along_y, spare)
            for b2 in range(b1 + 1):
                second = rings[b2, i]
                real = imag = zeros(field, 1)
                for y in range(field.shape[1]):
                    (ar, ai), (br, bi), apex = read(first, y), read(second, y), load(field, (i, y), 1)
                    real, imag = real + apex * (ar * br + ai * bi), imag + apex * (ai * br - ar * bi)
                sums[i, b1, b2] = complex(total(real), total(imag) if b1 != b2 else 0)
                sums[i, b2, b1] = sums[i, b1, b2].conjugate()
