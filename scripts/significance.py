"""Measure the figures of docs/measured/significance.md.

python scripts/significance.py calibration [CASE...]   # how often null skies are rejected
python scripts/significance.py sensitivity             # the weakest lognormal contrast that is detected
python scripts/significance.py noise                   # whether 10% more noise is detected
python scripts/significance.py skies DATA              # the verdicts on real maps
python scripts/significance.py figure DATA             # Planck dust against HI4PI
python scripts/significance.py tutorial                # the tutorial's picture
"""

import argparse
from pathlib import Path

import healpy
import numpy as np
from scipy import stats

import skyscat
from skyscat import ScatCov, SkyMap, null_test
from skyscat.simulate import gaussian_like, gaussian_sky, lognormal_sky, polarised_sky

NSIDE = 32
CONTRASTS = 0.02 * 1.5 ** np.arange(10)


def power_law(slope, seed, nside=NSIDE, lmax=None):
    """Draw with healpy, so that the null skies owe nothing to the code that they test."""
    np.random.seed(seed)
    spectrum = np.r_[0, np.arange(1.0, lmax or 3 * nside) ** -slope]
    return SkyMap(healpy.synfast(spectrum, nside, lmax=len(spectrum) - 1), nest=False, frame="galactic")


def footprint(nside):
    """Give a survey of 12% of the sky, with 20 holes."""
    longitude, latitude = healpy.pix2ang(nside, np.arange(12 * nside**2), nest=True, lonlat=True)
    random = np.random.default_rng(0)
    holes = zip(random.uniform(0, 148, 20), random.uniform(-64, -18, 20), [1] * 20, strict=True)
    inside = (longitude < 148) & (latitude > -64) & (latitude < -18)
    return SkyMap(inside * skyscat.disc_mask(nside, holes).values, nest=True)


def cut(nside=NSIDE):
    return skyscat.galactic_cut(nside, 20, frame="galactic")


def with_bright_plane(seed):
    sky = gaussian_sky(NSIDE, slope=2, seed=seed)
    return sky.with_values(sky.values + 1000 * (1 - cut().values))


def with_noise(sky, deviation, seed):
    return sky.with_values(
        sky.values + np.random.default_rng([seed, 1]).normal(0, deviation, len(sky.values))
    )


