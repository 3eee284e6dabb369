"""One self-contained HTML page about a classifier."""

import base64
import functools
import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from skyscat import __version__
from skyscat.arrays import PathLike
from skyscat.covariance.settings import Settings
from skyscat.io.output import new_file
from skyscat.io.skymap import SkyMap
from skyscat.learn.classifier import Prediction, SkyClassifier
from skyscat.observing import Field, values_of
from skyscat.report import classifier as panels
from skyscat.report.figures import drawn

MOST_MAPS = 6

Section = tuple[str, str, str]  # a heading, a note, and a PNG in base 64


def picture_of(draw: Callable[[Figure], None]) -> str:
    """Draw a figure, as a PNG in base 64."""
    buffer = io.BytesIO()
    drawn(draw).savefig(buffer, format="png")
    return base64.b64encode(buffer.getvalue()).decode()


def panel_picture(draw: Callable[[Axes], None], height: float = 4.2) -> str:
    """Do `picture_of` for one set of axes."""

    def on(figure: Figure) -> None:
        figure.set_size_inches(8.5, height)
        draw(figure.add_subplot())

    return picture_of(on)


def _settings(c: SkyClassifier) -> dict[str, object]:
    s = c.settings_
    grid = f"nside {s.nside}" if s.nside else " × ".join(map(str, s.shape)) + " pixels"
    if isinstance(s, Settings):
        descriptor = f"{s.wavelet} wavelet, {s.orientations} orientations, {s.scales} scales"
    else:
        descriptor = f"{c.descriptor!r}, {s.scales} scales"
    rows = {
        "classes": ", ".join(map(str, c.classes_)),
        "resolution": grid + (f", in cells of nside {c.cells}" if c.cells else ", whole maps"),
        "descriptor": descriptor,
        "features": len(c.feature_names_),
        "method": c.method.upper() + (f" on {c.pca} principal components" if c.pca else ""),
        "transform": c.map_transform,
        "beam": c.beam and f"{c.beam:g} arcmin",
        "noise": c.noise and f"{c.noise:g} in each pixel",
        "smallest scale": c.min_scale and f"{c.min_scale:g} {'arcmin' if s.nside else 'pixels'}",
        "mask": c.mask_ is not None and f"leaves {values_of(c.mask_).mean():.0%} of the sky",
        "masks of the classes": c.evened_ and "differed, so each map was seen through those of all classes",
        "skyscat": __version__,
    }
    return {name: value for name, value in rows.items() if value}


def _cell_sections(prediction: Prediction, skies: Sequence[tuple[str, Field]]) -> Iterator[Section]:
    for index, ((title, sky), summary) in enumerate(zip(skies, prediction.summaries(), strict=False)):
        assert isinstance(sky, SkyMap)
        draw = functools.partial(panels.draw_cells, prediction=prediction, index=index, sky=sky)
        yield PurePath(title).name, summary, picture_of(draw)


def _model_sections(classifier: SkyClassifier) -> Iterator[Section]:
    scores, classes = classifier.held_out_, classifier.classes_
    if scores:
        height = 2.8 + 0.45 * len(classes)
        picture = panel_picture(lambda axes: panels.draw_confusion(axes, scores.confusion, classes), height)
        yield "Confusion matrix", "Held-out samples, by true and predicted class.", picture
        picture = panel_picture(lambda axes: panels.draw_plane(axes, scores, classes))
        yield "The LDA plane", "Held-out samples, each placed by the model that did not see it.", picture
    note = (
        "How far each class lies from its nearest rival by the features of one scale alone. "
        "These come from the training sample, so chance alone gives a small distance."
    )
    yield (
        "Scales that separate the classes",
        note,
        panel_picture(lambda axes: panels.draw_scales(axes, classifier)),
    )


def write_report(
    path: PathLike,
    classifier: SkyClassifier,
    skies: Sequence[tuple[str, Field]] = (),
    prediction: Prediction | None = None,
    *,
    warnings: Sequence[str] = (),
    overwrite: bool = False,
) -> None:
    """Write the held-out scores, what separates the classes, and some maps.

    `skies` are maps with their titles. With a `prediction`, they are its first maps. `warnings` come first.
    """
    of_cells = prediction is not None and bool(prediction.cells)
    sections = [*_cell_sections(prediction, skies)] if prediction and of_cells else []
    sections += _model_sections(classifier)
    if skies and not of_cells:
        titled = [(PurePath(title).name if prediction else title, sky) for title, sky in skies]
        picture = picture_of(functools.partial(panels.draw_skies, skies=titled))
        sections.append(("Maps", "As measured: masked, and with any beam, noise and transform.", picture))
    write_page(
        path,
        "page.html",
        overwrite=overwrite,
        title="skyscat classifier report",
        warnings=warnings,
        held_out=classifier.held_out_,
        samples="cells" if classifier.cells else "maps",
        verdicts=prediction and list(zip(prediction.names, prediction.summaries(), strict=True)),
        sections=sections,
        settings=_settings(classifier),
    )


def write_page(path: PathLike, template: str, *, overwrite: bool, **content: object) -> None:
    """Fill one of this package's templates, with all text escaped."""
    pages = jinja2.Environment(loader=jinja2.PackageLoader("skyscat.report", ""), autoescape=True)
    page = pages.get_template(template).render(content)
    with new_file(path, overwrite=overwrite) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")
