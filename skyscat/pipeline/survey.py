"""One way from a list of maps to what is known of each: read, mask, treat, measure, keep.

A `Survey` says how its maps are read, masked and treated, and gives an `Observation` of each.
"""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from skyscat.arrays import Array, Json, Shape
from skyscat.errors import InputError, about
from skyscat.maps.fields import AXES, CROSS, Field, Grid
from skyscat.maps.skymap import SkyMap, Spin2
from skyscat.pipeline.inputs import joined, unmasked_field, without_gaps
from skyscat.pipeline.observing import (
    MapFile,
    Masking,
    Source,
    Treatment,
    as_source,
    content_of,
    opened,
    record_of,
    unit_in,
)
from skyscat.pipeline.values import RanksFor, unshared
from skyscat.sphere import healpix
from skyscat.work import ranks
from skyscat.work.mpi import job_ranks
from skyscat.work.runner import digest, first_good
from skyscat.work.threads import use_own_cores

Sources: TypeAlias = dict[str, tuple[Source, ...]]  # each channel's components; "" names a lone field


@dataclass(frozen=True)
class Reading:
    """How the files of a survey are read.

    Attributes
    ----------
    fields
        The columns, arrays or planes. Several make channels; none leaves the choice to the file.
    spin2
        Pairs of them that are Q and U.
    hdu, nest, frame
        As for `read_map`. `nest` is also the ordering of bare arrays.

    """

    fields: tuple[str | int, ...] = ()
    spin2: tuple[tuple[str | int, str | int], ...] = ()
    hdu: str | int | None = None
    nest: bool | None = None
    frame: str | None = None

    def sources(self, item: object, geometry: str, nside: int | None = None) -> Sources:
        """Say where each channel of one map comes from. `nside` serves a file that has none of its own."""
        if isinstance(item, str | os.PathLike):
            return self._columns(MapFile(item, None, self.hdu, self.nest, self.frame, nside))
        if isinstance(item, Mapping):
            return {name: self._components(part, geometry, nside) for name, part in item.items()}
        return {"": self._components(item, geometry, nside)}

    def _columns(self, file: MapFile) -> Sources:
        if len(self.fields) < 2 and not self.spin2:
            return {"": (dataclasses.replace(file, field=next(iter(self.fields), None)),)}
        found: Sources = {str(field): (dataclasses.replace(file, field=field),) for field in self.fields}
        for q, u in self.spin2:
            name = "P" if len(self.spin2) == 1 else str(q)
            found[name] = (
                dataclasses.replace(file, field=q, stokes="Q"),
                dataclasses.replace(file, field=u, stokes="U"),
            )
        if len(found) < len(self.fields) + len(self.spin2):
            raise InputError("a field is chosen twice")
        return found

    def _components(self, item: object, geometry: str, nside: int | None) -> tuple[Source, ...]:
        """Take one scalar, a `Spin2`, or a pair of files for Q and U."""
        parts = list(_leaves(item))
        if len(parts) > 2 or isinstance(item, Mapping):
            raise InputError("a channel is one field, or a pair for Q and U")
        found = []
        for part, stokes in zip(parts, ("Q", "U") if len(parts) > 1 else (None,), strict=True):
            if isinstance(part, str | os.PathLike):
                if len(self.fields) > 1 or self.spin2:
                    raise InputError("has a file for each channel, so only one `field=` can be chosen")
                part = MapFile(part, next(iter(self.fields), None), self.hdu, self.nest, self.frame)
            if isinstance(part, MapFile):  # a copy, so that the file is hashed as it is now
                part = dataclasses.replace(part, nside=part.nside or nside, stokes=stokes)
            found.append(as_source(part, self.nest, "it", geometry))
        return tuple(found)


def is_one_map(maps: Any, geometry: str = "healpix") -> bool:
    """Tell one field, or one dict of channels, from a sequence of them."""
    if isinstance(maps, SkyMap | Spin2 | Mapping | MapFile | Masking | str | os.PathLike):
        return True
    for _ in range(AXES[geometry]):
        if isinstance(maps, str | bytes) or not hasattr(maps, "__len__") or not len(maps):
            return False
        maps = next(iter(maps))
    return isinstance(maps, int | float | np.number | np.bool_) or getattr(maps, "ndim", None) == 0


def as_masking(mask: object, nest: bool | None, geometry: str = "healpix") -> Masking:
    """Accept None, a `Masking`, or whatever `as_source` does."""
    if isinstance(mask, Masking):
        return mask
    return Masking(() if mask is None else (as_source(mask, nest, "the mask", geometry),))


