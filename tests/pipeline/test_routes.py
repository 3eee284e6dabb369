"""One sky, stored as surveys store them, has the same coefficients by every route."""

import dataclasses
from pathlib import Path

import healpy as hp
import numpy as np
import pytest
import torch
from astropy.io import fits
from astropy.table import Table
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import skyscat
from skyscat import ScatCov, SkyMap, Spin2
from skyscat.cli import main
from skyscat.errors import Remark
from skyscat.pipeline import Observation, Reading, Survey, Treatment, as_field

pytestmark = pytest.mark.filterwarnings("ignore::skyscat.errors.Remark")

NSIDE, COARSE = 16, 8
PIXELS = np.arange(12 * NSIDE**2)
X, Y, Z = hp.pix2vec(NSIDE, PIXELS, nest=True)
PER_KELVIN = {"K": 1, "mK": 1000}
SCAT = ScatCov(scales=2, nest=True)


def paired(components):
    return Spin2(*components) if len(components) > 1 else components[0]


@dataclasses.dataclass
class Sky:
    """A sky and the ways in which it is stored. Its own arrays are NESTED, with HEALPix's signs."""

    seed: int
    fill: float
    mask: str
    spin: bool
    convention: str
    unit: str
    partial: bool
    nest: bool
    nside: int | None

    def __post_init__(self):
        random = np.random.default_rng(self.seed)
        self.kelvin = random.lognormal(size=(1 + self.spin, len(PIXELS))) - 1.5
        self.listed = X < 0.7 if self.partial else np.ones(len(PIXELS), bool)
        self.present = self.listed & (Z < 0.8) & (random.random(len(PIXELS)) > 0.01)
        self.weights = {"none": 1.0 + 0 * Y, "cut": 1.0 * (Y < 0.8), "hits": (Y < 0.8) * (40 + 30 * X)}[
            self.mask
        ]
        values = np.where(self.weights > 0, self.kelvin * PER_KELVIN[self.unit], 1e6)
        self.stored = np.where(self.present, values, self.fill)

    def expected(self, unit):
        """Measure the clean values under one explicit mask."""
        seen = self.present * self.weights / self.weights.max()
        components = np.where(seen > 0, self.kelvin * PER_KELVIN[unit], np.nan)
        if not self.nside:
            return SCAT(paired(components), mask=seen)
        # A weighted mean is a ratio of plain ones, which carry the directions of Q and U to the new pixels.
        coarse = paired([SkyMap(seen * part, nest=True) for part in components]).degraded(COARSE)
        norm = np.ma.masked_equal(seen, 0).reshape(-1, 4).mean(axis=1).filled(np.nan)
        means = [part.values / norm for part in ([coarse.q, coarse.u] if self.spin else [coarse])]
        return SCAT(paired(means), mask=self.coverage())

    def coverage(self):
        """Give the weights of the coarse pixels, which a `SkyMap` cannot carry."""
        return SkyMap((self.present * self.weights).reshape(-1, 4).mean(axis=1), nest=True)

    def ordered(self, values):
        return values if self.nest else hp.reorder(values, n2r=True)

    def numbers(self):
        return PIXELS[self.listed] if self.nest else hp.nest2ring(NSIDE, PIXELS[self.listed])

    def skymap(self, values):
        if self.partial:
            return SkyMap(
                values[self.listed], pixels=self.numbers(), nside=NSIDE, nest=self.nest, unit=self.unit
            )
        return SkyMap(self.ordered(values), nest=self.nest, unit=self.unit)

    def write(self, path, columns):
        table = Table({"PIXEL": self.numbers()} if self.partial else {})
        for name, values in columns.items():
            table[name] = values[self.listed] if self.partial else self.ordered(values)
            table[name].unit = self.unit
        header = {"NSIDE": NSIDE, "ORDERING": "NESTED" if self.nest else "RING", "POLCCONV": self.convention}
        fits.BinTableHDU(table, fits.Header(header)).writeto(path)
        return path

    def forms(self):
        """Write the files, and give the sky and its mask in every form."""
        signed = self.stored.copy()
        if self.spin and self.convention == "IAU":
            signed[1, self.present] *= -1
        self.write("sky.fits", dict(zip("QU" if self.spin else "T", signed, strict=True)))
        paths = [self.write(Path(f"{i}.fits"), {"SIGNAL": values}) for i, values in enumerate(signed)]
        weights = self.ordered(self.weights)
        hp.write_map("mask.fits", weights, nest=self.nest, dtype=float)
        heading = "path_Q,path_U" if self.spin else "path"
        Path("maps.csv").write_text(f"{heading},label,mask\n{','.join(map(str, paths))},a,mask.fits\n")
        catalog = skyscat.read_catalog("maps.csv")
        arrays = [self.ordered(values) for values in self.stored]
        forms = {
            "array": (paired(arrays), weights),
            "tensor": (paired([torch.tensor(a, requires_grad=True) for a in arrays]), torch.tensor(weights)),
            "SkyMap": (paired([*map(self.skymap, self.stored)]), SkyMap(weights, nest=self.nest)),
            "path": (paired(paths), "mask.fits"),
            "dict": ({"P": paired(paths)}, {"P": weights}),
            "read_map": (paired([*map(skyscat.read_map, paths)]), skyscat.read_mask("mask.fits")),
            "read_maps": (skyscat.read_maps("sky.fits"), "mask.fits"),
            "catalogue": (catalog.paths[0], catalog.masks[0]),
        }
        skyscat.write_map("copy.fits", forms["read_map"][0])
        for path in paths:
            skyscat.read_map(path).save(f"saved{path}")
        forms["save"] = paired([skyscat.read_map(f"saved{path}") for path in paths]), "mask.fits"
        forms["write_map"] = skyscat.read_maps("copy.fits"), "mask.fits"
        return {name: (data, None if self.mask == "none" else mask) for name, (data, mask) in forms.items()}


