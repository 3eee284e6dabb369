"""The ``skyscat`` command: argument parsing and printing."""

import sys
from typing import Annotated

import typer

from skyscat import __version__
from skyscat.cli import compare, learn, regress, simulate, stats, synthesize
from skyscat.cli.console import note
from skyscat.errors import InputError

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
    simulate.simulate,
    learn.train,
    learn.classify,
    regress.regress,
    regress.predict,
    compare.compare,
    synthesize.synthesize,
):
    app.command()(command)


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
    try:
        return app(arguments, prog_name="skyscat", standalone_mode=False) or 0
    except typer.TyperException as error:
        status, message = 2, f"{error.format_message()} (see --help)"
    except (InputError, OSError) as error:
        status, message = 1, str(error)
    except MemoryError:
        status, message = 1, "out of memory; use a lower --nside, or fewer --scales or --cells"
    note("error: " + " ".join(message.splitlines()))
    sys.stderr.flush()
    return status
