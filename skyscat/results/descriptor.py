"""`Descriptor`: what `ScatCov` and every baseline do, from taking fields in to serving scikit-learn."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError, about, check_count, remark
from skyscat.maps.fields import Field
from skyscat.maps.fill import UNSTATED, Fill, Missing
from skyscat.maps.grid import Grid
from skyscat.maps.projections import check_pixel_size
from skyscat.pipeline import FieldLike, MaskLike, Reading, Survey, as_field, is_one_map, samples_of
from skyscat.pipeline.survey import observation_of
from skyscat.results.estimator import Estimator
from skyscat.results.features import Features, FeatureTable
from skyscat.results.result import Result
from skyscat.sphere.healpix import check_nside

# A feature that is mostly filled in has next to no variance, and a linear model would give it a huge weight.
# The share is a judgement, not a measurement.
_LEAST_MEASURED = 0.8

Units = Mapping[str, str | None]
Spins = Mapping[str, int]
Measured = TypeVar("Measured", bound=Result)


class _Columns(NamedTuple):
    """What `transform` gives, and what it was made of."""

    values: Array
    table: FeatureTable
    grid: Grid
    units: Units
    fill: Fill


class Descriptor(Estimator, ABC, Generic[Measured]):
    """A way to describe fields by a few numbers. It is also a scikit-learn transformer.

    Attributes
    ----------
    geometry
        What it describes: "healpix", "1d", "2d" or "3d".
    nest
        The ordering of HEALPix maps and masks that are given as bare arrays.
    amplitude
        Whether the features keep the field's amplitude, and so depend on its unit.

    """

    geometry: str
    nest: bool | None = None
    amplitude: bool = False

    def __call__(
        self, field: FieldLike, *, mask: MaskLike = None, missing: Missing = None, keep_zeros: bool = False
    ) -> Measured:
        """Measure a field, or a batch along any leading axes.

        Parameters
        ----------
        field
            An array, a `SkyMap`, a path or a list of them. NaN, infinity, UNSEEN and a masked
            array's mask all mean missing.
        mask
            Relative weights; no value under a zero affects the result. Its leading axes
            broadcast against the field's.
        missing, keep_zeros
            Values that mean unobserved, and whether all others are data. By default the maps tell.

        Returns
        -------
        Result
            With NaN for a member of a batch that cannot be measured.

        Raises
        ------
        InputError
            If a parameter cannot be used, if no field can be measured, or if the job would not fit
            in memory.

        """
        return self.measure(
            as_field(field, self.geometry, mask=mask, nest=self.nest, fill=Fill.of(missing, keep_zeros))
        )

    @abstractmethod
    def measure(self, field: Field) -> Measured:
        """Measure a field that has been checked."""

    @abstractmethod
    def table(self, grid: Grid, cells: int | None = None, spins: Spins | None = None) -> FeatureTable:
        """Check the parameters, and say what features the fields on a grid have, or each of their cells.

        `spins` are those of the fields' channels. Default: one scalar.
        """

    @abstractmethod
    def describe(self, field: Field, cells: int | None = None) -> Features:
        """Give the features of `table`. With `cells`, the last leading axis is that of the cells."""

    def resolved(self, grid: Grid, cells: int | None = None) -> Self:
        """Give a copy that holds its own defaults for a grid, so that it never changes with skyscat's."""
        return type(self)(**self.get_params(deep=False))

    def check_cells(self, cells: int | None) -> int | None:
        """Return `cells` if it is None or an nside, and the fields are skies."""
        if cells is not None and self.geometry != "healpix":
            raise InputError("cells need a HEALPix map")
        return None if cells is None else check_nside(check_count("cells", cells, 1))

    def fit(
        self,
        X: FieldLike,
        y: object = None,
        *,
        mask: MaskLike = None,
        missing: Missing = None,
        keep_zeros: bool = False,
    ) -> Self:
        """Learn the features' names, and their means, which stand in for any that cannot be measured.

        A feature that is missing in over a fifth of the fields is always its mean.
        `mask` and the fill are kept, and `transform` applies them too.
        """
        self._fitted(X, mask, Fill.of(missing, keep_zeros))
        return self

    def fit_transform(
        self,
        X: FieldLike,
        y: object = None,
        *,
        mask: MaskLike = None,
        missing: Missing = None,
        keep_zeros: bool = False,
    ) -> Array:
        """Do `fit` and `transform` in one pass."""
        return self._filled(self._fitted(X, mask, Fill.of(missing, keep_zeros)), X)

    def transform(
        self, X: FieldLike, *, mask: MaskLike = None, missing: Missing = None, keep_zeros: bool = False
    ) -> Array:
        """Give ``[..., feature]``: real features, free of units and zero level.

        One that cannot be measured is its mean in `fit`, or NaN if there was no fit. What is said here of
        the fill replaces what `fit` knew.
        """
        stated = Fill.of(missing, keep_zeros)
        if not self.__sklearn_is_fitted__():
            found = self._columns(X, mask, stated, {})
            return self._as_output(found.values, lambda: np.array(found.table.names, object), X)
        if mask is None and self._masked_one_by_one:
            raise InputError("fit had a mask for each field, so transform needs masks too: give `mask=`")
        fill = self._fill if stated == UNSTATED else stated
        found = self._columns(X, self._mask if mask is None else mask, fill, self.units_)
        if found.grid.nside != self.grid_.nside or found.table.names != self.table_.names:
            sizes = f"fit had {self.grid_.size}, and these fields have {found.grid.size}"
            raise InputError(f"the features cannot be compared: {sizes}")
        return self._filled(found.values, X)

    def get_feature_names_out(self, input_features: object = None) -> Array:
        """Name the columns of `transform`, after `fit`."""
        self.check_fitted()
        return np.array(self.table_.names, object)

    def _fitted(self, samples: FieldLike, mask: MaskLike, fill: Fill) -> Array:
        found = self._columns(samples, mask, fill, {})
        rows = found.values.reshape(-1, found.values.shape[-1])
        self.means_ = np.nansum(rows, axis=0) / np.isfinite(rows).sum(axis=0).clip(1)
        self._rare = np.isfinite(rows).mean(axis=0) < _LEAST_MEASURED
        self.table_ = found.table
        self.grid_ = found.grid
        self.units_ = found.units
        self._masked_one_by_one = self._are_several(mask)
        self._mask = None if self._masked_one_by_one else mask
        self._fill = found.fill
        return found.values

    def _filled(self, features: Array, samples: FieldLike) -> Array:
        filled = np.where(np.isnan(features) | self._rare, self.means_, features)
        return self._as_output(filled, self.get_feature_names_out, samples)

    def _columns(self, samples: FieldLike, mask: MaskLike, fill: Fill, units: Units) -> _Columns:
        """Give the columns of `transform`. Files are read one at a time, so that any number fit in memory."""
        if isinstance(samples, Field):
            return self._columns_of(as_field(samples, self.geometry, mask=mask), units, fill)
        paths = samples_of(samples)
        if not (paths and all(isinstance(path, str | os.PathLike) for path in paths)):
            observation = observation_of(samples, self.geometry, mask, self.nest, fill)
            return self._columns_of(
                observation.as_given(any_units=not self.amplitude), units, observation.fill
            )
        masks = list(mask) if self._are_several(mask) else [mask] * len(paths)  # type: ignore[arg-type]
        each: list[_Columns] = []
        for index in range(len(paths)):
            observation = Survey(paths, self.geometry, Reading(nest=self.nest), masks=masks, fill=fill)[index]
            with about(observation.name):
                found = self._columns_of(
                    observation.as_given(), each[0].units if each else units, observation.fill
                )
                if each and found.grid.shape != each[0].grid.shape:
                    raise InputError(f"has {found.grid.size} where the first file has {each[0].grid.size}")
                check_pixel_size(found.grid.pixel_size, each[0].grid.pixel_size if each else None)
            each.append(found)
            fill = found.fill
        return each[0]._replace(values=np.stack([found.values for found in each]), fill=fill)

    def _columns_of(self, field: Field, units: Units, fill: Fill) -> _Columns:
        """Describe a field. Where amplitudes count, it is first put in `units`."""
        if any(tensor.requires_grad for tensor in field.tensors):
            remark("features are arrays, with no gradient; for one, call the descriptor on the tensor")
        field = field.in_units(units) if self.amplitude else field
        table = self.table(field.grid, spins=field.spins)
        used = [column for column, row in enumerate(table.rows) if not row.spare]
        values = self.describe(field).values[..., used]
        return _Columns(values, table.chosen(used), field.grid, field.units, fill)

    def _are_several(self, mask: MaskLike) -> bool:
        """Tell a mask for each field from one for all."""
        masks = mask.values() if isinstance(mask, Mapping) else [mask]
        return not all(own is None or is_one_map(own, self.geometry) for own in masks)
