"""The time to read many small maps, and the time and memory to read a small footprint of high nside."""

import tempfile
import time
import tracemalloc
from pathlib import Path

import healpy as hp
import healsparse
import numpy as np

import skyscat


def seconds_each(read, paths):
    start = time.perf_counter()
    for path in paths:
        read(path)
    return (time.perf_counter() - start) / len(paths)


def small_maps(folder, rng):
    for ordering in ("RING", "NESTED"):
        paths = [folder / f"{ordering}{number}.fits" for number in range(200)]
        for path in paths:
            hp.write_map(path, rng.normal(size=12 * 64**2), nest=ordering == "NESTED", dtype=np.float32)
        ours, theirs = (1e3 * seconds_each(read, paths) for read in (skyscat.read_map, hp.read_map))
        print(f"nside 64, {ordering}: {ours:.2f} ms a file; healpy {theirs:.2f} ms")


def footprint(folder, rng):
    pixels = hp.query_disc(8192, hp.ang2vec(0.8, 1), np.radians(np.sqrt(100 / np.pi)), nest=True)
    values = rng.normal(size=len(pixels)).astype(np.float32)
    sky = skyscat.SkyMap(values, pixels=pixels, nside=8192, nest=True)
    skyscat.write_map(folder / "nested.fits", sky)
    skyscat.write_map(folder / "ring.fits", sky, nest=False)
    sparse = healsparse.HealSparseMap.make_empty(32, 8192, np.float32)
    sparse[pixels] = values
    sparse.write(str(folder / "sparse.hsp"))
    for name in ("nested.fits", "ring.fits", "sparse.hsp"):
        seconds = seconds_each(skyscat.read_map, [folder / name] * 3)
        tracemalloc.start()
        skyscat.read_map(folder / name)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"100 square degrees at nside 8192, {name}: {seconds:.2f} s, {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        small_maps(Path(scratch), np.random.default_rng(0))
        footprint(Path(scratch), np.random.default_rng(0))
