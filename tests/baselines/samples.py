"""Random fields for the baselines' tests."""

import numpy as np


def fbm(shape, beta, seed=0, *, exact=False):
    """Make a standardised periodic field of spectrum k^-beta: if `exact`, only the phases are random."""
    modes = np.fft.fftn(np.random.default_rng(seed).standard_normal(shape))
    squares = sum(k**2 for k in np.ix_(*map(np.fft.fftfreq, shape)))
    squares.flat[0] = np.inf
    field = np.fft.ifftn((modes / abs(modes) if exact else modes) * squares ** (-beta / 4)).real
    return (field - field.mean()) / field.std()


def parts_of(images):
    """Cut parts of half the side from periodic images, so that all pixels count about equally."""
    side = len(images[0])
    shifts = side // 4 * np.array(list(np.ndindex(4, 4)))
    return np.array(
        [np.roll(image, shift, (0, 1))[: side // 2, : side // 2] for image in images for shift in shifts]
    )


def lognormal(shape, seed=0):
    return np.exp(0.7 * fbm(shape, len(shape) + 0.7, seed))


def holes(shape, count, radius, seed=0):
    """Make a mask with round holes."""
    random, mask = np.random.default_rng(seed), np.ones(shape)
    for centre in random.uniform(0, shape, (count, len(shape))):
        mask[sum((x - c) ** 2 for x, c in zip(np.indices(shape), centre, strict=True)) < radius**2] = 0
    return mask
