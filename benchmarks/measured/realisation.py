"""How true one synthesis of a scalar sky is to its spectrum and its morphology."""

import healpy as hp
import numpy as np
from matplotlib.figure import Figure
from synthesis import LATITUDES, band_powers

import skyscat
from skyscat.maps.transforms import transformed

HEIGHTS = np.linspace(-3, 4, 36)  # in deviations
VIEWS = {"a pole": (0, 90), "a corner of three base pixels": (90, -41.8), "the equator": (45, 0)}
VIEW_PIXELS = 70  # across a view


def minkowski(sky: skyscat.SkyMap) -> np.ndarray:
    found = skyscat.Minkowski(scales=1, heights=HEIGHTS)(sky, keep_zeros=True)
    return np.concatenate([found.area, found.length, found.euler])


def step_across(values: np.ndarray, side: int) -> float:
    """Give the mean squared step across the edges of blocks of `side` pixels, over that between siblings."""
    pixel = np.arange(len(values))
    near = hp.get_all_neighbours(hp.npix2nside(len(values)), pixel, nest=True)[::2]
    steps = (values[near] - values) ** 2
    return np.nanmean(steps[near // side**2 != pixel // side**2]) / np.nanmean(steps[near // 4 == pixel // 4])


def shown(sky: skyscat.SkyMap) -> np.ndarray:
    """Give the logarithm of a positive sky, or else its values."""
    return np.log(sky.values) if np.nanmin(sky.values) > 0 else sky.values


def report_spectrum(target: skyscat.SkyMap, made: skyscat.SkyMap) -> None:
    edges = np.unique(np.round(20 * 1.2 ** np.arange(40)).clip(max=2 * target.nside + 1)).astype(int)
    spectrum = skyscat.AngularPowerSpectrum(edges.tolist(), nest=True)
    found, wanted = spectrum([made.values, target.values], mask=np.isfinite(target.values)).power
    print(f"largest error of the spectrum: {abs(found / wanted - 1).max():.1%}")


def report_latitudes(target: skyscat.SkyMap, made: skyscat.SkyMap) -> None:
    wanted, found = (band_powers(np.outer([1, 0, 0], sky.ring()))[0] for sky in (target, made))
    for band, ratios in zip(LATITUDES, found / wanted, strict=True):
        print(f"power over the target's at |b| in {band}: {ratios.min():.2f} to {ratios.max():.2f}")


def report_minkowski(target: skyscat.SkyMap, made: skyscat.SkyMap) -> None:
    wanted, surrogate = minkowski(target), skyscat.simulate.phase_randomised(target, seed=0)
    print("errors of the area, boundary and Euler characteristic, in norm:")
    for name, sky in {"synthesis": made, "Gaussian surrogate": surrogate}.items():
        errors = np.linalg.norm(minkowski(sky) - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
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


def scalar(
    path: str,
    frame: str | None = None,
    nside: int | None = None,
    transform: str | None = None,
    galactic_cut: float | None = None,
    iso: bool = False,
    template: int | None = None,
    picture: str | None = None,
) -> None:
    """Measure one realisation without sample variance. --template is the nside of a copy to start from."""
    sky = skyscat.read_map(path, nside=nside, frame=frame)
    seen = skyscat.galactic_cut(sky, galactic_cut).values > 0 if galactic_cut else True
    target = sky.with_values(np.where(seen, sky.values.astype(float), np.nan))
    coarse = target.degraded(template) if template else None
    options = {"transform": transform, "template": coarse, "compression": "iso" if iso else None}
    made = skyscat.synthesize(target, sample_variance=False, **options)
    if not iso:  # the masked latitudes are then brighter than the observed sky
        made = made.with_values(np.where(seen, made.values, np.nan))
    target, made = (sky.with_values(transformed(sky.values, transform)) for sky in (target, made))

    wanted, found = (step_across(shown(sky), sky.nside // (template or 1)) for sky in (target, made))
    print(f"step across the edges of nside {template or 1}: {found:.2f}; the target's: {wanted:.2f}")
    report_spectrum(target, made)
    if sky.frame and not galactic_cut:
        report_latitudes(target.rotated("galactic"), made.rotated("galactic"))
    report_minkowski(target, made)
    if picture:
        skies = {"target": target, "template": coarse, "synthesis": made}
        draw({name: sky for name, sky in skies.items() if sky is not None}).savefig(picture, dpi=85)


PARTS = (scalar,)
