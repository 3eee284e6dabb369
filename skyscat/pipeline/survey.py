"""The door: the one sequence by which any map, in any form, becomes the `Field` that is measured.

A `Survey` says what is done to each map of a list, and an `Observation` does it to one: name the channels,
read, mask, settle the fill, convert units, average down, join the channels, transform. `as_field` is the
same for the arguments of one call.
"""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np

from skyscat.arrays import Array, Json, Shape, as_numpy
from skyscat.errors import InputError, about, check_choice
from skyscat.maps.combining import joined, on_pixel_axes, stacked
from skyscat.maps.fields import AXES, Field
from skyscat.maps.fill import KEEP_ALL, UNSTATED, Fill, without_fill
from skyscat.maps.grid import Grid
from skyscat.maps.projections import check_pixel_size
from skyscat.maps.skymap import SkyMap, Spin2
from skyscat.pipeline.files import Label, MapFile
from skyscat.pipeline.masking import Masking, as_masking, once_each
from skyscat.pipeline.skies import unshared
from skyscat.pipeline.sources import FieldLike, MaskLike, Opener, Reading, content_of, label_of, record_of
from skyscat.pipeline.treatment import Treatment
from skyscat.sphere import healpix
from skyscat.work import ranks
from skyscat.work.digests import digest
from skyscat.work.mpi import job_ranks
from skyscat.work.runner import first_good

_SIGNATURE_VALUES = 64  # of each array: enough to show that two ranks were given different maps


def as_field(
    data: FieldLike, geometry: str, *, mask: MaskLike = None, nest: bool | None = None, fill: Fill = UNSTATED
) -> Field:
    """Check what a user passes to a descriptor of some `geometry`, and bring it all to one grid.

    `data` is an array or a tensor with any leading axes, a `SkyMap`, a path or a `Spin2`; a dict of those; or
    a list of any of them. `mask` has the same forms. `nest` is the ordering of whatever states none.
    """
    if isinstance(data, Field):
        if mask is not None or data.grid.geometry != geometry:
            raise InputError(f'a Field has its own mask, and this one is "{data.grid.geometry}"')
        return data
    return observation_of(data, geometry, mask, nest, fill).as_given()


def observation_of(
    data: FieldLike, geometry: str, mask: MaskLike, nest: bool | None, fill: Fill
) -> "Observation":
    """Take the arguments of `as_field`, and read nothing yet."""
    check_choice("nest", nest, (None, True, False))
    observation = Observation(Survey([data], geometry, Reading(nest=nest), masks=[mask], fill=fill), 0)
    if isinstance(mask, Mapping) and mask.keys() != observation.sources.keys():
        names = list(observation.sources)
        raise InputError(f"a dict of masks needs an entry, which may be None, for each channel: {names}")
    return observation


def is_one_map(maps: object, geometry: str = "healpix") -> bool:
    """Tell one field, or one dict of channels, from a sequence of them."""
    if isinstance(maps, SkyMap | Spin2 | Mapping | MapFile | Masking | str | os.PathLike):
        return True
    for _ in range(AXES[geometry]):
        if isinstance(maps, str | bytes) or not isinstance(maps, Sized) or not len(maps):
            return False
        maps = next(iter(maps))  # type: ignore[call-overload]
    return isinstance(maps, int | float | np.number | np.bool_) or getattr(maps, "ndim", None) == 0


