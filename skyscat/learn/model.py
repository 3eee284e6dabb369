"""What classifying and regressing share: from maps to the features that a model sees."""

import dataclasses
import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from skyscat.arrays import Array, PathLike
from skyscat.errors import InputError, about, remark
from skyscat.io.netcdf import Contents, write_dataset
from skyscat.learn import migrations, storage
from skyscat.learn.alterations import CUT, TOLERATED, WIDE
from skyscat.learn.amplitude import amplitude_helps
from skyscat.learn.folds import Strata
from skyscat.learn.judging import NewMap, judged
from skyscat.learn.masks import KeptMasks
from skyscat.learn.measuring import Sampler, seed_of
from skyscat.learn.novelty import Novelty
from skyscat.learn.nuisances import Beam, Instrument
from skyscat.learn.patches import WRAPPERS
from skyscat.learn.state import Learnt, ModelState
from skyscat.learn.table import Table, tabulated
from skyscat.learn.verdicts import fields_of
from skyscat.maps.fields import Field
from skyscat.maps.fill import KEEP_ALL, Fill
from skyscat.maps.grid import Grid
from skyscat.maps.skymap import SkyMap
from skyscat.maps.units import in_unit
from skyscat.pipeline import MapFile, Reading, Survey, Treatment, as_masking, is_one_map
from skyscat.results.descriptor import Descriptor
from skyscat.results.features import FeatureTable, scales_beyond
from skyscat.results.registry import descriptor_name
from skyscat.scattering.scatcov import ScatCov
from skyscat.work import Runner, memory
from skyscat.work.digests import digest
from skyscat.work.mpi import job_ranks
from skyscat.work.ranks import World
from skyscat.work.runner import Call, first_good
from skyscat.work.shared import write_from_any_rank

if TYPE_CHECKING:
    import xarray as xr

_MATRICES = 31  # of features by features, that a fit holds at its peak for each class and one more; measured


def survey_of(
    maps: Any, mask: Any, masks: Any, geometry: str, reading: Reading, treatment: Treatment, fill: Fill
) -> Survey:
    """Check the maps and masks that a model is given. A sequence given as `mask` counts as `masks`."""
    if is_one_map(maps, geometry):
        raise InputError("training needs a sequence of maps")
    if isinstance(mask, dict):  # by channel, and the same for all maps
        mask = [mask] * len(maps)
    if mask is not None and not is_one_map(mask, geometry):
        if masks is not None:
            raise InputError("`mask=` has a mask for each map or channel, so `masks=` cannot be given too")
        mask, masks = None, mask
    shared, own = (as_masking(mask, reading.nest),), None if masks is None else list(masks)
    return Survey(list(maps), geometry, reading, shared, own, treatment, fill)


def fixed_by_first(survey: Survey, skip_bad: bool) -> tuple[Survey, Field, Grid]:
    """Fix a survey's grid and fill by the first map that can be read. Gives that map, and its own grid."""

    def read(index: int) -> tuple[Field, Grid]:
        observation = dataclasses.replace(survey, masks=None, fill=KEEP_ALL)[index]
        return observation.masked(), next(iter(observation.grids.values()))

    settled = survey.settled_by_first(skip_bad)
    first, came_on = first_good(read, len(survey), skip_bad)
    return settled.on_grid_of(first), first, came_on


def agreed_world(survey: Survey, *settings: object, mpi: bool = True) -> World:
    """Give the ranks that share a job, once it is sure that all were given the same."""
    world = job_ranks() if mpi else World()
    if world.size > 1:
        key = digest(survey.signature(), survey.treatment, survey.reading, *settings)
        world.agree(key, "maps or settings")
    return world


