"""Synthesise a sky, measure it against its target, and draw the two side by side.

python scripts/synthesis.py dust.fits --nside 64 --transform log --galactic-cut 20 --iso -o views.jpg
"""

import argparse

import healpy as hp
import numpy as np
from matplotlib.figure import Figure

import skyscat
from skyscat.maps.transforms import transformed

LEVELS = np.linspace(-3, 4, 36)  # in the target's deviations
VIEWS = {"a pole": (0, 90), "a corner of three base pixels": (90, -41.8), "the equator": (45, 0)}
VIEW_PIXELS = 70  # across a view
TAPER = 5  # degrees over which a cut's edge is softened, for a second estimate of the spectrum


def minkowski(sky: skyscat.SkyMap, levels: np.ndarray) -> np.ndarray:
    """Give the area, boundary and Euler characteristic, per pixel, of the regions above each level.

    Pixels are the vertices of a mesh, whose edges join those that share a side. A face of the mesh
    is the four pixels around the northern corner of one. The Euler characteristic leaves out the
    pixels next to a missing one.
    """

    def above(values: np.ndarray) -> np.ndarray:
        known = np.sort(values[~np.isnan(values)])
        return 1 - np.searchsorted(known, levels, side="right") / known.size

    here = sky.values
    around = here[hp.get_all_neighbours(sky.nside, np.arange(len(here)), nest=True)]
    boundary = 2 * (above(np.maximum(here, around[::2])) - above(np.minimum(here, around[::2])))
    inner = np.where(np.isnan(around.sum(axis=0)), np.nan, here)
    corners = [around[[k, k + 1, (k + 2) % 8]].min(axis=0) for k in (0, 2, 4, 6)]
    euler = above(inner) - 2 * above(np.minimum(inner, around[::2])) + above(np.minimum(inner, corners))
    return np.array([above(here), boundary, euler])


