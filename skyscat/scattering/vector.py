"""What scattering covariances put in a data vector: each coefficient once, with the power divided out."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Self

import numpy as np

from skyscat.arrays import Array, Arrays, is_complex, namespace
from skyscat.errors import InputError
from skyscat.maps.pairs import Pair, pair_label
from skyscat.results.features import Windows, name_in
from skyscat.results.result import Result
from skyscat.results.vector import Entries
from skyscat.scattering import axes, compression
from skyscat.scattering.settings import Settings

_MOST_CORRELATION = 1 - 1e-7  # beyond which lie rounding, and channels that have unlike masks


class Covariances(Result):
    """What the coefficients of one field, and those of several channels, do alike."""

    if TYPE_CHECKING:  # fields of `Coefficients`, which an abstract property would give a default

        @property
        def settings(self) -> Settings: ...  # noqa: D102
        @property
        def compression(self) -> str | tuple[str, ...] | None: ...  # noqa: D102
        @property
        def normalization(self) -> str | None: ...  # noqa: D102

    @abstractmethod
    def iso_mean(self, repeat: bool = False) -> Self:
        """Average over the first orientation."""

    @property
    def wavelengths(self) -> Array:
        """The size of each scale: in degrees on the sphere, otherwise in pixels or samples."""
        return self.settings.wavelengths

    @property
    def multipoles(self) -> Array:
        """``[j]``: the multipole at which each scale's `window` peaks."""
        return self.settings.multipoles

    @property
    def _scale_count(self) -> int:
        return self.settings.scales

    @property
    def _windows(self) -> Windows | None:
        return self.settings.windows

    def _entries(self, own: list[Self], *, short: bool, raw: bool) -> list[Entries]:
        c, own = (self.iso_mean(), [one.iso_mean() for one in own]) if short else (self, own)
        statistics = c.statistics if raw or c.normalization == "self" else _stabilised(c, own)
        found = []
        for name, array in statistics.items():
            if name == "S0":
                found += _of_pixels(c, raw)
            else:
                found.append((_short if short else _full)(c, name, array))
        return found

    def _real_names(self, name: str, pair: Pair | None = None) -> list[str]:
        """Name a statistic's numbers `side_by_side`, such as ``S3[j3=2,j2=0,l2=1,l3=3].re``."""
        parts = (".re", ".im") if is_complex(self.statistics[name]) else ("",)
        entries = self._named(name_in(name, pair), self._own_axes(name))
        return [entry + part for entry in entries for part in parts]

    def _html_table(self) -> str:
        """Give a row for each scale, with its means over all other axes."""
        import pandas as pd

        columns = {"multipole": self.multipoles} if self.settings.nside else {}
        columns[f"wavelength ({self.settings.scale_unit})"] = self.wavelengths
        for pair, part in self.numpy().by_pair().items():
            means = part.iso_mean().arrays
            for name in ("S1", "S2", "sky_fraction"):
                rows = np.ma.masked_invalid(means[name].reshape(-1, self.settings.scales))
                columns[f"{pair_label(pair)} {name}".strip()] = rows.mean(axis=0).filled(np.nan)
        table = pd.DataFrame(columns).rename_axis(columns="j")
        return table.to_html(float_format="{:.4g}".format, na_rep="")


def _stabilised(c: Covariances, own: Sequence[Covariances]) -> Arrays:
    """Give statistics whose covariance hardly depends on the field: the logarithm of S2, and ratios to it.

    A cross is divided by the powers of its `own` channels, and its correlation gets Fisher's transform.
    Without them it stays as it is, since its own S1 and S2 may be zero.
    """
    statistics, is_cross = _with_last_axis(c), "S3P" in c.statistics
    if is_cross:
        del statistics["S1"]  # the correlation all but fixes it, along a curve
        if not own:
            return {name: c.statistics[name] for name in statistics}
    powers = [_with_last_axis(one)["S2"].real for one in own or (c, c)]
    powers = [power[..., :1] if c.compression else power for power in powers]
    if any((power < 0).any() for power in powers):
        raise InputError("a power is negative, as in a difference of two results; pass `raw=True`")
    found = {name: compression.divided(name, array, *powers) for name, array in statistics.items()}
    xp = namespace(powers[0])
    means, harmonics = found["S2"][..., : powers[0].shape[-1]], found["S2"][..., powers[0].shape[-1] :]
    levels = xp.arctanh(means.clip(-_MOST_CORRELATION, _MOST_CORRELATION)) if is_cross else xp.log(powers[0])
    found["S2"] = xp.concatenate([levels, harmonics], axis=-1)
    return {name: array.reshape(c.statistics[name].shape) for name, array in found.items()}


