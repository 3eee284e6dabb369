"""Scattering covariances against scale, in the forms that a paper shows."""

import numpy as np

from skyscat.arrays import Array, Arrays
from skyscat.results.panels import MULTIPOLE, POWER, Panel
from skyscat.scattering.axes import pair_row, triple_row
from skyscat.scattering.settings import Settings

SPARSITY = "sparsity: S2 / S1²"
THIRD = "S3 / √(S2 S2), with the next finer scale"
FOURTH = "S4 / S2, of the next finer scale"
CORRELATION = "correlation: S2 of the pair / √(S2 S2)"


def panels_of(means: Arrays, own_power: Array | None, settings: Settings, normalised: bool) -> list[Panel]:
    """Draw the `means` over orientation. A cross may have its `own_power`, ``[..., field, j]``."""
    if settings.nside:
        x_label, x = MULTIPOLE, settings.multipoles
    else:
        x_label, x = f"wavelength ({settings.scale_unit}s)", settings.wavelengths
    power = means["S2"]
    if "S3P" not in means:
        size = np.sqrt(abs(power))
        curves = {POWER: power, SPARSITY: power / means["S1"] ** 2} | _couplings(means, size, size)
    elif own_power is not None or normalised:
        powers = np.ones((2, settings.scales)) if own_power is None else own_power
        first, second = np.moveaxis(np.sqrt(powers), -2, 0)
        curves = {CORRELATION: power / (first * second)} | _couplings(means, first, second)
    else:  # compression has dropped the two fields' own powers
        curves = {POWER: power}
    return [
        Panel(title, x_label, x, curve[..., None, :], logarithmic=title == POWER)
        for title, curve in curves.items()
    ]


def _couplings(means: Arrays, first: Array, second: Array) -> Arrays:
    """Give ``[..., j]``: S3 and S4 of each scale with the next finer, over the two fields' root powers."""
    coarse = np.arange(1, first.shape[-1])
    fine = coarse - 1
    third = means["S3"].real[..., pair_row(coarse, fine), :].mean(axis=-1)
    fourth = means["S4"].real[..., triple_row(coarse, fine, fine), 0, :].mean(axis=-1)
    curves = {
        THIRD: third / (first[..., coarse] * second[..., fine]),
        FOURTH: fourth / (first * second)[..., fine],
    }
    return {title: np.insert(curve, 0, np.nan, axis=-1) for title, curve in curves.items()}
