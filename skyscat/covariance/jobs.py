"""Running a batch: resolving the defaults, checking the memory, and assembling the result."""

import math

import numpy as np

from skyscat import memory
from skyscat.arrays import Array
from skyscat.covariance.coefficients import Coefficients
from skyscat.covariance.estimates import LEAST_SIDE, Arrays, Job, at_finest_scale, estimate
from skyscat.covariance.inputs import Batch
from skyscat.covariance.pieces import pieces
from skyscat.covariance.settings import Settings
from skyscat.errors import InputError, check_count
from skyscat.geometry.base import CACHE_BYTES, Geometry
from skyscat.geometry.grid import KERNEL_SIZE, MOST_PIXELS, Grid
from skyscat.geometry.sphere import BAND_ROWS, Sphere
from skyscat.healpix import check_nside
from skyscat.kernels.lanes import LANES
from skyscat.kernels.tables import WEIGHTS
from skyscat.missing import is_missing

CELL_SIDE = 4  # pixels along a cell's side at its coarsest default scale: a wavelet just fits

_PIECE_BYTES = 2**24  # larger pieces leave the processor's cache, and gain nothing
_REGIONS = 10, 100  # for a jackknife: the fewest, and as many as help
_REGION_SIDE = 32  # in pixels, if that leaves enough regions


def geometry_for(settings: Settings, nest: bool) -> Geometry:
    """Give the geometry of the finest scale."""
    factor = 2 if settings.doubled else 1
    if settings.nside:
        nside = check_nside(settings.nside * factor)
        return Sphere(
            nside, nest, settings.orientations, settings.wavelet, settings.kernel_size, settings.dtype
        )
    size = tuple(n * factor for n in settings.shape)
    if math.prod(size) > MOST_PIXELS:
        raise InputError(f"the shape {settings.shape} is above the limit of {MOST_PIXELS // factor} values")
    return Grid(size, settings.orientations, settings.dtype)


def count_scales(settings: Settings, wanted: int | None) -> int:
    """Check a number of scales, or choose one."""
    side = geometry_for(settings, True).side(0)
    if settings.nside:
        if settings.cells and settings.cells > settings.nside:
            raise InputError(
                f"cells of nside {settings.cells} are smaller than the pixels of nside {settings.nside}"
            )
        most = (side // (settings.cells or 1)).bit_length()
        usual = max((side // (settings.cells * CELL_SIDE)).bit_length(), 1) if settings.cells else most
    else:
        most = (side // KERNEL_SIZE).bit_length()
        if not most:
            raise InputError(f"the shape {settings.shape} is too small for the wavelet")
        span = settings.shape[0] if settings.doubled else side - KERNEL_SIZE
        usual = min(max(span.bit_length() - 2, 1), most)
    return usual if wanted is None else check_count("scales, for a field of this size,", wanted, 1, most)


def jackknife_divisions(settings: Settings, batch: Batch, wanted: bool | int) -> int:
    """Check the number of divisions that make a jackknife's regions, or choose one."""
    side = settings.nside or min(settings.shape)
    if wanted is not True:
        count = check_count("jackknife", wanted, 1 if settings.nside else 2, max(side // LEAST_SIDE, 1))
        return check_nside(count) if settings.nside else count
    seen = ~is_missing(batch.fields[0][0]) & (True if batch.masks is None else batch.masks[0] > 0)
    base, axes = (12, 2) if settings.nside else (1, len(settings.shape))
    fewest, ample = ((n / base / max(seen.mean(), 1e-6)) ** (1 / axes) for n in _REGIONS)
    count = max(min(max(min(ample, side // _REGION_SIDE), math.ceil(fewest)), side // LEAST_SIDE), 1)
    return 2 ** round(math.log2(count)) if settings.nside else max(round(count), 2)


def footprint(job: Job, batch: Batch) -> tuple[float, float]:
    """Estimate the bytes that each field takes while it is worked on, and all the rest."""
    settings, geometry, jackknife, _ = job
    pixels, sides, size = math.prod(geometry.shape(0)), len(batch.fields), np.dtype(settings.dtype).itemsize
    held = min(pixels, 1.5 * BAND_ROWS * LANES) if settings.nside else 1.2 * pixels
    channels, cover = sides * (1 + settings.orientations), WEIGHTS + 1
    working = size * (held * (2 * channels + cover) + 0.4 * pixels * (channels + cover))
    working += pixels * (size + 8 * sides * (2 * settings.doubled + sides - 1))
    scales, count = settings.scales, settings.orientations
    sums = 16 * math.comb(scales + 2, 3) * count**3 + 16 * sides * math.comb(scales + 1, 2) * count**2
    cuts = settings.cells or jackknife
    kept = sums * (geometry.region_count(cuts) if cuts else 1)
    per_row = (
        240 * count * settings.kernel_size**2 / 9 * size / 4
        if settings.wavelet == "foscat" and settings.nside
        else 0
    )
    tables = min(CACHE_BYTES, pixels * (20 + per_row / LANES)) + held * (30 + 2 * per_row / LANES)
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
        each += math.prod(job.geometry.shape(0)) * (channels * np.dtype(job.settings.dtype).itemsize + 24)
    memory.require(
        each + rest, "this transform", "use fewer scales, orientations or cells, or a lower resolution"
    )
    return max(int(_PIECE_BYTES * 4 // each), 1)


def run(job: Job, batch: Batch, foscat_options: dict[str, object]) -> Coefficients:
    """Compute the coefficients of a whole batch."""
    settings, count = job.settings, len(batch.picks[0])
    most, wrapped = piece_size(job, batch), None
    if settings.engine == "foscat":
        from skyscat.covariance.foscat_engine import Foscat

        wrapped = Foscat(job, batch, foscat_options)
        most = wrapped.bundle
        memory.require(sum(footprint(job, batch)) + wrapped.footprint(), "foscat", 'use engine="native"')

    outputs: tuple[Arrays, Arrays] = {}, {}
    joint = wrapped is not None and wrapped.bundle > 1
    for piece in pieces(batch, most, settings.dtype, weightings=wrapped is None, joint=joint):
        fine = at_finest_scale(job, piece)
        estimates = estimate(job, fine)
        if wrapped:
            estimates[0].update(wrapped.statistics(piece, fine))
        for output, arrays in zip(outputs, estimates, strict=True):
            for name, array in (arrays or {}).items():
                if piece.results.size == count:
                    output[name] = array.reshape(count, *array.shape[2:])
                else:
                    output.setdefault(name, np.empty((count, *array.shape[2:]), array.dtype))
                    output[name][piece.results] = array

    def shaped(array: Array, regions: bool) -> Array:
        return array.reshape(*batch.leading, *array.shape[1 if regions else 2 :])

    full, partial = outputs
    if not full["sky_fraction"].any():
        raise InputError("no sky is left: every pixel is masked or missing, or too near one that is")
    settings = wrapped.settings if wrapped else settings
    resamples = None
    if partial:
        arrays = {name: np.moveaxis(shaped(a, True), len(batch.leading), 0) for name, a in partial.items()}
        resamples = Coefficients(**{"S3P": None, **arrays}, settings=settings)  # type: ignore[arg-type]
    arrays = {name: shaped(a, bool(settings.cells)) for name, a in full.items()}
    return Coefficients(**{"S3P": None, **arrays}, settings=settings, resamples=resamples)  # type: ignore[arg-type]
