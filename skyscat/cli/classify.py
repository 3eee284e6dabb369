"""``skyscat classify`` and ``predict``."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from skyscat.cli.console import note, say, say_written, with_flags
from skyscat.cli.job import Job
from skyscat.cli.learn import NEIGHBOURS, NOT_HELD_OUT, Report
from skyscat.cli.options import Files, Masks
from skyscat.errors import InputError
from skyscat.io.output import all_or_none
from skyscat.work.mpi import job_ranks

if TYPE_CHECKING:
    from skyscat.learn.model import SkyModel
    from skyscat.learn.regressor import Estimates
    from skyscat.learn.verdicts import Verdicts

_MOST_LINES = 50
_SAMPLES_AT_ONCE = 2**21  # cells whose verdicts are held before they are written: about 100 MB
_FEATURES_AS_SAMPLES = 32  # a whole map's features take the memory of so many

Maps = Annotated[list[Path], Argument(help="Fields of the kind that the model was trained on.")]
Plot = Annotated[Path | None, Option(metavar="FILE", help="Draw the verdict on the first map.")]


def classify(
    model: Annotated[Path, Argument(help="A model from skyscat train.")],
    maps: Maps,
    *,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="OUT.csv|OUT.fits", help="Save the classes and probabilities."),
    ] = None,
    report: Report = None,
    plot: Plot = None,
    neighbours: Annotated[bool | None, Option(help=f"{NEIGHBOURS} Default: as in training.")] = None,
    files: Files,
    masks: Masks,
    job: Job,
) -> None:
    """Classify maps, or each of their cells, with the settings and the mask stored in a model."""
    job.check(maps, [model, *masks.paths], [output, report, plot])
    classifier = _opened(model, "classify", output, files)
    if neighbours is not None:
        classifier.set_params(neighbours=neighbours)
    doubt = "do not trust the labels; a class may be missing"
    _judge(classifier, classifier.classify, maps, (output, report, plot), files, masks, job, doubt)
    if not classifier.held_out_:
        note(NOT_HELD_OUT)


def predict(
    model: Annotated[Path, Argument(help="A model from skyscat regress.")],
    maps: Maps,
    *,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="OUT.csv|OUT.fits", help="Save the estimates and their errors."),
    ] = None,
    report: Report = None,
    plot: Plot = None,
    posterior: Annotated[
        Path | None, Option(metavar="ROOT", help="Save samples of one map's posterior, as a GetDist chain.")
    ] = None,
    derived: Annotated[
        list[str] | None, Option(metavar="NAME=FORMULA", help="Add a parameter to those samples. Repeatable.")
    ] = None,
    files: Files,
    masks: Masks,
    job: Job,
) -> None:
    """Estimate a model's numbers for maps, or each of their cells, with its settings and its mask."""
    from skyscat.learn.posterior import chain_files, write_chain

    chain = chain_files(posterior) if posterior else []
    job.check(maps, [model, *masks.paths], [output, report, plot, *chain])
    regressor = _opened(model, "predict", output, files)
    if derived and not (posterior and all("=" in text for text in derived)):
        raise InputError("--derived takes NAME=FORMULA, and needs --posterior")
    if posterior and (regressor.cells or len(_by_channel(maps, regressor, files)) > 1):
        raise InputError("--posterior is for one whole map; in Python, `posterior` takes any map and cell")
    formulas = {name.strip(): formula for name, _, formula in (text.partition("=") for text in derived or ())}
    doubt = "do not trust the estimates or their errors; the labels may be too narrow"

    def save_chain(found: "Estimates") -> None:
        if posterior:
            write_chain(posterior, found.posterior(derived=formulas), overwrite=job.overwrite)

    _judge(regressor, regressor.estimate, maps, (output, report, plot), files, masks, job, doubt, save_chain)
    say_written(*chain)


def _opened(path: Path, command: str, output: Path | None, files: Files) -> Any:
    """Load a model for `command`, and check the other options against it."""
    from skyscat.learn.verdicts import check_output
    from skyscat.results.loading import load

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
    model: "SkyModel[Any]",
    method: Callable[..., "Verdicts"],
    maps: list[Path],
    outputs: tuple[Path | None, Path | None, Path | None],
    files: Files,
    masks: Masks,
    job: Job,
    doubt: str,
    save_more: Callable[..., None] | None = None,
) -> None:
    """Apply a `method` of a model, and save and print what it finds. `doubt` is the advice for novel maps."""
    from skyscat.learn.verdicts import VerdictFile

    output, report, plot = outputs
    if plot:
        from skyscat.report.figures import check_format

        check_format(plot)
    given: dict[str, Any] = {"mask": masks.masking(files.nest), "reading": files.reading}
    items = _by_channel(maps, model, files)
    world = job_ranks()
    most = max(_SAMPLES_AT_ONCE // (12 * model.cells**2 if model.cells else _FEATURES_AS_SAMPLES), world.size)
    first, doubts = None, []
    with job.running("judging", len(items), output) as runner, ExitStack() as stack:
        file = stack.enter_context(VerdictFile(output, len(items))) if output and not world.rank else None
        parts = runner.in_parts(len(items), most, lambda part, own: method(items[part], runner=own, **given))
        for verdicts in parts:
            first = first or verdicts
            doubts += _doubts(model, verdicts, doubt)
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
                skies = model.measured(kept[: MOST_MAPS if report else 1], **given)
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
    say_written(*outputs)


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


def _doubts(model: "SkyModel[Any]", verdicts: "Verdicts", doubt: str) -> list[str]:
    """Say where a verdict rests on less than the held-out score did."""
    from skyscat.learn.verdicts import MANY_UNLIKE

    nside, found = model.grid_.nside or 0, []

    def note_about(chosen: Iterable[bool], text: str) -> None:
        if names := [name for name, wanted in zip(verdicts.names, chosen, strict=True) if wanted]:
            found.append(f"{names[0]}{f' and {len(names) - 1} more' if names[1:] else ''}: {text}")

    note_about((own > nside for own in verdicts.nsides), f"averaged down to the model's nside {nside}")
    advice = "the model may need a range for --beam or --noise, or --min-scale"
    note_about(verdicts.unlike_shares > MANY_UNLIKE, f"unlike the training skies, so {doubt}, or {advice}")
    return found
