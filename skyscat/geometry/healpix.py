"""The HEALPix sphere, folded so that one stencil serves 16 pixels.

The grid repeats under quarter turns and under the east-west and north-south mirrors. Rows are
the pixels of one wedge, in NESTED order, and a row's lanes are its pixel's 16 images. In the
equatorial belt, a whole ring shares its weights too, unless angles turn with longitude.
"""

import functools
from typing import NamedTuple

import numpy as np

from skyscat import pixels as healpix
from skyscat._typing import Array
from skyscat.geometry.rings import FLIPPED, MIRRORED, QUARTER_TURNS, Rings, rings_of
from skyscat.geometry.sphere_wavelets import wavelet_stencil
from skyscat.kernels.lanes import LANES
from skyscat.kernels.runtime import kernel
from skyscat.kernels.tables import Level, Stencil, ghost_copies

_BELT_MARGIN = 5  # rings between the polar cap and the first stencil that cannot reach it


class Sphere(NamedTuple):
    """The settings that fix the tables of one resolution."""

    nside: int
    orientations: int
    wavelet: str
    dtype: str

    def levels(self, scales: int) -> list[Level]:
        """Give the tables of the first `scales` scales."""
        return [_fold(self._replace(nside=self.nside >> j))[0] for j in range(scales)]

    def slots(self, nest: bool) -> Array:
        """Give ``[row, lane]``: the pixel in each slot of the finest scale."""
        return _slots(self, nest)


