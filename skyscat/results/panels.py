"""What a result shows in a figure, said without importing matplotlib."""

from collections.abc import Sequence
from typing import NamedTuple

from skyscat.arrays import Array

MULTIPOLE = "multipole ℓ"  # the label of an axis that also gets a scale of degrees
HEIGHT = "height, in standard deviations"  # the label of the one axis that is linear
POWER = "power: S2"  # the title of a panel that also gets the square of the field's unit


class Panel(NamedTuple):
    """Curves ``[..., line, x]`` to draw, a label for each line, and whether the y axis may be logarithmic."""

    title: str
    x_label: str
    x: Array
    curves: Array
    lines: Sequence[str] = ("",)
    logarithmic: bool = True
