"""Bringing what was synthesised or separated to a file."""

from collections.abc import Sequence

import numpy as np
from astropy.io import fits

from skyscat.arrays import Array, PathLike
from skyscat.io.output import new_file, write_csv
from skyscat.maps.channel import Channel
from skyscat.maps.fields import Field
from skyscat.maps.skymap import SkyMap
from skyscat.pipeline.reading import write_map


def save_fields(path: PathLike, fields: Field, *, overwrite: bool) -> None:
    """Write a column for each sky and component; or one array, with leading axes if there are several."""
    grid = fields.grid
    if not grid.nside:
        with new_file(path, overwrite=overwrite) as draft:
            if draft.suffix == ".npy":
                np.save(draft, _planes(fields).squeeze())
            else:
                _image_hdu(fields).writeto(draft)
        return
    values = _planes(fields)
    labels = [(name, channel.unit) for channel in fields.channels for name in _column_names(channel)]
    columns = {}
    for index, rows in enumerate(values):
        for (name, unit), row in zip(labels, rows, strict=True):
            numbered = f"MAP{index}" if not name else f"{name}_{index}" if len(values) > 1 else name
            columns[numbered] = SkyMap.on(grid, row, unit)
    write_map(path, columns, nest=grid.origin is None or grid.origin.nest, overwrite=overwrite)


def _planes(fields: Field) -> Array:
    """Give ``[realisation, component, *shape]``."""
    shape = fields.grid.shape if fields.grid.pixels is None else fields.grid.pixels.shape
    return np.stack([values.reshape(-1, *shape) for c in fields.channels for values in c.components], axis=1)


def _image_hdu(fields: Field) -> fits.PrimaryHDU:
    """Give images the WCS of the first target, with Q and U against its north, and a unit that all share."""
    header, units = fits.Header(), set(fields.units.values())
    if projection := fields.grid.projections[0]:
        header = projection.wcs().to_header(relax=True)
        header["POLCCONV"] = "COSMO"
        fields = fields.mapped(
            lambda c: projection.turned(*c.components, back=True) if c.spin else c.components
        )
    if len(units) == 1 and (unit := units.pop()):
        header["BUNIT"] = unit.encode("unicode_escape").decode()
    return fits.PrimaryHDU(_planes(fields).squeeze(), header)


def _column_names(channel: Channel) -> list[str]:
    if not channel.spin:
        return [channel.name]
    prefix = "" if channel.name in ("", "P") else f"{channel.name}_"
    return [f"{prefix}Q", f"{prefix}U"]


def save_histories(path: PathLike, histories: Sequence[Array], *, overwrite: bool) -> None:
    """Write the losses of each realisation as CSV."""
    rows = [(index, *step) for index, losses in enumerate(histories) for step in enumerate(losses.tolist())]
    write_csv(path, [("realisation", "evaluation", "loss"), *rows], overwrite=overwrite)
