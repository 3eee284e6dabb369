"""Simulated skies and images, views of simulated cubes, controls, and the artifacts of instruments."""

from skyscat.simulate.artifacts import (
    phase_randomised_image,
    smoothed_noise,
    white_noise,
    with_beam,
    with_gaps,
    with_stripes,
)
from skyscat.simulate.cubes import column_sky, cumulative_sums, ppv_cube, shell_sky, slices
from skyscat.simulate.gaussian import gaussian_like, phase_randomised
from skyscat.simulate.images import fbm_field, lognormal_image, lognormal_images
from skyscat.simulate.skies import gaussian_sky, lognormal_bins, lognormal_sky, polarised_sky
from skyscat.simulate.views import write_views

__all__ = [
    "column_sky",
    "cumulative_sums",
    "fbm_field",
    "gaussian_like",
    "gaussian_sky",
    "lognormal_bins",
    "lognormal_image",
    "lognormal_images",
    "lognormal_sky",
    "phase_randomised",
    "phase_randomised_image",
    "polarised_sky",
    "ppv_cube",
    "shell_sky",
    "slices",
    "smoothed_noise",
    "white_noise",
    "with_beam",
    "with_gaps",
    "with_stripes",
    "write_views",
]
