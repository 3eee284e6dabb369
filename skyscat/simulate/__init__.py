"""Simulated skies."""

from skyscat.simulate.skies import gaussian_sky, lognormal_sky, phase_randomised

__all__ = ["gaussian_sky", "lognormal_sky", "phase_randomised"]
