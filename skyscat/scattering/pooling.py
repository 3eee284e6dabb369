"""The moments of maps as a table."""

import numpy as np

from skyscat.arrays import Array
from skyscat.maps.fields import Grid
from skyscat.scattering.summary import moments
from skyscat.work.ranks import World


def pooled_moments(values: Array, weights: Array | None, ranks: World) -> Array:
    """Give ``[map, 4]``: the `moments` of maps of which each of the `ranks` has a part."""
    return np.column_stack(moments(Grid("1d", values.shape[1:], ranks=ranks), values, weights))
