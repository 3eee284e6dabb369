"""Null tests: whether a sky differs from Gaussian skies, or from a set of simulations."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from skyscat.arrays import Array, Arrays
from skyscat.errors import InputError, about, check_count, remark
from skyscat.maps.fields import Field
from skyscat.maps.fill import Fill, Missing
from skyscat.maps.pairs import Wanted
from skyscat.maps.skymap import SkyMap
from skyscat.pipeline import FieldLike, Masking, MaskLike, Reading, Survey, Treatment, is_one_map
from skyscat.results.descriptor import Descriptor
from skyscat.scattering.scatcov import ScatCov
from skyscat.significance import whitened
from skyscat.significance.b_modes import tests_b_alone, unaliased_lmax, unleaked_wavelength
from skyscat.significance.draws import TRIALS, Draws, as_given, floors
from skyscat.significance.nulls import of_spectral_shape
from skyscat.significance.verdict import LEVEL, NullTest, verdict_on
from skyscat.significance.weights import Ties, is_rough
from skyscat.simulate.depth import Depths
from skyscat.work import Runner
from skyscat.work.digests import digest
from skyscat.work.mpi import job_ranks
from skyscat.work.ranks import World
from skyscat.work.runner import Call, first_good
from skyscat.work.threads import one_blas_thread

DRAWS = 200  # a p-value of 0.05 is then known to ±0.015
LEAST_SKIES = 4  # null ones: a mean and the sky that is left out leave fewer with next to no scatter
MOST_DRAWS = 10**6  # hours at the smallest nside, so a larger number is taken for a slip
_LOST_SHARE = 0.01  # of the sky's weight, that a simulation may lack without a remark


class _Measuring:
    """An observed field, and how to measure it and the skies that it is compared with."""

    def __init__(self, sky: Field, descriptor: Descriptor[Any], cells: int | None) -> None:
        self.sky = sky
        self.descriptor = descriptor
        self.cells = cells
        self.ties = Ties(sky)
        self.b_channels = tests_b_alone(sky, descriptor)
        arrays = (a for c in sky.hidden().channels for a in (*c.components, c.footprint))
        self.key = digest(
            "null test", sky.grid.shape, sky.spins, *arrays, descriptor.resolved(sky.grid), cells
        )

    def features(self, field: Field) -> Arrays:
        found = {"whole": self.descriptor.describe(field).values, "ties": self.ties.of(field)}
        if self.cells:
            found["cells"] = self.descriptor.describe(field, self.cells).values
            found |= whitened.measured(field, self.cells)
        return found

    def gaussian(self, draws: Draws) -> Callable[[int], Call]:
        """Give the tasks that resample a draw, and then that of each null sky."""
        key = digest(self.key, draws.key)
        return lambda index: Call(
            lambda: digest(key, index),
            lambda: (
                draws.shifts(index, self.features)
                if index < TRIALS
                else self.features(draws.draw(index - TRIALS))
            ),
        )

    def cut(self, skies: Sequence[Arrays], lmax: float | None, longest: float) -> list[Arrays]:
        """Give NaN for the features that the power beyond `lmax` can move, and drop such whitened maps.

        Features beyond the `longest` wavelength get NaN too.
        """
        for key, cells in {"whole": None, **({"cells": self.cells} if self.cells else {})}.items():
            table = self.descriptor.table(self.sky.grid, cells, self.sky.spins)
            rows = table.cut(np.array([sky[key] for sky in skies]), lmax)
            rows[..., table.beyond(longest)] = np.nan
            if self.b_channels:  # what E leaks shows in that shape long before it does in the power
                rows[..., of_spectral_shape(table)] = np.nan
            skies = [sky | {key: row} for sky, row in zip(skies, rows, strict=True)]
        if self.cells and lmax is not None:
            count = np.count_nonzero(whitened.limits(self.sky.grid) < lmax)
            skies = [sky | {key: sky[key][:, :count] for key in ("power", "peak")} for sky in skies]
        return list(skies)

    def simulated(self, simulations: Survey) -> Callable[[int], Call]:
        """Give the task of each simulation."""
        least = (1 - _LOST_SHARE) * _total_weight(self.sky)

        def task(index: int) -> Call:
            observation = simulations[index]

            def work() -> Arrays:
                field = observation.observed()
                with about(observation.name):
                    field = _like(field, self.sky)
                    if _total_weight(field) < least:
                        remark("some simulations lack pixels that the sky has; give all one `mask=`")
                    return self.features(field)

            return Call(lambda: digest(self.key, observation.key()), work)

        return task


def _total_weight(field: Field) -> float:
    return sum(float(channel.footprint.sum(dtype=float)) for channel in field.channels)


def _like(simulation: Field, sky: Field) -> Field:
    """Give a simulation the sky's order of channels, and refuse one of another size."""
    if simulation.grid.shape != sky.grid.shape:
        advice = "; choose `nside=`" if sky.grid.nside else ""
        raise InputError(f"has {simulation.grid.size} and the sky {sky.grid.size}{advice}")
    return simulation.with_channels(sky.spins)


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


