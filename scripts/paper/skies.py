"""Mach numbers from all-sky views inside the cubes, by the default SkyClassifier.

Observers stand at random places, and see a shell, or the column out to it, half a box away.
"""

import numpy as np
from common import CubeExperiment, matrix_panel, parser_for, run

import skyscat
from skyscat import simulate
from skyscat.errors import about, check_count
from skyscat.report.sky import mollweide

CUT = 20  # degrees from the plane


def main(arguments: list[str] | None = None) -> None:
    parser = parser_for(__doc__, planar=False)
    parser.add_argument("--observers", type=int, default=32, help="in each cube")
    parser.add_argument("--nside", type=int, help="default: half the side, for pixels about a voxel wide")
    parser.add_argument("--columns", action="store_true", help="sum along the line of sight")
    options = parser.parse_args(arguments)
    experiment = CubeExperiment("column_skies" if options.columns else "skies", options)
    view, radius = simulate.column_sky if options.columns else simulate.shell_sky, experiment.side // 2
    random, count = np.random.default_rng(options.seed), check_count("--observers", options.observers, 1)
    maps, owners = {False: [], True: []}, {False: [], True: []}
    for snapshot in experiment.snapshots:
        with about(snapshot.path):
            cube = snapshot.density()
        for centre in random.uniform(0, experiment.side, (count, 3)):
            maps[snapshot.tested].append(view(cube, options.nside or radius, radius, centre=centre))
            owners[snapshot.tested].append(snapshot)
    labels, truth = (np.array([s.label for s in owners[tested]]) for tested in (False, True))
    groups, example = [s.group for s in owners[False]], maps[False][-1]

    panels = [lambda axes: mollweide(axes, example, f"a sky of {experiment.example.label}", bar=False)]
    for name, mask in {"whole sky": None, f"{CUT} deg cut": skyscat.galactic_cut(example, CUT)}.items():
        for contrast in (False, True):
            model = skyscat.SkyClassifier(skyscat.ScatCov(contrast=contrast))
            guesses = model.fit(maps[False], labels, mask=mask, groups=groups).predict(maps[True])
            validated = model.held_out_.accuracy if model.held_out_ else np.nan
            accuracy = np.mean(guesses == truth)
            experiment.record(
                name + ", with contrast" * contrast, len(model.feature_names_), validated, accuracy
            )
            if not contrast:
                panels.append(matrix_panel(name, truth, guesses))
    experiment.draw(1, 3, panels)


if __name__ == "__main__":
    run(main)
