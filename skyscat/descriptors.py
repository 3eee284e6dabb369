"""The descriptors, by the names that the command line and files use. None is imported until asked for."""

from typing import Any

import skyscat
from skyscat.errors import check_choice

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
}


def descriptor_names(geometry: str | None = None) -> list[str]:
    """List the descriptors: all, or those of "healpix", "1d", "2d" or "3d" fields."""
    return [name for name, (_, geometries) in DESCRIPTORS.items() if geometry in (None, *geometries)]


def descriptor_class(name: str) -> Any:
    """Import the class that has a name."""
    check_choice("the descriptor", name, DESCRIPTORS)
    return getattr(skyscat, DESCRIPTORS[name][0])


def descriptor_name(descriptor: object) -> str:
    """Name a descriptor, so that ``descriptor_class(name)(**descriptor.get_params())`` rebuilds it."""
    names = {title: name for name, (title, _) in DESCRIPTORS.items()}
    check_choice("the descriptor", type(descriptor).__name__, names)
    return names[type(descriptor).__name__]
