"""The scattering covariance descriptor."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Self, TypedDict, Unpack, overload

from numpy.typing import DTypeLike

from skyscat.arrays import Array
from skyscat.errors import InputError, check_choice, check_count, remark
from skyscat.maps.fields import CROSS, Field
from skyscat.maps.fill import Fill, Missing
from skyscat.maps.grid import Grid
from skyscat.maps.pairs import Pair, Wanted, wanted_pairs
from skyscat.maps.skymap import Spin2
from skyscat.pipeline import Channels, FieldLike, MaskLike, Scalars, as_field
from skyscat.results.descriptor import Descriptor, Spins
from skyscat.results.features import Features, FeatureTable
from skyscat.scattering.channels import ChannelCoefficients
from skyscat.scattering.coefficients import Coefficients
from skyscat.scattering.engines import Engine, NativeEngine
from skyscat.scattering.features import ONE_SCALAR, feature_table, features_of
from skyscat.scattering.foscat_engine import FoscatEngine
from skyscat.scattering.geometry.labels import Labels
from skyscat.scattering.measurement import in_every_cell, measured
from skyscat.scattering.plan import count_scales
from skyscat.scattering.settings import Settings

GEOMETRIES = ("healpix", "2d", "1d")
ENGINES: dict[str, Callable[[str | None, Mapping[str, object]], Engine]] = {
    "native": NativeEngine,
    "foscat": FoscatEngine,
}
MOST_ORIENTATIONS = 32  # S4 grows as their cube, to half a megabyte for each triple of scales


class _Options(TypedDict, total=False):
    """What every form of a call takes."""

    mask: MaskLike
    cells: int | None
    jackknife: bool | int
    missing: Missing
    keep_zeros: bool


class ScatCov(Descriptor[Coefficients | ChannelCoefficients]):
    """Scattering covariances S0 to S4 of HEALPix maps, images or series.

    Calling it gives `Coefficients`, or `ChannelCoefficients` for a dict of fields or a `Spin2`.
    It is also a scikit-learn transformer.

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
    channels
        What to measure in a dict of fields or a `Spin2`: "all" for each channel and each pair, "auto"
        for the channels alone, "cross" for the pairs alone, "E" or "B" for those of every `Spin2` and their
        pairs, one name, or a list of names and pairs of names.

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
        foscat_options: dict[str, object] | None = None,
        contrast: bool = False,
        amplitude: bool = False,
        channels: Wanted = "all",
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
        self.channels = channels

    @overload
    def __call__(
        self, field: Scalars, other: "Scalars | None" = None, **options: Unpack[_Options]
    ) -> Coefficients: ...
    @overload
    def __call__(
        self, field: "Spin2 | Channels | Sequence[Spin2] | Sequence[Channels]", **options: Unpack[_Options]
    ) -> ChannelCoefficients: ...
    @overload
    def __call__(
        self, field: FieldLike, **options: Unpack[_Options]
    ) -> Coefficients | ChannelCoefficients: ...
    def __call__(
        self,
        field: FieldLike,
        other: "Scalars | None" = None,
        *,
        mask: MaskLike = None,
        cells: int | None = None,
        jackknife: bool | int = False,
        missing: Missing = None,
        keep_zeros: bool = False,
    ) -> Coefficients | ChannelCoefficients:
        """Compute the coefficients of a field, or of a batch along any leading axes.

        Parameters
        ----------
        field
            An array, a `SkyMap`, a path or a list of them. NaN, infinity, UNSEEN and a masked
            array's mask all mean missing. A torch tensor gives tensors, which can be differentiated.
            A dict of such fields, or of `Spin2`, gives the statistics of each and of every pair.
        other
            A second field, for cross statistics.
        mask
            Relative weights; no value under a zero affects the result. On the sphere it may be
            a `SkyMap` or a file, at any nside. Its leading axes broadcast against the field's.
            A dict gives each channel its own.
        cells
            Give a set of coefficients for each HEALPix pixel of this nside. If those of a partial
            map would exceed 256 MB, only the cells in and around it are kept: ``c.settings.cell_numbers``.
        jackknife
            Estimate errors by leaving out regions: True, or the regions' nside, or their number
            along each side of an image or series.
        missing, keep_zeros
            Values that mean unobserved, and whether all others are data. By default the maps tell.

        Returns
        -------
        Coefficients or ChannelCoefficients
            With NaN for a scale, a cell or a member of a batch that has no sky.

        Raises
        ------
        InputError
            If an argument or a parameter cannot be used, if no sky is left, or if the job would
            not fit in memory.

        """
        self.settings(cells=cells)
        if self.nest is not None and self.geometry != "healpix":
            remark(f'`nest=` has no effect on "{self.geometry}" fields: it is the ordering of HEALPix maps')
        if other is not None and (isinstance(field, Mapping) or isinstance(other, Mapping)):
            raise InputError("a dict of channels takes no second field; add it to the dict, under a name")
        data = field if other is None else dict(zip(CROSS, (field, other), strict=True))
        checked = as_field(data, self.geometry, mask=mask, nest=self.nest, fill=Fill.of(missing, keep_zeros))  # type: ignore[arg-type]
        return self.measure(checked, cells=cells, jackknife=jackknife, crossed=other is not None)

    def measure(
        self,
        field: Field,
        *,
        cells: int | None = None,
        jackknife: bool | int = False,
        crossed: bool = False,
        labels: Labels | None = None,
    ) -> Coefficients | ChannelCoefficients:
        """Measure a field that has been checked. If `crossed`, it is two that were given side by side.

        With `labels`, which replace cells and a jackknife, the last batch axis is that of their regions.
        """
        settings = self.settings_on(field.grid, cells)
        crossed = crossed and not any(field.spins.values()) and self.channels in ("all", "cross")
        pairs = [CROSS] if crossed else self._pairs(field.spins, settings)
        ordinary = crossed or field.spins == ONE_SCALAR
        parts = measured(
            field, pairs, settings, self._engine(field), jackknife, both_orders=not ordinary, labels=labels
        )
        return parts[pairs[0]] if ordinary else ChannelCoefficients.of(parts, pairs)

    def _engine(self, field: Field | None = None) -> Engine:
        """Check the engine, its device and its options. By default, a tensor is measured where it lies."""
        check_choice("engine", self.engine, ENGINES)
        options = self.foscat_options or {}
        engine = ENGINES[self.engine](None if self.device is None else str(self.device), options)
        if field is not None and self.device is None and "CUDA" in engine.can:
            for tensor in field.tensors:
                if tensor.is_cuda:
                    return ENGINES[self.engine](str(tensor.device), options)
        return engine

    def _pairs(self, spins: Spins, settings: Settings) -> list[Pair]:
        """Resolve `channels`, and refuse a spin that cannot be measured."""
        pairs = wanted_pairs(spins, self.channels)
        if any(spins.values()) and self.geometry == "1d":
            raise InputError("a series has no directions, so it cannot have a Q and a U")
        if any(spins.values()) and settings.doubled:
            raise InputError("Q and U cannot be brought to twice their nside: use `kernel_size=3`")
        plain = [(a, b) for a, b in pairs if a == b or spins.get(a) == spins.get(b) == 0]
        if plain == pairs or "crosses with E or B" in self._engine().can:
            return pairs
        if self.channels != "all":
            raise InputError(f'{self.engine} cannot cross E or B with another channel; use `engine="native"`')
        return plain

    def settings(self, *, cells: int | None = None) -> Settings:
        """Check the parameters, and resolve the defaults that do not depend on the field."""
        check_choice("geometry", self.geometry, GEOMETRIES)
        engine = self._engine()
        check_choice("nest", self.nest, (None, True, False))
        dtype = getattr(self.dtype, "__name__", str(self.dtype).removeprefix("torch."))
        check_choice("dtype", dtype, ("float32", "float64"))
        orientations = check_count("orientations", self.orientations, 1, MOST_ORIENTATIONS)
        if self.geometry == "1d":
            if orientations not in (1, 4):
                raise InputError("a series has no orientations; leave that parameter out")
            orientations = 1
        sphere = self.geometry == "healpix"
        sizes = (3, 5) if sphere else (5,)
        wavelets = engine.sphere_wavelets if sphere else ("foscat",)
        size = sizes[0] if self.kernel_size is None else self.kernel_size
        wavelet = wavelets[0] if self.wavelet is None else self.wavelet
        check_choice(f"kernel_size, for {self.geometry},", size, sizes)
        check_choice(f"wavelet, for {self.geometry} on the {self.engine} engine,", wavelet, wavelets)
        cells = self.check_cells(cells)
        return Settings(self.geometry, (), orientations, 0, wavelet, int(size), self.engine, dtype, cells)

    def settings_on(self, grid: Grid, cells: int | None = None) -> Settings:
        """Check the parameters, and resolve every default for the fields on a grid."""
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
        settings, spins = self.settings_on(grid, cells), spins or ONE_SCALAR
        fields, pairs = tuple(spins.items()), tuple(self._pairs(spins, settings))
        return feature_table(settings, fields, pairs, contrast=self.contrast, amplitude=self.amplitude)

    def describe(self, field: Field, cells: int | None = None) -> Features:
        """Give the features of `table`. With `cells`, the last leading axis is that of the cells."""
        coefficients, features = self.features(field, cells=cells)
        found = {"features": features, "sky_fraction": coefficients.sky_fraction}
        if cells and coefficients.settings.own_cells:
            found = in_every_cell(found, coefficients.settings.cell_numbers, cells, features.ndim - 2)
        return Features(*found.values())

    def features(
        self, field: FieldLike, *, mask: MaskLike = None, cells: int | None = None
    ) -> tuple[Coefficients | ChannelCoefficients, Array]:
        """Give the coefficients, and the features ``[..., feature]`` that `table` describes.

        A feature is NaN where it has too little sky, and so is the contrast unless it is asked for.
        """
        self._check_features(cells)
        detached = as_field(field, self.geometry, mask=mask, nest=self.nest).detached()
        c = self.measure(detached, cells=cells)
        return c, features_of(c, detached, contrast=self.contrast, amplitude=self.amplitude)

    def _check_features(self, cells: int | None) -> None:
        check_choice("contrast", self.contrast, (True, False))
        check_choice("amplitude", self.amplitude, (True, False))
        if self.contrast and cells:
            raise InputError("`contrast=True` is for whole maps, and cannot be combined with `cells=`")
