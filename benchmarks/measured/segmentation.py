"""How often `segment` finds the regions of a sky, and no others."""

import functools
import itertools
from collections.abc import Callable

import healpy
import numpy as np
from common import CMB, CMB_MASK, CONVERGENCE, DATA, DUST, HITS, directions, latitudes, row
from numpy.random import Generator
from scipy.optimize import linear_sum_assignment
from scipy.spatial.transform import Rotation

import skyscat
from skyscat import simulate
from skyscat.arrays import Array
from skyscat.sphere import healpix, resampling

Kind = Callable[[int, Generator], Array]
SNAPSHOTS = "t2", "t3", "t4", "t5"
SIZES = "32/4,64/2,64/4,128/8"  # the nside of the sky, and of its cells


def lognormal(slope: float, contrast: float) -> Kind:
    return lambda n, random: simulate.lognormal_sky(n, slope=slope, contrast=contrast, seed=random).values


def gaussian(slope: float) -> Kind:
    return lambda n, random: simulate.gaussian_sky(n, slope=slope, contrast=0.3, seed=random).values


def counts(mean: float) -> Kind:
    return lambda n, random: random.poisson(mean * lognormal(2, 0.7)(n, random)).astype(float)


def noisy(kind: Kind, rms: float) -> Kind:
    return lambda n, random: kind(n, random) + random.normal(0, rms, 12 * n**2)


def turbulence(view: Callable[..., skyscat.SkyMap], radius: float, run: str = "*") -> Kind:
    def sky(nside: int, random: Generator) -> Array:
        paths = [p for t in SNAPSHOTS for p in sorted(DATA.glob(f"mhd/{run}_{t}.npz"))]
        cube = np.load(paths[random.integers(len(paths))])["density"].astype(float)
        turn = Rotation.random(rng=random).as_matrix()
        return view(cube, nside, radius, centre=random.uniform(0, 64, 3), rotation=turn).values

    return sky


def smoothed(nside: int, random: Generator) -> Array:
    """Give a lognormal sky under a beam of two pixels, with noise."""
    sky = healpy.reorder(lognormal(2.7, 1)(nside, random), n2r=True)
    sky = healpy.reorder(healpy.smoothing(sky, 2 * healpix.resolution(nside), iter=0), r2n=True)
    return sky + random.normal(0, 0.05, len(sky))


def sources(nside: int, random: Generator) -> Array:
    """Give a Gaussian sky with a source of Euclidean counts in one pixel of 300."""
    sky = gaussian(2.3)(nside, random)
    return sky + (random.random(len(sky)) < 1 / 300) * (1 + random.pareto(1.5, len(sky)))


shell = functools.partial(turbulence, simulate.shell_sky, 28)
UNIFORM = {
    "Gaussian, slope 1": gaussian(1),
    "Gaussian, slope 3": gaussian(3),
    "lognormal, slope 1.5, contrast 0.5": lognormal(1.5, 0.5),
    "lognormal, slope 2.5, contrast 5": lognormal(2.5, 5),
    "lognormal, slope 3.5, contrast 1": lognormal(3.5, 1),
    "counts, 1 a pixel": counts(1),
    "counts, 30 a pixel": counts(30),
    "MHD shells": shell(),
    "MHD columns": turbulence(functools.partial(simulate.column_sky, inner=20), 28),
    "lognormal with beam and noise": smoothed,
    "Gaussian with point sources": sources,
    "squared Gaussian": lambda n, random: (gaussian(2.2)(n, random) - 1) ** 2,
    "lognormal, averaged down": lambda n, random: (
        lognormal(2.8, 2)(2 * n, random).reshape(-1, 4).mean(axis=1)
    ),
    # The method was never adjusted to these. If it ever is, add new ones.
    "lognormal, slope 3.2, with noise *": noisy(lognormal(3.2, 1.5), 0.1),
    "squared Gaussian with noise *": noisy(lambda n, random: gaussian(2.8)(n, random) ** 2, 0.2),
    "MHD shells with noise *": noisy(shell(), 0.1),
    "overdensity, 5 counts a pixel *": lambda n, random: counts(5)(n, random) / 5 - 1,
    "three lensing bins *": lambda n, random: simulate.lognormal_bins(n, slope=2, seed=random),
    "I, Q and U *": lambda n, random: simulate.polarised_sky(n, seed=random),
}
STITCHED = {
    "slopes 1.5, 2.5": [lognormal(1.5, 1), lognormal(2.5, 1)],
    "contrasts 0.5, 3": [lognormal(2, 0.5), lognormal(2, 3)],
    "slopes 1, 2, 3": [lognormal(1, 1), lognormal(2, 1), lognormal(3, 1)],
    "two slopes by two contrasts": [lognormal(s, c) for s in (1.5, 3) for c in (0.2, 3)],
    "MHD, Mach 1 and 4": [shell("ms1.0_ma0.7"), shell("ms4.0_ma2.0")],
    "MHD, Mach 0.7, 2 and 4": [shell("ms0.7_ma2.0"), shell("ms2.0_ma0.7"), shell("ms4.0_ma2.0")],
}


def parsed(sizes: str) -> list[list[int]]:
    return [[int(nside) for nside in size.split("/")] for size in sizes.split(",")]


