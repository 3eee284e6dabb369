"""From a `Field` to the `Coefficients` of its pairs of channels, a pass of the cascade at a time."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from skyscat.arrays import Array, Arrays, is_complex, namespace
from skyscat.errors import InputError
from skyscat.maps.channel import Channel
from skyscat.maps.fields import Field
from skyscat.maps.pairs import Pair, channel_names
from skyscat.scattering.axes import DIAGNOSTICS
from skyscat.scattering.batches import passes
from skyscat.scattering.channels import swapped
from skyscat.scattering.coefficients import Coefficients
from skyscat.scattering.cropping import laid_out
from skyscat.scattering.engines import Engine
from skyscat.scattering.estimates import Estimate
from skyscat.scattering.geometry.footprint import Footprint
from skyscat.scattering.geometry.labels import Labels
from skyscat.scattering.jackknife import Jackknife, choose_jackknife
from skyscat.scattering.plan import Plan, geometry_for
from skyscat.scattering.settings import Settings
from skyscat.sphere import healpix
from skyscat.work import memory

_MOST_CELL_BYTES = 2**28  # beyond which a partial map's result leaves out the cells that are far from it


def measured(
    field: Field,
    pairs: Sequence[Pair],
    settings: Settings,
    engine: Engine,
    jackknife: bool | int,
    *,
    both_orders: bool,
    labels: Labels | None = None,
) -> dict[Pair, Coefficients]:
    """Give the coefficients of the `pairs` and, if `both_orders`, of each cross the other way round."""
    _check(engine, settings, jackknife, field)
    parts = _parts(field, pairs, settings, engine, jackknife, both_orders, labels)
    if not any(part.sky_fraction.any() for part in parts.values()):
        advice = "between scattered holes, only coarser scales can be measured"
        raise InputError(
            f"no sky is left: every pixel is masked or missing, or too near one that is; {advice}"
        )
    return {pair: parts[pair] for pair in pairs} | parts


def _parts(
    given: Field,
    pairs: Sequence[Pair],
    settings: Settings,
    engine: Engine,
    jackknife: bool | int,
    both_orders: bool,
    labels: Labels | None = None,
) -> dict[Pair, Coefficients]:
    tensors = given.tensors
    only_own_cells = given.grid.pixels is not None and _bytes_of_every_cell(settings) > _MOST_CELL_BYTES
    field, as_given = laid_out(given, settings, engine)
    grid, batch_shape, regions = field.grid, field.batch_shape, None
    if jackknife:
        regions, *others = {_jackknife(field.member(i), settings, jackknife) for i in np.ndindex(batch_shape)}
        if others:  # a pass sums over one set of regions, and each map is to have its own
            members = (given.member((i,)) for i in range(batch_shape[0]))
            each = [_parts(member, pairs, settings, engine, jackknife, both_orders) for member in members]
            return {pair: Coefficients.stack([own[pair] for own in each]) for pair in each[0]}

    parts = {}
    for needed, group in passes(field, pairs, apart="many pairs in one pass" not in engine.can):
        names = list(channel_names(needed.spins))
        owners = [channel for channel in needed.channels for _ in channel.components]
        spins = tuple(channel.spin for channel in owners)
        positions = tuple((names.index(a), names.index(b)) for a, b in group)
        geometry = geometry_for(settings, grid, any(spins))
        is_window = all(channel.is_window for channel in needed.channels)
        plan = Plan(
            settings, grid, geometry, batch_shape, spins, positions, regions, both_orders, is_window, labels
        )

        estimates = _of_every_batch(plan, needed, engine)
        results = [estimate.statistics for estimate in estimates]
        if tensors:
            from skyscat.scattering.gradients import attached  # which imports torch

            results = attached(plan, needed, engine.kernels, results, tensors[0], as_given)
        if (cells := settings.cells) and isinstance(geometry, Footprint):
            own = geometry.region_numbers(cells)
            if only_own_cells:
                settings = dataclasses.replace(settings, own_cells=tuple(own.tolist()))
            else:
                results = [in_every_cell(arrays, own, cells, len(batch_shape)) for arrays in results]
        # B changes sign in a mirror. HEALPix's is that of a view from outside, and a usual WCS looks outward.
        opposite = [e + 1 for e in plan.stokes if (grid.pixel_size or 0) > 0]
        for pair, (x, y), statistics, estimate in zip(group, positions, results, estimates, strict=True):
            arrays = _negated(statistics, x in opposite, y in opposite)
            resamples = _negated(estimate.resamples, x in opposite, y in opposite)
            own_settings = _settings_of(settings, owners, x, y, arrays)
            parts[pair] = _labelled(arrays, resamples, own_settings, reverse=False)
            if both_orders and x != y:
                own_settings = _settings_of(settings, owners, y, x, arrays)
                parts[pair[::-1]] = _labelled(arrays, resamples, own_settings, reverse=True)
    return parts


def _check(engine: Engine, settings: Settings, jackknife: bool | int, field: Field) -> None:
    tensors = field.tensors
    if jackknife and settings.cells:
        raise InputError("`cells=` and `jackknife=` cannot be combined; leave one out")
    gradient = any(tensor.requires_grad for tensor in tensors)
    for ability, is_needed in (("cells", settings.cells), ("jackknife", jackknife), ("gradients", gradient)):
        if is_needed and ability not in engine.can:
            raise InputError(f'the {settings.engine} engine has no {ability}; use `engine="native"`')
    if tensors and jackknife:
        raise InputError("a jackknife has no gradient: pass the field as a NumPy array")


def _jackknife(field: Field, settings: Settings, wanted: bool | int) -> Jackknife:
    """Cut one field into regions, by its weights."""
    weight = field.footprint.ravel()
    return choose_jackknife(field.grid, geometry_for(settings, field.grid), wanted, weight)


def _of_every_batch(plan: Plan, field: Field, engine: Engine) -> list[Estimate]:
    """Give each pair's statistics ``[*batch_shape, cell, ...]``, and their resamples along a first axis."""
    count, leading = math.prod(plan.batch_shape), plan.batch_shape
    estimates = [Estimate({}, {}) for _ in plan.pairs]

    def place(arrays: Arrays, places: Array, whole: Arrays) -> None:
        for name, array in arrays.items():
            own = array.shape[places.ndim :]
            if places.size == count:
                whole[name] = array.reshape(count, *own)
            else:
                whole.setdefault(name, np.empty((count, *own), array.dtype))[places] = array

    for batch in engine.batches(plan, field):
        for whole, found in zip(estimates, engine.measure(batch), strict=True):
            place(found.statistics, batch.places, whole.statistics)
            place(found.resamples, batch.places, whole.resamples)
    for statistics, resamples in estimates:
        for name, array in statistics.items():
            statistics[name] = array.reshape(leading + array.shape[1 if plan.cells else 2 :])
        for name, array in resamples.items():
            resamples[name] = np.moveaxis(array.reshape(*leading, *array.shape[1:]), len(leading), 0)
        if plan.jackknife:
            statistics["patches"] = np.full(leading, plan.jackknife.label)
    return estimates


