"""What the experiments share: finding cubes, describing their views, scoring and drawing.

CUBES is a folder with two or more runs of four or more snapshots, of which the last two are the test.
Cubes are periodic, indexed [z, y, x], with the mean field along x and a side that is a power of two.
It has one of three layouts:

- a catalog.csv, whose label is the run and whose group is the time;
- RUN_t5.npz, with the arrays density and velocity_x;
- RUN/.../dens_t500.fits or .fits.gz, with velx_t500.fits beside it. This is meant for the public
  CATS cubes. It is tested on files of that layout, and not on those cubes.

The column `validated` is the accuracy with each training snapshot left out in turn, by which the
settings were chosen. --rehearse leaves the test unread. For cubes of 64^3 the WST and the RWST have 3 scales
and 4 orientations, where the paper has 8 and 8. The 3PCF has 5 bins, where it has 8, and multipoles to 9.
"""

import argparse
import csv
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import confusion_matrix

import skyscat
from skyscat import InputError, simulate
from skyscat.errors import about
from skyscat.io.catalog import read_catalog
from skyscat.pipeline.images import read_cube
from skyscat.report.classifier import draw_confusion
from skyscat.report.figures import colours, deliver
from skyscat.report.sky import MISSING

TESTED = 2  # the last snapshots of each run
PLANES = 32  # images along each axis of a cube
LEAST_SIDE = 16
MOST_POINTS = 2000  # of a scatter plot; more would hide each other
FEW_POINTS = 300  # of a scatter plot, up to which they are drawn large


class Snapshot(NamedTuple):
    """One cube of one run. Its `group` numbers it in time within the run."""

    path: Path
    label: str
    group: int
    tested: bool

    def density(self) -> np.ndarray:
        """Read the density."""
        cube = read_cube(self.path, hdu="density" if self.path.suffix == ".npz" else None)
        if len(set(cube.shape)) > 1 or len(cube) < LEAST_SIDE or len(cube).bit_count() > 1:
            raise InputError(f"the sides must be one power of two, {LEAST_SIDE} or more, not {cube.shape}")
        return cube

    def velocity(self) -> np.ndarray:
        """Read the velocity along x: from the same archive, or from the FITS file named "velx"."""
        if self.path.suffix == ".npz":
            return read_cube(self.path, hdu="velocity_x")
        if "dens" not in self.path.name:
            raise InputError('its name must hold "dens", and that of its velocity "velx" in that place')
        return read_cube(self.path.with_name(re.sub("dens(ity)?", "velx", self.path.name)))


def _listed(folder: Path) -> Iterator[tuple[Path, str, str]]:
    """Yield each density cube's path, label and time."""
    if (folder / "catalog.csv").is_file():
        catalog = read_catalog(folder / "catalog.csv")
        if None in catalog.groups:
            raise InputError("the catalogue must give each cube's snapshot as its group")
        yield from zip(catalog.paths, catalog.labels, catalog.groups, strict=True)
        return
    for path in sorted({*folder.rglob("*.npz"), *folder.rglob("*dens*.fits*")}):
        if named := re.fullmatch(r"(.*?)_?t_?(\d+)\.(npz|fits|fits\.gz)", path.name):
            place = path.relative_to(folder).parts
            yield path, place[0] if len(place) > 1 else re.sub("_?dens(ity)?_?", "", named[1]), named[2]


def find_snapshots(folder: Path) -> list[Snapshot]:
    """List the cubes of a folder, run by run, in order of time."""
    runs: dict[str, list[Path]] = {}
    with about(folder):
        for path, label, _ in sorted(
            _listed(folder), key=lambda row: (row[1], [int(n) for n in re.findall(r"\d+", row[2])], row[2])
        ):
            runs.setdefault(label, []).append(path)
        if len(runs) < 2 or min(map(len, runs.values())) < TESTED + 2:
            raise InputError(
                f"needs two or more runs of at least {TESTED + 2} snapshots: "
                "a catalog.csv, RUN_tN.npz, or RUN/**/dens_tN.fits"
            )
    return [
        Snapshot(path, label, group, group >= len(paths) - TESTED)
        for label, paths in runs.items()
        for group, path in enumerate(paths)
    ]


class Samples(NamedTuple):
    """Features ``[sample, feature]``, and each sample's label, group, and whether it is for the test."""

    features: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    tested: np.ndarray

    def where(self, chosen: np.ndarray | slice) -> "Samples":
        """Keep some samples."""
        return Samples(*(column[chosen] for column in self))


def joined(parts: Iterable[Samples]) -> Samples:
    """Pool samples."""
    return Samples(*map(np.concatenate, zip(*parts, strict=True)))


