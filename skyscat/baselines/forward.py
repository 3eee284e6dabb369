"""The spectra of images and cubes, as the bands that `filtering` takes.

A library's threaded transform rounds differently for each number of threads. This one does not,
and it skips the frequencies that are not wanted.
"""

import math

import numpy as np

from skyscat._typing import Array
from skyscat.baselines.filtering import frequencies, work_of, workspace
from skyscat.baselines.fourier import Plan, new_line, padded, plan, read, transform, transpose, write
from skyscat.kernels.lanes import LANES, load, store, zeros
from skyscat.kernels.runtime import jobs, kernel, run


def spectra_of(fields: Array, shape: tuple[int, ...], extent: tuple[int, ...]) -> Array:
    """Give the Fourier amplitudes of float32 images or cubes, at most `extent` along each axis.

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
