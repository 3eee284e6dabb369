"""Null tests: whether a sky differs from Gaussian skies, or from a set of simulations."""

import dataclasses
import functools
import html
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from skyscat.arrays import Array, PathLike
from skyscat.errors import InputError, about, check_count, remark
from skyscat.io.output import write_csv
from skyscat.maps.fields import Field
from skyscat.maps.skymap import SkyMap
from skyscat.pipeline.inputs import FieldLike, MaskLike
from skyscat.pipeline.observing import Masking, Treatment
from skyscat.pipeline.survey import Reading, Survey, as_masking, is_one_map
from skyscat.results.descriptor import Descriptor, FeatureTable
from skyscat.scattering.scatcov import ScatCov
from skyscat.significance import ranking
from skyscat.simulate.gaussian import GaussianSkies
from skyscat.work import Runner
from skyscat.work.mpi import job_ranks
from skyscat.work.ranks import World
from skyscat.work.runner import digest

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DRAWS = 200
LEAST_SKIES = 4  # null ones: fewer give no scatter
MOST_DRAWS = 10**6
LEVEL = 0.05  # of significance, for the verdict and the thresholds
_LOST_SHARE = 0.01  # of the sky's weight, that a simulation may lack without a remark


@dataclass(frozen=True, eq=False, repr=False)
class NullTest:
    """The verdict of `null_test`.

    Attributes
    ----------
    p_value
        The share of skies, this one included, that are at least as unusual. It allows for every
        feature and cell that was looked at, and cannot fall below ``1 / (count + 1)``.
    features
        A table with a row for each feature: its `family`; its coarsest `scale`, that scale's
        `wavelength` and its `finest` scale; its `value`; the `expected` one and its `scatter`; its
        `deviation`, in standard deviations; and its `p_value`, corrected for the number of features.
    threshold, cell_threshold
        The deviation that one null sky in twenty reaches in some feature, and in some cell.
    samples
        ``[null sky, feature]``: the values of the null skies.
    where, cell_deviations
        With `cells`, maps of each cell's p-value, corrected for the number of cells and features,
        and of its largest deviation. Otherwise None.
    against
        "Gaussian skies" or "simulations".
    length_unit
        That of the wavelengths: "degrees" or "pixels".

    Examples
    --------
    >>> test = skyscat.null_test(skyscat.simulate.lognormal_sky(16, seed=0), draws=19)
    >>> test.p_value, bool(test.deviations.loc["S3", 0] > test.threshold)
    (0.05, True)

    """

    p_value: float
    features: pd.DataFrame
    threshold: float
    cell_threshold: float
    samples: Array
    where: SkyMap | None
    cell_deviations: SkyMap | None
    against: str
    length_unit: str

    @property
    def count(self) -> int:
        """The number of null skies."""
        return len(self.samples)

    @property
    def deviations(self) -> pd.DataFrame:
        """A table of family by scale: the deviation of largest size among its features."""
        groups = self.features.groupby(["family", "scale"], sort=False)["deviation"]
        return groups.agg(lambda group: max(group, key=abs)).unstack(sort=False).sort_index(axis=1)

    def summary(self) -> str:
        """Give the verdict in a few lines."""
        least = self.p_value <= 1 / (self.count + 1)
        verdict = "differs from" if self.p_value <= LEVEL else "cannot be told from"
        lines = [f"p = {self.p_value:.3g}: the sky {verdict} {self.count} {self.against} at the 5% level"]
        lines[0] += "; none is as unusual" if least else ""
        name = self.features["deviation"].abs().idxmax()
        deviation = self.features["deviation"][name]
        chance = f"chance gives up to {self.threshold:.1f}"
        lines.append(f"largest deviation: {deviation:+.1f} in {name}; {chance}")
        cells = np.empty(0) if self.where is None else self.where.values[~np.isnan(self.where.values)]
        if self.p_value <= LEVEL and abs(deviation) <= self.threshold and not (cells <= LEVEL).any():
            lines[1] += ", so the verdict rests on many features together"
        if self.where is not None:
            lines.append(f"{np.count_nonzero(cells <= LEVEL)} of {len(cells)} cells stand out")
        return "\n".join(lines)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write `features` as CSV, after a first row named "all" that holds `p_value`."""
        table = pd.concat([pd.DataFrame({"p_value": self.p_value}, ["all"]), self.features.astype(object)])
        rows = table[self.features.columns].fillna("").itertuples(name=None)
        write_csv(path, [("feature", *self.features.columns), *rows], overwrite=overwrite)

    def plot(self, path: PathLike | None = None, *, overwrite: bool = False) -> "Figure":
        """Draw the deviations, the families that deviate most over the null skies' band, and any cells."""
        from skyscat.report import figures, significance

        return figures.deliver(
            functools.partial(significance.plot_test, test=self), path, overwrite=overwrite
        )

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        table = self.deviations.to_html(float_format="{:+z.1f}".format, na_rep="")
        return f"<pre>{html.escape(self.summary())}</pre>{table}"