class Seen(BaseException):
    """Carries out the first field that a job gets, which then has no more to do."""


def seen_by(job, *arguments, **options):
    def caught(step):
        def stop(*given, **more):
            raise Seen(step(*given, **more))

        return stop

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Seen) as seen:
        for name in ("as_given", "masked"):
            patch.setattr(Observation, name, caught(getattr(Observation, name)))
        job(*arguments, **options)
    return SCAT.measure(seen.value.args[0].detached())


def by_command(sky, *paths):
    options = ["--spin2", "Q,U"] * sky.spin + ["--mask", "mask.fits"] * (sky.mask != "none")
    options += ["--nside", str(COARSE)] * bool(sky.nside)
    assert not main(["stats", *paths, "--scales", "2", "-o", "c.nc", "--overwrite", *options])
    return skyscat.load("c.nc")


def alone(sky, forms):
    """Yield each route's name and result."""
    scat, reading = ScatCov(scales=2, nest=sky.nest), Reading(nest=sky.nest)
    for name, (data, mask) in forms.items():
        survey = Survey([data], reading=reading, masks=[mask], treatment=Treatment(sky.nside))
        yield f"Survey of {name}", SCAT.measure(survey[0].observed())
        if not sky.nside:
            yield name, scat(data, mask=mask).numpy()

    yield "stats", by_command(sky, "sky.fits")

    data, mask = list(forms.values())[sky.seed % len(forms)]
    model = skyscat.SkyClassifier(scat, nside=sky.nside)
    yield "model", seen_by(model.fit, [data] * 4, [0, 1] * 2, mask=mask)
    yield "null test", seen_by(skyscat.null_test, data, mask=mask, descriptor=scat, nside=sky.nside)
    if not sky.nside:
        yield "synthesis", seen_by(skyscat.synthesize, data, mask=mask, descriptor=scat)
    elif sky.mask == "none":  # these average down before they could meet a mask
        yield "read_maps(nside=)", SCAT(skyscat.read_maps("sky.fits", nside=COARSE), mask=sky.coverage())
        yield "degraded", SCAT(forms["read_map"][0].degraded(COARSE), mask=sky.coverage())
        if not sky.spin:
            yield "read_map(nside=)", SCAT(skyscat.read_map("0.fits", nside=COARSE), mask=sky.coverage())


