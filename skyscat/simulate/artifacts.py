"""What instruments do to images, and control images without the structure of real ones."""

import math

import numpy as np
import scipy
from numpy.typing import ArrayLike

from skyscat.arrays import Array
from skyscat.errors import InputError, check_count
from skyscat.maps.missing import with_nan
from skyscat.maps.units import in_unit
from skyscat.simulate.spectra import Seed
from skyscat.work import memory

Span = tuple[float, float]

_GAP_LEVEL = 0.1  # sets the unit of a gap's `amplitude`
_REACH = 6  # deviations of a beam: 2e-8 of its peak is below single precision
_WINDOW_RADIUS = 100 / 256  # of the side: the taper is 0.11 at the middle of an edge
_WINDOW_POWER = 6  # of the taper, which is then flat over the middle half of an image


def as_images(images: ArrayLike) -> Array:
    """Give floats ``[..., row, column]``, with NaN where missing."""
    values = with_nan(images)
    if values.ndim < 2 or not values.size:
        raise InputError(f"images must have at least two axes and some values, not the shape {values.shape}")
    return values


def _check_span(name: str, span: Span, least: float) -> None:
    if np.shape(span) != (2,) or not least <= span[0] <= span[1] < math.inf:
        raise InputError(f"{name} must be a lower and an upper limit of at least {least:g}, not {span!r}")


def _waves(shape: tuple[int, ...], amplitude: Span, period: Span, seed: Seed) -> Array:
    """Draw a plane wave for each image, with a uniform amplitude, period, direction and phase."""
    _check_span("amplitude", amplitude, 0)
    _check_span("period, in pixels,", period, 2)
    random = np.random.default_rng(seed)
    rows, columns = np.indices(shape[-2:], sparse=True)
    height, length, angle, phase = (
        random.uniform(low, high, (*shape[:-2], 1, 1))
        for low, high in (amplitude, period, (0, np.pi), (0, 2 * np.pi))
    )
    distance = rows * np.sin(angle) + columns * np.cos(angle)
    return np.asarray(height * np.sin(2 * np.pi * distance / length + phase))


def with_stripes(
    images: ArrayLike, *, amplitude: Span = (0.1, 0.3), period: Span = (2, 25), seed: Seed = None
) -> Array:
    """Add a random sinusoid, as a scanning detector or a ground loop does.

    Parameters
    ----------
    images
        ``[..., row, column]``. Each is treated afresh, and its missing pixels stay missing.
    amplitude
        Its limits, as shares of the image's range from least to greatest.
    period
        Its limits, in pixels.
    seed
        Anything that ``numpy.random.default_rng`` takes.

    Returns
    -------
    Array
        The images, in the same shape.

    Examples
    --------
    >>> striped = skyscat.simulate.with_stripes(np.eye(32), amplitude=(0.2, 0.2), seed=0)
    >>> float(abs(striped - np.eye(32)).max().round(2))
    0.2

    """
    values = as_images(images)
    high, low = (extreme.reduce(values, axis=(-2, -1), keepdims=True) for extreme in (np.fmax, np.fmin))
    return np.asarray(values + (high - low) * _waves(values.shape, amplitude, period, seed))


def with_gaps(
    images: ArrayLike, *, amplitude: Span = (0.1, 0.2), period: Span | None = None, seed: Seed = None
) -> Array:
    """Set broad bands to NaN: those where a random sinusoid exceeds 0.1.

    Parameters
    ----------
    images, seed
        As for `with_stripes`.
    amplitude
        Its limits. An amplitude a removes the share ``arccos(0.1 / a) / pi``: up to a third by default.
    period
        Its limits, in pixels. Default: from a sixth of the longer side to all of it.

    Returns
    -------
    Array
        The images, in the same shape.

    Examples
    --------
    >>> holed = skyscat.simulate.with_gaps(np.ones((64, 64)), amplitude=(0.2, 0.2), period=(8, 8), seed=0)
    >>> float(np.isnan(holed).mean().round(1))
    0.3

    """
    values = as_images(images)
    side = max(values.shape[-2:])
    period = (max(side / 6, 2), max(side, 2)) if period is None else period
    return np.where(_waves(values.shape, amplitude, period, seed) > _GAP_LEVEL, np.nan, values)


