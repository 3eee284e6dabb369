"""The angular power spectra of masked HEALPix maps: of one scalar, or of channels and their pairs."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple, Self

import numpy as np

from skyscat.arrays import Array, Arrays, Shape, refuse_tensor
from skyscat.baselines.coupling import Window, band_means, window_of
from skyscat.baselines.descriptor import (
    Baseline,
    Group,
    cell_support,
    check_increasing,
    sky_fractions,
    standardised_of,
)
from skyscat.baselines.statistics import Coordinates, Settings, Statistics
from skyscat.errors import InputError, check_choice
from skyscat.maps.fields import Field, Grid
from skyscat.maps.pairs import Pair, Wanted, as_pair, channel_names, labelled, wanted_pairs
from skyscat.results.descriptor import Features, FeatureTable, Spins
from skyscat.results.panels import MULTIPOLE, Panel
from skyscat.results.result import Terms
from skyscat.scattering.batches import passes
from skyscat.sphere import harmonics, healpix
from skyscat.work import memory

_LEAST_NSIDE = 2
_FLOOR = 0.01  # of the power before decoupling: it keeps the logarithm of a noisy band finite
_PAIRS = "channel_pair"  # the axis


class AngularSpectrum(Statistics):
    """The angular power spectrum of maps, in bands.

    For a dict of fields or a `Spin2`, every array also has an axis of `channel_pairs` before its own.
    ``spectra["T"]`` and ``spectra["T", "E"]`` select along it.

    Attributes
    ----------
    power
        ``[l]``: the mean of C_l over a band's modes, with the mask's coupling undone. It is unbiased,
        so it can be negative. NaN where too little sky is left.
    coupled_power
        ``[l]``: that of the masked map, over the mean squared weight. For two channels, the geometric
        mean of theirs.
    correlation
        ``[l]``, for channels: the cross spectrum of the masked maps over `coupled_power`, from -1 to 1.
    sky_fraction
        The effective share of the sky.

    """

    kind = "angular-power-spectrum"
    AXES: ClassVar = {"power": ("l",), "coupled_power": ("l",), "sky_fraction": ()}
    COEFFICIENTS = ("power",)
    POWERS = ("power",)

    @property
    def channel_pairs(self) -> tuple[Pair, ...]:
        """The pairs that were measured, if the field had channels. A channel by itself is its name twice."""
        return tuple((a, b) for a, b in self.settings.get("pairs", ()))

    @property
    def channels(self) -> tuple[str, ...]:
        """The names of the channels."""
        return tuple(dict.fromkeys(name for pair in self.channel_pairs for name in pair))

    @property
    def labels(self) -> Coordinates:
        """The middle, the first and the last multipole of each band, and the names of the pairs."""
        edges = np.array(self.settings["edges"])
        low, high = edges[:-1], edges[1:] - 1
        found = {"l": ("l", (low + high) / 2), "l_first": ("l", low), "l_last": ("l", high)}
        names = [" x ".join(dict.fromkeys(pair)) for pair in self.channel_pairs]
        return found | {_PAIRS: (_PAIRS, np.array(names))} if names else found

    @property
    def lengths(self) -> tuple[str, Array]:
        """The wavelength of each band, in degrees."""
        return "l", 360 / self.l

    @classmethod
    def blank(cls, settings: Settings, leading: tuple[int, ...] = ()) -> Self:
        """Give the result of fields that could not be measured: NaN, with no weight behind it."""
        if "pairs" not in settings:
            return super().blank(settings, leading)
        arrays = super().blank(settings, (*leading, len(settings["pairs"]))).arrays
        return cls(arrays | {"correlation": arrays["power"].copy()}, settings)

    def table(self) -> FeatureTable:
        """Say what each of `features` is. All are powers of one band."""
        table = super().table()
        powers = np.ones(len(table.names), bool)
        return dataclasses.replace(table, single=powers, quadratic=powers)

    def panels(self) -> list[Panel]:
        """Draw the powers, and the correlations of pairs, against the multipole."""
        if not self.channel_pairs:
            return [Panel("angular power spectrum", MULTIPOLE, self.l, self.power[..., None, :])]
        names = self.labels[_PAIRS][1]
        auto = np.array([a == b for a, b in self.channel_pairs])
        powers, correlations = self.power[..., auto, :], self.correlation[..., ~auto, :]
        return [
            Panel("angular power spectrum", MULTIPOLE, self.l, powers, names[auto].tolist()),
            Panel("correlation", MULTIPOLE, self.l, correlations, names[~auto].tolist(), logarithmic=False),
        ]

    def __getitem__(self, index: object) -> Self:
        """Give the spectrum of a channel or of a pair, or select along the batch."""
        if not any(isinstance(item, str) for item in (index if isinstance(index, tuple) else [index])):
            return super().__getitem__(index)
        pair, measured = as_pair(index, self.channels), list(map(set, self.channel_pairs))
        if set(pair) not in measured:
            raise InputError(f"{index!r} was not measured; ask for it with `channels=`")
        place, axis = measured.index(set(pair)), len(self.batch_shape)
        settings = {key: value for key, value in self.settings.items() if key not in ("pairs", "units")}
        arrays = {name: array.take(place, axis) for name, array in self.arrays.items()}
        return self._with(arrays, settings=settings)

    def _own_axes(self, name: str) -> tuple[str, ...]:
        axes = super()._own_axes("power" if name == "correlation" else name)
        return (_PAIRS, *axes) if self.channel_pairs else axes

    def _coefficients(self) -> Terms:
        if not self.channel_pairs:
            return super()._coefficients()
        return {labelled("power", pair): (self[pair].power, ("l",)) for pair in self.channel_pairs}

    def _features(self) -> Terms:
        if not self.channel_pairs:
            return {"power": (self._logarithm(), ("l",))}
        terms: Terms = {}
        for pair in self.channel_pairs:
            part = self[pair]
            if pair[0] == pair[1]:
                terms[labelled("power", pair)] = part._logarithm(), ("l",)
            elif self.settings.get("amplitude"):  # a cross power can be negative, and has no logarithm
                terms[labelled("power", pair)] = np.sign(part.power) * np.sqrt(abs(part.power)), ("l",)
            else:
                terms[labelled("correlation", pair)] = part.correlation, ("l",)
        return terms

    def _logarithm(self) -> Array:
        """Give log2 of one channel's power: over its variance, unless the amplitude is kept."""
        power = np.maximum(self.power, _FLOOR * self.coupled_power)
        variance = 1 if self.settings.get("amplitude") else self.arrays["deviation"][..., None] ** 2
        return np.asarray(np.log2(power / variance))


