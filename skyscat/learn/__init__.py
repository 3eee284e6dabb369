"""Classifying skies."""
