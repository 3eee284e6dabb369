"""One map over many ranks.

A team's leader has the map. Each rank takes some of every scale's patches, and is sent only the
pixels that they read. Between two scales, ranks swap the rows of the store along their borders.
Every pixel counts in one patch, so the ranks' sums add up to those of the map.
"""

import contextlib
import dataclasses
import json
import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from skyscat import parallel
from skyscat.arrays import Array
from skyscat.covariance.cascade import Cascade, Input, scatter
from skyscat.geometry.base import Geometry
from skyscat.geometry.footprint import Footprint, PixelList
from skyscat.geometry.sphere import Sphere
from skyscat.kernels.devices import NUMBA
from skyscat.kernels.tables import Patch
from skyscat.parallel import Disbanded, Team

LEAST_PIXELS = 2**21  # of a map that repays the exchanges: one rank takes a tenth of a second

_RUN = 1024  # pixels in a row that are sent together, at most


class _Share:
    """The `Geometry` of one rank: a sphere, less the patches of the others."""

    def __init__(self, sphere: Sphere, team: Team) -> None:
        self._sphere = sphere
        self._team = team

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sphere, name)

    def _own(self, scale: int) -> range:
        """Give this rank's bands, which may be none."""
        count, rank, size = self._sphere.bands(scale), self._team.rank, self._team.size
        return range(count * rank // size, count * (rank + 1) // size)

    def around(self, weights: Array) -> "_Share":
        return self

    def bands(self, scale: int) -> int:
        """Count the patches. A rank that has none repeats another's, to keep in step, and adds nothing."""
        return max(len(self._own(scale)), 1)

    def patch(self, scale: int, band: int) -> Patch:
        own = self._own(scale)
        patch = self._sphere.patch(scale, own.start + band)
        return patch if own else patch._replace(areas=np.zeros_like(patch.areas))

    def pixels(self, scale: int, band: int) -> Array:
        return self._sphere.pixels(scale, self._own(scale).start + band)

    def complete(self, scale: int, stores: Sequence[Array]) -> None:
        wanted, held = np.zeros((2, self._sphere.store_rows(scale)), bool)
        for band in range(self.bands(scale)):
            rows = self.patch(scale, band).sources[:, -1]
            wanted[rows[rows >= 0]] = True
        for band in range(self.bands(scale - 1)):
            down = self.patch(scale - 1, band).down
            assert down
            held[down.rows] = True
        _pass_rows(self._team, stores, wanted & ~held, held & bool(self._own(scale - 1)))

    def fetch(self, arrays: Sequence[Array]) -> None:
        """Fill in the pixels of the leader's `arrays` ``[..., pixel]`` that this rank reads."""
        count = arrays[0].shape[-1]
        run, leads = math.gcd(count, _RUN), self._team.rank == 0
        wanted = np.zeros(count // run, bool)
        for band in range(self.bands(0)):  # the leader too builds its tables meanwhile
            pixels = self.patch(0, band).sources
            if not leads:
                wanted[pixels[pixels >= 0] // run] = True
        runs = [array.reshape(-1, len(wanted), run) for array in arrays]
        _pass_rows(self._team, runs, wanted, np.full_like(wanted, leads))


def _pass_rows(team: Team, arrays: Sequence[Array], wanted: Array, offered: Array) -> None:
    """Fill the `wanted` rows of arrays ``[map, row, ...]`` from the ranks that have `offered` them."""
    packed = team.gather(np.packbits([wanted, offered], axis=1).tobytes())
    wants, offers = np.frombuffer(b"".join(packed), np.uint8).reshape(team.size, 2, -1).swapaxes(0, 1)
    for step in range(1, team.size):
        target, source = (team.rank + step) % team.size, (team.rank - step) % team.size
        going = np.flatnonzero(np.unpackbits(offers[team.rank] & wants[target]))
        coming = np.flatnonzero(np.unpackbits(offers[source] & wants[team.rank]))
        for array in arrays:
            received = np.empty((len(array), len(coming), *array.shape[2:]), array.dtype)
            team.swap(array.take(going, axis=1), target, received, source)
            array[:, coming] = received


def shared_scatter(cascade: Cascade) -> Array:
    """Do `scatter`, with the ranks that assist this one if the map is a large sphere."""
    team, geometry = parallel.own_team(), cascade.geometry
    large = cascade.inputs[0].values.shape[1] >= LEAST_PIXELS
    if team and large and isinstance(geometry, Sphere) and cascade.kernels is NUMBA:
        sphere = geometry if cascade.weights is None else geometry.around(cascade.weights)
        shared = cascade._replace(geometry=dataclasses.replace(sphere, ranks=team.size))
        with contextlib.suppress(Disbanded):  # an assistant has failed, as for lack of memory
            team.gather(_described(shared))
            return _sum_of_shares(shared, team)
    return scatter(cascade)


def assist(team: Team) -> None:
    """Take a share of each of the leader's cascades, until it leaves the team."""
    with contextlib.suppress(Disbanded, MemoryError):
        while True:
            _sum_of_shares(_without_pixels(team.gather(b"")[0]), team)


def _sum_of_shares(cascade: Cascade, team: Team) -> Array:
    share = _Share(cast(Sphere, cascade.geometry), team)
    share.fetch(_pixel_arrays(cascade))
    return team.sum(scatter(cascade._replace(geometry=cast(Geometry, share))))


def _pixel_arrays(cascade: Cascade) -> list[Array]:
    arrays = [values for values, _ in cascade.inputs]
    return arrays if cascade.weights is None else [*arrays, cascade.weights]


def _described(cascade: Cascade) -> bytes:
    """Write all of a cascade but its pixels: a line of JSON, then a footprint's ranges."""
    sphere = cast(Sphere, cascade.geometry)
    options = {field.name: getattr(sphere, field.name) for field in dataclasses.fields(Sphere)}
    header = {
        "sphere": options | {"extent": sphere.extent and [sphere.extent.start, sphere.extent.stop]},
        "divisions": cascade.divisions,
        "pairs": cascade.pairs,
        "spins": cascade.spins,
        "scalings": [scaling.tolist() for _, scaling in cascade.inputs],
        "arrays": [(array.shape, array.dtype.str) for array in _pixel_arrays(cascade)],
    }
    ranges = sphere.listed.packed_ranges if isinstance(sphere, Footprint) else b""
    return json.dumps(header, default=int).encode() + b"\n" + ranges


def _without_pixels(description: bytes) -> Cascade:
    """Make the cascade that was `_described`. Its pixels are zeros, which take no memory until set."""
    line, _, ranges = description.partition(b"\n")
    header = json.loads(line)
    options, scalings = header["sphere"], header["scalings"]
    options["extent"] = options["extent"] and range(*options["extent"])
    sphere = Footprint(**options, listed=PixelList(options["nside"], ranges)) if ranges else Sphere(**options)
    arrays = [np.zeros(shape, dtype) for shape, dtype in header["arrays"]]
    inputs = [Input(values, np.array(scaling)) for values, scaling in zip(arrays, scalings, strict=False)]
    weights = arrays[-1] if len(arrays) > len(inputs) else None
    pairs = tuple(map(tuple, header["pairs"]))
    return Cascade(sphere, NUMBA, header["divisions"], inputs, weights, pairs, tuple(header["spins"]))
