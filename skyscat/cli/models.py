"""What the commands that train or apply a model share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from skyscat import parallel
from skyscat.cli.console import say
from skyscat.errors import InputError

if TYPE_CHECKING:
    from skyscat.learn.model import SkyModel

Output = Annotated[Path, Option("--output", "-o", metavar="MODEL.nc", help="Where to save the model.")]
Beam = Annotated[float | None, Option(metavar="ARCMIN", help="Smooth the training maps by this FWHM.")]
Noise = Annotated[
    float | None, Option(metavar="RMS", help="Then add white noise: this much in each pixel, in map units.")
]
MinScale = Annotated[
    float | None, Option(metavar="ARCMIN", help="Leave out shorter wavelengths. Off the sphere, in pixels.")
]
MinSky = Annotated[float, Option(help="Share of a cell that must be observed.")]
Maps = Annotated[list[Path], Argument(help="Fields of the kind that the model was trained on.")]

_MOST_LINES = 50
_MANY_UNLIKE = 0.1  # of a map's cells; on the model's own classes about 0.01 are flagged


def opened(path: Path, command: str, output: Path | None, *, oriented: bool) -> Any:
    """Load a model for `command`, and check its output. `oriented` if given an ordering or a frame."""
    from skyscat.learn.verdicts import check_output
    from skyscat.loading import load

    with parallel.world().together():
        model = load(path)
    if not hasattr(model, "model_"):
        raise InputError(f"{path}: holds coefficients, not a model; make one with skyscat train or regress")
    kind, right = (
        ("a classifier", "classify") if hasattr(model, "classes_") else ("a regression model", "predict")
    )
    if command != right:
        raise InputError(f"{path}: is {kind}; use skyscat {right}")
    if oriented and not model.settings_.nside:
        raise InputError(f"{path}: is not for HEALPix maps, so --nest, --ring and --frame do not apply")
    if output:
        check_output(output, model.cells)
    return model


def say_summaries(prediction: Any, *, saved: bool) -> None:
    """Print a line for each map, unless there are many and they are in a file."""
    if len(prediction.names) <= _MOST_LINES or not saved:
        for name, summary in zip(prediction.names, prediction.summaries(), strict=True):
            say(f"{name}: {summary}")


def doubts(model: "SkyModel", prediction: Any, doubt: str) -> list[str]:
    """Say where a verdict rests on less than the held-out score did. `doubt` is for novel maps."""
    nside, found = model.settings_.nside or 0, []

    def note_about(chosen: list[bool], text: str) -> None:
        if names := [name for name, wanted in zip(prediction.names, chosen, strict=True) if wanted]:
            found.append(f"{names[0]}{f' and {len(names) - 1} more' if names[1:] else ''}: {text}")

    if model.degraded_:
        difference = "not averaged down as the training maps were"
    else:
        difference = f"averaged down to the model's nside {nside}"
    note_about(
        [(own > nside) != model.degraded_ for own in prediction.nsides],
        f"{difference}, so judged without the finest scale",
    )
    if frame := getattr(model.mask_, "frame", None):
        note_about(
            [own is None for own in prediction.frames],
            f"states no frame, so the model's mask was applied as if it were {frame}; see --frame",
        )
    note_about(
        list(prediction.unlike_shares > _MANY_UNLIKE),
        f"unlike the training skies, so {doubt}, or the model may need --beam, --noise or --min-scale",
    )
    return found
