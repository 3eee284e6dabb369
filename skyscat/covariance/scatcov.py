"""The scattering covariance descriptor."""

import dataclasses
from typing import Any, Self

import numpy as np

from skyscat.arrays import Array, as_numpy, is_tensor, stacked
from skyscat.covariance.coefficients import Coefficients
from skyscat.covariance.features import feature_table, invariant_features
from skyscat.covariance.inputs import Batch, gather
from skyscat.covariance.settings import Settings
from skyscat.errors import InputError, check_choice, check_count
from skyscat.estimator import Estimator
from skyscat.healpix import check_nside, reorder

GEOMETRIES = ("healpix", "2d", "1d")
MOST_ORIENTATIONS = 32


class ScatCov(Estimator):
    """Scattering covariances S0 to S4 of HEALPix maps, images or series.

    Calling it gives `Coefficients`. It is also a scikit-learn transformer.

    Parameters
    ----------
    geometry
        "healpix", "2d" or "1d".
    orientations
        The number of wavelets at each scale. A series has one.
    scales
        The number of scales, from the finest. Default: all that foscat would use and that have
        pixels; with cells, all that fit in a cell.
    kernel_size
        3 (the default) or 5 on the sphere, where 5 first doubles nside. Otherwise 5.
    wavelet
        On the sphere, "sharp" (the default), "uniform" or "foscat". Otherwise "foscat".
    dtype
        The working precision, "float32" or "float64". Results are always float64.
    nest
        The ordering of HEALPix maps and masks that are given as bare arrays.
    engine
        "native", or "foscat" to run foscat itself, with its wavelet.
    device
        "cpu", "cuda" or "cuda:N". Default: that of a tensor, otherwise "cpu".
    foscat_options
        More arguments for foscat's ``funct`` and its ``eval``, on its engine.
    contrast
        Add log(deviation / mean) to the features. It depends on the field's zero level.

    """

    def __init__(
        self,
        geometry: str = "healpix",
        *,
        orientations: int = 4,
        scales: int | None = None,
        kernel_size: int | None = None,
        wavelet: str | None = None,
        dtype: Any = "float32",
        nest: bool | None = None,
        engine: str = "native",
        device: str | None = None,
        foscat_options: dict[str, Any] | None = None,
        contrast: bool = False,
    ) -> None:
        self.geometry = geometry
        self.orientations = orientations
        self.scales = scales
        self.kernel_size = kernel_size
        self.wavelet = wavelet
        self.dtype = dtype
        self.nest = nest
        self.engine = engine
        self.device = device
        self.foscat_options = foscat_options
        self.contrast = contrast

    def __call__(
        self,
        field: Any,
        other: Any = None,
        *,
        mask: Any = None,
        cells: int | None = None,
        jackknife: bool | int = False,
    ) -> Coefficients:
        """Compute the coefficients of a field, or of a batch along any leading axes.

        Parameters
        ----------
        field
            An array, a `SkyMap` or a list of them. NaN, infinity, UNSEEN and a masked array's
            mask all mean missing. A torch tensor gives tensors, which can be differentiated.
        other
            A second field, for cross statistics.
        mask
            Weights from 0 to 1; no value under a zero affects the result. On the sphere it may be
            a `SkyMap` or a file, at any nside. Its leading axes broadcast against the field's.
        cells
            Give a set of coefficients for each HEALPix pixel of this nside.
        jackknife
            Estimate errors by leaving out regions: True, or the regions' nside, or their number
            along each side of an image or series.

        Raises
        ------
        InputError
            If an argument or a parameter cannot be used, if no sky is left, or if the job would
            not fit in memory.

        """
        return self._measured(field, other, mask, cells, jackknife)[0]

    def _measured(
        self, field: Any, other: Any, mask: Any, cells: int | None, jackknife: bool | int
    ) -> tuple[Coefficients, Batch]:
        from skyscat.covariance import estimates, jobs
        from skyscat.kernels.devices import kernels_for

        settings = self.settings(cells=cells)
        if jackknife and cells:
            raise InputError("cells and jackknife cannot be combined")
        if self.engine == "foscat" and (jackknife or cells):
            raise InputError(f'{"cells" if cells else "jackknife"} needs engine="native"')
        data = [stacked(item) for item in ([field] if other is None else [field, other])]
        tensors = list(filter(is_tensor, data))
        if tensors and jackknife:
            raise InputError("a jackknife has no gradient: pass the field as a NumPy array")
        if self.engine == "foscat" and any(tensor.requires_grad for tensor in tensors):
            raise InputError('gradients need engine="native"')
        on_gpu = [str(tensor.device) for tensor in tensors if tensor.is_cuda]
        kernels = kernels_for(str(self.device or next(iter(on_gpu), "cpu")))
        arrays, need_nest = list(map(as_numpy, data)), self.engine == "foscat" or settings.doubled
        batch = gather(self.geometry, arrays, as_numpy(stacked(mask)), self.nest, need_nest=need_nest)
        settings = dataclasses.replace(settings, shape=batch.shape, frame=batch.frame, unit=batch.unit)
        settings = dataclasses.replace(settings, scales=jobs.count_scales(settings, self.scales))
        divisions = jobs.jackknife_divisions(settings, batch, jackknife) if jackknife else None
        job = estimates.Job(settings, jobs.geometry_for(settings, batch.nest), divisions, kernels)
        result = jobs.run(job, batch, self.foscat_options or {})
        if not tensors:
            return result, batch
        from skyscat.covariance import autograd, gradients

        reordered = self.geometry == "healpix" and batch.nest != self.nest

        def pull_back(slopes: dict[str, Array]) -> list[Array]:
            found = gradients.pull_back(job, batch, result, slopes)
            return [reorder(gradient, to_nest=False) for gradient in found] if reordered else found

        return autograd.attached(result, data, pull_back), batch

    def settings(self, *, cells: int | None = None) -> Settings:
        """Check the parameters, and resolve the defaults that do not depend on the field."""
        check_choice("geometry", self.geometry, GEOMETRIES)
        check_choice("engine", self.engine, ("native", "foscat"))
        check_choice("nest", self.nest, (None, True, False))
        devices = ("cpu", "cuda") if self.engine == "native" else ("cpu",)
        check_choice(
            f"device, on the {self.engine} engine,", str(self.device or "cpu").split(":")[0], devices
        )
        dtype = getattr(self.dtype, "__name__", str(self.dtype).removeprefix("torch."))
        check_choice("dtype", dtype, ("float32", "float64"))
        orientations = check_count("orientations", self.orientations, 1, MOST_ORIENTATIONS)
        if self.geometry == "1d":
            if orientations not in (1, 4):
                raise InputError("a series has no orientations; leave that parameter out")
            orientations = 1
        sphere = self.geometry == "healpix"
        sizes = (3, 5) if sphere else (5,)
        wavelets = ("sharp", "uniform", "foscat") if sphere and self.engine == "native" else ("foscat",)
        size = sizes[0] if self.kernel_size is None else self.kernel_size
        wavelet = wavelets[0] if self.wavelet is None else self.wavelet
        check_choice(f"kernel_size, for {self.geometry},", size, sizes)
        check_choice(f"wavelet, for {self.geometry} on the {self.engine} engine,", wavelet, wavelets)
        if self.foscat_options and self.engine == "native":
            raise InputError(
                f'the native engine does not do {", ".join(self.foscat_options)}; set engine="foscat"'
            )
        if cells is not None:
            if not sphere:
                raise InputError("cells need a HEALPix map")
            cells = check_nside(check_count("cells", cells, 1))
        return Settings(self.geometry, (), orientations, 0, wavelet, int(size), self.engine, dtype, cells)

    def features(
        self, field: Any, *, mask: Any = None, cells: int | None = None
    ) -> tuple[Coefficients, Array]:
        """Give the coefficients, and the features ``[..., feature]`` that `feature_table` describes.

        A feature is NaN where it has too little sky, and so is the contrast unless it is asked for.
        """
        check_choice("contrast", self.contrast, (True, False))
        if self.contrast and cells:
            raise InputError("contrast=True is for whole maps, and cannot be combined with cells")
        coefficients, batch = self._measured(as_numpy(stacked(field)), None, mask, cells, False)
        return coefficients, invariant_features(coefficients, batch, contrast=self.contrast)

    def fit(self, fields: Any, labels: Any = None, *, mask: Any = None) -> Self:
        """Learn the features' names, and their means, which stand in where a scale has no sky."""
        self.fit_transform(fields, mask=mask)
        return self

    def fit_transform(self, fields: Any, labels: Any = None, *, mask: Any = None) -> Array:
        """Do `fit` and `transform` in one pass."""
        coefficients, features = self.features(fields, mask=mask)
        features = self._wanted(features)
        rows = features.reshape(-1, features.shape[-1])
        self.settings_ = coefficients.settings
        self.means_ = np.nansum(rows, axis=0) / np.isfinite(rows).sum(axis=0).clip(1)
        return np.where(np.isnan(features), self.means_, features)

    def transform(self, fields: Any, *, mask: Any = None) -> Array:
        """Give ``[..., feature]``: finite features, free of units, zero level and rotation."""
        coefficients, features = self.features(fields, mask=mask)
        if hasattr(self, "settings_"):
            self.settings_.check_comparable(coefficients.settings)
        features = self._wanted(features)
        return np.where(np.isnan(features), getattr(self, "means_", 0.0), features)

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Name the columns of `transform`, after `fit`."""
        if not hasattr(self, "settings_"):
            raise InputError("the features depend on the size of the fields: call fit first")
        return self._wanted(np.array(feature_table(self.settings_).names, object))

    def _wanted(self, columns: Array) -> Array:
        return columns if self.contrast else columns[..., :-1]
