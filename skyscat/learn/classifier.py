"""Classifying whole skies or each of their cells, and series, images or cubes."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from skyscat.arrays import Array
from skyscat.errors import InputError
from skyscat.learn import folds
from skyscat.learn.calibration import Classification, HeldOut, Options, train
from skyscat.learn.model import SkyModel
from skyscat.learn.training import BASE_PIXELS, Selection, TrainingSet
from skyscat.learn.verdicts import Verdicts, is_unlike
from skyscat.work import Result, Runner

if TYPE_CHECKING:
    import xarray as xr


@dataclass(frozen=True, eq=False, kw_only=True)
class Prediction(Verdicts):
    """The `Verdicts` of a classifier. Its maps are CLASS (a position in `classes`) and ``P_<position>``.

    Attributes
    ----------
    probabilities
        ``[..., class]``, in the order of `classes`. NaN for a cell with too little sky.

    """

    classes: Array
    probabilities: Array

    @property
    def labels(self) -> Any:
        """The most probable class. For cells it is a masked array, masked where not `seen`."""
        labels = self.classes[np.nan_to_num(self.probabilities).argmax(axis=-1)]
        if not self.cells:
            return labels
        nothing: Any = {"U": "", "f": np.nan, "i": -1}.get(labels.dtype.kind, labels.dtype.type())
        return np.ma.array(np.where(self.seen, labels, nothing), mask=~self.seen, fill_value=nothing)

    def summaries(self) -> list[str]:
        """Give the verdict on each map in a line."""
        return list(map(self._summary, self._probabilities, self._by_map(self.novelty)))

    @property
    def _probabilities(self) -> Array:
        return self.probabilities.reshape(len(self.names), -1, len(self.classes))

    def _summary(self, p: Array, novelty: Array) -> str:
        unseen, unlike = np.isnan(novelty), is_unlike(novelty)
        if not self.cells:
            best = f"{self.classes[p.argmax()]} (p = {p.max():.3f})"
            return f"unlike every class; the least bad is {best}" if unlike[0] else best
        counts = np.bincount(p[~unseen & ~unlike].argmax(axis=1), minlength=len(self.classes))
        tally = [*zip(counts, self.classes, strict=True)]
        tally += [(unlike.sum(), "unlike every class"), (unseen.sum(), "with too little sky")]
        return f"of {len(p)} cells, " + ", ".join(f"{count} {label}" for count, label in tally if count)

    def _columns(self, index: int) -> dict[str, Array]:
        p = self._probabilities[index]
        return {"CLASS": p.argmax(axis=1), **{f"P_{c}": column for c, column in enumerate(p.T)}}

    def _keywords(self) -> dict[str, str]:
        return {f"CLASS{c}": str(label) for c, label in enumerate(self.classes)}

    def _header(self) -> list[str]:
        own = ["label", *(f"p_{c}" for c in self.classes)]
        return ["path", *["cell"] * bool(self.cells), *own, "unlike", "novelty", "sky"]

    def _entries(self, index: int) -> Iterator[list[Any]]:
        for p, novelty in zip(self._probabilities[index], self._by_map(self.novelty)[index], strict=True):
            yield (
                ["UNSEEN", *[None] * len(p)]
                if np.isnan(novelty)
                else [str(self.classes[p.argmax()]), *p.tolist()]
            )


class SkyClassifier(SkyModel):
    """A discriminant on a descriptor's features of HEALPix maps, series, images or cubes.

    Under ``mpiexec`` every rank makes the same calls, works on a share of the maps, and gets the
    whole result.

    Parameters
    ----------
    descriptor
        Any of skyscat's, whose geometry says what the "maps" are. Default: ``ScatCov("healpix")``.
        Series, images and cubes must all have one shape, and take no `cells`, `nside` or `beam`.
    cells
        Classify each HEALPix pixel of this nside, and not whole maps.
    method, shrinkage, pca
        As in `LDA`.
    nside
        Average every map down to this resolution. Default: that of the training maps.
    beam, noise
        Smooth the training maps by this FWHM in arcminutes, then add white noise of this deviation
        in each pixel, so that they resemble the maps to be classified.
    min_scale
        Leave out the wavelengths below this: in arcminutes, or off the sphere in pixels.
    map_transform
        "log", "asinh" or "rank", applied to every map.
    min_sky
        The share of a cell that must be observed for it to be used.
    nest
        The ordering of bare arrays and of files that state none. Default: the descriptor's.
    mpi
        False makes each rank work alone.

    Attributes
    ----------
    classes_
        The labels, sorted.
    held_out_
        The `HeldOut` scores, or None if some class has only one group.
    feature_names_
        The features in use.
    mask_
        The mask that all training maps shared, or None. It is applied to classified maps too.
    inputs_
        The record of the training maps and masks, with their digests.

    """

    CONTENT = "classifier"

    def __init__(
        self,
        descriptor: Any = None,
        cells: int | None = None,
        *,
        method: str = "lda",
        shrinkage: str | float | None = "auto",
        pca: int | None = None,
        nside: int | None = None,
        beam: float | None = None,
        noise: float | None = None,
        min_scale: float | None = None,
        map_transform: str | None = None,
        min_sky: float = 0.5,
        nest: bool | None = None,
        mpi: bool = True,
    ) -> None:
        self.descriptor = descriptor
        self.cells = cells
        self.method = method
        self.shrinkage = shrinkage
        self.pca = pca
        self.nside = nside
        self.beam = beam
        self.noise = noise
        self.min_scale = min_scale
        self.map_transform = map_transform
        self.min_sky = min_sky
        self.nest = nest
        self.mpi = mpi

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        mask: Any = None,
        masks: Any = None,
        groups: Any = None,
        runner: Runner | None = None,
    ) -> Self:
        """Train, then calibrate and score on held-out groups.

        Parameters
        ----------
        X
            The maps: a sequence of `SkyMap`, paths, `MapFile` or bare arrays. Files are read one at a time.
        y, groups
            A label and a group for each map. The maps of a group, the cells of a map and copies of a map are
            always held out together.
        mask, masks
            A mask for all maps, and one or None for each. A sequence given as `mask` counts as
            `masks`. If masks or missing pixels differ between classes, each map is seen through
            those of the other classes too.
        runner
            For resuming, skipping bad files and progress.

        Raises
        ------
        InputError
            If a map cannot be used, or if a class of whole maps has only one.

        """
        options, runner = Options(self.method, self.shrinkage, self.pca), runner or Runner()
        options.check()
        survey = self._training_survey(X, mask, masks)
        classes, index = folds.class_numbers(y, len(survey.maps))
        group = folds.group_numbers(groups, len(survey.maps))
        if not self.cells and (lone := folds.lone_classes(classes[index])):
            raise InputError("; ".join(lone))
        fit = functools.partial(
            classification_of, classes=classes, labels=index, groups=group, options=options
        )
        self._fit(
            survey, classes[index], folds.Strata.of_classes(classes, index), (group, options), fit, runner
        )
        self.classes_ = classes
        return self

    @property
    def held_out_(self) -> HeldOut | None:  # noqa: D102
        return self.model_.held_out

    def classify(self, X: Any, *, mask: Any = None, runner: Runner | None = None) -> Prediction:
        """Give the probabilities, the novelty and the labels of a map or of a sequence of maps.

        A finer map is averaged down to the model's nside and judged without its finest scale.

        Raises
        ------
        InputError
            If a map is coarser than the model, or a whole map has no scale with enough sky.

        """
        probabilities, *shared = self._apply(X, mask, runner, "probabilities")
        return Prediction(*shared, classes=self.classes_, probabilities=probabilities)

    def predict(self, X: Any, *, mask: Any = None) -> Any:
        """Give `Prediction.labels`: ``[map]``, or ``[map, cell]`` masked where there is too little sky."""
        return self.classify(X, mask=mask).labels

    def predict_proba(self, X: Any, *, mask: Any = None) -> Array:
        """Give `Prediction.probabilities`."""
        return self.classify(X, mask=mask).probabilities

    def score(self, X: Any, y: Any, *, mask: Any = None) -> float:
        """Give the share of maps, or of cells with enough sky, that get their label."""
        truth = np.asarray(y)[..., None] if self.cells else np.asarray(y)
        return float((self.predict(X, mask=mask) == truth).mean())

    def _judge(self, features: Array, exposure: Array) -> Result:
        probabilities, novelty = self.model_.judge(features, exposure)
        return {"probabilities": probabilities, "novelty": novelty}

    def _learnt_dataset(self) -> "xr.Dataset":
        from skyscat.learn.storage import classification_dataset

        return classification_dataset(self.model_).assign_coords({"class": self.classes_})

    def _restore(self, dataset: "xr.Dataset") -> None:
        from skyscat.learn.storage import classification_from

        self.classes_ = np.array(dataset["class"].to_numpy().tolist())
        self.model_ = classification_from(dataset, self.method, self.pca)


from_dataset = SkyClassifier.from_dataset


def classification_of(
    found: TrainingSet,
    selection: Selection,
    *,
    classes: Array,
    labels: Array,
    groups: Array,
    options: Options,
) -> Classification:
    """Train a discriminant. `labels` and `groups` are numbers, one for each map."""
    groups, used = found.merged(groups), found.used
    if folds.groups_per_class(labels[used], groups[used]).min() > 1:
        return train(found.dataset(selection, labels, groups, folds.folds_by_class), selection.core, options)

    # No group can be held out. Parts of groups still tell how far a class scatters, which the
    # novelty needs, but an accuracy on them would flatter.
    if found.survey.cells:
        labels = labels.repeat(BASE_PIXELS)
        groups = np.arange(len(labels)) % BASE_PIXELS
    else:
        groups = found.merged(np.arange(len(labels)))
        distinct = np.unique(np.c_[labels, groups][used], axis=0)
        if lone := folds.lone_classes(classes[distinct[:, 0]]):
            raise InputError("without copies and skipped maps, " + "; ".join(lone))
    model = train(found.dataset(selection, labels, groups, folds.folds_by_class), selection.core, options)
    return dataclasses.replace(model, held_out=None)
