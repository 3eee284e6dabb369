"""The time of a default synthesis, and the correlations of channels that are made together.

python benchmarks/synthesis.py time DUST.fits [NSIDE]
python benchmarks/synthesis.py channels DUST.fits HI.fits IQU.fits [NSIDE]    # HI and IQU are Galactic
"""

import sys

import numpy as np
from timing import machine, seconds

import skyscat


def timed(path: str, nside: str = "256") -> None:
    print(machine())
    sky = skyscat.read_map(path, nside=int(nside))
    skyscat.synthesize(sky.degraded(16), iterations=1)  # imports torch, and loads the kernels
    cut = skyscat.galactic_cut(sky, 20)
    print(f"synthesis at nside {nside}: {seconds(lambda: skyscat.synthesize(sky)):.1f} s")
    print(f"the same under a 20° cut: {seconds(lambda: skyscat.synthesize(sky, mask=cut)):.1f} s")


def channels(dust_path: str, hi_path: str, iqu_path: str, nside: str = "64") -> None:
    dust = skyscat.read_map(dust_path).rotated("galactic").degraded(int(nside))
    hi = skyscat.read_map(hi_path, frame="galactic", nside=int(nside))
    iqu = {name: field.degraded(int(nside)) for name, field in skyscat.read_maps(iqu_path).items()}
    scat = skyscat.ScatCov()
    for target in {"dust": dust, "hi": hi}, iqu:
        for label, mask in ("full sky", None), ("20° cut", skyscat.galactic_cut(dust, 20)):
            made = skyscat.synthesize(target, mask=mask)
            found, wanted = (c.normalized().iso_mean() for c in (scat(made), scat(target, mask=mask)))
            for a, b in found.channel_pairs:
                if a != b:
                    errors = np.round(found[a, b].S2 - wanted[a, b].S2, 3)
                    print(f"{a} with {b}, {label}: the correlation at each scale is off by {errors}")


if __name__ == "__main__":
    {"time": timed, "channels": channels}[sys.argv[1]](*sys.argv[2:])
