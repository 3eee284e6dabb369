"""Type aliases, and working on arrays or on torch's tensors alike without importing torch."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
from array_api_compat import array_namespace, is_torch_array
from numpy.typing import NDArray

from skyscat.errors import InputError

Array: TypeAlias = NDArray[Any]
PathLike: TypeAlias = str | os.PathLike[str]
Shape: TypeAlias = tuple[int, ...]
Arrays: TypeAlias = dict[str, Array]
Json: TypeAlias = dict[str, Any]  # text, numbers, None, and lists and dicts of them
Linear: TypeAlias = Callable[[Array], Array]


def is_tensor(data: object) -> bool:
    """Tell one of torch's tensors."""
    return is_torch_array(data)


def refuse_tensor(*data: object) -> None:
    """Refuse any tensor, where its gradient would be lost."""
    if any(map(is_tensor, data)):
        raise InputError("tensors are not supported, as this has no gradient; pass x.numpy(force=True)")


def same(one: Array | None, other: Array | None) -> bool:
    """Tell whether two optional arrays are both None, or are equal."""
    return one is other or (one is not None and other is not None and np.array_equal(one, other))


def is_complex(array: Array) -> bool:
    """Tell an array or a tensor of complex results."""
    xp = namespace(array)
    return array.dtype in (xp.complex64, xp.complex128)


def namespace(array: Array) -> ModuleType:
    """Give torch for a tensor, and NumPy for an array."""
    return array_namespace(array, use_compat=False) if is_tensor(array) else np


def stacked(data: Any) -> Any:
    """Join a list of tensors into one. Anything else is returned as it is."""
    many = isinstance(data, list | tuple) and len(data) > 0 and all(map(is_tensor, data))
    return namespace(data[0]).stack(data) if many else data


def stack(parts: Sequence[Any]) -> Any:
    """Join tensors, or arrays or numbers, along a new first axis."""
    return stacked(parts) if is_tensor(parts[0]) else np.array(parts)


def as_numpy(data: Any) -> Any:
    """Give a tensor's values as an array. Anything else is returned as it is."""
    if not is_tensor(data):
        return data
    return (data.float() if data.element_size() < 4 else data).numpy(force=True)


def cast(array: Any, dtype: str) -> Any:
    """Give an array or a tensor in another precision, with no copy if it has that."""
    return array.to(getattr(namespace(array), dtype)) if is_tensor(array) else array.astype(dtype, copy=False)


def like(array: Any, model: Any) -> Any:
    """Give an array as a tensor on the device of `model`, if that is a tensor."""
    if not is_tensor(model) or is_tensor(array):
        return array
    return moved(namespace(model).from_numpy(np.array(array)), model)


def moved(tensor: Any, model: Any) -> Any:
    """Give a tensor on the device of another."""
    torch = namespace(model)
    if model.device.type == "mps":  # which has no double precision
        tensor = tensor.to(
            {torch.float64: torch.float32, torch.complex128: torch.complex64}.get(tensor.dtype)
        )
    return tensor.to(model.device)


@contextlib.contextmanager
def torch_defaults() -> Iterator[None]:
    """Make new tensors as torch first does, whatever the caller has set: on the processor, in float32."""
    import torch

    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.device("cpu"), torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_default_dtype(dtype)


def linear(values: Any, apply: Linear, transpose: Linear) -> Any:
    """Apply a linear function of arrays to an array, or to a tensor such that gradients pass through it."""
    return _linear_step().apply(values, apply, transpose) if is_tensor(values) else apply(values)


@functools.cache
def _linear_step() -> Any:
    import torch

    class LinearStep(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, values: torch.Tensor, apply: Linear, transpose: Linear) -> torch.Tensor:
            context.transposed = transpose, apply
            return torch.from_numpy(apply(values.numpy(force=True))).to(values.device)

        @staticmethod
        def backward(context: Any, slopes: torch.Tensor) -> tuple[torch.Tensor, None, None]:
            return linear(slopes, *context.transposed), None, None

    return LinearStep
