"""Measure the manual's figures of accuracy. Real maps are read from the folder SKYSCAT_DATA."""

import importlib
import warnings

import typer

from skyscat.errors import Remark

# Each subject's modules list its parts in `PARTS`.
SUBJECTS = {
    "baselines": ["baselines"],
    "class-maps": ["class_maps"],
    "footprints": ["footprints", "traffic"],
    "instrument": ["instrument"],
    "learning": ["learning", "comparison", "lensing"],
    "multiscale": ["multiscale"],
    "polarisation": ["polarisation"],
    "segmentation": ["segmentation"],
    "separation": ["separation"],
    "significance": ["null_tests", "isotropy", "scale_cuts"],
    "statistic": ["statistic", "fill"],
    "synthesis": ["synthesis", "realisation"],
}

app = typer.Typer(help=__doc__, add_completion=False, no_args_is_help=True)
for subject, names in SUBJECTS.items():
    modules = [importlib.import_module(name) for name in names]
    parts = typer.Typer(help="\n\n".join(module.__doc__ for module in modules), no_args_is_help=True)
    for module in modules:
        for part in module.PARTS:
            parts.command()(part)
    app.add_typer(parts, name=subject)

if __name__ == "__main__":
    warnings.simplefilter("ignore", Remark)
    app(prog_name="python benchmarks/measured")
