"""Forwards to the modules that hold these, and the beam and noise that learning has yet to take over."""

import math
from dataclasses import dataclass

import numpy as np

from skyscat.maps.fields import Field
from skyscat.pipeline import treatment
from skyscat.pipeline.files import MapFile
from skyscat.pipeline.masking import Masking
from skyscat.sphere import healpix

__all__ = ["MapFile", "Masking", "Treatment"]


@dataclass(frozen=True)
class Treatment(treatment.Treatment):
    """A treatment with a beam in arcminutes, and noise."""

    beam: float | None = None
    noise: float | None = None

    def observed(self, field: Field, seed: int = 0) -> Field:
        """Apply the beam, the noise and the transform."""
        from skyscat.maps.smoothing import smoothed

        if self.beam:
            pixel = healpix.resolution(field.grid.sphere_nside)
            field = smoothed(field.hidden(), math.radians(self.beam / 60) / pixel)
        if noise := self.noise:
            random = np.random.default_rng(seed)
            field = field.mapped(
                lambda c: [part + random.normal(0, noise, part.shape) for part in c.components]
            )
        return super().observed(field)
