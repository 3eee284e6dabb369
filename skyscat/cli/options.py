"""The groups of options that commands share. A command takes each as one parameter."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from skyscat.errors import InputError, about
from skyscat.results.registry import DESCRIPTORS, descriptor_class, make_descriptor
from skyscat.work.mpi import job_ranks
from skyscat.work.runner import first_good

if TYPE_CHECKING:
    from skyscat.pipeline import Masking, Reading, Survey
    from skyscat.pipeline.images import Layout
    from skyscat.results.descriptor import Descriptor

Lmax = Annotated[float | None, Option(help="Leave out the scales that higher multipoles can move.")]
Cells = Annotated[int | None, Option(metavar="NSIDE", help="Treat each HEALPix pixel of this nside apart.")]
Report = Annotated[Path | None, Option(metavar="FILE.html", help="Write a self-contained report.")]
Periodic = Annotated[bool | None, Option("--periodic", help="The images or cubes wrap round.")]


def output_option(metavar: str, help: str) -> object:
    """Describe a command's ``--output``."""
    return Option("--output", "-o", metavar=metavar, help=help)


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command an option for each field of those of its parameters that are dataclasses."""

    @functools.wraps(command)
    def run(**given: object) -> None:
        _called(command, given)

    options = _options(command)
    run.__signature__ = inspect.Signature(options)  # type: ignore[attr-defined]
    run.__annotations__ = {option.name: option.annotation for option in options}
    return run


def _options(function: Any) -> list[inspect.Parameter]:
    options = []
    for own in inspect.signature(function).parameters.values():
        is_group = dataclasses.is_dataclass(own.annotation)
        options += _options(own.annotation) if is_group else [own.replace(kind=own.KEYWORD_ONLY)]
    return options


def _called(function: Any, given: dict[str, object]) -> object:
    arguments = {}
    for name, own in inspect.signature(function).parameters.items():
        is_group = dataclasses.is_dataclass(own.annotation)
        arguments[name] = _called(own.annotation, given) if is_group else given[name]
    return function(**arguments)


@dataclass(frozen=True)
class Files:
    """How maps are read."""

    field: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Column, array or plane to read, or its number from 0. Repeatable."),
    ] = None
    spin2: Annotated[
        list[str] | None,
        Option(metavar="Q,U", help="Two fields that give the channels E and B. Q,-U negates U. Repeatable."),
    ] = None
    hdu: Annotated[str | None, Option(help="HDU to read, by name or number.")] = None
    nest: Annotated[bool | None, Option("--nest/--ring", help="Ordering of files that state none.")] = None
    frame: Annotated[
        str | None, Option(help="Frame of files that state none: galactic, icrs or ecliptic.")
    ] = None
    missing: Annotated[
        list[float] | None, Option(metavar="VALUE", help="A value that means unobserved. Repeatable.")
    ] = None
    keep_zeros: Annotated[
        bool, Option("--keep-zeros", help="Count zeros, and any other value that repeats, as data.")
    ] = False

    @property
    def reading(self) -> "Reading":
        """The same, for the library."""
        from skyscat.pipeline import Reading

        pairs = [_pair(text) for text in self.spin2 or ()]
        return Reading(tuple(self.field or ()), tuple(pairs), self.hdu, self.nest, self.frame)


def number_or_range(text: str) -> float | tuple[float, ...] | None:
    """Read a number, or LOW:HIGH. Give None for other text."""
    try:
        numbers = tuple(map(float, text.split(":")))
    except ValueError:
        return None
    return numbers[0] if len(numbers) == 1 else numbers


def _pair(text: str) -> tuple[str, str]:
    from skyscat.io.stored import split_choices

    names = split_choices(text)
    if len(names) != 2 or not all(names):
        raise InputError(f"--spin2 needs two columns, such as Q_STOKES,U_STOKES, not {text!r}")
    return names[0], names[1]


@dataclass(frozen=True)
class Masks:
    """The masks that all maps share."""

    mask: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE",
            help="Relative weights, with 0 for masked, or a MOC. Repeat to multiply masks. "
            "Its column, ordering or frame may follow: mask.fits:GAL070:ring:galactic.",
        ),
    ] = None
    galactic_cut: Annotated[
        float | None, Option(metavar="DEG", help="Mask Galactic latitudes below this.")
    ] = None
    mask_disc: Annotated[
        list[str] | None,
        Option(metavar="LON,LAT,RADIUS", help="Mask a disc, in degrees in the map's frame. Repeatable."),
    ] = None

    @property
    def paths(self) -> list[Path]:
        """The files among them."""
        return self.mask or []

    def masking(self, nest: bool | None) -> "Masking":
        """Give the same for the library. `nest` is the ordering of files that state none."""
        from skyscat.pipeline import MapFile, Masking

        discs = []
        for text in self.mask_disc or ():
            try:
                longitude, latitude, radius = map(float, text.split(","))
            except ValueError:
                raise InputError(f"--mask-disc needs LON,LAT,RADIUS in degrees, not {text!r}") from None
            discs.append((longitude, latitude, radius))
        files = tuple(MapFile(path, nest=nest) for path in self.paths)
        return Masking(files, self.galactic_cut, tuple(discs))


@dataclass(frozen=True)
class Inputs:
    """What the fields are, and all that is done to them before they are measured."""

    files: Files = Files()
    masks: Masks = Masks()
    geometry: Annotated[
        Literal["healpix", "2d", "1d", "3d"] | None, Option(help="Default: that of the first file.")
    ] = None
    nside: Annotated[int | None, Option(help="Average maps down, or resample them, to this nside.")] = None
    transform: Annotated[
        Literal["log", "asinh", "rank"] | None, Option(help="Applied to each value, after the mask.")
    ] = None

    def layout(self, maps: Sequence[object], skip_bad: bool = False) -> "Layout":
        """Tell what the files hold, from the header of the first that can be opened."""
        from skyscat.pipeline import MapFile

        def look(index: int) -> "tuple[MapFile, Layout]":
            file = next(iter(self.files.reading.sources(maps[index]).values()))[0]
            assert isinstance(file, MapFile)
            return file, file.layout(self.geometry)

        with job_ranks().together():
            file, layout = first_good(look, len(maps), skip_bad)
        spherical = {"--nside": self.nside, "--frame": self.files.frame, "--nest or --ring": self.files.nest}
        for option, value in spherical.items():
            if value is not None and layout.geometry != "healpix":
                raise InputError(f"{file}: {option} needs a HEALPix map")
        return layout

    def survey(self, maps: Sequence[object], geometry: str) -> "Survey":
        """Give the same for the library, with some maps."""
        from skyscat.maps.fill import Fill
        from skyscat.pipeline import Survey, Treatment

        shared = (self.masks.masking(self.files.nest),)
        treatment = Treatment(self.nside, transform=self.transform)
        fill = Fill.of(self.files.missing, self.files.keep_zeros)
        return Survey(maps, geometry, self.files.reading, shared, None, treatment, fill)


@dataclass(frozen=True)
class Wavelets:
    """The parameters that choose the wavelets."""

    wavelet: Annotated[
        Literal["sharp", "uniform", "foscat"] | None,
        Option(help="Default: sharp on the sphere's native engine, else foscat."),
    ] = None
    orientations: Annotated[
        int | None, Option(help="Wavelets at each scale. Default: 4; for wst2d and rwst, 8.")
    ] = None
    scales: Annotated[int | None, Option(help="Number of scales, from the finest. Default: all.")] = None
    kernel_size: Annotated[int | None, Option(help="3 (default) or 5 on the sphere.")] = None

    def parameters(self) -> dict[str, Any]:
        """Give those that were set."""
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class Describing(Wavelets):
    """The descriptor and its parameters."""

    descriptor: Annotated[str, Option(metavar="NAME", help=f"One of {', '.join(DESCRIPTORS)}.")] = "scatcov"
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="A descriptor's parameter: edges=1,2,4. Repeatable."),
    ] = None
    periodic: Periodic = None
    engine: Annotated[Literal["native", "foscat"] | None, Option(help="foscat runs that package.")] = None
    dtype: Annotated[Literal["float32", "float64"] | None, Option(help="Default: float32.")] = None
    channels: Annotated[
        str | None, Option(help="Of several fields: all (the default), auto, cross, E, B or a name.")
    ] = None

    def built(self, layout: "Layout", subject: object, *, stated: bool, **more: object) -> "Descriptor[Any]":
        """Make the descriptor for what a file holds. `stated` tells that the user gave its geometry."""
        options = vars(self) | more
        del options["descriptor"], options["settings"]
        parameters = parameters_of(self.settings, **options)
        descriptor_class(self.descriptor)
        geometry, known = layout.geometry, DESCRIPTORS[self.descriptor][1]
        if geometry == "3d" and not stated and "2d" in known:
            geometry = "2d"  # reading it will ask for a plane
        with nullcontext() if geometry in known else about(subject):
            return make_descriptor(self.descriptor, geometry, parameters)


def parameters_of(settings: list[str] | None, **options: object) -> dict[str, Any]:
    """Collect the options that were given, and each ``--set``."""
    given = {name: value for name, value in options.items() if value is not None}
    for text in settings or ():
        name, equals, value = map(str.strip, text.partition("="))
        head, dot, key = name.rpartition(".")
        name = head + dot + key.replace("-", "_")
        if not (name and equals and value):
            raise InputError(f"--set needs NAME=VALUE, not {text!r}")
        if name in given:
            raise InputError(f"{name} is given twice")
        given[name] = _value(value)
    return given


def _value(text: str) -> object:
    """Read JSON, numbers between commas, Python's constants, or else plain text."""
    for attempt in (text, f"[{text}]", text.lower().replace("none", "null")):
        with suppress(ValueError):
            return json.loads(attempt)
    return text
