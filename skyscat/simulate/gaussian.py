"""Gaussian skies with the spectra of the observed part of a given one."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError, check_count
from skyscat.maps.fields import Field
from skyscat.maps.fill import Fill, Missing
from skyscat.maps.skymap import SkyMap, Spin2, maps_of
from skyscat.pipeline import FieldLike, MaskLike, as_field
from skyscat.pipeline.outputs import with_components
from skyscat.scattering.channels import ChannelCoefficients
from skyscat.scattering.coefficients import Coefficients
from skyscat.scattering.scatcov import ScatCov
from skyscat.simulate.depth import Depths
from skyscat.simulate.noise import Noise, rows_of, shot_noise, stated_noise
from skyscat.simulate.spectra import Seed, Spectra, fit_spectra, gains_between
from skyscat.sphere import harmonics, healpix
from skyscat.work import memory
from skyscat.work.threads import blockwise, one_blas_thread

Sky = SkyMap | Spin2 | Mapping[str, SkyMap | Spin2]

_LEAST_NSIDE = 4  # the noise is read from blocks of 16 pixels
_LEAST_OBSERVED = 32  # pixels, for a spectrum
_LEAST_WEIGHT = 10  # in pixels, behind a scale whose S2 is worth matching
_DOUBT = 2  # a bias counts in so far as its square exceeds this many times its variance
_CHECKS = 8  # the last draws of a fit, which also measure what the mask does to S2
_SURROGATE_ROUNDS = 3  # of matching one draw's own S2, which then agrees to a few percent
_STEPS = 20  # of matching S2: the windows overlap, so each step removes only part of the difference
_NOISIEST = 4  # in variance, over the median: such pixels would drown the signal in the fit of the spectra
_BYTES = 200  # that a fit takes for each pixel of a channel


def _rounds(nside: int, *, tilted: bool) -> tuple[int, ...]:
    """Give the number of draws in each round of fitting the bands.

    They leave an error of 0.2 to 0.4 of the sky's own cosmic scatter in each octave of l, as
    `benchmarks/measured significance` shows in its part `fits`.
    """
    if nside <= 32:  # draws cost next to nothing
        return 2, 2, 2, 2, 4, 8, 16
    if nside >= 512 and tilted:  # one draw measures most bands to 1%, and the tilt sets their level
        return 1, 1, 1
    return 1, 1, 1, 1, 2, 4, 8


class _Scales:
    """The S2 of each well-observed scale, as ``[scale, channel, channel]``: measured, or from spectra."""

    def __init__(self, field: Field, values: Array) -> None:
        self.field = field
        c = self._coefficients(values)
        counts = (c.sky_fraction * c.settings.pixel_counts).reshape(-1, c.settings.scales)
        self.observed = self._power(c)
        self.used = (counts.min(axis=0) >= _LEAST_WEIGHT) & np.isfinite(self.observed).all(axis=(1, 2))
        self.observed = self.observed[self.used]
        self.multipoles = c.multipoles[self.used]
        l = np.arange(math.isqrt(field.grid.shape[0]))  # as many modes as pixels
        self.windows = c.window(l)[self.used] * (2 * l + 1) / (4 * np.pi)

    def expected(self, spectra: Spectra) -> Array:
        """Give the mean over full skies."""
        limited, beyond = np.split(self.windows, [len(spectra.power)], axis=1)
        return np.asarray(
            np.tensordot(limited, spectra.power, 1) + beyond.sum(axis=1)[:, None, None] * spectra.noise
        )

    def matched(self, spectra: Spectra, bias: Array | None = None) -> Spectra:
        """Tilt spectra until they give the observed S2, if a mask multiplies it by ``[scale, channel]``."""
        wanted = self.observed if bias is None else self.observed / np.sqrt(bias[:, None] * bias[..., None])
        for _ in range(_STEPS if len(wanted) else 0):
            gains = gains_between(self.expected(spectra), wanted)
            spectra = spectra.scaled(self.multipoles[::-1], gains[::-1])
            spectra = spectra.with_noise(gains[0] @ spectra.noise @ gains[0].T)
        return spectra

    def bias(self, spectra: Spectra, values: Array) -> Array:
        """Give ``[scale, channel]``: the S2 of one draw over the mean of full skies."""
        found = self._power(self._coefficients(values))[self.used].diagonal(axis1=1, axis2=2)
        expected = self.expected(spectra).diagonal(axis1=1, axis2=2)
        return np.divide(found, expected, out=np.ones_like(found), where=(found > 0) & (expected > 0))

    def _coefficients(self, values: Array) -> Coefficients | ChannelCoefficients:
        return ScatCov().measure(with_components(self.field, values))

    def _power(self, c: Coefficients | ChannelCoefficients) -> Array:
        if isinstance(c, Coefficients):
            return np.asarray(c.S2.mean(axis=-1)[:, None, None])
        return np.transpose([[c[a, b].S2.mean(axis=-1) for a in c.channels] for b in c.channels])


def _evident(biases: Array) -> Array:
    """Average the biases of some draws, but shrink to one whatever their own scatter could explain."""
    mean = biases.mean(axis=0)
    variance = biases.var(axis=0, ddof=1) / len(biases) / mean**2
    excess = np.log(mean) ** 2 - _DOUBT * variance
    return np.asarray(mean ** np.divide(excess, np.log(mean) ** 2, out=np.zeros_like(mean), where=excess > 0))


class GaussianSkies:
    """The isotropic Gaussian skies that are most like one observed field.

    Their spectra take their shape from narrow bands of l. They are then tilted smoothly, until each
    scale's S2 under the field's mask is the field's own. That matters on a sky such as dust, whose
    power depends on just how its parts are weighted. Without `tilted`, the bands alone decide.
    So they do with `noise`, which each draw gets, and the spectra leave out.

    Attributes
    ----------
    field
        The observed one, in NESTED order, with its missing pixels in its weights.
    means, deviations
        ``[channel]``, of the observed part.
    spectra
        Those of the channels over their `deviations`.

    """

    @one_blas_thread()
    def __init__(self, field: Field, seed: Seed, *, tilted: bool = True, noise: Noise | None = None) -> None:
        spins = tuple(channel.spin for channel in field.channels for _ in channel.components)
        memory.require(_BYTES * len(spins) * field.grid.shape[0], "fitting the spectra", "use a lower nside")
        self.field = _observed_sky(field)
        random = np.random.default_rng(seed)
        values, weights = rows_of(self.field)
        nside = healpix.nside_of(weights.shape[1])
        if nside < _LEAST_NSIDE or np.count_nonzero(weights, axis=1).min() < _LEAST_OBSERVED:
            raise InputError(
                f"a spectrum needs at least nside {_LEAST_NSIDE} and {_LEAST_OBSERVED} observed pixels"
            )

        self._rings = harmonics.used_rings(healpix.reorder(weights > 0, to_nest=False))
        self._noise, self._typical = noise, np.zeros((len(values), 1))
        if noise:
            self._typical = np.ma.median(np.ma.array(noise.variances, mask=weights == 0), 1).data[:, None]
            weights = weights * (noise.variances <= _NOISIEST * self._typical)
        self._dtype = values.dtype
        self.means = np.average(values, axis=1, weights=weights.astype(float)) * np.equal(spins, 0)
        values = values - self.means[:, None]
        self.deviations = np.empty(len(values))
        for rows in harmonics.fields_of(spins):
            if not np.ptp(values[rows][weights[rows] > 0]):
                raise InputError("the observed part is constant, and so has no spectrum")
            self.deviations[rows] = math.sqrt(np.average(values[rows] ** 2, weights=weights[rows]))
        values /= self.deviations[:, None]

        tilted = tilted and not noise
        if tilted:
            self._scales = _Scales(self.field, values)
        rounds, biases = _rounds(nside, tilted=tilted), []
        draws_left = itertools.count(sum(rounds), -1)

        def draw(spectra: Spectra) -> Array:
            # Fixed amplitudes have the same mean power, and lack the scatter that a full sky would have.
            drawn = spectra.draw(random, self._rings, fixed=True)
            if tilted and next(draws_left) <= _CHECKS:
                biases.append(self._scales.bias(spectra, drawn))
            return drawn

        noises: Iterable[Array] = ()
        if noise:
            depth = (np.sqrt(noise.variances) / self.deviations[:, None]).astype(np.float32)
            noises = (depth * random.standard_normal(values.shape, np.float32) for _ in range(sum(rounds)))
        self.spectra = fit_spectra(values, weights, spins, rounds, draw, noises)
        if tilted:
            self.spectra = self._scales.matched(self.spectra, _evident(np.array(biases)))

    def draw(self, seed: Seed, *, whole: bool = True) -> Field:
        """Draw one sky, with the weights of the observed field. Unless `whole`, it is a sky only there."""
        random = np.random.default_rng(seed)
        # Counts are scaled to the total of the whole sky.
        whole = whole or bool(self._noise and self._noise.exposure is not None)
        values = self.in_units(self.spectra.draw(random, None if whole else self._rings))
        return with_components(self.field, self._noise.added(values, random) if self._noise else values)

    def even(self, random: np.random.Generator) -> Array:
        """Draw ``[channel, pixel]`` as the `spectra` do, with the median noise in every pixel."""
        signal = self.spectra.draw(random)
        return random.normal(signal, np.sqrt(self._typical) / self.deviations[:, None]).astype(signal.dtype)

    def surrogate(self, seed: int) -> Field:
        """Draw one sky of random phases, whose very own S2 under the mask is the observed field's."""
        spectra = self.spectra
        for _ in range(_SURROGATE_ROUNDS):
            values = spectra.draw(np.random.default_rng(seed), self._rings, fixed=True)
            spectra = self._scales.matched(spectra, self._scales.bias(spectra, values))
        values = spectra.draw(np.random.default_rng(seed), self._rings, fixed=True)
        values -= np.average(values[0], weights=self.field.scalar.weights)
        return with_components(self.field, self.in_units(values))

    def in_units(self, values: Array) -> Array:
        """Give ``[channel, pixel]`` the `deviations` and the `means`."""
        deviations, means = (column[:, None].astype(self._dtype) for column in (self.deviations, self.means))
        return blockwise(lambda block: block * deviations + means, values)


