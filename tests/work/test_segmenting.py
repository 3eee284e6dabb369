"""Segmenting one map on several ranks."""

import numpy as np

import skyscat

JOB = """
import numpy as np, skyscat
from skyscat.cli import main
from skyscat.scattering import sharing
from skyscat.scattering.geometry import sphere
from skyscat.work import ranks

ranks.LEAST_PIXELS, sphere._LEAST_ROWS, teams, complete = 2**13, 128, set(), sharing._Share.complete
sharing._Share.complete = lambda share, *rest: (teams.add(share._team.size), complete(share, *rest))
mask = skyscat.galactic_cut(64, 10, frame="galactic")
together, alone = (skyscat.segment("sky.fits", mask, keep_zeros=True, mpi=mpi) for mpi in (True, False))
assert teams == {3} and together.count == 2
np.testing.assert_array_equal(together.labels.filled(), alone.labels.filled())
np.testing.assert_allclose(together.probabilities, alone.probabilities, atol=1e-4)
assert not main(["segment", "sky.fits", "--keep-zeros", "--galactic-cut", "10", "-o", "regions.csv"])
"""


def test_ranks_share_one_sky_and_find_the_same_regions(launch):
    rough, smooth = (skyscat.simulate.lognormal_sky(64, slope=slope, seed=slope) for slope in (1, 3))
    density = np.where(np.arange(12 * 64**2) < 5 * 64**2, rough.values, smooth.values)
    rough.with_values(np.random.default_rng(0).poisson(20 * density).astype(float)).save("sky.fits")
    job = launch(3, "-c", JOB)
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("2 regions") == job.stdout.count("wrote regions.csv") == 1
