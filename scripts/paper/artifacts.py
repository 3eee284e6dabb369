"""Mach numbers from slices with stripes or with missing regions (section 4.4.2; figure 9).

Training and test images are spoilt alike. The paper fills gaps with the bottom of the image's
range; skyscat can also leave them out.
"""

import functools

import numpy as np
from common import CubeExperiment, Snapshot, confusion_panel, image_panel, parser_for, run

from skyscat import simulate


def with_filled_gaps(images: np.ndarray, *, seed: np.random.Generator) -> np.ndarray:
    gappy = simulate.with_gaps(images, seed=seed)
    return np.where(np.isnan(gappy), images.min(axis=(-2, -1), keepdims=True), gappy)


ARTIFACTS = {
    "stripes": simulate.with_stripes,
    "gaps, filled": with_filled_gaps,
    "gaps, masked": simulate.with_gaps,
}


def main(arguments: list[str] | None = None) -> None:
    options = parser_for(__doc__).parse_args(arguments)
    experiment, pictures, matrices = CubeExperiment("artifacts", options), [], []

    def spoilt(kind: str, snapshot: Snapshot) -> np.ndarray:
        random = np.random.default_rng([options.seed, experiment.snapshots.index(snapshot)])
        return ARTIFACTS[kind](experiment.images(snapshot), seed=random)

    # Unfitted, they give NaN for a scale that the gaps leave no room for, and the LDA leaves it out.
    descriptors = experiment.descriptors("WST", "ScatCov")
    transforms = {name: functools.partial(d.transform, keep_zeros=True) for name, d in descriptors.items()}
    for kind in ARTIFACTS:
        scores = [
            experiment.score(f"{kind}, {name}", experiment.each(functools.partial(spoilt, kind), transform))
            for name, transform in transforms.items()
        ]
        pictures.append(image_panel(spoilt(kind, experiment.example)[0], kind))
        matrices.append(confusion_panel(scores[0]))
    experiment.draw(2, len(ARTIFACTS), pictures + matrices)


if __name__ == "__main__":
    run(main)
