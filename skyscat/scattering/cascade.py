"""The scattering cascade and its gradient, for any geometry and device.

From the finest scale j to the coarsest, with psi_l the wavelet of orientation l::

    W[j, l]      = x * psi_l            the field's wavelet coefficients
    M[j, l]      = |W[j, l]|            their moduli
    V[j', l', l] = M[j', l'] * psi_l    for this scale's moduli and those of every finer scale j'

S1 to S4 are means of products of W and V, which `layout_of` lists. Then x and every M are
averaged down to the next scale. So x and the M are the *channels* of one array, and W and V,
which are that array filtered, are never stored. Several fields are more channels of that array:
each is filtered once, however many pairs it is in.

A field of spin 2 is two of those fields, E and B. Its Q and U are averaged down beside them, and at
each scale give E and B the wavelengths that they still lack: see `geometry.spin`.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from skyscat.arrays import Array, Shape
from skyscat.scattering.geometry.base import Geometry, regional_partition
from skyscat.scattering.kernels.averages import average
from skyscat.scattering.kernels.devices import Kernels
from skyscat.scattering.kernels.products import Products
from skyscat.scattering.kernels.tables import FIELD, MODULI, TRUST, Partition, Patch, empty_fields
from skyscat.scattering.layout import Pairs, layouts_of, wanted_products
from skyscat.scattering.masking import bridge, bridge_back, covered_patches

_KEPT_MASK_BYTES = 2**25  # of the largest mask whose covers are kept, which take eight times as much
_Q_AND_U = range(2)
_SPIN_LACK = 0.025  # the share of a wavelet's energy on gaps at which E and B count least
_SPIN_TRUST = 0.05  # what they count for then, so that a sky full of holes still has means

_Covered = tuple[int, int, Patch, Array]  # a scale, a band, its patch and its cover
_Kernel = Callable[..., None]


class Input(NamedTuple):
    """A field's `values` ``[map, pixel]``, and the offset and gain ``[map, 2]`` that standardise it."""

    values: Array
    scaling: Array


class Cascade(NamedTuple):
    """One pass over some maps.

    Attributes
    ----------
    divisions
        For each scale, into which of the geometry's regions to split the sums. With None they
        all go to region 0.
    inputs
        The fields.
    weights
        ``[map or 1, weighting, pixel]``, or None.
    pairs
        The pairs of `inputs` whose statistics are wanted. Default: the first with the last.
    spins
        The `inputs` that are a Q, with its U next. In `pairs`, those two stand for E and B.
    """

    geometry: Geometry
    kernels: Kernels
    divisions: list[int | None]
    inputs: list[Input]
    weights: Array | None
    pairs: Pairs = ()
    spins: tuple[int, ...] = ()

    @property
    def wanted(self) -> Pairs:
        """The `pairs`, or their default."""
        return self.pairs or ((0, len(self.inputs) - 1),)


class _Planes(NamedTuple):
    """Arrays ``[map, row, channel, lane]``: x with its moduli, and the Q and U of each field of spin 2."""

    channels: Array
    stokes: list[Array]


def scatter(cascade: Cascade) -> Array:
    """Give ``[map, weighting, region, element]``: the weighted sums of each pair, as `layout_of` lists."""
    geometry, _, divisions, inputs, weights, *_ = cascade
    layouts = layouts_of(geometry.orientations, len(divisions), cascade.wanted)
    elements = sum(len(layout.scale_of) for layout in layouts)
    regions = geometry.region_count(divisions[0]) if divisions[0] else 1
    weightings = 1 if weights is None else weights.shape[1]
    totals = np.zeros((len(inputs[0].values), weightings, regions, elements))
    for level in _levels(cascade):
        level.add_products(totals)  # S1 to S4, from W and V
        del level  # before the next one takes its memory
    return totals