def _observed_sky(field: Field) -> Field:
    """Give one whole NESTED sky, whose weights are zero wherever a value is missing."""
    if field.batch_shape:
        raise InputError(f"this takes one sky and one mask, not a batch of shape {field.batch_shape}")
    field = field.whole().nested()
    channels = [dataclasses.replace(c, weights=c.footprint, tensors=()) for c in field.channels]
    return Field(field.grid, tuple(channels))


def _as_sky(field: Field) -> Sky:
    """Give a field in the form that users pass."""
    skies = maps_of(Field(dataclasses.replace(field.grid, origin=None), field.channels))
    return skies.get("", skies)


def gaussian_like(
    sky: FieldLike,
    mask: MaskLike = None,
    count: int = 1,
    seed: Seed = 0,
    *,
    noise: "Depths | None" = None,
    nest: bool | None = None,
    missing: Missing = None,
    keep_zeros: bool = False,
) -> list[Sky]:
    """Draw isotropic Gaussian skies with the mean and the spectra of the observed part of a sky.

    Under the same mask, their mean S2 is the sky's at each scale that is well measured.
    A map of counts gets Poisson counts of a Gaussian density.

    Parameters
    ----------
    sky
        A `SkyMap`, a path or an array; a `Spin2`; or a dict of them, whose cross spectra are kept too.
    mask
        Weights, as for `ScatCov`. No value under a zero affects the result.
    count
        The number of skies. A larger one with the same `seed` begins with the same skies.
    seed
        Anything that ``numpy.random.default_rng`` takes.
    noise
        A map of the noise's deviation in each pixel, or a dict of them by channel. Each draw is then
        a Gaussian signal plus such noise, and their sum has the sky's spectra.
    nest
        The ordering of bare arrays.
    missing, keep_zeros
        Values that mean unobserved, and whether all others are data. By default the sky tells.

    Returns
    -------
    list
        A `SkyMap`, a `Spin2` or a dict for each draw, in the sky's frame and unit. They cover the
        whole sphere.

    Raises
    ------
    InputError
        If the sky is a batch, is constant or has too few pixels, or the draws would not fit in memory.

    Examples
    --------
    >>> sky = skyscat.simulate.lognormal_sky(16, seed=0)
    >>> mask = skyscat.galactic_cut(sky, 20)
    >>> twins = skyscat.simulate.gaussian_like(sky, mask, count=50)
    >>> scat = skyscat.ScatCov(scales=1)
    >>> float((scat(twins, mask=mask).S2.mean() / scat(sky, mask=mask).S2.mean()).round(1))
    1.0

    """
    check_count("`count=`", count, 1)
    field = as_field(sky, "healpix", mask=mask, nest=nest, fill=Fill.of(missing, keep_zeros))
    size = sum(part.itemsize for c in field.channels for part in c.components) * field.grid.shape[0]
    memory.require(count * size, f"drawing {count} skies", "ask for fewer at a time")
    for_fit, *for_draws = np.random.default_rng(seed).spawn(1 + count)
    field = _observed_sky(field)
    own_noise = shot_noise(field) if noise is None else stated_noise(field, noise, nest, field)
    skies = GaussianSkies(field, for_fit, noise=own_noise)
    return [_as_sky(skies.draw(random)) for random in for_draws]


