"""How well E and B are kept apart on simulated skies."""

import healpy as hp
import numpy as np
from common import cut, directions

import skyscat

NSIDE, SCALES, SKIES = 128, 4, 8


def survey(nside: int) -> skyscat.SkyMap:
    """Give a Galactic cut at 20 degrees, with 200 holes of radius one degree outside it."""
    random = np.random.default_rng(0)
    latitudes = np.degrees(np.arcsin(random.uniform(np.sin(np.radians(20)), 1, 200))) * random.choice(
        [-1, 1], 200
    )
    holes = skyscat.disc_mask(nside, np.c_[random.uniform(0, 360, 200), latitudes, np.ones(200)].tolist())
    return holes.with_values(holes.values * cut(nside).values)


def fields(alm: np.ndarray) -> dict:
    """Give the RING maps of the coefficients of T, E and B."""
    t, q, u = hp.alm2map(alm, NSIDE)
    return {"T": t, "P": skyscat.Spin2(q, u)}


def figures(slope: float, seed: int, mask: skyscat.SkyMap) -> dict[str, np.ndarray]:
    """Give each figure, by scale, for one sky of C_l ~ l^-slope up to l = 3 nside."""
    ell, (l, m) = np.arange(3 * NSIDE), hp.Alm.getlm(3 * NSIDE - 1)
    white = np.random.default_rng(seed).normal(size=(3, len(l), 2)).view(complex)[..., 0]
    t, e, b = np.where(m == 0, white.real * np.sqrt(2), white) * (l >= 2) / l.clip(1) ** (slope / 2)
    t, b = 0.6 * e + 0.8 * t, np.sqrt(0.05) * b
    turned = np.array([t, e, b])
    hp.rotate_alm(turned, 0.3, 1.1, 2.0)
    scat = skyscat.ScatCov(nest=False, scales=SCALES)
    skies = [fields(np.array(alm)) for alm in ((e, e, 0 * b), (t, 0 * e, b), (t, e, b), turned)]
    whole, masked, cells = scat(skies), scat(skies[:3], mask=mask), scat(skies[0], cells=2)

    def power(c: skyscat.ChannelCoefficients, *pair: str) -> np.ndarray:
        return c[pair[0], pair[-1]].iso_mean().S2

    expected = whole["E"].window(ell) @ ((2 * ell + 1) * hp.alm2cl(e) / (4 * np.pi))
    height = abs(directions(2)[:, 2])
    polar, equatorial = (
        power(cells, "E")[at].mean(0) / power(cells, "T")[at].mean(0) for at in (height > 0.9, height < 0.4)
    )
    return {
        "B / E on skies of E, whole": power(whole, "B")[0] / power(whole, "E")[0],
        "the same, masked": power(masked, "B")[0] / power(masked, "E")[0],
        "5% of B beside E, over that B alone, masked": power(masked, "B")[2] / power(masked, "B")[1],
        "S2 of E, over its window's": power(whole, "E")[0] / expected,
        "S2 of E, over that of the E map": power(whole, "E")[0] / power(whole, "T")[0],
        "TE correlation (true: 0.6), masked": power(masked.normalized(), "T", "E")[2],
        "polar over equatorial cells, beside a scalar's": polar / equatorial,
        "S2 of E in another frame, over this one": power(whole, "E")[3] / power(whole, "E")[2],
    }


def accuracy() -> None:
    """Print the mean figures over a few skies."""
    mask = survey(NSIDE)
    for slope in (2, 3, 0):
        print(f"C_l ~ l^-{slope}, nside {NSIDE}, scales 0 to {SCALES - 1}")
        each = [figures(slope, seed, mask) for seed in range(SKIES)]
        for name in each[0]:
            print(
                f"  {name:48}" + "".join(f"{x:10.4g}" for x in np.mean([one[name] for one in each], axis=0))
            )


def images(side: int = 256) -> None:
    """Print B's S2 over E's, by scale, in images of E alone with power k^-beta."""
    waves = np.fft.fftfreq(side)
    angle = np.arctan2(waves[:, None], waves)
    for beta in (0, 2, 3):
        e = np.fft.fft2(skyscat.simulate.fbm_field(side, beta=beta, seed=0))
        q, u = (np.fft.ifft2(e * turn(2 * angle)).real for turn in (np.cos, np.sin))
        c = skyscat.ScatCov("2d", scales=SCALES)(skyscat.Spin2(q, u)).iso_mean()
        print(f"beta {beta}:", (c["B"].S2 / c["E"].S2).round(4))


PARTS = accuracy, images
