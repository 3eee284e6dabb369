"""Progress bars."""

import contextlib
import time
from collections.abc import Callable, Iterator

Progress = Callable[[int, int], object]  # takes the number done, and their total
Stage = Callable[[str], Progress]  # starts a named step

_REDRAW_SECONDS = 0.1  # smooth to the eye, and a hundred times as long as drawing takes


@contextlib.contextmanager
def bars() -> Iterator[Stage]:
    """Yield a function that adds a bar, on a terminal or in a notebook.

    They are drawn as progress is told, and not by a thread, which would forbid forking workers.
    """
    from rich import console, progress

    screen = console.Console(stderr=True)
    columns = "{task.description}", progress.BarColumn(), progress.TaskProgressColumn()
    display = progress.Progress(
        *columns,
        progress.TimeElapsedColumn(),
        console=screen,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    )

    def stage(name: str) -> Progress:
        bar = display.add_task(name)
        drawn = 0.0

        def tell(done: int, total: int) -> None:
            nonlocal drawn
            display.update(bar, completed=done, total=total)
            if time.monotonic() > drawn + _REDRAW_SECONDS:
                display.refresh()
                drawn = time.monotonic()

        return tell

    with display:
        screen.show_cursor()  # a signal would leave it hidden
        yield stage
