"""Convolutions of images with banks of filters, through their spectra.

Spectra and filters are *bands*: float32 ``[part, kx, ky]``, whose parts are the real and, unless
it is zero, the imaginary one. Each axis is centred as by ``fftshift`` and may be cropped. The last
has one vector of padding, so that a load can start at any frequency.

The result may be taken on any grid: frequencies beyond it fold back, as in subsampling.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.baselines.fourier import (
    Plan,
    add,
    clear,
    new_line,
    padded,
    plan,
    read,
    transform,
    transpose,
    write,
)
from skyscat.scattering.kernels.lanes import LANES, load, sqrt, store, total, zeros
from skyscat.scattering.kernels.runtime import allocating_helper, helper, inlined, jobs, kernel, run

_NO_WEIGHTS, _NO_MODULI = np.empty((0, 0), np.float32), np.empty((0, 0, 0), np.float32)


class Bank(NamedTuple):
    """Filters ``[filter, part, kx, ky]``, and ``[filter, 4]``: the ranges of kx and ky that count."""

    bands: Array
    spans: Array

    @property
    def extent(self) -> tuple[int, int]:
        """The numbers of frequencies along y and x."""
        return self.bands.shape[3] - LANES, self.bands.shape[2]


def frequencies(size: int) -> Array:
    """Give the cycles per box along one axis of a band."""
    return np.arange(size) - size // 2


def bank_of(filters: Array) -> Bank:
    """Lay out real or complex filters ``[filter, ky, kx]``, given at `frequencies`."""
    count, height, width = filters.shape
    parts = (filters.real, filters.imag) if np.iscomplexobj(filters) else (filters,)
    bands = np.zeros((count, len(parts), width, height + LANES), np.float32)
    for i, part in enumerate(parts):
        bands[:, i, :, :height] = part.swapaxes(1, 2)
    spans = np.zeros((count, 4), np.int64)
    for span, used in zip(spans, filters != 0, strict=True):
        kx, ky = frequencies(width)[used.any(axis=0)], frequencies(height)[used.any(axis=1)]
        if len(kx):
            span[:] = kx[0], kx[-1] + 1, ky[0], ky[-1] + 1
    return Bank(bands, spans)


class Workspace(NamedTuple):
    """A thread's arrays. `strips` is the result, ``[x // 16, y, 2, x % 16]``: zero beyond the grid."""

    strips: Array
    line: Array
    tile: Array
    spare: Array


