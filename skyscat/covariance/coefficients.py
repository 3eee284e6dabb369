"""Scattering covariances, with their labels."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import TYPE_CHECKING, Any

import numpy as np

from skyscat import memory
from skyscat.arrays import Array, PathLike, as_numpy, like, namespace
from skyscat.covariance import axes
from skyscat.covariance import compression as angular
from skyscat.covariance.compression import divided
from skyscat.covariance.settings import Settings
from skyscat.errors import InputError, check_choice, check_count
from skyscat.io.skymap import SkyMap

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

DIAGNOSTICS = ("sky_fraction", "effective_pixels")


def _arithmetic(operation: Callable[[Any, Any], Any], *, reflected: bool = False) -> Any:
    def method(self: "Coefficients", other: Any) -> "Coefficients":
        apply = (lambda a, b: operation(b, a)) if reflected else operation
        if isinstance(other, Number):
            return self._changed(lambda c, name: apply(c.statistics[name], other))
        if not isinstance(other, Coefficients):
            return NotImplemented
        self._check_like(other)
        with np.errstate(divide="ignore", invalid="ignore"):
            both = ((name, a, other.statistics[name]) for name, a in self.statistics.items())
            arrays = {name: apply(like(a, b), like(b, a)) for name, a, b in both}
        arrays |= {name: np.minimum(getattr(self, name), getattr(other, name)) for name in DIAGNOSTICS}
        larger = max(self, other, key=lambda c: math.prod(c.S0.shape))
        return dataclasses.replace(larger, **arrays, resamples=None)

    return method


@dataclass(frozen=True, eq=False, repr=False)
class Coefficients:
    """The scattering covariances of a field, or of a batch of fields.

    Every array starts with the batch axes, then the cell axis if there are cells. Arithmetic with
    a number or with like coefficients acts on every statistic. Indexing selects along the batch.
    The statistics of a tensor are tensors.

    Attributes
    ----------
    S0
        The mean of the field, and its deviation over the root of the number of pixels.
    S1, S2
        ``[j, l]``: the mean modulus and the mean power of the wavelet coefficients.
    S3, S3P
        ``[pair, l2, l3]``, complex; see `pairs`. `S3P` is None but for two fields.
    S4
        ``[triple, l2, l1, l3]``, complex; see `triples`.
    sky_fraction
        ``[j]``: the weight behind each scale, as a share of the whole field or cell. Where it is
        zero, the statistics are NaN.
    effective_pixels
        ``[j]``: how many pixels of equal power would be as concentrated as the scale's power is.
    compression
        None, "iso", or the labels of a last axis that replaces the first orientation.
    normalization
        None, "self" or "reference".
    names
        A label for each map of a batch with one axis, or None.
    resamples
        The jackknife's estimates, along one more leading axis, or None. Their squared departures
        from these coefficients sum to the variance.

    """

    S0: Array
    S1: Array
    S2: Array
    S3: Array
    S4: Array
    S3P: Array | None
    sky_fraction: Array
    effective_pixels: Array
    settings: Settings
    compression: str | tuple[str, ...] | None = None
    normalization: str | None = None
    names: tuple[str, ...] | None = None
    resamples: "Coefficients | None" = None

    __array_ufunc__ = None  # so that a NumPy number on the left defers to this class

    @property
    def statistics(self) -> dict[str, Array]:
        """The arrays from S0 to S4, by name."""
        return {name: array for name in axes.STATISTICS if (array := getattr(self, name)) is not None}

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes, without that of the cells."""
        return tuple(self.S0.shape[: -2 if self.settings.cells else -1])

    @property
    def pairs(self) -> Array:
        """``[pair, 2]``: the scales (j3, j2) of each row of S3."""
        return axes.pairs(self.settings.scales)

    @property
    def triples(self) -> Array:
        """``[triple, 3]``: the scales (j3, j2, j1) of each row of S4."""
        return axes.triples(self.settings.scales)

    @property
    def wavelengths(self) -> Array:
        """The size of each scale: in degrees on the sphere, otherwise in pixels or samples."""
        return self.settings.wavelengths

    def dims(self, name: str) -> tuple[str, ...]:
        """Name the axes of one statistic."""
        count = len(self.batch_shape)
        batch = ("map",) if count == 1 else tuple(f"batch{i}" for i in range(count))
        return (*batch, *(("cell",) if self.settings.cells else ()), *axes.own_axes(name, self.compression))

    def iso_mean(self, repeat: bool = False) -> "Coefficients":
        """Average over the first orientation, keeping the offsets of the others from it.

        With `repeat`, the means are laid out again in the full shape. Compressed coefficients give
        the mean that they hold.
        """
        if self.compression == "iso" and not repeat:
            return self
        if self.compression and not repeat:
            return self._changed(
                lambda c, name: c.S0 if name == "S0" else c.statistics[name][..., 0], compression="iso"
            )
        return self._compressed(
            lambda a, n: angular.isotropic(a, n, repeat=repeat), None if repeat else "iso"
        )

    def fft_ang(self, nharm: int = 1, imaginary: bool = True) -> "Coefficients":
        """Replace the first orientation by a last axis of angular harmonics.

        That axis holds `iso_mean`, then for each harmonic the sum with its cosine and, if
        `imaginary`, with its sine.
        """
        check_count(
            f"nharm, for {self.settings.orientations} orientations,",
            nharm,
            0,
            self.settings.orientations // 2,
        )
        labels = angular.harmonic_names(nharm, imaginary)
        return self._compressed(lambda a, n: angular.harmonics(a, n, nharm, imaginary), labels)

    def amplitudes(self, nharm: int = 1) -> "Coefficients":
        """Give the mean and each harmonic's amplitude, of the real parts: invariant under rotation.

        After `fft_ang`, its harmonics are used.
        """
        source = self if isinstance(self.compression, tuple) else self.fft_ang(nharm)
        assert source.compression is not None
        nharm = len(source.compression) // 2
        if source.compression != angular.harmonic_names(nharm, True):
            raise InputError("amplitudes need both cosines and sines: use fft_ang(imaginary=True)")
        return source._changed(
            lambda c, name: c.S0 if name == "S0" else angular.amplitudes(c.statistics[name]),
            compression=("mean", *(f"amplitude{k + 1}" for k in range(nharm))),
        )

    def normalized(self, reference: "Coefficients | None" = None) -> "Coefficients":
        """Divide out the power: that of `reference`, by default these coefficients' own.

        S1 is divided by the root of the reference's S2, and S2 by that S2. S3 is divided by the
        root of ``S2[j2, l2] S2[j3, l3]``, and S4 by that of ``S2[j1, l1] S2[j2, l2]``. S0 is
        left as it is. A cross power counts by its magnitude.
        """
        for c in filter(None, (self, reference)):
            if c.compression or c.normalization:
                raise InputError("normalise once, and before compressing: c.normalized().iso_mean()")
        if reference is not None:
            self.settings.check_comparable(reference.settings)
            if not _broadcasts(reference.S0.shape, self.S0.shape):
                raise InputError(
                    f"a reference of shape {reference.S0.shape[:-1]} does not fit {self.S0.shape[:-1]}"
                )

        def divide(c: Coefficients, name: str) -> Array:
            return divided(name, c.statistics[name], (c if reference is None else reference).S2)

        return self._changed(divide, normalization="self" if reference is None else "reference")

    @property
    def errors(self) -> "Coefficients | None":
        """The jackknife's standard errors, or None. Real and imaginary parts each have their own."""
        if self.resamples is None:
            return None
        arrays: dict[str, Any] = {}
        for name, array in self.statistics.items():
            departures = np.ascontiguousarray(self.resamples.statistics[name] - array)
            arrays[name] = np.linalg.norm(departures.view(float), axis=0).view(array.dtype)
        return dataclasses.replace(self, **arrays, resamples=None)

    def covariance(self) -> Array:
        """Give the jackknife's covariance ``[..., n, n]`` of the entries of `flatten`."""
        if self.resamples is None:
            raise InputError("there are no error estimates: compute the coefficients with jackknife=True")
        departures = np.moveaxis(self.resamples.flatten() - self.flatten(), 0, -1)
        size = 8 * departures[..., 0].size * departures.shape[-2]
        memory.require(size, "the covariance", "compress first, with iso_mean()")
        return np.asarray(departures @ departures.swapaxes(-1, -2))

    def flatten(self) -> Array:
        """Give ``[..., n]``: every statistic as real numbers, named by `feature_names`."""
        xp = namespace(self.S1)
        parts = (
            xp.stack([a.real, a.imag], axis=-1) if _is_complex(a) else a for a in self.statistics.values()
        )
        return xp.concatenate([part.reshape(*self.S0.shape[:-1], -1) for part in parts], axis=-1)

    def feature_names(self) -> list[str]:
        """Name the entries of `flatten`, such as ``S3[j3=2,j2=0,l2=1,l3=3].re``."""
        names = []
        for name, array in self.statistics.items():
            labels = [
                axes.labels(axis, self.settings, self.compression)
                for axis in axes.own_axes(name, self.compression)
            ]
            parts = (".re", ".im") if _is_complex(array) else ("",)
            names += [
                f"{name}[{','.join(index)}]{part}" for index in itertools.product(*labels) for part in parts
            ]
        return names

    def to_map(self, name: str, *index: int, imaginary: bool = False) -> SkyMap:
        """Give one coefficient of every cell as a map: ``c.to_map("S2", j, l)``."""
        check_choice("the statistic", name, [*self.statistics, *DIAGNOSTICS])
        if not self.settings.cells or self.batch_shape:
            raise InputError("a map needs the coefficients of one sky, computed with cells=")
        if len(index) != len(own := self.dims(name)[1:]):
            raise InputError(f"{name} needs one index for each of {', '.join(own)}")
        for axis, i, size in zip(own, index, getattr(self, name).shape[1:], strict=True):
            check_count(f"the index of {axis}", i, -size, size - 1)
        values = as_numpy(getattr(self, name))[(slice(None), *index)]
        return SkyMap(values.imag if imaginary else values.real, nest=True, frame=self.settings.frame)

    def mean(self, axis: int = 0) -> "Coefficients":
        """Average over one of the batch axes."""
        axis = range(len(self.batch_shape))[axis]
        return self._rebatched(lambda array: array.mean(axis=axis), names=None, resamples=None)

    @staticmethod
    def stack(parts: Sequence["Coefficients"], names: Sequence[str] | None = None) -> "Coefficients":
        """Join like coefficients along a new first axis."""
        first = parts[0]
        for part in parts:
            first._check_like(part)
        arrays: dict[str, Any] = {
            name: namespace(getattr(first, name)).stack([getattr(p, name) for p in parts])
            for name in (*first.statistics, *DIAGNOSTICS)
        }
        resamples = None
        if all(part.resamples is not None for part in parts):
            most = max(len(part.resamples.S0) for part in parts)  # type: ignore[union-attr]
            padded = [part._padded_resamples(most) for part in parts]
            resamples = Coefficients.stack(padded)._rebatched(lambda array: array.swapaxes(0, 1))
        differing = {
            key: None for key in ("frame", "unit") if len({getattr(p.settings, key) for p in parts}) > 1
        }
        settings = dataclasses.replace(first.settings, **differing)  # type: ignore[arg-type]
        return dataclasses.replace(
            first, **arrays, settings=settings, names=tuple(names) if names else None, resamples=resamples
        )

    def numpy(self) -> "Coefficients":
        """Give the statistics as NumPy arrays, without gradients."""
        return self._changed(lambda c, name: as_numpy(c.statistics[name]))

    def to_xarray(self) -> "xr.Dataset":
        """Give a labelled dataset, with real and imaginary parts apart: what `save` writes."""
        from skyscat.covariance.storage import to_dataset

        return to_dataset(self.numpy())

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a netCDF file, which `skyscat.load` and xarray read."""
        from skyscat.io.netcdf import write_dataset

        write_dataset(path, self.to_xarray(), overwrite=overwrite)

    def plot(self, path: PathLike | None = None, *, overwrite: bool = False) -> "Figure":
        """Draw S1 to S4 against scale, and save the figure if given a path."""
        from skyscat.report.coefficients import plot_coefficients
        from skyscat.report.figures import deliver

        return deliver(lambda figure: plot_coefficients(self.numpy(), figure), path, overwrite=overwrite)

    def to_foscat(self) -> Any:
        """Give foscat's ``scat_cov``, with the batch flattened and one mask."""
        from skyscat.covariance.foscat_engine import to_scat_cov

        return to_scat_cov(self)

    @staticmethod
    def from_foscat(
        result: Any, shape: int | tuple[int, ...], *, kernel_size: int | None = None
    ) -> "Coefficients":
        """Convert foscat's ``scat_cov``, for a map of nside `shape` or an image or series of that shape.

        Its batch and mask axes are kept unless they have length one.
        """
        from skyscat.covariance.foscat_engine import from_scat_cov

        return from_scat_cov(result, shape, kernel_size)

    def __getitem__(self, index: Any) -> "Coefficients":
        index = index if isinstance(index, tuple) else (index,)
        if len(index) >= self.S0.ndim or any(i is Ellipsis or i is None for i in index):
            raise IndexError(f"only the leading axes {self.S0.shape[:-1]} can be indexed")
        cells = self.settings.cells if len(index) <= len(self.batch_shape) else None
        changes: dict[str, Any] = {"settings": dataclasses.replace(self.settings, cells=cells), "names": None}
        if self.names and np.ndim(names := np.array(self.names)[index[0]]) == len(index) == 1:
            changes["names"] = tuple(names.tolist())
        if self.resamples is not None:
            changes["resamples"] = self.resamples[(slice(None), *index)]
        return self._rebatched(lambda array: array[index], **changes)

    def __iter__(self) -> Iterator["Coefficients"]:
        if self.S0.ndim == 1:
            raise TypeError("the coefficients of a single field have no batch to go through")
        return (self[i] for i in range(len(self.S0)))

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, reflected=True)
    __truediv__ = _arithmetic(operator.truediv)
    __rtruediv__ = _arithmetic(operator.truediv, reflected=True)
    __pow__ = _arithmetic(operator.pow)

    def __neg__(self) -> "Coefficients":
        return self._changed(lambda c, name: -c.statistics[name])

    def __abs__(self) -> "Coefficients":
        return self._changed(lambda c, name: abs(c.statistics[name]))

    def __repr__(self) -> str:
        s = self.settings
        grid = f"nside {s.nside}" if s.nside else " x ".join(map(str, s.shape))
        notes = [f"{s.geometry}, {grid}", f"{s.wavelet} wavelet", f"{s.engine} engine"]
        notes += [f"normalised by {self.normalization}"] * bool(self.normalization)
        notes += ["jackknife errors"] * (self.resamples is not None)
        lines = [f"Coefficients({', '.join(notes)})"]
        lines.append(f"  wavelengths ({s.scale_unit}): " + " ".join(f"{w:.3g}" for w in self.wavelengths))
        for name, array in self.statistics.items():
            sizes = ", ".join(f"{dim}: {n}" for dim, n in zip(self.dims(name), array.shape, strict=True))
            lines.append(f"  {name:3} ({sizes})")
        if empty := np.flatnonzero((self.sky_fraction == 0).reshape(-1, s.scales).any(axis=0)).tolist():
            lines.append(f"  NaN where no sky is left, at scales {empty}")
        return "\n".join(lines)

    def _changed(self, change: Callable[["Coefficients", str], Array], **labels: Any) -> "Coefficients":
        """Replace each statistic, here and in the resamples, by ``change(coefficients, name)``."""
        with np.errstate(divide="ignore", invalid="ignore"):
            arrays: dict[str, Any] = {name: change(self, name) for name in self.statistics}
        resamples = None if self.resamples is None else self.resamples._changed(change, **labels)
        return dataclasses.replace(self, **arrays, **labels, resamples=resamples)

    def _rebatched(self, change: Callable[[Array], Array], **labels: Any) -> "Coefficients":
        arrays: dict[str, Any] = {
            name: change(getattr(self, name)) for name in (*self.statistics, *DIAGNOSTICS)
        }
        return dataclasses.replace(self, **arrays, **labels)

    def _compressed(self, compress: Callable[[Array, int], Array], compression: Any) -> "Coefficients":
        if self.compression:
            raise InputError("these coefficients are compressed already")
        return self._changed(
            lambda c, name: (
                compress(c.statistics[name], len(axes.STATISTICS[name]) - 1) if name != "S0" else c.S0
            ),
            compression=compression,
        )

    def _padded_resamples(self, count: int) -> "Coefficients":
        """Add resamples that equal the estimate, and so add no variance."""
        assert self.resamples is not None
        alone = dataclasses.replace(self, resamples=None)
        return Coefficients.stack([*self.resamples, *[alone] * (count - len(self.resamples.S0))])

    def _check_like(self, other: "Coefficients") -> None:
        self.settings.check_comparable(other.settings)
        kinds = [(c.compression, c.S3P is None, bool(c.normalization)) for c in (self, other)]
        cells = {self.settings.cells, other.settings.cells}
        whole = any(c.S0.ndim == 1 for c in (self, other))
        if kinds[0] != kinds[1] or (len(cells) > 1 and not whole):
            raise InputError(
                "the coefficients differ in compression, normalisation, cells or number of fields"
            )


def _is_complex(array: Array) -> bool:
    return array.dtype == namespace(array).complex128


def _broadcasts(shape: tuple[int, ...], onto: tuple[int, ...]) -> bool:
    return len(shape) <= len(onto) and all(a in (1, b) for a, b in zip(shape[::-1], onto[::-1], strict=False))
