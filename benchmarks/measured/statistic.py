"""What the wavelets, masks and the jackknife do to the coefficients of simulated skies.

Files add real masks, maps or weights to the simulated ones.
"""

import functools
from pathlib import Path
from typing import Annotated

import healpy as hp
import numpy as np
from common import cut, directions
from scipy import special
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from typer import Argument

import skyscat
from skyscat.simulate import gaussian_sky, lognormal_sky

WAVELETS = "sharp", "uniform", "foscat"
SLOPES = 0, 2, 3, 4  # of C_l ~ l^-slope
SKIES = 300


@functools.cache
def skies(nside: int, slope: float, count: int = SKIES, simulate=gaussian_sky) -> np.ndarray:
    made = (simulate(nside, slope=slope, seed=[7, seed]).values for seed in range(count))
    return np.array([sky.astype(np.float32) for sky in made])


def harmonics(nside: int, l: int) -> np.ndarray:
    """Give the orthonormal real harmonics of one multipole. A sum over them is a mean over skies."""
    theta, phi = hp.pix2ang(nside, np.arange(12 * nside**2), nest=True)
    rings, ring = np.unique(theta, return_inverse=True)
    m = np.arange(l + 1)[:, None]
    waves = special.sph_legendre_p(l, m, rings)[0][:, ring] * np.exp(1j * m * phi)
    return np.concatenate([waves[:1].real, np.sqrt(2) * waves[1:].real, np.sqrt(2) * waves[1:].imag])


def survey(nside: int) -> np.ndarray:
    """Give a footprint of about 40% of the sky, with 200 holes of one degree in it."""
    x, _, z = directions(nside).T
    footprint = (z < 0.25) & (abs(0.87 * x + 0.5 * z) > 0.34)
    centres = np.random.default_rng(3).choice(np.flatnonzero(footprint), 200)
    longitudes, latitudes = hp.pix2ang(nside, centres, nest=True, lonlat=True)
    return footprint * skyscat.disc_mask(nside, np.c_[longitudes, latitudes, np.ones(200)].tolist()).values


def report(name: str, values: np.ndarray, form: str = "8.1%") -> None:
    print(f"  {name:44}" + "".join(format(value, form) for value in values), flush=True)


def leakage(wavelet: str, size: int) -> None:
    c = skyscat.ScatCov(wavelet=wavelet, kernel_size=size)(gaussian_sky(256, seed=0))
    ell = np.arange(2, 3 * 256)
    report(f"kernel size {size}: multipoles at nside 256", c.multipoles, "8.1f")
    for slope in (3, 4):
        power = c.window(ell) * (2 * ell + 1) * ell ** -float(slope)
        leak = (power * (ell < c.multipoles[:, None] / 3)).sum(axis=1) / power.sum(axis=1)
        report(f"  S2 from over 3 wavelengths, l^-{slope}", leak)


def imprint(wavelet: str, size: int, nside: int) -> None:
    """Work out the expected S2 of every cell exactly, and compare its mean with the window's."""
    scat = skyscat.ScatCov(nest=True, wavelet=wavelet, kernel_size=size, scales=3)
    ell = np.arange(1, 3 * nside)
    responses = np.array([np.nansum(scat(harmonics(nside, l), cells=2).S2, axis=0) for l in ell])
    window = scat(harmonics(nside, 5)[0]).window(ell)
    for slope in SLOPES:
        spectrum = ell ** -float(slope)
        power = np.tensordot(spectrum, responses, axes=1)
        mean = power.mean(axis=(0, 2))
        report(f"l^-{slope}: worst cell and orientation", abs(power / mean[:, None] - 1).max(axis=(0, 2)))
        report("      error of the window", window @ ((2 * ell + 1) * spectrum / (4 * np.pi)) / mean - 1)


def direction_and_place(wavelet: str) -> None:
    scat = skyscat.ScatCov(nest=True, wavelet=wavelet, scales=3)
    theta, _ = hp.pix2ang(64, np.arange(12 * 64**2), nest=True)
    stripes = scat(np.cos(1.6 * theta / hp.nside2resol(64))).S2[0]
    report("contrast of orientations on stripes", [stripes.max() / stripes.min()], "8.1f")

    height = abs(directions(2)[:, 2])
    chosen = (height > 0.9) | (height < 0.1)
    polar = np.tile(height[chosen] > 0.9, 500)
    c = scat(skies(32, 2, 1000), cells=2)
    train, test = np.log(np.concatenate([c.S1, c.S2], axis=2))[:, chosen].reshape(2, -1, 24)
    guess = LinearDiscriminantAnalysis(priors=[0.5, 0.5]).fit(train, polar).predict(test)
    report("polar told from equatorial cells", [(guess[polar].mean() + (~guess[~polar]).mean()) / 2])


