"""From a piece of a batch to its statistics: standardising, averaging, and the jackknife."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.scattering.axes import pairs, triples
from skyscat.scattering.cascade import Cascade, Input
from skyscat.scattering.geometry.base import Geometry
from skyscat.scattering.geometry.doubling import double
from skyscat.scattering.jackknife import Jackknife
from skyscat.scattering.kernels.devices import Kernels
from skyscat.scattering.kernels.moments import moments
from skyscat.scattering.kernels.products import root_product
from skyscat.scattering.layout import Layout, Pairs, layout_of, layouts_of, split_sums
from skyscat.scattering.masking import finer_than_the_gaps
from skyscat.scattering.pieces import Piece
from skyscat.scattering.pooling import pooled_moments, pooled_regional_sums
from skyscat.scattering.room import held_pixels, working_bytes
from skyscat.scattering.settings import Settings
from skyscat.scattering.sharing import shared_scatter
from skyscat.sphere import healpix
from skyscat.work import memory
from skyscat.work.ranks import World

Arrays = dict[str, Array]

LEAST_PIXELS = 3  # that a mask must leave of a scale; a cell of fewer needs `MOST_OF_A_CELL`
MOST_OF_A_CELL = 0.75

# Powers, as shares of the field's variance. Rounding leaves about 1e-14 in float32, which is an
# error of 0.1% in a wavelet coefficient at the first of these, and about 1e-30 in float64.
FAINTEST_IN_FLOAT32 = 1e-8
NO_POWER = 1e-24
# Plain noise loses three quarters of its power at each scale, and so would pass for faint in any large
# map. From this scale on a hundredth of that power is enough: a truly faint region shows at finer ones.
_DEEP_SCALE = 9


class Job(NamedTuple):
    """What to compute."""

    settings: Settings
    geometry: Geometry
    jackknife: Jackknife | None
    kernels: Kernels

    @property
    def divisions(self) -> int | None:
        """Those of the cells, or of the jackknife's regions, over which sums are kept apart."""
        return self.jackknife.divisions if self.jackknife else self.settings.cells


