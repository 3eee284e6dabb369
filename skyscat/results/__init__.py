"""Descriptors, and the labelled results that they give."""
