"""The loss as a sum over regions, its sample variance, and what users add to it."""

import healpy as hp
import numpy as np
import pytest
import torch
from fields import gaussian_skies

import skyscat
from skyscat import InputError, ScatCov, SkyMap, Spin2, synthesize
from skyscat.cli import main
from skyscat.pipeline import as_field
from skyscat.scattering.geometry.labels import Labels
from skyscat.synthesis import levels
from skyscat.synthesis.bases import Fourier, Harmonics
from skyscat.synthesis.maps import Maps
from skyscat.synthesis.regions import Regions

SCAT = ScatCov(nest=True, scales=2)
NORTH = np.arange(3072) < 1024  # the four northern base pixels


def test_labelled_regions_have_the_coefficients_of_the_cells_that_they_hold():
    sky = gaussian_skies(16, 1, slope=2)
    field = as_field(sky[0], "healpix", nest=True)
    found = SCAT.measure(field, labels=Labels(field.grid, 1 - NORTH, 2))
    cells = SCAT(sky[0], cells=1)
    np.testing.assert_allclose(found.S4, [cells.S4[:4].mean(0), cells.S4[4:].mean(0)], rtol=1e-3, atol=1e-7)


def test_the_gradient_of_the_levels_is_that_of_finite_differences():
    random, sides = np.random.default_rng(0), Fourier((30, 30), (0,)).sides
    position, step, regions = (
        random.uniform(1, 7, 900),
        1e-4 * random.normal(size=900),
        random.integers(2, size=900),
    )
    factors = torch.tensor(random.normal(size=(2, 9, 8)))

    def total(values):
        return (levels.tallies(values, sides, regions, np.linspace(0, 1, 900), (2, 9)) * factors).sum()

    field = torch.tensor(position, requires_grad=True)
    total(field).backward()
    difference = total(torch.tensor(position + step)) - total(torch.tensor(position - step))
    np.testing.assert_allclose(field.grad.numpy() @ step, difference / 2, rtol=0.02)


def test_land_and_sea_of_an_image_each_keep_their_level_and_texture():
    random, scat = np.random.default_rng(0), ScatCov("2d", scales=2)
    land = np.hypot(*np.mgrid[-32:32, -32:32]) < 22
    swell = np.cumsum(np.cumsum(random.normal(size=land.shape), axis=0), axis=1) / 60
    target = np.where(land, 9 + random.exponential(size=land.shape), swell)
    made = synthesize(target, scat, regions=[land], sample_variance=False)
    parts = np.array([land, ~land])
    levels = [[field[part].mean() for part in parts] for field in (made, target)]
    np.testing.assert_allclose(*levels, atol=0.15)
    found, wanted = (scat(field, mask=parts).iso_mean().S2[:, 0] for field in (made, target))
    assert wanted[0] > 50 * wanted[1] and abs(np.corrcoef(made[land], target[land])[0, 1]) < 0.15
    np.testing.assert_allclose(found[0], wanted[0], rtol=0.1)
    assert 0.7 < found[1] / wanted[1] < 1.4


def test_polarised_dust_has_its_spectra_far_from_the_plane(data):
    truth = hp.ud_grade(np.array(hp.read_map(data / "sky/pysm_dust_353GHz_iqu.fits", field=None), float), 16)
    t, q, u = (SkyMap(row, nest=False) for row in truth)
    with pytest.warns(skyscat.errors.Remark, match="scalar"):
        new = synthesize({"T": t, "P": Spin2(q, u)}, iterations=30, transform="log", sample_variance=False)
    made = np.array([new["T"].ring(), new["P"].q.ring(), new["P"].u.ring()])
    taper = np.clip(6 * (abs(hp.pix2vec(16, np.arange(3072))[2]) - 0.57), 0, 1)
    level = [[np.average(truth[0], weights=taper)], [0], [0]]
    np.testing.assert_allclose(
        *(hp.anafast((x - level) * taper)[:3, 20:].mean(1) for x in (made, truth)), 0.2
    )
    fractions = [np.hypot(x[1], x[2]) / x[0] for x in (made, truth)]
    assert fractions[0].max() <= 1.0001 * fractions[1].max()
    np.testing.assert_allclose(*(np.percentile(each, [50, 95]) for each in fractions), rtol=0.025)


