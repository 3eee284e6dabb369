"""Images and series, cut into 16 tiles that are the lanes of one row.

Each tile has a frame of ghost rows, filled from its neighbours. Beyond the edges an image is
reflected and a series is zero. The means leave out a border at each scale, and what they leave
out stays out at the coarser ones.
"""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from skyscat.arrays import Array
from skyscat.scattering.geometry import spin as spin2
from skyscat.scattering.geometry.base import Geometry, cached
from skyscat.scattering.geometry.wavenumbers import WAVENUMBERS
from skyscat.scattering.kernels import tables
from skyscat.scattering.kernels.lanes import LANES
from skyscat.scattering.kernels.tables import Patch, SpinStencils, Stencil

KERNEL_SIZE = 5  # foscat's, whose wavelets these are
BORDER = KERNEL_SIZE // 2
MOST_PIXELS = 2**29  # slots are int32, and the sum of one with `_NOWHERE` must stay negative

_NOWHERE = -(2**30)  # a term that makes any sum of two slots negative


def plane_wavelets(orientations: int) -> Array:
    """Give ``[l, row, column]``: Morlets, or a difference of Gaussians for one orientation."""
    x, y = (np.indices((KERNEL_SIZE, KERNEL_SIZE)) - BORDER) * (WAVENUMBERS["2d", KERNEL_SIZE] / np.pi)
    square = x**2 + y**2
    if orientations == 1:
        ring = np.exp(-2 * square) - np.exp(-square / 2) / 4
        ring -= ring.mean()
        return np.asarray(ring[None] / abs(ring[0, 0]), complex)
    angle = np.arange(orientations)[::-1, None, None] * np.pi / orientations
    envelope = np.exp(-0.72 * square)
    waves = envelope * np.exp(1j * np.pi * (x * np.sin(angle) - y * np.cos(angle)))
    return np.asarray((waves - waves.mean(axis=(1, 2), keepdims=True)) / envelope.mean())


def line_wavelet() -> Array:
    """Give ``[1, sample]``: a zero-sum Morlet whose moduli sum to one."""
    x = np.arange(KERNEL_SIZE) - BORDER
    wave = np.exp(-(x**2) / 4 - 1j * WAVENUMBERS["1d", KERNEL_SIZE] * x)
    wave -= wave.mean()
    return np.asarray(wave[None] / np.abs(wave).sum())


