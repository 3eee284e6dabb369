"""What every baseline descriptor does: take batches, and serve as a scikit-learn transformer."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from skyscat.arrays import Array
from skyscat.baselines.fields import Fields, Group, groups, on_grid
from skyscat.baselines.statistics import Settings, Statistics
from skyscat.baselines.support import Shape
from skyscat.errors import InputError, check_choice
from skyscat.estimator import Estimator

Result = TypeVar("Result", bound=Statistics)


def check_increasing(name: str, values: Any, least: float, most: float, longest: int = 256) -> list[float]:
    """Return two or more increasing numbers within a range, as a list."""
    try:
        array = np.asarray(values, float)
    except (TypeError, ValueError):
        array = np.empty(0)
    sized = array.ndim == 1 and 2 <= len(array) <= longest
    if not (sized and least <= array[0] and array[-1] <= most and (array[1:] > array[:-1]).all()):
        count = "2" if longest == 2 else f"2 to {longest}"
        raise InputError(f"{name} must be {count} increasing numbers from {least:g} to {most:g}")
    return [float(value) for value in array]


class Descriptor(Estimator, Generic[Result]):
    """A way to describe fields by a few numbers.

    Attributes
    ----------
    geometry
        What it describes: "2d", "3d" or "healpix".
    result
        The class of what a call returns.

    """

    geometry: ClassVar[str] = "2d"
    result: type[Result]
    periodic: bool

    def __call__(self, field: Any, *, mask: Any = None) -> Result:
        """Describe a field, or a batch along any leading axes.

        Parameters
        ----------
        field
            NaN, infinity, UNSEEN and a masked array's mask all mean missing.
        mask
            Weights from 0 to 1; no value under a zero affects the result. Its leading axes
            broadcast against the field's.

        Raises
        ------
        InputError
            If a parameter cannot be used, if a field is constant, too small or wholly masked, or
            if the job would not fit in memory.

        """
        fields = self._fields(field, mask)
        return self._described(fields, self.settings(fields.shape), self._measure)

    def settings(self, shape: Shape) -> Settings:
        """Check the parameters, and resolve their defaults for fields of that shape."""
        check_choice("periodic", self.periodic, (True, False))
        return {"shape": list(shape), "periodic": bool(self.periodic)} | self._resolve(shape)

    def fit(self, fields: Any, labels: Any = None, *, mask: Any = None) -> Self:
        """Learn the features' names, and their means, which stand in for any that cannot be measured."""
        self.fit_transform(fields, mask=mask)
        return self

    def fit_transform(self, fields: Any, labels: Any = None, *, mask: Any = None) -> Array:
        """Do `fit` and `transform` in one pass."""
        result = self(fields, mask=mask)
        features = result.features()
        known = np.ma.masked_invalid(features.reshape(-1, features.shape[-1]))
        self.settings_, self.names_ = result.settings, result.names_of_features()
        self.means_ = known.mean(axis=0).filled(0)
        return np.where(np.isnan(features), self.means_, features)

    def transform(self, fields: Any, *, mask: Any = None) -> Array:
        """Give ``[..., feature]``: real and finite features, free of units and zero level."""
        result = self(fields, mask=mask)
        if hasattr(self, "settings_"):
            result.check_settings(self.settings_, ignoring=("shape",))
        features = result.features()
        return np.where(np.isnan(features), getattr(self, "means_", 0.0), features)

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Name the columns of `transform`, after `fit`."""
        if not hasattr(self, "names_"):
            raise InputError("call fit first: the features depend on the size of the fields")
        return np.array(self.names_, object)

    def _fields(self, field: Any, mask: Any) -> Fields:
        return on_grid(field, mask, 3 if self.geometry == "3d" else 2)

    @abstractmethod
    def _resolve(self, shape: Shape) -> Settings:
        """Give the settings that are the descriptor's own."""

    @abstractmethod
    def _measure(self, group: Group, settings: Settings) -> dict[str, Array]:
        """Give the arrays of the result, in the fields' units, each with a first axis of fields."""

    def _described(
        self, fields: Fields, settings: Settings, measure: Callable[[Group, Settings], dict[str, Array]]
    ) -> Result:
        parts = [
            {"S0": group.mean, "deviation": group.deviation} | measure(group, settings)
            for group in groups(fields, settings["periodic"])
        ]
        arrays = {
            name: np.concatenate([part[name] for part in parts]).reshape(fields.leading + first.shape[1:])
            for name, first in parts[0].items()
        }
        return self.result(arrays, settings)
