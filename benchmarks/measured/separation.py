"""How well `separate` finds a sky under correlated noise, beside a Wiener filter."""

from collections import defaultdict

import healpy as hp
import numpy as np

import skyscat

NSIDE = 64
HIDDEN = 2.2  # the noise's S2 at j = 1 over the sky's at |b| > 60, as for 0.012 mag on Planck dust
REALISATIONS = 20
SCAT = skyscat.ScatCov(nest=True, scales=3)


def noises(count: int, seed: int) -> np.ndarray:
    """Draw maps of unit variance, with C_l in proportion to 1 / (l + 10)."""
    np.random.seed(seed)
    maps = [hp.synfast(1 / (np.arange(3 * NSIDE) + 10), NSIDE) for _ in range(count)]
    return hp.reorder(maps, r2n=True) / np.std(maps)


def wiener(data: np.ndarray, noise: np.ndarray, truth: np.ndarray, region: np.ndarray) -> np.ndarray:
    """Filter by the true spectrum of the sky in the region itself, with the plane faded out first."""

    def tapered(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return hp.reorder((values - np.average(values, weights=weights)) * weights, n2r=True)

    def spectrum(values: np.ndarray) -> np.ndarray:
        return np.convolve(hp.anafast(tapered(values, taper)), np.ones(9), "same")

    smooth = hp.reorder(hp.smoothing(hp.reorder(region, n2r=True), fwhm=np.radians(8)), r2n=True)
    taper = (2 * smooth - 1).clip(0, 1)
    noise_power = np.mean([spectrum(one) for one in noise], axis=0)
    share = noise_power / (noise_power + spectrum(truth))
    removed = hp.alm2map(hp.almxfl(hp.map2alm(tapered(data, (2 * smooth).clip(0, 1))), share), NSIDE)
    return data - hp.reorder(removed, r2n=True)


def errors(estimate: np.ndarray, truth: np.ndarray, region: np.ndarray, level: float) -> list[float]:
    """Give the relative error of each scale's S2, those of S3 and S4 in norm, and that of the pixels."""
    reference = SCAT(truth, mask=region)
    found, wanted = SCAT(estimate, mask=region).normalized(reference), reference.normalized(reference)
    norms = [
        np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in ((found.S3, wanted.S3), (found.S4, wanted.S4))
    ]
    return [*(found.S2.mean(axis=1) - 1), *norms, np.std((estimate - truth)[region > 0]) / level]


def removed(
    data: np.ndarray, signal: np.ndarray, truth: np.ndarray, noise: np.ndarray, region: np.ndarray
) -> list:
    """Give the error in S2 of what is removed, and its correlations with the signal and the truth."""
    rest = data - signal
    power = SCAT(rest).S2.mean(axis=1) / SCAT(noise).S2.mean(axis=(0, 2)) - 1
    return [power, *(SCAT(rest, x, mask=region).normalized().iso_mean().S2 for x in (signal, truth))]


def polarised(path: str, nside: int = 32, trials: int = 4) -> None:
    """Compare healpy's spectra by latitude and multipole, where the noise is under 3 times the signal."""
    truth = hp.ud_grade(np.array(hp.read_map(path, field=(0, 1, 2)), float), nside)
    latitude = abs(hp.pix2ang(nside, np.arange(truth.shape[1]), lonlat=True)[1])
    tapers = [
        np.sin(np.pi / 2 * (np.minimum(latitude - low, high - latitude) / 10).clip(0, 1)) ** 2
        for low, high in ((10, 40), (30, 65), (55, 100))
    ]

    def spectra(iqu: np.ndarray) -> np.ndarray:
        """Give [TT EE BB TE, latitude, band], in five bands from l = nside / 2."""
        each = [hp.anafast((iqu - [[np.average(iqu[0], weights=w)], [0], [0]]) * w, iter=1) for w in tapers]
        return np.stack(each, axis=1)[:4].reshape(4, 3, 6, -1).mean(axis=-1)[..., 1:]

    def field(iqu: np.ndarray, with_t: bool) -> object:
        t, q, u = (skyscat.SkyMap(values, nest=False, frame="galactic") for values in iqu)
        return {"T": t, "P": skyscat.Spin2(q, u)} if with_t else skyscat.Spin2(q, u)

    wanted = spectra(truth)
    for with_t in False, True:
        rows, correlations = defaultdict(list), []
        for level in np.array([0.75, 1.5, 3]) * (32 / nside) ** 0.25:  # which hides as much at each nside
            found, unbiased = [], []
            for trial in range(trials):
                noise = np.random.default_rng(100 + trial).normal(0, level, (9, *truth.shape))
                out = skyscat.separate(
                    field(truth + noise[0], with_t), [field(n, with_t) for n in noise[1:]], seed=trial
                )
                t, p = (out["T"].ring(), out["P"]) if with_t else (truth[0], out)
                found.append(spectra(np.array([t, p.q.ring(), p.u.ring()])))
                noise_power = np.mean([spectra(n) for n in noise[1:4]], axis=0)
                unbiased.append(spectra(truth + noise[0]) - noise_power)
            judged = (noise_power < 3 * wanted)[1:3]
            for name, each in {
                "mean": [np.mean(found, axis=0)],
                "each": found,
                "data - noise": unbiased,
            }.items():
                rows[name] += [np.where(judged, one[1:3] / wanted[1:3] - 1, np.nan) for one in each]
            r = [one[3] / np.sqrt(one[0] * one[1]) for one in (wanted, *found)]
            correlations += [(one - r[0])[judged[0]] for one in r[1:]]
        print("T, Q and U" if with_t else "Q and U")
        for name, errors in rows.items():
            sizes = np.ma.masked_invalid(np.abs(errors))
            by_band = np.sqrt((sizes**2).reshape(-1, 5).mean(axis=0)).round(2)
            print(
                f"  {name:13} {np.mean(sizes < 0.15):.0%} within 15%, worst {sizes.max():.0%}, rms {by_band}"
            )
        if with_t:
            sizes = abs(np.concatenate(correlations))
            print(f"  TE's correlation: {np.mean(sizes < 0.1):.0%} within 0.1, worst {sizes.max():.2f}")


def rms(trials: list) -> np.ndarray:
    return np.sqrt(np.mean(np.square(trials), axis=0))


def scalar(
    path: str,
    frame: str | None = None,
    noise_rms: float | None = None,
    tracer: str | None = None,
    trials: int = 4,
) -> None:
    """Separate a map from noise that, by default, hides as much of it as 0.012 mag does of dust."""
    sky = skyscat.read_map(path, nside=NSIDE, frame=frame)
    guide = skyscat.read_map(tracer, frame="galactic", nside=NSIDE) if tracer else None
    truth = sky.values.astype(float)
    regions = {cut: skyscat.galactic_cut(sky, cut).values.astype(float) for cut in (30, 60)}
    contrast = SCAT(truth, mask=regions[60]).S2[1].mean() / SCAT(noises(1, seed=0)).S2[0, 1].mean()
    level = noise_rms or np.sqrt(HIDDEN * contrast)
    rows, rests = defaultdict(list), []
    for trial in range(trials):
        noise, others = np.split(level * noises(1 + REALISATIONS, seed=300 + trial), [1])
        data = truth + noise[0]
        descriptor = skyscat.ScatCov(nest=True)
        signal = skyscat.separate(sky.with_values(data), others, tracer=guide, descriptor=descriptor).values
        for cut, region in regions.items():
            estimates = {"noisy": data, "Wiener": wiener(data, others[:6], truth, region), "separate": signal}
            for name, estimate in estimates.items():
                rows[cut, name].append(errors(estimate, truth, region, level))
        rests.append(removed(data, signal, truth, others, regions[30]))

    print(f"rms errors over {trials} trials: S2 at three scales, S3, S4, and pixels over the noise")
    for (cut, name), found in rows.items():
        print(f"|b| > {cut}  {name:9}" + "".join(f"{error:8.1%}" for error in rms(found)))
    power, with_signal, with_truth = rms(rests).round(3)
    print(f"what is removed: its S2 is off by {power}")
    print(f"at |b| > 30 it correlates by {with_signal} with the result, and by {with_truth} with the truth")


PARTS = scalar, polarised
