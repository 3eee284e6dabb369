"""Patches whose lanes are 16 tiles of the sphere, so that they cover no more than a footprint.

A *tile* is a rectangle of the wedge, `HEIGHT` rings by some places, seen through one of the grid's
symmetries. A *block* is 16 tiles of one width, side by side in the lanes, inside a frame of ghosts.
Each lane has the weights that the folded sphere gives its pixel. In the caps a tile is as wide as a
whole number of runs, so that all lanes change their stencils together.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.scattering.geometry import stencils
from skyscat.scattering.geometry.rings import Rings, rings_of
from skyscat.scattering.geometry.sphere import store_of
from skyscat.scattering.geometry.stencils import HANDEDNESS, Filters, Sliding
from skyscat.scattering.kernels import tables
from skyscat.scattering.kernels.lanes import LANES
from skyscat.scattering.kernels.runtime import kernel
from skyscat.scattering.kernels.tables import Patch, SpinStencils, Stencil
from skyscat.sphere import healpix

# In rings and places. Larger tiles overhang a footprint, and smaller ones are mostly frame.
HEIGHT, WIDTH = 32, 32
_LONGEST_RUN = 64  # to which tiles are fitted; longer ones seldom end inside a tile


class Tiling(NamedTuple):
    """How one grid is cut into tiles. `runs` and `widths` are given for each band of `HEIGHT` rings.

    A tile's *key* counts through the bands, then the columns, then the symmetries.
    """

    rings: Rings
    runs: Array
    widths: Array

    def locate(self, ring: Array, place: Array, symmetry: Array) -> tuple[Array, Array, Array]:
        """Give the tile of some images of the wedge's pixels, and their ring and place within it."""
        band, down = np.divmod(ring, HEIGHT)
        column, along = np.divmod(place, self.widths[band])
        return (band * self.rings.nside + column) * LANES + symmetry, down, along

    def unpack(self, keys: Array) -> tuple[Array, Array, Array]:
        """Give the band, the column and the symmetry of some tiles."""
        return *np.divmod(keys // LANES, self.rings.nside), keys % LANES

    def band_of(self, keys: Array) -> Array:
        """Give the band of some tiles."""
        return keys // LANES // self.rings.nside

    def blocks(self, keys: Array) -> Array:
        """Deal tiles into ``[block, lane]``, like with like; -1 in lanes to spare."""
        band, column, symmetry = self.unpack(keys)
        order = np.lexsort((band, symmetry, column, self.runs[band]))
        zones = np.split(keys[order], np.flatnonzero(np.diff(self.runs[band[order]])) + 1)
        padded = [np.pad(zone, (0, -len(zone) % LANES), constant_values=-1) for zone in zones]
        return np.concatenate(padded).reshape(-1, LANES)

    def block_widths(self, blocks: Array) -> Array:
        """Give the width of each block."""
        return self.widths[self.band_of(blocks[:, 0])]

    def corners(self, block: Array) -> tuple[Array, Array, Array]:
        """Give the first ring, the first place and the symmetry of each lane. Spare ones repeat the first."""
        band, column, symmetry = self.unpack(np.where(block < 0, block[0], block))
        return band * HEIGHT, column * self.widths[band], symmetry

    def pixels(self, blocks: Array, zoom: int = 1) -> Array:
        """Give ``[entry, lane]``: the RING pixels inside some blocks, on a grid `zoom` times as coarse."""
        rings, found = rings_of(self.rings.nside // zoom), []
        for block, width in zip(blocks, self.block_widths(blocks), strict=True):
            ring, place, symmetry = self.corners(block)
            down, along = _indices(range(HEIGHT // zoom), range(width // zoom))
            found.append(rings.image(ring // zoom + down, place // zoom + along, symmetry).reshape(-1, LANES))
        return np.concatenate(found)


def tiling_of(nside: int, wavelet: str) -> Tiling:
    """Cut a grid into tiles. Their widths are even, as the way down needs."""
    rings = rings_of(nside)
    runs = stencils.sharing(rings, np.arange(HEIGHT - 1, 2 * nside, HEIGHT), wavelet).length
    step = 2 * np.where(runs <= _LONGEST_RUN, runs, 1).clip(1)
    return Tiling(rings, runs, step * np.rint(WIDTH / step).clip(1).astype(int))


def _indices(down: range, along: range) -> tuple[Array, Array]:
    """Give the steps over a rectangle, to broadcast as ``[ring, place, lane]``."""
    return np.array(down)[:, None, None], np.array(along)[:, None]


class BlockRows(NamedTuple):
    """Where blocks lie in an array: a pixel is in row ``origin[block] + down stride[block] + along``."""

    end: int
    blocks: Array
    origin: Array
    stride: Array

    def slots(self, keys: Array, down: Array, along: Array) -> Array:
        """Give the slots of some pixels of tiles, or -1 if a tile is not here."""
        order = np.argsort(self.blocks, axis=None)
        position = healpix.places(self.blocks.ravel()[order], keys)
        block, lane = np.divmod(order[position], LANES)
        rows = self.origin[block] + down * self.stride[block] + along
        return np.where(position >= 0, rows * LANES + lane, -1)


def store_rows(tiling: Tiling, blocks: Array, first: int) -> BlockRows:
    """Lay out the part of a store into which some blocks are averaged down, from its row `first`."""
    stride = tiling.block_widths(blocks) // 2
    edges = first + np.r_[0, np.cumsum(stride * (HEIGHT // 2))]
    return BlockRows(int(edges[-1]), blocks, edges[:-1], stride)


class _Kinds(NamedTuple):
    """The rectangles of blocks in which no lane changes its stencil, on a grid `zoom` times as coarse.

    Attributes
    ----------
    kind, down, along
        ``[entry]``: its rectangle, and its place in its block.
    block
        ``[kind]``.
    ring, place, symmetry
        ``[kind, lane]``: a pixel of the wedge that has the stencil. A lane beyond the wedge, which
        holds only ghosts, has the last pixel of its ring.

    """

    zoom: int
    kind: Array
    down: Array
    along: Array
    block: Array
    ring: Array
    place: Array
    symmetry: Array


def _kinds(tiling: Tiling, blocks: Array, zoom: int, wavelet: str, stencil: str) -> _Kinds:
    rings, found, count = rings_of(tiling.rings.nside // zoom), [], 0
    for index, (block, width) in enumerate(zip(blocks, tiling.block_widths(blocks) // zoom, strict=True)):
        first_ring, first_place, symmetry = tiling.corners(block)
        down, along = _indices(range(HEIGHT // zoom), range(width))
        ring = stencils.sharing(rings, first_ring // zoom + down, wavelet, stencil).last
        new_ring = np.diff(ring, axis=0, prepend=-1).any(axis=(1, 2))
        ring = ring[new_ring]
        place = np.minimum(first_place // zoom + along, rings.wedge[ring] - 1)
        runs = stencils.sharing(rings, ring, wavelet, stencil).starts(place)
        new_run = np.diff(runs, axis=1, prepend=-1).any(axis=2)

        kind = (count + new_run.cumsum() - 1).reshape(new_run.shape)[new_ring.cumsum() - 1]
        stripe, _ = np.nonzero(new_run)
        lanes = ring[stripe, 0], place[new_run], np.tile(symmetry, (len(stripe), 1))
        found.append(
            (kind.ravel(), *np.indices(kind.shape).reshape(2, -1), np.full_like(stripe, index), *lanes)
        )
        count += len(stripe)
    return _Kinds(zoom, *map(np.concatenate, zip(*found, strict=True)))


class _Merged(NamedTuple):
    """The stencils of each kind's lanes, on the union of their taps.

    Attributes
    ----------
    length, down, along
        The number of each kind's taps, and ``[kind, tap]``: the steps to them.
    own_kind, position
        ``[kind, lane]``: which stencil each lane has; and ``[kind, lane, tap]``: where its taps went.

    """

    kinds: _Kinds
    length: Array
    down: Array
    along: Array
    own_kind: Array
    position: Array

    def weights(self, shared: Array, mixing: Array) -> Array:
        """Give each lane its own weights. `mixing` ``[new, old, symmetry]`` permutes and negates outputs."""
        old = abs(mixing).argmax(axis=1)
        sign = mixing.sum(axis=1).astype(shared.dtype)
        kinds, taps = self.down.shape
        out = tables.empty_fields(kinds, taps, len(mixing), shared.dtype, clear=True)
        _deal(np.ascontiguousarray(shared), self.own_kind, self.position, self.kinds.symmetry, old, sign, out)
        return out

    def stencil(self, layout: BlockRows, weights: Array) -> Stencil:
        """Make the stencil that reads from `layout`, and writes to the rows of its own pixels."""
        zoom, kind, down, along, block, *_ = self.kinds
        stride = layout.stride[block]
        rows = layout.origin[block[kind]] + zoom * (down * stride[kind] + along)
        first = rows[np.unique(kind, return_index=True)[1]]
        taps = first[:, None] + self.down * stride[:, None] + self.along
        return tables.stencil(rows, kind, rows - first[kind], self.length, taps, weights)


def _merged(kinds: _Kinds, sliding: Sliding) -> _Merged:
    """Merge the stencils of the pixels of `kinds`, which `sliding` has one after the other."""
    own_kind = sliding.kind.reshape(-1, LANES)
    # Every pixel of a run has its taps at the same steps from it.
    first_ring, first_place = np.empty((2, len(sliding.length), 1), np.int64)
    first_ring[sliding.kind, 0] = kinds.zoom * kinds.ring.ravel()
    first_place[sliding.kind, 0] = kinds.zoom * kinds.place.ravel() - sliding.shift
    down, along = sliding.ring - first_ring, sliding.place - first_place

    across = np.ptp(along) + 1
    codes = ((down - down.min()) * across + along - along.min()).astype(np.int16)[own_kind]
    flat = codes.reshape(len(codes), -1)
    present = np.zeros((len(codes), (np.ptp(down) + 1) * across), bool)
    np.put_along_axis(present, flat, True, axis=1)
    position = np.take_along_axis(present.cumsum(axis=1, dtype=np.int16) - 1, flat, axis=1)
    length = present.sum(axis=1)
    union = np.argsort(~present, axis=1, kind="stable")[:, : length.max()]
    steps = union // across + down.min(), union % across + along.min()
    return _Merged(kinds, length, *steps, own_kind, position.reshape(codes.shape))


@kernel
def _deal(
    shared: Array, own_kind: Array, position: Array, symmetry: Array, old: Array, sign: Array, out: Array
) -> None:
    for kind, lane in np.ndindex(own_kind.shape):
        weights, image = shared[own_kind[kind, lane]], symmetry[kind, lane]
        for tap in range(len(weights)):
            target = out[kind, position[kind, lane, tap]]
            for new in range(len(target)):
                target[new, lane] += sign[new, image] * weights[tap, old[new, image]]


def _wavelet_mixing(filters: Filters) -> Array:
    """Give the `mixing` that turns the wedge's filters into each symmetry's orientations."""
    turns = filters.turns()
    mixing = np.zeros((tables.padded_outputs(len(turns)), 2 * turns.shape[1], LANES))
    mixing[0 : 2 * len(turns) : 2, 0::2] = abs(turns)
    mixing[1 : 2 * len(turns) : 2, 1::2] = turns
    return mixing


def _spin_mixing(outputs: int) -> Array:
    """Give the `mixing` that conjugates the weights of Q + iU in a mirror image."""
    mixing = np.eye(outputs)[..., None].repeat(LANES, axis=2)
    mixing[1, 1] = HANDEDNESS
    return mixing


_AS_IT_IS = np.ones((1, 1, LANES))


def _ways_down(tiling: Tiling, blocks: Array, filters: Filters) -> tuple[_Merged, stencils.WayDown]:
    kinds = _kinds(tiling, blocks, 2, filters.wavelet, "down")
    ring, place = kinds.ring.ravel(), kinds.place.ravel()
    reflection = np.zeros_like(ring)
    for corner_ring, corner_place in zip(*store_of(tiling.rings.nside // 2).corners, strict=True):
        found = (ring == corner_ring) & (place == corner_place)
        reflection[found] = kinds.symmetry.ravel()[found] // 4 * 4
    down = stencils.down(tiling.rings, ring, place, reflection, filters=filters)
    return _merged(kinds, down.scalar), down


class _Frame(NamedTuple):
    """The rings and the places that stencils read before a tile, and after it."""

    above: int
    below: int
    left: int
    right: int

    def rows(self, tiling: Tiling, blocks: Array) -> BlockRows:
        stride = self.left + tiling.block_widths(blocks) + self.right
        edges = np.r_[0, np.cumsum(stride * (self.above + HEIGHT + self.below))]
        return BlockRows(int(edges[-1]), blocks, edges[:-1] + self.above * stride + self.left, stride)


def _frame_for(merged: list[_Merged]) -> _Frame:
    reaches = [(-m.down.min(), m.down.max(), -m.along.min(), m.along.max()) for m in merged]
    return _Frame(*np.max(reaches, axis=0).tolist())


def _contents(tiling: Tiling, layout: BlockRows, frame: _Frame) -> Iterator[tuple[Array, Array]]:
    """Yield ``[row, lane]`` for each block: the RING pixel in each slot, and the slot that owns it, or -1."""
    rings = tiling.rings
    for block, origin, stride in zip(layout.blocks, layout.origin, layout.stride, strict=True):
        first_ring, first_place, symmetry = tiling.corners(block)
        width = stride - frame.left - frame.right
        down, along = _indices(
            range(-frame.above, HEIGHT + frame.below), range(-frame.left, width + frame.right)
        )
        ring, place = first_ring + down, first_place + along
        pixels = np.where(block < 0, -1, rings.image(ring, place, symmetry))

        # Only the wedge's edges are shared with other symmetries.
        inside = (down >= 0) & (down < HEIGHT) & (along >= 0) & (along < width)
        ring_end = rings.wedge[ring.clip(0, 2 * rings.nside - 1)] - 1
        own = inside & (ring < 2 * rings.nside - 1) & (place > 0) & (place < ring_end)
        owners = np.where(own, (origin + down * stride + along) * LANES + np.arange(LANES), -1)
        others = ~own & (pixels >= 0)
        owners[others] = layout.slots(*tiling.locate(*rings.fold(pixels[others])))
        yield pixels.reshape(-1, LANES), owners.reshape(-1, LANES).astype(np.int32)


def tiled_patch(
    tiling: Tiling, store: BlockRows, halo: Array, filters: Filters, sources: Callable[[Array], Array]
) -> Patch:
    """Build the patch of the blocks that are averaged down into `store`, with the tiles `halo` around them.

    `sources` gives the input's index, or the finer store's slot, of RING pixels.
    """
    rings, own = tiling.rings, store.blocks
    blocks = np.vstack([own, tiling.blocks(halo)])
    kinds = _kinds(tiling, blocks, 1, filters.wavelet, "wavelet")
    wavelet = stencils.wavelet(rings, kinds.ring.ravel(), kinds.place.ravel(), filters)
    of_wavelet = _merged(kinds, wavelet)
    of_down, down = _ways_down(tiling, own, filters)
    merged = [of_wavelet, of_down]
    if filters.spin:
        kinds = _kinds(tiling, blocks, 1, filters.wavelet, "spin")
        separation, bridge = stencils.spin(rings, kinds.ring.ravel(), kinds.place.ravel(), filters)
        merged.append(_merged(kinds, separation))
    frame = _frame_for(merged)
    layout = frame.rows(tiling, blocks)

    contents = [(sources(pixels), owners) for pixels, owners in _contents(tiling, layout, frame)]
    found, owners = map(np.concatenate, zip(*contents, strict=True))
    stencil = of_wavelet.stencil(layout, of_wavelet.weights(wavelet.weights, _wavelet_mixing(filters)))
    way_down = of_down.stencil(layout, of_down.weights(down.scalar.weights, _AS_IT_IS))
    way_down = way_down._replace(rows=np.arange(store.origin[0], store.end, dtype=np.uint32))
    owned = owners[stencil.rows] == stencil.rows[:, None].astype(np.int32) * LANES + np.arange(LANES)
    _, first, area_of = np.unique(np.packbits(owned).view(np.uint16), return_index=True, return_inverse=True)
    ghosts = tables.copies(owners, in_place=True)
    patch = Patch(
        rows=layout.end,
        sources=found if filters.finest else tables.copies(found, in_place=False),
        ghosts=ghosts,
        mask_ghosts=ghosts,
        wavelet=stencil,
        turns=np.eye(filters.orientations, dtype=filters.dtype)[..., None].repeat(LANES, axis=2),
        envelope=stencil._replace(weights=of_wavelet.weights(tables.energies(wavelet.weights), _AS_IT_IS)),
        down=way_down,
        areas=owned[first].astype(filters.dtype),
        area_of=area_of.astype(np.uint32),
        whole=tables.partition(np.arange(HEIGHT * tiling.block_widths(own).sum())),
    )
    if down.spin_weights is None:
        return patch
    of_spin = merged[-1]
    stencil = of_spin.stencil(layout, of_spin.weights(separation.weights, _spin_mixing(2)))
    spin = SpinStencils(
        separation=stencil,
        bridge=stencil._replace(weights=of_spin.weights(bridge.weights, _spin_mixing(3))),
        down=way_down._replace(weights=of_down.weights(down.spin_weights, _spin_mixing(3))),
        handedness=np.ones((1, LANES), filters.dtype),
    )
    return patch._replace(spin=spin)
