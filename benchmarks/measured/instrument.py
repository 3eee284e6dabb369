"""Measure how verdicts survive an instrument or a distance that the training did not know.

CUBES is a folder of MHD cubes with a catalog.csv, as in docs/comparison.md. Each of 20 observers in a
cube sees a shell at nside 32, scaled to unit deviation. The last two snapshots are the test.
With --rehearse they stay unread, and the last of the others is judged.
"""

import functools
import tempfile
import warnings
from pathlib import Path

import numpy as np
from scipy.ndimage import map_coordinates
from scipy.spatial.transform import Rotation

import skyscat
from skyscat import ScatCov, SkyClassifier, SkyMap, simulate
from skyscat.sphere.smoothing import smoothed

NSIDE, RADIUS, OBSERVERS = 32, 32, 20
RADII = (16, 20, 24, 28, 32, 40, 48, 56, 64)
PIXEL = 110  # arcminutes
RANGES = {"beam": (0, 330), "noise": (0, 0.15)}


class Skies:
    """The shells of the training and of the test, and the latter's through other instruments."""

    def __init__(self, folder, rehearse):
        catalog, random = skyscat.read_catalog(folder / "catalog.csv"), np.random.default_rng(0)
        times = sorted(set(catalog.groups))
        tested = times[-3:-2] if rehearse else times[-2:]
        self.training, self.labels, self.groups, self.views, self.truth = [], [], [], [], []
        self.trained_on = {}
        for path, label, group in zip(catalog.paths, catalog.labels, catalog.groups, strict=True):
            centres = random.uniform(0, 2 * RADIUS, (OBSERVERS, 3))
            if group > tested[-1]:
                continue
            cube = skyscat.read_cube(path, hdu="density")
            if group in tested:
                self.views += [(cube, centre) for centre in centres]
                self.truth += [label] * OBSERVERS
            else:
                self.trained_on[path.resolve(), label, group] = cube
                self.training += [view(cube, centre) for centre in centres]
                self.labels += [label] * OBSERVERS
                self.groups += [group] * OBSERVERS

    def fit(self, mask=None, **options):
        """Train a classifier."""
        return SkyClassifier(**options).fit(self.training, self.labels, groups=self.groups, mask=mask)

    @functools.cache  # noqa: B019
    def seen(self, beam=0, nside=NSIDE, look=simulate.shell_sky, radius=RADIUS):
        """Give the test skies through a beam, in pixels."""
        if not beam:
            return [view(cube, centre, nside, look, radius) for cube, centre in self.views]
        return [sky.with_values(smoothed(sky.values, np.radians(beam * PIXEL / 60))) for sky in self.seen()]

    def observed(self, beam, noise):
        """Give them with noise too."""
        random = np.random.default_rng(1)
        return [
            sky.with_values(sky.values + random.normal(0, noise, 12 * NSIDE**2)) for sky in self.seen(beam)
        ]

    def report(self, name, model, skies, mask=None):
        """Print a model's scores, and the instrument that it finds."""
        verdict = model.classify(skies, mask=mask)
        right = (self.truth == verdict.labels.T).T
        misled = ~right & (verdict.probabilities.max(axis=-1) > 0.9) & ~verdict.unlike
        print(
            f"  {name:44}{right.mean():7.1%} right{misled.mean():7.1%} misled"
            f"{verdict.unlike.mean():7.1%} flagged"
            f"   beam {np.nanmedian(verdict.beam) / PIXEL:.2f} +- {np.nanstd(verdict.beam) / PIXEL:.2f}"
            f"   noise {np.nanmedian(verdict.noise):.3f} +- {np.nanstd(verdict.noise):.3f}"
            f"   distance {np.nanmedian(verdict.apparent['distance']):.2f}",
            flush=True,
        )


def view(cube, centre, nside=NSIDE, look=simulate.shell_sky, radius=RADIUS):
    sky = look(cube, nside, radius, centre=centre)
    return sky.with_values(sky.values / sky.values.std())


def image(cube, radius, random):
    """Cut a plane of 64 x 64 pixels at random, with pixels as large as those of a shell of that radius."""
    steps = (np.indices((64, 64)).reshape(2, -1) - 32) * radius / RADIUS
    axes = Rotation.from_quat(random.normal(size=4)).as_matrix()[:, :2]
    values = map_coordinates(cube, random.uniform(0, 64, (3, 1)) + axes @ steps, float, 1, "grid-wrap")
    return values.reshape(64, 64) / values.std()


