"""What only the models of formats 1 and 2 need, to give the verdicts of the releases that wrote them.

They read the instrument by a regression of their own, and their novelty is the greatest of several
scores. Every number here is part of those formats, and is not to be tuned.
"""

import functools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from skyscat.arrays import Array
from skyscat.learn import regression, ridge
from skyscat.learn.classification import Classification, Judgement
from skyscat.learn.discriminant import RIDGE, Discriminant, likeliest_instrument
from skyscat.learn.measuring import Samples
from skyscat.learn.novelty import SUSPECT, Assessment, usual_mean
from skyscat.learn.nuisances import Instrument
from skyscat.learn.patches import Image, Patches, usual_cells, varies
from skyscat.learn.regression import Estimate, Regression
from skyscat.learn.response import Apparent, Appearance
from skyscat.learn.verdicts import UNLIKE
from skyscat.maps.channel import Channel
from skyscat.maps.fields import Field
from skyscat.maps.grid import Grid
from skyscat.results.descriptor import Descriptor
from skyscat.results.features import Features
from skyscat.sphere import healpix
from skyscat.work.threads import one_blas_thread

if TYPE_CHECKING:
    import xarray as xr

_MARGIN = 1.2  # on what is tolerated, within which an instrument is allowed
_SAME_SKY = 0.9  # of the training's sky, from which a whole map gets the strict test
_SURE = 0.9  # a probability
_MINORITY = 0.15  # of a sky's cells; of a sky of one class, far fewer are sure of another


def _is_mixed(verdict: Judgement | Estimate) -> bool:
    """Tell whether a map's cells clearly differ, so that their mean stands for none."""
    if isinstance(verdict, Estimate):
        return verdict.is_mixed()
    sure = (verdict.probabilities > _SURE).sum(axis=0)
    return bool(sure.sum() - sure.max() > _MINORITY * np.isfinite(verdict.distance).sum())


def upgraded(dataset: "xr.Dataset") -> "xr.Dataset":
    """Add to a model of an earlier format what later ones state."""
    if "class" in dataset.coords:
        parameters = {"neighbours": False} | json.loads(dataset.attrs["parameters"])
        dataset = dataset.assign_attrs(parameters=json.dumps(parameters))
    if "points" in dataset and "point_labels" not in dataset:
        label, estimate, error = dataset["points"].to_numpy().transpose(1, 0, 2)
        dataset = dataset.assign(point_labels=(("point", "target"), label))
        dataset = dataset.assign(point_summaries=(("point", "summary"), estimate))
    if dataset.attrs["skyscat_format"] > 1:
        return dataset
    stored = dataset.attrs
    choices = {(record.get("field"), record.get("hdu")) for record in json.loads(stored["inputs"])["maps"]}
    field, hdu = choices.pop() if len(choices) == 1 else (None, None)
    fields = [] if field is None else [field]
    if "points" in dataset:
        correlation = regression.correlation_of((estimate - label) / error)
        dataset = dataset.assign(error_correlation=(("target", "target2"), correlation))
    return dataset.assign_attrs(
        parameters=json.dumps(json.loads(stored["parameters"]) | {"exact": True}),
        reading=json.dumps({"spins": {"": 0}, "units": {}, "fields": fields, "spin2": [], "hdu": hdu}),
        shape=stored["shape"] if "shape" in stored else json.loads(stored["settings"])["shape"],
    )


class OldPatches(Patches):
    """Patches without margins or weights, which are bilinear and NaN wherever they read a masked pixel."""

    def describe(self, field: Field, cells: int | None = None) -> Features:
        """Describe the whole sphere."""
        return super().describe(field.whole(), cells)

    def _widened(self, grid: Grid) -> Grid:
        return grid

    def _images(self, field: Field, cells: int | None) -> Iterator[Image]:
        import healpy

        grid, nside, field = self._image_grid(field.grid, cells), field.grid.sphere_nside, field.hidden()
        cells = cells or usual_cells(nside)
        sine, side = math.sin(math.pi / healpix.count(cells)), nside // cells
        arcminutes = 60 * math.degrees(2 * math.sqrt(sine / (1 - sine)) / side)
        for cell in range(healpix.count(cells)):
            # Not `patch_directions`: on a diagonal, the last bit decides whether a masked pixel is read.
            centre = healpy.pix2ang(cells, cell, nest=True, lonlat=True)
            plane = healpy.projector.GnomonicProj(rot=(*centre, 45), xsize=side, reso=arcminutes)
            angles = healpy.vec2ang(np.reshape(plane.xy2vec(*plane.ij2xy()), (3, -1)).T)
            pixels, shares = healpy.get_interp_weights(nside, *angles, nest=True)
            channels = []
            for channel in field.channels:
                values = (channel.components[0][pixels] * shares).sum(axis=0).reshape(grid.shape)
                channels.append(Channel(channel.name, (values,), None, channel.unit))
            patch = Field(grid, tuple(channels))
            yield Image(cell, patch, varies(patch))


