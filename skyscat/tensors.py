"""Working on arrays or on torch's tensors alike, without importing torch."""

import sys
from typing import Any

import numpy as np


def is_tensor(data: Any) -> bool:
    """Tell a tensor. There can be none before the program has imported torch."""
    return "torch" in sys.modules and isinstance(data, sys.modules["torch"].Tensor)


def namespace(*arrays: Any) -> Any:
    """Give torch if any of these is a tensor, otherwise NumPy."""
    return sys.modules["torch"] if any(map(is_tensor, arrays)) else np


def stacked(data: Any) -> Any:
    """Join a list of tensors into one. Anything else is returned as it is."""
    many = isinstance(data, list | tuple) and len(data) > 0 and all(map(is_tensor, data))
    return namespace(data[0]).stack(data) if many else data


def as_numpy(data: Any) -> Any:
    """Give a tensor's values as an array. Anything else is returned as it is."""
    if not is_tensor(data):
        return data
    return (data.float() if data.element_size() < 4 else data).numpy(force=True)


def like(array: Any, model: Any) -> Any:
    """Give an array as a tensor on the device of `model`, if that is a tensor."""
    if is_tensor(array) or not is_tensor(model):
        return array
    return namespace(model).from_numpy(np.array(array)).to(model.device)
