"""skyscat against foscat's ``funct(...).eval`` with its defaults. Takes minutes and 7 GB.

Each timing has a process of its own. A first call includes the imports and the tables; skyscat's
kernels are compiled beforehand, and foscat starts without its files. With the argument `cells`, it times only
the features of cells against a whole map's, which takes a minute.
"""

import contextlib
import io
import json
import sys
import tempfile
from functools import partial

from timing import holes, in_new_process, machine, noise, peak_gigabytes, seconds, warm

import skyscat

CASES = {
    "nside 128": ("healpix", (12 * 128**2,)),
    "16 maps, nside 64": ("healpix", (16, 12 * 64**2)),
    "nside 16": ("healpix", (12 * 16**2,)),
    "image 256 x 256": ("2d", (256, 256)),
    "image 1024 x 1024": ("2d", (1024, 1024)),
    "image 333 x 701": ("2d", (333, 701)),
    "series of 2^20": ("1d", (2**20,)),
    "series of 2^12": ("1d", (2**12,)),
}


def measure(case: str, who: str) -> dict[str, float]:
    geometry, shape = CASES[case]
    field, made = noise(*shape), {}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):

        def call() -> None:
            if who != "peer":
                skyscat.ScatCov(geometry, wavelet=who, nest=True)(field)
                return
            if not made:
                from foscat import scat_cov, scat_cov1D, scat_cov2D

                module = {"healpix": scat_cov, "2d": scat_cov2D, "1d": scat_cov1D}[geometry]
                made["operator"] = module.funct(TEMPLATE_PATH=folder)
            made["operator"].eval(field)

        return {"first": seconds(call), "memory": peak_gigabytes(), "warm": warm(call)}


def main() -> None:
    print(machine())
    print(f"{'':28}{'warm':^30}{'first call':^26}{'memory (GB)':^22}")
    print(
        f"{'case':20}{'wavelet':8}"
        + f"{'foscat':>10}{'skyscat':>12}{'ratio':>8}"
        + f"{'foscat':>9}{'skyscat':>9}{'ratio':>8}" * 2
    )
    for case, (geometry, _) in CASES.items():
        peer = in_new_process(__file__, case, "peer")
        for wavelet in ("sharp", "foscat") if geometry == "healpix" else ("foscat",):
            in_new_process(__file__, case, wavelet)
            ours = in_new_process(__file__, case, wavelet)
            ratio = {key: peer[key] / ours[key] for key in peer}
            print(
                f"{case:20}{wavelet:8}{peer['warm']:>8.3f} s{ours['warm'] * 1e3:>9.2f} ms"
                f"{ratio['warm']:>7.0f}x"
                f"{peer['first']:>7.1f} s{ours['first']:>7.2f} s{ratio['first']:>7.0f}x"
                f"{peer['memory']:>9.2f}{ours['memory']:>9.2f}{ratio['memory']:>7.0f}x",
                flush=True,
            )
    scat = skyscat.ScatCov(nest=True)
    for nside in (64, 128, 512):
        sky, mask = noise(12 * nside**2), holes(nside)
        cost = warm(lambda: scat(sky, mask=mask)) / warm(lambda: scat(sky))  # noqa: B023
        print(f"the same mask again at nside {nside} costs {cost:.2f}x")


def cells() -> None:
    print(machine())
    scat = skyscat.ScatCov(nest=True)
    for nside in (32, 64, 128, 256, 512, 1024):
        sky = noise(12 * nside**2)
        whole, *parts = (warm(partial(scat.features, sky, cells=n)) for n in (None, 1, 2, 4, 8))
        costs = ", ".join(f"{part / whole:.2f}x" for part in parts)
        print(f"nside {nside}: a whole map's features take {whole * 1e3:.1f} ms; cells=1, 2, 4, 8: {costs}")


if __name__ == "__main__":
    if sys.argv[1:] == ["cells"]:
        cells()
    else:
        print(json.dumps(measure(*sys.argv[1:]))) if sys.argv[1:] else main()
