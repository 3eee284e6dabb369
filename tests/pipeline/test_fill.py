"""Fill is found whatever its value, data are kept, and what could be either is refused."""

import warnings

import healpy as hp
import numpy as np
import pytest
import torch
from astropy.io import fits
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import skyscat
from skyscat import InputError, ScatCov, SkyClassifier, SkyMap, Spin2
from skyscat.cli import main
from skyscat.errors import Remark
from skyscat.maps.fill import Fill
from skyscat.maps.repeats import meanings
from skyscat.pipeline import as_field
from skyscat.simulate import gaussian_like, gaussian_sky, phase_randomised

pytestmark = pytest.mark.filterwarnings("ignore::skyscat.errors.Remark")

NSIDE = 32
PIXELS = 12 * NSIDE**2
SEEN = abs(hp.pix2ang(NSIDE, np.arange(PIXELS), nest=True, lonlat=True)[1] - 10) > 25
SCAT = ScatCov(nest=True, scales=3)
REMEDIES = "`mask=`.*`missing=0`.*`keep_zeros=True`"


def gaussian(seed=0, slope=3):
    values = gaussian_sky(NSIDE, slope=slope, seed=seed).values.astype(float)
    return (values - values.mean()) / values.std()


def counts(mean, seed=0, contrast=0.1):
    return np.random.default_rng(seed).poisson(mean * np.exp(contrast * gaussian(seed))).astype(float)


def weighted(numbers, scatter=0.1):
    owners = np.repeat(np.arange(PIXELS), numbers.astype(int))
    return np.bincount(owners, np.random.default_rng(1).lognormal(0, scatter, len(owners)), PIXELS)


def scattered(share, seed=0):
    return np.random.default_rng(seed).random(PIXELS) < share


def lost(data, geometry="healpix", nest=True, mask=None, **stated):
    return as_field(data, geometry, nest=nest, mask=mask, fill=Fill.of(**stated)).footprint == 0


def outcome(*data, **options):
    try:
        return lost(*data, **options)
    except InputError:
        return None


