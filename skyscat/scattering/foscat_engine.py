"""The engine that runs foscat itself. This is the only module that imports foscat.

foscat's cascade runs on standardised fields, through a subclass of its ``funct`` that keeps its
tables in memory, never shows it a missing pixel, and pairs the axes of the planar S4 rightly.
"""

import contextlib
import dataclasses
import functools
import io
import math
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from skyscat.arrays import Array, Arrays, Json, torch_defaults
from skyscat.errors import InputError, check_choice
from skyscat.maps.fields import Field
from skyscat.scattering import axes, budget
from skyscat.scattering.batches import Batch, batches, standardising
from skyscat.scattering.engines import Ability
from skyscat.scattering.estimates import Estimate, blank, estimate
from skyscat.scattering.kernels.devices import NUMBA
from skyscat.scattering.masking import PixelMask, bridged, pixel_masks
from skyscat.scattering.plan import Plan, geometry_for
from skyscat.scattering.settings import Settings
from skyscat.sphere import healpix
from skyscat.work import memory

if TYPE_CHECKING:
    from foscat.BkTorch import BkTorch
    from foscat.scat_cov import funct
    from foscat.scat_cov import scat_cov as scat_cov
    from torch import Tensor

_CONSTRUCTOR = ("use_median", "DODIV", "InitWave", "LAMBDA", "slope", "padding", "gpupos", "mask_norm")
_EVAL = ("spin", "edge", "cmat", "cmat2")
_REFUSED = {
    "NORIENT": "use orientations=",
    "KERNELSZ": "use kernel_size=",
    "all_type": "use dtype=",
    "Jmax": "use scales=",
    "norm": "use Coefficients.normalized()",
    "calc_var": "use jackknife=True on the native engine",
    "return_data": "use cells= on the native engine",
    "out_nside": "use cells= on the native engine",
    "cell_ids": "pass SkyMap(values, pixels=, nside=)",
    "mask_thres": "skyscat weighs coarse pixels by their coverage",
    "isMPI": "run the script under mpiexec",
    "TEMPLATE_PATH": "foscat's tables are kept in memory",
    "OSTEP": "foscat does not accept it",
    "nstep_max": "foscat ignores it; use scales=",
}
_ByScale = dict[int, "Tensor"]
# Peak bytes for each pixel of the finest scale, at four orientations in float32, by kernel size.
_BYTES = {("healpix", 3): 29_000, ("healpix", 5): 76_000, ("2d", 5): 4_000, ("1d", 5): 300}


