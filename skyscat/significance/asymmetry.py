"""A dipole in a sky's local power: the hemispherical asymmetry."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from skyscat.arrays import Array
from skyscat.significance import ranking
from skyscat.sphere import healpix

# The prior. A rank is uniform for any, so it sets only how the test's power is shared among the limits.
_PRIOR = 0.05  # the scatter of each component of a dipole
_LEAST_SIGNAL = 2  # its variance over the noise's, where the modes are too few to show one of that size
_ALL_SCALES = 4  # that ratio at the last limit, which can show a far weaker dipole, and that limit's odds
_LEAST_SPREAD = 0.02  # of a footprint along an axis, over its widest: a cap under 28° has no depth to fit


@dataclass(frozen=True)
class Asymmetry:
    """The modulation ``1 + amplitude * cos(angle from direction)`` of a `channel` up to the multipole `lmax`.

    Attributes
    ----------
    p_value, corrected_p_value
        The share of skies with as clear a dipole, in any direction, channel and `lmax`; and the same,
        allowing for all else that the test looked at.
    amplitude, error
        The dipole's length, less what noise adds to it, and its scatter among the null skies.
    direction
        The longitude and latitude of the most power, in degrees, in the map's frame.

    """

    p_value: float
    corrected_p_value: float
    amplitude: float
    error: float
    direction: tuple[float, float]
    lmax: int
    channel: str

    def __str__(self) -> str:
        size = f"{self.amplitude:.3f} ± {self.error:.3f}{self.channel and ' in '}{self.channel}"
        place = "({:.0f}°, {:+z.0f}°)".format(*self.direction)
        chance = f"p = {self.p_value:.2g} by itself, {self.corrected_p_value:.2g} in the whole test"
        return f"asymmetry: {size} towards {place} up to l = {self.lmax}; {chance}"


class Dipoles:
    """The dipoles of a sky and its null skies, from `power` ``[sky, channel, limit, patch]`` and `area`."""

    def __init__(self, power: Array, area: Array) -> None:
        fits = [_fitted(power[:, channel], own) for channel, own in enumerate(area)]
        self._vectors, self._evidence = (np.stack(part, axis=1) for part in zip(*fits, strict=True))
        odds = np.r_[np.ones(power.shape[2] - 1), _ALL_SCALES]
        evidence = logsumexp(self._evidence, axis=(1, 2), b=odds / odds.mean())
        self.scores = np.sqrt(2 * np.logaddexp(0, evidence))  # far out, in standard deviations

    def clearest(self, channels: Sequence[str], limits: Array, corrected_p_value: float) -> Asymmetry:
        """Describe the first sky's best supported dipole."""
        channel, limit = np.unravel_index(self._evidence[0].argmax(), self._evidence[0].shape)
        vector, *nulls = self._vectors[:, channel, limit]
        length = np.linalg.norm(vector)
        along = np.var(np.dot(nulls, vector / (length or 1)))
        across = np.var(nulls, axis=0).sum() - along
        colatitude, longitude = np.degrees(healpix.angles(vector)).tolist()
        return Asymmetry(
            p_value=float(ranking.corrected(self.scores[0], self.scores)),
            corrected_p_value=corrected_p_value,
            amplitude=float(np.sqrt(max(length**2 - across, 0))),
            error=float(np.sqrt(along)),
            direction=(longitude, 90 - colatitude),
            lmax=int(limits[limit]),
            channel=channels[channel],
        )


def _fitted(power: Array, area: Array) -> tuple[Array, Array]:
    """Fit ``c (1 + 2 A.n)`` to the local power over its usual value.

    Give A ``[sky, limit, 3]``, and the logarithm of its Bayes factor against no dipole.
    """
    seen = np.flatnonzero((area > 0) & (power > 0).all(axis=(0, 1)))
    count, shares = len(power), area[seen] / area[seen].sum()
    relative = power[..., seen] / power[..., seen].mean(axis=0, dtype=float)
    relative /= (relative @ shares)[..., None]
    directions = healpix.vectors(healpix.nside_of(len(area)), seen)
    centre = shares @ directions
    offsets = directions - centre
    moments = (relative * shares) @ offsets / 2
    spread = (offsets.T * shares) @ offsets
    gradients = moments @ np.linalg.pinv(spread, _LEAST_SPREAD)
    squares = (gradients * moments).sum(axis=-1).clip(0)
    scatter = ((squares.sum(axis=0) - squares) / (3 * count - 3)).clip(np.finfo(float).eps)  # of the others
    gradients *= count / (count - 1)  # each sky is part of the usual value
    # On one side of the sky, the mean power holds some of the first sky's dipole: up to a factor of two.
    gradients[0] /= (1 - gradients[0] @ centre).clip(0.5, 2)[:, None]
    signal = (_PRIOR**2 * spread.trace() / 3 / scatter).clip(_LEAST_SIGNAL)
    signal[:, -1] = _ALL_SCALES
    return gradients, squares / scatter / 2 * signal / (1 + signal) - 1.5 * np.log1p(signal)
