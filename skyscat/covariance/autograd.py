"""Coefficients as tensors, joined to torch's graph."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from skyscat.arrays import Array, as_numpy
from skyscat.covariance.coefficients import Coefficients
from skyscat.covariance.estimates import Arrays


class _Scattering(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, statistics: Arrays, pull_back: Callable[[Arrays], list[Array]], *fields: Any
    ) -> tuple[Any, ...]:
        tensors = [field if torch.is_tensor(field) else None for field in fields]
        context.names, context.pull_back = list(statistics), pull_back
        context.set_materialize_grads(False)
        context.save_for_backward(*tensors)  # so that torch refuses a field that has changed since
        device = next(tensor.device for tensor in tensors if tensor is not None)
        return tuple(torch.from_numpy(array.copy()).to(device) for array in statistics.values())

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, *slopes: Any) -> tuple[Any, ...]:
        fields = context.saved_tensors
        given = {name: as_numpy(s) for name, s in zip(context.names, slopes, strict=True) if s is not None}
        gradients = [
            torch.from_numpy(gradient).reshape(field.shape).to(field) if needed else None
            for field, gradient, needed in zip(
                fields, context.pull_back(given), context.needs_input_grad[2:], strict=True
            )
        ]
        return None, None, *gradients


def attached(
    result: Coefficients, fields: list[Any], pull_back: Callable[[Arrays], list[Array]]
) -> Coefficients:
    """Give the statistics as tensors on the fields' device, whose gradient `pull_back` computes."""
    tensors = _Scattering.apply(result.statistics, pull_back, *fields)
    return dataclasses.replace(result, **dict(zip(result.statistics, tensors, strict=True)))
