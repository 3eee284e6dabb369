"""Score every descriptor on lognormal skies, and on turbulence as cubes and as skies.

    python benchmarks/comparison.py CUBES [SECTION...]

CUBES is a folder of MHD cubes with a catalog.csv, as in docs/experiments.md. Every snapshot takes its
turn in being held out.
"""

import argparse
from pathlib import Path

import skyscat
from skyscat.learn.comparison import compare, contenders
from skyscat.simulate.catalog import SkyClass

CLASSES = [SkyClass(slope, contrast) for slope in (2.5, 2.7) for contrast in (0.7, 1.0)]
SKIES = 10  # of each class


def densities(folder):
    catalog = skyscat.read_catalog(folder / "catalog.csv")
    return catalog, [skyscat.read_cube(path, hdu="density") for path in catalog.paths]


def as_trained(skies, labels, cells, **fit):
    """Score the spherical ScatCov as `train` does, with wavelets that reach past a cell's edge."""
    model = skyscat.SkyClassifier(cells=cells, min_sky=1).fit(skies, labels, **fit)
    print(f"  scatcov as trained, {len(model.feature_names_)} features: {model.held_out_}")


def lognormal_cells(_):
    """Compare on the nside-2 cells of nside-64 skies that a cut at 10 degrees leaves clear."""
    skies = [kind.sky(64, 0, index) for kind in CLASSES for index in range(SKIES)]
    labels = [kind.label for kind in CLASSES for _ in range(SKIES)]
    mask = skyscat.galactic_cut(skies[0], 10)
    as_trained(skies, labels, 2, mask=mask)
    return compare(skies, labels, "healpix", mask=mask)


def mhd_cells(folder):
    """Compare on the base pixels of one nside-32 shell in each cube."""
    catalog, cubes = densities(folder)
    skies = [skyscat.simulate.shell_sky(cube, 32, 32) for cube in cubes]
    as_trained(skies, catalog.labels, 1, groups=catalog.groups)
    return compare(skies, catalog.labels, "healpix", groups=catalog.groups)


def mhd_cubes(folder):
    """Compare on the periodic cubes."""
    catalog, cubes = densities(folder)
    descriptors = contenders("3d", parameters={"periodic": True})
    return compare(cubes, catalog.labels, "3d", descriptors, groups=catalog.groups)


SECTIONS = {f.__name__: f for f in (lognormal_cells, mhd_cells, mhd_cubes)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cubes", type=Path)
    parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
    options = parser.parse_args()
    for section in options.sections or SECTIONS:
        print(f"{section}: {SECTIONS[section].__doc__}", flush=True)
        for row in SECTIONS[section](options.cubes).rows():
            print(f"  {row[0]:24}" + "".join(f"{entry:>10}" for entry in row[1:]), flush=True)