class Score(NamedTuple):
    """What a model of the `trained` samples made of the `judged` ones."""

    name: str
    trained: Samples
    judged: Samples
    guesses: np.ndarray

    @property
    def accuracy(self) -> float:
        """The share of the judged samples that got their label."""
        return float(np.mean(self.guesses == self.judged.labels))


class Experiment:
    """A script's options, and the table and figure that it writes under its name."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.name, self.options = name, options
        self.rows: list[tuple[str, int, str, str]] = []
        options.output.mkdir(parents=True, exist_ok=True)
        print(f"{'':52}{'features':>9}{'validated':>11}{'tested':>8}")

    def score(
        self, name: str, samples: Samples, *, method: str = "lda", rest: Samples | None = None
    ) -> Score:
        """Train on `samples`, and judge those of them, or of `rest`, that are for the test."""
        trained, rest = samples.where(~samples.tested), rest or samples
        model = skyscat.LDA(method=method).fit(trained.features, trained.labels, trained.groups)
        judged = rest.where(rest.tested)
        validated = model.held_out_.accuracy if rest is samples and model.held_out_ else math.nan
        # A sample of which nothing was measured still counts: it gets the class of the typical one.
        typical = np.ma.masked_invalid(trained.features).mean(axis=0).filled(np.nan)
        blank = np.isnan(judged.features).all(axis=1, keepdims=True)
        score = Score(name, trained, judged, model.predict(np.where(blank, typical, judged.features)))
        self.record(name, samples.features.shape[1], validated, score.accuracy)
        return score

    def record(self, name: str, width: int, validated: float, tested: float) -> None:
        """Print a row, and add it to the table."""
        shares = [f"{share:.3f}" if share >= 0 else "" for share in (validated, tested)]
        self.rows.append((name, width, *shares))
        print(f"{name:52}{width:9}{shares[0]:>11}{shares[1]:>8}", flush=True)
        with open(self.options.output / f"{self.name}.csv", "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("case", "features", "validated", "tested"), *self.rows])

    def draw(self, rows: int, columns: int, panels: Sequence[Callable[[Axes], Any]]) -> None:
        """Save a figure of panels, row by row. The last fills its row, and the classes share one legend."""

        def draw(figure: Figure) -> None:
            figure.set_size_inches(4.8 * columns, 4.2 * rows)
            for place, panel in enumerate(panels, 1):
                last = rows * columns if place == len(panels) else place
                panel(figure.add_subplot(rows, columns, (place, last)))
            labelled = (axes for axes in figure.axes if not axes.get_legend())
            keys = {
                label: key
                for axes in labelled
                for key, label in zip(*axes.get_legend_handles_labels(), strict=True)
            }
            if keys:
                figure.legend(keys.values(), keys, loc="outside lower center", ncols=8, markerscale=2)

        deliver(draw, self.options.output / f"{self.name}.png", overwrite=True)


class CubeExperiment(Experiment):
    """An experiment on a folder of cubes."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.snapshots = find_snapshots(options.cubes)
        if options.rehearse:
            kept = [s for s in self.snapshots if not s.tested]
            last = {s.label: s.group for s in kept}
            self.snapshots = [s._replace(tested=s.group == last[s.label]) for s in kept]
        self.example = [s for s in self.snapshots if not s.tested][-1]
        with about(self.example.path):
            self.side = len(self.example.density())
        self.octaves = self.side.bit_length() - 1
        super().__init__(name, options)

    def each(self, view: Callable[[Snapshot], Any], describe: Callable[[Any], np.ndarray]) -> Samples:
        """Describe the view of each snapshot, holding one cube at a time."""

        def samples(snapshot: Snapshot) -> Samples:
            with about(snapshot.path):
                features = describe(view(snapshot))
            return Samples(features, *(np.full(len(features), value) for value in snapshot[1:]))

        return joined(map(samples, self.snapshots))

    def images(self, snapshot: Snapshot, view: Callable[..., np.ndarray] = simulate.slices) -> np.ndarray:
        """Give the planes of a snapshot's density."""
        return self.planes(snapshot.density(), view)

    def planes(self, cube: np.ndarray, view: Callable[..., np.ndarray] = simulate.slices) -> np.ndarray:
        """Give images across x, then y, then z."""
        if len(cube) != self.side:
            raise InputError(f"has a side of {len(cube)} where another cube has {self.side}")
        return np.concatenate([view(cube, axis, step=max(self.side // PLANES, 1)) for axis in "xyz"])

    def descriptors(self, *names: str) -> dict[str, Any]:
        """Give descriptors of the periodic planes: the named ones, or all."""
        return planar_descriptors(self.side, self.options, periodic=True, names=names)


def planar_descriptors(
    side: int, options: argparse.Namespace, *, periodic: bool, names: Sequence[str] = ()
) -> dict[str, Any]:
    """Set up the paper's three descriptors, and skyscat's own, for images of one size."""
    octaves = side.bit_length() - 1
    wavelets = max(octaves - 3, 2) if options.scales is None else options.scales, options.orientations
    known = {
        "WST": skyscat.WST2D(*wavelets, periodic=periodic),
        "RWST": skyscat.RWST(*wavelets, periodic=periodic),
        "3PCF": skyscat.ThreePCF(2 ** np.arange(octaves), periodic=periodic, features="modulus"),
        "ScatCov": skyscat.ScatCov("2d"),
    }
    return {name: known[name] for name in names or known}


def tiles(field: np.ndarray, size: int, axes: int) -> np.ndarray:
    """Cut the last `axes` axes into squares or cubes, giving ``[..., tile, size, ...]``."""
    windows = np.lib.stride_tricks.sliding_window_view(field, (size,) * axes, range(-axes, 0))
    apart = windows[(..., *[slice(None, None, size)] * axes, *[slice(None)] * axes)]
    return apart.reshape(*field.shape[:-axes], -1, *(size,) * axes)


def confusion_panel(score: Score) -> Callable[[Axes], None]:
    def draw(axes: Axes) -> None:
        classes = np.union1d(score.judged.labels, score.guesses)
        draw_confusion(axes, confusion_matrix(score.judged.labels, score.guesses, labels=classes), classes)
        axes.set_title(f"{score.name}: {score.accuracy:.1%}")

    return draw


def lda_axes(trained: Samples) -> Callable[[np.ndarray], np.ndarray]:
    """Give the projection on the first two LDA axes; with two classes, the second is a principal one."""
    mean, scale = trained.features.mean(axis=0), trained.features.std(axis=0).clip(1e-12)
    standard = (trained.features - mean) / scale
    lda = LinearDiscriminantAnalysis(solver="eigen", shrinkage=0.01).fit(standard, trained.labels)
    basis = np.c_[lda.scalings_[:, : len(lda.classes_) - 1], PCA(1).fit(standard).components_.T][:, :2]
    first = standard[trained.labels == lda.classes_[0]].mean(axis=0)
    basis *= np.where(first @ basis > 0, -1, 1)  # so that the panels of a figure face the same way
    return lambda features: (features - mean) / scale @ basis


def scatter(axes: Axes, points: np.ndarray, labels: np.ndarray, wrong: Any = False) -> None:
    """Draw points in the colours of their classes, with crosses for those that are `wrong`."""
    classes, size = np.unique(labels), 8 if len(labels) > FEW_POINTS else 24
    for label, colour in zip(classes, colours(len(classes)), strict=True):
        own = labels == label
        axes.scatter(*points[own & ~np.asarray(wrong)].T, size, colour, alpha=0.7, lw=0, label=label)
        axes.scatter(*points[own & wrong].T, 1.5 * size, colour, marker="x", linewidths=0.7)


def plane_panel(score: Score) -> Callable[[Axes], None]:
    def draw(axes: Axes) -> None:
        shown = slice(None, None, len(score.guesses) // MOST_POINTS + 1)
        judged = score.judged.where(shown)
        points = lda_axes(score.trained)(judged.features)
        scatter(axes, points, judged.labels, score.guesses[shown] != judged.labels)
        axes.set(xlabel="first LDA axis", ylabel="second axis", title=f"{score.name} (crosses are wrong)")

    return draw


def image_panel(image: np.ndarray, title: str) -> Callable[[Axes], None]:
    def draw(axes: Axes) -> None:
        low, high = np.nanpercentile(image, [0.5, 99.5])
        axes.imshow(image, origin="lower", cmap="magma", vmin=low, vmax=high, interpolation="nearest")
        axes.set(title=title, facecolor=MISSING, xticks=[], yticks=[])

    return draw


def parser_for(
    description: str | None, *, cubes: bool = True, planar: bool = True
) -> argparse.ArgumentParser:
    """Start a script's arguments with those that all have."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    if cubes:
        parser.add_argument("cubes", type=Path, help="a folder of simulated cubes: see common.py")
        parser.add_argument(
            "--rehearse",
            action="store_true",
            help="leave the test snapshots unread; judge the last of the rest",
        )
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("."), help="a folder for the table and figure"
    )
    if planar:
        parser.add_argument("--scales", type=int, help="of the WST and RWST; default: log2(side) - 3")
        parser.add_argument("--orientations", type=int, default=4, help="of the WST and RWST")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def run(main: Callable[[], None]) -> None:
    """Run a script, and end it with one line if its input cannot be used."""
    try:
        main()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
