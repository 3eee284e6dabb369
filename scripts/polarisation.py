"""B over E, and the correlation of T with E, by scale: for dust and synchrotron, beside healpy's spectra.

python scripts/polarisation.py DUST_IQU.fits SYNCHROTRON_Q.fits SYNCHROTRON_U.fits FIGURE.png

On the whole sky, healpy's spectra are put through each scale's window, so the two should agree. Under
a Galactic cut, skyscat's own decoupled spectra are drawn beside the scattering covariances.
"""

import sys

import healpy as hp
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import skyscat

SCALES = 5
CUT = 20  # degrees of latitude
HEALPYS = ("TT", "EE", "BB", "TE")


def ratios(powers: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Give B over E and, if there is a T, its correlation with E."""
    found = {"B / E": powers["BB"] / powers["EE"]}
    if "TE" in powers:
        found["correlation of T with E"] = powers["TE"] / np.sqrt(powers["TT"] * powers["EE"])
    return found


def measured(fields: dict, mask: skyscat.SkyMap | None) -> tuple[skyscat.ChannelCoefficients, dict]:
    """Give the coefficients, and the ratios of their S2."""
    c = skyscat.ScatCov(scales=SCALES)(fields, mask=mask)
    found = {"B / E": c["B"].iso_mean().S2 / c["E"].iso_mean().S2}
    if "T" in fields:
        pair = c["T", "E"]
        found["correlation of T with E"] = pair.S2.mean(-1) / np.sqrt(pair.own_power.mean(-1).prod(axis=0))
    return c, found


def compare(name: str, fields: dict, panels: dict[str, Axes]) -> None:
    """Print and draw the ratios of one sky."""
    q, u = fields["P"].q, fields["P"].u
    pairs = HEALPYS if "T" in fields else ("EE", "BB")
    spectra = dict(zip(HEALPYS, hp.anafast([fields.get("T", q).ring(), q.ring(), u.ring()]), strict=False))
    ell = np.arange(3 * q.nside)
    c, whole = measured(fields, None)
    windowed = {p: c[tuple(p)].window(ell) @ ((2 * ell + 1) * spectra[p] / (4 * np.pi)) for p in pairs}
    mask = skyscat.galactic_cut(q, CUT, frame="galactic")
    _, cut = measured(fields, mask)
    bands = skyscat.AngularPowerSpectrum([4, 12, 24, 48, 96, 128])(fields, mask=mask)
    curves = {
        "whole sky: scattering": (c.multipoles, whole, "C0o-"),
        "whole sky: healpy, in the same windows": (c.multipoles, ratios(windowed), "kx"),
        f"|b| > {CUT}°: scattering": (c.multipoles, cut, "C1o-"),
        f"|b| > {CUT}°: spectra": (bands.l, ratios({p: bands[tuple(p)].power for p in pairs}), "C1s:"),
    }
    for title, axes in panels.items():
        print(f"{name}, {title}")
        for label, (multipoles, values, style) in curves.items():
            print(f"  {label:40}{values[title].round(3)} at l = {multipoles.round()}")
            axes.semilogx(multipoles, values[title], style, label=label)
        axes.set(title=f"{name}: {title}", xlabel="multipole", ylim=(0, None))


if __name__ == "__main__":
    dust, q_path, u_path, out = sys.argv[1:]
    figure = Figure(figsize=(12, 4), layout="constrained")
    first, second, third = figure.subplots(1, 3)
    compare("dust", skyscat.read_maps(dust), {"B / E": first, "correlation of T with E": second})
    synchrotron = skyscat.Spin2(*(skyscat.SkyMap(hp.read_map(path), nest=False) for path in (q_path, u_path)))
    compare("synchrotron", {"P": synchrotron}, {"B / E": third})
    figure.legend(*first.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(out, dpi=100)
