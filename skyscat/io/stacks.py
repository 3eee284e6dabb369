"""Moved."""

from skyscat.pipeline.stacks import Fields, Place, Plane, Stack, channels_of

__all__ = ["Fields", "Place", "Plane", "Stack", "channels_of"]
