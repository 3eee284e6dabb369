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
from skyscat.results.result import NO_CHANNELS
from skyscat.scattering import axes, formulas, texture
from skyscat.scattering.channels import ChannelCoefficients
from skyscat.scattering.coefficients import Coefficients
from skyscat.scattering.settings import Settings
from skyscat.scattering.summary import moments_of
from skyscat.sphere import healpix

ONE_SCALAR = {"": 0}  # the spins of a field that has no channels

# These are choices, not derived. They define the features, so a stored model depends on them.
WIDEST_GAP = 3  # between the scales of one feature: wider couplings are weak and noisy
FEW_FEATURES = 600  # of several channels: the gap narrows to stay below it, since a fit costs its cube
MOST_FEATURES = 1000  # beyond which the crosses lose their couplings. A channel never loses its own
_PIXELS_PER_FEATURE = 16  # of weight behind each of its scales: a mean over them is good to about a quarter
_SHARE_OF_A_CELL = 0.25  # which is enough, where a cell has too few pixels at a scale to ask for those

_MOST_DECADES = 60  # from 1, of pixels that are used as they are: float64 holds no cube beyond 100


class _Family(NamedTuple):
    """The features of one formula, at the scales ``[feature, (finest, coarsest)]``."""

    name: str
    formula: Callable[[Coefficients, Array, Array], Array]
    scales: Array
    quadratic: bool = False
    odd: bool = False
    over_all_scales: bool = False


def _scale_pairs(count: int, least_gap: int, widest_gap: int) -> Array:
    """Give ``[feature, (finest, coarsest)]``: the pairs of scales that lie so far apart."""
    coarse, fine = axes.pairs(count).T
    gap = coarse - fine
    return np.column_stack([fine, coarse])[(least_gap <= gap) & (gap <= widest_gap)]


@functools.cache
def _own_families(scales: int, orientations: int, amplitude: bool, gap: int) -> list[_Family]:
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
    if alone:
        # Noise biases the bispectrum less than the skew, but it has a unit.
        name, third = ("bispectrum", formulas.bispectrum) if amplitude else ("skew", formulas.skew)
        families = [
            _Family("share", formulas.share, each, quadratic=True, over_all_scales=True),
            _Family(name, third, coupled, odd=True, over_all_scales=True),
            _Family(f"{name}P", partial(third, swapped=True), coupled, odd=True, over_all_scales=True),
        ]
    else:
        families = [
            _Family("correlation", formulas.correlation, each, quadratic=True),
            _Family("S3", formulas.cross_s3, coupled, odd=True),
            _Family("S3P", partial(formulas.cross_s3, swapped=True), coupled, odd=True),
            _Family("S4", formulas.cross_s4, coupled),
        ]
    if amplitude:
        families.append(_Family("amplitude", formulas.cross_amplitude, each, quadratic=True))
    return families


def _rows(family: _Family, pair: Pair | None) -> list[Feature]:
    label = name_in(family.name, pair)
    row = Feature(label, family.name, pair, quadratic=family.quadratic, odd=family.odd)
    row = row._replace(divisor="all scales") if family.over_all_scales else row
    return [row._replace(name=f"{label}[{a},{b}]", finest=a, coarsest=b) for a, b in family.scales.tolist()]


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
    field, unit = _in_range(c, field)
    moments = moments_of(field)
    if contrast and (moments.mean <= 0).any():
        raise InputError("`contrast=True` needs fields with a positive mean")
    found = np.full((*c.sky_fraction.shape[:-1], 3), np.nan)
    with np.errstate(all="ignore"):
        found[..., 0] = 2 * np.log(moments.deviation * unit) - np.log(c.S2[..., 0, :]).mean(axis=-1)
        found[..., 1] = np.arcsinh(moments.third / moments.deviation**3)
        found[..., 2] = np.log(moments.deviation / moments.mean) if contrast else np.nan
    return _at_finest_scale(c, found)


def _in_range(c: Coefficients, field: Field) -> tuple[Field, Array | float]:
    """Give one scalar field in a unit in which its values can be cubed, and that unit for each map."""
    sizes = np.fmax.reduce(c.S1.reshape(*c.batch_shape, -1), axis=-1)
    is_extreme = abs(np.log10(sizes)) > _MOST_DECADES
    if not is_extreme.any():
        return field, 1.0
    unit = np.where(is_extreme, sizes, 1)
    by_map = unit.reshape(unit.shape + (1,) * len(field.grid.shape))
    return field.hidden().mapped(lambda channel: [channel.components[0] / by_map]), unit


def _texture(c: Coefficients, field: Field) -> Array:
    field, _ = _in_range(c, field)
    cells = c.settings.cells
    found = texture.texture_features(field, c.settings.cell_numbers if cells else None, cells)
    return _at_finest_scale(c, found)


def _at_finest_scale(c: Coefficients, features: Array) -> Array:
    """Give NaN for features of the pixels that are not finite, or if the finest scale has too little sky."""
    return np.where(np.isfinite(features) & _has_enough_sky(c)[..., :1], features, np.nan)


def _e_of_each_b(spins: Spins, pairs: Sequence[Pair]) -> dict[Pair, Pair]:
    """Match each B that is measured by itself with its E, if that is too."""
    modes = [channel_names({name: spin}) for name, spin in spins.items() if spin]
    return {(b, b): (e, e) for e, b in modes if (e, e) in pairs and (b, b) in pairs}


def _families(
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


def _has_texture(settings: Settings, spins: Spins) -> bool:
    return spins == ONE_SCALAR and settings.geometry != "1d"


@functools.lru_cache(maxsize=8)
def feature_table(
    settings: Settings,
    fields: tuple[tuple[str, int], ...] = (("", 0),),
    pairs: tuple[Pair, ...] = (NO_CHANNELS,),
    *,
    contrast: bool = False,
    amplitude: bool = False,
) -> FeatureTable:
    """Describe the columns of `features_of`, for `fields` of these names and spins.

    Those of the pixels count as the finest scale's, since resampling changes them most.
    """
    spins, rows = dict(fields), []
    is_named = spins != ONE_SCALAR
    for pair, families in _families(settings, spins, pairs, amplitude, {}).items():
        rows += [row for family in families for row in _rows(family, pair if is_named else None)]
    if _has_texture(settings, spins):
        rows += [Feature(name, "texture") for name in texture.NAMES]
    for name in _whole_scalars(settings, spins, pairs, contrast):
        rows += _pixel_rows((name, name) if is_named else None, contrast=contrast)
    return FeatureTable(rows, settings.wavelengths, settings.windows)


def features_of(
    c: Coefficients | ChannelCoefficients, field: Field, *, contrast: bool, amplitude: bool
) -> Array:
    """Give ``[..., feature]`` from a field and its raw coefficients: NaN for too little sky, or no power."""
    settings, spins, parts = c.settings, field.spins, c.by_pair()
    chosen = _families(settings, spins, list(parts), amplitude, parts)
    found = [_evaluated(parts[pair], families) for pair, families in chosen.items()]
    if _has_texture(settings, spins):
        found.append(_texture(parts[NO_CHANNELS], field))
    channels = {channel.name: channel for channel in field.channels}
    for name in _whole_scalars(settings, spins, list(parts), contrast):
        found.append(_of_pixels(parts[name, name], Field(field.grid, (channels[name],)), contrast=contrast))
    return np.concatenate(found, axis=-1)
