"""The rows of docs/performance.md. Inputs are named as in `inputs`."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import peers
from timing import Job

import skyscat


class Row(NamedTuple):
    """A job, and the peer's function or the other job to compare it with."""

    label: str
    job: Job
    beside: str = ""
    other: Job | Callable[..., object] | None = None  # a peer's function is given the job's size


def scat(**options):
    return skyscat.ScatCov(nest=True, **options)


def whole(nside, **options):
    return Job(lambda noise: scat(**options)(noise), nside)


def masked(nside, **options):
    return Job(lambda noise, holes: scat(**options)(noise, mask=holes), nside)


def images(side):
    return Job(lambda image: skyscat.ScatCov("2d")(image), side)


def one_series(length):
    return Job(lambda series: skyscat.ScatCov("1d")(series), length)


def gradient(nside, **options):
    return Job(lambda noise: peers.loss_and_gradient(scat(**options), noise), nside)


def stokes(maps):
    return {"T": maps[0], "P": skyscat.Spin2(maps[1], maps[2])}


def beam(nside):
    def fit(patches, nside):
        skyscat.SkyClassifier(scat(scales=3), beam=5000 / nside, exact=True).fit(patches, [0, 1, 0, 1])

    return Job(fit, nside)


def separation(sky, batch):
    skyscat.separate(sky.with_values(sky.values + 0.3 * batch[0]), 0.3 * batch[1:], descriptor=scat())


def training(label, estimator, **options):
    def job(exact):
        return Job(lambda skies: getattr(skyscat, estimator)(exact=exact, **options).fit(*skies), 32)

    return Row(label, job(False), "`exact=True`", job(True))


def on_two_ranks(label, job):
    return Row(label, replace(job, ranks=2), "one rank", replace(job, ranks=1))


@cache
def descriptor(name, *arguments, **options):
    return getattr(skyscat, name)(*arguments, **options)


def wst2d(periodic):
    return Job(lambda image: descriptor("WST2D", peers.octaves(image) - 1, periodic=periodic)(image), 256)


def wst3d(side, periodic=True):
    return Job(
        lambda cube: descriptor("WST3D", min(peers.octaves(cube), 6) + 1, periodic=periodic)(cube), side
    )


def triangles(periodic):
    def count(image):
        descriptor("ThreePCF", tuple(2**j for j in range(peers.octaves(image) + 1)), periodic=periodic)(image)

    return Job(count, 256)


def on_image(name, side=256, **options):
    return Job(lambda image: descriptor(name, **options)(image), side)


def on_sky(name, nside=256, **options):
    return Job(lambda sky: descriptor(name, **options)(sky), nside)


def command(line, nside=64, **options):
    return Job(f"{line} --overwrite", nside, **options)


def gaussian_skies(count):
    return Job(lambda sky, cut: skyscat.simulate.gaussian_like(sky, cut, count), 512)