def _bytes_of_every_cell(settings: Settings) -> int:
    """Give the size of one field's S4, if it has all the cells of the sphere."""
    entries = math.comb(settings.scales + 2, 3) * settings.orientations**3
    return healpix.count(settings.cells or 1) * entries * np.dtype(complex).itemsize


def in_every_cell(arrays: Arrays, own: Array, cells: int, axis: int) -> Arrays:
    """Extend the `axis` of a footprint's `own` cells to the whole sphere, with no sky in the others."""
    count = healpix.count(cells)
    size = sum(array.nbytes for array in arrays.values()) * count / len(own)
    memory.require(size, "a result for every cell", "use larger cells, or fewer scales or orientations")
    extended = {}
    for name, array in arrays.items():
        nothing = 0 if name in DIAGNOSTICS else complex(np.nan, np.nan) if is_complex(array) else np.nan
        shape = (*array.shape[:axis], count, *array.shape[axis + 1 :])
        extended[name] = namespace(array).full(shape, nothing, dtype=array.dtype, device=array.device)
        extended[name][(*[slice(None)] * axis, own)] = array
    return extended


def _negated(arrays: Arrays, first: bool, second: bool) -> Arrays:
    """Give the arrays that a pair would have, if its `first` or its `second` field had the other sign."""
    is_odd = {"S1": first != second, "S2": first != second, "S3": first, "S3P": second}
    return {name: -array if is_odd.get(name) else array for name, array in arrays.items()}


def _settings_of(settings: Settings, owners: list[Channel], x: int, y: int, arrays: Arrays) -> Settings:
    """Add what depends on the pair, and the orientations that an option of foscat's may have added."""
    first, last = owners[min(x, y)].unit, owners[max(x, y)].unit
    unit = first if first == last else first and last and f"({first} {last})^(1/2)"
    spins = owners[x].spin, owners[y].spin
    return dataclasses.replace(settings, unit=unit, spins=spins, orientations=arrays["S2"].shape[-1])


def _labelled(statistics: Arrays, resamples: Arrays, settings: Settings, *, reverse: bool) -> Coefficients:
    """Label the arrays of a pair, or those of its two fields the other way round."""
    arrays = dict(statistics)
    if "S2X" in arrays:
        powers = arrays.pop("S2X"), arrays.pop("S2Y")
        arrays["own_power"] = namespace(arrays["S2"]).stack(powers, axis=-3)
    if reverse:
        arrays = swapped(arrays, arrays["S4P"])
    arrays.pop("S4P", None)
    errors = _labelled(resamples, {}, settings, reverse=reverse) if resamples else None
    return Coefficients(**{"S3P": None, **arrays}, settings=settings, resamples=errors)  # type: ignore[arg-type]
