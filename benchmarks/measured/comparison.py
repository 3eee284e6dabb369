"""Score every descriptor on lognormal skies, on turbulence as skies and as cubes, and on toy lensing.

CUBES is a folder of MHD cubes with a catalog.csv, as in docs/comparison.md. Every snapshot takes its
turn in being held out. TOY.py is the module of lensing.py. Under mpiexec, ranks share the maps.
"""

from pathlib import Path
from types import SimpleNamespace

from common import row
from lensing import load_toy, maps_of, planned
from matplotlib.figure import Figure

import skyscat
from skyscat.learn.comparison import compare, contenders
from skyscat.report.comparison import KEY, draw_standings
from skyscat.simulate.catalog import SkyClass
from skyscat.work import Runner
from skyscat.work.mpi import job_ranks

CLASSES = [SkyClass(slope, contrast) for slope in (2.5, 2.7) for contrast in (0.7, 1.0)]
SKIES = 10  # of each class
TEST_SNAPSHOTS = ("t6", "t7")


def scored(options, maps, labels, geometry, parameters=None, **settings):
    descriptors = contenders(geometry, parameters=parameters)
    runner = Runner(options.work, workers=True)
    return compare(maps, labels, geometry, descriptors, exact=options.exact, runner=runner, **settings)


def densities(options):
    """Give the cubes, their labels and their snapshots."""
    catalog = skyscat.read_catalog(options.cubes / "catalog.csv")
    rows = zip(catalog.paths, catalog.labels, catalog.groups, strict=True)
    unread = TEST_SNAPSHOTS if options.rehearse else ()
    kept = [(path, label, group) for path, label, group in rows if group not in unread]
    paths, labels, groups = zip(*kept, strict=True)
    return [skyscat.read_cube(path, hdu="density") for path in paths], labels, groups


def lognormal_cells(options):
    """Lognormal cells: those of nside 2, in nside-64 skies under a cut at 10 degrees."""
    skies = [kind.sky(64, 0, index) for kind in CLASSES for index in range(SKIES)]
    labels = [kind.label for kind in CLASSES for _ in range(SKIES)]
    return scored(options, skies, labels, "healpix", mask=skyscat.galactic_cut(skies[0], 10))


def mhd_cells(options):
    """MHD cells: the base pixels of one nside-32 shell in each cube."""
    cubes, labels, groups = densities(options)
    skies = [skyscat.simulate.shell_sky(cube, 32, 32) for cube in cubes]
    return scored(options, skies, labels, "healpix", groups=groups)


def mhd_cubes(options):
    """MHD cubes: the periodic densities."""
    cubes, labels, groups = densities(options)
    return scored(options, cubes, labels, "3d", {"periodic": True}, groups=groups)


def lensing(options):
    """Lensing: three source bins' noisy convergence, over a footprint with holes, with amplitude."""
    load_toy(options.toy)
    grid, labels = planned("grid")
    skies, labels = maps_of(grid, bins=(0, 1, 2)), labels[:, :2]
    return scored(options, skies, labels, "healpix", {"amplitude": True}, names=("sigma_8", "Omega_m"))


def show(comparison):
    """Print the table in Markdown."""
    print(comparison.heading())
    for title, (header, *lines), finding in comparison.tables():
        print(f"\n{title}. {finding}\n")
        for line in (header, ["---"] * len(header), *lines):
            row(*line)
    left_out = (f"Left out {name}: {cause}" for name, cause in comparison.left_out.items())
    print("", *left_out, "", sep="\n", flush=True)


def draw(comparisons, path):
    """Draw a panel for each catalogue and target."""
    panels = [(title, own) for title, comparison in comparisons.items() for own in comparison.standings]
    columns = min(len(panels), 3)
    rows = -(-len(panels) // columns)
    figure = Figure((4.4 * columns, 3.5 * rows + 0.4), layout="constrained")
    for place, (title, standings) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, place)
        draw_standings(axes, standings)
        axes.set_title(title)
    figure.supxlabel(KEY, fontsize="small", wrap=True)
    figure.savefig(path, dpi=100)


SECTIONS = {f.__name__: f for f in (lognormal_cells, mhd_cells, mhd_cubes, lensing)}


def comparison(
    cubes: Path,
    toy: Path,
    only: list[str] | None = None,
    rehearse: bool = False,
    exact: bool = False,
    work: Path | None = None,
    figure: Path | None = None,
):
    """Score every descriptor on lognormal_cells, mhd_cells, mhd_cubes and lensing, or --only some.

    --rehearse leaves out the test snapshots, --exact ranks models that know their instrument, and --work
    keeps each map's features, for resuming.
    """
    options = SimpleNamespace(cubes=cubes, toy=toy, rehearse=rehearse, exact=exact, work=work)
    comparisons, speaks = {}, job_ranks().rank == 0
    for section in map(SECTIONS.__getitem__, only or SECTIONS):
        found = comparisons[section.__doc__.split(":")[0]] = section(options)
        if speaks:
            print(section.__doc__)
            show(found)
    if figure and speaks:
        draw(comparisons, figure)


PARTS = (comparison,)