class _Task(NamedTuple):
    """The features of one null sky."""

    key: Callable[[], str]
    work: Callable[[], dict[str, Array]]

    def __call__(self) -> dict[str, Array]:
        return self.work()


class _Null:
    """An observed field, and how to measure it and the skies that it is compared with."""

    def __init__(self, sky: Field, descriptor: Descriptor[Any], cells: int | None) -> None:
        self.sky = sky
        self.descriptor = descriptor
        self.cells = cells
        arrays = (a for c in sky.hidden().channels for a in (*c.components, c.footprint))
        self.key = digest(
            "null test", sky.grid.shape, sky.spins, *arrays, descriptor.resolved(sky.grid), cells
        )

    def features(self, field: Field) -> dict[str, Array]:
        found = {"whole": self.descriptor.describe(field).values}
        return found | ({"cells": self.descriptor.describe(field, self.cells).values} if self.cells else {})

    def gaussian(self, seed: int) -> Callable[[int], _Task]:
        """Give the task of each draw."""
        # Skies that are tested with one seed still get draws of their own, so that their p-values are
        # independent. The brightest pixel tells them apart, in any unit.
        brightest = np.nanargmax(self.sky.hidden().channels[0].components[0])
        entropy = [seed, int(brightest)]
        # No tilt to the sky's S2: the test conditions on S2, and a tilt would bend the spectra's shape.
        fitted = functools.cache(lambda: GaussianSkies(self.sky, [*entropy, 0], tilted=False))
        return lambda index: _Task(
            lambda: digest(self.key, seed, index),
            lambda: self.features(fitted().draw([*entropy, index + 1])),
        )

    def simulated(self, simulations: Survey) -> Callable[[int], _Task]:
        """Give the task of each simulation."""
        least = (1 - _LOST_SHARE) * _total_weight(self.sky)

        def task(index: int) -> _Task:
            observation = simulations[index]

            def work() -> dict[str, Array]:
                field = observation.observed()
                with about(observation.name):
                    _check_like(field, self.sky)
                    if _total_weight(field) < least:
                        remark("some simulations lack pixels that the sky has; give all one `mask=`")
                    return self.features(field)

            return _Task(lambda: digest(self.key, observation.key()), work)

        return task


def _total_weight(field: Field) -> float:
    return sum(float(channel.footprint.sum(dtype=float)) for channel in field.channels)


def _check_like(simulation: Field, sky: Field) -> None:
    if simulation.spins != sky.spins or list(simulation.spins) != list(sky.spins):
        raise InputError(f"has the channels {list(simulation.spins)} where the sky has {list(sky.spins)}")
    if simulation.grid.shape != sky.grid.shape:
        raise InputError(f"has nside {simulation.grid.nside} and the sky {sky.grid.nside}; choose `nside=`")


def _footprints(field: Field, *, weighted: bool) -> dict[str, SkyMap | Array]:
    """Give each channel's weights, or just where it has any, as masks of no frame."""
    grid = field.grid
    nside = None if grid.pixels is None else grid.nside
    found = {}
    for channel in field.channels:
        weights = channel.footprint if weighted else (channel.footprint > 0).astype(np.float32)
        found[channel.name] = (
            SkyMap(weights, nest=True, pixels=grid.pixels, nside=nside) if grid.nside else weights
        )
    return found


