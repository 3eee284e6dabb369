"""Scattering covariances, with their labels."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from skyscat.arrays import Array, Arrays, Json, as_numpy
from skyscat.errors import InputError, check_choice, check_count
from skyscat.maps.pairs import Pair
from skyscat.maps.skymap import SkyMap
from skyscat.results.labels import Coordinate, Terms
from skyscat.results.panels import Panel
from skyscat.results.result import Result
from skyscat.scattering import axes, compression
from skyscat.scattering.panels import panels_of
from skyscat.scattering.settings import Settings
from skyscat.scattering.vector import Covariances, side_by_side

if TYPE_CHECKING:
    from skyscat.scattering.foscat_engine import scat_cov

ARRAYS = (*axes.STATISTICS, *axes.DIAGNOSTICS, "own_power", "patches")


@dataclass(frozen=True, eq=False, repr=False)
class Coefficients(Covariances):
    """The scattering covariances of a field, or of a batch of fields.

    Every array starts with the batch axes, then the cell axis if there are cells. The statistics of
    a tensor are tensors. Batches, arithmetic, errors and files are those of every `Result`.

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
    own_power
        ``[field, j, l]``: for two fields, the S2 of each. None for one, and after compression.
    patches
        With a jackknife, each field's number of them along a side of its grid or of a base pixel. It is
        negative for a plain jackknife.

    Examples
    --------
    >>> noise = np.random.default_rng(0).normal(size=(5, 3072))
    >>> c = skyscat.ScatCov(nest=True, scales=3)(noise)
    >>> len(c), c.dims("S2"), c.mean().normalized().iso_mean().S4.shape
    (5, ('map', 'j', 'l'), (10, 4, 4))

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
    own_power: Array | None = None
    patches: Array | None = None

    CONTENT = "scattering covariances"
    DIAGNOSTICS = (*axes.DIAGNOSTICS, "patches")

    @property
    def arrays(self) -> Arrays:
        """Every array, by name."""
        return {name: array for name in ARRAYS if (array := getattr(self, name)) is not None}

    @property
    def statistics(self) -> Arrays:
        """The arrays from S0 to S4, by name."""
        return {name: array for name, array in self.arrays.items() if name in axes.STATISTICS}

    @property
    def unit(self) -> str | None:
        """The unit of the field, unless it is not stated or the power has been divided out."""
        return None if self.normalization else self.settings.unit

    @property
    def pairs(self) -> Array:
        """``[pair, 2]``: the scales (j3, j2) of each row of S3."""
        return axes.pairs(self.settings.scales)

    @property
    def triples(self) -> Array:
        """``[triple, 3]``: the scales (j3, j2, j1) of each row of S4."""
        return axes.triples(self.settings.scales)

    def window(self, ell: ArrayLike) -> Array:
        """Give ``[j, len(ell)]``, such that mean S2 is ``window @ ((2 ell + 1) C_ell / 4 pi)``."""
        return self.settings.window(ell)

    @property
    def coordinates(self) -> dict[str, Coordinate]:
        """The labels of the scales, orientations, harmonics and cells."""
        settings = self.settings
        length = {"units": settings.scale_unit}
        orientations = ("l", "l1", "l2", "l3", "dl1", "dl3")
        found = {
            "moment": Coordinate("moment", np.array(axes.MOMENTS)),
            "j": Coordinate("j", np.arange(settings.scales)),
            "wavelength": Coordinate("j", settings.wavelengths, length),
            "pixel_size": Coordinate("j", settings.pixel_sizes, length),
            **{f"pair_j{3 - i}": Coordinate("pair", column) for i, column in enumerate(self.pairs.T)},
            **{f"triple_j{3 - i}": Coordinate("triple", column) for i, column in enumerate(self.triples.T)},
            **{axis: Coordinate(axis, np.arange(settings.orientations)) for axis in orientations},
            "angle": Coordinate("l", settings.angles, {"units": "deg"}),
        }
        if settings.nside:
            found["multipole"] = Coordinate("j", self.multipoles)
        if isinstance(self.compression, tuple):
            found["harmonic"] = Coordinate("harmonic", np.array(self.compression))
        if settings.cells:
            found["cell"] = Coordinate("cell", settings.cell_numbers, {"ordering": "NESTED"})
        return found

    def iso_mean(self, repeat: bool = False) -> Self:
        """Average over the first orientation, keeping the offsets of the others from it.

        With `repeat`, the means are laid out again in the full shape. Compressed coefficients give
        the mean that they hold.
        """
        if self.compression == "iso" and not repeat:
            return self
        if self.compression and not repeat:
            return self._changed(lambda name, a: a if name == "S0" else a[..., 0], compression="iso")
        return self._compressed(
            lambda a, n: compression.isotropic(a, n, repeat=repeat), None if repeat else "iso"
        )

    def fft_ang(self, nharm: int = 1, imaginary: bool = True) -> Self:
        """Replace the first orientation by a last axis of angular harmonics.

        That axis holds `iso_mean`, then for each harmonic the sum with its cosine and, if
        `imaginary`, with its sine.
        """
        orientations = self.settings.orientations
        check_count(f"nharm, for {orientations} orientations,", nharm, 0, orientations // 2)
        labels = compression.harmonic_names(nharm, imaginary)
        return self._compressed(lambda a, n: compression.harmonics(a, n, nharm, imaginary), labels)

    def amplitudes(self, nharm: int = 1) -> Self:
        """Give the mean and each harmonic's amplitude, of the real parts: invariant under rotation.

        After `fft_ang`, its harmonics are used.
        """
        source = self if isinstance(self.compression, tuple) else self.fft_ang(nharm)
        assert source.compression is not None
        nharm = len(source.compression) // 2
        if source.compression != compression.harmonic_names(nharm, True):
            raise InputError("amplitudes need both cosines and sines: use fft_ang(imaginary=True)")
        return source._changed(
            lambda name, a: a if name == "S0" else compression.amplitudes(a),
            compression=("mean", *(f"amplitude{k + 1}" for k in range(nharm))),
        )

    def normalized(self, reference: Self | None = None) -> Self:
        """Divide out the power: that of `reference`, by default these coefficients' own.

        S1 is divided by the root of the reference's S2, and S2 by that S2. S3 is divided by the
        root of ``S2[j2, l2] S2[j3, l3]``, and S4 by that of ``S2[j1, l1] S2[j2, l2]``. S0 is
        left as it is. In a cross, each factor takes the power of its own field, so that S2 becomes
        a correlation coefficient.
        """
        by = self if reference is None else reference
        if self.compression or self.normalization or by.compression or by.normalization:
            raise InputError("normalise once, and before compressing: c.normalized().iso_mean()")
        self.settings.check_comparable(by.settings)
        self._check_unit(by)
        if not _broadcasts(by.S0.shape, self.S0.shape):
            raise InputError(f"a reference of shape {by.S0.shape[:-1]} does not fit {self.S0.shape[:-1]}")
        return self._divided(by, "self" if reference is None else "reference")

    def panels(self) -> list[Panel]:
        """Draw the power, the sparsity, S3, S4 and any correlation against scale."""
        own_power = None if self.own_power is None else self.own_power.mean(axis=-1)
        return panels_of(self.iso_mean().statistics, own_power, self.settings, bool(self.normalization))

    def to_map(self, name: str, *index: int, imaginary: bool = False) -> SkyMap:
        """Give one coefficient of every cell as a map: ``c.to_map("S2", j, l)``."""
        check_choice("the statistic", name, [*self.statistics, *axes.DIAGNOSTICS])
        if not self.settings.cells or self.batch_shape:
            raise InputError("a map needs the coefficients of one sky, computed with `cells=`")
        if len(index) != len(own := self.dims(name)[1:]):
            raise InputError(f"{name} needs one index for each of {', '.join(own)}")
        for axis, i, size in zip(own, index, getattr(self, name).shape[1:], strict=True):
            check_count(f"the index of {axis}", i, -size, size - 1)
        values = as_numpy(getattr(self, name))[(slice(None), *index)]
        part = values.imag if imaginary else values.real
        settings = self.settings
        return SkyMap(part, nest=True, frame=settings.frame, pixels=settings.own_cells, nside=settings.cells)

    def to_foscat(self) -> "scat_cov":
        """Give foscat's ``scat_cov``, with the batch flattened and one mask."""
        from skyscat.scattering.foscat_engine import to_scat_cov

        return to_scat_cov(self.numpy().statistics, self.settings.geometry == "1d")

    @staticmethod
    def from_foscat(
        result: "scat_cov", shape: int | tuple[int, ...], *, kernel_size: int | None = None
    ) -> "Coefficients":
        """Convert foscat's ``scat_cov``, for a map of nside `shape` or an image or series of that shape.

        Its batch and mask axes are kept unless they have length one.
        """
        from skyscat.scattering.foscat_engine import from_scat_cov

        return Coefficients(**from_scat_cov(result, shape, kernel_size))

    def __getitem__(self, index: object) -> Self:
        """Select along the batch axes, and then along the cells."""
        reaches_cells = len(index if isinstance(index, tuple) else (index,)) > len(self.batch_shape)
        return Result.__getitem__(self._cells_as_batch() if reaches_cells else self, index)

    def __len__(self) -> int:
        return Result.__len__(self._cells_as_batch())

    def __repr__(self) -> str:
        settings = self.settings
        grid = f"nside {settings.nside}" if settings.nside else " x ".join(map(str, settings.shape))
        notes = [f"{settings.geometry}, {grid}", f"{settings.wavelet} wavelet", f"{settings.engine} engine"]
        if self.normalization:
            notes.append(f"normalised by {self.normalization}")
        if self.resamples is not None:
            notes.append("jackknife errors")
        wavelengths = " ".join(f"{wavelength:.3g}" for wavelength in self.wavelengths)
        lines = [f"Coefficients({', '.join(notes)})", f"  wavelengths ({settings.scale_unit}): {wavelengths}"]
        lines += self._shapes()
        empty = (self.sky_fraction == 0).reshape(-1, settings.scales).any(axis=0)
        if empty.any():
            lines.append(f"  NaN where no sky is left, at scales {np.flatnonzero(empty).tolist()}")
        return "\n".join(lines)

    def _coefficients(self) -> Terms:
        return {name: (side_by_side(array), self._own_axes(name)) for name, array in self.statistics.items()}

    def _entry_names(self, pair: Pair | None) -> list[str]:
        return [entry for name in self.statistics for entry in self._real_names(name, pair)]

    def _caption(self) -> list[str]:
        settings = self.settings
        shape = f"{' × '.join(map(str, settings.shape))} {settings.scale_unit}s"
        grid = f"nside {settings.nside}" if settings.nside else shape
        return ["Scattering covariances", grid, f"{settings.wavelet} wavelet"]

    @property
    def _place_axes(self) -> tuple[str, ...]:
        return ("cell",) if self.settings.cells else ()

    def _own_axes(self, name: str) -> tuple[str, ...]:
        return axes.own_axes(name, self.compression)

    def _shared(self, parts: Sequence[Self]) -> dict[str, object]:
        frames = {part.settings.frame for part in parts}
        units = {part.settings.unit for part in parts}
        frame = frames.pop() if len(frames) == 1 else None
        unit = None if self.normalization and len(units) > 1 else next(filter(None, units), None)
        return {"settings": dataclasses.replace(self.settings, frame=frame, unit=unit)}

    def _same_patches(self, other: Self) -> bool:
        frames = {self.settings.frame, other.settings.frame} - {None}
        if self.patches is None or other.patches is None:  # files of formats 1 and 2 do not say
            alike = len(self.resamples or ()) == len(other.resamples or ())
        else:
            alike = bool(np.all(self.patches == other.patches))
        return alike and self.settings.shape == other.settings.shape and len(frames) < 2

    def _attributes(self) -> Json:
        compressed = "harmonics" if isinstance(self.compression, tuple) else self.compression
        state = {"compression": compressed or "none", "normalization": self.normalization or "none"}
        return dataclasses.asdict(self.settings) | state | {"nside": self.settings.nside}

    @classmethod
    def _restored(cls, arrays: Arrays, attributes: Json) -> Self:
        state: Json = {
            key: attributes[key] for key in ("compression", "normalization") if attributes[key] != "none"
        }
        if state.get("compression") == "harmonics":
            state["compression"] = tuple(attributes["harmonic"])
        given: Json = {name: arrays.get(name) for name in ARRAYS}
        return cls(**given, **state, settings=Settings.from_attributes(attributes))

    def _check_like(self, other: Self, *, in_product: bool = False) -> None:
        self.settings.check_comparable(other.settings)
        kinds = [(c.compression, c.S3P is None, bool(c.normalization)) for c in (self, other)]
        cells = {(c.settings.cells, c.settings.own_cells) for c in (self, other)}
        whole = any(c.S0.ndim == 1 for c in (self, other))
        if kinds[0] != kinds[1] or (len(cells) > 1 and not whole):
            raise InputError(
                "the coefficients differ in compression, normalisation, cells or number of fields"
            )
        self._check_unit(other, in_product=in_product)

    def _cells_as_batch(self) -> Self:
        if not self.settings.cells:
            return self
        settings = dataclasses.replace(self.settings, cells=None, own_cells=None)
        return self._with({}, settings=settings, axis_names=None)  # cells never have a jackknife

    def _compressed(self, compress: Callable[[Array, int], Array], label: object) -> Self:
        """Apply `compress` to each statistic and its number of orientation axes."""
        if self.compression:
            raise InputError("these coefficients are compressed already")

        def change(name: str, array: Array) -> Array:
            angles = len(axes.STATISTICS.get(name, ())) - 1  # after the axis of scales
            return compress(array, angles) if angles > 0 else array

        return self._changed(change, compression=label, own_power=None)

    def _powers(self) -> tuple[Array, Array]:
        """Give ``[..., j, l]``: the power of the first field, and that of the second."""
        if self.own_power is None and self.S3P is not None:
            raise InputError("this cross does not hold its two fields' own powers; measure it again")
        if self.own_power is None:
            return self.S2, self.S2
        return self.own_power[..., 0, :, :], self.own_power[..., 1, :, :]

    def _divided(self, by: Self, label: str) -> Self:
        with np.errstate(divide="ignore", invalid="ignore"):
            arrays = {
                name: compression.divided(name, a, *by._powers()) for name, a in self.statistics.items()
            }
        mine, theirs = (
            (self.resamples, by) if by.resamples is None else self._paired_resamples(by) or (None, by)
        )
        resamples = None if mine is None else mine._divided(theirs, label)
        return self._with(arrays, own_power=None, normalization=label, resamples=resamples)


def _broadcasts(shape: tuple[int, ...], onto: tuple[int, ...]) -> bool:
    return len(shape) <= len(onto) and all(a in (1, b) for a, b in zip(shape[::-1], onto[::-1], strict=False))
