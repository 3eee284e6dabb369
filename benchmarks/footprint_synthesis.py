"""Time the synthesis of a patch at nside 2048 against that of a whole sky of as many pixels.

Each run is a process of its own, which reports its CPU time and its peak memory.
"""

import multiprocessing
import resource
import sys
import time

import healpy as hp
import numpy as np

import skyscat

WHOLE_NSIDE, PATCH_NSIDE = 64, 2048
CENTRES = {"whole sky": None, "equator": (1, 0, 0), "latitude 55": (0.4, 0.4, 0.8), "pole": (0, 0, 1)}


def measure(place: str, polarised: bool, iterations: int) -> str:
    """Synthesise a sum of plane waves, once the kernels are loaded."""
    nside, pixels = WHOLE_NSIDE, np.arange(hp.nside2npix(WHOLE_NSIDE))
    if centre := CENTRES[place]:
        nside, radius = PATCH_NSIDE, 2 * WHOLE_NSIDE / PATCH_NSIDE
        pixels = np.sort(hp.query_disc(nside, centre, radius, nest=True))
    random, directions = np.random.default_rng(0), np.transpose(hp.pix2vec(nside, pixels, nest=True))

    def sky() -> skyscat.SkyMap:
        vectors = nside * np.geomspace(0.02, 1, 500)[:, None] * random.normal(size=(500, 3))
        values = sum(np.cos(directions @ vector + random.uniform(0, 2 * np.pi)) for vector in vectors)
        return skyscat.SkyMap(values, pixels=pixels if centre else None, nside=nside, nest=True)

    target = skyscat.Spin2(sky(), sky()) if polarised else sky()
    skyscat.synthesize(target, iterations=1)
    start = time.process_time()
    skyscat.synthesize(target, iterations=iterations)
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return f"{'Q and U' if polarised else 'scalar':8} {place:12} {seconds:5.1f} s {peak / 1e6:5.2f} GB"


if __name__ == "__main__":
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 150
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for case in ((place, polarised, steps) for polarised in (False, True) for place in CENTRES):
            print(pool.apply(measure, case), flush=True)
