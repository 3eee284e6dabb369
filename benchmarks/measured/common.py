"""What the subjects share."""

import os
from pathlib import Path

import numpy as np

import skyscat
from skyscat.sphere import healpix

DATA = Path(os.environ.get("SKYSCAT_DATA", Path(__file__).parents[3] / "shared" / "data"))
DUST = DATA / "sky" / "planck_ebv_nside256_ring.fits.gz"
HYDROGEN = DATA / "sky" / "h1_nh_HI4PI_healpix_lowres.fits"
CONVERGENCE = DATA / "sky" / "takahashi_kappa_nside256.fits"
CMB = DATA / "sky" / "planck_smica_nside128.fits"
CMB_MASK = DATA / "sky" / "planck_common_mask_nside128.fits"
HITS = DATA / "sky" / "so_hits.fits"


def row(*entries: object) -> None:
    print("|", " | ".join(map(str, entries)), "|", flush=True)


def directions(nside: int) -> np.ndarray:
    """Give the unit vectors ``[pixel, 3]`` of a whole NESTED sky."""
    return healpix.vectors(nside, np.arange(healpix.count(nside)))


def latitudes(nside: int) -> np.ndarray:
    """Give those of a whole NESTED sky, in degrees."""
    return np.degrees(np.arcsin(directions(nside)[:, 2]))


def cut(nside: int) -> skyscat.SkyMap:
    """Give the mask that hides 20 degrees on each side of the Galactic plane."""
    return skyscat.galactic_cut(nside, 20, frame="galactic")


def power_law(slope: float, start: int, stop: int) -> np.ndarray:
    """Give C_l = l^-slope for l below `stop`, and no power below `start`."""
    return np.r_[np.zeros(start), np.arange(float(start), stop) ** -slope]
