"""How kernels are compiled and run on threads.

Kernels release the GIL and run on a pool of sleeping Python threads. Unlike Numba's own
threading layers, that pool survives a fork, may be entered from several threads, and never
spins against torch's or the BLAS's. Each thread starts on its own run of numbered jobs, so that
it meets the same rows, still in its cache, in one kernel after another; then it helps the others.
Each job writes its own output, so results do not depend on the number of threads.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.extending import intrinsic

from skyscat._typing import Array
from skyscat.parallel import launched_rank, thread_count

# Waking a thread takes about as long as this many vector operations.
_WORK_PER_THREAD = 200_000

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


class _SharedCache(FunctionCache):
    """Numba's disk cache, written by rank 0 alone: its index is not safe from a race."""

    def save_overload(self, sig: Any, data: Any) -> None:
        if launched_rank() == 0:
            super().save_overload(sig, data)


def kernel(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compile a function that Python calls, and keep it on disk if any folder is writable."""
    compiled: Any = numba.njit(nogil=True, error_model="numpy", **options)(function)
    with contextlib.suppress(RuntimeError):
        compiled._cache = _SharedCache(function)
    return compiled


summing_kernel: Compiler = functools.partial(kernel, fastmath={"reassoc", "nsz", "contract"})
_INTERNAL: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
allocating_helper: Compiler = numba.njit(**_INTERNAL)
# Counting references to a helper's arrays can take longer than its work.
helper: Compiler = numba.njit(**_INTERNAL, _nrt=False)


def _claim(_: Any, counter: Any, index: Any) -> Any:
    """Read ``counter.flat[index]`` and add one to it, atomically."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.gep(context.make_array(counter)(context, builder, args[0]).data, [args[1]])
        return builder.atomic_rmw("add", address, address.type.pointee(1), "monotonic")

    return counter.dtype(counter, numba.intp), emit


_next_job: Any = intrinsic(_claim)


@allocating_helper
def jobs(counter: Array, count: int) -> Iterator[int]:
    """Yield this thread's share of ``range(count)``."""
    threads, stride = counter.shape
    own = _next_job(counter, 1)
    for turn in range(threads):
        share = (own + turn) % threads
        start, stop = share * count // threads, (share + 1) * count // threads
        job = start + _next_job(counter, share * stride)
        while job < stop:
            yield job
            job = start + _next_job(counter, share * stride)


@functools.cache
def _pool(process: int, size: int) -> ThreadPoolExecutor:
    """Keep a pool for each process: a forked child inherits no threads."""
    return ThreadPoolExecutor(size, thread_name_prefix="skyscat")


def run(function: Callable[..., None], *args: Any, work: int) -> None:
    """Call ``function(counter, *args)`` on as many threads as `work` vector operations repay."""
    limit = thread_count() if work >= 2 * _WORK_PER_THREAD else 1
    counter = np.zeros((min(limit, work // _WORK_PER_THREAD) or 1, 16), np.int64)  # a cache line each
    others = [_pool(os.getpid(), limit - 1).submit(function, counter, *args) for _ in range(len(counter) - 1)]
    function(counter, *args)
    for future in others:
        if not future.cancel():
            future.result()


def frozen(array: Array) -> Array:
    """View as read-only, so that one compilation serves writable and read-only arrays."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view