def in_a_batch(sky, forms):
    """Yield the same, for the sky behind a whole one that is in kelvin and has no fill."""
    first = paired([SkyMap(values, nest=True, unit="K") for values in sky.kelvin[:, ::-1]])
    for name in ("SkyMap", "path", "read_map"):
        data, mask = forms[name]
        survey = Survey([first, data], masks=[None, mask], treatment=Treatment(sky.nside))
        yield f"Survey.batch of {name}", SCAT.measure(survey.batch())
        if not sky.nside:
            yield f"list of {name}", ScatCov(scales=2)([first, data], mask=mask)
            yield f"list of dicts of {name}", ScatCov(scales=2)([{"P": first}, {"P": data}], mask=mask)

    if not sky.nside:  # arrays state no unit
        in_kelvin = np.where(sky.present, sky.stored / PER_KELVIN[sky.unit], sky.fill)
        pairs = zip(sky.kelvin[:, ::-1], in_kelvin, strict=True)
        arrays = [np.stack([*map(sky.ordered, pair)]) for pair in pairs]
        scat, (_, mask) = ScatCov(scales=2, nest=sky.nest), forms["array"]
        yield "arrays", scat(paired(arrays), mask=mask)
        yield "tensors", scat(paired([*map(torch.tensor, arrays)]), mask=mask).numpy()

    skyscat.write_map("first.fits", first)
    yield "stats", by_command(sky, "first.fits", "sky.fits")


def assert_same(found, expected, route, member=None):
    values = found.flatten() if member is None else found.flatten()[member]
    wanted = expected.flatten()
    assert np.isfinite(wanted).mean() > 0.3
    assert_allclose(values, wanted, rtol=1e-3, atol=1e-5 * np.nanmax(abs(wanted)), err_msg=route)


@settings(max_examples=8)
@given(
    st.builds(
        Sky,
        seed=st.integers(0, 999),
        fill=st.sampled_from([np.nan, hp.UNSEEN, 0.0]),
        mask=st.sampled_from(["none", "cut", "hits"]),
        spin=st.booleans(),
        convention=st.sampled_from(["COSMO", "IAU"]),
        unit=st.sampled_from(list(PER_KELVIN)),
        partial=st.booleans(),
        nest=st.booleans(),
        nside=st.sampled_from([None, COARSE]),
    )
)
@example(Sky(1, 0.0, "hits", True, "IAU", "mK", False, False, None))
@example(Sky(3, 0.0, "none", True, "IAU", "mK", True, False, COARSE))
@example(Sky(7, 0.0, "none", False, "IAU", "K", False, True, COARSE))
def test_every_route_gives_the_same_coefficients(tmp_path_factory, sky):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("sky"))
        forms, own, in_kelvin = sky.forms(), sky.expected(sky.unit), sky.expected("K")
        for route, found in alone(sky, forms):
            assert_same(found, own, route)
        for route, found in in_a_batch(sky, forms):
            assert_same(found, in_kelvin, route, member=1)


def test_scattered_zeros_are_judged_alike_in_either_ordering():
    nested = np.random.default_rng(0).normal(size=len(PIXELS))
    for zeros in (np.arange(64, 72), hp.ring2nest(NSIDE, np.arange(1500, 1508))):  # a run in just one of them
        values = np.where(np.isin(PIXELS, zeros), 0, nested)
        assert_same(ScatCov(scales=2, nest=False)(hp.reorder(values, n2r=True)), SCAT(values), "RING")


