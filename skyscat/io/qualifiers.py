"""What a user says about a mask file after its name: ``mask.fits:GAL070:ring:galactic``."""

import os
from typing import NamedTuple

from skyscat._typing import PathLike
from skyscat.errors import InputError

_ORDERINGS = {"nest": True, "nested": True, "ring": False}
_FRAMES = ("galactic", "icrs", "equatorial", "celestial", "ecliptic")


class Qualified(NamedTuple):
    """A file, and its column, ordering and frame where they were given."""

    path: PathLike
    field: str | None = None
    nest: bool | None = None
    frame: str | None = None


def qualified(name: PathLike) -> Qualified:
    """Split a name at the colons that follow the name of an existing file."""
    path, words = os.fspath(name), []
    while not os.path.exists(path):
        path, colon, word = path.rpartition(":")
        if not colon:
            return Qualified(name)
        words.append(word)
    nests = [_ORDERINGS[word.lower()] for word in words if word.lower() in _ORDERINGS]
    frames = [word for word in words if word.lower() in _FRAMES]
    fields = [word for word in words if word.lower() not in (*_ORDERINGS, *_FRAMES)]
    if max(len(nests), len(frames), len(fields)) > 1:
        raise InputError(f"{name}: a mask's name may be followed by one column, one ordering and one frame")
    return Qualified(path, next(iter(fields), None), next(iter(nests), None), next(iter(frames), None))
