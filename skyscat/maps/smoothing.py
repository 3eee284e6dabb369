"""A Gaussian beam on a `Field`, whatever its grid."""

import numpy as np

from skyscat.arrays import Array
from skyscat.maps.channel import Channel
from skyscat.maps.fields import Field
from skyscat.sphere import healpix, smoothing


def smoothed(field: Field, fwhm: float, *, roughly: bool = False) -> Field:
    """Smooth one field by a Gaussian whose FWHM is `fwhm` pixels. NaN is not read, and stays NaN.

    A sky must be NESTED. `roughly` is as for `skyscat.sphere.smoothing.smoothed`.
    """
    grid = field.grid

    def of_channel(channel: Channel) -> list[Array]:
        if not grid.nside:
            return [_on_flat_grid(values, fwhm / smoothing.FWHM_PER_SIGMA) for values in channel.components]
        values = np.stack(channel.components) if channel.spin else channel.components[0]
        if not np.isnan(values).all():
            angle = float(fwhm) * healpix.resolution(grid.nside)
            values = smoothing.smoothed(values, angle, grid.pixels, grid.nside, roughly=roughly)
        return list(np.atleast_2d(values))

    return field.mapped(of_channel) if fwhm else field


def without_pits(changed: Field, original: Field) -> Field:
    """Raise each scalar that was positive to at least the least value it had, so that it has a logarithm."""
    least = {c.name: np.fmin.reduce(c.components[0], axis=None) for c in original.channels if not c.spin}
    floors = {name: value for name, value in least.items() if value > 0}
    return changed.mapped(
        lambda c: [c.components[0].clip(floors[c.name])] if c.name in floors else c.components
    )


def _on_flat_grid(values: Array, sigma: float) -> Array:
    from scipy.ndimage import gaussian_filter

    present = ~np.isnan(values)
    total = gaussian_filter(np.where(present, values, 0).astype(float), sigma)
    if present.all():
        return np.asarray(total)
    return np.asarray(total / np.where(present, gaussian_filter(present.astype(float), sigma), np.nan))
