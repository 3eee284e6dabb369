"""Separate dust from noise with cross statistics, and compare with a Wiener filter.

The map given is taken as the truth, and noise is added to it, so that both can be judged. For real
data, call `separate` with the observed map and with realisations of its noise.

python scripts/separate_dust.py dust.fits --nside 64
"""

import argparse

import healpy as hp
import numpy as np
import torch

import skyscat
from skyscat import Distance, ScatCov


def wiener(observed: np.ndarray, noises: np.ndarray) -> np.ndarray:
    """Filter a NESTED map by its own spectrum and that of the noise, both smoothed."""
    ring = hp.reorder(observed - observed.mean(), n2r=True)
    total, noise = hp.anafast(ring), np.mean([hp.anafast(hp.reorder(n, n2r=True)) for n in noises], axis=0)
    total, noise = (np.convolve(spectrum, np.ones(9), "same") for spectrum in (total, noise))
    filtered = hp.alm2map(hp.almxfl(hp.map2alm(ring), (1 - noise / total).clip(0)), hp.get_nside(ring))
    return hp.reorder(filtered, r2n=True) + observed.mean()


def refined(
    scat: ScatCov, observed: np.ndarray, noises: np.ndarray, dust: np.ndarray, iterations: int
) -> np.ndarray:
    """Find a map that, with noise, has the statistics of the data, alone and crossed with itself.

    What noise does to the statistics is measured on the current estimate. What is left of the
    data must have the statistics of noise.
    """
    data, clean = scat(observed), scat(dust)
    alone = Distance(data - (scat(dust + noises).mean() - clean), power=clean)
    crossed = Distance(scat(dust + noises, dust).mean() - scat(dust, dust), power=data)
    rest, given = Distance(scat(noises).mean()), torch.tensor(observed)

    def loss(field: torch.Tensor) -> torch.Tensor:
        return (
            alone(scat(field)) + crossed(scat(given, field) - scat(field, field)) + rest(scat(given - field))
        )

    return skyscat.synthesize(observed, scat, iterations, loss=loss, start=dust)


def separate(scat: ScatCov, observed: np.ndarray, noises: np.ndarray, rounds: int = 6) -> np.ndarray:
    """Estimate the dust in a NESTED map, given realisations ``[noise, pixel]`` of its noise."""
    dust = observed
    for _ in range(rounds):
        dust = refined(scat, observed, noises, dust, 30)
    return dust


def errors(scat: ScatCov, estimate: np.ndarray, truth: np.ndarray) -> list[float]:
    """Give the errors in norm of S2, S3 and S4, with each scale in units of the true power."""
    reference = scat(truth)
    found, wanted = (c.normalized(reference).statistics for c in (scat(estimate), reference))
    return [np.linalg.norm(found[n] - wanted[n]) / np.linalg.norm(wanted[n]) for n in ("S2", "S3", "S4")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("map", help="a full sky of positive values, whose logarithm is the truth")
    parser.add_argument("--nest", action=argparse.BooleanOptionalAction, help="if the file does not say")
    parser.add_argument("--nside", type=int, default=64)
    parser.add_argument("--noise", type=float, default=2, help="its S2 at the finest scale, over the dust's")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    truth = np.log(skyscat.read_map(options.map, nest=options.nest, nside=options.nside).values.astype(float))
    scat = ScatCov(nest=True, scales=3)
    noises = np.random.default_rng(options.seed).standard_normal((33, len(truth)))
    noises *= np.sqrt(options.noise * scat(truth).S2[0].mean() / scat(noises[0]).S2[0].mean())
    observed, noises = truth + noises[0], noises[1:]
    estimates = {"noisy map": observed, "Wiener filter": wiener(observed, noises)}
    estimates["scattering"] = separate(scat, observed, noises)
    print(f"{'error in':16}{'S2':>8}{'S3':>8}{'S4':>8}{'pixels':>8}")
    for name, estimate in estimates.items():
        row = [*errors(scat, estimate, truth), np.std(estimate - truth) / truth.std()]
        print(f"{name:16}" + "".join(f"{error:8.1%}" for error in row))


if __name__ == "__main__":
    main()
