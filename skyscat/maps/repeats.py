"""What a value that repeats exactly can mean: fill, which stands where nothing was seen, or data.

One rule serves any value in any field. It asks whether the value forms regions that chance would not make,
whether the field fades into them or is cut off, and whether the field could take that value by itself.
`benchmarks/measured/fill.py` counts each outcome on kinds of map that the constants were not chosen on.
"""

import enum
import functools
import math

import numpy as np

from skyscat.arrays import Array
from skyscat.maps.grid import Grid
from skyscat.sphere import healpix

_REACH = 7  # pixels from a rim to the field proper: few, so that small islands of data have some
_SAMPLE = 256  # places on the rim: a median over them is known to a tenth of their scatter
_BLOCK = 16  # values: a block that should hold so many is empty by chance once in ten million
_COMMON = 64  # a value is common if most blocks of so many pixels hold it. To lose a rarer one costs under 4%
_PILED = 10  # times the count of the nearest other values
_CLUMPED = 4  # times its share, with which a value follows itself in holes. In clustered counts it is 2
# The distance from the value at a line's first pixel over its second, and at its second over its last. Each
# is 1 at a cut, and about 0.55 where a random walk is clipped. A partly covered edge lowers only the former.
_FADES = 0.75
_RIM_SCATTER = 1.5  # of the logarithm of such a ratio along one line, in white noise
_RISING = 0.65  # of the lines; at a cut it is a half, to within 0.04
_STEEP = 0.25  # the first over the last, even on few lines. A cut through noise gives less on one in six
_MARKERS = 8  # more than a survey has. Beyond them, each patch has a value of its own


class Meaning(enum.StrEnum):
    """What one map shows a value to be."""

    FILL = "fill"
    DATA = "data"  # in regions, into which the field fades
    SCATTERED = "scattered data"  # which says nothing of what a region would be
    UNCLEAR = "unclear"
    MIXED = "mixed"  # fill in its regions, and perhaps data elsewhere


def meanings(values: Array, grid: Grid) -> dict[float, Meaning]:
    """Judge the values that repeat in one whole field, NESTED, with NaN where it is not seen.

    Those that cannot matter are left out. Each that may be fill is set aside before the rest are judged.
    """
    ordered = np.sort(values, None)
    ordered = ordered[: ordered.searchsorted(ordered.dtype.type(np.nan))]
    aside: dict[float, Meaning] = {}
    while len(aside) <= _MARKERS:
        kept: dict[float, Meaning] = {}
        for value in _candidates(values, ordered):
            repeat = _Repeat(values, ordered, grid, value)
            meaning = repeat.meaning()
            if meaning in (Meaning.FILL, Meaning.UNCLEAR):
                aside[value] = meaning
                values, ordered = np.where(repeat.holds, np.nan, values), np.concatenate(repeat.sides)
                break
            if meaning:
                kept[value] = meaning
        else:
            return kept | aside
    return aside | {value: Meaning.UNCLEAR}


def _candidates(values: Array, ordered: Array) -> list[float]:
    """List what could be fill: the extremes, which may hide an end of the range, the commonest run, and 0."""
    flat = values.reshape(-1)
    levels, counts = np.unique(flat[_thinned(np.flatnonzero(flat[1:] == flat[:-1]))], return_counts=True)
    commonest = levels[counts == counts.max(initial=0)][:1]
    likely = (*ordered[:1], *ordered[-1:], *commonest, 0)
    return list(dict.fromkeys(float(value) + 0 for value in likely))  # the sum turns -0 into 0


