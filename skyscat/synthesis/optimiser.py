"""Minimising a loss over the pixels of a field, with torch's L-BFGS."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from skyscat.arrays import Array
from skyscat.errors import InputError

Loss = Callable[[Any], Any]

_HISTORY = 10  # pairs of vectors that L-BFGS keeps; 40 did no better


@contextlib.contextmanager
def _one_torch_thread() -> Iterator[None]:
    """Keep torch's idle threads from spinning against the kernels'."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def minimised(
    loss: Loss, first: Array, free: Array, step: float, iterations: int, report: Callable[[int], None] | None
) -> tuple[Array, list[float]]:
    """Minimise over the free pixels, in units of `step`. Gives the field, and the loss at each evaluation."""
    base, gain = torch.from_numpy(first), torch.from_numpy(free * step)
    change = torch.zeros(first.shape, requires_grad=True)
    history: list[float] = []
    optimiser = torch.optim.LBFGS(
        [change],
        max_iter=iterations,
        max_eval=3 * iterations,
        history_size=_HISTORY,
        tolerance_grad=0,
        tolerance_change=0,
        line_search_fn="strong_wolfe",
    )

    def evaluate() -> Any:
        optimiser.zero_grad()
        value = loss(base + gain * change)
        if not (torch.is_tensor(value) and value.numel() == 1 and value.requires_grad and value.isfinite()):
            raise InputError("the loss must be one finite number, computed from the field by torch")
        history.append(value.item())
        if report:
            report(optimiser.state[change].get("n_iter", 0))
        # The optimiser's thresholds are absolute, and suit a loss that is a sum over pixels.
        scaled = value * (first.size / (abs(history[0]) or 1))
        scaled.backward()
        return scaled

    with _one_torch_thread(), torch.enable_grad():
        optimiser.step(evaluate)
    return np.where(free, first + step * change.numpy(force=True), first), history
