"""Patches of a dust map against three controls, by PCA, LDA and QDA (section 4.1; figures 4 and 5).

The controls are the patches with random phases, smoothed noise and white noise. Patches overlap,
so the test takes those of one fifth of the Galactic longitudes, and no patch crosses between fifths.
"""

import math
from collections.abc import Callable

import healpy
import numpy as np
from common import (
    Experiment,
    Samples,
    confusion_panel,
    parser_for,
    planar_descriptors,
    plane_panel,
    run,
    scatter,
)
from matplotlib.axes import Axes
from scipy.spatial.transform import Rotation
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import skyscat
from skyscat import InputError, simulate
from skyscat.errors import check_count
from skyscat.sphere import healpix

SECTORS = 5
CUT = 5  # degrees from the plane
GALAXIES = [(280.5, -32.9, 6), (302.8, -44.3, 3), (121.2, -21.6, 2)]  # l, b and radius: LMC, SMC and M31
ATTEMPTS = 100  # for each patch
COMPONENTS = 30


def patches(
    dust: skyscat.SkyMap, count: int, side: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Give gnomonic images at random places and angles, with the map's pixel size; and their sectors."""
    if dust.frame is None:
        raise InputError("the map's frame is unknown; state it with --frame")
    to_map = healpix.rotation("galactic", dust.frame)
    offsets = (np.indices((side, side)) - (side - 1) / 2) * healpix.resolution(dust.nside)
    rays = np.r_[offsets, np.ones((1, side, side))].reshape(3, -1)
    rays /= np.linalg.norm(rays, axis=0)
    centres = np.array([healpy.ang2vec(l, b, lonlat=True) for l, b, _ in GALAXIES])
    limits = np.cos(np.radians([radius for *_, radius in GALAXIES]))[:, None]
    found = []
    for _ in range(ATTEMPTS * count):
        seen = Rotation.from_quat(random.normal(size=4)).as_matrix() @ rays
        sector = np.arctan2(seen[1], seen[0]) / (2 * np.pi) % 1 * SECTORS // 1
        if (
            np.ptp(sector)
            or abs(seen[2]).min() < math.sin(math.radians(CUT))
            or (centres @ seen > limits).any()
        ):
            continue
        image = healpy.get_interp_val(dust.values, *healpy.vec2ang((to_map @ seen).T), nest=True)
        if np.isfinite(image).all() and np.ptp(image):
            found.append((image.reshape(side, side), int(sector[0])))
        if len(found) == count:
            return tuple(map(np.array, zip(*found, strict=True)))
    raise InputError(f"too few patches of {side} pixels fit on this map; lower --side")


def pca_panel(name: str, samples: Samples, variances: dict[str, np.ndarray]) -> Callable[[Axes], None]:
    """Draw all classes on the dust's principal axes, and note the variance that those explain."""
    dust = samples.features[samples.labels == "dust"]
    pca = make_pipeline(
        StandardScaler(), PCA(min(COMPONENTS, *dust.shape), whiten=True, svd_solver="full")
    ).fit(dust)
    variances[name] = pca[-1].explained_variance_ratio_.cumsum()

    def draw(axes: Axes) -> None:
        scatter(axes, pca.transform(samples.features)[:, :2], samples.labels)
        axes.set(
            xlabel="first component (deviations)", ylabel="second component", title=f"{name}, PCA of the dust"
        )

    return draw


def main(arguments: list[str] | None = None) -> None:
    parser = parser_for(__doc__, cubes=False)
    parser.add_argument("map", help="a HEALPix dust map")
    parser.add_argument("--field", help="the column to read")
    parser.add_argument("--ordering", choices=("nest", "ring"), help="if the file states none")
    parser.add_argument("--frame", help="galactic, icrs or ecliptic, if the file states none")
    parser.add_argument("--patches", type=int, default=1000, help="of each class")
    parser.add_argument("--side", type=int, default=64, help="of a patch, in pixels of the map")
    options = parser.parse_args(arguments)
    nest = options.ordering and options.ordering == "nest"
    sky = skyscat.read_map(options.map, field=options.field, nest=nest, frame=options.frame)
    random, side = np.random.default_rng(options.seed), check_count("--side", options.side, 16)
    dust, sectors = patches(sky, check_count("--patches", options.patches, 10 * SECTORS), side, random)
    classes = {
        "dust": dust,
        "random phases": simulate.phase_randomised_image(dust, seed=random),
        "smooth noise": simulate.smoothed_noise(dust.shape, seed=random),
        "white noise": simulate.white_noise(dust.shape, seed=random),
    }
    labels, groups = np.repeat(list(classes), len(dust)), np.tile(sectors, len(classes))
    experiment, panels, variances = Experiment("non_gaussianity", options), [], {}
    for name, descriptor in planar_descriptors(side, options, periodic=False).items():
        features = np.concatenate([descriptor.transform(images) for images in classes.values()])
        samples = Samples(features, labels, groups, groups == sectors.max())
        linear = experiment.score(f"{name}, LDA", samples)
        experiment.score(f"{name}, QDA", samples, method="qda")
        panels.append((pca_panel(name, samples, variances), confusion_panel(linear), plane_panel(linear)))

    def draw_variances(axes: Axes) -> None:
        for (name, shares), line in zip(variances.items(), ("-", "--", "-.", ":"), strict=True):
            axes.plot(np.arange(len(shares)) + 1, shares, line, color="0.2", label=name)
        axes.set(xlabel="components", ylabel="share of the dust's variance", ylim=(0, 1))
        axes.legend(loc="lower right")

    experiment.draw(
        4, len(panels), [panel for row in zip(*panels, strict=True) for panel in row] + [draw_variances]
    )


if __name__ == "__main__":
    run(main)