def step_across(values: np.ndarray, side: int) -> float:
    """Give the mean squared step across the edges of blocks of `side` pixels, over that between siblings."""
    pixel = np.arange(len(values))
    near = hp.get_all_neighbours(hp.npix2nside(len(values)), pixel, nest=True)[::2]
    steps = (values[near] - values) ** 2
    return np.nanmean(steps[near // side**2 != pixel // side**2]) / np.nanmean(steps[near // 4 == pixel // 4])


def shown(sky: skyscat.SkyMap) -> np.ndarray:
    """Give the logarithm of a positive sky, or else its values."""
    return np.log(sky.values) if np.nanmin(sky.values) > 0 else sky.values


def report_spectra(target: skyscat.SkyMap, made: skyscat.SkyMap, cut: float | None) -> None:
    edges = np.unique(np.round(20 * 1.2 ** np.arange(40)).clip(max=2 * target.nside + 1)).astype(int)
    spectrum = skyscat.AngularPowerSpectrum(edges.tolist(), nest=True)
    masks = {"as the target is masked": np.isfinite(target.values)}
    if cut:
        steps = [skyscat.galactic_cut(target, b).values for b in np.linspace(cut, cut + TAPER, 20)]
        masks[f"with a taper of {TAPER} degrees"] = np.sin(np.pi / 2 * np.mean(steps, axis=0)) ** 2
    pairs = {name: spectrum([made.values, target.values], mask=mask).power for name, mask in masks.items()}
    for name, (found, wanted) in pairs.items():
        print(f"largest error of the spectrum, {name}: {abs(found / wanted - 1).max():.1%}")


def report_minkowski(target: skyscat.SkyMap, made: list[skyscat.SkyMap]) -> None:
    levels = np.nanmean(target.values) + np.nanstd(target.values) * LEVELS
    wanted = minkowski(target, levels)
    found = [minkowski(sky, levels) for sky in made]
    surrogate = minkowski(skyscat.simulate.phase_randomised(target, seed=0), levels)
    differences = {"synthesis": found[0] - wanted, "Gaussian surrogate": surrogate - wanted}
    if len(made) > 1:
        differences["between syntheses"] = found[0] - found[1]
    print("errors of the area, boundary and Euler characteristic, in norm:")
    for name, difference in differences.items():
        errors = np.linalg.norm(difference, axis=1) / np.linalg.norm(wanted, axis=1)
        print(f"  {name:20}" + "".join(f"{error:9.1%}" for error in errors))


def draw(skies: dict[str, skyscat.SkyMap]) -> Figure:
    """Draw a row for each sky: all of it, and gnomonic views that each have their own range."""
    figure = Figure(figsize=(12.5, 2.6 * len(skies)), layout="constrained")
    rows = figure.subplots(len(skies), 4, width_ratios=[2, 1, 1, 1])
    arcminutes = VIEW_PIXELS * hp.nside2resol(skies["target"].nside, arcmin=True) / 280
    projectors = {
        name: hp.projector.GnomonicProj(rot=at, xsize=280, reso=arcminutes) for name, at in VIEWS.items()
    }
    for row, (label, sky) in zip(rows, skies.items(), strict=True):
        views = {label: hp.projector.MollweideProj(xsize=560), **projectors}
        for axes, (title, projector) in zip(row, views.items(), strict=True):
            image = projector.projmap(shown(sky), lambda *at, n=sky.nside: hp.vec2pix(n, *at, nest=True))
            low, high = np.percentile(image[np.isfinite(image)], [0.5, 99.5])
            axes.imshow(image, vmin=low, vmax=high, cmap="inferno", origin="lower")
            axes.set_title(title, fontsize=10)
            axes.set_axis_off()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("map")
    parser.add_argument("-o", "--output", help="a picture")
    parser.add_argument("--nest", action=argparse.BooleanOptionalAction, help="if the file does not say")
    parser.add_argument("--frame", help="if the file does not say")
    parser.add_argument("--nside", type=int)
    parser.add_argument("--transform", choices=["log", "asinh", "rank"])
    parser.add_argument("--galactic-cut", type=float, metavar="DEG")
    parser.add_argument("--iso", action="store_true")
    parser.add_argument("--template", type=int, metavar="NSIDE", help="start from the map at this nside")
    parser.add_argument("--count", type=int, default=1, help="realisations, for the scatter of the step")
    options = parser.parse_args()

    sky = skyscat.read_map(options.map, nest=options.nest, nside=options.nside, frame=options.frame)
    values = sky.values.astype(float)
    if options.galactic_cut:
        values[skyscat.galactic_cut(sky, options.galactic_cut).values == 0] = np.nan
    target = sky.with_values(values)
    template = target.degraded(options.template) if options.template else None
    made = skyscat.synthesize(
        target,
        transform=options.transform,
        sample_variance=False,
        template=template,
        compression="iso" if options.iso else None,
        count=options.count,
    )
    if not options.iso:  # the masked latitudes are then brighter than the observed sky
        made = [sky.with_values(np.where(np.isnan(values), np.nan, sky.values)) for sky in made]
    found, wanted = (np.nanpercentile(sky.values, [5, 50, 95]) for sky in (made[0], target))
    print(f"largest error of the 5th, 50th and 95th percentiles: {abs(found / wanted - 1).max():.1%}")
    target, *made = (sky.with_values(transformed(sky.values, options.transform)) for sky in (target, *made))

    side = target.nside // (options.template or 1)
    wanted, *steps = (round(float(step_across(shown(sky), side)), 2) for sky in (target, *made))
    print(f"step across the edges of nside {options.template or 1}: {steps}; the target's: {wanted}")
    report_spectra(target, made[0], options.galactic_cut)
    report_minkowski(target, made)
    if options.output:
        skies = {"target": target, "template": template, "synthesis": made[0]}
        draw({name: sky for name, sky in skies.items() if sky is not None}).savefig(options.output, dpi=85)


if __name__ == "__main__":
    main()
