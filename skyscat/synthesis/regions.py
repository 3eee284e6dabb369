"""The regions of a field that have statistics of their own: a user's, or bands of Galactic latitude."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.optimize
from scipy.special import ndtri
from scipy.stats import rankdata, zscore

from skyscat.arrays import Array
from skyscat.errors import InputError, about
from skyscat.maps.channel import Channel
from skyscat.maps.fields import Field
from skyscat.pipeline import Masking, MaskLike
from skyscat.pipeline.masking import as_masking
from skyscat.scattering.geometry.labels import Labels
from skyscat.sphere import healpix
from skyscat.synthesis.bases import Basis, Harmonics
from skyscat.synthesis.maps import Maps

MOST_REGIONS = 32  # each costs a transform to waves at every step
# From one of these to the next, dust dims by a factor of 2 or less.
_LATITUDES = np.radians([0, 4, 9, 15, 21, 28, 36, 45, 54, 64, 78])
_LEAST_SEEN = 0.2  # of the sky, to tell a plane; and of a band, or it joins its neighbour
_SLAB = 0.05  # added to the sine of the latitude: the Galaxy's brightness levels off within 3 degrees
_SEARCH_NSIDE = 16  # resolves that
# Correlations with the cosecant law. Dust and HI reach 0.87, and 0.7 outside a 20 degree cut; polarised
# synchrotron 0.5. The first is asked about the Galactic pole, and the second about any. Of isotropic skies
# as steep as those, 1 to 5% pass.
_GALACTIC_PLANE, _ANY_PLANE = 0.45, 0.75
_AS_GOOD = 0.03  # nearby clouds tilt the best plane off the Galactic one, and gain up to this much
# The Galaxy is given its clouds below this multipole. As chance, they would move all powers by up to 45%.
_GREAT_CLOUDS = 20
_TILTED_NSIDE = 16  # of those cells: finer borders across the grid make a transform three times as slow
_PRIOR = 0.02  # the weight that holds a trend near zero where the field is not observed


@dataclass(frozen=True, eq=False)
class Regions:
    """The `shares` ``[region, *shape]`` that some regions have in each pixel. They add up to one.

    A field's trend is made of the `patterns` ``[pattern, component, *shape]``, with an amplitude in
    each region. By default those are the mean of each component. The bands of waves below `settled` are no
    matter of chance, and add no sample variance. Bands of latitude may be `tilted` against the grid.
    """

    basis: Basis
    shares: Array
    patterns: Array | None = None
    settled: int = 0
    tilted: bool = False

    @classmethod
    def whole(cls, basis: Basis) -> "Regions":
        """Give one region that covers the field."""
        return cls(basis, np.ones((1, *basis.shape), np.float32))

    @classmethod
    def of_masks(
        cls, given: Sequence["MaskLike | Masking"], field: Field, maps: Maps, nest: bool | None
    ) -> "Regions":
        """Take a user's masks for the `maps` of a field.

        What they leave out is one more region or, if it is not observed, joins the largest.
        """
        if not isinstance(given, list | tuple | np.ndarray) or not 1 <= len(given) <= MOST_REGIONS:
            raise InputError(f"`regions=` must be a list of 1 to {MOST_REGIONS} masks")
        with about("the regions"):
            each = [as_masking(mask, nest).on(field.grid) for mask in given]
            if any(weights is None or weights.ndim != len(field.grid.shape) for weights in each):
                raise InputError("each must be one mask")
        masks = Maps.of(Field(field.grid, (Channel("", (np.array(each),)),)), maps.basis).values[:, 0]
        axes = tuple(range(1, masks.ndim))
        seen = maps.seen.any(axis=0).all(axis=0)
        if not (observed := (masks * seen).any(axis=axes)).all():
            raise InputError(f"region {observed.argmin()} has no observed pixel")
        masks = masks / masks.max(axis=axes, keepdims=True)
        outside = ~masks.any(axis=0)
        if (outside & seen).any():
            masks = np.array([*masks, outside])
        else:
            masks[masks.sum(axis=axes).argmax()] += outside
        return cls(maps.basis, (masks / masks.sum(axis=0)).astype(np.float32))

    @classmethod
    def found_in(cls, maps: Maps, frame: str | None) -> "Regions":
        """Give bands of latitude if a sky has a Galactic plane, and otherwise the whole field."""
        pole = pole_of_plane(maps, frame)
        if pole is None:
            return cls.whole(maps.basis)
        directions = healpix.vectors(maps.basis.grid.sphere_nside, np.arange(maps.basis.size))
        latitudes = np.arcsin(abs(directions @ pole).clip(max=1))
        bands = shares_between(latitudes, _LATITUDES)
        observed = bands @ maps.seen.any(axis=0).all(axis=0) > _LEAST_SEEN * bands.sum(axis=1)
        if not observed.any():
            return cls.whole(maps.basis)
        # A dipole tells the inner Galaxy from the outer. Dust is polarised across the plane.
        patterns = np.zeros((4, *maps.values.shape[1:]), np.float32)
        patterns[:, maps.basis.scalars] = np.vstack([np.ones_like(latitudes), directions.T])[:, None]
        across = (healpix.tangents(directions) @ pole) ** 2
        for channel in maps.basis.polarisations:
            patterns[0, channel] = across.real, across.imag
        shares = shares_between(latitudes, _LATITUDES[observed])
        return cls(maps.basis, shares, patterns, _GREAT_CLOUDS, tilted=bool(pole[:2].any()))

    def __len__(self) -> int:
        return len(self.shares)

    @functools.cached_property
    def labels(self) -> Labels:
        """The region that has the most of each pixel or, if they are tilted, of each small cell."""
        each = max(self.basis.size // healpix.count(_TILTED_NSIDE), 1) if self.tilted else 1
        labels = self.shares.reshape(len(self), -1, each).sum(axis=-1).argmax(axis=0).repeat(each)
        if len(self) == 1 or self.shares.max(axis=0).min() < 1:
            return Labels(self.basis.grid, labels, len(self))
        # A step at a sharp border would make up all the power of the regions beside it, so it is one more.
        is_coast = (labels[self.basis.sides] != labels).any(axis=0)
        is_coast |= is_coast[self.basis.sides].any(axis=0)
        return Labels(self.basis.grid, np.where(is_coast, len(self), labels), len(self) + 1)

    def averaged(self, coarse: Basis) -> "Regions":
        """Average down to a coarser grid."""
        patterns = self.patterns
        if patterns is not None:
            patterns = np.array([self.basis.averaged(pattern, coarse) for pattern in patterns])
        return dataclasses.replace(self, basis=coarse, shares=coarse.resized(self.shares), patterns=patterns)

    def mean(self, values: Array, weights: Array) -> Array:
        """Give each pixel the mean of ``[map, component, *shape]`` over the maps and over its regions."""
        shares = self.shares.reshape(len(self), -1)
        sums = (values * weights).sum(axis=0).reshape(-1, self.basis.size) @ shares.T
        areas = weights.sum(axis=0).reshape(-1, self.basis.size) @ shares.T
        overall = sums.sum(axis=1, keepdims=True) / areas.sum(axis=1, keepdims=True)
        means = np.divide(sums, areas, out=overall.repeat(len(self), axis=1), where=areas > 0)
        return np.asarray(means @ shares).reshape(values.shape[1:])

    def range(self, maps: Maps, component: int) -> Array:
        """Give ``[2, *shape]``: the least and the greatest value of some maps in each pixel's regions."""
        values, seen = maps.values[:, component], maps.seen[:, component]
        inside = [values[seen & (share > 0)] for share in self.shares]
        ends = [np.percentile(own if own.size else values[seen], [0, 100]) for own in inside]
        return np.asarray(np.tensordot(ends, self.shares, (0, 0)))

    def trend(self, maps: Maps) -> Array:
        """Fit the patterns to some maps by least squares, in each region. Gives ``[component, *shape]``."""
        if self.patterns is None:
            has_mean = self.basis.has_mean.reshape(-1, *[1] * len(self.basis.shape))
            return np.asarray(self.mean(maps.values, maps.weights) * has_mean)
        sums, weights = (maps.values * maps.weights).mean(axis=0), maps.weights.mean(axis=0)
        fitted = np.zeros_like(sums)
        for share in self.shares:
            inside = np.flatnonzero(share)
            for channel in self.basis.channels:
                patterns = self.patterns[:, channel, inside]
                weighted = patterns * share[inside]
                observed = weighted * weights[channel, inside].clip(_PRIOR)
                gram = np.tensordot(observed, patterns, ((1, 2), (1, 2)))
                amplitudes = np.linalg.lstsq(gram, np.tensordot(weighted, sums[channel, inside], 2))[0]
                fitted[channel, inside] += np.tensordot(amplitudes, weighted, 1)
        return np.asarray(fitted)


