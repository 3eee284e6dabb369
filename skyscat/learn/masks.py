"""The masks that a model keeps, and their place in its file."""

from typing import TYPE_CHECKING, Any

from skyscat.maps.skymap import SkyMap

if TYPE_CHECKING:
    import xarray as xr


def variables_of(learnt: dict[str, Any]) -> dict[str, tuple[object, ...]]:
    """Lay out the mask that a model's maps shared."""
    if (mask := learnt["mask_"]) is None:
        return {}
    if not isinstance(mask, SkyMap):
        return {"mask": (("z", "y", "x")[-mask.ndim :], mask.astype(float), {}, {"zlib": True})}
    grid = {"ordering": "NESTED", "frame": mask.frame or "unknown", "nside": mask.nside}
    pixels = {} if mask.pixels is None else {"mask_pixel": (("pixel",), mask.pixels, {}, {"zlib": True})}
    return {"mask": (("pixel",), mask.listed, grid, {"zlib": True}), **pixels}


def learnt_from(dataset: "xr.Dataset") -> dict[str, Any]:
    """Undo `variables_of`."""
    if "mask" not in dataset:
        return {"mask_": None}
    values, attributes = dataset["mask"].to_numpy(), dataset["mask"].attrs
    if not (frame := attributes.get("frame")):
        return {"mask_": values}
    pixels = dataset["mask_pixel"].to_numpy() if "mask_pixel" in dataset else None
    frame = None if frame == "unknown" else frame
    return {"mask_": SkyMap(values, nest=True, frame=frame, pixels=pixels, nside=attributes.get("nside"))}
