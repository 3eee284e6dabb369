"""``skyscat train`` and ``skyscat classify``."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from skyscat import parallel
from skyscat.cli import options as o
from skyscat.cli.console import note, say
from skyscat.errors import InputError

_MOST_LINES = 50


def train(
    catalog: Annotated[
        Path, Argument(help="CSV with the columns path and label, and perhaps group and mask.")
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="MODEL.nc", help="Where to save the model.")],
    cells: o.Cells = None,
    report: o.Report = None,
    beam: Annotated[
        float | None, Option(metavar="ARCMIN", help="Smooth the training maps by this FWHM.")
    ] = None,
    noise: Annotated[
        float | None,
        Option(metavar="RMS", help="Then add white noise: this much in each pixel, in map units."),
    ] = None,
    min_scale: Annotated[
        float | None, Option(metavar="ARCMIN", help="Leave out shorter wavelengths.")
    ] = None,
    min_sky: Annotated[float, Option(help="Share of a cell that must be observed.")] = 0.5,
    method: Annotated[Literal["lda", "qda"], Option(help="qda gives each class its own covariance.")] = "lda",
    pca: Annotated[int | None, Option(metavar="N", help="Decide on N principal components.")] = None,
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
    engine: o.Engine = "native",
    wavelet: o.Wavelet = None,
    orientations: o.Orientations = 4,
    scales: o.Scales = None,
    kernel_size: o.KernelSize = None,
    work: o.Work = None,
    skip_bad: o.SkipBad = False,
    overwrite: o.Overwrite = False,
) -> None:
    """Train a classifier on labelled maps, and score it on held-out ones."""
    from skyscat.covariance.scatcov import ScatCov
    from skyscat.io.catalog import read_catalog
    from skyscat.learn.classifier import SkyClassifier
    from skyscat.observing import MapFile

    with parallel.world().together():
        listed = read_catalog(catalog)
    paths = [*listed.paths, *set(filter(None, listed.masks))]
    o.check_files(paths, [catalog, *(masks or ())], [output, report], overwrite=overwrite, skip_bad=skip_bad)
    scat = ScatCov(
        orientations=orientations, scales=scales, kernel_size=kernel_size, wavelet=wavelet, engine=engine
    )
    model = SkyClassifier(
        scat,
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
    files = [MapFile(path, field, hdu, nest, frame) for path in listed.paths]
    own = [path and MapFile(path, nest=nest) for path in listed.masks]
    groups = [f"group {group}" if group else f"row {row}" for row, group in enumerate(listed.groups)]
    with o.running("training", len(files), output, work, skip_bad) as runner:
        model.fit(
            files,
            listed.labels,
            mask=o.masking_of(masks, cut, discs, nest),
            masks=own,
            groups=groups,
            runner=runner,
        )
        model.save(output, overwrite=overwrite)
    if report and parallel.world().rank == 0:
        from skyscat.report.html import MOST_MAPS, write_report

        first = {label: i for i, label in reversed(list(enumerate(listed.labels))) if i not in runner.skipped}
        shown = sorted(first.items())[: 2 * MOST_MAPS]
        skies = model.measured([files[i] for _, i in shown], mask=[own[i] for _, i in shown], simulated=True)
        write_report(
            report,
            model,
            [(label, sky) for (label, _), sky in zip(shown, skies, strict=True)],
            overwrite=overwrite,
        )
    used = len(files) - len(runner.skipped)
    say(f"{len(model.classes_)} classes, {used} maps, {len(model.feature_names_)} features")
    say(
        model.held_out_
        or "no held-out accuracy and no calibration: every class needs two or more maps or groups"
    )
    if model.evened_:
        note("the classes had different masks, so each map was seen through those of the other classes too")
    for path in filter(None, (output, report)):
        say(f"wrote {path}")


def classify(
    model: Annotated[Path, Argument(help="A model from skyscat train.")],
    maps: Annotated[list[Path], Argument(help="HEALPix maps.")],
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
    from skyscat.learn.classifier import SkyClassifier
    from skyscat.learn.prediction import check_output
    from skyscat.loading import load
    from skyscat.observing import MapFile

    world = parallel.world()
    o.check_files(maps, [model, *(masks or ())], [output, report], overwrite=overwrite, skip_bad=skip_bad)
    with world.together():
        classifier = load(model)
    if not isinstance(classifier, SkyClassifier):
        raise InputError(f"{model}: holds coefficients, not a model; make one with skyscat train")
    for name, given, stored in (
        ("nside", nside, classifier.settings_.nside),
        ("transform", transform, classifier.map_transform),
    ):
        if given not in (None, stored):
            raise InputError(f"{model}: was trained with {name} {stored}, not {given}")
    if output:
        check_output(output, classifier.cells)
    files, masking = (
        [MapFile(path, field, hdu, nest, frame) for path in maps],
        o.masking_of(masks, cut, discs, nest),
    )
    with o.running("classifying", len(files), output, work, skip_bad) as runner:
        prediction = classifier.classify(files, mask=masking, runner=runner)
        if output and world.rank == 0:
            prediction.save(output, overwrite=overwrite)
    if report and world.rank == 0:
        from skyscat.report.html import MOST_MAPS, write_report

        skies = classifier.measured(
            [file for i, file in enumerate(files) if i not in runner.skipped][:MOST_MAPS], mask=masking
        )
        write_report(
            report,
            classifier,
            list(zip(prediction.names, skies, strict=False)),
            prediction,
            overwrite=overwrite,
        )
    if len(files) <= _MOST_LINES or not output:
        for name, summary in zip(prediction.names, prediction.summaries(), strict=True):
            say(f"{name}: {summary}")
    for path in filter(None, (output, report)):
        say(f"wrote {path}")
