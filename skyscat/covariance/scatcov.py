"""The scattering covariance descriptor."""

import dataclasses
from typing import Any, Self

from numpy.typing import DTypeLike

from skyscat.arrays import Array
from skyscat.covariance.coefficients import Coefficients
from skyscat.covariance.features import feature_table, invariant_features
from skyscat.covariance.inputs import Batch, batch_of
from skyscat.covariance.settings import Settings
from skyscat.descriptor import Descriptor, Features, FeatureTable, Spins
from skyscat.errors import InputError, check_choice, check_count
from skyscat.fields import CROSS, Field, FieldLike, Grid, MaskLike, Scalars, as_field
from skyscat.healpix import reorder

GEOMETRIES = ("healpix", "2d", "1d")
MOST_ORIENTATIONS = 32


class ScatCov(Descriptor[Coefficients]):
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
    amplitude
        Add the logarithm of each scale's power to the features. It depends on the field's unit.

    Examples
    --------
    >>> sky = skyscat.simulate.lognormal_sky(32, slope=3, contrast=1, seed=0)
    >>> c = skyscat.ScatCov(scales=4)(sky, mask=skyscat.disc_mask(sky, [(0, 0, 30)]))
    >>> c.S2.shape, c.iso_mean().S2.shape
    ((4, 4), (4,))

    """

    def __init__(
        self,
        geometry: str = "healpix",
        *,
        orientations: int = 4,
        scales: int | None = None,
        kernel_size: int | None = None,
        wavelet: str | None = None,
        dtype: DTypeLike = "float32",
        nest: bool | None = None,
        engine: str = "native",
        device: str | None = None,
        foscat_options: dict[str, Any] | None = None,
        contrast: bool = False,
        amplitude: bool = False,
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
        self.amplitude = amplitude

    def __call__(
        self,
        field: FieldLike,
        other: "Scalars | None" = None,
        *,
        mask: MaskLike = None,
        cells: int | None = None,
        jackknife: bool | int = False,
        keep_zeros: bool = False,
    ) -> Coefficients:
        """Compute the coefficients of a field, or of a batch along any leading axes.

        Parameters
        ----------
        field
            An array, a `SkyMap`, a path or a list of them. NaN, infinity, UNSEEN and a masked
            array's mask all mean missing. A torch tensor gives tensors, which can be differentiated.
        other
            A second field, for cross statistics.
        mask
            Relative weights; no value under a zero affects the result. On the sphere it may be
            a `SkyMap` or a file, at any nside. Its leading axes broadcast against the field's.
        cells
            Give a set of coefficients for each HEALPix pixel of this nside.
        jackknife
            Estimate errors by leaving out regions: True, or the regions' nside, or their number
            along each side of an image or series.
        keep_zeros
            Count a region of exact zeros as data. By default it is missing.

        Returns
        -------
        Coefficients
            With NaN for a scale, a cell or a member of a batch that has no sky.

        Raises
        ------
        InputError
            If an argument or a parameter cannot be used, if no sky is left, or if the job would
            not fit in memory.

        """
        self.settings(cells=cells)
        data = field if other is None else dict(zip(CROSS, (field, other), strict=True))
        checked = as_field(data, self.geometry, mask=mask, nest=self.nest, keep_zeros=keep_zeros)  # type: ignore[arg-type]
        return self.measure(checked, cells=cells, jackknife=jackknife)

    def measure(
        self, field: Field, *, cells: int | None = None, jackknife: bool | int = False
    ) -> Coefficients:
        """Measure a field that has been checked."""
        return self._measured(field, cells, jackknife)[0]

    def _measured(self, field: Field, cells: int | None, jackknife: bool | int) -> tuple[Coefficients, Batch]:
        from skyscat.covariance import estimates, jobs
        from skyscat.kernels.devices import kernels_for

        settings = self.settings_on(field.grid, cells)
        if jackknife and cells:
            raise InputError("cells and jackknife cannot be combined")
        if self.engine == "foscat" and (jackknife or cells):
            raise InputError(f'{"cells" if cells else "jackknife"} needs engine="native"')
        sources = [tensor for channel in field.channels for tensor in channel.tensors]
        tensors = [tensor for tensor in sources if tensor is not None]
        if tensors and jackknife:
            raise InputError("a jackknife has no gradient: pass the field as a NumPy array")
        if self.engine == "foscat" and any(tensor.requires_grad for tensor in tensors):
            raise InputError('gradients need engine="native"')
        on_gpu = [str(tensor.device) for tensor in tensors if tensor.is_cuda]
        kernels = kernels_for(str(self.device or next(iter(on_gpu), "cpu")))
        field = field.whole()
        batch = batch_of(field.nested() if self.engine == "foscat" or settings.doubled else field)
        settings = dataclasses.replace(settings, unit=batch.unit)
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

        return autograd.attached(result, sources, pull_back), batch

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
        cells = self.check_cells(cells)
        return Settings(self.geometry, (), orientations, 0, wavelet, int(size), self.engine, dtype, cells)

    def settings_on(self, grid: Grid, cells: int | None = None) -> Settings:
        """Check the parameters, and resolve every default for the fields on a grid."""
        from skyscat.covariance.jobs import count_scales

        settings = dataclasses.replace(self.settings(cells=cells), shape=grid.shape, frame=grid.frame)
        return dataclasses.replace(settings, scales=count_scales(settings, self.scales))

    def resolved(self, grid: Grid, cells: int | None = None) -> Self:
        """Give a copy that holds its own defaults for a grid, so that it never changes with skyscat's."""
        settings = self.settings_on(grid, cells)
        defaults = {key: getattr(settings, key) for key in ("scales", "wavelet", "kernel_size", "dtype")}
        return super().resolved(grid, cells).set_params(**defaults)

    def table(self, grid: Grid, cells: int | None = None, spins: Spins | None = None) -> FeatureTable:
        """Check the parameters, and say what features the fields on a grid have, or each of their cells."""
        self._check_features(cells)
        return feature_table(self.settings_on(grid, cells), contrast=self.contrast, amplitude=self.amplitude)

    def describe(self, field: Field, cells: int | None = None) -> Features:
        """Give the features of `table`. With `cells`, the last leading axis is that of the cells."""
        coefficients, features = self.features(field, cells=cells)
        return Features(features, coefficients.sky_fraction)

    def features(
        self, field: FieldLike, *, mask: MaskLike = None, cells: int | None = None
    ) -> tuple[Coefficients, Array]:
        """Give the coefficients, and the features ``[..., feature]`` that `table` describes.

        A feature is NaN where it has too little sky, and so is the contrast unless it is asked for.
        """
        self._check_features(cells)
        checked = as_field(field, self.geometry, mask=mask, nest=self.nest)
        detached = Field(checked.grid, (dataclasses.replace(checked.scalar, tensors=()),))
        coefficients, batch = self._measured(detached, cells, False)
        return coefficients, invariant_features(
            coefficients, batch, contrast=self.contrast, amplitude=self.amplitude
        )

    def _check_features(self, cells: int | None) -> None:
        check_choice("contrast", self.contrast, (True, False))
        check_choice("amplitude", self.amplitude, (True, False))
        if self.contrast and cells:
            raise InputError("contrast=True is for whole maps, and cannot be combined with cells")