AVX2 = {"NUMBA_CPU_NAME": "x86-64-v3", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
NO_KERNELS = {"NUMBA_CACHE_DIR": "{empty}/kernels"}
WHOLE = {nside: whole(nside) for nside in (16, 128, 512, 1024, 2048)}
SPECTRUM = Job(lambda sky, cut: skyscat.AngularPowerSpectrum()(sky, mask=cut), 512)
NEW_MASK = Job(lambda noise, cuts: skyscat.AngularPowerSpectrum(nest=False)(noise, mask=next(cuts)), 512)
NULL_TEST = Job(lambda sky, cut: skyscat.null_test(sky, mask=cut, draws=200), 256, once=True)
ASYMMETRY = Job(lambda sky, cut: skyscat.null_test(sky, mask=cut, cells=2).asymmetry, 64, once=True)
CLASS_MAP = command("classify {cell_model} {file} -o classes.csv")
STATS = command("stats {file} -o c.nc")
LARGE_STATS = command("stats {file} --galactic-cut 20 -o c.nc", 2048)
TRAIN_CELLS = command("train {thousand} --cells 4 -o cells.nc")
WST2D = wst2d(periodic=True)

MAIN = [
    Row("nside 1024", WHOLE[1024]),
    Row("nside 128", WHOLE[128], "foscat", peers.foscat_sky),
    Row("16 maps of nside 64", Job(lambda batch: scat()(batch), 64), "foscat", peers.foscat_batch),
    Row("nside 16", WHOLE[16], "foscat", peers.foscat_sky),
    Row("an image of 256²", images(256), "foscat", peers.foscat_image),
    Row("a series of 2²⁰", one_series(2**20), "foscat", peers.foscat_series),
    Row("loss and gradient, nside 512", gradient(512), "the transform", WHOLE[512]),
    Row("I, Q and U, nside 512", Job(lambda four: scat()(stokes(four)), 512)),
    Row("masked `AngularPowerSpectrum`, nside 512", SPECTRUM, "`anafast`", peers.healpy_anafast),
    Row("the same, with a new mask", NEW_MASK, "NaMaster", peers.pymaster_spectrum),
    Row("`rotated`, nside 512", Job(lambda sky: sky.rotated("icrs"), 512), "healpy", peers.healpy_rotation),
    Row("masked `gaussian_like`, nside 512", gaussian_skies(1), "`synfast`", peers.healpy_synfast),
    Row("the same, 11 skies", gaussian_skies(11), "one `synfast`", peers.healpy_synfast),
    Row("masked `null_test`, nside 256, 200 draws", NULL_TEST),
    Row("a fit with a beam on 6,000 pixels, nside 1024", beam(1024), "nside 2048", beam(2048)),
    Row("`skyscat train` on 1,000 files of nside 64", command("train {thousand} -o model.nc")),
    Row("the first command after installing", replace(STATS, once=True, variables=NO_KERNELS)),
    Row("`Moments`, nside 256", on_sky("Moments")),
    Row("`Peaks`, nside 256", on_sky("Peaks")),
    Row("`Minkowski`, nside 256", on_sky("Minkowski")),
    Row("`segment`, nside 256", Job(lambda sky: skyscat.segment(sky), 256)),
    Row("a data vector, nside 256", Job(lambda sky: scat()(sky).vector(), 256)),
    Row("the asymmetry of a masked sky, nside 64", ASYMMETRY),
    Row("`skyscat classify`: a class map, nside 64", CLASS_MAP),
    Row("`skyscat compare` on 40 files of nside 64", command("compare {forty} -o compared", once=True)),
    Row("`synthesize`, nside 64", Job(lambda sky: skyscat.synthesize(sky), 64, once=True)),
    Row("`separate`, nside 32", Job(separation, 32, once=True)),
]
SCATTERING = [
    Row("nside 128, foscat's wavelet", whole(128, wavelet="foscat"), "foscat", peers.foscat_sky),
    Row("an image of 1024²", images(1024), "foscat", peers.foscat_image),
    Row(
        "an image of 333 × 701",
        Job(lambda oblong: skyscat.ScatCov("2d")(oblong), 701),
        "foscat",
        peers.foscat_oblong,
    ),
    Row("a series of 2¹²", one_series(2**12), "foscat", peers.foscat_series),
    Row("loss and gradient, nside 64", gradient(64, wavelet="foscat"), "foscat", peers.foscat_gradient),
    Row("nside 64, five orientations", whole(64, orientations=5), "s2scat", peers.s2scat_sky),
]
OPTIONS = [
    Row(label, job)
    for label, job in {
        "the defaults": WHOLE[512],
        "a mask of 200 holes": masked(512),
        "cells of nside 8": Job(lambda noise: scat()(noise, cells=8), 512),
        "a jackknife": Job(lambda noise: scat()(noise, jackknife=True), 512),
        "two fields": Job(lambda four: scat()(four[0], four[1]), 512),
        "four channels, all pairs": Job(lambda four: scat()(dict(zip("abcd", four, strict=True))), 512),
        "spin 2": Job(lambda four: scat()(skyscat.Spin2(*four[:2])), 512),
        "spin 2, masked": Job(lambda four, holes: scat()(skyscat.Spin2(*four[:2]), mask=holes), 512),
        "float64": whole(512, dtype="float64"),
        "8 orientations": whole(512, orientations=8),
        "compiled for AVX2": replace(WHOLE[512], variables=AVX2),
    }.items()
]
LARGE = [
    Row("`skyscat stats` on a masked file of nside 2048", LARGE_STATS),
    Row("masked, nside 4096", masked(4096)),
    Row("masked, nside 2048, foscat's wavelet", masked(2048, wavelet="foscat")),
    Row("masked I, Q and U, nside 2048", Job(lambda four, holes: scat()(stokes(four), mask=holes), 2048)),
    Row("loss and gradient, nside 1024", gradient(1024)),
    Row("`synthesize`, nside 256", Job(lambda sky: skyscat.synthesize(sky), 256, once=True)),
]
FOOTPRINTS = [
    Row(
        "100 square degrees, nside 8192, equator",
        Job(lambda equatorial_patch: scat()(equatorial_patch), 8192),
    ),
    Row("the same, at a pole", Job(lambda polar_patch: scat()(polar_patch), 8192)),
    Row(
        "5% of the sky, nside 2048", Job(lambda twentieth: scat()(twentieth), 2048), "all of it", WHOLE[2048]
    ),
    Row(
        "the same, as a mask on a whole map",
        Job(lambda noise, twentieth_mask: scat()(noise, mask=twentieth_mask), 2048),
        "all of it",
        WHOLE[2048],
    ),
]
RANKS = [
    on_two_ranks("`skyscat train` on the cells of 1,000 files of nside 64", TRAIN_CELLS),
    on_two_ranks("`skyscat stats` on a masked file of nside 2048", LARGE_STATS),
]
COMMANDS = [
    Row("`--help`", Job("--help", 64)),
    Row("`stats` on one map, saved", STATS),
    Row("`simulate` 1,000 maps", command("simulate -n 500 --nside {nside} -o simulated")),
    Row("`train` on their 192,000 cells", TRAIN_CELLS),
    Row("`classify` them", command("classify {model} {files} -o classes.csv")),
    Row("`test` one against Gaussian skies", Job("test {file}", 64)),
    Row("`synthesize` one, with 50 iterations", command("synthesize {file} --iterations 50 -o new.fits")),
]
MODELS = [
    training("a classifier of 200 skies of nside 32", "SkyClassifier"),
    training("one of their cells", "SkyClassifier", cells=1),
    training("a regressor", "SkyRegressor"),
]
BASELINES = [
    Row("`WST2D`, J = 7, L = 8", WST2D, "`scattering`", peers.scattering_image),
    Row("the same", WST2D, "kymatio", peers.kymatio_image),
    Row("the same", WST2D, "pywst", peers.pywst_image),
    Row("the same, not periodic", wst2d(periodic=False)),
    Row("`WST3D`, J = 6, L = 8, on 64³", wst3d(64), "kymatio", peers.kymatio_cube),
    Row("the same, on 256³", replace(wst3d(256), once=True)),
    Row("`ThreePCF`, 8 bins, m ≤ 9", triangles(periodic=True), "sarabande", peers.sarabande_image),
    Row("the same, not periodic", triangles(periodic=False)),
    Row("its defaults, on 600², not periodic", on_image("ThreePCF", 600)),
    Row("`DeltaVariance`", on_image("DeltaVariance", periodic=True), "TurbuStat", peers.turbustat_periodic),
    Row("the same, not periodic", on_image("DeltaVariance"), "TurbuStat", peers.turbustat_edged),
    Row("`PowerSpectrum`", on_image("PowerSpectrum", periodic=True)),
    Row("`AngularPowerSpectrum`, nside 128", on_sky("AngularPowerSpectrum", 128)),
    Row(
        "`Minkowski`, one scale, nside 256",
        on_sky("Minkowski", scales=1),
        "Pynkowski",
        peers.pynkowski_functionals,
    ),
    Row("`Peaks`, one scale, nside 256", on_sky("Peaks", scales=1), "Pynkowski", peers.pynkowski_extrema),
]

SECTIONS = {  # by name, the heading in docs/performance.md and the rows
    "main": ("Main jobs", MAIN),
    "scattering": ("Against foscat and s2scat", SCATTERING),
    "options": ("Options", OPTIONS),
    "large": ("Large maps", LARGE),
    "footprints": ("Footprints", FOOTPRINTS),
    "ranks": ("Two ranks", RANKS),
    "commands": ("Commands", COMMANDS),
    "models": ("Models", MODELS),
    "baselines": ("Baselines", BASELINES),
}
