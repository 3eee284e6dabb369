"""Classifying whole skies or each of their cells, and series, images or cubes."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from skyscat.arrays import Array, PathLike
from skyscat.errors import InputError, check_choice
from skyscat.io.netcdf import Contents
from skyscat.learn import folds
from skyscat.learn.alterations import SEAM, TRIAL
from skyscat.learn.calibration import Options, train
from skyscat.learn.classification import Classification, HeldOut
from skyscat.learn.model import SkyModel
from skyscat.learn.storage import classification_contents, classification_from
from skyscat.learn.table import Table
from skyscat.learn.tolerance import seam_of, tolerance_of
from skyscat.learn.training_map import REGIONS
from skyscat.learn.verdicts import Verdicts, is_unlike
from skyscat.maps.grid import Grid
from skyscat.pipeline import Reading
from skyscat.work import Runner

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

BETWEEN = 0.5  # the probability of a border above which a cell is shown as between two classes
OWN_ARRAYS = "probabilities", "between", "plane"  # those that a `Prediction` has for each sample
_GOOD = 0.95  # a held-out accuracy that calls for no advice


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Prediction(Verdicts):
    """The `Verdicts` of a classifier.

    Its maps are CLASS (a position in `classes`), ``P_<position>`` and BETWEEN.

    Attributes
    ----------
    probabilities
        ``[..., class]``, in the order of `classes`. NaN for a cell with too little sky.
    between
        The probability that a border between two classes crosses a cell. The `probabilities` of such a cell
        are the classes' shares of it. Zero for a whole map, and for a cell that is judged alone.
    plane
        ``[..., 2]``: the place on the plane of `HeldOut`.

    """

    classes: Array
    probabilities: Array
    between: Array
    plane: Array

    @property
    def labels(self) -> Any:
        """The most probable class. For cells it is a masked array, masked where not `seen`."""
        labels = self.classes[np.nan_to_num(self.probabilities).argmax(axis=-1)]
        if not self.cells:
            return labels
        nothing: Any = {"U": "", "f": np.nan, "i": -1}.get(labels.dtype.kind, labels.dtype.type())
        return np.ma.array(np.where(self.seen, labels, nothing), mask=~self.seen, fill_value=nothing)

    def plot(self, path: PathLike | None = None, *, index: int = 0, overwrite: bool = False) -> "Figure":
        """Draw the classes of one map's cells as smooth regions, and save the figure if given a path."""
        from skyscat.report import figures, regions

        sky = self.footprint(index)
        return figures.deliver(
            lambda figure: regions.draw_class_map(figure, self, index, sky), path, overwrite=overwrite
        )

    def findings(self) -> list[str]:
        """Give the label of each map, or a count of its cells' labels, in a line."""
        return list(map(self._summary, self._probabilities, *map(self._by_map, (self.novelty, self.between))))

    @property
    def _probabilities(self) -> Array:
        return self.probabilities.reshape(len(self.names), -1, len(self.classes))

    def _summary(self, p: Array, novelty: Array, between: Array) -> str:
        unseen, unlike = np.isnan(novelty), is_unlike(novelty)
        if not self.cells:
            best = f"{self.classes[p.argmax()]} (p = {p.max():.3f})"
            return f"unlike every class; the least bad is {best}" if unlike[0] else best
        counts = np.bincount(p[~unseen & ~unlike].argmax(axis=1), minlength=len(self.classes))
        tally = [*zip(counts, self.classes, strict=True)]
        nearest = np.bincount(p[unlike].argmax(axis=1), minlength=len(self.classes))
        novel = f"unlike every class ({nearest.max()} of them nearest to {self.classes[nearest.argmax()]})"
        tally += [(unlike.sum(), novel), (unseen.sum(), "with too little sky")]
        text = f"of {len(p)} cells, " + ", ".join(f"{count} {label}" for count, label in tally if count)
        on_borders = np.count_nonzero(~unlike & (between > BETWEEN))
        return f"{text}; a border between two classes crosses {on_borders}" if on_borders else text

    def _fits_columns(self, index: int) -> dict[str, Array]:
        p = self._probabilities[index]
        return {"CLASS": p.argmax(axis=1), **{f"P_{c}": column for c, column in enumerate(p.T)}}

    def _last_columns(self, index: int) -> dict[str, Array]:
        return {"between": self._by_map(self.between)[index].round(3)} if self.cells else {}

    def _keywords(self) -> dict[str, str]:
        return {f"CLASS{c}": str(label) for c, label in enumerate(self.classes)}

    def _csv_columns(self, index: int) -> dict[str, Array]:
        p = self._probabilities[index]
        labels = np.where(np.isnan(p).any(axis=1), "UNSEEN", self.classes.astype(str)[p.argmax(axis=1)])
        return {"label": labels, **{f"p_{c}": column for c, column in zip(self.classes, p.T, strict=True)}}


