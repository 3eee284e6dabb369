"""The default features: few, real, and free of a field's units, zero level and rotation."""

import functools
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.covariance import axes, texture
from skyscat.covariance.coefficients import Coefficients
from skyscat.covariance.inputs import Batch
from skyscat.covariance.settings import Settings
from skyscat.descriptor import FeatureTable
from skyscat.errors import InputError

WIDEST_GAP = 3  # between the scales of one feature: wider couplings are weak and noisy
CONTRAST = "contrast"  # the last column, but for cells; it is NaN unless asked for
_SINGLE = ("slope", "sparsity", "amplitude")  # the families that couple no scales or orientations
_QUADRATIC = ("slope", "anisotropy", "amplitude", CONTRAST)  # those of second moments alone
LEAST_PIXELS = 16  # of weight behind a scale; in a cell, a quarter of the cell is enough


class _Family(NamedTuple):
    """Features of one formula, at the scales ``[feature, (finest, coarsest)]``."""

    name: str
    scales: Array


@functools.cache
def _families(scales: int, orientations: int, amplitude: bool) -> list[_Family]:
    single, pair = np.arange(scales).repeat(2).reshape(-1, 2), axes.pairs(scales)[:, ::-1]
    pair = pair[pair[:, 1] - pair[:, 0] <= WIDEST_GAP]
    adjacent = pair[pair[:, 1] > pair[:, 0]]
    families = [
        _Family("slope", single[1:] - [1, 0]),
        _Family("sparsity", single),
        _Family("S3", pair),
        _Family("S4", pair),
        _Family("S4_scales", adjacent),
    ]
    if orientations > 1:
        families += [_Family("anisotropy", single)]
        families += [_Family(name, pair) for name in ("S3_aligned", "S4_aligned", "S4_angles")]
    if amplitude:
        families += [_Family("amplitude", single)]
    return families


def feature_table(settings: Settings, *, contrast: bool = False, amplitude: bool = False) -> FeatureTable:
    """Describe the columns of `invariant_features`."""
    families = _families(settings.scales, settings.orientations, amplitude)
    names = [f"{family}[{a},{b}]" for family, scales in families for a, b in scales]
    kinds = [family for family, scales in families for _ in scales]
    if _has_texture(settings):
        names += texture.NAMES
        kinds += ["texture"] * len(texture.NAMES)
    if not settings.cells:
        names.append(CONTRAST)
        kinds.append(CONTRAST)
    # Those of the pixels count as the finest scale's: resampling a map changes them most.
    scales = np.zeros((len(names), 2), int)
    of_wavelets = np.concatenate([family.scales for family in families])
    scales[: len(of_wavelets)] = of_wavelets
    single, quadratic = np.isin(kinds, _SINGLE), np.isin(kinds, _QUADRATIC)
    spare = () if contrast or settings.cells else (CONTRAST,)
    return FeatureTable(
        names, kinds, scales[:, 0], scales[:, 1], single, quadratic, settings.wavelengths, spare
    )


def _has_texture(settings: Settings) -> bool:
    """Tell whole maps and images from series, and from cells, whose texture would betray their place."""
    return settings.geometry != "1d" and not settings.cells


def _triple(j3: Array, j2: Array, j1: Array) -> Array:
    return j3 * (j3 + 1) * (j3 + 2) // 6 + j2 * (j2 + 1) // 2 + j1


def _evaluate(c: Coefficients, name: str, a: Array, b: Array) -> Array:
    """Compute a family at the finer scales `a` and the coarser scales `b`."""
    l = np.arange(c.settings.orientations)
    phase = 2 * np.pi * l / len(l)

    def diagonal(j: Array) -> Array:
        """Give ``[..., feature, l1, l3]``: the power in the moduli of scale j, seen at b."""
        return c.S4.real[..., _triple(b, j, j)[:, None], l, l, :]

    if name == "slope":
        power = np.log(c.S2).mean(axis=-1)
        return power[..., b] - power[..., a]
    if name == "amplitude":
        return np.asarray(np.log(c.S2).mean(axis=-1))
    if name == "sparsity":
        return np.asarray(np.log(c.S2 / c.S1**2).mean(axis=-1))
    if name == "anisotropy":
        return np.asarray(abs(np.log(c.S2) @ np.exp(1j * phase)) / len(l))
    if name.startswith("S3"):
        norm = np.sqrt(c.S2[..., a, :, None] * c.S2[..., b, None, :])
        terms = c.S3.real[..., b * (b + 1) // 2 + a, :, :] / norm
    elif name in ("S4", "S4_aligned"):
        terms = np.log(diagonal(a) / c.S2[..., a, :, None])
    else:  # correlations between the moduli of two orientations, or of two adjacent scales
        second = a + (name == "S4_scales")
        norm = np.sqrt(diagonal(second)[..., :, None, :] * diagonal(a)[..., None, :, :])
        terms = (c.S4.real[..., _triple(b, second, a), :, :, :] / norm).mean(axis=-1)
    if name.endswith("aligned"):
        terms = terms * np.cos(phase[:, None] - phase)
    return np.asarray(terms.mean(axis=(-2, -1)))


def _contrasts(batch: Batch) -> Array:
    """Give the logarithm of each field's deviation over its mean."""
    from skyscat.kernels.moments import moments

    fields, masks = batch.fields[0], batch.masks
    pairs = zip(batch.picks[0], batch.picks[-1], strict=True)
    found = [moments(fields[i, None], None if masks is None else masks[m, None]) for i, m in pairs]
    mean, deviation = np.concatenate(found).T[:2]
    if (mean <= 0).any():
        raise InputError("contrast=True needs fields with a positive mean")
    return np.asarray(np.log(deviation / mean).reshape(batch.leading))


def invariant_features(
    c: Coefficients, batch: Batch | None = None, *, contrast: bool = False, amplitude: bool = False
) -> Array:
    """Give ``[..., feature]`` for the raw coefficients of one field.

    A feature is NaN where one of its scales has too little sky, or no power. Those of the pixels
    are NaN without the `batch` that was measured: the texture and, if asked for, the `contrast`.

    Raises
    ------
    InputError
        If the contrast is asked of a field whose mean is not positive.

    """
    settings, table = c.settings, feature_table(c.settings, amplitude=amplitude)
    with np.errstate(divide="ignore", invalid="ignore"):
        families = _families(settings.scales, settings.orientations, amplitude)
        parts = [_evaluate(c, name, *scales.T) for name, scales in families]
        if batch and _has_texture(settings):
            parts.append(texture.texture_features(batch))
        found, features = (
            np.concatenate(parts, axis=-1),
            np.full((*c.S0.shape[:-1], len(table.names)), np.nan),
        )
        features[..., : found.shape[-1]] = found
        if batch and contrast and not settings.cells:
            features[..., -1] = _contrasts(batch)
    pixels = settings.pixel_counts
    if settings.cells:
        least = np.minimum(LEAST_PIXELS * 12 * settings.cells**2 / pixels, 0.25)
    else:
        least = LEAST_PIXELS / pixels
    enough = c.sky_fraction >= least
    usable = np.isfinite(features) & enough[..., table.finest] & enough[..., table.coarsest]
    return np.where(usable, features, np.nan)
