"""What the tests of isotropy find."""

import itertools
from pathlib import Path
from typing import Annotated

import healpy
import numpy as np
from common import CMB, CMB_MASK, directions, row
from matplotlib.figure import Figure
from scipy import sparse
from typer import Argument

import skyscat
from skyscat import ScatCov
from skyscat.maps.fields import Field
from skyscat.maps.grid import Grid
from skyscat.pipeline import as_field
from skyscat.report.sky import HALO, mollweide, view_of
from skyscat.significance import whitened
from skyscat.significance.asymmetry import Dipoles
from skyscat.significance.verdict import verdict_on
from skyscat.simulate.gaussian import GaussianSkies

AXIS = (225, -22)
COLD_SPOT = (209, -57)
PUBLISHED = (212, -13)  # Akrami et al. 2014
CELLS = 2
SEED = 2  # of NumPy's own generator, from which healpy draws
RADII = (4, 8, 16)  # of the discs of the local variance, in degrees
HATS = (2.5, 5, 10)  # the deviations of the Mexican hats, in degrees
CASES = {  # the settings of the skies, and each modulation's amplitude and highest multipole
    "32": ({"nside": 32}, [(0.06, np.inf), (0.07, 64), (0.15, 24)]),
    "128": ({"nside": 128, "beam": 1}, [(0.012, np.inf), (0.07, 64)]),
    "white": ({"nside": 32, "white": True}, [(0.05, np.inf)]),
}


def off_centre(x, y, z):
    """Keep what lies outside a tilted band, of 30% of the sky."""
    return abs(z + 0.1 * x + 0.08) > 0.3


class Skies:
    """CMB skies that healpy draws from its own example spectrum, under a cut that is off centre.

    The `beam` is a FWHM in pixels.
    """

    def __init__(self, nside, *, beam=2, white=False, mask=off_centre):
        self.nside, self.l = nside, np.arange(3 * nside)
        self.directions = directions(nside).T
        self.mask = mask(*self.directions).astype(np.float32)
        band_powers = np.loadtxt(Path(healpy.__file__).parent / "data" / "totcls.dat")[self.l, 1]
        beam = healpy.gauss_beam(beam * healpy.nside2resol(nside), self.l[-1])
        spectrum = 2 * np.pi * band_powers / (self.l * (self.l + 1)).clip(1) * beam**2
        self.spectrum = np.ones(len(self.l)) if white else spectrum

    def map_of(self, alm, window):
        """Give the NESTED map of filtered coefficients."""
        return healpy.reorder(healpy.alm2map(healpy.almxfl(alm, window * 1.0), self.nside), r2n=True)

    def draw(self, amplitude=0, lmax=np.inf):
        """Give a sky whose multipoles up to `lmax` are modulated."""
        alm = healpy.synalm(self.spectrum)
        dipole = amplitude * healpy.ang2vec(*AXIS, lonlat=True) @ self.directions
        return self.map_of(alm, self.l >= 0) + (dipole * self.map_of(alm, self.l <= lmax) if amplitude else 0)

    def field(self, values):
        """Put a sky under the mask."""
        return Field.of(Grid.sphere(self.nside), values, self.mask)

    def measured(self, values):
        """Give what `null_test` measures of a sky, so that one set of simulations serves many tests."""
        field, scat = self.field(values), ScatCov(amplitude=True)
        found = {"whole": scat.describe(field).values, "cells": scat.describe(field, CELLS).values}
        return found | whitened.measured(field, CELLS)

    def test(self, values, nulls):
        """Give the verdict against simulations that are `measured`."""
        skies = [self.measured(values), *nulls]
        return verdict_on(skies, self.field(values), ScatCov(amplitude=True), CELLS, floors=None)


def disc_means(skies, radius):
    """Give the matrix that averages a map over each disc that is a tenth unmasked, and the discs' centres."""
    centres = np.transpose(healpy.pix2vec(16, np.arange(3072)))
    discs = [healpy.query_disc(skies.nside, centre, np.radians(radius), nest=True) for centre in centres]
    kept = [skies.mask[disc].mean() > 0.1 for disc in discs]
    discs = [disc[skies.mask[disc] > 0] for disc in itertools.compress(discs, kept)]
    sizes = np.array([len(disc) for disc in discs])
    entries = np.repeat(1 / sizes, sizes), np.concatenate(discs), np.r_[0, sizes.cumsum()]
    return sparse.csr_array(entries, (len(discs), len(skies.mask))), centres[kept]


