"""`Channel`: one quantity of a field, with its weights."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from skyscat.arrays import Array
from skyscat.maps.missing import present_in
from skyscat.work.threads import blockwise

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Channel:
    """One quantity: a scalar, or the Q and U of a field of spin 2.

    Attributes
    ----------
    name
        The user's name for it, or "" if it was given alone.
    components
        One array or two, each ``[..., *shape]``. NaN, infinity and UNSEEN mean missing.
    weights
        From 0 to 1, or None. Their leading axes broadcast against those of the components.
    tensors
        For each component, the torch tensor that it came from, or None. Empty if none did.
    is_window
        Whether the weights only say where means are taken, and nothing of the noise.

    """

    name: str
    components: tuple[Array, ...]
    weights: Array | None = None
    unit: str | None = None
    tensors: tuple["Tensor | None", ...] = ()
    is_window: bool = False

    @property
    def spin(self) -> int:
        """0 or 2."""
        return 2 * (len(self.components) - 1)

    @property
    def footprint(self) -> Array:
        """The weights, with zero where a component is missing."""
        if self.weights is None:
            return blockwise(lambda *blocks: present_in(*blocks).astype(np.float32), *self.components)
        return blockwise(
            lambda weights, *blocks: present_in(*blocks) * weights, self.weights, *self.components
        )
