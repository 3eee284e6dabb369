"""Progress bars."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator

Progress = Callable[[int, int], object]  # takes the number done, and their total
Stage = Callable[[str], Progress]  # starts a named step

_REDRAW_SECONDS = 0.2  # smooth to the eye, and a hundred times as long as drawing takes


class _Redrawing(threading.Thread):
    """Draws again and again, so that a bar's clock runs during a long map."""

    def __init__(self, draw: Callable[[], object]) -> None:
        super().__init__(daemon=True)
        self.draw = draw
        self.ending = threading.Event()

    def run(self) -> None:
        while not self.ending.wait(_REDRAW_SECONDS):
            self.draw()


def drawing_threads() -> list[_Redrawing]:
    """List the threads that redraw bars: one, or none."""
    return [thread for thread in threading.enumerate() if isinstance(thread, _Redrawing)]


def pause_bars() -> None:
    """End the thread that draws, which would forbid forking workers. The next progress starts it again."""
    for thread in drawing_threads():
        thread.ending.set()
        thread.join()


@contextlib.contextmanager
def bars() -> Iterator[Stage]:
    """Yield a function that adds a bar, on a terminal or in a notebook."""
    from rich import console, progress

    screen = console.Console(stderr=True, soft_wrap=True)
    columns = "{task.description}", progress.BarColumn(), progress.TaskProgressColumn()
    display = progress.Progress(
        *columns,
        progress.TimeElapsedColumn(),
        console=screen,
        auto_refresh=False,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # or a result would be printed on the line of a bar
        disable=screen.is_jupyter,  # there it would need ipywidgets
    )

    def draw_as_text() -> None:
        task = display.tasks[-1]
        line = f"{task.description} {task.percentage:3.0f}% in {task.elapsed or 0:.0f} s"
        sys.stdout.write(f"\r{line}")

    draw = draw_as_text if screen.is_jupyter else display.refresh

    def tell(bar: progress.TaskID, done: int, total: int) -> None:
        display.update(bar, completed=done, total=total)
        display.tasks[-1].finished_time = None  # fitting and saving follow the last map, so the clock runs on
        if not drawing_threads():
            _Redrawing(draw).start()

    def stage(name: str) -> Progress:
        for earlier in display.task_ids[-1:]:
            display.stop_task(earlier)
        bar = display.add_task(name)
        tell(bar, 0, 1)
        return functools.partial(tell, bar)

    with display:
        screen.show_cursor()  # a signal would leave it hidden
        try:
            yield stage
        finally:
            pause_bars()
            if screen.is_jupyter and display.tasks:
                draw_as_text()
                sys.stdout.write("\n")
