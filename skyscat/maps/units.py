"""Units of maps, as headers write them."""

import functools
import re
from typing import TYPE_CHECKING

from skyscat.arrays import Array
from skyscat.errors import InputError

if TYPE_CHECKING:
    from astropy.units import UnitBase

# The ways in which surveys spell the two temperature scales, and "micro".
_SPELLINGS = (
    (r"[µμ]|mu(?=K)|micro-?\s*", "u"),
    (r"K[\s_,]*(cmb|thermodynamic|thermo)\b", "K_CMB"),
    (r"K[\s_,]*(rj|antenna)\b", "K_RJ"),
)


def unit_of(data: object) -> str | None:
    """Give the unit of an astropy quantity or column, or of the first of a list."""
    if isinstance(data, list | tuple):
        return unit_of(data[0]) if data else None
    return str(getattr(data, "unit", None) or "") or None


@functools.cache
def _temperatures() -> "list[UnitBase]":
    """Define K_CMB and K_RJ. They convert to each other only at a stated frequency, so here never."""
    from astropy import units

    defined: dict[str, UnitBase] = {}
    for name in ("K_CMB", "K_RJ"):
        units.def_unit(name, prefixes=True, namespace=defined)
    return list(defined.values())


def _respelt(unit: str) -> str:
    for pattern, standard in _SPELLINGS:
        unit = re.sub(pattern, standard, unit, flags=re.IGNORECASE)
    return unit


@functools.cache
def unit_factor(source: str | None, target: str | None) -> float | None:
    """Give what multiplies values in `source` to put them in `target`, or None if nothing does.

    A unit that is not stated is taken to be the other one.
    """
    if source == target or source is None or target is None:
        return 1.0
    from astropy import units

    with units.add_enabled_units(_temperatures()):
        try:
            return float(units.Unit(_respelt(source)).to(_respelt(target)))
        except ValueError:
            return None


def converted(values: Array, source: str | None, target: str | None) -> Array:
    """Put values in another unit."""
    factor = unit_factor(source, target)
    if factor is None:
        raise InputError(f"a map in {source} cannot be put beside one in {target}")
    return values if factor == 1 else values * factor