@allocating_helper
def workspace(along_y: Plan, along_x: Plan) -> Workspace:
    """Allocate what `convolve` needs for a grid."""
    height, width = len(along_y.places), len(along_x.places)
    count = -(-width // LANES)
    strips = new_line(count * height)[: count * height].reshape(count, height, 2, LANES)
    tile = new_line(LANES).reshape(2, LANES, LANES)
    return Workspace(strips, new_line(width), tile, new_line(max(height, width)))


@inlined
def _product(spectrum: Array, band: Array, kx: int, ky: int) -> Any:
    """Multiply a spectrum by a filter, at 16 frequencies from `ky`."""
    x, y = kx + spectrum.shape[1] // 2, ky + (spectrum.shape[2] - LANES) // 2
    real, imag = load(spectrum, (0, x, y), 1), load(spectrum, (1, x, y), 1)
    x, y = kx + band.shape[1] // 2, ky + (band.shape[2] - LANES) // 2
    cos = load(band, (0, x, y), 1)
    if len(band) == 1:
        return real * cos, imag * cos
    sin = load(band, (1, x, y), 1)
    return real * cos - imag * sin, real * sin + imag * cos


@helper
def convolve(spectrum: Array, bank: Bank, which: int, along_y: Plan, along_x: Plan, work: Workspace) -> None:
    """Filter a spectrum, and leave the transforms along y to be done, a strip at a time.

    The caller does them with `transform`, and uses each strip while it is in the cache.
    """
    strips, line, tile, spare = work
    band, span = bank.bands[which], bank.spans[which]
    height, width = len(along_y.places), len(along_x.places)
    rows, columns = spectrum.shape[1], spectrum.shape[2] - LANES
    x0, x1 = max(span[0], -(rows // 2)), min(span[1], (rows + 1) // 2)
    y0, y1 = max(span[2], -(columns // 2)), min(span[3], (columns + 1) // 2)
    for strip in range(len(strips)):
        clear(strips[strip])
    for ky in range(y0, y1, LANES):
        clear(line)
        k = x0 % width
        for kx in range(x0, x1):
            real, imag = _product(spectrum, band, kx, ky)
            add(line, along_x.places[k], real, imag)
            k = k + 1 if k + 1 < width else 0
        transform(line, along_x, spare)
        first = ky % height
        for strip in range(len(strips)):
            transpose(line, strip * LANES, tile)
            target, k = strips[strip], first
            for i in range(min(LANES, y1 - ky)):
                add(target, along_y.places[k], load(tile, (0, i), 1), load(tile, (1, i), 1))
                k = k + 1 if k + 1 < height else 0


def work_of(convolutions: int, grid: tuple[int, ...]) -> int:
    """Estimate the vector operations of that many convolutions."""
    return 6 * convolutions * math.prod(grid[:-1]) * padded(grid[-1])


def mean_moduli(
    spectra: Array, bank: Bank, grid: tuple[int, ...], weights: Array | None, *, keep: bool
) -> tuple[Array, Array]:
    """Give ``[spectrum, filter]``: the mean modulus of each convolution; and if `keep`, the moduli.

    `weights`, ``[y, padded x]``, sum to one. The moduli are ``[spectrum * filter, y, padded x]``.
    """
    means = np.empty((len(spectra), len(bank.bands)))
    moduli = np.empty((means.size, grid[0], padded(grid[1])), np.float32) if keep else _NO_MODULI
    arguments = (*map(plan, grid), _NO_WEIGHTS if weights is None else weights, means.ravel(), moduli)
    run(_sum_moduli, spectra, bank, *arguments, work=work_of(means.size, grid))
    return means / math.prod(grid) if weights is None else means, moduli


@kernel
def _sum_moduli(
    counter: Array,
    spectra: Array,
    bank: Bank,
    along_y: Plan,
    along_x: Plan,
    weights: Array,
    sums: Array,
    moduli: Array,
) -> None:
    work = workspace(along_y, along_x)
    for job in jobs(counter, len(sums)):
        source, which = divmod(job, len(bank.bands))
        convolve(spectra[source], bank, which, along_y, along_x, work)
        sums[job] = 0
        for i, strip in enumerate(work.strips):
            transform(strip, along_y, work.spare)
            partial = zeros(strip, 1)
            for y in range(len(strip)):
                real, imag = read(strip, y)
                modulus = sqrt((real * real + imag * imag,))
                if len(moduli):
                    store(moduli, (job, y, i * LANES), modulus)
                partial = partial + (modulus * load(weights, (y, i * LANES), 1) if len(weights) else modulus)
            sums[job] += total(partial)


def spectra_of(fields: Array, shape: tuple[int, ...], extent: tuple[int, ...]) -> Array:
    """Give the Fourier amplitudes of float32 images or cubes, at most `extent` along each axis.

    A library's threaded transform rounds differently for each number of threads. This one does not,
    and it skips the frequencies that are not wanted: with ducc0's, `WST2D` takes 10 to 25% longer.

    The last axis may be longer than in `shape`, by padding to whole vectors. Images
    ``[field, y, x]`` give ``[field, part, kx, ky]``, and cubes ``[field, kz, part, kx, ky]``.
    """
    if fields.shape[-1] % LANES:
        fields = np.pad(fields, [(0, 0)] * len(shape) + [(0, padded(shape[-1]) - shape[-1])])
    images = np.ascontiguousarray(fields).reshape(-1, *fields.shape[-2:])
    # The amplitude of k is sample -k of the inverse transform.
    *kz, ky, kx = (-frequencies(min(n, most)) % n for n, most in zip(shape, extent, strict=True))
    bands = np.empty((len(images), 2, len(kx), len(ky) + LANES), np.float32)
    plans, scale = map(plan, shape[-2:]), np.float32(1 / math.prod(shape))
    run(_of_images, images, *plans, ky, kx, scale, bands, work=work_of(len(fields), shape))
    if not kz:
        return bands
    planes = bands.reshape(len(fields), shape[0], *bands.shape[1:])
    cubes = np.zeros((len(fields), len(kz[0]), *bands.shape[1:]), np.float32)
    run(_along_depth, planes, plan(shape[0]), kz[0], cubes, work=planes.size)
    return cubes


@kernel
def _of_images(
    counter: Array,
    images: Array,
    along_y: Plan,
    along_x: Plan,
    ky: Array,
    kx: Array,
    scale: float,
    bands: Array,
) -> None:
    """Transform along y in strips, and then along x for each 16 of the samples `ky`."""
    strips, line, tile, spare = workspace(along_y, along_x)
    for job in jobs(counter, len(images)):
        for i, strip in enumerate(strips):
            for y in range(len(strip)):
                write(strip, along_y.places[y], load(images, (job, y, i * LANES), 1) * scale, zeros(strip, 1))
            transform(strip, along_y, spare)
        for x in range(len(kx)):  # the padding
            store(bands, (job, 0, x, len(ky)), zeros(bands, 1))
            store(bands, (job, 1, x, len(ky)), zeros(bands, 1))
        for first in range(0, len(ky), LANES):
            for i, strip in enumerate(strips):
                for k in range(LANES):
                    store(spare, (k,), load(strip, (ky[min(first + k, len(ky) - 1)],), 2))
                transpose(spare, 0, tile)
                for x in range(min(LANES, len(along_x.places) - i * LANES)):
                    write(line, along_x.places[i * LANES + x], load(tile, (0, x), 1), load(tile, (1, x), 1))
            transform(line, along_x, spare)
            for x in range(len(kx)):
                real, imag = read(line, kx[x])
                store(bands, (job, 0, x, first), real)
                store(bands, (job, 1, x, first), imag)


@kernel
def _along_depth(counter: Array, planes: Array, along_z: Plan, kz: Array, cubes: Array) -> None:
    """Transform the bands ``planes[cube, z]`` along z, and keep the samples `kz`."""
    count, depth, _, width, height = planes.shape
    line, spare = new_line(depth), new_line(depth)
    for job in jobs(counter, count * width):
        cube, x = divmod(job, width)
        for y in range(0, height - LANES, LANES):
            for z, place in enumerate(along_z.places):
                write(line, place, load(planes, (cube, z, 0, x, y), 1), load(planes, (cube, z, 1, x, y), 1))
            transform(line, along_z, spare)
            for z, sample in enumerate(kz):
                real, imag = read(line, sample)
                store(cubes, (cube, z, 0, x, y), real)
                store(cubes, (cube, z, 1, x, y), imag)
