"""How kernels are compiled and run on threads.

Kernels release the GIL and run on a pool of sleeping Python threads. Unlike Numba's own
threading layers, that pool survives a fork, may be entered from several threads, and never
spins against torch's or the BLAS's. Threads claim numbered jobs from a counter; each job writes
its own output, so results do not depend on the number of threads.
"""

import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from skyscat._typing import Array
from skyscat.parallel import thread_count

# Waking a thread takes about as long as this many vector operations.
_WORK_PER_THREAD = 200_000

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]

kernel: Compiler = numba.njit(cache=True, nogil=True, error_model="numpy")
summing_kernel: Compiler = numba.njit(
    cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "nsz", "contract"}
)
helper: Compiler = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


def _claim(_: Any, counter: Any) -> Any:
    """Take the next job number, atomically."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = context.make_array(counter)(context, builder, args[0]).data
        return builder.atomic_rmw("add", address, address.type.pointee(1), "monotonic")

    return counter.dtype(counter), emit


_next_job: Any = intrinsic(_claim)


@helper
def jobs(counter: Array, count: int) -> Iterator[int]:
    """Yield this thread's share of ``range(count)``."""
    job = _next_job(counter)
    while job < count:
        yield job
        job = _next_job(counter)


@functools.cache
def _pool(process: int, size: int) -> ThreadPoolExecutor:
    """Keep a pool for each process: a forked child inherits no threads."""
    return ThreadPoolExecutor(size, thread_name_prefix="skyscat")


def run(function: Callable[..., None], *args: Any, work: int) -> None:
    """Call ``function(counter, *args)`` on as many threads as `work` vector operations repay."""
    counter = np.zeros(1, np.int64)
    others = []
    if work >= 2 * _WORK_PER_THREAD:
        limit = thread_count()
        others = [
            _pool(os.getpid(), limit - 1).submit(function, counter, *args)
            for _ in range(min(limit, work // _WORK_PER_THREAD) - 1)
        ]
    function(counter, *args)
    for future in others:
        if not future.cancel():
            future.result()