def wavelets() -> None:
    """Find each wavelet's leakage, and the imprint of the grid."""
    for wavelet in WAVELETS:
        print(f"{wavelet} wavelet, by scale:")
        for size, nside in ((3, 32), (5, 16)):
            leakage(wavelet, size)
            imprint(wavelet, size, nside)
        direction_and_place(wavelet)


def mask_bias(name: str, mask: np.ndarray, slope: float, count: int = SKIES) -> None:
    """Compare with the same skies seen whole, and weighted to the same footprint.

    Means are linear in the weights, so those follow from two masks that hide nothing.
    """
    scat, maps = skyscat.ScatCov(nest=True, scales=4), skies(hp.npix2nside(len(mask)), slope)[:count]
    masked, doubled, whole = (scat(maps, mask=own).mean() for own in (mask, 1 + mask, None))

    def bias(statistic) -> np.ndarray:
        expected = ((1 + mask.mean()) * statistic(doubled) - statistic(whole)) / mask.mean()
        return statistic(masked) / expected - 1

    same = whole.triples[:, 1] == whole.triples[:, 2]
    diagonal = abs(bias(lambda c: np.einsum("taab->t", c.S4.real[same])))
    print(f"{name}, {mask.mean():.0%} of the sky, l^-{slope}, by scale:")
    report("sky_fraction", masked.sky_fraction, "8.2f")
    report("bias of S2", bias(lambda c: c.S2.mean(axis=1)))
    report("mean |bias| of S4's diagonal", [_finite_mean(diagonal[whole.pairs[:, 0] == j]) for j in range(4)])


def _finite_mean(values: np.ndarray) -> float:
    return values[np.isfinite(values)].mean() if np.isfinite(values).any() else np.nan


def masks(paths: Annotated[list[Path] | None, Argument()] = None) -> None:
    """Find the bias under simulated masks, and under those at `paths`."""
    chance = np.random.default_rng(0).random(12 * 64**2)
    for slope in (2, 3):
        mask_bias("a survey with holes", survey(64), slope)
        mask_bias("a disc of radius 30 degrees", 1 - skyscat.disc_mask(64, [(30, 20, 30)]).values, slope)
        for path in paths or ():
            mask_bias(path.name, skyscat.read_mask(path).values, slope)
        for empty in (0.1, 0.2, 0.6):
            mask_bias(f"{empty:.0%} empty at random", 1.0 * (chance > empty), slope, count=40)


def holes(paths: Annotated[list[Path] | None, Argument()] = None) -> None:
    """Empty some pixels at random, in simulated skies and in the maps at `paths`."""
    cases = {f"l^-{slope}": gaussian_sky(256, slope=slope, seed=0) for slope in (3, 2, 0)}
    cases |= {path.name: skyscat.read_map(path) for path in paths or ()}
    scat, random = skyscat.ScatCov(scales=6), np.random.default_rng(0)
    for name, sky in cases.items():
        print(f"{name}: bias of S2, by scale")
        whole = scat(sky).iso_mean()
        for empty in (0.05, 0.2, 0.4, 0.6):
            masks = [sky.with_values(random.random(sky.values.size) > empty) for _ in range(10)]
            report(f"{empty:.0%} empty", scat(sky, mask=masks).mean().iso_mean().S2 / whole.S2 - 1)
        uneven = (directions(sky.nside)[:, 0] > 0) | (random.random(sky.values.size) > 0.6)
        found = scat(sky, mask=sky.with_values(uneven)).iso_mean()
        same = whole.triples[:, 1] == whole.triples[:, 2]
        biases = found.S4.real[same, 0].mean(axis=-1) / whole.S4.real[same, 0].mean(axis=-1) - 1
        report("half is 60% empty: least and most of S4", np.nanpercentile(biases, [0, 100]))

    print("images of 256 x 256 with P(k) ~ k^-1.2, like a lensing map: bias of S2, by scale")
    scat = skyscat.ScatCov("2d", scales=5)
    wavenumber = np.hypot(*np.meshgrid(*[np.fft.fftfreq(256)] * 2)).clip(1 / 256)
    images = np.fft.ifft2(np.fft.fft2(random.standard_normal((20, 256, 256))) * wavenumber**-0.6).real
    whole = scat(images).mean().iso_mean().S2
    for empty in (0.05, 0.2, 0.4, 0.6):
        masked = scat(images, mask=random.random(images.shape) > empty)
        report(f"{empty:.0%} empty", masked.mean().iso_mean().S2 / whole - 1)


