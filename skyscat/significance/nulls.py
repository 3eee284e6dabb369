"""Which features each kind of null sky can test, and how their deviations are measured."""

import itertools

import numpy as np

from skyscat.arrays import Array, Arrays
from skyscat.errors import remark
from skyscat.results.features import FeatureTable
from skyscat.significance import ranking

_LEAST_B_OVER_E = 0.03  # in power: a mask or the grid leaks a tenth of this, and not as a Gaussian field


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

    `values` are ``[sky, feature]``, and the observed sky is first. `floors` are how far resampling can
    move each feature of the "whole" sky, and of any "cells".
    """

    def __init__(self, table: FeatureTable, values: Array, floors: Arrays) -> None:
        self._faint = _faint_b(table, values[0])
        known = _measured(table, values) & self._comparable(table)
        given = known & table.quadratic & (table.formulas != "anisotropy")
        if known.any() and not (known & ~given).any():
            remark("this descriptor sees only the spectrum, which Gaussian skies share with the sky")
            given[:] = False
        self.tested = known & ~given
        self._spectrum = ranking.leading_directions(values[:, given], floors["whole"][given])
        self._floors = floors | {"whole": floors["whole"][self.tested]}

    def deviations(self, features: Array, table: FeatureTable) -> Array:
        """Give how far each of ``[sky, ..., feature]`` lies from what the others predict for its spectrum."""
        features = np.where(self._comparable(table), features, np.nan)
        floors = self._floors["whole" if features.ndim == 2 else "cells"]
        return ranking.deviations(features, np.hypot(floors, table.quanta), self._spectrum)

    def _comparable(self, table: FeatureTable) -> Array:
        """Mark the features in which a Gaussian sky is like draws from its fitted spectra."""
        of_pixels = np.isin(table.formulas, ("texture", "variance"))
        # The amplitude of a pair has a unit, and adds nothing to its correlation.
        with_unit = (table.formulas == "amplitude") & _of_pairs(table)
        rows = zip(table.channels, table.finest, table.coarsest, strict=True)
        leaked = [not self._faint.isdisjoint(itertools.product(names, scales)) for names, *scales in rows]
        return np.asarray(~(of_pixels | of_spectral_shape(table) | with_unit | leaked))


def of_spectral_shape(table: FeatureTable) -> Array:
    """Mark S4 of a scale with itself, which tells the spectrum's shape within that scale, and little else."""
    is_s4 = np.isin(table.formulas, ("S4", "S4_aligned", "S4_angles"))
    return np.asarray(is_s4 & (table.finest == table.coarsest))


def _measured(table: FeatureTable, values: Array) -> Array:
    """Mark the features that the descriptor was asked for, and that every sky has."""
    return np.asarray(np.isfinite(values).all(axis=0) & ~np.isin(table.names, table.spare))


def _of_pairs(table: FeatureTable) -> Array:
    return np.array([len(names) > 1 for names in table.channels], bool)


def _faint_b(table: FeatureTable, values: Array) -> set[tuple[str, int]]:
    """List each B channel and scale of a sky whose power may be no more than what leaks from E."""
    faint = np.flatnonzero((table.formulas == "B_over_E") & (values < np.log(_LEAST_B_OVER_E)))
    if len(faint):
        remark(f"B is not tested where it has under {_LEAST_B_OVER_E:.0%} of E's power, as E leaks into it")
    return {(table.channels[i][0], int(table.finest[i])) for i in faint}
