"""Cutting a batch into pieces that one pass of the cascade can take."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.maps.missing import present_in
from skyscat.scattering.batches import Batch
from skyscat.scattering.pooling import pooled_moments
from skyscat.work.ranks import ALONE, World
from skyscat.work.threads import blockwise

_MOST_WEIGHTINGS = 16


class Piece(NamedTuple):
    """Fields with their final weights.

    Attributes
    ----------
    results
        ``[map, weighting]``: the place of each result in the flattened batch.
    fields, spins, moments
        The values ``[map, pixel]`` of each field, its spin, and its `moments`.
    weights
        ``[map or 1, weighting, pixel]``: zero wherever a field is missing. None for all ones.
    ranks
        Those that each have a part of the pixels. Only one map is ever in parts.

    """

    results: Array
    fields: list[Array]
    spins: list[int]
    moments: list[Array]
    weights: Array | None
    ranks: World = ALONE

    def of_pair(self, pair: tuple[int, int]) -> "Piece":
        """Keep the one field or the two of a pair."""
        kept = list(dict.fromkeys(pair))
        return self._replace(
            fields=[self.fields[i] for i in kept],
            spins=[self.spins[i] for i in kept],
            moments=[self.moments[i] for i in kept],
        )

    @property
    def stokes(self) -> tuple[int, ...]:
        """The position of each Q, which its U follows."""
        return tuple(np.flatnonzero(self.spins)[::2].tolist())


def _rows(array: Array, index: Array) -> Array:
    consecutive = len(index) == 1 or (np.diff(index) == 1).all()
    return array[index[0] : index[-1] + 1] if consecutive else array[index]


def pieces(batch: Batch, most: int, dtype: str, *, weightings: bool, joint: bool) -> Iterator[Piece]:
    """Yield pieces of at most `most` fields.

    With `weightings`, the masks of one field that hide the same pixels share a piece. With
    `joint`, a pixel missing from any field of a piece is missing from all.
    """
    count, sides = len(batch.picks[0]), len(batch.fields)

    def settled(results: Array, fields: list[Array], weights: Array | None) -> Iterator[Piece]:
        weights = None if weights is None else weights.astype(dtype, copy=False)
        for piece in _settled(Piece(results, fields, batch.spins, [], weights, batch.ranks), dtype, joint):
            if piece.weights is None and batch.pixels is not None:  # the edge of a partial sky is a mask's
                piece = piece._replace(weights=np.ones((1, 1, len(batch.pixels)), dtype))
            yield _about_zero(piece)

    if weightings and batch.masks is not None and len(batch.masks) > 1:
        # A mask of ones is no mask, and shares with none.
        keys = [b"" if mask.min() == 1 else np.packbits(mask > 0).tobytes() for mask in batch.masks]
        support = {key: i for i, key in enumerate(keys)}
        groups: dict[tuple[int, ...], list[int]] = {}
        for result, (*fields, mask) in enumerate(zip(*batch.picks, strict=True)):
            groups.setdefault((*fields, support[keys[mask]]), []).append(result)
        if len(groups) < count:
            for key, members in groups.items():
                for results in np.array_split(members, -(-len(members) // _MOST_WEIGHTINGS)):
                    fields = [field[i : i + 1] for field, i in zip(batch.fields, key, strict=False)]
                    weights = _rows(batch.masks, batch.picks[sides][results])[None]
                    yield from settled(results[None], fields, weights)
            return
    for start in range(0, count, most):
        results = np.arange(start, min(start + most, count))
        fields = [_rows(field, pick[results]) for field, pick in zip(batch.fields, batch.picks, strict=False)]
        masks = None
        if batch.masks is not None:
            pick = batch.picks[sides][results]
            masks = _rows(batch.masks, pick[:1] if (pick == pick[0]).all() else pick)[:, None]
        yield from settled(results[:, None], fields, masks)


def _about_zero(piece: Piece) -> Piece:
    """Give Q and U a mean of zero and one deviation: an offset or a gain of its own would mix E and B."""
    for q in piece.stokes:
        of_q, of_u = piece.moments[q : q + 2]
        size = np.hypot.reduce(np.c_[of_q[:, :2], of_u[:, :2]], axis=1) / np.sqrt(2)
        of_q[:, :2] = of_u[:, :2] = np.c_[np.zeros_like(size), size]
    return piece


def _settled(piece: Piece, dtype: str, joint: bool) -> Iterator[Piece]:
    """Fold missing values into the weights, take the moments, and take the fields that lack nothing apart."""
    results, fields, spins, _, weights, ranks = piece

    def measured() -> list[Array]:
        return [pooled_moments(field, None if weights is None else weights[:, 0], ranks) for field in fields]

    found = measured()
    if any(m[:, 3].any() for m in found):
        present = blockwise(present_in, *fields)[:, None]
        if (present[1:] == present[:1]).all():
            present = present[:1]
        weights = present.astype(dtype) if weights is None else blockwise(np.multiply, weights, present)
        found = measured()
    if weights is not None and joint:
        weights = weights.min(axis=0, keepdims=True)
        found = measured()
    if weights is None:
        yield piece._replace(moments=found)
        return
    whole = found[0][:, 2] == ranks.place(fields[0])[1]
    if whole.any() and weights.shape[1] > 1:
        whole &= weights.min() == 1
    if not whole.any():
        yield piece._replace(moments=found, weights=weights)
        return
    for result in results[whole].T:
        kept = [_rows(field, np.flatnonzero(whole)) for field in fields]
        yield from _settled(Piece(result[:, None], kept, spins, [], None, ranks), dtype, joint)
    if not whole.all():
        rest = ~whole
        yield Piece(results[rest], [f[rest] for f in fields], spins, [m[rest] for m in found], weights[rest])