def weights(paths: Annotated[list[Path] | None, Argument()] = None) -> None:
    """Measure noise of variance 1 / weight, against the weighted mean of that variance."""
    random, height = np.random.default_rng(0), directions(64) @ [0.48, 0.6, 0.64]
    chance = random.random(len(height))
    centres = np.c_[random.uniform(0, 360, 44), np.degrees(np.arcsin(random.uniform(-1, 1, 44)))]
    outside = skyscat.disc_mask(64, [(*centre, 3) for centre in centres]).values > 0
    cases = {f"3% of the pixels at {faint}": np.where(chance < 0.03, faint, 1) for faint in (0.002, 0.13)}
    for faint in (0.002, 0.02):
        cases[f"3% in discs of 3 degrees at {faint}"] = np.where(outside, 1, faint)
        cases[f"half the sky at {faint}"] = np.where(height > 0, 1, faint)
    cases |= {f"Poisson counts of mean {mean}": 1.0 * random.poisson(mean, len(height)) for mean in (3, 10)}
    cases["lognormal, of log deviation 1"] = random.lognormal(size=len(height))
    cases |= {path.name: skyscat.read_mask(path).values for path in paths or ()}
    scat = skyscat.ScatCov(nest=True, scales=4)
    print("S2 of the noise over that of its weighted mean variance, by scale")
    for name, mask in cases.items():
        white = random.standard_normal((20, len(mask)), np.float32)
        found = scat(white / np.sqrt(np.where(mask > 0, mask, 1)), mask=mask).mean().iso_mean().S2
        report(name, found / scat(white).mean().iso_mean().S2 * mask[mask > 0].mean(), "7.2f")


def jackknife() -> None:
    """Compare the jackknife's errors with the scatter between skies."""
    scat = skyscat.ScatCov(nest=True, scales=4)
    cases = {"Gaussian, l^-3": skies(64, 3)}
    cases |= {f"lognormal, l^-{slope}": skies(64, slope, SKIES, lognormal_sky) for slope in (2, 2.5, 3)}
    print("jackknife error of S2, by scale: its rms over the scatter; then the share within two errors")
    for name, maps in cases.items():
        for where, mask in (("whole", None), ("20 degree cut", cut(64).values), ("survey", survey(64))):
            results = [scat(part, mask=mask, jackknife=True).iso_mean() for part in np.array_split(maps, 10)]
            errors = np.concatenate([c.errors.S2 for c in results])
            powers = np.concatenate([c.S2 for c in results])
            held = (abs(powers - powers.mean(axis=0)) < 2 * errors).mean()
            ratios = np.sqrt((errors**2).mean(axis=0) / powers.var(axis=0, ddof=1))
            report(f"{name}, {where}", np.r_[ratios, held], "7.2f")


def stretch(side: int = 1024) -> None:
    """Print the greatest S2 among the orientations over the least, by scale, for stretched pixels."""
    random = np.random.default_rng(0)
    for slope in (2, 3):
        for ratio in (1.05, 1.1, 1.25, 2):
            wavenumbers = np.hypot(ratio * np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side))
            wavenumbers[0, 0] = np.inf  # so that the mean is zero
            modes = np.fft.rfft2(random.normal(size=(side, side))) * wavenumbers ** (-slope / 2)
            power = skyscat.ScatCov("2d", scales=4)(np.fft.irfft2(modes)).S2
            report(f"k^-{slope}, stretch {ratio}", power.max(axis=1) / power.min(axis=1), "7.2f")


PARTS = wavelets, masks, holes, weights, jackknife, stretch
