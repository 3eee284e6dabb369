"""The angular power spectra of masked HEALPix maps: of one scalar, or of channels and their pairs."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np
from cachetools import LRUCache, cached

from skyscat.arrays import Array, Arrays, Json, like, namespace
from skyscat.baselines.descriptor import Baseline, Found, check_increasing
from skyscat.baselines.members import Maps, paired
from skyscat.baselines.statistics import Coordinates, Settings, Statistics, along, pair_settings, pairs_in
from skyscat.errors import InputError
from skyscat.maps.combining import nested_with_tensors
from skyscat.maps.fields import Field
from skyscat.maps.grid import Grid
from skyscat.maps.pairs import Pair, Wanted, channel_names
from skyscat.results.descriptor import Spins
from skyscat.results.features import Windows
from skyscat.results.labels import Terms
from skyscat.results.panels import MULTIPOLE, Panel
from skyscat.sphere import harmonics, healpix
from skyscat.sphere.spectra import Window, band_means, tapered
from skyscat.work import memory
from skyscat.work.digests import digest

_FLOOR = 0.01  # of the power before decoupling: it keeps the logarithm of a noisy band finite
_KEPT_PIXELS = 2**26  # of the masks whose coupling is kept for the next sky: 0.5 GB


class AngularSpectrum(Statistics):
    """The angular power spectrum of maps, in bands.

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
    PAIR_AXES: ClassVar = {"correlation": ("l",)}
    COEFFICIENTS = ("power",)
    QUADRATIC = ("power", "correlation")
    SCALE_AXIS = "l"

    @property
    def coordinates(self) -> Coordinates:
        """The middle, the first and the last multipole of each band."""
        edges = np.array(self.settings["edges"])
        low, high = edges[:-1], edges[1:] - 1
        return along("l", l=(low + high) / 2, l_first=low, l_last=high)

    @property
    def lengths(self) -> Array:
        """The wavelength of each band, in degrees."""
        return 360 / self.l

    def panels(self) -> list[Panel]:
        """Draw the power against the multipole, and for two channels their correlation too."""
        power = Panel("angular power spectrum", MULTIPOLE, self.l, self.power[..., None, :])
        if not self.settings.get("cross"):
            return [power]
        curves = self.correlation[..., None, :]
        return [power, Panel("correlation", MULTIPOLE, self.l, curves, logarithmic=False)]

    @property
    def _windows(self) -> Windows:
        return Windows(self.settings["edges"][-1] ** 2, self._response)

    def _response(self, ell: Array) -> Array:
        return np.asarray((self.l_first[::-1, None] <= ell) & (ell <= self.l_last[::-1, None]), float)

    def _is_over_variance(self, formula: str) -> bool:
        return formula == "power" and not self.settings.get("amplitude")

    def _amplitude(self) -> Terms:
        return {}  # the powers keep their units: a cross power is free of the noise that a deviation holds

    def _features(self) -> Terms:
        cross, amplitude = self.settings.get("cross"), self.settings.get("amplitude")
        if cross and amplitude:  # a cross power can be negative, and has no logarithm
            return {"power": (np.sign(self.power) * np.sqrt(abs(self.power)), ("l",))}
        if cross:
            return {"correlation": (self.correlation, ("l",))}
        power = np.maximum(self.power, _FLOOR * self.coupled_power)
        return {"power": (np.log2(power) if amplitude else self._log_over_variance(power), ("l",))}