def shares_between(values: Array, knots: Array) -> Array:
    """Give ``[knot, *shape]``, in which each value is shared between the two knots around it."""
    return np.array([np.interp(values, knots, row) for row in np.eye(len(knots))], np.float32)


def pole_of_plane(maps: Maps, frame: str | None) -> Array | None:
    """Find the pole towards which the first scalar, or else P, dims as a slab does: by the cosecant law."""
    if not isinstance(maps.basis, Harmonics):
        return None
    first = min(maps.basis.scalars, default=0)
    brightness = maps.values[:, first] if maps.basis.scalars else np.linalg.norm(maps.values[:, :2], axis=1)
    coarse = Harmonics((healpix.count(min(maps.basis.nside, _SEARCH_NSIDE)),), (0,))
    areas = coarse.resized(maps.weights[:, first]).sum(axis=0)
    sums = coarse.resized(maps.weights[:, first] * brightness).sum(axis=0)
    seen = np.flatnonzero(areas)
    if len(seen) < _LEAST_SEEN * len(areas):
        return None
    directions = healpix.vectors(coarse.nside, seen)
    ranks = rankdata(sums[seen] / areas[seen])  # or a few clouds would decide
    scores = zscore(ndtri(ranks / (len(seen) + 1)))

    def misfit(pole: Array) -> float:
        return float(np.mean(scores * zscore(np.log(abs(directions @ pole) / np.linalg.norm(pole) + _SLAB))))

    guess = min(healpix.vectors(2, np.arange(healpix.count(2) // 2)), key=misfit)  # a pole has two ends
    best = scipy.optimize.minimize(misfit, guess, method="Nelder-Mead")
    pole, galactic = best.x / np.linalg.norm(best.x), healpix.rotation("galactic", frame or "galactic")[:, 2]
    if best.fun * np.sqrt(len(seen) / len(areas)) < -_ANY_PLANE and best.fun < misfit(galactic) - _AS_GOOD:
        return np.asarray(pole)
    return galactic if misfit(galactic) < -_GALACTIC_PLANE else None
