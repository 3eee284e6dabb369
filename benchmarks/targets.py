"""Time the commands and calls that users wait for longest, beside the target of each.

    python benchmarks/targets.py [ROW...] [--quick] [--against CHECKOUT]

It takes about six minutes on two cores, 7 GB of memory and 6 GB in the temporary folder. Each
figure has a process of its own, with the kernels on disk. The tables start from an empty cache.
"""

import argparse
import compileall
import contextlib
import io
import itertools
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import ratios
from timing import holes, in_new_process, machine, noise, output_of, seconds, warm

import skyscat

Row = tuple[str, str, str]  # what was timed, its figure, and its target
RUNS = 3  # of a command, of which the median is taken
ONE_THREAD = {"NUMBA_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
AVX2 = {"NUMBA_CPU_NAME": "x86-64-v3", "NUMBA_CPU_FEATURES": "+avx2,+fma"}


def command(*words: object, ranks: int = 0, **variables: str) -> float:
    """Time a command of skyscat's, alone or under mpiexec."""
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    launcher = [shutil.which("mpiexec", path=search), "-n", ranks] if ranks else []
    line = list(map(str, [*launcher, sys.executable, "-m", "skyscat", *words, "--overwrite"]))
    return seconds(partial(output_of, line, **variables))


def probe(
    function: Callable[..., dict[str, float]], *arguments: object, **variables: str
) -> dict[str, float]:
    """Call a function of this script in a new process."""
    return in_new_process(__file__, "--probe", json.dumps([function.__name__, *arguments]), **variables)


def transform(nside: int, wavelet: str | None) -> dict[str, float]:
    scat = skyscat.ScatCov(nest=True, wavelet=wavelet)
    scat(noise(768), mask=holes(8))
    call = partial(scat, noise(12 * nside**2), mask=holes(nside))
    return {"first": seconds(call), "warm": seconds(call) if nside > 1024 else warm(call, 0.5)}


def mask_cost(nside: int) -> dict[str, float]:
    call = partial(skyscat.ScatCov(nest=True), noise(12 * nside**2))
    masks = itertools.cycle([holes(nside), holes(nside)[::-1].copy()])  # only the last one's covers are kept
    calls = {"same": partial(call, mask=next(masks)), "new": lambda: call(mask=next(masks))}
    return {name: warm(masked, 0.3) / warm(call, 0.3) for name, masked in calls.items()}


def three_point(side: int) -> dict[str, float]:
    skyscat.ThreePCF()(noise(32, 32))
    call = partial(skyscat.ThreePCF(), noise(side, side))
    return {"first": seconds(call), "warm": warm(call, 0.5)}


def unshared(*words: str) -> dict[str, float]:
    """Run a command on one thread. Give its seconds, and those outside what threads or workers share."""
    from skyscat import cli, work
    from skyscat.scattering.kernels import runtime
    from skyscat.work import threads

    shared, depth = 0.0, 0

    def timed(function: Callable[..., object]) -> Callable[..., object]:
        def call(*given: object) -> object:
            nonlocal shared, depth
            start = time.process_time()
            depth += 1
            try:
                return function(*given)
            finally:
                depth -= 1
                shared += 0 if depth else time.process_time() - start

        return call

    threads.on_threads = runtime.on_threads = timed(threads.on_threads)
    if words[0] == "train":
        work.Runner._batch = timed(work.Runner._batch)
    with contextlib.redirect_stdout(io.StringIO()):
        if cli.main([*words, "--overwrite"]):
            raise SystemExit(1)
    return {"all": time.process_time(), "serial": time.process_time() - shared}


@dataclass
class Targets:
    """Each method gives rows of the table. With `quick`, every size is small."""

    folder: Path
    quick: bool
    against: Path | None

    def side(self, full: int) -> int:
        """Give a size, or a sixteenth of it."""
        return full // 16 if self.quick else full

    def sky_file(self, nside: int) -> Path:
        """Write a RING map, once."""
        path = self.folder / f"{nside}.fits"
        if not path.exists():
            skyscat.write_map(
                path, skyscat.SkyMap(noise(12 * nside**2), nest=True, frame="galactic"), nest=False
            )
        return path

    @cached_property
    def catalogs(self) -> dict[int, Path]:
        """Simulate skies of nside 64, and list all, half and a fiftieth of them."""
        command("simulate", "-o", self.folder / "sims", "-n", 100 if self.quick else 1000)
        heading, *rows = (self.folder / "sims" / "catalog.csv").read_text().splitlines()
        paths = {step: self.folder / "sims" / f"every{step}.csv" for step in (1, 2, 50)}
        for step, path in paths.items():
            path.write_text("\n".join([heading, *rows[:: min(step, len(rows) // 12)]]))
        return paths

    def stats(self, nside: int) -> tuple[object, ...]:
        """Give the words that measure a masked map."""
        return "stats", self.sky_file(nside), "--galactic-cut", 20, "-o", self.folder / "c.nc"

    def train(self, step: int) -> tuple[object, ...]:
        """Give the words that train on one of the `catalogs`."""
        return "train", self.catalogs[step], "-o", self.folder / "model.nc"

    def large(self) -> Iterator[Row]:
        """Measure a large file, without and with its tables on disk."""
        command(*self.stats(64))
        first, *later = (command(*self.stats(self.side(2048))) for _ in range(1 + RUNS))
        figure = f"{np.median(later):.2f} s; {first:.1f} s at first"
        yield "`stats` on a masked nside-2048 file", figure, "3.5 s"

    def training(self) -> Iterator[Row]:
        """Train on many small files."""
        command(*self.train(50))
        times = [command(*self.train(2)) for _ in range(RUNS)]
        yield "`train` on 1,000 nside-64 files", f"{np.median(times):.2f} s", "5 s"

    def comparing(self) -> Iterator[Row]:
        """Score every descriptor, and do the same with any other checkout."""
        words = "compare", self.catalogs[50], "-o", self.folder / "comparison"
        ours = min(command(*words) for _ in range(2))  # the first run may compile
        yield "`compare` on 40 nside-64 files", f"{ours:.1f} s", ""
        if self.against:
            other = {"PYTHONPATH": str(self.against), "PYTHONSAFEPATH": "1"}
            theirs = min(command(*words, **other) for _ in range(2))
            yield f"that over {self.against.name}'s", f"{theirs / ours:.1f}x ({theirs:.0f} s)", "5x"

    def small(self) -> Iterator[Row]:
        """Measure a map so small that only the start-up counts."""
        times = [command("stats", self.sky_file(64), "-o", self.folder / "c.nc") for _ in range(1 + RUNS)]
        yield "`stats` on one nside-64 map, saved", f"{np.median(times[1:]):.2f} s", "0.9 s"

    def batch(self) -> Iterator[Row]:
        """Compare a batch of small maps with foscat."""
        case = "nside 16" if self.quick else "16 maps, nside 64"
        peer, ours = (in_new_process(ratios.__file__, case, who)["warm"] for who in ("peer", "sharp"))
        yield "16 maps of nside 64, over foscat", f"{peer / ours:.0f}x ({1e3 * ours:.1f} ms)", "250x"

    def mask(self) -> Iterator[Row]:
        """Compare a mask of 200 holes with none."""
        costs = [probe(mask_cost, self.side(nside)) for nside in (128, 256, 512)]
        for which, name in (("same", "the last map's mask"), ("new", "a new mask")):
            figures = ", ".join(f"{cost[which]:.2f}x" for cost in costs)
            yield f"the cost of {name} at nside 128, 256, 512", figures, "1.3x"

    def finest(self) -> Iterator[Row]:
        """Transform maps whose tables outgrow the cache in memory."""
        for name, nside, wavelet, target in (
            ("nside 4096, masked, warm", 4096, None, "11 s"),
            ("foscat's wavelet at nside 2048, masked, warm", 2048, "foscat", "6 s"),
        ):
            with tempfile.TemporaryDirectory(dir=self.folder) as cache:  # both would not fit in one
                times = probe(transform, self.side(nside), wavelet, XDG_CACHE_HOME=cache)
            yield name, f"{times['warm']:.1f} s; {times['first']:.1f} s at first", target

    def triangles(self) -> Iterator[Row]:
        """Count the triangles of an image whose filters are too large to keep."""
        times = probe(three_point, self.side(600))
        figure = f"{times['warm']:.2f} s; {times['first']:.2f} s at first"
        yield "`ThreePCF` on a non-periodic 600² image", figure, "0.4 s"

    def ranks(self) -> Iterator[Row]:
        """Compare two ranks with one, each on one thread, start-up included."""
        command(*self.train(50), "--cells", 4)
        one, two = (command(*self.train(1), "--cells", 4, ranks=ranks, **ONE_THREAD) for ranks in (1, 2))
        yield "two ranks over one: `train` on 2,000 maps' cells", f"{one / two:.2f}x ({two:.1f} s)", "1.85x"

    def serial(self) -> Iterator[Row]:
        """Find the share on one thread of what a large job takes beyond a tiny one."""
        command(*self.stats(self.side(2048)))
        for name, tiny, large in (
            ("the nside-2048 `stats`", self.stats(64), self.stats(self.side(2048))),
            ("the 1,000-file `train`", self.train(50), self.train(2)),
        ):
            start, whole = (probe(unshared, *map(str, words), **ONE_THREAD) for words in (tiny, large))
            share = (whole["serial"] - start["serial"]) / (whole["all"] - start["all"])
            figure = f"{share:.1%}; {whole['serial'] / whole['all']:.0%} with start-up"
            yield f"share on one thread of {name}", figure, "5%"

    def avx2(self) -> Iterator[Row]:
        """Compile for a processor without AVX-512, and run that here."""
        own, narrow = (probe(transform, self.side(256), None, **cpu)["warm"] for cpu in ({}, AVX2))
        yield (
            "nside 256, masked, compiled for AVX2",
            f"{1e3 * narrow:.0f} ms, {narrow / own:.2f}x the time",
            "",
        )


ROWS = (
    "large",
    "training",
    "comparing",
    "small",
    "batch",
    "mask",
    "finest",
    "triangles",
    "ranks",
    "serial",
    "avx2",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; default: all")
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that it runs")
    parser.add_argument("--against", type=Path, help="another checkout, whose `compare` is timed too")
    parser.add_argument("--probe", type=json.loads, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.probe:
        name, *arguments = given.probe
        print(json.dumps(globals()[name](*arguments)))
        return
    if unknown := set(given.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    print(machine() + "; small sizes, not those named" * given.quick)
    print("\n| | measured | target |\n|---|---|---|")
    compileall.compile_dir(Path(skyscat.__file__).parent, quiet=1)  # as pip does when it installs
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        targets = Targets(Path(folder), given.quick, given.against)
        for name in given.rows or ROWS:
            for row in getattr(targets, name)():
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
