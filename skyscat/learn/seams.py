"""Seams: what a border between two regions does to the features of a cell that it crosses.

Each training sky is of one class, and has no border. So stripes of a few skies are replaced by other parts
of the same sky. That makes edges, and steps in contrast, without a change of class.
"""

import numpy as np
from numpy.random import Generator

from skyscat.arrays import Array
from skyscat.maps.fields import Field
from skyscat.sphere import healpix

_FACES = 4  # base pixels at each latitude
_STRIPE = 1.5  # cells wide, so that most cells have one edge and few have two
_STEPS = 32  # of an edge's outline, in the width of a cell
_FAINTEST = 0.25  # of the contrast that a stripe had


def with_seams(field: Field, cells: int, random: Generator) -> tuple[Field, Array]:
    """Replace every other stripe by the sky a quarter turn to its east, with less contrast.

    That turn takes the grid to itself, and leaves Q and U as they are. Where that sky is not seen, a stripe
    keeps its own. Also tells which of the cells that the field touches, of the nside `cells`, hold an edge.
    """
    grid, is_seen = field.grid, field.footprint > 0
    pixels, per_face = np.asarray(grid.held), grid.sphere_nside**2
    is_last_face = pixels // per_face % _FACES == _FACES - 1
    sources = pixels + per_face * np.where(is_last_face, 1 - _FACES, 1)
    stripe = _stripes(grid.sphere_nside, pixels, cells, random)
    contrast = (_FAINTEST ** random.random(stripe.max() + 1))[stripe]

    def seamed(values: Array) -> Array:
        turned, level = healpix.looked_up(values, grid.pixels, sources, np.nan), np.nanmean(values)
        fainter = level + contrast * (np.where(np.isnan(turned), values, turned) - level)
        return np.where((stripe % 2 == 1) & is_seen, fainter, values).astype(values.dtype)

    seen_stripe = np.where(is_seen, stripe, np.nan)
    first, last = (grid.by_cell(end, seen_stripe, healpix.count(cells)) for end in (np.fmin, np.fmax))
    return field.mapped(lambda channel: list(map(seamed, channel.components))), last > first


def _stripes(nside: int, pixels: Array, cells: int, random: Generator) -> Array:
    """Give the number of the ring around a random pole in which each pixel lies."""
    coarse = min(nside, _STEPS * cells)
    parents, parent = np.unique(pixels // (nside // coarse) ** 2, return_inverse=True)
    pole = random.normal(size=3)
    angle = np.arccos((healpix.vectors(coarse, parents) @ pole / np.linalg.norm(pole)).clip(-1, 1))
    return np.asarray((angle / (_STRIPE * healpix.resolution(cells)) + random.random()).astype(int)[parent])
