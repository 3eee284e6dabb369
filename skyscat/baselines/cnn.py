"""A convolutional network that estimates numbers from an image.

Its layers are those of "Characterising lognormal fractional-Brownian-motion density fields with a
Convolutional Neural Network".
"""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from skyscat.arrays import Array, torch_defaults
from skyscat.errors import InputError, about, check_count
from skyscat.maps.missing import with_nan
from skyscat.results.estimator import Estimator
from skyscat.work import memory

DEPTH = 5  # convolutional layers, and as many dense ones
LEAST_SIDE = 3 * 2**DEPTH - 2  # which the convolutions and poolings bring down to one pixel


def network(shape: tuple[int, ...], outputs: int, width: int) -> nn.Sequential:
    """Build the untrained layers, for ``[image, 1, *shape]``."""
    layers: list[nn.Module] = []
    for channels in [1] + [width] * (DEPTH - 1):
        # The ReLU commutes with the maximum, and after it has a quarter of the pixels to do.
        layers += [nn.Conv2d(channels, width, 3), nn.MaxPool2d(2), nn.ReLU()]
        shape = tuple((side - 2) // 2 for side in shape)
    layers.append(nn.Flatten())
    for inputs in [width * math.prod(shape)] + [width] * (DEPTH - 1):
        layers += [nn.Linear(inputs, width), nn.ReLU()]
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
            nn.init.zeros_(layer.bias)
    return nn.Sequential(*layers, nn.Linear(width, outputs)).to(memory_format=torch.channels_last)


def _standardised(images: Any, shape: tuple[int, ...] | None = None) -> torch.Tensor:
    """Check the images, and give ``[image, 1, row, column]``, each of mean 0 and variance 1."""
    images = np.asanyarray(images)
    if images.ndim != 3 or not len(images) or min(images.shape[1:]) < LEAST_SIDE:
        raise InputError(
            f"the CNN needs a stack of images of at least {LEAST_SIDE} x {LEAST_SIDE}, not {images.shape}"
        )
    if shape not in (None, images.shape[1:]):
        raise InputError(f"the CNN is trained on images of shape {shape}, not {images.shape[1:]}")
    memory.require(4 * images.size, "standardising the images", "use fewer of them")
    result = np.empty(images.shape, np.float32)
    for index, given in enumerate(images):
        image = with_nan(given).astype(float)
        if np.isnan(image).any() or not np.ptp(image):
            raise InputError(f"image {index} is constant or has missing pixels, which the CNN cannot take")
        result[index] = (image - image.mean()) / image.std()
    return torch.from_numpy(result)[:, None]


def _targets(labels: Any, count: int) -> Array:
    values = np.asarray(labels)
    if values.dtype.kind not in "iuf" or values.ndim not in (1, 2) or len(values) != count:
        raise InputError(f"the labels must be {count} numbers, or {count} rows of numbers")
    if not values.size or not np.isfinite(values).all():
        raise InputError("the labels must be finite")
    return values.astype(float)


def _turned(batch: torch.Tensor, random: np.random.Generator) -> torch.Tensor:
    """Apply one of the symmetries of the images' outline."""
    rows, columns, transpose = random.random(3) < 0.5
    batch = batch.flip([axis for axis, chosen in ((2, rows), (3, columns)) if chosen])
    return batch.mT if transpose and batch.shape[2] == batch.shape[3] else batch


class CNN(Estimator):
    """Five 3 x 3 convolutions, each with a 2 x 2 maximum, then five dense layers, trained by RMSprop.

    Each image is standardised, so that its units and zero level have no effect.

    Parameters
    ----------
    width
        The filters of each convolution, and the neurons of each dense layer. The paper has 512.
    epochs
        Passes through the images. The paper has 100.
    batch_size
        Images in each step.
    learning_rate
        The largest rate. It is reached after a twentieth of the steps, and then falls to zero.
    augment
        Flip and transpose the images at random. Set False if the labels depend on direction.
    device
        A torch device.
    seed
        For the first weights, the order of the images and their flips.

    Attributes
    ----------
    network_
        The torch module, which gives standardised labels.
    errors_
        ``[epoch, target]``: the rms errors on the validation images, if there were any.

    Examples
    --------
    >>> images = np.random.default_rng(0).normal(size=(4, 94, 94))
    >>> skyscat.CNN(width=2, epochs=1).fit(images, [1, 2, 3, 4]).predict(images).shape
    (4,)

    """

    def __init__(
        self,
        width: int = 32,
        *,
        epochs: int = 8,
        batch_size: int = 32,
        learning_rate: float = 1e-3,
        augment: bool = True,
        device: str = "cpu",
        seed: int = 0,
    ) -> None:
        self.width = width
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.augment = augment
        self.device = device
        self.seed = seed

    @torch_defaults()
    def fit(
        self,
        X: Any,
        y: Any,
        *,
        validation: tuple[Any, Any] | None = None,
        progress: Callable[[int, Array], None] | None = None,
    ) -> Self:
        """Train on the images `X` ``[image, row, column]``, for `y` ``[image]`` or ``[image, target]``.

        With `validation`, other images and their labels, the epoch that does best on them is kept,
        and `progress` is given each epoch's number and rms errors.
        """
        for name in ("width", "epochs", "batch_size"):
            check_count(name, getattr(self, name), 1)
        if not 0 < self.learning_rate < np.inf:
            raise InputError(f"learning_rate must be positive, not {self.learning_rate}")
        x = _standardised(X)
        y = _targets(y, len(x))
        if not np.ptp(y, axis=0).all():
            raise InputError("a label is the same for every image")
        self.shape_, self.level_, self.scale_ = tuple(x.shape[2:]), y.mean(axis=0), y.std(axis=0)
        if validation is not None:
            with about("validation"):
                held = _standardised(validation[0], self.shape_)
                truth = _targets(validation[1], len(held))
                if truth.shape[1:] != y.shape[1:]:
                    raise InputError("the labels have other columns than those of the training")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(check_count("seed", self.seed, 0))
            self.network_ = network(self.shape_, y[0].size, self.width).to(self.device)

        errors, least, best = [], np.inf, self.network_
        for epoch in self._train(x, ((y - self.level_) / self.scale_).reshape(len(y), -1)):
            if validation is not None:
                errors.append(np.sqrt(np.mean((self._apply(held) - truth) ** 2, axis=0)).ravel())
                if (loss := np.sum((errors[-1] / self.scale_) ** 2)) < least:
                    least, best = loss, copy.deepcopy(self.network_)
                if progress:
                    progress(epoch, errors[-1])
        self.network_, self.errors_ = best, np.reshape(errors, (-1, y[0].size))
        return self

    def _train(self, x: torch.Tensor, y: Array) -> Iterator[int]:
        """Lower the mean squared error, and yield the number of each epoch as it ends."""
        random, steps = np.random.default_rng(self.seed), self.epochs * math.ceil(len(x) / self.batch_size)
        optimiser = torch.optim.RMSprop(self.network_.parameters(), self.learning_rate, alpha=0.9)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimiser, lambda step: min(20 * (step + 1) / steps, math.cos(math.pi / 2 * step / steps) ** 2)
        )
        wanted = torch.from_numpy(y).float()
        for epoch in range(1, self.epochs + 1):
            for rows in torch.from_numpy(random.permutation(len(x))).split(self.batch_size):
                batch = _turned(x[rows], random) if self.augment else x[rows]
                loss = nn.functional.mse_loss(self._forward(batch), wanted[rows].to(self.device))
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                schedule.step()
            if not loss.isfinite():
                raise InputError("the training diverged: lower learning_rate")
            yield epoch

    def _forward(self, batch: torch.Tensor) -> torch.Tensor:
        return self.network_(batch.to(self.device, memory_format=torch.channels_last))

    def _apply(self, x: torch.Tensor) -> Array:
        with torch.no_grad():
            found = torch.cat([self._forward(batch).cpu() for batch in x.split(self.batch_size)]).numpy()
        return np.asarray(self.level_ + self.scale_ * found.reshape(len(x), *self.level_.shape))

    def predict(self, X: Any) -> Array:
        """Give ``[image]`` or ``[image, target]``, as the labels were."""
        self.check_fitted()
        return self._apply(_standardised(X, self.shape_))

    def score(self, X: Any, y: Any) -> float:
        """Give R², averaged over the targets."""
        from sklearn.metrics import r2_score

        return float(r2_score(y, self.predict(X)))

    def __sklearn_tags__(self) -> Any:
        from sklearn import utils

        targets = utils.TargetTags(required=True, multi_output=True)
        return utils.Tags("regressor", targets, regressor_tags=utils.RegressorTags())
