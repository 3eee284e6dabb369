"""Ending a job from any one of its ranks.

Ranks that stop at different moments cannot agree on how to stop: an exchange that one starts on its way out
may meet another exchange, or none. So a rank never winds a job down. It has the launcher kill all ranks, and
what must outlast that is on disk already: see `Runner` for finished maps, and `io.drafts` for outputs.
"""

import contextlib
import math
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import ModuleType
from typing import NoReturn

from skyscat.work import launcher

ALL_MUST_CALL = "every rank must call fit and classify, unless mpi=False"
WATCH_SECONDS = 2  # between looks at the node's other ranks: a launcher starts them all within that
JOIN_SECONDS = 600  # for all ranks to reach their first exchange: imports from a crowded disk take minutes

_FORWARDING_SECONDS = 0.3  # for a launcher on a busy node to pass on a last message


def running_mpi() -> ModuleType | None:
    """Give mpi4py's module, if MPI has been started and not yet ended."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else None


def end_job(message: str = "") -> NoReturn:
    """Write a last message, and end every rank."""
    with contextlib.suppress(OSError, ValueError):  # a stream may be closed
        sys.stderr.write(message and message + "\n")
        sys.stderr.flush()
        sys.stdout.flush()
    time.sleep(_FORWARDING_SECONDS)
    if mpi := running_mpi():
        mpi.COMM_WORLD.Abort(1)
    while True:  # of a rank that has not started MPI, Hydra heeds a signal but no exit status
        signal.raise_signal(signal.SIGKILL)


@contextlib.contextmanager
def indivisible(*passing: type[BaseException]) -> Iterator[None]:
    """End the job if this rank breaks off what is inside, other than by the exceptions `passing`."""
    try:
        yield
    except passing:
        raise
    except BaseException as error:  # noqa: BLE001
        if isinstance(error, Exception):
            traceback.print_exc()
        end_job(f"skyscat: error: a rank was stopped by {error!r} while others needed it")


@contextlib.contextmanager
def joining() -> Iterator[None]:
    """End the job if a rank does not come to the exchanges inside, which are the first.

    No launcher minds a rank that exits before it has started MPI.
    """
    joined = threading.Event()
    threading.Thread(target=_watch_until, args=(joined,), daemon=True).start()
    try:
        yield
    finally:
        joined.set()


def _watch_until(joined: threading.Event) -> None:
    stated = launcher.number("SKYSCAT_JOIN_SECONDS")
    patience = JOIN_SECONDS if stated is None else stated or math.inf
    deadline = time.monotonic() + patience
    absent_before = 0
    while not joined.wait(WATCH_SECONDS):
        absent = launcher.absent_ranks()
        if absent and absent == absent_before:
            end_job(f"skyscat: error: a rank ended before it joined the others; {ALL_MUST_CALL}")
        if time.monotonic() > deadline:
            advice = f"{ALL_MUST_CALL}; set SKYSCAT_JOIN_SECONDS to wait longer"
            end_job(f"skyscat: error: some ranks have not joined the others in {patience} s; {advice}")
        absent_before = absent