@pytest.mark.parametrize("named", [True, False])
def test_u_is_negated_once(named):
    t, q, u = np.random.default_rng(0).normal(size=(3, len(PIXELS)))
    header = {"nest": True, "coord": "G", "dtype": float, "extra_header": [("POLCCONV", "IAU")]}
    for name, values in {"iqu.fits": [t, q, -u], "q.fits": q, "u.fits": -u}.items():
        hp.write_map(name, values, **header)
    read = Spin2(*map(skyscat.read_map, ("iqu.fits:1", "iqu.fits:2") if named else ("q.fits", "u.fits")))
    right = Spin2(*(SkyMap(values, nest=True, frame="galactic") for values in (q, u)))

    def copied(pair):
        skyscat.write_map("copy.fits", pair, overwrite=True)
        return skyscat.read_maps("copy.fits")["P"]

    def assert_alike(found, wanted):
        assert_allclose(*(pair.to_field().channels[0].components for pair in (found, wanted)), atol=1e-12)

    assert_alike(Spin2(read.q, read.u.with_values(read.u.values)), right)
    for template in (skyscat.read_map("iqu.fits", field=column) for column in range(3)):
        assert_alike(Spin2(template.with_values(q), template.with_values(u)), right)
    for step in (lambda pair: pair.degraded(COARSE), lambda pair: pair.rotated("icrs")):
        assert_alike(copied(step(copied(read))), step(right))
        assert_alike(step(step(read)), step(right))
    with pytest.warns(Remark, match="Stokes U was read alone"):
        SCAT(copied(read).degraded(COARSE).u)


def test_a_ring_tensor_beside_a_nested_map_gets_its_gradient_in_ring_order():
    values, other = np.random.default_rng(0).lognormal(size=(2, len(PIXELS)))

    def gradient(values, nest):
        tensor = torch.tensor(values, requires_grad=True)
        ScatCov(scales=2, nest=nest)(tensor, SkyMap(other, nest=True)).S2.real.sum().backward()
        return tensor.grad.numpy()

    ring, nested = gradient(hp.reorder(values, n2r=True), False), gradient(values, True)
    assert_allclose(hp.reorder(ring, r2n=True), nested, atol=1e-5 * abs(nested).max())


def test_a_tensor_beside_a_file_stays_the_u_of_its_pair():
    q, u = np.random.default_rng(0).normal(size=(2, len(PIXELS)))
    SkyMap(q, nest=True).save("q.fits")
    tensor = torch.tensor(u, requires_grad=True)
    first, second = as_field(Spin2("q.fits", tensor), "healpix", nest=True).channels[0].tensors
    assert first is None and second is tensor


def test_the_zeros_of_a_mask_are_no_fill(tmp_path):
    hits = (40 + 30 * X + Y) * (Z < 0.5)
    hp.write_map(tmp_path / "hits.fits", hits, nest=True, coord="C", dtype=float)
    mask = skyscat.read_mask(tmp_path / "hits.fits")
    assert_allclose(mask.degraded(COARSE).values, hp.ud_grade(hits / hits.max(), COARSE, order_in="NESTED"))
    assert np.isfinite(mask.rotated("galactic").degraded(COARSE).values).all()


def test_a_mask_that_was_read_as_a_map_is_sent_to_read_mask(data):
    with pytest.raises(skyscat.InputError, match="read_mask"):
        skyscat.read_map(data / "sky/namaster_mask_lss.fits").degraded(64)


def test_fill_is_settled_before_a_map_is_turned():
    values = 5 + np.random.default_rng(0).normal(size=len(PIXELS))
    filled, gappy = (SkyMap(np.where(Z < 0.5, values, gap), nest=True, frame="icrs") for gap in (0, np.nan))
    assert_allclose(filled.rotated("galactic").values, gappy.rotated("galactic").values)
    assert np.isfinite(filled.rotated("galactic", keep_zeros=True).values).all()
    assert np.isfinite(filled.degraded(COARSE, keep_zeros=True).values).all()
