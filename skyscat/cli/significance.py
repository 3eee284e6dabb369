"""``skyscat test``."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from skyscat.cli.console import say, say_written
from skyscat.cli.job import Job
from skyscat.cli.options import Cells, Describing, Inputs, Lmax, output_option, parameters_of
from skyscat.errors import InputError
from skyscat.io.output import FITS_ENDINGS, all_or_none
from skyscat.work.shared import once


def test(
    sky: Annotated[Path, Argument(metavar="MAP", help="The map to test; or an image, with simulations.")],
    more: Annotated[list[Path] | None, Argument(metavar="--against SIM", hidden=True)] = None,
    against: Annotated[
        list[Path] | None,
        Option(metavar="SIM...", help="Simulations to compare it with. Default: Gaussian skies."),
    ] = None,
    output: Annotated[Path | None, output_option("FILE.csv", "Save each feature's deviation.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the verdict.")] = None,
    cells: Cells = None,
    where: Annotated[
        Path | None, Option(metavar="FILE.fits", help="With --cells: save the map of their p-values.")
    ] = None,
    lmax: Lmax = None,
    draws: Annotated[int | None, Option(help="Number of Gaussian skies. Default: 200.")] = None,
    noise: Annotated[
        Path | None, Option(metavar="FILE", help="A map of the noise's deviation, for the Gaussian skies.")
    ] = None,
    seed: Annotated[int, Option(help="Another seed gives other Gaussian skies.")] = 0,
    *,
    inputs: Inputs,
    describing: Describing,
    job: Job,
) -> None:
    """Test whether a map differs from Gaussian skies, or from simulations."""
    from skyscat.significance.draws import TRIALS
    from skyscat.significance.null_tests import DRAWS, compare_with_null

    if more and not against:
        raise InputError("this tests one map; put --against before its simulations")
    simulations = [*(against or ()), *(more or ())]
    if simulations == [Path("gaussian")]:
        simulations = []
    if job.skip_bad and not simulations:
        raise InputError("--skip-bad is for the files of --against")
    if output and output.suffix.lower() != ".csv":
        raise InputError(f"{output}: the deviations are saved as CSV; use the ending .csv")
    if where and not (cells and where.name.lower().endswith(FITS_ENDINGS)):
        raise InputError("--where needs --cells, and the ending .fits")
    job.check(simulations, [sky, *inputs.masks.paths, noise], [output, where], plot)
    descriptor = describing.built(inputs.layout([sky]), sky, stated=bool(inputs.geometry))
    if "amplitude" in descriptor.get_params().keys() - parameters_of(describing.settings).keys():
        descriptor.set_params(amplitude=True)  # as in `null_test`, so that a wrong level is seen too
    survey = inputs.survey([sky], descriptor.geometry)
    count = len(simulations) or (draws or DRAWS) + TRIALS
    options: dict[str, Any] = {"draws": draws, "cells": cells, "lmax": lmax, "noise": noise, "seed": seed}

    @all_or_none()
    def save() -> None:
        if output:
            verdict.save(output, overwrite=job.overwrite)
        if plot:
            verdict.plot(plot, overwrite=job.overwrite)
        if where and verdict.where is not None:
            verdict.where.save(where, overwrite=job.overwrite)

    with job.running("null skies", count, output or plot or where or sky) as runner:
        verdict = compare_with_null(survey, simulations or None, descriptor, runner, **options)
        once(save)
    wavelengths = verdict.features.groupby("scale")["wavelength"].first().map("{:.3g}".format)
    table = verdict.deviations.rename(columns=wavelengths).rename_axis(index=None, columns=None)
    say(f"Deviations from the {verdict.against}, by family and wavelength ({verdict.length_unit}):")
    say(table.to_string(float_format="{:+z.1f}".format, na_rep=""))
    say(verdict.summary())
    say_written(output, plot, where)
