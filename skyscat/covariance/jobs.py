"""Running a batch: resolving the defaults, checking the memory, and assembling the result."""

import math

import numpy as np

from skyscat import healpix, memory
from skyscat.arrays import Array
from skyscat.covariance.batches import Batch
from skyscat.covariance.estimates import Arrays, Job, at_finest_scale, estimate
from skyscat.covariance.jackknife import Jackknife, choose_jackknife
from skyscat.covariance.pieces import pieces
from skyscat.covariance.settings import Settings
from skyscat.errors import InputError, check_count
from skyscat.geometry.base import CACHE_BYTES, Geometry
from skyscat.geometry.footprint import Footprint, PixelList
from skyscat.geometry.grid import KERNEL_SIZE, MOST_PIXELS, Grid
from skyscat.geometry.sphere import BAND_ROWS, Sphere
from skyscat.io.resampling import by_parents
from skyscat.kernels.lanes import LANES
from skyscat.kernels.tables import WEIGHTS
from skyscat.missing import present_in
from skyscat.parallel import blockwise

CELL_SIDE = 4  # pixels along a cell's side at its coarsest default scale: a wavelet just fits

_OUTLINE_NSIDE = 512  # at which a whole sky's weights are fine enough to choose a jackknife's regions
_PIECE_BYTES = 2**24  # larger pieces leave the processor's cache, and gain nothing
_TILE_BYTES = 80  # of a footprint's tables for each pixel, about


def geometry_for(settings: Settings, nest: bool, spin: bool = False, pixels: Array | None = None) -> Geometry:
    """Give the geometry of the finest scale, for a whole field or for some `pixels` of the sphere.

    With `spin`, it also takes Q and U.
    """
    factor = 2 if settings.doubled else 1
    if settings.nside:
        nside = healpix.check_nside(settings.nside * factor, sparse=pixels is not None)
        options = nest, settings.orientations, settings.wavelet, settings.kernel_size, settings.dtype, spin
        if pixels is None:
            return Sphere(nside, *options)
        listed = PixelList.of(settings.nside, pixels)
        return Footprint(nside, *options, listed=listed.doubled() if settings.doubled else listed)
    size = tuple(n * factor for n in settings.shape)
    if math.prod(size) > MOST_PIXELS:
        raise InputError(f"the shape {settings.shape} is above the limit of {MOST_PIXELS // factor} values")
    return Grid(size, settings.orientations, settings.dtype, spin)


