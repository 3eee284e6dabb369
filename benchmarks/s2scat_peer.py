"""Time s2scat's scattering covariances beside skyscat's.

    python benchmarks/s2scat_peer.py OTHER_PYTHON [--bandlimit 128]

s2scat needs NumPy 1, so it runs in an environment of its own: ``pip install s2scat torch`` there.
It takes harmonic coefficients up to L, with 2 N - 1 = 5 directions. skyscat takes a map of nside
L / 2, with 5 orientations. The two define their wavelets differently, so only the times compare.
"""

import argparse
import json
import subprocess
import time
from collections.abc import Callable

import numpy as np

AZIMUTHAL_BANDLIMIT = 3
REPEATS = 5


def theirs(bandlimit: int) -> Callable[[], object]:
    import jax

    jax.config.update("jax_enable_x64", True)  # as s2scat asks: in single precision a call may never end
    import s2scat

    random = np.random.default_rng(0)
    shape = bandlimit, bandlimit
    harmonics = jax.numpy.asarray(np.tril(random.normal(size=shape) + 1j * random.normal(size=shape)))
    encoder = s2scat.build_encoder(bandlimit, AZIMUTHAL_BANDLIMIT)
    return lambda: jax.block_until_ready(encoder(harmonics))


def ours(bandlimit: int) -> Callable[[], object]:
    import skyscat

    sky = np.random.default_rng(0).standard_normal(12 * (bandlimit // 2) ** 2, np.float32)
    scat = skyscat.ScatCov(nest=True, orientations=2 * AZIMUTHAL_BANDLIMIT - 1)
    return lambda: scat(sky)


def timed(set_up: Callable[[int], Callable[[], object]], bandlimit: int) -> list[float]:
    """Give the seconds to the first result, and the median of later calls."""
    stamps = [time.perf_counter()]
    call = set_up(bandlimit)
    for _ in range(1 + REPEATS):
        call()
        stamps.append(time.perf_counter())
    first, *later = np.diff(stamps).tolist()
    return [first, float(np.median(later))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("python", nargs="?", help="the Python that has s2scat")
    parser.add_argument("--bandlimit", type=int, default=128)
    given = parser.parse_args()
    if not given.python:  # this is that Python
        print(json.dumps(timed(theirs, given.bandlimit)))
        return
    printed = subprocess.check_output([given.python, __file__, "--bandlimit", str(given.bandlimit)])
    peer, own = json.loads(printed.splitlines()[-1]), timed(ours, given.bandlimit)
    print("| | first (s) | warm (ms) | ratio |\n|---|---|---|---|")
    for name, (first, warm) in (("skyscat", own), ("s2scat", peer)):
        print(f"| {name} | {first:.2f} | {1e3 * warm:.4g} | {warm / own[1]:.0f} |")


if __name__ == "__main__":
    main()
