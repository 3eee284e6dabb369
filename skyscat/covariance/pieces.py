"""Cutting a batch into pieces that one pass of the cascade can take."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from skyscat.arrays import Array
from skyscat.covariance.inputs import Batch
from skyscat.kernels.moments import moments
from skyscat.missing import is_missing

_MOST_WEIGHTINGS = 16


class Piece(NamedTuple):
    """Fields with their final weights.

    Attributes
    ----------
    results
        ``[map, weighting]``: the place of each result in the flattened batch.
    fields, moments
        For one field or two: the values ``[map, pixel]``, and their `moments`.
    weights
        ``[map or 1, weighting, pixel]``: zero wherever a field is missing. None for all ones.

    """

    results: Array
    fields: list[Array]
    moments: list[Array]
    weights: Array | None


def _rows(array: Array, index: Array) -> Array:
    consecutive = len(index) == 1 or (np.diff(index) == 1).all()
    return array[index[0] : index[-1] + 1] if consecutive else array[index]


def pieces(batch: Batch, most: int, dtype: str, *, weightings: bool, joint: bool) -> Iterator[Piece]:
    """Yield pieces of at most `most` fields.

    With `weightings`, the masks of one field that hide the same pixels share a piece. With
    `joint`, a pixel missing from any field of a piece is missing from all.
    """
    count, sides = len(batch.picks[0]), len(batch.fields)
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
                    yield from _settled(
                        results[None], fields, weights.astype(dtype, copy=False), dtype, joint
                    )
            return
    for start in range(0, count, most):
        results = np.arange(start, min(start + most, count))
        fields = [_rows(field, pick[results]) for field, pick in zip(batch.fields, batch.picks, strict=False)]
        masks = None
        if batch.masks is not None:
            pick = batch.picks[sides][results]
            masks = _rows(batch.masks, pick[:1] if (pick == pick[0]).all() else pick)[:, None].astype(
                dtype, copy=False
            )
        yield from _settled(results[:, None], fields, masks, dtype, joint)


def _settled(
    results: Array, fields: list[Array], weights: Array | None, dtype: str, joint: bool
) -> Iterator[Piece]:
    """Fold missing values into the weights, and take the fields that have none apart."""

    def measured() -> list[Array]:
        return [moments(field, None if weights is None else weights[:, 0]) for field in fields]

    found = measured()
    if any(m[:, 3].any() for m in found):
        present = ~np.logical_or.reduce([is_missing(field) for field in fields])[:, None]
        if (present == present[:1]).all():
            present = present[:1]
        weights = present.astype(dtype) if weights is None else weights * present
        found = measured()
    if weights is not None and joint:
        weights = weights.min(axis=0, keepdims=True)
        found = measured()
    if weights is None:
        yield Piece(results, fields, found, None)
        return
    whole = found[0][:, 2] == fields[0].shape[1]
    if whole.any() and weights.shape[1] > 1:
        whole &= weights.min() == 1
    if not whole.any():
        yield Piece(results, fields, found, weights)
        return
    for result in results[whole].T:
        yield from _settled(
            result[:, None], [_rows(f, np.flatnonzero(whole)) for f in fields], None, dtype, joint
        )
    if not whole.all():
        yield Piece(results[~whole], [f[~whole] for f in fields], [m[~whole] for m in found], weights[~whole])
