"""``skyscat classify`` and ``predict``."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from skyscat.cli.console import note, say, say_written, with_flags
from skyscat.cli.job import Job
from skyscat.cli.learn import NEIGHBOURS, NOT_HELD_OUT
from skyscat.cli.options import Files, Masks, Report, output_option
from skyscat.errors import InputError, listed
from skyscat.io.output import all_or_none
from skyscat.work.mpi import job_ranks

if TYPE_CHECKING:
    from skyscat.learn.model import SkyModel
    from skyscat.learn.regressor import Estimates
    from skyscat.learn.verdicts import Verdicts

_MOST_LINES = 50
_SAMPLES_AT_ONCE = 2**21  # cells whose verdicts are held before they are written: about 100 MB
_FEATURES_AS_SAMPLES = 32  # a whole map's features take the memory of so many
_IF_OUTSIDE = "if the beam, noise or distance that it appears to have is plausible, train for that"
_OTHERWISE = "train on simulations that have such structure, and with the data's --beam and --noise"


@dataclass(frozen=True, kw_only=True)
class _Judging:
    """The options that `classify` and `predict` share."""

    model: Annotated[Path, Argument(help="The model: from train for classify, from regress for predict.")]
    maps: Annotated[list[Path], Argument(help="Fields of the kind that the model was trained on.")]
    output: Annotated[Path | None, output_option("OUT.csv|OUT.fits", "Save the verdicts.")] = None
    report: Report = None
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the verdict on the first map.")] = None
    files: Files
    masks: Masks
    job: Job


def classify(
    given: _Judging,
    neighbours: Annotated[bool | None, Option(help=f"{NEIGHBOURS} Default: as in training.")] = None,
) -> None:
    """Classify maps, or each of their cells, with the settings and the mask stored in a model."""
    classifier = _opened(given, "classify")
    if neighbours is not None:
        classifier.set_params(neighbours=neighbours)
    _judge(given, classifier, classifier.classify, "the labels")
    if not classifier.held_out_:
        note(NOT_HELD_OUT)


def predict(
    given: _Judging,
    posterior: Annotated[
        Path | None, Option(metavar="ROOT", help="Save samples of one map's posterior, as a GetDist chain.")
    ] = None,
    derived: Annotated[
        list[str] | None, Option(metavar="NAME=FORMULA", help="Add a parameter to those samples. Repeatable.")
    ] = None,
) -> None:
    """Estimate a model's numbers for maps, or each of their cells, with its settings and its mask."""
    from skyscat.learn.posterior import chain_files, write_chain

    chain = chain_files(posterior) if posterior else []
    regressor = _opened(given, "predict", *chain)
    if derived and not (posterior and all("=" in text for text in derived)):
        raise InputError("--derived takes NAME=FORMULA, and needs --posterior")
    if posterior and (regressor.cells or len(_by_channel(given.maps, regressor, given.files)) > 1):
        raise InputError("--posterior is for one whole map; in Python, `posterior` takes any map and cell")
    formulas = {name.strip(): formula for name, _, formula in (text.partition("=") for text in derived or ())}

    def save_chain(found: "Estimates") -> None:
        if posterior:
            write_chain(posterior, found.posterior(derived=formulas), overwrite=given.job.overwrite)

    _judge(given, regressor, regressor.estimate, "the estimates or their errors", save_chain)
    say_written(*chain)


def _opened(given: _Judging, command: str, *more_outputs: Path) -> Any:
    """Load a model for `command`, and check the other options against it."""
    from skyscat.learn.verdicts import check_output
    from skyscat.results.loading import load

    path, output, files = given.model, given.output, given.files
    given.job.check(given.maps, [path, *given.masks.paths], [output, given.report, *more_outputs], given.plot)
    with job_ranks().together():
        model = load(path)
    if not hasattr(model, "model_"):
        raise InputError(f"{path}: holds coefficients, not a model; make one with skyscat train or regress")
    right = "classify" if hasattr(model, "classes_") else "predict"
    if command != right:
        kind = "a classifier" if right == "classify" else "a regression model"
        raise InputError(f"{path}: is {kind}; use skyscat {right}")
    if (files.nest is not None or files.frame) and not model.grid_.nside:
        raise InputError(f"{path}: is not for HEALPix maps, so --nest, --ring and --frame do not apply")
    if output:
        check_output(output, model.cells)
    return model.set_params(
        missing=files.missing or model.missing, keep_zeros=model.keep_zeros or files.keep_zeros
    )


