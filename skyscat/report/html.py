"""One self-contained HTML page about a model, which leads with its verdicts if it has given any."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from skyscat import __version__
from skyscat.arrays import PathLike
from skyscat.io.output import new_file
from skyscat.learn.classifier import Prediction, SkyClassifier
from skyscat.learn.model import SkyModel
from skyscat.learn.regressor import Estimates, SkyRegressor
from skyscat.learn.verdicts import MANY_UNLIKE, UNLIKE, Verdicts
from skyscat.maps.skymap import SkyMap
from skyscat.report import classifier as classes
from skyscat.report import regions
from skyscat.report import verdicts as panels
from skyscat.report.figures import class_names, deliver, drawn, target_names
from skyscat.report.verdicts import Picture
from skyscat.report.words import causes_of_flags
from skyscat.sphere import healpix

MOST_MAPS = 6
EVENED = "varied with the labels, so each map was seen through those of others too"

Draw = Callable[[Figure], None]
Section = tuple[str, str, str]  # a heading, a note, and a PNG in base 64


class _Judged(NamedTuple):
    """What the page says of one map."""

    name: str
    finding: str
    trusted: bool
    novelty: str
    instrument: str
    causes: list[str]
    pictures: list[str]


def picture_of(draw: Draw) -> str:
    """Draw a figure, as a PNG in base 64."""
    return drawn(draw).png()


def one_panel(draw: Callable[[Axes], None], height: float = 4.2, width: float = 8.5) -> Draw:
    """Make a figure of one set of axes."""

    def on(figure: Figure) -> None:
        figure.set_size_inches(width, height)
        draw(figure.add_subplot())

    return on


def _span(ends: Sequence[float]) -> str:
    return f"{ends[0]:.3g}" if ends[0] == ends[1] else "{:.3g} to {:.3g}".format(*ends)


def _mean_weight(mask: Picture) -> float:
    if isinstance(mask, SkyMap):
        return float(mask.listed.sum() / healpix.count(mask.nside))
    return float(mask.mean())


def _settings(model: SkyModel[Any]) -> dict[str, object]:
    grid, instrument = model.grid_, model.instrument_
    size = f"nside {grid.nside}" if grid.nside else " × ".join(map(str, grid.shape)) + " pixels"
    (least, most), unit = model.scale_limits(grid).values(), "arcmin" if grid.nside else "pixels"
    given = {}
    for nuisance in filter(lambda nuisance: nuisance.high, instrument.nuisances):
        ends = _span([end * nuisance.size(grid) for end in (nuisance.low, nuisance.high)])
        given[nuisance.name] = f"{ends} {nuisance.unit(grid)}"
    tolerated = ", ".join(nuisance.tolerance for nuisance in instrument.nuisances)
    rows: dict[str, object] = {
        "resolution": size + (f", in cells of nside {model.cells}" if model.cells else ", whole maps"),
        "channels": ", ".join(model.spins_),
        "descriptor": repr(model.descriptor_),
        "features": len(model.feature_names_),
        "transform": model.map_transform,
        **given,
        "tolerates": "no other beam or noise" if instrument.exact else tolerated,
        "smallest scale": least and f"{least:g} {unit}",
        "largest scale": most and f"{most:g} {unit}",
        "mask": model.mask_ is not None and f"leaves {100 * _mean_weight(model.mask_):.3g}% of the sky",
        "masks of the maps": model.evened_ and EVENED,
    }
    if isinstance(model, SkyClassifier):
        method = model.method.upper() + (f" on {model.pca} principal components" if model.pca else "")
        rows = {"method": method} | rows
    return rows


def _figures(model: SkyModel[Any], verdicts: Verdicts, index: int, sky: Picture) -> Iterator[Draw]:
    """Draw the verdict on one map: its cells, its place among the training's samples, and what is novel."""
    scores = model.model_.held_out
    if verdicts.cells:
        seen = verdicts.footprint(index)
        cells = functools.cache(lambda: regions.CellPicture(verdicts.maps(index), seen))
        if isinstance(verdicts, Prediction):
            yield lambda figure: regions.draw_class_map(figure, verdicts, index, seen)
            if verdicts.unlike_shares[index] < 1:
                yield lambda figure: regions.draw_probabilities(figure, cells(), verdicts.classes)
        elif isinstance(verdicts, Estimates):
            yield lambda figure: regions.draw_estimates(figure, cells(), verdicts.targets)
        yield lambda figure: regions.draw_novelty(figure, cells())
    if isinstance(verdicts, Prediction) and scores:
        places = verdicts.plane.reshape(len(verdicts.names), -1, 2)[index]
        yield one_panel(lambda axes: classes.draw_plane(axes, scores, verdicts.classes, places))
    if isinstance(verdicts, Estimates) and not verdicts.cells:
        yield one_panel(lambda axes: panels.draw_estimates(axes, scores, verdicts, index), 3.8, 6)

    def overview(figure: Figure) -> None:
        figure.set_size_inches(10, 3.5)
        left, right = figure.subplots(1, 2, width_ratios=(3, 2))
        panels.draw_field(left, sky, f"{_first_channel(model)}, as measured")
        panels.draw_departures(right, model, verdicts.features.reshape(len(verdicts.names), -1)[index])

    yield overview


