"""Time partial skies against the whole one, and one map on two ranks.

    python benchmarks/footprints.py [patch] [masks] [ranks] [agreement] [beams] [nside=N]

patch: 100 square degrees at nside 8192, each latitude in a new process.
masks: 5% of the sky at nside 2048, as a partial map and as a mask on a whole one.
ranks: ``stats`` and ``classify`` of one map of nside 2048, on one rank and on two, each of one thread.
agreement: the largest difference from the masked whole sphere, at nside 1024.
beams: the same for a map that is smoothed on its footprint alone, at nside 256.
"""

import itertools
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from timing import in_new_process, machine, noise, output_of, peak_gigabytes, seconds, warm

import skyscat
from skyscat.sphere import healpix

LATITUDES = (0, 30, 45, 60, 75, 90)
PLACES = {
    "across longitude 0": [(0, 10, 12)],
    "a pole": [(0, -90, 12)],
    "a corner": [(90, 41.8, 12)],
    "three patches": [(45, 60, 8), (200, -30, 8), (300, -70, 8)],
}


def disc(nside: int, longitude: float, latitude: float, radius: float) -> np.ndarray:
    runs = healpix.disc(nside, *np.radians([90 - latitude, longitude, radius]))
    return np.concatenate([np.arange(*run) for run in runs])


def partial(nside: int, pixels: np.ndarray) -> skyscat.SkyMap:
    return skyscat.SkyMap(noise(len(pixels)), pixels=pixels, nside=nside, nest=True)


def time_patch(nside: str, latitude: str) -> dict[str, float]:
    scat = skyscat.ScatCov()
    scat(partial(256, disc(256, 0, 0, 5)))  # loads the kernels
    sky = partial(int(nside), disc(int(nside), 30, float(latitude), (100 / np.pi) ** 0.5))
    return {"first": seconds(lambda: scat(sky)), "warm": warm(lambda: scat(sky), 0.5), "GB": peak_gigabytes()}


def patch(nside: int = 8192) -> None:
    print(f"100 square degrees at nside {nside} (targets: 2 s, 0.25 s, 0.7 GB)")
    for latitude in LATITUDES:
        found = in_new_process(__file__, "time_patch", nside, latitude, SKYSCAT_CACHE_GB="0")
        print(
            "  latitude {:2}: first {first:.2f} s, warm {warm:.3f} s, {GB:.2f} GB".format(latitude, **found)
        )


def masks(nside: int = 2048) -> None:
    scat, values = skyscat.ScatCov(nest=True), noise(healpix.count(nside))
    whole = warm(lambda: scat(values))
    print(f"5% of the sky at nside {nside}, over the whole sky's {whole:.2f} s (target: 0.15)")
    for latitude in LATITUDES:
        sky = partial(nside, disc(nside, 30, latitude, np.degrees(np.arccos(0.9))))
        mask = np.zeros_like(values)
        mask[sky.pixels] = 1
        listed = warm(lambda sky=sky: scat(sky), 0.5)
        masked = warm(lambda mask=mask: scat(values, mask=mask), 0.5)
        print(f"  latitude {latitude:2}: partial map {listed / whole:.3f}, mask {masked / whole:.3f}")


def time_command(*words: str) -> dict[str, float] | None:
    from skyscat import cli
    from skyscat.work.mpi import job_ranks

    world = job_ranks()
    command = seconds(lambda: cli.main([*words, "--overwrite"]))
    peaks = world.joined(np.array([peak_gigabytes()]))
    return None if world.rank else {"seconds": command, "most": peaks.max(), "least": peaks.min()}


def on_one_and_two_ranks(*words: object) -> None:
    """Run a command, with the number of ranks for each {} in its words, and compare."""
    mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    runs = {}
    for count in (1, 2, 1, 2):  # the first run of each leaves its tables on disk
        given = (mpiexec, "-n", count, sys.executable, __file__, "time_command", *words)
        line = [str(word).format(count) for word in given]
        printed = output_of(line, OMP_NUM_THREADS="1", NUMBA_NUM_THREADS="1")
        runs[count] = json.loads(printed.splitlines()[-1])
    one, two = runs[1], runs[2]
    print(
        f"    {one['seconds']:.2f} s on one, and {one['seconds'] / two['seconds']:.2f} times as fast on two"
    )
    shares = f"{two['most'] / one['most']:.0%} and {two['least'] / one['most']:.0%}"
    print(f"    {one['most']:.2f} GB on one, and {shares} of that on two")


