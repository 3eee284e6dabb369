"""Units of maps, as headers write them, and of the numbers that users pass as astropy quantities."""

import functools
import re
from numbers import Number
from typing import TYPE_CHECKING, Any

from skyscat.arrays import Array
from skyscat.errors import InputError

if TYPE_CHECKING:
    from astropy.units import UnitBase

_UNSTATED = ("", "unknown", "none", "n/a", "undefined", "unspecified")
_SPELLINGS = (
    (r"(?i)[µμ]|mu(?=K)|micro-?\s*", "u"),
    (r"(?i)K[\s_,{(-]*(cmb|thermodynamic|thermo)\b[})]?", "K_CMB"),
    (r"(?i)K[\s_,{(-]*(rj|antenna)\b[})]?", "K_RJ"),
    (r"(?i)log(10)?(?=\()", "dex"),
    (r"/S\b", "/s"),  # as in KM/S: no map is per siemens
    (r"(?i)(?<=[a-z]{4})s\b", ""),  # plurals; a shorter word may be a product, as in kms-1
)


def stated_unit(text: object) -> str | None:
    """Give a header's unit, or None if it only says that there is none."""
    return None if str(text).strip().lower() in _UNSTATED else str(text)


def unit_of(data: object) -> str | None:
    """Give the unit of an astropy quantity or column, or the first that a list of arrays states."""
    if isinstance(data, list | tuple) and data and not isinstance(data[0], Number):
        return next(filter(None, map(unit_of, data)), None)
    return stated_unit(getattr(data, "unit", None))


@functools.cache
def _temperatures() -> "list[UnitBase]":
    """Define K_CMB and K_RJ. They convert to each other only at a stated frequency, so here never."""
    from astropy import units

    defined: dict[str, UnitBase] = {}
    for name in ("K_CMB", "K_RJ"):
        units.def_unit(name, prefixes=True, exclude_prefixes=["M"], namespace=defined)  # MK_CMB is capitals
    return list(defined.values())


def _parsed(text: str) -> "UnitBase":
    """Parse a unit. A word may be in any letter case that leaves it one meaning: JY has one, and MJY two."""
    from astropy import units

    def in_its_case(word: re.Match[str]) -> str:
        meanings = {unit for name, unit in known.items() if name.lower() == word[0].lower()}
        return meanings.pop().name if len(meanings) == 1 else word[0]

    for pattern, standard in _SPELLINGS:
        text = re.sub(pattern, standard, text)
    with units.add_enabled_units(_temperatures()):
        known = units.get_current_unit_registry().registry
        return units.Unit(re.sub(r"[A-Za-z_]+", in_its_case, text))


@functools.cache
def unit_factor(source: str | None, target: str | None) -> float | None:
    """Give what multiplies values in `source` to put them in `target`, or None if nothing does.

    A unit that is not stated is taken to be the other one.
    """
    if source == target or source is None or target is None:
        return 1.0
    from astropy import units

    try:
        old, new = _parsed(source), _parsed(target)
        # A change of unit shifts a logarithm, though astropy scales mag / arcsec2 like any other ratio.
        if any(isinstance(own, units.LogUnit) or units.dex in own.decompose().bases for own in (old, new)):
            return float(old.to(new)) if old == new or {old, new} == {units.mag, units.mmag} else None
        return float(old.to(new))
    except ValueError:
        return None


def converted(values: Array, source: str | None, target: str | None) -> Array:
    """Put values in another unit."""
    factor = unit_factor(source, target)
    if factor is None:
        raise InputError(f"no factor is known to turn {source} into {target}; convert it, or mend its unit")
    return values if factor == 1 else values * factor


def in_unit(given: Any, unit: str | None) -> Any:
    """Give a quantity, or a sequence that holds some, as numbers in a `unit`. Plain numbers are in it."""
    if isinstance(given, list | tuple):
        return tuple(in_unit(part, unit) for part in given)
    return converted(given.value, unit_of(given), unit) if hasattr(given, "to_value") else given