def _judge(
    given: _Judging,
    model: "SkyModel[Any]",
    method: Callable[..., "Verdicts"],
    results: str,
    save_more: Callable[..., None] | None = None,
) -> None:
    """Apply a `method` of a model, and save and print what it finds. A warning calls that `results`."""
    from skyscat.learn.verdicts import VerdictFile

    output, report, plot, files, job = given.output, given.report, given.plot, given.files, given.job
    seen: dict[str, Any] = {"mask": given.masks.masking(files.nest), "reading": files.reading}
    items = _by_channel(given.maps, model, files)
    world = job_ranks()
    most = max(_SAMPLES_AT_ONCE // (12 * model.cells**2 if model.cells else _FEATURES_AS_SAMPLES), world.size)
    first, doubts = None, []
    with job.running("judging", len(items), output) as runner, ExitStack() as stack:
        file = stack.enter_context(VerdictFile(output, len(items))) if output and not world.rank else None
        parts = runner.in_parts(len(items), most, lambda part, own: method(items[part], runner=own, **seen))
        for verdicts in parts:
            first = first or verdicts
            doubts += _doubts(model, verdicts, results)
            with world.together():
                if file:
                    file.add(verdicts)
            if len(items) <= _MOST_LINES or not output:
                for name, summary in zip(verdicts.names, verdicts.summaries(), strict=True):
                    say(f"{name}: {summary}")
        if world.rank:
            return
        with all_or_none():
            if file:
                file.finish(overwrite=job.overwrite)
            if first and save_more:
                save_more(first)
            if first and (report or plot):
                from skyscat.report.html import MOST_MAPS, write_plot, write_report

                kept = [item for index, item in enumerate(items) if index not in runner.skipped]
                skies = model.measured(kept[: MOST_MAPS if report else 1], **seen)
                if plot:
                    write_plot(plot, model, first, skies[0], overwrite=job.overwrite)
                if report:
                    if len(first.names) < len(kept):
                        doubts.append(f"the report is of the first {len(first.names)} maps of {len(kept)}")
                    titled = list(zip(first.names, skies, strict=False))
                    notes = [with_flags(text) for text in doubts]
                    write_report(report, model, titled, first, warnings=notes, overwrite=job.overwrite)
    for text in doubts:
        note(text)
    say_written(output, report, plot)


def _by_channel(maps: list[Path], model: "SkyModel[Any]", files: Files) -> list[Any]:
    """Group the files of a model that was trained on a file for each channel, unless columns are chosen."""
    in_columns = any(len(reading.fields) > 1 or reading.spin2 for reading in (model.reading_, files.reading))
    names = [name for name, spin in model.spins_.items() for _ in range(1 + bool(spin))]
    if in_columns or len(names) == 1:
        return list(maps)
    if len(maps) % len(names):
        order = ", ".join(f"{name} (Q, U)" if spin else name for name, spin in model.spins_.items())
        raise InputError(f"the model needs {len(names)} files for each map, in the order {order}")
    files_left = iter(maps)
    return [
        {
            name: (next(files_left), next(files_left)) if spin else next(files_left)
            for name, spin in model.spins_.items()
        }
        for _ in range(len(maps) // len(names))
    ]


def _doubts(model: "SkyModel[Any]", verdicts: "Verdicts", results: str) -> list[str]:
    """Say where a verdict rests on less than the held-out score did."""
    from skyscat.learn.verdicts import MANY_UNLIKE
    from skyscat.report.words import causes_of_flags

    nside, found = model.grid_.nside or 0, []

    def note_about(chosen: Iterable[bool], text: str) -> None:
        if names := [name for name, wanted in zip(verdicts.names, chosen, strict=True) if wanted]:
            found.append(f"{listed(names, 1)}: {text}")

    note_about((own > nside for own in verdicts.nsides), f"averaged down to the model's nside {nside}")
    unlike, outside = verdicts.unlike_shares > MANY_UNLIKE, verdicts.outside.ravel()
    warning = f"unlike the training skies, so do not trust {results}"
    note_about(unlike & outside, f"{warning}; {_IF_OUTSIDE}")
    if (otherwise := unlike & ~outside).any():
        cause = causes_of_flags(model, verdicts, int(otherwise.argmax()))[:1]
        note_about(otherwise, "; ".join([warning, *cause, _OTHERWISE]))
    return found
