"""The wavelet scattering transform of images."""

import dataclasses
import functools
import math
from typing import ClassVar, Self, TypeVar

import numpy as np

from skyscat.arrays import Array, Arrays, Shape
from skyscat.baselines import morlet
from skyscat.baselines.descriptor import FlatBaseline
from skyscat.baselines.filtering import mean_moduli, spectra_of
from skyscat.baselines.fourier import fast_size
from skyscat.baselines.members import Group
from skyscat.baselines.statistics import Coordinates, Settings, Statistics, along, by_first_scale, scale_pairs
from skyscat.baselines.support import MARGIN_WEIGHT, Support
from skyscat.errors import InputError, check_choice, check_count
from skyscat.maps.fill import Fill, Missing
from skyscat.pipeline import FieldLike, MaskLike, as_field
from skyscat.results.labels import Coordinate, Terms
from skyscat.results.panels import Panel
from skyscat.work import memory
from skyscat.work.threads import thread_count

_MOST_ORIENTATIONS = 32  # the work grows as their square
EXTREMES: dict[str, tuple[str, ...]] = {"depth": (), "height": ()}
_WIDTH = math.sqrt(2) * morlet.SIGMA  # the long axis of the finest wavelet's power, for 8 orientations
_WINDOW_SHARE = 0.05  # of a local window that must be present, or its mean is that of a few edge pixels


class MorletStatistics(Statistics):
    """Statistics that are labelled by the scales and orientations of Morlet wavelets.

    Attributes
    ----------
    depth, height
        How many deviations the image's least value lies below its mean, and its greatest above.

    """

    SCALE_AXIS = "j"

    @property
    def coordinates(self) -> Coordinates:
        """Scales and orientations; wavelengths and the centres of local windows, in pixels."""
        scales, count = self.settings["scales"], self.settings["orientations"]
        wavelengths = 2 * np.pi / morlet.WAVENUMBER * 2.0 ** np.arange(scales)
        found = scale_pairs(scales) | along("j", wavelength=wavelengths)
        found |= {axis: Coordinate(axis, np.arange(count)) for axis in ("l", "l1", "l2")}
        found |= along("l", angle=np.degrees(morlet.angles(count)))
        if local := self.settings.get("local"):
            rows, columns = map(np.array, local)
            found |= along("y", y=rows) | along("x", x=columns)
        return found

    @property
    def lengths(self) -> Array:
        """The wavelength of each wavelet, in pixels."""
        return self.wavelength

    def _extremes(self) -> Terms:
        """Give what scaling an image from 0 to 1 would keep of its histogram."""
        return {name: (np.log2(self.arrays[name]), ()) for name in EXTREMES}

    def _level(self, by: str) -> Array:
        """Give the logarithm of what the first order is divided by."""
        check_choice("by", by, ("mean", "deviation"))
        if "normalized" in self.settings:
            raise InputError("these coefficients are normalised already")
        level = self.arrays["S0" if by == "mean" else "deviation"]
        if (level <= 0).any():
            raise InputError(
                'the mean is not positive, so it has no logarithm; use normalized(by="deviation")'
            )
        return np.asarray(np.log2(level))


class Scattering2D(MorletStatistics):
    """The scattering coefficients of images.

    Attributes
    ----------
    S1
        ``[j, l]``: the mean of ``|I * psi[j, l]|``.
    S2
        ``[pair, l1, l2]``: the mean of ``||I * psi[j1, l1]| * psi[j2, l2]|``; see `j1` and `j2`.
    coverage
        ``[j]``: the weight behind each scale, as a share of the image.

    """

    kind = "wst2d"
    AXES: ClassVar = {"S1": ("j", "l"), "S2": ("pair", "l1", "l2"), "coverage": ("j",)} | EXTREMES
    COEFFICIENTS = ("S0", "S1", "S2")

    def normalized(self, *, by: str = "mean", dirac: bool = False) -> Self:
        """Give log2 of S0, of S1 / S0 and of S2 / S1.

        Parameters
        ----------
        by
            "mean", or "deviation" to put that in place of S0, which has to be positive.
        dirac
            First divide S1 and S2 by the response to one bright pixel in a periodic image.

        """
        level, first, second = self._level(by), self.S1, self.S2
        if dirac:
            if self.settings["shape"] is None:
                raise InputError("the response to a point depends on the shape: normalise before stacking")
            point = np.zeros(self.settings["shape"])
            point[0, 0] = 1
            options = {key: self.settings[key] for key in ("scales", "orientations", "oversampling")}
            response = WST2D(**options, periodic=True)(point)
            first, second = first / response.S1, second / response.S2
        with np.errstate(divide="ignore", invalid="ignore"):
            first, second = _logarithms(first, second, self.j1)
        arrays = self.arrays | {"S0": level, "S1": first - level[..., None, None], "S2": second}
        settings = self.settings | {"normalized": by + ", dirac" * dirac}
        return dataclasses.replace(self, arrays=arrays, settings=settings)

    def _isotropic(self) -> Terms:
        means = {"S1": (self.S1.mean(axis=-1), ("j",)), "S2": (self.S2.mean(axis=(-2, -1)), ("pair",))}
        return self._coefficients() | means

    def _features(self) -> Terms:
        level = self._level("deviation")[..., None, None]
        first, second = _logarithms(self.S1, self.S2, self.j1)
        return {"S1": (first - level, self.AXES["S1"]), "S2": (second, self.AXES["S2"])} | self._extremes()

    def panels(self) -> list[Panel]:
        """Draw S1 for each orientation, and S2 / S1 averaged over orientations."""
        raw, x = "normalized" not in self.settings, ("wavelength (pixels)", self.wavelength)
        second = (self.S2 / self.S1[..., self.j1, :, None] if raw else self.S2).mean(axis=(-2, -1))
        titles = ("S1", "S2 / S1") if raw else ("log2 (S1 / S0)", "log2 (S2 / S1)")
        return [
            Panel(titles[0], *x, self.S1.swapaxes(-1, -2), [f"{a:.3g}°" for a in self.angle], raw),
            Panel(titles[1], *x, *by_first_scale(second, len(self.j)), raw),
        ]


