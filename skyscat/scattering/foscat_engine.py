"""The engine that runs foscat itself. This is the only module that imports foscat.

foscat's cascade runs on standardised fields, through a subclass of its ``funct`` that keeps its
tables in memory, never shows it a missing pixel, and pairs the axes of the planar S4 rightly.
"""

import contextlib
import functools
import io
import math
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any
from unittest import mock

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.scattering import axes
from skyscat.scattering.batches import Batch
from skyscat.scattering.estimates import Arrays, Job, blank, standardising
from skyscat.scattering.masking import PixelCover, bridged, pixel_covers
from skyscat.scattering.pieces import Piece
from skyscat.scattering.settings import Settings
from skyscat.sphere import healpix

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
    "mask_thres": "skyscat weighs coarse pixels by their cover",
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
    hidden = contextlib.nullcontext() if on_gpu else mock.patch("torch.cuda.is_available", return_value=False)
    with hidden, contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


class _Repairs:
    """Overrides for foscat's ``funct``. `covers` holds the masks of a call, by shape of field."""

    covers: dict[tuple[int, ...], PixelCover]
    tables: dict[str, Array]
    present: Array | None
    backend: "BkTorch"
    use_2D: bool

    def save_index(self, path: str, data: Array) -> None:
        self.tables[path] = np.asarray(data)

    def read_index(self, path: str) -> Array:
        return self.tables[path]

    def _cover(self, image: "Tensor") -> tuple[PixelCover | None, Array | None]:
        shape = tuple(image.shape[-2 if self.use_2D else -1 :])
        if (cover := self.covers.get(shape)) is None:
            return None, None
        return cover, cover.moduli if hasattr(image, "is_modulus") else cover.field

    def _normalised(
        self, operate: Callable[["Tensor"], "Tensor"], image: "Tensor", weight: Array
    ) -> "Tensor":
        weight = self.backend.bk_cast(weight[None])
        norm = operate(weight)[0]
        return operate(image * weight[0]) / (norm + (norm == 0))

    def convol(self, image: "Tensor", **options: object) -> "Tensor":
        cover, weight = self._cover(image)
        if cover is not None and weight is not None:
            values = bridged(cover.geometry, image.real.cpu().numpy(), weight)
            image = self.backend.bk_cast(values)
        return super().convol(image, **options)  # type: ignore[misc]

    def ud_grade_2(self, image: "Tensor", **options: object) -> tuple["Tensor", None]:
        def down(x: "Tensor") -> "Tensor":
            even = x[..., : x.shape[-1] // 2 * 2]  # foscat fails on a series of odd length
            return super(_Repairs, self).ud_grade_2(even, **options)[0]  # type: ignore[misc]

        _, weight = self._cover(image)
        return down(image) if weight is None else self._normalised(down, image, weight), None

    def up_grade(self, image: "Tensor", size: int) -> "Tensor":
        up = functools.partial(super().up_grade, nout=size)  # type: ignore[misc]
        return up(image) if self.present is None else self._normalised(up, image, self.present)

    def masked_mean(self, x: "Tensor", mask: "Tensor", **options: object) -> "Tensor":
        cover, _ = self._cover(x)
        if cover is not None:
            mask = self.backend.bk_cast(cover.weight[None])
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


class Foscat:
    """foscat, set up for one batch.

    Attributes
    ----------
    bundle
        The number of maps that make one field: two, Q and U, with a spin.
    orientations
        Those of the result: foscat's option DODIV adds two.

    """

    def __init__(self, job: Job, batch: Batch, options: dict[str, object]) -> None:
        settings = job.settings
        refused = dict(_REFUSED)
        for name, geometry in (("LAMBDA", "2d"), ("InitWave", "healpix")):
            if settings.geometry != geometry:
                refused[name] = f"foscat ignores it but for {geometry}"
        for name in options:
            if name in refused or name not in (*_CONSTRUCTOR, *_EVAL):
                known = f"the options are {', '.join(_CONSTRUCTOR + _EVAL)}"
                raise InputError(f"the foscat option {name} is not supported: {refused.get(name, known)}")
        self.job, self.options = job, options
        self.bundle = 2 if options.get("spin") else 1
        if options.get("spin") and not (settings.nside and batch.leading[-1:] == (2,)):
            raise InputError("spin needs HEALPix maps of the shape (..., 2, pixels): Q and U")
        added = 2 if options.get("DODIV") and settings.geometry != "1d" else 0
        self.orientations = settings.orientations + added

    def footprint(self) -> float:
        """Estimate foscat's peak memory, in bytes."""
        settings, share = self.job.settings, self.orientations / 4
        growth = max(share, 0.5 * share**3, 0.5) * np.dtype(settings.dtype).itemsize / 4
        pixels = math.prod(self.job.geometry.shape(0)) * self.bundle
        return _BYTES[settings.geometry, settings.kernel_size] * pixels * growth

    def replacing(self, native: Arrays, piece: Piece, fine: Piece, both_orders: bool) -> Arrays:
        """Put foscat's statistics of one field or two in place of the `native` ones, but for empty scales."""

        def of(pair: tuple[int, int]) -> Arrays:
            return self._statistics(piece.of_pair(pair), fine.of_pair(pair))

        found = self._statistics(piece, fine)
        if len(piece.fields) > 1 and self.options:  # without options, the native powers are foscat's
            found |= {"S2X": of((0, 0))["S2"], "S2Y": of((1, 1))["S2"]}
        if len(piece.fields) > 1 and both_orders:
            found["S4P"] = of((1, 0))["S4"]
        blank(found, np.asarray(np.isnan(native["S2"]).all(axis=-1)))
        return native | found

    def _statistics(self, piece: Piece, fine: Piece) -> Arrays:
        """Give S1 to S4 as ``[map, 1, 1, ...]``, for one field and that field at the finest scale."""
        settings, geometry, *_ = self.job
        arguments = {"NORIENT": settings.orientations, "all_type": settings.dtype}
        arguments |= {"KERNELSZ": settings.kernel_size} if settings.nside else {}
        arguments |= {name: value for name, value in self.options.items() if name in _CONSTRUCTOR}
        present = None if piece.weights is None else piece.weights[0, 0] > 0
        images, deviations = [], []
        for values, measured in zip(piece.fields, fine.moments, strict=True):
            if self.bundle > 1:  # Q and U have no zero level, and must keep their ratio
                measured = np.array([[0, np.hypot.reduce(measured[:, :2].ravel()), 1, 0]])
            offset, gain = standardising(measured)[0]
            seen = values if present is None else np.where(present, values, offset)
            standard = ((seen.astype(float) - offset) * gain).astype(settings.dtype)
            images.append(standard.reshape(1, *[2] * (self.bundle - 1), *settings.shape))
            deviations.append(measured[0, 1])
        covers = [] if fine.weights is None else pixel_covers(geometry, settings.scales, fine.weights[0, 0])
        try:
            operator = _operator(settings.geometry, tuple(sorted(arguments.items())))
            operator.covers, operator.tables = {cover.field.shape: cover for cover in covers}, {}
            operator.present = None if present is None else present.astype(settings.dtype)
            scales = settings.scales - bool(settings.nside and settings.doubled)  # foscat adds that one
            with _contained("gpupos" in self.options):
                result = operator.eval(
                    *images, Jmax=scales, **{k: v for k, v in self.options.items() if k in _EVAL}
                )
        except (RuntimeError, TypeError, ValueError, NameError, IndexError) as error:
            if not self.options:
                raise
            raise InputError(
                f"foscat fails with {', '.join(self.options)}: {str(error).splitlines()[0]}"
            ) from error
        operator.covers, operator.tables = {}, {}
        if result is None:
            raise InputError(f"foscat refuses a field of the shape {settings.shape}")

        power = deviations[0] * deviations[-1]
        arrays = _arrays(result, self.orientations, (self.bundle, 1, 1))
        zeroth = arrays.pop("S0")
        arrays = {
            name: array * (math.sqrt(power) if name == "S1" else power) for name, array in arrays.items()
        }
        if self.options.get("use_median") and len(images) == self.bundle == 1:
            arrays["S0"] = zeroth * deviations[0] + [offset, 0]
        return arrays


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


def from_scat_cov(
    result: "scat_cov", shape: int | tuple[int, ...], kernel_size: int | None
) -> dict[str, Any]:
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
