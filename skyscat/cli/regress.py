"""``skyscat regress`` and ``skyscat predict``."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from skyscat import parallel
from skyscat.cli import models
from skyscat.cli import options as o
from skyscat.cli.console import note, say
from skyscat.errors import InputError, about
from skyscat.io.catalog import Catalog, read_catalog

if TYPE_CHECKING:
    from skyscat.arrays import Array


def regress(
    catalog: o.Catalog,
    output: models.Output,
    names: Annotated[
        list[str] | None, Option("--name", help="What the label is. Repeat for each of its numbers.")
    ] = None,
    cells: o.Cells = None,
    linear: Annotated[bool, Option("--linear", help="Fit a plane, and no curved surface.")] = False,
    beam: models.Beam = None,
    noise: models.Noise = None,
    min_scale: models.MinScale = None,
    min_sky: models.MinSky = 0.5,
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
    """Learn numeric labels with error bars. A label may be several numbers, between spaces."""
    from skyscat.learn.regressor import SkyRegressor
    from skyscat.learn.ridge import CENTRES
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

    from skyscat.learn.folds import folds_by_value, label_span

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
    folds_by_value(labels, np.array(o.groups_of(rows)))
    label_span(labels)
    return labels if labels.shape[1] > 1 else labels[:, 0]


def predict(
    model: Annotated[Path, Argument(help="A model from skyscat regress.")],
    maps: models.Maps,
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
    from skyscat.observing import MapFile

    world = parallel.world()
    o.check_files(maps, [model, *(masks or ())], [output], overwrite=overwrite, skip_bad=skip_bad)
    regressor = models.opened(model, "predict", output, oriented=nest is not None or bool(frame))
    files = [MapFile(path, field, hdu, nest, frame, regressor.settings_.nside) for path in maps]
    with o.running("predicting", len(files), output, work, skip_bad) as runner:
        found = regressor.estimate(files, mask=o.masking_of(masks, cut, discs, nest), runner=runner)
        if world.rank:
            return
        if output:
            with o.saving():
                found.save(output, overwrite=overwrite)
    models.say_summaries(found, saved=bool(output))
    advice = "do not trust the estimates or their errors; the labels may be too narrow"
    for doubt in models.doubts(regressor, found, advice):
        note(doubt)
    if output:
        say(f"wrote {output}")
