"""The wavelet scattering transform of cubes, with solid harmonic wavelets that are made as they are used.

With k in units of one over the wavelet's width, the spectrum of degree l and order m is

    Q[l, m](kz, k^2) exp(-kz^2 / 2)  x  (kx + i ky)^m exp(-(kx^2 + ky^2) / 2),

where Q is a polynomial with a three-term recurrence. The first factor is evaluated during the
transform along z. The second is a small filter for the planes, so no wavelet is ever stored.
"""

import functools
import math
from typing import ClassVar, NamedTuple

import numpy as np

from skyscat.arrays import Array, Arrays, Shape
from skyscat.baselines.descriptor import FlatBaseline
from skyscat.baselines.filtering import Bank, bank_of, convolve, frequencies, spectra_of, work_of, workspace
from skyscat.baselines.fourier import Plan, clear, new_line, padded, plan, read, transform, write
from skyscat.baselines.members import Group
from skyscat.baselines.statistics import Coordinates, Settings, Statistics, along, by_first_scale, scale_pairs
from skyscat.baselines.support import Support
from skyscat.errors import InputError, check_count
from skyscat.results.labels import Terms
from skyscat.results.panels import Panel
from skyscat.scattering.kernels.lanes import LANES, load, spread, sqrt, store, total, zeros
from skyscat.scattering.kernels.runtime import jobs, kernel, run
from skyscat.work import memory

MOST_DEGREE = 16  # the work grows as its square
_WIDTH = 1.5  # about the deviation of a wavelet's power along an axis, over its width
POWERS = (0.5, 1.0, 2.0)  # to which each modulus is raised
_SLAB_BYTES = 2**23  # the orders that go together stay in the last-level cache
_NO_WEIGHTS = np.empty((0, 0, 0), np.float32)


class Scattering3D(Statistics):
    """The scattering coefficients of cubes.

    With ``U[j, l](I)`` the root of the sum over m of ``|I * psi[j, l, m]|^2``:

    Attributes
    ----------
    S1
        ``[j, l, q]``: the mean of ``U[j, l](I) ** q``, for q = 1/2, 1 and 2.
    S2
        ``[pair, l, q]``: the mean of ``U[j2, l](U[j1, l](I)) ** q``; see `j1` and `j2`.
    coverage
        ``[j]``: the weight behind each scale, as a share of the cube.

    """

    kind = "wst3d"
    AXES: ClassVar = {"S1": ("j", "l", "q"), "S2": ("pair", "l", "q"), "coverage": ("j",)}
    COEFFICIENTS = ("S1", "S2")
    SCALE_AXIS = "j"

    @property
    def coordinates(self) -> Coordinates:
        """Scales, the wavelets' widths in voxels, degrees and powers."""
        scales, degrees = self.settings["scales"], np.arange(self.settings["max_degree"] + 1)
        return {
            **scale_pairs(scales),
            **along("j", width=2.0 ** np.arange(scales)),
            **along("l", l=degrees),
            **along("degree", degree=degrees[1:]),
            **along("q", q=np.array(POWERS)),
        }

    @property
    def lengths(self) -> Array:
        """The wavelength in voxels at which degree 4 responds most: for degree l, 2 pi widths / sqrt(l)."""
        return np.pi * self.width

    def _informative(self, name: str) -> Array | bool:
        return self.l[:, None] > 0  # degree 0 only smooths, and so repeats the mean at every scale

    def _features(self) -> Terms:
        if not self.settings["max_degree"]:
            raise InputError("features need max_degree of at least 1: degree 0 depends on the zero level")
        first, second = np.log2(self.S1[..., 1:, :]), np.log2(self.S2[..., 1:, :])
        level = np.log2(self.arrays["deviation"])[..., None, None, None] * self.q
        return {
            "S1": (first - level, ("j", "degree", "q")),
            "S2": (second - first[..., self.j1, :, :], ("pair", "degree", "q")),
        }

    def panels(self) -> list[Panel]:
        """Draw S1 for each degree, and S2 / S1 averaged over the degrees above 0, at q = 1."""
        q, x = POWERS.index(1), ("width (voxels)", self.width)
        first = self.S1[..., q]
        ratios = (self.S2[..., q] / first[..., self.j1, :])[..., min(self.l[-1], 1) :].mean(axis=-1)
        return [
            Panel("S1", *x, first.swapaxes(-1, -2), [f"l = {l}" for l in self.l]),
            Panel("S2 / S1", *x, *by_first_scale(ratios, len(self.j))),
        ]


