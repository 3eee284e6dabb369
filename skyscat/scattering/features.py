"""The default features: few, real, and free of a field's units, zero level and rotation."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.maps.fields import Field
from skyscat.maps.pairs import Pair, channel_names, labelled
from skyscat.results.descriptor import FeatureTable, Spins
from skyscat.scattering import axes, texture
from skyscat.scattering.batches import Batch, batch_of
from skyscat.scattering.channels import ChannelCoefficients
from skyscat.scattering.coefficients import Coefficients
from skyscat.scattering.pooling import pooled_moments
from skyscat.scattering.settings import Settings

WIDEST_GAP = 3  # between the scales of one feature: wider couplings are weak and noisy
CONTRAST = "contrast"  # the last column, but for cells; it is NaN unless asked for
MOST_FEATURES = 600  # of several channels: the gap narrows, and then the couplings go, to stay below it
_POWERS = ("slope", "amplitude", "correlation", "share", "B_over_E")
_SINGLE = (*_POWERS, "sparsity")  # the families that couple no scales or orientations
_QUADRATIC = (*_POWERS, "anisotropy", CONTRAST)  # those of second moments alone
LEAST_PIXELS = 16  # of weight behind a scale; in a cell, a quarter of the cell is enough


class _Family(NamedTuple):
    """Features of one formula, at the scales ``[feature, (finest, coarsest)]``."""

    name: str
    scales: Array


def _scales(count: int, gap: int) -> tuple[Array, Array]:
    """Give ``[feature, (finest, coarsest)]`` for each scale alone, and for the pairs within a gap."""
    pair = axes.pairs(count)[:, ::-1]
    return np.arange(count).repeat(2).reshape(-1, 2), pair[pair[:, 1] - pair[:, 0] <= gap]


@functools.cache
def _families(scales: int, orientations: int, amplitude: bool, gap: int = WIDEST_GAP) -> list[_Family]:
    single, pair = _scales(scales, gap)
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


def _table(settings: Settings, families: Sequence[_Family], pair: Pair | None = None) -> FeatureTable:
    """Describe some families of one field, or of a `pair` of channels."""
    kinds = [family for family, scales in families for _ in scales]
    finest, coarsest = np.concatenate([family.scales for family in families]).T
    labels = [labelled(kind, pair) for kind in kinds] if pair else kinds
    names = [f"{label}[{a},{b}]" for label, a, b in zip(labels, finest, coarsest, strict=True)]
    single, quadratic = np.isin(kinds, _SINGLE), np.isin(kinds, _QUADRATIC)
    return FeatureTable(names, labels, finest, coarsest, single, quadratic, settings.wavelengths)


def _pixel_table(settings: Settings, kind: str, names: Sequence[str]) -> FeatureTable:
    """Describe features of the pixels. They count as the finest scale's: resampling changes them most."""
    table = _table(settings, [_Family(kind, np.zeros((len(names), 2), int))])
    return dataclasses.replace(table, names=list(names))


@functools.lru_cache(maxsize=8)
def feature_table(settings: Settings, *, contrast: bool = False, amplitude: bool = False) -> FeatureTable:
    """Describe the columns of `invariant_features`."""
    tables = [_table(settings, _families(settings.scales, settings.orientations, amplitude))]
    if _has_texture(settings):
        tables.append(_pixel_table(settings, "texture", texture.NAMES))
    if not settings.cells:
        tables.append(_pixel_table(settings, CONTRAST, [CONTRAST]))
    spare = () if contrast or settings.cells else (CONTRAST,)
    return dataclasses.replace(FeatureTable.joined(tables), spare=spare)


def _has_texture(settings: Settings) -> bool:
    """Tell whole maps and images from series, and from cells, whose texture would betray their place."""
    return settings.geometry != "1d" and not settings.cells


def _pair(j2: Array, j1: Array) -> Array:
    """Give the position in S3 of the scales j2 >= j1."""
    return j2 * (j2 + 1) // 2 + j1


def _triple(j3: Array, j2: Array, j1: Array) -> Array:
    """Give the position in S4 of the scales j3 >= j2 >= j1."""
    return j3 * (j3 + 1) * (j3 + 2) // 6 + _pair(j2, j1)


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
        terms = c.S3.real[..., _pair(b, a), :, :] / norm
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
    fields, masks = batch.fields[0], batch.masks
    pairs = zip(batch.picks[0], batch.picks[-1], strict=True)
    found = [
        pooled_moments(fields[i, None], None if masks is None else masks[m, None], batch.ranks)
        for i, m in pairs
    ]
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
        found = np.concatenate(parts, axis=-1)
        features = np.full((*found.shape[:-1], len(table.names)), np.nan)
        features[..., : found.shape[-1]] = found
        if batch and contrast and not settings.cells:
            features[..., -1] = _contrasts(batch)
    return _where_measured(c, table, features)


def _where_measured(c: Coefficients, table: FeatureTable, features: Array) -> Array:
    """Put NaN where a feature is not finite, or one of its scales has too little sky."""
    settings = c.settings
    pixels = settings.pixel_counts
    if settings.cells:
        least = np.minimum(LEAST_PIXELS * 12 * settings.cells**2 / pixels, 0.25)
    else:
        least = LEAST_PIXELS / pixels
    enough = c.sky_fraction >= least
    usable = np.isfinite(features) & enough[..., table.finest] & enough[..., table.coarsest]
    return np.where(usable, features, np.nan)


