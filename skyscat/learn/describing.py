"""The features of each map of a list, as tasks for a `Runner`."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from skyscat._typing import Array
from skyscat.covariance.scatcov import ScatCov
from skyscat.errors import InputError, about
from skyscat.io.skymap import SkyMap
from skyscat.observing import MapFile, Masking, Source, Treatment, as_source, combined, content_of, sky_of
from skyscat.work import Result, digest, first_good


def is_one_map(maps: Any) -> bool:
    """Tell one map from a sequence of them."""
    return isinstance(maps, SkyMap | MapFile | Masking | str | os.PathLike) or (
        len(maps) > 0 and isinstance(maps[0], int | float | np.number | np.bool_)
    )


def as_masking(mask: Any, nest: bool | None) -> Masking:
    """Accept None, a `Masking`, or whatever `as_source` does."""
    if isinstance(mask, Masking):
        return mask
    return Masking(() if mask is None else (as_source(mask, nest, "the mask"),))


@dataclass(frozen=True)
class Survey:
    """Maps, the masks that they share and that each has, and how they are all measured."""

    maps: Sequence[Any]
    shared: tuple[Masking, ...]
    masks: Sequence[Any] | None
    nest: bool | None
    descriptor: ScatCov
    cells: int | None
    treatment: Treatment
    resamples: bool = True

    def __post_init__(self) -> None:
        if not len(self.maps):
            raise InputError("there are no maps")
        if self.masks is not None and len(self.masks) != len(self.maps):
            raise InputError(f"there are {len(self.maps)} maps and {len(self.masks)} masks")

    def name(self, index: int) -> str:
        """Name a map by its file, or else by its position."""
        item = self.maps[index]
        return str(item) if isinstance(item, MapFile | str | os.PathLike) else f"map {index}"

    def signature(self) -> str:
        """Give a quick digest of the list, from the names of files and a sample of each array."""
        arrays = (m.values if isinstance(m, SkyMap) else m for m in self.maps)
        samples = (m[:: len(m) // 64 + 1] if isinstance(m, np.ndarray) else m for m in arrays)
        return digest(*(_rounded(m) if isinstance(m, np.ndarray) else str(m) for m in samples))


class Description:
    """The task of describing one map of a survey, through its own masks and those of `partners`."""

    def __init__(self, survey: Survey, index: int, partners: tuple["Description", ...] = ()) -> None:
        self.survey, self.partners, self.name = survey, partners, survey.name(index)
        with about(self.name):
            self.source: Source = as_source(survey.maps[index], survey.nest, "it")
            if isinstance(self.source, MapFile):  # a copy, so that the file is hashed as it is now
                nside = self.source.nside or survey.treatment.nside
                self.source = dataclasses.replace(self.source, nside=nside)
            own = as_masking(None if survey.masks is None else survey.masks[index], survey.nest)
        self.maskings = (*survey.shared, own)

    @functools.cached_property
    def content(self) -> str:
        """A digest of the map."""
        return content_of(self.source)

    def key(self) -> str:
        """Give a digest of everything that the result depends on."""
        s, masks = self.survey, [masking.key for masking in self.maskings]
        partners = [partner.key() for partner in self.partners]
        settings = s.descriptor.get_params(), s.cells, s.treatment, s.resamples
        return digest("features", self.content, masks, partners, *settings)

    def observed(self, treatment: Treatment | None = None) -> tuple[SkyMap, Array | None, int]:
        """Give the treated map, its weights, and the nside that it came at."""
        treatment = treatment or self.survey.treatment
        with about(self.name):
            sky = sky_of(self.source)
            if not self.survey.resamples and treatment.nside not in (None, sky.nside):
                raise InputError(
                    f"has nside {sky.nside} where the first map has {treatment.nside}; "
                    "choose one with --nside (nside=)"
                )
            if sky.nside < (treatment.nside or 0):
                raise InputError(f"has nside {sky.nside}, too coarse for a model of nside {treatment.nside}")
            weights = combined(*(masking.weights(sky) for masking in self.maskings))
            for partner in self.partners:
                theirs = partner.footprint.repeat(len(sky.values) // len(partner.footprint))
                weights = theirs if weights is None else np.minimum(weights, theirs)
            seed = _seed(sky, weights) if treatment.noise else 0
            return *treatment.apply(sky, weights, seed), sky.nside

    @functools.cached_property
    def footprint(self) -> Array:
        """The map's weights at the survey's nside, with zero where it is missing."""
        return _footprint(*self.observed(Treatment(self.survey.treatment.nside))[:2])

    def __call__(self) -> Result:
        """Give the features ``[row, feature]``, a row for each cell, and what training must know."""
        sky, weights, nside = self.observed()
        mask = None if weights is None else sky.with_values(weights)
        footprint = _footprint(sky, weights)
        with about(self.name):
            if self.partners and not footprint.any():
                raise InputError(
                    "its mask shares no sky with those of the other classes, "
                    "so the masks alone would tell the classes apart"
                )
            c, features = self.survey.descriptor.features(sky, mask=mask, cells=self.survey.cells)
        fractions = np.atleast_2d(c.sky_fraction)
        return {
            "features": np.atleast_2d(features),
            "exposure": fractions[:, 0],
            "sky": footprint.reshape(len(fractions), -1).mean(axis=1, dtype=float),
            "footprint": np.r_[fractions.mean(axis=0), footprint.reshape(12, -1).mean(axis=1, dtype=float)],
            "content": np.array(int(self.content[:12], 16)),  # short enough for a float64
            "nside": np.array(nside),
            "frame": np.array(sky.frame or ""),
        }


def _rounded(values: Array) -> Array:
    """Keep the leading digits: a map that two processes compute may differ in its last bits."""
    return np.asarray(np.frexp(values)[0], np.float32) if values.dtype.kind == "f" else values


def _seed(sky: SkyMap, weights: Array | None) -> int:
    """Give each map noise of its own, whatever its place in the list and whatever its mask hides."""
    return int(digest(_rounded(sky.values[_footprint(sky, weights) > 0]))[:16], 16)


def _footprint(sky: SkyMap, weights: Array | None) -> Array:
    seen = ~np.isnan(sky.values)
    return seen.astype(np.float32) if weights is None else seen * weights


def first_sky(survey: Survey, skip_bad: bool) -> tuple[SkyMap, Array | None]:
    """Read the first map that can be read, and the weights that all maps share."""

    def read(index: int) -> tuple[SkyMap, Array | None]:
        with about(survey.name(index)):
            sky = sky_of(Description(survey, index).source)
            return sky, combined(*(masking.weights(sky) for masking in survey.shared))

    return first_good(read, len(survey.maps), skip_bad)


def at_nside(survey: Survey, nside: int) -> Survey:
    """Fix the resolution. Only a resolution that the user chose lets maps be brought to it."""
    chosen = survey.treatment.nside is not None
    treatment = survey.treatment if chosen else dataclasses.replace(survey.treatment, nside=nside)
    return dataclasses.replace(survey, treatment=treatment, resamples=chosen)
