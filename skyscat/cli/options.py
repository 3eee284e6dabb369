"""The options that commands share, and the objects that they describe."""

import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from skyscat import parallel
from skyscat.cli.console import note, stages
from skyscat.cli.groups import parameters_of as parameters_of
from skyscat.descriptors import DESCRIPTORS, descriptor_class, make_descriptor
from skyscat.errors import InputError, about
from skyscat.io import catalog as catalogs
from skyscat.io.keywords import qualified
from skyscat.io.output import all_or_none, check_new, check_room
from skyscat.work import Runner, check_readable, digest, first_good

if TYPE_CHECKING:
    from skyscat.io.images import Layout
    from skyscat.observing import MapFile, Masking

EVENED = "the classes had different masks, so each map was seen through those of the other classes too"

Field = Annotated[str | None, Option(help="Column, array or plane to read, by name or number from 0.")]
Hdu = Annotated[str | None, Option(help="HDU to read, by name or number.")]
Nest = Annotated[
    bool | None, Option("--nest/--ring", help="Ordering of files that state none.", show_default=False)
]
Frame = Annotated[str | None, Option(help="Frame of files that state none: galactic, icrs or ecliptic.")]
Nside = Annotated[int | None, Option(help="Average maps down, or resample them, to this nside.")]
Transform = Annotated[
    Literal["log", "asinh", "rank"] | None, Option(help="Applied to each value, after the mask.")
]
Masks = Annotated[
    list[Path] | None,
    Option(
        "--mask",
        metavar="FILE",
        help="Weights from 0 (masked) to 1, or a MOC. Repeat to multiply masks. "
        "Its column, ordering or frame may follow: mask.fits:GAL070:ring:galactic.",
    ),
]
Cut = Annotated[
    float | None, Option("--galactic-cut", metavar="DEG", help="Mask Galactic latitudes below this.")
]
Discs = Annotated[
    list[str] | None,
    Option(
        "--mask-disc",
        metavar="LON,LAT,RADIUS",
        help="Mask a disc, in degrees in the map's frame. Repeatable.",
    ),
]
Cells = Annotated[int | None, Option(metavar="NSIDE", help="Treat each HEALPix pixel of this nside apart.")]
Catalog = Annotated[Path, Argument(help="CSV with the columns path and label, and perhaps group and mask.")]
Method = Annotated[Literal["lda", "qda"], Option(help="qda gives each class its own covariance.")]
Pca = Annotated[int | None, Option(metavar="N", help="Decide on N principal components.")]
Geometry = Annotated[
    Literal["healpix", "2d", "1d", "3d"] | None, Option(help="Default: that of the first file.")
]
Descriptor = Annotated[str, Option(metavar="NAME", help=f"One of {', '.join(DESCRIPTORS)}.")]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="Any parameter of the descriptor: edges=1,2,4. Repeatable."),
]
Periodic = Annotated[
    bool | None, Option("--periodic", help="The images or cubes wrap round.", show_default=False)
]
AnyOrientations = Annotated[
    int | None, Option(help="Wavelets at each scale. Default: 4; for wst2d and rwst, 8.")
]
Engine = Annotated[Literal["native", "foscat"] | None, Option(help="foscat runs that package itself.")]
Wavelet = Annotated[
    Literal["sharp", "uniform", "foscat"] | None,
    Option(help="Default: sharp on the sphere's native engine, else foscat."),
]
Orientations = Annotated[int, Option(help="Wavelets at each scale.")]
Scales = Annotated[int | None, Option(help="Number of scales, from the finest. Default: all.")]
KernelSize = Annotated[int | None, Option(help="3 (default) or 5 on the sphere.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace existing outputs.")]
SkipBad = Annotated[
    bool, Option("--skip-bad", help="Leave out bad files and list them, instead of stopping.")
]
Work = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        help="Keep each map's result here, for resuming. "
        "Default: in your cache folder, until the job succeeds.",
    ),
]
Report = Annotated[Path | None, Option(metavar="FILE.html", help="Write a self-contained report.")]


def layout_for(files: Sequence["MapFile"], geometry: str | None, skip_bad: bool) -> "Layout":
    """Tell what the files hold, from the first that can be opened."""
    from skyscat.observing import file_layout

    with parallel.world().together():
        layout = first_good(lambda i: file_layout(files[i], geometry), len(files), skip_bad)
    if layout.geometry != "healpix":
        for option, value in (
            ("--nside", files[0].nside),
            ("--frame", files[0].frame),
            ("--nest or --ring", files[0].nest),
        ):
            if value is not None:
                raise InputError(f"{files[0]}: {option} needs a HEALPix map")
    return layout


