"""The rows of features that a model is trained on, and their moments.

Rows are kept on disk and read in blocks, each rank holding its own, so that memory does not grow
with their number. Everything is fitted once for each fold's complement, and last for all rows:
these are the "sets".
"""

import dataclasses
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from skyscat.arrays import Array
from skyscat.work.bundles import as_bytes, from_bytes
from skyscat.work.ranks import World

COMMON = 0.8  # share of the training samples that must have a feature for it to be used
GOLDEN = (np.sqrt(5) - 1) / 2  # its multiples, less their whole parts, fill an interval most evenly

_BLOCK_BYTES = 2**20  # small enough for the processor's cache
_BLOCK_ROWS = 4096  # of an array that is already in memory
_DRAWS = 509  # a prime, so that no cell or copy always gets the same few

Columns = TypeVar("Columns", bound=NamedTuple)  # of arrays that have a row each, and whose first numbers them


class Block(NamedTuple):
    """Some rows: a number for each, unique among ranks; the sky behind it; and its features."""

    number: Array
    exposure: Array
    features: Array


class Spool:
    """Rows that are written once and read many times, in blocks, from a temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BLOCK_BYTES)  # noqa: SIM115
        self._width = 0

    def append(self, block: Block) -> None:
        """Add rows."""
        rows = np.column_stack(block).astype(np.float64)
        self._width = rows.shape[1]
        self._file.write(rows.tobytes())

    def __iter__(self) -> Iterator[Block]:
        self._file.seek(0)
        while self._width and (data := self._file.read(_BLOCK_BYTES // (8 * self._width) * 8 * self._width)):
            rows = np.frombuffer(data).reshape(-1, self._width)
            number, exposure = rows[:, :2].T
            yield Block(number.astype(np.int64), exposure, rows[:, 2:])

    def close(self) -> None:
        """Delete the file."""
        self._file.close()


def blocks_of(features: Array, exposure: Array | None = None) -> list[Block]:
    """Cut ``[sample, feature]`` into blocks. By default its rows are fully observed."""
    exposure = np.ones(len(features)) if exposure is None else exposure
    parts = np.array_split(np.arange(len(features)), len(features) // _BLOCK_ROWS + 1)
    return [Block(rows, exposure[rows], features[rows]) for rows in parts]


def finite_mean(values: Array) -> Array:
    """Average along the first axis, over what is finite. Gives NaN where nothing is."""
    finite = np.isfinite(values)
    count = finite.sum(axis=0)
    return values.sum(axis=0, where=finite) / np.where(count, count, np.nan)


def of_all(rows: Array, chosen: Array) -> Array:
    """Put `rows` in the `chosen` places, and NaN in the others."""
    filled = np.full((len(chosen), *rows.shape[1:]), np.nan)
    filled[chosen] = rows
    return filled


def by_pattern(usable: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the positions of the rows that have the same `usable` features, and which those are, if any."""
    packed = np.ascontiguousarray(np.packbits(usable, axis=1))
    patterns = packed.view(f"V{packed.shape[1]}")[:, 0]
    _, first, pattern = np.unique(patterns, return_index=True, return_inverse=True)
    for number, columns in enumerate(usable[first]):
        if columns.any():
            yield np.flatnonzero(pattern == number), columns


class Labelled(NamedTuple):
    """The rows of a `Block`, with the label, the group and the fold of each."""

    number: Array
    exposure: Array
    features: Array
    label: Array
    group: Array
    fold: Array


def gaussian_shifts(covariance: Array) -> Callable[[Array], Array]:
    """Give what turns the numbers of rows into draws from a Gaussian: the same, whichever rank holds them."""
    scale = np.sqrt(covariance.diagonal()).clip(1e-150)
    variances, axes = np.linalg.eigh(covariance / np.outer(scale, scale))
    root = (axes * np.sqrt(np.where(variances > 1e-9, variances, 0))) @ axes.T
    draws = np.random.default_rng(0).standard_normal((_DRAWS, len(root))) @ root * scale
    return lambda numbers: draws[numbers % _DRAWS]


