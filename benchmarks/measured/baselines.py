"""What edges and holes do to the baseline descriptors, on random-phase fields of spectrum k^-beta."""

import numpy as np
from common import row

from skyscat import WST2D, DeltaVariance, PowerSpectrum
from skyscat.simulate import fbm_field

SIDE = 128


def periodic(beta: float, side: int, count: int = 8) -> np.ndarray:
    return np.array([fbm_field(side, beta=beta, seed=seed) for seed in range(count)])


def cut_from(images: np.ndarray) -> np.ndarray:
    """Cut 16 parts of half the side from each image, so that all its pixels count equally."""
    shifts = SIDE // 2 * np.array(list(np.ndindex(4, 4)))
    return np.array([np.roll(image, shift, (0, 1))[:SIDE, :SIDE] for image in images for shift in shifts])


def holes(count: int, radius: float) -> np.ndarray:
    centres = np.random.default_rng(0).uniform(0, SIDE, (count, 2, 1, 1))
    return (((np.indices((SIDE, SIDE)) - centres) ** 2).sum(axis=1) > radius**2).all(axis=0)


def print_changes(name: str, found, truth) -> None:
    """Print the largest change in S1 and in S2, after averaging over images and orientations."""
    first = found.S1.mean(axis=(0, 2)) / truth.S1.mean(axis=(0, 2))
    second = found.S2.mean(axis=(0, 2, 3)) / truth.S2.mean(axis=(0, 2, 3))
    row(name, f"{abs(first - 1).max():.1%}", f"{abs(second - 1).max():.1%}")


def scattering() -> None:
    """Find how far edges and holes move the coefficients of `WST2D`."""
    row("images", "S1", "S2")
    whole = WST2D(4, periodic=True)
    for beta in (0, 2, 4):
        parents = periodic(beta, 2 * SIDE)
        print_changes(f"cut from periodic ones, beta {beta}", WST2D(4)(cut_from(parents)), whole(parents))
    images = periodic(3, SIDE, count=200)
    masks = {
        "holes of radius 12": holes(8, 12),
        "holes of radius 5": holes(110, 5),
        "single pixels": np.random.default_rng(0).random((SIDE, SIDE)) < 0.5,
    }
    for name, mask in masks.items():
        print_changes(f"{1 - mask.mean():.0%} missing, in {name}", whole(images, mask=mask), whole(images))


def slopes() -> None:
    """Find the error of the slope that `DeltaVariance` gives."""
    betas = np.linspace(2, 4, 41)
    for side in (64, 128, 256):
        found = DeltaVariance(periodic=True)([fbm_field(side, beta=b, seed=i) for i, b in enumerate(betas)])
        print(f"rms error of beta, periodic {side}: {np.sqrt(np.mean((found.beta - betas) ** 2)):.3f}")
    found = DeltaVariance()([fbm_field(2 * SIDE, beta=b, seed=i)[:SIDE, :SIDE] for i, b in enumerate(betas)])
    print(f"rms error of beta, cut: {np.sqrt(np.mean((found.beta - betas) ** 2)):.3f}")


def spectra() -> None:
    """Find the power that edges add to `PowerSpectrum`."""
    edges = np.array([2, 4, 8, 16]) / SIDE
    for beta in (3, 4):
        parents = periodic(beta, 2 * SIDE)
        truth = PowerSpectrum(edges, periodic=True)(parents).mean().power
        excess = PowerSpectrum(edges)(cut_from(parents)).mean().power / truth - 1
        print(f"excess power in the three lowest octaves, beta {beta}: {excess.round(2)}")


PARTS = scattering, slopes, spectra
