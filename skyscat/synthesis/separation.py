"""Separating a signal from a contaminant of which there are realisations."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skyscat.arrays import Array
from skyscat.errors import InputError, about, check_count, remark
from skyscat.maps.fields import Field
from skyscat.maps.fill import KEEP_ALL, Fill, Missing
from skyscat.maps.pairs import Pair, channel_names
from skyscat.maps.projections import check_aligned
from skyscat.pipeline import FieldLike, MaskLike, as_field
from skyscat.pipeline.outputs import as_given
from skyscat.scattering.scatcov import ScatCov
from skyscat.simulate.gaussian import GaussianSkies
from skyscat.synthesis.bases import Basis, Harmonics
from skyscat.synthesis.contaminant import shared_pattern, without_sources
from skyscat.synthesis.distance import FEW_PIXELS, entries, entry_weights
from skyscat.synthesis.maps import Maps, changed, checked_descriptor, field_of
from skyscat.synthesis.optimiser import Fit, Preconditioner, Report, minimised, one_torch_thread, shared_fits
from skyscat.synthesis.regions import MOST_REGIONS, Regions, shares_between
from skyscat.synthesis.terms import Spectra, by_region
from skyscat.synthesis.wiener import BRIGHT, FAINTEST, HIDING, RATIO, Guess, first_guess
from skyscat.work.progress import Progress
from skyscat.work.shared import SharedJob

_ITERATIONS = 20  # the first guess is close, and more change little
_LEAST_REALISATIONS = 8  # for the scatter of a coefficient; fewer are made up with Gaussian ones
_LEAST_REGION = 10 * FEW_PIXELS  # pixels, so that its two finest scales have more than few
_REGION_WIDTH = 6.0  # pixels over which the contrast is smoothed, or the noise would choose the regions
_DOUBT = 0.15  # the first guess's relative error in power, over the wavenumber: it grows to the grid's limit
_EXACT = 0.01  # relative error of a power that is as good as none
_SPECTRA = 6.0  # their weight, beside the scattering covariances
_NOTABLE = 0.1  # of the field: a smaller share that the noise hides gets no remark
_DEPTH_WIDTH = 12.0  # pixels over which one realisation shows the depth of a survey, to about 3%


def separate(
    data: FieldLike,
    noise: "FieldLike | None" = None,
    mask: MaskLike = None,
    *,
    tracer: "FieldLike | None" = None,
    regions: int | Sequence[MaskLike] = 6,
    descriptor: ScatCov | None = None,
    iterations: int | None = None,
    seed: int = 0,
    count: int | None = None,
    periodic: bool | None = None,
    missing: Missing = None,
    keep_zeros: bool = False,
    progress: Progress | None = None,
    mpi: bool = True,
) -> Any:
    """Find the signal in a map to which a contaminant, such as noise, has been added.

    The result has the signal's statistics, and ``data - result`` has the contaminant's. Where the
    contaminant hides the signal, the result is one of many that fit, and not the best guess of each
    pixel. A remark names those scales.

    Parameters
    ----------
    data
        A sky, an image or a series; a `Spin2`; or a dict of those. A list of two is a pair of
        half-mission maps, with one signal and independent noise.
    noise
        Realisations of the contaminant: a list or a batch of fields like `data`, the more the better.
        Half-mission maps need none. With them, the realisations are scaled to their difference.
    mask
        As in `ScatCov`. No value under a zero is read, and those pixels are missing in the result.
    tracer
        A field that goes with the signal and not with the contaminant, as HI does with dust.
    regions
        Into how many regions of different brightness the field is divided, or a list of masks.
        Each region has its own statistics.
    iterations
        Of L-BFGS. Default: 20.
    count
        Give this many signals that fit: a list of maps, or a leading axis. They come in pairs whose
        random parts are opposite, so the mean of an even number is the best guess of each pixel.
    descriptor, seed, periodic, missing, keep_zeros, progress, mpi
        As in `synthesize`.

    Returns
    -------
    The signal, in the type, units and ordering of one map of `data`; or `count` of them.

    Raises
    ------
    InputError
        If there are neither realisations nor half-mission maps, or if the fields do not fit each other.

    Examples
    --------
    >>> truth = skyscat.simulate.lognormal_sky(16, seed=0).values
    >>> noise = np.random.default_rng(0).normal(0, 0.5, (9, 3072))
    >>> scat = skyscat.ScatCov(nest=True, scales=1)
    >>> signal = skyscat.separate(truth + noise[0], noise[1:], descriptor=scat, iterations=3)
    >>> float(np.std(truth + noise[0] - signal).round(1))
    0.5

    """
    steps = check_count("iterations", _ITERATIONS if iterations is None else iterations, 1)
    check_count("the seed", seed, 0)
    total = 1 if count is None else check_count("count", count, 1)
    scat = checked_descriptor(descriptor)
    if scat.channels != "all":
        raise InputError("a separation chooses its own pairs: give a descriptor without `channels=`")
    fill = Fill.of(missing, keep_zeros)
    field = as_field(data, scat.geometry, mask=mask, nest=scat.nest, fill=fill)
    problem = _problem(field, noise, tracer, fill, scat, np.random.default_rng((seed, 1)), periodic)
    if isinstance(regions, Sequence | np.ndarray):
        shares = Regions.of_masks(regions, field, problem.data, scat.nest).shares
    else:
        shares = np.array(check_count("`regions=`", regions, 1, MOST_REGIONS))
    given = [maps.values for maps in (problem.data, problem.noise, problem.tracer) if maps]
    job = SharedJob(*given, shares, steps, seed, total, mpi=mpi and count is not None)

    def signal(index: int, report: Report) -> Fit:
        (draw,) = _surrogates(problem.noise, 1, np.random.default_rng((seed, 2, index // 2)))
        guess = first_guess(problem.data, problem.noise, (-1) ** index * draw, problem.tracer)
        if index == 0:
            _remark_on_hidden_scales(guess)
        return problem.refined(guess, shares, scat, steps, report)

    with one_torch_thread():
        found = np.array([fit.field for fit in shared_fits(job, signal, total, steps, progress)])
    signals = np.where(problem.data.seen, found * problem.unit + problem.level, np.nan)
    return as_given(data, field, problem.data.basis.on(field.grid, signals if count else signals[0]))


def _remark_on_hidden_scales(guess: Guess) -> None:
    """Name, for each channel, the span of the bands that are hidden on most of the field, or else on some."""
    spans = []
    for name, own in itertools.groupby(guess.hidden, lambda pair: pair[0].basis.names[0]):
        shares = list(own)
        most = max(share for _, share in shares)
        if most > _NOTABLE:
            hidden = [band for band, share in shares if share > most / 2]
            low, high, nside = hidden[0].low, min(hidden[-1].high, math.pi), hidden[0].basis.grid.nside
            scales = f"{low / math.tau:.2g} to {high / math.tau:.2g} cycles per pixel"
            if nside:
                scales = f"l = {low * nside:.0f} to {min(high, 3) * nside:.0f}"
            spans.append(f"{name or 'the signal'} at {scales}, on up to {most:.0%} of the field")
    if spans:
        where = "; ".join(spans)
        remark(f"the data do not constrain {where}: the noise there has over {HIDING} times its power")


@dataclass(frozen=True)
class _Problem:
    """The data and realisations of the contaminant, less their means, in a `unit` that is its deviation.

    `level` is the signal's mean. The contaminant's pattern and sources have been taken out.
    """

    data: Maps
    noise: Maps
    tracer: Maps | None
    level: Array
    unit: Array

    def refined(self, guess: Guess, shares: Array, scat: ScatCov, steps: int, report: Report) -> Fit:
        """Correct a first signal in each region, given their `shares` or their number.

        The signal must have the data's spectra and coefficients, less what the contaminant adds to them.
        What is removed must have the contaminant's, alone and crossed with the signal and the tracer.
        """
        basis, data, noise, rest = self.data.basis, self.data.values[0], self.noise.values, guess.contaminant
        first = data - rest
        doubtful = (guess.contrast.min(axis=0) < BRIGHT) & self.data.seen[0].any(axis=0)
        if min(map(np.count_nonzero, self.data.weights[0] * doubtful)) <= FEW_PIXELS:
            return Fit(first, np.empty(0))
        shares = shares if shares.ndim else _by_contrast(basis, guess, doubtful, int(shares))
        joint, pairs = _side_by_side([m for m in (self.data, self.noise, self.tracer) if m], doubtful)
        regions = Regions(joint.basis, shares)
        scat, spectra = changed(scat, channels=pairs), Spectra(joint, regions)
        units = by_region(scat, regions, joint.values[0], joint.weights[0])

        def stacked(*parts: Array | Tensor) -> Tensor:
            return torch.cat([*map(torch.as_tensor, (*parts, joint.values[0, 2 * len(data) :]))]).float()

        def scattering(field: Tensor) -> Tensor:
            return entries(by_region(scat, regions, field, joint.weights[0]), units, None)

        def errors(measure: Callable[[Tensor], Tensor]) -> tuple[Array, Array, Array]:
            """Give the first guess's statistics, what they lack, and the variance of that by chance."""
            start, observed = measure(stacked(first, rest)), measure(stacked(data, 0 * rest))
            added = [measure(stacked(first + one, 0 * one)) - measure(stacked(first, one)) for one in noise]
            chance = np.var(added, axis=0, ddof=1) * (1 + 1 / len(added))
            return start.numpy(), (observed - start).numpy() - np.mean(added, axis=0), chance

        start, lack, chance = errors(scattering)
        significant = lack**2 > chance  # the data hold one realisation, whose own scatter cannot be removed
        wanted = torch.from_numpy(start + significant * (lack - chance / np.where(significant, lack, 1)))
        importance = torch.from_numpy(entry_weights(units, units, None) * significant)
        powers, of_powers = _wanted_spectra(spectra, *errors(spectra.powers))

        def loss(change: Tensor) -> Tensor:
            field = stacked(torch.from_numpy(first) + change, torch.from_numpy(rest) - change)
            of_spectra = torch.sum(of_powers * (spectra.powers(field) - powers) ** 2)
            return of_spectra + torch.sum(importance * (scattering(field) - wanted) ** 2)

        # A pixel moves as far as it is uncertain, which is little where either part is faint.
        doubt = np.sqrt(guess.contrast / (1 + guess.contrast)) * self.data.seen[0]
        moves = Preconditioner.following(basis, self.noise.rough_spectra()).scaled(doubt)
        change, history = minimised(loss, 0 * first, moves, steps, report)
        return Fit(first + change, history)


