"""Synthesise a sky, and show what was not fitted beside the target and a Gaussian surrogate.

python scripts/synthesis.py LSS_map_nside128.npy --nest -o synthesis.png
"""

import argparse

import healpy as hp
import numpy as np
from matplotlib.figure import Figure

import skyscat
from skyscat.report.sky import mollweide
from skyscat.simulate import phase_randomised
from skyscat.transforms import transformed

LEVELS = np.linspace(-3, 4, 36)
COLOURS = "black", "#d55e00", "#0072b2"


def minkowski(sky: skyscat.SkyMap, levels: np.ndarray) -> np.ndarray:
    """Give the area, boundary and Euler characteristic, per pixel, of the regions above each level.

    Pixels are the vertices of a mesh, whose edges join those that share a side. A face of the mesh
    is the four pixels around the northern corner of one.
    """
    pixels = np.arange(len(sky.values))
    around = hp.get_all_neighbours(sky.nside, pixels, nest=True)
    here, sides = sky.values, sky.values[around[::2]]
    corners = [sky.values[around[k : k + 3]].min(axis=0) for k in (0, 2, 4)]
    corners.append(sky.values[around[[6, 7, 0]]].min(axis=0))

    def above(values: np.ndarray) -> np.ndarray:
        return 1 - np.searchsorted(np.sort(values, axis=None), levels, side="right") / values.size

    area, edges, faces = above(here), above(np.minimum(here, sides)), above(np.minimum(here, corners))
    return np.array([area, 4 * (area - edges), area - 2 * edges + faces])


def draw(skies: dict[str, skyscat.SkyMap]) -> Figure:
    figure = Figure(figsize=(15, 10), layout="constrained")
    pictures, curves = figure.subfigures(2, height_ratios=(1, 2))
    panels, target = curves.subplots(2, 3).ravel(), skies["target"].values
    low, high = np.percentile(target, [0.5, 99.5])
    spectrum = hp.anafast(skies["target"].ring() - target.mean())
    for (name, sky), picture, colour in zip(skies.items(), pictures.subplots(1, 3), COLOURS, strict=True):
        mollweide(picture, sky, name, bar=False, vmin=low, vmax=high)
        standard = sky.with_values((sky.values - target.mean()) / target.std())
        power, style = hp.anafast(sky.ring() - sky.values.mean()), {"color": colour, "label": name}
        bands = np.unique(np.geomspace(2, len(power) - 1, 25).astype(int))
        panels[0].loglog(np.arange(2, len(power)), power[2:], linewidth=0.8, **style)
        panels[1].semilogx(bands, np.add.reduceat(power, bands) / np.add.reduceat(spectrum, bands), **style)
        panels[2].hist(
            standard.values, np.linspace(-5, 8, 80), histtype="step", density=True, log=True, **style
        )
        for panel, functional in zip(panels[3:], minkowski(standard, LEVELS), strict=True):
            panel.plot(LEVELS, functional, **style)
    titles = "power spectrum", "over the target's", "histogram", "area", "boundary", "Euler characteristic"
    for index, (panel, title) in enumerate(zip(panels, titles, strict=True)):
        panel.set(title=title, xlabel="multipole" if index < 2 else "level, in the target's deviations")
    panels[0].legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("map", help="a full sky")
    parser.add_argument("-o", "--output", default="synthesis.png")
    parser.add_argument("--nest", action=argparse.BooleanOptionalAction, help="if the file does not say")
    parser.add_argument("--nside", type=int)
    parser.add_argument("--transform", choices=["log", "asinh", "rank"])
    parser.add_argument("--iterations", type=int, default=300)
    options = parser.parse_args()

    target = skyscat.read_map(options.map, nest=options.nest, nside=options.nside)
    target = target.with_values(transformed(target.values, options.transform))
    made = skyscat.synthesize(target, iterations=options.iterations)
    skies = {"target": target, "synthesis": made, "Gaussian surrogate": phase_randomised(target, seed=0)}
    levels = target.values.mean() + target.values.std() * LEVELS
    wanted = minkowski(target, levels)
    print("errors of the area, boundary and Euler characteristic, in norm:")
    for name, sky in list(skies.items())[1:]:
        errors = np.linalg.norm(minkowski(sky, levels) - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
        print(f"  {name:20}" + "".join(f"{error:8.1%}" for error in errors))
    draw(skies).savefig(options.output, dpi=90)


if __name__ == "__main__":
    main()