class AngularPowerSpectrum(Baseline[AngularSpectrum]):
    """The angular power spectrum of HEALPix maps. Its features are log2 of C_l over the variance.

    A mask's edges are softened, and its coupling of the bands is undone by solving a linear
    system (the MASTER method). Neither a beam nor the pixel window is divided out. Maps and
    masks are given as to `ScatCov`. A dict of fields or a `Spin2` gives cross spectra too, whose features
    are correlation coefficients; E and B are told apart in the mean over skies.

    Parameters
    ----------
    edges
        Band b holds ``edges[b] <= l < edges[b + 1]``, up to ``l = 2 nside``. Default: about two
        bands to an octave, from l = 2.
    nest
        The ordering of maps and masks that are given as bare arrays.
    amplitude
        Keep the powers' units in the features, which for a cross are then the signed root of C_l.
    channels
        Which channels and pairs to measure, as for `ScatCov`.

    Examples
    --------
    >>> noise = np.random.default_rng(0).normal(size=12288)
    >>> spectrum = skyscat.AngularPowerSpectrum([2, 64], nest=True)(noise)
    >>> (spectrum.power * 12288 / (4 * np.pi)).round(1)
    array([1.])

    """

    geometry = "healpix"
    result = AngularSpectrum
    periodic = True

    def __init__(
        self,
        edges: Sequence[int] | None = None,
        *,
        nest: bool | None = None,
        amplitude: bool = False,
        channels: Wanted = "all",
    ) -> None:
        self.edges = edges
        self.nest = nest
        self.amplitude = amplitude
        self.channels = channels

    def settings(self, shape: Shape) -> Settings:
        """Check the parameters, and resolve their defaults for fields of that shape."""
        check_choice("amplitude", self.amplitude, (True, False))
        return super().settings(shape) | ({"amplitude": True} if self.amplitude else {})

    def measure(self, field: Field) -> AngularSpectrum:
        """Measure a field that has been checked."""
        if not (paired := self._paired(field.spins)):
            return super().measure(field)
        units = {"units": [channel.unit for channel in field.channels]}
        result = _spectra(field.whole().nested(), self.settings(field.grid.shape) | paired | units)
        if np.isnan(result.deviation).all():
            raise InputError("nothing can be measured: every channel is masked, missing or constant")
        return result

    def table(self, grid: Grid, cells: int | None = None, spins: Spins | None = None) -> FeatureTable:
        """Check the parameters, and say what features the fields on a grid have, or each of their cells."""
        of_one, paired = super().table(grid, cells), self._paired(spins or {"": 0})
        return AngularSpectrum.blank(self.settings(grid.shape) | paired).table() if paired else of_one

    def describe(self, field: Field, cells: int | None = None) -> Features:
        """Give the features of `table`. With `cells`, the last leading axis is that of the cells."""
        if not (paired := self._paired(field.spins)):
            return super().describe(field, cells)
        scales = len(self.table(field.grid, cells, field.spins).wavelengths)
        field = field.whole().nested()
        settings = self.settings(field.grid.shape) | paired
        if cells:
            rows = healpix.count(cells)
            owners = np.arange(rows).repeat(field.grid.shape[0] // rows)
            each = [_spectra(field.masked(owners == cell), settings).features() for cell in range(rows)]
            features = np.stack(each, axis=-2)
        else:
            features = _spectra(field, settings).features()
        return Features(features, sky_fractions(field, cells, scales))

    def _paired(self, spins: Spins) -> Settings:
        """Give the setting that lists the pairs of channels, or none for one scalar."""
        pairs = wanted_pairs(spins, self.channels)
        return {} if spins == {"": 0} else {"pairs": [list(pair) for pair in pairs]}

    def _resolve(self, shape: Shape) -> Settings:
        nside = healpix.nside_of(shape[0])
        if nside < _LEAST_NSIDE:
            raise InputError(f"a map of nside {nside} is too small for a spectrum")
        memory.require(120 * shape[0], f"a map of nside {nside}", "use a lower nside")
        if self.edges is None:
            half_octaves = [factor * 2**i for i in range(1, nside.bit_length() - 1) for factor in (2, 3)]
            return {"edges": [2, *half_octaves, 2 * nside + 1]}
        edges = check_increasing("edges", self.edges, 1, 2 * nside + 1)
        if not all(edge.is_integer() for edge in edges):
            raise InputError("edges must be whole multipoles")
        return {"edges": [int(edge) for edge in edges]}

    def _measure(self, group: Group, settings: Settings) -> Arrays:
        window = window_of(group.support, settings["edges"])
        power, coupled = np.empty((2, len(group.values), len(window.bands)))
        for i, values in enumerate(group.values):
            alm = window.coefficients(values[None])
            spectrum = harmonics.cross_spectra(alm, window.lmax)[:, 0, 0] * group.deviation[i] ** 2
            coupled[i] = band_means(spectrum, settings["edges"])
            power[i] = window.decoupled(spectrum[None, None])[0, 0]
        return {
            "power": power,
            "coupled_power": coupled,
            "sky_fraction": np.full(len(power), window.fraction),
        }


def _spectra(field: Field, settings: Settings) -> AngularSpectrum:
    """Measure the pairs of channels of a whole, NESTED sphere, each where both were observed."""
    for channel in field.channels:
        for tensor in channel.tensors:
            refuse_tensor(tensor)
    result = AngularSpectrum.blank(settings, field.batch_shape)
    shape, pairs = (*field.batch_shape, *field.grid.shape), result.channel_pairs
    for needed, group in passes(field, pairs, apart=False):
        footprints = np.broadcast_to(needed.footprint, shape)
        for index in np.ndindex(field.batch_shape):
            weights = None if footprints[index].min() == 1 else footprints[index].astype(float)
            member = {
                channel.name: np.array([np.broadcast_to(part, shape)[index] for part in channel.components])
                for channel in needed.channels
            }
            for pair, arrays in _of_member(member, weights, group, settings["edges"]):
                for name, array in arrays.items():
                    result.arrays[name][(*index, pairs.index(pair))] = array
    return result


class _Transform(NamedTuple):
    """The harmonic coefficients of a scalar, ``[1, n]``, or of E and B; and the map's moments."""

    alm: Array
    mean: float
    deviation: float


def _transform(values: Array, weights: Array | None, window: Window) -> _Transform | None:
    """Transform a field ``[component, pixel]`` under a window. None if it has no structure."""
    if len(values) == 1:
        if (found := standardised_of(values[0], weights)) is None:
            return None
        standardised, mean, deviation = found
        return _Transform(window.coefficients(standardised[None]) * deviation, mean, deviation)
    seen = np.where(True if weights is None else weights > 0, values, 0).astype(float)
    deviation = math.sqrt(np.average((seen**2).mean(axis=0), weights=weights))  # Q and U have no zero level
    if not deviation:
        return None
    return _Transform(window.coefficients(seen / deviation) * deviation, 0.0, deviation)


def _of_member(
    fields: dict[str, Array], weights: Array | None, pairs: Sequence[Pair], edges: list[int]
) -> Iterator[tuple[Pair, dict[str, Array | float]]]:
    """Yield the arrays of each pair that has any structure, for `fields` ``[component, pixel]``."""
    if weights is not None and not weights.any():
        return
    shape = next(iter(fields.values())).shape[1:]
    window = window_of(cell_support(shape, weights, True), edges)
    transforms = {name: _transform(values, weights, window) for name, values in fields.items()}
    owners = channel_names({name: 2 * (len(values) - 1) for name, values in fields.items()})
    for pair in pairs:
        first, second = (transforms[owners[name]] for name in pair)
        if first is None or second is None:
            continue
        # A channel is the first row of its field's coefficients, unless it is a B.
        a, b = (int(len(fields[owners[name]]) > 1 and name.endswith("B")) for name in pair)
        spectra = harmonics.cross_spectra(np.vstack([first.alm, second.alm]), window.lmax).T
        rows = len(first.alm)
        seen = spectra[:rows, rows:]
        coupled = np.sqrt(band_means(spectra[a, a], edges) * band_means(spectra[rows + b, rows + b], edges))
        measured = (window.bands >= 0) & (coupled > 0)
        arrays: dict[str, Array | float] = {
            "S0": first.mean if pair[0] == pair[1] else 0.0,
            "deviation": math.sqrt(first.deviation * second.deviation),
            "power": window.decoupled(seen)[a, b],
            "coupled_power": coupled,
            "correlation": band_means(seen[a, b], edges) / np.where(measured, coupled, np.nan),
            "sky_fraction": window.fraction,
        }
        yield pair, arrays
