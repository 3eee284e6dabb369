"""The scattering cascade and its gradient, for any geometry and device.

From the finest scale j to the coarsest, with psi_l the wavelet of orientation l::

    W[j, l]      = x * psi_l            the field's wavelet coefficients
    M[j, l]      = |W[j, l]|            their moduli
    V[j', l', l] = M[j', l'] * psi_l    for this scale's moduli and those of every finer scale j'

S1 to S4 are means of products of W and V, which `layout` lists. Then x and every M are
averaged down to the next scale. So x and the M are the *channels* of one array, and W and V,
which are that array filtered, are never stored. Several fields are more channels of that array:
each is filtered once, however many pairs it is in.

A field of spin 2 is two of those fields, E and B. Its Q and U are averaged down beside them, and at
each scale give E and B the wavelengths that they still lack: see `geometry.spin`.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.scattering.batches import Batch, standardising
from skyscat.scattering.geometry.base import Geometry, regional_partition
from skyscat.scattering.kernels.devices import Kernels
from skyscat.scattering.kernels.products import Products
from skyscat.scattering.kernels.tables import FIELD, MODULI, Partition
from skyscat.scattering.layout import wanted_products
from skyscat.scattering.masking import MaskedPatch, masked_patches

_Q_AND_U = range(2)
_Kernel = Callable[..., None]


class _Planes(NamedTuple):
    """Arrays ``[map, row, channel, lane]``: x with its moduli, and the Q and U of each field of spin 2."""

    channels: Array
    stokes: list[Array]


def scatter(batch: Batch, kernels: Kernels) -> Array:
    """Give ``[map, weighting, region, element]``: the weighted sums of each pair, for standardised maps."""
    sums = batch.plan.new_sums(*batch.places.shape)
    for level in _levels(batch, kernels):
        level.filter_and_sum_products(sums)  # S1 to S4, from W and V
        del level  # before the next one takes its memory
    return sums


def _levels(batch: Batch, kernels: Kernels) -> Iterator["_Level"]:
    """Yield every patch with its x and M, finest first."""
    plan, weights, scales = batch.plan, batch.weights, batch.plan.settings.scales
    geometry = plan.geometry if weights is None else plan.geometry.around(weights)
    finer = coarser = None  # x and M at rest between two scales
    for masked in masked_patches(geometry, scales, weights, spin=any(plan.spins)):
        level = _Level(batch, kernels, geometry, masked)
        if level.band == 0:
            finer, coarser = coarser, None
            if finer is not None:
                geometry.complete(level.scale, [finer.channels, *finer.stokes])
            if level.scale + 1 < scales:
                coarser = level.new_store(level.scale + 1, level.moduli.stop, clear=geometry.partial)
        level.load(finer)  # x, and M of the finer scales
        level.separate_e_and_b()
        level.bridge_gaps(level.x, FIELD)
        level.filter_and_take_moduli()  # M = |x * psi|
        level.fill_halo(level.channels, level.new_moduli)
        level.bridge_gaps(level.moduli, MODULI)
        yield level
        if coarser is not None:
            level.average_down(coarser)
        del level, masked  # before the next ones take their memory


def scatter_back(batch: Batch, kernels: Kernels, of_sums: Array) -> list[Array]:
    """Give the gradient of ``sum(of_sums * scatter(batch))`` for each standardised component.

    There must be one weighting. The steps are those of `scatter`, backwards.
    """
    gradients = [np.zeros(values.shape, batch.plan.geometry.dtype) for values in batch.values]
    levels = list(_levels(batch, kernels))
    stores: dict[int, _Planes] = {}  # the gradient of x and M as they come into each scale
    while levels:
        level = levels.pop()
        stores.pop(level.scale + 2, None)
        slopes = level.new_planes(level.patch.rows, level.moduli.stop, clear=True)
        if level.scale + 1 in stores:
            level.average_down_back(slopes, stores[level.scale + 1])
        level.filter_and_sum_products_back(slopes.channels, of_sums)
        level.bridge_gaps_back(slopes.channels, level.moduli, MODULI)
        level.fill_halo_back(slopes.channels, level.new_moduli)
        level.filter_and_take_moduli_back(slopes.channels)
        level.bridge_gaps_back(slopes.channels, level.x, FIELD)
        level.separate_e_and_b_back(slopes)
        if level.scale and level.scale not in stores:
            stores[level.scale] = level.new_store(level.scale, level.new_moduli.start, clear=True)
        level.load_back(slopes, stores.get(level.scale), gradients)
    return gradients


class _Level:
    """One patch of one scale.

    Its `channels` ``[map, row, channel, lane]`` are the field `x`, then the `moduli`, which end
    with this scale's `new_moduli`. A method that ends in ``_back`` transposes its namesake, and
    works on `slopes`, the gradient of the channels.
    """

    def __init__(self, batch: Batch, kernels: Kernels, geometry: Geometry, masked: MaskedPatch) -> None:
        self.batch, self.kernels, self.geometry = batch, kernels, geometry
        self.scale, self.band, self.patch = masked.scale, masked.band, masked.patch
        self.mask = kernels.put(masked.mask)
        fields = len(batch.values)
        per_scale = fields * geometry.orientations
        count = fields + (self.scale + 1) * per_scale
        self.x = range(fields)
        self.moduli = range(fields, count)
        self.new_moduli = range(count - per_scale, count)
        self.maps, self.q_channels = len(batch.places), batch.plan.stokes
        self.channels = kernels.workspace(self.maps, self.patch.rows, count, geometry.dtype)
        self.planes = _Planes(self.channels, self._new_stokes(self.patch.rows))

    def new_planes(self, rows: int, channels: int, *, clear: bool) -> _Planes:
        """Allocate channels, and Q and U as zeros."""
        fields = self.kernels.allocate(self.maps, rows, channels, self.geometry.dtype, clear)
        return _Planes(fields, self._new_stokes(rows))

    def _new_stokes(self, rows: int) -> list[Array]:
        shape = self.maps, rows, len(_Q_AND_U)
        return [self.kernels.allocate(*shape, self.geometry.dtype, True) for _ in self.q_channels]

    def new_store(self, scale: int, channels: int, *, clear: bool) -> _Planes:
        """Allocate the store that feeds a scale."""
        return self.new_planes(self.geometry.store_rows(scale), channels, clear=clear)

    def load(self, store: _Planes | None) -> None:
        """Take x and the finer moduli from a store or, at the finest scale, x from the batch."""
        if store is not None:
            self._copy(self.kernels.copy_rows, store, self.planes)
            return
        batch = self.batch
        for values, moments, place in zip(
            batch.values, batch.moments, self._places(self.planes), strict=True
        ):
            near = self.geometry.near(self.band, values)
            self.kernels.pack(near, self.patch.sources, standardising(moments), self.mask, *place)
        for e in self.q_channels:
            self.channels[:, :, e : e + 2] = 0

    def load_back(self, slopes: _Planes, store: _Planes | None, gradients: list[Array]) -> None:
        if store is not None:
            self._copy(self.kernels.copy_rows_back, store, slopes)
            return
        for gradient, place in zip(gradients, self._places(slopes), strict=True):
            self.kernels.pack_back(gradient, self.patch.sources, self.mask, *place)

    def _copy(self, copy_rows: _Kernel, store: _Planes, planes: _Planes) -> None:
        copy_rows(store.channels, range(self.new_moduli.start), self.patch.sources, planes.channels)
        for stored, stokes in zip(store.stokes, planes.stokes, strict=True):
            copy_rows(stored, _Q_AND_U, self.patch.sources, stokes)

    def _places(self, planes: _Planes) -> list[tuple[Array, int]]:
        """Give the array and the channel into which each component is packed."""
        places = [(planes.channels, channel) for channel in self.x]
        for q, stokes in zip(self.q_channels, planes.stokes, strict=True):
            places[q : q + 2] = [(stokes, channel) for channel in _Q_AND_U]
        return places

    def fill_halo(self, array: Array, channels: range) -> None:
        """Copy the pixels that have just been computed to the slots from which their neighbours read them."""
        self.kernels.copy_rows(array, channels, self.patch.ghosts, array)

    def fill_halo_back(self, slopes: Array, channels: range) -> None:
        self.kernels.copy_rows_back(slopes, channels, self.patch.ghosts, slopes)

    def separate_e_and_b(self) -> None:
        """Bridge the gaps in Q and U, and add to E and B what this scale brings within reach."""
        if (spin := self.patch.spin) is None:
            return
        for e, stokes in zip(self.q_channels, self.planes.stokes, strict=True):
            if len(self.mask):
                self.kernels.combine(stokes, self.mask, spin.bridge, spin.handedness, stokes, 0)
                self.fill_halo(stokes, _Q_AND_U)
            self.kernels.combine(stokes, self.mask[:0], spin.separation, spin.handedness, self.channels, e)
            self.fill_halo(self.channels, range(e, e + 2))

    def separate_e_and_b_back(self, slopes: _Planes) -> None:
        if (spin := self.patch.spin) is None:
            return
        combine_back = self.kernels.combine_back
        for e, stokes in zip(self.q_channels, slopes.stokes, strict=True):
            self.fill_halo_back(slopes.channels, range(e, e + 2))
            combine_back(stokes, self.mask[:0], spin.separation, spin.handedness, slopes.channels, e)
            if len(self.mask):
                self.fill_halo_back(stokes, _Q_AND_U)
                combine_back(stokes, self.mask, spin.bridge, spin.handedness, stokes, 0)

    def bridge_gaps(self, channels: range, of: int) -> None:
        """Give the pixels that channel `of` of the mask lacks the mean of those around them."""
        if len(self.mask):
            self.kernels.average(self.channels, channels, self.mask, of, self.patch.envelope, self.channels)
            self.fill_halo(self.channels, channels)

    def bridge_gaps_back(self, slopes: Array, channels: range, of: int) -> None:
        if len(self.mask):
            self.fill_halo_back(slopes, channels)
            self.kernels.average_back(slopes, channels, self.mask, of, self.patch.envelope, slopes)

    def filter_and_take_moduli(self) -> None:
        """Set the new moduli to ``|x * psi_l|``."""
        self.kernels.write_moduli(self.channels, len(self.x), self.mask, self.patch)

    def filter_and_take_moduli_back(self, slopes: Array) -> None:
        self.kernels.write_moduli_back(self.channels, len(self.x), self.patch, slopes)

    def filter_and_sum_products(self, sums: Array) -> None:
        """Filter x into W and the moduli into V, and add their products to `sums`."""
        self.kernels.add_products(self.channels, self.mask, self.patch, *self._products(), sums)

    def filter_and_sum_products_back(self, slopes: Array, of_sums: Array) -> None:
        self.kernels.add_products_back(
            self.channels, self.mask, self.patch, *self._products(), of_sums, slopes
        )

    def _products(self) -> tuple[Partition, Products]:
        """Give the regions over which this level sums, and the products that it sums."""
        plan, regions = self.batch.plan, self.patch.whole
        if divisions := plan.divisions_at(self.scale):
            regions = regional_partition(self.geometry, self.scale, self.band, divisions)
        wanted = wanted_products(self.geometry.orientations, plan.settings.scales, len(self.x), plan.pairs)
        return regions, wanted[self.scale]

    def average_down(self, store: _Planes) -> None:
        """Average everything into the next scale's store, each over its own observed pixels."""
        self._average(self.kernels.average, self.kernels.combine, self.planes, store)

    def average_down_back(self, slopes: _Planes, store: _Planes) -> None:
        self._average(self.kernels.average_back, self.kernels.combine_back, slopes, store)

    def _average(self, average: _Kernel, combine: _Kernel, planes: _Planes, store: _Planes) -> None:
        masked = [(self.x, FIELD), (self.moduli, MODULI)]
        for channels, of in masked if len(self.mask) else [(range(self.moduli.stop), FIELD)]:
            average(planes.channels, channels, self.mask, of, self.patch.down, store.channels)
        if spin := self.patch.spin:
            for fine, coarse in zip(planes.stokes, store.stokes, strict=True):
                combine(fine, self.mask, spin.down, spin.handedness, coarse, 0)