def descriptor_for(
    name: str, parameters: dict[str, Any], files: Sequence["MapFile"], geometry: str | None, skip_bad: bool
) -> tuple[Any, tuple[int, ...] | None]:
    """Build a descriptor for what the files hold. Gives a field's shape too, if a header tells it."""
    descriptor_class(name)
    kind, shape, _ = layout_for(files, geometry, skip_bad)
    if kind == "3d" and not geometry and "2d" in DESCRIPTORS[name][1]:
        kind, shape = "2d", shape and shape[1:]  # reading it will ask for a plane
    with about(files[0]) if kind not in DESCRIPTORS[name][1] else nullcontext():
        return make_descriptor(name, kind, parameters), shape


def read_training(catalog: Path, skip_bad: bool) -> catalogs.Catalog:
    """Read a catalogue, and refuse what would spoil a training."""
    world = parallel.world()
    with world.together():
        if catalog.is_dir():
            raise InputError(f"{catalog}: is a folder; name its catalogue, such as {catalog / 'catalog.csv'}")
        # One rank checks for all: a shared disk would not thank a thousand for it.
        return catalogs.read_catalog(catalog, check=world.rank == 0, skip_missing=skip_bad)


def files_of(listed: catalogs.Catalog) -> list[Path]:
    """List the maps and the masks of a catalogue."""
    return [*listed.paths, *sorted(set(filter(None, listed.masks)))]


def groups_of(listed: catalogs.Catalog) -> list[str]:
    """Give each row its group, or one of its own."""
    return [f"group {group}" if group else f"row {row}" for row, group in enumerate(listed.groups)]


def masking_of(
    masks: list[Path] | None, cut: float | None, discs: list[str] | None, nest: bool | None
) -> "Masking":
    """Collect the mask options."""
    from skyscat.observing import MapFile, Masking

    parsed = []
    for text in discs or ():
        try:
            longitude, latitude, radius = map(float, text.split(","))
        except ValueError:
            raise InputError(f"--mask-disc needs LON,LAT,RADIUS in degrees, not {text!r}") from None
        parsed.append((longitude, latitude, radius))
    return Masking(tuple(MapFile(path, nest=nest) for path in masks or ()), cut, tuple(parsed))


def check_files(
    maps: Sequence[Path],
    others: Sequence[Path | None],
    outputs: Sequence[Path | None],
    *,
    overwrite: bool,
    skip_bad: bool,
) -> None:
    """Refuse missing inputs and unusable outputs before any work is done."""
    world, targets = parallel.world(), [path for path in outputs if path]
    with world.together():
        needed = [*filter(None, others), *(() if skip_bad else maps[world.rank :: world.size])]
        check_readable([qualified(path).path for path in needed])
        inputs = filter(None, (*maps, *others)) if world.rank == 0 else ()
        taken = {os.path.realpath(qualified(path).path) for path in inputs}
        for path in targets:
            if os.path.realpath(path) in taken:
                raise InputError(f"{path}: is also an input or another output; choose another name")
            taken.add(os.path.realpath(path))
            check_new(path, overwrite=overwrite)
            check_room(path)


@contextmanager
def saving() -> Iterator[None]:
    """Write all the files inside or none, and leave no draft if a batch system ends the job."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, before)
        with all_or_none():
            yield


def _own_folder(output: Path) -> Path | None:
    """Give a folder in the user's cache for the work towards `output`, unless that cannot be written."""
    import platformdirs

    folder = platformdirs.user_cache_path("skyscat") / "work" / digest(str(output.resolve()))[:20]
    with suppress(OSError, InputError):
        folder.parent.mkdir(parents=True, exist_ok=True)
        check_room(folder)
        return folder
    note(f"cannot write to {folder.parent}, so this job cannot resume; --work names another folder")
    return None


@contextmanager
def running(
    name: str, count: int, output: Path | None, work: Path | None, skip_bad: bool
) -> Iterator[Runner]:
    """Yield a runner with a progress bar; afterwards say what it reused and skipped."""
    own = _own_folder(output) if work is None and output and count > 1 else None
    with stages() as stage:
        runner = Runner(work or own, skip_bad, stage(name), workers=True)
        yield runner
    if own and parallel.world().rank == 0:
        shutil.rmtree(own, ignore_errors=True)
    if runner.reused:
        note(f"reused the finished work on {runner.reused} of {count} maps")
    for cause in runner.skipped.values():
        note(f"skipped {cause}")


@dataclass(frozen=True)
class Job:
    """The options of a command that goes through many files."""

    work: Work = None
    skip_bad: SkipBad = False
    overwrite: Overwrite = False

    def check(
        self, maps: Sequence[Path], others: Sequence[Path | None], outputs: Sequence[Path | None]
    ) -> None:
        """Refuse missing inputs and unusable outputs before any work is done."""
        check_files(maps, others, outputs, overwrite=self.overwrite, skip_bad=self.skip_bad)

    def running(self, name: str, count: int, output: Path | None) -> AbstractContextManager[Runner]:
        """Yield a runner with a progress bar; afterwards say what it reused and skipped."""
        return running(name, count, output, self.work, self.skip_bad)
