"""Views of a simulated cube: images, spectral cubes and skies. Cubes are indexed ``[z, y, x]``."""

import math

import numpy as np
import scipy
from numpy.typing import ArrayLike

from skyscat.arrays import Array
from skyscat.errors import InputError, check_choice, check_count
from skyscat.maps.missing import with_nan
from skyscat.maps.skymap import SkyMap
from skyscat.scattering.kernels.runtime import kernel
from skyscat.sphere import healpix
from skyscat.sphere.resampling import at_pixels
from skyscat.work import memory

AXES = "zyx"
_WINGS = 4  # deviations, at which SciPy ends a Gaussian
_STEP = 0.5  # voxels between the samples of a line of sight


def _cube(data: ArrayLike, what: str = "the cube") -> Array:
    values = with_nan(data)
    if values.ndim != 3 or not values.size:
        raise InputError(f"{what} must have three axes and some values, not the shape {values.shape}")
    return values


def _along(cube: Array, axis: str) -> Array:
    check_choice("the axis", axis, AXES)
    return np.moveaxis(cube, AXES.index(axis), 0)


def slices(cube: ArrayLike, axis: str = "z", *, step: int = 1) -> Array:
    """Cut a cube into the planes across one axis.

    Parameters
    ----------
    cube
        ``[z, y, x]``.
    axis
        "x", "y" or "z".
    step
        Take every `step`-th plane.

    Returns
    -------
    Array
        ``[image, row, column]``.

    Examples
    --------
    >>> skyscat.simulate.slices(np.ones((4, 6, 8)), "x", step=2).shape
    (4, 4, 6)

    """
    return _along(_cube(cube), axis)[:: check_count("step", step, 1)].copy()


def cumulative_sums(cube: ArrayLike, axis: str = "z", *, step: int = 1) -> Array:
    """Give the column densities up to and including each plane of `slices`.

    Parameters
    ----------
    cube, axis, step
        As for `slices`.

    Returns
    -------
    Array
        ``[image, row, column]``.

    Examples
    --------
    >>> skyscat.simulate.cumulative_sums(np.ones((3, 8, 8)))[:, 0, 0].tolist()
    [1.0, 2.0, 3.0]

    """
    return _along(_cube(cube), axis).cumsum(axis=0, dtype=float)[:: check_count("step", step, 1)].copy()


def ppv_cube(
    density: ArrayLike,
    velocity: ArrayLike,
    axis: str = "x",
    *,
    channels: int | None = None,
    limits: tuple[float, float] | None = None,
    thermal_width: float = 0.0,
) -> Array:
    """Give the optically thin spectrum of each line of sight.

    A voxel's density is shared between the two channels nearest its velocity, so the channels sum
    to the column density, but for what lies outside `limits`.

    Parameters
    ----------
    density
        ``[z, y, x]``.
    velocity
        The component along `axis`, in each voxel.
    axis
        The line of sight: "x", "y" or "z".
    channels
        Default: as many as there are voxels along the axis.
    limits
        The velocities of the first and the last channel. Default: the extremes of `velocity`, widened by
        four thermal widths.
    thermal_width
        The deviation of a Gaussian line profile, in the units of `velocity`.

    Returns
    -------
    Array
        ``[channel, row, column]``.

    Raises
    ------
    InputError
        If the cubes differ in shape or have missing values, or the limits span nothing.

    Examples
    --------
    >>> velocity = np.random.default_rng(0).normal(size=(8, 8, 8))
    >>> spectra = skyscat.simulate.ppv_cube(np.ones((8, 8, 8)), velocity, channels=5)
    >>> spectra.shape, bool(np.allclose(spectra.sum(axis=0), 8))
    ((5, 8, 8), True)

    """
    mass, speed = _along(_cube(density, "the density"), axis), _along(_cube(velocity, "the velocity"), axis)
    if mass.shape != speed.shape or np.isnan(mass).any() or np.isnan(speed).any():
        raise InputError("the density and the velocity must have one shape, and no missing values")
    if not 0 <= thermal_width < math.inf:
        raise InputError(f"thermal_width must be zero or more, not {thermal_width}")
    count = check_count("channels", len(mass) if channels is None else channels, 2)
    wings = _WINGS * thermal_width
    low, high = (float(speed.min()) - wings, float(speed.max()) + wings) if limits is None else limits
    if not -math.inf < low < high < math.inf:
        raise InputError(f"the channels must span some velocities, not {low:g} to {high:g}; set `limits=`")
    spacing = (high - low) / (count - 1)
    margin = 1 + math.ceil(wings / spacing)  # lines centred outside still have wings inside
    total = count + 2 * margin + 2
    rows, columns = np.indices(mass.shape[1:])
    memory.require(16 * total * rows.size, "the spectral cube", "use fewer channels")
    spectra = np.zeros((total, *rows.shape))
    for plane, shifts in zip(mass, speed, strict=True):
        position = (shifts.astype(float) - low) / spacing + margin
        kept = np.where((position >= 0) & (position <= total - 2), plane, 0)
        share, below = np.modf(position.clip(0, total - 2))
        spectra[below.astype(int), rows, columns] += kept * (1 - share)
        spectra[below.astype(int) + 1, rows, columns] += kept * share
    if thermal_width:
        spectra = scipy.ndimage.gaussian_filter1d(spectra, thermal_width / spacing, axis=0, mode="constant")
    return spectra[margin : margin + count]


