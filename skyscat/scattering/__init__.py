"""Scattering covariances: the descriptor, its cascade and its result."""
