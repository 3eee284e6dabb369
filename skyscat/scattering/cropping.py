"""Laying a sky out for an engine: on the whole sphere or on a list of pixels, whichever is cheaper."""

import functools
from collections.abc import Callable

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.maps.fields import Field
from skyscat.scattering import summary
from skyscat.scattering.engines import Engine
from skyscat.scattering.geometry.footprint import PixelList
from skyscat.scattering.settings import Settings
from skyscat.sphere import healpix

LEAST_NSIDE = 256  # below which the whole sphere costs less than a few blocks of tiles
MOST_SKY = 0.25  # share of the sky, with the overhang of its tiles, up to which a list costs less

_RUN = 64  # pixels in a row that are kept or dropped together, so that like masks share their tables
_SAMPLE = 4093  # pixels that tell how much of the sky is seen; a prime, to be in step with no pattern


def laid_out(field: Field, settings: Settings, engine: Engine) -> tuple[Field, Callable[[Array], Array]]:
    """Give a field on the pixels that the engine is to take, and what lays a gradient out as it was given.

    A whole sky under a small mask may become partial. A partial one may become whole.
    """
    if settings.doubled or "a sky in parts" not in engine.can:
        field = field.gathered()
    given, nside = field.grid, field.grid.nside
    if nside is None:
        return field, np.asarray
    may_list = "lists of pixels" in engine.can and nside >= LEAST_NSIDE
    if given.pixels is not None:
        if _stays_listed(nside, given.pixels, settings, may_list):
            return field, np.asarray
        return field.whole(), lambda maps: maps[:, given.pixels]
    # foscat's wavelet has a stencil for every pixel, which only the whole sphere's symmetries make up for.
    if may_list and settings.wavelet != "foscat" and (listing := _patch_of(field)):
        pixels, places = listing
        return summary.selected(field, places, pixels), functools.partial(_spread, places, given.shape[0])
    if not given.nest and (settings.doubled or "RING order" not in engine.can):
        return field.nested(), functools.partial(healpix.reorder, to_nest=False)
    return field, np.asarray


def cropped(field: Field) -> Field:
    """Give a whole sky of which only a patch is seen as a partial one, and any other field as it is."""
    if listing := _patch_of(field):
        pixels, places = listing
        return summary.selected(field, places, pixels)
    return field


def _patch_of(field: Field) -> tuple[Array, Array] | None:
    """Give the `_listing` of what is seen of a whole sky, if that is worth having."""
    grid = field.grid
    if not grid.nside or grid.nside < LEAST_NSIDE or grid.pixels is not None:
        return None
    seen = _seen_runs(field)
    return None if seen is None else _listing(grid.nside, grid.nest, seen.tobytes())


def _spread(places: Array, count: int, maps: Array) -> Array:
    whole = np.zeros((len(maps), count))
    whole[:, places] = maps
    return whole


def _stays_listed(nside: int, pixels: Array, settings: Settings, may_list: bool) -> bool:
    """Tell whether a partial sky is measured as it is. One that is too fine to be made whole must be."""
    if not len(pixels):
        raise InputError("no sky is left: the map has no pixels")
    if nside * (1 + settings.doubled) <= healpix.MAX_NSIDE:
        return may_list and _is_small(nside, pixels)
    if not may_list:
        raise InputError(f'a partial map of nside {nside} needs `engine="native"`')
    if PixelList.of(nside, pixels).tiled_size() > (most := healpix.count(healpix.MAX_NSIDE)):
        raise InputError(
            f"with the gaps among them, the map's pixels span more than the limit of {most}; "
            "average it down with `nside=` or degraded()"
        )
    return True


def _is_small(nside: int, pixels: Array) -> bool:
    return PixelList.of(nside, pixels).tiled_size() < MOST_SKY * healpix.count(nside)


def _seen_runs(field: Field) -> Array | None:
    """List the runs of `_RUN` pixels in which any map has any weight. None if they are none, or many."""
    seen = np.zeros(field.grid.shape[0] // _RUN, bool)
    for channel, sampled in zip(field.channels, summary.sample(field, _SAMPLE).channels, strict=True):
        masked = sampled.weights is not None and _share_seen(sampled.weights) < MOST_SKY
        if not masked and _share_seen(sampled.footprint) >= MOST_SKY:
            return None
        weights = channel.weights if masked else channel.footprint
        assert weights is not None
        seen |= summary.outline(field.grid, weights, _RUN, _has_weight)
    return np.flatnonzero(seen) if seen.any() else None


def _share_seen(weights: Array) -> float:
    """Give the share of the pixels that have weight in any map of a batch."""
    return float(weights.reshape(-1, weights.shape[-1]).any(axis=0).mean())


def _has_weight(runs: Array) -> Array:
    """Tell which runs ``[..., run, pixel]`` have weight in any map. The bits of a run fill one word."""
    return np.asarray(np.packbits(runs > 0).view(np.uint64).reshape(-1, runs.shape[-2]).any(axis=0))


@functools.lru_cache(maxsize=1)
def _listing(nside: int, nest: bool, runs: bytes) -> tuple[Array, Array] | None:
    """Give the NESTED pixels of some runs, in order, and their places in a map; None if they are too many."""
    places = (np.frombuffer(runs, np.intp)[:, None] * _RUN + np.arange(_RUN)).ravel()
    pixels = places
    if not nest:
        pixels = np.sort(healpix.ring_to_nest(nside, places))
        places = healpix.nest_to_ring(nside, pixels)
    return (pixels, places) if _is_small(nside, pixels) else None
