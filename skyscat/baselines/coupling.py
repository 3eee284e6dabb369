"""The window of a mask, which its support keeps."""

from skyscat.baselines.support import Support
from skyscat.sphere import healpix
from skyscat.sphere.spectra import Window, band_means

__all__ = ["Window", "band_means", "window_of"]


def window_of(support: Support, edges: list[int]) -> Window:
    """Give the window of a mask, which its support keeps."""
    nside = healpix.nside_of(support.shape[0])
    return support.once(("window", *edges), lambda: Window(support.weights, nside, edges))
