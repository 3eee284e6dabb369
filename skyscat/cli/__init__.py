"""The ``skyscat`` command: argument parsing and printing."""

import atexit
import gc
import inspect
import signal
import sys
from collections import Counter
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from skyscat import __version__
from skyscat.cli import classify, compare, learn, segment, separate, significance, simulate, stats, synthesize
from skyscat.cli.console import remarks_as_notes, with_flags
from skyscat.cli.job import settle_work
from skyscat.cli.options import grouped
from skyscat.errors import InputError
from skyscat.work.digests import digest
from skyscat.work.mpi import finish, job_ranks


class _Strict(TyperCommand):
    """A command that refuses an option given twice, where the second would silently replace the first."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for option, count in Counter(given).items():
            if count > 1 and not option.multiple:
                raise typer.BadParameter("it can be given only once", ctx, param_hint=option.opts)
        return super().parse_args(ctx, args)


app = typer.Typer(
    help="Scattering covariances of the sky, and a classifier on top. Every command also runs under mpiexec.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (
    simulate.demo,
    stats.stats,
    significance.test,
    simulate.simulate,
    learn.train,
    classify.classify,
    segment.segment,
    learn.regress,
    classify.predict,
    compare.compare,
    synthesize.synthesize,
    separate.separate,
):
    summary = inspect.cleandoc(command.__doc__ or "").partition("\n\n")[0]  # or the list would cut it short
    app.command(cls=_Strict, short_help=summary)(grouped(command))


@app.callback(invoke_without_command=True)
def _start(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if version or context.invoked_subcommand is None:
        typer.echo(f"skyscat {__version__}" if version else context.get_help())
        raise typer.Exit


def main(arguments: list[str] | None = None) -> int:
    """Run a command, and give its exit status."""
    if arguments is None:  # the process is the command
        gc.set_threshold(100_000)  # imports make objects by the hundred thousand, and hardly any garbage
        atexit.register(gc.freeze)  # or Python would go through them all again on its way out
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # ends even a kernel; nothing needs tidying
    words = sys.argv[1:] if arguments is None else arguments
    message = ""
    remarks: list[str] = []
    try:
        with remarks_as_notes() as remarks:
            job_ranks().agree(digest(words), "commands")
            status = app(words, prog_name="skyscat", standalone_mode=False) or 0
    except typer.TyperException as error:
        status, message = 2, f"{error.format_message()} (see --help)"
    except (InputError, OSError) as error:
        status, message = 1, with_flags(str(error))
    except MemoryError:
        status, message = 1, "out of memory; use a lower --nside, or fewer --scales or --cells"
    # Every rank comes here, so that an error is printed once, whichever ranks meet it.
    has_failed = finish(message and "skyscat: error: " + " ".join(message.splitlines()), remarks)
    settle_work(keep=has_failed)
    return status
