"""Seeded images of exponentiated fractional Brownian motion (fBm), as models of column density."""

import functools

import numpy as np
import scipy

from skyscat.arrays import Array
from skyscat.errors import InputError, check_count
from skyscat.simulate.skies import MOST_SLOPE
from skyscat.simulate.spectra import Seed
from skyscat.work import memory

PARENT = 4  # an image is cut from a periodic field that is this many times as wide
MOST_SIGMA = 10.0  # so that an image stays finite in single precision, out to 8 deviations


@functools.lru_cache(maxsize=2)
def _log_wavenumbers(size: int) -> Array:
    k = np.hypot(scipy.fft.fftfreq(size, 1 / size)[:, None], scipy.fft.rfftfreq(size, 1 / size))
    return np.log(k.clip(1), dtype=np.float32)


def fbm_field(size: int, *, beta: float = 3.0, seed: Seed = None) -> Array:
    """Simulate a periodic square whose Fourier modes have random phases and a power law's amplitudes.

    Parameters
    ----------
    size
        The side, in pixels.
    beta
        The power of each mode is exactly proportional to ``k ** -beta``.
    seed
        Anything that ``numpy.random.default_rng`` takes.

    Returns
    -------
    Array
        ``[row, column]``, of mean 0 and variance 1, in single precision.

    Examples
    --------
    >>> skyscat.simulate.fbm_field(64, beta=3.0, seed=0).shape
    (64, 64)

    """
    size = check_count("size", size, 3)
    if not 0 <= beta <= MOST_SLOPE:
        raise InputError(f"beta must be from 0 to {MOST_SLOPE:g}, not {beta}")
    memory.require(32 * size**2, f"simulating {size} x {size} pixels", "use a smaller size")
    log_k = _log_wavenumbers(size)
    phases = 2 * np.pi * np.random.default_rng(seed).random(log_k.shape, np.float32)
    own_mirrors = [0] if size % 2 else [0, size // 2]
    for column in own_mirrors:  # these hold both k and -k, which must be conjugate
        flipped = phases[own_mirrors, column] > np.pi
        phases[:, column] -= phases[-np.arange(size), column]
        phases[own_mirrors, column] = np.pi * flipped
    modes = np.exp(-float(beta) / 2 * log_k) * (np.cos(phases) + 1j * np.sin(phases))
    modes[0, 0] = 0
    field = scipy.fft.irfft2(modes, (size, size))
    return np.asarray(field / field.std())


def lognormal_image(
    size: int = 128,
    *,
    beta: float = 3.0,
    sigma: float = 1.0,
    noise: float = 0.05,
    clip: float | None = 2.5,
    seed: Seed = None,
) -> Array:
    """Simulate a noisy image that is not periodic: a corner of ``exp(sigma * fbm_field(4 * size))``.

    Parameters
    ----------
    size
        The side, in pixels.
    beta
        The index of the power spectrum of the logarithm.
    sigma
        The deviation of the logarithm over the whole periodic field, also called S.
    noise
        White noise is added, of a deviation drawn uniformly from 0 to this share of the image's.
    clip
        Pixels are then limited to this many deviations from the mean. None leaves them alone.
    seed
        Anything that ``numpy.random.default_rng`` takes. One seed gives one pattern for all values of the
        other parameters but `size`.

    Returns
    -------
    Array
        ``[row, column]``.

    Examples
    --------
    >>> bool(skyscat.simulate.lognormal_image(32, noise=0, seed=0).min() > 0)
    True

    """
    size = check_count("size", size, 2)
    if not 0 <= sigma <= MOST_SIGMA:
        raise InputError(f"sigma must be from 0 to {MOST_SIGMA:g}, not {sigma}")
    if not 0 <= noise < np.inf:
        raise InputError(f"noise must be finite and not negative, not {noise}")
    if clip is not None and not 0 < clip < np.inf:
        raise InputError(f"clip must be None, or finite and positive, not {clip}")
    random = np.random.default_rng(seed)
    image = np.exp(sigma * fbm_field(PARENT * size, beta=beta, seed=random)[:size, :size].astype(float))
    image += random.normal(0, noise * random.random() * image.std(), image.shape)
    if clip is None:
        return image
    mean, reach = image.mean(), clip * image.std()
    return np.asarray(image.clip(mean - reach, mean + reach))


def lognormal_images(
    count: int,
    size: int = 128,
    *,
    beta: tuple[float, float] = (2.0, 4.0),
    sigma: tuple[float, float] = (0.0, 3.0),
    seed: Seed = None,
) -> tuple[Array, Array]:
    """Simulate a `lognormal_image` for each of many uniform draws of `beta` and `sigma`.

    Parameters
    ----------
    count
        The number of images. A larger one with the same `seed` begins with the same images.
    size
        Their side, in pixels.
    beta, sigma
        The limits of each.
    seed
        Anything that ``numpy.random.default_rng`` takes.

    Returns
    -------
    images, truth : Array
        ``[image, row, column]``, in single precision, and ``[image, (beta, sigma)]``.

    Examples
    --------
    >>> images, truth = skyscat.simulate.lognormal_images(5, 16, seed=0)
    >>> images.shape, truth.shape
    ((5, 16, 16), (5, 2))

    """
    count, size = check_count("count", count, 1), check_count("size", size, 2)
    for name, span, most in (("beta", beta, MOST_SLOPE), ("sigma", sigma, MOST_SIGMA)):
        if np.shape(span) != (2,) or not 0 <= span[0] <= span[1] <= most:
            raise InputError(f"{name} must be a range (low, high) within 0 to {most:g}, not {span}")
    memory.require(4 * count * size**2, f"simulating {count} images", "ask for fewer at a time")
    images, truth = np.empty((count, size, size), np.float32), np.empty((count, 2))
    for index, random in enumerate(np.random.default_rng(seed).spawn(count)):
        truth[index] = random.uniform(*beta), random.uniform(*sigma)
        images[index] = lognormal_image(size, beta=truth[index, 0], sigma=truth[index, 1], seed=random)
    return images, truth
