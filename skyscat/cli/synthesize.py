"""``skyscat synthesize``."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from skyscat import parallel
from skyscat.cli import options as o
from skyscat.cli.console import say, stages
from skyscat.errors import InputError, about
from skyscat.io.output import FITS_ENDINGS


def synthesize(
    target: Annotated[Path, Argument(help="A HEALPix map, an image or a series.")],
    output: Annotated[Path, Option("--output", "-o", metavar="OUT.fits", help="Or .npy, if not a sky.")],
    iterations: Annotated[int, Option(help="Of L-BFGS, at the full resolution.")] = 300,
    seed: Annotated[int, Option(help="Another seed gives other fields.")] = 0,
    count: Annotated[int, Option("--count", "-n", help="Realisations: columns, or a leading axis.")] = 1,
    fill_holes: Annotated[bool, Option("--fill-holes", help="Keep the observed pixels.")] = False,
    iso: Annotated[bool, Option("--iso", help="Match only means over orientation.")] = False,
    harmonics: Annotated[int | None, Option(metavar="N", help="Match only N angular harmonics.")] = None,
    history: Annotated[Path | None, Option(metavar="FILE.csv", help="Save the loss at each step.")] = None,
    geometry: Annotated[Literal["healpix", "2d", "1d"] | None, Option(help="Default: the file's.")] = None,
    field: o.Field = None,
    hdu: o.Hdu = None,
    nest: o.Nest = None,
    frame: o.Frame = None,
    nside: o.Nside = None,
    transform: o.Transform = None,
    masks: o.Masks = None,
    cut: o.Cut = None,
    discs: o.Discs = None,
    wavelet: o.Wavelet = None,
    orientations: o.Orientations = 4,
    scales: o.Scales = None,
    kernel_size: o.KernelSize = None,
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N.")] = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Make new fields with a target's scattering covariances, in its units and ordering."""
    from skyscat.covariance.scatcov import ScatCov
    from skyscat.io.images import layout_of
    from skyscat.measuring import Measurement
    from skyscat.observing import MapFile, Treatment

    o.check_files([target], masks or (), [output, history], overwrite=overwrite, skip_bad=False)
    stated = geometry or (None if nest is None else "healpix")
    kind, _ = layout_of(target, hdu=hdu, field=field, geometry=stated)
    endings = (*FITS_ENDINGS, *[".npy"] * (kind != "healpix"))
    if not output.name.endswith(endings):
        raise InputError(f"{output}: must end in one of {', '.join(endings)}")
    scat = ScatCov(
        kind,
        orientations=orientations,
        scales=scales,
        kernel_size=kernel_size,
        wavelet=wavelet,
        device=device,
    )
    masking, treatment = o.masking_of(masks, cut, discs, nest), Treatment(nside, transform=transform)
    measurement = Measurement(scat, masking, treatment, iso=iso, harmonics=harmonics)

    from skyscat.synthesis.files import synthesize_file

    with stages() as stage, about(target):
        file = MapFile(target, field, hdu, nest, frame, nside)
        options = {"iterations": iterations, "seed": seed, "count": count, "fill_holes": fill_holes}
        made = synthesize_file(file, measurement, progress=stage("synthesising"), **options)
    with parallel.world().together(), o.saving():
        if parallel.world().rank == 0:
            made.save(output, overwrite=overwrite)
            if history:
                made.save_histories(history, overwrite=overwrite)
    for index, losses in enumerate(made.histories):
        say(f"realisation {index}: the loss fell from {losses[0]:.3g} to {losses.min():.3g}")
    for path in filter(None, (output, history)):
        say(f"wrote {path}")
