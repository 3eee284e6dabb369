"""Tables kept on disk between runs.

A file is a bundle of the tables' arrays, with a note of how they are nested. Its name is
a digest of the source that made them, so no version reads another's tables. Whatever goes wrong with the
folder or a file costs only the time to build them again. A file is never replaced, nor removed while it is
in use: on NFS, that would kill the processes of other nodes that have it mapped.

A program that measures one map of nside 1024 takes 2.5 s of one core with these files, 3.0 s with NumPy's
.npz, which cannot be mapped and so is not shared among ranks, and 5.5 s with none.
"""

import contextlib
import dataclasses
import os
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import platformdirs

from skyscat.arrays import Array, Arrays
from skyscat.errors import InputError
from skyscat.work import bundles
from skyscat.work.digests import digest, file_digest

GIGABYTES = 4  # unless SKYSCAT_CACHE_GB says otherwise: the tables of nside 4096 take about half
LEASE_SECONDS = 3600  # for which tables are kept in memory; then their file is opened, and so marked, again
_IN_USE_SECONDS = 24 * LEASE_SECONDS  # since that mark: far longer than a lease and a transform together
_MAPPED_BYTES = 2**23  # smaller files are read, since each mapping holds a file descriptor
_PATTERNS = ("geometry/*.py", "kernels/*.py", "../sphere/healpix.py")  # of the code that makes tables
_CODE = sorted(path for pattern in _PATTERNS for path in Path(__file__).parents[1].glob(pattern))
# Taken on import, since the files may be upgraded under a running program.
_SOURCE = digest(np.__version__, sys.byteorder, *map(file_digest, _CODE))


def path_for(function: Callable[..., object], arguments: tuple[object, ...]) -> Path | None:
    """Name the file for a call's tables, unless its arguments cannot be told apart by their text."""
    if not (_limit() and _is_plain(arguments)):
        return None
    name = digest(_SOURCE, function.__module__, function.__qualname__, arguments)
    return platformdirs.user_cache_path("skyscat") / "tables" / f"{name}.tables"


def _limit() -> float:
    try:
        return 1e9 * float(os.environ.get("SKYSCAT_CACHE_GB") or GIGABYTES)
    except ValueError as error:
        raise InputError("SKYSCAT_CACHE_GB must be a number of gigabytes, such as 0.5") from error


def _is_plain(value: object) -> bool:
    if dataclasses.is_dataclass(value):
        return all(
            field.repr and _is_plain(getattr(value, field.name)) for field in dataclasses.fields(value)
        )
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str | range | np.number)


def read(path: Path) -> object:
    """Give the tables of a file, or None if it is absent or damaged: kernels check no index."""
    with contextlib.suppress(OSError):
        os.utime(path)  # files are removed in the order of their last use
    try:
        with path.open("rb") as file:
            header = file.readline()
            if os.fstat(file.fileno()).st_size < _MAPPED_BYTES:
                body = np.fromfile(file, np.uint8)
            else:  # the ranks of a node then share one copy
                body = np.memmap(file, np.uint8, "c", len(header)).view(np.ndarray)
        arrays, tree = bundles.unpacked(header, body)
    except OSError:
        return None
    except ValueError:  # others may still be checking it, so it is only moved aside
        with contextlib.suppress(OSError):
            path.rename(path.with_suffix(f".{os.urandom(8).hex()}.draft"))
        return None
    return _restored(tree, arrays)


def is_mapped(array: Array) -> bool:
    """Tell whether an array lies in a file that `read` has mapped."""
    return isinstance(array.base, np.memmap) or (isinstance(array.base, np.ndarray) and is_mapped(array.base))


def write(path: Path, tables: object) -> None:
    """Keep nested tuples of arrays and numbers, if they fit and no other process is first."""
    arrays: Arrays = {}
    draft = path.with_suffix(".draft")
    with contextlib.suppress(OSError, _Unstorable):
        tree = _described(tables, arrays)
        path.parent.mkdir(parents=True, exist_ok=True)
        if not _free_space(path.parent, sum(array.nbytes for array in arrays.values())):
            return
        file = draft.open("xb")
        try:
            with file:
                file.writelines(bundles.streamed(arrays, tree))
            os.link(draft, path)  # which fails if the name is taken
        finally:
            draft.unlink()


class _Unstorable(Exception):  # noqa: N818
    """Tables hold something other than tuples, arrays and numbers, and stay in memory."""


def _described(part: object, arrays: Arrays) -> object:
    """Describe a part of the tables for JSON, and add its arrays to `arrays`, each once."""
    if isinstance(part, np.ndarray) and part.flags.c_contiguous and part.dtype.kind in "biufc":
        name = next((name for name, array in arrays.items() if array is part), str(len(arrays)))
        arrays[name] = part
        return {"array": name}
    if isinstance(part, tuple):
        kind = [type(part).__module__, type(part).__name__]
        return {"kind": kind, "parts": [_described(inner, arrays) for inner in part]}
    if isinstance(part, np.integer):
        return int(part)
    if part is None or isinstance(part, int | float | str):
        return part
    raise _Unstorable


def _restored(tree: object, arrays: Arrays) -> object:
    if not isinstance(tree, dict):
        return tree
    if "array" in tree:
        return arrays[tree["array"]]
    module, name = tree["kind"]
    # This makes a tuple or a named tuple, and can call nothing else.
    return tuple.__new__(vars(sys.modules[module])[name], [_restored(part, arrays) for part in tree["parts"]])


def _free_space(folder: Path, size: int) -> bool:
    """Remove idle files, the oldest first, until `size` more bytes fit. Tell whether they do."""
    files = {}
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # another process has removed it
            files[path] = path.stat()
    used = sum(status.st_size for status in files.values())
    limit = min(_limit(), (used + shutil.disk_usage(folder).free) // 4)  # the user's outputs come first
    for path, status in sorted(files.items(), key=lambda item: item[1].st_mtime):
        idle = time.time() - status.st_mtime > _IN_USE_SECONDS
        if idle and (used + size > limit or path.suffix == ".draft"):
            path.unlink(missing_ok=True)
            used -= status.st_size
    return used + size <= limit