def _levels(cascade: Cascade) -> Iterator["_Level"]:
    """Yield every patch with its x and M, finest first."""
    geometry = cascade.geometry if cascade.weights is None else cascade.geometry.around(cascade.weights)
    scales, kernels = len(cascade.divisions), cascade.kernels
    finer = coarser = None  # x and M at rest between two scales
    for scale, band, patch, cover in _covers(geometry, scales, cascade.weights, bool(cascade.spins)):
        level = _Level(cascade, geometry, scale, band, patch, kernels.put(cover))
        goes_on = scale + 1 < scales
        if band == 0:
            finer = coarser
            if finer is not None:
                geometry.complete(scale, [finer.channels, *finer.stokes])
            coarser = (
                level.new_store(scale + 1, level.moduli.stop, clear=geometry.partial) if goes_on else None
            )
        level.fill(finer)  # x, and M of the finer scales
        level.separate()  # E and B, from Q and U
        level.take_moduli()  # M = |x * psi|
        yield level
        if coarser is not None:
            level.average_down(coarser)
        del level, cover  # before the next ones take their memory


def _covers(geometry: Geometry, scales: int, weights: Array | None, spin: bool) -> Iterable[_Covered]:
    """Give the `covered_patches`. Those of a small mask are kept, for the next map under it."""
    if weights is not None and weights.nbytes <= _KEPT_MASK_BYTES and geometry.ranks == 1:
        mask = _Mask(weights.shape, weights.dtype, geometry.bands(0), weights.tobytes())
        return _kept_covers(geometry, scales, mask, spin)
    return _new_covers(geometry, scales, weights, spin)


@dataclass(frozen=True)
class _Mask:
    """Weights and their patches, as a key. The bytes are compared, since a hash takes far longer."""

    shape: Shape
    dtype: DTypeLike
    bands: int
    content: bytes = field(hash=False)


@functools.lru_cache(maxsize=1)
def _kept_covers(geometry: Geometry, scales: int, mask: _Mask, spin: bool) -> list[_Covered]:
    weights = np.frombuffer(mask.content, mask.dtype).reshape(mask.shape)
    return list(_new_covers(geometry, scales, weights, spin))


def _new_covers(geometry: Geometry, scales: int, weights: Array | None, spin: bool) -> Iterator[_Covered]:
    for scale, band, patch, cover in covered_patches(geometry, scales, weights):
        if spin and len(cover):
            _distrust_gaps(cover, patch)
        yield scale, band, patch, cover
        del cover


def _distrust_gaps(cover: Array, patch: Patch) -> None:
    """Keep the means farther from gaps than a scalar's, since a gap turns E into B around it."""
    seen = empty_fields(len(cover), patch.rows, MODULI + 1, cover.dtype, clear=True)
    average(cover, range(MODULI, MODULI + 1), cover[:0], MODULI, patch.envelope, seen)
    ramp = (1 - (1 - seen[:, :, MODULI]) / _SPIN_LACK).clip(0, 1)
    cover[:, :, TRUST] *= np.maximum(ramp * ramp, _SPIN_TRUST)


def scatter_back(cascade: Cascade, totals: Array) -> list[Array]:
    """Give the gradient of ``sum(totals * scatter(cascade))`` for each standardised field.

    There must be one weighting. The steps are those of `scatter`, backwards.
    """
    gradients = [np.zeros(values.shape, cascade.geometry.dtype) for values, _ in cascade.inputs]
    levels = list(_levels(cascade))
    stores: dict[int, _Planes] = {}  # the gradient of x and M as they come into each scale
    while levels:
        level = levels.pop()
        slopes = level.new_planes(level.patch.rows, level.moduli.stop, clear=True)
        stores.pop(level.scale + 2, None)
        if level.scale + 1 in stores:
            level.average_down_back(slopes, stores[level.scale + 1])
        level.add_products_back(totals, slopes.channels)
        level.take_moduli_back(slopes.channels)
        level.separate_back(slopes)
        if level.scale and level.scale not in stores:
            stores[level.scale] = level.new_store(level.scale, level.new_moduli.start, clear=True)
        level.fill_back(slopes, stores.get(level.scale), gradients)
    return gradients


