"""What a model is told and what it learns: all that judging a map, or storing the model, may read."""

import dataclasses
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from skyscat.arrays import Array, Json
from skyscat.errors import about
from skyscat.learn.classification import Classification
from skyscat.learn.masks import KeptMasks
from skyscat.learn.measuring import MIN_SKY, Sampler
from skyscat.learn.migrations import OldNovelty
from skyscat.learn.novelty import Novelty
from skyscat.learn.nuisances import Beam, Instrument, NoiseLike, Range
from skyscat.learn.regression import Regression
from skyscat.learn.response import Response
from skyscat.maps.fill import Missing
from skyscat.maps.grid import Grid
from skyscat.maps.skymap import SkyMap
from skyscat.maps.units import in_unit
from skyscat.pipeline import Reading
from skyscat.results.descriptor import Descriptor
from skyscat.results.estimator import Estimator
from skyscat.results.features import FeatureTable

Learnt = TypeVar("Learnt", Classification, Regression)


@dataclass(eq=False, repr=False)
class ModelState(Estimator, Generic[Learnt]):
    """The parameters and the attributes of a model, as `SkyClassifier` describes them."""

    CONTENT: ClassVar[str]  # what its file says that it holds

    descriptor: Descriptor[Any] | None = None
    cells: int | None = None
    _: KW_ONLY
    nside: int | None = None
    beam: Range = None
    noise: NoiseLike = None
    exact: bool = False
    min_scale: float | None = None
    max_scale: float | None = None
    lmax: float | None = None
    map_transform: str | None = None
    min_sky: float = MIN_SKY
    nest: bool | None = None
    missing: Missing = None
    keep_zeros: bool = False
    mpi: bool = True

    model_: Learnt = dataclasses.field(init=False)
    descriptor_: Descriptor[Any] = dataclasses.field(init=False)
    grid_: Grid = dataclasses.field(init=False)
    spins_: dict[str, int] = dataclasses.field(init=False)
    units_: dict[str, str | None] = dataclasses.field(init=False)
    reading_: Reading = dataclasses.field(init=False)
    instrument_: Instrument = dataclasses.field(init=False)
    columns_: Array = dataclasses.field(init=False)
    offsets_: Array = dataclasses.field(init=False)
    response_: Response | OldNovelty | None = dataclasses.field(init=False)
    novelty_: Novelty | OldNovelty = dataclasses.field(init=False)
    masks_: KeptMasks = dataclasses.field(init=False)
    evened_: bool = dataclasses.field(init=False)
    inputs_: Json = dataclasses.field(init=False)

    @property
    def mask_(self) -> SkyMap | Array | None:
        """The product of the `masks_` that all channels share, or None."""
        return self.masks_.product

    @property
    def table_(self) -> FeatureTable:
        """What each of the features in use is."""
        table = self.descriptor_.table(self.grid_, self.cells, self.spins_)
        return table.chosen(np.flatnonzero(self.columns_))

    @property
    def feature_names_(self) -> list[str]:
        """The features in use."""
        return self.table_.names

    @property
    def sampler_(self) -> Sampler:
        """What measures a new map as those of the training were."""
        levels = not isinstance(self.novelty_, OldNovelty)
        settings = self.cells, self.min_sky, self.map_transform, self.lmax
        return Sampler(self.descriptor_, self.spins_, *settings, levels=levels)

    def scale_limits(self, grid: Grid) -> dict[str, float | None]:
        """Give `min_scale` and `max_scale` by name, in arcminutes, or off the sphere in pixels."""
        limits = {}
        for name in ("min_scale", "max_scale"):
            with about(name):
                limits[name] = in_unit(getattr(self, name), Beam().unit(grid))
        return limits
