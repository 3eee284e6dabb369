"""Sharing numbered pieces of work among the ranks, for code that need not know of ranks."""

from collections.abc import Callable

from skyscat.work.mpi import job_ranks
from skyscat.work.ranks import World
from skyscat.work.runner import Call, Result, Runner, digest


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

    def results(self, work: Callable[[int], Result], count: int) -> list[Result]:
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
