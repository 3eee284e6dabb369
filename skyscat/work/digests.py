"""The hashes under which work is filed, and by which ranks check that they have the same job."""

import hashlib
from pathlib import Path

import numpy as np

from skyscat.arrays import PathLike
from skyscat.errors import about


def digest(*parts: object) -> str:
    """Hash arrays by their content, and anything else by its ``repr``."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            state.update(f"{part.dtype}{part.shape}".encode())
            state.update(np.ascontiguousarray(part).data)
        else:
            state.update(f"{part!r};".encode())
    return state.hexdigest()


def file_digest(path: PathLike) -> str:
    """Hash a file's content, or the names and contents of the files in a folder, such as a Zarr store."""
    if Path(path).is_dir():
        return digest(*((part.name, file_digest(part)) for part in sorted(Path(path).iterdir())))
    with about(path), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
