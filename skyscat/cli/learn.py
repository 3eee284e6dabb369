"""``skyscat train``, ``classify``, ``regress`` and ``predict``."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from skyscat import parallel
from skyscat.cli.console import note, say, with_flags
from skyscat.cli.job import Cells, Job, saving
from skyscat.cli.options import Describing, Files, Masks, Treating
from skyscat.descriptors import DESCRIPTORS
from skyscat.errors import InputError, about
from skyscat.io.catalog import Catalog, read_catalog

if TYPE_CHECKING:
    from skyscat.arrays import Array
    from skyscat.descriptor import Descriptor
    from skyscat.learn.model import SkyModel
    from skyscat.learn.verdicts import Verdicts

EVENED = "the labels came with different masks, so each map was seen through those of other labels too"

_NOT_HELD_OUT = "a class has only one map or group, so probabilities are not calibrated on independent skies"
_MOST_LINES = 50
_SAMPLES_AT_ONCE = 2**21  # cells whose verdicts are held before they are written: about 100 MB
_FEATURES_AS_SAMPLES = 32  # a whole map's features take the memory of so many

CatalogFile = Annotated[
    Path, Argument(help="CSV with the columns path and label, and perhaps group and mask.")
]
Output = Annotated[Path, Option("--output", "-o", metavar="MODEL.nc", help="Where to save the model.")]
Maps = Annotated[list[Path], Argument(help="Fields of the kind that the model was trained on.")]
Report = Annotated[Path | None, Option(metavar="FILE.html", help="Write a self-contained report.")]
Amplitude = Annotated[
    bool | None,
    Option("--amplitude", help="Keep the maps' amplitude among the features.", show_default=False),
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
        bool, Option("--exact", help="Tolerate no other beam or noise than that of the training.")
    ] = False

    @property
    def paths(self) -> list[Path]:
        """The map of noise, if there is one."""
        return [Path(self.noise)] if self.noise and _numbers(self.noise) is None else []

    def parameters(self) -> dict[str, Any]:
        """Give the same, for the library."""
        beam = self.beam and _numbers(self.beam)
        if self.beam is not None and (beam is None or beam == ""):
            raise InputError(f"--beam needs a FWHM or a range, such as 60 or 30:90, not {self.beam!r}")
        noise = self.paths[0] if self.paths else _numbers(self.noise or "")
        return {"beam": beam, "noise": noise, "exact": self.exact}


def _numbers(text: str) -> float | tuple[float, ...] | None:
    try:
        numbers = tuple(map(float, text.split(":")))
    except ValueError:
        return None
    return numbers[0] if len(numbers) == 1 else numbers


@dataclass(frozen=True)
class Deciding:
    """The discriminant."""

    method: Annotated[Literal["lda", "qda"], Option(help="qda gives each class its own covariance.")] = "lda"
    pca: Annotated[int | None, Option(metavar="N", help="Decide on N principal components.")] = None


@dataclass(frozen=True)
class Sampling:
    """What a model's samples and features are."""

    cells: Cells = None
    min_sky: Annotated[float, Option(help="Share of a cell that must be observed.")] = 0.5
    min_scale: Annotated[
        float | None,
        Option(metavar="ARCMIN", help="Leave out shorter wavelengths. Off the sphere, in pixels."),
    ] = None
    amplitude: Amplitude = None


def read_training(catalog: Path, skip_bad: bool) -> Catalog:
    """Read a catalogue of classes, and refuse what would spoil a training."""
    world = parallel.world()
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
        job.check(rows.files(), [catalog, *self.masks.paths, *self.observing.paths], [output, report])
        model = kind(self._descriptor(rows), sampling.cells, **parameters)
        shared = {"mask": self.masks.masking(files.nest), "masks": rows.masks, "reading": files.reading}
        with job.running("training", len(rows.paths), output) as runner:
            model.fit(rows.paths, groups=rows.groups, runner=runner, **shared, **fit)
            if parallel.world().rank:
                return None
            with saving():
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

        layout, name = (
            self.treating.layout(rows.paths, self.files, self.job.skip_bad),
            self.describing.descriptor,
        )
        stated = bool(self.treating.geometry)
        planar = name == "scatcov-2d" or DESCRIPTORS.get(name, ("", ()))[1] == ("2d",)
        wrapped = planar and (layout.geometry == "healpix" or self.treating.geometry == "3d")
        describing = dataclasses.replace(self.describing, descriptor=name.removesuffix("-2d"))
        seen = layout._replace(geometry="2d") if wrapped else layout
        descriptor = describing.built(seen, rows.files()[0], stated=stated, amplitude=self.sampling.amplitude)
        return WRAPPERS[layout.geometry](descriptor) if wrapped else descriptor

    def _report(self, path: Path, model: "SkyModel[Any]", rows: Catalog, used: list[int]) -> None:
        """Write the report, with the first map of each of some labels."""
        from skyscat.report.html import MOST_MAPS, write_report

        first = {rows.labels[index]: index for index in reversed(used)}
        titles = sorted(first)[:: math.ceil(len(first) / (2 * MOST_MAPS))]
        maps, masks = ([column[first[title]] for title in titles] for column in (rows.paths, rows.masks))
        skies = model.measured(maps, mask=masks, simulated=True, reading=self.files.reading)
        write_report(path, model, list(zip(titles, skies, strict=True)), overwrite=self.job.overwrite)


