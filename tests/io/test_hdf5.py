"""HDF5 and netCDF files as surveys and climate models publish them, written by h5py and xarray."""

import h5py
import healpy as hp
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from survey_files import NESTED, NOISE, NSIDE, REGION, assert_lists

from skyscat import InputError, read_field, read_map, read_maps

ENGINES = ["h5netcdf", "scipy"]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["map.nc", "map.data"])
@pytest.mark.parametrize(
    "grid",
    [
        {"refinement_level": 4, "indexing_scheme": "nested"},
        {"healpix_nside": NSIDE, "healpix_order": "nest"},
    ],
)
def test_a_region_under_the_cf_conventions(engine, name, grid):
    data = {
        "t": (("time", "values"), NOISE[:2, REGION], {"grid_mapping": "crs", "units": "K"}),
        "crs": ((), 0, {"grid_mapping_name": "healpix", **grid}),
    }
    coordinates = {
        "time": [0, 1],
        "values": ("values", REGION, {"standard_name": "healpix_index", "units": "1"}),
        "lat": ("values", NOISE[2, REGION]),
    }
    xr.Dataset(data, coordinates).to_netcdf(name, engine=engine)
    for field in (1, "t[1]"):
        assert_lists(read_map(name, field=field), NSIDE, REGION, NOISE[1, REGION])
    assert (read_map(name).unit, read_map(name).origin.passed_over) == ("K", ("t[1]",))
    assert list(read_maps(name)) == ["t[0]", "t[1]"]
    with pytest.raises(InputError, match="values holds pixel numbers"):
        read_map(name, field="values")


@pytest.mark.parametrize(
    "grid",
    [{"level": 4, "indexing_scheme": "ring"}, {"nside": NSIDE, "nest": 0}, {"resolution": 4, "nest": 0}],
)
def test_a_region_under_the_xdggs_conventions(grid):
    cells = ("cells", hp.nest2ring(NSIDE, REGION), {"grid_name": "healpix", **grid})
    xr.Dataset({"t": ("cells", NOISE[0, REGION])}, {"cell_ids": cells}).to_netcdf("map.nc", engine="h5netcdf")
    assert_lists(read_map("map.nc"), NSIDE, REGION, NOISE[0, REGION])


@pytest.mark.parametrize("scheme", ["nuniq", "zuniq"])
def test_cells_of_mixed_sizes_in_netcdf(scheme):
    levels, numbers = np.array([0, 1, 1, 1, 1]), np.array([11, 4, 5, 6, 7])
    cells = numbers + 4 ** (levels + 1) if scheme == "nuniq" else (2 * numbers + 1) * 4 ** (29 - levels)
    grid = (), 0, {"grid_mapping_name": "healpix", "indexing_scheme": scheme}
    index = "cell", cells, {"standard_name": "healpix_index"}
    data = xr.Dataset({"t": ("cell", [9.0, 1, 2, 3, 6]), "crs": grid}, {"cell": index})
    data.to_netcdf("map.nc", engine="h5netcdf")
    assert_array_equal(read_map("map.nc", nside=1).values, [np.nan, 3, *[np.nan] * 9, 9])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("scale", [0.01, -0.01])
def test_packed_values(engine, scale):
    image = 280 + NOISE[0].reshape(48, 64)
    image[3, 4] = np.nan
    packing = {"dtype": "i2", "scale_factor": scale, "add_offset": 280.0, "_FillValue": -32768}
    attributes = {"valid_range": np.array([-100, 200], "i2")}
    data = xr.Dataset({"t": (("y", "x"), image, attributes)}, {"x": np.arange(64)})
    data.to_netcdf("image.nc", engine=engine, encoding={"t": packing})
    stored = np.round((image - 280) / scale)
    expected = np.where((stored >= -100) & (stored <= 200), 280 + scale * stored, np.nan)
    assert_allclose(read_field("image.nc"), expected, rtol=1e-7)


@pytest.mark.parametrize("engine", ENGINES)
def test_integers_that_were_never_written(engine):
    xr.Dataset({"t": ("x", np.array([1, -32767, 3], "i2"), {"scale_factor": 2.0})}).to_netcdf(
        "t.nc", engine=engine
    )
    assert_array_equal(read_field("t.nc"), [2, np.nan, 6])


def test_marks_in_hdf5():
    with h5py.File("run.snapshot", "w", userblock_size=512) as file:
        file.attrs["scale_factor"] = 0.5  # of the universe
        file["bytes"] = np.array([1, -1, -2, 7, 8], "i1")
        file["bytes"].attrs.update(_Unsigned="true", missing_value=np.array([7, 8], "i1"))
        file["unwritten"] = np.array([1, 9.96921e36, 3], "f4")
    assert_array_equal(read_field("run.snapshot", field="bytes"), [1, 255, 254, np.nan, np.nan])
    assert_array_equal(read_field("run.snapshot", field="unwritten"), [1, np.nan, 3])


def test_labelled_axes():
    data = xr.Dataset({"sky": (("band", "stokes", "pix"), NOISE.reshape(2, 3, -1))}, {"stokes": list("IQU")})
    data.assign_attrs(NESTED).to_netcdf("sky.nc", engine="h5netcdf")
    assert_array_equal(read_map("sky.nc", field="sky[1,I]").values, NOISE[3])
    maps = read_maps("sky.nc")
    assert list(maps) == ["T_0", "P_0", "T_1", "P_1"]
    assert_array_equal(maps["P_1"].u.values, NOISE[5])


@pytest.mark.parametrize("place", ["frame", "hpx_frame", "hpx_frame/frame"])
def test_each_place_in_which_pyradiosky_has_kept_the_frame(place):
    with h5py.File("sky.skyh5", "w") as file:
        header = {"component_type": "healpix", "nside": NSIDE, "hpx_order": "nested", "hpx_inds": REGION}
        file.create_group("Header").update(header | {place: "icrs"})
        file["Data/stokes"] = NOISE[:4, None, REGION]
    assert read_maps("sky.skyh5")["T"].frame == "icrs"
