"""One map over many ranks."""

from types import SimpleNamespace

import h5py
import healpy as hp
import numpy as np

import skyscat
from skyscat import SkyMap
from skyscat.scattering import sharing
from skyscat.scattering.geometry.sphere import Sphere

NSIDE = 64

JOB = """
import warnings
import numpy as np, skyscat
from skyscat.work import mpi, ranks
from skyscat.results.measuring import Measurement, measure
from skyscat.cli import main
from skyscat.scattering import cropping, sharing
from skyscat.scattering.geometry import sphere
from skyscat.pipeline import MapFile, Masking, Treatment
from skyscat.pipeline import Reading, Survey
from skyscat.work import Runner

warnings.simplefilter("ignore", skyscat.errors.Remark)
world, pixels, held, shares = mpi.job_ranks(), 12 * 64**2, [], []
ranks.LEAST_PIXELS, cropping.LEAST_NSIDE, cropping.MOST_SKY, sphere._LEAST_ROWS = 2**13, 64, 0.6, 128
complete = sharing._Share.complete

def counted(share, scale, stores):
    shares.append(share._team.size)
    complete(share, scale, stores)

def check(maps, masks=Masking(), treatment=Treatment(), reading=Reading(), **asked):
    '''Compare with one rank. Give the share of the sky that this rank held, and the size of its team.'''
    def compute(field):
        held.append(field.channels[0].components[0].size / field.grid.shape[0])
        return skyscat.ScatCov(scales=3).measure(field, **asked)

    held.clear(), shares.clear()
    survey = Survey(maps, "healpix", reading, (masks,), None, treatment)
    found = measure(survey, Measurement(compute, "", in_parts=True), Runner())
    outcome = round(held[-1], 2), max(shares, default=1)
    for index in range(len(maps) if world.rank == 0 else 0):
        together = (found if len(maps) == 1 else found[index]).to_arrays()
        for name, alone in compute(survey[index].observed()).to_arrays().items():
            if alone.dtype.kind in "fc":
                size = np.abs(np.nan_to_num(alone)).max()
                np.testing.assert_allclose(together[name], alone, 0, 1e-6 * size, err_msg=name)
    return outcome

sharing._Share.complete = counted
thirds, cut = (0.33, 3), Masking(galactic_cut=35, discs=((40, 60, 9),))
assert check(["iqu.fits"], jackknife=True) == thirds
assert check(["iqu.fits"], cut, Treatment(transform="log"), cells=2) == thirds
assert check(["iqu.fits"], cut, Treatment(32), Reading(("I",), (("Q", "U"),))) == thirds
assert check(["gaps.h5"], Masking((MapFile("fine.fits"),)), Treatment(transform="rank")) == thirds
assert check(["gaps.h5"], Masking((MapFile("turned.fits"), MapFile("coarse.fits")))) == thirds
for nside in (None, 32):
    assert check(["iqu.fits"], Masking((MapFile("ragged.fits"),)), Treatment(nside)) == thirds
assert check([{"a": "iqu.fits", "b": "gaps.h5"}]) == thirds
assert check(["south.fits"], treatment=Treatment(transform="log"))[0] == 0.33  # rank 0 has no sky
assert check(["iqu.fits"], Masking(discs=((0, 0, 110),)))[0] == 0.33  # a footprint
assert check([skyscat.read_map("iqu.fits")], cut) == (1, 3)  # which every rank has already
assert check([skyscat.SkyMap(np.random.default_rng().random(pixels), nest=True)]) == (1, 1)
assert check(["iqu.fits", "gaps.h5"]) == ((1, 1) if world.rank == 1 else (0.5, 2))

sky = skyscat.read_map("iqu.fits")
skies = [sky.with_values(np.roll(sky.values, 999 * k) ** (1 + k % 2)) for k in range(8)]
for options in ({"cells": 2}, {"descriptor": skyscat.ScatCov(scales=3, contrast=True)}):
    model = skyscat.SkyClassifier(**options).fit(skies, [0, 1] * 4, mask=Masking((MapFile("turned.fits"),)))
    shares.clear()
    together, alone = (model.set_params(mpi=mpi).classify("iqu.fits", mask=cut) for mpi in (True, False))
    assert set(shares) == {3}
    for name in ("features", "probabilities", "novelty", "sky", "beam", "noise"):
        np.testing.assert_allclose(getattr(together, name), getattr(alone, name), 1e-4, 1e-6, err_msg=name)
    np.testing.assert_equal(together.outlines, alone.outlines)

def fail(*_):
    raise MemoryError

if world.rank == 2:
    sharing._Share.complete = fail
assert check(["iqu.fits"])[0] == (0.33 if world.rank else 1)  # the leader goes on alone
sharing._Share.complete = complete

for path, treatment in (("mislabelled.fits", Treatment()), ("gaps.h5", Treatment(transform="log"))):
    try:
        check([path], treatment=treatment)
    except skyscat.InputError as error:
        print(error)

assert not main(["stats", "iqu.fits", "gaps.h5", "gaps.h5", "--scales", "3"])
"""


def test_ranks_each_hold_a_part_of_one_map_and_change_no_number(launch):
    rng = np.random.default_rng(0)
    smooth = skyscat.simulate.lognormal_sky(NSIDE, slope=3, contrast=1, seed=0).values.astype(np.float32)
    ring = hp.reorder(smooth, n2r=True)
    hp.write_map("iqu.fits", [ring, *rng.normal(size=(2, len(ring)))], coord="G", dtype=np.float32)
    SkyMap(np.where(np.arange(len(smooth)) < len(smooth) / 2, np.nan, smooth), nest=True).save("south.fits")
    hp.write_map("mislabelled.fits", smooth, dtype=np.float32)

    gaps = np.log(ring)  # each kind lies within one rank's part
    gaps[:900], gaps[-500:], gaps[-700:-600] = 0, hp.UNSEEN, 0.3 * hp.UNSEEN
    with h5py.File("gaps.h5", "w") as file:
        file.create_dataset("sky", data=gaps, chunks=(999,)).attrs.update(ORDERING="RING", COORDSYS="G")

    weights = 0.1 + np.linspace(0, 5, 4 * len(ring), dtype=np.float32)
    SkyMap(weights, nest=True, frame="galactic").save("fine.fits")
    ragged = np.where(rng.random(len(ring)) < 0.03, 0.002, 1)
    ragged[:9000] *= 0.02  # within one rank's part
    SkyMap(ragged, nest=True, frame="galactic").save("ragged.fits")
    skyscat.disc_mask(NSIDE, [(10, 10, 30)], frame="icrs").save("turned.fits")
    skyscat.disc_mask(8, [(200, -20, 20)], frame="galactic").save("coarse.fits")

    job = launch(3, "-c", JOB)
    assert job.returncode == 0, job.stderr
    assert job.stderr.count("was taken as fill") == 1  # which only the ranks above 0 met
    assert job.stdout.count("neighbours are alike only if it is NESTED") == 3
    negative = np.count_nonzero((gaps < 0) & (gaps > -1e20))
    assert job.stdout.count(f"and {negative} are not") == 3


def test_a_rank_without_a_band_fetches_nothing():
    sphere = Sphere(NSIDE, True, 4, "sharp", 5, "float32", ranks=1000)
    idle = sharing._Share(sphere, SimpleNamespace(rank=0, size=1000))
    assert not idle._own(0)
    assert idle.patch(0, 0).sources.max() < 0
    assert not idle._rows_read(1).any()
