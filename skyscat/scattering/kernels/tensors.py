"""The kernels in torch, for a GPU. They read the same tables as Numba's.

Each works through its stencil in steps that gather a bounded number of values. A step is a
function of its gathered taps, so torch's autograd gives the step's gradient.
"""

import functools
from collections.abc import Callable, Iterator, MutableMapping

import cachetools
import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.scattering.kernels import linear_back, packing, tables
from skyscat.scattering.kernels.lanes import LANES
from skyscat.scattering.kernels.products import Products
from skyscat.scattering.kernels.tables import (
    FIELD,
    NEGLIGIBLE_POWER,
    NEGLIGIBLE_WEIGHT,
    TRUST,
    WEIGHTS,
    Partition,
    Patch,
    Stencil,
)
from skyscat.work.mpi import local_rank

STEP_VALUES = 2**26  # gathered in one step: with its intermediates, about a gigabyte
TABLE_BYTES = 2**31  # kept on the device: the tables of nside 2048

Step = Callable[[Tensor], Tensor]


def cuda_device(name: str) -> torch.device:
    """Check a CUDA device. Without a number, the ranks of a node take the cards in turn."""
    kind, _, number = name.partition(":")
    if kind != "cuda" or (number and not number.isdigit()):
        raise InputError(f'device must be "cpu", "cuda" or "cuda:N", not {name!r}')
    if int(number or 0) >= (count := torch.cuda.device_count()):
        raise InputError(f"there is no device {name}: torch finds {count} CUDA devices")
    return torch.device("cuda", int(number or local_rank() % count))


def _root(power: Tensor) -> Tensor:
    """Give the signed square root, with a gradient of zero at zero."""
    large = power.abs() > NEGLIGIBLE_POWER
    return torch.where(large, power.sign() * torch.where(large, power.abs(), 1).sqrt(), 0)


def _contract(formula: str, left: Tensor, right: Tensor) -> Tensor:
    """Do an einsum in float64, where a caller's autocast and TF32 cannot round it to three digits."""
    return torch.einsum(formula, left.double(), right.double()).to(right.dtype)


def _coefficients(weights: Tensor, turns: Tensor, taps: Tensor) -> tuple[Tensor, Tensor]:
    """Give the real and imaginary parts ``[map, entry, orientation, channel, lane]``."""
    outputs = _contract("etog,metcg->meocg", weights[:, :, : 2 * turns.shape[1]], taps)
    parts = (turns.abs(), outputs[:, :, ::2]), (turns, outputs[:, :, 1::2])
    re, im = (_contract("lkg,mekcg->melcg", *part) for part in parts)
    return re, im


def _moduli(weights: Tensor, turns: Tensor, taps: Tensor) -> Tensor:
    re, im = _coefficients(weights, turns, taps)
    return _root(re * re + im * im).transpose(2, 3).flatten(2, 3)


def _average(weights: Tensor, taps: Tensor) -> Tensor:
    return (weights[:, :, :, None] * taps).sum(2)


def _combination(weights: Tensor, handedness: Tensor, taps: Tensor) -> Tensor:
    """Sum Q + iU over the taps, with weights ``[map, entry, tap, (real, imaginary), lane]``."""
    real, imaginary = weights[:, :, :, 0], handedness * weights[:, :, :, 1]
    q, u = taps.unbind(3)
    return torch.stack([(real * q - imaginary * u).sum(2), (real * u + imaginary * q).sum(2)], 2)


