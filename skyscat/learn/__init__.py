"""Learning classes and numbers from skies."""
