"""What was measured: the settings that a result carries, and the geometry they imply."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from skyscat.arrays import Array, Json
from skyscat.errors import InputError
from skyscat.results.features import Windows
from skyscat.scattering.geometry.wavenumbers import WAVENUMBERS, multipoles
from skyscat.sphere import healpix


@dataclass(frozen=True)
class Settings:
    """The field's grid and the descriptor's parameters, with every default resolved.

    `spins` are those of the two channels of a pair, or twice that of one channel. `own_cells` lists
    the cells in and around a partial map, if the result holds only those.
    """

    geometry: str
    shape: tuple[int, ...]
    orientations: int
    scales: int
    wavelet: str
    kernel_size: int
    engine: str = "native"
    dtype: str = "float32"
    cells: int | None = None
    frame: str | None = None
    unit: str | None = None
    spins: tuple[int, ...] = (0, 0)
    own_cells: tuple[int, ...] | None = dataclasses.field(default=None, repr=False)

    @classmethod
    def from_attributes(cls, attributes: Json) -> "Settings":
        """Pick the settings out of a file's attributes."""
        keys = [field.name for field in dataclasses.fields(cls) if attributes.get(field.name) is not None]
        values = {key: attributes[key] for key in keys}
        for key in values.keys() & {"shape", "spins", "own_cells"}:  # netCDF gives a list of one as that one
            values[key] = tuple(np.ravel(values[key]).tolist())
        return cls(**values)

    @property
    def nside(self) -> int | None:
        """The resolution of a HEALPix map."""
        return healpix.nside_of(self.shape[0], sparse=True) if self.geometry == "healpix" else None

    @property
    def cell_numbers(self) -> Array:
        """The NESTED pixel that each cell of a result is."""
        return np.array(self.own_cells) if self.own_cells else np.arange(healpix.count(self.cells or 0))

    @property
    def doubled(self) -> bool:
        """Whether the finest scale has twice the field's resolution."""
        return self.geometry != "2d" and self.kernel_size > 3

    @property
    def scale_unit(self) -> str:
        """The unit of `pixel_sizes` and `wavelengths`."""
        return {"healpix": "deg", "2d": "pixel", "1d": "sample"}[self.geometry]

    @property
    def pixel_sizes(self) -> Array:
        """The spacing of each scale's grid."""
        finest = math.degrees(healpix.resolution(self.nside)) if self.nside else 1.0
        return finest * 2.0 ** (np.arange(self.scales) - self.doubled)

    @property
    def pixel_counts(self) -> Array:
        """About how many pixels each scale's grid has."""
        shrink = 2.0 if self.geometry == "1d" else 4.0
        return math.prod(self.shape) / shrink ** (np.arange(self.scales) - self.doubled)

    @property
    def multipoles(self) -> Array:
        """The multipole at which each scale's `window` peaks."""
        return multipoles(self._sphere_nside(), self.wavelet, self.kernel_size, self.scales)

    def window(self, ell: ArrayLike) -> Array:
        """Give ``[scale, len(ell)]``: the response of each scale to each multipole."""
        from skyscat.scattering.geometry import spin, windows  # which load Numba

        nside = self._sphere_nside()
        window = windows.window(ell, nside, self.wavelet, self.kernel_size, self.orientations, self.scales)
        if not any(self.spins):
            return window
        if self.engine == "foscat":
            raise InputError('foscat mixes E and B, so they have no window; use `engine="native"`')
        kept = spin.kept_power(np.atleast_1d(ell), np.radians(self.pixel_sizes))
        return np.asarray(window * kept ** (np.count_nonzero(self.spins) / 2))

    @property
    def windows(self) -> Windows | None:
        """What `lmax` cuts by. E and B take a scalar's, which reach further than their own."""
        return Windows(self.shape[0], dataclasses.replace(self, spins=(0, 0)).window) if self.nside else None

    def _sphere_nside(self) -> int:
        if not self.nside:
            raise InputError("multipoles need a HEALPix map; images and series have `wavelengths`")
        return self.nside

    @property
    def wavelengths(self) -> Array:
        """The wavelength to which each scale responds most."""
        if self.nside:
            return 360 / np.sqrt(self.multipoles * (self.multipoles + 1))
        return self.pixel_sizes * (2 * math.pi / WAVENUMBERS[self.geometry, self.kernel_size])

    @property
    def angles(self) -> Array:
        """The direction of each wavelet's wave vector, in degrees.

        On the sphere it runs from south to east, and with foscat's wavelet it also turns with
        longitude. In an image it runs from the last axis towards the first.
        """
        steps = (np.arange(self.orientations) + (self.geometry == "2d")) % self.orientations
        return steps * (180 / self.orientations)

    def check_comparable(self, other: "Settings") -> None:
        """Refuse to combine coefficients whose entries mean different things."""
        for name in ("geometry", "orientations", "scales", "wavelet", "kernel_size", "nside"):
            if (mine := getattr(self, name)) != (theirs := getattr(other, name)):
                raise InputError(f"the coefficients differ in {name}: {mine} and {theirs}")
