"""The three-point correlation function of images."""

import itertools
import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from skyscat import memory
from skyscat._typing import Array
from skyscat.baselines.descriptor import Descriptor, check_increasing
from skyscat.baselines.fields import Group
from skyscat.baselines.fourier import fast_size
from skyscat.baselines.rings import ring_filters, triangle_sums
from skyscat.baselines.statistics import Coordinates, Panel, Settings, Statistics, Terms
from skyscat.baselines.support import Shape
from skyscat.errors import check_choice, check_count

MOST_MULTIPOLE = 64
MOST_BINS = 64
_ROUNDING = 1e-5  # of the commonest kind of triangle: a rarer kind is lost in the transforms' error


class ThreePoint(Statistics):
    """The multipoles of the three-point correlation function of standardised images.

    `flatten` gives the complex entries with b1 <= b2; the others are their conjugates.

    Attributes
    ----------
    zeta
        ``[m, b1, b2]``: over the triangles with sides r1 and r2 in those bins, the mean of
        ``d(x) d(x + r1) d(x + r2) exp(-i m (theta1 - theta2))``. Angles run from the last axis
        towards the first. NaN where a mask leaves no triangle.
    coverage
        ``[b1, b2]``: the weight of the triangles, as a share of those of a whole periodic image.

    """

    kind = "3pcf"
    AXES: ClassVar = {"zeta": ("m", "b1", "b2"), "coverage": ("b1", "b2")}

    @property
    def coordinates(self) -> Coordinates:
        """Multipoles and bins; the bins' limits in pixels."""
        edges = np.array(self.settings["edges"])
        first, second = np.triu_indices(len(edges) - 1)
        return {
            "m": ("m", np.arange(self.settings["max_multipole"] + 1)),
            **{axis: (axis, np.arange(len(edges) - 1)) for axis in ("b1", "b2")},
            "inner": ("b1", edges[:-1]),
            "outer": ("b1", edges[1:]),
            "bin1": ("pair", first),
            "bin2": ("pair", second),
        }

    def _coefficients(self) -> Terms:
        return {"zeta": (self.zeta[..., self.bin1, self.bin2], ("m", "pair"))}

    def _features(self) -> Terms:
        zeta, axes = self._coefficients()["zeta"]
        return {"zeta": (zeta.real if self.settings["features"] == "real" else abs(zeta), axes)}

    def panels(self) -> list[Panel]:
        """Draw the real part of the lowest multipoles, against the second side."""
        x, lines = (self.inner + self.outer) / 2, [f"r1 from {r:.3g}" for r in self.inner]
        return [
            Panel(f"Re zeta, m = {m}", "r2 (pixels)", x, self.zeta[..., m, :, :].real, lines, False)
            for m in self.m[:6]
        ]


class ThreePCF(Descriptor[ThreePoint]):
    """The three-point correlation function of images, in multipoles of the angle between two sides.

    Parameters
    ----------
    edges
        Bin b holds the sides with ``edges[b] <= r < edges[b + 1]``, in pixels. Default: 1, 2, 4...
        up to half the image's shorter side.
    max_multipole
        The highest m.
    periodic
        Whether the image wraps round. If so, each offset counts once, by its shortest way.
    features
        What `transform` gives of each coefficient: its "real" part or its "modulus".

    """

    result = ThreePoint

    def __init__(
        self,
        edges: Sequence[float] | None = None,
        max_multipole: int = 9,
        *,
        periodic: bool = False,
        features: str = "real",
    ) -> None:
        self.edges = edges
        self.max_multipole = max_multipole
        self.periodic = periodic
        self.features = features

    def _resolve(self, shape: Shape) -> Settings:
        check_choice("features", self.features, ("real", "modulus"))
        edges = 2 ** np.arange(min(shape).bit_length() - 1) if self.edges is None else self.edges
        return {
            "edges": check_increasing("edges", edges, 0, 2**31, MOST_BINS + 1),
            "max_multipole": check_count("max_multipole", self.max_multipole, 0, MOST_MULTIPOLE),
            "features": self.features,
        }

    def _measure(self, group: Group, settings: Settings) -> dict[str, Array]:
        support, edges = group.support, tuple(settings["edges"])
        box, reach = support.shape, tuple(min(math.ceil(edges[-1]) - 1, n - 1) for n in support.shape)
        if not support.periodic:
            box = tuple(fast_size(n + r) for n, r in zip(box, reach, strict=True))
        memory.require(
            48 * math.prod(box) * len(edges), f"an image of shape {support.shape}", "use fewer bins"
        )

        def sums(image: Array, multipoles: int | None = None) -> Array:
            banks = ring_filters(box, reach, edges, settings["max_multipole"] + 1)
            return triangle_sums(image, box, itertools.islice(banks, multipoles))

        def count() -> tuple[Array, Array]:
            """Give the weight of the triangles, NaN where there are none, and their coverage."""
            weights = support.dense_weights()
            total = sums(weights / weights.max(), 1)[0].real
            share = weights.sum() / weights.max() / math.prod(box)
            found = (total > _ROUNDING * total.max()) & (total > (_ROUNDING * share) ** 2)
            total = total * found * weights.max() ** 3
            return np.where(found, total, np.nan), total * math.prod(box) / weights.size

        ones = np.ones((len(edges) - 1,) * 2)
        triangles, coverage = (ones, ones) if support.whole else support.once((edges, "triangles"), count)
        peak = 1 if support.weights is None else support.weights.max()
        images = group.values if support.weights is None else group.values * (support.weights / peak)
        zeta = np.array([sums(image) for image in images]) * (peak**3 / triangles)
        return {"zeta": zeta, "coverage": np.tile(coverage, (len(zeta), 1, 1))}