@dataclass(frozen=True)
class Flat(Geometry):
    """The `Geometry` of an image or a series."""

    size: tuple[int, ...]
    orientations: int
    dtype: str
    spin: bool = False
    wavelet = "foscat"

    @property
    def tiles(self) -> int:
        """The number of tiles along each axis."""
        return LANES if len(self.size) == 1 else math.isqrt(LANES)

    @property
    def frame(self) -> int:
        """The width of a tile's frame."""
        return int(spin2.FARTHEST_TAP) if self.spin else BORDER

    def shape(self, scale: int) -> tuple[int, ...]:
        return tuple(n >> scale for n in self.size)

    def side(self, scale: int) -> int:
        return min(self.size) >> scale

    def coarsened(self, scale: int) -> "Flat":
        return replace(self, size=self.shape(scale))

    def tile(self, scale: int) -> tuple[int, ...]:
        """Give the shape of a tile, without its frame."""
        return tuple(_tile(n, self.tiles, scale) for n in self.size)

    def bands(self, scale: int) -> int:
        return 1

    def patch(self, scale: int, band: int) -> Patch:
        return _patch(self, scale)

    def store_rows(self, scale: int) -> int:
        return math.prod(s // 2 for s in self.tile(scale - 1))

    def pixels(self, scale: int, band: int) -> Array:
        shape, axes = self.shape(scale), _coordinates(self, scale, 0)
        return _offsets([np.where(c < n, c, -1) for c, n in zip(axes, shape, strict=True)], shape)

    def region_count(self, divisions: int) -> int:
        return int(divisions ** len(self.size))

    def region_centres(self, divisions: int) -> Array:
        places = np.indices([divisions] * len(self.size)).reshape(len(self.size), -1)
        return np.asarray((places.T + 0.5) / divisions)

    def regions(self, scale: int, pixels: Array, divisions: int) -> Array:
        region = np.zeros_like(pixels)
        for c, n in zip(np.unravel_index(pixels.clip(0), self.shape(scale)), self.size, strict=True):
            region = region * divisions + ((2 * c + 1) * divisions << scale) // (2 * n)
        return region


@functools.lru_cache(maxsize=1024)
def _tile(size: int, tiles: int, scale: int) -> int:
    """Choose an even side, which halves evenly for a while: then pixels keep their lanes."""
    if scale and _tile(size, tiles, scale - 1) % 4 == 0:
        return _tile(size, tiles, scale - 1) // 2
    least = -(-(size >> scale) // tiles)
    unit = max(2, (1 << least.bit_length()) // 32)
    return -(-least // unit) * unit


def _coordinates(flat: Flat, scale: int, frame: int) -> list[Array]:
    """Give, for each axis, ``[position in the tile, tile]``: the coordinate in the field."""
    return [np.arange(-frame, s + frame)[:, None] + s * np.arange(flat.tiles) for s in flat.tile(scale)]


def _outer(operation: np.ufunc, axes: list[Array]) -> Array:
    """Combine each axis's ``[position, tile]`` into ``[row, lane]``."""
    if len(axes) == 1:
        return axes[0]
    return np.asarray(operation(axes[0][:, None, :, None], axes[1][:, None, :])).reshape(-1, LANES)


def _offsets(coordinates: list[Array], shape: tuple[int, ...], tiles: int = 0) -> Array:
    """Give ``[row, lane]``: the flat index of coordinates in an array of `shape`, or -1.

    With `tiles`, give the slot instead, in rows of that shape whose tiles are its size apart.
    """
    terms = []
    for axis, c in enumerate(coordinates):
        stride = math.prod(shape[axis + 1 :])
        term = c * stride
        if tiles:
            tile, position = np.divmod(c, shape[axis])
            term = position * stride * LANES + tile * tiles ** (len(shape) - 1 - axis)
        terms.append(np.where(c < 0, _NOWHERE, term).astype(np.int32))
    return np.asarray(_outer(np.add, terms).clip(-1))


def _beyond(coordinate: Array, size: int, margin: int) -> Array:
    """Reflect coordinates within a `margin` beyond the edges, and give -1 where the field is zero."""
    inside = size - 1 - abs(size - 1 - abs(coordinate))
    return np.where((coordinate < -margin) | (coordinate >= size + margin), -1, inside)


def _held(flat: Flat, scale: int, *, reflect: bool) -> list[Array]:
    """Give, for each axis, ``[position in the framed tile, tile]``: the coordinate held there, or -1."""
    framed = _coordinates(flat, scale, flat.frame)
    return [_beyond(c, n, flat.frame * reflect) for c, n in zip(framed, flat.shape(scale), strict=True)]


def _ghosts(flat: Flat, scale: int, *, reflect: bool) -> Array:
    tile, held = flat.tile(scale), _held(flat, scale, reflect=reflect)
    # A frame moves each coordinate on by one border for its tile's start and two for each tile before.
    owners = [
        np.where(c < 0, -1, c + flat.frame * (1 + 2 * (c // s))) for c, s in zip(held, tile, strict=True)
    ]
    return tables.copies(_offsets(owners, tuple(s + 2 * flat.frame for s in tile), flat.tiles), in_place=True)


def _border_weights(size: int, scale: int) -> Array:
    weights = np.ones(size, np.float32)
    for j in range(scale + 1):
        if j:
            weights = (weights[:-1:2] + weights[1::2]) / 2
        weights[:BORDER] = weights[-BORDER:] = 0
    return weights


def _sliding(rows: Array, corners: Array, taps: Array, weights: Array) -> Stencil:
    """Make a stencil of one kind."""
    length, kind = np.array([taps.size]), np.zeros(rows.size)
    return tables.stencil(rows.ravel(), kind, corners.ravel(), length, taps.reshape(1, -1), weights[None])


def _spin(flat: Flat, scale: int, rows: Array, inner: Array, down: Stencil) -> SpinStencils:
    """Make the stencils for Q and U, on the `rows` of a framed tile."""
    offsets, weights = spin2.plane_weights(scale == 0, flat.dtype)
    taps = rows[tuple(offsets + flat.frame)]
    separation, bridge = (_sliding(inner, inner - inner.flat[0], taps, outputs[0]) for outputs in weights)
    down = down._replace(weights=spin2.averaging(down.weights[..., 0], 1.0, flat.dtype))
    return SpinStencils(separation, bridge, down, np.ones((1, LANES), flat.dtype))


@cached
def _patch(flat: Flat, scale: int) -> Patch:
    shape, tile, axes = flat.shape(scale), flat.tile(scale), len(flat.size)
    framed = tuple(s + 2 * flat.frame for s in tile)
    rows = np.arange(math.prod(framed)).reshape(framed)
    inner = rows[(slice(flat.frame, -flat.frame),) * axes]
    held = _held(flat, scale, reflect=axes > 1)
    if scale:
        stored = tuple(s // 2 for s in flat.tile(scale - 1))
        sources = tables.copies(_offsets(held, stored, flat.tiles), in_place=False)
    else:
        sources = _offsets(held, shape)
    ghosts = _ghosts(flat, scale, reflect=axes > 1)

    filters = plane_wavelets(flat.orientations) if axes > 1 else line_wavelet()
    weights = np.zeros((filters[0].size, tables.padded_outputs(len(filters))), flat.dtype)
    weights[:, : 2 * len(filters)] = filters.reshape(len(filters), -1).T.copy().view(float)
    square = rows[(slice(flat.frame - BORDER, flat.frame + BORDER + 1),) * axes]
    wavelet = _sliding(inner, inner - inner.flat[0], square, weights)
    corners = inner[(slice(None, None, 2),) * axes]
    mean = np.full((2**axes, 1), 0.5**axes, flat.dtype)
    down = _sliding(np.arange(corners.size), corners, rows[(slice(2),) * axes], mean)

    patterns, pattern_of = [], np.zeros((), np.intp)
    for c, n, size in zip(_coordinates(flat, scale, 0), shape, flat.size, strict=True):
        along = np.r_[_border_weights(size, scale), 0][c.clip(max=n)]
        changes = np.r_[True, (along[1:] != along[:-1]).any(axis=1)]
        patterns.append(along[changes])
        pattern_of = np.add.outer(pattern_of * changes.sum(), np.cumsum(changes) - 1)
    return Patch(
        rows=rows.size,
        sources=sources,
        ghosts=ghosts,
        mask_ghosts=ghosts if axes > 1 else _ghosts(flat, scale, reflect=True),
        wavelet=wavelet,
        turns=np.eye(len(filters), dtype=flat.dtype)[..., None].repeat(LANES, axis=2),
        envelope=tables.envelope_of(wavelet),
        down=down,
        areas=np.ascontiguousarray(_outer(np.multiply, patterns), flat.dtype),
        area_of=pattern_of.ravel().astype(np.uint32),
        whole=tables.partition(np.arange(inner.size)),
        spin=_spin(flat, scale, rows, inner, down) if flat.spin else None,
    )
