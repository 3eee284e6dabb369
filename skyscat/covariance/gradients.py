"""From the gradient of a loss with respect to the coefficients to that with respect to the fields."""

import numpy as np

from skyscat.arrays import Array
from skyscat.covariance.cascade import Cascade, Input, region_labels, scatter_back
from skyscat.covariance.coefficients import Coefficients
from skyscat.covariance.estimates import Arrays, Job, at_finest_scale, pixel_counts, zeroth_field
from skyscat.covariance.inputs import Batch
from skyscat.covariance.jobs import piece_size
from skyscat.covariance.layout import layout_of
from skyscat.covariance.pieces import Piece, pieces
from skyscat.geometry.doubling import double_back


def pull_back(job: Job, batch: Batch, result: Coefficients, slopes: Arrays) -> list[Array]:
    """Give the gradient ``[item, pixel]`` of each field of the batch, which is zero at missing pixels.

    `slopes` has the gradient for some statistics of `result`. Where one has no sky, it is ignored.
    """
    settings, count = job.settings, len(batch.picks[0])
    own = result.S0.ndim - 1

    def flat(array: Array) -> Array:
        return array.reshape(count, 1, -1, *array.shape[own:])

    gradients = [np.zeros(field.shape) for field in batch.fields]
    most = piece_size(job, batch, backwards=True)
    for piece in pieces(batch, most, settings.dtype, weightings=False, joint=False):
        fine, chosen = at_finest_scale(job, piece), piece.results[:, 0]
        mine = {name: flat(slope)[chosen] for name, slope in slopes.items()}
        zeroth = mine.pop("S0", None)
        found = _of_scales(job, fine, flat(result.sky_fraction)[chosen] * pixel_counts(job), mine)
        if zeroth is not None and zeroth.any():
            for gradient, more in zip(
                found, _of_zeroth(job, fine, flat(result.S0)[chosen], zeroth), strict=True
            ):
                gradient += more
        for total, gradient, pick in zip(gradients, found, batch.picks, strict=False):
            if settings.doubled:
                gradient = double_back(
                    gradient, None if piece.weights is None else piece.weights[:, 0], job.geometry
                )
            for item, row in zip(pick[chosen], gradient, strict=True):
                total[item] += row
    return gradients


def _of_scales(job: Job, piece: Piece, areas: Array, slopes: Arrays) -> list[Array]:
    """Differentiate S1 to S4. They are homogeneous, so a field's deviation counts as a constant."""
    settings = job.settings
    layout = layout_of(settings.orientations, settings.scales, len(piece.fields))
    deviations = [np.where(m[:, 1] > 0, m[:, 1], 1) for m in piece.moments]
    power = (deviations[0] * deviations[-1])[:, None, None, None, None]
    totals = np.zeros((*areas.shape[:3], len(layout.scale_of)))
    for name, slope in slopes.items():
        view = layout.view(totals, name)
        view[...] = slope
        view *= (np.sqrt(power) if name == "S1" else power).reshape(-1, *[1] * (view.ndim - 1))
    area = areas[..., layout.scale_of]
    totals = np.divide(totals, area, np.zeros_like(totals), where=area > 0)
    size = abs(totals).max(axis=(1, 2, 3)).clip(np.finfo(float).tiny)  # keeps float32 in range
    inputs = [
        Input(field, np.c_[np.nan_to_num(m[:, 0]), 1 / deviation])
        for field, m, deviation in zip(piece.fields, piece.moments, deviations, strict=True)
    ]
    cascade = Cascade(job.geometry, job.kernels, [settings.cells] * settings.scales, inputs, piece.weights)
    gradients = []
    for standard, deviation in zip(
        scatter_back(cascade, totals / size[:, None, None, None]), deviations, strict=True
    ):
        gradient = standard * (size / deviation)[:, None]
        through_mean = (gradient.sum(axis=1) / piece.moments[0][:, 2].clip(np.finfo(float).tiny))[:, None]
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
        area = np.array([np.bincount(labels, row) for row in weights])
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