def _sums(
    weights: Tensor, turns: Tensor, share: Tensor, terms: Tensor, pairs: Tensor, taps: Tensor
) -> Tensor:
    """Give ``[map, weighting, job, lane, sum]``, for a `share` ``[mask, weighting, job, entry, lane]``."""
    re, im = (part.unflatten(1, share.shape[2:4]) for part in _coefficients(weights, turns, taps))
    l, a, b, sign = terms
    channels = re.shape[4]
    both = torch.cat([re, im], 4)
    weighted = share[:, :, :, :, None, None] * both[:, None]
    gram = _contract("mwjelag,mjelbg->mwjglab", weighted, both)
    real = gram[..., l, a, b] + gram[..., l, a + channels, b + channels]
    imaginary = sign * (gram[..., l, a + channels, b] - gram[..., l, a, b + channels])
    products = torch.stack([real, imaginary], -1).flatten(-2)

    x, y = pairs.T
    power = re[..., x, :] * re[..., y, :] + im[..., x, :] * im[..., y, :]
    power = power.permute(0, 1, 2, 5, 4, 3)[:, None]  # [map, 1, job, entry, lane, pair, orientation]
    roots = (share[..., None, None] * _root(power)).sum(3)
    spread = share[..., None] * power.abs().sum(-1)
    extras = [part.expand_as(spread).sum(3) for part in (share[..., None], spread, spread**2)]
    return torch.cat([products, torch.cat([roots, torch.stack(extras, -1)], -1).flatten(-2)], -1)


def _add_gradient(step: Step, taps: Tensor, slope: Tensor, rows: Tensor, slopes: Tensor) -> None:
    """Add the gradient of ``sum(slope * step(taps))`` to the `rows` that the taps came from."""
    with torch.enable_grad():
        (found,) = torch.autograd.grad(step(taps.requires_grad_()), taps, slope)
    slopes.index_add_(1, rows.flatten(), found.flatten(1, 2))


def _slice(channels: range) -> slice:
    return slice(channels.start, channels.stop)


