"""Time ``skyscat train`` on one and two ranks, and model its cost on a thousand.

    python benchmarks/ranks.py [--maps 2000] [--nside 64] [--cells 4]

Every rank has one thread. The maps go to a temporary folder: 0.4 GB with the defaults.
"""

import argparse
import functools
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from timing import machine, peak_gigabytes, seconds

from skyscat import cli, read_catalog
from skyscat.io.output import write_csv
from skyscat.learn import calibration
from skyscat.simulate.catalog import SkyClass, write_simulations
from skyscat.work import Runner
from skyscat.work.mpi import job_ranks, launched_rank
from skyscat.work.ranks import World

CLASSES = [SkyClass(slope, 1.0) for slope in (2.0, 2.3, 2.6, 2.9)]
MANY_RANKS = 1000
PROBE_BYTES = 8_000_000


def train_and_account(arguments: list[str]) -> dict[str, float]:
    """Train on this rank; give the seconds in work that ranks share, and what they exchange."""
    account: Counter[str] = Counter()

    def timed(function):
        def call(*given, **named):
            start, result = time.perf_counter(), function(*given, **named)
            account["shared"] += time.perf_counter() - start
            return result

        return call

    def counted(world, array, add=World.sum):
        account.update(exchanges=1, bytes=8 * np.size(array))
        return add(world, array)

    Runner.each, World.sum = timed(Runner.each), counted
    for name in ("class_moments", "shrunk", "_scored", "_calibrate", "_evaluate"):
        setattr(calibration, name, timed(getattr(calibration, name)))
    if status := cli.main(["train", *arguments]):
        sys.exit(status)
    return {**account, "gigabytes": peak_gigabytes()}


def probe_exchange(_: list[str]) -> dict[str, float]:
    """Give the seconds that a sum over ranks takes, with one number and for each further byte."""
    sums = (functools.partial(job_ranks().sum, np.zeros(size)) for size in (1, PROBE_BYTES // 8))
    small, large = (float(np.median([seconds(call) for _ in range(21)])) for call in sums)
    return {"latency": small, "per byte": (large - small) / PROBE_BYTES}


WORKERS = {worker.__name__: worker for worker in (train_and_account, probe_exchange)}


def launch(ranks: int, worker, *arguments: object) -> dict[str, float]:
    mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    command = [mpiexec, "-n", str(ranks), sys.executable, __file__, worker.__name__, *map(str, arguments)]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1"}
    start = time.perf_counter()
    output = subprocess.run(command, env=one_thread, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1]) | {"wall": time.perf_counter() - start}


def print_model(few: dict[str, float], many: dict[str, float], two: dict[str, float]) -> None:
    link = launch(2, probe_exchange)

    def line(name: str) -> tuple[float, float]:
        """Give the constant part of a quantity, and its part for each map."""
        slope = max((many[name] - few[name]) / (many["maps"] - few["maps"]), 0)
        return many[name] - slope * many["maps"], slope

    (start, whole), (_, shared), (fixed_bytes, map_bytes) = map(line, ("wall", "shared", "bytes"))
    repeated = max(whole - shared, 0)

    def cost(maps: float, ranks: int) -> float:
        a_round = two["exchanges"] * link["latency"] + (fixed_bytes + map_bytes * maps) * link["per byte"]
        return start + repeated * maps + shared * math.ceil(maps / ranks) + math.log2(ranks) * a_round

    print("\nseconds for N maps on R ranks = start + repeated N + shared N / R + exchange log2 R")
    print(f"  start: {start:.2f} s")
    print(f"  for each map: repeated {1e6 * repeated:.0f} us, shared {1e3 * shared:.2f} ms")
    print(f"  exchange: {two['exchanges']} sums, of {fixed_bytes / 1e6:.2f} MB + {map_bytes:.0f} bytes a map")
    print(f"  within this node: {1e6 * link['latency']:.0f} us a sum, {1e-9 / link['per byte']:.1f} GB/s")
    print(f"  check, on two ranks: {cost(two['maps'], 2):.1f} s modelled, {two['wall']:.1f} s measured")
    for maps in (10_000, 100_000, 1_000_000):
        alone, spread = cost(maps, 1), cost(maps, MANY_RANKS)
        print(f"  {maps:>9,} maps: {alone:7.0f} s on one rank, {spread:5.1f} s on {MANY_RANKS:,}")
    print("  A network and a shared disk are slower than this node; the model leaves them out.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--maps", type=int, default=2000, help="the smaller catalogue has a tenth of these")
    parser.add_argument("--nside", type=int, default=64)
    parser.add_argument("--cells", type=int, default=4)
    given = parser.parse_args()
    print(f"{machine()}; nside {given.nside}, cells of nside {given.cells}, {len(CLASSES)} classes")
    with tempfile.TemporaryDirectory() as folder:
        listed = read_catalog(write_simulations(folder, CLASSES, nside=given.nside, count=given.maps // 4))

        def train(ranks: int, step: int) -> dict[str, float]:
            rows, catalog = (
                list(zip(listed.paths, listed.labels, strict=True))[::step],
                Path(folder, "some.csv"),
            )
            write_csv(catalog, [("path", "label"), *rows], overwrite=True)
            options = "-o", Path(folder, "model.nc"), "--cells", given.cells, "--overwrite"
            return launch(ranks, train_and_account, catalog, *options) | {"maps": len(rows), "ranks": ranks}

        train(1, 10)  # which may compile the kernels
        few, many, two = train(1, 10), train(1, 1), train(2, 1)
    print(f"{'ranks':>5} {'maps':>6} {'seconds':>8} {'peak MB of rank 0':>18}")
    for run in (few, many, two):
        print(f"{run['ranks']:5} {run['maps']:6} {run['wall']:8.1f} {1e3 * run['gigabytes']:18.0f}")
    print(f"two ranks are {many['wall'] / two['wall']:.2f}x one, start-up included")
    growth = many["gigabytes"] / few["gigabytes"] - 1
    print(f"memory changes by {growth:+.1%} from {few['maps']} to {many['maps']} maps")
    print_model(few, many, two)


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] in WORKERS:
        found = WORKERS[sys.argv[1]](sys.argv[2:])
        if launched_rank() == 0:
            print(json.dumps(found))
    else:
        main()
