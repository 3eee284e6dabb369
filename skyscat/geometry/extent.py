"""Finding the rings of the sphere that a mask leaves, so that the others can be skipped."""

import functools

import numpy as np

from skyscat import pixels as healpix
from skyscat._typing import Array
from skyscat.geometry.rings import Rings, rings_of
from skyscat.kernels.runtime import frozen, jobs, run, summing_kernel

STEPS = 32  # an extent is rounded to rings of this nside, so that like masks share their tables
LEAST_SAVING = 0.15  # share of the work that repays tables of its own


def occupied_rings(rings: Rings, nest: bool, weights: Array) -> range | None:
    """Give a range of northern rings that, with their images, hold all the weight in ``[..., pixel]``.

    None stands for all of them.
    """
    step = rings.nside // STEPS
    if step < 2:
        return None
    bounds, low, high = _blocks(rings.nside, nest)
    found = np.zeros(len(low), bool)
    run(_any_weight, frozen(weights.reshape(-1, bounds[-1])), bounds, found, work=weights.size // 8)
    if not found.any():
        return None
    extent = range(
        low[found].min() // step * step, min(-(-high[found].max() // step) * step, 2 * rings.nside)
    )
    saving = 1 - rings.wedge[extent.start : extent.stop].sum() / rings.wedge.sum()
    return extent if saving > LEAST_SAVING else None


@functools.cache
def _blocks(nside: int, nest: bool) -> tuple[Array, Array, Array]:
    """Cut a map into runs of pixels. Give their bounds, and the first and end ring of each, folded north."""
    coarse = STEPS if nest else nside
    ring, bounds = np.arange(4 * nside - 1), np.r_[rings_of(nside).start, healpix.count(nside)]
    if nest:
        ring, _ = rings_of(coarse).locate(healpix.nest_to_ring(coarse, np.arange(healpix.count(coarse))))
        bounds = np.arange(len(ring) + 1) * (nside // coarse) ** 2
    ring, step = np.minimum(ring, 4 * coarse - 2 - ring), nside // coarse
    return bounds, ring * step, (ring + 2) * step - 1


@summing_kernel
def _any_weight(counter: Array, weights: Array, bounds: Array, found: Array) -> None:
    for job in jobs(counter, STEPS):
        for block in range(job * len(found) // STEPS, (job + 1) * len(found) // STEPS):
            for which in range(len(weights)):
                part = weights[which, bounds[block] : bounds[block + 1]]
                total = part[0]
                for i in range(len(part) if total == 0 else 0):
                    total += part[i]
                found[block] |= total > 0
