"""Sharing work and outputs among the ranks, for code that need not know of ranks."""

import gzip
import tempfile
from collections.abc import Callable
from pathlib import Path

from skyscat.arrays import Arrays, PathLike
from skyscat.errors import InputError
from skyscat.work.digests import digest
from skyscat.work.mpi import job_ranks, launched_size
from skyscat.work.ranks import World
from skyscat.work.runner import Call, Runner


class SharedJob:
    """A job that every rank runs with the same `given` arrays and settings, or else is refused.

    Attributes
    ----------
    at_once
        How many pieces of work go on at a time.

    """

    def __init__(self, *given: object, mpi: bool) -> None:
        self._world = job_ranks() if mpi else World()
        self._key = digest(*given)
        self._world.agree(self._key, "maps or settings")
        self.at_once = self._world.size

    def results(self, work: Callable[[int], Arrays], count: int) -> list[Arrays]:
        """Give every rank ``[work(0), work(1), ...]``, each of which one rank has computed."""

        def task(index: int) -> Call:
            return Call(lambda: digest(self._key, index), lambda: work(index))

        return list(Runner().gather(self._world, count, task).values())


def once(action: Callable[[], object]) -> None:
    """Do something, such as saving, on the first rank alone. All wait for it, and raise if it fails."""
    world = job_ranks()
    with world.together():
        if world.rank == 0:
            action()


def write_from_any_rank(path: PathLike, write: Callable[..., None], *, overwrite: bool) -> None:
    """Call ``write(path, overwrite=)``, but accept a file in which another rank has put the same.

    So a script may save on one rank or on all, and each caller finds the file when this returns.
    """
    try:
        write(path, overwrite=overwrite)
    except InputError:
        if launched_size() == 1 or not Path(path).is_file():
            raise
        with tempfile.TemporaryDirectory() as folder:
            mine = Path(folder, Path(path).name)
            write(mine, overwrite=False)
            unpacked = gzip.decompress if mine.suffix == ".gz" else bytes  # gzip records the time
            if unpacked(mine.read_bytes()) != unpacked(Path(path).read_bytes()):
                raise
