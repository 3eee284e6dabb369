"""Celestial frames."""

import functools

import numpy as np

from skyscat._typing import Array
from skyscat.errors import InputError

_ALIASES = {
    "galactic": ("g", "gal"),
    "icrs": ("c", "q", "cel", "celestial", "eq", "equ", "equatorial", "fk5", "j2000"),
    "ecliptic": ("e", "ecl", "barycentricmeanecliptic"),
}
_J2000 = 2451545.0


def frame_named(text: str) -> str | None:
    """Give "galactic", "icrs" or "ecliptic" for any of their usual names, else None."""
    word = text.strip().lower()
    return next((name for name, others in _ALIASES.items() if word in (name, *others)), None)


def check_frame(frame: str | None) -> str | None:
    """Give the standard name of a frame that a user states."""
    name = None if frame is None else frame_named(str(frame))
    if frame is not None and name is None:
        raise InputError(f"the frame must be one of {', '.join(_ALIASES)}, not {frame!r}")
    return name


@functools.cache
def rotation(source: str, target: str) -> Array:
    """Give the matrix that takes unit vectors from one frame to another."""
    if source == target:
        return np.eye(3)
    import erfa

    from_icrs = {
        "icrs": np.eye(3),
        "galactic": erfa.s2c(*erfa.icrs2g(*erfa.c2s(np.eye(3)))).T,
        "ecliptic": erfa.ecm06(_J2000, 0.0),
    }
    return np.asarray(from_icrs[target] @ from_icrs[source].T)
