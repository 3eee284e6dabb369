"""The axis across which a slice was cut, from its density alone (section 4.5; figure 11).

The mean magnetic field is along x, so y and z are alike. "x or not" counts them as one answer.
"""

import fnmatch

import numpy as np
from common import CubeExperiment, confusion_panel, parser_for, plane_panel, run

from skyscat import InputError


def main(arguments: list[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument(
        "--sub-alfvenic",
        nargs="+",
        default=["*ma0.*", "b1p*"],
        metavar="PATTERN",
        help="the labels of such runs",
    )
    options = parser.parse_args(arguments)
    experiment, panels = CubeExperiment("field_direction", options), []
    runs = {snapshot.label for snapshot in experiment.snapshots}
    strong = [label for pattern in options.sub_alfvenic for label in fnmatch.filter(runs, pattern)]
    if not 0 < len(set(strong)) < len(runs):
        raise InputError(f"--sub-alfvenic must match some but not all of {', '.join(sorted(runs))}")
    samples = experiment.each(experiment.images, experiment.descriptors()["WST"].transform)
    cubes = len(experiment.snapshots)
    axes = np.tile(np.repeat(list("xyz"), len(samples.labels) // cubes // 3), cubes)
    below = np.isin(samples.labels, strong)
    for name, chosen in {"sub-Alfvenic": below, "super-Alfvenic": ~below}.items():
        score = experiment.score(f"{name}, three axes", samples._replace(labels=axes).where(chosen))
        right = (score.guesses == "x") == (score.judged.labels == "x")
        experiment.record(f"{name}, x or not", samples.features.shape[1], np.nan, right.mean())
        panels += [confusion_panel(score), plane_panel(score)]
    experiment.draw(2, 2, panels)


if __name__ == "__main__":
    run(main)
