"""What masks, the wavelets and the jackknife do to the coefficients of simulated skies.

python benchmarks/accuracy.py [MASK.fits]    # a mask with dense holes, such as WMAP's
"""

import sys

import healpy as hp
import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import skyscat
from skyscat.simulate import lognormal_sky

WAVELETS = "uniform", "foscat"


def skies(nside: int, count: int, slope: float = 2) -> np.ndarray:
    """Give Gaussian skies of unit variance."""
    logs = np.log([lognormal_sky(nside, slope=slope, seed=[7, seed]).values for seed in range(count)])
    return logs / np.sqrt(np.log(2))


def survey(nside: int) -> np.ndarray:
    """Give a footprint of about 40% of the sky, with 200 holes of one degree in it."""
    x, _, z = hp.pix2vec(nside, np.arange(12 * nside**2), nest=True)
    footprint = (z < 0.25) & (abs(0.87 * x + 0.5 * z) > 0.34)
    centres = np.random.default_rng(3).choice(np.flatnonzero(footprint), 200)
    longitudes, latitudes = hp.pix2ang(nside, centres, nest=True, lonlat=True)
    return footprint * skyscat.disc_mask(nside, np.c_[longitudes, latitudes, np.ones(200)].tolist()).values


def row(name: str, values: np.ndarray, form: str = "8.1%") -> None:
    print(f"  {name:32}" + "".join(format(value, form) for value in values))


def mask_bias(name: str, mask: np.ndarray) -> None:
    scat, maps = skyscat.ScatCov(nest=True, scales=4), skies(hp.npix2nside(len(mask)), 200)
    masked, full = scat(maps, mask=mask).iso_mean(), scat(maps).mean().iso_mean()
    same = full.triples[:, 1] == full.triples[:, 2]
    diagonal = masked.mean().S4[same, 0].real.mean(axis=-1) / full.S4[same, 0].real.mean(axis=-1) - 1
    print(f"{name}, {mask.mean():.0%} of the sky, by scale:")
    row("sky_fraction", masked.sky_fraction[0])
    row("bias of S2", (masked.S2 / full.S2).mean(axis=0) - 1)
    row("mean |bias| of S4's diagonal", np.bincount(full.pairs[:, 0], abs(diagonal)) / np.arange(1, 5))
    row("scatter of one sky's S2", (masked.S2 / full.S2).std(axis=0))


def uniformity() -> None:
    theta, _ = hp.pix2ang(64, np.arange(12 * 64**2), nest=True)
    height, maps = abs(hp.pix2vec(2, np.arange(48), nest=True)[2]), skies(32, 2000)
    chosen = (height > 0.9) | (height < 0.1)
    polar = np.tile(height[chosen] > 0.9, 1000)
    for wavelet in WAVELETS:
        scat = skyscat.ScatCov(nest=True, wavelet=wavelet, scales=3)
        stripes, c = scat(np.cos(1.6 * theta / hp.nside2resol(64))).S2[0], scat(maps, cells=2)
        power = c.S2[:, :, 0].mean(axis=0) / c.S2[:, :, 0].mean()
        features = np.log(np.concatenate([c.S1, c.S2], axis=2))[:, chosen].reshape(2, -1, 24)
        guess = LinearDiscriminantAnalysis(priors=[0.5, 0.5]).fit(features[0], polar).predict(features[1])
        right = (guess[polar].mean() + (~guess[~polar]).mean()) / 2
        print(f"{wavelet} wavelet: stripes {stripes.max() / stripes.min():.1f}:1;")
        print(
            f"  S2 of the orientations within {abs(power.mean(axis=0) - 1).max():.2%}, of the cells", end=" "
        )
        print(f"{power.min():.3f} to {power.max():.3f}; polar told from equatorial {right:.0%}")


def jackknife() -> None:
    scat, gaussian = skyscat.ScatCov(nest=True, scales=2), skies(64, 300)
    cases = {"Gaussian, l^-2": (gaussian, None), "  under the survey": (gaussian, survey(64))}
    cases |= {"Gaussian, l^-3": (skies(64, 300, 3), None), "lognormal, l^-2": (np.exp(0.83 * gaussian), None)}
    print("jackknife error over the scatter between skies: S1 to S4, at the two finest scales")
    for name, (maps, mask) in cases.items():
        c = scat(maps, mask=mask, jackknife=True).iso_mean()
        pairs = zip(c.errors.statistics.values(), c.statistics.values(), strict=True)
        ratios = [
            np.sqrt((error.real**2).mean(axis=0) / value.real.var(axis=0)).mean() for error, value in pairs
        ]
        row(name, ratios[1:], "8.2f")


if __name__ == "__main__":
    mask_bias("a survey with holes", survey(64))
    for path in sys.argv[1:]:
        mask_bias(path, skyscat.read_map(path).values)
    uniformity()
    jackknife()