def _side_by_side(parts: list[Maps], used: Array) -> tuple[Maps, list[Pair]]:
    """Join a map each of the signal, the rest and any tracer, and list the pairs of channels to match."""
    each = [
        {f"{index} {name}": b.spins[own.start] for name, own in zip(b.names, b.channels, strict=True)}
        for index, b in enumerate(maps.basis for maps in parts)
    ]
    spins = sum((maps.basis.spins for maps in parts), ())
    basis = dataclasses.replace(parts[0].basis, names=tuple(itertools.chain(*each)), spins=spins)
    signal, rest, tracer, *_ = (list(channel_names(names)) for names in [*each, {}])
    pairs = [*itertools.combinations(signal, 2), *((name, name) for name in signal + rest + tracer)]
    pairs += [*zip(signal, rest, strict=True), *itertools.product(rest, tracer)]
    values, weights = np.hstack([m.values[:1] for m in parts]), np.hstack([m.weights[:1] for m in parts])
    return Maps(basis, values, weights * used), pairs


def _wanted_spectra(spectra: Spectra, start: Array, lack: Array, chance: Array) -> tuple[Tensor, Tensor]:
    """Correct spectra ``[region, pair, bin]`` by a Wiener filter of what they `lack`. Also give weights."""
    rows, columns = spectra.pairs
    amplitudes, k = np.sqrt(start[:, rows == columns]), spectra.wavenumbers
    unit = amplitudes[:, rows] * amplitudes[:, columns] + np.finfo("f").tiny
    # The first guess errs alike across one of its bands.
    prior = _DOUBT**2 * np.outer(k, k) * np.exp(-2 * (np.log(k[:, None] / k) / math.log(RATIO)) ** 2)
    noise = (chance / unit**2 + _EXACT**2)[..., None] * np.eye(len(k))
    correction = (prior @ np.linalg.solve(prior + noise, (lack / unit)[..., None]))[..., 0]
    weights = _SPECTRA * spectra.weights[:, None, -len(k) :] / torch.from_numpy(unit**2)
    weights[-1] = 0  # the sum of all regions follows from them
    return torch.from_numpy(start + correction * unit), weights


