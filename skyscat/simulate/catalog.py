"""A folder of labelled simulations, with its catalogue."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from skyscat import parallel
from skyscat.arrays import PathLike
from skyscat.errors import InputError, about, check_count
from skyscat.io.maps import write_map
from skyscat.io.output import check_new, write_csv
from skyscat.io.skymap import SkyMap
from skyscat.simulate.skies import check_sky, gaussian_sky, lognormal_sky

CATALOG = "catalog.csv"


class SkyClass(NamedTuple):
    """One class of skies."""

    slope: float
    contrast: float
    gaussian: bool = False

    @property
    def label(self) -> str:
        """Its name in catalogues and files."""
        kind = "gaussian" if self.gaussian else "lognormal"
        return f"{kind}_slope{abs(self.slope):g}_contrast{self.contrast:g}"

    def sky(self, nside: int, seed: int, index: int) -> SkyMap:
        """Simulate one sky, whose random numbers no other class, seed or index shares."""
        make = gaussian_sky if self.gaussian else lognormal_sky
        return make(nside, slope=self.slope, contrast=self.contrast, seed=[seed, index, *self.label.encode()])


def write_simulations(
    folder: PathLike,
    classes: Sequence[SkyClass],
    *,
    nside: int,
    count: int,
    seed: int = 0,
    overwrite: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Path:
    """Write `count` skies of each class, all or none, and give the path of their catalogue.

    Under MPI the ranks share the skies.
    """
    world, target = parallel.world(), Path(folder)
    check_count("the count", count, 1, 10**6)
    check_count("the seed", seed, 0)
    for kind in classes:
        check_sky(nside, kind.slope, kind.contrast)
    skies = {f"{kind.label}_{index:04d}.fits": (kind, index) for kind in classes for index in range(count)}
    names = list(skies)
    with world.together(), about(target):
        if target.exists() and not target.is_dir():
            raise InputError("is not a folder")
        for name in [CATALOG, *names] if target.exists() else ():
            check_new(target / name, overwrite=overwrite)
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".skyscat-", dir=target) as drafts:
        with world.together():
            for position in world.share(len(names)):
                kind, index = skies[names[position]]
                sky = kind.sky(nside, seed, index)
                write_map(Path(drafts, names[position]), sky.with_values(sky.values.astype(np.float32)))
                if progress:
                    progress(min(position + world.size, len(names)), len(names))
        with world.together():
            for draft in Path(drafts).iterdir():
                draft.replace(target / draft.name)
    with world.together():
        if world.rank == 0:
            rows = [(name, kind.label) for name, (kind, _) in skies.items()]
            write_csv(target / CATALOG, [("path", "label"), *rows], overwrite=overwrite)
    return target / CATALOG
