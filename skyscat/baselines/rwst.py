"""The reduced wavelet scattering transform, in closed form."""

import dataclasses
from typing import ClassVar, Self

import numpy as np

from skyscat.arrays import Array, Arrays
from skyscat.baselines import morlet
from skyscat.baselines.members import Group
from skyscat.baselines.statistics import Settings, by_first_scale
from skyscat.baselines.wst2d import EXTREMES, MorletDescriptor, MorletStatistics
from skyscat.results.labels import Terms
from skyscat.results.panels import Panel

_FIRST = ("S1_iso", "S1_aniso", "S1_angle")
_SECOND = ("S2_iso1", "S2_iso2", "S2_aniso1", "S2_aniso2", "S2_angle")
_FLOOR = 1e-12  # of the deviation: far below rounding, so it only keeps the logarithm of zero finite


class ReducedScattering(MorletStatistics):
    """The least-squares fit of the angular terms of scattering coefficients.

    With t the direction of a wavelet's wave, and the angles in degrees from -90 to 90::

        log2 S1        = S1_iso + S1_aniso cos 2(t - S1_angle)
        log2 (S2 / S1) = S2_iso1 + S2_iso2 cos 2(t1 - t2)
                         + S2_aniso1 cos 2(t1 - S2_angle) + S2_aniso2 cos 2(t2 - S2_angle)

    Those of S1 are ``[j]``, and those of S2 ``[pair]``. `S1_aniso` and `S2_aniso1` are not negative.

    Attributes
    ----------
    S1_residual, S2_residual
        The root mean square of what the fit leaves.
    coverage
        ``[j]``: the weight behind each scale, as a share of the image.

    """

    kind = "rwst"
    AXES: ClassVar = {
        **dict.fromkeys((*_FIRST, "S1_residual", "coverage"), ("j",)),
        **dict.fromkeys((*_SECOND, "S2_residual"), ("pair",)),
        **EXTREMES,
    }
    COEFFICIENTS = (*_FIRST, *_SECOND)
    QUADRATIC = ("S1_iso_step",)

    def normalized(self, *, by: str = "mean") -> Self:
        """Make `S1_iso` that of log2 of S1 over the image's "mean" or its "deviation"."""
        arrays = self.arrays | {"S1_iso": self.S1_iso - self._level(by)[..., None]}
        return dataclasses.replace(self, arrays=arrays, settings=self.settings | {"normalized": by})

    def _features(self) -> Terms:
        # Steps are far less correlated than levels, so shrinkage costs them less.
        steps = np.diff(self.S1_iso, prepend=self._level("deviation")[..., None])
        terms = {"S1_iso_step": (steps, self.AXES["S1_iso"])}
        terms |= {name: (self.arrays[name], self.AXES[name]) for name in ("S2_iso1", "S2_iso2")}
        # An angle is circular, and means nothing where its amplitude is zero.
        for name in ("S1_aniso", "S2_aniso1", "S2_aniso2"):
            vector = self.arrays[name] * np.exp(2j * np.radians(self.arrays[f"{name[:2]}_angle"]))
            terms |= {
                f"{name}_cos": (vector.real, self.AXES[name]),
                f"{name}_sin": (vector.imag, self.AXES[name]),
            }
        return terms | self._extremes()

    def panels(self) -> list[Panel]:
        """Draw each amplitude."""
        x, scales = ("wavelength (pixels)", self.wavelength), len(self.j)
        first = [Panel(name, *x, self.arrays[name][..., None, :], logarithmic=False) for name in _FIRST[:2]]
        return first + [
            Panel(name, *x, *by_first_scale(self.arrays[name], scales), False) for name in _SECOND[:4]
        ]


def fit_first_order(logs: Array) -> Arrays:
    """Fit ``[..., l]``. The terms are orthogonal over three or more orientations, so each is a mean."""
    count = logs.shape[-1]
    turns = np.exp(2j * morlet.angles(count))
    iso, vector = logs.sum(axis=-1) / count, (logs * turns).sum(axis=-1) * (2 / count)
    left = logs - iso[..., None] - (vector[..., None] * turns.conj()).real
    values = iso, abs(vector), np.angle(vector, deg=True) / 2, np.sqrt((left**2).sum(axis=-1) / count)
    return dict(zip((*_FIRST, "S1_residual"), values, strict=True))


def fit_second_order(logs: Array) -> Arrays:
    """Fit ``[..., l1, l2]``. The shared angle is the principal axis of the two first harmonics."""
    count = logs.shape[-1]
    turns = np.exp(2j * morlet.angles(count))
    aligned = np.outer(turns, turns.conj()).real
    iso1 = logs.sum(axis=(-2, -1)) / count**2
    iso2 = np.einsum("...ab,ab->...", logs, aligned) * (2 / count**2)
    z1, z2 = (np.einsum(f"...ab,{axis}->...", logs, turns) * (2 / count**2) for axis in "ab")
    direction = np.exp(0.5j * np.angle(z1**2 + z2**2))
    direction = np.where((z1 * direction.conj()).real < 0, -direction, direction)
    aniso1, aniso2 = (z1 * direction.conj()).real, (z2 * direction.conj()).real
    wave = (direction[..., None] * turns.conj()).real
    left = logs - iso2[..., None, None] * aligned
    left -= (iso1[..., None] + aniso1[..., None] * wave)[..., None] + (aniso2[..., None] * wave)[..., None, :]
    residual = np.sqrt(np.einsum("...ab,...ab->...", left, left)) / count
    values = iso1, iso2, aniso1, aniso2, np.angle(direction, deg=True) / 2, residual
    return dict(zip((*_SECOND, "S2_residual"), values, strict=True))


class RWST(MorletDescriptor[ReducedScattering]):
    """The reduced wavelet scattering transform of images.

    Its features are the steps of `S1_iso` from log2 of the deviation through the scales, the other
    isotropic terms, each anisotropic amplitude times the cosine and the sine of twice its angle, and
    log2 of `depth` and `height`.

    Parameters
    ----------
    scales, orientations, periodic, oversampling, amplitude
        As for `WST2D`, with at least three orientations.

    Examples
    --------
    >>> image = np.random.default_rng(0).normal(size=(32, 32))
    >>> skyscat.RWST(scales=3)(image).S1_iso.shape
    (3,)

    """

    result = ReducedScattering
    _least_orientations = 3

    def _measure(self, group: Group, settings: Settings) -> Arrays:
        arrays = super()._measure(group, settings)
        first, second = (
            np.log2(np.maximum(s, _FLOOR * group.deviation.reshape(-1, *[1] * (s.ndim - 1))))
            for s in (arrays.pop("S1"), arrays.pop("S2"))
        )
        scales = settings["scales"]
        second -= first.repeat(np.arange(scales)[::-1], axis=-2)[..., None]
        return arrays | fit_first_order(first) | fit_second_order(second)