class TorchKernels:
    """The kernels of a torch device. Each method does what that of `devices.Kernels` does."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._tables: MutableMapping[object, tuple[Array, Tensor]] = cachetools.LRUCache(
            TABLE_BYTES, getsizeof=lambda pair: pair[1].nbytes
        )

    def put(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def get(self, tensor: Tensor) -> Array:
        """Bring a tensor to the processor."""
        return tensor.contiguous().cpu().numpy()

    def allocate(self, maps: int, rows: int, channels: int, dtype: DTypeLike, clear: bool = False) -> Tensor:
        return torch.zeros(maps, rows, channels, LANES, dtype=getattr(torch, str(dtype)), device=self.device)

    workspace = allocate

    def pack(
        self, values: Array, pixels: Array, scaling: Array, mask: Tensor, out: Tensor, channel: int
    ) -> None:
        packed = tables.empty_fields(len(out), len(pixels), 1, str(out.dtype).removeprefix("torch."))
        packing.pack(values, pixels, scaling, packed[:0], packed, 0)
        out[:, :, channel] = self._seen(self.put(packed)[:, :, 0], mask)

    def pack_back(self, values: Array, pixels: Array, mask: Tensor, out: Tensor, channel: int) -> None:
        packed = self.get(self._seen(out[:, :, channel], mask))[:, :, None]
        linear_back.pack_back(values, pixels, packed[:0], packed, 0)

    def copy_rows(self, source: Tensor, channels: range, copies: Array, out: Tensor) -> None:
        (row, lane, origin, its_lane), c = self._table(copies, _slots), _slice(channels)
        out[:, row, c, lane] = torch.where(origin[:, None, None] < 0, 0, source[:, origin, c, its_lane])

    def copy_rows_back(self, source: Tensor, channels: range, copies: Array, out: Tensor) -> None:
        (row, lane, origin, its_lane), c = self._table(copies, _slots), _slice(channels)
        moved = torch.where(origin[:, None, None] < 0, 0, out[:, row, c, lane])
        out[:, row, c, lane] = 0
        source[:, :, c].permute(1, 3, 0, 2).index_put_((origin, its_lane), moved, accumulate=True)

    def average(
        self, fields: Tensor, channels: range, mask: Tensor, of: int, stencil: Stencil, out: Tensor
    ) -> None:
        source, target = fields[:, :, _slice(channels)], out[:, :, _slice(channels)]
        for rows, taps, written, step in self._averages(source, mask, of, stencil, out is fields):
            target[:, rows] = torch.where(written, step(source[:, taps]), target[:, rows])

    def average_back(
        self, fields: Tensor, channels: range, mask: Tensor, of: int, stencil: Stencil, out: Tensor
    ) -> None:
        source, target = fields[:, :, _slice(channels)], out[:, :, _slice(channels)]
        for rows, taps, written, step in self._averages(source, mask, of, stencil, out is fields):
            slope = target[:, rows] * written
            target[:, rows] -= slope
            _add_gradient(step, source[:, taps], slope, taps, source)

    def combine(
        self, stokes: Tensor, mask: Tensor, stencil: Stencil, handedness: Array, out: Tensor, first: int
    ) -> None:
        target = out[:, :, first : first + 2]
        for rows, taps, kept, step in self._combinations(stokes, mask, stencil, handedness, out is stokes):
            target[:, rows] = kept * target[:, rows] + step(stokes[:, taps])

    def combine_back(
        self, stokes: Tensor, mask: Tensor, stencil: Stencil, handedness: Array, out: Tensor, first: int
    ) -> None:
        target = out[:, :, first : first + 2]
        for rows, taps, kept, step in self._combinations(stokes, mask, stencil, handedness, out is stokes):
            slope = target[:, rows]
            target[:, rows] = kept * slope
            _add_gradient(step, stokes[:, taps], slope, taps, stokes)

    def write_moduli(self, fields: Tensor, inputs: int, mask: Tensor, patch: Patch) -> None:
        x, turns = fields[:, :, :inputs], self._table(patch.turns)
        for rows, taps, weights in self._steps(x, patch.wavelet):
            fields[:, rows, -inputs * len(turns) :] = _moduli(weights, turns, x[:, taps])

    def write_moduli_back(self, fields: Tensor, inputs: int, patch: Patch, slopes: Tensor) -> None:
        x, turns = fields[:, :, :inputs], self._table(patch.turns)
        for rows, taps, weights in self._steps(x, patch.wavelet):
            step, slope = functools.partial(_moduli, weights, turns), slopes[:, rows, -inputs * len(turns) :]
            _add_gradient(step, x[:, taps], slope, taps, slopes[:, :, :inputs])

    def add_products(
        self, fields: Tensor, mask: Tensor, patch: Patch, parts: Partition, wanted: Products, totals: Array
    ) -> None:
        sums = fields.new_zeros(*totals.shape[:3], len(wanted.position), dtype=torch.float64)
        for taps, regions, step in self._jobs(fields, mask, patch, parts, wanted):
            sums.index_add_(2, regions.flatten(), step(fields[:, taps]).flatten(2, 3).double())
        totals[..., wanted.position] += self.get(sums)

    def add_products_back(
        self,
        fields: Tensor,
        mask: Tensor,
        patch: Patch,
        parts: Partition,
        wanted: Products,
        totals: Array,
        slopes: Tensor,
    ) -> None:
        weights = self.put(totals[..., wanted.position]).to(fields.dtype)
        for taps, regions, step in self._jobs(fields, mask, patch, parts, wanted):
            _add_gradient(step, fields[:, taps], weights[:, :, regions], taps, slopes)

    def _table(self, array: Array, convert: Callable[[Array], Array] | None = None) -> Tensor:
        """Keep a table on the device. Holding the array keeps its identity from being reused."""
        if (pair := self._tables.get((id(array), convert))) is None:
            table = array if convert is None else convert(array)
            with torch.inference_mode(False):  # or the table could serve no later gradient
                pair = array, self.put(table if table.dtype.kind == "f" else table.astype(np.int64))
            if pair[1].nbytes < TABLE_BYTES:
                self._tables[id(array), convert] = pair
        return pair[1]

    @staticmethod
    def _seen(values: Tensor, mask: Tensor) -> Tensor:
        return torch.where(mask[:, :, FIELD] > 0, values, 0) if len(mask) else values

    def _entries(self, stencil: Stencil, entries: slice | Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Give the rows, the taps' rows ``[entry, tap]`` and the weights ``[entry, tap, output, lane]``."""
        rows, kind, shift = map(self._table, (stencil.rows, stencil.kind, stencil.shift))
        taps, weights = self._table(stencil.taps), self._table(stencil.weights)
        weights = weights.view(*weights.shape[:3], -1)
        return rows[entries], taps[kind[entries]] + shift[entries, None], weights[kind[entries]]

    def _steps(self, fields: Tensor, stencil: Stencil) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        size = max(STEP_VALUES // (fields[:, 0].numel() * sum(stencil.weights.shape[1:3])), 1)
        return (self._entries(stencil, slice(i, i + size)) for i in range(0, len(stencil.rows), size))

    def _averages(
        self, fields: Tensor, mask: Tensor, of: int, stencil: Stencil, in_place: bool
    ) -> Iterator[tuple[Tensor, Tensor, Tensor, Step]]:
        """Yield the rows, the taps' rows, which slots are written, and the average of the taps."""
        for rows, taps, weights in self._steps(fields, stencil):
            weights, written = weights[None, :, :, 0], torch.ones((), dtype=torch.bool, device=self.device)
            if len(mask):
                weights = weights * mask[:, taps, of]
                weights = weights / weights.sum(2, keepdim=True).clamp(min=NEGLIGIBLE_WEIGHT)
                written = mask[:, rows, of : of + 1] <= 0 if in_place else written
            yield rows, taps, written, functools.partial(_average, weights)

    def _combinations(
        self, stokes: Tensor, mask: Tensor, stencil: Stencil, handedness: Array, in_place: bool
    ) -> Iterator[tuple[Tensor, Tensor, Tensor, Step]]:
        """Yield the rows, the taps' rows, which slots keep their values, and what the taps add to them."""
        for rows, taps, weights in self._steps(stokes, stencil):
            weights, kept = weights[None], True
            if len(mask):
                weights = weights * mask[:, taps, FIELD : FIELD + 1]
                weights = weights / weights[:, :, :, 2:].sum(2, keepdim=True).clamp(min=NEGLIGIBLE_WEIGHT)
            if in_place:
                kept = mask[:, rows, FIELD : FIELD + 1] > 0
                weights = weights * ~kept[:, :, None]
            yield rows, taps, kept, functools.partial(_combination, weights, self._table(handedness))

    def _jobs(
        self, fields: Tensor, mask: Tensor, patch: Patch, parts: Partition, wanted: Products
    ) -> Iterator[tuple[Tensor, Tensor, Step]]:
        """Yield the taps' rows, the regions ``[job, lane]`` and the sums of jobs padded to one length."""
        order, bounds, regions = map(self._table, (parts.order, parts.bounds, parts.region))
        blocks, terms, turns = self._table(wanted.blocks), self._table(wanted.terms), self._table(patch.turns)
        l, block, entry, sign = terms.T
        terms = torch.stack([l, blocks[block, 0] + entry // 2, blocks[block, 1] + entry % 2, sign])
        longest = int(np.diff(parts.bounds).max())
        planes = mask.shape[2] - WEIGHTS if len(mask) else 1
        width = patch.wavelet.weights.shape[1] + 4 * len(turns) * planes
        each = fields[:, 0].numel() * (longest * width + 8 * len(turns) * planes * fields.shape[2])
        size = max(STEP_VALUES // each, 1)
        for first in range(0, len(regions), size):
            edges = bounds[first : first + size + 1, None]
            index = edges[:-1] + torch.arange(longest, device=self.device)
            entries = order[torch.minimum(index, edges[1:] - 1)].flatten()
            rows, taps, weights = self._entries(patch.wavelet, entries)
            areas = self._table(patch.areas)[self._table(patch.area_of)[entries]]
            unpadded = (index < edges[1:]).view(-1, 1)
            share = (areas * unpadded)[None, :, None]
            if len(mask):
                share = share * mask[:, rows, TRUST : TRUST + 1] * mask[:, rows, WEIGHTS:]
            share = share.transpose(1, 2).unflatten(2, index.shape)
            step = functools.partial(_sums, weights, turns, share, terms, self._table(wanted.pairs))
            yield taps, regions[first : first + size].expand(-1, LANES), step


def _slots(copies: Array) -> Array:
    """Give ``[4, slot]``: the row and lane of each slot that is filled, and those of its source."""
    copy, lane = np.nonzero(copies[:, :LANES] >= 0)
    return np.stack([copies[copy, LANES], lane, copies[copy, LANES + 1], copies[copy, lane]])
