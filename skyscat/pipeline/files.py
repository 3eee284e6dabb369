"""`MapFile`: a file, the choices that pick one map from it, and what is known without reading that."""

import dataclasses
import functools
import os
import re
from dataclasses import dataclass
from typing import NamedTuple

from skyscat.arrays import Json, PathLike
from skyscat.errors import InputError
from skyscat.io import keywords
from skyscat.io.containers import open_stored
from skyscat.io.stored import Choice, of_member
from skyscat.pipeline.images import Layout, layout_of, read_image
from skyscat.pipeline.stacks import Stack
from skyscat.sphere.healpix import check_frame
from skyscat.work.digests import file_digest

_LARGE_BYTES = 2**23  # of a file that takes milliseconds to hash, and to write: its time then shows a change


class Label(NamedTuple):
    """What is stated about a map."""

    name: str = ""
    unit: str | None = None
    frame: str | None = None
    pixel_size: float | None = None


@dataclass(frozen=True)
class MapFile:
    """A map that is read when it is needed, with the arguments of `read_map`.

    A column, an ordering and a frame may follow the path, as in ``sky.fits:Q:ring``. Those come first.
    A component of a pair may be `negated`.
    """

    path: PathLike
    field: Choice = None
    hdu: Choice = None
    nest: bool | None = None
    frame: str | None = None
    negated: bool | None = None

    def __str__(self) -> str:
        return str(self.path).encode(errors="backslashreplace").decode()  # a name need not be UTF-8

    def resolved(self) -> "MapFile":
        """Move the words that follow the path to their attributes."""
        name = keywords.qualified(self.path)._asdict()
        return dataclasses.replace(self, **{key: word for key, word in name.items() if word is not None})

    def in_member(self, geometry: str) -> "MapFile":
        """Take a numbered `field` from the member that follows the path, if the file has an axis for each."""
        member = keywords.qualified(self.path).field
        if member is None or not str(self.field).isdecimal():
            return self
        file, joined = self.resolved(), of_member(self.field, member)
        first = re.sub(r"(?<=[\[,])\d+", "0", joined)  # so that a position beyond an axis is still refused
        try:
            dataclasses.replace(file, field=first).label(geometry)
        except InputError:
            return self
        return dataclasses.replace(file, field=joined)

    def label(self, geometry: str = "healpix") -> Label:
        """Read the header of a HEALPix map, or all of any other field."""
        file = self.resolved()
        if geometry != "healpix":
            image = read_image(file.path, file.field, file.hdu, geometry)
            return Label(unit=image.scalar.unit, pixel_size=image.grid.pixel_size)
        with open_stored(file.path, file.hdu, file.field) as stored:
            plane, _ = Stack(stored).choose(first_is_default=keywords.is_healpix(stored))
            frame = keywords.stated_frame(stored) or check_frame(file.frame)
            return Label(plane.name, stored[plane.column].unit, frame)

    def layout(self, geometry: str | None = None) -> Layout:
        """Tell what the file holds. One that is given an ordering is a HEALPix map."""
        file = self.resolved()
        stated = geometry or (None if file.nest is None else "healpix")
        return layout_of(file.path, hdu=file.hdu, field=file.field, geometry=stated)

    @functools.cached_property
    def sha256(self) -> str:
        """The digest of the file."""
        path = self.resolved().path
        if not os.path.isfile(path) or os.path.getsize(path) <= _LARGE_BYTES:
            return file_digest(path)
        status = os.stat(path)
        return _digest_of_version(os.path.realpath(path), status.st_size, status.st_ctime_ns)

    def record(self) -> Json:
        """Describe the file and how it is read, as results keep it."""
        given = {key: value for key, value in dataclasses.asdict(self).items() if value is not None}
        return given | {"path": str(self), "sha256": self.sha256}


@functools.lru_cache(maxsize=8)  # the columns of one file are channels of their own
def _digest_of_version(path: str, size: int, changed: int) -> str:
    return file_digest(path)
