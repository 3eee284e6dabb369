"""Null tests of a sky against Gaussian skies or simulations."""
