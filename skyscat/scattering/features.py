"""The default features: which `formulas` are taken, at which scales, for one field and for channels."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError, remark
from skyscat.maps.fields import Field
from skyscat.maps.pairs import Pair, channel_names
from skyscat.results.descriptor import Spins
from skyscat.results.features import Feature, FeatureTable, name_in
from skyscat.scattering import axes, formulas, texture
from skyscat.scattering.channels import ChannelCoefficients
from skyscat.scattering.coefficients import Coefficients
from skyscat.scattering.settings import Settings
from skyscat.scattering.summary import moments_of
from skyscat.sphere import healpix

# These are choices, not derived. They define the features, so a stored model depends on them.
WIDEST_GAP = 3  # between the scales of one feature: wider couplings are weak and noisy
FEW_FEATURES = 600  # of several channels: the gap narrows to stay below it, since a fit costs its cube
MOST_FEATURES = 1000  # beyond which the crosses lose their couplings. A channel never loses its own
_PIXELS_PER_FEATURE = 16  # of weight behind each of its scales: a mean over them is good to about a quarter
_SHARE_OF_A_CELL = 0.25  # which is enough, where a cell has too few pixels at a scale to ask for those
_OVER_TYPICAL_POWER = ("share", "skew", "skewP", "bispectrum", "bispectrumP")


class _Family(NamedTuple):
    """The features of one formula, at the scales ``[feature, (finest, coarsest)]``."""

    name: str
    formula: Callable[[Coefficients, Array, Array], Array]
    scales: Array
    quadratic: bool = False
    odd: bool = False


def _scale_pairs(count: int, least_gap: int, widest_gap: int) -> Array:
    """Give ``[feature, (finest, coarsest)]``: the pairs of scales that lie so far apart."""
    coarse, fine = axes.pairs(count).T
    gap = coarse - fine
    return np.column_stack([fine, coarse])[(least_gap <= gap) & (gap <= widest_gap)]


@functools.cache
def _own_families(scales: int, orientations: int, amplitude: bool, gap: int = WIDEST_GAP) -> list[_Family]:
    """List the families of one field."""
    each, coupled = _scale_pairs(scales, 0, 0), _scale_pairs(scales, 0, gap)
    families = [
        _Family("slope", formulas.slope, _scale_pairs(scales, 1, 1), quadratic=True),
        _Family("sparsity", formulas.sparsity, each),
        _Family("S3", formulas.s3, coupled, odd=True),
        _Family("S4", formulas.s4, coupled),
        _Family("S4_scales", partial(formulas.s4_correlation, step=1), _scale_pairs(scales, 1, gap)),
    ]
    if orientations > 1:
        families += [
            _Family("anisotropy", formulas.anisotropy, each, quadratic=True),
            _Family("S3_aligned", partial(formulas.s3, aligned=True), coupled, odd=True),
            _Family("S4_aligned", partial(formulas.s4, aligned=True), coupled),
            _Family("S4_angles", partial(formulas.s4_correlation, step=0), coupled),
        ]
    if amplitude:
        families.append(_Family("amplitude", formulas.amplitude, each, quadratic=True))
    return families


@functools.cache
def _cross_families(scales: int, alone: bool, amplitude: bool, gap: int) -> list[_Family]:
    """List the families of a cross. One that is measured `alone` is not divided by noisy own powers."""
    each, coupled = _scale_pairs(scales, 0, 0), _scale_pairs(scales, 0, gap)
    if not alone:
        name, third = "S3", formulas.cross_s3
    elif amplitude:  # noise biases this less than the skew, but it has a unit
        name, third = "bispectrum", formulas.bispectrum
    else:
        name, third = "skew", formulas.skew
    families = [
        _Family(name, third, coupled, odd=True),
        _Family(f"{name}P", partial(third, swapped=True), coupled, odd=True),
    ]
    if alone:
        families.insert(0, _Family("share", formulas.share, each, quadratic=True))
    else:
        families.insert(0, _Family("correlation", formulas.correlation, each, quadratic=True))
        families.append(_Family("S4", formulas.cross_s4, coupled))
    if amplitude:
        families.append(_Family("amplitude", formulas.cross_amplitude, each, quadratic=True))
    return families


def _rows(families: Sequence[_Family], pair: Pair | None = None) -> list[Feature]:
    rows = []
    for name, _, scales, quadratic, odd in families:
        label = name_in(name, pair)
        own = [Feature(f"{label}[{a},{b}]", name, pair, a, b, quadratic, odd=odd) for a, b in scales.tolist()]
        rows += [row._replace(divisor="all scales") for row in own] if name in _OVER_TYPICAL_POWER else own
    return rows


def _evaluated(c: Coefficients, families: Sequence[_Family]) -> Array:
    """Give ``[..., feature]``, with NaN where one is not finite, or one of its scales has too little sky."""
    if c.settings.cells:
        c = dataclasses.replace(
            c, S2=_along_cells(c.S2, 2), S3=_along_cells(c.S3, 3), S4=_along_cells(c.S4, 4)
        )
    with np.errstate(divide="ignore", invalid="ignore"):
        features = np.concatenate([family.formula(c, *family.scales.T) for family in families], axis=-1)
    finest, coarsest = np.concatenate([family.scales for family in families]).T
    enough = _has_enough_sky(c)
    return np.where(np.isfinite(features) & enough[..., finest] & enough[..., coarsest], features, np.nan)


def _along_cells(statistic: Array, own_axes: int) -> Array:
    """Copy the real part with cells adjacent in memory: NumPy's loops then run along them, twice as fast."""
    cell_axis = -1 - own_axes
    return np.moveaxis(np.moveaxis(statistic.real, cell_axis, -1).copy(), -1, cell_axis)


