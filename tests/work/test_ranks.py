"""Any number of ranks gives the result of one process."""

import csv
import shutil
import sys
import tracemalloc
from pathlib import Path

import numpy as np

import skyscat
from skyscat.cli import main

SCRIPT = """
import sys, numpy as np, skyscat
from skyscat.work.mpi import job_ranks

catalog = skyscat.read_catalog(sys.argv[1])
masks = [skyscat.galactic_cut(16, 10, frame="galactic")] * 6 + [None] * 6
model = skyscat.SkyClassifier(cells=1, noise=0.1).fit(catalog.paths, catalog.labels, masks=masks)
model.save(f"model{job_ranks().size}.nc")
prediction = skyscat.load(f"model{job_ranks().size}.nc").classify(catalog.paths[:2])
prediction.save(f"cells{job_ranks().size}.fits.gz")
world = job_ranks()
np.save(f"p{world.size}.{world.rank}.npy", np.dstack([prediction.probabilities, prediction.novelty]))
if job_ranks().rank == 0:
    model.save(f"alone{job_ranks().size}.nc")
"""

KILLED_HALF_WAY = """
import itertools, os, signal, sys
from skyscat.cli import main
from skyscat.learn.training_map import TrainingMap

calls, describe = itertools.count(), TrainingMap.__call__
die = lambda: os.kill(os.getpid(), signal.SIGKILL)
TrainingMap.__call__ = lambda self: describe(self) if next(calls) < 3 else die()
main(sys.argv[1:])
"""


def probabilities(model, sims):
    return skyscat.load(model).predict_proba(skyscat.read_catalog(sims).paths)


def test_the_same_python_gives_every_rank_the_same_result(launch, sims, monkeypatch):
    job = launch(3, "-c", SCRIPT, sims)
    assert job.returncode == 0, job.stderr
    monkeypatch.setattr(sys, "argv", ["-c", str(sims)])
    exec(SCRIPT, {})
    for rank in range(3):
        np.testing.assert_allclose(np.load(f"p3.{rank}.npy"), np.load("p1.0.npy"), atol=1e-6, rtol=0)
    alone, shared = skyscat.load("alone1.nc").held_out_, skyscat.load("alone3.nc").held_out_
    np.testing.assert_array_equal(shared.confusion, alone.confusion)
    np.testing.assert_allclose(shared.plane, alone.plane, atol=1e-6)


def test_the_commands_run_on_more_ranks_than_maps(launch, sims):
    paths = [str(path) for path in skyscat.read_catalog(sims).paths[4:8]]
    Path("four.csv").write_text("path,label\n" + "".join(f"{p},{i // 2}\n" for i, p in enumerate(paths)))

    def commands(name):
        yield ["train", "four.csv", "-o", f"{name}.nc", "--cells", "1"]
        yield ["classify", f"{name}.nc", *paths[1:3], "-o", f"{name}.csv"]
        yield ["stats", *paths[:2], "-o", f"{name}.stats.nc"]
        yield ["simulate", "-o", name, "-n", "1", "--nside", "8"]

    job = launch(5, "-c", f"from skyscat.cli import main; exit(sum(map(main, {list(commands('shared'))})))")
    assert (job.returncode, job.stdout.count("wrote")) == (0, 4), job.stderr
    assert not any(map(main, commands("alone")))
    alone, shared = (
        np.array([*csv.reader(Path(f"{n}.csv").read_text().splitlines())]) for n in ("alone", "shared")
    )
    np.testing.assert_array_equal(shared[:, :3], alone[:, :3])
    np.testing.assert_allclose(shared[1:, 3:5].astype(float), alone[1:, 3:5].astype(float), atol=1e-6, rtol=0)
    alone, shared = skyscat.load("alone.stats.nc"), skyscat.load("shared.stats.nc")
    np.testing.assert_array_equal(shared.flatten(), alone.flatten())
    assert shared.names == alone.names
    assert len(written := list(Path("alone").iterdir())) == 3
    assert all(Path("shared", path.name).read_bytes() == path.read_bytes() for path in written)


