"""Run the examples of docs/regression.md, and draw that page's figure.

python scripts/lensing.py FIGURE.png
"""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import skyscat
from skyscat.report.figures import colours, deliver
from skyscat.report.sky import mollweide

PAGE = Path(__file__).parents[1] / "docs" / "regression.md"
UNSEEN_SURVEYS = 40


def run_page() -> SimpleNamespace:
    """Give what the page's examples define."""
    names: dict[str, object] = {}
    for block in re.findall(r"^```python\n(.*?)^```", PAGE.read_text("utf-8"), re.M | re.S):
        exec(block, names)
    return SimpleNamespace(**names)


def draw_modes(axes: Axes, page: SimpleNamespace) -> None:
    noise = skyscat.Spin2(*(page.observed(0 * page.footprint.values) for _ in range(2)))
    modes, floor = (page.scat(own, mask=page.footprint).iso_mean() for own in (page.shear, noise))
    ell = modes.multipoles
    for name, colour in zip("EB", colours(2), strict=True):
        axes.semilogy(ell, modes[name].S2, "o-", color=colour, label=name)
    axes.semilogy(ell, floor["B"].S2, "--", color="0.4", label="shape noise")
    axes.set(title="power of the shear", xlabel="multipole ℓ", ylabel="S2")
    axes.legend()


def draw_estimates(panels: list[Axes], page: SimpleNamespace) -> None:
    truth = page.random.uniform(page.labels.min(axis=0), page.labels.max(axis=0), (UNSEEN_SURVEYS, 2))
    found = page.model.estimate([page.survey(*label) for label in truth])
    columns = zip(panels, found.targets, truth.T, found.values.T, found.errors.T, strict=True)
    for axes, name, true, values, errors in columns:
        axes.axline((true[0], true[0]), slope=1, color="0.4", linewidth=0.8)
        axes.errorbar(true, values, errors, fmt="o", markersize=3, linewidth=0.8, color=colours(1)[0])
        axes.set(title=f"{name} of unseen surveys", xlabel="truth", ylabel="estimate")


def main(path: str) -> None:
    page = run_page()

    def draw(figure: Figure) -> None:
        figure.set_size_inches(8.5, 7)
        sky, modes, *estimates = figure.subplots(2, 2).flat
        kappa = page.data["bin3"]
        seen = kappa.with_values(np.where(page.footprint.values > 0, kappa.values, np.nan))
        mollweide(sky, seen, "convergence of the third bin", coordinates=False)
        draw_modes(modes, page)
        draw_estimates(estimates, page)

    deliver(draw, path, overwrite=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
