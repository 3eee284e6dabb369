"""The Gaussian skies of a null test, which go through what the sky did, or might have.

No file says whether its map was interpolated or averaged down. A spectrum takes in how that smooths a
sky, but not that it smooths some places and directions more than others. So a few draws are resampled, to
measure how each feature shifts. The test allows for that much.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from skyscat.arrays import Array, Arrays
from skyscat.errors import InputError
from skyscat.maps.channel import Channel
from skyscat.maps.fields import Field
from skyscat.pipeline import Survey, Treatment
from skyscat.pipeline.outputs import with_components
from skyscat.pipeline.survey import Observation
from skyscat.significance.ranking import largest
from skyscat.significance.weights import is_uneven
from skyscat.simulate.depth import Depths
from skyscat.simulate.gaussian import GaussianSkies
from skyscat.simulate.noise import noise_of_weights, shot_noise, stated_noise
from skyscat.sphere import harmonics, healpix, resampling
from skyscat.work.digests import digest

TRIALS = 4  # resampled draws. What is left of chance in their mean shift is under half a feature's scatter


def as_given(sky: Survey) -> Observation:
    """Give the sky before it is averaged down, which makes weights of a footprint."""
    return dataclasses.replace(sky, treatment=Treatment())[0]


class Draws:
    """Gaussian skies like the one map of a survey, with its noise and its transform."""

    def __init__(self, sky: Survey, noise: "Depths | None", seed: int) -> None:
        self._field, self._treatment = sky[0].masked(), sky.treatment
        self.observed = sky.treatment.observed(self._field)
        # A logarithm or a rank is there to make a sky Gaussian, and asinh only to tame its sources.
        if sky.treatment.transform in ("log", "rank"):
            if noise is not None:
                raise InputError(
                    f"`noise=` does not hold after {sky.treatment.transform}; use asinh, or neither"
                )
            self._field = self.observed
        unjudged = dataclasses.replace(sky, judges=False)
        self.noise = (
            shot_noise(self._field)
            if noise is None
            else stated_noise(self._field, noise, sky.reading.nest, as_given(unjudged).masked())
        )
        if not self.noise and any(map(is_uneven, self._field.channels)):
            self.noise = noise_of_weights(self._field, unjudged[0].masked())
        self.name = "Gaussian skies" + (f" with {self.noise.name}" if self.noise else "")
        # Skies that are tested with one seed still get draws of their own, so that their p-values are
        # independent. The brightest pixel tells them apart, in any unit.
        self.entropy = [seed, int(np.nanargmax(self._field.hidden().channels[0].components[0]))]
        self.key = digest(seed, sky.treatment, self.name, self.noise.variances if self.noise else None)

    @functools.cached_property
    def _skies(self) -> GaussianSkies:
        # No tilt to the sky's S2: the test conditions on S2, and a tilt would bend the spectra's shape.
        return GaussianSkies(self._field, [*self.entropy, 0], tilted=False, noise=self.noise)

    def draw(self, index: int) -> Field:
        """Give one null sky."""
        return self._transformed(self._skies.draw([*self.entropy, index + 1], whole=False))

    def shifts(self, index: int, measure: Callable[[Field], Arrays]) -> Arrays:
        """Give how the features of one unmasked draw change when it is resampled."""
        skies = self._skies
        values = skies.even(np.random.default_rng([*self.entropy, 0, index + 1]))
        whole = Field(
            skies.field.grid, tuple(dataclasses.replace(c, weights=None) for c in skies.field.channels)
        )
        resampled = np.vstack([_resampled(c) for c in with_components(whole, values).channels])

        def features(values: Array) -> Arrays:
            return measure(self._transformed(with_components(whole, skies.in_units(values))))

        # With both signs, so that odd features, which no resampling shifts, come out as zero.
        a, b, c, d = map(features, (resampled, -resampled, values, -values))
        return {key: (a[key] + b[key] - c[key] - d[key]) / 2 for key in a}

    def _transformed(self, field: Field) -> Field:
        return field if self._treatment.transform == "log" else self._treatment.observed(field)


def floors(trials: Sequence[Arrays]) -> Arrays:
    """Give ``[feature]`` from some `Draws.shifts`: the error to allow for, in the whole and in any cell."""
    means = {
        key: np.mean([trial[key] for trial in trials], axis=0)
        for key in ("whole", "cells")
        if key in trials[0]
    }
    return {key: largest(np.atleast_2d(mean).T) for key, mean in means.items()}


def _resampled(channel: Channel) -> Array:
    """Interpolate ``[component, pixel]`` onto a turned grid and back, and restore their spectrum.

    The way back stands for the loss that a sky has had before its spectrum is fitted.
    """
    before = np.array(channel.components)
    nside, turn = healpix.nside_of(before.shape[1]), healpix.rotation("icrs", "galactic")
    values = before[0] + 1j * before[1] if channel.spin else before[0]
    for way in (turn, turn.T):
        values = resampling.interpolated(values, None, None, nside, way)
    after = np.array([values.real, values.imag][: len(before)])

    spins, lmax = (channel.spin,) * len(before), 3 * nside - 1
    alms = [harmonics.quadrature_of_each(maps, spins, lmax) for maps in (before, after)]
    wanted, found = (harmonics.cross_spectra(alm, lmax).diagonal(axis1=1, axis2=2) for alm in alms)
    gains = np.sqrt(np.divide(wanted, found, out=np.ones_like(found), where=found > 0)).astype(before.dtype)
    beyond = gains[-1].mean()  # the gain for what is finer than the harmonics
    correction = alms[1] * (gains - beyond).T[:, harmonics.degrees(lmax)]
    return np.asarray(beyond * after + harmonics.synthesis_of_each(correction, spins, nside, lmax))