def variance_dipoles(variances, centres, draws):
    """Give the peer's score: the dipole of the discs' relative variance, weighted by its null scatter."""
    relative = variances / variances[:draws].mean(axis=0) - 1
    weights = 1 / relative[:draws].std(axis=0)
    design = np.c_[np.ones(len(centres)), centres] * weights[:, None]
    return np.linalg.norm(np.linalg.lstsq(design, (relative * weights).T)[0][1:], axis=0)


def percentages(p_values):
    return [f"{share:.0%}" for share in np.mean(np.less_equal(p_values, 0.05), axis=0)]


def asymmetry(cases: Annotated[list[str] | None, Argument()] = None, count: int = 100, draws: int = 299):
    """Find the dipole's sensitivity, beside a fit to the local variance."""
    np.random.seed(SEED)
    row("sky", "modulation", "up to l", "asymmetry", *(f"discs of {radius}°" for radius in RADII), "any")
    for name in cases or CASES:
        settings, modulations = CASES[name]
        skies = Skies(**settings)
        discs = [disc_means(skies, radius) for radius in RADII]

        def measure(values, skies=skies, discs=discs):
            variances = [means @ values**2 - (means @ values) ** 2 for means, _ in discs]
            return whitened.measured(skies.field(values), CELLS)["power"], *variances

        area = whitened.measured(skies.field(skies.draw()), CELLS)["area"]
        nulls = [measure(skies.draw()) for _ in range(draws)]
        for modulation in modulations:
            modulated = [measure(skies.draw(*modulation)) for _ in range(count)]
            power, *variances = map(np.array, zip(*nulls, *modulated, strict=True))
            found = []
            for index in range(draws, len(power)):  # one at a time, as in a test
                scores = Dipoles(power[np.r_[index, :draws]], area).scores
                found.append(np.mean(scores >= scores[0]))
            peers = [variance_dipoles(v, own[1], draws) for v, own in zip(variances, discs, strict=True)]
            peers.append(np.max([peer / peer[:draws].mean() for peer in peers], axis=0))
            ranks = [np.mean(peer[:draws] >= peer[draws:, None], axis=1) for peer in peers]
            row(name, *modulation, *percentages(np.transpose([found, *ranks])))


def bias(count: int = 25, draws: int = 199):
    """Find its amplitude and direction under masks."""
    np.random.seed(SEED)
    row("mask", "modulation", "up to l", "mean amplitude", "scatter", "stated error", "mean direction")
    masks = {"cut": off_centre, "south": lambda x, y, z: z < -0.1}
    for name, mask in masks.items():
        skies = Skies(64, mask=mask)
        nulls = [skies.measured(skies.draw()) for _ in range(draws)]
        for modulation in ((0.1, np.inf), (0.2, 64)):
            found = [skies.test(skies.draw(*modulation), nulls).asymmetry for _ in range(count)]
            sizes, errors = np.transpose([(one.amplitude, one.error) for one in found])
            mean = np.mean([healpy.ang2vec(*one.direction, lonlat=True) for one in found], axis=0)
            place = np.ravel(healpy.vec2ang(mean, lonlat=True)).round()
            row(name, *modulation, *np.round([sizes.mean(), sizes.std(), errors.mean()], 3), place)