def _thinned(array: Array) -> Array:
    return array[:: len(array) // _SAMPLE + 1]


class _Repeat:
    """One value of a field, and the evidence on it. `ordered` holds the seen values, sorted."""

    def __init__(self, values: Array, ordered: Array, grid: Grid, value: float) -> None:
        self.values, self.ordered, self.grid, self.value = values, ordered, grid, ordered.dtype.type(value)
        start, stop = self._span(self.value)
        self.count, self.sides = stop - start, (ordered[:start], ordered[stop:])
        self.overall_share = self.count / max(len(ordered), 1)
        self.is_inside = all(map(len, self.sides))
        # The least and the greatest of the other values, with those next to this one.
        self.bounds = np.array([side[end] for side in self.sides if len(side) for end in (0, -1)], float)
        self.gap = float(abs(self.bounds - value).min(initial=np.inf))  # to the nearest other value
        self.is_apart = bool(len(self.bounds)) and self.gap > np.ptp(self.bounds)

    def _span(self, level: float) -> tuple[int, int]:
        return int(self.ordered.searchsorted(level)), int(self.ordered.searchsorted(level, "right"))

    def meaning(self) -> Meaning | None:
        """Apply the rule. None means that the value is too rare to matter."""
        if self.count < 2 or len(set(self.bounds)) < 2:  # or no field would be left
            return None
        if self.is_peak:
            return None
        if self.is_apart:
            return Meaning.FILL if self.share <= 1 / 2 else Meaning.UNCLEAR  # a few sources of like flux
        if self.is_inside and self.count <= max(self.nearest_count, _PILED):  # a level of a rounded field
            return None
        if self.has_regions:
            return self._meaning_of_regions()
        if self.is_piled and self.is_sudden:
            return Meaning.FILL
        if self.is_stray and not self.fades:
            # A mean over no galaxies is fill, and a sum over none is data. If they are rare, either will do.
            return Meaning.UNCLEAR if self.share else Meaning.FILL
        return Meaning.SCATTERED if self.share else None

    @property
    def is_peak(self) -> bool:
        """Whether the value continues the field's range, as where it was clipped, or tops a bright source.

        Counts and their overdensity end at 0 and -1, where a partly covered edge would pass for that.
        """
        if self.is_inside or self.value in (0, -1) or self.nearest_count > _PILED or not len(self.lines):
            return False
        others, rim = max(self.sides, key=len), np.median(abs(self.lines[:, 0]))
        leans = rim < abs(others[[len(others) // 4, -len(others) // 4]] - self.value).min()  # past a quartile
        if self.is_apart:
            return bool(leans and self.count <= _PILED)
        return bool(self.gap < _STEEP * rim and (leans or not self.has_regions))

    def _meaning_of_regions(self) -> Meaning:
        if not len(self.lines):
            return Meaning.UNCLEAR
        first, second = abs(self.lines[:, :2]).T
        is_flat = np.mean(first == second) > 1 / 2  # as in a field that was rounded or enlarged
        if (is_flat or self.is_inside) and np.median(first) <= self.gap and not self.has_odd_sign:
            return Meaning.DATA
        if is_flat:
            return Meaning.UNCLEAR if self.is_piled or self.has_odd_sign else Meaning.DATA
        if self.fades:
            return Meaning.DATA
        if self.profiles.size and self.rises:
            return Meaning.UNCLEAR
        if self.share and not (self.is_stray or (self.is_piled and self.is_sudden)):
            return Meaning.MIXED
        return Meaning.FILL if self.profiles.size else Meaning.UNCLEAR

    @functools.cached_property
    def profiles(self) -> Array:
        """``[3, line]``: how far the first, second and last pixel lie from the value, on unbroken lines."""
        lines = abs(self.lines)
        return np.asarray(lines[(lines > 0).all(axis=1)][:, [0, 1, -1]].T)

    @property
    def fades(self) -> bool:
        """Whether the field comes down to the value gradually, on too many lines for chance."""
        first, second, last = self.profiles
        if not len(first) or np.median(first / last) > math.exp(-3 * _RIM_SCATTER / math.sqrt(len(first))):
            return False
        return bool(max(np.median(first / second), np.median(second / last)) < _FADES)

    @property
    def rises(self) -> bool:
        """Whether the field starts from its least, as at a threshold or at an edge that is partly covered."""
        first, second, last = self.profiles - self.gap
        is_gradual = np.median(first) < _FADES * np.median(second) and np.mean(first < last) > _RISING
        return bool(is_gradual or np.median(self.profiles[0] / self.profiles[2]) < _STEEP)

    @functools.cached_property
    def holds(self) -> Array:
        """Where the value is."""
        return np.asarray(self.values == self.value)

    @functools.cached_property
    def nearest_count(self) -> int:
        """The number of pixels that hold the nearest other values."""
        nearest = set(self.bounds[abs(self.bounds - self.value) == self.gap].astype(self.ordered.dtype))
        return sum(stop - start for start, stop in map(self._span, nearest))

    @property
    def is_piled(self) -> bool:
        """Whether the value is far more frequent than that."""
        return self.count > _PILED * self.nearest_count

    @property
    def has_odd_sign(self) -> bool:
        """Whether no other value has its sign. In counts less their mean, that takes a share over 1 / e."""
        return bool(self.value and (self.value * self.bounds <= 0).all() and self.share < 1 / 3)

    @property
    def is_stray(self) -> bool:
        """Whether neither clipping nor counting gives it, since those pile up at an end, and stop at zero."""
        if self.is_piled:
            return self.is_inside or self.has_odd_sign
        return 0 in self.bounds and self.has_odd_sign

    @functools.cached_property
    def is_sudden(self) -> bool:
        """Whether the field beside the value is too steady to fall to it as often as it does.

        Counts of mean m, weighted or not, are zero in a share exp(-m). The others have a squared ratio of
        level to noise under m + 4, unless most are zero. Twice that is beyond doubt.
        """
        near, far = self.lines[:, :-1], self.lines[:, 1:]
        pairs = (abs(near) > 0) & (abs(far) > 0)
        steps = (far - near)[pairs] / (abs(far) + abs(near))[pairs]
        noise = 2 * np.sum(steps**2)  # the variance over the squared level, summed over the pairs
        mean = -math.log(self.share or self.overall_share)
        return self.share <= 1 / 2 and 2 * (mean + 4) * noise < len(steps)

    def _counts(self, size: int) -> tuple[Array, Array]:
        """Count the value, and the others, in compact blocks of about `size` pixels that are half seen."""
        side = round(size ** (1 / self.holds.ndim))
        counts = np.stack([self.holds, self.values == self.values]).view(np.uint8)
        narrow = np.min_scalar_type(2 * side**self.holds.ndim)  # sums of bytes in bytes are ten times quicker
        for axis, length in enumerate(self.holds.shape, 1):
            counts = np.add.reduceat(counts, np.arange(0, length, side), axis, narrow)
        own, seen = counts[:, 2 * counts[1] >= counts[1].max()]
        return own, seen - own

    @functools.cached_property
    def share(self) -> float:
        """The share of the pixels that hold the value away from its regions, or 0 if it is not common."""
        own, others = self._counts(_COMMON)
        return float(np.median((own / (own + others))[others > 0])) if others.any() else 0.0

    @functools.cached_property
    def has_regions(self) -> bool:
        """Whether the value covers whole blocks, or lies in clumps, as chance would not have it."""
        _, others = self._counts(4 ** round(math.log(_BLOCK / (1 - self.share), 4)))
        empty, nearly = np.count_nonzero(others == 0), np.count_nonzero((others == 1) | (others == 2))
        if empty > nearly:  # sparse data leave more blocks nearly empty than empty, however they cluster
            return True
        rows = (np.moveaxis(self.holds, axis, 0) for axis in range(self.holds.ndim))
        follows = (np.count_nonzero(each[1:] & each[:-1]) / self.count for each in rows)
        return bool(self.is_piled and max(follows) > max(1 / 3, _CLUMPED * self.overall_share))

    @functools.cached_property
    def lines(self) -> Array:
        """``[line, _REACH]``: the field less the value, along lines that start at the value's rim."""
        return deep if self.has_regions and len(deep := self._lines_after(2)) else self._lines_after(1)

    def _lines_after(self, behind: int) -> Array:
        """Give those that have so many pixels of the value behind them."""
        ends = np.concatenate(
            [_ends_of_runs(self.holds, axis, 2 * behind - 1) for axis in range(self.holds.ndim)]
        )
        if self.grid.nside and self.grid.pixels is None and len(ends) < math.isqrt(_SAMPLE):
            rings = healpix.reorder(self.holds, to_nest=False)  # which cross the edges of large NESTED cells
            ends = healpix.ring_to_nest(self.grid.nside, _ends_of_runs(rings, 0, 1))
        places = _lines_through(_thinned(ends), self.grid, self.holds.shape)
        lines = np.where(places >= 0, self.values.flat[places], np.nan).astype(float) - self.value
        windows = np.lib.stride_tricks.sliding_window_view(lines, behind + _REACH, axis=-1)
        leaves = (windows[..., :behind] == 0).all(axis=-1) & (abs(windows[..., behind]) > 0)
        return np.asarray(windows[leaves][:, behind:])


def _ends_of_runs(flags: Array, axis: int, length: int) -> Array:
    """Give the flat places at which runs of at least so many flags begin or end along an axis."""
    rows = np.moveaxis(flags, axis, -1)
    *rest, changes = np.nonzero(rows[..., 1:] != rows[..., :-1])
    starts = rows[*rest, changes + 1]
    along = changes + starts + np.where(starts, 1, -1) * np.arange(length)[:, None]
    is_long = rows[*rest, along.clip(0, rows.shape[-1] - 1)].all(axis=0)
    rest.insert(axis, along[0])
    return np.asarray(np.ravel_multi_index(rest, flags.shape)[is_long])


def _lines_through(places: Array, grid: Grid, shape: tuple[int, ...]) -> Array:
    """Give ``[line, pixel]``: the flat places on both ways along each axis through some, or -1 if outside."""
    reach = _REACH + 2  # in NESTED order, a run may end a pixel or two from the rim
    if grid.nside:
        centres = places if grid.pixels is None else grid.pixels[places]
        lines = healpix.lines_through(grid.nside, centres, reach)
        lines = lines if grid.pixels is None else healpix.places(grid.pixels, lines)
    else:
        offsets = np.arange(-reach, reach + 1)
        each = []
        for axis, index in enumerate(np.unravel_index(places, shape)):
            along = index[:, None] + offsets
            line = places[:, None] + offsets * math.prod(shape[axis + 1 :])
            each.append(np.where((along >= 0) & (along < shape[axis]), line, -1))
        lines = np.concatenate(each)
    return np.r_[lines, lines[:, ::-1]]