def _under_one_mask(sky: Survey, against: Sequence[object], skip_bad: bool) -> tuple[Field, Survey]:
    """Hide in the simulations what the sky lacks, and in the sky what the first of them lacks."""
    unsampled = dataclasses.replace(sky, treatment=Treatment())[0].masked()
    seen = _footprints(unsampled, weighted=True)
    masks = {name: Masking((weights,)) for name, weights in seen.items()}
    simulations = dataclasses.replace(sky, maps=against, shared=(), masks=None)
    first = simulations.first(skip_bad)
    with about("the first simulation"):
        _check_like(first, sky[0].masked())
    if len({first.grid.frame, unsampled.grid.frame} - {None}) > 1:
        remark(
            f"the simulations are {first.grid.frame}, and are taken as {unsampled.grid.frame} like the sky"
        )
    simulations = dataclasses.replace(simulations, masks=[masks] * len(against))
    shared = _footprints(first, weighted=False)
    both = {name: Masking((weights, shared[name])) for name, weights in seen.items()}
    return dataclasses.replace(sky, shared=(), masks=[both])[0].observed(), simulations


def _verdict(null: _Null, found: list[dict[str, Array]], *, gaussian: bool) -> NullTest:
    """Rank the first of the skies' features among all of them."""
    grid, spins = null.sky.grid, null.sky.spins
    table = null.descriptor.table(grid, spins=spins)
    values = np.array([features["whole"] for features in found])
    faint = ranking.faint_b(table, values[0]) if gaussian else set()
    tested = np.isfinite(values).all(axis=0) & ~np.isin(table.names, table.spare)
    given = np.zeros_like(tested)
    if gaussian:
        tested, given = ranking.gaussian_roles(table, tested & ranking.comparable(table, faint))
    if not tested.any():
        raise InputError("no feature could be measured in the sky and in all the null skies")
    covariates = values[:, given], ranking.pixel_errors(table)[given]

    def scored(features: Array, own: FeatureTable) -> tuple[Array, Array]:
        scores = ranking.deviations(features, ranking.pixel_errors(own) * gaussian, *covariates)
        return scores, ranking.coherent(scores, own)

    table = table.chosen(np.flatnonzero(tested))
    values = values[:, tested]
    scores, sums = scored(values, table)
    if np.isnan(scores).all():
        raise InputError("the simulations and the sky are all alike; give independent simulations")
    maxima = ranking.largest(scores)
    statistics = [maxima, ranking.largest(sums), ranking.distances(scores)]
    where = cell_deviations = None
    if null.cells:
        of_cells = null.descriptor.table(grid, null.cells, spins)
        in_cells = np.array([features["cells"] for features in found])
        if gaussian:
            in_cells[..., ~ranking.comparable(of_cells, faint)] = np.nan
        local = scored(in_cells, of_cells)
        by_cell = ranking.largest(np.concatenate(local, axis=-1))
        statistics.append(by_cell.max(axis=1))
        own = np.where(by_cell[0] > 0, by_cell[0], np.nan)
        cell_deviations = SkyMap(own, nest=True, frame=grid.frame)
        where = SkyMap(ranking.corrected(own, statistics[-1]), nest=True, frame=grid.frame)

    columns = {
        "family": table.families,
        "scale": table.coarsest,
        "wavelength": table.wavelengths[table.coarsest],
        "finest": table.finest,
        "value": values[0],
        "expected": values[1:].mean(axis=0),
        "scatter": values[1:].std(axis=0, ddof=1),
        "deviation": scores[0],
        "p_value": ranking.corrected(scores[0], maxima),
    }
    varies = ~np.isnan(scores[0])
    return NullTest(
        p_value=ranking.p_value(statistics),
        features=pd.DataFrame(columns, pd.Index(table.names, name="feature"))[varies],
        threshold=ranking.threshold(maxima, LEVEL),
        cell_threshold=ranking.threshold(statistics[-1], LEVEL) if null.cells else np.nan,
        samples=values[1:, varies],
        where=where,
        cell_deviations=cell_deviations,
        against="Gaussian skies" if gaussian else "simulations",
        length_unit="degrees" if grid.nside else "pixels",
    )


