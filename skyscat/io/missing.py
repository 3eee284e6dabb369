"""The ways in which a pixel can be marked as missing."""

import numpy as np

from skyscat._typing import Array

UNSEEN = -1.6375e30
UNSEEN_SINGLE = float(np.float32(UNSEEN))


def is_missing(values: Array) -> Array:
    """Find NaN, infinity, and HEALPix's UNSEEN at either precision.

    UNSEEN is matched exactly: in some units, values near it are real.
    """
    missing: Array = ~np.isfinite(values) | (values == UNSEEN) | (values == UNSEEN_SINGLE)
    return missing