@dataclass(eq=False, repr=False, kw_only=True)
class SkyClassifier(SkyModel[Classification]):
    """A discriminant on a descriptor's features of HEALPix maps, series, images or cubes.

    Under ``mpiexec`` every rank makes the same calls, works on a share of the maps, and gets the
    whole result.

    Parameters
    ----------
    descriptor
        Any of skyscat's, whose geometry says what the "maps" are. Default: ``ScatCov("healpix")``.
        Series, images and cubes must all have one shape, and take no `cells` or `nside`.
    cells
        Classify each HEALPix pixel of this nside, and not whole maps.
    neighbours
        Let cells share their evidence, as far as the sky at hand shows regions to extend. False judges
        each cell alone. It may be changed after training.
    method, shrinkage, pca
        As in `LDA`.
    nside
        Average every map down to this resolution. Default: that of the training maps.
    beam
        Smooth the training maps by this FWHM: in arcminutes, or off the sphere in pixels. A pair
        is a range, for a beam that is known only that well.
    noise
        Then add white noise of this deviation in each pixel, in the maps' unit. It may be a range
        too, or a map of the deviation in each pixel.
    exact
        Take the data to have just the instrument of the training. By default a model tolerates a pixel of
        further smoothing, noise of 3% of a map's deviation, 10% in the noise it holds, and 4% in distance.
    min_scale, max_scale
        Leave out the wavelengths below or above this: in arcminutes, or off the sphere in pixels.
    lmax
        Leave out every scale that the power beyond this multipole can move.
    map_transform
        "log", "asinh" or "rank", applied to every map.
    min_sky
        The share of a cell that must be observed for it to be used.
    nest
        The ordering of bare arrays and of files that state none. Default: the descriptor's.
    missing, keep_zeros
        Values that mean unobserved, and whether all others are data. By default the maps tell.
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
    masks_, mask_
        The masks that all training maps had, which are applied to classified maps too; and as one map
        of weights, or None.
    inputs_
        The record of the training maps and masks, with their digests.

    Examples
    --------
    >>> slopes = [2, 3] * 6
    >>> skies = [skyscat.simulate.lognormal_sky(16, slope=s, seed=i) for i, s in enumerate(slopes)]
    >>> model = skyscat.SkyClassifier().fit(skies[2:], slopes[2:])
    >>> model.predict(skies[:2]).tolist()
    [2, 3]

    """

    CONTENT = "classifier"

    neighbours: bool = True
    method: str = "lda"
    shrinkage: str | float | None = "auto"
    pca: int | None = None

    def fit(
        self,
        X: Any,
        y: folds.Labels,
        *,
        mask: Any = None,
        masks: Any = None,
        groups: folds.Labels | None = None,
        reading: Reading | None = None,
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
        reading
            Which columns of the files to read. The model keeps that choice.
        runner
            For resuming, skipping bad files and progress: ``Runner(progress=True)`` shows a bar.

        Raises
        ------
        InputError
            If a map cannot be used, or if a class of whole maps has only one.

        """
        options, runner = Options(self.method, self.shrinkage, self.pca), runner or Runner()
        options.check()
        check_choice("neighbours", self.neighbours, (True, False))
        survey = self._training_survey(X, mask, masks, reading)
        classes, index = folds.class_numbers(y, len(survey.maps))
        group = folds.group_numbers(groups, len(survey.maps))
        if not self.cells and (lone := folds.lone_classes(classes[index])):
            raise InputError("; ".join(lone))
        fit = functools.partial(_trained, classes=classes, labels=index, options=options)
        self._fit(survey, classes[index], group, folds.Strata.of_classes(classes, index), fit, runner)
        self.classes_ = classes
        return self

    @property
    def held_out_(self) -> HeldOut | None:  # noqa: D102
        return self.model_.held_out

    def classify(
        self, X: Any, *, mask: Any = None, reading: Reading | None = None, runner: Runner | None = None
    ) -> Prediction:
        """Give the probabilities, the novelty and the labels of a map or of a sequence of maps.

        A finer map is averaged down to the model's nside. Files are read from the columns that the
        training's were, unless `reading` chooses others.

        Raises
        ------
        InputError
            If a map is coarser than the model, or a whole map has no scale with enough sky.

        """
        check_choice("neighbours", self.neighbours, (True, False))
        found = self._apply(X, mask, reading, runner, OWN_ARRAYS, neighbours=self.neighbours)
        return Prediction(classes=self.classes_, **found)

    def predict(self, X: Any, *, mask: Any = None) -> Any:
        """Give `Prediction.labels`: ``[map]``, or ``[map, cell]`` masked where there is too little sky."""
        return self.classify(X, mask=mask).labels

    def predict_proba(self, X: Any, *, mask: Any = None) -> Array:
        """Give `Prediction.probabilities`."""
        return self.classify(X, mask=mask).probabilities

    def score(
        self, X: Any, y: folds.Labels, sample_weight: ArrayLike | None = None, *, mask: Any = None
    ) -> float:
        """Give the share of maps, or of cells with enough sky, that get their label. Weights are by map."""
        found = self.classify(X, mask=mask)
        classes, index = folds.numbered(np.asarray(y).ravel().tolist(), len(found.names), "labels")
        right = np.ma.getdata(found.labels).reshape(len(found.names), -1) == classes[index, None]
        return float(np.average(right.ravel(), weights=found.sample_weights(sample_weight)))

    def _alterations(self, grid: Grid) -> list[str]:
        own = [TRIAL] if self.SCORES_ONLY else [SEAM] if self.cells else []
        return [*super()._alterations(grid), *own]

    def _could_improve(self) -> bool:
        return self.held_out_ is not None and self.held_out_.accuracy < _GOOD

    def _own_contents(self) -> Contents:
        return classification_contents(self.model_)._replace(coordinates={"class": ("class", self.classes_)})

    def _restore(self, dataset: "xr.Dataset") -> None:
        self.classes_ = np.array(dataset["class"].to_numpy().tolist())
        self.model_ = classification_from(dataset, self.method, self.pca)


def _trained(
    table: Table, groups: Array, *, classes: Array, labels: Array, options: Options
) -> tuple[Classification, Array]:
    """Do `train` on a table, and score it on any trial. `groups` and `labels` are by map."""
    used, tolerance = table.maps.position, tolerance_of(table)
    if folds.groups_per_class(labels[used], groups[used]).min() > 1:
        dataset = functools.partial(table.dataset, labels, groups, folds.folds_by_class)
        model, distances = train(dataset(), options, tolerance, dataset(TRIAL))
        return dataclasses.replace(model, seam=seam_of(table)), distances

    # No group can be held out. Parts of groups still tell how far a class scatters, which the
    # novelty needs, but an accuracy on them would flatter.
    if table.sampler.cells:
        labels = labels.repeat(REGIONS)
        groups = np.arange(len(labels)) % REGIONS
    else:
        groups = table.merged(np.arange(len(labels)))
        distinct_labels, _ = np.unique([labels[used], groups[used]], axis=1)
        if lone := folds.lone_classes(classes[distinct_labels]):
            raise InputError("without copies and skipped maps, " + "; ".join(lone))
    model, distances = train(table.dataset(labels, groups, folds.folds_by_class), options, tolerance)
    return dataclasses.replace(model, held_out=None, seam=seam_of(table)), distances
