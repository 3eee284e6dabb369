"""Separating a signal from a contaminant of which there are realisations."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor

from skyscat.arrays import Array
from skyscat.errors import InputError, about, check_count
from skyscat.maps.fields import Field
from skyscat.maps.fill import KEEP_ALL, Fill, Missing
from skyscat.maps.pairs import Pair, channel_names
from skyscat.maps.projections import check_aligned
from skyscat.pipeline import FieldLike, MaskLike, as_field
from skyscat.pipeline.outputs import as_given
from skyscat.scattering.channels import ChannelCoefficients
from skyscat.scattering.coefficients import Coefficients
from skyscat.scattering.scatcov import ScatCov
from skyscat.simulate.gaussian import GaussianSkies
from skyscat.synthesis.bases import Basis, Harmonics
from skyscat.synthesis.distance import FEW_PIXELS, Distance
from skyscat.synthesis.maps import Maps, changed, checked_descriptor, field_of, measured
from skyscat.synthesis.optimiser import Loss, Moves, minimised, one_torch_thread
from skyscat.synthesis.wiener import DOUBTFUL, FAINTEST, Guess, first_guess
from skyscat.work.shared import SharedJob

_MOST_REGIONS = 16  # each costs a transform of the whole field at every step
_ITERATIONS = 20  # the first guess is close, and more change little
_LEAST_REALISATIONS = 8  # for the scatter of a coefficient; fewer are made up with Gaussian ones
_LEAST_REGION = 10 * FEW_PIXELS  # pixels, so that its two finest scales have more than few
_REGION_WIDTH = 3.0  # pixels over which the regions' borders are smoothed
_RIM = 1e-6  # the weight of pixels outside a region: none would keep the wavelets from reading them
_DEPTH_WIDTH = 12.0  # pixels over which one realisation shows the depth of a survey, to about 3%


def separate(
    data: FieldLike,
    noise: "FieldLike | None" = None,
    mask: MaskLike = None,
    *,
    tracer: "FieldLike | None" = None,
    regions: int = 6,
    descriptor: ScatCov | None = None,
    iterations: int | None = None,
    seed: int = 0,
    periodic: bool | None = None,
    missing: Missing = None,
    keep_zeros: bool = False,
    progress: Callable[[int, int], None] | None = None,
    mpi: bool = True,
) -> Any:
    """Find the signal in a map to which a contaminant, such as noise, has been added.

    The result has the signal's statistics, and ``data - result`` has the contaminant's. Where the
    contaminant hides the signal, the result is one of many that fit, and not the best guess of each
    pixel.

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
        Into how many regions of different brightness the field is divided. Each has its own statistics.
    descriptor
        Default: ``ScatCov("healpix")``.
    iterations
        Of L-BFGS. Default: 20.
    seed
        Another seed gives another signal that fits.
    periodic
        Whether an image or a series joins up across its borders. By default, only if the data do.
    missing, keep_zeros
        Values that mean unobserved, and whether all others are data. By default the maps tell.
    progress
        Called with the number of iterations done and their total.
    mpi
        Under MPI, share the regions among the ranks. Each rank gets the result.

    Returns
    -------
    The signal, in the type, units and ordering of one map of `data`.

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
    check_count("`regions=`", regions, 1, _MOST_REGIONS)
    steps = check_count("iterations", _ITERATIONS if iterations is None else iterations, 1)
    random = np.random.default_rng(check_count("the seed", seed, 0))
    scat = checked_descriptor(descriptor)
    if scat.channels != "all":
        raise InputError("a separation chooses its own pairs: give a descriptor without `channels=`")
    fill = Fill.of(missing, keep_zeros)
    field = as_field(data, scat.geometry, mask=mask, nest=scat.nest, fill=fill)
    with one_torch_thread():
        problem = _problem(field, noise, tracer, fill, scat, random, periodic)
        given = [maps.values for maps in (problem.data, problem.noise, problem.tracer) if maps]
        job = SharedJob(*given, regions, steps, seed, mpi=mpi)
        guess = first_guess(problem.data, problem.noise, problem.draw, problem.tracer)
        first = problem.data.values[0] - guess.contaminant
        change = np.zeros_like(first)
        if weights := _regions(problem.data, guess, regions):
            loss = _summed(lambda region: problem.loss(first, weights[region], scat), len(weights), job)
            report = (lambda done: progress(done, steps)) if progress else None
            change = minimised(loss, change, problem.moves(guess), steps, report).field
    signal = (first + change) * problem.unit + problem.level
    signal = np.where(problem.data.seen[0], signal, np.nan)
    return as_given(data, field, problem.data.basis.on(field.grid, signal))


