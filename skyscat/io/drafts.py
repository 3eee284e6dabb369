"""Hidden folders for unfinished files, which go away however the process ends."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from skyscat.arrays import PathLike

# A batch system signals every process of a job. The pipe closes when the sweeper's parent ends.
_SWEEPER = """
import signal
signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.signal(signal.SIGINT, signal.SIG_IGN)
import shutil, sys
for folder in reversed(sys.stdin.buffer.read().split(b"\\0")[:-1]):
    shutil.rmtree(folder, ignore_errors=True)
"""


@contextlib.contextmanager
def drafts_in(folder: PathLike) -> Iterator[Path]:
    """Yield a new hidden folder inside `folder`, and then remove it."""
    with tempfile.TemporaryDirectory(prefix=".skyscat-", dir=os.path.realpath(folder)) as drafts:
        with contextlib.suppress(OSError):  # without a sweeper, only a kill leaves the folder behind
            pipe = _sweeper().stdin
            assert pipe
            pipe.write(os.fsencode(drafts) + b"\0")
        yield Path(drafts)


@contextlib.contextmanager
def draft_beside(path: PathLike) -> Iterator[Path]:
    """Yield the same name in a hidden folder on the same disk, which is then removed."""
    with drafts_in(os.path.dirname(os.path.realpath(path))) as drafts:
        yield drafts / Path(path).name


@functools.cache
def _sweeper() -> "subprocess.Popen[bytes]":
    """Start the process that removes this one's folders after it, since a killed one can do nothing itself.

    It has a session of its own, because launchers kill a rank's whole process group.
    """
    command = sys.executable, "-I", "-S", "-c", _SWEEPER
    silent = subprocess.DEVNULL
    return subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, stdout=silent, stderr=silent, start_new_session=True
    )