def test_a_killed_job_resumes_on_other_ranks_to_the_same_result(launch, sims, tmp_path):
    train = ["train", str(sims), "--cells", "1", "-o"]
    assert launch(2, "-c", KILLED_HALF_WAY, *train, "model.nc").returncode != 0
    assert not Path("model.nc").exists()
    job = launch(3, "-m", "skyscat", *train, "model.nc")
    assert any(f"reused the finished work on {count} of 12 maps" in job.stderr for count in range(3, 7))
    assert main([*train, "straight.nc"]) == 0
    np.testing.assert_allclose(probabilities("model.nc", sims), probabilities("straight.nc", sims), atol=1e-6)


def test_bad_files_on_any_rank_are_skipped_and_listed_once(launch, sims):
    catalog = Path(shutil.copytree(sims.parent, "sims"), sims.name)
    bad = [skyscat.read_catalog(catalog).paths[index] for index in (0, 7)]
    for path in bad:
        path.write_text("not FITS")
    job = launch(2, "-m", "skyscat", "train", catalog, "-o", "model.nc", "--skip-bad")
    assert [job.stderr.count(f"skipped {path}") for path in bad] == [1, 1]
    assert main(["train", str(catalog), "-o", "alone.nc", "--skip-bad"]) == 0
    np.testing.assert_allclose(probabilities("model.nc", sims), probabilities("alone.nc", sims), atol=1e-6)


COMPARE = """
import skyscat
from skyscat.cli import main
from skyscat.work.mpi import job_ranks

assert not main([*{compare}, "shared"]) and not main([*{train}, "b.nc"])
if job_ranks().rank:
    skyscat.Patches.describe = lambda *_: 1 / 0
assert not main([*{compare}, "failed"])
"""


def test_ranks_give_the_same_comparison_and_a_descriptor_that_fails_on_one_loses_only_its_row(launch, sims):
    compare = ["compare", str(sims), "--descriptor", "power-spectrum", "--descriptor", "scatcov", "-o"]
    train = ["train", str(sims), "--descriptor", "angular-power-spectrum", "-o"]
    job = launch(2, "-c", COMPARE.format(compare=compare, train=train))
    assert (job.returncode, main([*compare, "alone"]), main([*train, "a.nc"])) == (0, 0, 0), job.stderr
    for name in ("confusion.csv", "inputs.json"):
        assert Path("shared", name).read_text() == Path("alone", name).read_text()
    np.testing.assert_allclose(probabilities("b.nc", sims), probabilities("a.nc", sims), atol=1e-6)
    assert skyscat.load("b.nc").inputs_ == skyscat.load("a.nc").inputs_

    assert job.stderr.count("left out power-spectrum") == 1 and "division by zero" in job.stderr
    _, row = Path("failed/comparison.csv").read_text().splitlines()
    assert row.startswith("scatcov,")


class Noise:
    """Stands in for a map, and makes its values only when they are read."""

    def __init__(self, seed):
        self.seed = seed

    def __array__(self, dtype=None, copy=None):
        return np.random.default_rng(self.seed).normal(size=3072) ** (1 + self.seed % 2)


def test_memory_does_not_grow_with_ten_times_the_maps():
    def fit(count):
        model = skyscat.SkyClassifier(skyscat.ScatCov(scales=3), cells=4, nest=True)
        return model.fit(list(map(Noise, range(count))), np.arange(count) % 2)

    def peak(count):
        tracemalloc.start()
        model = fit(count)
        held = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return held, 8 * len(model.feature_names_) * model.held_out_.confusion.sum()

    fit(4)  # imports and compiles, which would crawl while traced
    (small, _), (large, features) = peak(50), peak(500)
    assert large - small < 0.1 * features


DRAW = """
import collections, numpy as np
from skyscat.learn.dataset import drawn
from skyscat.work.mpi import job_ranks
from skyscat.work.ranks import ALONE

Rows, world = collections.namedtuple("Rows", "key number"), job_ranks()
parts = [Rows(numbers, numbers) for numbers in np.split(np.arange(900), [10, 500])]
own, sent, gather = [[], parts[:1], parts[1:]][world.rank], [], world.gather
world.gather = lambda data: sent.append(len(data)) or gather(data)
for count in (0, 1, 1000, 300):
    np.testing.assert_equal(drawn(own, Rows, count, world), drawn(parts, Rows, count, ALONE))
assert sent[-1] < 16 * 350  # bytes of two columns
"""


def test_ranks_draw_the_rows_of_one_process_and_send_few_others(launch):
    job = launch(3, "-c", DRAW)
    assert job.returncode == 0, job.stderr
