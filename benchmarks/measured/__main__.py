"""Measure the figures of one page of docs/measured/. `PAGE --help` lists the page's parts."""

import importlib
import sys

import typer

PAGES = [
    "baselines",
    "class-maps",
    "footprints",
    "instrument",
    "learning",
    "multiscale",
    "polarisation",
    "segmentation",
    "separation",
    "significance",
    "statistic",
    "synthesis",
]

page, *arguments = sys.argv[1:] or [""]
if page not in PAGES:
    sys.exit(f"usage: python benchmarks/measured PAGE PART\n\n{__doc__}\nPages: {', '.join(PAGES)}")
module = importlib.import_module(page.replace("-", "_"))
app = typer.Typer(add_completion=False, no_args_is_help=True)
app.callback(help=module.__doc__)(lambda: None)  # so that a lone part is named too
for part in module.PARTS:
    app.command()(part)
app(arguments, prog_name=f"python benchmarks/measured {page}")
