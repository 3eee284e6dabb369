"""Count the bytes that ranks exchange on two hosts, and model the exchanges of a thousand ranks.

The model adds ``calls * log2(ranks) * latency + bytes at the busiest rank / bandwidth`` to each rank's share
of the work. For many maps, the calls are those counted, and the bytes grow in a line with the maps. For one
map, the bytes are counted from the bands of rings that each rank would be dealt.

Nothing is timed. It needs about 4 GB of memory.
"""

import contextlib
import dataclasses
import json
import math
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil

import skyscat
from skyscat import cli
from skyscat.scattering import sharing
from skyscat.scattering.geometry.sphere import Sphere
from skyscat.simulate.catalog import SkyClass, write_simulations
from skyscat.work.mpi import launched_rank
from skyscat.work.ranks import World

LATENCY, BANDWIDTH = 50e-6, 1e9  # seconds, and bytes a second: TCP over 10-gigabit Ethernet
MANY_RANKS = 1000
MAPS, MANY_MAPS = (12, 24), 100_000  # so few that no rank thins out what it sends, as on many ranks
NSIDES = 512, 2048
MANY_MAP_JOBS = {
    "stats": "stats {}/*.fits -o stats.nc",
    "train": "train {}/catalog.csv --cells 2 -o model.nc",
    "classify": "classify model.nc {}/*.fits -o classes.csv",
}


def run_and_count(arguments: list[str]) -> None:
    """Run a command on this rank. Write down its collective calls, and the bytes of its sums and gathers."""
    counts: Counter[str] = Counter()

    def count(name, size):
        method = getattr(World, name)

        def counted(world, *given, **named):
            result = method(world, *given, **named)
            if world.size > 1:
                counts.update(calls=2, bytes=size(result))  # ranks meet before each exchange
            return result

        setattr(World, name, counted)

    count("sum", lambda total: 4 * total.nbytes)  # out and in, once to reduce and once to share
    count("gather", lambda parts: sum(map(len, parts)))
    count("exchanged", lambda _: 0)  # `borders` counts these
    status = cli.main(arguments)
    if launched_rank() == 0:
        Path("counts.json").write_text(json.dumps(counts))
    sys.exit(status)


def on_the_wire() -> int:
    link = psutil.net_io_counters(pernic=True)["eth0"]
    return link.bytes_sent + link.bytes_recv


def measure(command: str) -> dict[str, int]:
    before = on_the_wire()
    line = f"mpiexec -n 2 {sys.executable} {__file__} {command} --overwrite"
    subprocess.run(line, shell=True, check=True, capture_output=True)
    return json.loads(Path("counts.json").read_text()) | {"wire": on_the_wire() - before}


def borders(sky: skyscat.SkyMap, sizes: tuple[int, ...]) -> Counter[int]:
    """Count the bytes that the busiest rank moves at each scale, in teams of these sizes."""
    totals: Counter[int] = Counter()

    def complete(sphere: Sphere, scale: int, stores: list[np.ndarray]) -> None:
        for size in sizes:
            teams = (SimpleNamespace(rank=rank, size=size) for rank in range(size))
            shares = [sharing._Share(dataclasses.replace(sphere, ranks=size), team) for team in teams]
            row_bytes = sum(store[:, 0].nbytes for store in stores)
            totals[size] += row_bytes * moved([rows_of(share, scale) for share in shares])
            if scale == 1:
                run_bytes = sky.values.itemsize << sharing._RUN_BITS
                totals[size] += run_bytes * moved([runs_of(share) for share in shares])

    with mock.patch.object(Sphere, "complete", complete):
        skyscat.ScatCov()(sky)
    return totals


def rows_of(share: sharing._Share, scale: int) -> tuple[np.ndarray, np.ndarray]:
    """Give the rows that a rank reads at a scale, and those that it has computed."""
    return np.flatnonzero(share._rows_read(scale)), np.flatnonzero(share._rows_computed(scale))


def runs_of(share: sharing._Share) -> tuple[np.ndarray, np.ndarray]:
    """Give the runs of pixels that a rank's finest bands read, and those of its own part of the sky."""
    sources = (share.patch(0, band).sources for band in range(share.bands(0)))
    read = np.concatenate([np.unique(pixels[pixels >= 0] >> sharing._RUN_BITS) for pixels in sources])
    runs = np.arange(12 * share.nside**2 >> sharing._RUN_BITS)
    return read, np.array_split(runs, share._team.size)[share._team.rank]


def moved(ranks: list[tuple[np.ndarray, np.ndarray]]) -> int:
    """From what each rank reads and holds, give the most that one receives and sends."""
    wanted = [read[~np.isin(read, held)] for read, held in ranks]
    length = 1 + max(held.max(initial=0) for _, held in ranks)
    readers = np.bincount(np.concatenate(wanted), minlength=length)
    return max(len(own) + readers[held].sum() for own, (_, held) in zip(wanted, ranks, strict=True))


def print_row(job: str, smaller: dict[str, int], larger: dict[str, int], busiest: float) -> None:
    wire, calls = (smaller["wire"], larger["wire"]), larger["calls"]
    seconds = calls * math.log2(MANY_RANKS) * LATENCY + busiest / BANDWIDTH
    measured = f"{wire[0] / 1e6:.2f} and {wire[1] / 1e6:.2f} MB between two hosts, in {calls} calls"
    print(f"{job}: {measured}; modelled: {busiest / 1e6:.0f} MB at the busiest rank, {seconds:.2f} s")


def many_maps() -> None:
    print(f"{MAPS} maps of nside 64; the model is of {MANY_MAPS:,} maps on {MANY_RANKS:,} ranks")
    for maps in MAPS:
        write_simulations(str(maps), [SkyClass(2.0, 1.0), SkyClass(3.0, 1.0)], nside=64, count=maps // 2)
    for job, command in MANY_MAP_JOBS.items():
        fewer, more = (measure(command.format(maps)) for maps in MAPS)
        each_map = (more["bytes"] - fewer["bytes"]) / (MAPS[1] - MAPS[0])
        print_row(job, fewer, more, more["bytes"] + each_map * (MANY_MAPS - MAPS[1]))


def one_map() -> None:
    print(f"one map of nside {NSIDES}; the model is of the larger")
    for nside in NSIDES:
        skyscat.simulate.lognormal_sky(nside, seed=0).save(f"{nside}.fits")
    smaller, larger = (measure(f"stats {nside}.fits -o stats.nc") for nside in NSIDES)
    counted = borders(skyscat.read_map(f"{nside}.fits"), (2, 16, 128, MANY_RANKS))
    for ranks, busiest in counted.items():
        print(f"  on {ranks} ranks, the busiest moves {busiest / 1e6:.0f} MB of borders and pixels")
    print_row("stats", smaller, larger, larger["bytes"] + busiest)


def traffic() -> None:
    """Count the bytes between two ranks. Run it under cluster/two_hosts.sh."""
    os.environ["SKYSCAT_CACHE_GB"] = "0"  # each number of ranks has tables of its own
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        many_maps()
        one_map()


PARTS = (traffic,)

if __name__ == "__main__":  # a rank that `measure` started
    run_and_count(sys.argv[1:])
