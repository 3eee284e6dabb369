"""Telling the libraries, before they load, what they would get wrong about a container or a shared node.

With a home folder and all the cores that it sees, a process is left as it is.
"""

import contextlib
import os
import stat
import tempfile
from pathlib import Path

from threadpoolctl import ThreadpoolController

from skyscat.work import launcher

# Torch follows MKL's. OMP_NUM_THREADS is left to the user: it would also bind the jobs that this one starts.
_POOL_SIZES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "DUCC0_NUM_THREADS")


def provide_cache() -> None:
    """Give an account that cannot write in its home a private cache among the temporary files."""
    if not os.path.isabs(os.path.expanduser("~")):  # astropy would fail, and Numba make a folder named ~
        os.environ["HOME"] = os.sep
    if os.access(Path.home(), os.W_OK) or os.access(Path.home() / ".cache", os.W_OK):
        return
    with contextlib.suppress(OSError):  # then nothing is kept
        cache = Path(tempfile.gettempdir(), f"skyscat-{os.getuid()}")
        cache.mkdir(stat.S_IRWXU, exist_ok=True)
        status = cache.lstat()
        if status.st_uid == os.getuid() and not status.st_mode & 0o077:  # or others could plant compiled code
            os.environ.setdefault("XDG_CACHE_HOME", str(cache))
            os.environ.setdefault("MPLCONFIGDIR", str(cache / "matplotlib"))


def bound_pools() -> None:
    """Keep the libraries' threads to this rank's share: they would start one for each core in sight."""
    threads = launcher.number("NUMBA_NUM_THREADS") or launcher.core_share(launcher.launch().local_size or 1)
    if threads < len(launcher.own_cores()) and "OMP_NUM_THREADS" not in os.environ:
        for name in _POOL_SIZES:
            os.environ.setdefault(name, str(threads))
        for loaded in ThreadpoolController().lib_controllers:
            loaded.set_num_threads(min(loaded.num_threads, threads))