def as_released(descriptor: Descriptor[Any]) -> Descriptor[Any]:
    """Give the descriptor that measures as an old model's did."""
    return OldPatches(descriptor.descriptor) if isinstance(descriptor, Patches) else descriptor


@dataclass(frozen=True, eq=False)
class OldNovelty:
    """Stands for both the `Novelty` and the `Response` of an old model.

    `variables` are its own in the file, with their axes, and are written again as they are.
    """

    variables: dict[str, tuple[tuple[object, ...], Array]]
    mean_model: Classification | None

    @classmethod
    def stored_in(cls, dataset: "xr.Dataset", mean_model: Classification | None) -> "OldNovelty":
        """Take those variables from a model's file."""
        starts = "gauge_", "core", "typical", "whole_core", "whole_typical"
        own = {str(n): (v.dims, v.to_numpy()) for n, v in dataset.items() if str(n).startswith(starts)}
        return cls(own, mean_model)

    def __getitem__(self, name: str) -> Array:
        return self.variables[name][1]

    @property
    def reads(self) -> bool:
        """Whether it can read an instrument."""
        return "gauge_errors" in self.variables

    def read(
        self,
        features: Array,
        exposure: float,
        deviation: float,
        tolerated: list[float],
        instrument: Instrument,
    ) -> Apparent:
        """Regress the levels of the beam and of the noise on the features."""
        chosen = features[None, self["gauge_columns"]]
        x = regression.standardised(chosen, self["gauge_mean"], self["gauge_deviation"])
        if not (np.isfinite(x).any() and exposure):
            return Apparent({})
        basis = ridge.Basis(self["gauge_projection"], self["gauge_centres"])
        surface = ridge.Surface(basis, self["gauge_weights"])
        with one_blas_thread():
            fitted = ridge.evaluate(surface, np.zeros(x.shape[1]), self["gauge_correlation"], x)
        levels = fitted.values[0].clip(0)
        scatter = max(self["gauge_exposure"] / exposure, math.exp(fitted.distance[0]), 1)
        errors = np.sqrt(self["gauge_errors"] ** 2 * scatter + fitted.variance[0])

        by_name = dict(zip((nuisance.name for nuisance in instrument.nuisances), tolerated, strict=True))
        more_noise = 0 if instrument.exact else by_name["noise"] / deviation
        low, (widest_beam, noisiest) = self["gauge_span"]
        high = np.array([widest_beam, math.sqrt(math.hypot(noisiest**2, _MARGIN * more_noise))])
        outside = np.maximum(low - levels, levels - high) / errors
        trained = np.array([math.sqrt(max(widest_beam**2 - _MARGIN**2, 0)), noisiest])
        given = trained > 1e-6
        beyond = np.max(outside + np.where(given, 0, 1), where=outside > 0, initial=-np.inf)

        (beam, noise), (usual_beam, usual_noise) = levels, trained + 1.5 * errors * given
        excess = max(beam**2 - usual_beam**2, (noise**4 - usual_noise**4) / (more_noise or np.inf) ** 2, 1)
        beams, roots = np.c_[levels, low, high]
        beam_notable, noise_notable = levels > 2 * errors
        found = {
            "beam": Appearance._make([*beams, beam_notable]),
            "noise": Appearance._make([*roots**2 * deviation, noise_notable]),
        }
        return Apparent(found, beyond, excess)

    def assess(
        self,
        model: Classification | Regression,
        verdict: Judgement | Estimate,
        samples: Samples,
        apparent: Apparent,
    ) -> Assessment:
        """Give the greatest of the scores of a map's samples, of its instrument, and of its mean."""
        if apparent.excess > 1:
            verdict = model.judge(samples.features, samples.exposure, apparent.excess)
        novelty, doubt = self._of_samples(model, verdict, samples), apparent.beyond
        if self.mean_model and np.isfinite(novelty).any() and not _is_mixed(verdict):
            mean = usual_mean(samples.features, novelty, most_odd=1 / 3)
            doubt = max(doubt, *self._strict(self.mean_model, mean, samples.mean_exposure, "whole_"))
        if self.reads and samples.total == 1:
            doubt = max(doubt, novelty[0])
            has_same_sky = samples.mean_exposure > _SAME_SKY * self["gauge_exposure"]
            if has_same_sky and isinstance(model, Classification):
                over_all_features, _ = self._strict(model, samples.mean, samples.mean_exposure, "")
                doubt = max(doubt, over_all_features)
            novelty = np.maximum(novelty, doubt)
        if doubt > UNLIKE:
            novelty = np.maximum(novelty, doubt)
        excess = max(apparent.excess, float(np.interp(doubt, SUSPECT, (1, 2)))) if self.reads else 1.0
        of_region = np.full(len(novelty), doubt)
        return Assessment(novelty, of_region, of_region, model.departures(samples.features), excess)

    def _of_samples(
        self, model: Classification | Regression, verdict: Judgement | Estimate, samples: Samples
    ) -> Array:
        with np.errstate(divide="ignore"):
            if isinstance(model, Regression):
                typical, deviation = self["typical"]
                far = (np.log(verdict.distance**2) - typical) / deviation
                return np.where(verdict.beyond > 0, np.maximum(far, verdict.beyond), far)
            logs = self._views(model, samples.features, "")[1] + np.log(samples.exposure)[:, None, None]
        typical, deviation = np.moveaxis(self["typical_distance"], -1, 0)
        return ((logs - typical) / deviation).max(axis=2).min(axis=1)

    def _strict(self, model: Classification, features: Array, exposure: float, prefix: str) -> Array:
        """Give ``[view]``: the deviations of the root of the distance from the likeliest class."""
        (likelihood,), (logs,) = self._views(model, features[None], prefix)
        if np.isnan(likelihood).any():
            return np.full(2, -np.inf)
        typical, deviation = self[f"{prefix}typical_distance"][likelihood.argmax()].T
        ratio = np.exp(logs[likelihood.argmax()] + math.log(exposure) - typical)
        return (np.sqrt(ratio) - 1) / (deviation / 2)

    def _views(self, model: Classification, features: Array, prefix: str) -> tuple[Array, Array]:
        """Give the likelihoods, and log distances ``[row, class, view]`` over all features and the core."""
        likelihood, whole, core = np.empty((3, len(features), len(model.discriminant.priors)))
        with one_blas_thread():
            instruments = likeliest_instrument(model.discriminants, features)
            for index in np.unique(instruments):
                rows, own = instruments == index, model.discriminants[index]
                scores = own.scores(features[rows])
                likelihood[rows], whole[rows] = scores.likelihood, scores.distance
                columns, of_core = self._core(own, index, prefix)
                core[rows] = of_core.scores(features[rows][:, columns]).distance if columns.any() else np.nan
        return likelihood, np.stack([whole, np.where(np.isnan(core), whole, core)], axis=-1)

    @functools.lru_cache(maxsize=32)  # noqa: B019
    def _core(self, model: Discriminant, instrument: int, prefix: str) -> tuple[Array, Discriminant]:
        """Give the few features that have covariances without shrinkage, and their discriminant."""
        columns, covariances = self[f"{prefix}core"], self[f"{prefix}core_covariances"]
        if columns.ndim > 1:
            columns, covariances = columns[instrument], covariances[instrument]
        # Their ridge is that of the full model, and not the one that they would give themselves.
        full = np.tensordot(model.priors, model.covariances, 1).diagonal()
        own = np.tensordot(model.priors, covariances, 1).diagonal()
        covariances = covariances + np.diag(full[columns] - own) * RIDGE / (1 + RIDGE)
        total = model.total[np.ix_(columns, columns)]
        return columns, Discriminant(model.means[:, columns], covariances, model.priors, total)
