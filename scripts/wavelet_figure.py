"""Draw the sphere's wavelets and their windows, for docs/definitions.md.

python scripts/wavelet_figure.py docs/images/wavelets.png
"""

import argparse
from pathlib import Path

import healpy as hp
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import skyscat
from skyscat.report.figures import colours, deliver
from skyscat.scattering.geometry.rings import rings_of
from skyscat.scattering.geometry.wavelets import wavelet_weights

NSIDE = 64
SCALES = 4
STYLES = {"sharp": "-", "uniform": ":"}
PLACE = 20, 10  # the longitude and latitude of the stencil that is drawn


def draw_stencil(real: Axes, imaginary: Axes, wavelet: str) -> None:
    """Paint each pixel with its weight in the wavelet whose waves run from north to south."""
    rings = rings_of(NSIDE)
    centre = hp.ang2pix(NSIDE, *PLACE, lonlat=True)
    _, taps, weights = wavelet_weights(rings, *rings.locate(np.array([centre])), wavelet, 3, 4, "float64", 0)
    longitude, latitude = hp.pix2ang(NSIDE, centre, lonlat=True)
    offsets = np.linspace(-3.6, 3.6, 400) * np.degrees(hp.nside2resol(NSIDE))
    pixels = hp.ang2pix(NSIDE, longitude - offsets, latitude - offsets[:, None], lonlat=True)
    limit = abs(weights).max()
    for axes, part, name in ((real, 0, "real"), (imaginary, 1, "imaginary")):
        sky = np.zeros(hp.nside2npix(NSIDE))
        sky[taps[0]] = weights[0, :, part]
        axes.imshow(sky[pixels], cmap="RdBu_r", vmin=-limit, vmax=limit)
        axes.set_title(f"{wavelet}, {name} part")
        axes.set_axis_off()


def draw_windows(windows: Axes, shares: Axes, wavelet: str) -> None:
    """Plot every scale's window, and where the finest scale's S2 comes from on a dust-like sky."""
    ell = np.arange(2, 3 * NSIDE)
    c = skyscat.ScatCov(wavelet=wavelet, scales=SCALES)(skyscat.simulate.gaussian_sky(NSIDE, seed=0))
    window = c.window(ell)
    for j, colour in enumerate(colours(SCALES)):
        windows.semilogx(ell, window[j] / window[j].max(), STYLES[wavelet], color=colour)
        if wavelet == "sharp":
            windows.text(c.multipoles[j], 1.03, f"j = {j}", color=colour, ha="center")
    power = window[0] * (2 * ell + 1) * ell**-3.0
    shares.semilogx(ell, np.cumsum(power) / power.sum(), STYLES[wavelet], color=colours(1)[0], label=wavelet)


def draw(figure: Figure) -> None:
    figure.set_size_inches(8.6, 5.2)
    axes = figure.subplot_mosaic("abcd;eeff", height_ratios=[1, 1.35])
    for wavelet, (real, imaginary) in zip(STYLES, ("ab", "cd"), strict=True):
        draw_stencil(axes[real], axes[imaginary], wavelet)
        draw_windows(axes["e"], axes["f"], wavelet)
    axes["e"].set(xlabel="multipole l", ylabel="window, over its peak", ylim=(0, 1.12))
    axes["f"].set(xlabel="multipole l", ylabel="share of S2 at j = 0 from below l", ylim=(0, 1.12))
    axes["f"].legend(title="C_l ∝ l⁻³", loc="upper left")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    deliver(draw, parser.parse_args().path, overwrite=True)