@dataclass(frozen=True)
class Dataset:
    """One rank's rows, which can be read many times, and what all ranks know of the items behind them."""

    blocks: Callable[[], Iterable[Block]]
    width: int  # the number of features
    labels: Array  # of each item: a class's number, or a row of numbers
    groups: Array
    folds: Array  # -1 for an item without rows
    per_item: int = 1  # row n belongs to item n // per_item
    world: World = dataclasses.field(default_factory=World)
    copies: int = 1  # the rows of a sample, one for each instrument: row n has instrument n % copies

    @classmethod
    def in_memory(
        cls, features: Array, labels: Array, groups: Array, folds: Array, exposure: Array | None = None
    ) -> "Dataset":
        """Take ``[sample, feature]``, with one item for each sample."""
        blocks = blocks_of(features, exposure)
        return cls(lambda: blocks, features.shape[1], labels, groups, folds)

    @property
    def fold_count(self) -> int:
        """The number of folds."""
        return int(self.folds.max()) + 1

    def __iter__(self) -> Iterator[Labelled]:
        for block in self.blocks():
            item = block.number // self.per_item
            yield Labelled(*block, self.labels[item], self.groups[item], self.folds[item])

    def row_count(self) -> int:
        """Count the rows of all ranks."""
        return int(self.world.sum(np.array([sum(len(block.number) for block in self.blocks())]))[0])

    def complete(self) -> Iterator[Labelled]:
        """Yield the rows that have every feature."""
        for rows in self:
            yield where(rows, np.flatnonzero(np.isfinite(rows.features).all(axis=1)))

    def changed(self, change: Callable[[Block], Block]) -> "Dataset":
        """Give the rows of ``change(block)`` for each block."""
        return dataclasses.replace(self, blocks=lambda: map(change, self.blocks()))

    def copy(self, instrument: int) -> "Dataset":
        """Keep the rows of one instrument."""
        if self.copies == 1:
            return self
        return self.changed(lambda block: where(block, block.number % self.copies == instrument))

    def shifted(self, covariance: Array) -> "Dataset":
        """Move each row by a fixed draw from a Gaussian of this covariance."""
        shifts = gaussian_shifts(covariance)
        return self.changed(lambda block: block._replace(features=block.features + shifts(block.number)))

    def as_one_class(self) -> "Dataset":
        """Give the same rows, all of class 0."""
        return dataclasses.replace(self, labels=np.zeros(len(self.labels), int))


def where(rows: Columns, chosen: Array | slice) -> Columns:
    """Keep some rows."""
    return rows._make(column[chosen] for column in rows)


def _joined(parts: Iterable[Columns], kind: type[Columns]) -> Columns:
    """Put rows together, in the order of their numbers."""
    rows = kind._make(map(np.concatenate, zip(*parts, strict=True)))
    return where(rows, np.argsort(rows[0], kind="stable"))


def gathered(parts: list[Columns], kind: type[Columns], world: World) -> Columns:
    """Give every rank the rows of all, in the order of their numbers."""
    if world.size > 1:
        mine = as_bytes(_joined(parts, kind)._asdict() if parts else {})
        parts = [kind._make(theirs.values()) for theirs in map(from_bytes, world.gather(mine)) if theirs]
    return _joined(parts, kind)


def drawn(parts: Iterable[Columns], kind: type[Columns], count: int, world: World) -> Columns:
    """Give every rank the same `count` rows, spread evenly over their numbers, whoever holds them."""
    first = np.s_[:count]
    kept: list[Columns] = []
    for numbers, *others in parts:
        kept.append(kind._make([numbers * GOLDEN % 1, *others]))
        if sum(len(part[0]) for part in kept) > 2 * count:
            kept = [where(_joined(kept, kind), first)]
    # Ranks first find about where the draw ends, or each would send all that it has kept to all.
    held, edges = np.histogram(np.concatenate([[], *(part[0] for part in kept)]), count + 1, (0, 1))
    end = edges[1:][world.sum(held).cumsum() >= count].min(initial=1)
    return where(gathered([where(part, part[0] <= end) for part in kept], kind, world), first)


class Moments(NamedTuple):
    """Each ``[set, class, ...]``. Set f leaves out fold f, and the last leaves out nothing."""

    counts: Array
    means: Array
    covariances: Array

    def totals(self) -> Array:
        """Give each set's covariance over all its classes, with zeros for a feature that is constant."""
        priors = self.counts / self.counts.sum(axis=1, keepdims=True).clip(1)
        spread = self.means - priors[:, None] @ self.means
        totals = np.einsum("sc,scij->sij", priors, self.covariances) + (spread.mT * priors[:, None]) @ spread
        varies = ~_is_constant(np.diagonal(totals, axis1=1, axis2=2), self.means[:, 0])
        return np.asarray(totals * varies[:, None] * varies[..., None])


