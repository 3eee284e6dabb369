"""How the accuracy of WST-LDA depends on the scales that it sees (section 4.3; figure 7).

The largest scale is lowered by cutting images and cubes to a side of 2^j. The smallest is raised by
binning images by 2^j; tiling those back to full size keeps the number of coefficients constant.
"""

import functools

import numpy as np
from common import CubeExperiment, Snapshot, parser_for, run, tiles
from matplotlib.axes import Axes

import skyscat
from skyscat.report.figures import colours

LEAST_OCTAVES = 3
MOST_BLOCKS = 8  # of each cube
MOST_OCTAVES_3D = 6


def main(arguments: list[str] | None = None) -> None:
    experiment = CubeExperiment("scales", parser_for(__doc__, planar=False).parse_args(arguments))
    top, curves = experiment.octaves, {}

    def cut(j: int, snapshot: Snapshot) -> np.ndarray:
        return experiment.images(snapshot)[:, : 2**j, : 2**j]

    def binned(j: int, snapshot: Snapshot) -> np.ndarray:
        side = experiment.side >> j
        return experiment.images(snapshot).reshape(-1, side, 2**j, side, 2**j).mean(axis=(2, 4))

    def tiled(j: int, snapshot: Snapshot) -> np.ndarray:
        return np.tile(binned(j, snapshot), (2**j, 2**j))

    def blocks(j: int, snapshot: Snapshot) -> np.ndarray:
        every = tiles(snapshot.density(), 2**j, 3)
        return every[np.linspace(0, len(every) - 1, min(len(every), MOST_BLOCKS)).astype(int)]

    # As in the paper, every piece counts as periodic.
    planar = functools.partial(skyscat.WST2D, periodic=True)
    sizes, bins = range(LEAST_OCTAVES, top + 1), range(top - LEAST_OCTAVES + 1)
    cases = [("images cut to 2^j", cut, j, planar(j - 1)) for j in sizes]
    cases += [("images binned by 2^j", binned, j, planar(top - j - 1)) for j in bins]
    cases += [("binned and tiled", tiled, j, planar(top - 1)) for j in bins]
    cases += [
        ("cubes cut to 2^j", blocks, j, skyscat.WST3D(j - 1, periodic=True))
        for j in sizes
        if j <= MOST_OCTAVES_3D
    ]
    for name, view, j, descriptor in cases:
        # Every value of a tiled image repeats, and none is fill.
        describe = functools.partial(descriptor.transform, keep_zeros=True)
        samples = experiment.each(functools.partial(view, j), describe)
        curves.setdefault(name, {})[j] = experiment.score(f"{name}, j = {j}", samples).accuracy

    def draw(axes: Axes) -> None:
        for (name, curve), marker, colour in zip(curves.items(), "^osv", colours(4), strict=True):
            axes.plot(list(curve), list(curve.values()), marker=marker, color=colour, label=name)
        axes.set(xlabel="j", ylabel="accuracy", ylim=(0, 1), xticks=range(top + 1))
        axes.legend(loc="lower left")

    experiment.draw(1, 1, [draw])


if __name__ == "__main__":
    run(main)
