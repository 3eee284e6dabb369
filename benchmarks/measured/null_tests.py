"""How often `null_test` rejects null skies, and what it detects."""

import functools
from pathlib import Path
from typing import Annotated

import healpy
import numpy as np
from common import CONVERGENCE, DATA, DUST, HITS, HYDROGEN, cut, directions, latitudes, power_law, row
from scipy import stats
from typer import Argument

import skyscat
from skyscat import ScatCov, SkyMap, null_test
from skyscat.simulate import gaussian_like, gaussian_sky, lognormal_sky

NSIDE = 32
FIRST_SEED = 2400  # of the calibration: the method was chosen on lower ones
CONTRASTS = 0.02 * 1.5 ** np.arange(-1, 10)


def gaussian(slope, seed, nside=NSIDE, lmax=None):
    """Draw with healpy, so that the null skies owe nothing to the code that they test."""
    np.random.seed(seed)
    spectrum = power_law(slope, 1, lmax or 3 * nside)
    return SkyMap(healpy.synfast(spectrum, nside, lmax=len(spectrum) - 1), nest=False, frame="galactic")


def footprint(nside):
    """Give a survey of 12% of the sky, with 20 holes."""
    longitude, latitude = healpy.pix2ang(nside, np.arange(12 * nside**2), nest=True, lonlat=True)
    random = np.random.default_rng(0)
    holes = zip(random.uniform(0, 148, 20), random.uniform(-64, -18, 20), [1] * 20, strict=True)
    inside = (longitude < 148) & (latitude > -64) & (latitude < -18)
    return SkyMap(inside * skyscat.disc_mask(nside, holes).values, nest=True)


def with_bright_plane(seed, nside):
    sky = gaussian_sky(nside, slope=2, seed=seed)
    return sky.with_values(sky.values + 1000 * (1 - cut(nside).values))


def with_noise(sky, deviation, seed):
    return sky.with_values(
        sky.values + np.random.default_rng([seed, 1]).normal(0, deviation, len(sky.values))
    )


def resampled(how, seed, nside, polarised=False):
    """Give a Gaussian sky that was resampled in some way. The seeds take turns at four spectra."""
    np.random.seed(seed)
    drawn = 2 * nside if how in ("ud_grade", "sampled", "finer") else nside
    spectrum = power_law((0, 1, 2, 4)[seed % 4], 2, 3 * drawn)
    maps = healpy.synfast(
        [spectrum, spectrum, spectrum / 2, 0 * spectrum] if polarised else spectrum, drawn, new=True
    )
    turn = healpy.Rotator(coord="CG")
    if how == "pixel":
        maps = np.array(turn.rotate_map_pixel(maps))
    elif how == "alms":
        maps = np.array(turn.rotate_map_alms(maps, use_pixel_weights=False))
    elif how == "ud_grade":
        maps = healpy.ud_grade(maps, nside)
    elif how == "sampled":
        maps = maps[..., healpy.vec2pix(drawn, *healpy.pix2vec(nside, np.arange(12 * nside**2)))]
    parts = [SkyMap(part, nest=False, frame="icrs") for part in np.atleast_2d(maps)]
    sky = skyscat.Spin2(*parts[1:]) if polarised else parts[0]
    return sky.rotated("galactic") if how == "rotated" else sky


