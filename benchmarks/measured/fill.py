"""Count what becomes of repeated values, in kinds of map with and without fill.

Each kind is drawn 20 times, at random strengths, and measured by `ScatCov` with its defaults. A map is
counted as missing if a remark says so. The rule was never adjusted to the kinds with a star. If it ever is,
add new ones.
"""

import warnings
from collections import Counter
from collections.abc import Callable
from functools import cache

import numpy as np
from astropy.io import fits
from common import CONVERGENCE, DATA, row
from scipy import ndimage

import skyscat
from skyscat.errors import Remark

DRAWS = 20
SIDE = 128
rng = np.random.default_rng()


@cache
def stored(name: str, key: str = "") -> np.ndarray:
    if name.endswith(".npz"):
        return np.load(DATA / name)[key].astype(float)
    return (fits.getdata(DATA / name)[key] if key else fits.getdata(DATA / name)).astype(float)


def between(low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def cutout(image: np.ndarray, side: int = SIDE) -> np.ndarray:
    top, left = (rng.integers(length - side + 1) for length in image.shape)
    return image[top : top + side, left : left + side]


def kappa() -> np.ndarray:
    return cutout(rng.choice(stored("planar/ktng_kappa_ten.npz", "kappa")))


def dust() -> np.ndarray:
    image = cutout(10 ** stored("planar/Taurusfwhm5_logNHmap.fits"))
    return image / image.mean()


def cube() -> np.ndarray:
    return stored(f"mhd/{rng.choice(sorted((DATA / 'mhd').glob('*.npz'))).name}", "density")


def lensing_sky() -> np.ndarray:
    return skyscat.read_map(CONVERGENCE, nside=64).values


def light_curve() -> np.ndarray:
    flux = stored("planar/kplr010666592-2009131110544_slc.fits", "PDCSAP_FLUX")
    return np.roll(flux[np.isfinite(flux)], rng.integers(len(flux)))[:4096]


def bolocam() -> np.ndarray:
    image = cutout(stored("planar/gc_bolocam_gps.fits"), 512)
    return image if np.isnan(image).mean() > 0.002 else bolocam()


def stripes() -> np.ndarray:
    gaps = (np.arange(SIDE) + rng.integers(32)) % 32 < rng.integers(1, 7)
    return np.tile(gaps, (SIDE, 1))


def tiles() -> np.ndarray:
    return np.kron(rng.permutation(64).reshape(8, 8) < rng.integers(2, 20), np.ones((16, 16))) > 0


def stars() -> np.ndarray:
    return ndimage.distance_transform_edt(rng.random((SIDE, SIDE)) > 0.002) < between(1.1, 5)


def corners() -> np.ndarray:
    return ndimage.rotate(np.ones((SIDE, SIDE)), rng.uniform(5, 45), reshape=False, order=0) == 0


def holes() -> np.ndarray:
    return [stripes, tiles, stars, corners][rng.integers(4)]()


def gaps() -> np.ndarray:
    return ndimage.maximum_filter1d(rng.permutation(4096) < 4, int(between(10, 200)))


def band() -> np.ndarray:
    return skyscat.galactic_cut(64, rng.uniform(5, 40), frame="galactic").values == 0


def clustered(mean: float) -> np.ndarray:
    """Draw negative-binomial counts that follow the lensing."""
    return rng.poisson(mean * rng.gamma(3, 1 / 3, (SIDE, SIDE)) * np.exp(15 * kappa())).astype(float)


def photons(mean: float) -> np.ndarray:
    return rng.poisson(mean * dust() ** 2).astype(float)


def exposure() -> np.ndarray:
    return 1 - 0.7 * np.hypot(*np.meshgrid(*[np.linspace(-0.7, 0.7, SIDE)] * 2)) ** 2


def rain() -> np.ndarray:
    """Draw wet and dry spells, with independent amounts in tenths of a millimetre."""
    wet = np.repeat(np.arange(4096) % 2, rng.geometric(np.tile([1 / between(3, 30), 0.3], 2048)))[:4096]
    return np.round(wet * rng.gamma(0.7, 6, 4096), 1)


def moment_map() -> np.ndarray:
    """Sum the channels of the 13CO cube that lie above a few times its noise."""
    spectra = stored("planar/l1448_13co.fits")
    return np.where(spectra > rng.uniform(3, 8) * spectra[0].std(), spectra, 0).sum(axis=0)


def digitised(image: np.ndarray, top: int) -> np.ndarray:
    low, high = np.percentile(image, [between(0.5, 20), 100 - between(0.1, 5)])
    return np.round(top * np.clip((image - low) / (high - low), 0, 1))


def denoised(image: np.ndarray) -> np.ndarray:
    return np.sign(image) * np.maximum(np.abs(image) - rng.uniform(0.5, 2) * image.std(), 0)


def floored(image: np.ndarray) -> np.ndarray:
    return np.maximum(image, np.quantile(image, between(0.02, 0.4)))


def filled(field: np.ndarray, hidden: np.ndarray, value: float | Callable = 0) -> np.ndarray:
    return np.where(hidden, value(field[~hidden]) if callable(value) else value, field)


def nan_filled(field: np.ndarray, value: float | Callable) -> np.ndarray:
    return filled(field, np.isnan(field), value)


def patched(image: np.ndarray) -> np.ndarray:
    """Give each hole its own mean, as when stars are painted over."""
    labels, count = ndimage.label(stars())
    return np.where(labels, ndimage.mean(image, labels, np.arange(count + 1))[labels], image)


def binned(image: np.ndarray) -> np.ndarray:
    """Average an image over Voronoi cells."""
    centres = rng.random(image.shape) < between(0.005, 0.2)
    rows, columns = ndimage.distance_transform_edt(~centres, return_distances=False, return_indices=True)
    cells, labels = np.unique(rows * SIDE + columns, return_inverse=True)
    return ndimage.mean(image, labels, np.arange(len(cells)))[labels]


def standardised(field: np.ndarray) -> np.ndarray:
    return (field - field.mean()) / field.std()


def velocities() -> np.ndarray:
    """Give the centroids of the 13CO cube, and 0 where it shows no line."""
    spectra = stored("planar/l1448_13co.fits")
    centroids = np.average(np.indices(spectra.shape)[0], 0, np.maximum(spectra, 1e-9) ** 2)
    peaks = spectra.max(axis=0)
    return filled(centroids - 26, peaks < np.quantile(peaks, between(0.05, 0.6)))


def dead_lines() -> np.ndarray:
    return np.rot90(np.tile(rng.permutation(SIDE) < rng.integers(1, 8), (SIDE, 1)), rng.integers(2))


def ccd() -> np.ndarray:
    return np.round(rng.poisson(between(10, 1000) * dust()) + rng.normal(between(30, 1000), 5, (SIDE, SIDE)))


def slope() -> np.ndarray:
    return ndimage.gaussian_gradient_magnitude(dust(), 1)


def stokes_q() -> np.ndarray:
    return cutout(stored("planar/Taurusfwhm10_Qmap.fits"))


def spikes() -> np.ndarray:
    return ndimage.binary_dilation(
        rng.permutation(SIDE**2).reshape(SIDE, SIDE) < 8, np.eye(int(between(5, 40)))
    )


def over_peak(image: np.ndarray) -> np.ndarray:
    return image / image.max()


def dense_column(gas: np.ndarray) -> np.ndarray:
    return (gas * (gas > np.quantile(gas, 0.98))).sum(axis=0)


def overdensity(counts: np.ndarray) -> np.ndarray:
    return counts / counts.mean() - 1


def saturated(frame: np.ndarray) -> np.ndarray:
    return np.minimum(frame, np.percentile(frame, 99))


def count_difference(mean: float) -> np.ndarray:
    return clustered(mean) - clustered(mean)


WITH_FILL = {
    "lensing, 0 in chip gaps": lambda: filled(kappa(), stripes()),
    "lensing, 0 in lost tiles": lambda: filled(kappa(), tiles()),
    "lensing, 0 on stars": lambda: filled(kappa(), stars()),
    "lensing sky, 0 in a band": lambda: filled(lensing_sky(), band()),
    "dust, 0 in holes": lambda: filled(dust(), holes()),
    "dust, its median in holes": lambda: filled(dust(), holes(), np.median),
    "dust, rotated by splines": lambda: ndimage.rotate(dust(), rng.uniform(5, 45), reshape=False),
    "Bolocam, NaN as 0 or the mean": lambda: nan_filled(bolocam(), [0, np.mean][rng.integers(2)]),
    "light curve, 0 in gaps": lambda: filled(light_curve(), gaps()),
    "light curve, its median in gaps": lambda: filled(light_curve(), gaps(), np.median),
    "16-bit image, 0 in holes": lambda: filled(np.round(1000 * dust()), holes()),
    "clustered counts of 5 to 100, 0 in holes": lambda: filled(clustered(between(5, 100)), holes()),
    "clustered counts of 0.3 to 5, 0 in holes": lambda: filled(clustered(between(0.3, 5)), holes()),
    "clustered counts, -1 in holes": lambda: filled(clustered(between(0.3, 100)), holes(), -1),
    "photons over exposure, 0 in holes": lambda: filled(photons(between(1, 100)) / exposure(), holes()),
    "CCD frame, 0 in dead rows or columns": lambda: filled(ccd(), dead_lines()),
    "13CO velocities, 0 where faint": velocities,
    "lensing, each star painted with its mean": lambda: patched(kappa()),
    "standardised after 0 filled its holes": lambda: standardised(filled(dust(), holes())),
    "MHD slice, 0 outside a disc": lambda: filled(
        cube()[0], np.hypot(*np.indices((64, 64)) - 32) > between(16, 40)
    ),
    "rain, -9.9 in gaps": lambda: filled(rain(), gaps(), -9.9),
    "photons, 0 in dead rows or columns": lambda: filled(photons(between(1, 100)), dead_lines()),
    "* Stokes Q, 0 in holes": lambda: filled(stokes_q(), holes()),
    "* dust's gradient, 0 in holes": lambda: filled(slope(), holes()),
    "* 13CO channel, -1 on diagonal trails": lambda: filled(
        rng.choice(stored("planar/l1448_13co.fits")), spikes()[:105, :105], -1
    ),
    "* 8-bit dust, 255 in holes": lambda: filled(
        np.round(rng.uniform(50, 250) * over_peak(dust())), holes(), 255
    ),
    "* event rate, 0 in gaps": lambda: filled(rng.poisson(between(1, 100), 4096) / 0.7, gaps()),
}
WITHOUT_FILL = {
    "MHD slice in float16": lambda: cube()[rng.integers(64)],
    "MHD slice with a floor": lambda: floored(cube()[rng.integers(64)]),
    "MHD column of the dense gas": lambda: dense_column(cube()),
    "13CO moment map": moment_map,
    "clustered counts": lambda: clustered(between(0.05, 100)),
    "overdensity of counts": lambda: overdensity(clustered(between(0.05, 100))),
    "photons": lambda: photons(between(0.05, 30)),
    "photons over exposure": lambda: photons(between(0.05, 30)) / exposure(),
    "halo masses": lambda: clustered(between(0.02, 1)) * (1 + rng.pareto(1, (SIDE, SIDE))),
    "daily rain": rain,
    "8-bit dust, clipped at both ends": lambda: digitised(dust(), 255),
    "16-bit lensing, clipped at both ends": lambda: digitised(kappa(), 65535),
    "lensing, soft-thresholded": lambda: denoised(kappa()),
    "lensing, median-filtered": lambda: ndimage.median_filter(kappa(), rng.integers(3, 10)),
    "lensing, enlarged by repeating pixels": lambda: np.kron(
        kappa()[:32, :32], np.ones([rng.integers(2, 9)] * 2)
    ),
    "CCD frame, saturated": lambda: saturated(ccd()),
    "standardised counts": lambda: standardised(clustered(between(0.05, 10))),
    "logarithm of counts plus a half": lambda: np.log(clustered(between(0.3, 30)) + 0.5),
    "lensing, in whole deviations": lambda: np.round(between(0.5, 3) * standardised(kappa())),
    "dust in Voronoi bins": lambda: binned(dust()),
    "light curve, clipped at 1 to 3 deviations": lambda: standardised(light_curve()).clip(
        *between(1, 3) * np.array([-1, 1])
    ),
    "sparse counts, smoothed": lambda: ndimage.gaussian_filter(
        clustered(between(0.003, 0.1)), between(0.7, 2)
    ),
    "* Stokes Q, negative values set to 0": lambda: np.maximum(standardised(stokes_q()), 0),
    "* dust's gradient, to two decimals": lambda: np.round(slope() * between(0.3, 3), 2),
    "* difference of two count maps": lambda: count_difference(between(0.05, 10)),
    "* lensing, opened by a square": lambda: ndimage.grey_opening(kappa(), rng.integers(2, 8)),
    "* root of counts": lambda: np.sqrt(photons(between(0.1, 30)) + 3 / 8),
}


def outcome(values: np.ndarray) -> str:
    on_sphere = values.shape == (12 * 64**2,)
    scat = skyscat.ScatCov() if on_sphere else skyscat.ScatCov(geometry=f"{values.ndim}d")
    with warnings.catch_warnings(record=True) as remarks:
        warnings.simplefilter("always", Remark)
        try:
            scat(skyscat.SkyMap(values, nest=True) if on_sphere else values)
        except skyscat.InputError as error:
            if "keep_zeros" not in str(error):
                raise
            return "refused"
    return "missing" if any("missing" in str(remark.message) for remark in remarks) else "data"


def fill(named: str = "") -> None:
    """Count what becomes of repeated values, in the kinds of map whose names hold some text."""
    global rng
    for title, kinds in {"with fill": WITH_FILL, "without fill": WITHOUT_FILL}.items():
        row(title, "missing", "refused", "data")
        for name, draw in kinds.items():
            if named in name:
                rng = np.random.default_rng(list(name.encode()))
                counts = Counter(outcome(draw()) for _ in range(DRAWS))
                row(name, counts["missing"], counts["refused"], counts["data"])


PARTS = (fill,)