@dataclass
class _Level:
    """One patch of one scale.

    Its `channels` ``[map, row, channel, lane]`` are the field `x`, then the `moduli`, which end
    with this scale's `new_moduli`. A method that ends in ``_back`` transposes its namesake, and
    works on `slopes`, the gradient of the channels.
    """

    cascade: Cascade
    geometry: Geometry
    scale: int
    band: int
    patch: Patch
    cover: Array

    def __post_init__(self) -> None:
        fields = len(self.cascade.inputs)
        per_scale = fields * self.geometry.orientations
        count = fields + (self.scale + 1) * per_scale
        self.x = range(fields)
        self.moduli = range(fields, count)
        self.new_moduli = range(count - per_scale, count)
        self.kernels = self.cascade.kernels
        self.maps = len(self.cascade.inputs[0].values)
        self.channels = self.kernels.workspace(self.maps, self.patch.rows, count, self.geometry.dtype)
        self.planes = _Planes(self.channels, self._new_stokes(self.patch.rows))

    def new_planes(self, rows: int, channels: int, *, clear: bool) -> _Planes:
        """Allocate channels, and Q and U as zeros."""
        fields = self.kernels.allocate(self.maps, rows, channels, self.geometry.dtype, clear)
        return _Planes(fields, self._new_stokes(rows))

    def _new_stokes(self, rows: int) -> list[Array]:
        shape = self.maps, rows, len(_Q_AND_U)
        return [self.kernels.allocate(*shape, self.geometry.dtype, True) for _ in self.cascade.spins]

    def new_store(self, scale: int, channels: int, *, clear: bool) -> _Planes:
        """Allocate the store that feeds a scale."""
        return self.new_planes(self.geometry.store_rows(scale), channels, clear=clear)

    def fill(self, store: _Planes | None) -> None:
        """Take x and the finer moduli from a store or, at the finest scale, x from the input."""
        if store is not None:
            for source, channels, target in self._stored(store, self.planes):
                self.kernels.copy_rows(source, channels, self.patch.sources, target)
            return
        for (values, scaling), place in zip(self.cascade.inputs, self._places(self.planes), strict=True):
            self.kernels.pack(
                self.geometry.near(self.band, values), self.patch.sources, scaling, self.cover, *place
            )
        for e in self.cascade.spins:
            self.channels[:, :, e : e + 2] = 0

    def fill_back(self, slopes: _Planes, store: _Planes | None, gradients: list[Array]) -> None:
        if store is not None:
            for source, channels, target in self._stored(store, slopes):
                self.kernels.copy_rows_back(source, channels, self.patch.sources, target)
            return
        for gradient, place in zip(gradients, self._places(slopes), strict=True):
            self.kernels.pack_back(gradient, self.patch.sources, self.cover, *place)

    def separate(self) -> None:
        """Bridge the gaps in Q and U, and add to E and B what this scale brings within reach."""
        if (spin := self.patch.spin) is None:
            return
        for e, stokes in zip(self.cascade.spins, self.planes.stokes, strict=True):
            if len(self.cover):
                self.kernels.combine(stokes, self.cover, spin.bridge, spin.handedness, stokes, 0)
                self.kernels.copy_rows(stokes, _Q_AND_U, self.patch.ghosts, stokes)
            self.kernels.combine(stokes, self.cover[:0], spin.separation, spin.handedness, self.channels, e)
            self.kernels.copy_rows(self.channels, range(e, e + 2), self.patch.ghosts, self.channels)

    def separate_back(self, slopes: _Planes) -> None:
        if (spin := self.patch.spin) is None:
            return
        for e, stokes in zip(self.cascade.spins, slopes.stokes, strict=True):
            self.kernels.copy_rows_back(slopes.channels, range(e, e + 2), self.patch.ghosts, slopes.channels)
            self.kernels.combine_back(
                stokes, self.cover[:0], spin.separation, spin.handedness, slopes.channels, e
            )
            if len(self.cover):
                self.kernels.copy_rows_back(stokes, _Q_AND_U, self.patch.ghosts, stokes)
                self.kernels.combine_back(stokes, self.cover, spin.bridge, spin.handedness, stokes, 0)

    def take_moduli(self) -> None:
        """Set the new moduli to ``|x * psi_l|``. Gaps are bridged in x before, and in all moduli after."""
        bridge(self.kernels, self.channels, self.x, self.cover, FIELD, self.patch)
        self.kernels.write_moduli(self.channels, len(self.x), self.cover, self.patch)
        self.kernels.copy_rows(self.channels, self.new_moduli, self.patch.ghosts, self.channels)
        bridge(self.kernels, self.channels, self.moduli, self.cover, MODULI, self.patch)

    def take_moduli_back(self, slopes: Array) -> None:
        bridge_back(self.kernels, slopes, self.moduli, self.cover, MODULI, self.patch)
        self.kernels.copy_rows_back(slopes, self.new_moduli, self.patch.ghosts, slopes)
        self.kernels.write_moduli_back(self.channels, len(self.x), self.patch, slopes)
        bridge_back(self.kernels, slopes, self.x, self.cover, FIELD, self.patch)

    def add_products(self, totals: Array) -> None:
        """Filter x into W and the moduli into V, and add their products to `totals`."""
        self.kernels.add_products(self.channels, self.cover, self.patch, *self._sums(), totals)

    def add_products_back(self, totals: Array, slopes: Array) -> None:
        self.kernels.add_products_back(self.channels, self.cover, self.patch, *self._sums(), totals, slopes)

    def average_down(self, store: _Planes) -> None:
        """Average everything into the next scale's store, each over its own observed pixels."""
        self._average(self.kernels.average, self.kernels.combine, self.planes, store)

    def average_down_back(self, slopes: _Planes, store: _Planes) -> None:
        self._average(self.kernels.average_back, self.kernels.combine_back, slopes, store)

    def _average(self, average: _Kernel, combine: _Kernel, planes: _Planes, store: _Planes) -> None:
        masked = [(self.x, FIELD), (self.moduli, MODULI)]
        for channels, of in masked if len(self.cover) else [(range(self.moduli.stop), FIELD)]:
            average(planes.channels, channels, self.cover, of, self.patch.down, store.channels)
        if spin := self.patch.spin:
            for fine, coarse in zip(planes.stokes, store.stokes, strict=True):
                combine(fine, self.cover, spin.down, spin.handedness, coarse, 0)

    def _stored(self, store: _Planes, planes: _Planes) -> Iterator[tuple[Array, range, Array]]:
        """Yield each array of a store, the channels that it holds, and the array that it fills."""
        yield store.channels, range(self.new_moduli.start), planes.channels
        for source, target in zip(store.stokes, planes.stokes, strict=True):
            yield source, _Q_AND_U, target

    def _places(self, planes: _Planes) -> list[tuple[Array, int]]:
        """Give the array and the channel into which each input is packed."""
        places = [(planes.channels, channel) for channel in self.x]
        for q, stokes in zip(self.cascade.spins, planes.stokes, strict=True):
            places[q : q + 2] = [(stokes, channel) for channel in _Q_AND_U]
        return places

    def _sums(self) -> tuple[Partition, Products]:
        """Give the regions over which this level sums, and the products that it sums."""
        divisions = self.cascade.divisions
        wanted = wanted_products(self.geometry.orientations, len(divisions), len(self.x), self.cascade.wanted)
        cuts = divisions[self.scale]
        regions = regional_partition(self.geometry, self.scale, self.band, cuts) if cuts else self.patch.whole
        return regions, wanted[self.scale]