@pytest.mark.parametrize("targets", [1, 8])
def test_band_powers_scatter_as_the_number_of_modes_says(targets):
    skies = gaussian_skies(8, targets, slope=1)
    made = synthesize(skies, ScatCov(nest=True, scales=1), 10, count=16)
    edges, modes = [4, 8, 12, 16, 20], 2 * np.arange(20) + 1
    spectra = [hp.anafast(hp.reorder(sky, n2r=True))[:20] * modes * np.arange(20) for sky in made]
    scatter = np.log(np.add.reduceat(spectra, edges[:-1], axis=1)).var(axis=0, ddof=1)
    assert 1 / 1.5 < np.sqrt(np.mean(scatter * np.diff(np.square(edges)) / 2)) < 1.5


def test_an_extra_loss_adds_to_the_built_in_one_whatever_torchs_state():
    target, guide = gaussian_skies(16, 2, slope=1)

    def apart(field):
        return (field - torch.from_numpy(guide)).square().mean() / guide.var()

    made = synthesize(target, SCAT, 20, extra_loss=apart, sample_variance=False)
    assert np.corrcoef(made, guide)[0, 1] > 0.93
    np.testing.assert_allclose(SCAT(made).iso_mean().S2, SCAT(target).iso_mean().S2, rtol=0.025)
    with torch.device("meta"), torch.inference_mode():
        np.testing.assert_array_equal(
            synthesize(target, SCAT, 20, extra_loss=apart, sample_variance=False), made
        )


def test_the_command_gives_what_python_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    target = SkyMap(np.exp(gaussian_skies(16, 1, slope=2)[0] + 3 * NORTH), nest=True)
    target.save("in.fits")
    target.with_values(1.0 * NORTH).save("north.fits")
    command = "synthesize in.fits --region north.fits --transform log --iterations 2 -o out.fits"
    assert main(command.split()) == 0
    made = synthesize("in.fits", iterations=2, regions=["north.fits"], transform="log")
    np.testing.assert_allclose(skyscat.read_map("out.fits").values, made.values, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mask": [NORTH, ~NORTH]}, "regions="),
        ({"regions": [NORTH], "mask": ~NORTH}, "no observed pixel"),
        ({"regions": NORTH}, "list"),
        ({"regions": [NORTH[:100]]}, "the regions"),
        ({"transform": "log"}, "positive"),
        ({"extra_loss": lambda field: None}, "by torch"),
        ({"extra_loss": lambda field: field.detach().mean()}, "by torch"),
        ({"start": np.zeros(3072)}, "constant"),
    ],
)
def test_bad_requests(options, cause):
    with pytest.raises(InputError, match=cause):
        synthesize(gaussian_skies(16, 1, slope=1)[0], SCAT, **options)


def test_a_start_that_already_fits_is_kept():
    target = np.random.default_rng(0).lognormal(size=(32, 32))
    made = synthesize(target, ScatCov("2d"), 6, start=target, sample_variance=False)
    np.testing.assert_allclose(made, target, rtol=1e-3)


def test_holes_too_dense_for_the_polarised_wavelets_leave_the_other_terms(data):
    seen = hp.read_map(data / "sky/wmap_temperature_analysis_mask_r9_7yr_v4_udgraded32.fits", nest=True) > 0
    t, q, u = hp.ud_grade(
        hp.read_map(data / "sky/pysm_dust_353GHz_iqu.fits", field=None, nest=True), 32, order_in="NEST"
    )
    made = synthesize({"T": t, "P": Spin2(q, u)}, ScatCov(nest=True), 8, mask=seen, sample_variance=False)
    assert np.std(made["P"].q[seen]) == pytest.approx(np.std(q[seen]), rel=0.2)


