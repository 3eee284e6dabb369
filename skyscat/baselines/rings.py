"""Sums over triangles, through convolutions with rings that turn in phase."""

import functools
import math
from collections.abc import Iterable, Iterator

import numpy as np
from ducc0 import fft

from skyscat._typing import Array
from skyscat.baselines.filtering import Bank, Workspace, bank_of, convolve, work_of, workspace
from skyscat.baselines.forward import spectra_of
from skyscat.baselines.fourier import Plan, new_line, padded, plan, read, transform
from skyscat.baselines.support import Shape
from skyscat.errors import InputError
from skyscat.kernels.lanes import LANES, load, total, zeros
from skyscat.kernels.runtime import jobs, kernel, run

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