def _logarithms(first: Array, second: Array, j1: Array) -> tuple[Array, Array]:
    return np.log2(first), np.log2(second / first[..., j1, :, None])


Measured = TypeVar("Measured", bound=MorletStatistics)


class MorletDescriptor(FlatBaseline[Measured]):
    """The parameters and the cascade that `WST2D` and `RWST` share."""

    _least_orientations = 1

    def __init__(
        self,
        scales: int | None = None,
        orientations: int = 8,
        *,
        periodic: bool = False,
        oversampling: int = 1,
        amplitude: bool = False,
    ) -> None:
        self.scales = scales
        self.orientations = orientations
        self.periodic = periodic
        self.amplitude = amplitude
        self.oversampling = oversampling

    def __call__(
        self,
        field: FieldLike,
        *,
        mask: MaskLike = None,
        missing: Missing = None,
        keep_zeros: bool = False,
        local: bool = False,
    ) -> Measured:
        """Describe an image or a batch, as `Descriptor` does.

        With `local`, give maps of the coefficients: their means under Gaussian windows as wide as
        the coarsest wavelet, every ``2**(scales - oversampling)`` pixels.
        """
        checked = as_field(field, self.geometry, mask=mask, fill=Fill.of(missing, keep_zeros))
        settings = self.settings(checked.grid, None, checked.spins)
        if local:
            step = 2 ** max(settings["scales"] - settings["oversampling"], 0)
            settings["local"] = [list(range(0, n, step)) for n in checked.grid.shape]
            count = math.prod((*checked.batch_shape, *map(len, settings["local"])))
            size = 12 * count * (settings["scales"] * settings["orientations"]) ** 2
            memory.require(size, "a set of local maps", "use more scales, or fewer images at once")
        return self._measured(checked, settings)

    def _resolve(self, shape: Shape) -> Settings:
        octaves = min(shape).bit_length() - 1
        scales = max(octaves - (1 if self.periodic else 2), 1) if self.scales is None else self.scales
        return {
            "scales": check_count(f"scales, for an image of shape {shape},", scales, 1, octaves),
            "orientations": check_count(
                "orientations", self.orientations, self._least_orientations, _MOST_ORIENTATIONS
            ),
            "oversampling": check_count("oversampling", self.oversampling, 0),
        }

    def _measure(self, group: Group, settings: Settings) -> Arrays:
        cascade = _Cascade(group.support, settings)
        first, second = cascade.scatter(group.values)
        arrays = {"coverage": np.array([averaging.coverage for averaging in cascade.averagings])}
        deviation = group.deviation.reshape(-1, *[1] * (first.ndim - 3))
        if cascade.centres:
            level = cascade.local_level(group.values) * deviation + group.mean[:, None, None]
            arrays |= {"S0": level, "deviation": deviation}
        counted = (
            group.values * (group.support.dense_weights() > MARGIN_WEIGHT)
            if group.support.is_window
            else group.values
        )
        for name, sign in zip(EXTREMES, (-1, 1), strict=True):
            arrays[name] = (sign * counted).max(axis=(1, 2)).reshape(deviation.shape)
        return arrays | {
            "S1": first * deviation[..., None, None],
            "S2": second * deviation[..., None, None, None],
        }


class WST2D(MorletDescriptor[Scattering2D]):
    """The wavelet scattering transform of images, to second order, with Morlet wavelets.

    Its features are log2 of S1 over the image's deviation, of S2 over S1, and of `depth` and `height`.

    Parameters
    ----------
    scales
        The number of scales J, with ``2**J`` at most the shorter side. Default: one fewer than the
        most for a periodic image, and otherwise two fewer.
    orientations
        The number of wavelets at each scale.
    periodic
        Whether the image wraps round.
    oversampling
        Scale j is sampled every ``2**(j - oversampling)`` pixels.
    amplitude
        Add log2 of the deviation to the features. It depends on the field's unit.

    Examples
    --------
    >>> image = np.random.default_rng(0).normal(size=(32, 32))
    >>> skyscat.WST2D(scales=3, orientations=4)(image).S1.shape
    (3, 4)

    """

    result = Scattering2D