def count_scales(settings: Settings, wanted: int | None) -> int:
    """Check a number of scales, or choose one."""
    if settings.nside:
        side = settings.nside * (2 if settings.doubled else 1)
        if settings.cells and settings.cells > settings.nside:
            raise InputError(
                f"cells of nside {settings.cells} are smaller than the pixels of nside {settings.nside}"
            )
        most = (side // (settings.cells or 1)).bit_length()
        usual = max((side // (settings.cells * CELL_SIDE)).bit_length(), 1) if settings.cells else most
    else:
        side = geometry_for(settings, True).side(0)
        most = (side // KERNEL_SIZE).bit_length()
        if not most:
            raise InputError(f"the shape {settings.shape} is too small for the wavelet")
        span = settings.shape[0] if settings.doubled else side - KERNEL_SIZE
        usual = min(max(span.bit_length() - 2, 1), most)
    return usual if wanted is None else check_count("scales, for a field of this size,", wanted, 1, most)


def jackknife_divisions(settings: Settings, batch: Batch, wanted: bool | int) -> Jackknife:
    """Check the number of divisions that make a jackknife's regions, or choose one."""
    weight = blockwise(present_in, batch.fields[0][0])
    if batch.masks is not None:
        weight = blockwise(np.multiply, weight, batch.masks[0])
    if batch.nest and batch.pixels is None and (settings.nside or 0) > _OUTLINE_NSIDE:
        each = batch.shape[0] // healpix.count(_OUTLINE_NSIDE)
        weight = by_parents(lambda children: children.mean(axis=1), weight, each)
    geometry = geometry_for(settings, batch.nest, pixels=batch.pixels)
    return choose_jackknife(geometry, wanted, batch.ranks.joined(weight))


def _held_pixels(geometry: Geometry) -> int:
    return geometry.listed.tiled_size() if isinstance(geometry, Footprint) else math.prod(geometry.shape(0))


def footprint(job: Job, batch: Batch) -> tuple[float, float]:
    """Estimate the bytes that each field takes while it is worked on, and all the rest."""
    settings, geometry = job.settings, job.geometry
    pixels = _held_pixels(geometry) / batch.ranks.size
    sides, size = len(batch.fields), np.dtype(settings.dtype).itemsize
    held = min(pixels, 1.5 * BAND_ROWS * LANES) if settings.nside else 1.2 * pixels
    channels = sides * (1 + settings.orientations) + np.count_nonzero(batch.spins)
    cover, crossed = WEIGHTS + 1, any(x != y for x, y in batch.pairs)
    working = size * (held * (2 * channels + cover) + 0.4 * pixels * (channels + cover))
    working += pixels * (size + 16 * (sides * settings.doubled + crossed))
    scales, count = settings.scales, settings.orientations
    orders = sum(len(set(pair)) for pair in batch.pairs)  # a cross has S3 and S4 both ways round
    sums = 16 * orders * (math.comb(scales + 2, 3) * count**3 + math.comb(scales + 1, 2) * count**2)
    kept = sums * (geometry.region_count(job.divisions) if job.divisions else 1)
    per_row = (
        240 * count * settings.kernel_size**2 / 9 * size / 4
        if settings.wavelet == "foscat" and settings.nside
        else 0
    )
    tables = min(CACHE_BYTES, pixels * (20 + per_row / LANES)) + held * (30 + 2 * per_row / LANES)
    if isinstance(geometry, Footprint):
        tables = min(CACHE_BYTES, pixels * (_TILE_BYTES + per_row)) + held * (_TILE_BYTES + per_row)
    return working + 3 * kept, tables + 8 * sums + kept * len(batch.picks[0])


def piece_size(job: Job, batch: Batch, *, backwards: bool = False) -> int:
    """Choose how many fields to work on at once.

    Raises
    ------
    TooLargeError
        If not even one fits in memory.

    """
    each, rest = footprint(job, batch)
    if backwards:  # every patch is kept, and the gradient has a few copies
        channels = len(batch.fields) * (2 + 2 * job.settings.orientations) + 2 * (WEIGHTS + 1)
        each += _held_pixels(job.geometry) * (channels * np.dtype(job.settings.dtype).itemsize + 24)
    memory.require(
        each + rest, "this transform", "use fewer scales, orientations or cells, or a lower resolution"
    )
    return max(int(_PIECE_BYTES * 4 // each), 1)


def run(
    job: Job, batch: Batch, foscat_options: dict[str, object], *, both_orders: bool
) -> list[tuple[Arrays, Arrays | None]]:
    """Give each pair's statistics for a whole batch, and their resamples along a first axis.

    Unless `both_orders`, a cross may lack S4P, the S4 of its fields the other way round.
    """
    settings, count = job.settings, len(batch.picks[0])
    most, wrapped = piece_size(job, batch), None
    if settings.engine == "foscat":
        from skyscat.covariance.foscat_engine import Foscat

        if any(batch.spins):
            return _by_foscats_spin(job, batch, foscat_options)
        wrapped = Foscat(job, batch, foscat_options)
        most = wrapped.bundle
        memory.require(sum(footprint(job, batch)) + wrapped.footprint(), "foscat", 'use engine="native"')

    outputs: list[tuple[Arrays, Arrays]] = [({}, {}) for _ in batch.pairs]
    joint = wrapped is not None and wrapped.bundle > 1
    for piece in pieces(batch, most, settings.dtype, weightings=wrapped is None, joint=joint):
        fine = at_finest_scale(job, piece)
        for pair, output, (full, partial) in zip(
            batch.pairs, outputs, estimate(job, fine, batch.pairs), strict=True
        ):
            if wrapped:
                full = wrapped.replacing(full, piece.of_pair(pair), fine.of_pair(pair), both_orders)
            _place(full, piece.results, count, output[0])
            _place(partial or {}, piece.results, count, output[1])

    def shaped(array: Array, regions: bool) -> Array:
        return array.reshape(*batch.leading, *array.shape[1 if regions else 2 :])

    return [
        (
            {name: shaped(a, bool(settings.cells)) for name, a in full.items()},
            {name: np.moveaxis(shaped(a, True), len(batch.leading), 0) for name, a in partial.items()}
            or None,
        )
        for full, partial in outputs
    ]


def _by_foscats_spin(
    job: Job, batch: Batch, options: dict[str, object]
) -> list[tuple[Arrays, Arrays | None]]:
    """Do `run` for the Q and U of one field, which foscat takes as a batch of two and turns into E and B."""
    of_q = batch.picks[0]
    picks = [np.c_[2 * of_q, 2 * of_q + 1].ravel(), *(pick.repeat(2) for pick in batch.picks[2:])]
    values = np.stack(batch.fields, axis=1).reshape(2 * len(batch.fields[0]), -1)
    both = batch._replace(
        fields=[values], spins=[0], picks=picks, leading=(*batch.leading, 2), pairs=((0, 0),)
    )
    ((arrays, _),) = run(job, both, options | {"spin": 2}, both_orders=False)
    arrays["S0"][:] = 0
    axis = len(batch.leading)
    return [({name: array.take(x, axis) for name, array in arrays.items()}, None) for x, _ in batch.pairs]


def _place(arrays: Arrays, places: Array, count: int, output: Arrays) -> None:
    """Write a piece's arrays ``[map, weighting, ...]`` at their `places` among `count` results."""
    for name, array in arrays.items():
        if places.size == count:
            output[name] = array.reshape(count, *array.shape[2:])
        else:
            output.setdefault(name, np.empty((count, *array.shape[2:]), array.dtype))
            output[name][places] = array
