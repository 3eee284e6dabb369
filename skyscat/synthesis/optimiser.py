"""Minimising a loss over a field with torch's L-BFGS, and sharing such fits among the ranks."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from skyscat.arrays import Array, Arrays, linear, torch_defaults
from skyscat.errors import InputError
from skyscat.synthesis.bases import Basis
from skyscat.work.progress import Progress
from skyscat.work.shared import SharedJob

Loss = Callable[[Tensor], Tensor]
Report = Callable[[int], None]  # is told the number of iterations done

_HISTORY = 10  # pairs of vectors that L-BFGS keeps; 40 did no better
_FIRST_STEP = 0.03  # of a usual move in each pixel; torch's own adds up to one, and takes four trials to grow
_WAVES_UP_TO = 2.0  # radians per pixel, or l = 2 nside: finer structure is moved pixel by pixel
_TILT = 0.8  # a few large waves hold the loss more stiffly than many small ones, so they move less


class Preconditioner(NamedTuple):
    """How far a unit step of the optimiser moves each wave, and each pixel.

    Moving each wave according to its usual amplitude lets all scales converge together. It
    also keeps out of the field the pixels of the cascade's coarse grids, which its gradient has.
    """

    basis: Basis
    waves: Tensor  # [component, wave]
    pixels: Tensor  # [component, 1, ...]
    gain: Tensor | float = 1.0  # of the whole move in each pixel; a pixel of zero gain is fixed

    @classmethod
    def following(cls, basis: Basis, spectra: Array, above: float = 0.0) -> "Preconditioner":
        """Follow spectra ``[band, component, component]``, and level them below the wavenumber `above`."""
        wavenumbers = basis.band_wavenumbers
        tilt = (wavenumbers / _WAVES_UP_TO) ** (_TILT * basis.dimensions)
        power = spectra.diagonal(axis1=1, axis2=2).T * tilt
        first = np.searchsorted(wavenumbers, above).clip(1, len(wavenumbers) - 1)
        power[:, :first] = power[:, first, None]
        floor = power[:, np.searchsorted(wavenumbers[:-1], _WAVES_UP_TO), None]
        floor = np.maximum(floor, np.finfo(np.float32).eps ** 2 * power.max())
        lower = basis.up_to(_WAVES_UP_TO)
        waves = np.sqrt((power - floor).clip(0))[:, lower.bands]
        pixels = np.sqrt(floor).reshape(-1, *[1] * len(basis.shape))
        return cls(lower, torch.from_numpy(waves).float(), torch.from_numpy(pixels).float())

    def scaled(self, gain: Array) -> "Preconditioner":
        """Multiply the move of each pixel by a `gain` ``[component, *shape]``."""
        return self._replace(gain=self.gain * torch.from_numpy(gain).float())

    def __call__(self, waves: Tensor, pixels: Tensor) -> Tensor:
        """Give the change of the field."""
        smooth = linear(self.waves * waves, self.basis.synthesised, self.basis.analysed)
        return self.gain * (smooth + self.pixels * pixels)


@contextlib.contextmanager
def one_torch_thread() -> Iterator[None]:
    """Keep torch's idle threads from spinning against the kernels', and its sums in one order."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch_defaults():
            yield
    finally:
        torch.set_num_threads(threads)


class Fit(NamedTuple):
    """A field that was found, and the loss at each evaluation on the way."""

    field: Array
    history: Array


class _Stuck(Exception):  # noqa: N818
    """The optimiser can go no further."""


def minimised(
    loss: Loss, first: Array, moves: Preconditioner, iterations: int, report: Report | None = None
) -> Fit:
    """Minimise a loss from a first field."""
    base = torch.from_numpy(first).float()
    waves = torch.zeros(moves.waves.shape, requires_grad=True)
    pixels = torch.zeros(first.shape, requires_grad=True)
    history: list[float] = []
    best = torch.zeros(())
    optimiser = torch.optim.LBFGS(
        [waves, pixels],
        max_iter=iterations,
        max_eval=3 * iterations,  # torch's own limit, of 1.25, would cut the iterations short
        history_size=_HISTORY,
        tolerance_grad=0,
        tolerance_change=0,
        line_search_fn="strong_wolfe",
    )

    def evaluate() -> Tensor:
        nonlocal best
        optimiser.zero_grad()
        move = moves(waves, pixels) * (_FIRST_STEP * first.size)
        if not move.sum().isfinite():  # the line search overflows if it starts at the minimum
            raise _Stuck
        value = loss(base + move)
        if not value.isfinite():
            raise InputError("the loss must be one finite number")
        history.append(value.item())
        best = move.detach() if history[-1] == min(history) else best
        if report:
            report(optimiser.state[waves].get("n_iter", 0))
        # The optimiser's thresholds are absolute, and suit a loss that is a sum over pixels.
        scaled = value * (first.size / (abs(history[0]) or 1))
        scaled.backward()
        return scaled

    with contextlib.suppress(_Stuck):
        optimiser.step(evaluate)
    return Fit(first + best.numpy(), np.array(history))


def shared_fits(
    job: SharedJob, fit: Callable[[int, Report], Fit], count: int, iterations: int, progress: Progress | None
) -> list[Fit]:
    """Give every rank ``fit(index, report)`` for each index, and tell `progress` of its own share."""

    def work(index: int) -> Arrays:
        def report(done: int) -> None:
            if progress:
                earlier, total = index // job.at_once, math.ceil(count / job.at_once)
                progress(earlier * iterations + done, total * iterations)

        return fit(index, report)._asdict()

    return [Fit(**result) for result in job.results(work, count)]
