"""What MPI ranks exchange: sums, results, failures, and the parts of one large sky.

Every exchange is of plain buffers. `mpi.job_ranks` gives the ranks of a job.
"""

import contextlib
import io
import json
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError, Remark
from skyscat.work.ending import ALL_MUST_CALL, end_job, indivisible

if TYPE_CHECKING:
    from mpi4py import MPI

MESSAGE_BYTES = 2**28  # in one exchange: Open MPI cannot count beyond 2 GiB
GRACE_SECONDS = 10  # that a rank which has failed waits to learn whether the others have too
LEAST_PIXELS = 2**21  # of a map that repays sharing: one rank takes a tenth of a second
DEALT_NSIDE = 32  # ranks hold whole pixels of this nside, so each can average its part down that far
WORK_ALONE = "set SKYSCAT_MPI=0 if each process has a job of its own"

_DEALT_PIXELS = 12 * DEALT_NSIDE**2
_NAP_SECONDS = 0.001  # a wait that is longer than this frees the core between its looks
_DTYPE_BYTES = 8  # hold the name of any type of number, and keep what follows aligned

_T = TypeVar("_T")


class World:
    """The ranks that share a job; without a communicator, one process.

    Every rank must make the same calls in the same order. Some methods take each rank's *part* of an
    array: the whole is the parts one after another along the last axis, in the order of the ranks.
    """

    def __init__(self, communicator: "MPI.Intracomm | None" = None) -> None:
        self._ranks = communicator
        self.rank: int = communicator.Get_rank() if communicator else 0
        self.size: int = communicator.Get_size() if communicator else 1

    def sum(self, array: Array) -> Array:
        """Give every rank the sum over ranks, in float64."""
        total = np.array(array, np.float64, order="C")
        if self._ranks:
            with self._exchange():
                self._ranks.Allreduce(total.copy(), total)
        return total

    def any(self, truth: object) -> bool:
        """Tell whether something is true on any rank."""
        return bool(self.sum(np.array(bool(truth))) if self._ranks else truth)

    def span(self, pixels: int) -> range:
        """Give the NESTED pixels that are this rank's part of a sky that has so many."""
        if not self._ranks:
            return range(pixels)
        first, end = (_DEALT_PIXELS * rank // self.size for rank in (self.rank, self.rank + 1))
        return range(first * pixels // _DEALT_PIXELS, end * pixels // _DEALT_PIXELS)

    def joined(self, part: Array) -> Array:
        """Give every rank the whole of an array, in a type that holds all the parts."""
        if not self._ranks:
            return part
        dtype = part.dtype.str.encode().rjust(_DTYPE_BYTES)
        parts = []
        for data in self.gather(dtype + np.moveaxis(part, -1, 0).tobytes()):
            values = np.frombuffer(data, data[:_DTYPE_BYTES].decode().strip(), offset=_DTYPE_BYTES)
            parts.append(np.moveaxis(values.reshape(-1, *part.shape[:-1]), 0, -1))
        return np.concatenate(parts, axis=-1)

    def place(self, part: Array) -> tuple[int, int]:
        """Give where a part starts in the whole array, and the length of that."""
        lengths = self.joined(np.array([part.shape[-1]]))
        return int(lengths[: self.rank].sum()), int(lengths.sum())

    def strided(self, part: Array, step: int) -> Array:
        """Give every rank ``whole[..., ::step]``."""
        start, _ = self.place(part)
        return self.joined(part[..., -start % step :: step])

    def take(self, part: Array, places: Array) -> Array:
        """Give every rank ``whole[places]``, of an array of floats with one axis."""
        if not self._ranks:
            return np.asarray(part[places])
        places = places - self.place(part)[0]
        held = (places >= 0) & (places < len(part))
        taken = np.zeros(places.shape)
        taken[held] = part[places[held]]
        return self.sum(taken).astype(part.dtype)

    def exchanged(self, rows: Array, going: Array, coming: Array) -> Array:
        """Send each rank in turn so many `rows` as are `going` to it, and give those that are `coming`."""
        assert self._ranks
        width = math.prod(rows.shape[1:])
        sent = np.ascontiguousarray(rows)
        received = np.empty((coming.sum(), *rows.shape[1:]), rows.dtype)
        with self._exchange():
            self._ranks.Alltoallv((sent, going * width), (received, coming * width))
        return received

    @contextlib.contextmanager
    def _exchange(self) -> Iterator[None]:
        """Wait until all ranks have come. From then on the others count on this one to finish."""
        with indivisible(Disbanded):
            self._meet()
            yield

    def _meet(self) -> None:
        """Wait for the other ranks, and end the job if one of them is leaving."""
        if self._count_leaving(False):
            time.sleep(GRACE_SECONDS)  # for that rank to say why, and end the job itself
            end_job()

    @contextlib.contextmanager
    def teams(self, leaders: int) -> "Iterator[Team | None]":
        """Deal the other ranks out to the first `leaders`. Yield this rank's team, or None if it has none."""
        if not self._ranks or not 0 < leaders < self.size:
            yield None
            return
        with self._exchange():
            team = Team(cast("MPI.Intracomm", self._ranks.Split(self.rank % leaders)))
        before = _team.set(team if team.size > 1 else None)
        try:
            with indivisible(Exception):
                yield _team.get()
        finally:
            _team.reset(before)
            team.disband()

    def leave(self, error: str = "", remarks: Sequence[str] = (), *, exiting: bool = False) -> bool:
        """Wait for the other ranks to end too, and end the job if they still count on this one.

        Each of the `remarks`, and the `error`, goes to standard error once, however many ranks have it.
        Rank 0 is taken to have written its own remarks as they came. Tells whether any rank had an error.
        """
        votes = 2 if exiting else 1  # a rank that has only ended a command will count on the others again
        patience = GRACE_SECONDS if error else math.inf
        if self._ranks and self._count_leaving(votes, patience) < votes * self.size:
            end_job(
                error or f"skyscat: error: rank {self.rank} ended while others needed it; {ALL_MUST_CALL}"
            )
        gathered = self.gather(json.dumps([*remarks, error]).encode())
        earlier = {line for lines in gathered[: self.rank] for line in json.loads(lines)}
        for line in (*(remarks if self.rank else ()), error):
            if line and line not in earlier:
                sys.stderr.write(f"{line}\n")
        sys.stderr.flush()
        return self.any(error)  # also since a launcher may end all ranks as soon as one has exited

    def _count_leaving(self, leaving: int, patience: float = math.inf) -> int:
        """Count the ranks that are `leaving`. Gives 0 if some have not come after `patience` seconds.

        Every exchange starts with this one, so that a rank which exits meets the others in it.
        """
        assert self._ranks
        mine, count = np.array([float(leaving)]), np.zeros(1)
        start = time.monotonic()
        with indivisible():
            request = self._ranks.Iallreduce(mine, count)
            while not request.Test():  # Python would handle no signal inside a blocking call
                waited = time.monotonic() - start
                if waited > patience:
                    return 0
                if waited > _NAP_SECONDS:
                    time.sleep(min(waited / 100, _NAP_SECONDS))
        return int(count[0])

    def gather(self, data: bytes, *, everywhere: bool = True) -> list[bytes]:
        """Give the `data` of each rank, of any length, to all or to rank 0 alone."""
        if not self._ranks:
            return [data]
        sizes = self.sum(np.where(np.arange(self.size) == self.rank, len(data), 0)).astype(int)
        receives = everywhere or self.rank == 0
        step = max(MESSAGE_BYTES // self.size, 1)
        parts = [io.BytesIO() for _ in range(self.size)]
        for start in range(0, sizes.max(), step):
            counts = (sizes - start).clip(0, step)
            mine = np.frombuffer(data, np.uint8)[start : start + step]
            joined = np.empty(counts.sum() if receives else 0, np.uint8)
            with self._exchange():
                if everywhere:
                    self._ranks.Allgatherv(mine, (joined, counts))
                else:
                    self._ranks.Gatherv(mine, (joined, counts) if receives else None)
            for part, piece in zip(parts, np.split(joined, counts.cumsum()[:-1]), strict=True):
                part.write(piece.data)
        return [part.getvalue() for part in parts] if receives else []

    def share(self, count: int) -> Iterator[int]:
        """Yield this rank's share of ``range(count)``, until a rank fails inside `together`."""
        for index in range(self.rank, count, self.size):
            # A first probe may only make the library look for new messages.
            if self._ranks and (self._ranks.Iprobe() or self._ranks.Iprobe()):
                return
            yield index

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Raise on every rank if any raises inside. No collective call may come inside."""
        if not self._ranks:
            yield
            return
        failure, alarms, nothing = None, [], np.empty(0)
        with self._exchange():  # so no rank starts on hours of work when another has gone
            try:
                yield
            except Exception as error:  # noqa: BLE001
                failure = error
                alarms = [self._ranks.Isend(nothing, rank) for rank in range(self.size)]
        note = "" if failure is None else f"{int(isinstance(failure, InputError))}{failure}"
        notes = {rank: data for rank, data in enumerate(self.gather(note.encode(errors="replace"))) if data}
        for rank in notes:
            self._ranks.Recv(nothing, rank)
        for alarm in alarms:
            alarm.Wait()
        if failure is not None:
            raise failure
        for rank, data in notes.items():
            text = data[1:].decode()
            raise InputError(text) if data[:1] == b"1" else RuntimeError(f"rank {rank} failed: {text}")

    def agree(self, digest: str, what: str) -> None:
        """Refuse to go on if the ranks were given different work."""
        if len(set(self.gather(digest.encode()))) > 1:
            advice = f"give all the same, or {WORK_ALONE} (in Python, mpi=False)"
            raise InputError(f"the ranks were given different {what}; {advice}")


ALONE = World()


class Disbanded(BaseException):
    """A rank has left its team. Like a cancellation, this passes every handler of errors."""


class Team(World):
    """Ranks that have one task, that of their rank 0. Once any has left, every exchange raises `Disbanded`.

    The others wait until the task meets a large map and calls `team_for`. Then they run it too.
    """

    _called = False
    _disbanded = False

    def _meet(self) -> None:
        self._disbanded = self._disbanded or self._count_leaving(False) > 0
        if self._disbanded:
            raise Disbanded

    def call(self) -> None:
        """On rank 0, call the others to the task. On those, wait to be called."""
        if not self._called:
            self._called = True
            self._meet()

    def assist(self, task: Callable[[], object]) -> None:
        """Take part in the task of rank 0, if it calls. Its result and its remarks are that rank's."""
        with (
            contextlib.suppress(Disbanded, InputError, MemoryError),
            warnings.catch_warnings(action="ignore", category=Remark),
        ):
            self.call()
            task()

    def disband(self) -> None:
        """Leave the team."""
        assert self._ranks
        if not self._disbanded:
            self._count_leaving(True)
        self._ranks.Free()


_team: ContextVar[Team | None] = ContextVar("team", default=None)


def team_for(pixels: int) -> World:
    """Give the ranks that share the work on a map of so many pixels. All of them must ask alike."""
    team = _team.get()
    if team is None or pixels < LEAST_PIXELS:
        return ALONE
    team.call()
    return team


def is_assisting() -> bool:
    """Tell whether this rank is running the task of another."""
    return (_team.get() or ALONE).rank > 0


def led(task: Callable[[], _T]) -> _T:
    """Do a task, with the ranks that `assist` this one. If one of them fails, do it again alone."""
    with contextlib.suppress(Disbanded):
        return task()
    _team.set(None)
    return task()
