"""Time what a user calls, through Python and the command line. Takes a few minutes.

A first call is in a new process, with the kernels on disk: it includes imports and tables.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from timing import holes, in_new_process, machine, noise, peak_gigabytes, seconds, warm

import skyscat

SMALL, LARGE = 32, 512


def calls(nside: int, folder: str) -> dict:
    sky, mask, path = noise(12 * nside**2), holes(nside), Path(folder, "sky.fits")

    def scat(**options: object) -> skyscat.ScatCov:
        return skyscat.ScatCov(nest=True, **options)

    def gradient() -> None:
        import torch

        scat()(torch.tensor(sky, requires_grad=True)).S4.real.sum().backward()

    def write_and_read() -> None:
        skyscat.write_map(path, skyscat.SkyMap(sky, nest=True), nest=False, overwrite=True)
        skyscat.read_map(path)

    def save_and_load() -> None:
        scat()(sky).save(Path(folder, "c.nc"), overwrite=True)
        skyscat.load(Path(folder, "c.nc"))

    def on_a_footprint() -> None:
        pixels = np.arange(len(sky)) + 4 * (8 * nside) ** 2
        scat()(skyscat.SkyMap(sky, pixels=pixels, nside=8 * nside, nest=True))

    second, third = sky[::-1].copy(), np.roll(sky, 1000)
    located = skyscat.SkyMap(sky, nest=True, frame="galactic")
    return {
        "ScatCov": lambda: scat()(sky),
        "with a mask": lambda: scat()(sky, mask=mask),
        "with cells 64 pixels wide or more": lambda: scat()(sky, cells=max(nside // 64, 1)),
        "with a jackknife": lambda: scat()(sky, jackknife=True),
        "two fields": lambda: scat()(sky, sky[::-1]),
        "three channels": lambda: scat()({"a": sky, "b": second, "c": third}),
        "spin 2": lambda: scat()(skyscat.Spin2(sky, second)),
        "spin 2, with a mask": lambda: scat()(skyscat.Spin2(sky, second), mask=mask),
        "as many pixels, at 8 times the nside": on_a_footprint,
        "float64": lambda: scat(dtype="float64")(sky),
        "3 orientations": lambda: scat(orientations=3)(sky),
        "8 orientations": lambda: scat(orientations=8)(sky),
        "features": lambda: scat().transform(sky),
        "loss and gradient": gradient,
        "transform, save and load": save_and_load,
        "write and read a RING map": write_and_read,
        "rotate a map": lambda: located.rotated("equatorial"),
        "a Gaussian sky like a masked one": lambda: skyscat.simulate.gaussian_like(located, mask, nest=True),
        "simulate a sky": lambda: skyscat.simulate.lognormal_sky(nside, seed=0),
    }


def measure(name: str, nside: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        call = calls(nside, folder)[name]
        return {"first": seconds(call), "warm": warm(call, 0.5), "peak": peak_gigabytes()}


def in_python() -> None:
    print(f"\n| | nside {SMALL}: first (s) | warm (ms) | nside {LARGE}: first (s) | warm (ms) | peak (GB) |")
    print("|---" * 6 + "|")
    for name in calls(SMALL, ""):
        _, small, large = (in_new_process(__file__, name, nside) for nside in (SMALL, SMALL, LARGE))
        times = " | ".join(f"{row['first']:.2f} | {1e3 * row['warm']:.3g}" for row in (small, large))
        print(f"| {name} | {times} | {large['peak']:.2f} |", flush=True)


def command(line: str, folder: str, **environment: str) -> tuple[float, float]:
    """Give the seconds and the peak gigabytes of a command."""
    peak = []

    def run() -> None:
        arguments = [sys.executable, "-m", "skyscat", *line.split()]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        _, status, usage = os.wait4(
            subprocess.Popen(arguments, cwd=folder, env=os.environ | environment, **quiet).pid, 0
        )
        if status and "--mistyped" not in line:
            raise SystemExit(f"skyscat {line} failed")
        peak.append(usage.ru_maxrss / 1e6)

    return seconds(run), peak[0]


def on_the_command_line() -> None:
    print("\n| command | seconds | peak (GB) |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        large = "skyscat.SkyMap(numpy.random.rand(12 * 2048**2).astype('f4'), nest=True, frame='galactic')"
        make = f"import numpy, skyscat; skyscat.write_map('2048.fits', {large}, nest=False)"
        subprocess.run([sys.executable, "-c", make], cwd=folder, check=True)
        one = "sims/lognormal_slope2_contrast1_0000.fits"
        many = " ".join(one.replace("0000", f"{index:04d}") for index in range(500))
        lines = {
            "--help": "--help",
            "a mistyped option": "stats --mistyped",
            "simulate, 1,000 maps of nside 64": "simulate -o sims -n 500 --overwrite",
            "stats, one of them": f"stats {one} -o c.nc --overwrite",
            "stats, nside 2048, RING, cut": "stats 2048.fits --galactic-cut 20 -o c.nc --overwrite",
            "train on the 1,000": "train sims/catalog.csv -o model.nc --overwrite",
            "classify 500": f"classify model.nc {many} -o classes.csv --overwrite",
            "train on their 192,000 cells": "train sims/catalog.csv --cells 4 -o cells.nc --overwrite",
            "test one against Gaussian skies": f"test {one}",
            "synthesize one, 50 iterations": f"synthesize {one} --iterations 50 -o new.fits --overwrite",
            "simulate, 20 maps": "simulate -o few -n 10 --overwrite",
            "compare, on those": "compare few/catalog.csv -o comparison --overwrite",
            "demo": "demo --overwrite",
        }
        for name, line in lines.items():
            time, peak = np.min([command(line, folder) for _ in range(2)], axis=0)
            print(f"| {name} | {time:.2f} | {peak:.2f} |", flush=True)
        for name in ("stats, one of them", "demo"):
            time, peak = command(lines[name], folder, NUMBA_CACHE_DIR=tempfile.mkdtemp(dir=folder))
            print(f"| {name}, compiling the kernels | {time:.2f} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[2:]:
        print(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))
    else:
        print(machine())
        for part in (in_python, on_the_command_line):
            if sys.argv[1:] in ([], [part.__name__]):
                part()
