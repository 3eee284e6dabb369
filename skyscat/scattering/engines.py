"""What an engine is, and the native one, which runs the cascade on Numba's kernels or on torch's."""

from collections.abc import Iterator, Mapping
from typing import Literal, Protocol, get_args

from skyscat.errors import InputError, check_choice
from skyscat.maps.fields import Field
from skyscat.scattering import budget
from skyscat.scattering.batches import Batch, batches
from skyscat.scattering.estimates import Estimate, estimate
from skyscat.scattering.kernels import devices
from skyscat.scattering.kernels.devices import Kernels
from skyscat.scattering.plan import Plan

Ability = Literal[
    "cells",
    "jackknife",
    "gradients",
    "CUDA",
    "crosses with E or B",
    "many pairs in one pass",
    "RING order",
    "lists of pixels",
    "a sky in parts",  # of which each rank holds one
]


class Engine(Protocol):
    """Something that measures batches. Making one checks its device and options, and costs nothing."""

    can: frozenset[Ability]
    sphere_wavelets: tuple[str, ...]  # the first is the default

    @property
    def kernels(self) -> Kernels:
        """Those that work out the masks, and any gradient."""

    def batches(self, plan: Plan, field: Field) -> Iterator[Batch]:
        """Cut a field into batches that the engine can take, or refuse it if it would not fit in memory."""

    def measure(self, batch: Batch) -> list[Estimate]:
        """Give the statistics of each of the plan's pairs."""


class NativeEngine:
    """The `Engine` of skyscat's own cascade: with Numba on the processor, and with torch on a CUDA device."""

    can: frozenset[Ability] = frozenset(get_args(Ability))
    sphere_wavelets: tuple[str, ...] = ("sharp", "uniform", "foscat")

    def __init__(self, device: str | None, options: Mapping[str, object]) -> None:
        self.device = device or "cpu"
        check_choice("device, on the native engine,", self.device.split(":")[0], ("cpu", "cuda"))
        if options:
            raise InputError(f'the native engine does not do {", ".join(options)}; use `engine="foscat"`')
        if self.device != "cpu":
            self.can -= {"a sky in parts"}

    @property
    def kernels(self) -> Kernels:
        """Those of the device."""
        return devices.kernels_for(self.device)

    def batches(self, plan: Plan, field: Field) -> Iterator[Batch]:
        """Yield batches that stay in the processor's cache."""
        return batches(plan, field, budget.batch_size(plan), weightings=True)

    def measure(self, batch: Batch) -> list[Estimate]:
        """Run the cascade."""
        return estimate(batch.at_finest_scale(), self.kernels)
