"""From a catalogue of cubes to one of skies, as observers inside those cubes see them."""

import contextlib
import functools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from skyscat.arrays import Array, PathLike
from skyscat.errors import InputError, about, check_choice, check_count
from skyscat.io.catalog import other_columns, read_catalog
from skyscat.maps.skymap import SkyMap
from skyscat.pipeline.images import read_cube
from skyscat.simulate.catalog import CATALOG, write_set
from skyscat.simulate.cubes import column_sky, shell_sky
from skyscat.sphere import healpix
from skyscat.work.mpi import job_ranks
from skyscat.work.progress import Progress

_GOLDEN = (math.sqrt(5) - 1) / 2  # any number of its multiples fill a range evenly


def write_views(
    folder: PathLike,
    catalog: PathLike,
    *,
    view: str = "shell",
    distance: float | Sequence[float] | None = None,
    count: int = 20,
    nside: int | None = None,
    field: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Path:
    """Write the skies of observers who stand and face at random in periodic cubes, all or none.

    Under MPI the ranks share the skies.

    Parameters
    ----------
    folder
        For the skies and their ``catalog.csv``, which keeps each cube's columns and adds ``distance``.
        A cube without a group is one of its own.
    catalog
        A catalogue of cubes.
    view
        "shell" for `shell_sky`, or "column" for `column_sky`.
    distance
        Their radius in voxels, or a range that is filled evenly in the logarithm. Default: half of the box.
    count
        Skies of each cube.
    nside
        Default: that whose pixels are nearest to a voxel, in the middle of the range.
    field
        The array of each file. Default: "density", or the only one.
    seed, overwrite, progress
        Another seed gives other observers; whether files may be replaced; called with (done, total).

    Returns
    -------
    Path
        The new catalogue.

    Examples
    --------
    >>> np.save("box.npy", np.random.default_rng(0).lognormal(size=(16, 16, 16)))
    >>> np.savetxt("cubes.csv", ["path,label", "box.npy,calm"], fmt="%s")
    >>> listed = skyscat.simulate.write_views("views", "cubes.csv", distance=(6, 10), count=2)
    >>> skyscat.read_catalog(listed).labels
    ['calm', 'calm']

    """
    from scipy.spatial.transform import Rotation

    check_choice("the view", view, ("shell", "column"))
    check_count("the count", count, 1, 10**6)
    check_count("the seed", seed, 0)
    with job_ranks().together():
        cubes, others = read_catalog(catalog, label=()), other_columns(catalog)
        paths = [path for path in cubes.paths if isinstance(path, Path)]
        if len(paths) < len(cubes.paths) or any(cubes.masks):
            raise InputError(f"{catalog}: each row must name one cube, without channels or a mask")
        if Path(catalog).resolve() == Path(folder, CATALOG).resolve():
            raise InputError(f"{catalog}: would be replaced by the catalogue of skies; choose another folder")
        for path in paths:
            with about(path):
                path.stat()  # before the work on those that precede it
        cube_at = functools.lru_cache(maxsize=1)(functools.partial(_read, field=field))
        low, high = _range(min(cube_at(paths[0]).shape) / 2 if distance is None else distance)
    if nside is None:
        nside = 2 ** max(round(math.log2(math.sqrt(low * high) * healpix.resolution(1))), 0)
    healpix.check_nside(nside)

    rows, observers = {}, {}
    first_row: dict[Path, int] = {}  # a cube that is listed twice is still one group
    for number, (path, group) in enumerate(zip(paths, cubes.groups, strict=True)):
        first = np.random.default_rng([seed, number]).random()
        own_group = f"cube {first_row.setdefault(path.resolve(), number)}"
        kept = {f"cube {title}" if title == "distance" else title: c for title, c in others[number].items()}
        for index in range(count):
            radius = float(f"{low * (high / low) ** ((first + index * _GOLDEN) % 1):.6g}")
            name = f"{number:03d}_{path.stem}_{index:04d}.fits"
            rows[name] = {**kept, "group": group or own_group, "distance": radius}
            observers[name] = path, radius, [seed, number, index + 1]

    def sky(name: str) -> SkyMap:
        path, radius, entropy = observers[name]
        cube, random = cube_at(path), np.random.default_rng(entropy)
        centre, rotation = random.uniform(0, cube.shape[::-1]), Rotation.from_quat(random.normal(size=4))
        look = shell_sky if view == "shell" else column_sky
        return look(cube, nside, radius, centre=centre, rotation=rotation.as_matrix())

    return write_set(folder, rows, sky, overwrite=overwrite, progress=progress)


def _range(distance: float | Sequence[float]) -> tuple[float, float]:
    ends = np.ravel(distance)
    if ends.dtype.kind not in "iuf" or len(ends) not in (1, 2) or not 0 < ends[0] <= ends[-1] < math.inf:
        raise InputError(f"the distance must be positive, or a range from low to high, not {distance!r}")
    return float(ends[0]), float(ends[-1])


def _read(path: Path, field: str | None) -> Array:
    """Read the `field`, or else the density if the file has an array of that name."""
    if field is None:
        with contextlib.suppress(InputError):
            return read_cube(path, field="density")
    return read_cube(path, field=field)