def _subsampled(size: int, octaves: int) -> int:
    step = 2 ** max(octaves, 0)
    return size // step if size % step == 0 else min(fast_size(-(-size // step)), size)


class _Cascade:
    """The wavelets, grids and weights for images of one support."""

    def __init__(self, support: Support, settings: Settings) -> None:
        scales, self.orientations = settings["scales"], settings["orientations"]
        self.support, self.centres = support, settings.get("local")
        self.widths = [_WIDTH * 2**j for j in range(scales)]
        self.box = box = support.box(self.widths[-1])
        size = math.prod(box) * (32 * self.orientations + 8 * thread_count() + 80)
        memory.require(size, f"an image of shape {support.shape}", "cut it into parts")
        self.banks = morlet.wavelets(box, scales, self.orientations)
        self.grids = [tuple(_subsampled(n, j - settings["oversampling"]) for n in box) for j in range(scales)]
        self.averagings = [
            support.averaging(box, *pair) for pair in zip(self.grids, self.widths, strict=True)
        ]

    def scatter(self, images: Array) -> tuple[Array, Array]:
        """Give S1 and S2, each with a first axis of images and then those of any local maps."""
        scales, count = len(self.banks), self.orientations
        places = tuple(map(len, self.centres or ()))
        first = np.empty((len(images), scales, count, *places))
        second = np.empty((len(images), scales * (scales - 1) // 2, count, count, *places))
        spectra = spectra_of(self.support.completed(images, self.box), self.box, self.box)
        pair = 0
        for j1 in range(scales):
            means, moduli = self._moduli(spectra, j1, keep=True)
            first[:, j1] = self._local(moduli, j1).reshape(-1, count, *places) if places else means
            if j1 + 1 == scales:
                break
            self.support.mend(moduli[..., : self.grids[j1][1]], means, self.box, self.widths[j1])
            envelopes = spectra_of(moduli, self.grids[j1], max(bank.extent for bank in self.banks[j1 + 1 :]))
            for j2 in range(j1 + 1, scales):
                second[:, pair] = self._second_order(envelopes, j2).reshape(-1, count, count, *places)
                pair += 1
        if not places:
            return first, second
        return np.moveaxis(first, (-2, -1), (1, 2)), np.moveaxis(second, (-2, -1), (1, 2))

    def local_level(self, images: Array) -> Array:
        """Give the mean of each image under each local window."""
        return self._windowed(self.support.completed(images, self.box), self._own_weights)

    def _moduli(self, spectra: Array, j: int, *, keep: bool) -> tuple[Array, Array]:
        return mean_moduli(spectra, self.banks[j], self.grids[j], self.averagings[j].weights, keep=keep)

    def _second_order(self, envelopes: Array, j: int) -> Array:
        if not self.centres:
            return self._moduli(envelopes, j, keep=False)[0]
        return np.stack([self._local(self._moduli(one[None], j, keep=True)[1], j) for one in envelopes])

    def _local(self, moduli: Array, j: int) -> Array:
        weights, (height, width) = self.averagings[j].weights, self.grids[j]
        return self._windowed(
            moduli[..., :width], np.ones((height, width)) if weights is None else weights[:, :width]
        )

    def _windowed(self, maps: Array, weights: Array) -> Array:
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(
                self._seen, self._window_sums(maps * weights) / self._window_sums(weights), np.nan
            )

    def _window_sums(self, maps: Array) -> Array:
        assert self.centres is not None
        sigma = morlet.SIGMA * 2 ** (len(self.banks) - 1)
        rows, columns = (
            _windows(tuple(centres), size, count, sigma)
            for centres, size, count in zip(self.centres, self.box, maps.shape[-2:], strict=True)
        )
        return np.asarray(rows @ maps @ columns.T)

    def _in_box(self, values: Array) -> Array:
        return np.pad(values, [(0, size - n) for size, n in zip(self.box, values.shape, strict=True)])

    @functools.cached_property
    def _own_weights(self) -> Array:
        return self._in_box(self.support.dense_weights())

    @functools.cached_property
    def _seen(self) -> Array:
        inside = self._window_sums(self._in_box(np.ones(self.support.shape)))
        return self._window_sums(self._own_weights > 0) > _WINDOW_SHARE * inside


@functools.lru_cache(maxsize=32)
def _windows(centres: tuple[int, ...], size: int, count: int, sigma: float) -> Array:
    """Give ``[centre, sample]``: Gaussians wrapped round a box of `size` that has `count` samples."""
    distance = np.subtract.outer(centres, np.arange(count) * size / count)
    # Sigma is at most 0.4 of the box, so further turns add under 1e-12.
    windows = np.sum(
        [np.exp(-0.5 * ((distance + turn * size) / sigma) ** 2) for turn in range(-3, 4)], axis=0
    )
    return np.where(windows > 1e-30, windows, 0)  # subnormal numbers are slow
