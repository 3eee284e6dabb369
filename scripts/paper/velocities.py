"""The 3D WST in density and in position-position-velocity space (sections 4.3 and 4.4.1; figure 8).

The line of sight is x. Each spectral cube's channels span its own velocities, so their spread
does not give the Mach number away.
"""

from collections.abc import Callable

import numpy as np
from common import CubeExperiment, Snapshot, confusion_panel, image_panel, parser_for, plane_panel, run, tiles

import skyscat
from skyscat import simulate
from skyscat.baselines.descriptor import Baseline

WIDEST_BLOCK = 64


def with_zeros(descriptor: Baseline) -> Callable[[np.ndarray], np.ndarray]:
    """Give features for which zeros are data: a channel is empty where no gas has its velocity."""
    return lambda fields: descriptor(fields, keep_zeros=True).features()


def main(arguments: list[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument(
        "--thermal-width", type=float, default=0, help="of the line, in units of the velocity"
    )
    options = parser.parse_args(arguments)
    experiment = CubeExperiment("velocities", options)
    block = min(experiment.side // 2, WIDEST_BLOCK)
    solid = skyscat.WST3D(block.bit_length() - 2, periodic=True)

    def spectra(snapshot: Snapshot, channels: int = experiment.side) -> np.ndarray:
        cubes = snapshot.density(), snapshot.velocity()
        return simulate.ppv_cube(*cubes, channels=channels, thermal_width=options.thermal_width)

    def planes(snapshot: Snapshot) -> np.ndarray:
        images = experiment.planes(spectra(snapshot))
        return images[np.ptp(images, axis=(1, 2)) > 0]

    def blocks(snapshot: Snapshot) -> np.ndarray:
        return tiles(spectra(snapshot, block), block, 3)

    density = experiment.each(lambda snapshot: tiles(snapshot.density(), block, 3), solid.transform)
    scores = [experiment.score("density blocks, 3D WST", density)]
    experiment.score("PPV planes, WST", experiment.each(planes, with_zeros(experiment.descriptors()["WST"])))
    scores.append(experiment.score("PPV blocks, 3D WST", experiment.each(blocks, with_zeros(solid))))
    example, middle = spectra(experiment.example) ** 0.4, experiment.side // 2
    pictures = (
        image_panel(example[middle], "the central velocity channel"),
        image_panel(example[:, middle], "velocity (upwards) against position"),
    )
    panels = [
        (picture, confusion_panel(s), plane_panel(s)) for picture, s in zip(pictures, scores, strict=True)
    ]
    experiment.draw(2, 3, [*panels[0], *panels[1]])


if __name__ == "__main__":
    run(main)
