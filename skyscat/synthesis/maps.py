"""What a synthesis or a separation is given, as plain arrays on one grid, and its coefficients."""

import copy
import dataclasses
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from skyscat.arrays import Array, as_numpy, is_tensor, namespace
from skyscat.errors import InputError
from skyscat.maps.channel import Channel
from skyscat.maps.fields import Field
from skyscat.maps.grid import Grid
from skyscat.scattering.geometry.footprint import PixelList
from skyscat.scattering.scatcov import ScatCov
from skyscat.sphere import healpix
from skyscat.synthesis.bases import Basis, Fourier, Harmonics
from skyscat.synthesis.patch import Patch, is_patch
from skyscat.work import memory

_ROUNDING = 1e-14  # of a mean over many pixels, in double precision
_BESIDE = 8  # steps on each side of a border, with which that across it is compared
_JUMP = 4.0  # of their deviations, beyond which a step is a seam
_BYTES_PER_VALUE = 700  # the optimiser's history, and what torch keeps for the gradient


@dataclass(frozen=True, eq=False)
class Maps:
    """Fields ``[map, component, *shape]`` with their weights. Values of zero weight are zero."""

    basis: Basis
    values: Array
    weights: Array

    @classmethod
    def of(
        cls, field: Field, like: Basis | None = None, *, periodic: bool | None = None, cropped: bool = False
    ) -> "Maps":
        """Take every member of a field's batch as one map, on a grid of its own or `like` another's.

        By default an image or a series is `periodic` if it joins up. A sky that is `cropped` needs only
        its observed pixels.
        """
        if periodic and field.grid.nside:
            raise InputError("only an image or a series can be periodic, not a sky")
        if any(c.weights is not None and c.components[0].size < c.weights.size for c in field.channels):
            raise InputError("there are more masks than fields; for statistics of their own, use `regions=`")
        field = field.gathered().nested()
        basis = _basis_for(field, like, cropped)
        shape = basis.shape
        own, wanted = field.grid.pixels, basis.grid.pixels
        job, advice = "the optimiser", "use a lower resolution"
        if own is not None and wanted is None:
            job, advice = "fitting so wide a footprint on the whole sky", f"{advice}, or fit its parts apart"
        memory.require(_BYTES_PER_VALUE * basis.size * len(basis.spins), job, advice)
        if wanted is None:
            field = field.whole()
        else:
            field = field.moved(lambda a, outside: healpix.looked_up(a, own, wanted, outside), pixels=wanted)

        def stack(arrays: list[Array]) -> Array:
            full = [np.broadcast_to(array, field.batch_shape + shape).reshape(-1, *shape) for array in arrays]
            return np.stack(full, axis=1, dtype=float)

        values = stack([values for channel in field.channels for values in channel.components])
        weights = stack([channel.footprint for channel in field.channels for _ in channel.components])
        if not weights.reshape(-1, basis.size).any(axis=1).all():
            raise InputError("a field has no pixel that is observed and unmasked")
        if isinstance(basis, Fourier):
            periodic = like.periodic if like else periodic
            periodic = _joins_up(np.where(weights > 0, values, np.nan)) if periodic is None else periodic
            basis = dataclasses.replace(basis, periodic=periodic)
        # In one layout, or the order of sums, and so their rounding, would depend on how the maps were given.
        values = np.ascontiguousarray(np.where(weights > 0, values, 0))
        return cls(basis, values, np.ascontiguousarray(weights))

    @classmethod
    def full(cls, basis: Basis, values: Array) -> "Maps":
        """Take fields that have no gaps."""
        return cls(basis, values, np.broadcast_to(1.0, values.shape))

    @classmethod
    def under(cls, basis: Basis, values: Array, weights: Array) -> "Maps":
        """Give all the fields the same weights."""
        return cls(basis, np.where(weights > 0, values, 0), np.broadcast_to(weights, values.shape))

    @property
    def seen(self) -> Array:
        """Where there are data."""
        return self.weights > 0

    @property
    def means(self) -> Array:
        """``[map, component, 1, ...]``. Q and U depend on the frame, and have none."""
        means = self._averaged(self.values)
        means[:, np.flatnonzero(self.basis.spins)] = 0
        return means

    @property
    def deviations(self) -> Array:
        """``[component, 1, ...]``, from the mean variance of the maps. Q and U share theirs."""
        variances = self._averaged((self.values - self.means) ** 2).mean(axis=0)
        return np.sqrt(self.basis.shared(variances))

    @property
    def constant(self) -> bool:
        """Whether some component varies by no more than the rounding of its mean."""
        return bool((self.deviations <= _ROUNDING * abs(self.means).max(axis=0)).any())

    def covers(self, grid: Grid) -> bool:
        """Tell whether no pixel is missing that lies wholly within a target's grid, which may be finer."""
        if grid.pixels is None:
            return bool(self.weights.min() == 1)
        own = self.basis.grid
        each = max(grid.shape[0] // own.shape[0], 1)
        parents, counts = np.unique_counts(grid.pixels // each)
        return bool((healpix.looked_up(self.weights, own.pixels, parents[counts == each], 0) == 1).all())

    def only_scalars(self) -> "Maps":
        """Leave out Q and U."""
        named = zip(self.basis.names, self.basis.channels, strict=True)
        names = tuple(name for name, own in named if not self.basis.spins[own.start])
        basis = dataclasses.replace(self.basis, spins=(0,) * len(names), names=names)
        return Maps(basis, self.values[:, self.basis.scalars], self.weights[:, self.basis.scalars])

    def observed(self, component: int) -> Array:
        """List the observed values of one component, in all the maps."""
        return np.asarray(self.values[:, component][self.weights[:, component] > 0])

    def with_values(self, values: Array) -> "Maps":
        """Replace the values where there are data."""
        return dataclasses.replace(self, values=np.where(self.seen, values, 0))

    def averaged(self, coarse: Basis) -> "Maps":
        """Average down to a coarser grid."""
        if coarse == self.basis:
            return self
        weights = coarse.resized(self.weights)
        sums = np.array([self.basis.averaged(field, coarse) for field in self.values * self.weights])
        return Maps(coarse, sums / np.where(weights > 0, weights, 1), weights)

    def rough_spectra(self) -> Array:
        """Give ``[band, component, component]``, after filling the holes so that their edges add no power."""
        spectra = []
        for values, seen in zip(self.values - self.means, self.seen, strict=True):
            spectra.append(self.basis.spectra(self.basis.inpainted(values, seen)) / seen.mean())
        return np.asarray(np.mean(spectra, axis=0))

    def _averaged(self, values: Array) -> Array:
        return np.average(values, tuple(range(2, values.ndim)), self.weights, keepdims=True)


def _basis_for(field: Field, like: Basis | None, cropped: bool) -> Basis:
    """Choose the grid of a NESTED field: a `Patch` if all that is needed of a sky lies close together."""
    grid, names = field.grid, tuple(field.spins)
    spins = tuple(channel.spin for channel in field.channels for _ in channel.components)
    if not grid.nside:
        return Fourier(grid.shape, spins, names)
    if isinstance(like, Patch):
        if like.nside < grid.nside:
            raise InputError(f"its resolution is finer than that of the other maps, nside {like.nside}")
        return dataclasses.replace(like.at(grid.nside), spins=spins, names=names)
    needed = grid.pixels
    if cropped:
        seen = [channel.footprint.reshape(-1, len(grid.held)).any(axis=0) for channel in field.channels]
        needed = np.flatnonzero(np.any(seen, axis=0)) if needed is None else needed[np.any(seen, axis=0)]
    if like or needed is None or not is_patch(grid.nside, needed):
        return Harmonics(grid.shape, spins, names)
    return Patch((len(needed),), spins, names, footprint=PixelList.of(grid.nside, needed))


def _joins_up(fields: Array) -> bool:
    """Tell whether ``[map, component, *shape]`` step across each border no more than they do beside it."""
    for axis in range(2, fields.ndim):
        lines = fields.take(range(-_BESIDE - 1, _BESIDE + 1), axis, mode="wrap")
        steps = np.ma.masked_invalid(abs(np.diff(np.moveaxis(lines, (axis, 1), (0, 1)), axis=0)))
        means = steps.reshape(*steps.shape[:2], -1).mean(axis=-1)
        across, beside = means[_BESIDE], means[np.arange(len(means)) != _BESIDE]
        if not (across <= beside.mean(axis=0) + _JUMP * beside.std(axis=0)).filled(False).all():
            return False
    return True


def checked_descriptor(descriptor: ScatCov | None) -> ScatCov:
    """Give the descriptor, or the default one, if it has a gradient."""
    if descriptor is None:
        return ScatCov()
    if not isinstance(descriptor, ScatCov) or descriptor.engine != "native":
        raise InputError("the descriptor must be a ScatCov on the native engine, which has a gradient")
    descriptor.settings()
    return descriptor


def changed(scat: ScatCov, **parameters: object) -> ScatCov:
    """Copy a descriptor with other parameters."""
    return copy.copy(scat).set_params(**parameters)


def field_of(basis: Basis, fields: Array | Tensor, weights: Array | None = None) -> Field:
    """Give fields ``[..., component, *shape]`` as descriptors take them, with weights of the same axes."""
    axis = -1 - len(basis.shape)
    components = namespace(fields).moveaxis(fields, axis, 0)
    channels = []
    for name, own in zip(basis.names, basis.channels, strict=True):
        tensors = tuple(part if is_tensor(part) else None for part in components[own])
        mask = None if weights is None else np.moveaxis(weights, axis, 0)[own.start]
        channels.append(Channel(name, tuple(as_numpy(components[own])), mask, None, tensors, is_window=True))
    return Field(basis.grid, tuple(channels))
