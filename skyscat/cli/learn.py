"""``skyscat train`` and ``skyscat classify``."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from skyscat import parallel
from skyscat.cli import models
from skyscat.cli import options as o
from skyscat.cli.console import note, say
from skyscat.errors import InputError

if TYPE_CHECKING:
    from skyscat.learn.classifier import SkyClassifier
    from skyscat.observing import MapFile

_NOT_HELD_OUT = "a class has only one map or group, so probabilities are not calibrated on independent skies"


def train(
    catalog: o.Catalog,
    output: models.Output,
    cells: o.Cells = None,
    report: o.Report = None,
    beam: models.Beam = None,
    noise: models.Noise = None,
    min_scale: models.MinScale = None,
    min_sky: models.MinSky = 0.5,
    method: o.Method = "lda",
    pca: o.Pca = None,
    geometry: o.Geometry = None,
    field: o.Field = None,
    hdu: o.Hdu = None,
    nest: o.Nest = None,
    frame: o.Frame = None,
    nside: o.Nside = None,
    transform: o.Transform = None,
    masks: o.Masks = None,
    cut: o.Cut = None,
    discs: o.Discs = None,
    descriptor: o.Descriptor = "scatcov",
    settings: o.Settings = None,
    periodic: o.Periodic = None,
    engine: o.Engine = None,
    wavelet: o.Wavelet = None,
    orientations: o.AnyOrientations = None,
    scales: o.Scales = None,
    kernel_size: o.KernelSize = None,
    work: o.Work = None,
    skip_bad: o.SkipBad = False,
    overwrite: o.Overwrite = False,
) -> None:
    """Train a classifier on labelled maps, images, series or cubes, and score it on held-out ones."""
    from skyscat.learn.classifier import SkyClassifier
    from skyscat.observing import MapFile

    world, listed = parallel.world(), o.read_training(catalog, skip_bad)
    others = [catalog, *(masks or ())]
    o.check_files(o.files_of(listed), others, [output, report], overwrite=overwrite, skip_bad=skip_bad)
    files = [MapFile(path, field, hdu, nest, frame, nside) for path in listed.paths]
    given = o.parameters_of(
        settings,
        orientations=orientations,
        scales=scales,
        kernel_size=kernel_size,
        wavelet=wavelet,
        engine=engine,
        periodic=periodic,
    )
    model = SkyClassifier(
        o.descriptor_for(descriptor, given, files, geometry, skip_bad)[0],
        cells,
        method=method,
        pca=pca,
        nside=nside,
        beam=beam,
        noise=noise,
        min_scale=min_scale,
        map_transform=transform,
        min_sky=min_sky,
    )
    own = [MapFile(path, nest=nest) if path else None for path in listed.masks]
    with o.running("training", len(files), output, work, skip_bad) as runner:
        model.fit(
            files,
            listed.labels,
            mask=o.masking_of(masks, cut, discs, nest),
            masks=own,
            groups=o.groups_of(listed),
            runner=runner,
        )
        if world.rank:
            return
        with o.saving():
            model.save(output, overwrite=overwrite)
            if report:
                kept = {i: label for i, label in enumerate(listed.labels) if i not in runner.skipped}
                _report_training(report, model, kept, files, own, overwrite)
    used = len(files) - len(runner.skipped)
    say(f"{len(model.classes_)} classes, {used} maps, {len(model.feature_names_)} features")
    say(model.held_out_ or f"no held-out accuracy: {_NOT_HELD_OUT}")
    if model.evened_:
        note(o.EVENED)
    for path in filter(None, (output, report)):
        say(f"wrote {path}")


def _report_training(
    path: Path,
    model: "SkyClassifier",
    labels: dict[int, str],
    files: Sequence["MapFile"],
    masks: Sequence["MapFile | None"],
    overwrite: bool,
) -> None:
    """Write the report with the first map of each class. `labels` is by position in `files`."""
    from skyscat.report.html import MOST_MAPS, write_report

    first = {label: index for index, label in reversed(labels.items())}
    titles = sorted(first)[: 2 * MOST_MAPS]
    shown = [first[title] for title in titles]
    skies = model.measured([files[i] for i in shown], mask=[masks[i] for i in shown], simulated=True)
    write_report(path, model, list(zip(titles, skies, strict=True)), overwrite=overwrite)


def classify(
    model: Annotated[Path, Argument(help="A model from skyscat train.")],
    maps: models.Maps,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="OUT.csv|OUT.fits", help="Save the classes and probabilities."),
    ] = None,
    report: o.Report = None,
    field: o.Field = None,
    hdu: o.Hdu = None,
    nest: o.Nest = None,
    frame: o.Frame = None,
    masks: o.Masks = None,
    cut: o.Cut = None,
    discs: o.Discs = None,
    nside: Annotated[int | None, Option(help="Must be the model's, which is used anyway.")] = None,
    transform: Annotated[str | None, Option(help="Must be the model's, which is used anyway.")] = None,
    work: o.Work = None,
    skip_bad: o.SkipBad = False,
    overwrite: o.Overwrite = False,
) -> None:
    """Classify maps, or each of their cells, with the settings and the mask stored in a model."""
    from skyscat.observing import MapFile

    world = parallel.world()
    o.check_files(maps, [model, *(masks or ())], [output, report], overwrite=overwrite, skip_bad=skip_bad)
    classifier = models.opened(model, "classify", output, oriented=nest is not None or bool(frame))
    fixed = {"nside": (nside, classifier.settings_.nside), "transform": (transform, classifier.map_transform)}
    for name, (given, stored) in fixed.items():
        if given not in (None, stored):
            raise InputError(f"{model}: was trained with {name} {stored}, not {given}")
    files = [MapFile(path, field, hdu, nest, frame, classifier.settings_.nside) for path in maps]
    masking = o.masking_of(masks, cut, discs, nest)
    with o.running("classifying", len(files), output, work, skip_bad) as runner:
        prediction = classifier.classify(files, mask=masking, runner=runner)
        if world.rank:
            return
        doubts = models.doubts(classifier, prediction, "do not trust the labels; a class may be missing")
        with o.saving():
            if output:
                prediction.save(output, overwrite=overwrite)
            if report:
                from skyscat.report.html import MOST_MAPS, write_report

                shown = [file for i, file in enumerate(files) if i not in runner.skipped][:MOST_MAPS]
                titled = list(zip(prediction.names, classifier.measured(shown, mask=masking), strict=False))
                write_report(report, classifier, titled, prediction, warnings=doubts, overwrite=overwrite)
    models.say_summaries(prediction, saved=bool(output))
    if not classifier.held_out_:
        note(_NOT_HELD_OUT)
    for doubt in doubts:
        note(doubt)
    for path in filter(None, (output, report)):
        say(f"wrote {path}")
