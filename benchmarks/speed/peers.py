"""The same jobs, done by other packages. Each name begins with the module that it needs.

What a package sets up once is cached, and so counts only in its first call.
"""

import importlib
import importlib.metadata
import sys
import tempfile
import types
from functools import cache

import numpy as np
from timing import serve

HEIGHTS = np.arange(-3, 3.1, 0.25)


def octaves(field):
    return field.shape[-1].bit_length() - 1


def loss_and_gradient(transform, field):
    import torch

    c = transform(torch.tensor(field, requires_grad=True))
    sum((abs(getattr(c, name)) ** 2).sum() for name in ("S1", "S2", "S3", "S4")).backward()


@cache
def _foscat(module="scat_cov"):
    return importlib.import_module(f"foscat.{module}").funct(TEMPLATE_PATH=tempfile.mkdtemp(dir="."))


def foscat_sky(noise):
    _foscat().eval(noise)


def foscat_batch(batch):
    _foscat().eval(batch)


def foscat_image(image):
    _foscat("scat_cov2D").eval(image)


def foscat_oblong(oblong):
    foscat_image(oblong)


def foscat_series(series):
    _foscat("scat_cov1D").eval(series)


def foscat_gradient(noise):
    loss_and_gradient(_foscat().eval, noise)


def healpy_anafast(noise, nside):
    import healpy

    healpy.anafast(noise, lmax=2 * nside, iter=0)  # skyscat's multipoles, in one transform


def healpy_synfast(nside):
    import healpy

    healpy.synfast(np.arange(1.0, 3 * nside + 1) ** -2, nside)


def healpy_rotation(noise):
    import healpy

    healpy.Rotator(coord="GC").rotate_map_pixel(noise)


def pymaster_spectrum(noise, cuts, nside):
    import pymaster

    field = pymaster.NmtField(next(cuts), [noise])
    pymaster.compute_full_master(field, field, pymaster.NmtBin.from_nside_linear(nside, nside // 8))


@cache
def _s2scat(bandlimit):
    import jax

    jax.config.update("jax_enable_x64", True)  # as s2scat asks: in single precision a call may never end
    import s2scat

    encoder = s2scat.build_encoder(bandlimit, 3)  # 2 * 3 - 1 directions
    harmonics = jax.numpy.asarray(np.tril(np.random.default_rng(0).normal(size=(bandlimit,) * 2) * (1 + 1j)))
    return lambda: jax.block_until_ready(encoder(harmonics))


def s2scat_sky(nside):
    _s2scat(2 * nside)()


@cache
def _kymatio(name, scales, shape):
    import scipy.special

    # kymatio needs a function that SciPy has dropped.
    scipy.special.sph_harm = lambda m, l, azimuth, polar: scipy.special.sph_harm_y(l, m, polar, azimuth)
    scattering = getattr(importlib.import_module("kymatio.torch"), name)(scales, shape, L=8)
    return lambda field: scattering(sys.modules["torch"].from_numpy(field))


def kymatio_image(image):
    _kymatio("Scattering2D", octaves(image) - 1, image.shape)(image)


def kymatio_cube(cube):
    _kymatio("HarmonicScattering3D", octaves(cube), cube.shape)(cube)


@cache
def _made(module, name, *arguments, **options):
    return getattr(importlib.import_module(module), name)(*arguments, **options)


def pywst_image(image):
    _made("pywst", "WSTOp", *image.shape, octaves(image) - 1, 8, OS=1).apply(image)


def scattering_image(image):
    calculator = _made("scattering", "Scattering2d", *image.shape, J=octaves(image) - 1, L=8, device="cpu")
    calculator.scattering_coef(image[None], j1j2_criteria="j2>j1")


def _supply_pkg_resources():
    """Stand in for a module that setuptools has dropped, and that the timed code does not use."""
    module = sys.modules.setdefault("pkg_resources", types.ModuleType("pkg_resources"))
    module.get_distribution = importlib.metadata.distribution
    module.DistributionNotFound = importlib.metadata.PackageNotFoundError


def sarabande_image(image):
    _supply_pkg_resources()
    import sarabande

    bins = {"nbins": octaves(image), "bin_spacing": "LIN", "m_max": 9}
    files = {"save_dir": f"{tempfile.mkdtemp(dir='.')}/", "save_name": "zeta"}
    job = sarabande.measure(
        nPCF=3, projected=True, density_field_data=image.astype(float), normalize=False, **bins, **files
    )
    sarabande.calc_zeta(job, verbose_flag=False, parallelized=False)


def _turbustat(image, boundary):
    _supply_pkg_resources()
    from astropy.io import fits
    from turbustat.statistics import DeltaVariance

    import skyscat

    np.NaN = np.nan  # TurbuStat predates NumPy 2
    lags = skyscat.DeltaVariance()(image).lag
    job = DeltaVariance(fits.PrimaryHDU(image.astype(float)), lags=lags)
    job.compute_deltavar(boundary=boundary, show_progress=False)


def turbustat_periodic(image):
    _turbustat(image, "wrap")


def turbustat_edged(image):
    _turbustat(image, "fill")


def pynkowski_functionals(sky):
    import pynkowski

    field = pynkowski.Healpix(sky.ring().astype(float))
    for functional in (pynkowski.V0, pynkowski.V1, pynkowski.V2):
        functional(field, HEIGHTS, verbose=False)


def pynkowski_extrema(sky):
    import pynkowski

    field = pynkowski.Healpix(sky.ring().astype(float))
    field.maxima_list()
    field.minima_list()


if __name__ == "__main__":
    name, size, once = sys.argv[1:]
    serve(globals()[name], int(size), once == "1")