def _has_enough_sky(c: Coefficients) -> Array:
    """Give ``[..., scale]``. Beside a deep field, many pixels hold a scale's power with little weight."""
    least = _PIXELS_PER_FEATURE / c.settings.pixel_counts
    if cells := c.settings.cells:
        return np.asarray(c.sky_fraction >= np.minimum(least * healpix.count(cells), _SHARE_OF_A_CELL))
    return np.asarray((c.sky_fraction >= least) | (c.effective_pixels >= _PIXELS_PER_FEATURE))


def _pixel_rows(pair: Pair | None, *, contrast: bool) -> list[Feature]:
    """Describe the columns of `_of_pixels`."""
    return [
        Feature(name_in("variance", pair), "variance", pair, quadratic=True),
        Feature(name_in("skewness", pair), "skewness", pair, odd=True),
        Feature(name_in("contrast", pair), "contrast", pair, quadratic=True, spare=not contrast),
    ]


def _of_pixels(c: Coefficients, field: Field, *, contrast: bool) -> Array:
    """Give ``[..., 3]`` from the values of a whole scalar field, which hold what is finer than any wavelet.

    They are the logarithm of the variance over the finest power; the asinh of the skewness, whose tail is
    long; and if it is asked for the `contrast`, the logarithm of the deviation over the mean.
    """
    moments = moments_of(field)
    if contrast and (moments.mean <= 0).any():
        raise InputError("contrast=True needs fields with a positive mean")
    found = np.full((*c.sky_fraction.shape[:-1], 3), np.nan)
    with np.errstate(all="ignore"):
        found[..., 0] = 2 * np.log(moments.deviation) - np.log(c.S2[..., 0, :].real).mean(axis=-1)
        found[..., 1] = np.arcsinh(moments.third / moments.deviation**3)
        found[..., 2] = np.log(moments.deviation / moments.mean) if contrast else np.nan
    return _at_finest_scale(c, found)


def _at_finest_scale(c: Coefficients, features: Array) -> Array:
    """Give NaN for features of the pixels that are not finite, or if the finest scale has too little sky."""
    return np.where(np.isfinite(features) & _has_enough_sky(c)[..., :1], features, np.nan)


@functools.lru_cache(maxsize=8)
def feature_table(settings: Settings, *, contrast: bool = False, amplitude: bool = False) -> FeatureTable:
    """Describe the columns of `invariant_features`.

    Those of the pixels count as the finest scale's, since resampling changes them most.
    """
    rows = _rows(_own_families(settings.scales, settings.orientations, amplitude))
    if settings.geometry != "1d":
        rows += [Feature(name, "texture") for name in texture.NAMES]
    if not settings.cells:
        rows += _pixel_rows(None, contrast=contrast)
    return FeatureTable(rows, settings.wavelengths, settings.windows)