class WST3D(FlatBaseline[Scattering3D]):
    """The wavelet scattering transform of cubes, to second order, with solid harmonic wavelets.

    Its features are log2 of S1 over the cube's deviation to the power q, and of S2 over S1. They
    leave out degree 0, a plain Gaussian, which passes the zero level.

    Parameters
    ----------
    scales
        The number of scales, of widths 1, 2, 4... voxels, up to the shortest side. Counting from
        0 to J gives ``scales=J + 1``. Default: widths up to an eighth of that side.
    max_degree
        The highest degree l of the harmonics.
    periodic
        Whether the cube wraps round.
    amplitude
        Add log2 of the deviation to the features. It depends on the field's unit.

    Examples
    --------
    >>> cube = np.random.default_rng(0).normal(size=(16, 16, 16))
    >>> skyscat.WST3D(scales=2, max_degree=2, periodic=True)(cube).S1.shape
    (2, 3, 3)

    """

    geometry = "3d"
    result = Scattering3D

    def __init__(
        self,
        scales: int | None = None,
        max_degree: int = 8,
        *,
        periodic: bool = False,
        amplitude: bool = False,
    ) -> None:
        self.scales = scales
        self.max_degree = max_degree
        self.periodic = periodic
        self.amplitude = amplitude

    def _resolve(self, shape: Shape) -> Settings:
        most = min(shape).bit_length()
        scales = max(most - 3, 1) if self.scales is None else self.scales
        scales = check_count(f"scales, for a cube of shape {shape},", scales, 1, most)
        box = Support(shape, None, self.periodic).box(_WIDTH * 2 ** (scales - 1))
        size = math.prod(box) * (56 if self.periodic else 56 + 4 * scales)
        memory.require(size, f"a cube of shape {shape}", "cut it into parts")
        return {"scales": scales, "max_degree": check_count("max_degree", self.max_degree, 0, MOST_DEGREE)}

    def _measure(self, group: Group, settings: Settings) -> Arrays:
        support, degrees = group.support, settings["max_degree"] + 1
        widths = [_WIDTH * 2**j for j in range(settings["scales"])]
        box = support.box(widths[-1])
        weights, coverage = zip(*(support.averaging(box, box, width) for width in widths), strict=True)
        count, scales, powers = len(group.values), len(widths), len(POWERS)
        first = np.empty((count, scales, degrees, powers))
        second = np.empty((count, scales * (scales - 1) // 2, degrees, powers))
        modulus = new_modulus(box)

        def scatter(spectrum: Array, j: int, l: int) -> Array:
            return mean_powers(spectrum, box, wavelet(box, j, l), weights[j], modulus)

        for i, spectrum in enumerate(spectra_of(support.completed(group.values, box), box, box)):
            origin = box[0] // 2, 0, box[2] // 2, box[1] // 2  # kz, the real part, kx, ky
            spectrum[origin] += group.mean[i] / group.deviation[i]  # only degree 0 sees it
            for l in range(degrees):
                pair = 0
                for j1 in range(scales):
                    first[i, j1, l] = scatter(spectrum, j1, l)
                    if j1 + 1 == scales:
                        break
                    if l:  # a smoothed field, unlike a wavelet's modulus, has no dents at holes
                        mean = first[i, j1, l, POWERS.index(1)]
                        support.mend(modulus[None, ..., : box[2]], mean, box, widths[j1])
                    envelope = spectra_of(modulus[None], box, extent_of(box, j1 + 1, l))[0]
                    for j2 in range(j1 + 1, scales):
                        second[i, pair, l] = scatter(envelope, j2, l)
                        pair += 1
        units = group.deviation[:, None, None, None] ** np.array(POWERS)
        return {"S1": first * units, "S2": second * units, "coverage": np.array(coverage)}


class Profile(NamedTuple):
    """The factor of a wavelet that depends on kz.

    Attributes
    ----------
    axial
        ``[kz, 3]``: kz, its square and its Gaussian.
    radial
        ``[kx, ky]``: kx^2 + ky^2, laid out as a band.
    steps
        ``[m, n, 2]``: a and b in Q[n] = a kz Q[n - 1] - b k^2 Q[n - 2], for n from m + 1 to l.

    """

    axial: Array
    radial: Array
    steps: Array


class Wavelet(NamedTuple):
    """All the orders of one scale and degree: their factors, and ``|m|`` for each of `planes`."""

    profile: Profile
    planes: Bank
    orders: Array


def extent_of(box: Shape, scale: int, degree: int) -> Shape:
    """Count the frequencies along each axis at which a wavelet is above about 1e-6 of its peak."""
    highest = (5.3 + 0.8 * math.sqrt(degree)) / 2**scale
    return tuple(min(2 * max(math.floor(highest * n / (2 * np.pi)), 2) + 1, n) for n in box)


def _amplitude(l: int, m: int) -> float:
    """Give the wavelet's constant, which is kymatio's, times the spherical harmonic's Q[m, m]."""
    if l == 0:
        return 1.0
    if l % 2:
        divisor = 2 ** ((l + 3) / 2) * math.sqrt(np.pi * (2 * l + 1)) * math.factorial((l + 1) // 2)
    else:
        divisor = 2 * np.pi * math.sqrt(l + 0.5) * math.prod(range(1, l + 2, 2))
    sectoral = math.prod((2 * n + 1) / (2 * n) for n in range(1, m + 1)) / (4 * np.pi)
    return float((2 * np.pi) ** 1.5 / divisor * math.sqrt(sectoral))


@functools.lru_cache(maxsize=160)
def wavelet(box: Shape, scale: int, degree: int) -> Wavelet:
    """Prepare the wavelets of width ``2**scale``."""
    extent = extent_of(box, scale, degree)
    kz, ky, kx = (2 * np.pi * 2**scale * frequencies(count) / n for count, n in zip(extent, box, strict=True))
    across = kx + 1j * ky[:, None]
    # For a real field, m and -m give the same modulus, unless the wavelet reaches the unpaired
    # Nyquist frequency. Only the finest does.
    orders = np.arange(-degree if scale == 0 else 0, degree + 1)
    planes = np.empty((len(orders), *across.shape), np.complex64)
    for plane, m in zip(planes, orders.tolist(), strict=True):
        amplitude = _amplitude(degree, abs(m)) * (math.sqrt(2) if scale and m else 1)
        plane[:] = amplitude * (across if m > 0 else across.conj()) ** abs(m) * _gaussian(abs(across))
    steps = np.zeros((degree + 1, degree + 1, 2), np.float32)
    for m in range(degree):
        n = np.arange(m + 1, degree + 1)
        a = np.sqrt((4 * n**2 - 1) / (n**2 - m**2))
        steps[m, m + 1 :, 0], steps[m, m + 2 :, 1] = a, a[1:] / a[:-1]
    axial = np.stack([kz, kz**2, _gaussian(kz)], axis=1).astype(np.float32)
    radial = bank_of(abs(across[None]) ** 2).bands[0, 0]
    return Wavelet(Profile(axial, radial, steps), bank_of(planes), abs(orders))


def _gaussian(k: Array) -> Array:
    return np.where(abs(k) < 11, np.exp(-(k**2) / 2), 0)  # subnormal numbers are slow


def new_modulus(box: Shape) -> Array:
    """Allocate the array that `mean_powers` fills."""
    return np.empty((*box[:2], padded(box[2])), np.float32)


def mean_powers(spectrum: Array, box: Shape, psi: Wavelet, weights: Array | None, modulus: Array) -> Array:
    """Set `modulus` to the root of the sum over m of ``|cube * psi[m]|^2``, and average its `POWERS`.

    `spectrum` is ``[kz, part, kx, ky]``, and `weights` sum to one.
    """
    along_z, along_y, along_x = map(plan, box)
    slab, count = (box[0], 2, *psi.profile.radial.shape), len(psi.orders)
    slabs = np.empty((min(max(_SLAB_BYTES // (4 * math.prod(slab)), 1), count), *slab), np.float32)
    for first in range(0, count, len(slabs)):
        orders = psi.orders[first : first + len(slabs)]
        some = slabs[: len(orders)]
        run(_along_z, spectrum, psi.profile, orders, along_z, some, work=2 * some.size)
        run(_add_planes, some, psi.planes, first, along_y, along_x, modulus, work=work_of(len(some), box))
    sums = np.empty((box[0], len(POWERS)))
    run(_roots, modulus, _NO_WEIGHTS if weights is None else weights, sums, work=2 * modulus.size)
    return np.asarray(sums.sum(axis=0) / (math.prod(box) if weights is None else 1))


@kernel
def _along_z(
    counter: Array, spectrum: Array, profile: Profile, orders: Array, along_z: Plan, slabs: Array
) -> None:
    """Multiply by the profile and transform along z, into the bands ``slabs[order, z]``."""
    axial, radial, steps = profile
    depth, width, height = len(along_z.places), radial.shape[0], radial.shape[1] - LANES
    z0 = len(spectrum) // 2 - len(axial) // 2
    x0, y0 = spectrum.shape[2] // 2 - width // 2, (spectrum.shape[3] - LANES) // 2 - height // 2
    places = along_z.places[np.arange(len(axial)) - len(axial) // 2]
    line, spare = new_line(depth), new_line(depth)
    for job in jobs(counter, width * len(orders)):
        x, which = divmod(job, len(orders))
        m = orders[which]
        for y in range(0, height, LANES):
            clear(line)
            for z in range(len(axial)):
                kz, square = axial[z, 0], load(radial, (x, y), 1) + axial[z, 1]
                before, factor = zeros(line, 1), spread(axial, (z, 2), 1)
                for n in range(m + 1, len(steps)):
                    before, factor = factor, factor * (steps[m, n, 0] * kz) - before * steps[m, n, 1] * square
                real = load(spectrum, (z0 + z, 0, x0 + x, y0 + y), 1)
                imag = load(spectrum, (z0 + z, 1, x0 + x, y0 + y), 1)
                write(line, places[z], real * factor, imag * factor)
            transform(line, along_z, spare)
            for z in range(depth):
                real, imag = read(line, z)
                store(slabs, (which, z, 0, x, y), real)
                store(slabs, (which, z, 1, x, y), imag)


@kernel
def _add_planes(
    counter: Array, slabs: Array, planes: Bank, first: int, along_y: Plan, along_x: Plan, power: Array
) -> None:
    """Finish the convolutions of the orders from `first`, and add their squared moduli to `power`."""
    work = workspace(along_y, along_x)
    for z in jobs(counter, len(power)):
        for which in range(len(slabs)):
            convolve(slabs[which, z], planes, first + which, along_y, along_x, work)
            for i, strip in enumerate(work.strips):
                transform(strip, along_y, work.spare)
                for y in range(len(strip)):
                    real, imag = read(strip, y)
                    before = load(power, (z, y, i * LANES), 1) if first + which else zeros(power, 1)
                    store(power, (z, y, i * LANES), before + real * real + imag * imag)


@kernel
def _roots(counter: Array, power: Array, weights: Array, sums: Array) -> None:
    """Replace `power` by its root, and sum the `POWERS` of that over each plane."""
    for z in jobs(counter, len(power)):
        half = one = two = zeros(power, 1)
        for y in range(power.shape[1]):
            for x in range(0, power.shape[2], LANES):
                square = load(power, (z, y, x), 1)
                modulus = sqrt((square,))
                store(power, (z, y, x), modulus)
                weight = load(weights, (z, y, x), 1) if len(weights) else zeros(power, 1) + 1
                half, one, two = (
                    half + sqrt((modulus,)) * weight,
                    one + modulus * weight,
                    two + square * weight,
                )
        sums[z, 0], sums[z, 1], sums[z, 2] = total(half), total(one), total(two)