def _is_constant(variances: Array, means: Array) -> Array:
    """Tell which of each set's `variances` are only rounding, of the mean or of the sums over all folds."""
    return variances <= (1e-12 * means) ** 2 + 1e-14 * variances[-1]


def _by_fold_and_class(data: Dataset) -> Iterator[tuple[int, int, Array]]:
    for rows in data.complete():
        for fold, label in sorted(set(zip(rows.fold.tolist(), rows.label.tolist(), strict=True))):
            yield fold, label, rows.features[(rows.fold == fold) & (rows.label == label)]


def _complements(by_fold: Array) -> Array:
    """Turn sums over each fold into sums over each set."""
    kept = np.vstack([1 - np.eye(len(by_fold)), np.ones(len(by_fold))])
    return np.tensordot(kept, by_fold, 1)


def class_moments(data: Dataset) -> Moments:
    """Take the moments of the complete rows: in two passes, the second about the means, for precision."""
    shape = data.fold_count, data.labels.max() + 1
    sums = np.zeros((*shape, 1 + data.width))
    for fold, label, x in _by_fold_and_class(data):
        sums[fold, label, 0] += len(x)
        sums[fold, label, 1:] += x.sum(axis=0)
    sums = _complements(data.world.sum(sums))
    counts = sums[..., 0]
    means = sums[..., 1:] / counts.clip(1)[..., None]

    scatter = np.zeros((*shape, data.width, data.width))
    for fold, label, x in _by_fold_and_class(data):
        centred = x - means[-1, label]
        scatter[fold, label] += centred.T @ centred
    shift = (means - means[-1]) * (counts > 0)[..., None]
    covariances = _complements(data.world.sum(scatter)) / counts.clip(1)[..., None, None]
    return Moments(counts, means, covariances - shift[..., None] * shift[..., None, :])


def shrunk(moments: Moments, shrinkage: str | float | None, data: Dataset) -> Array:
    """Shrink each class's covariance towards a multiple of the identity, as scikit-learn does.

    With "auto", the features are standardised first, and the amount is Ledoit and Wolf's, which
    takes one more pass.
    """
    counts, means, covariances = moments
    if shrinkage != "auto":
        return _towards_identity(covariances, np.full(counts.shape, shrinkage or 0.0))
    variances = np.diagonal(covariances, axis1=-2, axis2=-1)
    # A count may be constant in one class. A variance that ignored its unit could dwarf all the others.
    totals = np.diagonal(moments.totals(), axis1=1, axis2=2)[:, None]
    scale = np.sqrt(np.where(_is_constant(variances, means), totals + (totals == 0), variances))
    unit = scale[..., None] * scale[..., None, :]
    correlations = covariances / unit
    fourth = np.zeros(counts.shape)
    for fold, label, x in _by_fold_and_class(data):
        for kept in set(range(len(counts))) - {fold}:
            lengths = (((x - means[kept, label]) / scale[kept, label]) ** 2).sum(axis=1)
            fourth[kept, label] += lengths @ lengths
    square, n = (correlations**2).sum(axis=(-2, -1)), counts.clip(1)
    noise = (data.world.sum(fourth) / n - square) / n
    departure = square - np.trace(correlations, axis1=-2, axis2=-1) ** 2 / data.width
    amount = np.divide(noise, departure, np.zeros(counts.shape), where=departure > 0).clip(0, 1)
    amount[counts <= 2] = 1  # two points would claim to know their covariance exactly
    return _towards_identity(correlations, amount) * unit


def gaussians(data: Dataset) -> tuple[Array, Array]:
    """Give the mean and the shrunk covariance of each set's features, whatever their labels."""
    data = data.as_one_class()
    moments = class_moments(data)
    return moments.means[:, 0], shrunk(moments, "auto", data)[:, 0]


def _towards_identity(covariances: Array, amount: Array) -> Array:
    width = covariances.shape[-1]
    target = np.trace(covariances, axis1=-2, axis2=-1)[..., None, None] / width * np.eye(width)
    return covariances + amount[..., None, None] * (target - covariances)