def one_of(ways, seed):
    """Take turns, in such a way that each meets every spectrum of `resampled`."""
    return ways[(seed + seed // (4 * len(ways))) % len(ways)]


def standard(slope, seed, nside):
    values = gaussian(slope, seed, nside).values
    return values / values.std()


def nested(values):
    return SkyMap(values, nest=True)


def under_hits(seed, nside, stated):
    """Give a sky with the noise of the Simons Observatory's hits, which are its weights or give its noise."""
    hits = skyscat.read_map(HITS).values
    hits = healpy.ud_grade(hits.astype(float), nside, order_in="NESTED")
    rms = 0.1 * 3 ** (seed % 3) / np.sqrt(np.where(hits > 0, hits, np.nan))
    sky = nested(standard(2, seed, nside) + rms * np.random.default_rng(seed).normal(size=len(rms)))
    return {"sky": sky} | ({"noise": nested(rms)} if stated else {"mask": nested(hits)})


def counts(seed, nside):
    mean = (0.1, 1, 30)[seed % 3]
    found = np.random.default_rng(seed).poisson(mean * (1 + 0.2 * standard(1, seed, nside)).clip(0))
    return {"sky": nested(found.astype(float)), "mask": cut(nside)}


def overdensity(seed, nside):
    """Give such counts over their expected number, which varies threefold and is their weight."""
    expected = (0.1, 1, 30)[seed % 3] * cut(nside).values * np.linspace(0.5, 1.5, 12 * nside**2)
    found = np.random.default_rng(seed).poisson(expected * (1 + 0.2 * standard(1, seed, nside)).clip(0))
    return {"sky": nested(found / np.where(expected > 0, expected, np.nan) - 1), "mask": nested(expected)}


def against_simulations(seed, nside, draws):
    skies = [lognormal_sky(nside // 2, seed=[seed, index]) for index in range(draws + 1)]
    return {"sky": skies[0], "against": skies[1:], "mask": cut(nside // 2), "draws": None, "seed": 0}


RESAMPLINGS = ("rotated", "pixel", "alms", "ud_grade", "sampled")
# Each gives the arguments of `null_test`, from a seed and an nside.
CASES = {
    "plane": lambda seed, n: {"sky": with_bright_plane(seed, n), "mask": cut(n)},
    "footprint": lambda seed, n: {"sky": with_noise(gaussian(2, seed, n), 0.3, seed), "mask": footprint(n)},
    "steep": lambda seed, n: {"sky": gaussian(4, seed, n), "mask": cut(n)},
    "rotated": lambda seed, n: {"sky": resampled("rotated", seed, n)},
    "resampled": lambda seed, n: {"sky": resampled(one_of(RESAMPLINGS, seed), seed, n)},
    "polarised": lambda seed, n: {"sky": resampled(one_of(RESAMPLINGS, seed), seed, n, polarised=True)},
    "treated": lambda seed, n: {
        "sky": resampled("finer", seed, n),
        "nside": n,
        "transform": one_of((None, "asinh", "rank"), seed),
    },
    "noise": lambda seed, n: under_hits(seed, n, stated=True),
    "hits": lambda seed, n: under_hits(seed, n, stated=False),
    "counts": counts,
    "overdensity": overdensity,
}


def calibration(
    cases: Annotated[list[str] | None, Argument(help=", ".join([*CASES, "simulations"]))] = None,
    nside: int = NSIDE,
    cells: int | None = None,
    skies: int = 60,
    draws: int = 39,
):
    """Count the null skies that are rejected."""
    row("case", "skies", "p ≤ 0.05", "p ≤ 0.2", "p ≤ 0.5", "uniform (KS p)")
    known = CASES | {"simulations": functools.partial(against_simulations, draws=draws)}
    for case in cases or known:
        found = []
        for seed in range(FIRST_SEED, FIRST_SEED + skies):
            # Each sky gets null skies of its own, or their luck would count alike in every test.
            arguments = {"draws": draws, "cells": cells, "seed": seed + 10**6} | known[case](seed, nside)
            found.append(null_test(**arguments).p_value)
        rejected = [np.less_equal(found, level).sum() for level in (0.05, 0.2, 0.5)]
        spread = found - np.random.default_rng(0).random(skies) / (draws + 1)  # over each step
        row(case, skies, *rejected, f"{stats.kstest(spread, 'uniform').pvalue:.2f}")


def weights(skies: int = 20, draws: int = 19):
    """Count the skies whose weights are refused, and those that fail, among simulations like them."""
    random, vectors = np.random.default_rng(0), directions(NSIDE)

    def galaxies(density):
        return random.poisson(25 * np.exp(density)) * footprint(NSIDE).values

    def off_sources(sky):
        peaks = np.argsort(sky)[-40:]
        nearest = (vectors[peaks] @ vectors.T).max(axis=0)
        return (np.arccos(nearest.clip(None, 1)) / np.radians(3) - 1).clip(0, 1)

    kinds = {
        "counts that cluster with the sky by 0.3": lambda sky, other: galaxies(0.3 * sky),
        "by 0.1": lambda sky, other: galaxies(0.1 * sky),
        "by 0.03": lambda sky, other: galaxies(0.03 * sky),
        "counts of another sky": lambda sky, other: galaxies(0.3 * other),
        "a tapered cut": lambda sky, other: (abs(latitudes(NSIDE)) / 10 - 1).clip(0, 1),
        "tapered holes at the sky's peaks": lambda sky, other: off_sources(sky),
        "tapered holes at bright sources": lambda sky, other: off_sources(other),
    }
    row("weights", "skies", "refused", "p ≤ 0.05")
    for kind, make in kinds.items():
        refused = failed = 0
        for seed in range(skies):
            count = draws + 2
            sky, other, *rest = (standard(1, seed * count + index, NSIDE) for index in range(count))
            try:
                mask = make(sky, other)
                seen = sky + 100 * (mask == 0) * ("sources" in kind)
                test = null_test(nested(seen), list(map(nested, rest)), nested(mask))
                failed += test.p_value <= 0.05
            except skyscat.InputError:
                refused += 1
        row(kind, skies, refused, failed)


def moment_tests(sky, mask, draws):
    """Give the p-values of the skewness and of the kurtosis, among Gaussian skies like this one."""
    pixels = np.array([one.values[mask.values > 0] for one in (sky, *gaussian_like(sky, mask, draws))])
    moments = (moment(pixels, axis=1) for moment in (stats.skew, stats.kurtosis))
    return [np.mean(abs(m - np.median(m)) >= abs(m[0] - np.median(m))) for m in moments]


def sensitivity(skies: int = 12, draws: int = 39):
    """Find the lognormal contrast at which half of the skies are rejected."""
    row("slope", "null_test", "skewness", "kurtosis")
    for slope in (0.5, 1, 2, 3):
        rates = np.zeros((len(CONTRASTS), 3))
        for step, contrast in enumerate(CONTRASTS):
            for seed in range(skies):
                sky = lognormal_sky(NSIDE, slope=slope, contrast=contrast, seed=seed)
                done = step and rates[:step, 0].max() >= skies / 2  # the slowest of the three
                own = 0 if done else null_test(sky, mask=cut(NSIDE), draws=draws).p_value
                rates[step] += np.less_equal([own, *moment_tests(sky, cut(NSIDE), draws)], 0.05)
            if (rates[step] >= skies / 2).all():
                break
        rising = np.maximum.accumulate(rates / skies).T
        rising += 1e-9 * np.arange(len(CONTRASTS))  # so that a plateau at a half counts from its start
        halves = [np.exp(np.interp(0.5, rate, np.log(CONTRASTS), right=np.inf)) for rate in rising]
        row(slope, *(f"{half:.2g}" for half in halves))


def symmetric(skies: int = 12, draws: int = 39):
    """Count the rejections of non-Gaussian skies that have no skewness."""
    kinds = {
        "x exp(0.14 y)": lambda x, y: x * np.exp(0.14 * y),
        "x exp(0.2 y)": lambda x, y: x * np.exp(0.2 * y),
        "x + 0.03 x³": lambda x, y: x + 0.03 * x**3,
        "white Student-t(6)": lambda x, y: np.random.standard_t(6, len(x)),
    }
    for kind, make in kinds.items():
        fields = (make(standard(1, seed, NSIDE), standard(2, seed + 999, NSIDE)) for seed in range(skies))
        rejected = sum(null_test(nested(sky), draws=draws).p_value <= 0.05 for sky in fields)
        print(f"{kind}: {rejected} of {skies} rejected", flush=True)


def noise(skies: int = 12, draws: int = 39):
    """Count the rejections of skies with 10% more noise than their simulations."""

    def survey(nside, seed, loudness):
        return with_noise(lognormal_sky(nside, slope=1.5, contrast=0.5, seed=seed), 0.5 * loudness, seed)

    for nside in (32, 128):
        simulations = [survey(nside, seed, 1) for seed in range(draws)]
        for loudness in (1, 1.1):
            tested = (survey(nside, 1000 + seed, loudness) for seed in range(skies))
            rejected = sum(null_test(sky, simulations, cut(nside)).p_value <= 0.05 for sky in tested)
            print(f"nside {nside}, noise x {loudness}: {rejected} of {skies} rejected", flush=True)


def real(output: Path = Path()):
    """Test real maps, draw the verdict on the dust, and compare Gaussian twins with their maps."""
    dust = skyscat.read_map(DUST)
    kappa = skyscat.read_map(CONVERGENCE)
    dust_cut = skyscat.galactic_cut(dust, 20)
    tests = {
        "CMB": lambda: null_test(DATA / "sky" / "somecmbsimu_hpx_128.fits"),
        "averaged Gaussian": lambda: null_test(
            gaussian(2, 0, 1024, 1536), nside=256, mask=cut(256), draws=99
        ),
        "convergence": lambda: null_test(kappa, draws=99),
        "log dust": lambda: null_test(dust, mask=dust_cut, transform="log", cells=2, draws=99),
    }
    for name, run in tests.items():
        verdict = run()
        print(f"{name}: {verdict}", flush=True)
    verdict.plot(output / "null-test.png", overwrite=True)

    for name, sky, mask in (
        ("dust", dust, dust_cut),
        ("dust", dust, footprint(256)),
        ("kappa", kappa, footprint(256)),
    ):
        twins = ScatCov(scales=5)(gaussian_like(sky, mask, 40), mask=mask).mean().iso_mean()
        ratios = twins.S2 / ScatCov(scales=5)(sky, mask=mask).iso_mean().S2
        print(f"S2 of twins over that of {name}, on {mask.values.mean():.0%} of the sky: {ratios.round(3)}")


def dust_and_hi(output: Path = Path()):
    """Draw Planck's dust beside HI4PI's hydrogen, over the bands of Gaussian skies."""
    dust = skyscat.read_map(DUST).rotated("galactic").degraded(64)
    gas = skyscat.read_map(HYDROGEN, frame="galactic")
    logs = {
        name: SkyMap(np.log(sky.values), nest=True, frame="galactic")
        for name, sky in (("dust", dust), ("HI", gas))
    }
    scat, mask = ScatCov(), cut(64)
    band = scat(gaussian_like(logs, mask, 100), mask=mask)
    scat(logs, mask=mask, jackknife=True).plot(output / "dust-and-hi.png", band=band, overwrite=True)


PARTS = calibration, weights, sensitivity, symmetric, noise, real, dust_and_hi
