"""The wavelet scattering transform of cubes."""

import math
from typing import ClassVar

import numpy as np

from skyscat import memory
from skyscat._typing import Array
from skyscat.baselines import solid
from skyscat.baselines.descriptor import Descriptor
from skyscat.baselines.fields import Group
from skyscat.baselines.forward import spectra_of
from skyscat.baselines.statistics import (
    Coordinates,
    Panel,
    Settings,
    Statistics,
    Terms,
    by_first_scale,
    scale_pairs,
)
from skyscat.baselines.support import Shape, Support
from skyscat.errors import InputError, check_count

MOST_DEGREE = 16
_FOOTPRINT = 1.5  # about the deviation of a wavelet's power along an axis, over its width


class Scattering3D(Statistics):
    """The scattering coefficients of cubes.

    With ``U[j, l](I)`` the root of the sum over m of ``|I * psi[j, l, m]|^2``:

    Attributes
    ----------
    S1
        ``[j, l, q]``: the mean of ``U[j, l](I) ** q``, for q = 1/2, 1 and 2.
    S2
        ``[pair, l, q]``: the mean of ``U[j2, l](U[j1, l](I)) ** q``; see `j1` and `j2`.
    coverage
        ``[j]``: the weight behind each scale, as a share of the cube.

    """

    kind = "wst3d"
    AXES: ClassVar = {"S1": ("j", "l", "q"), "S2": ("pair", "l", "q"), "coverage": ("j",)}
    COEFFICIENTS = ("S1", "S2")

    @property
    def coordinates(self) -> Coordinates:
        """Scales, the wavelets' widths in voxels, degrees and powers."""
        scales, degrees = self.settings["scales"], np.arange(self.settings["max_degree"] + 1)
        return scale_pairs(scales) | {
            "width": ("j", 2.0 ** np.arange(scales)),
            "l": ("l", degrees),
            "degree": ("degree", degrees[1:]),
            "q": ("q", np.array(solid.POWERS)),
        }

    def _features(self) -> Terms:
        if not self.settings["max_degree"]:
            raise InputError("features need max_degree of at least 1: degree 0 depends on the zero level")
        first, second = np.log2(self.S1[..., 1:, :]), np.log2(self.S2[..., 1:, :])
        level = np.log2(self.arrays["deviation"])[..., None, None, None] * self.q
        return {
            "S1": (first - level, ("j", "degree", "q")),
            "S2": (second - first[..., self.j1, :, :], ("pair", "degree", "q")),
        }

    def panels(self) -> list[Panel]:
        """Draw S1 for each degree, and S2 / S1 averaged over the degrees above 0, at q = 1."""
        first, x = self.S1[..., 1], ("width (voxels)", self.width)
        ratios = (self.S2[..., 1] / first[..., self.j1, :])[..., min(self.l[-1], 1) :].mean(axis=-1)
        return [
            Panel("S1", *x, first.swapaxes(-1, -2), [f"l = {l}" for l in self.l]),
            Panel("S2 / S1", *x, *by_first_scale(ratios, len(self.j))),
        ]


class WST3D(Descriptor[Scattering3D]):
    """The wavelet scattering transform of cubes, to second order, with solid harmonic wavelets.

    Its features are log2 of S1 over the cube's deviation to the power q, and of S2 over S1. They
    leave out degree 0, a plain Gaussian, which passes the zero level.

    Parameters
    ----------
    scales
        The number of scales, of widths 1, 2, 4... voxels, up to the shortest side. Counting from
        0 to J gives ``scales=J + 1``. Default: widths up to an eighth of that side.
    max_degree
        The highest degree l of the harmonics.
    periodic
        Whether the cube wraps round.

    """

    geometry = "3d"
    result = Scattering3D

    def __init__(self, scales: int | None = None, max_degree: int = 8, *, periodic: bool = False) -> None:
        self.scales = scales
        self.max_degree = max_degree
        self.periodic = periodic

    def _resolve(self, shape: Shape) -> Settings:
        most = min(shape).bit_length()
        scales = max(most - 3, 1) if self.scales is None else self.scales
        scales = check_count(f"scales, for a cube of shape {shape},", scales, 1, most)
        box = Support(shape, None, self.periodic).box(_FOOTPRINT * 2 ** (scales - 1))
        size = math.prod(box) * (56 if self.periodic else 56 + 4 * scales)
        memory.require(size, f"a cube of shape {shape}", "cut it into parts")
        return {"scales": scales, "max_degree": check_count("max_degree", self.max_degree, 0, MOST_DEGREE)}

    def _measure(self, group: Group, settings: Settings) -> dict[str, Array]:
        support, degrees = group.support, settings["max_degree"] + 1
        widths = [_FOOTPRINT * 2**j for j in range(settings["scales"])]
        box = support.box(widths[-1])
        weights, coverage = zip(*(support.averaging(box, box, width) for width in widths), strict=True)
        count, scales, powers = len(group.values), len(widths), len(solid.POWERS)
        first = np.empty((count, scales, degrees, powers))
        second = np.empty((count, scales * (scales - 1) // 2, degrees, powers))
        modulus = solid.new_modulus(box)

        def scatter(spectrum: Array, j: int, l: int) -> Array:
            return solid.mean_powers(spectrum, box, solid.wavelet(box, j, l), weights[j], modulus)

        for i, spectrum in enumerate(spectra_of(support.completed(group.values, box), box, box)):
            origin = box[0] // 2, 0, box[2] // 2, box[1] // 2
            spectrum[origin] += group.mean[i] / group.deviation[i]  # only degree 0 sees it
            for l in range(degrees):
                pair = 0
                for j1 in range(scales):
                    first[i, j1, l] = scatter(spectrum, j1, l)
                    if j1 + 1 == scales:
                        break
                    if l:  # a smoothed field, unlike a wavelet's modulus, has no dents at holes
                        support.mend(modulus[None, ..., : box[2]], first[i, j1, l, 1:2], box, widths[j1])
                    envelope = spectra_of(modulus[None], box, solid.extent_of(box, j1 + 1, l))[0]
                    for j2 in range(j1 + 1, scales):
                        second[i, pair, l] = scatter(envelope, j2, l)
                        pair += 1
        units = group.deviation[:, None, None, None] ** np.array(solid.POWERS)
        return {"S1": first * units, "S2": second * units, "coverage": np.tile(coverage, (count, 1))}