def _has_rough_weights(sky: Survey) -> bool:
    given = as_given(sky).masked()
    return any(is_rough(channel, given.grid) for channel in given.channels)


def _under_one_mask(sky: Survey, against: Sequence[object], skip_bad: bool) -> tuple[Field, Survey]:
    """Hide in the simulations what the sky lacks, and in the sky what the first of them lacks."""
    observation = as_given(sky)
    unsampled = observation.masked()
    seen = _footprints(unsampled, weighted=True)
    masks = {name: Masking((weights,)) for name, weights in seen.items()}
    simulations = dataclasses.replace(sky, maps=against, shared=(), masks=None, fill=observation.fill)
    first = simulations.first(skip_bad)
    with about("the first simulation"):
        _like(first, sky[0].masked())
    if len({first.grid.frame, unsampled.grid.frame} - {None}) > 1:
        remark(
            f"the simulations are {first.grid.frame}, and are taken as {unsampled.grid.frame} like the sky"
        )
    simulations = dataclasses.replace(simulations, masks=[masks] * len(against)).settled_by_first(skip_bad)
    first = first_good(lambda index: simulations[index].masked(), len(against), skip_bad)
    shared = _footprints(first.with_channels(unsampled.spins), weighted=False)
    both = {name: Masking((weights, shared[name])) for name, weights in seen.items()}
    return dataclasses.replace(sky, shared=(), masks=[both])[0].observed(), simulations


@one_blas_thread()
def compare_with_null(
    sky: Survey,
    against: Sequence[object] | None,
    descriptor: Descriptor[Any],
    runner: Runner,
    *,
    draws: int | None = None,
    cells: int | None = None,
    noise: "Depths | None" = None,
    lmax: float | None = None,
    seed: int = 0,
    mpi: bool = True,
) -> NullTest:
    """Do `null_test` for the one map of a survey. The simulations are read and treated as it is."""
    check_count("`seed=`", seed, 0)
    cells = descriptor.check_cells(cells)
    world = job_ranks() if mpi else World()
    with world.together():
        if against is None:
            if descriptor.geometry != "healpix":
                raise InputError("Gaussian skies need a HEALPix map; give simulations with `against=`")
            count = check_count("`draws=`", DRAWS if draws is None else draws, LEAST_SKIES, MOST_DRAWS)
            gaussian = Draws(sky, noise, seed)
            measuring = _Measuring(gaussian.observed, descriptor, cells)
        else:
            if draws is not None or noise is not None or seed:
                raise InputError(
                    "`draws=`, `noise=` and `seed=` are for Gaussian skies, and not for `against=` maps"
                )
            count = check_count("the number of simulations", len(against), LEAST_SKIES)
            field, simulations = _under_one_mask(sky, against, runner.skip_bad)
            if descriptor.amplitude:
                simulations = simulations.in_units(field.units)
            measuring = _Measuring(field, descriptor, cells)
        with about(sky.name(0)):
            longest = np.inf
            if b_channels := measuring.b_channels:
                if against is None:
                    remark("Gaussian skies share the sky's B power; to test it, give noise as `against=`")
                else:
                    first = first_good(lambda index: simulations[index].observed(), count, runner.skip_bad)
                    longest = unleaked_wavelength(field, _like(first, field), b_channels)
                lmax = unaliased_lmax(measuring.sky, b_channels) if lmax is None else lmax
            observed = measuring.cut([measuring.features(measuring.sky)], lmax, longest)[0]
            if longest < np.inf and np.isnan(observed["whole"]).all():
                raise InputError("E is too strong to test B against noise alone; give the null maps a signal")
    world.agree(digest(sky.signature(), count, seed, cells, lmax, descriptor), "skies or settings")
    if against is None:
        found = list(runner.gather(world, TRIALS + count, measuring.gaussian(gaussian)).values())
        allowed, found = floors(found[:TRIALS]), found[TRIALS:]
    else:
        allowed, found = None, list(runner.gather(world, count, measuring.simulated(simulations)).values())
    check_count("the number of usable simulations", len(found), LEAST_SKIES)
    is_tied = measuring.ties.stand_out(observed["ties"], np.array([one["ties"] for one in found]))
    if is_tied and _has_rough_weights(sky):
        raise InputError(
            "the weights follow the sky itself, as observed galaxy counts do, and any sky would fail "
            "under them; weight by the footprint, the depth or the expected counts"
        )
    if 1 / (len(found) + 1) > LEVEL:
        remark(
            f"{len(found)} null skies cannot give a p-value under {1 / (len(found) + 1):.2g}; use 19 or more"
        )
    verdict = verdict_on(
        [observed, *measuring.cut(found, lmax, longest)], measuring.sky, descriptor, cells, floors=allowed
    )
    if is_tied and verdict.grounds:
        remark("the mask follows the sky; if it was made from this map, that alone can fail the test")
    return dataclasses.replace(verdict, against=gaussian.name) if against is None else verdict


