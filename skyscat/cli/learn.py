"""``skyscat train`` and ``regress``."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from skyscat.cli.console import note, say, say_written
from skyscat.cli.job import Cells, Job
from skyscat.cli.options import Describing, Files, Lmax, Masks, Treating, number_or_range
from skyscat.errors import InputError, about
from skyscat.io.catalog import Catalog, read_catalog
from skyscat.io.output import all_or_none
from skyscat.results.registry import DESCRIPTORS
from skyscat.work.mpi import job_ranks

if TYPE_CHECKING:
    from skyscat.arrays import Array
    from skyscat.learn.model import SkyModel
    from skyscat.results.descriptor import Descriptor

EVENED = "the labels came with different masks, so each map was seen through those of other labels too"

NEIGHBOURS = "Let cells share their evidence, or judge each alone."
NOT_HELD_OUT = "a class has only one map or group, so probabilities are not calibrated on independent skies"

CatalogFile = Annotated[
    Path, Argument(help="CSV with the columns path and label, and perhaps group and mask.")
]
Output = Annotated[Path, Option("--output", "-o", metavar="MODEL.nc", help="Where to save the model.")]
Report = Annotated[Path | None, Option(metavar="FILE.html", help="Write a self-contained report.")]
Amplitude = Annotated[
    bool | None,
    Option("--amplitude", help="Keep the maps' amplitude among the features.", show_default=False),
]
MinSky = Annotated[float, Option(help="Share of a cell that must be observed.")]
MinScale = Annotated[
    float | None, Option(metavar="ARCMIN", help="Leave out shorter wavelengths. Off the sphere, in pixels.")
]
MaxScale = Annotated[float | None, Option(metavar="ARCMIN", help="Leave out longer wavelengths, likewise.")]
Names = Annotated[
    list[str] | None, Option("--name", help="What a numeric label is. Repeat for each of its numbers.")
]


@dataclass(frozen=True)
class Observing:
    """The instrument that the training maps are given."""

    beam: Annotated[
        str | None,
        Option(
            metavar="ARCMIN|LOW:HIGH", help="Smooth the training maps by this FWHM. Off the sphere, pixels."
        ),
    ] = None
    noise: Annotated[
        str | None,
        Option(
            metavar="RMS|LOW:HIGH|FILE", help="Then add white noise: this much in each pixel, in map units."
        ),
    ] = None
    exact: Annotated[
        bool, Option("--exact", help="Tolerate no other beam, noise or distance than the training's.")
    ] = False

    @property
    def paths(self) -> list[Path]:
        """The map of noise, if there is one."""
        return [Path(self.noise)] if self.noise and number_or_range(self.noise) is None else []

    def parameters(self) -> dict[str, Any]:
        """Give the same, for the library."""
        beam = self.beam and number_or_range(self.beam)
        if self.beam is not None and (beam is None or beam == ""):
            raise InputError(f"--beam needs a FWHM or a range, such as 60 or 30:90, not {self.beam!r}")
        noise = self.paths[0] if self.paths else number_or_range(self.noise or "")
        return {"beam": beam, "noise": noise, "exact": self.exact}


@dataclass(frozen=True)
class Deciding:
    """The discriminant."""

    method: Annotated[Literal["lda", "qda"], Option(help="qda gives each class its own covariance.")] = "lda"
    pca: Annotated[int | None, Option(metavar="N", help="Decide on N principal components.")] = None


@dataclass(frozen=True)
class Sampling:
    """What a model's samples and features are."""

    cells: Cells = None
    min_sky: MinSky = 0.5
    min_scale: MinScale = None
    max_scale: MaxScale = None
    lmax: Lmax = None
    amplitude: Amplitude = None


def read_training(catalog: Path, skip_bad: bool) -> Catalog:
    """Read a catalogue of classes, and refuse what would spoil a training."""
    world = job_ranks()
    with world.together():
        if catalog.is_dir():
            raise InputError(f"{catalog}: is a folder; name its catalogue, such as {catalog / 'catalog.csv'}")
        # One rank checks for all: a shared disk would not thank a thousand for it.
        return read_catalog(catalog, check=world.rank == 0, skip_missing=skip_bad)


