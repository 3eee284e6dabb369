"""How true `synthesize` is to polarised dust, to sample variance and to a Galactic plane."""

import functools
import tempfile
import time

import healpy as hp
import numpy as np
from common import cut, power_law
from matplotlib.figure import Figure

import skyscat
from skyscat.pipeline import as_field
from skyscat.synthesis.maps import Maps
from skyscat.synthesis.regions import pole_of_plane

LATITUDES = [(0, 90), (10, 20), (20, 40), (40, 90), (60, 90)]
EDGES = 20, 32, 64, 128, 256, 512  # of the bands of multipoles
TAPER = 10  # degrees, above each end of a band of latitude
SEED = 100  # the constants were chosen with seeds below 10


def gaussian(nside: int, slope: float, seed: int) -> np.ndarray:
    np.random.seed(seed)
    spectrum = power_law(slope, 2, 3 * nside)
    variance = (2 * np.arange(3 * nside) + 1) @ spectrum / (4 * np.pi)
    return hp.synfast(spectrum, nside) / np.sqrt(variance)


def band_powers(iqu: np.ndarray) -> np.ndarray:
    """Give healpy's TT, EE, BB and TE as ``[spectrum, band of latitude, band of l]``."""
    latitudes = abs(hp.pix2ang(hp.get_nside(iqu), np.arange(iqu.shape[1]), lonlat=True)[1])
    edges, found = [edge for edge in EDGES if edge < 3 * hp.get_nside(iqu)], []
    for low, high in LATITUDES:
        inside = np.minimum((latitudes - low) / TAPER if low else 1, (high + TAPER - latitudes) / TAPER)
        taper = np.sin(np.pi / 2 * inside.clip(0, 1)) ** 2
        spectra = hp.anafast((iqu - [[np.average(iqu[0], weights=taper)], [0], [0]]) * taper)
        found.append(np.add.reduceat(spectra[:4], edges, axis=1))
    return np.swapaxes(found, 0, 1)


def polarised(path: str, count: int = 8, picture: str | None = None) -> None:
    """Compare the spectra of syntheses of I, Q and U with their target's, by latitude."""
    target = skyscat.read_maps(path)
    skies = [target, *skyscat.synthesize(target, count=count, seed=SEED)]
    truth, *made = (np.array([sky["T"].ring(), sky["P"].q.ring(), sky["P"].u.ring()], float) for sky in skies)
    wanted, found = band_powers(truth), np.array([band_powers(sky) for sky in made])
    for some in found[:4], found:
        mean = some.mean(axis=0)
        correlations = [te / np.sqrt(tt * ee) for tt, ee, _, te in (mean, wanted)]
        print(f"mean of {len(some)}: least and greatest TT, EE, BB over the target's; error of TE; scatter")
        for index, band in enumerate(LATITUDES):
            ranges = " ".join(
                f"{row.min():.2f}-{row.max():.2f}" for row in mean[:3, index] / wanted[:3, index]
            )
            error = abs(np.subtract(*correlations)[index]).max()
            scatter = np.log(some[:, :3, index]).std(0, ddof=1)
            print(f"  |b| in {band}: {ranges}  {error:.2f}  {scatter.mean():.0%}")
    for sky in truth, *made:
        print(
            "median, 95th percentile and greatest P/I:",
            np.percentile(np.hypot(*sky[1:]) / sky[0], [50, 95, 100]).round(4),
        )
    if picture:
        draw(truth, made[0]).savefig(picture, dpi=85)


def draw(truth: np.ndarray, made: np.ndarray) -> Figure:
    figure, projector = Figure(figsize=(13, 4.8), layout="constrained"), hp.projector.MollweideProj(xsize=600)
    nside = hp.get_nside(truth)
    views = {
        "log I": lambda x: np.log(x[0]),
        "P / I": lambda x: np.hypot(*x[1:]) / x[0],
        "Q / I": lambda x: x[1] / x[0],
    }
    for column, (title, view) in zip(figure.subplots(2, 3).T, views.items(), strict=True):
        low, high = np.percentile(view(truth), [0.5, 99.5])
        for axes, label, sky in zip(column, ("target", "synthesis"), (truth, made), strict=True):
            image = projector.projmap(view(sky), lambda *at: hp.vec2pix(nside, *at))
            axes.imshow(image, vmin=low, vmax=high, cmap="inferno", origin="lower")
            axes.set_title(f"{label}: {title}", fontsize=10)
            axes.set_axis_off()
    return figure


def scatter() -> None:
    """Compare the scatter of band powers at nside 16 with that of the ensemble that the targets come from."""

    def spread(skies: np.ndarray) -> np.ndarray:
        powers = [np.add.reduceat(hp.anafast(sky)[:44], [4, 10, 20, 32]) for sky in skies]
        return np.log(powers).std(0, ddof=1)

    ensemble = np.array([gaussian(16, 2.5, SEED + seed) for seed in range(200)])
    for name, skies in ("Gaussian", ensemble), ("lognormal", np.exp(0.5 * ensemble)):
        print(name, "ensemble:", spread(skies).round(3))
        for count in 1, 10:
            made = skyscat.synthesize(skies[:count], skyscat.ScatCov(nest=False), count=30, seed=SEED)
            wanted = spread(skies if count == 1 else skies[:count])
            print(
                f"  from {count}, over the scatter of the ensemble or of those:",
                (spread(made) / wanted).round(2),
            )


def planes() -> None:
    """Count the isotropic skies that are taken to have a Galactic plane."""
    for slope in 2.0, 2.5, 3.0, 3.5:
        skies = [
            skyscat.SkyMap(gaussian(16, slope, SEED + seed), nest=False, frame="galactic")
            for seed in range(200)
        ]
        for label, mask in ("whole", None), ("cut at 20°", cut(16)):
            poles = [pole_of_plane(Maps.of(as_field(sky, "healpix", mask=mask)), "galactic") for sky in skies]
            print(f"slope {slope}, {label}: {sum(pole is not None for pole in poles)} of {len(skies)}")


def foscat(path: str) -> None:
    """Synthesize a NESTED map at nside 32 with each package's defaults, and let foscat judge four scales."""
    from foscat import scat_cov

    values = skyscat.read_map(path, nest=True, nside=32).values
    target, scat = (values - values.mean()) / values.std(), skyscat.ScatCov(nest=True, wavelet="foscat")
    with tempfile.TemporaryDirectory() as folder:
        peer = scat_cov.funct(TEMPLATE_PATH=folder)
        ours = functools.partial(skyscat.synthesize, descriptor=scat, sample_variance=False)
        for name, synthesize in {"skyscat": ours, "foscat": peer.synthesis}.items():
            start = time.perf_counter()
            result = synthesize(target)
            print(f"{name}: {time.perf_counter() - start:.1f} s")
            c = peer.eval(np.array([np.ravel(result), target]))
            s2, s4 = c.S2.numpy()[:, 0, :4], c.S4.numpy()[:, 0, :20]
            errors = abs(s2[0] / s2[1] - 1).max(), np.linalg.norm(s4[0] - s4[1]) / np.linalg.norm(s4[1])
            print(f"{name}: S2 within {errors[0]:.2%}; S4 {errors[1]:.2%} in norm")


PARTS = polarised, scatter, planes, foscat
