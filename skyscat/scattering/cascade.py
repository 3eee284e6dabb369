"""The scattering cascade, for any geometry and device.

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

The channels change only through the kernels, whose transposes `gradients` runs in the reverse order.
"""

from typing import NamedTuple

from skyscat.arrays import Array
from skyscat.scattering.batches import Batch, standardising
from skyscat.scattering.geometry.base import Geometry, regional_partition
from skyscat.scattering.kernels.devices import Kernels
from skyscat.scattering.kernels.tables import FIELD, MODULI
from skyscat.scattering.layout import wanted_products
from skyscat.scattering.masking import MaskedPatch, masked_patches

_Q_AND_U = range(2)


class _Store(NamedTuple):
    """Arrays ``[map, row, channel, lane]``: x with its moduli, and the Q and U of each field of spin 2."""

    channels: Array
    stokes: list[Array]


def scatter(batch: Batch, kernels: Kernels) -> Array:
    """Give ``[map, weighting, region, element]``: the weighted sums of each pair, for standardised maps."""
    plan, weights, scales = batch.plan, batch.weights, batch.plan.settings.scales
    geometry = plan.geometry if weights is None else plan.geometry.around(weights)
    sums = plan.new_sums(*batch.places.shape)
    finer = coarser = None  # x and M at rest between two scales
    for masked in masked_patches(geometry, scales, weights, spin=any(plan.spins), is_window=plan.is_window):
        level = _Level(batch, kernels, geometry, masked)
        if level.band == 0:
            finer, coarser = coarser, None
            if finer is not None:
                geometry.complete(level.scale, [finer.channels, *finer.stokes])
            if level.scale + 1 < scales:
                coarser = level.new_store()
        level.load(finer)  # x, and M of the finer scales
        level.separate_e_and_b()
        level.bridge_gaps(level.x, FIELD)
        level.filter_and_take_moduli()  # M = |x * psi|
        level.fill_halo(level.channels, level.new_moduli)
        level.bridge_gaps(level.moduli, MODULI)
        level.filter_and_sum_products(sums)  # S1 to S4, from W and V
        if coarser is not None:
            level.average_down(coarser)
        del level, masked  # before the next ones take their memory
    return sums


class _Level:
    """One patch of one scale.

    Its `channels` ``[map, row, channel, lane]`` are the field `x`, then the `moduli`, which end
    with this scale's `new_moduli`. Its `stokes` hold the Q and U of each field of spin 2.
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
        self.e_channels = batch.plan.stokes  # each with its B next
        self.channels = kernels.workspace(len(batch.places), self.patch.rows, count, geometry.dtype)
        self.stokes = self._new_stokes(self.patch.rows)

    def _new_stokes(self, rows: int) -> list[Array]:
        shape = len(self.channels), rows, len(_Q_AND_U)
        return [self.kernels.allocate(*shape, self.geometry.dtype, True) for _ in self.e_channels]

    def new_store(self) -> _Store:
        """Allocate the store that feeds the next scale."""
        rows = self.geometry.store_rows(self.scale + 1)
        shape = len(self.channels), rows, self.moduli.stop
        channels = self.kernels.allocate(*shape, self.geometry.dtype, self.geometry.partial)
        return _Store(channels, self._new_stokes(rows))

    def load(self, store: _Store | None) -> None:
        """Take x and the finer moduli from a store or, at the finest scale, x from the batch."""
        sources = self.patch.sources
        if store is not None:
            self.kernels.copy_rows(store.channels, range(self.new_moduli.start), sources, self.channels)
            for stored, stokes in zip(store.stokes, self.stokes, strict=True):
                self.kernels.copy_rows(stored, _Q_AND_U, sources, stokes)
            return
        places = [(self.channels, channel) for channel in self.x]
        for e, stokes in zip(self.e_channels, self.stokes, strict=True):
            places[e : e + 2] = [(stokes, channel) for channel in _Q_AND_U]
            self.channels[:, :, e : e + 2] = 0
        for values, moments, place in zip(self.batch.values, self.batch.moments, places, strict=True):
            near = self.geometry.near(self.band, values)
            self.kernels.pack(near, sources, standardising(moments), self.mask, *place)

    def fill_halo(self, array: Array, channels: range) -> None:
        """Copy the pixels that have just been computed to the slots from which their neighbours read them."""
        self.kernels.copy_rows(array, channels, self.patch.ghosts, array)

    def separate_e_and_b(self) -> None:
        """Bridge the gaps in Q and U, and add to E and B what this scale brings within reach."""
        if (spin := self.patch.spin) is None:
            return
        for e, stokes in zip(self.e_channels, self.stokes, strict=True):
            if len(self.mask):
                self.kernels.combine(stokes, self.mask, spin.bridge, spin.handedness, stokes, 0)
                self.fill_halo(stokes, _Q_AND_U)
            self.kernels.combine(stokes, self.mask[:0], spin.separation, spin.handedness, self.channels, e)
            self.fill_halo(self.channels, range(e, e + 2))

    def bridge_gaps(self, channels: range, of: int) -> None:
        """Give the pixels that channel `of` of the mask lacks the mean of those around them."""
        if len(self.mask):
            self.kernels.average(self.channels, channels, self.mask, of, self.patch.envelope, self.channels)
            self.fill_halo(self.channels, channels)

    def filter_and_take_moduli(self) -> None:
        """Set the new moduli to ``|x * psi_l|``."""
        self.kernels.write_moduli(self.channels, len(self.x), self.mask, self.patch)

    def filter_and_sum_products(self, sums: Array) -> None:
        """Filter x into W and the moduli into V, and add their products to each region's `sums`."""
        plan, regions = self.batch.plan, self.patch.whole
        if divisions := plan.divisions_at(self.scale):
            regions = regional_partition(self.geometry, self.scale, self.band, divisions)
        wanted = wanted_products(self.geometry.orientations, plan.settings.scales, len(self.x), plan.pairs)
        self.kernels.add_products(self.channels, self.mask, self.patch, regions, wanted[self.scale], sums)

    def average_down(self, store: _Store) -> None:
        """Average everything into the next scale's store, each over its own observed pixels."""
        assert self.patch.down
        masked = [(self.x, FIELD), (self.moduli, MODULI)]
        for channels, of in masked if len(self.mask) else [(range(self.moduli.stop), FIELD)]:
            self.kernels.average(self.channels, channels, self.mask, of, self.patch.down, store.channels)
        if (spin := self.patch.spin) and spin.down:
            for fine, coarse in zip(self.stokes, store.stokes, strict=True):
                self.kernels.combine(fine, self.mask, spin.down, spin.handedness, coarse, 0)