def null_test(
    sky: FieldLike,
    against: Literal["gaussian"] | Sequence[FieldLike] | Array = "gaussian",
    mask: MaskLike = None,
    descriptor: Descriptor[Any] | None = None,
    seed: int = 0,
    *,
    draws: int | None = None,
    noise: "Depths | None" = None,
    cells: int | None = None,
    lmax: float | None = None,
    channels: Wanted | None = None,
    nside: int | None = None,
    transform: str | None = None,
    nest: bool | None = None,
    missing: Missing = None,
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
    noise
        For Gaussian skies: a map of the noise's deviation in each pixel, or a dict of them by channel.
        By default counts get Poisson noise, and other maps any noise that follows their weights.
    cells
        Also test each HEALPix pixel of this nside, to show where the sky differs.
    lmax
        Leave out every scale that the power beyond this multipole can move. By default only a test of
        B alone is cut, where binning could alias E into it.
    channels
        The descriptor's channels and pairs. With "B", and maps of noise as `against`, it is a B-mode test.
    nside, transform
        Average the sky and any simulations down, and then apply "log", "asinh" or "rank".
    nest
        The ordering of bare arrays, and of files that state none. Default: the descriptor's.
    missing, keep_zeros
        Values that mean unobserved, and whether all others are data. By default the maps tell.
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
        Also if the weights follow the sky itself, or the noise is far more than the sky holds.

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
    if channels is not None:
        descriptor = copy.copy(descriptor).set_params(channels=channels)
    geometry = descriptor.geometry
    nest = descriptor.nest if nest is None else nest
    if not is_one_map(sky, geometry):
        raise InputError(
            f'the sky must be one "{geometry}" field, or a dict of them; test a batch one by one'
        )
    gaussian = isinstance(against, str) and against == "gaussian"
    if not gaussian and (is_one_map(against, geometry) or not hasattr(against, "__len__")):
        raise InputError('`against=` must be "gaussian", or a list of simulations')
    treatment = Treatment(nside, transform=transform)
    survey = Survey([sky], geometry, Reading(nest=nest), (), [mask], treatment, Fill.of(missing, keep_zeros))
    simulations = None if gaussian else list(against)
    runner = runner or Runner(workers=gaussian)
    return compare_with_null(
        survey,
        simulations,
        descriptor,
        runner,
        draws=draws,
        cells=cells,
        lmax=lmax,
        noise=noise,
        seed=seed,
        mpi=mpi,
    )
