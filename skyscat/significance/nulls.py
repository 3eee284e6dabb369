"""Which features each kind of null sky can test, and how their deviations are measured."""

import itertools

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import remark
from skyscat.results.features import FeatureTable
from skyscat.significance import ranking

_LEAST_B_OVER_E = 0.03  # in power: a mask or the grid leaks a tenth of this, and not as a Gaussian field

# No spectrum says how a map was pixelised. Averaging a Gaussian sky down moves the features of the
# finest scale by up to this much, and those of each next scale by a quarter of that. The odd ones,
# such as S3, are zero for any Gaussian field.
_ODD = ("S3", "S3P", "S3_aligned", "skew", "skewP", "skewness", "skewness_abb")
_PIXEL_ERRORS = dict.fromkeys(_ODD, 0.0) | {"sparsity": 0.002}
_PIXEL_ERROR = 0.025  # of all other formulas
_TYPICAL_S4 = 0.004  # over S2: that of a pair is no logarithm, so its error is relative to this


class SimulatedNull:
    """Simulations, which went through what the sky did. So every feature that all of them have is tested.

    `values` are ``[sky, feature]``, and the observed sky is first.
    """

    def __init__(self, table: FeatureTable, values: Array) -> None:
        self.tested = _measured(table, values)

    def deviations(self, features: Array, table: FeatureTable) -> Array:
        """Give how far each of ``[sky, ..., feature]`` lies from the other skies' mean."""
        return ranking.deviations(features, table.quanta)


class GaussianNull:
    """Gaussian skies of the sky's own spectra. So the features that a spectrum fixes are taken as given.

    `values` are ``[sky, feature]``, and the observed sky is first.
    """

    def __init__(self, table: FeatureTable, values: Array) -> None:
        self._faint = _faint_b(table, values[0])
        known = _measured(table, values) & self._comparable(table)
        given = known & table.quadratic & (table.formulas != "anisotropy")
        if known.any() and not (known & ~given).any():
            remark("this descriptor sees only the spectrum, which Gaussian skies share with the sky")
            given[:] = False
        self.tested = known & ~given
        self._spectrum = ranking.leading_directions(values[:, given], _pixel_errors(table)[given])

    def deviations(self, features: Array, table: FeatureTable) -> Array:
        """Give how far each of ``[sky, ..., feature]`` lies from what the others predict for its spectrum."""
        features = np.where(self._comparable(table), features, np.nan)
        return ranking.deviations(features, np.hypot(_pixel_errors(table), table.quanta), self._spectrum)

    def _comparable(self, table: FeatureTable) -> Array:
        """Mark the features in which a Gaussian sky is like draws from its fitted spectra."""
        of_pixels = table.formulas == "texture"
        # S4 of a scale with itself tells the spectrum's shape within that scale, and little else.
        is_s4 = np.isin(table.formulas, ("S4", "S4_aligned", "S4_angles"))
        of_shape = is_s4 & (table.finest == table.coarsest)
        # The amplitude of a pair has a unit, and adds nothing to its correlation.
        with_unit = (table.formulas == "amplitude") & _of_pairs(table)
        rows = zip(table.channels, table.finest, table.coarsest, strict=True)
        leaked = [not self._faint.isdisjoint(itertools.product(names, scales)) for names, *scales in rows]
        return np.asarray(~(of_pixels | of_shape | with_unit | leaked))


def _measured(table: FeatureTable, values: Array) -> Array:
    """Mark the features that the descriptor was asked for, and that every sky has."""
    return np.asarray(np.isfinite(values).all(axis=0) & ~np.isin(table.names, table.spare))


def _of_pairs(table: FeatureTable) -> Array:
    return np.array([len(names) > 1 for names in table.channels], bool)


def _pixel_errors(table: FeatureTable) -> Array:
    """Give ``[feature]``: how far the pixelisation of a Gaussian sky can move each one."""
    errors = np.array([_PIXEL_ERRORS.get(formula, _PIXEL_ERROR) for formula in table.formulas])
    errors[(table.formulas == "S4") & _of_pairs(table)] *= _TYPICAL_S4
    return np.asarray(errors / 4.0**table.finest)


def _faint_b(table: FeatureTable, values: Array) -> set[tuple[str, int]]:
    """List each B channel and scale of a sky whose power may be no more than what leaks from E."""
    faint = np.flatnonzero((table.formulas == "B_over_E") & (values < np.log(_LEAST_B_OVER_E)))
    if len(faint):
        remark(f"B is not tested where it has under {_LEAST_B_OVER_E:.0%} of E's power, as E leaks into it")
    return {(table.channels[i][0], int(table.finest[i])) for i in faint}
