"""``skyscat train`` and ``regress``."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from skyscat.cli.console import note, say, say_written
from skyscat.cli.job import Job, Paths
from skyscat.cli.options import Cells, Describing, Inputs, Lmax, Report, number_or_range, output_option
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

Output = Annotated[Path, output_option("MODEL.nc", "Where to save the model.")]
Names = Annotated[
    list[str] | None,
    Option("--name", metavar="NAME", help="What a numeric label is. Repeat for each. Default: its column."),
]


@dataclass(frozen=True)
class Labelled:
    """A catalogue, and where its labels are."""

    catalog: Annotated[Path, Argument(help="CSV with columns path and label, and perhaps group and mask.")]
    label: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Take the labels from this column. Repeatable.")
    ] = None

    def read(self, **checks: bool) -> Catalog:
        """Read the catalogue, with the `checks` of `read_catalog`."""
        with job_ranks().together():
            if self.catalog.is_dir():
                example = self.catalog / "catalog.csv"
                raise InputError(f"{self.catalog}: is a folder; name its catalogue, such as {example}")
            return read_catalog(self.catalog, label=self.label or "label", **checks)

    def classes(self, skip_bad: bool) -> Catalog:
        """Read a catalogue of classes, and refuse what would spoil a training."""
        # One rank checks for all: a shared disk would not thank a thousand for it.
        return self.read(check=job_ranks().rank == 0, skip_missing=skip_bad)

    def numbers(self) -> "tuple[Catalog, Array]":
        """Read the catalogue, and its labels as numbers."""
        rows = self.read()
        with job_ranks().together(), about(self.catalog):
            return rows, _numeric_labels(rows)

    def names(self, given: list[str] | None, numbers: "Array") -> list[str] | None:
        """Name the targets as `given`, or else after their columns if each has one number."""
        return given or (self.label if len(self.label or ()) == numbers[0].size else None)


@dataclass(frozen=True)
class Deciding:
    """The discriminant."""

    method: Annotated[Literal["lda", "qda"], Option(help="qda gives each class its own covariance.")] = "lda"
    pca: Annotated[int | None, Option(metavar="N", help="Decide on N principal components.")] = None


@dataclass(frozen=True, kw_only=True)
class Learning:
    """The options that `train`, `regress` and `compare` share."""

    cells: Cells = None
    min_sky: Annotated[float, Option(help="Share of a cell that must be observed.")] = 0.5
    min_scale: Annotated[
        float | None, Option(metavar="ARCMIN", help="Leave out shorter wavelengths. Off the sphere, pixels.")
    ] = None
    max_scale: Annotated[float | None, Option(metavar="ARCMIN", help="Leave out longer ones.")] = None
    lmax: Lmax = None
    amplitude: Annotated[bool | None, Option("--amplitude", help="Use the maps' amplitude too.")] = None
    beam: Annotated[
        str | None,
        Option(metavar="ARCMIN|LOW:HIGH", help="Smooth training maps by this FWHM. Off the sphere, pixels."),
    ] = None
    noise: Annotated[
        str | None,
        Option(metavar="RMS|LOW:HIGH|FILE", help="Then add white noise: its rms in a pixel, in map units."),
    ] = None
    exact: Annotated[
        bool, Option("--exact", help="Tolerate no other beam, noise or distance than the training's.")
    ] = False
    inputs: Inputs
    job: Job

    def check(self, catalog: Path, rows: Catalog, outputs: Paths) -> None:
        """Refuse missing inputs and unusable outputs."""
        self.job.check(rows.files(), [catalog, *self.inputs.masks.paths, self._noise_map], outputs)

    def parameters(self) -> dict[str, Any]:
        """Give those of a model that a comparison has too."""
        beam = number_or_range(self.beam or "")
        if self.beam is not None and beam is None:
            raise InputError(f"--beam needs a FWHM or a range, such as 60 or 30:90, not {self.beam!r}")
        noise, files = self._noise_map or number_or_range(self.noise or ""), self.inputs.files
        same = "cells", "min_sky", "min_scale", "max_scale", "lmax", "exact"
        changed = {"beam": beam, "noise": noise, "missing": files.missing, "keep_zeros": files.keep_zeros}
        return {name: getattr(self, name) for name in same} | changed

    def arguments(self, rows: Catalog) -> dict[str, Any]:
        """Give those of a model's ``fit``, but for the maps and their labels."""
        files = self.inputs.files
        mask = self.inputs.masks.masking(files.nest)
        return {"groups": rows.groups, "mask": mask, "masks": rows.masks, "reading": files.reading}

    @property
    def _noise_map(self) -> Path | None:
        return Path(self.noise) if self.noise and number_or_range(self.noise) is None else None