FILLED = {
    "zeros around a Gaussian field": lambda: (gaussian(), ~SEEN, 0),
    "a marker": lambda: (gaussian(), ~SEEN, -999),
    "a marker in two pixels": lambda: (gaussian(), np.isin(np.arange(PIXELS), [5, 9000]), 99.99),
    "the mean": lambda: (np.exp(gaussian()), ~SEEN, 1.6487),
    "dense counts": lambda: (counts(50), ~SEEN, 0),
    "their overdensity": lambda: (counts(50) / 50 - 1, ~SEEN, -1),
    "dead pixels among them": lambda: (counts(50), scattered(0.02), 0),
    "a negative among counts": lambda: (counts(3), scattered(0.004), -1),
    "dropouts of a smooth field": lambda: (np.exp(gaussian()), scattered(0.25), 0),
    "shear with empty pixels": lambda: (gaussian(slope=0), ~SEEN | scattered(0.2), 0),
    "whole base pixels": lambda: (np.exp(gaussian()), np.arange(PIXELS) < PIXELS // 3, 0),
}
DATA = {
    "sparse counts": lambda: counts(0.05),
    "weighted counts": lambda: weighted(counts(0.3, contrast=0.7)),
    "fluxes": lambda: weighted(counts(2, contrast=0.7), scatter=1),
    "counts that are rarely zero": lambda: counts(8),
    "rain": lambda: np.maximum(gaussian(slope=3.5) - 0.3, 0) ** 2,
    "a rounded field": lambda: np.round(3 * gaussian(slope=4)),
    "an enlarged field": lambda: gaussian()[::16].repeat(16),
    "half precision": lambda: np.exp(gaussian()).astype(np.float16),
    "the logarithm of counts": lambda: np.log(counts(5) + 0.5),
    "a mask": lambda: 1.0 * SEEN,
    "one source": lambda: np.eye(1, PIXELS)[0],
}
UNCLEAR = {
    "sparse counts on a footprint": lambda: counts(0.3) * SEEN,
    "counts of two on a footprint": lambda: counts(2) * SEEN,
    "a threshold": lambda: np.where(gaussian() > 0, np.exp(gaussian()), 0),
    "sums or means over few galaxies": lambda: gaussian(slope=0) * scattered(0.7),
}


@pytest.mark.parametrize("kind", FILLED)
def test_fill_is_missing_and_said_to_be(kind):
    values, gaps, marker = FILLED[kind]()
    filled = np.where(gaps, marker, values).astype(np.float32)
    with pytest.warns(Remark, match=f"the value {marker} was taken as fill") as remarks:
        assert_array_equal(lost(filled), gaps)
    assert len(remarks) == 1
    assert not lost(filled, keep_zeros=True).any()
    with warnings.catch_warnings(action="error"):
        assert_array_equal(lost(filled, missing=marker), gaps)


@pytest.mark.parametrize("kind", DATA)
def test_data_are_kept_in_silence(kind):
    with warnings.catch_warnings(action="error"):
        assert not lost(DATA[kind]()).any()
        assert_array_equal(lost(DATA[kind]() * SEEN, mask=SEEN), ~SEEN)


@pytest.mark.parametrize("kind", UNCLEAR)
def test_what_could_be_either_is_refused_and_each_remedy_works(kind):
    values = UNCLEAR[kind]()
    with pytest.raises(InputError, match=REMEDIES):
        SCAT(values)
    assert_array_equal(lost(values, missing=0), values == 0)
    assert_array_equal(lost(values, mask=values != 0), values == 0)
    assert not lost(values, keep_zeros=True).any()


@given(kind=st.sampled_from([*FILLED, *DATA, *UNCLEAR]), power=st.integers(-40, 40), junk=st.integers(0, 9))
def test_ordering_unit_and_hidden_values_change_nothing(kind, power, junk):
    made = (FILLED | DATA | UNCLEAR)[kind]()
    values = np.where(made[1], made[2], made[0]) if kind in FILLED else made.astype(float)
    mask = np.arange(PIXELS) % 3000 > 200
    expected = outcome(values, mask=mask)
    changed = np.where(mask, values * -(2.0**power), [0, -1e9, hp.UNSEEN][junk % 3] * scattered(0.5, junk))
    ring = outcome(hp.reorder(changed, n2r=True), nest=False, mask=hp.reorder(mask, n2r=True))
    assert_array_equal(ring if ring is None else hp.reorder(ring, r2n=True), expected)


@pytest.mark.parametrize(("geometry", "shape"), [("2d", (48, 64)), ("1d", (3000,)), ("3d", (16, 20, 24))])
@pytest.mark.parametrize("axis", [0, -1])
def test_padding_along_any_axis_is_missing(geometry, shape, axis):
    gap = np.indices(shape)[axis] < shape[axis] // 3
    values = np.random.default_rng(0).lognormal(size=shape) - 1.5
    assert_array_equal(lost(np.where(gap, 0, values), geometry), gap)


@pytest.mark.parametrize("width", [1, 2, 3])
def test_dead_rows_and_columns_alike_are_missing(width):
    image = np.random.default_rng(0).lognormal(size=(96, 96))
    image[40 : 40 + width] = 0
    assert_array_equal(lost(image, "2d"), image == 0)
    assert_array_equal(lost(image.T, "2d"), image.T == 0)


def test_a_marker_among_sparse_counts_is_never_data_and_spares_their_zeros():
    assert_array_equal(lost(np.where(SEEN, weighted(counts(0.7), scatter=1), -1)), ~SEEN)
    with pytest.raises(InputError, match="`missing=-1`"):
        lost(np.where(SEEN, counts(0.1), -1))


@pytest.mark.parametrize("level", [0.3, 0.5, 0.7, 0.9])
def test_a_series_that_is_clipped_once_is_never_taken_for_fill(level):
    series = np.maximum(np.cos(np.linspace(0, 2 * np.pi, 400)), -level)
    rim = np.flatnonzero(series == -level)[[0, -1]]
    series[rim + [-2, 2]] = series[rim + [-1, 1]] - 1e-5  # as noise may have it
    found = outcome(series, "1d")
    assert found is None or not found.any()


def test_holes_that_each_have_their_own_value_need_a_mask():
    rng = np.random.default_rng(0)
    series, painted = rng.normal(size=(2000, 64)), np.arange(64) < 32
    series[:, painted] = rng.normal(size=(2000, 1))
    assert outcome(series.ravel(), "1d") is None
    assert lost(series.ravel(), "1d", mask=np.tile(~painted, 2000)).mean() == 1 / 2


def test_short_gaps_far_below_a_light_curve_are_missing():
    flux = 1e4 + np.random.default_rng(0).normal(size=500)
    flux[[7, 100, 101]] = 0
    assert np.flatnonzero(lost(flux, "1d")).tolist() == [7, 100, 101]


def test_several_markers_in_a_partial_map():
    values = np.where(scattered(0.01), -9999, np.where(scattered(0.01, 1), -99, gaussian() * SEEN))[:9000]
    sky = SkyMap(values, pixels=np.arange(9000), nside=NSIDE, nest=True)
    assert_array_equal(lost(sky), np.isin(values, [-9999, -99, 0]))


def test_a_tensor_is_judged_as_its_array_is():
    values = np.where(SEEN, gaussian(), -999)
    tensor = torch.tensor(values, requires_grad=True)
    c = SCAT(tensor)
    c.S2.sum().backward()
    assert_allclose(c.numpy().S2, SCAT(gaussian(), mask=SEEN).S2, rtol=1e-5)
    assert tensor.grad[SEEN].any() and not tensor.grad[~SEEN].any()


def test_a_stated_marker_holds_for_a_u_whose_sign_is_flipped(tmp_path):
    for name, seed in ("q", 0), ("u", 1):
        values = np.where(scattered(0.001), -1, gaussian(seed))
        hp.write_map(tmp_path / f"{name}.fits", values, nest=True, extra_header=[("POLCCONV", "IAU")])
    pair = Spin2(*(skyscat.read_map(tmp_path / f"{name}.fits") for name in "qu"))
    assert np.isnan(as_field(pair, "healpix", fill=Fill.of(-1)).channels[0].components[1]).any()
    assert_array_equal(np.isnan(skyscat.read_map(tmp_path / "u.fits", missing=[-1, 7]).values), values == -1)
    with pytest.raises(InputError, match="must be a number"):
        SCAT(gaussian(), missing="none")


def test_the_maps_of_a_batch_are_judged_together():
    clear, unclear = gaussian(slope=0) * SEEN, UNCLEAR["sums or means over few galaxies"]()
    assert_array_equal(lost([unclear, clear]), np.array([unclear, clear]) == 0)
    with pytest.raises(InputError, match=f"fill in one map and like data in another.*{REMEDIES}"):
        SCAT([counts(50) * SEEN, counts(1)])
    assert_array_equal(lost({"dense": counts(50) * SEEN, "sparse": counts(1)}), ~SEEN)


def test_a_batch_on_one_footprint_is_judged_once(monkeypatch):
    calls = []
    monkeypatch.setattr("skyscat.maps.fill.meanings", lambda *given: calls.append(0) or meanings(*given))
    maps = np.array([gaussian(seed) * SEEN for seed in range(4)])
    assert_array_equal(lost(maps), maps == 0)
    assert len(calls) == 1


def test_maps_that_are_each_filled_with_their_mean_make_one_remark():
    maps = [np.where(SEEN, sky, sky[SEEN].mean()) for sky in map(gaussian, range(5))]
    with pytest.warns(Remark, match="and 2 more was taken as fill") as remarks:
        assert_array_equal(lost(maps), [~SEEN] * 5)
    assert len(remarks) == 1


def test_twins_take_the_remedies_that_their_refusal_names():
    sky = SkyMap(counts(2) * SEEN, nest=True)
    assert gaussian_like(sky, keep_zeros=True)[0].values.mean() == pytest.approx(sky.values.mean(), rel=0.05)
    assert_array_equal(np.isnan(phase_randomised(sky, missing=0).values), sky.values == 0)


def test_a_transformer_keeps_what_it_learnt():
    clear, unclear = gaussian(slope=0) * SEEN, gaussian(1, slope=0) * scattered(0.97)
    scat = ScatCov(nest=True, scales=3).fit([clear])
    learnt, masked = scat.transform([unclear]), scat.transform([unclear], mask=unclear != 0)
    assert_array_equal(learnt[:, :-2], masked[:, :-2])
    # The pixels' variance and skewness are summed in another order under a mask.
    np.testing.assert_allclose(learnt[:, -2:], masked[:, -2:], rtol=0, atol=1e-12)


def test_a_model_keeps_what_its_training_set_showed(tmp_path):
    maps = [gaussian(seed, slope=seed % 2) * (SEEN if seed else 1) for seed in range(8)]
    model = SkyClassifier(SCAT, exact=True)
    with pytest.raises(InputError, match="fill in one map and like data in another"):
        model.fit([*maps[:7], counts(1)], [0, 1] * 4)
    model.fit(maps, [0, 1] * 4).save(tmp_path / "model.nc")
    model, unclear = skyscat.load(tmp_path / "model.nc"), gaussian(9, slope=0) * scattered(0.97)
    assert_array_equal(np.isnan(model.measured([unclear])[0].values), unclear == 0)
    with pytest.raises(InputError, match="must mean the same"):
        model.classify(counts(1))


def test_scattered_zeros_in_training_do_not_vouch_for_a_footprint():
    model = SkyClassifier(SCAT, exact=True).fit([counts(1 + i % 2, i) for i in range(6)], [0, 1] * 3)
    with pytest.raises(InputError, match=REMEDIES):
        model.classify(counts(2, 9) * SEEN)
    assert model.predict([counts(2, 9) * SEEN], mask=SEEN) == [1]


def test_a_map_of_odd_nside_or_mixed_orders_loses_its_fill_before_averaging(tmp_path):
    latitude = hp.pix2ang(48, np.arange(12 * 48**2), lonlat=True)[1]
    values = np.where(abs(latitude) > 25, 5 + np.random.default_rng(0).random(latitude.size), 0)
    hp.write_map(tmp_path / "odd.fits", values)
    columns = [
        fits.Column("UNIQ", "K", array=4 * NSIDE**2 + np.arange(PIXELS)),
        fits.Column("VALUE", "D", array=np.where(SEEN, 5 + gaussian() % 1, 0)),
    ]
    header = fits.Header({"PIXTYPE": "HEALPIX", "ORDERING": "NUNIQ"})
    fits.BinTableHDU.from_columns(columns, header).writeto(tmp_path / "mixed.fits")
    for name in "odd.fits", "mixed.fits":
        assert np.nanmin(skyscat.read_map(tmp_path / name, nside=8).values) > 5
        assert skyscat.read_map(tmp_path / name, nside=8, keep_zeros=True).values.min() == 0


def test_commands_name_their_flags_and_record_the_fill(tmp_path, capsys):
    paths = [str(tmp_path / f"{i}.fits") for i in range(2)]
    for seed, path in enumerate(paths):
        SkyMap(np.where(SEEN, counts(2, seed), 0), nest=True).save(path)
    assert main(["stats", *paths])
    assert "--mask that hides the unobserved, --missing 0 if" in capsys.readouterr().err
    for seed, path in enumerate(paths):
        SkyMap(np.where(SEEN, gaussian(seed), -seed), nest=True).save(path, overwrite=True)
    assert not main(["stats", *paths, "--missing", "-1", "--scales", "3", "-o", str(tmp_path / "c.nc")])
    c = skyscat.load(tmp_path / "c.nc")
    assert_allclose(c.S2, SCAT([gaussian(0), gaussian(1)], mask=SEEN).S2, rtol=1e-4)
    assert c.inputs["missing"] == [-1] and c.inputs["maps"][0]["fill"] == [["", 0, "fill"]]


def test_real_maps(data):
    assert not lost(skyscat.read_map(data / "sky/planck_co_nside128.fits")).any()
    with pytest.raises(InputError, match=REMEDIES):  # the pixels at its edge are covered in part
        SCAT(skyscat.read_map(data / "sky/wise_galaxy_counts.fits"))
    shear = fits.getdata(data / "planar/ktng_cosmos_e360.fits")[..., 0]
    assert_array_equal(lost(shear, "2d"), shear == 0)


def test_clipped_peaks_are_data_in_every_one_of_many_images():
    shapes = np.random.default_rng(0).uniform((1, 0.2), (5, 3), (600, 2))
    images = [
        skyscat.simulate.lognormal_image(48, beta=beta, sigma=sigma, seed=i)
        for i, (beta, sigma) in enumerate(shapes)
    ]
    with warnings.catch_warnings(action="error"):
        assert not lost(np.array(images), "2d").any()


def test_a_bright_source_that_resampling_doubled_is_data():
    image = 1e3 / (0.1 + np.hypot(*np.indices((32, 32)) - 9)) ** 2 + np.random.default_rng(0).random((32, 32))
    assert not lost(image.repeat(2, axis=0), "2d").any()