def against_simulations(seed, draws):
    skies = [lognormal_sky(NSIDE // 2, seed=[seed, index]) for index in range(draws + 1)]
    return null_test(skies[0], skies[1:], cut(NSIDE // 2))


CASES = {
    "plane": lambda seed, draws: null_test(with_bright_plane(seed), mask=cut(), draws=draws),
    "footprint": lambda seed, draws: null_test(
        with_noise(power_law(2, seed), 0.3, seed), mask=footprint(NSIDE), draws=draws
    ),
    "steep": lambda seed, draws: null_test(power_law(4, seed), mask=cut(), draws=draws),
    "cells": lambda seed, draws: null_test(power_law(2, seed), mask=cut(), draws=draws, cells=1),
    "polarised": lambda seed, draws: null_test(
        polarised_sky(NSIDE // 2, gaussian=True, seed=seed), mask=cut(NSIDE // 2), draws=draws
    ),
    "simulations": against_simulations,
}


def calibration(options):
    print("| case | skies | draws | p ≤ 0.05 | p ≤ 0.2 | p ≤ 0.5 | uniform (KS p) |")
    for case in options.cases or CASES:
        found = np.array([CASES[case](seed, options.draws).p_value for seed in range(options.skies)])
        spread = found - np.random.default_rng(0).random(len(found)) / (options.draws + 1)  # over each step
        shares = " | ".join(f"{np.mean(found <= level):.1%}" for level in (0.05, 0.2, 0.5))
        uniform = stats.kstest(spread, "uniform").pvalue
        print(f"| {case} | {options.skies} | {options.draws} | {shares} | {uniform:.2f} |", flush=True)


def moment_tests(sky, mask, draws):
    """Give the p-values of the skewness and of the kurtosis, among Gaussian skies like this one."""
    pixels = np.array([one.values[mask.values > 0] for one in (sky, *gaussian_like(sky, mask, draws))])
    moments = (moment(pixels, axis=1) for moment in (stats.skew, stats.kurtosis))
    return [np.mean(abs(m - np.median(m)) >= abs(m[0] - np.median(m))) for m in moments]


def sensitivity(options):
    print("| slope | null_test | skewness | kurtosis |")
    for slope in (1, 2, 3):
        rates = np.zeros((len(CONTRASTS), 3))
        for row, contrast in enumerate(CONTRASTS):
            for seed in range(options.skies):
                sky = lognormal_sky(NSIDE, slope=slope, contrast=contrast, seed=seed)
                own = null_test(sky, mask=cut(), draws=options.draws).p_value
                rates[row] += np.less_equal([own, *moment_tests(sky, cut(), options.draws)], 0.05)
            if (rates[row] >= options.skies / 2).all():
                break
        rising = np.maximum.accumulate(rates / options.skies).T
        halves = [np.exp(np.interp(0.5, rate, np.log(CONTRASTS), right=np.inf)) for rate in rising]
        print(f"| {slope} | " + " | ".join(f"{half:.2g}" for half in halves) + " |", flush=True)


def noise(options):
    def survey(nside, seed, loudness):
        return with_noise(lognormal_sky(nside, slope=1.5, contrast=0.5, seed=seed), 0.5 * loudness, seed)

    for nside in (32, 128):
        simulations = [survey(nside, seed, 1) for seed in range(options.draws)]
        for loudness in (1, 1.1):
            tested = (survey(nside, 1000 + seed, loudness) for seed in range(options.skies))
            rejected = sum(null_test(sky, simulations, cut(nside)).p_value <= 0.05 for sky in tested)
            print(f"nside {nside}, noise x {loudness}: {rejected} of {options.skies} rejected", flush=True)


def skies(options):
    folder = options.data / "sky"
    dust = skyscat.read_map(folder / "planck_ebv_nside256_ring.fits.gz")
    kappa = skyscat.read_map(folder / "takahashi_kappa_nside256.fits")
    dust_cut = skyscat.galactic_cut(dust, 20)
    tests = {
        "CMB": lambda: null_test(folder / "somecmbsimu_hpx_128.fits"),
        "averaged Gaussian": lambda: null_test(
            power_law(2, 0, 1024, 1536), nside=256, mask=cut(256), draws=99
        ),
        "convergence": lambda: null_test(kappa, draws=99),
        "log dust": lambda: null_test(dust, mask=dust_cut, transform="log", cells=2, draws=99),
    }
    for name, run in tests.items():
        verdict = run()
        print(f"{name}: {verdict}", flush=True)
    verdict.plot(options.output / "null-test.png", overwrite=True)

    for name, sky, mask in (
        ("dust", dust, dust_cut),
        ("dust", dust, footprint(256)),
        ("kappa", kappa, footprint(256)),
    ):
        twins = ScatCov(scales=5)(gaussian_like(sky, mask, 40), mask=mask).mean().iso_mean()
        ratios = twins.S2 / ScatCov(scales=5)(sky, mask=mask).iso_mean().S2
        print(f"S2 of twins over that of {name}, on {mask.values.mean():.0%} of the sky: {ratios.round(3)}")


def figure(options):
    folder = options.data / "sky"
    dust = skyscat.read_map(folder / "planck_ebv_nside256_ring.fits.gz").rotated("galactic").degraded(64)
    gas = skyscat.read_map(folder / "h1_nh_HI4PI_healpix_lowres.fits", frame="galactic")
    logs = {
        name: SkyMap(np.log(sky.values), nest=True, frame="galactic")
        for name, sky in (("dust", dust), ("HI", gas))
    }
    scat, mask = ScatCov(), cut(64)
    band = scat(gaussian_like(logs, mask, 100), mask=mask)
    scat(logs, mask=mask, jackknife=True).plot(options.output / "dust-and-hi.png", band=band, overwrite=True)


def tutorial(options):
    sky = skyscat.read_map(Path(__file__).parents[1] / "data" / "observed.fits")
    scat, mask = ScatCov(), skyscat.galactic_cut(sky, 15)
    band = scat(gaussian_like(sky, mask, count=100), mask=mask)
    c = scat(sky, mask=mask, jackknife=True)
    c.plot(options.output / "tutorial.png", label="observed", band=band, overwrite=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for run, count in ((calibration, 400), (sensitivity, 12), (noise, 12)):
        command = commands.add_parser(run.__name__)
        command.add_argument("--skies", type=int, default=count)
        command.add_argument("--draws", type=int, default=39)
        command.set_defaults(run=run)
    commands.choices["calibration"].add_argument("cases", nargs="*", help=", ".join(CASES))
    for run in (skies, figure, tutorial):
        command = commands.add_parser(run.__name__)
        if run is not tutorial:
            command.add_argument("data", type=Path, help="The folder that holds sky/.")
        command.add_argument("--output", type=Path, default=Path())
        command.set_defaults(run=run)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
