"""From a `Field` to the `Coefficients` of its pairs of channels, a pass of the cascade at a time."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from skyscat.arrays import Array, is_complex, namespace
from skyscat.errors import InputError
from skyscat.maps.fields import Field
from skyscat.maps.pairs import Pair
from skyscat.scattering import gradients, jobs
from skyscat.scattering.axes import DIAGNOSTICS
from skyscat.scattering.batches import Batch, batch_of, passes
from skyscat.scattering.channels import swapped
from skyscat.scattering.coefficients import Coefficients
from skyscat.scattering.cropping import cropped
from skyscat.scattering.estimates import Arrays, Job
from skyscat.scattering.geometry.footprint import Footprint
from skyscat.scattering.kernels import devices
from skyscat.scattering.settings import Settings
from skyscat.sphere import healpix
from skyscat.work import memory

if TYPE_CHECKING:
    from torch import Tensor

_MOST_CELL_BYTES = 2**28  # beyond which a partial map's result leaves out the cells that are far from it


def measured(
    field: Field,
    pairs: Sequence[Pair],
    settings: Settings,
    jackknife: bool | int,
    device: str | None,
    foscat_options: dict[str, object],
    *,
    both_orders: bool,
) -> dict[Pair, Coefficients]:
    """Give the coefficients of the `pairs` and, if `both_orders`, of each cross the other way round."""
    tensors = [tensor for tensor in _sources(field) if tensor is not None]
    _check(settings, jackknife, tensors)
    on_gpu = [str(tensor.device) for tensor in tensors if tensor.is_cuda]
    kernels = devices.kernels_for(str(device or next(iter(on_gpu), "cpu")))
    if settings.engine == "foscat" or settings.doubled or kernels is not devices.NUMBA:
        field = field.gathered()  # only the plain cascade takes a sky in parts
    given = field.grid
    field, places = cropped(field, settings)
    if settings.engine == "foscat" or settings.doubled:
        field = field.nested()
    divisions = jobs.jackknife_divisions(settings, batch_of(field), jackknife) if jackknife else None

    def to_given(gradient: Array) -> Array:
        """Lay a gradient ``[item, pixel]`` out as the field was given."""
        if places is not None:
            whole = np.zeros((len(gradient), *given.shape))
            whole[:, places] = gradient
            return whole
        if given.pixels is not None and field.grid.pixels is None:
            return gradient[:, given.pixels]
        return gradient if field.grid.nest == given.nest else healpix.reorder(gradient, to_nest=given.nest)

    parts = {}
    for needed, group in passes(field, pairs, apart=settings.engine == "foscat"):
        batch = batch_of(needed, group, field.batch_shape)
        spin = any(batch.spins) and settings.engine == "native"
        job = Job(settings, jobs.geometry_for(settings, batch.nest, spin, batch.pixels), divisions, kernels)
        found = jobs.run(job, batch, foscat_options, both_orders=both_orders)
        results = [full for full, _ in found]
        if tensors:
            results = _attached(job, batch, results, _sources(needed), tensors[0], to_given)
        if (cells := settings.cells) and isinstance(job.geometry, Footprint):
            own_cells = job.geometry.region_numbers(cells)
            if given.pixels is not None and _bytes_of_every_cell(settings) > _MOST_CELL_BYTES:
                settings = dataclasses.replace(settings, own_cells=tuple(own_cells.tolist()))
            else:
                results = [in_every_cell(full, own_cells, cells, len(batch.leading)) for full in results]
        for pair, positions, full, (_, partial) in zip(group, batch.pairs, results, found, strict=True):
            own = _settings_of(settings, batch, positions, full)
            parts[pair] = _coefficients(full, partial, own, reverse=False)
            if both_orders and pair[0] != pair[1]:
                own = _settings_of(settings, batch, positions[::-1], full)
                parts[pair[::-1]] = _coefficients(full, partial, own, reverse=True)
    if not any(part.sky_fraction.any() for part in parts.values()):
        advice = "between scattered holes, only coarser scales can be measured"
        raise InputError(
            f"no sky is left: every pixel is masked or missing, or too near one that is; {advice}"
        )
    return {pair: parts[pair] for pair in pairs} | parts


def _sources(field: Field) -> "list[Tensor | None]":
    """Give the tensor, if any, behind each component of each channel."""
    return [t for channel in field.channels for t in channel.tensors or [None] * len(channel.components)]


def _check(settings: Settings, jackknife: bool | int, tensors: "list[Tensor]") -> None:
    if jackknife and settings.cells:
        raise InputError("cells and jackknife cannot be combined")
    if settings.engine == "foscat" and (jackknife or settings.cells):
        raise InputError(f'{"cells" if settings.cells else "jackknife"} needs engine="native"')
    if tensors and jackknife:
        raise InputError("a jackknife has no gradient: pass the field as a NumPy array")
    if settings.engine == "foscat" and any(tensor.requires_grad for tensor in tensors):
        raise InputError('gradients need engine="native"')


def _attached(
    job: Job,
    batch: Batch,
    results: list[Arrays],
    sources: "list[Tensor | None]",
    model: "Tensor",
    to_given: Callable[[Array], Array],
) -> list[Arrays]:
    """Join the results to torch's graph. `to_given` lays a gradient out as the `sources` are."""
    from skyscat.scattering import autograd

    def pull_back(slopes: list[Arrays]) -> list[Array]:
        return [to_given(gradient) for gradient in gradients.pull_back(job, batch, results, slopes)]

    return autograd.attached(results, sources, pull_back, model)


def _bytes_of_every_cell(settings: Settings) -> int:
    """Give the size of one field's S4, if it has all the cells of the sphere."""
    return (
        healpix.count(settings.cells or 1) * 16 * math.comb(settings.scales + 2, 3) * settings.orientations**3
    )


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


def _settings_of(settings: Settings, batch: Batch, pair: tuple[int, int], arrays: Arrays) -> Settings:
    """Add what depends on the pair, and the orientations that an option of foscat's may have added."""
    first, last = (batch.units[i] for i in sorted(pair))
    unit = first if first == last else first and last and f"({first} {last})^(1/2)"
    spins = tuple(batch.spins[i] for i in pair)
    return dataclasses.replace(settings, unit=unit, spins=spins, orientations=arrays["S2"].shape[-1])


def _coefficients(full: Arrays, partial: Arrays | None, settings: Settings, *, reverse: bool) -> Coefficients:
    """Label the arrays of a pair, or those of its two fields the other way round."""
    arrays = dict(full)
    other_s4 = arrays.pop("S4P", None)
    if "S2X" in arrays:
        powers = arrays.pop("S2X"), arrays.pop("S2Y")
        arrays["own_power"] = namespace(powers[0]).stack(powers, axis=-3)
    if reverse:
        arrays = swapped(arrays, other_s4)
    resamples = None if partial is None else _coefficients(partial, None, settings, reverse=reverse)
    return Coefficients(**{"S3P": None, **arrays}, settings=settings, resamples=resamples)  # type: ignore[arg-type]