def _by_contrast(basis: Basis, guess: Guess, doubtful: Array, most: int) -> Array:
    """Share the `doubtful` pixels among equal regions that overlap, from faint to bright."""
    logs = basis.local_mean(np.log(guess.contrast), True, _REGION_WIDTH).mean(axis=0)
    count = max(min(most, int(doubtful.sum()) // _LEAST_REGION), 1)
    knots = np.quantile(logs[doubtful], (np.arange(count) + 0.5) / count)
    return shares_between(logs, knots)


def _problem(
    field: Field,
    noise: "FieldLike | None",
    tracer: "FieldLike | None",
    fill: Fill,
    scat: ScatCov,
    random: np.random.Generator,
    periodic: bool | None,
) -> _Problem:
    """Check the arguments of `separate`, and bring them to one grid and one unit."""
    maps = Maps.of(field, periodic=periodic, cropped=True)
    if len(maps.values) > 2:
        raise InputError(f"the data must be one map or two half-mission maps, not {len(maps.values)}")
    check_aligned(field.grid.projections[:1], field.grid.projections)
    weights = maps.weights.min(axis=0, keepdims=True)
    data = Maps.under(maps.basis, maps.values.mean(axis=0, keepdims=True), weights)
    difference = None
    if len(maps.values) == 2:
        difference = Maps.under(maps.basis, (maps.values[:1] - maps.values[1:]) / 2, weights)
        if difference.constant:
            raise InputError("the two half-mission maps are the same")
    realisations = difference if noise is None else _realisations(noise, field, maps.basis, scat, weights)
    if realisations is None:
        raise InputError("give realisations of the contaminant with `noise=`, or two half-mission maps")

    scale = realisations.deviations  # or squares might not fit in single precision
    pattern, rest = shared_pattern(realisations.with_values(realisations.values / scale))
    if rest.constant:
        raise InputError("the realisations are all the same: subtract that map from the data yourself")
    unit = difference.deviations if difference else scale * rest.deviations
    data = data.with_values(data.values / unit - (noise is not None) * pattern / rest.deviations)
    data, rest = without_sources(data, rest.with_values(rest.values / rest.deviations))
    data, level = data.with_values(data.values - data.means), data.means[0]
    more = _surrogates(rest, _LEAST_REALISATIONS - len(rest.values), random)
    rest = Maps.under(maps.basis, np.array([*rest.values, *more]), weights)
    guide = None if tracer is None else _tracer(tracer, fill, field, maps.basis, scat)
    return _Problem(data, rest, guide, level * unit, unit)


def _realisations(noise: FieldLike, data: Field, like: Basis, scat: ScatCov, weights: Array) -> Maps:
    """Check the realisations of the contaminant, and give them the data's `weights`."""
    with about("the noise"):
        maps = Maps.of(as_field(noise, scat.geometry, nest=scat.nest, fill=KEEP_ALL).conformed(data), like)
    if maps.basis.shape != like.shape:
        raise InputError("the noise must have the same resolution and shape as the data")
    if (maps.seen < (weights > 0)).any():
        raise InputError("the noise has missing pixels where the data have none; mask them in the data too")
    maps = Maps.under(maps.basis, maps.values, weights)
    if maps.constant:
        raise InputError("the contaminant is constant, so there is nothing to separate")
    return maps


def _tracer(tracer: FieldLike, fill: Fill, data: Field, like: Basis, scat: ScatCov) -> Maps:
    with about("the tracer"):
        field = as_field(tracer, scat.geometry, nest=scat.nest, fill=fill)
        check_aligned(field.grid.projections, data.grid.projections)
        maps = Maps.of(field.rotated(data.grid.frame) if data.grid.frame else field, like)
        if len(maps.values) > 1 or field.grid.shape != data.grid.shape:
            raise InputError("must be one field, of the data's resolution and shape")
        if maps.constant:
            raise InputError("is constant")
    return maps.with_values((maps.values - maps.means) / maps.deviations)


def _surrogates(noise: Maps, count: int, random: np.random.Generator) -> list[Array]:
    """Draw Gaussian fields with the spectra of the first realisation, and the depth of all."""
    basis = noise.basis
    squares = basis.shared((noise.values**2).mean(axis=0))
    width = _DEPTH_WIDTH / len(noise.values) ** 0.5
    depth = np.sqrt(basis.local_mean(squares, noise.seen[0], width).clip(FAINTEST))
    even = Maps.under(basis, noise.values[:1] / depth, noise.weights[:1])
    if not isinstance(basis, Harmonics):
        spectra = even.rough_spectra()
        return [depth * basis.gaussian(spectra, random) for _ in range(count)]
    skies = GaussianSkies(field_of(basis, even.values[0], even.weights[0]), random)
    return [depth * skies.deviations[:, None] * skies.spectra.draw(random) for _ in range(count)]
