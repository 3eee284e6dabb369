"""``skyscat regress`` and ``skyscat predict``."""

import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from skyscat import parallel
from skyscat.cli import learn
from skyscat.cli import options as o
from skyscat.cli.console import note, say
from skyscat.errors import InputError, about, listed
from skyscat.io.catalog import Catalog, read_catalog

if TYPE_CHECKING:
    from skyscat._typing import Array


def regress(
    catalog: o.Catalog,
    output: Annotated[Path, Option("--output", "-o", metavar="MODEL.nc", help="Where to save the model.")],
    names: Annotated[
        list[str] | None, Option("--name", help="What the label is. Repeat for each of its numbers.")
    ] = None,
    cells: o.Cells = None,
    linear: Annotated[bool, Option("--linear", help="Fit a plane, and no curved surface.")] = False,
    beam: Annotated[
        float | None, Option(metavar="ARCMIN", help="Smooth the training maps by this FWHM.")
    ] = None,
    noise: Annotated[
        float | None,
        Option(metavar="RMS", help="Then add white noise: this much in each pixel, in map units."),
    ] = None,
    min_scale: Annotated[
        float | None,
        Option(metavar="ARCMIN", help="Leave out shorter wavelengths. Off the sphere, in pixels."),
    ] = None,
    min_sky: Annotated[float, Option(help="Share of a cell that must be observed.")] = 0.5,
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
    engine: o.AnyEngine = None,
    wavelet: o.Wavelet = None,
    orientations: o.AnyOrientations = None,
    scales: o.Scales = None,
    kernel_size: o.KernelSize = None,
    work: o.Work = None,
    skip_bad: o.SkipBad = False,
    overwrite: o.Overwrite = False,
) -> None:
    """Learn numeric labels with error bars. A label may be several numbers, between spaces."""
    from skyscat.learn.regression import CENTRES
    from skyscat.learn.regressor import SkyRegressor
    from skyscat.observing import MapFile

    world = parallel.world()
    with world.together(), about(catalog):
        rows = read_catalog(catalog)
        labels = _labels(rows)
    others = [catalog, *(masks or ())]
    o.check_files(o.files_of(rows), others, [output], overwrite=overwrite, skip_bad=skip_bad)
    files = [MapFile(path, field, hdu, nest, frame, nside) for path in rows.paths]
    given = o.parameters_of(
        settings,
        orientations=orientations,
        scales=scales,
        kernel_size=kernel_size,
        wavelet=wavelet,
        engine=engine,
        periodic=periodic,
    )
    model = SkyRegressor(
        o.descriptor_for(descriptor, given, files, geometry, skip_bad)[0],
        cells,
        centres=0 if linear else CENTRES,
        nside=nside,
        beam=beam,
        noise=noise,
        min_scale=min_scale,
        map_transform=transform,
        min_sky=min_sky,
    )
    with o.running("training", len(files), output, work, skip_bad) as runner:
        model.fit(
            files,
            labels,
            names=names or None,
            mask=o.masking_of(masks, cut, discs, nest),
            masks=[MapFile(path, nest=nest) if path else None for path in rows.masks],
            groups=o.groups_of(rows),
            runner=runner,
        )
        if world.rank:
            return
        with o.saving():
            model.save(output, overwrite=overwrite)
    say(f"{len(files) - len(runner.skipped)} maps, {len(model.feature_names_)} features")
    for target, summary in zip(model.targets_, model.held_out_.summaries(), strict=True):
        say(f"{target}: {summary}")
    if model.evened_:
        note("the masks varied with the labels, so each map was seen through those of other labels too")
    say(f"wrote {output}")


def _labels(rows: Catalog) -> "Array":
    """Read each label's numbers, and refuse a catalogue from which nothing can be learnt."""
    import numpy as np

    from skyscat.learn.regress_training import assign_folds, label_span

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
    assign_folds(labels, np.array(o.groups_of(rows)))
    label_span(labels)
    return labels if labels.shape[1] > 1 else labels[:, 0]


def predict(
    model: Annotated[Path, Argument(help="A model from skyscat regress.")],
    maps: Annotated[list[Path], Argument(help="Fields of the kind that the model was trained on.")],
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="OUT.csv|OUT.fits", help="Save the estimates and their errors."),
    ] = None,
    field: o.Field = None,
    hdu: o.Hdu = None,
    nest: o.Nest = None,
    frame: o.Frame = None,
    masks: o.Masks = None,
    cut: o.Cut = None,
    discs: o.Discs = None,
    work: o.Work = None,
    skip_bad: o.SkipBad = False,
    overwrite: o.Overwrite = False,
) -> None:
    """Estimate a model's numbers for maps, or each of their cells, with its settings and its mask."""
    from skyscat.learn.prediction import check_output
    from skyscat.learn.regressor import SkyRegressor
    from skyscat.loading import load
    from skyscat.observing import MapFile

    world = parallel.world()
    o.check_files(maps, [model, *(masks or ())], [output], overwrite=overwrite, skip_bad=skip_bad)
    with world.together():
        regressor = load(model)
    if not isinstance(regressor, SkyRegressor):
        raise InputError(f"{model}: is not a regression model; make one with skyscat regress")
    if not regressor.settings_.nside and (nest is not None or frame):
        raise InputError(f"{model}: is not for HEALPix maps, so --nest, --ring and --frame do not apply")
    if output:
        check_output(output, regressor.cells)
    files = [MapFile(path, field, hdu, nest, frame, regressor.settings_.nside) for path in maps]
    with o.running("predicting", len(files), output, work, skip_bad) as runner:
        found = regressor.estimate(files, mask=o.masking_of(masks, cut, discs, nest), runner=runner)
        if world.rank:
            return
        if output:
            with o.saving():
                found.save(output, overwrite=overwrite)
    if len(files) <= learn._MOST_LINES or not output:
        for name, summary in zip(found.names, found.summaries(), strict=True):
            say(f"{name}: {summary}")
    _note_doubts(regressor, found)
    if output:
        say(f"wrote {output}")


def _note_doubts(regressor: Any, found: Any) -> None:
    """Give a classifier's remarks on resolution and frame, but not that on novelty, which names classes."""
    learn._note_doubts(regressor, dataclasses.replace(found, novelty=0 * found.novelty))
    shares = zip(found.names, found.unlike_shares, strict=True)
    if unlike := [name for name, share in shares if share > learn._MANY_UNLIKE]:
        note(
            f"{listed(unlike, 1)}: unlike the training maps, so do not trust the estimates or their errors; "
            "the model may need wider labels, --beam, --noise or --min-scale"
        )


COMMANDS = (regress, predict)
