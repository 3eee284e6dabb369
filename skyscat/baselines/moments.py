"""Second and third moments across smoothing scales and channels, with the one-point distribution."""

from typing import ClassVar

import numpy as np

from skyscat.arrays import Array, Arrays
from skyscat.baselines.multiscale import BY_HEIGHT, SHARED_AXES, Multiscale, ScaleStatistics, between
from skyscat.baselines.pyramid import Level
from skyscat.baselines.statistics import Coordinates, along
from skyscat.results.labels import Terms
from skyscat.results.panels import Panel

_BY_BAND = ("j", "detail")


class MomentStatistics(ScaleStatistics):
    """Central moments ``[j, detail]``: of the smoothed field, and of the detail that more smoothing removes.

    Attributes
    ----------
    second, third, skewness
        The means of ab and of aab for channels a and b, or for one field; and `third` in deviations.
    correlation, third_abb, skewness_abb
        For channels: `second` in deviations, and the third moments with b twice.
    distribution
        ``[j, height]``: the share of the smoothed field that is nearest to each height.

    """

    kind = "moments"
    AXES: ClassVar = dict.fromkeys(("second", "third", "skewness"), _BY_BAND)
    AXES |= {"distribution": BY_HEIGHT} | SHARED_AXES
    PAIR_AXES: ClassVar = dict.fromkeys(("correlation", "third_abb", "skewness_abb"), _BY_BAND)
    COEFFICIENTS = ("second", "third", "distribution")
    QUADRATIC = ("second", "correlation")
    ODD = ("skewness", "skewness_abb")
    PER_LENGTH: ClassVar = {"distribution": 0}
    UNITS: ClassVar = ScaleStatistics.UNITS | {"second": (1, 1), "third": (2, 1), "third_abb": (1, 2)}

    @property
    def coordinates(self) -> Coordinates:
        """Those of the scales and the heights, and whether a moment is of the `detail`."""
        return super().coordinates | along("detail", detail=np.arange(2))

    def panels(self) -> list[Panel]:
        """Draw the moments against the wavelength, and the distribution."""
        label, lines = f"wavelength ({self._length_unit})", ("smoothed", "detail")
        names = ("correlation", "skewness_abb") if self.settings.get("cross") else ("second", "skewness")
        curves = {name: self.arrays[name].swapaxes(-1, -2) for name in names}
        titles = {"second": "variance", "skewness_abb": "cross skewness, abb"}
        moments = [
            Panel(titles.get(n, n), label, self.lengths, curves[n], lines, n == "second") for n in names
        ]
        return moments + super().panels()

    def _is_over_variance(self, formula: str) -> bool:
        return formula == "second"

    def _informative(self, name: str) -> Array | bool:
        return name != "distribution" or self.height > self.height[0]  # the shares sum to one

    def _features(self) -> Terms:
        if self.settings.get("cross"):
            return {
                name: (self.arrays[name], _BY_BAND) for name in ("correlation", "skewness", "skewness_abb")
            }
        second = np.log2(self.second / self.arrays["deviation"][..., None, None] ** 2)
        return {"second": (second, _BY_BAND), "skewness": (self.skewness, _BY_BAND)} | super()._features()


class Moments(Multiscale[MomentStatistics]):
    """Second and third moments across smoothing scales and channels, with the one-point distribution.

    Parameters
    ----------
    geometry
        "healpix" or "2d".
    scales
        The number of scales: the field itself, then Gaussian smoothings of about 1, 2, 5... pixels.
        Default: all that fit in the field, or in a cell.
    heights
        Increasing levels, in standard deviations from the mean at each scale. Default: -2 to 3 by halves.
    nest, periodic
        The ordering of bare HEALPix arrays, and whether images wrap round.
    amplitude
        Add the logarithm of the field's deviation to the features. It depends on the field's unit.
    channels
        Which channels and pairs of a dict of scalar fields to measure, as for `ScatCov`.

    Examples
    --------
    >>> noise = np.random.default_rng(0).exponential(size=(512, 512))
    >>> print(skyscat.Moments("2d")(noise).skewness[0, 0].round(1))
    2.0

    """

    result = MomentStatistics

    def _measure(self, level: Level, field: Array, thresholds: Array) -> Arrays:
        shares = level.histogram(field, level.weights > 0, between(thresholds))
        return {"distribution": shares / shares.sum(axis=1, keepdims=True)}

    def _measure_pair(self, level: Level, a: int, b: int, heights: Array) -> Arrays:
        own = level._replace(fields=level.fields[list(dict.fromkeys((a, b)))])
        smoother = own.smoothed()
        detail = own.fields - smoother.fields
        in_both = own._replace(weights=smoother.weights * (own.observed > 0))
        bands = [own.spread(own.fields[0], own.fields[-1]), in_both.spread(detail[0], detail[-1])]
        _, _, aa, bb, ab, aab, abb = np.stack(bands, axis=-1)
        found = super()._measure_pair(level, a, b, heights) | {"second": ab, "third": aab, "third_abb": abb}
        found["correlation"] = ab / np.sqrt(aa * bb)
        return found | {"skewness": aab / (aa * np.sqrt(bb)), "skewness_abb": abb / (bb * np.sqrt(aa))}
