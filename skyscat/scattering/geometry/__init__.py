"""Geometries: each gives, for every scale, a wavelet stencil and a way down to the next."""