@dataclass(frozen=True)
class Survey:
    """Maps, series, images or cubes, and what is done to each before it is measured.

    Attributes
    ----------
    maps
        Each is a path, a `MapFile`, a `SkyMap`, an array, a `Spin2`, or a dict of those by channel.
    shared
        The masks of all the maps.
    masks
        For each map, its own mask, a dict of them by channel, or None.
    shape
        That which every field must have once it is averaged down, if it has been fixed.
    resamples
        Whether a finer map is brought to the treatment's nside, or refused.

    """

    maps: Sequence[object]
    geometry: str = "healpix"
    reading: Reading = Reading()
    shared: tuple[Masking, ...] = ()
    masks: Sequence[object] | None = None
    treatment: Treatment = Treatment()
    keep_zeros: bool = False
    shape: Shape | None = None
    resamples: bool = True

    def __post_init__(self) -> None:
        if not len(self.maps):
            raise InputError("there are no maps")
        if self.masks is not None and len(self.masks) != len(self.maps):
            raise InputError(f"there are {len(self.maps)} maps and {len(self.masks)} masks")
        if self.geometry != "healpix":
            self.treatment.check_flat()
            for masking in self.shared:
                masking.check_flat()

    def __len__(self) -> int:
        return len(self.maps)

    def __getitem__(self, index: int) -> "Observation":
        return Observation(self, index)

    def name(self, index: int) -> str:
        """Name a map by its file, or else by its position."""
        first = next(_leaves(self.maps[index]))
        if isinstance(first, str | os.PathLike):
            first = MapFile(first)
        return str(first) if isinstance(first, MapFile) else f"map {index}"

    def signature(self) -> str:
        """Give a quick digest of the list, from the names of files and a sample of each array."""
        leaves = (leaf for item in self.maps for leaf in _leaves(item))
        arrays = (leaf.listed if isinstance(leaf, SkyMap) else leaf for leaf in leaves)
        return digest(
            *(_rounded(a.flat[:: a.size // 64 + 1]) if isinstance(a, np.ndarray) else str(a) for a in arrays)
        )

    def first(self, skip_bad: bool = False) -> Field:
        """Give the first map that can be read, under the masks that all share, and averaged down."""
        unfixed = dataclasses.replace(self, masks=None, shape=None, resamples=True)
        return first_good(lambda index: unfixed[index].masked(), len(self), skip_bad)

    def first_units(self, skip_bad: bool = False) -> dict[str, str | None]:
        """Give the unit of each channel of the first map that can be read."""

        def units(index: int) -> dict[str, str | None]:
            return {name: unit_in(parts[0]) for name, parts in self[index].sources.items()}

        with job_ranks().together():
            return first_good(units, len(self), skip_bad) if self.geometry == "healpix" else {}

    def on_grid_of(self, first: Field) -> "Survey":
        """Fix the shape by the `first` field. Maps are brought only to an nside that the user chose."""
        treatment = dataclasses.replace(self.treatment, nside=first.grid.nside)
        chosen = self.treatment.nside is not None
        return dataclasses.replace(self, treatment=treatment, shape=first.grid.shape, resamples=chosen)

    def in_units(self, units: Mapping[str, str | None]) -> "Survey":
        """Convert each channel to its unit, where it has one, and refuse a map that does not convert."""
        stated = tuple((name, unit) for name, unit in units.items() if unit)
        return dataclasses.replace(self, treatment=dataclasses.replace(self.treatment, units=stated))


class Observation:
    """One map of a survey. Nothing is read until it is asked for.

    Attributes
    ----------
    name
        Its file, or its position.
    grids
        After `masked`: the grid that each channel came on.

    """

    def __init__(self, survey: Survey, index: int) -> None:
        self.survey = survey
        self.name = survey.name(index)
        self.grids: dict[str, Grid] = {}
        own = None if survey.masks is None else survey.masks[index]
        with about(self.name):
            self.sources = survey.reading.sources(survey.maps[index], survey.geometry, survey.treatment.nside)
            masks = own if isinstance(own, Mapping) else dict.fromkeys(self.sources, own)
            if unknown := masks.keys() - self.sources.keys():
                raise InputError(f"has a mask for {min(unknown)}, which is not among its channels")
            distinct = {
                id(m): as_masking(m, survey.reading.nest, survey.geometry) for m in (None, *masks.values())
            }
            self._maskings = {name: distinct[id(masks.get(name))] for name in self.sources}

    @functools.cached_property
    def content(self) -> str:
        """A digest of the map."""
        contents = [content_of(source) for sources in self.sources.values() for source in sources]
        return (
            contents[0]
            if list(self.sources) == [""] and len(contents) == 1
            else digest(list(self.sources), contents)
        )

    def key(self) -> str:
        """Give a digest of everything that `observed` depends on."""
        survey = self.survey
        masks = [masking.key for masking in (*survey.shared, *self._maskings.values())]
        return digest(
            self.content, masks, survey.treatment, survey.keep_zeros, survey.shape, survey.resamples
        )

    def record(self) -> Json:
        """Describe the map and its own masks, as results and models keep them."""
        records = {}
        for name, sources in self.sources.items():
            records[name] = record_of(sources[0]) | ({"u": record_of(sources[1])} if len(sources) > 1 else {})
            if self._maskings[name].parts:
                records[name]["mask"] = self._maskings[name].record()
            origin = self.grids[name].origin if name in self.grids else None
            if origin and origin.column:
                records[name] |= {"column": origin.column, "passed_over": origin.passed_over}
        if tuple(records) == CROSS:
            return records[CROSS[0]] | {"cross": records[CROSS[1]]}
        return records.get("", {"path": self.name, "channels": records})

    def masked(self, *, in_parts: bool = False) -> Field:
        """Read the map, mask it, and average it down: all that comes before a beam or noise.

        With `in_parts`, each rank of a team reads only its part of a large sky. Unless averaging down
        has made it small, that part is all that the rank gets: see `Grid.ranks`.
        """
        coarsest = self.survey.treatment.nside or ranks.DEALT_NSIDE
        shared = in_parts and coarsest >= ranks.DEALT_NSIDE
        ranks_for = (lambda nside: ranks.team_for(healpix.count(nside))) if shared else unshared
        with about(self.name):
            field = joined([self._channel(name, ranks_for) for name in self.sources])
            return field.gathered() if field.grid.shape[0] < ranks.LEAST_PIXELS else field

    def observed(self, *, in_parts: bool = False) -> Field:
        """Give the field that is measured: `masked`, and with the survey's beam, noise and transform."""
        treatment = self.survey.treatment
        field = self.masked(in_parts=in_parts and not treatment.noise)
        with about(self.name):
            return treatment.observed(field, seed_of(field) if treatment.noise else 0)

    @contextmanager
    def hashing(self) -> Iterator[None]:
        """Work out the digests of large files meanwhile, on a thread of their own."""
        maskings = (*self.survey.shared, *self._maskings.values())
        masks = (part for masking in maskings for part in masking.parts)
        sources = (*itertools.chain(*self.sources.values()), *masks)
        large = [source for source in sources if isinstance(source, MapFile) and source.is_large]
        with ThreadPoolExecutor(1, initializer=use_own_cores) as thread:
            for file in large:
                thread.submit(getattr, file, "sha256")  # whoever asks for it next meets any error
            yield

    def _channel(self, name: str, ranks_for: RanksFor) -> Field:
        survey, sources = self.survey, self.sources[name]
        with about(sources[0] if isinstance(sources[0], MapFile) else self.name):
            components = [opened(source, survey.geometry, ranks_for) for source in sources]
            field = unmasked_field(name, components, survey.geometry, True)
            self.grids[name] = field.grid
            self._check_grid(field)
            frame = next(iter(self.grids.values())).frame  # the first channel's
            for masking in (*survey.shared, self._maskings[name]):
                field = field.masked(masking.on(field.grid, frame))
            return survey.treatment.resampled(without_gaps(field, keep_zeros=survey.keep_zeros))

    def _check_grid(self, field: Field) -> None:
        survey, own, wanted = self.survey, field.grid.nside, self.survey.treatment.nside
        if own is None and survey.shape not in (None, field.grid.shape):
            raise InputError(
                f"has the shape {field.grid.shape} where training has {survey.shape}; "
                "features depend on the size, so cut all fields to one"
            )
        if own and wanted and own != wanted and not survey.resamples:
            raise InputError(f"has nside {own} where the first map has {wanted}; choose one with `nside=`")
        if own and wanted and own < wanted and survey.shape:
            raise InputError(f"has nside {own}, too coarse for a model of nside {wanted}")


def _leaves(item: object) -> Iterator[object]:
    """Yield the files and arrays of one map."""
    if isinstance(item, Mapping):
        for part in item.values():
            yield from _leaves(part)
    elif isinstance(item, Spin2):
        yield from (item.q, item.u)
    elif isinstance(item, tuple) and item and isinstance(item[0], str | os.PathLike | MapFile):
        yield from item
    else:
        yield item


def _rounded(values: Array) -> Array:
    """Keep the leading digits: a map that two processes compute may differ in its last bits."""
    return np.asarray(np.frexp(values)[0], np.float32) if values.dtype.kind == "f" else values


def seed_of(field: Field) -> int:
    """Give each map noise of its own, whatever its place in a list and whatever its mask hides."""
    seen = (
        _rounded(values[channel.footprint > 0]) for channel in field.channels for values in channel.components
    )
    return int(digest(*seen)[:16], 16)
