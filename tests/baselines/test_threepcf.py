import itertools

import numpy as np
import pytest
from baselines.samples import holes, lognormal
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from skyscat import InputError, ThreePCF
from skyscat.baselines import threepcf


def counted(image, weights, edges, multipoles, periodic):
    """Go through the pairs of sides, one by one."""
    mean = np.average(image, weights=weights)
    field = weights * (image - mean) / np.sqrt(np.average((image - mean) ** 2, weights=weights))
    ranges = [range(-(n // 2), (n + 1) // 2) if periodic else range(1 - n, n) for n in image.shape]
    both = np.array([field, weights])
    if not periodic:
        both = np.pad(both, [(0, 0), *((0, n) for n in image.shape)])
    sides = [
        (b, np.arctan2(dy, dx), np.roll(both, (-dy, -dx), (1, 2)))
        for dy, dx in itertools.product(*ranges)
        for b in range(len(edges) - 1)
        if edges[b] <= np.sqrt(dy**2 + dx**2) < edges[b + 1]
    ]
    sums, counts = np.zeros((multipoles, *[len(edges) - 1] * 2), complex), np.zeros([len(edges) - 1] * 2)
    for (b1, angle1, end1), (b2, angle2, end2) in itertools.product(sides, repeat=2):
        product, weight = (both * end1 * end2).sum(axis=(1, 2))
        sums[:, b1, b2] += product * np.exp(-1j * np.arange(multipoles) * (angle1 - angle2))
        counts[b1, b2] += weight
    return sums / counts


@given(st.integers(5, 9), st.integers(6, 10), st.booleans(), st.booleans())
def test_equals_a_count_of_triangles(height, width, periodic, masked):
    image, edges = lognormal((height, width)), [1, 2, 3, 5.5]
    weights = (
        np.random.default_rng(0).uniform(-0.3, 0.9, image.shape).clip(0) if masked else np.ones_like(image)
    )
    weights[weights < 1 / 8] = 0  # fainter pixels may be hidden before any descriptor sees them
    zeta = ThreePCF(edges, 4, periodic=periodic)(image, mask=weights).zeta
    assert_allclose(zeta, counted(image, weights, edges, 5, periodic), atol=1e-6)


def test_a_wide_image_and_filters_that_are_not_kept(monkeypatch):
    monkeypatch.setattr(threepcf, "_CACHED_BYTES", 0)
    image, mask = lognormal((22, 37)), holes((22, 37), 3, 4)
    assert_allclose(
        ThreePCF([1, 2, 4], 9)(image, mask=mask).zeta, counted(image, mask, [1, 2, 4], 10, False), atol=1e-6
    )


def test_the_papers_count_and_both_kinds_of_features():
    image, descriptor = lognormal((256, 256)), ThreePCF(2 ** np.arange(9), 9, periodic=True)
    coefficients = descriptor(image).flatten()
    assert coefficients.shape == (360,)
    assert np.array_equal(descriptor.transform(image), coefficients.real)
    assert np.array_equal(descriptor.set_params(features="modulus").transform(image), abs(coefficients))


def test_a_mirror_conjugates_and_a_quarter_turn_changes_nothing():
    image, descriptor = lognormal((30, 41)), ThreePCF([1, 2, 4, 8])
    zeta = descriptor(image).zeta
    assert abs(zeta.imag).max() > 1e-3
    assert_allclose(descriptor(image[::-1]).zeta, zeta.conj(), atol=1e-6)
    assert_allclose(descriptor(np.rot90(image)).zeta, zeta, atol=1e-6)


def test_bins_without_triangles():
    image, mask = lognormal((32, 32)), np.zeros((32, 32))
    mask[4:8, 4:8] = 1
    descriptor = ThreePCF([1, 2, 8, 16], 2)
    result = descriptor(image, mask=mask)
    assert np.isfinite(result.zeta[:, :2, :2]).all()
    assert np.isnan(result.zeta[:, 2]).all() and not result.coverage[2].any()
    assert "NaN where" in repr(result)
    assert np.isfinite(descriptor.fit_transform(image, mask=mask)).all()
    with pytest.raises(InputError, match="from 64 to 128 apart"):
        ThreePCF([1, 64, 128])(image)
