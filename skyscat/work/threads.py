"""A process's threads, and work on large arrays that is shared among them."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from threadpoolctl import LibController, ThreadpoolController

from skyscat.arrays import Array
from skyscat.work import launcher, mpi

_BLOCK = 2**18  # values: they stay in the processor's cache from one pass to the next

_T = TypeVar("_T")

_workers = 1  # the forked processes, this one among them, that share their parent's cores


def neighbours() -> int:
    """Count the processes that share this node's memory in this job, this one included."""
    return mpi.local_size() * _workers


def become_worker(workers: int) -> None:
    """Keep to an equal share of the threads and memory of the process that forked `workers` like this."""
    global _workers
    _workers = workers


def thread_count() -> int:
    """Count the threads to use: as the environment says, or this rank's share of the cores."""
    threads = launcher.number("NUMBA_NUM_THREADS", "OMP_NUM_THREADS") or _core_share(mpi.joined_local_size())
    return max(threads // _workers, 1)


@functools.cache  # every kernel asks, and reading the launcher's variables takes as long as a small one runs
def _core_share(local_size: int | None) -> int:
    return launcher.core_share(local_size or mpi.local_size())


@functools.cache
def _pool(process: int, size: int) -> ThreadPoolExecutor:
    """Keep a pool for each process: a forked child inherits no threads."""
    return ThreadPoolExecutor(size, thread_name_prefix="skyscat", initializer=use_own_cores)


def _own_pool() -> ThreadPoolExecutor:
    return _pool(os.getpid(), max(thread_count() - 1, 1))


def end_threads() -> None:
    """End the threads that share work. They start again when they are needed."""
    _own_pool().shutdown()
    _pool.cache_clear()


def use_own_cores() -> None:
    """Free the calling thread from the one core to which OpenMP may have pinned its parent."""
    if hasattr(os, "sched_setaffinity"):
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, launcher.own_cores())


@functools.cache
def _blas_libraries(has_scipy: bool) -> list[LibController]:
    """Find the libraries again once SciPy has brought its own BLAS: a controller sees only those loaded."""
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keep the BLAS to one thread. Small matrices gain nothing from more, which spin on others' cores."""
    with contextlib.ExitStack() as stack:
        for blas in _blas_libraries("scipy.linalg" in sys.modules):
            # A count of one may be another thread's passing limit, which restoring would make last.
            if (threads := blas.num_threads) != 1:
                stack.callback(blas.set_num_threads, threads)
                blas.set_num_threads(1)
        yield


def on_threads(work: Callable[[], object], count: int) -> None:
    """Call `work` on this thread, and on up to ``count - 1`` others that are free before it returns.

    So `work` must take its jobs from a common stock, until none is left.
    """
    if count < 2:
        work()
        return
    helpers: list[Future[object]] = []
    with contextlib.suppress(RuntimeError):  # the pool closes when the main thread ends
        pool = _own_pool()
        helpers.extend(pool.submit(work) for _ in range(count - 1))
    try:
        work()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()


def for_each(work: Callable[[_T], object], items: Sequence[_T]) -> None:
    """Call `work` with each item, on all threads. It gains if `work` is a few long calls to NumPy."""
    stock = iter(items)  # a sequence's iterator hands out each item once, to whichever thread asks

    def work_through() -> None:
        for item in stock:
            work(item)

    on_threads(work_through, min(thread_count(), len(items)))


def by_blocks(work: Callable[..., _T], *arrays: Array) -> list[_T]:
    """Give what `work` makes of each block of the last axis of some arrays, on all threads."""
    starts = range(0, arrays[0].shape[-1], _BLOCK)
    if len(starts) < 2:
        return [work(*arrays)]
    found: dict[int, _T] = {}

    def work_on(start: int) -> None:
        found[start] = work(*(array[..., start : start + _BLOCK] for array in arrays))

    for_each(work_on, starts)
    return [found[start] for start in starts]


def blockwise(function: Callable[..., Array], *arrays: Array) -> Array:
    """Give ``function(*arrays)``, which works value by value: on all threads, with no large temporary."""
    length = arrays[0].shape[-1]
    if length <= _BLOCK:
        return function(*arrays)
    first = function(*(array[..., :1] for array in arrays))
    result = np.empty((*first.shape[:-1], length), first.dtype)
    by_blocks(lambda target, *blocks: np.copyto(target, function(*blocks)), result, *arrays)
    return result
