"""Time the baseline descriptors beside their peers.

    python benchmarks/baselines.py [CASE...] [--quick] [--data FOLDER]

Each contender runs in a new process. "First" is its imports, set-up and first call, with skyscat's
kernels already on disk; "later" is the median of further calls, for one field. The ratio is of
"later", to the first row of the case. The peers come with ``pip install '.[benchmark]'``, but for
S. Cheng's ``scattering``: put a clone of github.com/SihaoCheng/scattering_transform on PYTHONPATH.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import sys
import tempfile
import types
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from timing import in_new_process, machine, noise, peak_gigabytes, seconds, warm

import skyscat

Call = Callable[[], object]
Contender = Callable[[np.ndarray], Call]  # sets up for a field, and gives the call to time
PEERS = ("kymatio", "pywst", "sarabande", "scattering", "turbustat")


def octaves(field: np.ndarray) -> int:
    return field.shape[-1].bit_length() - 1


def own(name: str, *arguments: object, **options: object) -> Contender:
    return lambda field: partial(getattr(skyscat, name)(*arguments, **options), field)


def kymatio_torch() -> types.ModuleType:
    """Import kymatio, which needs a function that SciPy has dropped."""
    import scipy.special

    scipy.special.sph_harm = lambda m, l, azimuth, polar: scipy.special.sph_harm_y(l, m, polar, azimuth)
    return importlib.import_module("kymatio.torch")


def supply_pkg_resources() -> None:
    """Stand in for a module that setuptools has dropped, and that the timed code does not use."""
    module = types.ModuleType("pkg_resources")
    module.get_distribution = importlib.metadata.distribution
    module.DistributionNotFound = importlib.metadata.PackageNotFoundError
    sys.modules.setdefault("pkg_resources", module)


def kymatio_2d(field: np.ndarray) -> Call:
    import torch

    scattering = kymatio_torch().Scattering2D(octaves(field) - 1, field.shape[-2:], L=8)
    return partial(scattering, torch.from_numpy(field))


def kymatio_3d(field: np.ndarray) -> Call:
    import torch

    scattering = kymatio_torch().HarmonicScattering3D(octaves(field), field.shape, L=8)
    return partial(scattering, torch.from_numpy(field))


def pywst_2d(field: np.ndarray) -> Call:
    import pywst

    return partial(pywst.WSTOp(*field.shape[-2:], octaves(field) - 1, 8, OS=1).apply, field)


def cheng_2d(field: np.ndarray) -> Call:
    import scattering

    calculator = scattering.Scattering2d(*field.shape[-2:], J=octaves(field) - 1, L=8, device="cpu")
    images = field.reshape(-1, *field.shape[-2:])
    return partial(calculator.scattering_coef, images, j1j2_criteria="j2>j1")


def sarabande_2d(field: np.ndarray) -> Call:
    supply_pkg_resources()
    import sarabande

    def call() -> None:
        with tempfile.TemporaryDirectory() as folder:
            job = sarabande.measure(
                nPCF=3,
                projected=True,
                m_max=9,
                density_field_data=field.astype(float),
                save_dir=f"{folder}/",
                save_name="zeta",
                nbins=octaves(field),
                bin_spacing="LIN",
                normalize=False,
            )
            sarabande.calc_zeta(job, verbose_flag=False, parallelized=False)

    return call


def turbustat_2d(boundary: str, field: np.ndarray) -> Call:
    supply_pkg_resources()
    from astropy.io import fits
    from turbustat.statistics import DeltaVariance

    np.NaN = np.nan  # TurbuStat predates NumPy 2

    lags = np.array(skyscat.DeltaVariance().settings(field.shape)["lags"])
    job = DeltaVariance(fits.PrimaryHDU(field.astype(float)), lags=lags)
    return partial(job.compute_deltavar, boundary=boundary, show_progress=False)


def cases(quick: bool) -> dict[str, tuple[tuple[int, ...], int, dict[str, Contender]]]:
    """Give each case's shape, the number of fields in that, and its contenders."""
    j, j3, nside = (5, 3, 8) if quick else (8, 6, 128)
    image, cube, edges = (2**j,) * 2, (2**j3,) * 3, [2**i for i in range(j + 1)]
    scattering = {
        "WST2D": own("WST2D", j - 1, periodic=True),
        "RWST": own("RWST", j - 1, periodic=True),
        "WST2D, not periodic": own("WST2D", j - 1),
        "kymatio": kymatio_2d,
        "pywst": pywst_2d,
        "scattering": cheng_2d,
    }
    triangles = {
        "ThreePCF": own("ThreePCF", edges, periodic=True),
        "ThreePCF, not periodic": own("ThreePCF", edges),
        "sarabande": sarabande_2d,
    }
    solid = {"WST3D": own("WST3D", j3 + 1, periodic=True)}
    periodic = {
        "DeltaVariance": own("DeltaVariance", periodic=True),
        "turbustat": partial(turbustat_2d, "wrap"),
    }
    edged = {"DeltaVariance": own("DeltaVariance"), "turbustat": partial(turbustat_2d, "fill")}
    return {
        "wst2d": (image, 1, scattering),
        "wst2d-batch": ((16, *image), 16, scattering),
        "wst3d": (cube, 1, solid | {"kymatio": kymatio_3d}),
        "wst3d-large": ((2 ** (j3 + 2),) * 3, 1, solid | {"WST3D, not periodic": own("WST3D", j3 + 1)}),
        "3pcf": (image, 1, triangles),
        "delta-variance": (image, 1, periodic),
        "delta-variance-edges": (image, 1, edged),
        "power-spectrum": (
            image,
            1,
            {"periodic": own("PowerSpectrum", periodic=True), "not periodic": own("PowerSpectrum")},
        ),
        "angular-power-spectrum": (
            (12 * nside**2,),
            1,
            {"AngularPowerSpectrum": own("AngularPowerSpectrum", nest=True)},
        ),
    }