def spots(count: int = 25, draws: int = 199):
    """Find the weakest cold spot that shows, beside a Mexican hat's extreme."""
    np.random.seed(SEED)
    row("depth", "cell stands out", "cell is first", "hat of 5°", "best of three hats")
    skies = Skies(32)
    angles = np.arccos(healpy.ang2vec(*COLD_SPOT, lonlat=True) @ skies.directions)
    spot = -np.exp(-0.5 * (angles / np.radians(5)) ** 2)
    cell = healpy.ang2pix(CELLS, *COLD_SPOT, nest=True, lonlat=True)
    windows = [skies.l**2 * np.exp(-0.5 * (skies.l * np.radians(sigma)) ** 2) for sigma in HATS]

    def extremes(values):
        alm = healpy.map2alm(healpy.reorder(skies.mask * values, n2r=True), iter=0)
        filtered = np.array([skies.map_of(alm, window) for window in windows])[:, skies.mask > 0]
        return abs(filtered).max(axis=1) / filtered.std(axis=1)

    maps = [skies.draw() for _ in range(draws)]
    nulls, usual = [skies.measured(values) for values in maps], [extremes(values) for values in maps]
    for depth in (150, 200, 250, 300, 400):
        found = []
        for _ in range(count):
            values = skies.draw() + depth * spot
            test = skies.test(values, nulls)
            hats = np.array([extremes(values), *usual])
            best = ((hats - hats.mean(axis=0)) / hats.std(axis=0)).max(axis=1)
            peers = np.mean(hats[:, 1] >= hats[0, 1]), np.mean(best >= best[0])
            found.append([test.where.values[cell], np.nanargmax(test.cell_deviations.values) != cell, *peers])
        row(depth, *percentages(found))


def fits():
    """Give the error that the rounds of its fit leave in a spectrum, over the sky's own cosmic variance."""
    for nside, tilted, seeds in (32, False, 12), (64, False, 12), (512, True, 4):
        sky = skyscat.simulate.gaussian_sky(nside, seed=0)
        field = as_field(sky, "healpix", mask=skyscat.galactic_cut(sky, 20))
        spectra = [GaussianSkies(field, seed, tilted=tilted).spectra.power[:, 0, 0] for seed in range(seeds)]
        modes, octaves = 2 * np.arange(3 * nside) + 1, 2 ** np.arange(2, nside.bit_length() + 1)
        powers = np.add.reduceat(spectra / np.mean(spectra, axis=0).clip(1e-300) * modes, octaves, axis=1)
        cosmic = np.sqrt(2 * np.add.reduceat(modes, octaves) / field.footprint.mean())
        row(nside, *(f"{ratio:.2f}" for ratio in powers.std(axis=0, ddof=1) / cosmic))


def planck(output: Path = Path()):
    """Give the verdict on Planck's map, and draw the manual's picture."""
    sky = skyscat.read_map(CMB, frame="galactic")
    mask = skyscat.read_map(CMB_MASK, frame="galactic", keep_zeros=True)
    test = skyscat.null_test(sky, mask=mask, cells=CELLS, draws=499)
    cells, cell = test.cell_deviations.values, healpy.ang2pix(CELLS, *COLD_SPOT, nest=True, lonlat=True)
    apart = np.degrees(healpy.rotator.angdist(test.asymmetry.direction, PUBLISHED, lonlat=True)[0])
    print(f"{test}\n{apart:.0f}° from the published direction; cells count beyond {test.cell_threshold:.1f}")
    rank = np.sum(cells >= cells[cell])
    print(
        f"the Cold Spot's cell: rank {rank}, deviation {cells[cell]:.1f}, p = {test.where.values[cell]:.2f}"
    )

    figure = Figure((12, 4.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    seen = sky.with_values(np.where(mask.values > 0, sky.values, np.nan))
    mollweide(left, seen, "Planck SMICA, in µK", cmap="RdBu_r", vmin=-300, vmax=300)
    mollweide(right, test.cell_deviations, "largest deviation in each cell", vmin=2, vmax=test.cell_threshold)
    marks = {"test.asymmetry": (test.asymmetry.direction, "*"), "Akrami et al. 2014": (PUBLISHED, "o")}
    for axes in (left, right):
        for label, (place, marker) in (marks | {"Cold Spot": (COLD_SPOT, "s")}).items():
            x, y = view_of(sky).placed(*np.transpose([place]))
            axes.plot(
                x, y, marker, color="k", fillstyle="none", markersize=12, path_effects=HALO, label=label
            )
    figure.legend(*left.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(output / "isotropy.jpg", dpi=110)


PARTS = asymmetry, bias, spots, fits, planck