def default(skies, exact=False):
    """Score the default model. Beams are in pixels. "Misled" is wrong at p > 0.9 and not flagged."""
    model = skies.fit(exact=exact)
    print(f"  {model.held_out_}")
    skies.report("clean", model, skies.seen())
    skies.report("a pixel window: nside 64, averaged down", model, skies.seen(nside=2 * NSIDE))
    turned = [SkyMap(sky.rotated("icrs").values, nest=True) for sky in skies.seen()]
    skies.report("a rotation", model, turned)
    skies.report("columns, not shells", model, skies.seen(look=simulate.column_sky))
    for beam in (0, 1, 1.5, 2, 3):
        for noise in (0, 0.02, 0.05, 0.1, 0.15)[not beam :]:
            skies.report(f"beam {beam}, noise {noise}", model, skies.observed(beam, noise))


def exact(skies):
    """Do the same with exact=True."""
    default(skies, exact=True)


def ranges(skies):
    """Score a model of beams to 330 arcmin and noise to 0.15, and models that are told the truth."""
    model = skies.fit(**RANGES)
    print(f"  {model.held_out_}")
    for beam, noise in [(0, 0), (0, 0.02), (0, 0.15), (1, 0.05), (2, 0), (2, 0.05), (3, 0.1), (3, 0.15)]:
        observed = skies.observed(beam, noise)
        skies.report(f"beam {beam}, noise {noise}", model, observed)
        skies.report("    told the truth", skies.fit(beam=beam * PIXEL, noise=noise, exact=True), observed)
    for beam, noise in [(5, 0.05), (1, 0.3)]:
        skies.report(f"outside: beam {beam}, noise {noise}", model, skies.observed(beam, noise))


def cells(skies):
    """Score the twelve base pixels of each sky."""
    for name, options in {"default": {}, "alone": {"neighbours": False}}.items():
        model = skies.fit(cells=1, **options)
        print(f"  {name}: {model.held_out_}")
        for beam, noise in [(0, 0), (1, 0.02), (2, 0), (3, 0), (0, 0.15), (3, 0.15)]:
            skies.report(f"beam {beam}, noise {noise}", model, skies.observed(beam, noise))
        skies.report("columns, not shells", model, skies.seen(look=simulate.column_sky))
        skies.report(
            "under a 30 degree cut", model, skies.seen(), skyscat.galactic_cut(skies.training[0], 30)
        )


def distance(skies):
    """Score shells and images at other radii than the training's, and a model of radii from 20 to 52."""
    with tempfile.TemporaryDirectory() as folder:
        cubes = Path(folder, "cubes.csv")
        np.savetxt(cubes, list(skies.trained_on), "%s", ",", header="path,label,group")
        rows = skyscat.read_catalog(simulate.write_views(folder, cubes, distance=(20, 52), count=30))
        ranged = SkyClassifier().fit(rows.paths, rows.labels, groups=rows.groups)
    for name, model in {"whole": skies.fit(), "cells=1": skies.fit(cells=1), "20 to 52": ranged}.items():
        for radius in RADII:
            skies.report(f"{name}, radius {radius}", model, skies.seen(radius=radius))
    random = np.random.default_rng(0)
    images = [image(cube, RADIUS, random) for cube in skies.trained_on.values() for _ in range(OBSERVERS)]
    model = SkyClassifier(ScatCov("2d")).fit(images, skies.labels, groups=skies.groups)
    for radius in RADII:
        skies.report(f"images, radius {radius}", model, [image(c, radius, random) for c, _ in skies.views])


def masks(skies):
    """Test skies under a Galactic cut."""
    models = {"default": skies.fit(), "exact": skies.fit(exact=True)}
    for cut in (20, 45):
        mask = skyscat.galactic_cut(skies.training[0], cut)
        for name, model in (models | {"trained under the cut": skies.fit(mask)}).items():
            skies.report(f"{cut} degrees, {name}", model, skies.seen(), mask)


def on_shells(part):
    """Make a command of a function that takes the `Skies`."""

    def command(cubes: Path, rehearse: bool = False):
        warnings.filterwarnings("ignore", "All-NaN|Degrees of freedom|the maps' amplitude")
        part(Skies(cubes, rehearse))

    command.__name__, command.__doc__ = part.__name__, part.__doc__
    return command


PARTS = tuple(map(on_shells, (default, exact, ranges, cells, distance, masks)))
