"""The errors of `Moments`, `Peaks` and `Minkowski`."""

import healpy
import numpy as np
from common import row
from scipy import ndimage

import skyscat

HEIGHTS = np.arange(-3, 3.1, 0.25)
SQUARE_DEGREES = np.degrees(1) ** 2  # in a steradian


def peer(nside: int) -> None:
    """Compare one scale with Pynkowski, a clone of github.com/javicarron/pynkowski on the PYTHONPATH."""
    import pynkowski

    noise = np.random.default_rng(0).standard_normal(12 * nside**2)
    sky = healpy.smoothing(noise, sigma=3 * healpy.nside2resol(nside))
    sky -= sky.mean()
    options = {"heights": HEIGHTS, "nest": False}

    def their_functionals() -> list[np.ndarray]:
        field = pynkowski.Healpix(sky.copy())
        return [one(field, HEIGHTS, verbose=False) for one in (pynkowski.V0, pynkowski.V1, pynkowski.V2)]

    def their_extrema() -> list[np.ndarray]:
        field = pynkowski.Healpix(sky.copy())
        edges = np.r_[-99, (HEIGHTS[1:] + HEIGHTS[:-1]) / 2, 99]
        return [np.histogram(heights, edges)[0] for heights in (field.maxima_list(), field.minima_list())]

    def our_functionals() -> list[np.ndarray]:
        found = skyscat.Minkowski(scales=1, **options)(sky)
        # V2 integrates the boundary's curvature, and leaves out that of the sphere.
        curvature = found.euler[0] * SQUARE_DEGREES - found.area[0] / (2 * np.pi)
        return [found.area[0], found.length[0] * np.degrees(1) / 4, curvature]

    def our_extrema() -> list[np.ndarray]:
        found = skyscat.Peaks(scales=1, **options)(sky)
        return [density[0] * 4 * np.pi * SQUARE_DEGREES for density in (found.peaks, found.minima)]

    for kind, ours, theirs in [
        (skyscat.Minkowski, our_functionals, their_functionals),
        (skyscat.Peaks, our_extrema, their_extrema),
    ]:
        gaps = ", ".join(
            f"{abs(a - b).max() / abs(b).max():.2%}" for a, b in zip(ours(), theirs(), strict=True)
        )
        row(kind.__name__, nside, gaps)


def errors() -> None:
    """Print ratios by scale: to the closed forms, and of masked images to whole ones."""
    random, width = np.random.default_rng(0), 1.5
    images = ndimage.gaussian_filter(random.standard_normal((60, 256, 256)), (0, width, width), mode="wrap")
    centres = np.ones((256, 256))
    centres[tuple(random.integers(256, size=(2, 30)))] = 0
    masks = {"round holes": ndimage.distance_transform_edt(centres) > 12}
    masks["scattered holes"] = random.random((256, 256)) > 0.2

    def measured(mask: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        kinds = skyscat.Moments, skyscat.Peaks, skyscat.Minkowski
        m, p, f = (
            kind("2d", scales=4, heights=[-1, 0, 1], periodic=True)(images, mask=mask).mean()
            for kind in kinds
        )
        found = m.second[:, 0], p.peaks.sum(axis=1), f.length[:, 1], f.euler[:, 2] - f.euler[:, 0]
        return np.array(found), m.fwhm

    whole, fwhm = measured(None)
    slope = 1 / (2 * (width**2 + (fwhm**2 - fwhm[0] ** 2) / (8 * np.log(2))))
    theory = [slope / (2 * np.pi), slope / (2 * np.sqrt(3) * np.pi), np.sqrt(slope) / 2]
    theory.append(2 * np.exp(-0.5) * slope / (2 * np.pi) ** 1.5)
    ratios = {"closed forms": whole / theory}
    ratios |= {f"{name} over {1 - m.mean():.0%}": measured(m)[0] / whole for name, m in masks.items()}
    row("", "variance", "peaks", "length", "Euler characteristic")
    for name, columns in ratios.items():
        row(name, *(", ".join(f"{100 * (ratio - 1):+.0f}" for ratio in column) for column in columns))


PARTS = errors, peer