class SkyModel(ModelState[Learnt]):
    """A model of maps or cells, which is fitted, applied and saved."""

    SCORES_ONLY: ClassVar[bool] = False  # if so, a fit skips all that only the judging of new maps needs

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a netCDF file, which `skyscat.load` reads. Under MPI, any or all ranks may call this."""
        self.check_fitted()
        write = functools.partial(write_dataset, dataset=self._contents())
        write_from_any_rank(path, write, overwrite=overwrite)

    @classmethod
    def from_dataset(cls, dataset: "xr.Dataset") -> Self:
        """Rebuild the model that `save` wrote."""
        dataset = migrations.upgraded(dataset)
        model = storage.model_from(dataset, cls)
        model._restore(dataset)
        return model

    def measured(
        self, maps: Any, *, mask: Any = None, simulated: bool = False, reading: Reading | None = None
    ) -> list[SkyMap | Array]:
        """Give a sequence of maps as the model measures them; if `simulated`, with its beam and noise.

        Of several channels, it gives the first.
        """
        survey, sampler = self._new_survey(maps, mask, reading), self.sampler_
        shown = []
        for position in range(len(survey)):
            new = NewMap(survey, position, self.reading_)
            field = new.read(sampler)
            with about(new.name):
                if simulated:
                    random = np.random.default_rng(seed_of(field))
                    greatest = [nuisance.drawn(random)[-1] for nuisance in self.instrument_.nuisances]
                    field = self.instrument_.applied(field, greatest, random)
                shown.append(_shown(sampler.transformed(field)))
        return shown

    def departures(self, features: Array) -> Array:
        """Give ``[scale]``: how far a map's `features` of each scale lie from the training's, in deviations.

        That is the rms over them, in the nearest class. A feature belongs to its coarsest scale.
        """
        table = self.table_
        by_scale = table.coarsest == np.arange(len(table.wavelengths))[:, None]
        return (self.novelty_.mean_model or self.model_).distance(np.where(by_scale, features, np.nan))

    @abstractmethod
    def _own_contents(self) -> Contents:
        """Lay out `model_` and its labels."""

    @abstractmethod
    def _restore(self, dataset: "xr.Dataset") -> None:
        """Undo `_own_contents`."""

    def _could_improve(self) -> bool:
        """Tell whether the held-out score is one that more features could clearly better."""
        return True

    def _contents(self) -> Contents:
        return storage.model_contents(self, self._own_contents())

    def _alterations(self, grid: Grid) -> list[str]:
        """Name the kinds of alteration that some training maps get."""
        if self.SCORES_ONLY:
            return [*TOLERATED]
        return [*TOLERATED, WIDE, CUT] if grid.nside and not self.cells else [*TOLERATED, WIDE]

    def _training_survey(self, maps: Any, mask: Any, masks: Any, reading: Reading | None) -> Survey:
        if not 0 < self.min_sky <= 1 or not 0 <= (in_unit(self.min_scale, None) or 0) < math.inf:
            raise InputError("min_sky must be above 0 and at most 1, and min_scale must be zero or more")
        descriptor = ScatCov() if self.descriptor is None else self.descriptor
        if not isinstance(descriptor, tuple(WRAPPERS.values())):
            descriptor_name(descriptor)
        descriptor.check_cells(self.cells)
        treatment = Treatment(self.nside, transform=self.map_transform)
        reading = self._with_ordering(reading or Reading(), descriptor)
        fill = Fill.of(self.missing, self.keep_zeros)
        return survey_of(maps, mask, masks, descriptor.geometry, reading, treatment, fill)

    def _with_ordering(self, reading: Reading, descriptor: Descriptor[Any]) -> Reading:
        stated = (nest for nest in (reading.nest, self.nest, descriptor.nest) if nest is not None)
        return dataclasses.replace(reading, nest=next(stated, None))

    def _scales(self, table: FeatureTable, grid: Grid) -> range:
        """Give the scales that `min_scale`, `max_scale` and `lmax` leave."""
        sizes = table.wavelengths * (60 if grid.nside else 1)
        least, most = self.scale_limits(grid).values()
        first = max((sizes < (least or 0)).sum(), scales_beyond(self.lmax, table.windows))
        scales = range(first, (sizes <= (math.inf if most is None else most)).sum())
        if not scales:
            name = "min_scale" if scales.stop == len(sizes) else "max_scale"
            ends = f"the largest is {sizes[-1]:.0f} {Beam().unit(grid)}, and the smallest {sizes[0]:.0f}"
            raise InputError(f"{name} leaves no scale: {ends}")
        return scales

    def _fit(
        self,
        survey: Survey,
        labels: Array,
        groups: Array,
        strata: Strata,
        train: Callable[[Table, Array], tuple[Learnt, Array]],
        runner: Runner,
    ) -> None:
        """Measure the maps into a table, and `train` on that and its groups."""
        parameters = self.get_params()
        plain = {name: value for name, value in parameters.items() if name != "noise"}
        world = agreed_world(survey, labels, groups, plain, mpi=self.mpi)
        with world.together():
            survey, first, came_on = fixed_by_first(survey, runner.skip_bad)
            grid = Grid(survey.geometry, first.grid.shape)
            descriptor = (self.descriptor or ScatCov()).resolved(grid, self.cells)
            features = descriptor.table(grid, self.cells, first.spins)
            scales = self._scales(features, grid)
            instrument = Instrument.of(parameters, first.grid, survey.reading.nest, first.units.values())
            masking = survey.shared[0].record()
            _require_memory(len(features.names), strata, instrument)
        world.agree(digest(instrument.noise.low, instrument.noise.high), "noise")
        if descriptor.amplitude or instrument.noise.high:
            survey = survey.in_units(first.units)

        sampler = Sampler(descriptor, first.spins, self.cells, self.min_sky, self.map_transform, self.lmax)
        kinds = self._alterations(grid)
        width = len(features.names)
        with tabulated(survey, sampler, instrument, strata, width, runner, world, kinds) as whole:
            fill = survey.fill.knowing(found for record in whole.records for found in record.get("fill", ()))
            table = whole.select(features, scales)
            groups = table.merged(groups)
            self.model_, held_out_distances = train(table, groups)

        self.descriptor_, self.instrument_ = descriptor, instrument
        self.grid_, self.spins_ = grid, first.spins
        self.units_ = first.units if descriptor.amplitude else {}
        self.columns_, self.offsets_ = np.isin(np.arange(width), table.columns), table.offsets
        self.evened_ = table.evened
        self.reading_ = _choices(survey)
        kept = zip(table.records, labels[table.maps.position], strict=True)
        records = [record | {"label": label.tolist()} for record, label in kept]
        treated = {"nside": self.nside, "transform": self.map_transform, "pixel_size": survey.pixel_size}
        self.inputs_ = {"maps": records, **masking, **treated, "skipped": list(runner.skipped.values())}
        self.inputs_ |= {"fill": fill.findings}
        if self.SCORES_ONLY:
            return

        self.novelty_ = Novelty.fitted(held_out_distances, table, groups)
        self.response_ = table.response()
        given_on = Grid(survey.geometry, came_on.shape, frame=came_on.frame or first.grid.frame)
        self.masks_ = KeptMasks.of(survey, table.maps.position, list(first.spins), given_on)
        offered = descriptor.get_params().get("amplitude") is False and self._could_improve()
        if offered and amplitude_helps(table):
            remark(
                "the maps' amplitude tells much of their labels, and the features leave it out; "
                "if the data are calibrated as the simulations are, train with `amplitude=True`"
            )

    def _new_survey(self, maps: Any, mask: Any, reading: Reading | None) -> Survey:
        """Prepare maps for the trained model. They have their own beam and noise."""
        self.check_fitted()
        reading = self._with_ordering(reading or Reading(), self.descriptor_)
        treatment = Treatment(self.grid_.nside, transform=self.map_transform)
        fill = Fill.of(self.missing, self.keep_zeros).knowing(self.inputs_.get("fill", ()))
        mask = None if isinstance(mask, SkyMap | np.ndarray) and mask is self.mask_ else mask
        survey: Survey = survey_of(maps, mask, None, self.grid_.geometry, reading, treatment, fill)
        shared, pixel_size = (*survey.shared, *self.masks_.maskings), self.inputs_.get("pixel_size")
        survey = dataclasses.replace(survey, shared=shared, shape=self.grid_.shape, pixel_size=pixel_size)
        return survey.in_units(self.units_)

    def _apply(
        self,
        maps: Any,
        mask: Any,
        reading: Reading | None,
        runner: Runner | None,
        names: Sequence[str],
        *,
        neighbours: bool = False,
    ) -> dict[str, Any]:
        """Judge maps. Gives the arrays of those `names`, and the fields of `Verdicts`."""
        self.check_fitted()
        single = is_one_map(maps, self.grid_.geometry)
        survey = self._new_survey([maps] if single else maps, mask, reading)
        world = agreed_world(survey, self.cells, mpi=self.mpi)
        model_key = functools.cache(lambda: storage.digest_of(self._contents()))

        def task(position: int) -> Call:
            new = NewMap(survey, position, self.reading_)
            work = functools.partial(judged, self, new, neighbours=neighbours)
            return Call(lambda: digest(new.observation.key(), new.name, model_key()), work)

        results = (runner or Runner()).gather(world, len(survey), task)
        fields = fields_of(list(results.values()), names, self.cells, self.feature_names_, single=single)
        return fields | {"names": tuple(map(survey.name, results))}


def _require_memory(features: int, strata: Strata, instrument: Instrument) -> None:
    """Refuse, before any map is measured, a fit whose covariances would not fit."""
    matrices = _MATRICES * (strata.targets.shape[1] + 1) * instrument.copies
    advice = "use fewer channels, pairs of them or scales, or narrower ranges of beam and noise"
    memory.require(8 * features**2 * matrices, f"a model of {features} features", advice)


def _choices(survey: Survey) -> Reading:
    """Give the columns and the HDU from which all the files of a survey are read."""
    given = {(m.field, m.hdu) if isinstance(m, MapFile) else None for m in survey.maps}
    if len(given) == 1 and (choice := given.pop()):
        return Reading(() if choice[0] is None else (choice[0],), hdu=choice[1])
    return Reading(survey.reading.fields, survey.reading.spin2, survey.reading.hdu)


def _shown(field: Field) -> SkyMap | Array:
    """Give the first channel of a field, with NaN where it is not seen."""
    channel, grid = field.hidden().channels[0], field.grid
    values = channel.components[0]
    return SkyMap.on(grid, values, channel.unit) if grid.nside else values