def _first_channel(model: SkyModel[Any]) -> str:
    """Say what `SkyModel.measured` gives of a map."""
    name, spin = next(iter(model.spins_.items()))
    return f"Q of {name or 'the map'}" if spin else name or "the map"


def write_plot(
    path: PathLike, model: SkyModel[Any], verdicts: Verdicts, sky: Picture, *, overwrite: bool = False
) -> None:
    """Write the report's first figure about the first map of some verdicts, which is `sky`."""
    deliver(next(_figures(model, verdicts, 0, sky)), path, overwrite=overwrite)


def _judged(
    model: SkyModel[Any], verdicts: Verdicts, skies: Sequence[tuple[str, Picture]]
) -> Iterator[_Judged]:
    novelties = verdicts.novelty.reshape(len(verdicts.names), -1)
    columns = verdicts.names, verdicts.findings(), verdicts.unlike_shares, novelties, verdicts.instruments
    for index, (name, finding, share, novelty, instrument) in enumerate(zip(*columns, strict=True)):
        seen = bool(np.isfinite(novelty).any())
        if verdicts.cells:
            text = f"{share:.0%} of its cells with enough sky are unlike the training"
        else:
            text = f"Its novelty is {novelty[0]:.1f}, and above {UNLIKE:g} a map is unlike the training"
        figures = _figures(model, verdicts, index, skies[index][1]) if index < len(skies) else ()
        causes = causes_of_flags(model, verdicts, index) if index < len(skies) else []
        pictures = list(map(picture_of, figures))
        yield _Judged(name, finding, seen and share <= MANY_UNLIKE, text, instrument, causes, pictures)


def _classifier_sections(classifier: SkyClassifier, *, plane: bool) -> Iterator[Section]:
    scores, labels = classifier.held_out_, classifier.classes_
    if scores:
        height = min(2.8 + 0.45 * len(labels), 7.5)
        draw = one_panel(lambda axes: classes.draw_confusion(axes, scores.confusion, labels), height)
        yield "Confusion matrix", "Held-out samples, by true and predicted class.", picture_of(draw)
    if scores and plane:
        draw = one_panel(lambda axes: classes.draw_plane(axes, scores, labels))
        note = "Held-out samples, each placed by a model that did not see it."
        yield "The LDA plane", note, picture_of(draw)
    note = (
        "How far each class lies from its nearest rival by the features of one scale alone. "
        "These come from the training sample, so chance alone gives a small distance."
    )
    draw = one_panel(lambda axes: classes.draw_scales(axes, classifier), min(1.5 + 0.35 * len(labels), 7.5))
    yield "Scales that separate the classes", note, picture_of(draw)


def write_report(
    path: PathLike,
    model: SkyModel[Any],
    skies: Sequence[tuple[str, Picture]] = (),
    prediction: Verdicts | None = None,
    *,
    warnings: Sequence[str] = (),
    overwrite: bool = False,
) -> None:
    """Write a model's verdicts and whether to trust them, then its held-out scores and its settings.

    `skies` are maps with their titles. With a `prediction`, they are its first maps.
    """
    sections: list[Section] = []
    if isinstance(model, SkyClassifier):
        labels, shown = list(map(str, model.classes_)), class_names(model.classes_)
        sections += _classifier_sections(model, plane=not (prediction and skies))
        scores: dict[str, Any] = {"held_out": model.held_out_}
    else:
        assert isinstance(model, SkyRegressor)
        labels, shown = list(model.targets_), target_names(model.targets_)
        picture = picture_of(lambda figure: panels.draw_recovery(figure, model.held_out_, labels))
        sections.append(("Held-out estimates", "Each by a model that saw nothing of its group.", picture))
        scores = {"errors": list(zip(labels, model.held_out_.summaries(), strict=True))}
    key = dict(zip(labels, shown, strict=True)) if shown != labels else {}
    if skies and not prediction:
        titled = [(key.get(title, title), sky) for title, sky in skies]
        picture = picture_of(functools.partial(panels.draw_skies, skies=titled))
        note = f"Each panel is {_first_channel(model)} as measured, with any mask, beam, noise and transform."
        sections.append(("Maps", note, picture))
    write_page(
        path,
        "page.html",
        overwrite=overwrite,
        title=f"skyscat {model.CONTENT} report",
        judged=list(_judged(model, prediction, skies)) if prediction else [],
        warnings=warnings,
        samples="cells" if model.cells else "maps",
        sections=sections,
        key=key,
        settings=({} if key else {"labels": ", ".join(labels)}) | _settings(model),
        **scores,
    )


def write_page(
    path: PathLike, template: str, settings: dict[str, object], *, overwrite: bool, **content: object
) -> None:
    """Fill one of this package's templates, with all text escaped. Empty `settings` are left out."""
    stated = {name: value for name, value in settings.items() if value} | {"skyscat": __version__}
    pages = jinja2.Environment(loader=jinja2.PackageLoader("skyscat.report", ""), autoescape=True)
    page = pages.get_template(template).render(content, settings=stated)
    with new_file(path, overwrite=overwrite) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")