def test_an_image_without_a_descriptor_is_told_of_the_geometries():
    with pytest.raises(InputError, match='"2d"'):
        synthesize(np.eye(48))


def test_targets_under_different_masks_stand_for_each_other_where_one_is_hidden():
    skies = np.exp(gaussian_skies(16, 2, slope=1) / gaussian_skies(16, 1, slope=1).std() / 2 + 4 * NORTH)
    made = synthesize(skies, SCAT, 15, mask=[NORTH | True, ~NORTH], regions=[NORTH])
    for part in (NORTH, ~NORTH):
        assert np.median(made[part]) == pytest.approx(np.median(skies[0, part]), rel=0.25)


def test_polarised_synchrotron_has_a_plane(data):
    q, u = (skyscat.read_map(data / f"sky/wmap_mcmc_base_k_synch_stk_{c}_9yr_v5.fits").values for c in "qu")
    maps = Maps.full(Harmonics(q.shape, (2, 2)), np.array([[q, u]]))
    assert len(Regions.found_in(maps, "galactic")) > 1


def test_planck_co_keeps_its_zeros_and_its_power(data):
    target = hp.ud_grade(hp.read_map(data / "sky/planck_co_nside128.fits"), 16).astype(float)
    made = synthesize(target, ScatCov(nest=False), 20, keep_zeros=True, sample_variance=False)
    assert np.mean(made == 0) == pytest.approx(np.mean(target == 0), abs=0.03)
    assert hp.anafast(made)[20:].mean() == pytest.approx(hp.anafast(target)[20:].mean(), rel=0.2)


def test_a_channel_of_counts_goes_with_another_scalar():
    density = np.exp(gaussian_skies(16, 1, slope=1)[0].clip(-2, 2))
    counts = np.random.default_rng(0).poisson(density).astype(float)
    made = synthesize({"density": density, "counts": counts}, SCAT, 10, keep_zeros=True)
    assert np.mean(made["counts"] == 0) == pytest.approx(np.mean(counts == 0), abs=0.03)


@pytest.mark.parametrize(("brighter", "more_polarised"), [(20, 1), (0.05, 1), (1, 0.2)])
def test_a_template_keeps_its_polarised_fraction_whatever_the_target(brighter, more_polarised):
    t, q, u = (sky / sky.std() for sky in gaussian_skies(16, 3, slope=1))
    t = np.exp(t)
    q, u = 0.2 * np.tanh([q, u]) * t

    def sky(t, q, u):
        return {"T": SkyMap(t, nest=True), "P": Spin2(SkyMap(q, nest=True), SkyMap(u, nest=True))}

    template = {name: own.degraded(4) for name, own in sky(t, q, u).items()}
    target = sky(*brighter * np.array([t, more_polarised * q, more_polarised * u]))
    made = synthesize(target, SCAT, 3, template=template)
    assert np.max(np.hypot(made["P"].q.values, made["P"].u.values) / made["T"].values) < 0.3
    np.testing.assert_allclose(made["P"].degraded(4).q.values, template["P"].q.values, atol=1e-9)
    fractions = (made["P"].q.values / made["T"].values).reshape(-1, 16)
    assert fractions.std(axis=1).mean() > 0.7 * more_polarised * (q / t).reshape(-1, 16).std(axis=1).mean()


def test_a_flat_region_stays_flat():
    target = np.exp(gaussian_skies(16, 1, slope=1)[0]) * NORTH
    made = synthesize(target, SCAT, 10, regions=[NORTH], keep_zeros=True)
    assert np.mean(made[~NORTH] == 0) > 0.99


def test_an_image_keeps_its_mean_direction_of_polarisation():
    q, u = np.random.default_rng(0).normal(size=(2, 32, 32)) + [[[-1]], [[2]]]
    made = synthesize(Spin2(q, u), ScatCov("2d", scales=2), 10)
    np.testing.assert_allclose([made.q.mean(), made.u.mean()], [q.mean(), u.mean()], atol=0.1)
