"""The angular power spectra of masked HEALPix maps: of one scalar, or of channels and their pairs."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import ClassVar, Self

import numpy as np

from skyscat import healpix, memory
from skyscat.arrays import Array
from skyscat.baselines.coupling import band_means, cross_spectrum, window_of
from skyscat.baselines.descriptor import Baseline, Group, cell_support, check_increasing, standardised_of
from skyscat.baselines.statistics import Coordinates, Panel, Settings, Statistics, Terms
from skyscat.baselines.support import Shape
from skyscat.covariance.batches import passes
from skyscat.descriptor import Features, FeatureTable, Spins, eroded_fractions
from skyscat.errors import InputError, check_choice
from skyscat.fields import Field, Grid
from skyscat.pairs import Pair, Wanted, as_pair, channel_names, labelled, wanted_pairs
from skyscat.results import Arrays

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
        return super().blank(settings, (*leading, len(settings["pairs"])) if "pairs" in settings else leading)

    def table(self) -> FeatureTable:
        """Say what each of `features` is. All are powers of one band."""
        table = super().table()
        powers = np.ones(len(table.names), bool)
        return dataclasses.replace(table, single=powers, quadratic=powers)

    def panels(self) -> list[Panel]:
        """Draw the powers, and the correlations of pairs, against the multipole."""
        if not self.channel_pairs:
            return [Panel("angular power spectrum", "multipole", self.l, self.power[..., None, :])]
        auto, names = np.array([a == b for a, b in self.channel_pairs]), self.labels[_PAIRS][1]
        correlations = np.stack([self._correlation(pair) for pair in self.channel_pairs], -2)[..., ~auto, :]
        return [
            Panel(
                "angular power spectrum", "multipole", self.l, self.power[..., auto, :], names[auto].tolist()
            ),
            Panel("correlation", "multipole", self.l, correlations, names[~auto].tolist(), logarithmic=False),
        ]

    def _correlation(self, pair: Pair) -> Array:
        """Give a pair's power over its channels' own, or over their coupled powers if it has only those."""
        cross = self[pair]
        decoupled = all((name, name) in self.channel_pairs for name in pair)
        first, second = (self[name].power if decoupled else cross.coupled_power for name in pair)
        # A footprint mixes about 1 / sqrt(fraction) multipoles. Narrower bands give ratios far beyond 1.
        fraction = cross.sky_fraction[..., None]
        resolved = fraction * np.diff(self.settings["edges"]) ** 2 >= 1 - fraction
        known = resolved & (first > 0) & (second > 0)
        return np.asarray(cross.power / np.sqrt(np.where(known, first * second, np.nan)))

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
        return (_PAIRS, *super()._own_axes(name)) if self.channel_pairs else super()._own_axes(name)

    def _coefficients(self) -> Terms:
        pairs = self.channel_pairs
        return {
            labelled("power", pair): (self[pair].power, ("l",)) for pair in pairs
        } or super()._coefficients()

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
                terms[labelled("correlation", pair)] = part.power / part.coupled_power, ("l",)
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
        field, rows = field.whole().nested(), healpix.count(cells) if cells else 1
        footprints = np.broadcast_to(field.footprint, (*field.batch_shape, *field.grid.shape))
        fractions = [eroded_fractions(footprints[i], rows, scales) for i in np.ndindex(field.batch_shape)]
        settings, pixels = self.settings(field.grid.shape) | paired, field.grid.shape[0]
        regions = (np.arange(pixels) * rows // pixels == row for row in range(rows)) if cells else [None]
        features = np.stack([_spectra(field.masked(region), settings).features() for region in regions], -2)
        features = features if cells else features[..., 0, :]
        return Features(features, np.reshape(fractions, (*features.shape[:-1], scales)))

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
            return {
                "edges": [
                    2,
                    *(f << i for i in range(1, nside.bit_length() - 1) for f in (2, 3)),
                    2 * nside + 1,
                ]
            }
        edges = check_increasing("edges", self.edges, 1, 2 * nside + 1)
        if not all(edge.is_integer() for edge in edges):
            raise InputError("edges must be whole multipoles")
        return {"edges": [int(edge) for edge in edges]}

    def _measure(self, group: Group, settings: Settings) -> Arrays:
        window = window_of(group.support, settings["edges"])
        power, coupled = np.empty((2, len(group.values), len(window.bands)))
        for i, values in enumerate(group.values):
            (alm,) = window.coefficients(values[None])
            spectrum = cross_spectrum(alm, window.lmax) * group.deviation[i] ** 2
            coupled[i] = band_means(spectrum, settings["edges"])
            power[i] = window.decoupled(spectrum[None, None])[0, 0]
        return {
            "power": power,
            "coupled_power": coupled,
            "sky_fraction": np.full(len(power), window.fraction),
        }


def _spectra(field: Field, settings: Settings) -> AngularSpectrum:
    """Measure the pairs of channels of a whole, NESTED sphere, each where both were observed."""
    if any(tensor is not None for channel in field.channels for tensor in channel.tensors):
        raise InputError("tensors are not supported; pass a NumPy array, such as x.numpy()")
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


def _of_member(
    fields: dict[str, Array], weights: Array | None, pairs: Sequence[Pair], edges: list[int]
) -> Iterator[tuple[Pair, dict[str, Array | float]]]:
    """Yield the arrays of each pair that has any structure, for `fields` ``[component, pixel]``."""
    if weights is not None and not weights.any():
        return
    window = window_of(cell_support(next(iter(fields.values())).shape[1:], weights, True), edges)
    alms, moments = {}, {}
    for name, values in fields.items():
        if len(values) == 1:
            if (found := standardised_of(values[0], weights)) is None:
                continue
            values, mean, deviation = found[0][None], found[1], found[2]
        else:  # Q and U have no zero level
            values, mean = np.where(True if weights is None else weights > 0, values, 0).astype(float), 0.0
            if not (deviation := math.sqrt(np.average((values**2).mean(axis=0), weights=weights))):
                continue
            values /= deviation
        alms[name], moments[name] = window.coefficients(values) * deviation, (mean, deviation)

    owners = channel_names({name: 2 * (len(values) - 1) for name, values in fields.items()})
    for pair in pairs:
        first, second = (owners[name] for name in pair)
        if first in alms and second in alms:
            a, b = (int(len(alms[owners[name]]) > 1 and name.endswith("B")) for name in pair)
            seen = np.array([[cross_spectrum(x, window.lmax, y) for y in alms[second]] for x in alms[first]])
            own = [
                band_means(cross_spectrum(alm, window.lmax), edges)
                for alm in (alms[first][a], alms[second][b])
            ]
            yield (
                pair,
                {
                    "S0": moments[first][0] if pair[0] == pair[1] else 0.0,
                    "deviation": math.sqrt(moments[first][1] * moments[second][1]),
                    "power": window.decoupled(seen)[a, b],
                    "coupled_power": np.sqrt(own[0] * own[1]),
                    "sky_fraction": window.fraction,
                },
            )
