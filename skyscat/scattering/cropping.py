"""Choosing between the whole sphere and a list of pixels, whichever makes the cascade cheaper."""

import functools

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.maps.fields import Field
from skyscat.scattering.geometry.footprint import PixelList
from skyscat.scattering.settings import Settings
from skyscat.sphere import healpix
from skyscat.work.ranks import ALONE
from skyscat.work.threads import blockwise, by_blocks

LEAST_NSIDE = 256  # below which the whole sphere costs less than a few blocks of tiles
MOST_SKY = 0.25  # share of the sky, with the overhang of its tiles, up to which a list costs less

_RUN = 64  # pixels in a row that are kept or dropped together, so that like masks share their tables
_SAMPLE = 4093  # pixels that tell how much of the sky is seen; a prime, to be in step with no pattern


def cropped(field: Field, settings: Settings) -> tuple[Field, Array | None]:
    """Give a field on the pixels that the cascade is to take, and where those lie in the given arrays.

    A partial sky may become whole, and a whole one under a small mask partial. The places are
    None if the field is not cut down. If it is, every rank gets all of it.
    """
    nside, pixels = field.grid.nside, field.grid.pixels
    if nside is None:
        return field, None
    possible = settings.engine == "native" and nside >= LEAST_NSIDE
    if pixels is not None:
        if not len(pixels):
            raise InputError("no sky is left: the map has no pixels")
        too_fine = nside * (1 + settings.doubled) > healpix.MAX_NSIDE
        if too_fine and not possible:
            raise InputError(f'a partial map of nside {nside} needs `engine="native"`')
        if too_fine and PixelList.of(nside, pixels).tiled_size() > (most := healpix.count(healpix.MAX_NSIDE)):
            raise InputError(
                f"with the gaps among them, the map's pixels span more than the limit of {most}; "
                "average it down with `nside=` or degraded()"
            )
        keep = too_fine or (possible and _is_small(nside, pixels))
        return field if keep else field.whole(), None
    # foscat's wavelet has a stencil for every pixel, which only the whole sphere's symmetries make up for.
    if not possible or settings.wavelet == "foscat" or (seen := _seen_runs(field)) is None:
        return field, None
    if (found := _listing(nside, field.grid.nest, seen.tobytes())) is None:
        return field, None
    pixels, places = found
    ranks, span = field.grid.ranks, field.grid.span
    held = places if ranks.size == 1 else places[(places >= span.start) & (places < span.stop)] - span.start

    def cut_down(array: Array, _: float) -> Array:
        return ranks.joined(blockwise(lambda some: array.take(some, axis=-1), held))

    return field.moved(cut_down, pixels=pixels, nest=True, ranks=ALONE), places


def _is_small(nside: int, pixels: Array) -> bool:
    return PixelList.of(nside, pixels).tiled_size() < MOST_SKY * healpix.count(nside)


def _seen_runs(field: Field) -> Array | None:
    """List the runs of `_RUN` pixels in which any map has any weight. None if they are none, or many."""
    count, ranks = field.grid.shape[0], field.grid.ranks
    sample = field.moved(lambda array, _: ranks.strided(array, count // _SAMPLE | 1))
    seen = np.zeros(count // _RUN, bool)
    for channel, sampled in zip(field.channels, sample.channels, strict=True):
        masked = sampled.weights is not None and _anywhere(sampled.weights).mean() < MOST_SKY
        if not masked and _anywhere(sampled.footprint).mean() >= MOST_SKY:
            return None
        weights = channel.weights if masked else channel.footprint
        assert weights is not None
        runs = by_blocks(lambda block: np.packbits(_anywhere(block)), weights)
        seen |= ranks.joined(np.concatenate(runs)).view(np.uint64) != 0
    return np.flatnonzero(seen) if seen.any() else None


def _anywhere(weights: Array) -> Array:
    """Tell which pixels have weight in any map of a batch."""
    return functools.reduce(np.logical_or, (row > 0 for row in weights.reshape(-1, weights.shape[-1])))


@functools.lru_cache(maxsize=1)
def _listing(nside: int, nest: bool, runs: bytes) -> tuple[Array, Array] | None:
    """Give the NESTED pixels of some runs, in order, and their places in a map; None if they are too many."""
    places = (np.frombuffer(runs, np.intp)[:, None] * _RUN + np.arange(_RUN)).ravel()
    pixels = places
    if not nest:
        pixels = np.sort(healpix.ring_to_nest(nside, places))
        places = healpix.nest_to_ring(nside, pixels)
    return (pixels, places) if _is_small(nside, pixels) else None