def with_beam(
    images: ArrayLike, sigma: float, *, aspect: float = 1.0, angle: float = 0.0, periodic: bool = False
) -> Array:
    """Convolve with an elliptical Gaussian, averaging over the pixels that are present.

    Parameters
    ----------
    images
        ``[..., row, column]``. Each is treated afresh, and its missing pixels stay missing.
    sigma
        The beam's deviation along its long axis, in pixels.
    aspect
        The long axis over the short one.
    angle
        Of the long axis, in degrees from the last axis of the array towards the one before.
    periodic
        Whether the images wrap round.

    Returns
    -------
    Array
        The images, in the same shape.

    Examples
    --------
    >>> float(skyscat.simulate.with_beam(np.eye(32), 2.0, periodic=True).max().round(2))
    0.14

    """
    values, sigma, angle = as_images(images), in_unit(sigma, "pixels"), in_unit(angle, "deg")
    if not (0 < sigma < math.inf and 1 <= aspect < math.inf and math.isfinite(angle)):
        raise InputError("a beam needs a positive sigma, an aspect of at least 1 and a finite angle")
    height, width = values.shape[-2:]
    reach = math.ceil(_REACH * sigma)
    if sigma > max(height, width):
        raise InputError(f"a beam of sigma {sigma:g} is wider than the images, of shape {(height, width)}")
    box = (height, width) if periodic else (height + reach, width + reach)
    rows, columns = np.indices((2 * reach + 1,) * 2) - reach
    turned = (columns + 1j * rows) * np.exp(-1j * math.radians(angle)) / sigma
    beam = np.zeros(box)
    np.add.at(
        beam, (rows % box[0], columns % box[1]), np.exp(-(turned.real**2 + (aspect * turned.imag) ** 2) / 2)
    )
    response = scipy.fft.rfft2(beam)
    present = ~np.isnan(values)

    def convolved(maps: Array) -> Array:
        return np.asarray(
            scipy.fft.irfft2(scipy.fft.rfft2(maps.astype(float), box) * response, box)[..., :height, :width]
        )

    weight = convolved(present if not present.all() else np.ones((height, width)))
    return np.asarray(convolved(np.where(present, values, 0)) / np.where(present, weight, np.nan))


def white_noise(shape: tuple[int, ...], *, seed: Seed = None) -> Array:
    """Simulate images of independent pixels, uniform from 0 to 1.

    Parameters
    ----------
    shape
        ``(..., rows, columns)``.
    seed
        Anything that ``numpy.random.default_rng`` takes.

    Returns
    -------
    Array
        The images.

    Examples
    --------
    >>> skyscat.simulate.white_noise((3, 16, 16), seed=0).shape
    (3, 16, 16)

    """
    if np.ndim(shape) != 1 or len(shape) < 2:
        raise InputError(f"the shape must have at least two axes, not {shape!r}")
    sizes = [check_count("each side", size, 1) for size in shape]
    memory.require(8 * math.prod(sizes), "the noise", "ask for fewer or smaller images")
    return np.random.default_rng(seed).random(sizes)


def smoothed_noise(shape: tuple[int, ...], sigma: float = 4.0, *, seed: Seed = None) -> Array:
    """Simulate periodic `white_noise`, smoothed by a Gaussian.

    Parameters
    ----------
    shape, seed
        As for `white_noise`.
    sigma
        The Gaussian's deviation, in pixels.

    Returns
    -------
    Array
        The images.

    Examples
    --------
    >>> float(skyscat.simulate.smoothed_noise((64, 64), 4.0, seed=0).std().round(2))
    0.02

    """
    return with_beam(white_noise(shape, seed=seed), sigma, periodic=True)


def phase_randomised_image(images: ArrayLike, *, periodic: bool = False, seed: Seed = None) -> Array:
    """Give images with the same means and Fourier amplitudes, and random phases.

    Parameters
    ----------
    images
        ``[..., row, column]``. Each is treated afresh, and its missing pixels stay missing. They count as
        the mean, and the rest is scaled to keep the observed variance.
    periodic
        If not, the departures from the mean are first tapered by ``exp(-(r / (100 / 256 side))^6 / 2)``, so
        that the edges add no cross to the spectrum. The taper is scaled to keep the power.
    seed
        Anything that ``numpy.random.default_rng`` takes.

    Returns
    -------
    Array
        The images, in the same shape.

    Examples
    --------
    >>> twin = skyscat.simulate.phase_randomised_image(np.eye(32), periodic=True, seed=0)
    >>> bool(np.isclose(twin.std(), np.eye(32).std()))
    True

    """
    values = as_images(images).astype(float)
    present = ~np.isnan(values)
    shape = values.shape[-2:]
    counts = present.sum(axis=(-2, -1), keepdims=True)
    level = values.sum(axis=(-2, -1), where=present, keepdims=True) / counts.clip(1)
    share = counts.clip(1) / math.prod(shape)  # the phases spread the observed power over all pixels
    departures = np.where(present, values - level, 0) / np.sqrt(share)
    if not periodic:
        rows, columns = ((np.arange(n) - (n - 1) / 2) / (n * _WINDOW_RADIUS) for n in shape)
        window = np.exp(-(np.hypot(rows[:, None], columns) ** _WINDOW_POWER) / 2)
        departures *= window / np.sqrt(np.mean(window**2))
    # The phases of real noise have the symmetry that keeps the result real.
    phases = np.angle(scipy.fft.rfft2(np.random.default_rng(seed).standard_normal(values.shape)))
    spectrum = abs(scipy.fft.rfft2(departures)) * np.exp(1j * phases)
    spectrum[..., 0, 0] = 0
    return np.where(present, level + scipy.fft.irfft2(spectrum, shape), np.nan)
