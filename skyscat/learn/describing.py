"""The features of each map, series, image or cube of a list, as tasks for a `Runner`."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from skyscat import healpix
from skyscat.arrays import Array
from skyscat.errors import InputError, about
from skyscat.io.skymap import SkyMap
from skyscat.learn.features import check_descriptor, features_of
from skyscat.observing import (
    AXES,
    Field,
    MapFile,
    Masking,
    Source,
    Treatment,
    as_source,
    combined,
    content_of,
    field_of,
    footprint_of,
    record_of,
    values_of,
)
from skyscat.work import Result, digest, first_good

_REGIONS = {1: (12,), 2: (3, 4), 3: (2, 2, 3)}  # twelve parts of a field: of a map, its base pixels


def is_one_map(maps: Any, geometry: str = "healpix") -> bool:
    """Tell one field from a sequence of them."""
    if isinstance(maps, SkyMap | MapFile | Masking | str | os.PathLike):
        return True
    for _ in range(AXES.get(geometry, 1)):
        if isinstance(maps, str | bytes) or not hasattr(maps, "__len__") or not len(maps):
            return False
        maps = maps[0]
    return isinstance(maps, int | float | np.number | np.bool_) or getattr(maps, "ndim", None) == 0


def as_masking(mask: Any, nest: bool | None, geometry: str = "healpix") -> Masking:
    """Accept None, a `Masking`, or whatever `as_source` does."""
    if isinstance(mask, Masking):
        return mask
    return Masking(() if mask is None else (as_source(mask, nest, "the mask", geometry),))


@dataclass(frozen=True)
class Survey:
    """Fields, the masks that they share and that each has, and how they are all measured.

    The descriptor's geometry says what the fields are. Those off the sphere must have `shape`.
    """

    maps: Sequence[Any]
    shared: tuple[Masking, ...]
    masks: Sequence[Any] | None
    nest: bool | None
    descriptor: Any
    cells: int | None
    treatment: Treatment
    resamples: bool = True
    shape: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if not len(self.maps):
            raise InputError("there are no maps")
        if self.masks is not None and len(self.masks) != len(self.maps):
            raise InputError(f"there are {len(self.maps)} maps and {len(self.masks)} masks")
        if self.geometry != "healpix":
            self.treatment.check_flat()

    @property
    def geometry(self) -> str:
        """What the fields are: "healpix", "1d", "2d" or "3d"."""
        return str(self.descriptor.geometry)

    def name(self, index: int) -> str:
        """Name a map by its file, or else by its position."""
        item = self.maps[index]
        return str(item) if isinstance(item, MapFile | str | os.PathLike) else f"map {index}"

    def signature(self) -> str:
        """Give a quick digest of the list, from the names of files and a sample of each array."""
        arrays = (m.values if isinstance(m, SkyMap) else m for m in self.maps)
        samples = (m.flat[:: m.size // 64 + 1] if isinstance(m, np.ndarray) else m for m in arrays)
        return digest(*(_rounded(m) if isinstance(m, np.ndarray) else str(m) for m in samples))


def survey_of(
    maps: Any,
    mask: Any,
    masks: Any,
    nest: bool | None,
    descriptor: Any,
    cells: int | None,
    treatment: Treatment,
) -> Survey:
    """Check the arguments of an estimator. A sequence given as `mask` counts as `masks`."""
    check_descriptor(descriptor, cells)
    nest = getattr(descriptor, "nest", None) if nest is None else nest
    if mask is not None and not is_one_map(mask, descriptor.geometry):
        mask, masks = None, mask
    shared, own = (as_masking(mask, nest, descriptor.geometry),), None if masks is None else list(masks)
    return Survey(list(maps), shared, own, nest, descriptor, cells, treatment)


class Description:
    """The task of describing one map of a survey, through its own masks and those of `partners`."""

    def __init__(self, survey: Survey, index: int, partners: tuple["Description", ...] = ()) -> None:
        self.survey, self.partners, self.name = survey, partners, survey.name(index)
        with about(self.name):
            self.source: Source = as_source(survey.maps[index], survey.nest, "it", survey.geometry)
            if isinstance(self.source, MapFile):  # a copy, so that the file is hashed as it is now
                nside = self.source.nside or survey.treatment.nside
                self.source = dataclasses.replace(self.source, nside=nside)
            own = as_masking(
                None if survey.masks is None else survey.masks[index], survey.nest, survey.geometry
            )
        self.maskings = (*survey.shared, own)

    @functools.cached_property
    def content(self) -> str:
        """A digest of the map."""
        return content_of(self.source)

    def record(self) -> dict[str, Any]:
        """Describe the map and its own mask, as models keep them."""
        record = record_of(self.source) if isinstance(self.source, MapFile) else {"sha256": self.content}
        return record | ({"mask": self.maskings[-1].record()} if self.maskings[-1].parts else {})

    def key(self) -> str:
        """Give a digest of everything that the result depends on."""
        s, masks = self.survey, [masking.key for masking in self.maskings]
        partners = [partner.key() for partner in self.partners]
        settings = (
            type(s.descriptor).__name__,
            s.descriptor.get_params(),
            s.cells,
            s.treatment,
            s.resamples,
            s.shape,
        )
        return digest("features", self.content, masks, partners, *settings)

    def observed(self, treatment: Treatment | None = None) -> tuple[Any, Array | None, int]:
        """Give the treated `Field`, its weights, and the nside that it came at: 0 off the sphere."""
        treatment = treatment or self.survey.treatment
        with about(self.name):
            field = field_of(self.source, self.survey.geometry)
            self._check_grid(field, treatment.nside)
            weights = combined(*(masking.weights(field) for masking in self.maskings))
            for partner in self.partners:
                theirs = partner.footprint.repeat(len(values_of(field)) // len(partner.footprint), axis=0)
                weights = theirs if weights is None else np.minimum(weights, theirs)
            seed = _seed(field, weights) if treatment.noise else 0
            return *treatment.apply_to(field, weights, seed), getattr(field, "nside", 0)

    def _check_grid(self, field: Field, nside: int | None) -> None:
        if not isinstance(field, SkyMap):
            if self.survey.shape not in (None, field.shape):
                raise InputError(
                    f"has the shape {field.shape} where training has {self.survey.shape}; "
                    "features depend on the size, so cut all fields to one"
                )
        elif not self.survey.resamples and nside not in (None, field.nside):
            advice = "choose one with --nside (nside=)"
            raise InputError(f"has nside {field.nside} where the first map has {nside}; {advice}")
        elif field.nside < (nside or 0):
            raise InputError(f"has nside {field.nside}, too coarse for a model of nside {nside}")

    @functools.cached_property
    def footprint(self) -> Array:
        """The map's weights at the survey's nside, with zero where it is missing."""
        return footprint_of(*self.observed(Treatment(self.survey.treatment.nside))[:2])

    def __call__(self) -> Result:
        """Give the features ``[row, feature]``, a row for each cell, and what training must know."""
        field, weights, nside = self.observed()
        footprint = footprint_of(field, weights)
        with about(self.name):
            if self.partners and not footprint.any():
                raise InputError(
                    "its mask shares no sky with those of the other classes, "
                    "so the masks alone would tell the classes apart"
                )
            result = features_of(self.survey.descriptor, field, weights, self.survey.cells)
        fractions = result.pop("fractions")
        return {
            "exposure": fractions[:, 0],
            "sky": footprint.reshape(len(fractions), -1).mean(axis=1, dtype=float),
            "footprint": np.r_[fractions.mean(axis=0), _regions(footprint)],
            "content": np.array(int(self.content[:12], 16)),  # short enough for a float64
            "nside": np.array(nside),
            "frame": np.array(getattr(field, "frame", None) or ""),
        } | result


def _regions(footprint: Array) -> list[float]:
    parts = [footprint]
    for axis, count in enumerate(_REGIONS[footprint.ndim]):
        parts = [piece for part in parts for piece in np.array_split(part, count, axis)]
    return [part.sum(dtype=float) / max(part.size, 1) for part in parts]


def _rounded(values: Array) -> Array:
    """Keep the leading digits: a map that two processes compute may differ in its last bits."""
    return np.asarray(np.frexp(values)[0], np.float32) if values.dtype.kind == "f" else values


def _seed(field: Field, weights: Array | None) -> int:
    """Give each map noise of its own, whatever its place in the list and whatever its mask hides."""
    return int(digest(_rounded(values_of(field)[footprint_of(field, weights) > 0]))[:16], 16)


def first_sky(survey: Survey, skip_bad: bool) -> tuple[Any, Array | None]:
    """Read the first `Field` that can be read, and the weights that all share."""

    def read(index: int) -> tuple[Field, Array | None]:
        with about(survey.name(index)):
            field = field_of(Description(survey, index).source, survey.geometry)
            return field, combined(*(masking.weights(field) for masking in survey.shared))

    return first_good(read, len(survey.maps), skip_bad)


def at_nside(survey: Survey, nside: int) -> Survey:
    """Fix the resolution. Only a resolution that the user chose lets maps be brought to it."""
    chosen = survey.treatment.nside is not None
    treatment = survey.treatment if chosen else dataclasses.replace(survey.treatment, nside=nside)
    return dataclasses.replace(survey, treatment=treatment, resamples=chosen)


def on_grid_of(survey: Survey, first: Field) -> Survey:
    """Fix the resolution and the `shape` of a survey by its first field."""
    if not isinstance(first, SkyMap):
        return dataclasses.replace(survey, shape=first.shape)
    shape = (healpix.count(survey.treatment.nside or first.nside),)
    return dataclasses.replace(at_nside(survey, first.nside), shape=shape)
