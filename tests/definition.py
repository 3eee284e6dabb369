"""The statistic on the sphere as its definition reads, in float64, with healpy and SciPy."""

import functools

import healpy as hp
import numpy as np
from scipy import sparse, special

U, V = np.indices((3, 3)).reshape(2, -1) - 1
NODES = np.exp(-(U**2 + V**2) + 1j * np.pi * U / np.sqrt(2))
NODES = (NODES - NODES.mean()) / abs(NODES - NODES.mean()).sum()


def local_axes(nside, pixels):
    theta, phi = hp.pix2ang(nside, pixels, nest=True)
    south = np.stack([np.cos(theta) * np.cos(phi), np.cos(theta) * np.sin(phi), -np.sin(theta)], axis=-1)
    east = np.stack([-np.sin(phi), np.cos(phi), 0 * phi], axis=-1)
    return theta, phi, hp.ang2vec(theta, phi), south, east


def _matrix(nside, columns, values):
    """Make a sparse matrix of ``[row, entry]``."""
    rows = np.indices(columns.shape)[0]
    return sparse.csr_array((values.ravel(), (rows.ravel(), columns.ravel())), (len(rows), 12 * nside**2))


def foscat_wavelet(nside, pixels, angle):
    """Give the rows of some NESTED pixels."""
    theta, phi, centre, south, east = (a[:, None] for a in local_axes(nside, pixels))
    turn = np.arctan2(V, U) + np.where(theta <= np.pi / 2 + 1e-12, 1, -1) * (angle - phi)
    arc = np.hypot(U, V)[:, None] * hp.nside2resol(nside)
    nodes = np.cos(arc) * centre + np.sin(arc) * (
        np.cos(turn)[..., None] * south + np.sin(turn)[..., None] * east
    )
    x, y, z = nodes.reshape(-1, 3).T
    taps, shares = hp.get_interp_weights(nside, np.arctan2(np.hypot(x, y), z), np.arctan2(y, x), nest=True)
    values = shares.T.reshape(len(pixels), 9, 4) * NODES[:, None]
    return _matrix(nside, taps.T.reshape(len(pixels), -1), values)


def nearest(nside, pixel, count=25):
    """Give a NESTED pixel's 25 nearest, with ties, and their places in pixels, as south + i east."""
    _, _, centre, south, east = local_axes(nside, np.array([pixel]))
    resolution = hp.nside2resol(nside)
    near = hp.query_disc(nside, centre[0], 4 * resolution, nest=True)
    vectors = np.transpose(hp.pix2vec(nside, near, nest=True))
    arc = 2 * np.arcsin(np.linalg.norm(vectors - centre, axis=1) / 2) / resolution
    kept = arc <= np.sort(arc)[count - 1] * (1 + 1e-9)
    return near[kept], (arc * np.exp(1j * np.arctan2(vectors @ east[0], vectors @ south[0])))[kept]


def sharp_wavelet(nside, pixel, angle, finest=True, width=0.9, envelope=1.4, carrier=2.1):
    """Give the taps and weights of one NESTED pixel, with every integral done on a grid of points."""
    near, place = nearest(nside, pixel)
    place = place * np.exp(-1j * angle)
    line, step = np.linspace(-7, 7, 29, retstep=True)
    points = (line[:, None] + 1j * line).ravel()
    wave = np.exp(1j * carrier * points.real)
    wave -= np.exp(-envelope * carrier**2 / 2) * (1 + 1j * carrier * points.real)
    morlet = wave * np.exp(-(abs(points) ** 2) / (2 * envelope)) * step**2 / (2 * np.pi * envelope)

    def covariance(a, b):
        return np.exp(-(abs(a[:, None] - b) ** 2) / (2 * width**2))

    def quadratics(z):
        return np.stack([z.real**a * z.imag**b for a in range(3) for b in range(3 - a)])

    exact = quadratics(place)
    system = np.block(
        [[covariance(place, place) + 1e-6 * np.eye(len(place)), exact.T], [exact, np.zeros((6, 6))]]
    )
    weights = np.linalg.solve(system, np.r_[covariance(place, points) @ morlet, quadratics(points) @ morlet])[
        :-6
    ]
    more, its_place = nearest(nside, pixel, 32)
    its_place = its_place * np.exp(-1j * angle)
    opposite = abs(its_place[:, None] + place) <= 0.25
    if opposite.any(axis=0).all():
        weights = ((more[:, None] == near) @ weights + opposite @ weights.conj()) / 2
        near, place = more, its_place

    k = (np.arange(100) + 0.5) / 100 * np.sqrt(3 * np.pi) * (1 if finest else 2)
    density = k**-2 * np.exp(-(k**2) * (0 if finest else 0.245 * 4 / 3))
    of_weights = (special.j0(abs(place[:, None] - place)[..., None] * k) - 1) @ density
    vectors = k[:, None] * np.exp(1j * np.pi * np.arange(16) / 16)
    along, across = (np.exp(1j * part[..., None] * line) for part in (vectors.real, vectors.imag))
    parts = []
    for part in (np.real, np.imag):
        response = ((along @ part(morlet).reshape(len(line), -1)) * across).sum(axis=-1)
        wanted = density @ (abs(response) ** 2).mean(axis=1)
        parts.append(part(weights) * np.sqrt(wanted / (part(weights) @ of_weights @ part(weights))))
    return near, parts[0] + 1j * parts[1]