def ranks(nside: int = 2048) -> None:
    print(f"one map of nside {nside} on two ranks (targets: 1.6 times as fast, 65% of the memory, 1e-6)")
    with tempfile.TemporaryDirectory() as name:
        folder, values = Path(name), noise(healpix.count(nside))
        skies = [skyscat.SkyMap(np.exp(k * values / 4), nest=True, frame="galactic") for k in range(1, 5)]
        skyscat.write_map(folder / "sky.fits", skies[0], nest=False)
        skyscat.SkyClassifier(exact=True).fit(skies, [0, 0, 1, 1]).save(folder / "model.nc")
        del skies
        for label, cut in (("whole", ()), ("under a Galactic cut", ("--galactic-cut", 20))):
            print(f"  stats, {label}:")
            on_one_and_two_ranks("stats", folder / "sky.fits", *cut, "-o", folder / "{}.nc")
            one, two = (skyscat.load(folder / f"{count}.nc") for count in (1, 2))
            print(f"    largest difference: {difference(two, one):.0e}")
        print("  classify, under that cut:")
        on_one_and_two_ranks(
            "classify", folder / "model.nc", folder / "sky.fits", *cut, "-o", folder / "{}.csv"
        )


def difference(c: skyscat.Coefficients, reference: skyscat.Coefficients) -> float:
    """Give the largest of the relative differences of S1 and S2, and those of S3 and S4 once normalised."""
    mine, theirs = c.normalized(), reference.normalized()
    gaps = c.S1 / reference.S1 - 1, c.S2 / reference.S2 - 1, mine.S3 - theirs.S3, mine.S4 - theirs.S4
    return max(np.nanmax(abs(gap)) for gap in gaps)


def agreement(nside: int = 1024) -> None:
    from skyscat.scattering import cropping

    values, scat = (
        skyscat.simulate.lognormal_sky(nside, slope=3, contrast=1, seed=0).values,
        skyscat.ScatCov(),
    )
    print(f"largest difference from the masked whole sphere, at nside {nside} (target: 1e-5)")
    for name, discs in PLACES.items():
        pixels = np.unique(np.concatenate([disc(nside, *place) for place in discs]))
        sky, found = skyscat.SkyMap(values[pixels], pixels=pixels, nside=nside, nest=True), []
        for cropping.LEAST_NSIDE in (nside, 2 * nside):
            found.append(scat(sky))
        print(f"  {name}: {difference(*found):.0e}")


def beams(nside: int = 256) -> None:
    from skyscat.sphere import resampling, smoothing

    skies = {
        "l^-3": skyscat.simulate.lognormal_sky(nside, slope=3, contrast=1, seed=0).values,
        "white": noise(healpix.count(nside)).astype(float),
    }
    print(f"rms difference from the beam on the masked sphere, over the map's deviation, at nside {nside}")
    for (name, values), width in itertools.product(skies.items(), (1, 2, 5)):
        gaps = []
        for latitude in (10, 60, 90):
            pixels, found = disc(nside, 0, latitude, 10), []
            for resampling._CHEAP_NSIDE in (0, nside):
                found.append(
                    smoothing.smoothed(values[pixels], width * healpix.resolution(nside), pixels, nside)
                )
            gaps.append(f"{np.std(found[0] - found[1]) / np.std(found[1]):.0e} at latitude {latitude}")
        print(f"  {name}, FWHM of {width} pixels: {', '.join(gaps)}")


PARTS = {part.__name__: part for part in (patch, masks, ranks, agreement, beams)}
WORKERS = {worker.__name__: worker for worker in (time_patch, time_command)}

if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] in WORKERS:
        if answer := WORKERS[sys.argv[1]](*sys.argv[2:]):
            print(json.dumps(answer))
    else:
        print(machine())
        sizes = [int(word.removeprefix("nside=")) for word in sys.argv[1:] if word.startswith("nside=")]
        for name in [word for word in sys.argv[1:] if not word.startswith("nside=")] or PARTS:
            PARTS[name](*sizes)