def invariant_features(c: Coefficients, field: Field, *, contrast: bool, amplitude: bool) -> Array:
    """Give ``[..., feature]`` for one `field`, from its pixels and its raw coefficients.

    A feature is NaN where one of its scales has too little sky, or no power.

    Raises
    ------
    InputError
        If the contrast is asked of a field whose mean is not positive.

    """
    settings = c.settings
    features = _evaluated(c, _own_families(settings.scales, settings.orientations, amplitude))
    parts = [features]
    if settings.geometry != "1d":
        numbers = settings.cell_numbers if settings.cells else None
        textures = texture.texture_features(field, numbers, settings.cells)
        parts.append(
            _at_finest_scale(c, np.broadcast_to(textures, (*features.shape[:-1], len(texture.NAMES))))
        )
    if not settings.cells:
        parts.append(_of_pixels(c, field, contrast=contrast))
    return np.concatenate(parts, axis=-1)


def _e_of_each_b(spins: Spins, pairs: Sequence[Pair]) -> dict[Pair, Pair]:
    """Match each B that is measured by itself with its E, if that is too."""
    modes = [channel_names({name: spin}) for name, spin in spins.items() if spin]
    return {(b, b): (e, e) for e, b in modes if (e, e) in pairs and (b, b) in pairs}


def _channel_families(
    settings: Settings,
    spins: Spins,
    pairs: Sequence[Pair],
    amplitude: bool,
    parts: Mapping[Pair, Coefficients],
) -> dict[Pair, list[_Family]]:
    """Choose the families of each channel and pair, with the widest gaps that keep the features few.

    A B looks its E up among the `parts`, when its formulas are evaluated.
    """
    with_e = _e_of_each_b(spins, pairs)
    each = _scale_pairs(settings.scales, 0, 0)
    autos = {a for a, b in pairs if a == b}

    def over_e(e: Pair, c: Coefficients, fine: Array, coarse: Array) -> Array:
        return np.asarray(formulas.amplitude(c, fine, coarse) - formulas.amplitude(parts[e], fine, coarse))

    def families_of(a: str, b: str, gap: int, cross_gap: int) -> list[_Family]:
        if a != b:
            return _cross_families(settings.scales, not {a, b} <= autos, amplitude, cross_gap)
        own = _own_families(settings.scales, settings.orientations, amplitude, gap)
        if (a, b) not in with_e:
            return own
        return [*own, _Family("B_over_E", partial(over_e, with_e[a, b]), each, quadratic=True)]

    for gap in reversed(range(WIDEST_GAP + 1)):
        chosen = {(a, b): families_of(a, b, gap, gap) for a, b in pairs}
        if (count := sum(len(family.scales) for own in chosen.values() for family in own)) <= FEW_FEATURES:
            break
    if count > MOST_FEATURES and 0 < len(autos) < len(pairs):
        remark("with so many channels, only each one's own S3 and S4 are features; `channels=` chooses pairs")
        return {(a, b): families_of(a, b, 0, -1) for a, b in pairs}
    return chosen


def _whole_scalars(settings: Settings, spins: Spins, pairs: Sequence[Pair], contrast: bool) -> list[str]:
    """Name the channels that have the features `_of_pixels`."""
    names = [a for a, b in pairs if a == b and spins.get(a) == 0 and not settings.cells]
    if contrast and not names:
        raise InputError("`contrast=True` needs a scalar channel that is measured by itself")
    return names


def channel_table(
    settings: Settings, spins: Spins, pairs: Sequence[Pair], *, contrast: bool, amplitude: bool
) -> FeatureTable:
    """Describe the columns of `channel_features`."""
    chosen = _channel_families(settings, spins, pairs, amplitude, {})
    rows = [row for pair, families in chosen.items() for row in _rows(families, pair)]
    for name in _whole_scalars(settings, spins, pairs, contrast):
        rows += _pixel_rows((name, name), contrast=contrast)
    return FeatureTable(rows, settings.wavelengths, settings.windows)


def channel_features(c: ChannelCoefficients, field: Field, *, contrast: bool, amplitude: bool) -> Array:
    """Give ``[..., feature]`` for the raw coefficients of a field's channels. NaN means not measured."""
    chosen = _channel_families(c.settings, field.spins, c.channel_pairs, amplitude, c.parts)
    parts = [_evaluated(c.parts[pair], families) for pair, families in chosen.items()]
    channels = {channel.name: channel for channel in field.channels}
    for name in _whole_scalars(c.settings, field.spins, c.channel_pairs, contrast):
        parts.append(_of_pixels(c.parts[name, name], Field(field.grid, (channels[name],)), contrast=contrast))
    return np.concatenate(parts, axis=-1)
