"""Statistics as tensors, joined to torch's graph."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from skyscat.arrays import Array, Arrays, as_numpy, like
from skyscat.scattering.axes import DIAGNOSTICS

PullBack = Callable[[list[Arrays]], list[Array]]


class _Scattering(torch.autograd.Function):
    @staticmethod
    def forward(
        context: FunctionCtx, statistics: list[Arrays], pull_back: PullBack, *fields: Tensor | None
    ) -> tuple[Tensor, ...]:
        context.names = [list(arrays) for arrays in statistics]
        context.pull_back = pull_back
        context.set_materialize_grads(False)
        context.save_for_backward(*fields)  # so that torch refuses a field that has changed since
        model = next(field for field in fields if field is not None)
        return tuple(like(array, model) for arrays in statistics for array in arrays.values())

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: FunctionCtx, *slopes: Tensor | None) -> tuple[Tensor | None, ...]:
        given = [
            {name: as_numpy(slope) for name, slope in of_pair.items() if slope is not None}
            for of_pair in _by_pair(context.names, slopes)
        ]
        gradients = [
            torch.from_numpy(gradient).reshape(field.shape).to(field.dtype).to(field.device)
            if needed
            else None
            for field, gradient, needed in zip(
                context.saved_tensors, context.pull_back(given), context.needs_input_grad[2:], strict=True
            )
        ]
        return None, None, *gradients


def _by_pair(names: Sequence[Sequence[str]], tensors: Sequence[Tensor]) -> list[dict[str, Tensor]]:
    """Deal out a flat list of tensors to each pair's names."""
    remaining = iter(tensors)
    return [{name: next(remaining) for name in of_pair} for of_pair in names]


def attached(
    results: list[Arrays], fields: Sequence[Tensor | None], pull_back: PullBack, model: Tensor
) -> list[Arrays]:
    """Give each pair's statistics as tensors on the device of `model`; `pull_back` gives their gradient."""
    statistics = [{name: a for name, a in arrays.items() if name not in DIAGNOSTICS} for arrays in results]
    if all(field is None for field in fields):
        tensors = [like(array, model) for arrays in statistics for array in arrays.values()]
    else:
        tensors = _Scattering.apply(statistics, pull_back, *fields)
    found = _by_pair([list(arrays) for arrays in statistics], tensors)
    return [arrays | of_pair for arrays, of_pair in zip(results, found, strict=True)]