def _summed(loss_of: Callable[[int], Loss], count: int, job: SharedJob) -> Loss:
    """Add up the losses of some regions, which the `job` shares out. Each is set up where it is needed."""
    loss_of = functools.cache(loss_of)

    def total(change: Tensor) -> Tensor:
        def of_share(share: int) -> dict[str, Array]:
            own = change.detach().requires_grad_()
            own.grad = torch.zeros_like(own)
            value = 0.0
            for region in range(share, count, job.at_once):
                term = loss_of(region)(own)
                term.backward()
                value += term.item()
            return {"value": np.array(value), "gradient": own.grad.numpy()}

        results = job.results(of_share, job.at_once)
        value = float(sum(result["value"] for result in results))
        gradient = torch.from_numpy(sum(result["gradient"] for result in results))
        return value + (gradient * (change - change.detach())).sum().double()  # zero, but for its gradient

    return total


@dataclass(frozen=True)
class _Problem:
    """The data and realisations of the contaminant, less their means, in a `unit` that is its deviation.

    `level` is the signal's mean. `draw` is a Gaussian field like the contaminant, but none of the `noise`.
    """

    data: Maps
    noise: Maps
    draw: Array
    tracer: Maps | None
    level: Array
    unit: Array

    def loss(self, first: Array, weights: Array, scat: ScatCov) -> Loss:
        """Give the loss on a change of the signal in one region.

        The signal must have the data's coefficients, less what the contaminant adds to them. What is
        removed must have the contaminant's, alone and crossed with the signal and the tracer.
        """
        data = self.data.values[0]
        basis, own, others = self._layout()
        fixed = self.tracer.values[0] if self.tracer else data[:0]
        fixed_weights = weights.max(axis=0) * self.tracer.weights[0] if self.tracer else weights[:0]
        joint = np.concatenate([weights, weights, fixed_weights])

        def measure(signal: Any, rest: Any, pairs: list[Pair]) -> ChannelCoefficients:
            stacked = torch.cat([torch.as_tensor(part) for part in (signal, rest, fixed)])
            values = stacked if stacked.requires_grad else stacked.numpy()
            c = measured(changed(scat, channels=pairs), basis, values, joint)
            assert isinstance(c, ChannelCoefficients)
            return c

        start = measure(first, data - first, own + others)
        observed = measure(data, data, own)
        noisy = ChannelCoefficients.stack([measure(first + one, one, own) for one in self.noise.values])
        apart = ChannelCoefficients.stack([measure(first, one, others) for one in self.noise.values])
        targets = {pair: _corrected(start[pair], observed[pair] - noisy[pair]) for pair in own}
        targets |= {pair: _corrected(start[pair], apart[pair] - start[pair]) for pair in others}
        powers = ChannelCoefficients.of({**start.parts, **observed.parts}, own + others)
        distance = Distance(ChannelCoefficients.of(targets, own + others), power=powers)

        def loss(change: Tensor) -> Tensor:
            signal = torch.from_numpy(first) + change
            return distance(measure(signal, torch.from_numpy(data) - signal, own + others))

        return loss

    def moves(self, guess: Guess) -> Moves:
        """Let a pixel move as far as it is uncertain, which is little where either part is faint."""
        doubt = np.sqrt(guess.contrast / (1 + guess.contrast)) * self.data.seen[0]
        spectra = Maps.full(self.data.basis, self.draw[None]).rough_spectra()
        return Moves.following(self.data.basis, spectra).scaled(doubt)

    def _layout(self) -> tuple[Basis, list[Pair], list[Pair]]:
        """Lay out the channels of the signal, of what is removed, and of the tracer, side by side.

        Also gives the pairs of the signal's channels, and those that involve what is removed.
        """

        def labelled(maps: Maps | None, part: str) -> dict[str, int]:
            return {f"{part} {name}": spin for name, spin in maps.basis.spins_by_name.items()} if maps else {}

        parts = labelled(self.data, "signal"), labelled(self.data, "rest"), labelled(self.tracer, "tracer")
        signal, rest, tracer = (list(channel_names(part)) for part in parts)
        own = list(itertools.combinations_with_replacement(signal, 2))
        others = [(name, name) for name in rest]
        others += zip(signal, rest, strict=True)
        others += itertools.product(rest, tracer)
        spins = 2 * self.data.basis.spins + (self.tracer.basis.spins if self.tracer else ())
        basis = dataclasses.replace(self.data.basis, names=tuple(itertools.chain(*parts)), spins=spins)
        return basis, own, others