@functools.cache
def masks(nside: int) -> list[Array | None]:
    """Give no mask, a Galactic cut, Planck's common mask, and the soft hits of a ground-based survey."""
    read = [skyscat.read_mask(path).values for path in (CMB_MASK, HITS)]
    return [None, abs(latitudes(nside)) > 20, *(healpy.ud_grade(m, nside, order_in="NEST") for m in read)]


def stitch(kinds: list[Kind], nside: int, random: Generator) -> tuple[Array, Array]:
    """Give a sky of random regions, of unit deviation and at least 0.6 of an equal share, and its truth."""
    while True:
        centres = Rotation.random(len(kinds), rng=random).apply([0, 0, 1])
        truth = (directions(nside) @ centres.T).argmax(axis=1)
        if np.bincount(truth, minlength=len(kinds)).min() > 0.6 * len(truth) / len(kinds):
            break
    skies = [(sky - sky.mean()) / sky.std() for sky in (kind(nside, random) for kind in kinds)]
    return np.choose(truth, skies), truth


def agreement(first: Array, second: Array) -> float:
    """Give the share of pixels that have the same region, under the best pairing of the regions."""
    table = np.zeros((first.max() + 1, second.max() + 1))
    np.add.at(table, (first, second), 1)
    return float(table[linear_sum_assignment(table, maximize=True)].sum() / len(first))


def by_pixel(found: skyscat.Segmentation, vectors: Array) -> Array:
    return found.labels.data[healpix.containing(found.cells, vectors)]


def uniform(skies: int = 20, seed: int = 2, sizes: str = SIZES) -> None:
    """Print how many uniform skies are split. They take the masks in turn."""
    for number, (name, kind) in enumerate(UNIFORM.items()):
        split = []
        for nside, cells in parsed(sizes):
            random = np.random.default_rng([seed, number, nside, cells])
            turns = itertools.cycle(masks(nside)[: 4 if cells > 2 else 3])
            found = [
                skyscat.segment(kind(nside, random), next(turns), cells, nest=True, keep_zeros=True)
                for _ in range(skies)
            ]
            split.append(sum(each.count > 1 for each in found))
        row(name, *split)


def real() -> None:
    """Print the counts of two real uniform skies at each size, under each mask."""
    for name, path in {"convergence": CONVERGENCE, "CMB": CMB}.items():
        sky = skyscat.read_map(path)
        sizes = [(n, c) for n in (32, 64, 128, 256) for c in (2, 4, 8) if 8 * c <= n <= sky.nside]
        found = [
            skyscat.segment(sky, mask, cells, nside=nside, nest=True)
            for nside, cells in sizes
            for mask in masks(sky.nside)[: 4 if cells > 2 else 3]
        ]
        most = max(f.coherence for f in found)
        print(f"{name}: {sum(f.count > 1 for f in found)} of {len(found)} split; coherence up to {most:.2f}")


def stitched(skies: int = 20, seed: int = 2, sizes: str = SIZES) -> None:
    """Print how many stitched skies get the right count, and the share of their area that is right."""
    for number, (name, kinds) in enumerate(STITCHED.items()):
        columns = []
        for nside, cells in parsed(sizes):
            random = np.random.default_rng([seed, number, nside, cells])
            vectors, scores = directions(nside), []
            for _ in range(skies):
                sky, truth = stitch(kinds, nside, random)
                found = skyscat.segment(sky, cells=cells, nest=True)
                scores.append((found.count == len(kinds), agreement(by_pixel(found, vectors), truth)))
            right, area = np.sum(scores, axis=0)
            columns.append(f"{right:.0f}, {area / skies:.0%}")
        row(name, *columns)


def bands(skies: int = 20, seed: int = 2) -> None:
    """Print how often a band about the equator, where the grid has an effect of its own, is found."""
    random, vectors = np.random.default_rng(seed), directions(64)
    for latitude in (10, 15, 20, 30, 42):
        truth, scores = (abs(vectors[:, 2]) < np.sin(np.radians(latitude))).astype(int), []
        for _ in range(skies):
            sky = np.choose(truth, [kind(64, random) for kind in STITCHED["slopes 1.5, 2.5"]])
            found, forced = (skyscat.segment(sky, count=count, nest=True) for count in (None, 2))
            scores.append((found.count == 2, agreement(by_pixel(forced, vectors), truth)))
        right, area = np.sum(scores, axis=0)
        print(f"within {latitude} degrees: {right:.0f} found; with count=2, {area / skies:.0%} is right")


def turned(skies: int = 20, seed: int = 2) -> None:
    """Print how well the regions of a sky agree with those of the same sky, turned on the grid."""
    random, vectors = np.random.default_rng(seed), directions(32)
    maps = {
        "slopes 1, 2, 3": stitch(STITCHED["slopes 1, 2, 3"], 256, random)[0],
        "dust": skyscat.read_map(DUST).values,
    }
    for name, sky in maps.items():
        found = []
        for turn in Rotation.random(skies, rng=random).as_matrix():
            # Each is averaged down after the turn, which hides most of the interpolation.
            own = skyscat.segment(resampling.rotated(sky, None, 256, turn)[0], nside=128, nest=True)
            found.append(by_pixel(own, vectors @ turn.T))
        shares = [agreement(*pair) for pair in itertools.combinations(found, 2)]
        counted = np.bincount([labels.max() + 1 for labels in found])[1:]
        print(f"{name}: skies of 1, 2... regions {counted}; pairs agree over {np.mean(shares):.0%}")


PARTS = uniform, real, stitched, bands, turned
