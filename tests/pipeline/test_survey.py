"""From a stored map to the measured field, and what must not matter on the way."""

import h5py
import healpy as hp
import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from skyscat import InputError, ScatCov, SkyMap, Spin2, disc_mask, galactic_cut, read_map
from skyscat.errors import Remark
from skyscat.maps.smoothing import smoothed
from skyscat.pipeline import MapFile, Masking, Reading, Survey, Treatment, is_one_map
from skyscat.pipeline.sources import content_of

NSIDE = 16
PIXELS = 12 * NSIDE**2
SCAT = ScatCov(scales=3)
seeds = st.integers(0, 999)


def field(seed):
    return np.random.default_rng(seed).lognormal(size=PIXELS)


def write(path, values, **header):
    fits.BinTableHDU(Table({"T": values}), fits.Header({"ORDERING": "RING"} | header)).writeto(
        path, overwrite=True
    )
    return path


def observed(sky, masking, treatment=None, **reading):
    survey = Survey([sky], reading=Reading(**reading), shared=(masking,), treatment=treatment or Treatment())
    return survey[0].observed()


def assert_like(ours, theirs):
    """Compare each statistic to the working precision, relative to its largest value."""
    for name, array in theirs.statistics.items():
        assert_allclose(ours.statistics[name], array, rtol=0, atol=1e-5 * np.nanmax(abs(array)), err_msg=name)


@given(seed=seeds)
def test_the_ordering_does_not_matter(tmp_path_factory, seed):
    folder, ring = tmp_path_factory.mktemp("maps"), field(seed)
    mask = disc_mask(NSIDE, [(seed, 30, 25)])
    write(folder / "map.fits", hp.reorder(ring, r2n=True), ORDERING="NESTED")
    write(folder / "mask.fits", mask.ring())
    from_arrays = ScatCov(scales=3, nest=False)(ring, mask=mask.ring())
    assert_like(SCAT(read_map(folder / "map.fits"), mask=folder / "mask.fits"), from_arrays)


@given(seed=seeds, exponent=st.integers(-30, 30))
def test_units_do_not_matter(tmp_path_factory, seed, exponent):
    path, unit = tmp_path_factory.mktemp("maps") / "map.fits", 10.0**exponent
    scaled = SCAT(read_map(write(path, (field(seed) * unit).astype(np.float32))))
    plain = SCAT(SkyMap(field(seed), nest=False))
    assert_allclose(scaled.S1, plain.S1 * unit, rtol=1e-5)
    assert_allclose(scaled.normalized().S4, plain.normalized().S4, atol=1e-5)


@given(seed=seeds, count=st.integers(2, 9))
def test_a_batch_equals_its_maps(seed, count):
    skies = [SkyMap(field(seed + i), nest=True) for i in range(count)]
    masks = [disc_mask(NSIDE, [(40 * i, 10, 30)]) for i in range(count)]
    for together, sky, mask in zip(SCAT(skies, mask=masks), skies, masks, strict=True):
        assert_like(together, SCAT(sky, mask=mask))


@given(
    seed=seeds,
    junk=st.sampled_from([-1e20, 0.0, 1e6, np.nan, hp.UNSEEN]),
    nside=st.sampled_from([None, 8]),
    beam=st.sampled_from([None, 2]),
    transform=st.sampled_from([None, "log", "asinh", "rank"]),
)
def test_values_under_the_mask_change_no_bit(seed, junk, nside, beam, transform):
    masking = Masking(galactic_cut=15, discs=((seed, 50, 12),))
    clean = SkyMap(field(seed), nest=True, frame="icrs")
    weights, results = observed(clean, masking).footprint, []
    for sky in (clean, clean.with_values(np.where(weights > 0, clean.values, junk))):
        seen = observed(sky, masking, Treatment(nside, transform))
        results.append(SCAT(smoothed(seen.hidden(), beam) if beam else seen).flatten())
    assert_array_equal(*results)


@pytest.mark.filterwarnings("ignore::skyscat.errors.Remark")
def test_values_under_the_mask_do_not_enter_a_resampled_map(tmp_path):
    rng, results = np.random.default_rng(0), []
    values, kept = rng.normal(size=12 * 24**2), rng.random(12 * 24**2) > 0.01
    masking = Masking((MapFile(write(tmp_path / "mask.fits", kept * 1.0)),))
    for junk in (0, 1e9):
        sky = observed(write(tmp_path / "map.fits", np.where(kept, values, junk)), masking, Treatment(16))
        results.append(sky.scalar.components[0][sky.footprint > 0])
    assert_array_equal(*results)
    assert len(results[0]) > 0.9 * PIXELS