@kernel
def _summed(cube: Array, origin: Array, rays: Array, radii: Array) -> Array:
    """Sum a cube ``[z, y, x]``, read trilinearly, at ``origin + radius * ray``. Vectors are (x, y, z)."""
    sums, (depth, height, width) = np.zeros(len(rays)), cube.shape
    for ray in range(len(rays)):
        for radius in radii:
            x = origin[0] + radius * rays[ray, 0]
            y = origin[1] + radius * rays[ray, 1]
            z = origin[2] + radius * rays[ray, 2]
            i, j, k = math.floor(x), math.floor(y), math.floor(z)
            for plane, plane_weight in ((k % depth, k + 1 - z), ((k + 1) % depth, z - k)):
                for row, row_weight in ((j % height, j + 1 - y), ((j + 1) % height, y - j)):
                    left, right = cube[plane, row, i % width], cube[plane, row, (i + 1) % width]
                    sums[ray] += plane_weight * row_weight * ((i + 1 - x) * left + (x - i) * right)
    return sums


def _seen(
    cube: ArrayLike, nside: int, radii: Array, centre: ArrayLike | None, rotation: ArrayLike | None
) -> Array:
    """Sum the cube's values at some distances along each pixel's direction."""
    values = np.ascontiguousarray(_cube(cube))
    origin = np.array(values.shape[::-1]) / 2 if centre is None else np.asarray(centre, float)
    if origin.shape != (3,) or not np.isfinite(origin).all():
        raise InputError("the centre must be three finite numbers: x, y and z, in voxels")
    turn = np.eye(3) if rotation is None else np.asarray(rotation, float)
    if turn.shape != (3, 3) or not np.allclose(turn @ turn.T, np.eye(3), atol=1e-5):
        raise InputError("the rotation must be an orthogonal 3 x 3 matrix")
    count = healpix.count(healpix.check_nside(nside))
    memory.require(16 * count, f"a sky of nside {nside}", "use a lower resolution")

    def along(_: slice, pixels: Array) -> Array:
        return np.asarray(_summed(values, origin, healpix.vectors(nside, pixels) @ turn.T, radii))

    return at_pixels(along, range(count), float)


def shell_sky(
    cube: ArrayLike,
    nside: int,
    radius: float,
    *,
    centre: ArrayLike | None = None,
    rotation: ArrayLike | None = None,
) -> SkyMap:
    """Read a periodic cube on a sphere around an observer, by trilinear interpolation.

    Parameters
    ----------
    cube
        ``[z, y, x]``.
    nside
        The resolution of the sky.
    radius
        In voxels. Beyond half of the box, the sky shows parts of the cube more than once.
    centre
        The observer's (x, y, z), with voxel centres at whole numbers. Default: the middle.
    rotation
        A 3 x 3 matrix that takes directions on the sky to the cube's (x, y, z). By default the north pole
        is +z, and longitude zero is +x.

    Returns
    -------
    SkyMap
        It is labelled Galactic.

    Examples
    --------
    >>> height = np.indices((16, 16, 16))[0]
    >>> float(skyscat.simulate.shell_sky(height, 8, 5.0).values.max().round())
    13.0

    """
    if not 0 < radius < math.inf:
        raise InputError(f"the radius must be positive, not {radius}")
    shell = _seen(cube, nside, np.array([radius], float), centre, rotation)
    return SkyMap(shell, nest=True, frame="galactic")


def column_sky(
    cube: ArrayLike,
    nside: int,
    radius: float,
    *,
    inner: float = 0.0,
    centre: ArrayLike | None = None,
    rotation: ArrayLike | None = None,
) -> SkyMap:
    """Integrate a periodic cube along each line of sight of an observer.

    Parameters
    ----------
    radius, inner
        Where the lines of sight end and begin, in voxels.
    cube, nside, centre, rotation
        As for `shell_sky`.

    Returns
    -------
    SkyMap
        It is labelled Galactic.

    Examples
    --------
    >>> float(skyscat.simulate.column_sky(np.ones((16, 16, 16)), 4, 6.0, inner=2.0).values[0].round(6))
    4.0

    """
    if not 0 <= inner < radius < math.inf:
        raise InputError(f"the radii must have 0 <= inner < radius, not {inner} and {radius}")
    edges, step = np.linspace(inner, radius, math.ceil((radius - inner) / _STEP) + 1, retstep=True)
    column = step * _seen(cube, nside, edges[:-1] + step / 2, centre, rotation)
    return SkyMap(column, nest=True, frame="galactic")