@dataclass(frozen=True)
class _Training:
    """The options that `train` and `regress` share."""

    sampling: Sampling
    observing: Observing
    files: Files
    treating: Treating
    masks: Masks
    describing: Describing
    job: Job

    def run(
        self,
        kind: Any,
        own: dict[str, Any],
        catalog: Path,
        rows: Catalog,
        output: Path,
        report: Path | None,
        **fit: Any,
    ) -> Any:
        """Train a model of some `kind` with its `own` parameters, and save it. Only rank 0 gets it."""
        job, files, sampling = self.job, self.files, self.sampling
        parameters = own | self.observing.parameters() | {"nside": self.treating.nside}
        parameters |= {"min_sky": sampling.min_sky, "min_scale": sampling.min_scale}
        parameters |= {"map_transform": self.treating.transform, "keep_zeros": files.keep_zeros}
        parameters |= {"missing": files.missing, "max_scale": sampling.max_scale, "lmax": sampling.lmax}
        job.check(rows.files(), [catalog, *self.masks.paths, *self.observing.paths], [output, report])
        model = kind(self._descriptor(rows), sampling.cells, **parameters)
        shared = {"mask": self.masks.masking(files.nest), "masks": rows.masks, "reading": files.reading}
        with job.running("training", len(rows.paths), output) as runner:
            model.fit(rows.paths, groups=rows.groups, runner=runner, **shared, **fit)
            if job_ranks().rank:
                return None
            with all_or_none():
                model.save(output, overwrite=job.overwrite)
                if report:
                    used = [index for index in range(len(rows.paths)) if index not in runner.skipped]
                    self._report(report, model, rows, used)
        if model.evened_:
            note(EVENED)
        return model

    def _descriptor(self, rows: Catalog) -> "Descriptor[Any]":
        """Build the descriptor. One of images gets the patches of skies, or the slices of stated cubes."""
        from skyscat.learn.patches import WRAPPERS

        layout = self.treating.layout(rows.paths, self.files, self.job.skip_bad)
        name = self.describing.descriptor
        stated = bool(self.treating.geometry)
        planar = name.endswith("-2d") or DESCRIPTORS.get(name, ("", ()))[1] == ("2d",)
        wrapped = planar and (layout.geometry == "healpix" or self.treating.geometry == "3d")
        describing = dataclasses.replace(self.describing, descriptor=name.removesuffix("-2d"))
        seen = layout._replace(geometry="2d") if wrapped else layout
        descriptor = describing.built(seen, rows.files()[0], stated=stated, amplitude=self.sampling.amplitude)
        return WRAPPERS[layout.geometry](descriptor) if wrapped else descriptor

    def _report(self, path: Path, model: "SkyModel[Any]", rows: Catalog, used: list[int]) -> None:
        """Write the report, with the first map of each of some labels."""
        from skyscat.report.html import MOST_MAPS, write_report

        first = {rows.labels[index]: index for index in reversed(used)}
        targets = getattr(model, "targets_", None)
        most = MOST_MAPS if targets else 2 * MOST_MAPS
        labels = sorted(first, key=_numbers_in if targets else None)[:: math.ceil(len(first) / most)]
        maps, masks = ([column[first[label]] for label in labels] for column in (rows.paths, rows.masks))
        titles = [_title(targets, label) for label in labels] if targets else labels
        skies = model.measured(maps, mask=masks, simulated=True, reading=self.files.reading)
        write_report(path, model, list(zip(titles, skies, strict=True)), overwrite=self.job.overwrite)


def _numbers_in(label: str) -> list[float]:
    return [float(word) for word in label.split()]


def _title(targets: tuple[str, ...], label: str) -> str:
    return ", ".join(f"{name} = {value:.3g}" for name, value in zip(targets, _numbers_in(label), strict=True))


def train(
    catalog: CatalogFile,
    *,
    output: Output,
    report: Report = None,
    sampling: Sampling,
    observing: Observing,
    neighbours: Annotated[bool, Option(help=NEIGHBOURS)] = True,
    deciding: Deciding,
    files: Files,
    treating: Treating,
    masks: Masks,
    describing: Describing,
    job: Job,
) -> None:
    """Train a classifier on labelled maps, images, series or cubes, and score it on held-out ones."""
    from skyscat.learn.classifier import SkyClassifier

    rows = read_training(catalog, job.skip_bad)
    training = _Training(sampling, observing, files, treating, masks, describing, job)
    own = vars(deciding) | {"neighbours": neighbours}
    if model := training.run(SkyClassifier, own, catalog, rows, output, report, y=rows.labels):
        maps, features = len(model.inputs_["maps"]), len(model.feature_names_)
        say(f"{len(model.classes_)} classes, {maps} maps, {features} features")
        say(model.held_out_ or f"no held-out accuracy: {NOT_HELD_OUT}")
        say_written(output, report)


def regress(
    catalog: CatalogFile,
    *,
    output: Output,
    report: Report = None,
    names: Names = None,
    linear: Annotated[bool, Option("--linear", help="Fit a plane, and no curved surface.")] = False,
    sampling: Sampling,
    observing: Observing,
    files: Files,
    treating: Treating,
    masks: Masks,
    describing: Describing,
    job: Job,
) -> None:
    """Learn numeric labels with error bars. A label may be several numbers, between spaces."""
    from skyscat.learn.regressor import SkyRegressor

    rows, labels = read_numbers(catalog)
    training = _Training(sampling, observing, files, treating, masks, describing, job)
    own = {"centres": 0} if linear else {}
    if model := training.run(SkyRegressor, own, catalog, rows, output, report, y=labels, names=names or None):
        say(f"{len(model.inputs_['maps'])} maps, {len(model.feature_names_)} features")
        say(model.held_out_)
        say_written(output, report)


def read_numbers(catalog: Path) -> "tuple[Catalog, Array]":
    """Read a catalogue, and its labels as numbers."""
    with job_ranks().together(), about(catalog):
        rows = read_catalog(catalog)
        return rows, _numeric_labels(rows)


def _numeric_labels(rows: Catalog) -> "Array":
    """Read each label's numbers, and refuse a catalogue from which nothing can be learnt."""
    import numpy as np

    from skyscat.learn import folds

    table: list[list[float]] = []
    for path, label in zip(rows.paths, rows.labels, strict=True):
        try:
            numbers = _numbers_in(label)
        except ValueError:
            numbers = [math.nan]
        if "_" in label or not all(map(math.isfinite, numbers)):
            raise InputError(
                f"the label of {path} is {label!r}, not a finite number; skyscat train takes classes"
            )
        table.append(numbers)
        if len(numbers) != len(table[0]):
            raise InputError(
                f"the label of {path} has {len(numbers)} numbers, and the first has {len(table[0])}"
            )
    labels = np.array(table)
    folds.folds_by_value(labels, folds.group_numbers(rows.groups, len(labels)))
    folds.label_span(labels)
    return labels if labels.shape[1] > 1 else labels[:, 0]
