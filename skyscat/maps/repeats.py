"""What a value that repeats exactly can mean: fill, which stands where nothing was seen, or data.

One rule serves any value in any field. It asks whether the value forms regions that chance would not make,
whether the field fades into them or is cut off, and whether the field could take that value by itself.
`benchmarks/fill.py` gives its rate of each outcome on kinds of map that the constants were not chosen on.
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
    found: dict[float, Meaning] = {}
    for value in _candidates(values):
        repeat = _Repeat(values, grid, value)
        meaning = repeat.meaning()
        if meaning in (Meaning.FILL, Meaning.UNCLEAR):
            return meanings(repeat.others, grid) | {value: meaning}
        if meaning:
            found[value] = meaning
    return found


def _candidates(values: Array) -> list[float]:
    """List what could be fill: the extremes, zero, and the value that most often follows itself."""
    flat = values.reshape(-1)
    levels, counts = np.unique(_thinned(flat[1:][flat[1:] == flat[:-1]]), return_counts=True)
    commonest = levels[counts == counts.max(initial=0)][:1]
    likely = (*commonest, np.fmin.reduce(flat), np.fmax.reduce(flat), 0)
    return list(dict.fromkeys(float(value) + 0 for value in likely))  # the sum turns -0 into 0


def _thinned(array: Array) -> Array:
    return array[:: len(array) // _SAMPLE + 1]


class _Repeat:
    """One value of a field, and the evidence on it."""

    def __init__(self, values: Array, grid: Grid, value: float) -> None:
        self.values, self.grid, self.value = values, grid, value
        self.holds = values == value
        self.count = int(np.count_nonzero(self.holds))

    def meaning(self) -> Meaning | None:
        """Apply the rule. None means that the value is too rare to matter."""
        if self.count < 2 or self.other_range[0] >= self.other_range[1]:  # or no field would be left
            return None
        if self.is_apart:
            return Meaning.FILL if self.share <= 1 / 2 else Meaning.UNCLEAR  # a few sources of like flux
        if self.is_inside and self.count <= self.nearest_count:  # one level of a rounded field
            return None
        if self.has_regions:
            return self._meaning_of_regions()
        if self.is_piled and self.is_sudden:
            return Meaning.FILL
        if self.is_piled and self.is_inside and not self.fades:
            # A mean over no galaxies is fill, and a sum over none is data. If they are rare, either will do.
            return Meaning.UNCLEAR if self.share else Meaning.FILL
        return Meaning.SCATTERED if self.share else None

    def _meaning_of_regions(self) -> Meaning:
        if not len(self.lines):
            return Meaning.UNCLEAR
        first, second = abs(self.lines[:, :2]).T
        is_flat = np.mean(first == second) > 1 / 2  # as in a field that was rounded or enlarged
        if (is_flat or self.is_inside) and np.median(first) <= self.gap:
            return Meaning.DATA
        if is_flat:
            return Meaning.UNCLEAR if self.is_piled else Meaning.DATA
        if self.fades:
            return Meaning.DATA
        if self.profiles.size and self.rises:
            return Meaning.UNCLEAR
        is_foreign = self.is_piled and (self.is_inside or self.is_sudden)
        if self.share and not is_foreign:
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
        return bool(np.median(first) < _FADES * np.median(second) and np.mean(first < last) > _RISING)

    @functools.cached_property
    def others(self) -> Array:
        """The field without the value."""
        return np.where(self.holds, np.nan, self.values)

    @functools.cached_property
    def other_range(self) -> tuple[float, float]:
        """The least and the greatest of the other values."""
        low = np.fmin.reduce(self.others, None, initial=np.inf)
        return float(low), float(np.fmax.reduce(self.others, None, initial=-np.inf))

    @property
    def is_inside(self) -> bool:
        """Whether the field lies on both sides of the value. Clipping and counting pile up only at an end."""
        return self.other_range[0] < self.value < self.other_range[1]

    @functools.cached_property
    def gap(self) -> float:
        """The distance to the nearest other value."""
        if self.is_inside:
            return float(np.fmin.reduce(abs(self.others - self.value), None))
        return float(abs(np.array(self.other_range, self.values.dtype) - self.value).min())

    @property
    def is_apart(self) -> bool:
        """Whether that is greater than the whole range of the others."""
        return not self.is_inside and self.gap > self.other_range[1] - self.other_range[0]

    @functools.cached_property
    def nearest_count(self) -> int:
        """The number of pixels at that distance."""
        return int(np.count_nonzero(abs(self.others - self.value) <= self.gap)) or 1

    @property
    def is_piled(self) -> bool:
        """Whether the value is far more frequent than that."""
        return self.count > _PILED * self.nearest_count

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

    @functools.cached_property
    def overall_share(self) -> float:
        """The share of the seen pixels that hold the value."""
        return self.count / np.count_nonzero(~np.isnan(self.values))

    def _counts(self, size: int) -> tuple[Array, Array]:
        """Count the value, and the others, in compact blocks of about `size` pixels that are half seen."""
        side = round(size ** (1 / self.holds.ndim))
        counts = np.stack([self.holds, ~np.isnan(self.others)]).view(np.uint8)
        for axis, length in enumerate(self.holds.shape, 1):
            counts = np.add.reduceat(counts, np.arange(0, length, side), axis, np.int32)
        seen = counts.sum(axis=0)
        own, others = counts[:, 2 * seen >= seen.max()]
        return own, others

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
        flat = self.holds.reshape(-1)
        follows = int(np.count_nonzero(flat[1:] & flat[:-1])) / self.count
        return follows > max(1 / 3, _CLUMPED * self.overall_share) and self.is_piled

    @functools.cached_property
    def lines(self) -> Array:
        """``[line, _REACH]``: the field less the value, along lines that start at the value's rim."""
        behind = 2 if self.has_regions else 1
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
