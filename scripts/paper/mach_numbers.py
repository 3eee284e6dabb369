"""Mach numbers from slices of density and from cumulative sums (section 4.2; figures 6 and 13).

Each descriptor is also scored with the contrast, log(deviation / mean), as one more feature.
"""

import functools

import numpy as np
from common import CubeExperiment, confusion_panel, parser_for, plane_panel, run

from skyscat import simulate

VIEWS = {"slices": simulate.slices, "sums": simulate.cumulative_sums}


def contrast(images: np.ndarray) -> np.ndarray:
    return np.log(images.std(axis=(1, 2)) / images.mean(axis=(1, 2)))[:, None]


def main(arguments: list[str] | None = None) -> None:
    experiment, panels = CubeExperiment("mach_numbers", parser_for(__doc__).parse_args(arguments)), []
    for kind, view in VIEWS.items():
        images = functools.partial(experiment.images, view=view)
        contrasts, scores = experiment.each(images, contrast).features, []
        for name, descriptor in experiment.descriptors().items():
            samples = experiment.each(images, descriptor.transform)
            scores.append(experiment.score(f"{kind}, {name}", samples))
            extended = samples._replace(features=np.c_[samples.features, contrasts])
            experiment.score(f"{kind}, {name}, with contrast", extended)
            if name == "ScatCov":
                formulas = descriptor.fit(images(experiment.example)).table_.formulas
                wavelets = samples.features[:, formulas != "texture"]
                experiment.score(f"{kind}, {name}, without texture", samples._replace(features=wavelets))
        panels += [*map(confusion_panel, scores), *map(plane_panel, scores)]
    experiment.draw(4, len(panels) // 4, panels)


if __name__ == "__main__":
    run(main)