def _corrected(start: Coefficients, corrections: Coefficients) -> Coefficients:
    """Add what is significant in some corrections, one from each realisation."""
    arrays = {}
    for name in start.statistics.keys() - {"S0"}:
        each = corrections.statistics[name]
        # The mean over orientations is better known than any one of them, and is judged apart.
        common = each.mean(axis=tuple(range(2, each.ndim)), keepdims=True)
        arrays[name] = start.statistics[name] + _significant(common) + _significant(each - common)
    return dataclasses.replace(start, **arrays)


def _significant(each: Array) -> Array:
    """Average ``[realisation, row, ...]``, and shrink each row by the share that chance could explain.

    This is the James-Stein estimate. The data hold one realisation, whose own scatter cannot be removed.
    """
    mean = each.mean(axis=0)
    axes = tuple(range(1, mean.ndim))
    chance = each.var(axis=0, ddof=1).sum(axis=axes, keepdims=True) * (1 + 1 / len(each))
    found = (abs(mean) ** 2).sum(axis=axes, keepdims=True)
    return np.asarray(mean * np.divide(found - chance, found, out=np.zeros_like(found), where=found > chance))


def _regions(data: Maps, guess: Guess, count: int) -> list[Array]:
    """Give the weights of overlapping regions, from faint to bright. Places without doubt are left out."""
    logs = data.basis.local_mean(np.log(guess.contrast), True, _REGION_WIDTH).mean(axis=0)
    doubtful = (guess.contrast.min(axis=0) < DOUBTFUL) & data.seen[0].any(axis=0)
    count = min(count, int(doubtful.sum()) // _LEAST_REGION) or int(doubtful.sum() > FEW_PIXELS)
    position = np.zeros(logs.shape)
    position[doubtful] = rankdata(logs[doubtful]) / doubtful.sum() * count - 0.5
    shares = [(1 - abs(position.clip(0, count - 1) - index)).clip(_RIM) for index in range(count)]
    return [share * doubtful * data.weights[0] for share in shares]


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

    mean = realisations.means.mean(axis=0)
    standard = realisations.standardised()
    lacking = max(_LEAST_REALISATIONS - len(standard.values), 0)
    draw, *more = _gaussian_twins(standard, 1 + lacking, random)
    unit = (difference or realisations).deviations
    level = data.means[0]
    return _Problem(
        data=data.with_values((data.values - level) / unit),
        noise=Maps.under(maps.basis, np.array([*standard.values, *more]), weights),
        draw=draw,
        tracer=None if tracer is None else _tracer(tracer, fill, field, maps.basis, scat),
        level=level if difference else level - mean,
        unit=unit,
    )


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
    return maps.standardised()


def _gaussian_twins(noise: Maps, count: int, random: np.random.Generator) -> list[Array]:
    """Draw Gaussian fields with the spectra of the first realisation, and the depth of all."""
    basis = noise.basis
    squares = basis.shared((noise.values**2).mean(axis=0))
    depth = np.sqrt(basis.local_mean(squares, noise.seen[0], _DEPTH_WIDTH).clip(FAINTEST))
    even = Maps.under(basis, noise.values[:1] / depth, noise.weights[:1])
    if not isinstance(basis, Harmonics):
        spectra = even.rough_spectra()
        return [depth * basis.gaussian(spectra, random) for _ in range(count)]
    skies = GaussianSkies(field_of(basis, even.values[0], even.weights[0]), random)
    return [depth * skies.deviations[:, None] * skies.spectra.draw(random) for _ in range(count)]