def phase_randomised(
    sky: SkyMap,
    *,
    mask: MaskLike = None,
    seed: Seed = None,
    missing: Missing = None,
    keep_zeros: bool = False,
) -> SkyMap:
    """Give a map with the power of the observed part of another, and random phases.

    A full sky keeps each of its harmonic amplitudes, and its power beyond the band limit
    3 nside - 1 comes back as noise beyond it. A part of the sky has no such amplitudes. It takes those
    of `gaussian_like`, adjusted so that the observed pixels keep their mean and each scale's S2.

    Parameters
    ----------
    sky
        Its missing pixels stay missing.
    mask
        Weights, as for `ScatCov`. Pixels of zero weight become missing.
    seed
        Anything that ``numpy.random.default_rng`` takes.
    missing, keep_zeros
        As for `gaussian_like`.

    Returns
    -------
    SkyMap
        In the same frame and unit.

    Examples
    --------
    >>> sky = skyscat.simulate.lognormal_sky(16, seed=0)
    >>> twin = skyscat.simulate.phase_randomised(sky, seed=1)
    >>> float((twin.values.std() / sky.values.std()).round(1))
    1.0

    """
    field = _observed_sky(as_field(sky, "healpix", mask=mask, fill=Fill.of(missing, keep_zeros)))
    random = np.random.default_rng(seed)
    weights = field.scalar.footprint
    if weights.min() < 1:
        twin = GaussianSkies(field, random).surrogate(int(random.integers(2**63)))
        values = np.where(weights > 0, twin.scalar.components[0], np.nan)
    else:
        values = _with_random_phases(field.scalar.components[0], random)
    return SkyMap(values, nest=True, frame=field.grid.frame, unit=field.scalar.unit)


def _with_random_phases(values: Array, random: np.random.Generator) -> Array:
    nside, level = healpix.nside_of(len(values)), values.mean(dtype=float)
    lmax = 3 * nside - 1
    alm = harmonics.least_squares(values - level, lmax)
    beyond = np.std(values - level - harmonics.synthesis(alm, nside, lmax))
    phases = np.exp(2j * np.pi * random.random(len(alm)))
    phases[: lmax + 1] = np.sign(phases[: lmax + 1].real)  # m = 0 is real
    noise = random.standard_normal(len(values))
    noise -= harmonics.synthesis(harmonics.least_squares(noise, lmax), nside, lmax)
    return np.asarray(level + harmonics.synthesis(alm * phases, nside, lmax) + noise * (beyond / noise.std()))
