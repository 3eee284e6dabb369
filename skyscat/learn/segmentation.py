"""`segment`: the regions of one sky that are alike, found without simulations."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from skyscat.arrays import Array, Arrays, PathLike
from skyscat.errors import InputError, about, check_count
from skyscat.learn.classifier import OWN_ARRAYS, Prediction
from skyscat.learn.clustering import LEAST_CELLS, Cells
from skyscat.learn.dataset import of_all
from skyscat.learn.deviations import NORMAL_MAD
from skyscat.learn.measuring import MIN_SKY, Sampler
from skyscat.learn.model import agreed_world
from skyscat.learn.verdicts import fields_of, record_of
from skyscat.maps.fields import Field
from skyscat.maps.fill import Fill, Missing
from skyscat.maps.grid import Grid
from skyscat.maps.skymap import SkyMap
from skyscat.pipeline import FieldLike, MaskLike, Observation, Reading, Survey, Treatment, is_one_map
from skyscat.results.descriptor import Descriptor
from skyscat.results.features import FeatureTable
from skyscat.scattering.scatcov import ScatCov
from skyscat.work.runner import Call, Runner
from skyscat.work.threads import one_blas_thread

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Segmentation(Prediction):
    """A `Prediction` whose `classes` are the regions of one sky, numbered from 0 by falling area.

    A cell's `novelty` is its distance from its region, against the distances of all the sky's cells.

    Attributes
    ----------
    coherence
        How clearly the sky falls in two, from 0 for chance to 1. Above 0.38, the sky has regions.
    contrasts
        ``[region, feature]``: how far each feature of the `table` lies above its mean in the other regions,
        in the deviations of cells within a region.
    examples
        ``[region]``: the NESTED number of a typical cell.
    survey
        The map, and how it was read.

    Examples
    --------
    >>> found = skyscat.segment(skyscat.simulate.lognormal_sky(32, seed=0))
    >>> found.count, found.labels.shape
    (1, (192,))

    """

    coherence: float
    contrasts: Array
    examples: Array
    table: FeatureTable
    survey: Survey

    @property
    def count(self) -> int:
        """The number of regions."""
        return len(self.classes)

    @property
    def shares(self) -> Array:
        """``[region]``: its share of the cells that have enough sky."""
        return np.bincount(self.labels.compressed()) / self.seen.sum()

    def findings(self) -> list[str]:
        """Give the number of regions and their areas in a line."""
        cells = f"{self.seen.sum()} cells with enough sky"
        if self.count == 1:
            return [f"one region of {cells}"]
        return [f"{self.count} regions, with {', '.join(map('{:.0%}'.format, self.shares))} of the {cells}"]

    def measured(self) -> SkyMap:
        """Read the map again as it was measured; of several channels, the first."""
        field = self.survey[0].observed().hidden()
        return SkyMap.on(field.grid, field.channels[0].components[0], field.channels[0].unit)

    def plot(self, path: PathLike | None = None, *, index: int = 0, overwrite: bool = False) -> "Figure":
        """Draw the regions, paler where they are less sure, and save the figure if given a path."""
        return Prediction.plot(self.named(), path, index=index, overwrite=overwrite)

    def named(self) -> Self:
        """Give a copy whose `classes` are words for a legend."""
        names = [f"region {region} ({share:.0%})" for region, share in enumerate(self.shares)]
        return dataclasses.replace(self, classes=np.array(names))


def segment(
    sky: FieldLike,
    mask: MaskLike = None,
    cells: int = 4,
    count: int | None = None,
    seed: int = 0,
    *,
    descriptor: Descriptor[Any] | None = None,
    nside: int | None = None,
    transform: str | None = None,
    nest: bool | None = None,
    missing: Missing = None,
    keep_zeros: bool = False,
    mpi: bool = True,
) -> Segmentation:
    """Find the regions of one sky whose structure is alike, and how many there are.

    Parameters
    ----------
    sky, mask
        A HEALPix map or a dict of channels, and its weights, in any form that `ScatCov` takes.
    cells
        The nside of the cells of which regions are made.
    count
        The number of regions. Default: as many as the sky shows, which for a uniform sky is one.
    seed
        Of the shuffles that tell what chance would give.
    descriptor, nside, transform, nest, missing, keep_zeros, mpi
        As for `SkyClassifier`, whose `map_transform` is `transform` here.

    Returns
    -------
    Segmentation
        Its `labels` give the region of each NESTED cell, and are masked where there is too little sky.

    Raises
    ------
    InputError
        If the map cannot be used, or too few of its cells have enough sky.

    Examples
    --------
    >>> rough, smooth = (skyscat.simulate.lognormal_sky(32, slope=s, seed=s).values for s in (1, 3))
    >>> sky = np.where(np.arange(len(rough)) < len(rough) / 3, rough, smooth)
    >>> skyscat.segment(sky, nest=True).count, skyscat.segment(rough, nest=True).count
    (2, 1)

    """
    descriptor = ScatCov() if descriptor is None else descriptor
    if not isinstance(descriptor, Descriptor):
        raise InputError(f"`descriptor=` must be one such as ScatCov(), not {descriptor!r}")
    if not is_one_map(sky):
        raise InputError("the sky must be one HEALPix map, or a dict of them; segment a batch one by one")
    reading = Reading(nest=descriptor.nest if nest is None else nest)
    treatment, fill = Treatment(nside, transform=transform), Fill.of(missing, keep_zeros)
    survey = Survey([sky], "healpix", reading, (), [mask], treatment, fill)
    return segmented(survey, descriptor, cells, count, seed, mpi=mpi)


def segmented(
    survey: Survey, descriptor: Descriptor[Any], cells: int, count: int | None, seed: int, *, mpi: bool = True
) -> Segmentation:
    """Do `segment` for the one map of a survey. Ranks share its measuring, and all get the result."""
    if descriptor.geometry != "healpix" or survey.geometry != "healpix":
        raise InputError("only HEALPix maps can be segmented")
    descriptor.check_cells(check_count("`cells=`", cells, 1))
    check_count("`count=`", 1 if count is None else count, 1)
    check_count("`seed=`", seed, 0)
    world, observation = agreed_world(survey, descriptor, cells, count, seed, mpi=mpi), survey[0]
    spins = {name: 2 * (len(components) - 1) for name, components in observation.sources.items()}
    sampler = Sampler(descriptor, spins, cells, MIN_SKY, survey.treatment.transform)
    work = functools.partial(_regions_of, observation, sampler, count, seed)
    found = Runner().gather(world, 1, lambda _: Call(observation.key, work))[0]

    table = descriptor.table(Grid.sphere(int(found["measured_nside"])), cells, spins)
    return Segmentation(
        **fields_of([found], OWN_ARRAYS, cells, table.names, single=True),
        names=(observation.name,),
        classes=np.arange(len(found["examples"])),
        coherence=float(found["coherence"]),
        contrasts=found["contrasts"],
        examples=found["examples"],
        table=table,
        survey=survey,
    )


def _regions_of(observation: Observation, sampler: Sampler, count: int | None, seed: int) -> Arrays:
    """Measure a map and find its regions. Gives what `fields_of` and `Segmentation` need."""
    field = sampler.read(observation, in_parts=True)
    with about(observation.name), one_blas_thread():
        samples = sampler.samples(field, sampler.sky_of(field))
        seen = np.asarray(np.isfinite(samples.features).any(axis=1))
        if seen.sum() < LEAST_CELLS:
            raise InputError(
                f"{seen.sum()} of its cells have enough sky, and {LEAST_CELLS} must; raise `cells=`"
            )
        variances = _variances(field, sampler.count)
        cells = Cells(sampler.cells or 1, samples.cells[seen], samples.sky[seen], variances[seen])
        values = cells.standardised(samples.features[seen])
        regions, coherence = cells.regions(values, count, seed)
    by_area = np.argsort(-np.bincount(regions.probabilities.argmax(axis=1)), kind="stable")
    of_cells, of_regions = _described(cells, values, regions.probabilities[:, by_area])
    of_cells["between"] = regions.between
    found = {name: of_all(rows, seen) for name, rows in of_cells.items()} | of_regions
    return record_of(
        observation, field, samples, coherence=coherence, measured_nside=field.grid.sphere_nside, **found
    )


def _described(cells: Cells, values: Array, probabilities: Array) -> tuple[Arrays, Arrays]:
    """Tell how each cell departs from its region, and how each region does from the others."""
    means = np.linalg.lstsq(probabilities, values)[0]  # a cell on a border is a blend
    residuals = (values - probabilities @ means) * np.sqrt(cells.exposure)[:, None]
    deviations = np.where(values.any(axis=0), residuals.std(axis=0), np.inf)
    departures = residuals / deviations
    distances = np.log((departures**2).mean(axis=1))
    distances -= np.median(distances)
    of_cells = {
        "probabilities": probabilities,
        "plane": np.full((len(values), 2), np.nan),
        "novelty": distances / (np.median(abs(distances)) / NORMAL_MAD),
        "departures": departures,
    }

    is_member = probabilities.argmax(axis=1) == np.arange(len(means))[:, None]
    others = ~is_member @ values / (~is_member).sum(axis=1, keepdims=True).clip(1)
    merits = probabilities.T * cells.exposure * np.exp(-distances)  # sure, unmasked and near the mean
    examples = cells.numbers[np.where(is_member, merits, -1).argmax(axis=1)]
    return of_cells, {"contrasts": (means - others) / deviations, "examples": examples}


def _variances(field: Field, cells: int) -> Array:
    """Give ``[cell, channel]``: the variance of the observed pixels."""
    total, variances = functools.partial(field.grid.by_cell, np.add, cells=cells), []
    for channel in field.channels:
        values = channel.components[0].astype(float)
        values -= np.nanmin(field.grid.by_cell(np.fmin, values, cells))  # or a large offset drowns the rest
        count, values = total(~np.isnan(values)).clip(1), np.nan_to_num(values, copy=False)
        variances.append(total(values**2) / count - (total(values) / count) ** 2)
    return np.column_stack(variances)