def _chosen_families(
    settings: Settings, spins: Spins, pairs: Sequence[Pair], amplitude: bool
) -> dict[Pair, list[_Family]]:
    """Choose the families of each channel and pair, with the widest gap that keeps the features few."""
    owners = channel_names(spins)

    def families_of(a: str, b: str, gap: int) -> list[_Family]:
        single, coupled = _scales(settings.scales, gap)
        if a == b:
            families = _families(settings.scales, settings.orientations, amplitude, gap)
            is_b = spins[owners[a]] and a.endswith("B") and (_e_of(a),) * 2 in pairs
            return families + [_Family("B_over_E", single)] if is_b else families
        if (a, a) in pairs and (b, b) in pairs:
            families = [_Family("correlation", single)] + [_Family(n, coupled) for n in ("S3", "S3P", "S4")]
        else:  # a cross alone is wanted for being free of each channel's noise, so no own power divides it
            third = "bispectrum" if amplitude else "skew"  # noise biases the first less, but it has a unit
            families = [_Family("share", single), _Family(third, coupled), _Family(f"{third}P", coupled)]
        return families + [_Family("amplitude", single)] if amplitude else families

    for gap in range(WIDEST_GAP, -2, -1):
        plan = {(a, b): families_of(a, b, gap) for a, b in pairs}
        if sum(len(family.scales) for families in plan.values() for family in families) <= MOST_FEATURES:
            break
    return plan


def _e_of(name: str) -> str:
    """Name the E that goes with a B."""
    return name.removesuffix("B") + "E"


def _with_contrast(spins: Spins, pairs: Sequence[Pair]) -> list[str]:
    """Name the channels that have a contrast."""
    names = [a for a, b in pairs if a == b and spins.get(a) == 0]
    if not names:
        raise InputError("`contrast=True` needs a scalar channel that is measured by itself")
    return names


def channel_table(
    settings: Settings, spins: Spins, pairs: Sequence[Pair], *, contrast: bool, amplitude: bool
) -> FeatureTable:
    """Describe the columns of `channel_features`."""
    plan = _chosen_families(settings, spins, pairs, amplitude)
    tables = [_table(settings, families, pair) for pair, families in plan.items()]
    if contrast:
        names = [labelled(CONTRAST, (name, name)) for name in _with_contrast(spins, pairs)]
        tables.append(_pixel_table(settings, CONTRAST, names))
    return FeatureTable.joined(tables)


def _evaluate_cross(c: Coefficients, name: str, a: Array, b: Array) -> Array:
    """Compute a family of two channels at the finer scales `a` and the coarser scales `b`."""
    assert c.own_power is not None
    power = c.S2.mean(axis=-1)
    x, y = np.moveaxis(c.own_power.mean(axis=-1), -2, 0)
    # The typical size of the cross power. Coarse scales have few modes, and count for less.
    typical = np.ma.average(np.ma.masked_invalid(abs(power)), -1, c.settings.pixel_counts, keepdims=True)
    size = typical.filled(np.nan)
    if name == "amplitude":  # a cross power can be negative, and has no logarithm
        return np.asarray(np.sign(power) * np.sqrt(abs(power)))
    if name == "correlation":
        return np.asarray(power / np.sqrt(x * y))
    if name == "share":
        return np.asarray(power / size)
    if name == "S4":
        l = np.arange(c.settings.orientations)
        diagonal = c.S4.real[..., _triple(b, a, a)[:, None], l, l, :]
        return np.asarray(diagonal.mean(axis=(-2, -1)) / np.sqrt(x * y)[..., a])
    swapped = name.endswith("P")
    third = c.arrays["S3P" if swapped else "S3"].real[..., _pair(b, a), :, :].mean(axis=(-2, -1))
    filtered, modulated = (y, x) if swapped else (x, y)
    if name.startswith("bispectrum"):  # a modulus responds to the sky as one over the root of its power
        return np.asarray(third * np.sqrt(modulated[..., a]) / size)
    if name.startswith("skew"):
        return np.asarray(third / size)
    return np.asarray(third / np.sqrt(modulated[..., a] * filtered[..., b]))


def channel_features(c: ChannelCoefficients, field: Field, *, contrast: bool, amplitude: bool) -> Array:
    """Give ``[..., feature]`` for the raw coefficients of a field's channels. NaN means not measured."""

    def evaluate(pair: Pair, name: str, a: Array, b: Array) -> Array:
        if name == "B_over_E":
            return _evaluate(c[pair], "amplitude", a, b) - _evaluate(c[_e_of(pair[0])], "amplitude", a, b)
        return (_evaluate if pair[0] == pair[1] else _evaluate_cross)(c[pair], name, a, b)

    parts = []
    for pair, families in _chosen_families(c.settings, field.spins, c.channel_pairs, amplitude).items():
        with np.errstate(divide="ignore", invalid="ignore"):
            found = np.concatenate([evaluate(pair, name, *scales.T) for name, scales in families], axis=-1)
        parts.append(_where_measured(c[pair], _table(c.settings, families), found))
    channels = {channel.name: channel for channel in field.channels}
    for name in _with_contrast(field.spins, c.channel_pairs) if contrast else ():
        batch = batch_of(Field(field.grid, (channels[name],)), leading=field.batch_shape)
        parts.append(_contrasts(batch)[..., None])
    return np.concatenate(parts, axis=-1)