def at_finest_scale(job: Job, piece: Piece) -> Piece:
    """Double the piece's resolution, if the finest scale has twice that of the fields."""
    if not job.settings.doubled:
        return piece
    weights = piece.weights
    fields = [double(f, None if weights is None else weights[:, 0], job.geometry) for f in piece.fields]
    if weights is not None:
        weights = weights.repeat(fields[0].shape[1] // weights.shape[2], axis=2)
    found = [moments(f, None if weights is None else weights[:, 0]) for f in fields]
    return piece._replace(fields=fields, moments=found, weights=weights)


def standardising(measured: Array) -> Array:
    """Give ``[map, 2]``: the offset and gain that make a field's mean 0 and its deviation 1."""
    mean, deviation, area, _ = measured.T
    if not np.isfinite(deviation[area > 0]).all():
        raise InputError("the values are too large to be squared in float64")
    scaling = np.zeros((len(measured), 2))
    varies = deviation > 0
    scaling[varies, 0], scaling[varies, 1] = mean[varies], 1 / deviation[varies]
    return scaling


def estimate(job: Job, piece: Piece, wanted: Pairs) -> list[tuple[Arrays, Arrays | None]]:
    """Give, for each pair, the statistics ``[map, weighting, cell, ...]`` and the jackknife's resamples.

    The piece is at the finest scale. Without cells there is one; resamples take that axis.
    """
    inputs = [Input(field, standardising(m)) for field, m in zip(piece.fields, piece.moments, strict=True)]
    cascade = Cascade(job.geometry, job.kernels, _divisions(job), inputs, piece.weights, wanted, piece.stokes)
    sums = shared_scatter(cascade, piece.ranks)
    layouts = layouts_of(job.settings.orientations, job.settings.scales, wanted)
    each = list(zip(map(piece.of_pair, wanted), layouts, split_sums(sums, layouts), strict=True))
    faint = np.any(
        [_too_faint(job, layout, own) & (sizes(pair)["S2"] > 0) for pair, layout, own in each], axis=0
    )
    if faint.any():
        again = _in_float64(cascade, faint)
        size = working_bytes(again.geometry, held_pixels(again.geometry) / piece.ranks.size, piece.spins)
        advice = "mask the brightest sources, or use a `transform=` or a lower resolution"
        memory.require(size * faint.sum(), "measuring its faintest scales in float64", advice)
        sums[faint] = shared_scatter(again, piece.ranks)
    return [statistics(job, pair, own) for pair, _, own in each]


def sizes(pair: Piece) -> Arrays:
    """Give ``[map]``: what each statistic of one standardised field, or of two, is to be multiplied by."""
    x, y = pair.moments[0][:, 1], pair.moments[-1][:, 1]
    products = dict.fromkeys(("S2", "S3", "S3P", "S4", "S4P"), x * y)
    return products | {"S1": np.sqrt(x * y), "S2X": x * x, "S2Y": y * y}


def _divisions(job: Job) -> list[int | None]:
    if job.jackknife:
        return job.jackknife.scale_divisions(job.geometry, job.settings.scales)
    return [job.settings.cells] * job.settings.scales


def _too_faint(job: Job, layout: Layout, sums: Array) -> Array:
    """Tell which maps have a scale, in any cell, whose power the working precision does not resolve."""
    if job.geometry.dtype == "float64":
        return np.zeros(len(sums), bool)
    extras = layout.view(sums, "extras")
    area, power, _ = np.moveaxis(extras.sum(axis=2, keepdims=True) if job.jackknife else extras, -1, 0)
    faintest = np.where(np.arange(job.settings.scales) < _DEEP_SCALE, 1, 0.01) * FAINTEST_IN_FLOAT32
    return np.asarray((power < faintest * area).any(axis=(1, 2, 3)))


def _in_float64(cascade: Cascade, chosen: Array) -> Cascade:
    """Give the cascade of the `chosen` maps alone, so that no map's result depends on its batch."""
    maps, weights = slice(None) if chosen.all() else chosen, cascade.weights
    if weights is not None:
        weights = (weights if len(weights) == 1 else weights[maps]).astype(np.float64)
    return cascade._replace(
        geometry=dataclasses.replace(cascade.geometry, dtype="float64"),  # type: ignore[type-var]
        inputs=[Input(values[maps], scaling[maps]) for values, scaling in cascade.inputs],
        weights=weights,
    )


def statistics(job: Job, piece: Piece, sums: Array) -> tuple[Arrays, Arrays | None]:
    """Turn the `sums` of one field, or of two, into what `estimate` gives. They are overwritten."""
    settings, geometry, jackknife, _ = job
    layout = layout_of(settings.orientations, settings.scales, len(piece.fields))
    zeroth, centre = _zeroth_sums(geometry, piece, job.divisions)
    size = {name: array[:, None, None, None] for name, array in sizes(piece).items()}
    pixels = pixel_counts(job)
    with np.errstate(divide="ignore", invalid="ignore"):
        whole, whole_zeroth = sums, zeroth
        if jackknife:
            whole, whole_zeroth = sums.sum(axis=2, keepdims=True), zeroth.sum(axis=2, keepdims=True)
        full = _means(layout, whole, size, pixels) | {"S0": _zeroth(whole_zeroth, centre)}

        if piece.weights is not None:
            thin = _too_little_sky(job, piece.weights, piece.ranks, full["sky_fraction"])
            observed = whole_zeroth[..., :1] / pixels[0]
            thin |= finer_than_the_gaps(geometry, full["sky_fraction"] / observed)
            full["sky_fraction"][thin] = full["effective_pixels"][thin] = 0
        silent = (full["S1"] ** 2).max(axis=-1) <= NO_POWER * size["S2"]
        blank(full, silent | (full["sky_fraction"] == 0))
        if not jackknife:
            return full, None

        left, factors = jackknife.resamples(geometry, sums, layout.view(sums, "extras")[..., 0])
        partial = _means(layout, left, size, pixels)
        factors = factors.take(layout.scale_of, axis=-1)
        for name in layout.runs:  # in place, since the resamples are many
            partial[name] -= full[name]
            partial[name] *= layout.view(factors, name).real
            partial[name] += full[name]
        left, factors = jackknife.resamples(geometry, zeroth, zeroth[..., :1])
        partial["S0"] = full["S0"] + (_zeroth(left, centre) - full["S0"]) * factors
    return full, partial


def _too_little_sky(job: Job, weights: Array, ranks: World, sky_fraction: Array) -> Array:
    """Tell ``[map, weighting, cell, scale]``: where the mask leaves only a pixel or two.

    Weights are relative, so a pixel counts as whole at the weight that is typical of its cell.
    """
    cells, typical = job.settings.cells, []
    for weight in weights.swapaxes(0, 1):
        if cells:
            sums = pooled_regional_sums(weight, weight, np.zeros(len(weight)), job.geometry, cells, ranks)
            typical.append(sums[..., 1] / sums[..., 0])
        else:
            typical.append(pooled_moments(weight, weight, ranks)[:, :1])
    pixels = pixel_counts(job)
    left = sky_fraction * pixels / np.stack(typical, axis=1)[..., None]
    return np.asarray(~(left >= np.minimum(LEAST_PIXELS, MOST_OF_A_CELL * pixels)))  # NaN is too little


def blank(arrays: Arrays, void: Array) -> None:
    """Set to NaN every coefficient that uses a scale which is `void` ``[..., scale]``."""
    if not void.any():
        return
    count = void.shape[-1]
    single = np.arange(count)[:, None]
    used = {"S1": single, "S2": single, "S3": pairs(count), "S4": triples(count)}
    used |= {"S2X": single, "S2Y": single, "S3P": used["S3"], "S4P": used["S4"]}
    for name in arrays.keys() & used.keys():
        nothing = complex(np.nan, np.nan) if np.iscomplexobj(arrays[name]) else np.nan
        arrays[name][void[..., used[name]].any(axis=-1)] = nothing


def pixel_counts(job: Job) -> Array:
    """Count the pixels of each scale in the whole field, or in a cell."""
    cells = healpix.count(job.settings.cells) if job.settings.cells else 1
    return np.array([math.prod(job.geometry.shape(j)) for j in range(job.settings.scales)]) / cells


def zeroth_field(piece: Piece) -> Array:
    """Give the field whose moments are S0: for two fields, the signed root of their product."""
    return piece.fields[0] if len(piece.fields) == 1 else root_product(*piece.fields)


def _means(layout: Layout, sums: Array, size: Arrays, pixels: Array) -> Arrays:
    """Turn sums into means in the fields' units, in place. They are NaN where there is no sky."""
    area, first, second = np.moveaxis(layout.view(sums, "extras").copy(), -1, 0)
    norm = np.where(area > 0, 1 / area, np.nan)
    for name, runs in layout.runs.items():
        factor = norm * size[name]
        for j, run in enumerate(runs):
            sums[..., run] *= factor[..., j, None]
    concentration = np.where(second > 0, first * first / second, 0)
    means = {name: layout.view(sums, name) for name in layout.runs}
    powers = {name: array.real for name, array in means.items() if name.startswith("S2")}
    return means | powers | {"sky_fraction": area / pixels, "effective_pixels": concentration}


def _zeroth_sums(geometry: Geometry, piece: Piece, divisions: int | None) -> tuple[Array, Array]:
    """Give ``[map, weighting, region, 3]``: the sums for S0; and the centre ``[map]`` they are about."""
    weights = [None] if piece.weights is None else list(piece.weights.swapaxes(0, 1))
    if any(piece.spins):  # E and B have no monopole, so S0 is that of zeros, with the same weights
        sums, centre = _zeroth_sums(geometry, piece.of_pair((0, 0))._replace(spins=[0]), divisions)
        return sums * [1, 0, 0], np.zeros_like(centre)
    values, ranks = zeroth_field(piece), piece.ranks
    first = piece.moments[0] if len(piece.fields) == 1 else pooled_moments(values, weights[0], ranks)
    centre = first[:, 0].copy()
    if divisions:
        each = [pooled_regional_sums(values, w, centre, geometry, divisions, ranks) for w in weights]
        return np.stack(each, axis=1), centre
    mean, deviation, area, _ = np.transpose([first, *(pooled_moments(values, w, ranks) for w in weights[1:])])
    shift = mean - centre[:, None]
    return np.stack([area, area * shift, area * (deviation**2 + shift**2)], axis=-1)[:, :, None], centre


def _zeroth(sums: Array, centre: Array) -> Array:
    area, first, second = np.moveaxis(sums, -1, 0)
    mean_square = second / area
    variance = mean_square - (first / area) ** 2
    variance[variance < 1e-14 * mean_square] = 0  # rounding, whose root would pass for a deviation
    return np.stack([centre[:, None, None] + first / area, np.sqrt(variance / area)], axis=-1)
