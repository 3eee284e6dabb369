"""A folder of labelled simulations, with its catalogue."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from skyscat.arrays import PathLike
from skyscat.errors import InputError, check_count
from skyscat.io.drafts import drafts_in
from skyscat.io.output import check_new, write_csv
from skyscat.maps.skymap import Spin2
from skyscat.pipeline.reading import write_map
from skyscat.simulate.gaussian import Sky, gaussian_like
from skyscat.simulate.skies import (
    check_bins,
    check_sky,
    gaussian_sky,
    lognormal_bins,
    lognormal_sky,
    polarised_sky,
)
from skyscat.work.mpi import job_ranks
from skyscat.work.progress import Progress
from skyscat.work.shared import once

CATALOG = "catalog.csv"


class SkyClass(NamedTuple):
    """One class of skies: single maps, or several `bins` of one `correlation`, or `polarised` ones."""

    slope: float
    contrast: float
    gaussian: bool = False
    bins: int = 1
    correlation: float = 0.8
    polarised: bool = False

    @property
    def label(self) -> str:
        """Its name in catalogues and files."""
        kind = "gaussian" if self.gaussian else "lognormal"
        tied = f"_correlation{self.correlation:g}" if self.bins > 1 else ""
        return f"{kind}_slope{abs(self.slope):g}_contrast{self.contrast:g}{tied}"

    def check(self, nside: int) -> None:
        """Refuse a class that cannot be simulated."""
        check_sky(nside, self.slope, self.contrast)
        check_bins(self.bins, self.correlation)
        if self.polarised and self.bins > 1:
            raise InputError("a sky can have `bins=` or be `polarised=True`, but not both")

    def sky(self, nside: int, seed: int, index: int) -> Sky:
        """Simulate one sky, or a dict of its channels, whose random numbers no other one shares."""
        random = np.random.default_rng([seed, index, *self.label.encode()])
        slope, contrast = self.slope, self.contrast
        channels: Sky
        if self.polarised:
            channels = polarised_sky(nside, slope=slope, contrast=contrast, seed=random)
        elif self.bins > 1:
            channels = lognormal_bins(
                nside, self.bins, correlation=self.correlation, slope=slope, contrast=contrast, seed=random
            )
        else:
            make = gaussian_sky if self.gaussian else lognormal_sky
            return make(nside, slope=slope, contrast=contrast, seed=random)
        return gaussian_like(channels, seed=random)[0] if self.gaussian else channels


def _in_single_precision(sky: Any) -> Any:
    if isinstance(sky, Mapping):
        return {name: _in_single_precision(part) for name, part in sky.items()}
    if isinstance(sky, Spin2):
        return Spin2(_in_single_precision(sky.q), _in_single_precision(sky.u))
    single, largest = np.finfo(np.float32), np.fmax.reduce(abs(sky.values))
    fits = single.tiny / single.eps < largest < single.max  # a cube's unit may put it beyond
    return sky.with_values(sky.values.astype(np.float32)) if fits else sky


def write_simulations(
    folder: PathLike,
    classes: Sequence[SkyClass],
    *,
    nside: int,
    count: int,
    seed: int = 0,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Path:
    """Write `count` skies of each class, all or none, and give the path of their catalogue.

    Under MPI the ranks share the skies.
    """
    check_count("the count", count, 1, 10**6)
    check_count("the seed", seed, 0)
    for kind in classes:
        kind.check(nside)
    skies = {f"{kind.label}_{index:04d}.fits": (kind, index) for kind in classes for index in range(count)}

    def sky(name: str) -> Sky:
        kind, index = skies[name]
        return kind.sky(nside, seed, index)

    rows = {name: {"label": kind.label} for name, (kind, _) in skies.items()}
    return write_set(folder, rows, sky, overwrite=overwrite, progress=progress)


def write_set(
    folder: PathLike,
    rows: Mapping[str, Mapping[str, object]],
    sky: Callable[[str], Sky],
    *,
    overwrite: bool,
    progress: Progress | None,
) -> Path:
    """Write the `sky` of each file name, all or none, and a catalogue with its `rows`. Ranks share them."""
    world, target, names = job_ranks(), Path(folder), list(rows)
    with world.together():
        if target.exists() and not target.is_dir():
            raise InputError(f"{target}: is not a folder")
        for name in [CATALOG, *names] if target.exists() else ():
            check_new(target / name, overwrite=overwrite)
    target.mkdir(parents=True, exist_ok=True)
    with drafts_in(target) as drafts:
        with world.together():
            for position in world.share(len(names)):
                write_map(drafts / names[position], _in_single_precision(sky(names[position])))
                if progress:
                    progress(min(position + world.size, len(names)), len(names))
        with world.together():
            for draft in drafts.iterdir():
                draft.replace(target / draft.name)
    header = "path", *next(iter(rows.values()), ["label"])
    lines = [header, *((name, *row.values()) for name, row in rows.items())]
    once(lambda: write_csv(target / CATALOG, lines, overwrite=overwrite))
    return target / CATALOG
