"""One map over many ranks."""

JOB = """
import numpy as np, skyscat
from skyscat import healpix, parallel
from skyscat.covariance import cropping, sharing
from skyscat.geometry import sphere
from skyscat.work import Runner

sharing.LEAST_PIXELS, world, shares = 0, parallel.world(), []
cropping.LEAST_NSIDE, sphere._LEAST_ROWS = 128, 256
rng, nside = np.random.default_rng(0), 128
x, q, u = np.exp(rng.normal(size=(3, 12 * nside**2))).astype(np.float32)
z = healpix.vectors(nside, np.arange(len(x)))[:, 2]
scat = skyscat.ScatCov(nest=True, scales=5)
patch = np.arange(10_000, 30_000)
CASES = {
    "whole": lambda: scat(x, jackknife=2),
    "ring": lambda: skyscat.ScatCov(nest=False, scales=4)(np.stack([x, q]), cells=2),
    "caps": lambda: scat(skyscat.Spin2(q, u), mask=abs(z) > 0.5)["E"],
    "patch": lambda: scat(skyscat.SkyMap(x[patch], pixels=patch, nside=nside, nest=True)),
}

def counted(cascade, team, original=sharing._sum_of_shares):
    sums = original(cascade, team)
    shares.append(team.size)
    return sums

def check(names):
    task = lambda index: lambda: {"vector": CASES[names[index]]().normalized().vector()}
    found = Runner().gather(world, len(names), task)
    for index, name in enumerate(names if world.rank == 0 else ()):
        np.testing.assert_allclose(found[index]["vector"], task(index)()["vector"], rtol=1e-6, atol=1e-6)

sharing._sum_of_shares = counted
for name in CASES:
    check([name])
assert len(shares) >= len(CASES) and set(shares) == {3}, shares

shares.clear()
check(["whole", "patch"])  # two ranks share the first, and one has the second
assert shares == ([] if world.rank == 1 else [2]), shares

def fail(*_):
    raise MemoryError

if world.rank == 2:
    sharing._Share.complete = fail
shares.clear()
check(["whole"])  # the leader goes on alone
assert not shares

try:
    Runner().gather(world, 1, lambda index: lambda: scat(x, mask=0 * x))
except skyscat.InputError as error:
    print("refused:", error)
"""


def test_idle_ranks_share_a_map_and_change_no_number(launch):
    job = launch(3, "-c", JOB)
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("no sky is left") == 3
