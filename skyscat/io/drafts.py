"""Hidden folders for unfinished files, which go away however the process ends."""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from skyscat.arrays import PathLike

# A batch system signals every process of a job. The pipe closes when the process that writes ends.
_SWEEPER = """
import os, signal
signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.signal(signal.SIGINT, signal.SIG_IGN)
if os.fork():
    os._exit(0)
import shutil, sys
for folder in reversed(sys.stdin.buffer.read().split(b"\\0")[:-1]):
    shutil.rmtree(folder, ignore_errors=True)
"""


@contextlib.contextmanager
def drafts_in(folder: PathLike) -> Iterator[Path]:
    """Yield a new hidden folder inside `folder`, and then remove it."""
    drafts = Path(os.path.realpath(folder), f".skyscat-{os.urandom(8).hex()}")
    with contextlib.suppress(OSError):  # without a sweeper, only a kill leaves the folder behind
        os.write(_pipe_to_sweeper(), bytes(drafts) + b"\0")  # first, so that no moment is uncovered
    drafts.mkdir(0o700)
    try:
        yield drafts
    finally:
        shutil.rmtree(drafts, ignore_errors=True)


@contextlib.contextmanager
def draft_beside(path: PathLike) -> Iterator[Path]:
    """Yield the same name in a hidden folder on the same disk, which is then removed."""
    with drafts_in(os.path.dirname(os.path.realpath(path))) as drafts:
        yield drafts / Path(path).name


@functools.cache
def _pipe_to_sweeper() -> int:
    """Start the process that removes this one's folders after it, since a killed one can do nothing itself.

    It has a session of its own, because launchers kill a rank's whole process group. It is no child of
    this process, because a program may wait for all of those.
    """
    command = sys.executable, "-I", "-S", "-c", _SWEEPER
    theirs, ours = os.pipe()
    silent = subprocess.DEVNULL
    with open(theirs, "rb") as names:
        subprocess.call(command, stdin=names, stdout=silent, stderr=silent, start_new_session=True)
    return ours
