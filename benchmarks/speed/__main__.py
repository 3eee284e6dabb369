"""Print the tables of docs/performance.md. Each figure has a process of its own."""

import argparse
import compileall
import contextlib
import functools
import importlib.util
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rows import SECTIONS, Row
from timing import Job, Times, serve, timed

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parents[1]
JOBS = [job for _, rows in SECTIONS.values() for row in rows for job in (row.job, row.other)]
failed_in: set[Path] = set()


def attempt(job: Job, server: list[str], checkout: Path, **options: bool) -> Times | None:
    """Time a job, or say why it failed: another checkout may lack it."""
    try:
        return timed(job, server, checkout, **options)
    except ChildProcessError as error:
        cause = str(error).strip().rpartition("\n")[2]
        print(f"(a job failed in {checkout}: {cause})", file=sys.stderr)
        failed_in.add(checkout)
        return None


@functools.cache
def own_times(job: Job, checkout: Path) -> Times | None:
    server = [sys.executable, str(HERE), "--serve", str(JOBS.index(job))]
    rehearse = "NUMBA_CACHE_DIR" not in job.variables
    return attempt(job, server, checkout, quick=given.quick, rehearse=rehearse)


@functools.cache
def peer_times(function, size: int) -> Times | None:
    module = function.__name__.split("_")[0]
    python = dict(given.python).get(module)
    if not python and not importlib.util.find_spec(module):
        return None
    server = [python or sys.executable, str(HERE / "peers.py"), function.__name__]
    return attempt(Job(function, size), server, CHECKOUT, quick=given.quick, rehearse=False)


def duration(seconds: float) -> str:
    number, unit = (seconds * 1e3, "ms") if seconds < 0.9995 else (seconds, "s")
    return f"{float(f'{number:.3g}'):g} {unit}"


def ratio(ours: float, theirs: float) -> str:
    factor = max(ours / theirs, theirs / ours)
    return f"{factor:,.{0 if factor > 10 else 2}f}x {'faster' if ours < theirs else 'slower'}"


def cells(row: Row) -> dict[str, str]:
    """Give the row's entries by column, leaving out what was not measured."""
    ours, found = own_times(row.job, CHECKOUT), {"job": row.label}
    if not ours:
        return found
    found |= {"first call": duration(ours.first), "GB": f"{ours.gigabytes:.2f}"}
    if not row.job.once:
        found["warm"] = duration(ours.warm)
    if row.other:
        peer = callable(row.other)
        if other := peer_times(row.other, row.job.size) if peer else own_times(row.other, CHECKOUT):
            cost = f"{duration(other.warm)}, {other.gigabytes:.2f} GB"
            found["comparison"] = f"{ratio(ours.warm, other.warm)} than {row.beside} ({cost})"
    if given.against and (old := own_times(row.job, given.against)):
        found["other checkout"] = f"{duration(old.first)}; {duration(old.warm)}"
        found["against it"] = f"{ratio(ours.first, old.first)}; {ratio(ours.warm, old.warm)}"
    return found


def table(rows: list[Row]) -> Iterator[str]:
    columns = ["job", "first call", "warm", "GB"]
    if any(row.other for row in rows):
        columns.append("comparison")
    if given.against:
        columns += ["other checkout", "against it"]
    yield f"| {' | '.join(columns)} |"
    yield "|---" * len(columns) + "|"
    for found in map(cells, rows):
        yield f"| {' | '.join(found.get(column, '') for column in columns)} |"


def rewrite(heading: str, lines: list[str]) -> None:
    """Replace the first table under a heading of the manual's page, less the columns of another checkout."""
    if given.against:
        lines = [line.rsplit("|", 3)[0] + "|" for line in lines]
    page, pattern = CHECKOUT / "docs" / "performance.md", rf"(?m)(^## {heading}\n(?:(?!\|).*\n)*)(?:\|.*\n)+"
    page.write_text(
        re.sub(pattern, lambda match: "\n".join([match[1] + lines[0], *lines[1:], ""]), page.read_text())
    )


def main() -> None:
    for checkout in filter(None, (CHECKOUT, given.against)):
        compileall.compile_dir(checkout / "skyscat", quiet=1)  # as pip does when it installs
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for heading, rows in (SECTIONS[name] for name in given.sections or SECTIONS):
            print(f"## {heading}\n")
            lines = []
            for line in table([row for row in rows if re.search(given.rows, row.label)]):
                print(line, flush=True)
                lines.append(line)
            print()
            if given.write:
                rewrite(heading, lines)
    if CHECKOUT in failed_in:
        sys.exit("some jobs failed, and their entries are empty")


parser = argparse.ArgumentParser("python benchmarks/speed", description=__doc__)
parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; default: all")
parser.add_argument("--rows", default="", metavar="PATTERN", help="only the rows whose labels match")
parser.add_argument(
    "--against", type=lambda path: Path(path).resolve(), metavar="CHECKOUT", help="time it too"
)
parser.add_argument(
    "--python",
    nargs=2,
    action="append",
    default=[],
    metavar=("MODULE", "PYTHON"),
    help="where a peer is installed",
)
parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
parser.add_argument("--write", action="store_true", help="put the tables in docs/performance.md")
parser.add_argument("--serve", nargs=3, type=int, help=argparse.SUPPRESS)
given = parser.parse_args()
if unknown := set(given.sections) - set(SECTIONS):
    parser.error(f"no such section: {', '.join(sorted(unknown))}")
if given.write and (given.quick or given.rows):
    parser.error("--write takes whole tables at their full sizes: leave out --quick and --rows")
if given.serve:
    index, size, once = given.serve
    serve(JOBS[index].work, size, bool(once))
else:
    main()
