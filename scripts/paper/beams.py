"""Mach numbers from slices seen through elliptical beams (section 4.4.3; figure 10).

A beam is named by its deviation along the long axis, in pixels, and its aspect ratio.
"""

import functools
from collections.abc import Callable

import numpy as np
from common import CubeExperiment, Snapshot, joined, lda_axes, parser_for, plane_panel, run
from matplotlib.axes import Axes

from skyscat import simulate

BEAMS = [(2, 1), (2, 2), (4, 1), (4, 2), (4, 3)]
GRID = [(sigma, aspect) for sigma in (1, 2, 3, 4, 6) for aspect in (1, 1.5, 2, 3)]
DRAWN = 2  # slices of each test snapshot, for each beam of the grid


def beam_panel(points: np.ndarray, values: np.ndarray, label: str) -> Callable[[Axes], None]:
    def draw(axes: Axes) -> None:
        axes.figure.colorbar(axes.scatter(*points.T, 8, values, linewidths=0), label=label)
        axes.set(xlabel="first LDA axis", ylabel="second axis", title="WST, a grid of beams")

    return draw


def main(arguments: list[str] | None = None) -> None:
    options = parser_for(__doc__).parse_args(arguments)
    experiment, pooled = CubeExperiment("beams", options), {}
    descriptors = experiment.descriptors("WST", "ScatCov")

    def blurred(beam: tuple[float, float], images: np.ndarray) -> np.ndarray:
        return simulate.with_beam(images, beam[0], aspect=beam[1], periodic=True)

    def view(beam: tuple[float, float], snapshot: Snapshot) -> np.ndarray:
        return blurred(beam, experiment.images(snapshot))

    for name, descriptor in descriptors.items():
        sharp = experiment.each(experiment.images, descriptor.transform)
        seen = {beam: experiment.each(functools.partial(view, beam), descriptor.transform) for beam in BEAMS}
        for beam, samples in seen.items():
            experiment.score(f"beam {beam}, {name}", samples)
        experiment.score(
            f"trained without a beam, tested with {BEAMS[0]}, {name}", sharp, rest=seen[BEAMS[0]]
        )
        pooled[name] = experiment.score(f"all beams and none, {name}", joined([sharp, *seen.values()]))

    random, project = np.random.default_rng(options.seed), lda_axes(pooled["WST"].trained)
    few = np.concatenate(
        [random.choice(experiment.images(s), DRAWN) for s in experiment.snapshots if s.tested]
    )
    points = np.concatenate([project(descriptors["WST"].transform(blurred(beam, few))) for beam in GRID])
    sigmas, aspects = np.repeat(GRID, len(few), axis=0).T
    panels = beam_panel(points, sigmas, "deviation (pixels)"), beam_panel(points, aspects, "aspect ratio")
    experiment.draw(1, 3, [plane_panel(pooled["WST"]), *panels])


if __name__ == "__main__":
    run(main)
