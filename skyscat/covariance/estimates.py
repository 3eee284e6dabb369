"""From a piece of a batch to its statistics: standardising, averaging, and the jackknife."""

import math
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.covariance.cascade import Cascade, Input, region_labels, scatter
from skyscat.covariance.layout import Layout, layout_of
from skyscat.covariance.pieces import Piece
from skyscat.covariance.settings import Settings
from skyscat.errors import InputError
from skyscat.geometry.base import Geometry
from skyscat.geometry.doubling import double
from skyscat.kernels.devices import Kernels
from skyscat.kernels.moments import moments, regional_sums

Arrays = dict[str, Array]

LEAST_SIDE = 8  # pixels across a jackknife's region; narrower ones understate errors by over 25%


class Job(NamedTuple):
    """What to compute. `jackknife` is the number of divisions that make its regions, or None."""

    settings: Settings
    geometry: Geometry
    jackknife: int | None
    kernels: Kernels


def at_finest_scale(job: Job, piece: Piece) -> Piece:
    """Double the piece's resolution, if the finest scale has twice that of the fields."""
    if not job.settings.doubled:
        return piece
    weights = piece.weights
    fields = [double(f, None if weights is None else weights[:, 0], job.geometry) for f in piece.fields]
    if weights is not None:
        weights = weights.repeat(fields[0].shape[1] // weights.shape[2], axis=2)
    return Piece(
        piece.results,
        fields,
        [moments(f, None if weights is None else weights[:, 0]) for f in fields],
        weights,
    )


def standardising(measured: Array) -> Array:
    """Give ``[map, 2]``: the offset and gain that make a field's mean 0 and its deviation 1."""
    mean, deviation, area, _ = measured.T
    if not np.isfinite(deviation[area > 0]).all():
        raise InputError("the values are too large to be squared in float64")
    scaling = np.zeros((len(measured), 2))
    varies = deviation > 0
    scaling[varies, 0], scaling[varies, 1] = mean[varies], 1 / deviation[varies]
    return scaling


def estimate(job: Job, piece: Piece) -> tuple[Arrays, Arrays | None]:
    """Give the statistics ``[map, weighting, cell, ...]``, and the jackknife's resamples.

    The piece is at the finest scale. Without cells there is one; resamples take that axis.
    """
    settings, geometry, jackknife, kernels = job
    scales, cuts = range(settings.scales), settings.cells or jackknife
    divisions = [None if jackknife and geometry.side(j) < LEAST_SIDE * jackknife else cuts for j in scales]
    inputs = [Input(field, standardising(m)) for field, m in zip(piece.fields, piece.moments, strict=True)]
    sums = scatter(Cascade(geometry, kernels, divisions, inputs, piece.weights))
    zeroth, centre = _zeroth_sums(geometry, piece, cuts)

    layout = layout_of(geometry.orientations, settings.scales, len(inputs))
    power = (piece.moments[0][:, 1] * piece.moments[-1][:, 1])[:, None, None, None]
    pixels = pixel_counts(job)
    with np.errstate(divide="ignore", invalid="ignore"):
        if not jackknife:
            return _means(layout, sums, power, pixels) | {"S0": _zeroth(zeroth, centre)}, None
        whole, whole_zeroth = sums.sum(axis=2, keepdims=True), zeroth.sum(axis=2, keepdims=True)
        occupied = np.count_nonzero(layout.view(sums, "extras")[..., 0], axis=2, keepdims=True)
        partial = _means(layout, whole - sums, power, pixels) | {"S0": _zeroth(whole_zeroth - zeroth, centre)}
        full = _means(layout, whole, power, pixels) | {"S0": _zeroth(whole_zeroth, centre)}
        spread = np.where(occupied > 1, np.sqrt(1 - 1 / occupied), np.nan)
        per_element = spread.take(layout.scale_of, axis=-1)
        for name in partial.keys() & layout.parts.keys():
            partial[name] = full[name] + (partial[name] - full[name]) * layout.view(per_element, name).real
        partial["S0"] = full["S0"] + (partial["S0"] - full["S0"]) * spread[..., :1]
    return full, partial


def pixel_counts(job: Job) -> Array:
    """Count the pixels of each scale in the whole field, or in a cell."""
    cells = job.geometry.region_count(job.settings.cells) if job.settings.cells else 1
    return np.array([math.prod(job.geometry.shape(j)) for j in range(job.settings.scales)]) / cells


def zeroth_field(piece: Piece) -> Array:
    """Give the field whose moments are S0: for two fields, the signed root of their product."""
    if len(piece.fields) == 1:
        return piece.fields[0]
    with np.errstate(all="ignore"):
        product = np.multiply(*piece.fields, dtype=np.float64)
        return np.copysign(np.sqrt(abs(product)), product, out=product)


def _means(layout: Layout, sums: Array, power: Array, pixels: Array) -> Arrays:
    """Turn sums into means in the fields' units, in place. They are NaN where there is no sky."""
    area, first, second = np.moveaxis(layout.view(sums, "extras").copy(), -1, 0)
    norm = np.where(area > 0, 1 / area, np.nan)
    for name, runs in layout.runs.items():
        factor = norm * (np.sqrt(power) if name == "S1" else power)
        for j, run in enumerate(runs):
            sums[..., run] *= factor[..., j, None]
    concentration = np.where(second > 0, first * first / second, 0)
    means = {name: layout.view(sums, name) for name in layout.runs}
    return means | {"S2": means["S2"].real, "sky_fraction": area / pixels, "effective_pixels": concentration}


def _zeroth_sums(geometry: Geometry, piece: Piece, divisions: int | None) -> tuple[Array, Array]:
    """Give ``[map, weighting, region, 3]``: the sums for S0; and the centre ``[map]`` they are about."""
    values = zeroth_field(piece)
    weights = [None] if piece.weights is None else list(piece.weights.swapaxes(0, 1))
    first = piece.moments[0] if len(piece.fields) == 1 else moments(values, weights[0])
    centre = first[:, 0].copy()
    if divisions:
        labels, count = region_labels(geometry, divisions), geometry.region_count(divisions)
        return np.stack([regional_sums(values, w, centre, labels, count) for w in weights], axis=1), centre
    mean, deviation, area, _ = np.transpose([first, *(moments(values, w) for w in weights[1:])])
    shift = mean - centre[:, None]
    return np.stack([area, area * shift, area * (deviation**2 + shift**2)], axis=-1)[:, :, None], centre


def _zeroth(sums: Array, centre: Array) -> Array:
    area, first, second = np.moveaxis(sums, -1, 0)
    variance = np.maximum(second / area - (first / area) ** 2, 0)
    return np.stack([centre[:, None, None] + first / area, np.sqrt(variance / area)], axis=-1)