def train(
    catalog: CatalogFile,
    *,
    output: Output,
    report: Report = None,
    sampling: Sampling,
    observing: Observing,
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
    if model := training.run(SkyClassifier, vars(deciding), catalog, rows, output, report, y=rows.labels):
        maps, features = len(model.inputs_["maps"]), len(model.feature_names_)
        say(f"{len(model.classes_)} classes, {maps} maps, {features} features")
        say(model.held_out_ or f"no held-out accuracy: {_NOT_HELD_OUT}")
        _say_written(output, report)


def regress(
    catalog: CatalogFile,
    *,
    output: Output,
    report: Report = None,
    names: Annotated[
        list[str] | None, Option("--name", help="What the label is. Repeat for each of its numbers.")
    ] = None,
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

    with parallel.world().together(), about(catalog):
        rows = read_catalog(catalog)
        labels = _numeric_labels(rows)
    training = _Training(sampling, observing, files, treating, masks, describing, job)
    own = {"centres": 0} if linear else {}
    if model := training.run(SkyRegressor, own, catalog, rows, output, report, y=labels, names=names or None):
        say(f"{len(model.inputs_['maps'])} maps, {len(model.feature_names_)} features")
        say(model.held_out_)
        _say_written(output, report)


def _numeric_labels(rows: Catalog) -> "Array":
    """Read each label's numbers, and refuse a catalogue from which nothing can be learnt."""
    import numpy as np

    from skyscat.learn import folds

    table: list[list[float]] = []
    for path, label in zip(rows.paths, rows.labels, strict=True):
        try:
            numbers = [float(word) for word in label.split()]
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


def classify(
    model: Annotated[Path, Argument(help="A model from skyscat train.")],
    maps: Maps,
    *,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="OUT.csv|OUT.fits", help="Save the classes and probabilities."),
    ] = None,
    report: Report = None,
    files: Files,
    masks: Masks,
    nside: Annotated[int | None, Option(help="Must be the model's, which is used anyway.")] = None,
    transform: Annotated[str | None, Option(help="Must be the model's, which is used anyway.")] = None,
    job: Job,
) -> None:
    """Classify maps, or each of their cells, with the settings and the mask stored in a model."""
    job.check(maps, [model, *masks.paths], [output, report])
    classifier = _opened(model, "classify", output, files)
    fixed = {"nside": (nside, classifier.grid_.nside), "transform": (transform, classifier.map_transform)}
    for name, (given, stored) in fixed.items():
        if given not in (None, stored):
            raise InputError(f"{model}: was trained with {name} {stored}, not {given}")
    doubt = "do not trust the labels; a class may be missing"
    _judge(classifier, classifier.classify, maps, output, report, files, masks, job, doubt)
    if not classifier.held_out_:
        note(_NOT_HELD_OUT)


def predict(
    model: Annotated[Path, Argument(help="A model from skyscat regress.")],
    maps: Maps,
    *,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="OUT.csv|OUT.fits", help="Save the estimates and their errors."),
    ] = None,
    report: Report = None,
    files: Files,
    masks: Masks,
    job: Job,
) -> None:
    """Estimate a model's numbers for maps, or each of their cells, with its settings and its mask."""
    job.check(maps, [model, *masks.paths], [output, report])
    regressor = _opened(model, "predict", output, files)
    doubt = "do not trust the estimates or their errors; the labels may be too narrow"
    _judge(regressor, regressor.estimate, maps, output, report, files, masks, job, doubt)


