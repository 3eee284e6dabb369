"""How well `separate` finds dust under correlated noise, beside a Wiener filter.

python benchmarks/separation.py DUST.fits HI.fits [TRIALS]    # E(B-V) in mag; HI is Galactic
"""

import sys
from collections import defaultdict

import healpy as hp
import numpy as np

import skyscat

NSIDE = 64
NOISE = 0.012  # mag, with C_l in proportion to 1 / (l + 10)
REALISATIONS = 20
SCAT = skyscat.ScatCov(nest=True, scales=3)


def noises(count: int, seed: int) -> np.ndarray:
    np.random.seed(seed)
    maps = [hp.synfast(1 / (np.arange(3 * NSIDE) + 10), NSIDE) for _ in range(count)]
    return hp.reorder(maps, r2n=True) * NOISE / np.std(maps)


def wiener(data: np.ndarray, noise: np.ndarray, truth: np.ndarray, region: np.ndarray) -> np.ndarray:
    """Filter by the true spectrum of the dust in the region itself, with the plane faded out first."""

    def tapered(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return hp.reorder((values - np.average(values, weights=weights)) * weights, n2r=True)

    def spectrum(values: np.ndarray) -> np.ndarray:
        return np.convolve(hp.anafast(tapered(values, taper)), np.ones(9), "same")

    smooth = hp.reorder(hp.smoothing(hp.reorder(region, n2r=True), fwhm=np.radians(8)), r2n=True)
    taper = (2 * smooth - 1).clip(0, 1)
    noise_power = np.mean([spectrum(one) for one in noise], axis=0)
    share = noise_power / (noise_power + spectrum(truth))
    removed = hp.alm2map(hp.almxfl(hp.map2alm(tapered(data, (2 * smooth).clip(0, 1))), share), NSIDE)
    return data - hp.reorder(removed, r2n=True)


def errors(estimate: np.ndarray, truth: np.ndarray, region: np.ndarray) -> list[float]:
    """Give the relative error of each scale's S2, those of S3 and S4 in norm, and that of the pixels."""
    reference = SCAT(truth, mask=region)
    found, wanted = SCAT(estimate, mask=region).normalized(reference), reference.normalized(reference)
    norms = [
        np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in ((found.S3, wanted.S3), (found.S4, wanted.S4))
    ]
    return [*(found.S2.mean(axis=1) - 1), *norms, np.std((estimate - truth)[region > 0]) / NOISE]


def main(dust_path: str, hi_path: str, trials: str = "5") -> None:
    dust = skyscat.read_map(dust_path, nside=NSIDE)
    hi = skyscat.read_map(hi_path, frame="galactic", nside=NSIDE)
    truth = dust.values.astype(float)
    regions = {cut: skyscat.galactic_cut(dust, cut).values.astype(float) for cut in (30, 60)}
    rows, rests = defaultdict(list), []
    for trial in range(int(trials)):
        noise, *others = noises(1 + REALISATIONS, seed=100 + trial)
        data = dust.with_values(truth + noise)
        alone, guided = (
            skyscat.separate(data, others, tracer=t, descriptor=skyscat.ScatCov(nest=True))
            for t in (None, hi)
        )
        for cut, region in regions.items():
            filtered = wiener(data.values, others[:6], truth, region)
            estimates = {
                "noisy": data.values,
                "Wiener": filtered,
                "separate": alone.values,
                "with HI": guided.values,
            }
            for name, estimate in estimates.items():
                rows[cut, name].append(errors(estimate, truth, region))
        removed = data.values - alone.values
        power = SCAT(removed).S2.mean(axis=1) / SCAT(np.array(others)).S2.mean(axis=(0, 2)) - 1
        crosses = [
            SCAT(removed, x, mask=regions[30]).normalized().iso_mean().S2 for x in (alone.values, truth)
        ]
        pixels = np.corrcoef(removed[regions[30] > 0], truth[regions[30] > 0])[0, 1]
        rests.append([*power, *crosses[0], *crosses[1], pixels])

    print(f"rms errors over {trials} trials: S2 at three scales, S3, S4, and pixels over the noise")
    for (cut, name), found in rows.items():
        print(
            f"|b| > {cut}  {name:9}"
            + "".join(f"{x:8.1%}" for x in np.sqrt(np.mean(np.square(found), axis=0)))
        )
    rest = np.sqrt(np.mean(np.square(rests), axis=0)).round(3)
    print(f"what is removed: its S2 is off by {rest[:3]}. At |b| > 30 it correlates by {rest[3:6]} with the")
    print(f"result, and with the true dust by {rest[6:9]} at those scales and by {rest[9]} over the pixels")


if __name__ == "__main__":
    main(*sys.argv[1:])
