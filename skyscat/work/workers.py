"""Sharing many small tasks among forked processes.

Reading a small map and the Python between its kernels hold the interpreter's lock, so threads
cannot share them out. A forked worker inherits the kernels and tables, and starts at once.

A fork copies locks but not the threads that hold them, so a process forks only while it runs no other Python
thread. OpenBLAS and ducc0 end their own threads before a fork. Those of OpenMP are idle, and a worker never
calls on them. Each worker has a pipe of its own, so none can die holding a lock that the others need.
"""

import collections
import contextlib
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from multiprocessing.connection import Connection, wait
from typing import TypeVar, cast

from threadpoolctl import threadpool_limits

from skyscat.work import memory
from skyscat.work.progress import drawing_threads, pause_bars
from skyscat.work.threads import become_worker, end_threads, thread_count, use_own_cores

LEAST_SECONDS = 0.5  # of work left, that repay starting the workers
_CHUNK_SECONDS = 0.05  # of work handed over at once: long beside the hand-over, short beside the job
_LEAST_TURNS = 4  # chunks for each worker, so that they end at about the same time
_UNFIT_TO_FORK = ("mpi4py.MPI", "torch")  # their threads, sockets and devices do not survive it

_T = TypeVar("_T")
_Remark = tuple[str, type[Warning], str, int]  # a warning's text, kind, file and line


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
            chunks = [left[start : start + chunk] for start in range(0, len(left), chunk)]
            with contextlib.closing(_forked(function, chunks, workers)) as values:
                for value in values:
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
    if (workers := threads // threads_each) < 2:
        return 1
    end_threads()
    if threading.active_count() > 1 + len(drawing_threads()):
        return 1
    pause_bars()  # only now: this is asked after each task, and a bar that is paused so often is never drawn
    return workers


def _forked(function: Callable[[int], _T], chunks: list[range], workers: int) -> Generator[_T, None, None]:
    """Yield the workers' values in order, and stop as soon as a worker fails."""
    unsent = collections.deque(chunks)
    arrived: dict[range, tuple[list[_T], list[_Remark]]] = {}
    warned: dict[str | tuple[str, type[Warning], int], int] = {}
    with contextlib.ExitStack() as stack, contextlib.suppress(EOFError, OSError):
        pipes = [stack.enter_context(_worker(function, workers)) for _ in range(workers)]
        free = collections.deque(2 * pipes)  # each has a chunk in hand, and the next one waiting
        for chunk in chunks:
            while chunk not in arrived:
                # Bound the memory of results that wait for their turn.
                while free and unsent and len(arrived) < _LEAST_TURNS * workers:
                    free.popleft().send(unsent.popleft())
                for pipe in cast(list[Connection], wait(pipes)):
                    arrived.update(pipe.recv())
                    free.append(pipe)
            values, remarks = arrived.pop(chunk)
            for remark in remarks:
                warnings.warn_explicit(*remark, registry=warned)
            yield from values


@contextlib.contextmanager
def _worker(function: Callable[[int], object], workers: int) -> Iterator[Connection]:
    """Fork one of `workers`, and yield the pipe to it. It inherits `function` as it is."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=_serve, args=(function, workers, theirs), daemon=True
    )
    with ours:
        with theirs:
            process.start()
        try:
            yield ours
        finally:
            process.kill()
            process.join()


def _serve(function: Callable[[int], object], workers: int, pipe: Connection) -> None:
    """Answer each chunk with its values, and with its warnings for the parent to repeat."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the job
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    become_worker(workers)
    use_own_cores()
    threadpool_limits({"blas": thread_count(), "openmp": 1})
    with contextlib.suppress(Exception):  # the parent meets it again
        while chunk := pipe.recv():
            with warnings.catch_warnings(record=True) as caught:
                values = list(map(function, chunk))
            pipe.send({chunk: (values, [(str(w.message), w.category, w.filename, w.lineno) for w in caught])})


def _end_with_parent() -> None:
    """Leave no worker behind if the parent is killed."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
