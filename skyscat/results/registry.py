"""The descriptors, by the names that the command line and files use. None is imported until asked for."""

import inspect
from collections.abc import Mapping
from typing import Any

import skyscat
from skyscat.errors import InputError, check_choice

# For each name, the public class and the geometries that it describes.
DESCRIPTORS = {
    "scatcov": ("ScatCov", ("healpix", "2d", "1d")),
    "wst2d": ("WST2D", ("2d",)),
    "rwst": ("RWST", ("2d",)),
    "wst3d": ("WST3D", ("3d",)),
    "3pcf": ("ThreePCF", ("2d",)),
    "delta-variance": ("DeltaVariance", ("2d",)),
    "power-spectrum": ("PowerSpectrum", ("2d",)),
    "angular-power-spectrum": ("AngularPowerSpectrum", ("healpix",)),
    "moments": ("Moments", ("healpix", "2d")),
    "peaks": ("Peaks", ("healpix", "2d")),
    "minkowski": ("Minkowski", ("healpix", "2d")),
}
FIELDS = {"healpix": "HEALPix maps", "1d": "series", "2d": "images", "3d": "cubes"}


def descriptor_names(geometry: str | None = None) -> list[str]:
    """List the descriptors: all, or those of "healpix", "1d", "2d" or "3d" fields."""
    return [name for name, (_, geometries) in DESCRIPTORS.items() if geometry in (None, *geometries)]


def descriptor_class(name: str) -> Any:
    """Import the class that has a name."""
    check_choice("the descriptor", name, DESCRIPTORS)
    title, _ = DESCRIPTORS[name]
    return getattr(skyscat, title)


def parameter_names(name: str) -> list[str]:
    """List the parameters that a descriptor may be given."""
    return [key for key in inspect.signature(descriptor_class(name)).parameters if key != "geometry"]


def make_descriptor(name: str, geometry: str, parameters: Mapping[str, Any]) -> Any:
    """Build a descriptor for some fields. A geometry or a parameter that it lacks is refused by name."""
    known = parameter_names(name)
    _, geometries = DESCRIPTORS[name]
    if geometry not in geometries:
        own = " or ".join(FIELDS[g] for g in geometries)
        others = ", ".join(descriptor_names(geometry))
        raise InputError(f"{name} describes {own}, not {FIELDS[geometry]}; use {others}, or give `geometry=`")
    if unknown := [key for key in parameters if key not in known]:
        raise InputError(f"{unknown[0]} does not apply to {name}, which takes {', '.join(known)}")
    return descriptor_class(name)(**parameters, **({"geometry": geometry} if len(geometries) > 1 else {}))


def descriptor_name(descriptor: object) -> str:
    """Name a descriptor, so that ``descriptor_class(name)(**descriptor.get_params())`` rebuilds it."""
    names = {title: name for name, (title, _) in DESCRIPTORS.items()}
    check_choice("the descriptor", type(descriptor).__name__, names)
    return names[type(descriptor).__name__]
