"""How kernels are compiled and run on threads.

Kernels release the GIL and run on a pool of sleeping Python threads. Unlike Numba's own
threading layers, that pool survives a fork, may be entered from several threads, and never
spins against torch's or the BLAS's. Each thread starts on its own run of numbered jobs, so that
it meets the same rows, still in its cache, in one kernel after another; then it helps the others.
Each job writes its own output, so results do not depend on the number of threads.
"""

import atexit
import contextlib
import functools
import hashlib
import logging
import multiprocessing
import os
import subprocess
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core.base import BaseContext
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys
from numba.core.typing import Signature
from numba.extending import intrinsic

from skyscat import __version__
from skyscat.arrays import Array
from skyscat.scattering.kernels.compiler import Pipeline
from skyscat.scattering.kernels.lanes import Typed, Values
from skyscat.work import launcher
from skyscat.work.mpi import launched_rank, launched_size
from skyscat.work.threads import on_threads, thread_count

# Waking a thread takes about as long as this many vector operations.
_WORK_PER_THREAD = 200_000
_CHECKSUM_BYTES = hashlib.sha256().digest_size

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


class _CheckedFiles(IndexDataCacheFile):
    """Numba's cache files, named by what they hold and closed by a checksum.

    Numba numbers its files through an index, so two processes that compile at once can each take
    the other's code. Here a file that is damaged, stale or unwritable only costs a compilation.
    """

    def _name(self, key: object) -> str:
        variant = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        return f"{self._index_name.removesuffix('.nbi')}.{variant}.nbc"

    def _checksum(self, content: bytes) -> bytes:
        origin = repr((self._source_stamp, self._version, __version__))
        return hashlib.sha256(content + origin.encode()).digest()

    def _dump(self, data: object) -> bytes:
        content = super()._dump(data)
        return content + self._checksum(content)

    def save(self, key: object, data: object) -> None:
        self._save_data(self._name(key), data)

    def load(self, key: object) -> object:
        with contextlib.suppress(OSError):
            stored = Path(self._data_path(self._name(key))).read_bytes()
            if stored[-_CHECKSUM_BYTES:] == self._checksum(stored[:-_CHECKSUM_BYTES]):
                return self._load_data(self._name(key))
        return None


@functools.cache
def _stamp(folder: Path) -> list[int]:
    """Give a checksum of each module of a folder: a kernel holds the code of helpers from several."""
    return [zlib.crc32(path.read_bytes()) for path in sorted(folder.glob("*.py"))]


@functools.cache
def _announce() -> None:
    if launched_rank() == 0:
        logging.getLogger("skyscat").warning(
            "skyscat: compiling the kernels for this job; they are kept for later runs"
        )


@functools.cache
def _compile_ahead() -> None:
    """Run the program `ahead` on a spare core, until this process ends. Numba compiles on one thread only."""
    in_mpi_job = launcher.launch().mpi or launched_size() > 1  # some networks forbid a rank to fork
    is_embedded = not Path(sys.executable or "").name.lower().startswith("python")
    is_worker = multiprocessing.parent_process()  # its fellows have the other cores, and it skips `atexit`
    if in_mpi_job or is_embedded or is_worker or thread_count() < 2:
        return
    variables = {
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        "NUMBA_CACHE_DIR": str(numba.config.CACHE_DIR),
        "NUMBA_NUM_THREADS": "1",  # so that it starts no other
    }
    line, null = [sys.executable, "-P", "-m", f"{__package__}.ahead"], subprocess.DEVNULL
    with contextlib.suppress(OSError):
        process = subprocess.Popen(line, env=os.environ | variables, stdin=null, stdout=null, stderr=null)
        atexit.register(process.wait)
        atexit.register(process.kill)  # the last to be registered runs first


class _SharedCache(FunctionCache):
    """A disk cache that any number of processes may fill at once."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = _stamp(Path(__file__).parent), _stamp(Path(function.__code__.co_filename).parent)
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, stamp)

    def load_overload(self, sig: Signature, target_context: BaseContext) -> object:
        # Numba's own method first imports all that its compiler knows, which takes longer than a
        # small transform. Compiled code needs only the allocator.
        rtsys.initialize(target_context)
        found = self._load_overload(sig, target_context)
        if found is None:
            _announce()
            _compile_ahead()
        return found

    def save_overload(self, sig: Signature, data: object) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(sig, data)


_compile = functools.partial(numba.njit, error_model="numpy", no_cfunc_wrapper=True)


def kernel(function: Callable[..., Any], **options: object) -> Callable[..., Any]:
    """Compile a function that Python calls, and keep it on disk if any folder is writable."""
    compiled = _compile(function, nogil=True, pipeline_class=Pipeline, **options)
    with contextlib.suppress(RuntimeError):
        compiled._cache = _SharedCache(function)
    return compiled


summing_kernel: Compiler = functools.partial(kernel, fastmath={"reassoc", "nsz", "contract"})
allocating_helper: Compiler = functools.partial(_compile, no_cpython_wrapper=True)
# Counting references to a helper's arrays can take longer than its work.
helper: Compiler = functools.partial(_compile, no_cpython_wrapper=True, _nrt=False)
inlined: Compiler = functools.partial(_compile, no_cpython_wrapper=True, _nrt=False, forceinline=True)


def _claim(_: object, counter: numba.types.Array, index: numba.types.Integer) -> Typed:
    """Read ``counter.flat[index]`` and add one to it, atomically."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        address = builder.gep(context.make_array(counter)(context, builder, args[0]).data, [args[1]])
        return builder.atomic_rmw("add", address, address.type.pointee(1), "monotonic")

    return counter.dtype(counter, numba.intp), emit


_next_job: Callable[[Array, int], int] = intrinsic(_claim)


@helper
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


def run(function: Callable[..., None], *args: object, work: int) -> None:
    """Call ``function(counter, *args)`` on as many threads as `work` vector operations repay."""
    limit = thread_count() if work >= 2 * _WORK_PER_THREAD else 1
    counter = np.zeros((min(limit, work // _WORK_PER_THREAD) or 1, 16), np.int64)  # a cache line each
    on_threads(functools.partial(function, counter, *args), len(counter))


def frozen(array: Array) -> Array:
    """View as read-only, so that one compilation serves writable and read-only arrays."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view
