"""xarray's objects and Zarr stores, under the CF conventions and those of xdggs and easygems."""

import healpy as hp
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from survey_files import COUNT, NOISE, NSIDE, REGION, assert_lists

from skyscat import InputError, ScatCov, SkyMap, Spin2, cli, galactic_cut, load, read_map, synthesize
from skyscat.io import xarray_reader
from skyscat.io.xarray_reader import arrays_of
from skyscat.maps.skymap import maps_of
from skyscat.pipeline import MapFile, as_field
from skyscat.pipeline.sources import content_of

CONVENTIONS = ["cf", "xdggs", "easygems", "zarr"]
pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


def dataset(convention, pixels=REGION, nest=True):
    """Two times of one field, with the cells first and shuffled."""
    pixels = np.random.default_rng(0).permutation(pixels)
    cells, scheme = (pixels, "nested") if nest else (hp.nest2ring(NSIDE, pixels), "ring")
    times = np.array(["2020-01-01", "2020-01-02"], "M8[s]")
    found = xr.Dataset({"tas": (("values", "time"), NOISE[:2, pixels].T, {"units": "K"})}, {"time": times})
    cf = {"refinement_level": 4, "indexing_scheme": scheme}
    if convention == "cf":
        found["crs"] = (), 0, {"grid_mapping_name": "healpix", **cf}
        found.coords["number"] = "values", cells, {"standard_name": "healpix_index", "units": "1"}
    elif convention == "xdggs":
        grid = {"grid_name": "healpix", "level": 4, "indexing_scheme": scheme}
        found.coords["cell_ids"] = "values", cells.astype("u8"), grid
    elif convention == "easygems":
        grid = {"grid_mapping_name": "healpix", "healpix_nside": NSIDE, "healpix_order": scheme[:4]}
        found.coords.update({"crs": ("crs", [np.nan], grid), "values": cells.astype("f4")})
    else:
        found.coords["cell_ids"] = "values", cells
        found.attrs["dggs"] = {"name": "healpix", "coordinate": "cell_ids", "compression": "none", **cf}
    return found


@pytest.mark.parametrize("nest", [True, False])
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_a_region_keeps_its_cells_in_memory_and_in_zarr(tmp_path, convention, nest):
    region = dataset(convention, nest=nest)
    assert_lists(maps_of(as_field(region.isel(time=1), "healpix"))["tas"], NSIDE, REGION, NOISE[1, REGION])
    both = as_field(region, "healpix")
    assert both.units == {"tas": "K"}
    assert_array_equal(both.scalar.components[0], NOISE[:2, REGION])
    region.to_zarr(tmp_path / "store", zarr_format=2 + nest, group="run" if nest else None)
    assert_lists(read_map(tmp_path / "store", field="tas[1]"), NSIDE, REGION, NOISE[1, REGION])


def test_arrays_serve_in_batches_pairs_and_masks():
    whole, scat = dataset("xdggs", np.arange(COUNT), nest=False).tas, ScatCov(scales=2)
    first, second = whole[:, 0], whole[:, 1]
    skies = [SkyMap(values, nest=True) for values in NOISE[:2]]
    assert_allclose(scat([first, (1e3 * second).assign_attrs(units="mK")]).S2, scat(skies).S2, rtol=1e-5)
    assert scat(whole[:, :1]).S2.shape == (1, 2, 4)
    assert_array_equal(scat(Spin2(first, second))["E"].S2, scat(Spin2(*skies))["E"].S2)
    region = xr.ones_like(dataset("xdggs").tas[:, 0])
    assert_array_equal(np.flatnonzero(as_field(first, "healpix", mask=region).whole().footprint), REGION)
    assert content_of(region) != content_of(region.assign_coords(cell_ids=region.cell_ids + 1))


@pytest.mark.parametrize("convention", CONVENTIONS[1:3])
def test_a_sky_map_keeps_the_cells_and_ordering_of_an_array(convention):
    region = arrays_of(dataset(convention, nest=False))["tas"][:, 0]
    region = region.assign_attrs(healpix_nside=NSIDE, healpix_order="ring")
    assert_lists(SkyMap(region, nest=False), NSIDE, REGION, NOISE[0, REGION])
    with pytest.raises(InputError, match="states its ordering"):
        SkyMap(region, nest=True)
    with pytest.raises(InputError, match="need `nside=`"):
        SkyMap(xr.DataArray(NOISE[0, REGION], {"cell": REGION + 1}), nest=True)
    u = SkyMap(region.assign_attrs(POLCCONV="IAU"), nest=False)
    assert_array_equal(Spin2(u, u).to_field().channels[0].components[1], -u.listed)


def test_cuts_and_syntheses_of_a_ring_ordered_array():
    sky = dataset("cf", np.arange(COUNT), nest=False).isel(time=0)
    cut = galactic_cut(sky, 10, frame="galactic")
    assert_array_equal(cut.values, galactic_cut(NSIDE, 10, frame="galactic").values)
    made = synthesize(sky, ScatCov(scales=1), iterations=1, mask=cut, fill_holes=True)["tas"]
    assert_allclose(made.values * cut.values, NOISE[0] * cut.values)


def test_an_array_that_states_no_grid():
    bare = xr.DataArray(NOISE[0], attrs={"units": "K", "ragged": [[1], [1, 2]], "valid_range": [0, 1]})
    assert ScatCov(scales=2, nest=True)(bare).unit == "K"
    assert ScatCov("2d", scales=2)(xr.DataArray(NOISE[0].reshape(48, 64), attrs=bare.attrs)).unit == "K"
    with pytest.raises(InputError, match="nest=True"):
        ScatCov(scales=2)(bare)
    with pytest.raises(InputError, match="nside is not stated"):
        ScatCov(scales=2, nest=True)(xr.DataArray(NOISE[0, REGION], {"cell": REGION}))


def test_a_packed_store_on_the_command_line(monkeypatch):
    whole = dataset("cf", np.arange(COUNT)).isel(time=0)
    whole.tas[:5] = np.nan
    whole.to_zarr("sky.zarr", encoding={"tas": {"dtype": "i2", "scale_factor": 1e-3, "_FillValue": -9999}})
    assert np.isnan(read_map("sky.zarr").values).sum() == 5
    assert not cli.main(["stats", "sky.zarr", "--scales", "2", "-o", "out.nc"])
    assert_allclose(load("out.nc").S2.ravel(), ScatCov(scales=2)(whole)["tas"].S2.ravel(), rtol=1e-3)
    before = MapFile("sky.zarr").sha256
    (whole + 1).to_zarr("sky.zarr", mode="w")
    assert MapFile("sky.zarr").sha256 != before
    monkeypatch.setattr(xarray_reader, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install 'skyscat\[zarr\]'"):
        read_map("sky.zarr")