@contextlib.contextmanager
def _contained(on_gpu: bool) -> Iterator[None]:
    """Keep foscat quiet, and off any GPU unless asked: it takes one whenever torch says that there is one."""
    from torch import cuda

    is_available = cuda.is_available
    cuda.is_available = is_available if on_gpu else lambda: False
    try:
        with (
            torch_defaults(),
            contextlib.redirect_stdout(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        cuda.is_available = is_available


class _Repairs:
    """Overrides for foscat's ``funct``. `masks` holds those of a call, by shape of field."""

    masks: dict[tuple[int, ...], PixelMask]
    tables: dict[str, Array]
    present: Array | None
    backend: "BkTorch"
    use_2D: bool

    def save_index(self, path: str, data: Array) -> None:
        self.tables[path] = np.asarray(data)

    def read_index(self, path: str) -> Array:
        return self.tables[path]

    def init_index(self, nside: int, **options: object) -> object:
        masks, self.masks = self.masks, {}  # foscat makes its wavelets of spin 2 by filtering whole skies
        tables = super().init_index(nside, **options)  # type: ignore[misc]
        self.masks = masks
        return tables

    def _mask(self, image: "Tensor") -> tuple[PixelMask | None, Array | None]:
        shape = tuple(image.shape[-2 if self.use_2D else -1 :])
        if (seen := self.masks.get(shape)) is None:
            return None, None
        return seen, seen.moduli if hasattr(image, "is_modulus") else seen.field

    def _normalised(
        self, operate: Callable[["Tensor"], "Tensor"], image: "Tensor", weight: Array
    ) -> "Tensor":
        weight = self.backend.bk_cast(weight[None])
        norm = operate(weight)[0]
        return operate(image * weight[0]) / (norm + (norm == 0))

    def convol(self, image: "Tensor", **options: object) -> "Tensor":
        seen, weight = self._mask(image)
        if seen is not None and weight is not None:
            values = bridged(seen.geometry, image.real.cpu().numpy(), weight)
            image = self.backend.bk_cast(values)
        return super().convol(image, **options)  # type: ignore[misc]

    def ud_grade_2(self, image: "Tensor", **options: object) -> tuple["Tensor", None]:
        def down(x: "Tensor") -> "Tensor":
            even = x[..., : x.shape[-1] // 2 * 2]  # foscat fails on a series of odd length
            return super(_Repairs, self).ud_grade_2(even, **options)[0]  # type: ignore[misc]

        _, weight = self._mask(image)
        return down(image) if weight is None else self._normalised(down, image, weight), None

    def up_grade(self, image: "Tensor", size: int) -> "Tensor":
        up = functools.partial(super().up_grade, nout=size)  # type: ignore[misc]
        return up(image) if self.present is None else self._normalised(up, image, self.present)

    def masked_mean(self, x: "Tensor", mask: "Tensor", **options: object) -> "Tensor":
        seen, _ = self._mask(x)
        if seen is not None:
            mask = self.backend.bk_cast(seen.weight[None])
        return super().masked_mean(x, mask, **options)  # type: ignore[misc]

    def _compute_S3(
        self,
        j2: int,
        j3: int,
        waves: "Tensor",
        mask: "Tensor",
        moduli: _ByScale,
        *args: object,
        **options: object,
    ) -> "Tensor":
        moduli[j2].is_modulus = True  # every modulus comes here before it is filtered or averaged
        return super()._compute_S3(j2, j3, waves, mask, moduli, *args, **options)  # type: ignore[misc]

    def _compute_S4(
        self,
        j1: int,
        j2: int,
        mask: "Tensor",
        first: _ByScale,
        M2convPsi_dic: _ByScale | None = None,
        **options: object,
    ) -> "Tensor":
        if not self.use_2D:
            return super()._compute_S4(j1, j2, mask, first, M2convPsi_dic, **options)  # type: ignore[misc]
        second = first if M2convPsi_dic is None else M2convPsi_dic
        return self.masked_mean(first[j1][:, None] * second[j2][:, :, None].conj(), mask)


@functools.lru_cache(maxsize=2)
def _operator(geometry: str, options: tuple[tuple[str, object], ...]) -> "funct":
    with _contained("gpupos" in dict(options)):
        from foscat import scat_cov, scat_cov1D, scat_cov2D

        base = {"healpix": scat_cov, "2d": scat_cov2D, "1d": scat_cov1D}[geometry].funct
        operator = type("Repaired", (_Repairs, base), {})(
            TEMPLATE_PATH=tempfile.gettempdir(), **dict(options)
        )
    if geometry == "2d" and operator.NORIENT == 1:  # foscat gives that wavelet axes it cannot use
        for part in (operator.ww_RealT, operator.ww_ImagT):
            part[1] = part[1][None, :, :, 0, 0]
    return operator


class FoscatEngine:
    """The `Engine` that runs foscat. The native cascade still gives S0, and says what a mask leaves."""

    can: frozenset[Ability] = frozenset()
    sphere_wavelets: tuple[str, ...] = ("foscat",)
    kernels = NUMBA

    def __init__(self, device: str | None, options: Mapping[str, object]) -> None:
        check_choice("device, on the foscat engine,", (device or "cpu").split(":")[0], ("cpu",))
        if device is not None and "gpupos" in options:
            raise InputError("foscat's gpupos chooses a GPU, so leave `device=` out")
        self.options = dict(options)

    def batches(self, plan: Plan, field: Field) -> Iterator[Batch]:
        """Yield one map at a time or, with the option `spin`, the two that are its Q and U."""
        self._check(plan)
        memory.require(
            sum(budget.needed_bytes(plan)) + self._peak_bytes(plan), "foscat", 'use `engine="native"`'
        )
        if any(plan.spins) or not self.options.get("spin"):
            return batches(plan, field, 1)
        footprints = np.broadcast_to(field.footprint, (*plan.batch_shape, *plan.grid.shape))
        both_seen = footprints.min(axis=-2, keepdims=True)
        channels = tuple(dataclasses.replace(channel, weights=both_seen) for channel in field.channels)
        return batches(plan, Field(field.grid, channels), 2)

    def measure(self, batch: Batch) -> list[Estimate]:
        """Put foscat's statistics in place of the native ones, but for the scales that are empty."""
        if any(batch.plan.spins):
            return self._of_e_and_b(batch)
        fine = batch.at_finest_scale()
        estimates = estimate(fine, NUMBA)
        for (x, y), (native, _) in zip(batch.plan.pairs, estimates, strict=True):
            of = functools.partial(self._statistics, batch, fine)
            found = of([x] if x == y else [x, y])
            if x != y and self.options:  # without options, the native powers are foscat's
                found |= {"S2X": of([x])["S2"], "S2Y": of([y])["S2"]}
            if x != y and batch.plan.both_orders:
                found["S4P"] = of([y, x])["S4"]
            blank(found, np.asarray(np.isnan(native["S2"]).all(axis=-1)))
            native |= found
        return estimates

    def _of_e_and_b(self, batch: Batch) -> list[Estimate]:
        """Measure one Q and U, which foscat takes as two maps of a scalar and turns into E and B."""
        geometry = geometry_for(batch.plan.settings, batch.plan.grid)
        plan = dataclasses.replace(batch.plan, geometry=geometry, spins=(0,), pairs=((0, 0),))
        both = Batch.of(plan, [np.concatenate(batch.values)], batch.weights, batch.places.repeat(2, axis=0))
        ((found, _),) = FoscatEngine(None, self.options | {"spin": 2}).measure(both)
        found["S0"][:] = 0
        return [Estimate({name: a[[x]] for name, a in found.items()}, {}) for x, _ in batch.plan.pairs]

    def _check(self, plan: Plan) -> None:
        refused = dict(_REFUSED)
        for name, geometry in (("LAMBDA", "2d"), ("InitWave", "healpix")):
            if plan.settings.geometry != geometry:
                refused[name] = f"foscat ignores it but for {geometry}"
        for name in self.options:
            if name in refused or name not in (*_CONSTRUCTOR, *_EVAL):
                known = f"the options are {', '.join(_CONSTRUCTOR + _EVAL)}"
                raise InputError(f"the foscat option {name} is not supported: {refused.get(name, known)}")
        has_q_and_u = any(plan.spins) or plan.batch_shape[-1:] == (2,)
        if self._has_spin(plan) and not (plan.settings.nside and has_q_and_u):
            raise InputError("spin needs HEALPix maps of the shape (..., 2, pixels): Q and U")

    def _has_spin(self, plan: Plan) -> bool:
        return any(plan.spins) or bool(self.options.get("spin"))

    def _orientations(self, settings: Settings) -> int:
        """Count those of the result: foscat's option DODIV adds two."""
        return settings.orientations + (2 if self.options.get("DODIV") and settings.geometry != "1d" else 0)

    def _peak_bytes(self, plan: Plan) -> float:
        settings, share = plan.settings, self._orientations(plan.settings) / 4
        # S4's products grow as the cube of the orientations, and the rest in proportion.
        growth = max(share, 0.5 * share**3, 0.5) * np.dtype(settings.dtype).itemsize / 4
        pixels = math.prod(plan.geometry.shape(0)) * (2 if self._has_spin(plan) else 1)
        return _BYTES[settings.geometry, settings.kernel_size] * pixels * growth

    def _statistics(self, batch: Batch, fine: Batch, components: list[int]) -> Arrays:
        """Give S1 to S4 of one component or two, as ``[map, 1, 1, ...]``. `fine` is at the finest scale."""
        settings, maps = batch.plan.settings, len(batch.places)
        present = None if batch.weights is None else batch.weights[0, 0] > 0
        images, deviations = [], []
        for component in components:
            moments = fine.moments[component]
            if maps > 1:  # Q and U have no zero level, and must keep their ratio
                size = np.hypot.reduce([*moments.mean, *moments.deviation])
                moments = moments._replace(mean=np.zeros(maps), deviation=np.full(maps, size))
            offset, gain = standardising(moments)[0]
            values = batch.values[component].astype(float) - offset
            standard = (values if present is None else np.where(present, values, 0)) * gain
            images.append(standard.astype(settings.dtype).reshape(1, *[2] * (maps - 1), *settings.shape))
            deviations.append(moments.deviation[0])

        result = self._evaluated(fine, images, present)
        arrays = _arrays(result, self._orientations(settings), (maps, 1, 1))
        zeroth, power = arrays.pop("S0"), deviations[0] * deviations[-1]
        arrays = {name: a * (math.sqrt(power) if name == "S1" else power) for name, a in arrays.items()}
        if self.options.get("use_median") and len(images) == maps == 1:
            arrays["S0"] = zeroth * deviations[0] + [offset, 0]
        return arrays

    def _evaluated(self, fine: Batch, images: list[Array], present: Array | None) -> "scat_cov":
        """Call foscat's ``eval`` on standardised images, under the mask of the batch."""
        settings, geometry = fine.plan.settings, fine.plan.geometry
        arguments: dict[str, object] = {"NORIENT": settings.orientations, "all_type": settings.dtype}
        arguments |= {"KERNELSZ": settings.kernel_size} if settings.nside else {}
        arguments |= {name: value for name, value in self.options.items() if name in _CONSTRUCTOR}
        of_eval = {name: value for name, value in self.options.items() if name in _EVAL}
        scales = settings.scales - bool(settings.nside and settings.doubled)  # foscat adds that one
        masks = [] if fine.weights is None else pixel_masks(geometry, settings.scales, fine.weights[0, 0])
        try:
            operator = _operator(settings.geometry, tuple(sorted(arguments.items())))
            operator.masks, operator.tables = {mask.field.shape: mask for mask in masks}, {}
            operator.present = None if present is None else present.astype(settings.dtype)
            with _contained("gpupos" in self.options):
                result = operator.eval(*images, Jmax=scales, **of_eval)
        except (RuntimeError, TypeError, ValueError, NameError, IndexError) as error:
            if not self.options:
                raise
            raise InputError(
                f"foscat fails with {', '.join(self.options)}: {str(error).splitlines()[0]}"
            ) from error
        operator.masks, operator.tables = {}, {}
        if result is None:
            raise InputError(f"foscat refuses a field of the shape {settings.shape}")
        return result


def _arrays(result: "scat_cov", orientations: int, leading: tuple[int, ...]) -> Arrays:
    """Give the statistics of a ``scat_cov`` in double precision, in skyscat's shapes."""
    arrays = {}
    for name, (_, *angles) in axes.STATISTICS.items():
        if (tensor := getattr(result, name)) is not None and len(tensor):
            array = tensor.detach().resolve_conj().cpu().numpy().astype(complex)
            array = array.reshape(*leading, -1, *[orientations] * len(angles))
            arrays[name] = array if len(angles) > 1 else array.real
    return arrays


def to_scat_cov(statistics: Arrays, series: bool) -> "scat_cov":
    """Convert the statistics of `Coefficients`, as NumPy arrays, to foscat's ``scat_cov``."""
    operator = _operator("healpix", (("all_type", "float64"),))
    from foscat.scat_cov import scat_cov

    tensors = {}
    for name, array in statistics.items():
        own = array.shape[statistics["S0"].ndim - 1 :]
        tensors[name.lower()] = operator.backend.bk_cast(
            np.array(array).reshape(-1, 1, *(own[:1] if series else own))
        )
    return scat_cov(**tensors, backend=operator.backend, use_1D=series)


def from_scat_cov(result: "scat_cov", shape: int | tuple[int, ...], kernel_size: int | None) -> Json:
    """Give the arguments of `Coefficients` for foscat's ``scat_cov``. What it does not record is NaN."""
    geometry = "1d" if result.use_1D else "2d" if isinstance(shape, tuple) else "healpix"
    sizes = tuple(np.ravel(shape).tolist())
    if geometry == "healpix":
        sizes = (healpix.count(healpix.check_nside(sizes[0])),)
    if result.S4.ndim != (3 if result.use_1D else 6) or result.S2.ndim != (3 if result.use_1D else 4):
        raise InputError("only an uncompressed scat_cov of scalar fields can be converted")
    scales, orientations = result.S2.shape[2], 1 if result.use_1D else result.S2.shape[3]
    size = kernel_size or (3 if geometry == "healpix" else 5)
    dtype = "float32" if result.S2.real.element_size() == 4 else "float64"
    settings = Settings(geometry, sizes, orientations, scales, "foscat", size, "foscat", dtype)
    leading = tuple(n for n in result.S2.shape[:2] if n > 1)
    unknown = np.full((*leading, scales), np.nan)
    diagnostics = {"sky_fraction": unknown, "effective_pixels": unknown}
    return {"S3P": None, **_arrays(result, orientations, leading), **diagnostics, "settings": settings}
