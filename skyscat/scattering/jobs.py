"""Running a batch: resolving the defaults, checking the memory, and assembling the result."""

import math

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError, check_count
from skyscat.maps.missing import present_in
from skyscat.scattering.batches import Batch
from skyscat.scattering.estimates import Arrays, Job, at_finest_scale, estimate
from skyscat.scattering.geometry.base import CACHE_BYTES, Geometry
from skyscat.scattering.geometry.flat import KERNEL_SIZE, MOST_PIXELS, Flat
from skyscat.scattering.geometry.footprint import Footprint, PixelList
from skyscat.scattering.geometry.sphere import Sphere
from skyscat.scattering.jackknife import Jackknife, choose_jackknife
from skyscat.scattering.kernels.lanes import LANES
from skyscat.scattering.pieces import pieces
from skyscat.scattering.room import COVER_CHANNELS, held_pixels, patch_pixels, working_bytes
from skyscat.scattering.settings import Settings
from skyscat.sphere import healpix
from skyscat.sphere.resampling import by_parents
from skyscat.work import memory
from skyscat.work.threads import blockwise

CELL_SIDE = 4  # pixels along a cell's side at its coarsest default scale: a wavelet just fits

_OUTLINE_NSIDE = 512  # at which a whole sky's weights are fine enough to choose a jackknife's regions
_PIECE_BYTES = 2**26  # larger pieces leave the processor's cache, and gain nothing
_TILE_BYTES, _FOLDED_BYTES = 80, 20  # of tables for each pixel, about: on a footprint, and on the sphere
_TAP_COPIES = 20 / 3  # numbers in foscat's tables for each tap and orientation, as measured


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
    return Flat(size, settings.orientations, settings.dtype, spin)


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


def _needed_bytes(job: Job, batch: Batch) -> tuple[float, float]:
    """Estimate the bytes that each map takes while it is worked on, and all the rest."""
    settings, geometry = job.settings, job.geometry
    pixels = held_pixels(geometry) / batch.ranks.size
    crossed = any(x != y for x, y in batch.pairs)
    copies = len(batch.fields) * settings.doubled + crossed  # in float64, with a temporary
    working = working_bytes(geometry, pixels, batch.spins) + 16 * pixels * copies

    scales, angles = settings.scales, settings.orientations
    orders = sum(len(set(pair)) for pair in batch.pairs)  # a cross has S3 and S4 both ways round
    sums = 16 * orders * (math.comb(scales + 2, 3) * angles**3 + math.comb(scales + 1, 2) * angles**2)
    kept = sums * (geometry.region_count(job.divisions) if job.divisions else 1)
    return working + 3 * kept, _table_bytes(job, pixels) + 8 * sums + kept * len(batch.picks[0])


def _table_bytes(job: Job, pixels: float) -> float:
    """Estimate the tables that are cached, and those of the patch that is being built."""
    settings, in_patch = job.settings, patch_pixels(job.geometry, pixels)
    stencil = 0.0
    if settings.wavelet == "foscat" and settings.nside:  # each pixel has its own
        stencil = (
            _TAP_COPIES * settings.orientations * settings.kernel_size**2 * np.dtype(settings.dtype).itemsize
        )
    if isinstance(job.geometry, Footprint):
        cached = building = _TILE_BYTES + stencil
    else:
        cached, building = _FOLDED_BYTES + stencil / LANES, 1.5 * _FOLDED_BYTES + 2 * stencil / LANES
    return min(CACHE_BYTES, pixels * cached) + in_patch * building


def piece_size(job: Job, batch: Batch, *, backwards: bool = False) -> int:
    """Choose how many fields to work on at once.

    Raises
    ------
    TooLargeError
        If not even one fits in memory.

    """
    each, rest = _needed_bytes(job, batch)
    if backwards:  # every patch is kept, and the gradient has a few copies
        channels = len(batch.fields) * (2 + 2 * job.settings.orientations) + 2 * COVER_CHANNELS
        each += held_pixels(job.geometry) * (channels * np.dtype(job.settings.dtype).itemsize + 24)
    memory.require(
        each + rest, "this transform", "use fewer scales, orientations or cells, or a lower resolution"
    )
    return max(int(_PIECE_BYTES // each), 1)


def run(
    job: Job, batch: Batch, foscat_options: dict[str, object], *, both_orders: bool
) -> list[tuple[Arrays, Arrays | None]]:
    """Give each pair's statistics for a whole batch, and their resamples along a first axis.

    Unless `both_orders`, a cross may lack S4P, the S4 of its fields the other way round.
    """
    settings, count = job.settings, len(batch.picks[0])
    most, wrapped = piece_size(job, batch), None
    if settings.engine == "foscat":
        from skyscat.scattering.foscat_engine import Foscat

        if any(batch.spins):
            return _by_foscats_spin(job, batch, foscat_options)
        wrapped = Foscat(job, batch, foscat_options)
        most = wrapped.bundle
        memory.require(sum(_needed_bytes(job, batch)) + wrapped.footprint(), "foscat", 'use engine="native"')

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
