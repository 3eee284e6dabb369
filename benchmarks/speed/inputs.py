"""What jobs are given. Each function takes a size, and files go in the working folder, once.

A peer's environment may lack skyscat, so only the functions that need it import it.
"""

import itertools
from pathlib import Path

import numpy as np


def _white(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def nside(size):
    return size


def noise(nside):
    return _white(12 * nside**2)


def four(nside):
    return _white(4, 12 * nside**2)


def batch(nside):
    return _white(16, 12 * nside**2)


def series(length):
    return _white(length)


def image(side):
    return _white(side, side)


def oblong(side):
    return _white(side * 333 // 701, side)


def cube(side):
    return _white(side, side, side)


def cuts(nside):
    """Give RING masks without end: cuts at about 20 degrees, each unlike all before it."""
    whole = np.ones(12 * nside**2)
    for step in itertools.count():
        mask = whole.copy()
        mask[len(mask) // 3 + step : -len(mask) // 3] = 0
        yield mask


def sky(nside):
    import skyscat

    return skyscat.simulate.lognormal_sky(nside, seed=0)


def skies(nside):
    """Give 200 skies, and their slopes."""
    import skyscat

    slopes = [2.0, 2.3, 2.6, 2.9] * 50
    return [skyscat.simulate.lognormal_sky(nside, slope=s, seed=i) for i, s in enumerate(slopes)], slopes


def cut(nside):
    import skyscat

    return skyscat.galactic_cut(nside, 20, frame="galactic")


def holes(nside):
    """Mask 200 discs of one degree: nearly all the sky is still to be done."""
    import skyscat

    random = np.random.default_rng(1)
    discs = [(random.uniform(0, 360), np.degrees(np.arcsin(random.uniform(-1, 1))), 1.0) for _ in range(200)]
    return skyscat.disc_mask(nside, discs).values


def _disc(nside, latitude, radius):
    import healpy

    import skyscat

    pixels = healpy.query_disc(nside, healpy.ang2vec(30, latitude, lonlat=True), radius, nest=True)
    return skyscat.SkyMap(_white(len(pixels)), pixels=pixels, nside=nside, nest=True)


def patches(nside):
    """Give four discs of 6,000 pixels."""
    disc = _disc(nside, 30, 45 / nside)
    skies = (np.exp(spread * disc.listed) for spread in (0.3, 0.8, 0.35, 0.85))
    return [type(disc)(values, pixels=disc.pixels, nside=nside, nest=True) for values in skies]


def equatorial_patch(nside):
    return _disc(nside, 0, np.radians((100 / np.pi) ** 0.5))


def polar_patch(nside):
    return _disc(nside, 90, np.radians((100 / np.pi) ** 0.5))


def twentieth(nside):
    return _disc(nside, 45, np.arccos(0.9))


def twentieth_mask(nside):
    return np.isin(np.arange(12 * nside**2), twentieth(nside).pixels).astype(np.float32)


def file(nside):
    import skyscat

    path = Path(f"{nside}.fits")
    if not path.exists():
        skyscat.write_map(path, skyscat.SkyMap(noise(nside), nest=True, frame="galactic"), nest=False)
    return path


def _output_of(command, name):
    from skyscat import cli

    if not Path(name).exists():
        assert not cli.main([*command.split(), "-o", name])
    return name


def thousand(nside):
    """Give a catalogue of 1,000 files, or of 40 below nside 64."""
    if nside < 64:
        return forty(nside)
    return _output_of(f"simulate -n 500 --nside {nside}", f"thousand{nside}") + "/catalog.csv"


def forty(nside):
    return _output_of(f"simulate -n 20 --nside {nside}", f"forty{nside}") + "/catalog.csv"


def files(nside):
    return " ".join(map(str, Path(thousand(nside)).parent.glob("*.fits")))


def model(nside, options=""):
    import skyscat

    name = f"model{nside}-{skyscat.__version__}-{len(options)}.nc"  # another checkout may not open this one's
    return _output_of(f"train {forty(nside)} {options}", name)


def cell_model(nside):
    return model(nside, "--cells 2")