@dataclass(frozen=True, kw_only=True)
class _Training:
    """The options that `train` and `regress` share."""

    labelled: Labelled
    output: Output
    report: Report = None
    learning: Learning
    describing: Describing

    def run(self, kind: Any, own: dict[str, Any], rows: Catalog, **fit: Any) -> Any:
        """Train a model of some `kind` with its `own` parameters, and save it. Only rank 0 gets it."""
        learning, inputs, job = self.learning, self.learning.inputs, self.learning.job
        parameters = own | learning.parameters() | {"nside": inputs.nside, "map_transform": inputs.transform}
        learning.check(self.labelled.catalog, rows, [self.output, self.report])
        model = kind(self._descriptor(rows), **parameters)
        with job.running("training", len(rows.paths), self.output) as runner:
            model.fit(rows.paths, runner=runner, **learning.arguments(rows), **fit)
            if job_ranks().rank:
                return None
            with all_or_none():
                model.save(self.output, overwrite=job.overwrite)
                if self.report:
                    used = [index for index in range(len(rows.paths)) if index not in runner.skipped]
                    self._report(self.report, model, rows, used)
        if model.evened_:
            note(EVENED)
        return model

    def _descriptor(self, rows: Catalog) -> "Descriptor[Any]":
        """Build the descriptor. One of images gets the patches of skies, or the slices of stated cubes."""
        from skyscat.learn.patches import WRAPPERS

        learning, name, stated = self.learning, self.describing.descriptor, self.learning.inputs.geometry
        layout = learning.inputs.layout(rows.paths, learning.job.skip_bad)
        planar = name.endswith("-2d") or DESCRIPTORS.get(name, ("", ()))[1] == ("2d",)
        wrapped = planar and (layout.geometry == "healpix" or stated == "3d")
        describing = dataclasses.replace(self.describing, descriptor=name.removesuffix("-2d"))
        seen = layout._replace(geometry="2d") if wrapped else layout
        descriptor = describing.built(
            seen, rows.files()[0], stated=bool(stated), amplitude=learning.amplitude
        )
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
        skies = model.measured(maps, mask=masks, simulated=True, reading=self.learning.inputs.files.reading)
        titled = list(zip(titles, skies, strict=True))
        write_report(path, model, titled, overwrite=self.learning.job.overwrite)


def _numbers_in(label: str) -> list[float]:
    return [float(word) for word in label.split()]


def _title(targets: tuple[str, ...], label: str) -> str:
    return ", ".join(f"{name}={value:.3g}" for name, value in zip(targets, _numbers_in(label), strict=True))


def train(
    training: _Training, deciding: Deciding, neighbours: Annotated[bool, Option(help=NEIGHBOURS)] = True
) -> None:
    """Train a classifier on labelled maps, images, series or cubes, and score it on held-out ones."""
    from skyscat.learn.classifier import SkyClassifier

    rows = training.labelled.classes(training.learning.job.skip_bad)
    own = vars(deciding) | {"neighbours": neighbours}
    if model := training.run(SkyClassifier, own, rows, y=rows.labels):
        maps, features = len(model.inputs_["maps"]), len(model.feature_names_)
        say(f"{len(model.classes_)} classes, {maps} maps, {features} features")
        say(model.held_out_ or f"no held-out accuracy: {NOT_HELD_OUT}")
        say_written(training.output, training.report)


def regress(
    training: _Training,
    names: Names = None,
    linear: Annotated[bool, Option("--linear", help="Fit a plane, and no curved surface.")] = False,
) -> None:
    """Learn numeric labels with error bars. A label may be several numbers, between spaces."""
    from skyscat.learn.regressor import SkyRegressor

    rows, labels = training.labelled.numbers()
    own = {"centres": 0} if linear else {}
    if model := training.run(SkyRegressor, own, rows, y=labels, names=training.labelled.names(names, labels)):
        say(f"{len(model.inputs_['maps'])} maps, {len(model.feature_names_)} features")
        say(model.held_out_)
        say_written(training.output, training.report)


def _numeric_labels(rows: Catalog) -> "Array":
    """Read each label's numbers, and refuse a catalogue from which nothing can be learnt."""
    import numpy as np

    from skyscat.learn import folds

    table: list[list[float]] = []
    for path, label in zip(rows.paths, rows.labels, strict=True):
        subject = f"the label of {path}"
        try:
            numbers = _numbers_in(label)
        except ValueError:
            numbers = [math.nan]
        if "_" in label or not all(map(math.isfinite, numbers)):
            advice = "--label chooses another column, and skyscat train takes classes"
            raise InputError(f"{subject} is {label!r}, not a finite number; {advice}")
        table.append(numbers)
        if len(numbers) != len(table[0]):
            raise InputError(f"{subject} has {len(numbers)} numbers, and the first has {len(table[0])}")
    labels = np.array(table)
    folds.folds_by_value(labels, folds.group_numbers(rows.groups, len(labels)))
    folds.label_span(labels)
    return labels if labels.shape[1] > 1 else labels[:, 0]
