"""The scattering covariances, or the statistics of another descriptor, of a list of files."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from skyscat.covariance.scatcov import ScatCov
from skyscat.descriptors import descriptor_name
from skyscat.errors import InputError, about, check_count
from skyscat.observing import MapFile, Masking, Treatment, field_of, sky_of

MOST_COEFFICIENTS = 2**31


@dataclass(frozen=True)
class Measurement:
    """What to compute for each file. `other` is a second field, for cross statistics."""

    descriptor: Any
    masking: Masking
    treatment: Treatment
    other: MapFile | None = None
    cells: int | None = None
    jackknife: bool = False
    normalize: bool = False
    iso: bool = False
    harmonics: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.descriptor, ScatCov):
            self._check_baseline()
        else:
            orientations = self.descriptor.settings(cells=self.cells).orientations
            if self.harmonics is not None:
                check_count(
                    f"harmonics, for {orientations} orientations,", self.harmonics, 0, orientations // 2
                )
        spherical = self.masking.galactic_cut is not None or self.masking.discs or self.treatment.nside
        if spherical and self.descriptor.geometry != "healpix":
            raise InputError("a Galactic cut, discs and an nside need a HEALPix map")
        if self.iso and self.harmonics is not None:
            raise InputError("choose one compression: the isotropic mean or harmonics")

    def _check_baseline(self) -> None:
        asked = {
            "--cross": self.other,
            "--cells": self.cells is not None,
            "--errors": self.jackknife,
            "--iso": self.iso,
            "--harmonics": self.harmonics is not None,
            "--normalize": self.normalize and not hasattr(self.descriptor.result, "normalized"),
        }
        if option := next(filter(asked.get, asked), None):
            raise InputError(f"{option} does not apply to {descriptor_name(self.descriptor)}")

    def prepared(self, file: MapFile) -> tuple[list[Any], Any]:
        """Read and treat one file, and the other if there is one. Gives the fields and their mask."""
        prepare = self._sphere if self.descriptor.geometry == "healpix" else self._flat
        with about(file):
            return prepare([file] if self.other is None else [file, self.other])

    def _sphere(self, files: list[MapFile]) -> tuple[list[Any], Any]:
        skies, weights = [], []
        for file in files:
            with about(file):
                sky = sky_of(file)
                sky, own = self.treatment.apply(sky, self.masking.weights(sky))
            skies.append(sky)
            weights += [] if own is None else [own]
        first, last = skies[0], skies[-1]
        if first.nside != last.nside:
            advice = "choose one with --nside"
            raise InputError(f"has nside {first.nside} and {files[-1]} has {last.nside}; {advice}")
        if bool(first.frame) != bool(last.frame):
            advice = f"give --frame {first.frame or last.frame} if they share it"
            raise InputError(f"only one of it and {files[-1]} states a frame; {advice}")
        return skies, first.with_values(functools.reduce(np.minimum, weights)) if weights else None

    def _flat(self, files: list[MapFile]) -> tuple[list[Any], Any]:
        fields, weights = [], None
        for file in files:
            with about(file):
                field = field_of(file, self.descriptor.geometry)
                field, weights = self.treatment.apply_to(field, self.masking.weights(field))
            fields.append(field)
        return fields, weights