def _opened(path: Path, command: str, output: Path | None, files: Files) -> Any:
    """Load a model for `command`, and check the other options against it."""
    from skyscat.learn.verdicts import check_output
    from skyscat.loading import load

    with parallel.world().together():
        model = load(path)
    if not hasattr(model, "model_"):
        raise InputError(f"{path}: holds coefficients, not a model; make one with skyscat train or regress")
    kind, right = (
        ("a classifier", "classify") if hasattr(model, "classes_") else ("a regression model", "predict")
    )
    if command != right:
        raise InputError(f"{path}: is {kind}; use skyscat {right}")
    if (files.nest is not None or files.frame) and not model.grid_.nside:
        raise InputError(f"{path}: is not for HEALPix maps, so --nest, --ring and --frame do not apply")
    if output:
        check_output(output, model.cells)
    return model.set_params(keep_zeros=model.keep_zeros or files.keep_zeros)


def _judge(
    model: "SkyModel[Any]",
    method: Callable[..., "Verdicts"],
    maps: list[Path],
    output: Path | None,
    report: Path | None,
    files: Files,
    masks: Masks,
    job: Job,
    doubt: str,
) -> None:
    """Apply a `method` of a model, and save and print what it finds. `doubt` is the advice for novel maps."""
    from skyscat.learn.verdicts import VerdictFile

    given: dict[str, Any] = {"mask": masks.masking(files.nest), "reading": files.reading}
    items = _by_channel(maps, model, files)
    world = parallel.world()
    most = max(_SAMPLES_AT_ONCE // (12 * model.cells**2 if model.cells else _FEATURES_AS_SAMPLES), world.size)
    first, doubts = None, []
    with job.running("judging", len(items), output) as runner, ExitStack() as stack:
        file = stack.enter_context(VerdictFile(output, len(items))) if output and not world.rank else None
        parts = runner.in_parts(len(items), most, lambda part, own: method(items[part], runner=own, **given))
        for verdicts in parts:
            first = first or verdicts
            doubts += _doubts(model, verdicts, doubt)
            with world.together():
                if file:
                    file.add(verdicts)
            if len(items) <= _MOST_LINES or not output:
                for name, summary in zip(verdicts.names, verdicts.summaries(), strict=True):
                    say(f"{name}: {summary}")
        if world.rank:
            return
        with saving():
            if file:
                file.finish(overwrite=job.overwrite)
            if report and first:
                from skyscat.report.html import MOST_MAPS, write_report

                kept = [item for index, item in enumerate(items) if index not in runner.skipped]
                if len(first.names) < len(kept):
                    doubts.append(f"the report is of the first {len(first.names)} maps of {len(kept)}")
                titled = list(zip(first.names, model.measured(kept[:MOST_MAPS], **given), strict=False))
                warnings = list(map(with_flags, doubts))
                write_report(report, model, titled, first, warnings=warnings, overwrite=job.overwrite)
    for text in doubts:
        note(text)
    _say_written(output, report)


def _by_channel(maps: list[Path], model: "SkyModel[Any]", files: Files) -> list[Any]:
    """Group the files of a model that was trained on a file for each channel, unless columns are chosen."""
    in_columns = (
        len(model.reading_.fields) > 1 or model.reading_.spin2 or len(files.field or ()) > 1 or files.spin2
    )
    names = [name for name, spin in model.spins_.items() for _ in range(1 + bool(spin))]
    if in_columns or len(names) == 1:
        return list(maps)
    if len(maps) % len(names):
        order = ", ".join(f"{name} (Q, U)" if spin else name for name, spin in model.spins_.items())
        raise InputError(f"the model needs {len(names)} files for each map, in the order {order}")
    files_left = iter(maps)
    return [
        {
            name: (next(files_left), next(files_left)) if spin else next(files_left)
            for name, spin in model.spins_.items()
        }
        for _ in range(len(maps) // len(names))
    ]


def _doubts(model: "SkyModel[Any]", verdicts: "Verdicts", doubt: str) -> list[str]:
    """Say where a verdict rests on less than the held-out score did."""
    from skyscat.learn.verdicts import MANY_UNLIKE

    nside, found = model.grid_.nside or 0, []

    def note_about(chosen: Iterable[bool], text: str) -> None:
        if names := [name for name, wanted in zip(verdicts.names, chosen, strict=True) if wanted]:
            found.append(f"{names[0]}{f' and {len(names) - 1} more' if names[1:] else ''}: {text}")

    note_about((own > nside for own in verdicts.nsides), f"averaged down to the model's nside {nside}")
    advice = "the model may need a range for --beam or --noise, or --min-scale"
    note_about(verdicts.unlike_shares > MANY_UNLIKE, f"unlike the training skies, so {doubt}, or {advice}")
    return found


def _say_written(*paths: Path | None) -> None:
    for path in filter(None, paths):
        say(f"wrote {path}")