@dataclass(frozen=True)
class Survey:
    """Maps, series, images or cubes, and what is done to each before it is measured.

    Attributes
    ----------
    maps
        Each is a path, a `MapFile`, a `SkyMap`, an array, a tensor, a `Spin2`, or a dict of those by channel.
    shared
        The masks of all the maps.
    masks
        For each map, its own mask, a dict of them by channel, or None.
    shape
        That which every field must have once it is averaged down, if it has been fixed.
    resamples
        Whether a finer map is brought to the treatment's nside, or refused.
    pixel_size
        That which every image with a WCS must have, if it has been fixed.
    judges
        Whether only `trusted` pixels keep their weights, as they must wherever a map is measured.

    """

    maps: Sequence[object]
    geometry: str = "healpix"
    reading: Reading = Reading()
    shared: tuple[Masking, ...] = ()
    masks: Sequence[object] | None = None
    treatment: Treatment = Treatment()
    fill: Fill = UNSTATED
    shape: Shape | None = None
    resamples: bool = True
    pixel_size: float | None = None
    judges: bool = True

    def __post_init__(self) -> None:
        if not len(self.maps):
            raise InputError("there are no maps")
        if self.masks is not None and len(self.masks) != len(self.maps):
            raise InputError(f"there are {len(self.maps)} maps and {len(self.masks)} masks")
        if self.geometry != "healpix" and self.treatment.nside:
            raise InputError("an nside needs a HEALPix map")

    def __len__(self) -> int:
        return len(self.maps)

    def __getitem__(self, index: int) -> "Observation":
        with about(self.name(index)):
            return Observation(self, index)

    def name(self, index: int) -> str:
        """Name a map by its file, or else by its position."""
        first = next(_leaves(self.maps[index]), None)
        if isinstance(first, str | os.PathLike):
            first = MapFile(first)
        return str(first) if isinstance(first, MapFile) else f"map {index}"

    def signature(self) -> str:
        """Give a quick digest of the list, from the names of files and a sample of each array."""
        leaves = (leaf for item in self.maps for leaf in _leaves(item))
        return digest(*map(_glimpse, leaves))

    def batch(self) -> Field:
        """Give all the maps, `masked`, along a first axis, in the first one's frame and units."""
        observation = self[0]
        fields = [observation.masked()]
        for index in range(1, len(self)):
            with about(self.name(index)):
                observation = dataclasses.replace(self, fill=observation.fill)[index]
                fields.append(observation.masked().conformed(fields[0]))
                if fields[-1].grid.shape != fields[0].grid.shape:
                    raise InputError("must have the same resolution and shape as the first map")
        return stacked(fields)

    def first(self, skip_bad: bool = False) -> Field:
        """Give the first map that can be read, under the masks that all share, and averaged down.

        Its own masks are left out, so its fill is not judged.
        """
        unfixed = dataclasses.replace(self, masks=None, fill=KEEP_ALL, shape=None, resamples=True)
        return first_good(lambda index: unfixed[index].masked(), len(self), skip_bad)

    def settled_by_first(self, skip_bad: bool = False) -> "Survey":
        """Have what the first map that can be read shows of its fill hold for all."""

        def fill_of(index: int) -> Fill:
            observation = self[index]
            observation.masked()
            return observation.fill

        is_open = len(self) > 1 and not self.fill.keep_zeros
        return dataclasses.replace(self, fill=first_good(fill_of, len(self), skip_bad)) if is_open else self

    def like_first(self, skip_bad: bool = False, *, any_units: bool = False) -> "Survey":
        """Hold all maps to the units, and images to the pixels, of the first that can be read."""

        def labels(index: int) -> dict[str, Label]:
            return {name: label_of(parts[0], self.geometry) for name, parts in self[index].sources.items()}

        with job_ranks().together():
            first = first_good(labels, len(self), skip_bad)
        size = next((label.pixel_size for label in first.values() if label.pixel_size), None)
        units = {} if any_units else {name: label.unit for name, label in first.items()}
        return dataclasses.replace(self, pixel_size=size).in_units(units)

    def on_grid_of(self, first: Field) -> "Survey":
        """Fix the shape by the `first` field. Maps are brought only to an nside that the user chose."""
        treatment = dataclasses.replace(self.treatment, nside=first.grid.nside)
        chosen = self.treatment.nside is not None
        shape, size = first.grid.shape, first.grid.pixel_size
        return dataclasses.replace(self, shape=shape, pixel_size=size, treatment=treatment, resamples=chosen)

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
    fill
        The survey's, and after `masked` also what this map shows.

    """

    def __init__(self, survey: Survey, index: int) -> None:
        self.survey = survey
        self.name = survey.name(index)
        self.sources = survey.reading.sources(survey.maps[index])
        self.grids: dict[str, Grid] = {}
        self.fill = survey.fill
        own = None if survey.masks is None else survey.masks[index]
        masks = own if isinstance(own, Mapping) else dict.fromkeys(self.sources, own)
        if unknown := masks.keys() - self.sources.keys():
            raise InputError(f"has a mask for {min(unknown)}, which is not among its channels")
        distinct = {id(mask): mask for mask in map(masks.get, self.sources)}  # one mask gives one array
        maskings = {key: as_masking(mask, survey.reading.nest) for key, mask in distinct.items()}
        self._maskings = {name: maskings[id(masks.get(name))] for name in self.sources}

    def as_given(self, *, any_units: bool = False) -> Field:
        """Give the field with the batch axes, the tensors and the ordering that it came with.

        With `any_units`, the maps of a batch stay in their own units, in place of the first one's.
        """
        opener = Opener(self.survey.geometry, self.survey.reading.nest, fill=self.fill, any_units=any_units)
        return joined([self._channel(name, opener, alone=False) for name in self.sources])

    def masked(self, *, in_parts: bool = False) -> Field:
        """Give the field of one map, NESTED, with all done to it but the transform.

        With `in_parts`, each rank of a team reads only its part of a large sky. Unless averaging down
        has made it small, that part is all that the rank gets: see `Grid.ranks`.
        """
        survey, nside = self.survey, self.survey.treatment.nside
        shared = in_parts and (nside is None or nside >= ranks.DEALT_NSIDE)
        ranks_for = (lambda own: ranks.team_for(healpix.count(own))) if shared else unshared
        opener = Opener(survey.geometry, survey.reading.nest, nside, self.fill, ranks_for)
        with about(self.name):
            field = joined([self._channel(name, opener, alone=True) for name in self.sources])
            return field.gathered() if field.grid.shape[0] < ranks.LEAST_PIXELS else field

    def observed(self, *, in_parts: bool = False) -> Field:
        """Give the field that is measured: `masked`, and transformed."""
        field = self.masked(in_parts=in_parts)
        with about(self.name):
            return self.survey.treatment.observed(field)

    def _channel(self, name: str, opener: Opener, *, alone: bool) -> Field:
        """Take one channel through every step up to averaging down, before the next is read.

        If `alone`, it must be one map under one mask, and becomes a NESTED array.
        """
        survey, components = self.survey, self.sources[name]
        with about(components[0]) if isinstance(components[0], MapFile) else nullcontext():
            field = opener.channel(components).named(name)
            if alone:
                self._check(field)
                field = field.detached().nested()
            self.grids[name] = field.grid
            field = self._under_masks(field, name)
            if alone and field.batch_shape:
                raise InputError(f"takes one mask, not a batch of shape {field.batch_shape}")
            field, self.fill = without_fill(field, self.fill, name if len(self.sources) > 1 else "")
            # A lone channel need not have the name that it had in training.
            units = {name if len(self.sources) == 1 else own: unit for own, unit in survey.treatment.units}
            field = on_pixel_axes(field).in_units(units)
            nside = survey.treatment.nside
            return field.degraded(nside, judges=survey.judges) if nside else field

    def _under_masks(self, field: Field, name: str) -> Field:
        """Give one channel the weights of the survey's masks, and of its own."""
        survey, grid = self.survey, field.grid
        given = (*survey.shared, self._maskings[name])
        if not (maskings := [m for m in given if m.channel in ("", name) and not m.is_empty]):
            return field
        measured = survey.judges and survey.treatment.nside in (None, grid.nside)
        for masking in once_each(maskings, grid, grid.frame or self._frame):
            field = field.masked(masking.on(grid, self._frame, measured=measured))
        return field

    @functools.cached_property
    def _frame(self) -> str | None:
        """The first frame that any channel states. Of those that are not yet read, the header tells."""
        if self.survey.geometry != "healpix":
            return None
        frames = (
            self.grids[name].frame if name in self.grids else label_of(components[0]).frame
            for name, components in self.sources.items()
        )
        return next(filter(None, frames), None)

    def _check(self, field: Field) -> None:
        """Refuse what is not one map of the survey's size."""
        survey, own, wanted = self.survey, field.grid.nside, self.survey.treatment.nside
        if field.batch_shape:
            shape = field.channels[0].components[0].shape
            raise InputError(f'has the shape {shape}, and must be one "{survey.geometry}" field')
        check_pixel_size(field.grid.pixel_size, survey.pixel_size)
        if own is None and survey.shape not in (None, field.grid.shape):
            raise InputError(
                f"has the shape {field.grid.shape} where training has {survey.shape}; "
                "features depend on the size, so cut all fields to one"
            )
        if own and wanted and own != wanted and not survey.resamples:
            raise InputError(f"has nside {own} where the first map has {wanted}; choose one with `nside=`")
        if own and wanted and own < wanted and survey.shape:
            raise InputError(f"has nside {own}, too coarse for a model of nside {wanted}")

    @functools.cached_property
    def content(self) -> str:
        """A digest of the map."""
        return digest(list(self.sources), *map(content_of, itertools.chain(*self.sources.values())))

    def key(self) -> str:
        """Give a digest of everything that `observed` depends on."""
        survey = self.survey
        masks = [masking.key for masking in (*survey.shared, *self._maskings.values())]
        choices = survey.reading.nest, survey.fill, survey.shape, survey.resamples, survey.pixel_size
        return digest(self.content, masks, survey.treatment, *choices)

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
        found = {"fill": self.fill.findings} if self.fill.findings else {}
        return records.get("", {"path": self.name, "channels": records}) | found


def _leaves(item: object) -> Iterator[object]:
    """Yield the files and arrays of one map."""
    if isinstance(item, Mapping):
        for part in item.values():
            yield from _leaves(part)
    elif isinstance(item, Spin2):
        yield from (item.q, item.u)
    else:
        yield item


def _glimpse(leaf: object) -> Array | str:
    values = leaf.listed if isinstance(leaf, SkyMap) else as_numpy(leaf)
    if not isinstance(values, np.ndarray):
        return str(leaf)
    sample = values.flat[:: values.size // _SIGNATURE_VALUES + 1]
    # Only the leading digits: a map that two processes compute may differ in its last bits.
    return np.asarray(np.frexp(sample)[0], np.float32) if sample.dtype.kind == "f" else sample
