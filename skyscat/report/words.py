"""Features in an astronomer's words."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.learn.model import SkyModel
from skyscat.learn.segmentation import Segmentation
from skyscat.learn.verdicts import Verdicts
from skyscat.results.features import FeatureTable
from skyscat.scattering.texture import RATIOS

_MOST_CAUSES, _MOST_TRAITS = 6, 4  # lines that a reader takes in
_NOTABLE = 0.5  # deviations, by which a region's feature must differ to be worth words
_BRIGHT = "tendency of fine structure to lie in bright places"
MEANINGS = {  # of each formula, which grows with what is named
    "amplitude": "log of the power",
    "slope": "steepness of the power spectrum",
    "sparsity": "concentration of power in few places",
    "anisotropy": "alignment along one direction",
    "S4": "clustering of fine structure",
    "S4_scales": "tendency of structures of two sizes to coincide",
    "S3_aligned": "alignment of fine structure with bright ridges",
    "S4_aligned": "elongation of structure into filaments",
    "S4_angles": "tendency of structures of different directions to coincide",
    "B_over_E": "ratio of B power to E power",
    "variance": "variance of the pixels, against the finest power",
    "skewness": "skewness of the pixels",
    "contrast": "ratio of the deviation to the mean",
    **dict.fromkeys(["correlation", "share"], "correlation"),
    **dict.fromkeys(["S3", "S3P", "skew", "skewP", "bispectrum", "bispectrumP"], _BRIGHT),
}
_TEXTURES = {  # by a part of the feature's name; the others are moments of `_SHAPES`
    "/": "roughness from pixel to pixel",
    "gradient,": "patchiness of the gradients between pixels",
    "curvature,": "patchiness of the curvature between pixels",
    "residual,": "patchiness of the roughness between pixels",
}
_SHAPES = dict(zip(RATIOS, ["hollowness", "steepening", "curvedness", "roughness", "sharpness"], strict=True))


class Departure(NamedTuple):
    """Features of one family that lie to one side, by a median of so many signed `deviations`."""

    meaning: str
    wavelengths: str
    deviations: float
    samples: int

    def __str__(self) -> str:
        side = "high" if self.deviations > 0 else "low"
        return f"the {self.meaning} is {side} at {self.wavelengths}, by {abs(self.deviations):.1f} deviations"


def departures_in_words(
    table: FeatureTable, names: Sequence[str], deviations: Array, *, on_sphere: bool = True
) -> list[Departure]:
    """Gather features, named as in `table`, by family and side. The commonest come first."""
    rows = {name: row for row, name in enumerate(table.names)}
    gathered: dict[tuple[str, bool], list[tuple[int, float]]] = defaultdict(list)
    for name, deviation in zip(names, deviations, strict=True):
        if name in rows and np.isfinite(deviation):
            gathered[_meaning(table, rows[name]), deviation > 0].append((rows[name], deviation))
    found = []
    for (meaning, _), members in gathered.items():
        own, sizes = map(list, zip(*members, strict=True))
        scales = table.finest[own].min(), table.coarsest[own].max()
        ends = dict.fromkeys(f"{table.wavelengths[scale]:.3g}" + "°" * on_sphere for scale in scales)
        wavelengths = f"{'wavelengths' if len(ends) > 1 else 'a wavelength'} of {' to '.join(ends)}"
        wavelengths += "" if on_sphere else " pixels"
        found.append(Departure(meaning, wavelengths, float(np.median(sizes)), len(own)))
    return sorted(found, key=lambda departure: (-departure.samples, -abs(departure.deviations)))


def causes_of_flags(model: SkyModel[Any], verdicts: Verdicts, index: int) -> list[str]:
    """Say which features depart most in the flagged samples of one map, the commonest first."""
    unlike, oddest, departure = (
        np.reshape(each, (len(verdicts.names), -1))[index]
        for each in (verdicts.unlike, verdicts.oddest, verdicts.departure)
    )
    on_sphere = bool(model.grid_.nside)
    causes = departures_in_words(model.table_, oddest[unlike], departure[unlike], on_sphere=on_sphere)
    where = f"in {{}} of the {unlike.sum()} flagged cells, " if verdicts.cells else ""
    return [f"{where.format(cause.samples)}{cause}" for cause in causes[:_MOST_CAUSES]]


def traits(found: Segmentation, region: int) -> list[str]:
    """Say what sets a region apart: the families of features that differ most, each at its wavelengths."""
    table, strongest = found.table, []
    for formula in np.unique(table.formulas):
        contrasts = np.where(table.formulas == formula, found.contrasts[region], 0)
        is_notable = abs(contrasts) >= max(_NOTABLE, abs(contrasts).max() / 2)
        strongest += departures_in_words(table, table.names, np.where(is_notable, contrasts, np.nan))[:1]
    strongest.sort(key=lambda departure: -abs(departure.deviations))
    return list(map(str, strongest[:_MOST_TRAITS]))


def _meaning(table: FeatureTable, row: int) -> str:
    """Say what a feature measures. Where a formula's features have no common meaning, name the feature."""
    formula, channels = str(table.formulas[row]), " and ".join(table.channels[row])
    name = table.names[row]
    if formula == "texture":
        sizes = (words for part, words in _TEXTURES.items() if part in name)
        shapes = [words for ratio, words in _SHAPES.items() if ratio in name]
        moment = "co" * (len(shapes) > 1) + ("mean", "variance", "skewness")[name.count("*")]
        return next(sizes, f"{moment} of the pixels' {' and '.join(shapes)}") + " (texture)"
    if formula not in MEANINGS:
        return f"feature {name}"
    return MEANINGS[formula] + (f" of {channels}" if channels else "") + f" ({formula})"
