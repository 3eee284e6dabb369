"""Seams: what a border between two regions does to the features of a cell that it crosses.

Each training sky is of one class, and has no border. So half of a few skies is replaced by another part
of the same sky. That makes an edge without a change of class.
"""

import numpy as np
from numpy.random import Generator

from skyscat.arrays import Array
from skyscat.maps.fields import Field
from skyscat.sphere import healpix

_FACES = 4  # base pixels at each latitude


def with_seam(field: Field, cells: int, random: Generator) -> tuple[Field, Array]:
    """Replace a hemisphere by the sky a quarter turn to its east. Also tells which `cells` the seam crosses.

    That turn takes the grid to itself, and leaves Q and U as they are.
    """
    grid = field.grid
    pixels, per_face = np.asarray(grid.held), grid.sphere_nside**2
    is_last_face = pixels // per_face % _FACES == _FACES - 1
    sources = pixels + per_face * np.where(is_last_face, 1 - _FACES, 1)

    def turned(values: Array) -> Array:
        return healpix.looked_up(values, grid.pixels, sources, np.nan)

    is_seen = field.footprint > 0
    is_beyond = healpix.vectors(grid.sphere_nside, pixels) @ random.normal(size=3) > 0
    is_replaced = is_beyond & is_seen & (turned(field.footprint) > 0)
    replaced, seen = (grid.by_cell(np.add, flags.astype(float), cells) for flags in (is_replaced, is_seen))
    seamed = field.mapped(lambda c: [np.where(is_replaced, turned(v), v) for v in c.components])
    return seamed, (replaced > 0) & (replaced < seen)
