"""The scales on which B alone can be tested."""

from typing import Any, NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import remark
from skyscat.maps.fields import Field
from skyscat.maps.pairs import channel_names, mode_of
from skyscat.results.descriptor import Descriptor
from skyscat.scattering.channels import ChannelCoefficients
from skyscat.scattering.scatcov import ScatCov

# Averaging Q and U into pixels folds what is finer than a pixel into both E and B. These bound what
# benchmarks/measured/scale_cuts.py measures for a pure E whose C_l falls as l^-0.5 or faster.
_ALIASED = 0.125  # of E's power at the finest scale, in the finest B
_FALL = 30  # of that power, from each scale to the next
_SIGNAL_FALL = 6  # of E's own, by which a coarser scale stands in for the finest if that has no sky
# A mask's edge leaks E into B. On that script's footprint, it grows as the square of the share near an edge.
_LEAKED = 0.02  # of E's power at the same scale, if that share is one


def tests_b_alone(sky: Field, descriptor: Descriptor[Any]) -> list[str]:
    """Name the channels that a descriptor measures on the sphere, if all are the B of a field of spin 2."""
    table, owners = descriptor.table(sky.grid, spins=sky.spins), channel_names(sky.spins)
    tested = sorted({name for names in table.channels for name in names})
    return tested if table.windows and all(mode_of(b) == "B" and sky.spins[owners[b]] for b in tested) else []


class _Modes(NamedTuple):
    """``[channel, scale]``: E's `signal`, which is its power beyond B's, and the `scatter` of B's power."""

    signal: Array
    scatter: Array
    measured: ChannelCoefficients


def _modes(sky: Field, b_channels: list[str]) -> _Modes:
    owners = channel_names(sky.spins)
    modes = [list(channel_names({owners[b]: 2})) for b in b_channels]
    c = ScatCov(channels=[name for both in modes for name in both]).measure(sky.detached()).iso_mean()
    assert isinstance(c, ChannelCoefficients) and c.settings.windows is not None
    e, b = np.array([[c[name].S2 for name in both] for both in modes]).swapaxes(0, 1)
    return _Modes(e - b, b * c.settings.windows.white()[1] / np.sqrt(c.sky_fraction.max()), c)


def unaliased_lmax(sky: Field, b_channels: list[str]) -> int | None:
    """Give the `lmax` that keeps E's aliasing out of some B channels, or None if none is needed.

    A scale is kept if the most that can alias into it is within its scatter.
    """
    signal, scatter, c = _modes(sky, b_channels)
    windows, j = c.settings.windows, np.arange(c.settings.scales)
    assert windows is not None

    signals = signal * _SIGNAL_FALL**j
    finest = np.take_along_axis(signals, np.isfinite(signals).argmax(axis=1, keepdims=True), axis=1)
    spoilt = np.flatnonzero((_ALIASED * finest / float(_FALL) ** j > scatter).any(axis=0))
    if not len(spoilt):
        return None
    lmax = int(windows.reaches()[min(spoilt[-1] + 1, j[-1])])
    remark(
        f"B is tested with `lmax={lmax}`, as binning can alias E into finer scales"
        "; give `lmax=` to choose another"
    )
    return lmax


def unleaked_wavelength(sky: Field, simulation: Field, b_channels: list[str]) -> float:
    """Give the wavelength from which the mask may leak more E into B than its scatter, in degrees.

    A `simulation` that has even half of the signal is taken to have the leakage too.
    """
    signal, scatter, c = _modes(sky, b_channels)
    lacking = _modes(simulation, b_channels).signal < signal / 2
    near_an_edge = 1 - c.sky_fraction * c.settings.shape[0] / np.count_nonzero(sky.footprint)
    spoilt = (lacking & (_LEAKED * near_an_edge**2 * signal > scatter)).any(axis=0)
    if not spoilt.any():
        return np.inf
    longest = float(c.wavelengths[spoilt.argmax()] / np.sqrt(2))  # halfway to the next finer scale
    remark(
        f"B is tested on wavelengths under {longest:.3g} degrees, as the mask leaks E into longer ones"
        "; to test them all, give the null maps a signal"
    )
    return longest