def uniform_wavelet(nside, pixel, angle, width=0.9, blur=0.35):
    """Give the taps and weights of one NESTED pixel: constrained kriging, then a gain."""
    near, place = nearest(nside, pixel)
    nodes, apart = (U + 1j * V) * np.exp(1j * angle), abs(place[:, None] - place)
    spread = width**2 + blur
    target = width**2 / spread * np.exp(-(abs(place[:, None] - nodes) ** 2) / (2 * spread)) @ NODES
    exact = np.stack([np.ones(len(place)), place.real, place.imag])
    covariance = np.exp(-(apart**2) / (2 * width**2)) + 1e-6 * np.eye(len(place))
    system = np.block([[covariance, exact.T], [exact, np.zeros((3, 3))]])
    weights = np.linalg.solve(system, np.r_[target, 0, nodes.real @ NODES, nodes.imag @ NODES])[:-3]

    k = (np.arange(400) + 0.5) / 400 * np.sqrt(3 * np.pi)

    def variance(values, distances, damping):
        return values @ (special.j0(distances[..., None] * k) @ (damping / k)) @ values

    parts = []
    for part in (np.real, np.imag):
        wanted = variance(part(NODES), abs(nodes[:, None] - nodes), np.exp(-blur * k**2))
        parts.append(part(weights) * np.sqrt(wanted / variance(part(weights), apart, 1)))
    return near, parts[0] + 1j * parts[1]


def down(nside, coarse, wavelet="foscat"):
    """Give the rows of some NESTED pixels of half the nside."""
    parents = np.vstack([coarse, hp.get_all_neighbours(nside // 2, coarse, nest=True)]).T
    exists = (parents >= 0).repeat(4, axis=1)
    for column in range(1, 9):
        parents[:, column] = np.where(parents[:, column] < 0, parents[:, column - 1], parents[:, column])
    children = (4 * parents[..., None] + np.arange(4)).reshape(len(coarse), -1)
    fine, centre = hp.pix2vec(nside, children, nest=True), hp.pix2vec(nside // 2, coarse[:, None], nest=True)
    arc = 2 * np.arcsin(np.linalg.norm(np.subtract(fine, centre), axis=0) / 2)
    weights = np.exp(-2 * (arc / hp.nside2resol(nside // 2)) ** 2)
    if wavelet == "sharp":  # the least change, in relative terms, that gives the moments
        _, _, _, south, east = local_axes(nside // 2, coarse)
        bearing = np.arctan2(*(np.einsum("xpt,px->pt", fine, axis) for axis in (east, south)))
        for row, z in enumerate(arc / hp.nside2resol(nside // 2) * np.exp(1j * bearing)):
            powers = np.stack([z.real**a * z.imag**b for a in range(3) for b in range(3 - a)])
            root = np.sqrt(weights[row] * exists[row])
            weights[row] = root * np.linalg.lstsq(powers * root, [1, 0, 0.245, 0, 0, 0.245])[0]
    return _matrix(nside, children, weights / weights.sum(axis=1, keepdims=True))


@functools.cache
def _wavelets(nside, orientations, wavelet, finest):
    pixels, angles = np.arange(12 * nside**2), np.arange(orientations) * np.pi / orientations
    if wavelet == "foscat":
        return [foscat_wavelet(nside, pixels, angle) for angle in angles]
    matrices = np.zeros((orientations, len(pixels), len(pixels)), complex)
    for l, pixel in np.ndindex(matrices.shape[:2]):
        if wavelet == "sharp":
            taps, weights = sharp_wavelet(nside, pixel, angles[l], finest)
        else:
            taps, weights = uniform_wavelet(nside, pixel, angles[l])
        matrices[l, pixel, taps] = weights
    return matrices


def root(z):
    return np.sign(z.real) * np.sqrt(abs(z.real))


def statistics(x, y=None, *, orientations=4, scales, wavelet="foscat", cells=None):
    """Give S1 to S4 of NESTED maps, by name."""
    nside, fields = hp.npix2nside(len(x)), [x, x if y is None else y]
    moduli, out = [[], []], {name: [] for name in ("S1", "S2", "S3", "S3P", "S4")}

    def mean(values):
        return values.reshape(*values.shape[:-1], 12 * cells**2 if cells else 1, -1).mean(axis=-1)

    for j3 in range(scales):
        psi = _wavelets(nside >> j3, orientations, wavelet, j3 == 0)
        w = [np.array([p @ field for p in psi]) for field in fields]
        for side in range(2):
            moduli[side].append(abs(w[side]))
        v = [[np.array([[p @ m for p in psi] for m in scale]) for scale in side] for side in moduli]
        out["S1"].append(mean(root(w[0] * w[1].conj())))
        out["S2"].append(mean(w[0] * w[1].conj()).real)
        for j2 in range(j3 + 1):
            out["S3"].append(mean(w[0] * v[1][j2].conj()))
            out["S3P"].append(mean(w[1] * v[0][j2].conj()))
            out["S4"] += [mean(v[0][j1] * v[1][j2][:, None].conj()) for j1 in range(j2 + 1)]
        if j3 + 1 < scales:
            coarser = down(nside >> j3, np.arange(len(fields[0]) // 4), wavelet)
            fields = [coarser @ field for field in fields]
            moduli = [[(coarser @ m.T).T for m in side] for side in moduli]
    if y is None:
        del out["S3P"]
    return {
        name: np.moveaxis(np.array(rows), -1, 0)[slice(None) if cells else 0] for name, rows in out.items()
    }