def measure(case: str, contender: str, quick: bool) -> dict[str, float]:
    shape, count, contenders = cases(quick)[case]
    field, calls = noise(*shape), []

    def start() -> None:
        calls.append(contenders[contender](field))
        calls[0]()

    with contextlib.redirect_stdout(sys.stderr):
        first = seconds(start)
        later = seconds(calls[0]) if quick or first > 20 else warm(calls[0])
    return {"first": first, "later": later / count, "peak": peak_gigabytes()}


def compare(case: str, quick: bool) -> None:
    shape, _, contenders = cases(quick)[case]
    print(f"\n{case}, {' x '.join(map(str, shape))}\n")
    print("| | first (s) | later (ms) | ratio | peak (GB) |\n|---|---|---|---|---|")
    reference = None
    for name in contenders:
        if name in PEERS and importlib.util.find_spec(name) is None:
            print(f"| {name} | not installed | | | |")
            continue
        if name not in PEERS and not quick:  # put the kernels on disk
            in_new_process(__file__, case, "--one", name, "--quick")
        row = in_new_process(__file__, case, "--one", name, *["--quick"] * quick)
        reference = reference or row["later"]
        ratio = row["later"] / reference
        print(f"| {name} | {row['first']:.2f} | {1e3 * row['later']:.4g} | {ratio:.2f} | {row['peak']:.2f} |")


def real_files(folder: Path) -> None:
    """Time every descriptor, with its defaults, on each image or cube of a folder."""
    from astropy.io import fits

    from skyscat.results.registry import descriptor_class, descriptor_names

    print("\n| file | shape | descriptor | later (ms) |\n|---|---|---|---|")
    for path in sorted(folder.glob("*.fits")):
        field = fits.getdata(path)
        for name in descriptor_names(f"{field.ndim}d"):
            if name != "scatcov":
                later = warm(partial(descriptor_class(name)(), field))
                print(f"| {path.name} | {' x '.join(map(str, field.shape))} | {name} | {1e3 * later:.4g} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help=f"any of {', '.join(cases(True))}; default: all"
    )
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that it runs")
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="time on the FITS images and cubes there")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(cases(True)):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    if options.one:
        print(json.dumps(measure(options.cases[0], options.one, options.quick)))
        return
    print(machine())
    for case in options.cases or ([] if options.data else cases(True)):
        compare(case, options.quick)
    if options.data:
        real_files(options.data)


if __name__ == "__main__":
    main()
