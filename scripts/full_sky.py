"""A full-sky analysis to copy: the class that each part of an observed sky resembles.

    python scripts/full_sky.py data/catalog.csv data/observed.fits results
    mpiexec -n 4 python scripts/full_sky.py CATALOG.csv MAP.fits results

Edit the settings to describe your survey. Run it again after a crash and it resumes.
"""

import argparse
from pathlib import Path

import skyscat
from skyscat.report.html import write_report
from skyscat.work import Runner
from skyscat.work.mpi import job_ranks

CELLS = 2  # the nside of the cells; 32 or more pixels across a cell serve well
GALACTIC_CUT = 15  # degrees
BEAM = None  # the survey's FWHM in arcminutes, or a range such as (30, 60)
NOISE = None  # its deviation in each pixel, in the simulations' units; a range; or a map of it
MIN_SCALE = None  # the shortest wavelength that you trust, in arcminutes
TRANSFORM = None  # "log", "asinh" or "rank", if bright sources dominate


def analyse(catalog: Path, observed: Path, folder: Path) -> None:
    simulations, sky = skyscat.read_catalog(catalog), skyscat.read_map(observed)
    mask = skyscat.galactic_cut(sky, GALACTIC_CUT)
    folder.mkdir(parents=True, exist_ok=True)

    # Every rank makes these calls, and they share the maps.
    model = skyscat.SkyClassifier(
        cells=CELLS, beam=BEAM, noise=NOISE, min_scale=MIN_SCALE, map_transform=TRANSFORM
    )
    model.fit(
        simulations.paths,
        simulations.labels,
        mask=mask,
        masks=simulations.masks,
        groups=simulations.groups,
        runner=Runner(folder / "work"),
    )
    verdict = model.classify(sky)

    if job_ranks().rank == 0:
        model.save(folder / "model.nc", overwrite=True)
        verdict.save(folder / "classes.fits", overwrite=True)
        shown = [(observed.name, *model.measured([sky]))]
        write_report(folder / "report.html", model, shown, verdict, overwrite=True)
        print(model.held_out_ or "a class has only one group, so there is no held-out accuracy")
        print(f"{observed}: {verdict.summaries()[0]}")
        print(f"wrote model.nc, classes.fits and report.html in {folder}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("catalog", type=Path, help="labelled simulations: a CSV of path and label")
    parser.add_argument("observed", type=Path, help="a HEALPix map")
    parser.add_argument("folder", type=Path, help="for the results, which replace earlier ones")
    try:
        analyse(**vars(parser.parse_args()))
    except skyscat.InputError as error:
        parser.exit(1, f"error: {error}\n")
