"""Forwards to the module that holds this."""

from skyscat.pipeline.survey import as_field

__all__ = ["as_field"]