def test_masks_multiply(tmp_path):
    soft, sky = (
        np.random.default_rng(0).integers(5, size=PIXELS) / 4,
        SkyMap(field(0), nest=True, frame="icrs"),
    )
    masking = Masking((MapFile(write(tmp_path / "mask.fits", soft)),), 10, ((5, 5, 20),))
    binary = galactic_cut(sky, 10).values * disc_mask(sky, [(5, 5, 20)]).values
    assert_array_equal(observed(sky, masking).footprint, hp.reorder(soft, r2n=True) * binary)
    assert observed(sky, Masking()).scalar.weights is None


def test_a_frame_that_only_one_file_states_is_asked_for(tmp_path):
    cut = galactic_cut(NSIDE, 20, frame="galactic")
    stated, silent = (
        write(tmp_path / "g.fits", cut.ring(), COORDSYS="G"),
        write(tmp_path / "x.fits", cut.ring()),
    )

    def weights(sky, mask, frame=None):
        return observed(sky, Masking((MapFile(mask),)), frame=frame).footprint

    for sky, mask in ((stated, silent), (silent, stated)):
        with pytest.raises(InputError, match="states no frame, .* give `frame=galactic`"):
            weights(sky, mask)
        assert_array_equal(weights(sky, mask, "galactic"), cut.values)
    assert_array_equal(weights(silent, silent), cut.values)
    equatorial = write(tmp_path / "c.fits", field(0), COORDSYS="C")
    turned = weights(equatorial, f"{silent}:galactic")
    assert (galactic_cut(NSIDE, 25, frame="icrs").values <= turned).all()
    assert (turned <= galactic_cut(NSIDE, 17, frame="icrs").values).all()


def test_a_map_of_a_survey_takes_one_mask():
    masks = [galactic_cut(NSIDE, degrees, frame="icrs") for degrees in (10, 20)]
    survey = Survey(
        [np.ones(12 * NSIDE**2)], reading=Reading(nest=True), masks=[masks], treatment=Treatment(8)
    )
    with pytest.raises(InputError, match="map 0: takes one mask"):
        survey[0].masked()


def test_an_hdf5_dataset_is_one_map_or_several(tmp_path):
    with h5py.File(tmp_path / "maps.h5", "w") as file:
        file["one"], file["several"] = np.ones(48), np.ones((2, 48))
        assert is_one_map(file["one"]) and not is_one_map(file["several"])


def test_a_beam_equals_healpy():
    rng = np.random.default_rng(0)
    alm = rng.normal(size=hp.Alm.getsize(20)) + 0j
    sky = SkyMap(hp.alm2map(alm, NSIDE), nest=False)
    expected = hp.alm2map(alm, NSIDE, fwhm=np.radians(10))
    (found,) = smoothed(observed(sky, Masking()), np.radians(10) / hp.nside2resol(NSIDE)).scalar.components
    assert_allclose(hp.reorder(found, n2r=True), expected, atol=1e-3 * expected.std())


def test_a_digest_follows_the_content_and_how_it_is_read(tmp_path):
    first, copy = write(tmp_path / "a.fits", field(0)), write(tmp_path / "b.fits", field(0))
    assert content_of(MapFile(first)) == content_of(MapFile(copy))
    others = [
        MapFile(write(copy, field(1))),
        MapFile(first, field=1),
        MapFile(first, nest=False),
        MapFile(f"{first}:icrs"),
    ]
    assert len({content_of(source) for source in (MapFile(first), *others)}) == 5


def test_a_disc_is_in_the_frame_of_the_first_channel():
    skies = {frame: SkyMap(field(0), nest=True, frame=frame) for frame in ("galactic", "icrs")}
    found = observed(skies, Masking(discs=((100, 20, 15),))).footprint
    assert (found >= disc_mask(NSIDE, [(100, 20, 28)]).values).all()
    assert (found <= disc_mask(NSIDE, [(100, 20, 15)]).values).all()


def test_a_transform_spares_q_and_u():
    t, q, u = (SkyMap(field(seed), nest=True, frame="icrs") for seed in range(3))
    skies = {"T": t, "P": Spin2(q, u)}
    with pytest.warns(Remark, match="not to Q and U"):
        scalar, spin = observed(skies, Masking(), Treatment(transform="log")).channels
    assert_array_equal([*scalar.components, *spin.components], [np.log(t.values), q.values, u.values])
    with pytest.raises(InputError, match="cannot be applied to Q and U"):
        observed(skies["P"], Masking(), Treatment(transform="log"))
    assert_array_equal(galactic_cut(skies, 20).values, galactic_cut(skies["P"], 20).values)