@functools.lru_cache(maxsize=8)
def _slots(sphere: Sphere, nest: bool) -> Array:
    images = rings_of(sphere.nside).images(_fold(sphere)[1])
    if nest:
        for block in np.array_split(images, 1 + len(images) // 2**14):
            block[:] = healpix.ring_to_nest(sphere.nside, block)
    return images


@functools.lru_cache(maxsize=40)
def _fold(sphere: Sphere) -> tuple[Level, Array]:
    """Build one scale; also give the RING pixel of each of its rows."""
    rings = rings_of(sphere.nside)
    computed, is_corner = _computed_rows(rings)
    turns = _turns(sphere.orientations, sphere.wavelet)
    wavelet = _wavelet(rings, computed, sphere, turns.shape[1])
    down = _down(sphere.nside, sphere.dtype) if sphere.nside > 1 else None

    # Taps name RING pixels so far. Those outside the wedge become ghost rows.
    row_of = np.full(healpix.count(sphere.nside), -1, np.int32)
    row_of[computed] = np.arange(len(computed))
    rows = computed
    for stencil in filter(None, (wavelet, down)):
        outside = np.unique(stencil.taps[row_of[stencil.taps] < 0])
        row_of[outside] = len(rows) + np.arange(len(outside))
        rows = np.concatenate([rows, outside])
        stencil.taps[:] = row_of[stencil.taps]

    images, owner = rings.images(rows), row_of
    owner.fill(-1)
    owned = np.zeros(images.shape, np.bool_)
    _assign_owners(images, is_corner, owner, owned)
    ghosts = np.flatnonzero(~owned)

    energy = np.einsum("kto,kto->kt", wavelet.weights, wavelet.weights)[..., None]
    level = Level(
        pixels=len(owner),
        rows=len(rows),
        owned=owned.astype(sphere.dtype)[None, :, None],
        ghosts=ghost_copies(ghosts, owner[images.ravel()[ghosts]]),
        wavelet=wavelet,
        turns=turns.astype(sphere.dtype),
        envelope=wavelet._replace(weights=energy / energy.sum(axis=1, keepdims=True)),
        down=down,
    )
    return level, rows


def _computed_rows(rings: Rings) -> tuple[Array, Array]:
    """List the RING pixels of the computed rows, and mark those where three base pixels meet.

    The way down to such a corner is not mirror-symmetric, so its mirror images get rows too.
    """
    corners = healpix.nest_to_ring(rings.nside, healpix.corners(rings.nside))
    ring, place = rings.index(corners)
    corners = corners[place < rings.size[ring] // 4]
    pixels = np.concatenate([np.setdiff1d(rings.wedge(), corners, assume_unique=True), corners])
    pixels = pixels[np.argsort(healpix.ring_to_nest(rings.nside, pixels))]
    return pixels, np.isin(pixels, corners, kind="sort")


@kernel
def _assign_owners(images: Array, is_corner: Array, owner: Array, owned: Array) -> None:
    """Give each pixel to the first slot that computes it rightly.

    Northern lanes come first, so the equator is northern, as foscat's angles need.
    """
    for row in range(len(is_corner)):
        for lane in range(LANES):
            reflected = MIRRORED[lane] or FLIPPED[lane]
            if owner[images[row, lane]] < 0 and not (is_corner[row] and reflected):
                owner[images[row, lane]], owned[row, lane] = row * LANES + lane, True


def _turns(orientations: int, wavelet: str) -> Array:
    """Work out which of a row's filters each lane sees as each orientation.

    Angles are counted in steps of pi / (2 L). A quarter turn moves foscat's angles by L steps,
    so that an odd L needs twice as many filters.
    """
    half_turn = 2 * orientations
    wanted = np.arange(0, half_turn, 2)[:, None, None]
    step = 2
    if wavelet == "foscat":
        wanted = (wanted - orientations * QUARTER_TURNS) * np.where(FLIPPED, -1, 1)
        step -= orientations % 2
    seen = np.arange(0, half_turn, step)[:, None] * np.where(MIRRORED, -1, 1)
    gap = (np.where(FLIPPED, half_turn - seen, seen) - wanted) % (2 * half_turn)
    return np.asarray((gap == 0).astype(int) - (gap == half_turn))


def _kinds(rings: Rings, pixels: Array) -> tuple[Array, Array]:
    """Group the pixels of each belt ring; give one member of each kind, and each pixel's kind."""
    ring, _ = rings.index(pixels)
    alone = (ring < rings.nside + _BELT_MARGIN) | (ring >= 2 * rings.nside)
    # Unshared kinds keep the order of their rows, so that their weights are read in sequence.
    key = np.where(alone, np.arange(len(pixels)), -ring)
    _, member, kind = np.unique(key, return_index=True, return_inverse=True)
    return member, kind.astype(np.int32)


def _wavelet(rings: Rings, pixels: Array, sphere: Sphere, filters: int) -> Stencil:
    if sphere.wavelet == "foscat":
        return wavelet_stencil(rings, pixels, sphere.wavelet, filters, sphere.dtype)
    member, kind = _kinds(rings, pixels)
    shared = wavelet_stencil(rings, pixels[member], sphere.wavelet, filters, sphere.dtype)
    # Slide the member's taps along their rings, each of which has 4 nside pixels in the belt.
    belt, place_bits = int(rings.start[rings.nside - 1]), 4 * rings.nside - 1
    taps = shared.taps[kind] - belt
    place = (taps + (pixels - pixels[member][kind]).astype(np.int32)[:, None]) & place_bits
    taps &= ~place_bits
    taps += place
    taps += belt
    return shared._replace(taps=taps, kind=kind)


def _down(nside: int, dtype: str) -> Stencil:
    """Average the children of each coarse pixel and of its neighbours, by a Gaussian."""
    coarse = rings_of(nside // 2)
    rows, _ = _computed_rows(coarse)
    centres = healpix.ring_to_nest(coarse.nside, rows)
    parents = np.column_stack([centres, healpix.neighbours(coarse.nside, centres)])
    row, column = np.nonzero(parents < 0)
    parents[row, column] = parents[row, column - 1]
    children = (4 * parents[..., None] + np.arange(4)).reshape(len(rows), -1)

    member, kind = _kinds(coarse, rows)
    offsets = healpix.vectors(nside, children[member])
    offsets -= healpix.vectors(coarse.nside, centres[member])[:, None]
    distance = 2 * np.arcsin(np.sqrt(np.einsum("ktx,ktx->kt", offsets, offsets)) / 2)
    weights = np.exp(-2 * (distance / coarse.resolution) ** 2)
    return Stencil(
        taps=healpix.nest_to_ring(nside, children).astype(np.int32),
        kind=kind,
        length=np.full(len(member), children.shape[1], np.int32),
        weights=(weights / weights.sum(axis=1, keepdims=True)).astype(dtype)[..., None],
    )
