"""From the gradient of a loss with respect to the coefficients to that with respect to the fields."""

import numpy as np

from skyscat.arrays import Array
from skyscat.scattering.batches import Batch
from skyscat.scattering.cascade import Cascade, Input, scatter_back
from skyscat.scattering.estimates import Arrays, Job, at_finest_scale, pixel_counts, sizes, zeroth_field
from skyscat.scattering.geometry.base import region_labels
from skyscat.scattering.geometry.doubling import double_back
from skyscat.scattering.jobs import piece_size
from skyscat.scattering.layout import Pairs, layouts_of, split_sums
from skyscat.scattering.pieces import Piece, pieces


def pull_back(job: Job, batch: Batch, results: list[Arrays], slopes: list[Arrays]) -> list[Array]:
    """Give the gradient ``[item, pixel]`` of each field of the batch, which is zero at missing pixels.

    For each pair, `slopes` has the gradient for some of its `results`. Where one is NaN, it is ignored.
    """
    settings, count = job.settings, len(batch.picks[0])
    own = len(batch.leading) + bool(settings.cells)

    def of_piece(each: list[Arrays], chosen: Array) -> list[Arrays]:
        return [{n: a.reshape(count, 1, -1, *a.shape[own:])[chosen] for n, a in one.items()} for one in each]

    slopes = [
        {name: np.where(np.isnan(result[name]), 0, slope) for name, slope in given.items()}
        for result, given in zip(results, slopes, strict=True)
    ]
    needed = [{name: result[name] for name in ("S0", "sky_fraction")} for result in results]
    gradients = [np.zeros(field.shape) for field in batch.fields]
    most = piece_size(job, batch, backwards=True)
    for piece in pieces(batch, most, settings.dtype, weightings=False, joint=False):
        fine, chosen = at_finest_scale(job, piece), piece.results[:, 0]
        found = _of_piece(job, fine, batch.pairs, of_piece(needed, chosen), of_piece(slopes, chosen))
        for total, gradient, pick in zip(gradients, found, batch.picks, strict=False):
            if settings.doubled:
                weights = None if piece.weights is None else piece.weights[:, 0]
                gradient = double_back(gradient, weights, job.geometry)
            for item, row in zip(pick[chosen], gradient, strict=True):
                total[item] += row
    return gradients


def _of_piece(
    job: Job, piece: Piece, pairs: Pairs, results: list[Arrays], slopes: list[Arrays]
) -> list[Array]:
    """Differentiate every statistic of every pair, for each field of a piece at the finest scale."""
    of_zeroth = [given.pop("S0", None) for given in slopes]
    gradients = _of_scales(job, piece, pairs, results, slopes)
    for pair, result, slope in zip(pairs, results, of_zeroth, strict=True):
        fields = piece.of_pair(pair)
        if slope is not None and slope.any() and not any(fields.spins):
            for field, gradient in zip(pair, _of_zeroth(job, fields, result["S0"], slope), strict=False):
                gradients[field] += gradient
    return gradients


def _of_scales(
    job: Job, piece: Piece, pairs: Pairs, results: list[Arrays], slopes: list[Arrays]
) -> list[Array]:
    """Differentiate S1 to S4. They are homogeneous, so a field's deviation counts as a constant."""
    settings = job.settings
    layouts = layouts_of(settings.orientations, settings.scales, pairs)
    elements = sum(len(layout.scale_of) for layout in layouts)
    totals = np.zeros((*results[0]["S0"].shape[:3], elements))
    for pair, layout, own, result, given in zip(
        pairs, layouts, split_sums(totals, layouts), results, slopes, strict=True
    ):
        size = sizes(piece.of_pair(pair))
        for name, slope in given.items():
            by_map = np.nan_to_num(size[name]).reshape(-1, *[1] * (slope.ndim - 1))
            layout.view(own, name)[...] = slope * by_map
        area = (result["sky_fraction"] * pixel_counts(job))[..., layout.scale_of]
        own /= np.where(area > 0, area, np.inf)
    largest = abs(totals).max(axis=(1, 2, 3)).clip(np.finfo(float).tiny)  # keeps float32 in range

    deviations = [np.where(m[:, 1] > 0, m[:, 1], 1) for m in piece.moments]
    inputs = [
        Input(field, np.c_[np.nan_to_num(m[:, 0]), 1 / deviation])
        for field, m, deviation in zip(piece.fields, piece.moments, deviations, strict=True)
    ]
    divisions = [settings.cells] * settings.scales
    cascade = Cascade(job.geometry, job.kernels, divisions, inputs, piece.weights, pairs, piece.stokes)
    standard = scatter_back(cascade, totals / largest[:, None, None, None])
    area = piece.moments[0][:, 2].clip(np.finfo(float).tiny)
    gradients = []
    for of_standard, deviation, spin in zip(standard, deviations, piece.spins, strict=True):
        gradient = of_standard * (largest / deviation)[:, None]
        if not spin:  # a scalar's mean was subtracted
            through_mean = (gradient.sum(axis=1) / area)[:, None]
            gradient -= through_mean if piece.weights is None else through_mean * piece.weights[:, 0]
        gradients.append(gradient)
    return gradients


def _of_zeroth(job: Job, piece: Piece, zeroth: Array, slope: Array) -> list[Array]:
    """Differentiate S0, which with its `slope` is ``[map, 1, cell, 2]``."""
    values = zeroth_field(piece)
    weights = np.broadcast_to(1.0 if piece.weights is None else piece.weights[:, 0], values.shape)
    labels = region_labels(job.geometry, job.settings.cells) if job.settings.cells else np.zeros(1, int)
    area = piece.moments[0][:, 2:3]
    if job.settings.cells:
        area = np.array([np.bincount(labels, row, zeroth.shape[2]) for row in weights])
    (mean, error), (of_mean, of_error) = np.moveaxis(zeroth[:, 0], -1, 0), np.moveaxis(slope[:, 0], -1, 0)
    with np.errstate(all="ignore"):
        per_departure = np.where(error > 0, of_error / (error * area**2), 0)
        gradient = weights * (
            (of_mean / area)[:, labels] + per_departure[:, labels] * (values - mean[:, labels])
        )
        if len(piece.fields) == 1:
            return [np.where(weights > 0, gradient, 0)]
        counted = (weights > 0) & (values != 0)
        return [np.where(counted, gradient * other / (2 * abs(values)), 0) for other in piece.fields[::-1]]
