"""Moved."""

from skyscat.io.output import write_field
from skyscat.pipeline.images import Layout, layout_of, read_cube, read_field

__all__ = ["Layout", "layout_of", "read_cube", "read_field", "write_field"]
