"""A ring of connections, by which each rank notices the death of the next.

Hydra minds no exit status, and srun by default no death at all. So each rank holds a port open, on which it
never accepts or reads anything, and the system closes that however the rank ends. Unlike a heartbeat, this
cannot take a busy rank for a dead one. A rank whose port cannot be reached is left to the launcher.
"""

import contextlib
import os
import socket
import threading

from skyscat.work.ending import WATCH_SECONDS, end_job
from skyscat.work.ranks import World

cut = threading.Event()  # set once all ranks have agreed to exit


def tie(world: World, *, on_one_node: bool) -> None:
    """Start to watch the next rank. All must call this."""
    address = ""
    with contextlib.suppress(OSError):
        server = socket.create_server(("127.0.0.1" if on_one_node else "", 0))
        address = f"{'127.0.0.1' if on_one_node else socket.gethostname()}:{server.getsockname()[1]}"
        os.register_at_fork(after_in_child=server.close)  # open as long as this process, and no child of it
    rank = (world.rank + 1) % world.size
    tried = threading.Event()
    if theirs := world.gather(address.encode())[rank].decode():
        threading.Thread(target=_watch, args=(rank, theirs, tried), daemon=True).start()
        tried.wait(WATCH_SECONDS)
    world.any(False)  # no rank goes on before it is watched


def _watch(rank: int, address: str, tried: threading.Event) -> None:
    host, _, port = address.rpartition(":")
    while True:
        try:
            line = socket.create_connection((host, int(port)), timeout=None)
        except OSError as error:
            if tried.is_set() and isinstance(error, ConnectionRefusedError):
                end_job(f"skyscat: error: rank {rank} has died")
            return
        finally:
            tried.set()
        with line, contextlib.suppress(OSError):
            line.recv(1)  # until it breaks. A firewall may cause that too, so only a refusal counts
        if cut.wait(WATCH_SECONDS):
            return
