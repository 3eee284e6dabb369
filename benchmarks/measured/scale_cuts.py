"""What `lmax=` promises, and what the B-mode test does on binned shear."""

import healpy as hp
import numpy as np
from common import row

import skyscat
from skyscat.pipeline import as_field

DESCRIPTORS = [
    skyscat.ScatCov,
    skyscat.AngularPowerSpectrum,
    skyscat.Moments,
    skyscat.Peaks,
    skyscat.Minkowski,
]
SEED = 0  # of NumPy's own generator, from which healpy draws
NSIDE, FINE = 32, 128  # of the shear, and of the positions that are binned into it


def footprint(nside):
    """Give a disc of 12% of the sky, with holes."""
    holes = [(15 * i % 60, 7 * i % 50 - 25, 2) for i in range(12)]
    return skyscat.disc_mask(nside, [(210, 0, 139), *holes])


def largest_shift(plain, louder):
    """Give it in deviations. A count that nearly all skies lack has none to speak of."""
    varies = np.isfinite(plain + louder).all(axis=0) & (
        (plain != np.median(plain, axis=0)).mean(axis=0) > 0.1
    )
    return np.max(abs((louder - plain)[:, varies].mean(axis=0)) / plain[:, varies].std(axis=0))


def lmax(count: int = 100):
    """Raise white noise by 20% beyond the least `lmax` that keeps a scale, which is the worst case."""
    np.random.seed(SEED)
    row("descriptor", "nside", "lmax", "whole sky", "footprint")
    for kind in DESCRIPTORS:
        for nside in (32, 64) if kind is skyscat.ScatCov else (32,):
            descriptor, ell = kind(nest=False), np.arange(4 * nside)
            table = descriptor.table(as_field(np.arange(12.0 * nside**2), "healpix", nest=False).grid)
            for limit in table.windows.reaches()[1:3]:
                alms = [hp.synalm(np.ones(len(ell))) for _ in range(count)]
                gains = (np.ones(len(ell)), np.sqrt(1.2) ** (ell > limit))
                skies = [np.array([hp.alm2map(hp.almxfl(a, gain), nside) for a in alms]) for gain in gains]
                shifts = []
                for mask in (None, footprint(nside)):
                    fields = [as_field(own, "healpix", mask=mask, nest=False) for own in skies]
                    vectors = [descriptor.measure(own).vector(short=True, lmax=limit) for own in fields]
                    features = [table.cut(descriptor.describe(own).values, limit) for own in fields]
                    shifts.append(f"{max(largest_shift(*vectors), largest_shift(*features)):.2f}")
                row(kind.__name__, nside, limit, *shifts)


def shear(e, b=0.0, slope=1.0, noise=1.0, nside=NSIDE, fine=FINE):
    """Average shear into pixels and add noise. `e` and `b` are powers over unit noise's, at l = nside."""
    spectrum = ((5 + np.arange(3 * fine)) / (5 + nside)) ** -slope * hp.nside2pixarea(nside)
    values = noise * np.random.normal(size=(2, 12 * nside**2))
    if e:
        modes = [hp.synalm(power * spectrum) for power in (e, b)]
        values += hp.ud_grade(hp.alm2map_spin(modes, fine, 2, 3 * fine - 1), nside)
    return skyscat.Spin2(*(skyscat.SkyMap(part, nest=False) for part in values))


def aliasing():
    """Give B at each scale over E at the finest, for a pure E."""
    np.random.seed(SEED)
    for slope in (0.5, 1, 2):
        c = skyscat.ScatCov(scales=3)(shear(1, slope=slope, noise=0, nside=64, fine=256)).iso_mean()
        print(f"C_l falls as l^-{slope}:", *(f"{share:.2g}" for share in c["B"].S2 / c["E"].S2[0]))


def b_modes(count: int = 20):
    """Count the rejections at the 5% level, against 19 maps of noise each."""
    np.random.seed(SEED)
    row("E", "B", "sky", "rejected", "with every scale")
    for e, b, masked in [
        (1, 0, False),
        (5, 0, False),
        (1, 0, True),
        (5, 0, True),
        (1, 0.1, False),
        (1, 0.3, True),
        (1, 1, True),
    ]:
        mask, rejected = footprint(NSIDE) if masked else None, np.zeros(2, int)
        for _ in range(count):
            sky, noise = shear(e, b), [shear(0) for _ in range(19)]
            tests = [
                skyscat.null_test(sky, noise, mask, channels="B", lmax=limit) for limit in (None, np.inf)
            ]
            rejected += [test.p_value <= 0.05 for test in tests]
        row(e, b, "footprint" if masked else "whole", *(f"{own} of {count}" for own in rejected))


def leakage(count: int = 20):
    """Count the rejections and the refusals of a strong, pure E on the footprint, against noise alone."""
    np.random.seed(SEED)
    row("nside", "slope", "E", "rejected", "refused")
    for nside, slope, e in [(32, 1, 10), (32, 2, 10), (32, 2, 100), (64, 2, 5)]:
        grid, rejected, refused = {"nside": nside, "fine": 2 * nside}, 0, 0
        for _ in range(count):
            sky, noise = shear(e, slope=slope, **grid), [shear(0, **grid) for _ in range(19)]
            try:
                rejected += skyscat.null_test(sky, noise, footprint(nside), channels="B").p_value <= 0.05
            except skyscat.InputError:
                refused += 1
        row(nside, slope, e, rejected, refused)


PARTS = lmax, aliasing, b_modes, leakage
