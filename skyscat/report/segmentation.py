"""A page about the regions that `segment` finds: their map, an example of each, and what sets it apart."""

import math

import numpy as np

from skyscat.arrays import PathLike
from skyscat.learn.clustering import UNIFORM
from skyscat.learn.segmentation import Segmentation
from skyscat.maps.skymap import SkyMap
from skyscat.report.html import one_panel, picture_of, write_page
from skyscat.report.regions import draw_class_map
from skyscat.report.verdicts import draw_field
from skyscat.report.words import traits
from skyscat.sphere import healpix
from skyscat.sphere.gnomonic import patch_directions

_PATCH_SIDE = 256  # picture elements


def _example(found: Segmentation, region: int, sky: SkyMap) -> str:
    """Draw a region's typical cell, in colours of its own: the features ignore level and amplitude too."""
    cells, cell = found.cells or 1, int(found.examples[region])
    directions = np.moveaxis(patch_directions(cells, cell, _PATCH_SIDE), 0, -1)
    patch = sky.values_on(healpix.containing(sky.nside, directions).ravel()).reshape(directions.shape[:2])
    colatitude, longitude = map(math.degrees, healpix.angles(healpix.vectors(cells, np.array(cell))))
    width = math.degrees(healpix.resolution(cells))
    title = f"{width:.3g}° wide, at ({longitude:.1f}°, {90 - colatitude:z.1f}°)"
    return picture_of(one_panel(lambda axes: draw_field(axes, patch, title), 2.9, 2.7))


def write_report(path: PathLike, found: Segmentation, *, overwrite: bool = False) -> None:
    """Write the regions' map, an example of each with what sets it apart, and the sky as it was measured."""
    sky, numbers = found.measured(), range(found.count)
    settings = {
        "resolution": f"nside {sky.nside}, in cells of nside {found.cells}",
        "frame": sky.frame or "not stated",
        "features": len(found.table.names),
        "transform": found.survey.treatment.transform or "none",
    }
    measured = picture_of(one_panel(lambda axes: draw_field(axes, sky, ""), 5))
    write_page(
        path,
        "segmentation.html",
        overwrite=overwrite,
        title="skyscat segmentation report",
        found=found,
        uniform=UNIFORM,
        picture=picture_of(lambda figure: draw_class_map(figure, found.named(), 0, sky)),
        regions=[(found.shares[n], traits(found, n), _example(found, n, sky)) for n in numbers],
        sections=[("The map", "As it was measured; of several channels, the first.", measured)],
        settings=settings,
    )
