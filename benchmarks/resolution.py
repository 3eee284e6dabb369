"""Time and memory up to nside 4096, and the cost of cells, several masks and a small footprint."""

import functools
import json
import sys

import numpy as np
from timing import holes, in_new_process, machine, noise, peak_gigabytes, seconds, warm

import skyscat

CASES = [
    (256, "sharp", 3),
    (512, "sharp", 3),
    (1024, "sharp", 3),
    (2048, "sharp", 3),
    (4096, "sharp", 3),
    (2048, "foscat", 3),
    (512, "sharp", 5),
    (512, "foscat", 5),
]


def measure(nside: int, wavelet: str, size: int) -> dict[str, float]:
    scat = skyscat.ScatCov(nest=True, wavelet=wavelet, kernel_size=size)
    scat(noise(768), mask=holes(8))
    before = peak_gigabytes()
    sky, mask = noise(12 * nside**2), holes(nside)
    first = seconds(lambda: scat(sky, mask=mask))
    memory = peak_gigabytes()
    return {
        "first": first,
        "memory": memory,
        "added": memory - before,
        "warm": warm(lambda: scat(sky, mask=mask)),
    }


def main() -> None:
    print(f"{machine()}; masked float32 maps, all scales; a first call builds the stencils")
    print(
        "nside wavelet kernel  first (s)  warm (s)  peak (GB)"
        "   per pixel: first (ns)  warm (ns)  added (bytes)"
    )
    for nside, wavelet, size in CASES:
        r, per = in_new_process(__file__, nside, wavelet, size), 1e9 / (12 * nside**2)
        print(
            f"{nside:5} {wavelet:7} {size:6} {r['first']:10.2f} {r['warm']:9.3f} {r['memory']:10.2f} "
            f"{r['first'] * per:23.0f} {r['warm'] * per:10.0f} {r['added'] * per:14.0f}",
            flush=True,
        )

    scat, nside = skyscat.ScatCov(nest=True), 512
    sky, mask = noise(12 * nside**2), holes(nside)
    full, masked = warm(lambda: scat(sky)), warm(lambda: scat(sky, mask=mask))
    print(f"at nside {nside}, against {full * 1e3:.0f} ms for the full sky:")
    print(f"  768 cells: {warm(lambda: scat(sky, cells=8)) / full:.2f}x")
    print(f"  jackknife: {warm(lambda: scat(sky, jackknife=True)) / full:.2f}x")
    print(f"  two fields: {warm(lambda: scat(sky, sky)) / full:.2f}x")
    radius = np.degrees(np.arccos(0.9))
    for latitude in (90, 45, 0):
        patch = 1 - skyscat.disc_mask(nside, [(30, latitude, radius)]).values
        cost = warm(functools.partial(scat, sky, mask=patch)) / full
        print(f"  a disc of 5% of the sky at latitude {latitude}: {cost:.2f}x")
    weightings = mask * np.random.default_rng(2).uniform(0.1, 1, (8, len(mask))).astype(np.float32)
    cost = warm(lambda: scat(sky, mask=weightings)) / (8 * masked)
    print(f"  8 masks that hide the same pixels: {cost:.2f}x 8 calls")


if __name__ == "__main__":
    print(json.dumps(measure(int(sys.argv[1]), sys.argv[2], int(sys.argv[3])))) if sys.argv[1:] else main()