class AngularPowerSpectrum(Baseline[AngularSpectrum]):
    """The angular power spectrum of HEALPix maps. Its features are log2 of C_l over the variance.

    A mask's edges are softened, and its coupling of the bands is undone by solving a linear
    system (the MASTER method). Neither a beam nor the pixel window is divided out. Maps and
    masks are given as to `ScatCov`. A dict of fields or a `Spin2` gives cross spectra too, whose features
    are correlation coefficients; E and B are told apart in the mean over skies. A torch tensor gives
    tensors, which can be differentiated.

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
    differentiable = True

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

    def _settings(self, grid: Grid, cells: int | None, spins: Spins) -> Settings:
        (pixels,), nside = grid.shape, healpix.nside_of(grid.shape[0])
        if nside == 1:
            raise InputError("a map of nside 1 is too small for a spectrum")
        if cells and cells >= nside:
            raise InputError(f"cells of nside {cells} must be larger than the pixels")
        if cells and healpix.count(cells) * pixels > _KEPT_PIXELS:
            advice = "use fewer cells or a lower nside"
            raise InputError(f"{self.result.kind} transforms the whole sky for each cell; {advice}")
        memory.require(120 * pixels, f"a map of nside {nside}", "use a lower nside")
        edges: Sequence[float]
        if self.edges is None:
            half_octaves = [factor * 2**i for i in range(1, nside.bit_length() - 1) for factor in (2, 3)]
            edges = [2, *half_octaves, 2 * nside + 1]
        else:
            edges = check_increasing("edges", self.edges, 1, 2 * nside + 1)
            if any(edge % 1 for edge in edges):
                raise InputError("edges must be whole multipoles")
        settings = {"shape": [pixels], "periodic": True, "edges": [int(edge) for edge in edges]}
        return settings | pair_settings(spins, self.channels)

    def _measurements(self, field: Field, settings: Settings, cells: int | None) -> Iterator[Found]:
        field, edges = nested_with_tensors(field.whole()), settings["edges"]
        for row, maps, weights, pairs in paired(field, pairs_in(settings), cells):
            window = _window(weights, field.grid.sphere_nside, edges)
            for pair, arrays in _spectra(maps, pairs, window, edges):
                yield Found(row, pair, arrays)


def _key(weights: Array | None, nside: int, edges: Sequence[int]) -> str:
    """Tell windows apart. Most weights are zero or one, and those are hashed as bits, which is quick."""
    if weights is None:
        return digest(nside, edges)
    seen, full = weights > 0, weights == 1
    return digest(nside, edges, np.packbits(seen), np.packbits(full), weights[seen & ~full])


@cached(LRUCache(_KEPT_PIXELS, lambda window: np.size(window.weights)), _key)
def _window(weights: Array | None, nside: int, edges: Sequence[int]) -> Window:
    """Give a mask's window. It is kept, since its coupling costs far more than a spectrum."""
    return Window(None if weights is None else tapered(weights), nside, edges)


def _spectra(
    maps: Maps, pairs: Sequence[Pair], window: Window, edges: Sequence[int]
) -> Iterator[tuple[Pair, Arrays]]:
    """Yield the arrays of each pair, in the maps' units."""
    alm = [window.coefficients(one.values) * one.deviation for one in maps.values()]
    xp = namespace(alm[0])
    spectra = harmonics.cross_spectra(xp.vstack(alm), window.lmax).swapaxes(0, 2)
    seen = band_means(spectra, edges)

    # Each channel has a row of the spectra. A mask mixes those of one field: its E and its B.
    owners = channel_names({name: 2 * (len(one.values) - 1) for name, one in maps.items()})
    channels, fields = list(owners), list(owners.values())
    for pair in pairs:
        a, b = map(channels.index, pair)
        rows, columns = (_span(fields, owners[name]) for name in pair)
        power = window.decoupled(spectra[rows, columns])
        # Each `where` keeps the NaN of an empty band out of the gradient.
        first, second = (xp.sqrt(xp.where(own > 0, own, 0)) for own in (seen[a, a], seen[b, b]))
        coupled = first * second
        measured = like(window.bands >= 0, coupled) & (coupled > 0)
        one, other = maps[fields[a]], maps[fields[b]]
        arrays: Json = {
            "S0": one.mean if a == b else 0.0,
            "deviation": (one.deviation * other.deviation) ** 0.5,
            "power": power[a - rows.start, b - columns.start],
            "coupled_power": coupled,
            "correlation": xp.where(measured, seen[a, b], np.nan) / xp.where(measured, coupled, np.nan),
            "sky_fraction": window.fraction,
        }
        yield pair, arrays


def _span(fields: list[str], name: str) -> slice:
    """Give the rows that one field has."""
    first = fields.index(name)
    return slice(first, first + fields.count(name))