def compare_with_null(
    sky: Survey,
    against: Sequence[object] | None,
    descriptor: Descriptor[Any],
    runner: Runner,
    world: World,
    *,
    draws: int | None = None,
    cells: int | None = None,
    seed: int = 0,
) -> NullTest:
    """Do `null_test` for the one map of a survey. The simulations are read and treated as it is."""
    check_count("`seed=`", seed, 0)
    cells = descriptor.check_cells(cells)
    with world.together():
        if against is None:
            if descriptor.geometry != "healpix":
                raise InputError("Gaussian skies need a HEALPix map; give simulations with `against=`")
            count = check_count("`draws=`", DRAWS if draws is None else draws, LEAST_SKIES, MOST_DRAWS)
            null = _Null(sky[0].observed(), descriptor, cells)
        else:
            if draws is not None or seed:
                raise InputError("`draws=` and `seed=` are for Gaussian skies, and not for `against=` maps")
            count = check_count("the number of simulations", len(against), LEAST_SKIES)
            field, simulations = _under_one_mask(sky, against, runner.skip_bad)
            if descriptor.amplitude:
                simulations = simulations.in_units({c.name: c.unit for c in field.channels})
            null = _Null(field, descriptor, cells)
        with about(sky.name(0)):
            observed = null.features(null.sky)
    world.agree(digest(sky.signature(), count, seed, cells, descriptor), "skies or settings")
    task = null.gaussian(seed) if against is None else null.simulated(simulations)
    found = list(runner.gather(world, count, task).values())
    check_count("the number of usable simulations", len(found), LEAST_SKIES)
    if 1 / (len(found) + 1) > LEVEL:
        remark(
            f"{len(found)} null skies cannot give a p-value under {1 / (len(found) + 1):.2g}; use 19 or more"
        )
    return _verdict(null, [observed, *found], gaussian=against is None)


def null_test(
    sky: FieldLike,
    against: Literal["gaussian"] | Sequence[FieldLike] | Array = "gaussian",
    mask: MaskLike = None,
    descriptor: Descriptor[Any] | None = None,
    seed: int = 0,
    *,
    draws: int | None = None,
    cells: int | None = None,
    nside: int | None = None,
    transform: str | None = None,
    nest: bool | None = None,
    keep_zeros: bool = False,
    runner: Runner | None = None,
    mpi: bool = True,
) -> NullTest:
    """Test whether a sky differs from isotropic Gaussian skies of its own spectra, or from simulations.

    Parameters
    ----------
    sky
        A `SkyMap`, a path or an array; a `Spin2`; or a dict of them.
    against
        "gaussian", or a list of simulations in the same forms. Files are read one at a time.
    mask
        Weights, as for `ScatCov`. The null skies get the same ones, and the sky's missing pixels.
    descriptor
        What is measured. Default: ``ScatCov(amplitude=True)``.
    seed, draws
        The seed of the Gaussian skies, and their number. Default: 200.
    cells
        Also test each HEALPix pixel of this nside, to show where the sky differs.
    nside, transform
        Average the sky and any simulations down, and then apply "log", "asinh" or "rank".
    nest
        The ordering of bare arrays, and of files that state none. Default: the descriptor's.
    keep_zeros
        Count a region of exact zeros as data. By default it is missing.
    runner
        ``skyscat.work.Runner(folder, progress=True)`` keeps finished skies for a rerun, and shows a bar.
    mpi
        Share the null skies among the ranks, which must all make this call.

    Returns
    -------
    NullTest
        The p-value, the deviation of each family and scale, and any map of cells.

    Raises
    ------
    InputError
        If the sky is a batch or has too few pixels, or the simulations are too few or unlike it.

    Examples
    --------
    >>> simulations = [skyscat.simulate.gaussian_sky(16, seed=seed) for seed in range(39)]
    >>> louder = skyscat.simulate.gaussian_sky(16, contrast=1.5, seed=99)
    >>> skyscat.null_test(louder, against=simulations).p_value
    0.025

    """
    descriptor = ScatCov(amplitude=True) if descriptor is None else descriptor
    if not isinstance(descriptor, Descriptor):
        raise InputError(f"`descriptor=` must be one such as ScatCov(), not {descriptor!r}")
    geometry = descriptor.geometry
    nest = descriptor.nest if nest is None else nest
    if not is_one_map(sky, geometry):
        raise InputError(
            f'the sky must be one "{geometry}" field, or a dict of them; test a batch one by one'
        )
    gaussian = isinstance(against, str) and against == "gaussian"
    if not gaussian and (is_one_map(against, geometry) or not hasattr(against, "__len__")):
        raise InputError('`against=` must be "gaussian", or a list of simulations')
    own = mask if isinstance(mask, Mapping) else as_masking(mask, nest, geometry)
    treatment = Treatment(nside, transform=transform)
    survey = Survey([sky], geometry, Reading(nest=nest), (), [own], treatment, keep_zeros)
    world = job_ranks() if mpi else World()
    simulations = None if gaussian else list(against)
    return compare_with_null(
        survey,
        simulations,
        descriptor,
        runner or Runner(workers=gaussian),
        world,
        draws=draws,
        cells=cells,
        seed=seed,
    )
