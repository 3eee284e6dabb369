"""Sharing many small tasks among forked processes.

Reading a small map and the Python between its kernels hold the interpreter's lock, so threads
cannot share them out. A forked worker inherits the kernels and tables, and starts at once.
On two cores, ``skyscat train`` on 1,000 files of nside 64 takes 9.8 s with workers and 13.3 s without.
"""

import collections
import itertools
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, TypeVar

from threadpoolctl import threadpool_limits

from skyscat.work import memory
from skyscat.work.threads import become_worker, thread_count, use_own_cores

LEAST_SECONDS = 0.5  # of work left, that repay starting the workers
_CHUNK_SECONDS = 0.05  # of work handed over at once: long beside the hand-over, short beside the job
_LEAST_TURNS = 4  # chunks for each worker, so that they end at about the same time
_UNFIT_TO_FORK = ("mpi4py.MPI", "torch")  # their threads, sockets and devices do not survive it

_T = TypeVar("_T")
_Remark = tuple[str, type[Warning], str, int]  # a warning's text, kind, file and line
_inherited: dict[str, Callable[[int], object]] = {}


def in_workers(function: Callable[[int], _T], positions: range) -> Generator[_T, None, None]:
    """Yield ``function(position)`` for each position, in order.

    The first calls are made here, and show whether workers are worth starting. If a worker fails
    in any way, this process does the rest itself, and so raises what it would have raised alone.
    """
    done = 0
    for position in positions:
        start = time.perf_counter()
        value = function(position)
        seconds = time.perf_counter() - start
        yield value
        done += 1
        left = positions[done:]
        # The first call loads the kernels, so its time says nothing of the others'.
        if done > 1 and seconds * len(left) > LEAST_SECONDS and (workers := _worker_count(len(left))) > 1:
            chunk = min(math.ceil(_CHUNK_SECONDS / seconds), len(left) // (_LEAST_TURNS * workers))
            for value in _forked(function, left, workers, chunk):
                yield value
                done += 1
            break
    yield from map(function, positions[done:])


def _worker_count(tasks: int) -> int:
    """Choose as many workers as the threads, the memory and the tasks allow."""
    if sys.platform != "linux" or multiprocessing.parent_process() or sys.modules.keys() & _UNFIT_TO_FORK:
        return 1
    import resource

    threads = thread_count()
    most = min(threads, tasks // _LEAST_TURNS)
    if most > 1:
        peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        most = min(most, memory.available() // peak_bytes)
    threads_each = math.ceil(threads / max(most, 1))
    return threads // threads_each


def _forked(function: Callable[[int], _T], positions: range, workers: int, chunk: int) -> Iterator[_T]:
    """Yield the workers' values in order, and stop at the first chunk that fails."""
    chunks = (positions[start : start + chunk] for start in range(0, len(positions), chunk))
    pool = ProcessPoolExecutor(
        workers, multiprocessing.get_context("fork"), _start_worker, (function, workers)
    )
    waiting = collections.deque[Future[tuple[list[Any], list[_Remark]]]]()
    warned: dict[str | tuple[str, type[Warning], int], int] = {}
    try:
        while True:
            try:
                # A short queue bounds the memory of results that wait for their turn.
                for part in itertools.islice(chunks, _LEAST_TURNS * workers - len(waiting)):
                    waiting.append(pool.submit(_work, part))
                if not waiting:
                    return
                values, remarks = waiting.popleft().result()
            except Exception:  # noqa: BLE001
                return
            for remark in remarks:
                warnings.warn_explicit(*remark, registry=warned)
            yield from values
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(function: Callable[[int], object], workers: int) -> None:
    """Set up a worker. A fork passes `function` on as it is, with all that it refers to."""
    _inherited["function"] = function
    become_worker(workers)
    use_own_cores()
    threadpool_limits(thread_count())
    sys.stderr = sys.__stderr__  # a progress bar's thread may have held the other's lock
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the job
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """Leave no worker behind if the parent is killed."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _work(positions: range) -> tuple[list[object], list[_Remark]]:
    """Give a chunk's values, and its warnings for the parent to repeat."""
    with warnings.catch_warnings(record=True) as caught:
        values = list(map(_inherited["function"], positions))
    return values, [(str(w.message), w.category, w.filename, w.lineno) for w in caught]