def _with_last_axis(c: Covariances) -> Arrays:
    """Give the statistics with as many axes as before compression: the mean is then the first harmonic."""
    return {name: a[..., None] if c.compression == "iso" else a for name, a in c.statistics.items()}


def _of_pixels(c: Covariances, raw: bool) -> list[Entries]:
    """Give a scalar's deviation, which holds what is finer than any wavelet, as part of the finest scale."""
    if "S3P" in c.statistics or any(c.settings.spins) or c.normalization == "self":
        return []
    error, finest = c.statistics["S0"][..., 1:], np.zeros(1, int)
    values = error if raw else namespace(error).log(error)
    return [Entries("S0", values, finest, finest, np.ones(1, bool), lambda: ["S0[error]"])]


def side_by_side(array: Array) -> Array:
    """Give a complex array a last axis of its real and imaginary parts."""
    return namespace(array).stack([array.real, array.imag], axis=-1) if is_complex(array) else array


def _full(c: Covariances, name: str, array: Array) -> Entries:
    """Lay out every entry of a statistic."""
    values, kept = side_by_side(array).reshape(*c._leading_shape, -1), _informative(c, name)
    scales = axes.scales_of(name, c.settings.scales).repeat(kept[0].size, axis=0)
    return Entries(name, values, scales[:, -1], scales[:, 0], kept.ravel(), partial(c._real_names, name))


def _short(c: Covariances, name: str, array: Array) -> Entries:
    """Average a statistic over all orientations, and keep the rows that tell most."""
    scales, is_cross = axes.scales_of(name, c.settings.scales), "S3P" in c.statistics
    finest, coarsest = scales[:, -1], scales[:, 0]
    kept = np.full(len(scales), not (name == "S2" and c.normalization == "self" and not is_cross))
    if name == "S1":
        kept &= not is_cross
    elif name == "S4":  # the power of one scale's moduli, at the next scale
        array = array[..., 0, :]
        kept &= (scales[:, 1] == finest) & (coarsest == finest + 1) & (not is_cross)
    else:
        kept &= coarsest - finest <= (0 if is_cross else 2)
    means = array.real.reshape(*c._leading_shape, len(scales), -1).mean(axis=-1)
    return Entries(name, means, finest, coarsest, kept, partial(c._named, name, axes.STATISTICS[name][:1]))


def _informative(c: Covariances, name: str) -> Array:
    """Mark the entries ``[row, orientations..., part]`` that neither repeat another nor are constant."""
    array, orientations = c.statistics[name], c.settings.orientations
    own_shape = array.shape[c.statistics["S0"].ndim - 1 :]
    kept = np.ones((*own_shape, 2 if is_complex(array) else 1), bool)
    imaginary = np.arange(kept.shape[-1]) == 1
    one_field = "S3P" not in c.statistics
    if c.settings.geometry == "2d" and orientations == 1:  # that wavelet is real
        kept &= ~imaginary
    if name == "S2" and one_field and c.normalization == "self":
        kept[:] = False
    if name == "S4" and one_field:
        # Two moduli of one scale give conjugate entries when they change places.
        _, j2, j1 = axes.triples(c.settings.scales).T
        first, second = np.indices((orientations, orientations))
        if c.compression:
            own = first * orientations + second
            swapped = -first % orientations * orientations + (second - first) % orientations
        else:
            own, swapped = first, second
        spread = (..., *[None] * (kept.ndim - 3))
        kept[j1 == j2] &= (own < swapped)[spread] | ((own == swapped)[spread] & ~imaginary)
    if isinstance(c.compression, tuple):  # the highest sine is zero at every orientation
        kept[..., np.equal(c.compression, f"sin{orientations / 2:g}"), :] = False
    return kept
