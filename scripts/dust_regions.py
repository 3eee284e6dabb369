"""Draw the regions of Planck's dust for the README, and compare them with those of HI4PI's hydrogen.

python scripts/dust_regions.py DUST.fits HI.fits docs/images/dust-regions.jpg
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy.spatial.transform import Rotation
from sklearn.metrics import adjusted_rand_score

import skyscat
from skyscat.report.figures import deliver
from skyscat.report.regions import add_legend, draw_regions
from skyscat.report.sky import mollweide
from skyscat.report.words import traits
from skyscat.sphere import healpix

TURNS = 1000


def compare(dust: skyscat.Segmentation, hydrogen: skyscat.Segmentation) -> None:
    """Print their agreement, beside what it would be with one of them turned at random."""
    directions, random = healpix.vectors(16, np.arange(healpix.count(16))), np.random.default_rng(0)

    def agreement(turn: Rotation) -> float:
        first = dust.labels.data[healpix.containing(dust.cells, directions)]
        second = hydrogen.labels.data[healpix.containing(hydrogen.cells, turn.apply(directions))]
        return adjusted_rand_score(first, second)

    found = agreement(Rotation.identity())
    print(f"adjusted Rand index {found:.2f}")
    turns = {
        "any way": Rotation.random(TURNS, rng=random),
        "about the Galactic pole": Rotation.from_rotvec(random.uniform(0, 2 * np.pi, (TURNS, 1)) * [0, 0, 1]),
    }
    for name, rotations in turns.items():
        chance = np.array([agreement(turn) for turn in rotations])
        print(f"turned {name}: {chance.mean():.2f} on average; {(chance >= found).sum()} of {TURNS} reach it")


def main(dust_path: str, hydrogen_path: str, picture: str) -> None:
    sky = skyscat.read_map(dust_path).rotated("galactic")
    dust, hydrogen = skyscat.segment(sky), skyscat.segment(skyscat.read_map(hydrogen_path, frame="galactic"))
    for name, found in (("dust", dust), ("HI", hydrogen)):
        print(f"{name}: {found.findings()[0]}; coherence {found.coherence:.2f}")
    for region in dust.classes:
        print(f"region {region} of the dust:", *traits(dust, region), sep="\n  ")
    compare(dust, hydrogen)

    def draw(figure: Figure) -> None:
        figure.set_size_inches(12, 3.3)
        left, right = figure.subplots(1, 2)
        mollweide(left, sky, "Planck dust, E(B-V)", bar=False)
        add_legend(figure, draw_regions(right, dust.named(), 0, dust.footprint(), "its regions"))

    deliver(draw, picture, overwrite=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
